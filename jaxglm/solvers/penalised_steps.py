"""Minimise a quadratic plus any penalty, on NumPy or JAX arrays, by an active-set method.

A face says which parameters are zero or on a bound. Newton's step moves the others, and a projected search stops
those that reach zero or a bound. Once none does, those that the gradient pulls free enter. Unlike coordinate descent,
this takes no longer when columns are correlated, and its work is in LAPACK.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, branch, choose, loop, matmul, namespace
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.penalties import Penalty
from jaxglm.solvers.directions import spectrum, truncated_direction
from jaxglm.solvers.expansions import Expansion

_MOST_CUTS = 25
_FEWEST_ENTERING = 16
_MOST_ROUNDS_OF_PRODUCTS = 8  # they are dear, and the next step carries on from wherever this one ends


class _Point(NamedTuple):
    params: Array
    gradient: Array  # of the quadratic


class _Round(NamedTuple):
    at: _Point
    gap: Array  # the squared size of the optimality gap
    pull: Array  # its part on the parameters that are not free
    enters: Array  # whether the next move frees parameters, and is not Newton's
    blocked: Array  # whether the last move ended on a smaller face
    done: Array
    number: Array


def penalised_step(
    model: Expansion, penalty: Penalty, w: Array, relative: Array, guess: Array | None = None
) -> tuple[Array, Array]:
    """The minimiser of an expansion around w plus the penalty's norms and bounds, and whether its face is settled.

    Its zeros and bounds are exact. It starts from `guess` or w. With groups or products, it stops when the squared
    optimality gap is `relative` times the first.
    """
    if penalty.is_smooth:
        return w + _newton_move(model, penalty, _Point(w, model.gradient), relative), True
    xp, eps, units = namespace(w), float(np.finfo(w.dtype).eps), _units(model, penalty)
    model = model if model.matrix is None else _convex(model, penalty.is_free(w), units)

    def assessed(at: _Point) -> tuple[Array, Array]:
        """The size of the optimality gap, and its part that pulls parameters free. Rounding must free none."""
        gap, free = penalty.optimality_gap(*at), penalty.is_free(at.params)
        gap = xp.where(free | (abs(gap) > eps**0.6 * abs(at.gradient)), gap, 0)
        return matmul(gap, gap / units), xp.where(free, 0, gap)

    def advance(last: _Round) -> _Round:
        move = branch(
            last.enters,
            lambda: _entering_move(model, penalty, last.at, last.pull, units),
            lambda: _newton_move(model, penalty, last.at, goal / last.gap),
        )
        at, moved, blocked = _projected_search(model, penalty, last.at, move)
        gap, pull = assessed(at)
        is_settled = ~last.enters & ~blocked
        is_exact = is_settled & (penalty.groups is None)  # a group's norm is not quadratic
        enters = is_settled & pull.any()
        done = (gap <= goal) | (~enters & (is_exact | ~moved))
        return _Round(at, gap, pull, enters, blocked, done, last.number + 1)

    start = _Point(w, model.gradient) if guess is None else _Point(guess, model.gradient + model.times(guess - w))
    gap, pull, goal = np.inf, 0 * w, (4 * eps) ** 2 * matmul(units, w**2)
    if not model.is_formed or penalty.groups is not None:  # otherwise it ends exactly, once nothing more enters
        gap, pull = assessed(start)
        goal = xp.maximum(relative * gap, goal)
    # Most zeros that want to enter no longer do once the others have moved, so those move first if that is cheap.
    first = _Round(start, gap, pull, np.False_ if model.is_formed else pull.any(), np.False_, xp.equal(gap, 0), 0)
    most = 100 + 4 * len(w) if model.is_formed else _MOST_ROUNDS_OF_PRODUCTS
    last = loop(lambda last: ~last.done & (last.number < most), advance, first, traced=xp is not np)
    return last.at.params, last.done | ~last.blocked


def on_face(expansion: Expansion, penalty: Penalty, w: Array) -> Expansion:
    """With the Hessian of the parameters that are free at w, their groups' curvature included. The rest is 1."""
    xp, free = namespace(w), penalty.is_free(w)
    matrix, across, along = expansion.matrix, 0 * w, 0 * w
    if penalty.groups is not None:  # a norm curves across its group's own direction, and not along it
        norms = penalty.group_norms(w)
        across = penalty.group_l1**2 / xp.where(norms > 0, norms, np.inf)
        along = across * w / xp.sqrt(xp.where(norms > 0, norms, 1))

    def times(v: Array) -> Array:
        moved = xp.where(free, v, 0)
        product = expansion.times(moved)
        if penalty.groups is not None:
            product = product + across * moved - along * penalty.group_sums(along * moved)
        return xp.where(free, product, v)

    if matrix is not None:
        if penalty.groups is not None:
            together = penalty.groups[:, None] == penalty.groups[None]
            matrix = matrix + xp.diag(across) - xp.where(together, xp.outer(along, along), 0)
        matrix = xp.where(free[:, None] & free[None], matrix, xp.eye(len(w), dtype=w.dtype))
    return expansion._replace(times=times, matrix=matrix, precondition=partial(expansion.precondition, free=free))


def _newton_move(model: Expansion, penalty: Penalty, at: _Point, relative: Array) -> Array:
    free = penalty.is_free(at.params)
    pull = namespace(free).where(free, at.gradient + penalty.slope(at.params), 0)
    if model.solve is not None:
        return model.solve(free, -pull)
    face = on_face(model, penalty, at.params)
    if face.matrix is not None:
        return cholesky_solve(cholesky(face.matrix), -pull)
    return truncated_direction(face.times, face.precondition, pull, relative, model.size)[0]


def _entering_move(model: Expansion, penalty: Penalty, at: _Point, pull: Array, units: Array) -> Array:
    """Steepest descent for the parameters that are pulled from zero or from a bound, as far as it pays."""
    xp, move = namespace(pull), -pull / units
    if model.is_formed:  # correlated columns all want to enter, and most would have to leave again
        gains = -pull * move if penalty.groups is None else penalty.group_sums(-pull * move)
        count = xp.minimum(xp.maximum(_FEWEST_ENTERING, penalty.is_free(at.params).sum() // 2), len(pull))
        move = xp.where(gains >= xp.sort(gains)[-count], move, 0)
    bend = matmul(move, model.times(move))
    return move * xp.where(bend > 0, -matmul(pull, move) / bend, 1)


def _projected_search(model: Expansion, penalty: Penalty, at: _Point, move: Array) -> tuple[_Point, Array, Array]:
    """As much of the move as pays when nothing may cross zero or a bound.

    It returns where that ends, whether any of it paid, and whether a parameter was stopped.
    """
    xp, w = namespace(move), at.params
    reach, end = _stops(penalty, w, move)
    first = reach.min()

    def moved_by(length: Array) -> _Point:
        params = xp.where(reach <= length, end, w + length * move)
        return _Point(params, at.gradient + model.times(params - w))

    def pays(length: Array, new: _Point) -> Array:
        if penalty.groups is None:  # up to the first stop, the move is downhill on an exact quadratic
            return branch(length <= first, lambda: np.True_, lambda: _change(penalty, at, new) < 0)
        # Rounding may hide what a very short way to the first stop gains.
        return (_change(penalty, at, new) < 0) | ((length == first) & (length**2 < xp.finfo(w.dtype).eps))

    def shorten(trial: tuple[Array, _Point, Array, Array]) -> tuple[Array, _Point, Array, Array]:
        """Halve the number of parameters that are stopped."""
        length, _, _, cuts = trial
        length = choose(length > first, xp.sort(reach)[(reach < length).sum() // 2], length / 4)
        new = moved_by(length)
        return length, new, pays(length, new), cuts + 1

    whole = moved_by(1)
    trial = (w.dtype.type(1), whole, pays(1, whole), 0)
    length, new, paid, _ = loop(lambda trial: ~trial[2] & (trial[3] < _MOST_CUTS), shorten, trial, traced=xp is not np)
    return choose(paid, new, at), paid, paid & (length >= first)


def _change(penalty: Penalty, old: _Point, new: _Point) -> Array:
    move = new.params - old.params
    return matmul(old.gradient + new.gradient, move) / 2 + penalty.change(old.params, move)


def _stops(penalty: Penalty, w: Array, move: Array) -> tuple[Array, Array]:
    """For each parameter, the share of the move at which it is stopped, and where."""
    xp = namespace(move)
    reach, end = xp.full(w.shape, np.inf, w.dtype), 0.0
    if penalty.l1 is not None:
        reach = xp.where((w * move < 0) & (penalty.l1 > 0), -w / move, reach)
    if penalty.groups is not None:
        inward = -penalty.group_sums(penalty.group_l1**2 * w * move)
        turning = xp.where((inward > 0) & (penalty.group_l1 > 0), penalty.group_norms(w) ** 2 / inward, np.inf)
        reach = xp.minimum(reach, turning)
    if penalty.lower is not None:
        bound = xp.where(move < 0, penalty.lower, penalty.upper)
        hit = xp.where(move == 0, np.inf, (bound - w) / move)
        reach, end = xp.minimum(reach, hit), xp.where(hit < reach, bound, end)
    return reach, end


def _units(expansion: Expansion, penalty: Penalty) -> Array:
    """A positive stand-in for the diagonal, in step with the strengths within each group."""
    xp, diagonal = namespace(expansion.gradient), expansion.diagonal
    typical = diagonal.sum() / len(diagonal)
    typical = choose(typical > 0, typical, 1)
    units = xp.where((diagonal > 0) & expansion.is_diagonal_known, diagonal, typical)
    if penalty.groups is None:
        return units
    squares = penalty.group_l1**2
    shared = squares * penalty.group_sums(xp.where(squares > 0, units, 0)) / penalty.group_sums(squares)
    return xp.where(squares > 0, shared, units)


def _convex(expansion: Expansion, free: Array, units: Array) -> Expansion:
    """With a positive definite Hessian. The free parameters keep their own if it is one, so Newton stays fast."""
    xp, matrix = namespace(free), expansion.matrix
    assert matrix is not None
    root = xp.sqrt(units)
    size = xp.linalg.norm(matrix / root[:, None] / root[None])
    shift = xp.diag(8 * xp.finfo(matrix.dtype).eps * (size + 1) * units)

    def reflected() -> Array:
        values, vectors, scale, _ = spectrum(xp.where(free[:, None] == free[None], matrix, 0))
        factor = vectors * xp.sqrt(abs(values))[None] * scale[:, None]
        return matmul(factor, factor.T) + 0 * size

    convex = branch(xp.isfinite(cholesky(matrix + shift)).all(), lambda: matrix, reflected)
    return Expansion.formed(expansion.value, expansion.gradient, convex + shift, expansion.size)
