"""Fits with an L1 penalty or bounds, and penalised ones that are too wide for a Hessian."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.errors import SeparationError, listing
from jaxglm.estimation.optimum import Optimum, Unconverged, require_converged, require_finite_start
from jaxglm.estimation.penalty_factors import without_unset_option
from jaxglm.estimation.search import Search
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.inference.separation import limiting_signs
from jaxglm.objectives.objective import Objective, on_columns
from jaxglm.penalties import Penalty
from jaxglm.progress import progress
from jaxglm.solvers.continuation import approach, quickest_form
from jaxglm.solvers.limited_memory import limited_memory
from jaxglm.solvers.proximal import LARGEST_HESSIAN, Evaluation, Proximal, best_of, can_form

_ACCURACY = 1e-17
_STEPS_PER_NEWTON = 10  # of L-BFGS, which count as one towards max_steps


class Base(NamedTuple):
    """The fit of the unpenalised terms alone, which is the optimum under an infinite penalty."""

    params: np.ndarray  # in the shape of the coefficients
    aliased: np.ndarray  # which columns


def base_fit(setup: Setup, shares: Penalty, start: np.ndarray, bounds: np.ndarray | None = None) -> Base:
    """A penalty cannot cure separation or aliasing among the terms that it spares, so they are settled here."""
    spared = np.flatnonzero((shares.l1 == 0) & (True if bounds is None else np.isinf(bounds).all(axis=0)))
    params, aliased = start.reshape(setup.shape).copy(), np.zeros(len(shares.l1), bool)
    if not 0 < len(spared) * math.prod(setup.shape[1:]) <= LARGEST_HESSIAN:
        return Base(params, aliased)
    free = setup.free(penalised=False).reshape(setup.shape)[spared]
    search = Search(free.shape, setup.shift[spared], needs_information=False, max_steps=200)
    f = without_unset_option(setup.f)  # it has no bearing on either
    try:
        optimum = search.find(on_columns(f, spared), params[spared].ravel(), free.ravel(), may_sample=False)
    except SeparationError:
        raise _separated(setup, spared) from None
    except Unconverged as error:
        if not f.family.predictors or error.reached is None:
            raise
        optimum = error.reached  # an intercept is on its way to the boundary, as the penalised fit will report
    if (separation := optimum.separation) is not None:
        infinite = limiting_signs(separation, separation.null).reshape(len(spared), -1).any(axis=1)
        raise _separated(setup, spared[infinite])
    params[:] = 0
    params[spared], aliased[spared] = optimum.params.reshape(free.shape), optimum.aliased
    return Base(params, aliased)


def _separated(setup: Setup, columns: np.ndarray) -> SeparationError:
    names = [setup.problem.terms[column] for column in columns]
    remedy = (
        "Check that the response varies." if setup.intercepts[columns].all() else "Give them positive penalty_factors."
    )
    return SeparationError(
        f"The unpenalised terms {listing(names)} predict some rows perfectly, so they have no finite estimate. {remedy}"
    )


def flat_penalty(by_column: Penalty, held: np.ndarray) -> Penalty:
    """For each flat parameter. `held`, in the shape of the coefficients, says which stay at zero."""
    penalty = by_column.on(np.zeros(held.shape))
    if not held.any():
        return penalty
    lower, upper = (-np.inf, np.inf) if penalty.lower is None else (penalty.lower, penalty.upper)
    return replace(penalty, lower=np.where(held.ravel(), 0, lower), upper=np.where(held.ravel(), 0, upper))


@dataclass(frozen=True)
class PenalisedSearch(Search):
    """For objectives without a ridge of their own. The penalty, not `free`, says what may move."""

    penalty: Penalty
    may_recede: bool = False  # whether the caller deals with a minimum at infinity
    tilt: np.ndarray | None = None  # as for `Proximal`

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        at = evaluate_start(f, self.penalty.clip(start).reshape(self.shape))
        is_ridge = not self.penalty.l1.any() and self.penalty.groups is None and self.penalty.lower is None
        with progress("Fitting") as advance:
            if len(self.shape) > 1 and is_ridge and not can_form(len(f.y), *self.shape):
                del at  # it is as large as two of the secants' vectors
                w, ridge = start.reshape(self.shape), self.penalty.l2.reshape(self.shape)[:, 0]
                state = limited_memory(f, w, ridge, _STEPS_PER_NEWTON * self.max_steps, advance)
                params = state.params
            else:
                quickest, at = quickest_form(f, at)
                solver = Proximal(quickest, self.shape, _ACCURACY, self.tilt)
                (state,) = solver.solve(approach(solver, at, self.penalty), [self.penalty], self.max_steps, advance)
                params = best_of(state)
        optimum = optimum_at(f, params.reshape(self.shape), state.steps)
        if not (self.may_recede and state.receding >= 3):
            require_converged(state, self.max_steps, optimum)
        return optimum

    def spared(self, f: Objective) -> np.ndarray:
        return np.asarray(self.penalty.spares(self.penalty.l1))


def evaluate_start(f: Objective, w: np.ndarray) -> Evaluation:
    derivatives = f.derivatives(w, None)
    require_finite_start(derivatives)
    return Evaluation(w.ravel(), derivatives.value, derivatives.gradient, derivatives.sizes)


def optimum_at(f: Objective, w: np.ndarray, steps: int) -> Optimum:
    loss, pearson = f.reduce(_loss_and_pearson, w=w, width=math.prod(w.shape[1:]))
    return Optimum(f, w.ravel(), float(loss), float(pearson), steps, w.ravel() != 0)


def _loss_and_pearson(f: Objective, *, w: Array) -> tuple[Array, Array]:
    if not f.family.estimates_dispersion:
        return f.row_terms(rows.cheapest(f.family), w)[0].sum(), 0.0
    loss, slope, information = f.row_terms(rows.information(f.family), w)
    return loss.sum(), namespace(loss).nansum(slope**2 / abs(information))
