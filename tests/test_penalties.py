import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm import InputError
from jaxglm.penalties import box, group_l1, l1, l2, quadratic

W = np.array([3.0, -4.0, 0.0, 0.5])
LABELS = ["b", "b", "a", "a"]
Q = np.diff(np.eye(4), axis=0).T @ np.diff(np.eye(4), axis=0)
NONSMOOTH = {
    "l1": l1([1, 2, 0, 1]),
    "box": box(-1, [1, 1, 0, np.inf]),
    "l1 in a box": l1(0.6) + box(None, 2) + box(-1, 7),
    "groups": group_l1([2, 1], LABELS),
    "sparse groups": group_l1(1.0, LABELS) + l1(0.2),
}


@pytest.mark.parametrize("xp", [np, jnp])
def test_values_add(xp):
    penalty = sum([l1(2), l1([1, 0, 0, 0]), l2(3), group_l1([10, 100], LABELS), quadratic(Q)])
    smooth = 1.5 * 25.25 + (49 + 16 + 0.25) / 2
    assert_allclose(penalty.smooth(xp.asarray(W)), smooth)
    assert_allclose(penalty.value(xp.asarray(W)), 18 + smooth + 505)
    assert box(-4, 3).value(xp.asarray(W)) == 0
    assert box(0).value(xp.asarray(W)) == np.inf


@pytest.mark.parametrize("penalty", NONSMOOTH.values(), ids=NONSMOOTH)
def test_no_point_beats_the_prox_and_only_there_the_gap_is_zero(penalty, rng, x64):
    for centre in 2 * rng.normal(size=(5, 4)):
        best = penalty.prox(centre, 0.7)
        assert_allclose(jax.jit(type(penalty).prox)(penalty, centre, 0.7), best)
        rivals = best + rng.normal(size=(60, 4)) * rng.choice([0, 1e-3, 1], (60, 4))
        values = [((w - centre) ** 2).sum() / 1.4 + penalty.value(w) for w in (best, *rivals)]
        assert values[0] == min(values)
        flat, other = penalty.on(best), penalty.prox(centre + 9, 0.7)
        assert_allclose(flat.optimality_gap(best, (best - centre) / 0.7), 0, atol=1e-14)
        assert (other == best).all() or abs(flat.optimality_gap(other, (other - centre) / 0.7)).max() > 1e-3


def test_strengths_for_a_pytree():
    params = {"bias": jnp.array(2.0), "layers": [jnp.ones((2, 2)), jnp.ones(1)]}
    penalty = l1({"bias": 0, "layers": 0.5}) + l1({"bias": 0.25, "layers": [np.array([0, 1]), 0]}) + l1(0.25)
    shrunk = penalty.prox(params, 1.0)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(shrunk)) == {
        "bias": 1.5,
        "layers": [[[0.25, 0.25], [0, 0]], [0.25]],
    }
    assert_allclose(group_l1(1, {"bias": 7, "layers": [np.array([3, 7]), 7]}).value(params), 2**0.5 + 7**0.5)


def test_rows_of_a_matrix_and_a_spared_intercept():
    w = np.array([[9.0, 9], [3, 4], [0, 1]])
    penalty = (l1(1) + group_l1(10, [0, 1]) + quadratic(np.ones((2, 2)))).on(w, intercept=True)
    assert_allclose(penalty.value(w), 8 + 60 + 17)
    assert_array_equal(penalty.spares(w.ravel()), [1, 1, 0, 0, 0, 0])
    assert l1([1, 0, 0]).on(w, intercept=True).value(w) == 18


@pytest.mark.parametrize(
    ("penalty", "value"),
    [
        (l1(1) + l1([0, 0, 2]), 8 + 2),
        (l1([1, 0]) + l1([0.5, 0, 2]), 7 + 9 + 2),
        (l2([0, 0, 2]) + l2(2), 1 + 26),
        (box(0, 4) + box([-9, 0, 0], [9, 9, 9]), 0),
        (box(0, 4) + box(None, [8, 9, 9]), np.inf),
        (quadratic(2 * np.eye(2)) + quadratic(np.diag([0, 0, 2])) + quadratic(np.diag([2, 0, 0, 0, 0, 0])), 27 + 81),
    ],
)
def test_each_term_of_a_sum_spares_the_intercept_for_itself(penalty, value):
    w = np.array([[9.0, 9], [3, 4], [0, 1]])
    assert penalty.on(w, intercept=True).value(w) == value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: group_l1(1, LABELS) + box(0, 1), "no proximal step"),
        (lambda: group_l1(1, LABELS) + l2(1) + group_l1(1, [0, 1, 1, 0]), "no proximal step"),
        (lambda: group_l1([1, 2, 3], LABELS), "each of the 2 groups"),
        (lambda: l1(-1), "zero or positive"),
        (lambda: l2([1, np.nan]), "finite"),
        (lambda: box(0, 1) + box(2, 3), "No value lies between"),
        (lambda: (box(0, 1) + box([0, 2, 0, 0])).prox(W, 1), "No value lies between"),
        (lambda: quadratic(np.ones(3)), "square"),
        (lambda: quadratic(np.eye(3)).value(W), "3 rows"),
        (lambda: l1([1, 2]).value(W), "does not suit"),
        (lambda: l1({"a": 1}).value({"b": W}), "does not suit"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_traced_value_out_of_range_gives_nan():
    for make in (l1, lambda s: box(0, s), lambda s: group_l1(s, jnp.arange(4) // 2)):
        assert np.isnan(jax.jit(lambda s, make=make: make(s).prox(W, 1.0))(-1.0)).all()
