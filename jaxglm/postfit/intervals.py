"""Intervals for the mean of a new row, and for its response."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.errors import InputError
from jaxglm.families.base import REAL
from jaxglm.inference.covariance import squared_norms
from jaxglm.inputs.problem import Rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_NODES = 31  # of the quadrature over the predictor's uncertainty


def mean_intervals(
    model: "GLM", new: Any, *, level: float = 0.95, offset: Any = None, exposure: Any = None
) -> np.ndarray:
    """Confidence intervals for `predict(new)`: its shape, then (lower, upper).

    They are formed for the linear predictor, so they stay within the mean's range. A row that depends on a
    separated term gets NaN.
    """
    margins = np.array([-1, 1]) * model.critical_value(level)
    encoded = model.encode(new, offset, exposure)
    if model.family.is_multinomial:
        from scipy.special import expit

        log_odds, error = _class_log_odds(model, encoded)
        return encoded.spread(expit(log_odds[..., None] + error[..., None] * margins))
    eta, error = _predictor(model, encoded)
    bounds = np.sort(_means(model, eta[:, None] + error[:, None] * margins), axis=1)
    if model.family.link == "inverse":  # a Gaussian mean changes sign through infinity
        bounds[(bounds[:, 0] < 0) & (bounds[:, 1] > 0)] = -np.inf, np.inf
    return encoded.spread(bounds)


def prediction_intervals(
    model: "GLM",
    new: Any,
    *,
    level: float = 0.95,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    weights: Any = None,
) -> np.ndarray:
    """Intervals for the response of each new row: rows × (lower, upper).

    They hold the family's own scatter and the uncertainty of the mean, and are exact for least squares. A binomial
    interval counts successes in `trials`. A row of weight w has 1/w times the dispersion.
    """
    critical = model.critical_value(level)
    if trials is None and "trials" in model.row_options and (trials := model.row_options["trials"]) is None:
        raise InputError("The model was fitted with trials=, so pass trials= for the new rows too.")
    encoded = model.encode(new, offset, exposure, trials=trials, weights=weights)
    distribution = _distribution(model, encoded)
    eta, error = _predictor(model, encoded)
    if model.family.is_least_squares:
        spread = np.hypot(error, distribution(eta[:, None]).std()[:, 0])
        return encoded.spread(eta[:, None] + spread[:, None] * [-critical, critical])

    nodes, masses = np.polynomial.hermite_e.hermegauss(_NODES)
    mixture = distribution(_means(model, eta[:, None] + error[:, None] * nodes))
    # Widening the level as t does allows for the dispersion being an estimate.
    tail = math.erfc(critical / math.sqrt(2)) / 2
    return encoded.spread(np.column_stack([_quantile(mixture, masses / masses.sum(), q) for q in (tail, 1 - tail)]))


def _predictor(model: "GLM", encoded: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The linear predictor and its standard error."""
    factor, eta = model.require_inference(), model.predictor_of(encoded)
    variance = model.design_of(encoded).map(lambda block: squared_norms(block, factor))
    return eta, np.where(np.isinf(eta), np.nan, np.sqrt(variance))


def _means(model: "GLM", eta: np.ndarray) -> np.ndarray:
    if model.family.support != REAL and model.family.link in ("identity", "inverse", "inverse_squared"):
        eta = np.maximum(eta, 1e-100)  # a positive mean needs a positive predictor
    return model.mean_of(eta.ravel()).reshape(eta.shape)


def _class_log_odds(model: "GLM", encoded: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds of each class against all the others, and its standard error by the delta method."""
    from scipy.special import logsumexp, softmax

    eta, factor = model.predictor_of(encoded), model.require_inference()
    by_class = factor.reshape(*model.coef.shape, -1)
    others = np.where(np.eye(eta.shape[1], dtype=bool), -np.inf, eta[:, None, :])

    def variances(block: Any, slopes: np.ndarray) -> np.ndarray:
        total = np.zeros(slopes.shape[:2])
        for column in np.moveaxis(by_class, -1, 0):
            total += np.einsum("nkl,nl->nk", slopes, block.dot(column)) ** 2
        return total

    with np.errstate(all="ignore"):
        variance = model.design_of(encoded).map(variances, np.eye(eta.shape[1]) - softmax(others, axis=2))
        return eta - logsumexp(others, axis=2), np.where(np.isinf(eta), np.nan, np.sqrt(variance))


def _distribution(model: "GLM", encoded: Rows) -> Any:
    """SciPy's distribution of the response, as a function of rows × nodes of means."""
    from scipy import stats

    weights, trials = (np.reshape(encoded.columns.get(name, 1.0), (-1, 1)) for name in ("weights", "trials"))
    phi, theta = (model.dispersion or 0.0) / weights, model.theta or math.nan
    distributions = {
        "gaussian": lambda mu: stats.norm(mu, np.sqrt(phi + 1e-300)),
        "binomial": lambda mu: stats.binom(trials, mu),
        "poisson": stats.poisson,
        "negative_binomial": lambda mu: stats.nbinom(theta, theta / (theta + mu)),
        "gamma": lambda mu: stats.gamma(1 / phi, scale=mu * phi),
        "inverse_gaussian": lambda mu: stats.invgauss(mu * phi, scale=1 / phi),
    }
    if model.family.name not in distributions or model.family.normaliser is None:
        raise InputError(f"The {model.family.name} family does not say how a response scatters. Use mean_intervals.")
    return distributions[model.family.name]


def _quantile(mixture: Any, masses: np.ndarray, q: float) -> np.ndarray:
    """Of the mixture along each row, by bisection between its components' own quantiles."""
    quantiles = mixture.ppf(q)
    low, high = np.arcsinh(quantiles.min(axis=1)), np.arcsinh(quantiles.max(axis=1))  # they may span many decades
    for _ in range(60):
        middle = (low + high) / 2
        short = mixture.cdf(np.sinh(middle)[:, None]) @ masses < q
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return np.sinh(high).round() if hasattr(mixture.dist, "pmf") else np.sinh(high)
