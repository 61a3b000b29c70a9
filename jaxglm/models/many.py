"""`fit_many`: one model for each of many responses, against the same X."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxglm.errors import InputError, listing, warn
from jaxglm.estimation.estimate import Options, require_room_for_hessian
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup
from jaxglm.families.base import Family
from jaxglm.families.lookup import FamilyLike
from jaxglm.inference.rank import column_basis
from jaxglm.inputs.outputs import Outputs, separate_outputs
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.inputs.responses import response_for
from jaxglm.models.glm import GLM
from jaxglm.models.prologue import prepared
from jaxglm.models.refits import CONVERGED, describe_failures, refit
from jaxglm.objectives.objective import on_columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ManyFits:
    """A coefficient that a response sends to infinity is ±inf, and one that it leaves open is NaN."""

    responses: np.ndarray  # their names
    coefs: np.ndarray  # responses × terms, and × classes for a multinomial model
    statuses: np.ndarray  # "converged", "separated", "aliased" or "not converged"
    classes: np.ndarray | None  # the same for every response
    template: GLM  # how new rows are read

    @property
    def terms(self) -> np.ndarray:
        return self.template.terms

    @property
    def converged(self) -> np.ndarray:
        return self.statuses == CONVERGED

    @property
    def n_failed(self) -> int:
        return int(np.count_nonzero(~self.converged))

    def predict(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The fitted means as rows × responses, and × classes for a multinomial model. NaN for a failed fit."""
        coefs = np.moveaxis(self.coefs, 0, 1)
        stacked = replace(self.template, finite_coef=np.where(np.isfinite(coefs), coefs, 0).reshape(len(coefs), -1))
        encoded = stacked.encode(new, offset, exposure)
        eta = stacked.predictor_of(encoded)
        means = stacked.mean_of(eta.reshape(-1, *coefs.shape[2:])).reshape(len(eta), *coefs.shape[1:])
        means[:, ~self.converged] = np.nan
        return encoded.spread(means)

    def to_frame(self) -> Any:
        """The coefficients, with a row for each response and a column for each term."""
        import pandas as pd

        columns = self.terms if self.coefs.ndim == 2 else pd.MultiIndex.from_product([self.terms, self.classes])
        return pd.DataFrame(self.coefs.reshape(len(self.coefs), -1), pd.Index(self.responses, name="response"), columns)

    def __repr__(self) -> str:
        outcome = describe_failures(self.statuses, "fits") or "all converged"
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
        typical = _survey(common, outputs)
        problem, aliased = common.problem, _aliased(common, options)
        template = GLM(
            family=common.f.family,
            encoder=problem.encoder,
            intercept=problem.intercept,
            finite_coef=np.zeros(typical.shape),
            n_rows=len(common.f.y),
            row_options={name: problem.sources.get(name) for name in problem.columns},
            aliased_columns=aliased,
        )
        for note in template.cautions():
            warn(note)
        coefs, statuses = refit(
            typical, lambda number: _for(common, outputs, number), len(outputs.names), options, aliased, "Fits"
        )
    responses = np.array(outputs.names, object)
    if failures := describe_failures(statuses, "fits"):
        warn(f"{failures}: {listing(responses[statuses != CONVERGED].tolist())}. See statuses, or pass l2=0.01.")
    return ManyFits(responses=responses, coefs=coefs, statuses=statuses, classes=typical.classes, template=template)


def _for(common: Setup, outputs: Outputs, number: int) -> Setup | None:
    """The setup of one response, or None if it has a single class or no rows."""
    problem, family = outputs.problem(common.problem, number), common.f.family
    if _is_degenerate(problem, family):
        return None
    y, weights, offset, classes = response_for(problem, family)
    return Setup(problem, replace(common.f, y=y, weights=weights, offset=offset), common.shift, classes)


def _is_degenerate(problem: Problem, family: Family) -> bool:
    weights, trials = problem.columns.get("weights"), problem.columns.get("trials")
    values = problem.response if weights is None else problem.response[weights > 0]
    if not len(values) or not (family.is_binomial or family.is_multinomial):
        return not len(values)
    if trials is not None:
        return bool((values == 0).all() or (values == (trials if weights is None else trials[weights > 0])).all())
    is_proportion = family.is_binomial and values.dtype.kind == "f" and 0 < values[0] < 1
    return bool((values == values[0]).all()) and not is_proportion


def _survey(common: Setup, outputs: Outputs) -> Setup:
    """Check every response before any is fitted, and return the first that can be."""
    setups = filter(None, (_for(common, outputs, number) for number in range(len(outputs.names))))
    if (first := next(setups, None)) is None:
        raise InputError("Every response is empty or has only one class, so there is nothing to fit.")
    for setup in setups:
        if setup.classes is not None and not np.array_equal(setup.classes, first.classes):  # type: ignore[arg-type]
            found = (f"{s.problem.response_name} has {listing(np.asarray(s.classes).tolist())}" for s in (first, setup))
            raise InputError(f"The responses must have the same classes, but {' and '.join(found)}. Fit them apart.")
    return first


def _aliased(common: Setup, options: Options) -> np.ndarray:
    """The unpenalised columns that repeat earlier ones, whatever the response."""
    problem, f = common.problem, common.f
    require_finite(problem.design, problem.encoder.terms)
    aliased = np.zeros(len(common.shift), bool)
    shares = shares_of(common, options.penalty_factors, False)
    if len(spared := np.flatnonzero(shares.l2 * options.penalised == 0)):
        require_room_for_hessian(len(spared))
        design = on_columns(f, spared).design
        aliased[spared] = ~column_basis(design, f.weights, common.shift[spared], np.ones(len(spared), bool)).kept
    return aliased
