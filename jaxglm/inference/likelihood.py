"""The null model, deviance and information criteria, by R's conventions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, even_slices, matmul, namespace
from jaxglm.design.dense import Dense
from jaxglm.design.threads import in_parallel
from jaxglm.design.vectors import over_vectors, summarised, tally
from jaxglm.families.base import Family
from jaxglm.families.builtin import LOG_2PI, log_gamma, predictor_domain, reaches_edge
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective, on_columns
from jaxglm.solvers.iteration import run
from jaxglm.solvers.quasi_newton import QuasiNewton
from jaxglm.solvers.solution import Status

_CUBES = np.arange(1, 2**15, 2, dtype=np.uint64) ** 3  # what a checksum weighs its values by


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
    trials: Array | None
    n_rows: int  # those that count
    weight: float
    mean: np.float64
    checksums: list[np.ndarray]  # of y, and of any weights
    spread: float = 0.0  # Σ w(y − mean)², for the Gaussian family and those that start from it
    log_weight: float = 0.0  # Σ log w, for the Gaussian family
    is_binary: bool = False
    class_weights: Array = None

    @classmethod
    def of(cls, f: Objective, shape: tuple[int, ...], trials: Array | None = None) -> "NullModel":
        """For parameters of this shape."""
        n_classes = math.prod(shape[1:]) if not isinstance(f.design, Layout) else f.design.n_predictors + 1
        kinds = {"family": f.family.name, "spread": bool(f.family.start), "n_classes": n_classes * f.family.has_classes}
        (n_rows, weight, mean, checksums), own = summarised(_totals, f.y, f.weights, **kinds)
        return cls(f, trials, int(n_rows), float(weight), np.float64(mean), checksums, **own)

    @property
    def squares(self) -> float:
        """Σ w·y², for the Gaussian family."""
        return float(self.spread + self.weight * self.mean**2)

    @cached_property
    def intercept(self) -> np.ndarray:
        """For each block of coefficients, the one that fits the response. Offsets aside, it is the null model's."""
        family = self.f.family
        if family.has_classes and not family.has_layout:
            return np.log(self.class_weights / self.class_weights[0])
        if family.has_classes:
            assert family.predictor is not None
            cuts = family.predictor(self.class_weights.cumsum()[:-1] / self.weight)
            if self.f.offset is not None:
                cuts = cuts + summarised(_offset_range, self.f.offset, self.f.weights, is_log=False)[1]
            return np.append(0, cuts)
        if not family.predictors:
            return self._fitting_mean()
        if family.start is None:
            return np.append(self._fitting_mean(), np.zeros(len(family.predictors) - 1))
        others = family.start(self.mean, self.spread / self.weight)
        return np.append(self._fitting_mean(), np.nan_to_num(others, posinf=0, neginf=0))

    def _fitting_mean(self) -> np.ndarray:
        family, offset = self.f.family, self.f.offset
        if family.predictor is None:
            return np.zeros(())
        eta = family.predictor(self.mean)
        if offset is not None:
            low, typical, high = summarised(_offset_range, offset, self.f.weights, is_log=family.link == "log")
            first, last = predictor_domain(family) or (-math.inf, math.inf)
            if first < eta - typical + low and eta - typical + high < last:
                eta -= typical
            else:  # the nearest that gives every row a possible mean
                eta = eta - low if last == math.inf else eta - high if first == -math.inf else (1 - low - high) / 2
        return np.asarray(eta if math.isfinite(eta) else 0.0)

    def loss(self, family: Family) -> float:
        """The summed loss of the model with only an intercept, or with nothing if this one has none."""
        f = self.f
        if not (f.intercept or isinstance(f.design, Layout)) or f.offset is not None:
            if isinstance(f.design, Layout):
                null, start = on_columns(f, np.flatnonzero(f.design.columns == 0)), self.intercept[1:]
            else:
                null = Objective(Dense(over_vectors(_ones, f.y)), f.y, family, f.weights, f.offset, reduction="sum")
                if not f.intercept:
                    return float(null.derivatives(np.zeros((1, *np.shape(self.class_weights))), None).value)
                start = self.intercept.reshape(1)
            provider = QuasiNewton(null, start.shape, np.ones(len(start), bool), needs_information=False)
            state = run(provider, provider(start, None), max_steps=100)
            # A single coefficient that sticks at the edge of the link's domain is at its optimum.
            return float(state.at.value) if state.status == Status.CONVERGED or reaches_edge(family) else math.nan
        if family.has_classes:
            present = self.class_weights[self.class_weights > 0]
            return float(present @ np.log(self.weight / present))
        if family.name == "gaussian":
            return float(self.spread) / 2
        assert family.saturated is not None
        return float(self.weight * family.saturated(self.mean, *family.arguments))  # the loss is linear in y

    def statistics(self, family: Family, loss: float, pearson: float, rank: float) -> Statistics:
        """For a fit with this summed loss, without any penalty. `family` has its parameter, if it was estimated."""
        if family.mean is None:
            return Statistics(loss=loss)
        dispersion = 1.0
        if family.estimates_dispersion:
            dispersion = pearson / (self.n_rows - rank) if self.n_rows > rank else math.nan
        if family.saturated is None:
            return Statistics(None if family.estimates_dispersion else -loss, None, None, dispersion, round(rank), loss)
        fits_at_no_cost = family.name == "gaussian" or (family.has_classes and self.f.y.ndim == 1) or self.is_binary
        saturated = 0.0 if fits_at_no_cost else self._total(_saturated, family)
        deviance, null_deviance = (max(2 * (total - saturated), 0.0) for total in (loss, self.loss(family)))
        log_likelihood = self._log_likelihood(family, loss, deviance)
        n_parameters = round(rank) + family.estimates_dispersion
        return Statistics(log_likelihood, deviance, null_deviance, dispersion, n_parameters, loss)

    def _log_likelihood(self, family: Family, loss: float, deviance: float) -> float | None:
        if family.normaliser is None:
            return -loss if family.has_classes else None
        if family.estimates_dispersion and deviance == 0:
            return math.inf
        if family.name == "gaussian":  # a weight divides the variance, and does not repeat the row
            return float(self.log_weight - self.n_rows * (LOG_2PI + math.log(deviance / self.n_rows) + 1)) / 2
        if self.is_binary or (family.is_binomial and self.f.weights is None):
            return -loss
        if family.is_binomial:
            return float(over_vectors(_log_binomial_coefficients, self.f.y, self.f.weights, self.trials)) - loss
        dispersion = deviance / self.weight if family.estimates_dispersion else 1.0
        return self._total(_normaliser, family, dispersion) - loss / dispersion

    def _total(self, function: Callable[..., Array], *arguments: Family | float) -> float:
        """The weighted sum of `function(y, *arguments)`."""
        y, weights = self.f.y, self.f.weights

        def part(rows: slice) -> float:
            values, amounts = y[rows], None if weights is None else weights[rows]
            may_be_counts = values.ndim == 1 and len(values) > 4096 and values[0] % 1 == 0
            if may_be_counts and values.min() >= 0 and values.max() < len(values):
                whole = values.astype(np.intp)
                if (whole == values).all():  # counts repeat, and a logarithm costs more than a tally
                    amounts = np.bincount(whole, amounts)
                    values, amounts = np.flatnonzero(amounts) * 1.0, amounts[amounts > 0]
            return _weighted_sum(values, amounts, *arguments, function=function)

        if namespace(y) is np:
            return float(sum(in_parallel(part, even_slices(len(y), 65536))))
        return float(over_vectors(_weighted_sum, y, weights, *arguments, function=function))


def _weigh(values: Array, weights: Array | None) -> Array:
    return values.sum() if weights is None else namespace(values).einsum("i,i", weights, values)


def _totals(
    y: Array, weights: Array | None, *, family: str, spread: bool, n_classes: int
) -> tuple[Array, dict[str, Array]]:
    xp, own = namespace(y, weights), {}
    n_rows, weight = (len(y), len(y)) if weights is None else (xp.count_nonzero(weights), weights.sum())
    shares = y
    y = y if y.ndim == 1 else matmul(y, xp.arange(n_classes, dtype=y.dtype))  # of soft labels, the mean class
    mean, checksums = _weigh(y, weights) / weight, [_checksum(a) for a in (y, weights) if a is not None]
    if spread or family == "gaussian":
        own["spread"] = _weigh((y - mean) ** 2, weights)
    if family == "gaussian":
        own["log_weight"] = 0.0 if weights is None else xp.log(weights + (weights == 0)).sum()
    elif family == "binomial":
        own["is_binary"] = ~((y > 0) & (y < 1)).any()
    elif shares.ndim == 2:
        own["class_weights"] = shares.sum(axis=0) if weights is None else matmul(weights, shares)
    elif n_classes:
        own["class_weights"] = tally(y, weights, n_classes)
    return (n_rows, weight, mean, checksums), own


def _checksum(values: Array) -> Array:
    """Of evenly spaced values, which dropping or moving a row shifts. Integers add alike on every device."""
    bits = values[:: 1 + len(values) // len(_CUBES)].astype(np.float32).view(np.uint32).astype(np.uint64)
    return (bits * _CUBES[: len(bits)]).sum()


def _offset_range(offset: Array, weights: Array | None, *, is_log: bool) -> tuple[Array, Array, Array]:
    xp, high, weight = namespace(offset), offset.max(), len(offset) if weights is None else weights.sum()
    mean = _weigh(xp.exp(offset - high) if is_log else offset, weights) / weight
    return offset.min(), high + xp.log(mean) if is_log else mean, high


def _ones(y: Array) -> Array:
    return 1 + 0 * y.reshape(len(y), -1)[:, :1]  # made from y, so that it is on y's device


def _weighted_sum(y: Array, weights: Array | None, *arguments: Family | float, function: Callable[..., Array]) -> Array:
    return _weigh(function(y, *arguments), weights)


def _saturated(y: Array, family: Family) -> Array:
    assert family.saturated is not None
    return family.saturated(y, *family.arguments)


def _normaliser(y: Array, family: Family, dispersion: Array) -> Array:
    assert family.normaliser is not None
    return family.normaliser(y, dispersion, *family.arguments)


def _log_binomial_coefficients(y: Array, weights: Array, trials: Array | None) -> Array:
    """Without `trials`, the weight of a proportion is its number of trials."""
    size = weights if trials is None else trials
    terms = log_gamma(size + 1) - log_gamma(size * y + 1) - log_gamma(size * (1 - y) + 1)
    return _weigh(terms, weights / (size + (size == 0)))
