"""`newton` with a penalty, and without a Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression

import jaxglm
from jaxglm.penalties import Penalty, box, group_l1, l1, l2, quadratic
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.expansions import expander
from jaxglm.solvers.functions import penalty_for


def correlated(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 2 * rng.normal(size=(n, 1))
    return X, 1 + X[:, :4] @ [2, -2, 1, 0.5] + rng.normal(size=n)


def squared_loss(w, data):
    return ((data[0] @ w - data[1]) ** 2).mean() / 2


def assert_matches_differences(function, point, rtol=1e-6):
    both = jax.jit(jax.value_and_grad(function))  # one compilation serves every point
    gradient = both(point)[1]
    differences = [(both(point + h)[0] - both(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(len(point))]
    assert abs(gradient).min() > 0
    assert_allclose(gradient, differences, rtol=rtol)


@pytest.mark.parametrize("shape", [(40, 120), (100, 1100)])
def test_elastic_net_with_a_spared_intercept(shape, x64):
    X, y = correlated(*shape)
    f = jaxglm.objective(scipy.sparse.csr_array(X) if shape[1] > 1024 else X, y, family="gaussian", intercept=True)
    for lasso, ridge in [(0.3, 0.0), (0.02, 0.01), (100.0, 0.0)]:
        peer = ElasticNet(lasso + ridge, l1_ratio=lasso / (lasso + ridge), tol=1e-13, max_iter=10**6).fit(X, y)
        solution = jaxglm.newton(f, np.zeros(shape[1] + 1), penalty=l1(lasso) + l2(ridge))
        assert solution.converged
        assert_allclose(solution.params, [peer.intercept_, *peer.coef_], atol=1e-7)
        assert_array_equal(solution.params[1:] == 0, peer.coef_ == 0)
        assert_allclose(solution.value, f(solution.params) + (l1(lasso) + l2(ridge)).value(peer.coef_), rtol=1e-7)


def test_bounds_are_met_exactly_under_vmap_in_float32():
    X, y = correlated(50, 8)

    def solved(upper):
        return jaxglm.newton(squared_loss, jnp.full(8, 5.0), data=(X, y), penalty=box(0.1, upper), history=True)

    uppers = np.float32([0.3, 0.7, np.inf])
    solutions = jax.jit(jax.vmap(solved))(uppers)
    assert solutions.converged.all()
    assert (solutions.history.params >= np.float32(0.1)).all()
    for params, upper in zip(solutions.params, uppers, strict=True):
        peer = scipy.optimize.lsq_linear(X, y, (0.1, upper), method="bvls")
        assert_allclose(params, peer.x, atol=1e-5)
        assert_array_equal((params == np.float32(0.1)) | (params == upper), peer.active_mask != 0)


def test_groups_leave_whole_and_are_differentiable(x64):
    X, y = correlated(80, 12)
    labels, rough = np.arange(12) // 3, np.diff(np.eye(12), axis=0)
    f = jaxglm.objective(X, y > 1, family="binomial")

    def solved(t):
        penalty = group_l1(t[0], labels) + l1(t[1]) + quadratic(t[2] * rough.T @ rough)
        return jaxglm.newton(f, np.zeros(12), penalty=penalty).params

    t = np.array([0.06, 0.01, 0.002])
    w = np.asarray(solved(t))
    pull = -(jax.grad(f)(w) + t[2] * rough.T @ rough @ w).reshape(4, 3)
    norms = np.linalg.norm(w.reshape(4, 3), axis=1)
    assert 0 < (norms == 0).sum() < 4
    for group, force, norm in zip(w.reshape(4, 3), pull, norms, strict=True):
        left = np.sign(force) * np.maximum(abs(force) - t[1], 0)
        assert np.linalg.norm(left) < t[0] if norm == 0 else np.allclose(left, t[0] * group / norm, atol=1e-12, rtol=0)
    assert_matches_differences(lambda t: solved(t) @ np.arange(12.0), t)


def test_derivatives_through_a_lasso_by_strength_bounds_and_data(x64):
    X, y = correlated(60, 10)

    def solved(t):
        data = X * (1 + t[3] * np.cos(np.arange(60))[:, None]), y + t[4] * X[:, 2]
        return jaxglm.newton(squared_loss, np.zeros(10), data=data, penalty=l1(t[0]) + box(t[1], t[2])).params

    t = np.array([0.2, -0.8, 1.1, 0.1, 0.1])
    assert_matches_differences(lambda t: solved(t) @ np.cos(np.arange(10)), t)


def test_a_non_convex_function_of_a_pytree_in_a_box(x64):
    def f(w):
        return (w["a"] * w["b"] - 1) ** 2 - w["c"] ** 2

    for start in [(0.0, 0.0, 0.0), (3.0, -1.0, 0.1)]:
        penalty = box(-2, {"a": 0.25, "b": 3, "c": 2})
        solution = jaxglm.newton(f, dict(zip("abc", start, strict=True)), penalty=penalty)
        assert solution.converged
        assert abs(solution.params["c"]) == 2
        assert_allclose(solution.value, -4 if solution.params["a"] < 0 else 0.0625 - 4)


def test_a_large_softmax_and_its_hypergradient(x64, rng):
    X = rng.normal(size=(300, 110)) * np.logspace(0, -2, 110) + 0.3
    y = (X[:, :10] + rng.gumbel(size=(300, 10))).argmax(axis=1)
    held_out = jaxglm.objective(X[200:], y[200:], family="multinomial", intercept=True)

    def solved(t):
        weights = 1 + t[1] * np.cos(np.arange(200))
        f = jaxglm.objective(X[:200], y[:200], family="multinomial", l2=t[0], weights=weights, intercept=True)
        return jaxglm.newton(f, np.zeros((111, 10)))

    solution, peer = solved(np.array([0.01, 0])), LogisticRegression(C=0.5, solver="newton-cg", tol=1e-11)
    assert solution.converged
    assert_allclose(solution.params[1:].T, peer.fit(X[:200], y[:200]).coef_, atol=1e-7)
    assert_matches_differences(lambda t: held_out(solved(t).params), np.array([0.01, 0.2]), rtol=1e-4)


def test_a_plain_function_of_a_matrix_is_preconditioned(x64, rng):
    X = (
        rng.normal(size=(400, 150))
        * np.maximum(np.logspace(2, -10, 150), 0.01)
        @ np.linalg.qr(rng.normal(size=(150, 150)))[0]
    )
    Y, w0 = rng.normal(size=(400, 7)), {"bias": jnp.zeros(7), "w": jnp.zeros((7, 150))}

    def f(params):
        return ((X @ params["w"].T - Y) ** 2).sum() / 2 + sum((part**2).sum() for part in params.values())

    @jax.jit
    def products(right):
        at = expander(f, w0, Penalty())(0 * right)
        options = {"relative": 1e-16, "max_steps": 5000}
        return [
            conjugate_gradients(at.times, right, precondition=p, **options).steps for p in (at.precondition, jnp.copy)
        ]

    with_sketch, without = products(rng.normal(size=1057))
    assert 5 * with_sketch < without
    assert_allclose(jaxglm.newton(f, w0).params["w"].T, np.linalg.solve(X.T @ X + 2 * np.eye(150), X.T @ Y), atol=1e-8)


def test_many_parameters_from_a_saddle():
    def f(w):
        return ((w["u"] * w["v"] - jnp.linspace(1, 2, 20_000)) ** 2 + (w["u"] - w["v"]) ** 2).mean()

    solution = jaxglm.newton(f, {"u": jnp.zeros(20_000), "v": jnp.zeros(20_000)})
    assert solution.converged
    assert_allclose(abs(solution.params["u"]), np.linspace(1, 2, 20_000) ** 0.5, rtol=1e-4)


def test_float32_brings_each_of_many_parameters_to_its_minimum(rng):
    counts = 0.5 + rng.poisson(np.exp(1 + 2 * np.sin(np.arange(100_000) / 500)))
    solution = jaxglm.newton(lambda w, y: (jnp.exp(w) - y * w).sum(), 0 * counts, data=counts)
    assert solution.converged and solution.params.dtype == np.float32
    assert_allclose(solution.params, np.log(counts), atol=5e-6, rtol=0)


def test_the_cuts_of_an_ordinal_objective_are_spared():
    f, w = jaxglm.objective(np.ones((3, 2)), [0, 1, 2], family="ordinal"), np.array([1.0, 2, -9, 9])
    assert penalty_for(f, w, l1(1) + l2(2) + box(0, None) + l1([1, 0, 0, 0])).value(w) == 9


@pytest.mark.parametrize(
    ("f", "w0", "options", "message"),
    [
        (jnp.sum, np.array([1j]), {}, "complex"),
        (jnp.sum, 0.0, {"penalty": 0.1}, "must come from jaxglm.penalties"),
        (jaxglm.objective([[1.0]], [1.0], family="gaussian"), np.zeros(1), {"data": 1.0}, "holds its own data"),
    ],
)
def test_refusals(f, w0, options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.newton(f, w0, **options)
