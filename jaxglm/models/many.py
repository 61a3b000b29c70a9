"""`fit_many`: one model for each of many responses, against the same X."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxglm.arrays import Array, even_slices, per_row, times_weights
from jaxglm.design.threads import single_threaded_blas
from jaxglm.design.vectors import summarised
from jaxglm.errors import InputError, listing, warn
from jaxglm.estimation.aliasing import dependencies
from jaxglm.estimation.estimate import require_room_for_hessian
from jaxglm.estimation.setup import Setup
from jaxglm.families.base import Family
from jaxglm.families.lookup import FamilyLike
from jaxglm.inference.rank import column_basis
from jaxglm.inputs.outputs import Outputs, separate_outputs
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.inputs.responses import factorise, response_for
from jaxglm.inputs.vectors import beside, extent
from jaxglm.models.glm import GLM
from jaxglm.models.prologue import prepared
from jaxglm.models.refits import Refits, Variations, refit
from jaxglm.objectives.objective import on_columns
from jaxglm.postfit.predictions import linear, mean_of
from jaxglm.solvers.batched import Members

_CHECKED_ENTRIES = 2**22  # of Y at a time, since a check may convert them


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ManyFits(Refits):
    """A coefficient that a response sends to infinity is ±inf, and one that it leaves open is NaN."""

    responses: np.ndarray  # their names
    classes: np.ndarray | None  # the same for every response
    template: GLM  # how new rows are read

    @property
    def terms(self) -> np.ndarray:
        return self.template.terms

    def predict(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The fitted means as rows × responses, and × classes for a multinomial model. NaN for a failed fit."""
        coefs = np.moveaxis(self.coefs, 0, 1)
        stacked = replace(self.template, finite_coef=np.where(np.isfinite(coefs), coefs, 0).reshape(len(coefs), -1))
        encoded = stacked.encode(new, offset, exposure)
        eta = stacked.over_rows(linear, encoded)
        means = mean_of(stacked.family, eta.reshape(-1, *coefs.shape[2:])).reshape(len(eta), *coefs.shape[1:])
        return encoded.spread(np.where(per_row(self.converged, self.coefs[:, 0]), means, np.nan))

    def to_frame(self) -> Any:
        """The coefficients, with a row for each response and a column for each term."""
        import pandas as pd

        columns = self.terms if self.coefs.ndim == 2 else pd.MultiIndex.from_product([self.terms, self.classes])
        coefs = np.where(per_row(self.template.is_aliased, self.coefs[0]), np.nan, self.coefs)
        return pd.DataFrame(coefs.reshape(len(coefs), -1), pd.Index(self.responses, name="response"), columns)

    def __repr__(self) -> str:
        outcome = self._failures("fits") or "all converged"
        return f"{len(self.coefs):,} {self.template.family.name} fits of {len(self.terms):,} terms: {outcome}"


def fit_many(
    X: Any,
    Y: Any,
    *,
    family: FamilyLike,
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
) -> ManyFits:
    """`fit` for each column of Y, which is rows × responses; or for `("y1 + y2 ~ a + b", data)`.

    A fit that fails gets a status, and does not stop the others. In a table, a missing response drops the row
    from that response's fit alone. The options are `fit`'s, and are the same for every response.

    >>> fit_many([0, 1, 2], [[1, 0], [3, 1], [5, 2]], family="gaussian").coefs.round(6).tolist()[0]
    [1.0, 2.0]
    """
    X, y, outputs = separate_outputs(X, Y)
    with prepared(fit_many, {**locals(), "y": y}, with_response=False) as (common, options):
        typical, variations = _variations(common, outputs)
        # Columns are judged on all rows, even if the typical response misses some.
        common = replace(typical, f=replace(typical.f, weights=common.f.weights), problem=common.problem)
        problem, spared = common.problem, options.spared_columns(common)
        aliased = _aliased(common, np.flatnonzero(spared))
        found = dependencies(common, aliased, spared) if aliased.any() else None
        aliased = aliased if found is None else found.aliased
        template = GLM(
            family=common.f.family,
            encoder=problem.encoder,
            intercept=problem.intercept,
            finite_coef=np.zeros(typical.shape),
            n_rows=len(common.f.y),
            row_options={name: problem.sources.get(name) for name in problem.columns},
            aliased_columns=aliased,
            null_space=None if found is None else found.null,
            null_tie=0.0 if found is None else found.tie,
        )
        for note in template.cautions():
            warn(note)
        results = refit(typical, variations, options, aliased, "Fits")
    fits = ManyFits(*results, responses=np.array(outputs.names, object), classes=typical.classes, template=template)
    if failures := fits._failures("fits"):
        warn(f"{failures}: {listing(fits.responses[~fits.converged].tolist())}. See statuses, or pass l2=0.01.")
    return fits


def _variations(common: Setup, outputs: Outputs) -> tuple[Setup, Variations]:
    """The first response that can be fitted, and all of them."""
    count, family = len(outputs.names), common.f.family

    def one(number: int, like: Setup | None = None) -> Setup | None:
        problem = outputs.problem(common.problem, number)
        setup = None if _is_degenerate(problem, family) else common.with_response(problem)
        if setup and like and not np.array_equal(setup.classes, like.classes):  # type: ignore[arg-type]
            found = (f"{s.problem.response_name} has {listing(np.asarray(s.classes).tolist())}" for s in (like, setup))
            raise InputError(f"The responses must have the same classes, but {' and '.join(found)}. Fit them apart.")
        return setup

    if (typical := next(filter(None, map(one, range(count))), None)) is None:
        raise InputError("Every response is empty or has only one class, so there is nothing to fit.")
    share_hessian = family.is_least_squares and outputs.numbers is not None
    # A bad response should not wait for the fits before it, unless those are as quick as this check.
    for some in [] if share_hessian else even_slices(count, max(8, _CHECKED_ENTRIES // len(typical.f.y))):
        if _together(typical, outputs, some) is None:
            for number in range(count)[some]:
                one(number, typical)

    def several(numbers: range, start: np.ndarray) -> Members:
        y, weights = _together(typical, outputs, slice(numbers.start, numbers.stop)), None
        if y is None:  # a response that cannot be fitted gets no weight, which sends it on to `one`
            setups, ones = [one(number) for number in numbers], np.ones(len(typical.f.y))
            y = np.array([(setup or typical).f.y for setup in setups]).T
            weights = np.array([times_weights(ones, s.f.weights) if s else 0 * ones for s in setups]).T
        starts = np.stack([start] * len(numbers))
        if typical.f.intercept and family.predictor and not family.is_vector:
            means = summarised(_means, y, typical.f.weights if weights is None else weights)
            starts[:, 0] += family.predictor(means) - np.nan_to_num(family.predictor(typical.null.mean), neginf=0)
        return Members(starts, y, weights)

    return typical, Variations(count, partial(one, like=typical), several, share_hessian)


def _together(typical: Setup, outputs: Outputs, some: slice) -> Array | None:
    """Rows × these responses, as the family's loss takes them. None if they need a look one by one."""
    problem = typical.problem
    if outputs.numbers is not None:
        with suppress(InputError):
            values = beside(problem.design, outputs.numbers[:, some], "Y")
            if isinstance(values, np.ndarray):  # that slice is a view, and checks are much faster on adjacent values
                values = values.copy() if problem.complete is None else values[problem.complete]
            if np.isfinite(extent(values)).all():
                return response_for(replace(problem, response=values), typical.f.family, typical.classes).y
    return None


def _means(y: Array, weights: Array | None) -> Array:
    return y.mean(axis=0) if weights is None else (per_row(weights, y) * y).sum(axis=0) / weights.sum(axis=0)


def _is_degenerate(problem: Problem, family: Family) -> bool:
    """Whether the response has no rows, or a single class."""
    values, weights, trials = problem.response, problem.columns.get("weights"), problem.columns.get("trials")
    if weights is not None and not extent(weights)[1]:
        return True
    if not (family.is_binomial or family.has_classes):
        return False
    if values.dtype.kind not in "biuf":
        values = factorise(values, problem.response_name).codes + 1
    low, high = extent(values, weights)
    if trials is not None:
        return bool(high == 0 or not extent(values - trials, weights).any())
    return bool(low == high) and not (family.is_binomial and 0 < low < 1)


@single_threaded_blas()  # or its idle threads would spin beside the workers
def _aliased(common: Setup, spared: np.ndarray) -> np.ndarray:
    """The unpenalised columns that repeat earlier ones, whatever the response."""
    require_finite(common.problem.design, common.problem.encoder.terms)
    f, aliased = common.f, np.zeros(len(common.shift), bool)
    if len(spared):
        require_room_for_hessian(len(spared))
        design = on_columns(f, spared).design
        aliased[spared] = ~column_basis(design, f.weights, common.shift[spared], np.ones(len(spared), bool)).kept
    return aliased
