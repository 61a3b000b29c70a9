"""Intervals for the mean of a new row, and for its response."""

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit

from jaxglm.arrays import Array, namespace, row_squares
from jaxglm.design.base import Design
from jaxglm.errors import InputError, warn
from jaxglm.families import rows
from jaxglm.families.base import COUNTS, PROPORTIONS, Family
from jaxglm.families.builtin import predictor_domain, reaches_edge
from jaxglm.inference.covariance import Covariance, squared_norms
from jaxglm.inputs.problem import Rows
from jaxglm.objectives.layout import moves_along
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.predictions import Predictor, linear, mean_of

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

# The more a row's mean is in doubt, the finer the quadrature over it must be. The doubt is the mean's range over
# ±3 standard errors, in standard deviations of the response.
_DOUBTS, _NODES = (0.5, 5), (5, 31, 1001)
_VAST = 1e50  # a mean is cut off here, where its variance is still finite. An end that depends on that is infinite.
Parameters = Callable[[Array, Array], tuple[Array, ...]]


def mean_intervals(
    model: "GLM", new: Any, *, level: float = 0.95, offset: Any = None, exposure: Any = None, unseen: str = "error"
) -> np.ndarray:
    """Confidence intervals for `predict(new)`: its shape, then (lower, upper).

    They are formed for the linear predictor, so they stay within the mean's range. A row that depends on a
    separated term gets NaN. For a ridge fit with a covariance they are Laplace's approximation of credible intervals.
    """
    critical, encoded = model.critical_value(level, for_means=True), model.encode(new, offset, exposure, unseen)
    if not model.family.is_vector:
        return encoded.spread(_with_errors(model, _mean_bounds, encoded, critical=critical))
    width = model.coef.size * (len(model.family.predictors) if model.classes is None else len(model.classes))
    return encoded.spread(_with_errors(model, _delta_bounds, encoded, critical=critical, width=width))


def prediction_intervals(
    model: "GLM",
    new: Any,
    *,
    level: float = 0.95,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    weights: Any = None,
    unseen: str = "error",
) -> np.ndarray:
    """Intervals for the response of each new row: rows × (lower, upper).

    They hold the family's own scatter and the uncertainty of the mean, and are exact for least squares. A binomial
    interval counts successes in `trials`. A row of weight w has 1/w times the dispersion.
    """
    from scipy.special import stdtrit

    of_mean = model.critical_value(level, for_means=True)
    # Few clusters leave the mean's error in doubt, but not the scatter.
    critical = stdtrit(model.df_residual if model.family.estimates_dispersion else math.inf, (1 + level) / 2)
    encoded = model.encode(new, offset, exposure, unseen, trials=model.row_option("trials", trials), weights=weights)
    distribution, parameters = _distribution(model)
    eta, error = _with_errors(model, _predictor_and_error, encoded).T[..., None]  # as columns
    error = error * of_mean / critical
    # Besides its mean, a row's distribution needs its trials or its weight.
    size = np.asarray(encoded.columns.get("trials" if model.family.is_binomial else "weights", 1.0))
    size = np.broadcast_to(size.reshape(-1, 1), eta.shape)
    if model.family.is_least_squares:
        return encoded.spread(eta + np.sqrt(error**2 + model.dispersion / size) * [-critical, critical])

    # Widening the level as t does allows for the dispersion being an estimate.
    tail, ends = math.erfc(critical / math.sqrt(2)) / 2, np.empty((len(eta), 2))
    with np.errstate(all="ignore"):
        likely = _means(model.family, eta + error * [0, -3, 3])
        doubt = np.ptp(likely, axis=1) / distribution.std(*parameters(likely[:, 0], size[:, 0]))
        counts = np.take(_NODES, np.digitize(doubt, _DOUBTS))
        for count in np.unique(counts):
            some, (nodes, masses) = counts == count, _quadrature(count)
            means = _means(model.family, eta[some] + error[some] * nodes).clip(-_VAST, _VAST)
            for end, share in enumerate((tail, 1 - tail)):
                ends[some, end] = _quantile(share, distribution, parameters, means, size[some], masses)
    return encoded.spread(ends)


def _with_errors(model: "GLM", function: Callable[..., Array], encoded: Rows, **shared: Any) -> np.ndarray:
    """Evaluate a function of the rows and the covariance, and say if that leaves some rows without an error."""
    refuse_absorbed(model, "An interval for a row", "Use predict")
    covariance = model.require_inference(for_means=True)
    values = model.over_rows(function, encoded, covariance=covariance, **shared)
    if covariance.has_gaps and np.isnan(values).any():
        eta = np.asarray(model.design_of(encoded).map(linear, None, predictor=model.predictor))
        lost = np.isnan(values[..., 1]).reshape(len(eta), -1).any(axis=1)
        if count := (lost & np.isfinite(eta).reshape(len(eta), -1).all(axis=1)).sum():
            warn(f"{count:,} of {len(lost):,} rows have no interval. {model.why_no_error()}")
    return values


def _predictor_and_error(block: Design, offset: Array | None, predictor: Predictor, covariance: Covariance) -> Array:
    """Rows × 2."""
    eta = linear(block, offset, predictor)
    xp = namespace(eta)
    error = covariance.errors(lambda part: squared_norms(block, part))
    unexposed = False if offset is None else offset == -np.inf  # its mean is 0 for certain
    return xp.stack([eta, xp.where(xp.isfinite(eta) | unexposed, error, np.nan)], axis=1)


def _mean_bounds(
    block: Design, offset: Array | None, predictor: Predictor, covariance: Covariance, critical: float
) -> Array:
    eta, error = _predictor_and_error(block, offset, predictor, covariance).T
    xp = namespace(eta)
    ends = _means(predictor.family, xp.stack([eta - critical * error, eta + critical * error], axis=1))
    lower, upper = ends.min(axis=1), ends.max(axis=1)
    if predictor.family.link == "inverse":  # a Gaussian mean changes sign through infinity
        crosses = (lower < 0) & (upper > 0)
        lower, upper = xp.where(crosses, -np.inf, lower), xp.where(crosses, np.inf, upper)
    return xp.stack([lower, upper], axis=1)


def _means(family: Family, eta: Array) -> Array:
    if domain := predictor_domain(family):
        eta = eta.clip(domain[0] if reaches_edge(family) else 1e-100, domain[1])
    return mean_of(family, eta.ravel()).reshape(eta.shape)


def _delta_bounds(
    block: Design, offset: Array | None, predictor: Predictor, covariance: Covariance, critical: float
) -> Array:
    """For several predictors: by the delta method, on a scale on which the mean has no bounds."""
    eta, family = linear(block, offset, predictor), predictor.family
    xp = namespace(eta)
    centre, jacobian = rows.over_rows(_unbounded_mean, family, eta)
    error = covariance.errors(lambda part: row_squares(jacobian @ moves_along(block, part)))
    margin = critical * xp.where(xp.isfinite(centre), error, np.nan)
    ends = xp.stack([centre - margin, centre + margin], axis=-1)
    if family.has_classes or family.support is PROPORTIONS:
        ends = xp.exp(-xp.logaddexp(0, -ends))
    ends = xp.exp(ends) if family.support is COUNTS else ends
    return ends if family.has_classes else ends[:, 0]


def _unbounded_mean(family: Family, eta: Array) -> tuple[Array, ...]:
    """The log-odds of each probability, the logarithm of a count, or else the mean, with the Jacobian in η."""

    def unbounded(eta: Array) -> Array:
        mean = jnp.atleast_1d(rows.mean(family, eta)[0])
        if not family.has_classes:
            return jnp.log(mean) if family.support is COUNTS else logit(mean) if family.support is PROPORTIONS else mean
        leading = jnp.arange(len(mean)) == mean.argmax()  # 1 − p would lose this one's digits
        return jnp.log(mean) - jnp.log(jnp.where(leading, jnp.where(leading, 0, mean).sum(), 1 - mean))

    return unbounded(eta), jax.jacfwd(unbounded)(eta)


def _distribution(model: "GLM") -> tuple[Any, Parameters]:
    """SciPy's distribution of the response, and its parameters from a row's mean and its trials or weight."""
    from scipy import stats

    phi, theta = model.dispersion or 0.0, model.theta or math.nan
    known: dict[str, tuple[Any, Parameters]] = {
        "gaussian": (stats.norm, lambda mean, weight: (mean, np.sqrt(phi / weight + 1e-300))),
        "binomial": (stats.binom, lambda mean, trials: (trials, mean)),
        "poisson": (stats.poisson, lambda mean, _: (mean,)),
        "negative_binomial": (stats.nbinom, lambda mean, _: (theta, theta / (theta + mean))),
        "gamma": (stats.gamma, lambda mean, weight: (weight / phi, 0, mean * phi / weight)),
        "inverse_gaussian": (stats.invgauss, lambda mean, weight: (mean * phi / weight, 0, weight / phi)),
    }
    if model.family.name not in known or model.family.normaliser is None:
        raise InputError(f"The {model.family.name} family does not say how a response scatters. Use mean_intervals.")
    return known[model.family.name]


@cache
def _quadrature(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes and masses for a standard normal variable, less those too far out to matter."""
    from scipy.special import roots_hermitenorm

    nodes, masses = roots_hermitenorm(count)
    return nodes[abs(nodes) < 7], masses[abs(nodes) < 7] / masses.sum()


def _quantile(
    share: float, distribution: Any, parameters: Parameters, means: np.ndarray, size: np.ndarray, masses: np.ndarray
) -> np.ndarray:
    """For each row, of the distribution mixed over the row's means, which have these masses."""
    from scipy.optimize.elementwise import find_root

    def excess(value: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return distribution.cdf(value[:, None], *parameters(means[rows], size[rows])) @ masses - share

    def bound(mean: np.ndarray, deviations: float) -> np.ndarray:
        own = parameters(mean, size[:, 0])
        centre, variance = distribution.stats(*own)
        spread = 1.01 * np.sqrt(variance) + 1e-9 * abs(centre)  # with room for rounding
        return np.clip(centre + deviations * spread, *distribution.support(*own))

    # Cantelli's inequality brackets it. SciPy's own quantiles would be closer, but can hang on very large counts.
    odds = math.sqrt(share / (1 - share))
    low, high = bound(means.min(axis=1), -1 / odds), bound(means.max(axis=1), odds)
    rows = np.flatnonzero(low < high)
    if len(rows) and hasattr(distribution, "pmf"):  # the root is a jump, at a whole number
        found = find_root(excess, (low[rows] - 0.25, high[rows]), args=(rows,), tolerances={"xatol": 0.9})
        high[rows] = np.floor(found.bracket[1])
    elif len(rows):
        high[rows] = find_root(excess, (low[rows], high[rows]), args=(rows,), tolerances={"xrtol": 1e-10}).x
    return np.where(high > 1e-6 * _VAST, np.inf, high)
