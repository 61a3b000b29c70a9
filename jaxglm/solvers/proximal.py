"""Proximal Newton: directions for a loss plus a penalty, for any number of columns.

The gradient covers every column, so optimality is checked on all of them at each step. The Hessian covers only
those that are non-zero or about to be. Fits at several penalties can advance together: they then share each
pass over X, and one Hessian.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import gram_times
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective, Sizes, chain_curvature, on_columns
from jaxglm.penalties import Penalty
from jaxglm.solvers import iteration
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.expansions import Expansion
from jaxglm.solvers.iteration import Probe, State
from jaxglm.solvers.penalised_steps import penalised_step
from jaxglm.solvers.pivoting import pivoted
from jaxglm.solvers.preconditioners import Standardised, steering_curvature
from jaxglm.solvers.quasi_newton import fixed_extent, residual_scale
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import stopping_rule
from jaxglm.solvers.updated_cholesky import UpdatedCholesky

LARGEST_HESSIAN = 1500  # parameters; beyond it, factoring costs more than conjugate gradients do
_FEWEST_CANDIDATES = 50
_MARGIN = 0.95  # a column whose gradient has reached this much of its penalty may soon enter
# In multiplications: a Hessian that costs less than another step, and one that is not worth planning ahead for.
_FREE_HESSIAN, _CHEAP_HESSIAN = 1e7, 2e8


class Evaluation(NamedTuple):
    """Of the loss alone."""

    params: np.ndarray
    value: float
    gradient: np.ndarray
    sizes: Sizes


class _Memory(NamedTuple):
    evaluation: Evaluation
    ratio: float  # of this decrement to the one before
    ending: np.ndarray  # of the direction. Adding that to the parameters could miss a bound by rounding


def evaluate(f: Objective, shape: tuple[int, ...], points: Sequence[np.ndarray]) -> list[Evaluation]:
    """A summed objective at several flat points, in one pass over X."""
    if len(points) == 1:
        value, gradient, _, sizes = f.derivatives(points[0].reshape(shape), None)
        return [Evaluation(points[0], value, gradient, sizes)]
    values, gradients, _, sizes = f.at_points(np.reshape(points, (-1, *shape)))
    each = (Sizes(*own) for own in zip(sizes.loss, sizes.slope, sizes.curvature, strict=True))
    return list(map(Evaluation, points, values, gradients, each))


def can_form(n_rows: int, n_columns: int, n_classes: int) -> bool:
    """Whether the Hessian of so many columns beats products. Each row's own has an entry for each pair of classes."""
    return n_columns * n_classes <= LARGEST_HESSIAN and not (n_classes > 8 and n_rows * n_classes**2 > 5e5)


class Proximal:
    """Minimises a summed objective without a ridge of its own, plus each of several penalties.

    The penalties are flat, and have both `l1` and `l2`. `accuracy` is the squared error of the predictors that may
    remain, relative to the residuals. Of several equally good solutions of a lasso, it gives the one that is best when
    each parameter's strength is multiplied by its `tilt`.
    """

    def __init__(self, f: Objective, shape: tuple[int, ...], accuracy: float, tilt: np.ndarray | None = None) -> None:
        self.f, self.shape, self.accuracy, self.tilt = f, shape, accuracy, tilt
        self.hessian = _WorkingHessian(f, shape)

    def on_columns(self, columns: np.ndarray) -> "Proximal":
        """For the problem in which the other columns' coefficients are zero."""
        tilt = None if self.tilt is None else self.tilt.reshape(self.shape)[columns].ravel()
        return Proximal(on_columns(self.f, columns), (len(columns), *self.shape[1:]), self.accuracy, tilt)

    def solve(
        self,
        start: Evaluation,
        penalties: Sequence[Penalty],
        max_steps: int,
        advance: Callable[[float], None] = lambda steps: None,
    ) -> list[State]:
        """The final state for each penalty. They come in falling order."""
        # The last Hessian will do to leave the start, if not to prove that the start is optimal.
        if self.hessian.matrix is None or len(penalties) > 1:
            self.hessian.update([start], penalties[-1:], None)
        states: list[State] = []
        for penalty in penalties:
            first = self._probe(start, penalty, None, states[-1].at if states else None)
            if first.stopping.is_met(first.decrement, stalled=True) and self.hessian.lacks_column(start, penalty):
                first = first._replace(stopping=first.stopping._replace(may_stop=False))
            states.append(iteration.init(first))
        while running := [index for index, state in enumerate(states) if iteration.is_running(state, max_steps)]:
            trials = self._trials([states[index] for index in running], [penalties[index] for index in running])
            for index, trial in zip(running, trials, strict=True):
                states[index] = iteration.step(lambda *_, trial=trial: trial, states[index])
            advance(1)
        return states

    def _trials(self, states: list[State], penalties: list[Penalty]) -> list[Probe]:
        points = [penalties[0].clip(state.at.params + state.length * state.at.direction) for state in states]
        found = evaluate(self.f, self.shape, points)
        # A trial that is sure to be rejected needs no direction.
        trials = [state.at._replace(params=at.params, value=np.nan) for state, at in zip(states, found, strict=True)]
        hopeful = [i for i, state in enumerate(states) if _may_be_accepted(found[i], penalties[i], state.at)]
        if hopeful:
            slowest = max(states[i].at.memory.ratio for i in hopeful)
            self.hessian.update([found[i] for i in hopeful], [penalties[i] for i in hopeful], slowest)
        for i in hopeful:
            trials[i] = self._probe(found[i], penalties[i], states[i].at)
        return trials

    def _probe(self, at: Evaluation, penalty: Penalty, previous: Probe | None, beside: Probe | None = None) -> Probe:
        """`beside` is a probe of the same point at a nearby penalty, whose direction is a good guess."""
        kept, spread = self.hessian.kept, residual_scale(at.sizes)
        gradient, w = at.gradient + penalty.l2 * at.params, at.params[kept]
        norms = replace(penalty, l1=penalty.l1 if penalty.l1.any() else None, l2=None).take(kept)
        model = self.hessian.expansion(at, gradient[kept], penalty.l2[kept], has_groups=norms.groups is not None)
        guess = beside.memory.ending[kept] if beside and model.is_formed else None
        relative = self._forcing(model, norms, w, spread)
        target, is_settled = self._minimiser(model, norms, w, relative, guess)
        decrement = abs(model.gradient @ (target - w) + norms.change(w, target - w))

        ratio = decrement / previous.decrement if previous and previous.decrement > 0 else 0.0
        # The last direction is taken unchecked, and should shrink the error as the one before it did.
        accuracy = self.accuracy / min(1, max(ratio, 1e-4)) if ratio else self.accuracy
        value, extent = _value(at, penalty), model.diagonal @ w**2 + fixed_extent(self.f, at.sizes)
        size = at.sizes.loss + abs(value)
        stopping = stopping_rule(accuracy if is_settled else 0, spread, size, extent, is_exact=is_settled)

        direction, ending = np.zeros((2, len(gradient)))
        direction[kept], ending[kept] = target - w, target
        gradient[kept] += norms.slope(target)
        if self.tilt is not None and model.is_formed and stopping.is_met(decrement, stalled=True):
            # The tilted problem has one solution. The true one is then solved on its face.
            tilted = penalised_step(model, replace(norms, l1=(penalty.l1 * self.tilt)[kept]), w, relative, target)[0]
            ending[kept] = penalised_step(model, norms, w, relative, tilted)[0]
        return Probe(at.params, value, gradient, direction, decrement, stopping, _Memory(at, ratio, ending))

    def _minimiser(
        self, model: Expansion, norms: Penalty, w: np.ndarray, relative: float, guess: np.ndarray | None
    ) -> tuple[np.ndarray, bool]:
        """As `penalised_step`, which a lasso seldom needs."""
        factor, is_lasso = self.hessian.factor, norms.l1 is not None and norms.lower is None
        if factor and is_lasso:
            signs = np.sign(w if guess is None else guess)
            found, _ = pivoted(factor, model.gradient, w, norms.l1[None], signs)
            if len(found):
                return found[0], True
        return penalised_step(model, norms, w, relative, guess)

    def _forcing(self, model: Expansion, norms: Penalty, w: np.ndarray, spread: float) -> float:
        """By how much a step should reduce its squared optimality gap.

        With products, more as that falls below `spread`, which keeps Newton's convergence faster than linear.
        """
        if model.is_formed:
            return 1e-6
        gap = norms.optimality_gap(w, model.gradient)
        share = gap @ model.precondition(gap, gap != 0) / spread
        return max(np.clip(share**0.5, 1e-6, 0.04), 0.01 * self.accuracy / share) if 0 < share < np.inf else 1e-6


def best_of(state: State) -> np.ndarray:
    """`state.params`, exactly on any bounds."""
    return state.at.memory.ending if state.status == Status.CONVERGED else state.at.params


def _value(at: Evaluation, penalty: Penalty) -> float:
    return at.value + penalty.norms(at.params) + penalty.l2 @ at.params**2 / 2


def _may_be_accepted(trial: Evaluation, penalty: Penalty, last: Probe) -> bool:
    return bool(_value(trial, penalty) <= last.value + last.stopping.noise and np.isfinite(trial.gradient.sum()))


class _WorkingHessian:
    """The Hessian of the columns that are in the model or about to enter. It is kept for as long as it serves."""

    def __init__(self, f: Objective, shape: tuple[int, ...]) -> None:
        self.f, self.shape, self.n_classes = f, shape, math.prod(shape[1:])
        self.columns = np.zeros(shape[0], bool)
        self.matrix: np.ndarray | None = None  # None if it is too large to form
        self._part = f  # on those columns, for products in place of the matrix
        self.factor: UpdatedCholesky | None = None

    def update(self, points: list[Evaluation], penalties: Sequence[Penalty], ratio: float | None) -> None:
        """Form a new one if it lacks a column or has gone stale. `ratio` is of the decrements, or None at a start."""
        middle, before = points[len(points) // 2], self.columns
        is_complete = self.matrix is not None and not any(map(self.lacks_column, points, penalties))
        if is_complete and (ratio is None or not self._is_stale(middle, ratio)):
            return
        self.columns, self._formed_at, self.factor = self._chosen(points, penalties), middle, None
        self.kept = np.flatnonzero(np.repeat(self.columns, self.n_classes))  # the flat parameters
        if self._can_form(self.columns.sum()):
            self.matrix = self._formed(middle.params.reshape(self.shape)[self.columns])
        elif (self.columns != before).any():
            self.matrix, self._part = None, on_columns(self.f, np.flatnonzero(self.columns))

    def lacks_column(self, at: Evaluation, penalty: Penalty) -> bool:
        """Whether one outside it should enter, or ties with those inside."""
        if self.columns.all():
            return False
        return bool(self._by_column(penalty.eagerness(at.params, at.gradient) > 0.999)[~self.columns].any())

    def expansion(self, at: Evaluation, gradient: np.ndarray, ridge: np.ndarray, has_groups: bool) -> Expansion:
        """The loss and the ridge to second order, in the kept parameters."""
        if self.matrix is None:
            return self._by_products(at, gradient, ridge)
        # Most of a Hessian's change is a change of scale.
        scale = at.sizes.curvature / self._formed_at.sizes.curvature
        scale = scale if 0 < scale < np.inf else 1.0
        if has_groups:  # their curvature changes with every move, so no factor lasts
            return Expansion.formed(at.value, gradient, scale * self.matrix + np.diag(ridge), at.sizes.loss)
        if self.factor is None or not self.factor.adapt(scale, ridge):
            self.factor = UpdatedCholesky(self.matrix, scale, ridge)
        factor = self.factor
        return Expansion(at.value, gradient, at.sizes.loss, factor.times, factor.diagonal, solve=factor.solve)

    def _by_products(self, at: Evaluation, gradient: np.ndarray, ridge: np.ndarray) -> Expansion:
        """With v ↦ Xᵀ(ℓ″·Xv) + ridge·v for the Hessian, which standardised columns precondition."""
        f, w, k = self._part, at.params.reshape(self.shape)[self.columns], self.n_classes
        curvature = f.map(_typical_curvature, w=w, width=k)
        columns = Standardised.of(f, curvature, ridge[::k])

        def times(v: np.ndarray) -> Array:
            if f.family.is_vector:  # ℓ″ is too large to keep
                return f.hessian_times(w, v[None])[0] + ridge * v
            return f.design.reduce(gram_times, curvature, v=v) + ridge * v

        def precondition(right: np.ndarray, free: np.ndarray) -> Array:
            return columns.solve(right.reshape(-1, k), active=free.reshape(-1, k)).ravel()

        return Expansion(at.value, gradient, at.sizes.loss, times, columns.variances.repeat(k) + ridge, precondition)

    def _is_stale(self, at: Evaluation, ratio: float) -> bool:
        if self.f.family.is_least_squares:
            return False
        move = (at.params - self._formed_at.params)[self.kept]
        drift = move @ self.matrix @ move / residual_scale(at.sizes)
        return bool(ratio > 0.03 or not drift < (1e-4 if self._cost(self.columns.sum()) < _FREE_HESSIAN else 2e-2))

    def _chosen(self, points: list[Evaluation], penalties: Sequence[Penalty]) -> np.ndarray:
        (n, p), middle = self.f.design.shape, points[len(points) // 2]
        n_used = max(_FEWEST_CANDIDATES, self._by_column(middle.params != 0).sum())
        plans_ahead = self._cost(n_used) >= _CHEAP_HESSIAN and n > 10 * middle.params.size
        by_products = self.matrix is None and self.columns.any()
        margin = 0.3 if plans_ahead else 1.0 if by_products else _MARGIN
        columns = self._by_column(
            np.any([_candidates(*pair, margin) for pair in zip(points, penalties, strict=True)], 0)
        )
        columns[0] = True
        if columns.mean() > 0.6 and (not self._can_form(columns.sum()) or (plans_ahead and self._can_form(p))):
            columns[:] = True  # picking them out would cost more than the others do
        n_spare = self.f.design.padded(int(columns.sum()), p) - columns.sum()
        columns[np.flatnonzero(~columns)[:n_spare]] = True
        return columns

    def _formed(self, w: np.ndarray) -> np.ndarray:
        columns = None if self.columns.all() else np.flatnonzero(self.columns)
        matrix = self.f.reduce(_hessian_of, w=w, columns=columns, width=self.n_classes**2)
        if not self.f.family.predictors:
            return matrix
        values, vectors, scale, _ = spectrum(matrix)  # a subproblem that is not convex has no solution
        return (vectors * scale[:, None] * abs(values)) @ (vectors.T * scale)

    def _can_form(self, n_columns: int) -> bool:
        return can_form(self.f.design.shape[0], n_columns, self.n_classes)

    def _cost(self, n_columns: int) -> float:
        return self.f.design.shape[0] * (float(n_columns) * self.n_classes) ** 2

    def _by_column(self, flat: np.ndarray) -> np.ndarray:
        return flat if self.n_classes == 1 else np.asarray(flat.reshape(self.shape).any(axis=1))


def _candidates(at: Evaluation, penalty: Penalty, margin: float) -> np.ndarray:
    """The parameters that are in the model, and those most eager to enter. Their number at most doubles."""
    eagerness = penalty.eagerness(at.params, at.gradient)
    chosen = eagerness == np.inf
    eager = np.flatnonzero((eagerness > margin) & ~chosen)
    most = max(_FEWEST_CANDIDATES, int(chosen.sum()))
    if len(eager) > most:
        eager = eager[np.argpartition(-eagerness[eager], most)[:most]]
    chosen[eager] = True
    return chosen


def _hessian_of(f: Objective, *, w: Array, columns: Array | None) -> Array:
    """Of a block, in the columns whose coefficients are w."""
    f = f if columns is None else on_columns(f, columns)
    return chain_curvature(f.design, steering_curvature(f, w))


def _typical_curvature(f: Objective, *, w: Array) -> Array:
    """One positive number for each row of a block. Of several predictors, the slopes' sizes stand in for ℓ″."""
    return abs(f.row_terms(rows.slope, w)[1]).mean(axis=1) / 2 if f.family.is_vector else steering_curvature(f, w)
