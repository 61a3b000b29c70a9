"""Reach the optimum or say why not: Newton's method, with rank and separation settled on the way."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import row_squares
from jaxglm.errors import ConvergenceError, SeparationError
from jaxglm.families import rows
from jaxglm.families.base import NON_NEGATIVE
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.inference.level_counts import LevelCounts, level_counts_of, plain_separation, separated_cells
from jaxglm.inference.rank import Basis, column_basis, whitened
from jaxglm.inference.separation import Cells, Separation, can_separate
from jaxglm.objectives.objective import Derivatives, Objective, total_weight
from jaxglm.solvers import iteration
from jaxglm.solvers.expansions import Expansion
from jaxglm.solvers.iteration import Probe, State
from jaxglm.solvers.plateaus import survey
from jaxglm.solvers.quasi_newton import QuasiNewton, regression_start, residual_scale, warm_start
from jaxglm.solvers.repeated import compiled_start
from jaxglm.solvers.solution import Status

# A sample says too little about a level with fewer rows than this.
_RAREST_SAMPLED = 1000


class Optimum(NamedTuple):
    f: Objective  # what `params` minimise: after separation, the objective in the limit
    params: np.ndarray  # flat
    loss: float  # summed, without the penalty
    pearson: float
    steps: int
    free: np.ndarray  # the parameters that were solved for
    factor: np.ndarray | None = None  # F Fᵀ is the inverse information
    inflation: float = np.inf  # the largest variance inflation factor, where known
    aliased: np.ndarray | None = None  # which columns
    separation: Separation | None = None
    caution: str = ""  # what the user of a single fit should be told

    def without_errors(self, cause: str) -> "Optimum":
        return self._replace(factor=None if self.factor is None else self.factor * np.nan, caution=cause)


class NonFiniteStart(ConvergenceError):
    """The loss cannot be evaluated where the solver starts."""


class Unconverged(ConvergenceError):
    """The solver stopped short of an optimum."""

    reached: Optimum | None = None


@dataclass(frozen=True)
class Search:
    """What stays the same while the objective changes, through separation or a family's parameter."""

    shape: tuple[int, ...]
    shift: np.ndarray
    needs_information: bool
    max_steps: int

    def find(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
        """Minimise the summed objective f over the free parameters."""
        asked, tally = free, None if f.family.is_vector else level_counts_of(f)
        if tally is not None:
            # Evenly spaced rows of a sorted panel can miss most levels, and a table of few numbers is quick to read.
            may_sample = may_sample and tally.rarest >= _RAREST_SAMPLED and int((~tally.is_level).sum()) > 10
            free = free if f.has_ridge else free & ~tally.empty
            start = np.where(free == asked, start, 0)
        watch = _Watch(f, self.shape, free) if can_separate(f) and not f.has_ridge else None
        suspects = watch.evident(tally) if watch and tally else None
        run, separation, steps = None, None, 0
        if watch and tally and suspects is not None:
            run, separation = self._open_in_limit(watch, start, tally.sides * free, suspects)
        if run is None:
            run = self._open(f, start, free, may_sample)
            free = run.free
            watch = watch and _Watch(f, self.shape, free)
        aliased = self._columns(asked) & ~self._columns(free)
        while True:
            found = watch.find(suspects, None) if watch and suspects is not None and separation is None else None
            suspects = None
            if found is None:
                state, found = self._descend(run, watch, separation)
            else:
                state = iteration.init(run.first)
            steps += run.steps + state.steps
            if watch is None or found is None:
                break
            # Go on in the limit. Sliding along the null space zeroes the parameters that are no longer free.
            separation, params = found, run.to_given(state.params)
            params = params - found.null @ params[watch.free & ~found.free]
            run = self._open(watch.cells.without(found.separated), params * found.free, found.free, False)
        if not f.family.is_builtin and separation is None:
            before, state = state, _past_plateaus(run, state, self.max_steps)
            steps += state.steps - before.steps
        reached = Optimum(f, run.to_given(state.params), np.nan, np.nan, steps, free, aliased=aliased)
        require_converged(state, self.max_steps, reached)
        return self._finish(run, state)._replace(steps=steps, aliased=aliased, separation=separation)

    def spared(self, f: Objective) -> np.ndarray:
        """The flat parameters that no penalty holds back."""
        return np.asarray(f.ridge(np.zeros(self.shape)).ravel() == 0)

    def _descend(
        self, run: "_Run", watch: "_Watch | None", known: Separation | None
    ) -> tuple[State, Separation | None]:
        """Iterate to the end, or until more is found to be separated."""
        if watch is None:
            return iteration.run(run.provider, run.first, self.max_steps), None
        look = partial(watch.in_passing, run, known=known)
        state = iteration.run(run.provider, run.first, self.max_steps, record=look, until=lambda s: s.log is not None)
        return state, state.log or watch.at_end(run, state, known)

    def _columns(self, parameters: np.ndarray) -> np.ndarray:
        """The columns that have any of these flat parameters."""
        return np.asarray(parameters.reshape(len(self.shift), -1).any(axis=1))

    def _open_in_limit(
        self, watch: "_Watch", start: np.ndarray, sides: np.ndarray, separated: np.ndarray
    ) -> tuple["_Run", Separation] | tuple[None, None]:
        """Leave the evident levels out from the start, if a well-conditioned Hessian proves that nothing else is."""
        found = plain_separation(watch.cells, sides, separated, watch.free)
        if found is None:
            return None, None
        f, start = watch.cells.without(separated), start * found.free
        provider = QuasiNewton(f, self.shape, found.free, self.needs_information)
        derivatives = provider.derivatives(start)
        require_finite_start(derivatives)
        first = provider.opening(start, derivatives)
        return (None, None) if first is None else (_Run(f, found.free, provider, first), found)

    def _open(self, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> "_Run":
        """Evaluate the start. A well-conditioned Hessian proves full rank, so most data need no other test."""
        provider = QuasiNewton(f, self.shape, free, self.needs_information)
        if may_sample and (opening := warm_start(provider, start)):
            return _Run(f, free, *opening)
        if may_sample and (solved := compiled_start(provider, start)):
            return _Run(f, free, provider, solved[0], steps=solved[1])
        start = regression_start(provider, start)
        derivatives = provider.derivatives(start)
        require_finite_start(derivatives)
        if first := provider.opening(start, derivatives):
            return _Run(f, free, provider, first)
        movable = free.reshape(len(self.shift), -1)
        columns = self._columns(free)
        whole_columns = (movable[columns] == movable[columns][:1]).all()
        if f.has_ridge or not whole_columns:
            return _Run(f, free, provider, provider.probe(start, derivatives, rows.observed, None))

        kept, whitener = column_basis(f.design, f.weights, self.shift, columns, _as_gram(f, start, derivatives))
        movable = movable & kept[:, None]
        start_by_column = start.reshape(movable.shape)
        if whitener is None and not start_by_column[~kept].any():
            provider = replace(provider, free=movable.ravel())
            opening = warm_start(provider, start) if may_sample else None
            first = provider.probe(start, derivatives, rows.observed, None)
            return _Run(f, provider.free, *(opening or (provider, first)))
        if whitener is None:
            return self._open(f, start * movable.ravel(), movable.ravel(), may_sample)

        orthonormal = replace(f, design=whitened(f.design, Basis(kept, whitener)), intercept=False, l2=0.0)
        shape = (whitener.shape[1], *self.shape[1:])
        provider = QuasiNewton(orthonormal, shape, movable[kept].ravel(), self.needs_information)
        start = np.linalg.solve(whitener[kept], start_by_column[kept]).ravel()
        return _Run(f, movable.ravel(), provider, provider(start, None), whitener)

    def _finish(self, run: "_Run", state: State) -> Optimum:
        provider, at, memory = run.provider, state.at, state.at.memory
        params = run.to_given(state.params)
        loss = at.value - at.decrement / 2
        if run.f.has_ridge:
            loss -= run.f.ridge(params.reshape(self.shape)).ravel() @ params**2 / 2
        inverse, pearson, factor = memory.inverse, memory.sizes.pearson, None
        order = rows.information(run.f.family)
        if memory.order is not order and (self.needs_information or run.f.family.estimates_dispersion):
            _, _, hessian, sizes = provider.derivatives(state.params, order)
            assert hessian is not None
            inverse, pearson = hessian.inverse(provider.free), sizes.pearson
        if self.needs_information and inverse is not None:
            factor = run.to_given(inverse.factor())
        inflation = np.inf
        if factor is not None and run.whitener is None:
            inflation = (row_squares(factor) * memory.hessian.diagonal).max()
        return Optimum(run.f, params, float(loss), float(pearson), state.steps, run.free, factor, inflation)


@dataclass(frozen=True)
class _Run:
    """One descent of f. With a whitener, the provider works in a basis of orthonormal columns."""

    f: Objective
    free: np.ndarray
    provider: QuasiNewton
    first: Probe
    whitener: np.ndarray | None = None
    steps: int = 0  # that led to `first`

    def to_given(self, params: np.ndarray) -> np.ndarray:
        """The provider's flat parameters, or columns of them, as f's."""
        if self.whitener is None or not params.size:
            return params if self.whitener is None else np.zeros((len(self.free), *params.shape[1:]))
        return (self.whitener @ params.reshape(self.whitener.shape[1], -1)).reshape(-1, *params.shape[1:])


def _past_plateaus(run: _Run, state: State, max_steps: int) -> State:
    """A user's loss may level off without a minimum. Looking costs passes, so only a suspicious end gets a look."""
    provider, at, memory = run.provider, state.at, state.at.memory
    faded = memory.sizes.curvature < 1e-3 * run.first.memory.sizes.curvature or state.steps > 15
    if state.status != Status.CONVERGED or state.steps > max_steps or not (faded or memory.inverse is None):
        return state
    here = Expansion.formed(at.value, at.gradient, memory.hessian.matrix, memory.sizes.loss)
    free, start = provider.free, run.first.params
    around = survey(lambda w: provider.derivatives(w, None)[:2], here, at.params, at.value, at.direction, free, start)
    if around.is_level and not here.diagonal.any():
        raise ConvergenceError("The loss is level all around the coefficients. Pass a start= nearer to the data.")
    if not around.decrease:
        return state
    onward = iteration.run(provider, provider(at.params + around.move, None), max_steps - state.steps - 1)
    return _past_plateaus(run, onward._replace(steps=state.steps + onward.steps + 1), max_steps)


class _Watch:
    """Looks for separation when the solver's behaviour suggests it, and rules it out at the end."""

    def __init__(self, f: Objective, shape: tuple[int, ...], free: np.ndarray) -> None:
        self.f, self.shape, self.free = f, shape, free
        self.looked_at = np.inf

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.f, self.shape)

    def evident(self, tally: LevelCounts) -> np.ndarray | None:
        """The cells of the levels that the tally shows to be separated."""
        if not tally.sides[self.free].any():
            return None
        separated = separated_cells(self.cells, tally.sides * self.free)
        self._refuse_if_complete(separated)
        return separated

    def in_passing(self, run: _Run, state: State, known: Separation | None) -> Separation | None:
        at = state.at
        if state.receding < 2 or state.rejections or at.decrement > 1e-2 * self.looked_at:
            return None
        if self.f.offset is None:
            self._refuse_if_complete(self.cells.open & (self.cells.margins(run.to_given(at.params)) > 1e-6))
        if at.decrement > 1e-3 * residual_scale(at.memory.sizes):  # the other terms have not settled yet
            return None
        self.looked_at = at.decrement
        return self.find(self.cells.open & (self.cells.margins(run.to_given(at.direction)) > 0.1), known)

    def at_end(self, run: _Run, state: State, known: Separation | None) -> Separation | None:
        # A separated cell's slope is at most the decrement: Stiemke's lemma, applied to the Newton step.
        at = state.at
        limit = 100 * max(at.decrement, at.stopping.tolerance)
        sound = state.status == Status.CONVERGED and at.memory.inverse is not None
        if sound and limit * at.memory.sizes.saturation < 1:
            return None
        params, sample = run.to_given(at.params), run.provider.sample
        if sound and sample is not None and known is None:
            few = Cells(sample, self.shape)
            saturated = few.saturated(params, limit)
            if not saturated.any() or few.spans(few.counted & ~saturated, self.free):
                return None
        # Without a sound step the bound is void: rows that have faded to rounding no longer enter the decrement.
        sizes = at.memory.sizes
        limit = max(limit, (1e-10 * sizes.slope + (0 if sound else 1e-7 * sizes.curvature)) / len(self.f.y))
        return self.find(replace(self.cells, f=run.f).saturated(params, limit), known)

    def find(self, suspects: np.ndarray, known: Separation | None) -> Separation | None:
        already = suspects & False if known is None else known.separated
        if self.cells.count(suspects & ~already) == 0:
            return None
        found = self.cells.find(suspects | already, self.free)
        if found is None or self.cells.count(found.separated) <= self.cells.count(already):
            return None
        self._refuse_if_complete(found.separated)
        return found

    def _refuse_if_complete(self, separated: np.ndarray) -> None:
        if self.cells.count(self.cells.counted & ~separated) == 0:
            if self.f.intercept and self.f.family.support == NON_NEGATIVE:  # no penalty holds the intercept back
                raise SeparationError("Every response is 0, so no estimate exists. Include rows with a positive one.")
            firth = ", or firth=True for bias-reduced estimates" if self.f.family.name in FIRTH_FAMILIES else ""
            raise SeparationError(
                "Complete separation: the model can fit every row's response perfectly by sending its "
                "coefficients to infinity, so no estimate exists. Check that no column gives the answer away, "
                f"then pass a penalty such as l2=0.01{firth}."
            )


def _as_gram(f: Objective, start: np.ndarray, derivatives: Derivatives) -> np.ndarray | None:
    """Where every row has the same ℓ″, as at the null model, the Hessian is a multiple of the Gram matrix."""
    level = f.offset is None and not start[int(f.intercept) :].any() and not f.family.is_vector
    if f.family.is_least_squares or (f.family.canonical and level and derivatives.sizes.curvature > 1e-100):
        assert derivatives.hessian is not None
        return derivatives.hessian.matrix * (total_weight(f) / derivatives.sizes.curvature)
    return None


def require_finite_start(derivatives: Derivatives) -> None:
    # Without a Hessian, the squared gradient overflows about where it would.
    curvature = derivatives.gradient**2 if derivatives.hessian is None else derivatives.hessian.diagonal
    if not np.isfinite(derivatives.value + derivatives.gradient.sum() + curvature.sum()):
        raise NonFiniteStart(
            "The loss or its derivatives are not finite at the starting coefficients. Pass a start= at which "
            "every row's predictor is valid for the loss, and rescale any column with values beyond 1e150."
        )


def require_converged(state: State, max_steps: int, reached: Optimum | None = None) -> None:
    if state.status == Status.CONVERGED:
        return
    if state.receding >= 3:
        cause = "the loss keeps falling as the coefficients grow, so its minimum is at infinity"
        remedy = "Pass a penalty such as l2=0.01."
    elif state.status == Status.MAX_STEPS and not state.rejections:
        cause = f"it was still moving after {max_steps:,} steps"
        remedy = "Raise max_steps=, or pass a penalty such as l2=0.01."
    else:
        cause = "no step lowers the loss, although its slope is not zero"
        remedy = (
            "The optimum may lie on a kink of the loss or on the edge of the link's domain: "
            "try a smooth loss, or the default link."
        )
    error = Unconverged(f"The fit did not converge: {cause}. {remedy}")
    error.reached = reached
    raise error
