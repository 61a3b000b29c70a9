"""Follow the optimum down a falling sequence of penalties.

The path goes in stretches. Each is solved on the columns that are likely to matter, and one product with the
whole of X then checks all of its points. It is kept up to the first at which another column should have entered.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.dense import Dense
from jaxglm.families import rows
from jaxglm.objectives.objective import Derivatives, Objective, by_point, predictors_at
from jaxglm.penalties import Penalty
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.iteration import State
from jaxglm.solvers.pivoting import pivoted_path
from jaxglm.solvers.proximal import LARGEST_HESSIAN, Evaluation, Proximal, best_of, can_form, evaluate
from jaxglm.solvers.solution import Status

_ACCURACY = 1e-14
_STRETCH = 10
_SPARE_COLUMNS = 200
_FAR = 20  # times its penalty, for the gradient of the most eager column
# Below this many entries a pass over X is too quick for sharing it to pay.
_SHARED_PASS = 2**20
_FEW_PASSES = 6


class Stretch(NamedTuple):
    """Consecutive points of a path."""

    params: np.ndarray  # points × the shape of the coefficients
    steps: list[int]
    failure: State | None = None  # of the last point, which then ends the path


def follow(
    f: Objective, start: np.ndarray, unit: Penalty, strengths: np.ndarray, max_steps: int, tilt: np.ndarray | None
) -> Iterator[Stretch]:
    """Minimise the summed objective f plus `unit` times each strength in turn. `tilt` is as for `Proximal`."""
    (n, p), is_tall = f.design.shape, _is_tall_squares(f)
    if is_tall or (f.family.is_least_squares and p <= min(n, 10 * len(strengths) + 1, LARGEST_HESSIAN)):
        quadratic = f.derivatives(start)  # it is the whole loss, so X is read only once
        found = _by_pivoting(quadratic, start, unit, strengths, may_tie=tilt is not None)
        if len(found):
            yield Stretch(found, [1] * len(found))
        if len(found) == len(strengths):
            return
        f = _condensed(f, quadratic, start) if is_tall else f
        start, strengths = found[-1] if len(found) else start, strengths[len(found) :]
    yield from _by_newton(f, start, unit, strengths, max_steps, tilt)


def quickest_form(f: Objective, at: Evaluation) -> tuple[Objective, Evaluation]:
    """For a single fit. Tall least squares is condensed if its Gram matrix costs less than the steps' passes would."""
    n, p = f.design.shape
    if not (_is_tall_squares(f) and n * p > _SHARED_PASS and f.design.gram_cost < _FEW_PASSES):
        return f, at
    condensed = _condensed(f, f.derivatives(at.params), at.params)
    return condensed, at if condensed is f else evaluate(condensed, (p,), [at.params])[0]


def approach(solver: Proximal, at: Evaluation, penalty: Penalty) -> Evaluation:
    """A start for a wide lasso, from two steps at each of a few larger penalties.

    Far from its solution, more columns enter than the rows can determine, and they then have to leave one at a time.
    """
    n, p = solver.f.design.shape
    eagerness = penalty.eagerness(at.params, at.gradient)
    excess = eagerness[eagerness < np.inf].max(initial=1)
    if n < min(p, LARGEST_HESSIAN) and excess > _FAR:
        for factor in np.geomspace(excess, 1, min(int(np.log2(excess)), _STRETCH) + 1)[1:-1]:
            at = solver.solve(at, [penalty.times(factor)], max_steps=2)[0].at.memory.evaluation
    return at


def _by_pivoting(
    quadratic: Derivatives, start: np.ndarray, unit: Penalty, strengths: np.ndarray, may_tie: bool
) -> np.ndarray:
    """The first points of a least-squares path, and often all of them."""
    if unit.groups is not None or unit.lower is not None:
        return np.empty((0, len(start)))
    hessian, gradient, lassos = np.asarray(quadratic.hessian), quadratic.gradient, np.outer(strengths, unit.l1)
    found = pivoted_path(hessian, gradient, start, lassos, np.outer(strengths, unit.l2))
    if not may_tie:
        return found
    # Where a column could stand in for those in the model, the tilt has to choose.
    is_level = abs(gradient + (found - start) @ hessian) > (1 - 1e-6) * lassos[: len(found)]
    is_tied = (is_level & (found == 0)).any(axis=1) & (found * unit.l1).any(axis=1)
    return found[: np.argmax(np.append(is_tied, True))]


def _by_newton(
    f: Objective, start: np.ndarray, unit: Penalty, strengths: np.ndarray, max_steps: int, tilt: np.ndarray | None
) -> Iterator[Stretch]:
    whole, p = Proximal(f, start.shape, _ACCURACY, tilt), len(start)
    (at,) = evaluate(f, start.shape, [start.ravel()])
    done, spare, trend = 0, _SPARE_COLUMNS, np.zeros(start.size)
    while done < len(strengths):
        before, coming = at, strengths[done : done + _STRETCH]
        ahead = at.gradient + trend * (coming[0] - coming[-1])
        now, later = unit.eagerness(at.params, at.gradient) / coming[0], unit.eagerness(at.params, ahead) / coming[-1]
        columns = _likely_columns(np.maximum(now, later), f, spare)
        if len(columns) == p:
            states = _solve(whole, at, unit, coming, max_steps)
            params, at = np.array([best_of(state) for state in states]), states[-1].at.memory.evaluation
        else:
            params, states, at = _solve_screened(whole, columns, at, unit, coming, max_steps)
            spare = _SPARE_COLUMNS if states else 4 * spare
        if states:
            failure = None if _has_converged(states[-1]) else states[-1]
            yield Stretch(params.reshape(-1, *start.shape), [state.steps for state in states], failure)
            if failure:
                return
        done += len(states)
        # How the gradient changes as the strength falls.
        fall = coming[0] - strengths[min(done, len(strengths) - 1)]
        trend = (at.gradient - before.gradient) / fall if fall else 0 * trend


def _is_tall_squares(f: Objective) -> bool:
    n, p = f.design.shape
    return f.family.is_least_squares and n > max(10 * p, p**2 / 20) and can_form(n, p, 1)


def _condensed(f: Objective, quadratic: Derivatives, start: np.ndarray) -> Objective:
    """Least squares as the same quadratic of about p rows."""
    value, gradient, hessian, _ = quadratic
    values, vectors, scale, floor = spectrum(hessian)
    roots, vectors = np.sqrt(values[values > floor]), vectors[:, values > floor]
    if roots.min(initial=1) < 1e-3:  # the Gram matrix has lost too many digits
        return f
    x, residuals = (vectors * roots).T * scale, (gradient / scale) @ vectors / roots
    unexplained = np.sqrt(abs(2 * value - residuals @ residuals))
    y = np.append(x @ start - residuals, unexplained)
    return replace(f, design=Dense(np.vstack([x, np.zeros(len(start))])), y=y, weights=None, offset=None)


def _likely_columns(eagerness: np.ndarray, f: Objective, spare: int) -> np.ndarray:
    """Those in the model and those nearest to entering, or all if that is most. A parameter enters at 1."""
    p = f.design.shape[1]
    eagerness = eagerness.reshape(p, -1).max(axis=1)
    eagerness[: f.intercept] = np.inf
    within_reach = np.count_nonzero(eagerness > 0.8) + spare // 20
    count = f.design.padded(int(min(3 * np.count_nonzero(eagerness == np.inf) + spare, within_reach)), p)
    return np.arange(p) if 2 * count > p else np.sort(np.argpartition(-eagerness, count)[:count])


def _solve(solver: Proximal, at: Evaluation, unit: Penalty, strengths: np.ndarray, max_steps: int) -> list[State]:
    """Up to the first that fails to converge."""
    n, p = solver.f.design.shape
    states: list[State] = []
    if n * p > _SHARED_PASS and n > 10 * at.params.size and can_form(n, p, at.params.size // p):
        together = solver.solve(at, [unit.times(strength) for strength in strengths], max_steps)
        states = list(takewhile(_has_converged, together))  # their shared Hessian may not suit the rest
    while len(states) < len(strengths) and all(map(_has_converged, states[-1:])):
        at = states[-1].at.memory.evaluation if states else at
        states += solver.solve(at, [unit.times(strengths[len(states)])], max_steps)
    return states


def _has_converged(state: State) -> bool:
    return bool(state.status == Status.CONVERGED)


def _solve_screened(
    whole: Proximal, columns: np.ndarray, at: Evaluation, unit: Penalty, strengths: np.ndarray, max_steps: int
) -> tuple[np.ndarray, list[State], Evaluation]:
    """The parameters and states that are optimal for all columns, and the whole problem's evaluation where they end."""
    solver, kept = whole.on_columns(columns), np.arange(at.params.size).reshape(whole.shape)[columns].ravel()
    start = at._replace(params=at.params[kept], gradient=at.gradient[kept])
    states = _solve(solver, start, unit.take(kept), strengths, max_steps)

    found = np.zeros((len(states), at.params.size))
    found[:, kept] = [best_of(state) for state in states]
    points = np.resize(found[:, kept], (whole.f.design.padded(len(states), _STRETCH), *solver.shape))
    width = points.size // len(columns)
    slopes = solver.f.map(_slopes, points=points, width=width)
    gradients = whole.f.design.reduce(by_point, slopes, width=width)[: len(states)]
    beyond = np.array(list(map(unit.eagerness, found, gradients))) > strengths[: len(states), None] * (1 + 1e-9)
    beyond[:, kept] = False
    n_valid = int(np.argmax(np.append(beyond.any(axis=1), True)))
    # Go on from the first point that failed, if any did: its gradient shows what was missing.
    index = min(n_valid, len(states) - 1)
    params, gradient, ending = np.zeros(at.params.size), gradients[index], states[index].at.memory.evaluation
    params[kept], gradient[kept] = ending.params, ending.gradient
    return found[:n_valid], states[:n_valid], ending._replace(params=params, gradient=gradient)


def _slopes(f: Objective, *, points: Array) -> Array:
    return rows.over_points(rows.cheapest(f.family), f.family, predictors_at(f, points), f.y, f.weights)[1]
