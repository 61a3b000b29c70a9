"""Newton's iteration over absorbed effects and a few columns, with an eye on separation."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import dot
from jaxglm.design.threads import in_parallel
from jaxglm.errors import ConvergenceError
from jaxglm.estimation.optimum import NonFiniteStart, Optimum, Search
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective, Sizes
from jaxglm.solvers import iteration
from jaxglm.solvers.crossed import Crossed, CrossedHessian, NotConvex
from jaxglm.solvers.iteration import Probe, State
from jaxglm.solvers.quasi_newton import fixed_extent, residual_scale
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import stopping_rule

# How many typical residuals, or units of an exponent, one step may move an effect. A level that overshot further would
# shorten the step of all the others.
_REACH = 4


class Separated(Exception):
    """Ends a search. Its argument moves some rows at least 1 towards a perfect fit, and the others not at all."""


@dataclass(frozen=True)
class AbsorbedSearch(Search):
    """For an objective whose design is `factors.beside(numbers)`."""

    factors: Crossed
    numbers: np.ndarray
    weights: np.ndarray  # the objective's, and those of the singletons, which need an effect but do not count
    sides: np.ndarray  # the sign of the infinite predictor that fits each row best, or 0

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        """For least squares, `start` must be the solution already."""
        params, steps = (start, 0) if f.family.is_least_squares else self._descend(f, start)
        loss, slope, h = f.map(row_terms, w=params, order=rows.information(f.family))
        return Optimum(f, params, float(loss.sum()), float(np.nansum(slope**2 / h)), steps, free)

    def _descend(self, f: Objective, start: np.ndarray) -> tuple[np.ndarray, int]:
        provider = partial(self._probe, replace(f, weights=self.weights))
        first = provider(start, None)
        if not np.isfinite(first.value) and f.family.predictor:  # a regression can leave the link's domain
            typical = f.family.predictor(np.average(f.y, weights=f.weights))
            first = provider(typical * (np.arange(len(start)) < self.factors.widest), None)
        if not np.isfinite(first.value):
            raise NonFiniteStart("The loss is not finite where the fit starts. Check any offset, and the loss at 0.")
        state = iteration.run(provider, first, self.max_steps, record=partial(self._watch, f))
        is_moving = self.sides.any() and abs(state.at.direction[self.factors.size :]).max(initial=0) > 1e-4
        if state.status != Status.CONVERGED or is_moving:
            raise ConvergenceError(
                f"The fit did not converge in {state.steps:,} steps. An effect or a coefficient may have its optimum "
                "at infinity, on a kink of the loss or on the edge of the link's domain. Use a smooth loss and the "
                "default link, leave out the smallest groups, or raise max_steps=."
            )
        return state.params, state.steps

    def _probe(self, f: Objective, params: np.ndarray, previous: Probe | None) -> Probe:
        """The provider. The nearer the optimum, the more exactly it solves for the direction."""
        loss, slope, h = f.map(row_terms, w=params, order=rows.observed)
        value, size = loss.sum(), self.factors.size
        sizes = Sizes(abs(loss).sum(), abs(slope).sum(), abs(h).sum(), np.nan, np.nan)
        gradient, spread = self._sums(slope), residual_scale(sizes)
        if previous and not value <= previous.value + previous.stopping.noise:  # the line search needs no more
            return previous._replace(params=params, value=np.inf)
        if not np.isfinite(value + sizes.curvature + sizes.slope):
            return Probe(params, np.inf, gradient, gradient, np.inf, stopping_rule(0, 0, 0, 0))

        exponent = fixed_extent(f, sizes)
        reach = _REACH * max(spread / (sizes.slope + 1e-300), exponent > 0 or not f.family.is_builtin, 1e-300)
        flat = abs(slope) * (sizes.slope / (30 * sizes.loss + 1e-300))  # for rows where a robust loss is straight

        def newton(h: np.ndarray) -> Probe:
            hessian = self._hessian(h, abs(gradient[:size]) / reach)
            rule = partial(
                stopping_rule, spread=spread, size=sizes.loss, extent=hessian.diagonal @ params**2 + exponent
            )
            accuracy = 1e-4 if previous is None else np.clip(previous.decrement / (spread + 1e-300), 1e-8, 1e-4)
            direction = -hessian.solve(gradient, relative=accuracy, absolute=rule(1e-22).tolerance)
            return Probe(params, value, gradient, direction, -gradient @ direction, rule(1e-16))

        try:
            return newton(h if h.min() > 0 else np.where(h == 0, flat, h))
        except NotConvex:
            return newton(np.where(h > 0, h, flat))

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.append(self.factors.sums(values), values @ self.numbers)

    def _hessian(self, h: np.ndarray, least: Array = 0.0) -> CrossedHessian:
        border = list(in_parallel(lambda column: self._sums(h * column), list(self.numbers.T)))
        return CrossedHessian(self.factors, h, np.reshape(border, (len(border), *self.shape)).T, least)

    def _watch(self, f: Objective, state: State) -> None:
        """Once a step moves rows only towards a perfect fit, see whether it still does with the others held fast."""
        if state.rejections or not self.sides.any():
            return

        def margins(direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moves = f.design.map(dot, w=direction) * (self.weights > 0)
            return moves, np.where(self.sides == 0, -abs(moves), self.sides * moves)

        moves, gains = margins(state.at.direction)
        if gains.max() > 0.3 and gains.min() > -0.05:
            held = 1.0 * (self.weights > 0) * (gains < 0.1)
            excess = self._hessian(held).solve(self._sums(held * moves), absolute=1e-24 * (moves @ moves))
            gains = margins(state.at.direction - excess)[1]
            if (gained := gains > 0.02).any() and abs(gains[~gained]).max(initial=0) < 1e-7:
                raise Separated((state.at.direction - excess) / gains[gained].min())


def row_terms(f: Objective, *, w: Array, order: rows.RowFunction) -> tuple[Array, ...]:
    return f.row_terms(order, w)
