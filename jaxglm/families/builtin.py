"""The built-in families. Each is a loss in nats, with what the likelihood statistics need beside it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.families import several
from jaxglm.families.base import NON_NEGATIVE, POSITIVE, REAL, UNIT_INTERVAL, Family
from jaxglm.families.links import LINKS, Function, Link, logistic_loss, softplus
from jaxglm.families.several import LOG_2PI


def log_gamma(x: Array) -> Array:
    if namespace(x) is not np:
        return jax.scipy.special.gammaln(x)
    from scipy.special import gammaln

    return gammaln(x)


def _x_log_x(x: Array) -> Array:
    return x * namespace(x).log(x + (x == 0))


def _zeros(y: Array) -> Array:
    return 0 * y


def _times_log(amount: Array, log: Function, eta: Array, link: Link) -> Array:
    """amount·log(η). Two links reach the edge of the mean's range, where that is 0·log 0 = 0."""
    if link is LINKS["identity"] or log is LINKS["log"].log_complement:
        eta = jnp.where((amount == 0) & (log(eta) == -jnp.inf), float(link.predictor(0.5)), eta)
    return amount * log(eta)


def gaussian(link: Link) -> Family:
    identity = link is LINKS["identity"]
    return Family(
        lambda eta, y: (y - link.mean(eta)) ** 2 / 2,
        support=REAL._replace(open_side=NON_NEGATIVE.open_side) if link is LINKS["log"] else REAL,
        saturated=_zeros,
        normaliser=lambda y, phi: -(LOG_2PI + namespace(phi).log(phi)) / 2 + 0 * y,
        estimates_dispersion=True,
        canonical=identity,
        curvature_bound=1.0 if identity else None,
    )


def binomial(link: Link) -> Family:
    logit = link is LINKS["logit"]

    def cross_entropy(eta: Array, y: Array) -> Array:
        if logit:
            return logistic_loss(eta, y)
        return -_times_log(y, link.log_mean, eta, link) - _times_log(1 - y, link.log_complement, eta, link)

    return Family(
        cross_entropy,
        support=UNIT_INTERVAL._replace(open_side=NON_NEGATIVE.open_side) if link is LINKS["log"] else UNIT_INTERVAL,
        saturated=lambda y: -_x_log_x(y) - _x_log_x(1 - y),
        normaliser=lambda y, phi: 0 * y,
        canonical=logit,
        curvature_bound=0.25 if logit else 1.0 if link is LINKS["probit"] else None,
    )


def poisson(link: Link) -> Family:
    return Family(
        lambda eta, y: link.mean(eta) - _times_log(y, link.log_mean, eta, link),
        support=NON_NEGATIVE,
        saturated=lambda y: y - _x_log_x(y),
        normaliser=lambda y, phi: -log_gamma(y + 1),
        canonical=link is LINKS["log"],
    )


def gamma(link: Link) -> Family:
    def normaliser(y: Array, phi: Array) -> Array:
        xp = namespace(y, phi)
        return (1 / phi - 1) * xp.log(y) - xp.log(phi) / phi - log_gamma(1 / phi)

    return Family(
        lambda eta, y: y * jnp.exp(-link.log_mean(eta)) + link.log_mean(eta),
        support=POSITIVE,
        saturated=lambda y: 1 + namespace(y).log(y),
        normaliser=normaliser,
        estimates_dispersion=True,
        canonical=link is LINKS["inverse"],
    )


def inverse_gaussian(link: Link) -> Family:
    return Family(
        lambda eta, y: y * jnp.exp(-2 * link.log_mean(eta)) / 2 - jnp.exp(-link.log_mean(eta)),
        support=POSITIVE,
        saturated=lambda y: -0.5 / y,
        normaliser=lambda y, phi: -(LOG_2PI + namespace(y, phi).log(phi * y**3) + 1 / (phi * y)) / 2,
        estimates_dispersion=True,
    )


def tweedie(link: Link) -> Family:
    """Variance μ^power. Its density has no closed form, so it has no normaliser."""

    def loss(eta: Array, y: Array, power: Array) -> Array:
        log_mean = link.log_mean(eta)
        rising = jnp.exp((2 - power) * log_mean) / (2 - power)
        return rising - y * jnp.exp((1 - power) * jnp.where(y > 0, log_mean, 0)) / (1 - power)

    return Family(
        loss,
        support=NON_NEGATIVE,
        saturated=lambda y, power: y ** (2 - power) / ((2 - power) * (power - 1)),
        estimates_dispersion=True,
    )


def negative_binomial(link: Link) -> Family:
    """Variance μ + μ²/θ."""

    def loss(eta: Array, y: Array, theta: Array) -> Array:
        log_odds = link.log_mean(eta) - jnp.log(theta)
        return y * softplus(-log_odds) + theta * softplus(log_odds)

    def saturated(y: Array, theta: Array) -> Array:
        xp = namespace(y, theta)
        return y * xp.log1p(theta / (y + (y == 0))) + theta * xp.log1p(y / theta)

    return Family(
        loss,
        support=NON_NEGATIVE,
        saturated=saturated,
        normaliser=lambda y, phi, theta: log_gamma(y + theta) - log_gamma(theta) - log_gamma(y + 1),
    )


def huber(link: Link) -> Family:
    """Squared error up to a threshold, and linear beyond it."""

    def loss(eta: Array, y: Array, threshold: Array) -> Array:
        residual = y - eta
        inside = abs(residual) <= threshold
        return jnp.where(inside, residual**2 / 2, threshold * (abs(residual) - threshold / 2))

    return Family(loss, curvature_bound=1.0)


def quasi(define: Callable[[Link], Family]) -> Callable[[Link], Family]:
    """The same mean and variance, with an estimated dispersion and no likelihood."""
    return lambda link: replace(define(link), normaliser=None, estimates_dispersion=True)


class Entry(NamedTuple):
    define: Callable[[Link], Family]
    links: dict[str, Any]  # the first is the default
    parameter: str | None = None  # the option that sets it


def _links(*names: str) -> dict[str, Link]:
    return {name: LINKS[name] for name in names}


_SIGNED_LINKS = ("identity", "inverse", "inverse_squared")
_PROBABILITY_LINKS = _links("logit", "probit", "cloglog", "log", "identity")
FAMILIES = {
    "gaussian": Entry(gaussian, _links("identity", "log", "inverse")),
    "binomial": Entry(binomial, _PROBABILITY_LINKS),
    "quasi_binomial": Entry(quasi(binomial), _PROBABILITY_LINKS),
    "multinomial": Entry(several.multinomial, {"softmax": Link(jax.nn.softmax, np.log, jax.nn.log_softmax)}),
    "poisson": Entry(poisson, _links("log", "identity")),
    "quasi_poisson": Entry(quasi(poisson), _links("log", "identity")),
    "negative_binomial": Entry(negative_binomial, _links("log"), "theta"),
    "gamma": Entry(gamma, _links("log", "inverse", "identity")),
    "inverse_gaussian": Entry(inverse_gaussian, _links("log", "inverse_squared", "inverse", "identity")),
    "tweedie": Entry(tweedie, _links("log"), "power"),
    "huber": Entry(huber, _links("identity"), "threshold"),
    "ordinal": Entry(several.ordinal, _links("logit", "probit", "cloglog")),
    "location_scale": Entry(several.location_scale, _links("identity", "log")),
    "zero_inflated_poisson": Entry(several.zero_inflated_poisson, _links("log")),
    "zero_inflated_negative_binomial": Entry(several.zero_inflated_negative_binomial, _links("log")),
    "beta": Entry(several.beta, _links("logit", "probit", "cloglog")),
}
FIRTH_FAMILIES = ("binomial", "poisson")


def predictor_domain(family: Family) -> tuple[float, float] | None:
    """The least and the greatest η that give a possible mean, unless every η does."""
    if family.is_binomial:
        return {"log": (-math.inf, 0.0), "identity": (0.0, 1.0)}.get(family.link or "")
    return (0.0, math.inf) if family.support != REAL and family.link in _SIGNED_LINKS else None


def reaches_edge(family: Family) -> bool:
    """Whether a finite η gives a mean of 0, or a probability of 1, and some response is fitted best there."""
    return family.support != POSITIVE and predictor_domain(family) is not None
