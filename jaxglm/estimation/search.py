"""Reach the optimum or say why not: one descent, and another in the limit whenever rows turn out to be separated."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxglm.errors import SeparationError
from jaxglm.estimation.descent import Descent, descent_from
from jaxglm.estimation.optimum import Optimum, require_converged, require_finite_start
from jaxglm.families.base import NON_NEGATIVE
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.inference.level_counts import LevelCounts, level_counts_of, plain_separation, separated_cells
from jaxglm.inference.separation import Cells, Separation, can_separate
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import State, init, run
from jaxglm.solvers.quasi_newton import QuasiNewton, residual_scale
from jaxglm.solvers.solution import Status


@dataclass(frozen=True)
class Search:
    """What stays the same while the objective changes, through separation or a family's parameter."""

    shape: tuple[int, ...]
    shift: np.ndarray
    needs_information: bool
    max_steps: int

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        """Minimise the summed objective f over the free parameters."""
        asked, separation = free, None
        if (levels := None if f.family.is_vector else level_counts_of(f)) is not None:
            may_sample = may_sample and levels.suit_a_sample
            free = free if f.has_ridge else free & ~levels.empty
            start = np.where(free == asked, start, 0)
        if can_separate(f) and not f.has_ridge:
            watch = _Watch(self, f, free)
            descent, state = watch.descend(start, levels, may_sample)
            free, separation = watch.free, watch.separation
        else:
            descent = self.descent(f, start, free, may_sample)
            free, state = descent.free, run(descent.provider, descent.first, self.max_steps)
        if not f.family.is_builtin and separation is None:
            state = descent.past_plateaus(state, self.max_steps)
        aliased = self._columns(asked) & ~self._columns(free)
        if state.status != Status.CONVERGED:
            reached = Optimum(f, descent.to_given(state.params), np.nan, np.nan, descent.steps + state.steps, free)
            require_converged(state, self.max_steps, reached._replace(aliased=aliased))
        return descent.optimum(state)._replace(aliased=aliased, separation=separation)

    def descent(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Descent:
        provider = QuasiNewton(f, self.shape, free, self.needs_information)
        return descent_from(start, provider, self.shift, may_sample, self.max_steps)

    def spared(self, f: Objective) -> np.ndarray:
        """The flat parameters that no penalty holds back."""
        return np.asarray(f.ridge(np.zeros(self.shape)).ravel() == 0)

    def _columns(self, parameters: np.ndarray) -> np.ndarray:
        """The columns that have any of these flat parameters."""
        return np.asarray(parameters.reshape(len(self.shift), -1).any(axis=1))


class _Watch:
    """Descends, looks for separation when the solver's behaviour suggests it, and rules it out at the end.

    The methods that look say whether they found more than was known.
    """

    def __init__(self, search: Search, f: Objective, free: np.ndarray) -> None:
        self.search, self.cells = search, Cells(f, search.shape)
        self.free = free  # loses the aliased parameters, but not the separated ones
        self.separation: Separation | None = None
        self.looked_at = np.inf  # the decrement at the last look

    def descend(self, start: np.ndarray, levels: LevelCounts | None, may_sample: bool) -> tuple[Descent, State]:
        descent, evident = None, None
        if levels is not None and (sides := levels.sides * self.free).any():
            evident = separated_cells(self.cells, sides)
            self._refuse_if_complete(evident)
            descent = self._without_levels(start, sides, evident)
        if descent is None:
            descent = self.search.descent(self.cells.f, start, self.free, may_sample)
            self.free = descent.free
            if evident is not None and self._look(evident):
                descent = self._in_limit(descent, init(descent.first))
        while True:
            look = partial(self._look_in_passing, descent)
            state = run(descent.provider, descent.first, self.search.max_steps, record=look, until=lambda at: at.log)
            if not (state.log or self._look_at_end(descent, state)):
                return descent, state
            descent = self._in_limit(descent, state)

    def _without_levels(self, start: np.ndarray, sides: np.ndarray, separated: np.ndarray) -> Descent | None:
        """Leave the evident levels out from the start, if a well-conditioned Hessian proves that nothing else is."""
        if (found := plain_separation(self.cells, sides, separated, self.free)) is None:
            return None
        f, start = self.cells.without(separated), start * found.free
        provider = QuasiNewton(f, self.search.shape, found.free, self.search.needs_information)
        derivatives = provider.derivatives(start)
        require_finite_start(derivatives)
        if (first := provider.opening(start, derivatives)) is None:
            return None
        self.separation = found
        return Descent(f, found.free, provider, first)

    def _in_limit(self, descent: Descent, state: State) -> Descent:
        """Go on without the separated cells. Sliding along the null space zeroes the parameters that are not free."""
        found, params = self.separation, descent.to_given(state.params)
        assert found is not None
        params = (params - found.null @ params[self.free & ~found.free]) * found.free
        onward = self.search.descent(self.cells.without(found.separated), params, found.free, may_sample=False)
        return replace(onward, steps=descent.steps + state.steps)

    def _look_in_passing(self, descent: Descent, state: State) -> bool:
        at, cells = state.at, self.cells
        if state.receding < 2 or state.rejections or at.decrement > 1e-2 * self.looked_at:
            return False
        if cells.f.offset is None:
            self._refuse_if_complete(cells.open & (cells.margins(descent.to_given(at.params)) > 1e-6))
        if at.decrement > 1e-3 * residual_scale(at.memory.sizes):  # the other terms have not settled yet
            return False
        self.looked_at = at.decrement
        return self._look(cells.open & (cells.margins(descent.to_given(at.direction)) > 0.1))

    def _look_at_end(self, descent: Descent, state: State) -> bool:
        # A separated cell's slope is at most the decrement: Stiemke's lemma, applied to the Newton step.
        at, sizes = state.at, state.at.memory.sizes
        limit = 100 * max(at.decrement, at.stopping.tolerance)
        is_sound = state.status == Status.CONVERGED and at.memory.inverse is not None
        if is_sound and limit * sizes.saturation < 1:
            return False
        params, sample = descent.to_given(at.params), descent.provider.sample
        if is_sound and sample is not None and self.separation is None:
            few = replace(self.cells, f=sample)
            saturated = few.saturated(params, limit)
            if not saturated.any() or few.spans(few.counted & ~saturated, self.free):
                return False
        # Without a sound step the bound is void: rows that have faded to rounding no longer enter the decrement.
        limit = max(limit, (1e-10 * sizes.slope + (0 if is_sound else 1e-7 * sizes.curvature)) / len(descent.f.y))
        return self._look(replace(self.cells, f=descent.f).saturated(params, limit))

    def _look(self, suspects: np.ndarray) -> bool:
        known = suspects & False if self.separation is None else self.separation.separated
        found = self.cells.find(suspects | known, self.free) if (suspects & ~known).any() else None
        if found is None or found.separated.sum() <= known.sum():
            return False
        self._refuse_if_complete(found.separated)
        self.separation = found
        return True

    def _refuse_if_complete(self, separated: np.ndarray) -> None:
        if (self.cells.counted & ~separated).any():
            return
        f = self.cells.f
        if f.intercept and f.family.support == NON_NEGATIVE:  # no penalty holds the intercept back
            raise SeparationError("Every response is 0, so no estimate exists. Include rows with a positive one.")
        firth = ", or firth=True for bias-reduced estimates" if f.family.name in FIRTH_FAMILIES else ""
        raise SeparationError(
            "Complete separation: the model can fit every row's response perfectly by sending its "
            "coefficients to infinity, so no estimate exists. Check that no column gives the answer away, "
            f"then pass a penalty such as l2=0.01{firth}."
        )
