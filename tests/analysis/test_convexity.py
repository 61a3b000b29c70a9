import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_breast_cancer

import jaxglm
from jaxglm import margins
from jaxglm.analysis.landscape import Landscape
from jaxglm.analysis.rounding import shaken
from tests.accelerator import put, watched
from tests.problems import problem

X, Y = load_breast_cancer(return_X_y=True)
AXIS = np.full(20, 20**-0.5)


def naive_cross_entropy(eta, y):
    return -y * jnp.log(jax.nn.sigmoid(eta)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(eta))


CONVEX = {
    "hinge": (margins.hinge, 0.0),
    "a slope at the kink that is no subgradient": (lambda w: jax.nn.relu(w) - jax.nn.relu(-w), 0.0),
    "unscaled data in float32": (lambda w: margins.empirical_risk(w, X, Y, margins.logistic), jnp.zeros(30)),
    "unscaled data": (jaxglm.objective(X, Y, family="binomial", intercept=True), np.zeros(31)),
    "large terms cancel": (lambda w: (w + 1e4) ** 2 - 2e4 * w - 1e8, 0.0),
    "a probability rounds to 1": (lambda w: naive_cross_entropy(w, 0), 5.0),
    "the same in a loop": (lambda w: jax.lax.map(lambda x: naive_cross_entropy(x * w, 0), jnp.ones(2)).sum(), 5.0),
    "terms cancel behind control flow": (
        jax.checkpoint(lambda w: jax.lax.cond(w < 99, lambda w: (w + 1e4) ** 2 - 2e4 * w - 1e8, abs, w)),
        0.0,
    ),
    "the same in an objective": (jaxglm.objective(X[:, :4], Y, family=naive_cross_entropy), np.zeros(4)),
}
NOT_CONVEX = {
    "zero-one": (margins.zero_one, 0.0),
    "ramp": (lambda z: jnp.clip(1 - z, 0, 1), 0.0),
    "sigmoid": (lambda z: jax.nn.sigmoid(-z), 0.0),
    "Cauchy": (lambda z: jnp.log(1 + (1 - z) ** 2), 0.0),
    "a narrow dent": (lambda w: w**2 - 0.01 * jnp.exp(-(((w - 3.3) / 0.01) ** 2)), 0.0),
    "zero-one in a loop": (lambda w: jax.lax.scan(lambda c, x: (c + (w < x), x), 0.0, jnp.arange(3.0))[0], 0.0),
    "zero-one with a ridge": (
        lambda w: margins.empirical_risk(w, X[:, :3] - X[:, :3].mean(0), Y) + w @ w,
        jnp.zeros(3),
    ),
    "a count of non-zeros": (lambda w: ((w - 1) ** 2).sum() + 0.1 * (w != 0).sum(), jnp.zeros(3)),
    "a jump": (lambda w: w**2 + (w > 2), 0.0),
    "tiny values, behind control flow": (jax.checkpoint(lambda w: jax.lax.cond(w > 0, jnp.sin, abs, w) * 1e-20), 0.0),
    "one soft direction of 20": (lambda w: w @ w - 1.001 * (AXIS @ w) ** 2, jnp.zeros(20)),
    "two predictors": (jaxglm.objective(X[:20, :1] / 20, X[:20, 1] / 20, family="location_scale"), np.zeros(2)),
    "a pytree": (lambda w: ((w["a"] * w["b"] - 1) ** 2).sum(), {"a": jnp.zeros(2), "b": 0.0}),
    "an objective": (jaxglm.objective(X[:, :4], Y, family=lambda eta, y: (jax.nn.sigmoid(eta) - y) ** 2), np.zeros(4)),
}


@pytest.mark.parametrize("name", CONVEX)
def test_no_false_alarm(name):
    check = jaxglm.check_convexity(*CONVEX[name], samples=128)
    assert (check.refuted, check.witness) == (False, None)
    assert ("not a proof" in str(check)) != check.proved


@pytest.mark.parametrize("name", NOT_CONVEX)
def test_the_witness_can_be_checked(name):
    f, w0 = NOT_CONVEX[name]
    check = jaxglm.check_convexity(f, w0)
    assert (check.verdict, check.proved, check.smoothness) == ("refuted", False, None)
    start, middle, end = check.witness
    jax.tree.map(np.testing.assert_array_equal, middle, jax.tree.map(lambda a, b: (a + b) / 2, start, end))
    with jax.enable_x64(isinstance(f, jaxglm.Objective)):
        at_start, at_middle, at_end = map(float, map(jax.jit(lambda w: f(w)), check.witness))
    assert at_middle - (at_start + at_end) / 2 == pytest.approx(check.gap, rel=0.05, abs=0)
    assert check.gap > 16 * check.noise > 0


def test_each_definition_is_reported():
    smooth, flat = jaxglm.check_convexity(jnp.cos, 0.0), jaxglm.check_convexity(margins.zero_one, 0.0)
    assert [smooth.hessian.confirmed, smooth.chord.confirmed, smooth.tangent.confirmed] == [True] * 3
    assert smooth.min_eigenvalue == pytest.approx(-1)
    assert (flat.hessian.violations, flat.chord.confirmed, flat.tangent.confirmed) == (0, True, True)


def test_the_region_is_respected():
    assert not jaxglm.check_convexity(jnp.cos, np.pi, radius=1.5).refuted
    assert all(abs(w - np.pi) <= 2 for w in jaxglm.check_convexity(jnp.cos, np.pi, radius=2).witness)
    assert not jaxglm.check_convexity(lambda w: w[0] ** 2 - w[1] ** 2, jnp.zeros(2), radius=[1, 0]).refuted


def test_points_outside_the_domain_are_skipped_and_counted():
    check = jaxglm.check_convexity(lambda w: (w * jnp.log(w)).sum(), jnp.ones(3))
    assert not check.refuted
    assert 0 < check.skipped < check.evaluated
    assert check.min_eigenvalue > 0


def test_eigenvalues_of_least_squares():
    X, y = problem("gaussian")
    check = jaxglm.check_convexity(jaxglm.objective(X, y, family="gaussian"), np.zeros(4))
    expected = np.linalg.eigvalsh(X.T @ X / len(y))
    np.testing.assert_allclose(check.eigenvalues, expected)
    np.testing.assert_allclose([check.min_eigenvalue, check.max_eigenvalue], expected[[0, -1]])
    assert check.condition_number == pytest.approx(np.linalg.cond(X) ** 2)


def test_ten_thousand_parameters_need_no_matrix(rng, monkeypatch):
    monkeypatch.delattr(Landscape, "derivatives")
    axis = rng.normal(size=10_000)
    axis /= np.linalg.norm(axis)
    check = jaxglm.check_convexity(lambda w: w @ w - 1.1 * (axis @ w) ** 2, np.zeros(10_000), samples=4)
    assert check.hessian.confirmed
    assert [check.min_eigenvalue, check.max_eigenvalue] == pytest.approx([-0.2, 2])
    assert "estimated" in check.plot("spectrum").get_title()


def cancelling(w):
    return (w + 1e4) ** 2 - 2e4 * w - 1e8


@pytest.mark.parametrize(
    "f",
    [
        cancelling,
        lambda w: jnp.stack([(w + 1e4) ** 2, -2e4 * w, -1e8]).sum(),
        lambda w: jax.lax.cond(w < 99, cancelling, abs, w),
        lambda w: jax.lax.scan(lambda w, _: (cancelling(w), None), w, length=1)[0],
        lambda w: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, cancelling(s[1])), (0, w))[1],
    ],
)
def test_the_noise_of_cancellation_is_seen_wherever_it_happens(f, rng):
    """A float32 near 1e8 is rounded to a multiple of 8, in whatever order a device adds."""
    values = jax.jit(jax.vmap(lambda signs: shaken(f, signs, jnp.float32(0.3))))(rng.choice([-1.0, 1.0], (8, 61)))
    assert 16 <= np.ptp(values) <= 200


def test_a_while_loop_is_searched_in_forward_mode():
    def halved(w):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] / 2), (0, w))[1]

    check = jaxglm.check_convexity(lambda w: halved(w) ** 2, 1.0, samples=4)
    assert (check.verdict, check.max_eigenvalue) == ("undecided", 1 / 8)
    assert f"no rule for while (test_convexity.py:{halved.__code__.co_firstlineno + 1})" in str(check)


def test_a_function_is_seen_as_it_is_now_and_compiled_once():
    sign = 1.0

    def f(w, data):
        return sign * ((data @ w) ** 2).sum()

    def both(rows):
        check = jaxglm.check_convexity(f, jnp.ones(2), data=put(rows), samples=2)
        return check.verdict, jaxglm.spectrum(f, jnp.ones(2), data=put(rows)).trace

    assert both(np.eye(2, dtype="f")) == ("proved", 4)
    with watched() as record:
        assert both(2 * np.eye(2, dtype="f")) == ("proved", 16)
    assert record.compilations == 0
    sign = -1.0
    assert both(np.eye(2, dtype="f")) == ("refuted", -4)


@pytest.mark.parametrize("kind", ["built-in", "not convex", "function"])
def test_no_rows_leave_the_device(kind, rng):
    def softmax_loss(w, data):
        return optax.softmax_cross_entropy_with_integer_labels(data[0] @ w, data[1]).mean() + (w**2).sum()

    rows = rng.normal(size=(6000, 2)), rng.integers(2, size=6000)
    family = "binomial" if kind == "built-in" else lambda eta, y: (jax.nn.sigmoid(eta) - y) ** 2
    with jax.enable_x64(True):
        f, w0, data = jaxglm.objective(*put(*rows), family=family), np.zeros(2), None
    if kind == "function":
        f, w0, data = softmax_loss, np.zeros((2, 2)), put(*rows)
    with watched() as record:
        check = jaxglm.check_convexity(f, w0, data=data, samples=2 if kind == "not convex" else None)
        found = jaxglm.spectrum(f, w0, data=data)
    assert 0 < max(record.fetched) < 6000
    assert check.verdict == ("refuted" if kind == "not convex" else "proved")
    scale, ridge = {"built-in": (1 / 4, 0), "not convex": (1 / 8, 0), "function": (1 / 2, 2)}[kind]
    assert found.largest[0] == pytest.approx(scale * np.linalg.norm(rows[0], 2) ** 2 / 6000 + ridge)


def test_sharded_rows(rng):
    rows, y = rng.normal(size=(8, 2)), rng.normal(size=8)
    check = jaxglm.check_convexity(jaxglm.objective(*jaxglm.shard(rows, y), family="gaussian"), np.zeros(2))
    assert [check.strong_convexity, check.smoothness] == pytest.approx(np.linalg.eigvalsh(rows.T @ rows / 8))


def test_is_psd_eagerly_and_under_jit_and_vmap():
    cases = [
        ([[2, 1], [1, 2]], True),
        ([[1, 1], [1, 1]], True),
        ([[0, 0], [0, 0]], True),
        ([[1, 5], [-5, 1]], True),
        ([[1e12, 0.9], [0.9, 1e-12]], True),
        ([[1e12, 1.1], [1.1, 1e-12]], False),
        ([[1, 2], [2, 1]], False),
        ([[0, 1e-9], [1e-9, 1]], False),
        ([[np.nan, 0], [0, 1]], False),
    ]
    matrices, expected = zip(*cases, strict=True)
    assert tuple(map(jaxglm.is_psd, matrices)) == expected
    assert tuple(jax.jit(jax.vmap(jaxglm.is_psd))(np.array(matrices))) == expected


def test_a_singular_gram_matrix_in_float32_is_psd():
    rows = X[:10].astype(np.float32)
    assert np.linalg.eigvalsh(rows.T @ rows)[0] < 0
    assert jaxglm.is_psd(rows.T @ rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "positive"),
        ({"radius": [1, 2]}, "shapes of w0"),
        ({"samples": 0}, "whole number"),
        ({"f": 3}, "Pass a function"),
        ({"f": lambda w: w * jnp.nan}, "not finite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.check_convexity(**{"f": jnp.square, "w0": 1.0} | options)
