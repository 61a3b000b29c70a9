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
from jaxglm.objectives.objective import Objective, Sizes, chain_curvature, on_columns
from jaxglm.penalties import Penalty
from jaxglm.solvers import iteration
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.expansions import Expansion
from jaxglm.solvers.iteration import Probe, State
from jaxglm.solvers.matrix_free import Products, steering_curvature
from jaxglm.solvers.penalised_steps import penalised_step
from jaxglm.solvers.quadratic import lasso_step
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


class _Hessian(NamedTuple):
    columns: np.ndarray  # a mask
    matrix: np.ndarray | None  # None if it is too large to form
    at: Evaluation
    part: Objective | None = None  # on those columns, for products in place of the matrix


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


def _working_hessian(f: Objective, *, w: Array, columns: Array | None) -> Array:
    """Of a block, in the columns whose coefficients are w."""
    f = f if columns is None else on_columns(f, columns)
    return chain_curvature(f.design, steering_curvature(f, w))


class Proximal:
    """Minimises a summed objective without a ridge of its own, plus each of several penalties.

    The penalties are flat, and have both `l1` and `l2`. `accuracy` is the squared error of the predictors that may
    remain, relative to the residuals.
    """

    def __init__(self, f: Objective, shape: tuple[int, ...], accuracy: float) -> None:
        self.f, self.shape, self.accuracy = f, shape, accuracy
        self.n_classes = math.prod(shape[1:])
        self._hessian: _Hessian | None = None
        self._formed: UpdatedCholesky | None = None  # it keeps a factor

    def solve(
        self,
        start: Evaluation,
        penalties: Sequence[Penalty],
        max_steps: int,
        advance: Callable[[float], None] = lambda steps: None,
    ) -> list[State]:
        """The final state for each penalty. They come in falling order."""
        # The last Hessian will do to leave the start, if not to prove that the start is optimal.
        if self._hessian is None or self._hessian.matrix is None or len(penalties) > 1:
            self._update_hessian([start], penalties[-1:], None)
        states: list[State] = []
        for penalty in penalties:
            first = self._probe(start, penalty, None, states[-1].at if states else None)
            may_stop = first.stopping.may_stop and not self._lacks_column(start, penalty)
            states.append(iteration.init(first._replace(stopping=first.stopping._replace(may_stop=may_stop))))
        while running := [index for index, state in enumerate(states) if iteration.is_running(state, max_steps)]:
            trials = self._trials([states[index] for index in running], [penalties[index] for index in running])
            for index, trial in zip(running, trials, strict=True):
                states[index] = iteration.step(lambda *_, trial=trial: trial, states[index])
            advance(1)
        return states

    def can_form(self, n_columns: int) -> bool:
        return can_form(self.f.design.shape[0], n_columns, self.n_classes)

    def _cost(self, n_columns: int) -> float:
        return self.f.design.shape[0] * (float(n_columns) * self.n_classes) ** 2

    def _trials(self, states: list[State], penalties: list[Penalty]) -> list[Probe]:
        points = [penalties[0].clip(state.at.params + state.length * state.at.direction) for state in states]
        found = evaluate(self.f, self.shape, points)
        # A trial that is sure to be rejected needs no direction.
        trials = [state.at._replace(params=at.params, value=np.nan) for state, at in zip(states, found, strict=True)]
        hopeful = [
            index
            for index, (at, state) in enumerate(zip(found, states, strict=True))
            if _value(at, penalties[index]) <= state.at.value + state.at.stopping.noise
            and np.isfinite(at.gradient.sum())
        ]
        if hopeful:
            slowest = max(states[index].at.memory.ratio for index in hopeful)
            self._update_hessian([found[index] for index in hopeful], [penalties[index] for index in hopeful], slowest)
        for index in hopeful:
            trials[index] = self._probe(found[index], penalties[index], states[index].at)
        return trials

    def _update_hessian(self, points: list[Evaluation], penalties: Sequence[Penalty], ratio: float | None) -> None:
        """Form a new one if the last lacks a column or has gone stale. A stale one will do to leave a start."""
        held, middle = self._hessian, points[len(points) // 2]
        pairs = list(zip(points, penalties, strict=True))
        if held is not None and held.matrix is not None:
            lacking = any(self._lacks_column(*pair) for pair in pairs)
            if not lacking and (ratio is None or not self._is_stale(held, middle, ratio)):
                return
        cheap = self._cost(max(_FEWEST_CANDIDATES, int(self._by_column(middle.params != 0).sum()))) < _CHEAP_HESSIAN
        tall = not cheap and self.f.design.shape[0] > 10 * middle.params.size
        margin = 0.3 if tall else _MARGIN if held is None or held.matrix is not None else 1.0
        columns = np.any([self._candidates(*pair, margin) for pair in pairs], axis=0)
        columns[0] = True
        formable = self.can_form(int(columns.sum()))
        if columns.mean() > 0.6 and (not formable or (tall and self.can_form(len(columns)))):
            columns[:] = True  # picking them out would cost more than the others do
        n_spare = self.f.design.padded(int(columns.sum()), len(columns)) - columns.sum()
        columns[np.flatnonzero(~columns)[:n_spare]] = True
        if formable:
            w, chosen = middle.params.reshape(self.shape)[columns], None if columns.all() else np.flatnonzero(columns)
            matrix = self.f.reduce(_working_hessian, w=w, columns=chosen, width=self.n_classes**2)
            if self.f.family.predictors:  # a subproblem that is not convex has no solution
                values, vectors, scale, _ = spectrum(matrix)
                matrix = (vectors * scale[:, None] * abs(values)) @ (vectors.T * scale)
            self._hessian = _Hessian(columns, matrix, middle)
        elif held is None or held.part is None or (held.columns != columns).any():
            self._hessian = _Hessian(columns, None, middle, on_columns(self.f, np.flatnonzero(columns)))

    def _lacks_column(self, at: Evaluation, penalty: Penalty) -> bool:
        assert self._hessian is not None
        return bool(self._by_column(penalty.eagerness(at.params, at.gradient) > 1)[~self._hessian.columns].any())

    def _is_stale(self, held: _Hessian, at: Evaluation, ratio: float) -> bool:
        if self.f.family.is_least_squares:
            return False
        move = (at.params - held.at.params)[np.repeat(held.columns, self.n_classes)]
        drift = move @ held.matrix @ move / residual_scale(at.sizes)
        is_free = self._cost(int(held.columns.sum())) < _FREE_HESSIAN
        return bool(ratio > 0.03 or not drift < (1e-4 if is_free else 7e-3))

    def _candidates(self, at: Evaluation, penalty: Penalty, margin: float) -> np.ndarray:
        """The columns that are in the model, and those most eager to enter. Their number at most doubles."""
        eagerness = penalty.eagerness(at.params, at.gradient)
        chosen = eagerness == np.inf
        eager = np.flatnonzero((eagerness > margin) & ~chosen)
        most = max(_FEWEST_CANDIDATES, int(chosen.sum()))
        if len(eager) > most:
            eager = eager[np.argpartition(-eagerness[eager], most)[:most]]
        chosen[eager] = True
        return self._by_column(chosen)

    def _by_column(self, flat: np.ndarray) -> np.ndarray:
        return flat if self.n_classes == 1 else np.asarray(flat.reshape(self.shape).any(axis=1))

    def _probe(self, at: Evaluation, penalty: Penalty, previous: Probe | None, beside: Probe | None = None) -> Probe:
        """`beside` is a probe of the same point at a nearby penalty, whose direction is a good guess."""
        assert self._hessian is not None
        kept = np.flatnonzero(np.repeat(self._hessian.columns, self.n_classes))
        spread, gradient = residual_scale(at.sizes), at.gradient + penalty.l2 * at.params
        w, norms = at.params[kept], replace(penalty, l2=None).take(kept)
        quadratic = self._quadratic(at, penalty.l2[kept], spread)
        if norms.lower is None and norms.groups is None:
            guess = beside.direction[kept] if beside and quadratic.is_exact else None
            step, solved = lasso_step(quadratic, gradient[kept], w, norms.l1, guess)
            target = w + step
        else:
            target, solved = _any_step(quadratic, gradient[kept], w, norms), True
            step = target - w
        direction, ending = np.zeros((2, len(gradient)))
        direction[kept], ending[kept] = step, target
        decrement = abs(gradient[kept] @ step + norms.change(w, step))

        ratio = decrement / previous.decrement if previous and previous.decrement > 0 else 0.0
        # The last direction is taken unchecked, and should shrink the error as the one before it did.
        accuracy = self.accuracy / (min(1, max(ratio, 1e-4)) if ratio else 1) if solved else 0
        gradient[kept] += norms.slope(target)
        value, extent = _value(at, penalty), quadratic.diagonal @ w**2 + fixed_extent(self.f, at.sizes)
        stopping = stopping_rule(accuracy, spread, at.sizes.loss + abs(value), extent, is_exact=solved)
        return Probe(at.params, value, gradient, direction, decrement, stopping, _Memory(at, ratio, ending))

    def _quadratic(self, at: Evaluation, ridge: np.ndarray, spread: float) -> UpdatedCholesky | Products:
        assert self._hessian is not None
        columns, matrix, formed_at, part = self._hessian
        if matrix is None:
            assert part is not None
            return Products(part, at.params.reshape(self.shape)[columns], ridge, spread, 0.01 * self.accuracy * spread)
        # Most of a Hessian's change is a change of scale.
        scale = at.sizes.curvature / formed_at.sizes.curvature
        scale = scale if 0 < scale < np.inf else 1.0
        last = self._formed
        if not (last and last.matrix is matrix and (last.ridge == ridge).all() and last.rescale(scale)):
            last = self._formed = UpdatedCholesky(matrix, scale, ridge)
        return last


def _value(at: Evaluation, penalty: Penalty) -> float:
    return at.value + penalty.norms(at.params) + penalty.l2 @ at.params**2 / 2


def _any_step(quadratic: UpdatedCholesky | Products, gradient: np.ndarray, w: np.ndarray, norms: Penalty) -> np.ndarray:
    """Where the step ends, with groups or bounds."""
    if isinstance(quadratic, UpdatedCholesky):
        matrix = quadratic.scale * quadratic.matrix + np.diag(quadratic.ridge)
        return penalised_step(Expansion.formed(0, gradient, matrix, 0), norms, w, 1e-14)
    diagonal = np.where(quadratic.diagonal > 0, quadratic.diagonal, 1)
    return penalised_step(Expansion(0, gradient, 0, quadratic.times, diagonal, lambda v: v / diagonal), norms, w, 1e-4)


def best_of(state: State) -> np.ndarray:
    """`state.params`, exactly on any bounds."""
    return state.at.memory.ending if state.status == Status.CONVERGED else state.at.params
