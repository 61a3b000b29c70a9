"""The null model, deviance and information criteria, by R's conventions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.families import rows
from jaxglm.families.base import REAL, Family
from jaxglm.families.builtin import LOG_2PI, log_gamma
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import run
from jaxglm.solvers.quasi_newton import QuasiNewton
from jaxglm.solvers.solution import Status


class Statistics(NamedTuple):
    """None where the loss does not define the figure."""

    log_likelihood: float | None = None
    deviance: float | None = None
    null_deviance: float | None = None
    dispersion: float | None = None
    n_parameters: int | None = None  # as AIC counts them
    loss: float | None = None  # summed, without any penalty


@dataclass(frozen=True)
class NullModel:
    """What a summed objective's response, weights and offset say without X, and how a fit compares with that."""

    f: Objective
    shape: tuple[int, ...]  # of the parameters
    trials: np.ndarray | None = None

    @cached_property
    def n_rows(self) -> int:
        """Those that count."""
        return len(self.f.y) if self.f.weights is None else int(np.count_nonzero(self.f.weights))

    @cached_property
    def weight(self) -> float:
        return len(self.f.y) if self.f.weights is None else float(self.f.weights.sum())

    @cached_property
    def mean(self) -> np.float64:
        return (self.f.y.sum() if self.f.weights is None else self.f.weights @ self.f.y) / self.weight

    @cached_property
    def class_weights(self) -> np.ndarray:
        return np.bincount(self.f.y.astype(np.intp), self.f.weights, self.shape[1])

    def total(self, function: Callable[[np.ndarray], np.ndarray], values: np.ndarray | None = None) -> float:
        """The weighted sum of `function(y)`, or of `function(values)`."""

        def part(_: object, y: np.ndarray, weights: np.ndarray | None) -> float:
            if len(y) > 4096 and y[0] % 1 == 0 and y.min() >= 0 and y.max() < 1024:
                whole = y.astype(np.intp)
                if (whole == y).all():  # counts and labels repeat, and a logarithm costs more than a tally
                    tally = np.bincount(whole, weights)
                    return tally[tally > 0] @ function(np.flatnonzero(tally) * 1.0)
            return function(y).sum() if weights is None else weights @ function(y)

        return float(self._ones.reduce(part, self.f.y if values is None else values, self.f.weights))

    @cached_property
    def _ones(self) -> Dense:
        return Dense(np.ones((len(self.f.y), 1)) if self.f.offset is not None else np.empty((len(self.f.y), 0)))

    @cached_property
    def intercept(self) -> np.ndarray:
        """The intercept that fits the mean response. It is the null model's unless there is an offset."""
        family, offset = self.f.family, self.f.offset
        if family.is_multinomial:
            return np.log(self.class_weights / self.class_weights[0])
        if family.predictor is None:
            return np.zeros(())
        eta = family.predictor(self.mean)
        if offset is not None and family.link == "log":
            top = offset.max()
            eta -= top + np.log(self.total(lambda values: np.exp(values - top), offset) / self.weight)
        elif offset is not None and family.support != REAL and not family.is_binomial:
            eta -= offset.min()  # these links need a positive predictor in every row
        elif offset is not None:
            eta -= self.total(np.positive, offset) / self.weight
        return np.asarray(eta if math.isfinite(eta) else 0.0)

    def loss(self, family: Family) -> float:
        """The summed loss of the model with only an intercept, or with nothing if this one has none."""
        f = self.f
        if not f.intercept:
            eta = np.zeros((len(f.y), *self.shape[1:])) if f.offset is None else f.offset
            return float(rows.over_rows(rows.cheapest(family), family, eta, f.y, f.weights)[0].sum())
        if f.offset is not None:
            null = Objective(self._ones, f.y, family, f.weights, f.offset, reduction="sum")
            provider = QuasiNewton(null, (1,), np.ones(1, bool), needs_information=False)
            state = run(provider, provider(self.intercept.reshape(1), None), max_steps=100)
            return float(state.at.value) if state.status == Status.CONVERGED else math.nan
        if family.is_multinomial:
            present = self.class_weights[self.class_weights > 0]
            return float(present @ np.log(self.weight / present))
        if family.name == "gaussian":
            return self.total(lambda y: (y - self.mean) ** 2) / 2
        assert family.saturated is not None
        return float(self.weight * family.saturated(self.mean, *family.arguments))  # the loss is linear in y

    def statistics(self, family: Family, loss: float, pearson: float, rank: int) -> Statistics:
        """For a fit with this summed loss, without any penalty. `family` has its parameter, if it was estimated."""
        if family.mean is None:
            return Statistics(loss=loss)
        dispersion = 1.0
        if family.estimates_dispersion:
            dispersion = pearson / (self.n_rows - rank) if self.n_rows > rank else math.nan
        least = family.saturated
        if least is None:
            return Statistics(None if family.estimates_dispersion else -loss, None, None, dispersion, rank, loss)
        saturated = (
            0.0 if family.name in ("gaussian", "multinomial") else self.total(lambda y: least(y, *family.arguments))
        )
        deviance, null_deviance = (max(2 * (total - saturated), 0.0) for total in (loss, self.loss(family)))
        log_likelihood = self._log_likelihood(family, loss, deviance)
        return Statistics(log_likelihood, deviance, null_deviance, dispersion, rank + family.estimates_dispersion, loss)

    def _log_likelihood(self, family: Family, loss: float, deviance: float) -> float | None:
        normaliser, weights = family.normaliser, self.f.weights
        if normaliser is None:
            return None
        if family.estimates_dispersion and deviance == 0:
            return math.inf
        if family.name == "gaussian":  # a weight divides the variance, and does not repeat the row
            precision = 0 if weights is None else np.log(weights[weights > 0]).sum()
            return float(precision - self.n_rows * (LOG_2PI + math.log(deviance / self.n_rows) + 1)) / 2
        if family.is_binomial:
            return self._log_binomial_coefficients() - loss
        dispersion = deviance / self.weight if family.estimates_dispersion else 1.0
        return self.total(lambda y: normaliser(y, dispersion, *family.arguments)) - loss / dispersion

    def _log_binomial_coefficients(self) -> float:
        """Without `trials`, the weight of a proportion is its number of trials."""
        y, weights = self.f.y, self.f.weights
        if weights is None or not len(mixed := np.flatnonzero((y > 0) & (y < 1) & (weights > 0))):
            return 0.0
        size = (weights if self.trials is None else self.trials)[mixed]
        terms = log_gamma(size + 1) - log_gamma(size * y[mixed] + 1) - log_gamma(size * (1 - y[mixed]) + 1)
        return float(weights[mixed] / size @ terms)
