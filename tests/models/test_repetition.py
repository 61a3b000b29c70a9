"""Many fits in one process."""

import gc
import logging
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxglm
from jaxglm.solvers import repeated
from tests.problems import problem


def test_thirty_row_counts_compile_at_most_two_shapes(caplog):
    X, y = problem("binomial", 1000, 10)
    family = jaxglm.Family(lambda eta, y: 1.0625 * (jnp.log1p(jnp.exp(eta)) - y * eta), mean=jax.nn.sigmoid)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for n in np.linspace(500, 1000, 30).astype(int):
            jaxglm.fit(X[:n], y[:n], family=family, l2=1 / n)
    assert 1 <= sum(record.message.startswith("Compiling") for record in caplog.records) <= 2


@pytest.fixture
def compiled_at_once(monkeypatch):
    """Whether each fit took its steps in the compiled loop."""
    monkeypatch.setattr(repeated, "_EAGER_FITS", 0)
    taken = []

    def spy(*arguments):
        found = repeated.compiled_start(*arguments)
        taken.append(found is not None)
        return found

    monkeypatch.setattr("jaxglm.estimation.descent.compiled_start", spy)
    return taken


def test_a_shape_is_compiled_once_it_has_come_often(caplog):
    X, y = problem("binomial", 333, 4)
    first = jaxglm.fit(X, y, family="binomial")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        compiled = []
        for _ in range(40):
            last = jaxglm.fit(X, y, family="binomial")
            compiled.append(sum(record.message.startswith("Compiling") for record in caplog.records))
    assert compiled == [0] * 19 + [1] * 21
    np.testing.assert_allclose(last.coef, first.coef, rtol=1e-12)
    np.testing.assert_allclose(last.covariance, first.covariance, rtol=1e-10)
    assert (last.steps, last.deviance) == (first.steps, pytest.approx(first.deviance, rel=1e-13))


@pytest.mark.parametrize(
    ("family", "peer"), [("poisson", sm.families.Poisson()), ("gamma", sm.families.Gamma(sm.families.links.Log()))]
)
def test_compiled_steps_agree_with_statsmodels(family, peer, compiled_at_once, rng):
    X, y = problem(family, 200, 3)
    weights, offset = rng.integers(1, 4, 200), rng.normal(0, 0.1, 200)
    model = jaxglm.fit(X, y, family=family, weights=weights, offset=offset)
    expected = sm.GLM(y, sm.add_constant(X), peer, offset=offset, var_weights=weights).fit(tol=1e-13)
    assert compiled_at_once == [True]
    np.testing.assert_allclose(model.coef, expected.params, rtol=1e-6)
    np.testing.assert_allclose(model.std_errors, expected.bse, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "options"), [("multinomial", {}), ("multinomial", {"l2": 0.1, "covariance": "HC0"}), ("ordinal", {})]
)
def test_compiled_steps_serve_several_predictors(family, options, compiled_at_once, monkeypatch, rng):
    X = rng.normal(size=(120, 2))
    y = np.digitize(X[:, 0] + rng.logistic(size=120), [-1, 1])
    compiled = jaxglm.fit(X, y, family=family, **options)
    monkeypatch.setattr(repeated, "_EAGER_FITS", 100)
    eager = jaxglm.fit(X, y, family=family, **options)
    assert compiled_at_once == [True, False]
    np.testing.assert_allclose(compiled.coef, eager.coef, rtol=1e-10)
    np.testing.assert_allclose(compiled.std_errors, eager.std_errors, rtol=1e-7)


def test_compiled_steps_see_a_new_penalty_and_a_new_constant(compiled_at_once):
    X, y = problem("gaussian", 50, 2)
    for scale, l2 in [(1.5, 0.1), (2.5, 0.7)]:
        model = jaxglm.fit(X, y, family=lambda eta, y, by=np.array(scale): (by * y - eta) ** 2 / 2, l2=l2)  # noqa: B008
        centred = X - X.mean(axis=0)
        slopes = np.linalg.solve(centred.T @ centred / 50 + l2 * np.eye(2), centred.T @ (scale * y) / 50)
        np.testing.assert_allclose(model.coef[1:], slopes, rtol=1e-10)
    assert compiled_at_once == [True, True]


@pytest.mark.parametrize("family", ["poisson", "gamma", "multinomial"])
def test_compiled_steps_work_under_strict_settings(family, compiled_at_once, rng):
    X, y, weights = rng.normal(size=(40, 2)), 1 + np.arange(40) % 3, 1.0 * (np.arange(40) > 0)
    options = {"family": family, "weights": weights}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_infs(True):
        strict = jaxglm.fit(X, y, **options)
    np.testing.assert_allclose(strict.coef, jaxglm.fit(X, y, **options, max_steps=10).coef, atol=1e-12)
    with pytest.raises(jaxglm.ConvergenceError):
        jaxglm.fit(X, y, **options, max_steps=1)
    assert compiled_at_once == [True, False, False]


def test_compiled_steps_leave_separation_and_aliasing_to_the_iteration(compiled_at_once):
    X, y = problem("binomial", 60, 3)
    with pytest.raises(jaxglm.SeparationError):
        jaxglm.fit(X, X[:, 0] > 0, family="binomial")
    with pytest.warns(jaxglm.FitWarning, match="Partial separation"):
        assert jaxglm.fit(np.c_[X[:, :2], y * (X[:, 0] > 0)], y, family="binomial").coef[3] == np.inf
    with pytest.warns(jaxglm.FitWarning, match="Aliased"):
        assert jaxglm.fit(np.c_[X[:, :2], X[:, 0] - X[:, 1]], y, family="binomial").aliased == ["x2"]
    assert compiled_at_once == [False] * 3


def test_fits_in_a_loop_keep_no_memory():
    X, y = problem("poisson", 500)

    def held_after(count):
        for _ in range(count):
            jaxglm.fit(X.copy(), y, family="poisson").predict(X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        assert -held_after(20) + held_after(200) < 2 * X.nbytes
    finally:
        tracemalloc.stop()


def test_newton_keeps_nothing_that_a_function_closes_over():
    class Data:
        centre = 3.0

    def solve(data):
        assert jaxglm.newton(lambda w: (w - data.centre) ** 2, 0.0).params == 3
        return weakref.ref(data)

    reference = solve(Data())
    gc.collect()
    assert reference() is None


def test_threads_agree_to_the_last_bit():
    jobs = [(*problem(family, n), family) for family in ("binomial", "gamma") for n in (300, 150_000)]

    def fit(job):
        model = jaxglm.fit(*job[:2], family=job[2])
        return model.coef.tolist(), model.std_errors.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit, 3 * jobs)) == 3 * list(map(fit, jobs))
    assert not jax.config.jax_enable_x64
