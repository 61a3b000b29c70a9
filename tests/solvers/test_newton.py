import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import Status
from tests.problems import irls, problem

G = np.column_stack([np.ones(8), [0, 0, 0, 0, 1, 1, 1, 1]])
B = np.array([1, 0, 0, 0, 1, 1, 1, 0])


def rosenbrock(w):
    return (1 - w["x"]) ** 2 + 100 * (w["y"][0] - w["x"] ** 2) ** 2


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
def test_reaches_the_maximum_likelihood(family, x64):
    X, y = problem(family)
    solution = jaxglm.newton(jaxglm.objective(X, y, family=family, intercept=True), np.zeros(5))
    assert solution.converged
    assert solution.steps <= (1 if family == "gaussian" else 8)
    assert_allclose(solution.params, irls(X, y, family)[0], atol=1e-11)


def test_one_step_is_the_textbook_one(x64):
    step = np.linalg.solve(G.T @ G / 4, G.T @ (B - 0.5))
    solution = jaxglm.newton(jaxglm.objective(G, B, family="binomial"), np.zeros(2), max_steps=1)
    assert_allclose(solution.params, step)
    assert solution.status == Status.MAX_STEPS


@pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-5), (True, 1e-12)])
def test_bad_starts_under_vmap(wide, tolerance):
    with jax.enable_x64(wide):
        f = jaxglm.objective(G, B, family="binomial")
        starts = jnp.array([[0.0, 0], [4, 0], [-30, 60], [500, 0]])
        solutions = jax.jit(jax.vmap(lambda w0: jaxglm.newton(f, w0)))(starts)
        assert solutions.converged.all()
        assert_allclose(solutions.params, np.tile([-np.log(3), 2 * np.log(3)], (4, 1)), rtol=tolerance)


@pytest.mark.parametrize("wide", [False, True])
def test_any_function_of_a_pytree_with_history(wide):
    with jax.enable_x64(wide):
        solution = jaxglm.newton(rosenbrock, {"x": -1.2, "y": jnp.array([1])}, history=True)
        assert solution.converged
        assert_allclose([solution.params["x"], solution.params["y"][0]], 1, rtol=1e-5)
        values = np.asarray(solution.history.values)
        assert_allclose(values[0], 24.2, rtol=1e-6)
        assert len(values) == 101
        assert (np.diff(values) <= 0).all()
        assert solution.history.params["x"][-1] == solution.params["x"]


@pytest.mark.parametrize(
    ("f", "w0", "least"),
    [
        (lambda w: (w[0] ** 2 - 1) ** 2 + w[1] ** 2, [0.0, 0.0], 0),  # starts on a saddle
        (lambda w: (w[0] ** 2 - 1) ** 2 + w[1] ** 2, [0.0, 3.0], 0),  # heads straight for one
        (lambda w: jnp.cos(w).sum(), [0.1, 0.0], -2),
        (lambda w: (w[0] + w[1] - 1) ** 2 + 5, [3.0, 4.0], 5),  # singular everywhere
        (lambda w: (w**4).sum(), [1.0, -2.0], 0),  # singular at the minimum
        (lambda w: ((w - 1) ** 4).sum() + 1, [3.0, -2.0], 1),
        (lambda w: jnp.where(abs(w) < 1, w**2 / 2, abs(w) - 0.5).sum(), [50.0, -7.0], 0),  # no curvature at the start
        (lambda w: (w - jnp.log(w)).sum(), [30.0, 0.01], 2),  # a full step leaves the domain
    ],
)
def test_indefinite_and_singular_hessians(f, w0, least, x64):
    solution = jaxglm.newton(f, jnp.array(w0))
    assert solution.converged
    assert_allclose(solution.value, least, atol=1e-12)


@pytest.mark.parametrize(("unit", "scale", "constant"), [(1e-9, 1e-20, 0), (1e9, 1e20, 0), (1, 1, 1e12)])
def test_stopping_is_free_of_units(unit, scale, constant, x64):
    def f(w, data):
        return data[1] * (jnp.exp(w / data[0]) - 2 * w / data[0]) + data[2]

    solution = jaxglm.newton(f, 0.0, data=np.array([unit, scale, constant]))
    assert solution.converged
    assert_allclose(solution.params / unit, np.log(2), rtol=1e-12)


@pytest.mark.parametrize("wide", [False, True])
def test_no_convergence_without_a_minimum(wide):
    x = np.array([0, 0, 0, 0, 1, 1, 1])[:, None]
    with jax.enable_x64(wide):
        for X, y in [(x, x[:, 0]), (x, [0, 1, 0, 1, 1, 1, 1]), (1 - x, [0, 1, 0, 1, 1, 1, 1])]:
            f = jaxglm.objective(X, y, family="binomial", intercept=True)
            assert jaxglm.newton(f, np.zeros(2), max_steps=2000).status == Status.STALLED
        assert not jaxglm.newton(lambda w: -w, 0.0).converged
        assert jaxglm.newton(jnp.log, -1.0).status == Status.NON_FINITE


def test_unpenalised_multinomial_is_singular_but_solved(x64):
    X, y = problem("multinomial")
    solution = jaxglm.newton(jaxglm.objective(X, y, family="multinomial", intercept=True), np.zeros((5, 3)))
    assert solution.converged
    assert_allclose(solution.params - solution.params[:, :1], jaxglm.fit(X, y, family="multinomial").coef, atol=1e-9)


def central_differences(f, x, direction, h=1e-4):
    ahead, here, behind = f(x + h * direction), f(x), f(x - h * direction)
    return (ahead - behind) / (2 * h), (ahead - 2 * here + behind) / h**2


@pytest.mark.parametrize("solver", ["gamma", "least squares"])
def test_derivatives_of_the_solution_to_second_order(solver, x64, rng):
    X, y = problem("gamma", 60, 3)
    weights = rng.integers(0, 3, 60) * 1.0
    moves = rng.normal(size=X.shape), y * rng.normal(size=60), rng.random(60) * (weights > 0)

    @jax.jit
    def solved(t):
        data = X + t[0] * moves[0], y + t[1] * moves[1]
        options = {"weights": weights + t[2] * moves[2], "l2": 0.1 + t[3], "intercept": True}
        if solver == "least squares":
            return jaxglm.least_squares(*data, **options).params @ jnp.arange(4.0)
        f = jaxglm.objective(*data, family="gamma", **options)  # its expected Hessian would be wrong
        return jaxglm.newton(f, jnp.zeros(4)).params @ jnp.arange(4.0)

    t = jnp.zeros(4)
    gradient, hessian = jax.grad(solved)(t), jax.hessian(solved)(t)
    for direction in [*np.eye(4), np.ones(4)]:
        slope, curvature = central_differences(solved, t, direction)
        assert_allclose(gradient @ direction, slope, rtol=1e-6, atol=1e-10)
        assert_allclose(direction @ hessian @ direction, curvature, rtol=1e-4, atol=1e-6)


def test_derivative_from_a_warm_start_and_by_a_zero_weight(x64):
    assert_allclose(jax.grad(lambda a: jaxglm.newton(lambda w: jnp.exp(w) - a * w, jnp.log(2.0)).params)(2.0), 0.5)

    def mean(weights):
        return jaxglm.least_squares(np.ones((3, 1)), [1.0, 3.0, 8.0], weights=weights).params[0]

    assert_allclose(jax.grad(mean)(jnp.array([1.0, 1, 0])), [-0.5, 0.5, 3])


def test_no_derivative_without_convergence(x64):
    def solved(l2):
        return jaxglm.newton(jaxglm.objective(G, B, family="binomial", l2=l2), jnp.ones(2), max_steps=1).params[0]

    assert np.isfinite(solved(0.1))
    assert np.isnan([jax.grad(solved)(0.1), jax.jacfwd(solved)(0.1), jax.hessian(solved)(0.1)]).all()


@pytest.mark.parametrize(
    ("f", "starts", "best", "wide"),
    [
        (lambda w: (jax.nn.sigmoid(w) - 0.7) ** 2, [-1, -8, 3, 12, 165], np.log(7 / 3), False),
        (lambda w: w**3 + w**4, [1, 0, 0.01], -0.75, True),
        (lambda w: 1 - jnp.exp(-((w - 1) ** 2)), [1.7, 4, 30], 1, True),
    ],
)
def test_plateaus_and_inflections_are_left_behind(f, starts, best, wide):
    with jax.enable_x64(wide):
        for start in starts:
            solution = jaxglm.newton(f, float(start))
            assert solution.converged, start
            assert_allclose(solution.params, best, rtol=1e-9 if wide else 1e-3)


def test_one_saturated_parameter_among_others(x64):
    chances = np.array([0.7, 0.2, 0.5])
    for start in ([-8.4845, 3.0639, -2.8789], [-0.5485, 1.6216, 5.8053], [80.0, 0, -50]):
        solution = jaxglm.newton(lambda w: ((jax.nn.sigmoid(w) - chances) ** 2).sum(), np.array(start))
        assert_allclose(jax.nn.sigmoid(solution.params), chances)


def test_a_local_minimum_is_kept_and_a_level_function_has_none_to_show(x64):
    assert_allclose(jaxglm.newton(lambda w: 3 * w**4 + 4 * w**3 - 12 * w**2, 1.0).params, 1)
    assert jaxglm.newton(lambda w: 1 - jnp.exp(-((w - 1) ** 2).sum()), np.array([90.0, -40])).status == Status.STALLED


@pytest.mark.parametrize(
    ("f", "size", "least"),
    [
        (lambda w: (w[0] * w[1] - 1) ** 2, 2, 0),
        (lambda w: ((w[:8].reshape(4, 2) @ w[8:].reshape(2, 4) - np.diag([4.0, 3, 2, 1])) ** 2).sum(), 16, 5),
    ],
)
def test_no_start_ends_at_a_saddle(f, size, least, x64, rng):
    for start in [np.zeros(size), np.resize([3.0, -1], size), *3 * rng.normal(size=(100, size))]:
        solution = jaxglm.newton(f, start)
        assert solution.converged
        assert_allclose(solution.value, least, atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "offsets", "best"),
    [
        (lambda eta, y: (jax.nn.sigmoid(eta) - 0.7 - y) ** 2, [-1, -6], np.log(7 / 3)),
        (lambda eta, y: (eta - y) ** 3 + (eta - y) ** 4 + 1, [1, 0], -0.75),
    ],
)
@pytest.mark.filterwarnings("ignore:No standard error")
def test_fit_leaves_the_plateaus_of_an_own_loss(loss, offsets, best):
    for offset in offsets:
        model = jaxglm.fit(np.ones((2, 1)), [0, 0], family=loss, offset=np.full(2, offset), intercept=False)
        assert_allclose(model.coef + offset, best, rtol=1e-7)


def test_fit_refuses_a_start_from_which_nothing_can_be_seen():
    with pytest.raises(jaxglm.ConvergenceError, match="level all around"):
        jaxglm.fit([0, 1, 2], [500, 501, 503], family=lambda eta, y: 1 - jnp.exp(-((eta - y) ** 2)), start=[0, 0])


def test_tall_data_outside_jit_give_the_same_answer(x64):
    X, y = problem("binomial", 70_000, 15)
    f = jaxglm.objective(X, y, family="binomial", weights=1 + y, l2=1e-3, intercept=True)
    eager, traced = jaxglm.newton(f, np.zeros(16)), jax.jit(lambda: jaxglm.newton(f, np.zeros(16)))()
    assert eager.converged
    assert_allclose(eager.params, traced.params, atol=1e-10, rtol=0)
    assert_allclose(eager.value, traced.value, rtol=1e-13)
    X[:, 0] = y * (np.arange(len(y)) % 50 == 0)  # these rows are separated
    assert not jaxglm.newton(jaxglm.objective(X, y, family="binomial", intercept=True), np.zeros(16)).converged


def test_a_parameter_whose_square_overflows_is_no_minimum():
    assert jaxglm.newton(lambda w: -jnp.sqrt(w), np.float32(1)).status != Status.CONVERGED


def test_data_on_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    X, y = (np.float32(part) for part in problem("gaussian"))
    data = jax.device_put((X, y), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    found = jaxglm.newton(lambda w, data: ((data[0] @ w - data[1]) ** 2).sum(), np.zeros(X.shape[1], "f4"), data=data)
    assert_allclose(found.params, np.linalg.lstsq(X, y)[0], atol=1e-4)
