"""Estimate a family's own parameter together with the coefficients, by alternating between the two."""

import math
from dataclasses import replace

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.errors import ConvergenceError, warn
from jaxglm.estimation.optimum import Optimum, Search
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.families.lookup import parameter_option, resolve
from jaxglm.objectives.objective import Objective, predictor
from jaxglm.solvers.iteration import run
from jaxglm.solvers.newton import exact_provider

_MAX_ROUNDS = 100
# Huber's 1.345 standard deviations, for 95% efficiency on normal errors, in median absolute residuals.
_HUBER_MEDIANS = 1.345 / 0.6744897501960817
# Beyond this, θ's likelihood is rounding, and the extra variance μ²/θ is immaterial.
_LARGEST_THETA = 1e7


def joint_optimum(f: Objective, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    """For the negative binomial's θ or Huber's threshold. The result's family holds the estimate."""
    is_huber = f.family.name == "huber"
    # As the parameter grows, each becomes a family that has none.
    simple = resolve("gaussian" if is_huber else "poisson")
    first = optimum = search.find(replace(f, family=simple), start, free, may_sample=not is_huber)
    values: list[float] = []
    for _ in range(_MAX_ROUNDS):
        eta = f.design.map(lambda block, offset, w=optimum.params: predictor(block, w, offset), f.offset)
        eta, weights = np.asarray(eta), optimum.f.weights
        value = (_threshold if is_huber else _theta)(replace(f, weights=weights), eta, values)
        if value == math.inf:
            warn("The counts vary no more than Poisson ones, so θ is infinite. This is the Poisson fit.")
            return first
        if values and abs(value - values[-1]) <= 1e-9 * value + (0 if is_huber else 1e-12 * value**2):
            return optimum
        values.append(value)
        family = replace(f.family, parameter=value)
        optimum = search.find(replace(f, family=family), optimum.params, free, may_sample=False)
    option = parameter_option(f.family)
    raise ConvergenceError(
        f"The estimate of {option} did not settle; it was last {value:.6g}. Pass {option}= yourself."
    )


def _threshold(f: Objective, eta: np.ndarray, earlier: list[float]) -> float:
    sizes = abs(f.y - eta)
    median = np.median(sizes) if f.weights is None else _weighted_median(sizes, f.weights)
    # If most rows fit exactly the threshold would fall to 0, where the loss has a kink.
    floor = 1e-6 * earlier[0] if earlier else 1e-6 * sizes.mean() + 1e-13 * abs(f.y).max() + 1e-300
    return max(float(_HUBER_MEDIANS * median), float(floor))


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Equal to the median of rows repeated by their weights."""
    from_below, from_above = (np.quantile(s * values, 0.5, weights=weights, method="inverted_cdf") for s in (1, -1))
    return float(from_below - from_above) / 2


def _theta(f: Objective, eta: np.ndarray, earlier: list[float]) -> float:
    weights = np.ones(len(eta)) if f.weights is None else f.weights
    mean = np.where(weights > 0, np.exp(eta), 0)
    excess = weights @ ((f.y - mean) ** 2 - f.y)  # the score for 1/θ at 0
    if not earlier and excess <= 0:
        return math.inf

    def evaluate(log_theta: np.ndarray) -> tuple[Array, Array, Array, Array]:
        family = replace(f.family, parameter=log_theta[0])
        value, slope, curvature, size = (
            part.sum() for part in rows.over_rows(_in_log_theta, family, eta, f.y, weights)
        )
        return value, np.array([slope]), np.array([[curvature]]), size

    start = np.log([earlier[-1] if earlier else weights @ mean**2 / excess])
    provider = exact_provider(evaluate, start)
    theta = float(np.exp(run(provider, provider(start, None), max_steps=100).params[0]))
    return theta if theta < _LARGEST_THETA * max(1, mean.mean()) else math.inf


def _in_log_theta(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """The negative log-density, its two derivatives in log θ, and the size of the terms that cancel in it."""

    def cost(log_theta: Array) -> Array:
        assert family.normaliser is not None
        theta = jax.numpy.exp(log_theta)
        return family.loss(eta, y, theta) - family.normaliser(y, 1.0, theta)

    at = family.parameter
    (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(cost), (at,), (jax.numpy.ones_like(at),))
    return rows.weighted(weight, value, slope, curvature, abs(value) + y + jax.numpy.exp(at) * (1 + abs(at)))
