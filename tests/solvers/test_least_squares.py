from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from tests import accelerator
from tests.problems import irls, problem


def exact_solution(X, y):
    """The least-squares solution of the float64 problem, in rational arithmetic."""
    rows = [[Fraction(v) for v in (*x, target)] for x, target in zip(X.tolist(), y.tolist(), strict=True)]
    p = X.shape[1]
    system = [[sum(row[i] * row[j] for row in rows) for j in range(p + 1)] for i in range(p)]
    for i in range(p):
        system[i] = [v / system[i][i] for v in system[i]]
        for k in set(range(p)) - {i}:
            system[k] = [a - system[k][i] * b for a, b in zip(system[k], system[i], strict=True)]
    return np.array([float(row[-1]) for row in system])


traced = jax.jit(jaxglm.least_squares, static_argnames="intercept")


def both_ways(X, y, intercept=False, **options):
    """Concrete data go to BLAS, and traced ones to XLA."""
    return jaxglm.least_squares(X, y, intercept=intercept, **options), traced(X, y, intercept=intercept, **options)


def polynomial(low, high, n, degree, noise):
    x = np.linspace(low, high, n)
    X = x[:, None] ** np.arange(1, degree + 1)
    return X, 1 + X.sum(axis=1) + noise * np.random.default_rng(1).normal(size=n)


# Shaped like NIST's Wampler, Pontius and Filip sets.
ILL_CONDITIONED = [(0, 20, 21, 5, 0), (0, 20, 21, 5, 1e7), (1.5e5, 3e6, 40, 2, 1e9), (-9, -3, 82, 10, 1)]


@pytest.mark.parametrize("shape", ILL_CONDITIONED)
def test_ill_conditioned_polynomials_get_every_digit(shape, x64):
    X, y = polynomial(*shape)
    expected = exact_solution(np.column_stack([np.ones(len(y)), X]), y)
    assert_allclose(jaxglm.fit(X, y, family="gaussian").coef, expected, rtol=1e-10)
    hardest = shape == ILL_CONDITIONED[-1]
    for solution in both_ways(X, y, intercept=True) if hardest else [jaxglm.least_squares(X, y, intercept=True)]:
        assert solution.converged
        assert_allclose(solution.params, expected, rtol=1e-10)


def test_longley_matches_nist_certified_values():
    from statsmodels.datasets import longley

    data = longley.load()
    model = jaxglm.fit(np.asarray(data.exog), np.asarray(data.endog), family="gaussian")
    coef = [-3482258.63459582, 15.0618722713733, -0.0358191792925910, -2.02022980381683, -1.03322686717359]
    assert_allclose(model.coef, [*coef, -0.0511041056535807, 1829.15146461355], rtol=2.5e-14)
    assert_allclose(model.std_errors[[0, 1, 6]], [890420.383607373, 84.9149257747669, 455.478499142212], rtol=1e-9)
    assert_allclose([model.dispersion**0.5, model.r_squared], [304.854073561965, 0.995479004577296], rtol=1e-11)


def test_columns_in_very_different_units():
    X = np.column_stack([np.array([1, 4, 2, 8, 5, 7]) * 1e6, [0, 1, 1, 0, 0, 1]])
    assert_allclose(jaxglm.fit(X, [3, 14, 10, 17, 11, 20], family="gaussian").coef, [1, 2e-6, 5], rtol=1e-12)


@pytest.mark.parametrize("origin", [1.7e9, 1.7e12])
def test_large_mean_and_small_spread(origin):
    t = np.arange(6)
    assert_allclose(jaxglm.fit(origin + 10 * t, 3 + 5 * t, family="gaussian").coef[1], 0.5, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint16, object])
def test_narrow_input_is_fitted_in_float64(dtype):
    x = np.arange(2010, 2020).astype(dtype)
    model = jaxglm.fit(x, 2 * x - 4000, family="gaussian")
    assert_allclose(model.coef, [-4000, 2], rtol=1e-13)
    assert model.coef.dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_collinear_columns_are_named():
    g = np.array([0, 0, 0, 1, 1, 1, 1])
    with pytest.warns(jaxglm.FitWarning, match="Aliased: 'x1'"):
        model = jaxglm.fit(np.column_stack([g, 1 - g]), [1, 2, 3, 5, 6, 8, 9], family="gaussian")
    assert_allclose(model.predict([[0, 1], [1, 0]]), [2, 7])
    assert model.coef[2] == 0
    assert np.isnan(model.std_errors).tolist() == [False, False, True]
    assert "aliased" in next(line for line in str(model).splitlines() if line.startswith("x1"))


@pytest.mark.parametrize("extra", [lambda X: 0 * X[:, 0], lambda X: 0 * X[:, 0] + 0.1, lambda X: X @ [0.1, 3.7, 0]])
@pytest.mark.parametrize(("n", "dtype", "origin"), [(50, float, 0), (50, float, 1e9), (40_000, np.float32, 0)])
def test_a_dependent_column_changes_nothing_else(extra, n, dtype, origin):
    X, y = problem("gaussian", n, 3)
    X = (X + origin).astype(dtype)
    with pytest.warns(jaxglm.FitWarning, match="x3"):
        model = jaxglm.fit(np.column_stack([X, extra(X).astype(dtype)]), y, family="gaussian")
    coef, errors = irls(X - origin, y, "gaussian")
    assert_allclose(model.coef[1:], [*coef[1:], 0], rtol=1e-9)
    assert_allclose(model.std_errors[1:4], errors[1:], rtol=1e-9)


def test_more_columns_than_rows(rng):
    X, y = rng.normal(size=(5, 8)), rng.normal(size=5)
    with pytest.warns(jaxglm.FitWarning, match="'x4', 'x5', 'x6', 'x7'"):
        model = jaxglm.fit(X, y, family="gaussian")
    assert_allclose(model.predict(X), y)
    assert np.isnan(model.std_errors).all()


def test_zero_weights_are_as_if_absent():
    model = jaxglm.fit(range(8), [1, 3, 2, 6, 9, 9, 9, 9], family="gaussian", weights=[1, 1, 1, 1, 0, 0, 0, 0])
    assert_allclose(model.std_errors[1], 0.6480741, rtol=1e-6)
    assert model.n_rows == 4


@pytest.mark.parametrize("noise", [0, 1e-7, 1])
def test_large_fits_keep_their_residual_variance(noise, rng):
    X = rng.normal(size=(60_000, 8))
    y = 5 + X @ np.arange(8) + noise * rng.normal(size=len(X))
    model, (coef, errors) = jaxglm.fit(X, y, family="gaussian"), irls(X, y, "gaussian")
    assert_allclose(model.coef, coef, atol=1e-12)
    assert_allclose(model.std_errors, errors, rtol=1e-6, atol=1e-15)


def test_pure_level_takes_weights_offset_and_penalty(x64, rng):
    X, y = problem("gaussian")
    weights, offset = rng.random(len(y)), rng.normal(size=len(y))
    hessian = X.T * weights @ X / weights.sum() + 0.3 * np.eye(4)
    expected = np.linalg.solve(hessian, X.T @ (weights * (y - offset)) / weights.sum())
    assert_allclose(jaxglm.least_squares(X, y, weights=weights, offset=offset, l2=0.3).params, expected, rtol=1e-12)


def test_pure_level_in_float32_and_under_vmap():
    x = jnp.arange(2010.0, 2020.0)[:, None]
    responses = jnp.stack([2 * x[:, 0] - 4000, 3 * x[:, 0] - 6000])
    solutions = jax.vmap(lambda y: jaxglm.least_squares(x, y, intercept=True))(responses)
    assert solutions.params.dtype == jnp.float32
    assert_allclose(solutions.params, [[-4000, 2], [-6000, 3]], rtol=1e-6)


def test_pure_level_shares_a_coefficient_and_reports_nan(x64):
    x = np.arange(4.0)
    assert_allclose(jaxglm.least_squares(np.column_stack([x, x]), 2 * x).params, [1, 1])
    broken = jaxglm.least_squares(np.column_stack([x, x]), np.array([1, np.nan, 2, 3]))
    assert broken.status == jaxglm.Status.NON_FINITE


def test_of_many_solutions_it_gives_the_least_norm(x64, rng):
    assert_allclose(jaxglm.least_squares([[1, 10]], [1]).params, [1 / 101, 10 / 101])
    X, Y = rng.normal(size=(5, 9)) * np.logspace(-2, 2, 9), rng.normal(size=(5, 2))
    slopes = np.linalg.pinv(X - X.mean(axis=0), rtol=1e-12) @ Y
    for solution in both_ways(X, Y, intercept=True):
        assert solution.converged
        assert_allclose(solution.params, np.vstack([Y.mean(axis=0) - X.mean(axis=0) @ slopes, slopes]), rtol=1e-8)
    a, b = rng.normal(size=(2, 30))
    mixed = np.column_stack([1e9 * a, 1e-9 * b, 2e9 * a])
    assert_allclose(jaxglm.least_squares(mixed, 5 * a + b).params, [1e-9, 1e9, 2e-9], rtol=1e-9)


def test_derivatives_of_the_least_norm(x64, rng):
    X, moves, y = rng.normal(size=(3, 5)), rng.normal(size=(3, 5)), rng.normal(size=3)

    def by_formula(x):
        return x.T @ jnp.linalg.solve(x @ x.T, y)

    def orders(solve):
        slope = jax.grad(lambda t: solve(X + t * moves) @ np.arange(5.0))
        return jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)

    assert_allclose(orders(lambda x: jaxglm.least_squares(x, y).params), orders(by_formula), rtol=1e-10)


@pytest.mark.parametrize("noise", [1, 1e-7])
def test_a_matrix_of_responses_and_the_value(noise, x64, rng):
    X, weights, offset = rng.normal(size=(40, 3)), np.arange(40) % 3, rng.normal(size=40)
    Y = X @ rng.normal(size=(3, 2)) + offset[:, None] + noise * rng.normal(size=(40, 2))
    root = np.sqrt(weights)[:, None]
    expected, residuals, *_ = np.linalg.lstsq(root * X, root * (Y - offset[:, None]))
    Y[0] = np.nan  # in a row without weight
    for solution in both_ways(X, Y, weights=weights, offset=offset):
        assert_allclose(solution.params, expected, rtol=1e-12)
        assert_allclose(solution.value, residuals.sum() / 2 / weights.sum(), rtol=1e-6)


@pytest.mark.parametrize(("closeness", "steps"), [(1, [1]), (1e-2, [2]), (1e-7, [2, 3, 4, 5])])
def test_on_a_device_it_needs_no_copy_of_x(closeness, steps, x64, rng):
    X = rng.normal(size=(60_000, 12))
    X[:, 1] = X[:, 0] + closeness * X[:, 1]
    y = X[:, 2] + rng.normal(size=len(X))
    with accelerator.watched() as record:
        data = accelerator.put(X, y)
        solution = jaxglm.least_squares(*data, intercept=True)
    assert solution.params.devices() == {accelerator.device()}
    assert not record.fetched
    assert record.scratch < X.nbytes / 2
    assert solution.steps in steps
    for found in (solution, jaxglm.least_squares(X, y, intercept=True)):
        assert_allclose(found.params, np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0], rtol=1e-6)
