import _thread
import signal
import threading
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_iris

import jaxglm
from jaxglm.analysis.sweeps import driver
from jaxglm.design.sparse import Sparse
from jaxglm.solvers.minibatches import batch_rows
from tests.problems import problem

pytestmark = pytest.mark.usefixtures("one_device")
SIZES = np.array([0.01, 0.3, 1.0, 0.1, 2.0])


def by_hand(X, y, sizes, steps, l2=0.0, weights=1.0, samples=None):
    """Logistic gradient descent in NumPy: the last parameters of each run."""
    w, weights = np.zeros((len(sizes), X.shape[1])), weights * np.ones(len(y))
    for step in range(steps):
        rows = np.arange(len(y)) if samples is None else np.asarray(samples[step])
        slopes = (expit(w @ X[rows].T) - y[rows]) * weights[rows] / weights.mean()
        w = w - np.asarray(sizes)[:, None] * (slopes @ X[rows] / len(rows) + l2 * w)
    return w


def test_the_two_thresholds_of_the_breast_cancer_data():
    X, y = load_breast_cancer(return_X_y=True)
    X = np.column_stack([np.ones(len(y)), (X - X.mean(axis=0)) / X.std(axis=0)])
    s = jaxglm.sweep(jaxglm.objective(X, y, family="binomial", l2=0.01), np.zeros(31))
    assert (round(s.global_threshold, 2), round(s.local_threshold, 1)) == (0.60, 9.0)
    assert s.threshold_bracket[0] < 9.0 < s.threshold_bracket[1] < 1.1 * s.threshold_bracket[0]
    # Finite is not the same as stable.
    assert np.isfinite(s.losses).all()
    assert set(s.outcomes[s.step_sizes > 9.1]) == {"oscillating"}
    assert s.outcomes[0] == "slow"
    assert s.minimum == pytest.approx(s.losses[s.step_sizes == s.best_step_size, -1][0]) == s.newton_losses[-1]
    assert s.params.dtype == np.float64
    assert not jax.enable_x64.value


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_it_finds_the_least_squares_threshold_in_any_units(unit):
    X, y = problem("gaussian")
    X = unit * X
    s = jaxglm.sweep(jaxglm.objective(X, y, family="gaussian"), np.zeros(4))
    low, *_, high = np.linalg.eigvalsh(X.T @ X / len(y))
    assert [s.global_threshold, s.local_threshold] == pytest.approx([2 / high] * 2, rel=1e-9, abs=0)
    assert s.observed_threshold == pytest.approx(2 / high, rel=0.01, abs=0)
    assert s.best_step_size == pytest.approx(2 / (low + high), rel=0.2, abs=0)
    assert ((s.outcomes == "diverged") == (s.step_sizes > 2 / high)).all()
    w = np.zeros(4)
    for _ in range(500):
        w += s.step_sizes[0] * X.T @ (y - X @ w) / len(y)
    np.testing.assert_allclose(s.params[0], w, rtol=1e-9)
    assert s.losses[0, -1] == pytest.approx(((y - X @ w) ** 2).mean() / 2)


def test_a_large_mean_costs_no_digits_and_is_no_oscillation():
    t = np.arange(6.0)
    X, y = np.column_stack([np.ones(6), 1.7e9 + 10 * t]), 3 + 5 * t
    s = jaxglm.sweep(jaxglm.objective(X, y, family="gaussian"), np.zeros(2))
    assert (s.stable == (s.step_sizes < s.local_threshold)).all()
    np.testing.assert_allclose(s.losses[s.stable, -1], ((y - s.params[s.stable] @ X.T) ** 2).mean(axis=1) / 2)


def test_outcomes_on_a_pytree_in_its_own_precision():
    def f(w):
        return 2 * ((w["a"] - 1) ** 2).sum() + w["b"] ** 2 + 5

    s = jaxglm.sweep(f, {"a": jnp.zeros(2), "b": 1}, [10, 0.001, 0.2, 0.5, 0.51], steps=100)
    assert s.outcomes.tolist() == ["diverged", "slow", "converged", "oscillating", "diverged"]
    assert (s.best_step_size, s.global_threshold, s.params["a"].dtype) == (0.2, None, np.float32)
    np.testing.assert_allclose(s.params["b"][1], 0.998**100, rtol=1e-5)


def test_nothing_is_best_where_every_run_diverges():
    s = jaxglm.sweep(jnp.square, 1.0, [2, 3], steps=20)
    assert (s.best_step_size, s.best_params, s.summary()) == (None, None, "every run diverged")


def test_swings_that_shrink_by_chance_are_not_divergence():
    X, y = load_iris(return_X_y=True)
    f = jaxglm.objective(X, y, family="multinomial", intercept=True, l2=0.01)
    s = jaxglm.sweep(f, np.zeros((5, 3)), np.linspace(0.28, 2, 40), steps=60)
    assert set(s.outcomes[s.losses[:, -1] > s.losses[:, 0]]) == {"oscillating"}


def test_nor_is_the_jitter_of_minibatches():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    f = jaxglm.objective(X, X @ [1, -2, 0.5] + rng.logistic(size=200) > 0, family="binomial", l2=0.01)
    assert set(jaxglm.sweep(f, np.zeros(3), [5, 10, 11, 12], batch_size=10).outcomes) == {"oscillating"}


def test_a_run_that_reaches_the_tolerance_and_leaves_has_not_converged():
    s = jaxglm.sweep(lambda w: w @ (np.array([1, 4]) * w) / 2, np.array([1, 1e-12]), [0.4, 0.55], steps=130)
    assert (s.losses.min(axis=1) < 1e-9).all()
    assert s.outcomes.tolist() == ["converged", "oscillating"]


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("batch_size", [None, 64])
def test_runs_equal_a_numpy_loop(store, batch_size, rng):
    X, y = problem("binomial")
    weights = rng.integers(3, size=200)
    f = jaxglm.objective(store(X), y, family="binomial", weights=weights, l2=0.1)
    s = jaxglm.sweep(f, np.zeros(4), SIZES, steps=12, batch_size=batch_size, seed=3)
    samples = batch_size and jax.vmap(lambda step: batch_rows(jax.random.key(3), step, 200, 64))(np.arange(12))
    w = by_hand(X, y, SIZES, 12, 0.1, weights, samples)
    np.testing.assert_allclose(s.params, w, rtol=1e-10)
    losses = np.average(np.logaddexp(0, w @ X.T) - y * (w @ X.T), axis=1, weights=weights) + 0.05 * (w**2).sum(axis=1)
    np.testing.assert_allclose(s.losses[:, -1], losses)


def test_wide_sparse_data_stay_sparse(rng, monkeypatch):
    X, y = scipy.sparse.random_array((300, 3000), density=0.01, rng=rng).tocsr(), rng.random(300) < 0.5
    expected, largest = by_hand(X.toarray(), y, SIZES, 5), np.linalg.norm(X.toarray(), 2) ** 2 / 300
    for method in ("to_array", "gram"):
        monkeypatch.delattr(Sparse, method)
    s = jaxglm.sweep(jaxglm.objective(X, y, family="binomial"), np.zeros(3000), SIZES, steps=5)
    np.testing.assert_allclose(s.params, expected, atol=1e-14)
    assert s.global_threshold == pytest.approx(8 / largest)
    assert s.local_threshold is None  # the classes are separable, so there is no minimum


def test_many_runs_on_many_rows_report_progress(monkeypatch):
    X, y = problem("binomial", n=100_001, p=2)
    sizes, amounts, totals = np.geomspace(0.01, 1, 301), [], []
    monkeypatch.setattr(driver, "progress", lambda _, total: totals.append(total) or nullcontext(amounts.append))
    s = jaxglm.sweep(jaxglm.objective(X, y, family="binomial"), np.zeros(2), sizes, steps=2)
    np.testing.assert_allclose(s.params[::50], by_hand(X, y, sizes[::50], 2), rtol=1e-10)
    assert sum(amounts) == pytest.approx(totals[0])
    assert len(amounts) > 2


def test_ctrl_c_stops_a_sweep_that_would_take_hours(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    X, y = problem("binomial", n=100_001, p=2)
    timer = threading.Timer(0.3, _thread.interrupt_main)
    monkeypatch.setattr(driver, "progress", lambda *_: nullcontext(lambda _: timer.ident or timer.start()))
    with pytest.raises(KeyboardInterrupt):
        jaxglm.sweep(jaxglm.objective(X, y, family="binomial"), np.zeros(2), np.geomspace(0.01, 1, 301), steps=10**5)


def test_optimizers_side_by_side_and_a_grid_of_penalties():
    X, y = problem("binomial")
    f = jaxglm.objective(X, y, family="binomial")
    heavy = partial(optax.sgd, momentum=0.5)
    s = jaxglm.sweep(f, np.zeros(4), SIZES, steps=30, optimizer=[optax.sgd, heavy], grid={"l2": [0.1, 0.2]})
    assert list(s) == [(name, l2) for name in ("sgd", "sgd(momentum=0.5)") for l2 in (0.1, 0.2)]
    for l2 in (0.1, 0.2):
        np.testing.assert_allclose(s["sgd", l2].params, by_hand(X, y, SIZES, 30, l2), rtol=1e-9)
        assert s["sgd(momentum=0.5)", l2].losses[0, -1] < s["sgd", l2].losses[0, -1]


def test_momentum_moves_the_threshold_as_theory_says():
    s = jaxglm.sweep(lambda w: w**2 / 2, np.ones(()), np.arange(0.15, 5, 0.1), grid={"momentum": [0.2, 0.8]})
    assert [s[beta].observed_threshold for beta in s] == pytest.approx([2 * 1.2, 2 * 1.8], rel=0.01)


@pytest.mark.parametrize("optimizer", [optax.adam, optax.lbfgs])
def test_the_default_step_sizes_suit_other_optimizers(optimizer):
    s = jaxglm.sweep(lambda w: 1e9 * ((w - np.array([1, 2])) ** 2).sum(), np.zeros(2), optimizer=optimizer, steps=300)
    np.testing.assert_allclose(s.params[s.step_sizes == s.best_step_size][0], [1, 2], rtol=1e-3)


def test_multinomial_runs_equal_gradient_descent(x64):
    X, y = problem("multinomial")
    f = jaxglm.objective(X, y, family="multinomial", intercept=True)
    s = jaxglm.sweep(f, np.zeros((5, 3)), SIZES, steps=10)
    np.testing.assert_allclose(s.params[1], jaxglm.gradient_descent(f, np.zeros((5, 3)), 0.3, steps=10).params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_sizes": [0.1, -1]}, "positive, finite"),
        ({"step_sizes": []}, "positive, finite"),
        ({"steps": 0}, "whole number"),
        ({"tolerance": 2}, "between 0 and 1"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"grid": {"momentun": [0.5]}}, "Did you mean 'momentum'"),
        ({"grid": {"momentum": [0.5]}, "optimizer": [optax.sgd, optax.adam]}, "adam has no option 'momentum'"),
        ({"grid": ["momentum"]}, "names with lists"),
        ({"grid": {"momentum": [[0.5]]}}, "Use tuples"),
        ({"grid": {"momentum": [0.5]}, "f": lambda w, momentum=0: w}, "Rename your parameter"),
        ({"optimizer": [optax.sgd, optax.sgd]}, "same name"),
        ({"optimizer": []}, "is empty"),
        ({"metrics": [abs]}, "names with functions"),
        ({"f": jaxglm.objective(np.eye(1), [0], family="binomial"), "has_aux": True}, "holds its data"),
        ({"grid": {"l2": [-1]}}, "zero or positive"),
        ({"grid": {"momentum": 0.5}}, "list of its values"),
        ({"grid": {"batch_size": [1]}, "batch_size": 1}, "twice"),
        ({"batch_size": 2}, "jaxglm.objective"),
        ({"f": lambda w, d: w, "data": (np.ones(3), np.ones(2)), "batch_size": 2}, "same rows"),
        ({"f": lambda w, d: w, "data": np.ones(3), "batch_size": 4}, "1 to the 3 rows"),
        ({"f": lambda w, X, y: w, "data": (np.ones(3), np.ones(3))}, "needs a value for 'y'"),
        ({"f": lambda w, d: w, "data": np.array(["a"])}, "arrays of numbers"),
        ({"f": lambda w: (w, w)}, "has_aux=True"),
        ({"has_aux": True}, "a pair"),
        ({"seeds": [1, 1]}, "different whole numbers"),
        ({"seeds": 0}, "at least 1"),
        ({"metrics": {"size": abs}, "select": "sise"}, "Choose from 'loss', 'size'"),
        ({"metrics": {"seed": abs}}, "two columns"),
        ({"metrics": {"both": lambda w: jnp.stack([w, w])}}, r"metrics\['both'\] must return one number"),
        ({"metrics": {"host": np.exp}}, r"cannot trace metrics\['host'\]"),
        ({"dtype": "float16"}, "float32"),
        ({"optimizer": lambda size: size}, "must return an optax optimizer"),
        ({"w0": np.nan}, "not finite"),
        ({"w0": np.ones(2)}, "one number"),
        ({"f": np.exp}, "jax.numpy"),
        ({"f": lambda w: jnp.log(-w)}, "domain"),
        ({"f": jaxglm.objective(np.eye(2), [0, 1], family="binomial")}, r"must be \(2,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.sweep(**{"f": jnp.square, "w0": 1.0} | options)


def test_float64_under_strict_promotion():
    curvatures = np.linspace(1, 2, 1100)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        s = jaxglm.sweep(jaxglm.objective([[2.0]], [6.0], family="gaussian"), np.zeros(1), steps=20)
        e = jaxglm.spectrum(lambda w: curvatures @ w**2 / 2, np.zeros(1100), k=1, products=100)
    np.testing.assert_allclose([*s.best_params, s.local_threshold, *e.largest], [3, 0.5, 2], rtol=1e-2)


def test_a_traced_start_is_refused_with_a_remedy():
    with pytest.raises(jaxglm.InputError, match=r"under jit.*gradient_descent"):
        jax.jit(lambda w0: jaxglm.sweep(jnp.square, w0).params)(1.0)
