import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm

PROBABILITIES = {
    "logit": (lambda z: 1 / (1 + mpmath.exp(-z)), lambda z: 1 / (1 + mpmath.exp(z))),
    "probit": (mpmath.ncdf, lambda z: mpmath.ncdf(-z)),
    "cloglog": (lambda z: -mpmath.expm1(-mpmath.exp(z)), lambda z: mpmath.exp(-mpmath.exp(z))),
}


def value_slope_curvature(eta, y, **options):
    def loss(eta):
        return jaxglm.objective(jnp.ones((1, 1)), [y], **options)(eta[None])

    return np.transpose(jax.jit(jax.vmap(lambda e: (loss(e), jax.grad(loss)(e), jax.hessian(loss)(e))))(eta))


@pytest.mark.parametrize("link", PROBABILITIES)
@pytest.mark.parametrize("y", [0, 1])
def test_binomial_losses_are_accurate_in_both_tails(link, y, x64):
    points = [-200, -45, -20, -8.01, -7.99, -4.01, -3.99, -1, 0, 1e-9, 1, 3, 5, 8.01, 20, 45]
    probability = PROBABILITIES[link][1 - y]
    with mpmath.workdps(500):
        expected = [[float(d) for d in mpmath.diffs(lambda z: -mpmath.log(probability(z)), z, 2)] for z in points]
    found = value_slope_curvature(jnp.array(points), y, family="binomial", link=link)
    assert_allclose(found, expected, rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("link", PROBABILITIES)
@pytest.mark.parametrize("y", [0, 1])
def test_a_far_and_correct_point_costs_nothing_in_float32(link, y):
    found = value_slope_curvature(jnp.array([1e3, 1e6]) * (2 * y - 1), y, family="binomial", link=link)
    assert (found == 0).all()


def test_the_logistic_loss_is_right_to_the_last_digit(x64):
    z = np.linspace(-40, 40, 8001)
    f = jaxglm.objective([[1.0]], [0], family="binomial")
    assert_allclose(jax.vmap(f)(z[:, None]), np.logaddexp(0, z), rtol=1e-15)


def test_multinomial_loss_keeps_its_digits_when_the_class_is_certain(x64):
    f = jaxglm.objective([[1.0]], [1], family="multinomial")
    w, tail = jnp.array([[0.0, 50.0, 0.0]]), np.exp(-50)
    assert_allclose(f(w), 2 * tail)
    assert_allclose(jax.grad(f)(w), [[tail, -2 * tail, tail]])
