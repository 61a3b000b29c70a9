"""The built-in families of several predictors. Each loss is the whole negative log-likelihood, with its constants."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.families.base import CLASSES, COUNTS, ORDERED_CLASSES, PROPORTIONS, Family
from jaxglm.families.links import LINKS, Function, Link, log_one_minus_exp, log_sigmoid, polynomial, softplus

LOG_2PI = math.log(2 * math.pi)
_INFINITE = 1e20  # a cut beyond this has gone to its limit


def multinomial(link: Link) -> Family:
    def loss(eta: Array, y: Array) -> Array:
        # logsumexp(η) − η[y], with the leading class split off so that nothing cancels when it is right.
        classes = jnp.arange(len(eta))
        leading = classes == jnp.where(eta == eta.max(), classes, len(eta)).min()  # argmax is slower
        behind = jnp.where(leading, 0, eta - jnp.where(leading, eta, 0).sum())
        excess = jnp.log1p(jnp.where(leading, 0, jnp.exp(behind)).sum())
        if jnp.ndim(y):  # soft labels: a share for each class
            return y.sum() * excess - (y * behind).sum()
        return (excess - jnp.where(classes.astype(y.dtype) == y, behind, 0).sum()) * _if_class(y, len(eta))

    def entropy(y: Array) -> Array:
        return 0 * y if y.ndim == 1 else -(y * namespace(y).log(y + (y == 0))).sum(axis=1)

    return Family(loss, support=CLASSES, saturated=entropy, canonical=True, curvature_bound=0.5)


def ordinal(link: Link) -> Family:
    """P(y ≤ j) = F(ηⱼ), where ηⱼ = cutⱼ − xᵀw."""

    log_survival = _with_scalar_derivatives(link.log_complement)

    def loss(eta: Array, y: Array) -> Array:
        cuts = jnp.arange(len(eta), dtype=y.dtype)
        lower = jnp.where(y > 0, jnp.where(cuts == y - 1, eta, 0).sum(), -_INFINITE)
        upper = jnp.where(y < len(eta), jnp.where(cuts == y, eta, 0).sum(), _INFINITE)
        if link is not LINKS["cloglog"]:  # F is symmetric, so work in the tail where 1 − F keeps its digits
            is_low = lower < -upper
            lower, upper = jnp.where(is_low, -upper, lower), jnp.where(is_low, -lower, upper)
        has_lower, has_upper = lower > -_INFINITE, upper < _INFINITE
        beyond = jnp.where(has_lower, log_survival(jnp.where(has_lower, lower, 0)), 0)
        gap = jnp.where(has_upper, log_survival(jnp.where(has_upper, upper, 0)) - beyond, -1)
        return -(beyond + jnp.where(has_upper, log_one_minus_exp(gap), 0)) * _if_class(y, len(eta) + 1)

    def chances(eta: Array) -> Array:
        levels, limited = jnp.arange(len(eta) + 1, dtype=eta.dtype), eta.clip(-_INFINITE, _INFINITE)
        possible = jnp.append(-_INFINITE, limited) < jnp.append(limited, _INFINITE)
        losses = jax.vmap(lambda y, counts: loss(jnp.where(counts, limited, jnp.arange(len(eta))), y))(levels, possible)
        return jnp.where(possible, jnp.exp(-losses), 0) + 0 * limited.sum()

    return Family(loss, chances, support=ORDERED_CLASSES, saturated=lambda y: 0 * y)


def location_scale(link: Link) -> Family:
    """A Gaussian whose second predictor is the logarithm of its standard deviation."""
    return Family(
        lambda eta, y: ((y - link.mean(eta[0])) * jnp.exp(-eta[1])) ** 2 / 2 + eta[1] + LOG_2PI / 2,
        lambda eta: link.mean(eta[0]),
        predictors=("mean", "scale"),
        start=lambda mean, variance: [np.log(variance) / 2],
    )


def zero_inflated_poisson(link: Link) -> Family:
    return _zero_inflated(lambda eta, y: jnp.exp(eta[0]) - y * eta[0])


def zero_inflated_negative_binomial(link: Link) -> Family:
    def count_loss(eta: Array, y: Array) -> Array:
        theta = jnp.exp(eta[2])
        # log Γ(y + θ) − log Γ(θ) − y·log θ, which falls to 0 as θ grows.
        rising = (theta + y - 0.5) * jnp.log1p(y / theta) - y + _stirling_rest(theta + y) - _stirling_rest(theta)
        return (theta + y) * softplus(eta[0] - eta[2]) - y * eta[0] - jnp.where(y > 0, rising, 0)

    return _zero_inflated(count_loss, "theta")


def _zero_inflated(count_loss: Callable[[Array, Array], Array], *more: str) -> Family:
    """The second predictor is the log-odds of an excess zero. `count_loss` leaves log y! out."""

    def loss(eta: Array, y: Array) -> Array:
        counted = count_loss(eta, y) - log_sigmoid(-eta[1])
        excess = -log_sigmoid(eta[1])
        is_less = counted < excess
        either = jnp.where(is_less, counted, excess) - softplus(jnp.where(is_less, 1, -1) * (counted - excess))
        return jnp.where(y > 0, counted + jax.scipy.special.gammaln(y + 1), either)

    def mean(eta: Array) -> Array:
        return jnp.exp(eta[0] + log_sigmoid(-eta[1]))

    return Family(loss, mean, support=COUNTS, predictors=("mean", "zero", *more))


def beta(link: Link) -> Family:
    """Variance μ(1 − μ)/(1 + φ). The second predictor is the logarithm of the precision φ."""

    def shapes(eta: Array) -> tuple[Array, Array]:
        return jnp.exp(link.log_mean(eta[0]) + eta[1]), jnp.exp(link.log_complement(eta[0]) + eta[1])

    def of_logs(eta: Array, log_y: Array, log_rest: Array) -> Array:
        (a, b), log_mean, log_complement = shapes(eta), link.log_mean(eta[0]), link.log_complement(eta[0])
        rests = _stirling_rest(a) + _stirling_rest(b) - _stirling_rest(a + b)
        constant = (LOG_2PI - eta[1] - log_mean - log_complement) / 2 + rests
        return a * (log_mean - log_y) + b * (log_complement - log_rest) + log_y + log_rest + constant

    def expected_loss(eta: Array, truth: Array) -> Array:
        a, b = shapes(truth)
        return of_logs(eta, *(jax.scipy.special.digamma(shape) - jax.scipy.special.digamma(a + b) for shape in (a, b)))

    return Family(
        lambda eta, y: of_logs(eta, jnp.log(y), jnp.log1p(-y)),
        lambda eta: link.mean(eta[0]),
        support=PROPORTIONS,
        predictors=("mean", "precision"),
        start=lambda mean, variance: [np.log(mean * (1 - mean) / variance - 1)],
        expected_loss=expected_loss,
    )


def _with_scalar_derivatives(function: Function) -> Function:
    """The same function of one number. JAX then differentiates it once for a row, and not once for each predictor."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda x, dx: (wrapped(*x), _with_scalar_derivatives(jax.grad(function))(*x) * dx[0]))
    return wrapped


def _if_class(y: Array, count: int) -> Array:
    return jnp.where((y >= 0) & (y < count) & (y % 1 == 0), 1, jnp.nan)


@_with_scalar_derivatives
@jax.jit  # so that it is traced only once
def _stirling_rest(x: Array) -> Array:
    """log Γ(x) less Stirling's (x − ½)·log x − x + ½·log 2π. Differences of log Γ itself cancel when x is large."""
    is_small = x < 10
    small, z = jnp.where(is_small, x, 1), jnp.where(is_small, x + 10, x)
    pair = small * (small + 9)  # x(x + 1)···(x + 9), from both ends inwards
    product = (small + 9) * (pair + 8) * (pair + 14) * (pair + 18) * (pair + 20)
    steps = (small + 9.5) * jnp.log(small + 10) - (small + 0.5) * jnp.log(small) - jnp.log(product) - 10
    series = polynomial([1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], (1 / z) ** 2) / z
    return series + jnp.where(is_small, steps, 0)
