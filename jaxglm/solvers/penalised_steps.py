"""Minimise a quadratic plus any penalty, on NumPy or JAX arrays.

Accelerated proximal gradient steps find the face: which parameters are zero or on a bound. A Newton step on the
others then finishes, however correlated they are.
"""

from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, branch, choose, loop, matmul, namespace
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.penalties import Penalty
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.expansions import Expansion

_MOST_CUTS = 40


class _Point(NamedTuple):
    params: Array
    gradient: Array  # of the quadratic


class _Round(NamedTuple):
    at: _Point
    bound: Array  # on the curvature, relative to the diagonal
    blocked: Array  # whether the last Newton step ended on a smaller face
    done: Array
    number: Array


def penalised_step(expansion: Expansion, penalty: Penalty, w: Array, relative: Array) -> Array:
    """The minimiser of an expansion around w plus the penalty's norms and bounds. Its zeros and bounds are exact.

    It stops when the squared optimality gap is `relative` times the first.
    """
    xp = namespace(w)
    eps, is_formed = xp.finfo(w.dtype).eps, expansion.matrix is not None
    units = _units(expansion, penalty)
    model = _convex(expansion, penalty.is_free(w), units) if is_formed else expansion

    def gap(at: _Point) -> Array:
        return (penalty.optimality_gap(*at) ** 2 / units).sum()

    start = _Point(w, model.gradient)
    rounding = (4 * eps) ** 2 * (model.gradient**2 / units + units * w**2).sum()
    goal = xp.maximum(relative * gap(start), rounding)

    def advance(last: _Round) -> _Round:
        sweeps = choose(last.blocked, 0, 20 if is_formed else 5)
        at, bound = _accelerated(model, penalty, units, last.at, last.bound, sweeps)
        pull = at.gradient + penalty.slope(at.params)
        move = _solve_on_face(model, penalty, at.params, -pull, xp.maximum(relative, eps))
        at, blocked = _projected_search(model, penalty, at, move)
        done = (gap(at) <= goal) | ~(blocked | last.blocked | (_change(penalty, last.at, at) < 0))
        return _Round(at, bound, blocked & is_formed, done, last.number + 1)

    most = 50 + len(w) if is_formed else 4  # products are dear, and the next step carries on from here
    first = _Round(start, xp.ones((), w.dtype), np.False_, ~(gap(start) > 0), 0)
    return loop(lambda last: ~last.done & (last.number < most), advance, first, traced=xp is not np).at.params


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
    return expansion._replace(
        times=times, matrix=matrix, precondition=lambda v: xp.where(free, expansion.precondition(v), 0)
    )


def _solve_on_face(model: Expansion, penalty: Penalty, w: Array, right: Array, relative: Array) -> Array:
    face, right = on_face(model, penalty, w), namespace(w).where(penalty.is_free(w), right, 0)
    if face.matrix is not None:
        return cholesky_solve(cholesky(face.matrix), right)
    found = conjugate_gradients(face.times, right, precondition=face.precondition, relative=relative, max_steps=250)
    return found.solution


def _units(expansion: Expansion, penalty: Penalty) -> Array:
    """A positive stand-in for the diagonal, in step with the strengths within each group."""
    xp, diagonal = namespace(expansion.gradient), expansion.diagonal
    typical = xp.where(diagonal.any(), diagonal.mean(), 1)
    units = xp.where((diagonal > 0) & expansion.is_diagonal_known, diagonal, typical)
    if penalty.groups is None:
        return units
    squares = penalty.group_l1**2
    return xp.where(
        squares > 0, squares * penalty.group_sums(xp.where(squares > 0, units, 0)) / penalty.group_sums(squares), units
    )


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


def _change(penalty: Penalty, old: _Point, new: _Point) -> Array:
    move = new.params - old.params
    return matmul(old.gradient + new.gradient, move) / 2 + penalty.change(old.params, move)


def _accelerated(
    model: Expansion, penalty: Penalty, units: Array, start: _Point, bound: Array, steps: Array
) -> tuple[_Point, Array]:
    """FISTA that never climbs, and learns its step size. It stops where the quadratic curves down."""
    xp = namespace(units)

    def advance(carry: tuple[_Point, _Point, Array, Array, Array]) -> tuple[_Point, _Point, Array, Array, Array]:
        at, before, streak, bound, left = carry
        ahead = _Point(*(a + streak / (streak + 3) * (a - b) for a, b in zip(at, before, strict=True)))
        params = penalty.prox(ahead.params - ahead.gradient / (bound * units), 1 / (bound * units))
        move = params - ahead.params
        image = model.times(move)
        new, bend = _Point(params, ahead.gradient + image), matmul(move, image) / matmul(move, units * move)
        lower = _change(penalty, at, new) < 0
        bound = xp.where(bend > bound, 1.2 * bend, bound)
        left = xp.where((bend < 0) | ~move.any(), 0, left - 1)
        return choose(lower, new, at), at, xp.where(lower, streak + 1, 0), bound, left

    first = (start, start, 0 * bound, bound, xp.asarray(steps))
    at, _, _, bound, _ = loop(lambda carry: carry[-1] > 0, advance, first, traced=xp is not np)
    return at, bound


def _projected_search(model: Expansion, penalty: Penalty, at: _Point, move: Array) -> tuple[_Point, Array]:
    """As much of the move as pays when nothing may cross zero or a bound, and whether anything was stopped."""
    xp, w = namespace(move), at.params
    # For each parameter, the length at which it is stopped, and where.
    reach, end = xp.full_like(w, np.inf), xp.zeros_like(w)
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
    first = reach.min()

    def shorten(carry: tuple[Array, _Point, Array, Array]) -> tuple[Array, _Point, Array, Array]:
        length, _, _, left = carry
        params = xp.where(reach <= length, end, w + length * move)
        new = _Point(params, at.gradient + model.times(params - w))
        lower = _change(penalty, at, new) < 0
        following = xp.where(length > first, xp.maximum(length / 4, first), length / 4)
        # Short of the first stop the quadratic is exact, unless there are groups.
        left = xp.where(lower | ((length <= first) & (penalty.groups is None)), 0, left - 1)
        return following, choose(lower, new, at), lower & (length >= first), left

    start = (xp.ones((), w.dtype), at, np.False_, xp.where(move.any(), _MOST_CUTS, 0))
    return loop(lambda carry: carry[-1] > 0, shorten, start, traced=xp is not np)[1:3]
