"""Estimate a family's own parameter together with the coefficients: each value that is tried gets a fit."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import brentq

from jaxglm.arrays import Array, namespace
from jaxglm.design.vectors import summarised
from jaxglm.errors import ConvergenceError
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalised import PenalisedSearch
from jaxglm.estimation.search import Search
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.families.lookup import resolve
from jaxglm.objectives.objective import Objective

# Huber's 1.345 standard deviations, for 95% efficiency on normal errors, in median absolute residuals.
_HUBER_MEDIANS = 1.345 / 0.6744897501960817
_LEAST_THETA = 1e-12


def joint_optimum(f: Objective, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    """For the negative binomial's θ or Huber's threshold. The result's family holds the estimate."""
    return (_with_threshold if f.family.name == "huber" else _with_theta)(f, search, start, free)


def _fit(f: Objective, value: float, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    return search.find(replace(f, family=replace(f.family, parameter=value)), start, free, may_sample=False)


def _with_threshold(f: Objective, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    """The threshold that its own fit's residuals give again. Of several, it is the nearest to least squares'."""
    squares = search.find(replace(f, family=resolve("gaussian")), start, free, may_sample=False)
    median, mean, largest_y = _residual_sizes(squares)
    rounding = 1e-13 * largest_y + 1e-300
    # If most rows fit exactly the threshold falls to 0, where the loss has a kink.
    floor, quick = 1e-10 * mean + rounding, replace(search, needs_information=False)
    tried: dict[float, tuple[np.ndarray, float]] = {}

    def guess(threshold: float) -> np.ndarray:
        """While the same rows lie beyond the threshold, the coefficients are linear in it."""
        if len(tried) < 2:
            return next(iter(tried.values()))[0] if tried else squares.params
        a, b = sorted(tried, key=lambda other: abs(other - threshold))[:2]
        return tried[a][0] + (tried[b][0] - tried[a][0]) * (threshold - a) / (b - a)

    def excess(threshold: float) -> float:
        if threshold not in tried:
            optimum = _fit(f, threshold, quick, guess(threshold), free)
            tried[threshold] = optimum.params, max(_HUBER_MEDIANS * _residual_sizes(optimum)[0], floor) - threshold
        return tried[threshold][1]

    near = far = max(_HUBER_MEDIANS * median, 1e-3 * mean, floor)
    stride = 2.0
    while np.sign(excess(near)) * np.sign(excess(far)) > 0:
        near, far, stride = far, max(far + np.clip(stride * excess(far), -0.75 * far, far), floor), 2 * stride
    threshold = float(brentq(excess, near, far, xtol=rounding, rtol=1e-10))
    optimum = _fit(f, threshold, search, guess(threshold), free)
    if threshold > 2 * floor or mean < 10 * rounding:
        return optimum
    return optimum.without_errors(
        "Most rows fit exactly, so Huber's threshold is 0. This is the fit of least absolute deviations, and it has "
        "no standard errors. For those, pass threshold=."
    )


def _residual_sizes(optimum: Optimum) -> tuple[float, ...]:
    """The median and the mean of |residual|, as if rows were repeated by their weights, and the largest |y|."""
    f = optimum.f
    return tuple(map(float, summarised(_sizes, f.map(_absolute_residuals, w=optimum.params), f.y, f.weights)))


def _absolute_residuals(f: Objective, *, w: Array) -> Array:
    return abs(f.y - f.predictor(w))


def _sizes(sizes: Array, y: Array, weights: Array | None) -> tuple[Array, ...]:
    xp = namespace(sizes)
    if weights is None:
        return xp.median(sizes), sizes.mean(), abs(y).max()
    sizes, order = xp.where(weights > 0, sizes, 0), xp.argsort(sizes)
    below = xp.cumsum(weights[order])
    middle = xp.stack([(below < below[-1] * (0.5 - 1e-13)).sum(), (below <= below[-1] * (0.5 + 1e-13)).sum()])
    return sizes[order[middle]].mean(), weights @ sizes / below[-1], (abs(y) * (weights > 0)).max()


class _Point(NamedTuple):
    """The fit at one θ. Slopes are in θ."""

    theta: float
    cost: float  # the penalty, less the log-likelihood
    slope: float
    least: float  # the cost if every mean equalled its count
    least_slope: float
    params: np.ndarray


def _with_theta(f: Objective, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    """The θ of greatest likelihood. There can be several maxima, one of them at infinity, which is Poisson's fit."""
    poisson = search.find(replace(f, family=resolve("poisson")), start, free, may_sample=True)
    cost, least, excess, squares, cubes = map(float, poisson.f.reduce(_totals, terms=_at_infinity, w=poisson.params))
    points = {math.inf: _Point(math.inf, cost + _penalty(search, poisson), 0, least, 0, poisson.params)}
    # So far beyond the counts, the cost is nearly a parabola in 1/θ. A million times further, it is rounding.
    large, quick = 20 * max(cubes / squares, 1.0), replace(search, needs_information=False)

    def at(theta: float) -> _Point:
        if theta < _LEAST_THETA:
            raise ConvergenceError("The likelihood keeps rising as θ falls to 0. Check the counts, or pass theta=.")
        if theta not in points:
            nearest = min(points, key=lambda other: abs(math.log(other / theta)))
            optimum = _fit(f, theta, quick, points[nearest].params, free)
            cost, slope, least, least_slope = map(float, optimum.f.reduce(_totals, terms=_at_theta, w=optimum.params))
            cost += _penalty(search, optimum)
            points[theta] = _Point(theta, cost, slope, least, least_slope, optimum.params)
        return points[theta]

    def promising() -> list[tuple[float, float]]:
        """The gaps between the values tried that may hold the least cost, the likeliest first."""
        best = min(point.cost for point in points.values())
        bounds = {gap: _lower_bound(points.get(gap[0]), points[gap[1]]) for gap in pairwise([0.0, *sorted(points)])}
        return sorted((gap for gap in bounds if bounds[gap] <= best + 1e-12 * abs(best)), key=bounds.__getitem__)

    def slope(inverse: float) -> float:
        """In 1/θ, which is finite at Poisson's end."""
        theta = next((known for known in points if 1 / known == inverse), None) or 1 / inverse
        return -excess / 2 if theta == math.inf else -at(theta).slope * theta**2

    at(min(squares / 2 / excess, large) if excess > 0 else large)
    while wide := [(low, high) for low, high in promising() if high > 2.01 * low and low < large]:
        low, high = wide[0]
        at(high / 4 if low == 0 else 4 * low if high == math.inf else math.sqrt(low * high))
    minima = [math.inf] if excess <= 0 else []
    for low, high in promising():
        if slope(1 / high) < 0 <= slope(1 / low):
            inverse = brentq(slope, 1 / high, 1 / low, xtol=1e-10 / large, rtol=1e-9)
            minima.append(1 / inverse if inverse * large > 1e-6 else math.inf)
    theta = min(minima or points, key=lambda theta: at(theta).cost)
    if theta == math.inf:
        caution = "The counts vary no more than Poisson ones, so θ is infinite. This is the Poisson fit."
        return poisson._replace(caution=caution)
    return _fit(f, theta, search, at(theta).params, free)


def _lower_bound(low: _Point | None, high: _Point) -> float:
    """No θ between the two points costs less. None stands for θ = 0.

    The cost is `least`, which is convex in θ and so lies above its tangents, plus the penalty and half the deviance,
    which rise from 0 and are concave, and so lie above their chord.
    """
    if low is None:
        return min(high.cost, high.least - high.least_slope * high.theta)
    if high.theta == math.inf or not high.least_slope > low.least_slope:
        return low.cost - low.least + high.least
    width = high.theta - low.theta
    chord = (high.cost - high.least - low.cost + low.least) / width
    crossing = (low.least - high.least + high.least_slope * width) / (high.least_slope - low.least_slope)
    return min(low.cost, high.cost, low.cost + (chord + low.least_slope) * crossing)


def _penalty(search: Search, optimum: Optimum) -> float:
    w = optimum.params
    if isinstance(search, PenalisedSearch):
        return float(search.penalty.value(w))
    return float(optimum.f.ridge(w) @ w**2 / 2)


def _totals(f: Objective, *, terms: rows.RowFunction, w: Array) -> list[Array]:
    return [column.sum() for column in f.row_terms(terms, w)]


def _costs(family: Family, eta: Array, y: Array) -> tuple[Array, Array]:
    assert family.normaliser is not None and family.saturated is not None
    constant = family.normaliser(y, 1.0, *family.arguments)
    return family.row_loss(eta, y) - constant, family.saturated(y, *family.arguments) - constant


def _at_theta(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    (cost, least), (slope, least_slope) = jax.jvp(
        lambda theta: _costs(replace(family, parameter=theta), eta, y),
        (family.parameter,),
        (jax.numpy.ones_like(family.parameter),),
    )
    return rows.weighted(weight, cost, slope, least, least_slope)


def _at_infinity(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """The two costs, the variance beyond Poisson's, which is −2 times the slope in 1/θ, and the counts' sizes."""
    mean = jax.numpy.exp(eta)
    return rows.weighted(weight, *_costs(family, eta, y), (y - mean) ** 2 - y, y**2 + mean**2, y**3 + mean**3)
