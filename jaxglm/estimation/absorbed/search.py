"""Newton's iteration over absorbed effects and a few other columns, with an eye on separation."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxglm.design.base import dot
from jaxglm.design.dense import Dense
from jaxglm.errors import ConvergenceError
from jaxglm.estimation.absorbed.columns import Within, within
from jaxglm.estimation.absorbed.rows import LiveRows
from jaxglm.estimation.nuisance import joint_optimum
from jaxglm.estimation.optimum import NonFiniteStart, Optimum
from jaxglm.estimation.search import Search
from jaxglm.families import rows
from jaxglm.families.lookup import unset_option
from jaxglm.objectives.objective import Objective, Sizes
from jaxglm.solvers.crossed import Crossed, CrossedHessian, NotConvex
from jaxglm.solvers.iteration import Probe, State, run
from jaxglm.solvers.quasi_newton import fixed_extent, residual_scale
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import stopping_rule

# How many typical residuals, or units of an exponent, one step may move an effect. A level that overshot further would
# shorten the step of all the others.
_REACH = 4


def absorbed_optimum(
    f: Objective, factors: Crossed, live: LiveRows, target: np.ndarray, max_steps: int
) -> tuple[Optimum, Within]:
    """The optimum is for the columns that come with it. Rows leave `live` as they turn out to be separated."""
    table, free = live.table, np.ones(live.table.width, bool)
    while True:
        weights, columns = live.without_singletons(), within(table, factors, live.weights, target)
        levels = table.coded[-len(factors.parts) :]
        design = replace(table, numbers=Dense(columns.x), positions=np.arange(len(columns.kept)), coded=levels)
        f = replace(f, design=design, weights=weights, intercept=False)
        search = _AbsorbedSearch(free.shape, 0 * free, False, max_steps, factors, columns.x, live.weights, live.sides)
        try:
            if unset_option(f.family):
                return joint_optimum(f, search, columns.start, free), columns
            return search.find(f, columns.start, free, may_sample=False), columns
        except _Separated as found:
            live.separate(columns.to_design(found.args[0]))


class _Separated(Exception):
    """Ends a search. Its argument moves some rows at least 1 towards a perfect fit, and the others not at all."""


@dataclass(frozen=True)
class _AbsorbedSearch(Search):
    factors: Crossed
    x: np.ndarray  # the other columns, orthonormal
    weights: np.ndarray  # the objective's, and those of the singletons, which need an effect but do not count
    sides: np.ndarray  # the sign of the infinite predictor that fits each row best, or 0

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        """For least squares, `start` must be the solution already."""
        params, steps = (start, 0) if f.family.is_least_squares else self._iterate(f, start)
        return Optimum(f, params, np.nan, np.nan, steps, free)

    def _iterate(self, f: Objective, start: np.ndarray) -> tuple[np.ndarray, int]:
        provider = partial(self._probe, replace(f, weights=self.weights))
        first = provider(start, None)
        if first.value == np.inf and f.family.predictor:  # a regression can leave the link's domain
            level = np.zeros(len(start))
            level[self.factors.parts[0]] = f.family.predictor(np.average(f.y, weights=f.weights))
            first = provider(level, None)
        if first.value == np.inf:
            raise NonFiniteStart("The loss is not finite where the fit starts. Check any offset, and the loss at 0.")
        state = run(provider, first, self.max_steps, record=partial(self._watch, f))
        is_moving = abs(state.at.direction[self.factors.terms]).max(initial=0) > 1e-3  # though the loss has settled
        if state.status != Status.CONVERGED or (is_moving and (self.sides.any() or f.family.link == "log")):
            raise ConvergenceError(
                f"The fit did not converge in {state.steps:,} steps. An effect or a coefficient may have its optimum "
                "at infinity, on a kink of the loss or on the edge of the link's domain. Use a smooth loss and the "
                "default link, leave out the smallest groups, or raise max_steps=."
            )
        return state.params, state.steps

    def _probe(self, f: Objective, params: np.ndarray, previous: Probe | None) -> Probe:
        """The provider. The nearer the optimum, the more exactly it solves for the direction."""
        loss, slope, h = f.map(Objective.row_terms, w=params, order=rows.observed)
        value, sizes = loss.sum(), Sizes(abs(loss).sum(), abs(slope).sum(), abs(h).sum())
        if not np.isfinite(value + sizes.curvature) or (previous and value > previous.value + previous.stopping.noise):
            return Probe(params, np.inf, params, params, np.inf, stopping_rule(0, 0, 0, 0))
        gradient, spread = self.factors.sums(slope, self.x), residual_scale(sizes) + 1e-300
        exponent = fixed_extent(f, sizes)
        unit = max(spread / (sizes.slope + 1e-300), exponent > 0 or not f.family.is_builtin)
        least = abs(gradient) / (_REACH * unit)  # the curvature that keeps each effect's step within reach
        least[self.factors.terms] = 1e-10 * sizes.curvature  # a column may be zero, or informed by faded rows alone
        accuracy = np.clip(previous.decrement / spread, 1e-8, 1e-4) if previous else 1e-4

        def newton(is_flat: np.ndarray) -> Probe:
            """Where a robust loss is straight, a little curvature stands in."""
            bends = np.where(is_flat, abs(slope) * sizes.slope / (30 * sizes.loss + 1e-300), h) if is_flat.any() else h
            hessian = CrossedHessian(self.factors, bends, self.x, least)
            extent = hessian.diagonal @ params**2 + exponent
            rule = partial(stopping_rule, spread=spread, size=sizes.loss, extent=extent)
            step = -hessian.solve(gradient, relative=accuracy, absolute=rule(1e-22).tolerance)
            is_last = bends is h and abs(step).max() < 1e-4 * unit  # an exact step squares the error
            return Probe(params, value, gradient, step, -gradient @ step, rule(1e-10 if is_last else 1e-16))

        try:
            return newton((h == 0) & (slope != 0))
        except NotConvex:
            return newton(h <= 0)

    def _watch(self, f: Objective, state: State) -> None:
        """Once a step moves rows only towards a perfect fit, see whether it still does with the others held fast."""
        step, live = state.at.direction, self.weights > 0
        if state.rejections or not self.sides.any():
            return

        def moves(direction: np.ndarray, some: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
            """Each row's change, and how far that is towards a perfect fit."""
            change = f.design.take_rows(some).map(dot, w=direction) * live[some]
            return change, np.where(self.sides[some] == 0, -abs(change), self.sides[some] * change)

        if moves(step, slice(4096))[1].min() < -0.05:  # which spares most steps a pass
            return
        change, gains = moves(step)
        small = 0.01 * min(gains.max(), 1)  # a logit's steps towards infinity stay at 1, but a probit's shrink
        if not (small > 1e-4 and gains.min() > -5 * small):
            return
        # Take from the step its regression on the rows that are to be held.
        held, is_term = 1.0 * live * (gains < small), np.arange(len(step)) < self.x.shape[1]
        hessian = CrossedHessian(self.factors, held, self.x, least=1e-10 * len(live) * is_term)
        step = step - hessian.solve(self.factors.sums(held * change, self.x), absolute=1e-24 * (change @ change))
        gains = moves(step)[1]
        if (gained := gains > small / 2).any() and abs(gains[~gained]).max(initial=0) < 1e-6 * small:
            raise _Separated(step / gains[gained].min())
