"""`bootstrap`: the same fit on rows or clusters that are drawn with replacement."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxglm.arrays import Array, per_row
from jaxglm.design.draws import Draws
from jaxglm.design.vectors import over_vectors, tally
from jaxglm.errors import InputError, warn
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import FamilyLike
from jaxglm.inputs.responses import factorise
from jaxglm.models.assembly import assemble
from jaxglm.models.glm import GLM
from jaxglm.models.prologue import prepared
from jaxglm.models.refits import Refits, Variations, refit, settled_optimum
from jaxglm.options import require_count, require_level, require_seed
from jaxglm.solvers.batched import Members, resampled
from jaxglm.text import printable

_MOST_PRINTED = 60


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Refits):
    """Every draw's coefficients. One that a draw sends to infinity is ±inf, and one that it leaves open is NaN."""

    model: GLM  # the fit to all rows

    @property
    def terms(self) -> np.ndarray:
        return self.model.terms

    @property
    def std_errors(self) -> np.ndarray:
        """Each coefficient's standard deviation over the draws in which it is finite."""
        return np.where(self.model.is_held, np.nan, np.ma.masked_invalid(self.coefs).std(axis=0, ddof=1).filled(np.nan))

    def confidence_intervals(self, level: float = 0.95, *, drop_failed: bool = False) -> np.ndarray:
        """Percentile intervals: the shape of `model.coef`, then (lower, upper).

        A draw that leaves a coefficient open could lie on either side, so it counts as beyond both ends.
        `drop_failed` uses the converged draws alone, which are seldom a fair sample.
        """
        require_level(level)
        coefs = self.coefs[self.converged] if drop_failed else self.coefs
        if not len(coefs):
            raise InputError("Every draw failed, so none is left. Pass a penalty such as l2=0.01 to `bootstrap`.")
        tail = (1 - level) / 2
        bounds = np.stack([_low_quantile(coefs, tail), 0 - _low_quantile(-coefs, tail)], axis=-1)
        return np.where(self.model.is_held[..., None], np.nan, bounds)

    def to_frame(self, level: float = 0.95) -> Any:
        """For each coefficient: its estimate, standard error and interval, and how many draws gave no finite one."""
        import pandas as pd

        lower, upper = self.confidence_intervals(level).reshape(-1, 2).T
        coef = np.where(per_row(self.model.is_aliased, self.model.coef), np.nan, self.model.coef)
        columns = {"coef": coef, "std_error": self.std_errors, "lower": lower, "upper": upper}
        columns["failed"] = np.count_nonzero(~np.isfinite(self.coefs), axis=0)
        index = pd.Index(self.terms, name="term")
        if self.model.coef.ndim > 1:
            index = pd.MultiIndex.from_product([self.terms, self.model.classes], names=["term", "class"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def __repr__(self) -> str:
        outcome = self._failures("draws") or f"{len(self.coefs):,} draws, none failed"
        table = self.to_frame().rename(index=printable).to_string(float_format="{:.4g}".format, max_rows=_MOST_PRINTED)
        return f"Bootstrap with 95% percentile intervals: {outcome}\n{table}"


def _low_quantile(draws: np.ndarray, share: float) -> np.ndarray:
    """NumPy's quantile, except that NaN counts as −inf and infinite neighbours give no NaN."""
    draws = np.where(np.isnan(draws), -np.inf, draws)
    below, above = (np.quantile(draws, share, axis=0, method=method) for method in ("lower", "higher"))
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(above - below), np.quantile(draws, share, axis=0), below)


def bootstrap(
    X: Any,
    y: Any,
    *,
    family: FamilyLike,
    draws: int = 1000,
    seed: int = 0,
    cluster: Any = None,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    penalty_factors: Any = None,
    standardize: bool = False,
    intercept: bool = True,
    power: float | None = None,
    theta: float | None = None,
    threshold: float | None = None,
    firth: bool = False,
    features: Any = None,
    max_steps: int = 200,
    **mistyped: Any,
) -> Bootstrap:
    """`fit` on resamples of the rows, or of whole clusters. A row keeps its weight, offset and trials.

    Draw i takes `np.random.default_rng([seed, i]).integers(n, size=n)` of the n rows, or sorted clusters, that
    have any weight. The other options are `fit`'s.

    >>> result = bootstrap(np.arange(20.0), 2 * np.arange(20.0), family="gaussian", draws=10)
    >>> result.confidence_intervals()[1].round(6).tolist(), result.n_failed
    ([2.0, 2.0], 0)
    """
    draws, seed = require_count("draws", draws), require_seed(seed)
    with prepared(bootstrap, locals(), labels="cluster") as (setup, options):
        units, n_units = _units(setup)
        optimum, _ = settled_optimum(setup, options)
        model, counts = assemble(setup, optimum, options), Draws(setup.f.design, seed, n_units)

        def one(number: int) -> Setup | None:
            weights = over_vectors(resampled, setup.f.weights, setup.f.design.place(counts.one(number)), units)
            return setup.reweighted(weights) if setup.absent_class(weights) is None else None

        def several(numbers: range, start: np.ndarray) -> Members:
            return Members(np.stack([start] * len(numbers)), counts=counts.several(numbers), units=units)

        options = replace(options, start=optimum.params if optimum.separation is None else None)
        found = refit(setup, Variations(draws, one, several), options, model.is_aliased, "Bootstrap")
    result = Bootstrap(*found, model)
    if failures := result._failures("draws"):
        warn(
            f"{failures}. They widen the intervals of the terms concerned, and std_errors leaves them out. "
            "Merge rare levels, or pass a penalty such as l2=0.01."
        )
    return result


def _units(setup: Setup) -> tuple[Array | None, int]:
    """Each row's position among the rows or clusters that are drawn from, and how many those are."""
    units, n_units = None, setup.null.n_rows
    if setup.labels is not None or n_units < len(setup.f.y):
        codes = None if setup.labels is None else factorise(setup.labels, "cluster").codes
        units, n_units = over_vectors(_positions, codes, setup.f.weights)
    if n_units < 2:
        kind = "row" if setup.labels is None else "cluster"
        raise InputError(f"The data have only one {kind}, so every draw would be the same. Give at least two.")
    return units, int(n_units)


def _positions(codes: Array, weights: Array) -> tuple[Array, Array]:
    totals = weights if codes is None else tally(codes, weights, len(codes))
    positions = (totals > 0).cumsum() - 1
    return positions if codes is None else positions[codes], positions[-1] + 1
