"""Links between the mean μ and the linear predictor η.

Losses are written in log μ and log(1 − μ). These are arranged so that their first and second derivatives, as
JAX takes them, stay accurate in both tails. A branch that is not taken gets a harmless argument, because
`where` masks a value but not its NaN derivative. Those that sum a series are jitted, so that a proof of convexity
finds each as one call.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxglm.arrays import Array

Function = Callable[[Array], Array]


class Link(NamedTuple):
    mean: Function
    predictor: Function  # the inverse of `mean`, in NumPy
    log_mean: Function
    log_complement: Function = jnp.zeros_like  # only probabilities have one


@jax.custom_jvp
@jax.jit  # so that the series is traced only once
def _log1p_of_fraction(t: Array) -> Array:
    """log(1 + t) for t in [0, 1], as 2·artanh(t/(2 + t)). XLA vectorises this series, and not its own logarithm."""
    s = t / (2 + t)
    return t - s * (t - s * s * polynomial(_ARTANH_SERIES, s * s))  # the first term, 2s, is t − st


_log1p_of_fraction.defjvp(lambda t, dt: (_log1p_of_fraction(*t), jax.jvp(jnp.log1p, t, dt)[1]))
_ARTANH_SERIES = [2 / (2 * k + 1) for k in range(16, 0, -1)]  # s ≤ 1/3, so the next term is under 1e-17


def polynomial(coefficients: list[float], x: Array) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _logistic_tail(z: Array) -> Array:
    # One mask picks both this sign and the linear term. `abs` and `maximum` give the wrong slope at 0.
    return _log1p_of_fraction(jnp.exp(jnp.where(z > 0, -z, z)))


@jax.jit
def log_sigmoid(z: Array) -> Array:
    return jnp.where(z > 0, 0, z) - _logistic_tail(z)


@jax.jit
def softplus(z: Array) -> Array:
    return jnp.where(z > 0, z, 0) + _logistic_tail(z)


@jax.jit
def logistic_loss(z: Array, y: Array) -> Array:
    """softplus(z) − yz. The two terms of the cross-entropy share one tail, so it takes one exponential."""
    return jnp.where(z > 0, 1 - y, -y) * z + _logistic_tail(z)


# Φ(z) = φ(z)/|z| · (1 − 1/z² + 3/z⁴ − ...). Fifteen terms are good to 1e-11 from |z| = 8 on.
_MILLS_SERIES = [(-1.0) ** k * math.prod(range(1, 2 * k, 2)) for k in reversed(range(15))]


@jax.jit
def log_normal_cdf(z: Array) -> Array:
    far, upper = z < -8, z > 0
    near_z, far_z = jnp.where(far, 0, z), jnp.where(far, -z, 8)
    tail = jax.scipy.special.erfc(jnp.where(upper, near_z, -near_z) / math.sqrt(2)) / 2
    series = polynomial(_MILLS_SERIES, far_z**-2)
    return jnp.where(
        far,
        jnp.log(series / far_z) - far_z**2 / 2 - math.log(2 * math.pi) / 2,
        jnp.where(upper, jnp.log1p(-tail), jnp.log(jnp.where(upper, 1, tail))),
    )


def _normal_quantile(p: Array) -> Array:
    from scipy.special import ndtri

    return ndtri(p)


@jax.jit
def log_gumbel_cdf(z: Array) -> Array:
    """log(1 − exp(−eᶻ))."""
    low = z < -4
    t = jnp.exp(jnp.where(z > 7, 7, z))  # beyond 7 the result has underflowed to 0
    series = z - t / 2 + t**2 / 24 - t**4 / 2880 + t**6 / 181440
    return jnp.where(low, series, jnp.log1p(-jnp.exp(-jnp.where(low, 1, t))))


def _log_gumbel_survival(z: Array) -> Array:
    """−eᶻ, continued by its tangent before it overflows, so that a row with y = 1 can multiply it by zero."""
    cap = math.floor(0.8 * math.log(jnp.finfo(jnp.result_type(z)).max))
    return -jnp.where(z > cap, math.exp(cap) * (1 + (z - cap)), jnp.exp(jnp.where(z > cap, 0, z)))


def log_one_minus_exp(z: Array) -> Array:
    far = z < -1
    return jnp.where(far, jnp.log1p(-jnp.exp(jnp.where(far, z, -1))), jnp.log(-jnp.expm1(jnp.where(far, -1, z))))


LINKS = {
    "identity": Link(lambda eta: eta, lambda mu: mu, jnp.log, lambda eta: jnp.log1p(-eta)),
    "log": Link(jnp.exp, np.log, lambda eta: eta, log_one_minus_exp),
    "inverse": Link(lambda eta: 1 / eta, lambda mu: 1 / mu, lambda eta: -jnp.log(eta)),
    "inverse_squared": Link(lambda eta: eta**-0.5, lambda mu: mu**-2.0, lambda eta: -jnp.log(eta) / 2),
    "logit": Link(jax.nn.sigmoid, lambda p: np.log(p / (1 - p)), log_sigmoid, lambda eta: -softplus(eta)),
    "probit": Link(jax.scipy.special.ndtr, _normal_quantile, log_normal_cdf, lambda eta: log_normal_cdf(-eta)),
    "cloglog": Link(
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        lambda p: np.log(-np.log1p(-p)),
        log_gumbel_cdf,
        _log_gumbel_survival,
    ),
}
