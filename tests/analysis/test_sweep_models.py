"""Sweeps of any model: data, seeds, grids, metrics, penalties and honest verdicts."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris
from sklearn.linear_model import Lasso

import jaxglm
from jaxglm.analysis.sweeps import theory
from jaxglm.penalties import box, l1
from tests.problems import problem

pytestmark = pytest.mark.usefixtures("one_device")

IRIS = load_iris(return_X_y=True)
TRAINING, HELD_OUT = ([part[first::2] for part in IRIS] for first in (0, 1))


def standardised(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def init(key, width=8):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    shapes = {"W1": (4, width), "b1": (width,), "W2": (width, 3), "b2": (3,)}
    return {
        name: np.float32(rng.normal(size=shape) / shape[0] ** 0.5 * ("W" in name)) for name, shape in shapes.items()
    }


def network(w, data, activation=jax.nn.relu):
    logits = activation(data[0] @ w["W1"] + w["b1"]) @ w["W2"] + w["b2"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, data[1]).mean()


@pytest.fixture
def compilations():
    """The names of the programs that were compiled, or fetched from a cache on disk."""
    names = []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_dead_network_is_stuck_and_never_the_best(monkeypatch):
    monkeypatch.delattr(theory, "landscape_of")  # nor does a network pay for a search or a curvature
    s = jaxglm.sweep(network, init, [0.001, 0.01, 0.1, 3], data=IRIS)
    assert s.losses[-1, -1] == pytest.approx(np.log(3))
    assert (s.outcomes[0], s.outcomes[-1]) == ("slow", "stuck")
    assert "converged" not in s.outcomes
    assert (s.best_step_size, s.best_run) == (0.1, s.losses[:, -1].argmin())
    assert network(s.best_params, IRIS) == pytest.approx(s.losses[2, -1], rel=1e-4)
    assert len(s.recorded_steps) == 501  # so no spike is missed


def test_theory_is_left_out_for_a_network():
    data = standardised(IRIS[0]), IRIS[1]
    s = jaxglm.sweep(partial(network, activation=jnp.tanh), init, data=data, steps=200)
    assert (s.local_threshold, s.global_threshold, s.has_minimum) == (None, None, None)
    assert "theory" not in str(s)
    assert s.outcomes[0] == "slow"
    assert s.losses[s.best_run, -1] < 0.05
    assert 0.5 < s.observed_threshold < 10


def test_a_rough_run_that_ends_far_lower_beats_a_smooth_one():
    X, y = map(standardised, load_diabetes(return_X_y=True))

    def f(w):
        return ((X @ w - y) ** 2).mean() / 2 + 0.05 * abs(w).sum()

    s = jaxglm.sweep(f, np.zeros(10), [1e-4, 0.001, 0.01, 0.1, 0.3, 1], steps=1000)
    assert s.best_step_size == 0.01
    assert 0 < f(s.best_params) - f(Lasso(0.05, tol=1e-12).fit(X, y).coef_) < 1e-4
    assert s.observed_threshold is None


def test_a_quick_arrival_from_far_away_does_not_excuse_a_high_end(rng):
    f = jaxglm.objective(np.ones((64, 1)), 1e4 + rng.normal(size=64), family="gaussian")
    s = jaxglm.sweep(f, np.zeros(1), [0.03, 1], batch_size=1, steps=600, seeds=4)
    small, large = s.by_seed(s.losses[:, -1]).mean(axis=1)
    assert large > 1.2 * small
    assert s.best_step_size == 0.03
    assert "converged" not in s.outcomes[4:]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_after_a_far_start_a_run_at_many_times_the_minimum_has_not_converged(dtype):
    # The excess falls from 1e8 by (1 − 2η)² a step: to 7.7, to 0.0005 and to nothing.
    s = jaxglm.sweep(lambda w: (w - 1e4) ** 2 + 1, 0.0, [0.168, 0.239, 0.4], steps=20, dtype=dtype)
    np.testing.assert_allclose(s.losses[:, -1], 1 + 1e8 * (1 - 2 * s.step_sizes) ** 40, rtol=1e-3)
    assert s.outcomes.tolist() == ["slow", "converged", "converged"]
    assert s.steps_to_converge[2] == pytest.approx(np.log(1e-3 / 1e8) / np.log(0.2**2), rel=0.01)


def test_a_minimum_of_zero_is_not_reached_by_coming_down_a_steep_wall():
    def rosenbrock(w):
        return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2

    s = jaxglm.sweep(rosenbrock, np.array([30.0, 30.0]), [1e-6], steps=2000)
    assert 10 < s.losses[0, -1] < 1e-6 * s.losses[0, 0]
    assert s.outcomes[0] != "converged"
    # In a plain bowl the start is the only scale there is.
    bowl = jaxglm.sweep(jnp.square, np.array(1e4), [0.25], steps=12)
    assert bowl.steps_to_converge[0] == pytest.approx(np.log(1e-6) / np.log(0.25))


@pytest.mark.parametrize("lowest", [0, 1])
def test_a_flat_minimum_has_no_edge_of_stability(lowest):
    s = jaxglm.sweep(lambda w: w**4 + lowest, np.array(1.0), [0.1], steps=10)
    assert (s.has_minimum, s.local_threshold) == (True, None)


def test_soft_labels_bound_the_curvature_by_their_sums(rng):
    X, counts = rng.normal(size=(20, 2)), rng.multinomial(5, [0.5, 0.5], 20)
    s = jaxglm.sweep(jaxglm.objective(X, counts, family="multinomial"), np.zeros((2, 2)), [0.1], steps=10)
    assert s.global_threshold == pytest.approx(2 / np.linalg.eigvalsh(5 * X.T @ X / 20 / 2)[-1])


def test_one_endless_valley_of_a_network_does_not_rule_out_a_minimum():
    x, rng = np.linspace(-2, 2, 40)[:, None], np.random.default_rng(0)
    w0 = rng.normal(size=(1, 3)), np.zeros(3), rng.normal(size=3)
    s = jaxglm.sweep(lambda w: ((jnp.tanh(x @ w[0] + w[1]) @ w[2] - np.sin(2 * x[:, 0])) ** 2).mean(), w0, [0.1])
    assert s.has_minimum is None


def test_a_noise_floor_is_not_instability():
    X, y = load_breast_cancer(return_X_y=True)
    f = jaxglm.objective(standardised(X), y, family="binomial", intercept=True, l2=0.01)
    squares = jaxglm.objective(standardised(X), y, family="gaussian", intercept=True)
    sizes = np.geomspace(0.003, 30, 9)
    for steps in (200, 5000):
        assert jaxglm.sweep(f, np.zeros(31), sizes, batch_size=16, steps=steps).observed_threshold is None
        edge = jaxglm.sweep(squares, np.zeros(31), sizes, batch_size=16, steps=steps).threshold_bracket
        assert edge == pytest.approx((0.0949, 0.3), rel=0.01)  # 2/λmax is 0.15


@pytest.mark.parametrize("as_function", [False, True])
def test_separable_classes_have_no_minimum(as_function):
    X, y = standardised(IRIS[0]), 1.0 * (IRIS[1] == 0)
    f = jaxglm.objective(X, y, family="binomial")
    s = jaxglm.sweep((lambda w: optax.sigmoid_binary_cross_entropy(X @ w, y).mean()) if as_function else f, np.zeros(4))
    assert s.has_minimum is False
    assert "no minimum" in str(s)
    assert "converged" not in str(s)


def test_a_run_at_rest_in_a_higher_valley_is_stuck():
    s = jaxglm.sweep(lambda w: (w**2 - 1) ** 2 + 0.3 * w, np.array(1.5), [1e-30, 0.05, 0.2], steps=300)
    roots = np.sort(np.roots([4, 0, -4, 0.3]))
    np.testing.assert_allclose(s.params, [1.5, roots[2], roots[0]])
    assert (s.outcomes.tolist(), s.best_step_size) == (["slow", "stuck", "converged"], 0.2)


def test_seeds_a_grid_and_a_metric_in_one_call(compilations):
    def run(data, sizes):
        return jaxglm.sweep(
            network,
            init,
            sizes,
            data=data,
            steps=40,
            seeds=2,
            optimizer=optax.adam,
            grid={"batch_size": [16, None], "b2": [0.9, 0.999]},
            metrics={"held_out": lambda w: network(w, HELD_OUT)},
            select="held_out",
        )

    s = run(TRAINING, [0.001, 0.03, 1])
    assert compilations.count("jit(_advance)") == 2  # one for each batch size
    frame = s.to_frame()
    assert list(frame)[:7] == ["step_size", "seed", "batch_size", "b2", "outcome", "loss", "held_out"]
    assert list(s) == [(16, 0.9), (16, 0.999), (None, 0.9), (None, 0.999)]
    assert s.metrics["held_out"].shape == s.losses.shape == (24, len(s.recorded_steps))
    np.testing.assert_array_equal(frame["held_out"], s.metrics["held_out"][:, -1])
    means = frame.groupby(["step_size", "batch_size", "b2"], dropna=False, sort=False)["held_out"].mean()
    assert s.best.finals("held_out")[s.best.step_sizes == s.best_step_size].mean() == pytest.approx(means.min())
    assert pickle.loads(pickle.dumps(s)).best.settings == s.best.settings

    compilations.clear()
    run(HELD_OUT, [0.002, 0.02, 0.2])
    assert compilations == []

    # Any one run is that of `gradient_descent`.
    adam = partial(optax.adam, b2=0.9)
    alone = jaxglm.gradient_descent(network, init, 0.03, data=TRAINING, steps=40, optimizer=adam, batch_size=16, seed=1)
    np.testing.assert_allclose(s[16, 0.9].params["W2"][3], alone.params["W2"], atol=1e-4)
    assert s[16, 0.9].losses[3, -1] == pytest.approx(float(network(alone.params, TRAINING)), rel=1e-3)
    assert s[16, 0.9].metrics["held_out"][3, -1] == pytest.approx(float(network(alone.params, HELD_OUT)), rel=1e-3)
    assert network(s.best_params, HELD_OUT) == pytest.approx(s.best.finals("held_out")[s.best.best_run], rel=1e-4)


def test_the_best_goes_by_the_mean_over_seeds():
    # From 1, one step of 0.25 lands on the minimum. From 2, it leaps far past it.
    def start(key):
        return 1.0 + int(jax.random.key_data(key)[-1])

    s = jaxglm.sweep(lambda w: w**4, start, [0.05, 0.25], steps=1, seeds=2)
    np.testing.assert_allclose(s.params, [0.8, 0.4, 0, -6], atol=1e-6)
    assert s.best_step_size == 0.05
    assert s.best_params == pytest.approx(0.4)


def test_options_of_the_loss_and_of_the_start_with_noise_and_aux():
    def f(w, key, spread=0.0, centre=0):
        target = centre + spread * jax.random.normal(key, w.shape)
        return ((w - target) ** 2).mean() * len(w) / 2, {"mean": w.mean(), "all": w}

    grid = {"size": [3, 600], "spread": [0, 0.5], "centre": [7]}
    s = jaxglm.sweep(f, lambda key, size: jnp.zeros(size), [0.5], steps=30, seeds=[4, 9], grid=grid, has_aux=True)
    np.testing.assert_allclose(s[3, 0, 7].params, 7)
    assert list(s.metrics) == ["mean"]
    np.testing.assert_allclose(s[3, 0, 7].metrics["mean"][0], 7 - 7 * 0.5**s.recorded_steps, atol=1e-5)
    # New noise at each step and for each seed leaves w with a variance of η/(2 − η) times its own.
    noisy = s[600, 0.5, 7].params
    np.testing.assert_allclose(noisy.var(axis=1), 0.25 / 3, rtol=0.2)
    assert abs(np.corrcoef(noisy)[0, 1]) < 0.15


def test_a_grid_reaches_the_start_of_an_objective():
    f = jaxglm.objective(np.ones((2, 1)), [1.0, 3.0], family="gaussian")
    s = jaxglm.sweep(f, lambda key, at=0.0: np.full(1, at), [0.5], steps=1, grid={"at": [4.0, 10.0]})
    np.testing.assert_allclose(s.params, [[3], [6]])


@pytest.mark.parametrize("every", [2, 100])
def test_few_records_change_no_verdict(every):
    s = jaxglm.sweep(lambda w: (w - 1) ** 2, 0.0, [0.001, 0.3, 1, 1.05], steps=100, record_every=every)
    assert s.outcomes.tolist() == ["slow", "converged", "oscillating", "diverged"]
    np.testing.assert_allclose(s.losses[0], 0.998 ** (2 * np.arange(0, 101, every)), rtol=1e-5)


def test_sharpness_as_a_metric():
    def f(w):
        return (w**4).sum()

    s = jaxglm.sweep(f, jnp.ones(2), [0.1], steps=5, record_every=2, metrics={"top": partial(jaxglm.sharpness, f)})
    assert s.recorded_steps.tolist() == [0, 2, 4, 5]
    np.testing.assert_allclose(s.metrics["top"], 12 * (s.losses / 2) ** 0.5, rtol=1e-5)


def test_a_warm_up_is_vectorised(compilations):
    def schedule(size):
        return optax.warmup_cosine_decay_schedule(0, size, 3, 10, end_value=0.01)

    sizes, run = np.geomspace(0.1, 1, 6), partial(jaxglm.sweep, lambda w: w**2 / 2, np.ones(()), steps=10)
    s = run(sizes, optimizer=lambda size: optax.sgd(schedule(size)))
    compilations.clear()
    run(sizes / 2, optimizer=lambda size: optax.sgd(schedule(size)))
    assert compilations == []
    np.testing.assert_allclose(s.params, [np.prod(1 - schedule(size)(np.arange(10))) for size in sizes], atol=1e-6)


def test_each_call_sees_the_loss_the_optimizer_and_the_metrics_as_they_are_now():
    now = {}

    def row_loss(eta, y):
        return (eta - y - now["shift"]) ** 2 / 2

    def optimizer(size):
        return optax.sgd(size * now["pace"])

    def f(w):
        return row_loss(w[0], 1.0)

    metrics = {"scaled": lambda w: now["unit"] * w[0]}
    for now["shift"], now["pace"], now["unit"] in [(0.0, 1.0, 1.0), (3.0, 0.5, 10.0)]:
        for loss in (f, jaxglm.objective(np.ones((2, 1)), [1.0, 1.0], family=row_loss)):
            s = jaxglm.sweep(loss, np.zeros(1), [0.5], steps=1, optimizer=optimizer, metrics=metrics)
            expected = 0.5 * now["pace"] * (1 + now["shift"])
            assert (s.params[0, 0], s.metrics["scaled"][0, -1]) == pytest.approx((expected, now["unit"] * expected))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_proximal_steps_reach_the_lasso_with_exact_zeros(kind):
    X, y = problem("gaussian")
    f = jaxglm.objective(scipy.sparse.csr_array(X) if kind == "sparse" else X, y, family="gaussian", intercept=True)
    s = jaxglm.sweep(f, np.zeros(5), [1e-4, 0.3], steps=150, penalty=l1(0.4), grid={"momentum": [0, 0.5]})
    lasso = Lasso(0.4, tol=1e-14).fit(X, y)
    assert 0 < np.count_nonzero(lasso.coef_) < 4
    least = ((lasso.predict(X) - y) ** 2).mean() / 2 + 0.4 * abs(lasso.coef_).sum()
    for each in s.values():
        assert each.outcomes.tolist() == ["slow", "converged"]
        np.testing.assert_allclose(each.best_params, [lasso.intercept_, *lasso.coef_], rtol=1e-8)
        assert [each.minimum, each.losses[1, -1]] == pytest.approx([least, least])


def test_a_grid_of_strengths_within_bounds():
    target = np.array([3, 0.5, -2])
    s = jaxglm.sweep(
        lambda w: ((w - target) ** 2).sum() / 2, np.full(3, -5.0), [0.5], penalty=box(0, 2.5), grid={"l1": [0.25, 1]}
    )
    np.testing.assert_allclose(s.params, [[2.5, 0.25, 0], [2, 0, 0]])


def test_minibatches_of_many_rows_are_judged_on_all_of_them_at_few_steps():
    X, y = problem("gaussian", n=50_000)

    def f(w, data, scale):
        return scale * ((data[0] @ w - data[1]) ** 2).mean()

    s = jaxglm.sweep(
        f, np.zeros(4), [0.01, 0.1], data=(X, y), batch_size=8, steps=20, seeds=2, grid={"scale": [1, 0.5]}
    )
    assert s.recorded_steps.tolist() == [0, 5, 10, 15, 20]
    np.testing.assert_allclose(s.losses[:, -1], s.to_frame()["scale"] * ((s.params @ X.T - y) ** 2).mean(axis=1))


def test_a_grid_of_l2_spares_the_intercepts_of_several_predictors():
    X, y = problem("poisson")
    f = partial(jaxglm.objective, X, y, family="zero_inflated_poisson", intercept=True)
    gridded = jaxglm.sweep(f(), np.ones(6) / 4, [0.1], steps=3, grid={"l2": [0.5]})
    np.testing.assert_allclose(gridded.losses, jaxglm.sweep(f(l2=0.5), np.ones(6) / 4, [0.1], steps=3).losses)


def test_a_minimum_at_a_kink_is_not_taken_for_none():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    y = 1.0 * (X @ [1, -1, 0.5] + rng.logistic(size=60) > 0)
    s = jaxglm.sweep(lambda w: abs(X @ w - y).mean(), jnp.zeros(3), [0.001], steps=10)
    assert s.has_minimum is not False
    assert s.minimum == pytest.approx(y.mean(), rel=1e-3)  # the least absolute deviations are those from 0


@pytest.mark.parametrize(
    ("f", "has_minimum"),
    [(lambda w: w**3 + w**4, None), (lambda w: -jnp.log(w), False), (lambda w: (w - 0.3) ** 4, True)],
    ids=["inflection", "endless fall", "flat minimum"],
)
def test_fading_curvature_alone_does_not_make_a_minimum(f, has_minimum):
    assert jaxglm.sweep(f, np.float32(1), [0.1], steps=10).has_minimum is has_minimum
