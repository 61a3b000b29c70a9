"""The null model, deviance and information criteria, by R's conventions."""

import math
from typing import NamedTuple

import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.families import rows
from jaxglm.families.builtin import LOG_2PI, log_gamma
from jaxglm.objectives import Objective
from jaxglm.solvers.economical import Economical, last, total_weight
from jaxglm.solvers.iteration import iterate
from jaxglm.solvers.solution import Status


class Statistics(NamedTuple):
    """None where the loss does not define the figure."""

    log_likelihood: float | None = None
    deviance: float | None = None
    null_deviance: float | None = None
    dispersion: float | None = None
    n_parameters: int | None = None  # as AIC counts them


def weighted_sum(f: Objective, values: np.ndarray) -> float:
    return float(values.sum() if f.weights is None else f.weights @ values)


def null_predictor(f: Objective, shape: tuple[int, ...]) -> np.ndarray:
    """The intercept that fits the mean response. It is the null model's unless there is an offset."""
    family = f.family
    if family.is_multinomial:
        counts = np.bincount(f.y.astype(np.intp), f.weights, shape[1])
        return np.log(counts / counts[0])
    if family.predictor is None:
        return np.zeros(())
    mean = weighted_sum(f, f.y) / total_weight(f)
    eta = family.predictor(np.float64(mean))
    if f.offset is not None and family.link == "log":
        top = f.offset.max()
        eta -= top + np.log(weighted_sum(f, np.exp(f.offset - top)) / total_weight(f))
    elif f.offset is not None:
        eta -= weighted_sum(f, f.offset) / total_weight(f)
    return np.asarray(eta if np.isfinite(eta) else 0.0)


def null_loss(f: Objective, shape: tuple[int, ...], intercept: np.ndarray) -> float:
    """The summed loss of the model with only an intercept, or with nothing if f has none."""
    n = len(f.y)
    if f.intercept and f.offset is not None:
        null = Objective(Dense(np.broadcast_to(1.0, (n, 1))), f.y, f.family, f.weights, f.offset, reduction="sum")
        provider = Economical(null, (1,), np.ones(1, bool), needs_information=False)
        state = last(iterate(provider, provider(intercept.reshape(1), None), max_steps=100))
        return float(state.at.value) if state.status == Status.CONVERGED else math.nan
    eta = np.broadcast_to(intercept * f.intercept, (n, *shape[1:])) if f.offset is None else f.offset
    return float(rows.over_rows(rows.cheapest(f.family), f.family, eta, f.y, f.weights)[0].sum())


def likelihood_statistics(
    f: Objective, loss: float, null: float, pearson: float, n_rows: int, rank: int, trials: np.ndarray | None
) -> Statistics:
    """`loss` and `null` are the summed losses of the model and the null model, without any penalty."""
    family = f.family
    dispersion = 1.0
    if family.estimates_dispersion:
        dispersion = pearson / (n_rows - rank) if n_rows > rank else math.nan
    if family.saturated is None:
        return Statistics(None if family.estimates_dispersion else -loss, None, None, dispersion, rank)
    saturated = weighted_sum(f, family.saturated(f.y, *family.arguments))
    deviance, null_deviance = np.maximum(0, [2 * (loss - saturated), 2 * (null - saturated)]).tolist()
    log_likelihood = _log_likelihood(f, loss, deviance, n_rows, trials)
    return Statistics(log_likelihood, deviance, null_deviance, dispersion, rank + family.estimates_dispersion)


def _log_likelihood(f: Objective, loss: float, deviance: float, n_rows: int, trials: np.ndarray | None) -> float | None:
    family, y, weights = f.family, f.y, f.weights
    if family.normaliser is None:
        return None
    if family.estimates_dispersion and deviance == 0:
        return math.inf
    if family.name == "gaussian":  # a weight divides the variance, and does not repeat the row
        precision = 0 if weights is None else np.log(weights[weights > 0]).sum()
        return float(precision - n_rows * (LOG_2PI + math.log(deviance / n_rows) + 1)) / 2
    if family.is_binomial:
        return _log_binomial_coefficients(y, weights, trials) - loss
    dispersion = deviance / total_weight(f) if family.estimates_dispersion else 1.0
    return weighted_sum(f, family.normaliser(y, dispersion, *family.arguments)) - loss / dispersion


def _log_binomial_coefficients(y: np.ndarray, weights: np.ndarray | None, trials: np.ndarray | None) -> float:
    """Without `trials`, the weight of a proportion is its number of trials."""
    if weights is None:
        return 0.0
    mixed = np.flatnonzero((y > 0) & (y < 1) & (weights > 0))
    if not len(mixed):
        return 0.0
    size = (weights if trials is None else trials)[mixed]
    terms = log_gamma(size + 1) - log_gamma(size * y[mixed] + 1) - log_gamma(size * (1 - y[mixed]) + 1)
    return float(weights[mixed] / size @ terms)
