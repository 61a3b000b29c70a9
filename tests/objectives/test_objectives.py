import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import jaxglm
from tests.problems import FAMILIES, problem

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("case", ["gaussian", "binomial 0/1", "binomial ±1"])
@pytest.mark.parametrize("seed", range(3))
def test_derivatives_equal_the_analytic_ones(case, wrap, seed):
    family = case.split()[0]
    X, y = problem(family, seed=seed)
    w = np.random.default_rng(seed).normal(size=4) * seed  # the first is 0, where fits start
    mean = expit(X @ w) if family == "binomial" else X @ w
    variance = mean * (1 - mean) if family == "binomial" else np.ones(len(y))
    labels = 2 * y - 1 if "±" in case else y

    def log_likelihood(w, X, y):
        return jaxglm.log_likelihood(w, X, y, family=family)

    assert_allclose(wrap(jax.grad(log_likelihood))(w, X, labels), X.T @ (y - mean), rtol=1e-11)
    assert_allclose(wrap(jax.hessian(log_likelihood))(w, X, labels), -X.T * variance @ X, rtol=1e-11)


@pytest.mark.parametrize(
    ("data", "options", "density"),
    [
        ("gaussian", {"dispersion": 2.0}, lambda y, eta: stats.norm.logpdf(y, eta, 2**0.5)),
        ("binomial", {}, lambda y, eta: stats.bernoulli.logpmf(y, expit(eta))),
        ("poisson", {}, lambda y, eta: stats.poisson.logpmf(y, np.exp(eta))),
        ("gamma", {"dispersion": 0.5}, lambda y, eta: stats.gamma.logpdf(y, 2, scale=np.exp(eta) / 2)),
        (
            "gamma",
            {"family": "inverse_gaussian", "dispersion": 0.5},
            lambda y, eta: stats.invgauss.logpdf(y, np.exp(eta) / 2, scale=2),
        ),
        (
            "poisson",
            {"family": "negative_binomial", "theta": 3},
            lambda y, eta: stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(eta))),
        ),
    ],
)
def test_log_likelihood_equals_scipys_density(data, options, density):
    (X, y), w = problem(data), np.array([0.1, -0.2, 0.3, 0])
    assert_allclose(jaxglm.log_likelihood(w, X, y, **{"family": data, **options}), density(y, X @ w).sum())


@pytest.mark.parametrize(
    ("data", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("binomial", {"link": "probit"}),
        ("binomial", {"link": "cloglog"}),
        ("gamma", {"family": "inverse_gaussian"}),
        ("poisson", {"family": "tweedie", "power": 1.5}),
        ("poisson", {"family": "negative_binomial", "theta": 2.0}),
        ("gaussian", {"family": "huber", "threshold": 1.0}),
        ("gaussian", {"family": lambda eta, y: jnp.log1p((y - eta) ** 2)}),
    ],
)
def test_structured_derivatives_equal_the_generic_ones(data, options, rng):
    X, y = problem(data)
    options = {"family": data, "weights": rng.integers(0, 3, 200), "offset": rng.normal(size=200), **options}
    f = jaxglm.objective(X, y, l2=0.1, intercept=True, **options)
    w = 0.3 * rng.normal(size=(5, 3) if data == "multinomial" else 5)
    value, gradient, hessian = jax.jit(lambda w: (f(w), jax.grad(f)(w), jax.hessian(f)(w)))(w)
    for structured in (f.derivatives(w), jax.jit(f.derivatives)(w)):
        assert_allclose(structured.value, value)
        assert_allclose(structured.gradient, gradient.ravel(), atol=1e-13)
        assert_allclose(structured.hessian, hessian.reshape(w.size, w.size), atol=1e-13)


@pytest.mark.parametrize(("dtype", "misalignment"), [(np.float64, 0), (np.float64, 3), (np.float32, 5)])
def test_every_route_over_a_large_array_counts_each_row_once(dtype, misalignment, rng):
    n, p = 1_200_011, 7
    X = rng.random(n * p + misalignment, dtype)[misalignment:].reshape(n, p)
    y, weights, w = rng.random(n), rng.random(n), rng.normal(size=p)
    gradient = (weights * (X @ w - y)) @ X
    for layout in (X, np.asfortranarray(X), jnp.asarray(X)):
        found = jaxglm.objective(layout, y, family="gaussian", weights=weights, reduction="sum").derivatives(w)
        assert_allclose(found.gradient, gradient, rtol=1e-11)
        assert_allclose(found.hessian, X.T * weights @ X, rtol=1e-11)


def test_value_follows_the_stated_conventions():
    f = jaxglm.objective([[1.0], [2.0]], [1, 5], family="gaussian", weights=[1, 3], l2=2.0, intercept=True)
    assert_allclose(f(jnp.array([1.0, 3.0])), (1 * 9 / 2 + 3 * 4 / 2) / 4 + 9)


def test_a_masked_row_may_overflow():
    f = jaxglm.objective([[1], [2000]], [2, 0], family="poisson", weights=[1, 0])
    w = jnp.ones(1)
    assert_allclose([jax.grad(f)(w)[0], jax.hessian(f)(w)[0, 0]], [np.e - 2, np.e])
    assert_allclose([f.derivatives(w).gradient[0], f.derivatives(w).hessian[0, 0]], [np.e - 2, np.e])


@pytest.mark.parametrize(("family", "y"), [("binomial", 2), ("poisson", -1), ("gamma", 0), ("multinomial", 3)])
def test_a_response_out_of_range_gives_nan(family, y):
    f = jaxglm.objective([[1.0]], [y], family=family)
    assert np.isnan(f(jnp.zeros((1, 3) if family == "multinomial" else 1)))


def test_shapes_cannot_broadcast():
    X, y = problem("gaussian")
    with pytest.raises(AssertionError, match="one value for each row"):
        jaxglm.objective(X, y[:, None], family="gaussian")
    with pytest.raises(AssertionError, match="a row for each column"):
        jaxglm.objective(X, y, family="gaussian")(jnp.zeros((4, 1)))


def test_data_and_penalty_are_leaves():
    chex.clear_trace_counter()
    value = jax.jit(chex.assert_max_traces(lambda f, w: f(w), n=1))
    for seed, l2 in [(0, 0.1), (1, 0.2)]:
        f = jaxglm.objective(*problem("binomial", seed=seed), family="binomial", l2=l2)
        assert_allclose(value(f, jnp.ones(4)), f(jnp.ones(4)))


def test_precision_follows_the_inputs_and_is_never_tf32():
    X, y = (array.astype(np.float32) for array in problem("binomial"))
    f, w = jaxglm.objective(X, y, family="binomial", l2=0.1), jnp.zeros(4, jnp.float32)
    assert f(w).dtype == jaxglm.newton(f, w).params.dtype == jnp.float32
    for function in (jax.grad(lambda w, f: f(w)), lambda w, f: jaxglm.newton(f, w)):
        products = [line for line in jax.jit(function).lower(w, f).as_text().splitlines() if "dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)


def test_importing_and_fitting_arrays_stay_light():
    program = """
import sys, jaxglm
assert "jax" not in sys.modules
jaxglm.fit([0, 0, 1, 1, 1], [0, 1, 0, 1, 1], family="binomial").predict([1])
import jax
assert not jax.config.jax_enable_x64
print(*sorted({"pandas", "formulaic", "optax", "matplotlib", "sklearn", "scipy.stats"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
