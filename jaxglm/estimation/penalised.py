"""Fits with an L1 penalty, and penalised ones that are too wide for a Hessian."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxglm.errors import SeparationError, listing
from jaxglm.estimation.optimum import Optimum, Search, require_converged, require_finite_start
from jaxglm.estimation.penalty_factors import Shares
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.families.lookup import parameter_option, resolve
from jaxglm.inference.separation import limiting_signs
from jaxglm.inputs.problem import INTERCEPT
from jaxglm.objectives.objective import Derivatives, Objective, predictor
from jaxglm.progress import progress
from jaxglm.solvers.curvature import on_columns
from jaxglm.solvers.proximal import LARGEST_HESSIAN, Evaluation, Penalty, Proximal, evaluate

_ACCURACY = 1e-17
_BARRED = 1e100  # an L1 penalty that no column overcomes


class Base(NamedTuple):
    """The fit of the unpenalised terms alone, which is the optimum under an infinite penalty."""

    params: np.ndarray  # in the shape of the coefficients
    aliased: np.ndarray  # which columns


def base_fit(setup: Setup, shares: Shares, start: np.ndarray) -> Base:
    """A penalty cannot cure separation or aliasing among the terms that it spares, so they are settled here."""
    spared = np.flatnonzero(shares.l1 == 0)
    params, aliased = start.reshape(setup.shape).copy(), np.zeros(len(shares.l1), bool)
    if not 0 < len(spared) * math.prod(setup.shape[1:]) <= LARGEST_HESSIAN:
        return Base(params, aliased)
    free = setup.free(penalised=False).reshape(setup.shape)[spared]
    search = Search(free.shape, setup.shift[spared], needs_information=False, max_steps=200)
    f = setup.f
    if parameter_option(f.family) and f.family.parameter is None:  # it has no bearing on either
        f = replace(f, family=resolve("gaussian" if f.family.name == "huber" else "poisson"))
    try:
        optimum = search.find(on_columns(f, spared), params[spared].ravel(), free.ravel(), may_sample=False)
    except SeparationError:
        raise _separated(setup, spared) from None
    if (separation := optimum.separation) is not None:
        infinite = limiting_signs(separation, separation.null).reshape(len(spared), -1).any(axis=1)
        raise _separated(setup, spared[infinite])
    params[:] = 0
    params[spared], aliased[spared] = optimum.params.reshape(free.shape), optimum.aliased
    return Base(params, aliased)


def _separated(setup: Setup, columns: np.ndarray) -> SeparationError:
    names = [setup.problem.terms[column] for column in columns]
    remedy = "Check that the response varies." if names == [INTERCEPT] else "Give them positive penalty_factors."
    return SeparationError(
        f"The unpenalised terms {listing(names)} predict some rows perfectly, so they have no finite estimate. {remedy}"
    )


def summed_penalty(setup: Setup, shares: Shares, l1: float, l2: float, aliased: np.ndarray | None) -> Penalty:
    """The penalty that goes with the summed loss, for each flat parameter."""
    lasso, ridge = l1 * setup.null.weight * shares.l1, l2 * setup.null.weight * shares.l2
    if aliased is not None:
        lasso[aliased] = _BARRED
    return Penalty(*(np.repeat(part, math.prod(setup.shape[1:])) for part in (lasso, ridge)))


@dataclass(frozen=True)
class PenalisedSearch(Search):
    """For objectives without a ridge of their own. The penalty, not `free`, says what may move."""

    penalty: Penalty

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        solver = Proximal(f, self.shape, _ACCURACY)
        (at,) = evaluate(f, self.shape, [start])
        require_finite_evaluation(at)
        with progress("Newton steps") as advance:
            (state,) = solver.solve(at, [self.penalty], self.max_steps, advance)
        require_converged(state, self.max_steps)
        return optimum_at(f, state.params.reshape(self.shape), state.steps)


def require_finite_evaluation(at: Evaluation) -> None:
    # The squared gradient overflows about where the Hessian would.
    require_finite_start(Derivatives(at.value, at.gradient**2, np.zeros((1, 1)), at.sizes))


def optimum_at(f: Objective, w: np.ndarray, steps: int) -> Optimum:
    def part(block: Any, y: np.ndarray, weights: Any, offset: Any) -> np.ndarray:
        order = rows.information(f.family) if f.family.estimates_dispersion else rows.cheapest(f.family)
        loss, slope, *rest = rows.over_rows(order, f.family, np.asarray(predictor(block, w, offset)), y, weights)
        return np.array([loss.sum(), np.nansum(slope**2 / abs(rest[0])) if f.family.estimates_dispersion else 0])

    loss, pearson = f.design.reduce(part, f.y, f.weights, f.offset)
    return Optimum(f, w.ravel(), float(loss), float(pearson), steps, w.ravel() != 0)
