"""Least squares in closed form: one pass over X where the normal equations are accurate, and else QR by blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, branch, loop, matmul, namespace
from jaxglm.design.moments import triangular_factor
from jaxglm.linalg import cholesky, diagonal_scale, triangular_inverse
from jaxglm.objectives.building import objective
from jaxglm.objectives.objective import Objective
from jaxglm.solvers import implicit
from jaxglm.solvers.functions import on_host, widest_dtype
from jaxglm.solvers.refinement import add_exactly, exact_descent
from jaxglm.solvers.solution import Solution, Status

_MOST_PASSES = 5
_FEW_ENTRIES = 2**18  # so few that every digit is cheap


class _Solved(NamedTuple):
    params: Array  # columns × responses
    loss: Array  # summed, without the ridge
    factor: Array  # F Fᵀ inverts the summed Hessian, and gives the solution of least norm
    null: Array  # a basis of that Hessian's null space, filled up with zeros
    steps: Array
    change: Array  # that the last step made, relative to the solution

    @property
    def settled(self) -> Array:
        return self.change <= np.finfo(self.params.dtype).eps ** 0.5


def least_squares(
    X: Any, y: Any, *, weights: Any = None, offset: Any = None, l2: Any = 0.0, intercept: bool = False
) -> Solution:
    """Minimise the weighted mean of ½‖y − Xw − offset‖², plus l2/2·‖w‖². X is (n, p); y is (n,) or (n, responses).

    It solves the normal equations where they are accurate, and otherwise uses QR with iterative refinement. Of
    several solutions it gives the one of least norm, the intercept aside, which is the limit as `l2` falls to 0.
    The result is differentiable in every argument.

    >>> least_squares([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], intercept=True).params.round(4).tolist()
    [1.0, 2.0]
    """
    y = y if isinstance(y, jax.Array) else np.asarray(y)
    if y.ndim != 2:
        f = objective(X, y, family="gaussian", weights=weights, offset=offset, l2=l2, intercept=intercept)
    else:
        f = objective(X, np.empty(len(y)), family="gaussian", weights=weights, l2=l2, intercept=intercept)
        offset = offset if isinstance(offset, jax.Array | None) else np.asarray(offset)
        if offset is not None and offset.shape not in (y.shape, y.shape[:1]):
            raise AssertionError(f"offset needs the shape {y.shape} or {y.shape[:1]}, not {offset.shape}")
        f = replace(f, y=y, offset=offset)
    # BLAS reads the data in place, where a copy for JAX would take as long as the fit.
    if (host := on_host(f)) is None:
        return _differentiable(f)
    with np.errstate(all="ignore"):
        solved, dtype = _solve(host, np.zeros(f.design.shape[1])), widest_dtype(f)
        solution = _solution(host, solved.params, solved.loss, solved)
    return jax.device_put(solution._replace(params=solution.params.astype(dtype), value=solution.value.astype(dtype)))


def _solution(f: Objective, params: Array, loss: Array, solved: _Solved) -> Solution:
    xp = namespace(params)
    value = loss / f.divisor + (f.ridge(params) * params**2).sum() / 2
    status = xp.where(solved.settled, Status.CONVERGED.value, Status.STALLED.value)
    status = xp.where(xp.isfinite(params).all(), status, Status.NON_FINITE.value)
    return Solution(params.reshape(-1, *f.y.shape[1:]), value, xp.int32(status), xp.int32(solved.steps))


@jax.jit
def _differentiable(f: Objective) -> Solution:
    f, dtype = f.on_device(), widest_dtype(f)
    f = jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, f)
    solved = _solve(jax.lax.stop_gradient(f), jnp.zeros(f.design.shape[1], dtype))
    found, factor, null = solved.params, solved.factor, solved.null
    counted = jnp.ones_like(found).at[: f.intercept].set(0)  # in the norm

    def loss(w: Array) -> Array:
        return f.reduce(_loss, w=w, width=w.shape[1])

    # The solution is a stationary point of the Lagrangian of: least ½‖w‖² such that the gradient is zero.
    def lagrangian(both: Array) -> Array:
        w, multipliers = both
        slope = jax.jvp(lambda w: loss(w) + (f.ridge(w) * w**2).sum() * f.divisor / 2, (w,), (multipliers,))[1]
        return (counted * w**2).sum() / 2 - slope - (matmul(null.T, counted * multipliers) ** 2).sum() / 2

    def multipliers_for(pull: Array) -> Array:
        return _times_square(factor, jnp.where(null.any(), pull, 0))  # with full rank they have no effect on w

    def inverse_hessian(right: Array) -> Array:
        move = _times_square(null, right[0]) - _times_square(factor, right[1])
        across = _times_square(factor, right[0]) + _times_square(null, right[1])
        return jnp.stack([move, multipliers_for(counted * move) - across])

    params = implicit.minimiser(lagrangian, jnp.stack([found, multipliers_for(counted * found)]), inverse_hessian)[0]
    params = implicit.differentiable_if(solved.settled, params)
    return _solution(f, params, implicit.known_as(solved.loss, loss(params)), solved)


def _solve(f: Objective, zeros: Array) -> _Solved:
    """On NumPy arrays or traced."""
    xp, (n, p), k = namespace(zeros), f.design.shape, f.y.size // max(1, len(f.y))
    eps, ridge = float(xp.finfo(zeros.dtype).eps), f.ridge(zeros) * f.divisor
    gram, products, squares = f.reduce(_sums, width=k)
    hessian = gram + xp.diag(ridge)
    inverse = triangular_inverse(cholesky(hessian))
    # The normal equations lose as many digits as the largest variance inflation factor has.
    inflation = (hessian.diagonal() * (inverse**2).sum(axis=1)).max()

    def refined(start: _Solved, descent: Callable[[Array], tuple[Array, Array]], enough: Array) -> _Solved:
        """Correct it by its residuals, until its relative change is small `enough`."""

        def improve(at: _Solved) -> _Solved:
            loss, pull = descent(at.params)
            move, scale = _times_square(at.factor, pull - ridge[:, None] * at.params), diagonal_scale(hessian)[:, None]
            size = abs(at.params * scale).max(axis=0) + squares**0.5
            change = (abs(move * scale).max(axis=0) / xp.where(size == 0, 1, size)).max()
            return at._replace(params=at.params + move, loss=loss, steps=at.steps + 1, change=change)

        return loop(lambda at: (at.change > enough) & (at.steps < _MOST_PASSES), improve, start, traced=xp is not np)

    def normal_equations() -> _Solved:
        w = _times_square(inverse, products)
        residuals = squares - (w * (products + ridge[:, None] * w)).sum(axis=0)
        # One pass will do if neither the solution nor the residual sum has lost more than a few digits.
        terms = squares + matmul(hessian.diagonal(), w**2)
        is_accurate = (inflation < eps**-0.125) & (residuals >= eps**0.25 * terms).all()
        change = xp.where(is_accurate, 0, 1).astype(w.dtype)
        start = _Solved(w, residuals.sum() / 2, inverse, xp.zeros_like(inverse), xp.int32(1), change)
        return refined(start, lambda w: f.reduce(_descent, w=w, width=k), eps**0.5)

    def exact(w: Array) -> tuple[Array, Array]:
        # Exact sums take some thirty copies of a block.
        high, low = f.reduce(_exact_descent, w=w, combine=add_exactly, width=32 * p * k)
        return high[0].sum(), (high + low)[1:]

    def qr() -> _Solved:
        stacked = xp.concatenate([triangular_factor(f.design, f.weights), xp.diag(xp.sqrt(ridge))])
        factor, null = _least_norm(f, xp.linalg.qr(stacked, mode="r"), hessian)
        start = _Solved(xp.zeros_like(products), squares.sum(), factor, null, xp.int32(0), xp.ones((), zeros.dtype))
        return refined(start, exact, eps)

    return branch(inflation < eps ** (-0.25 if n * p <= _FEW_ENTRIES else -0.5), normal_equations, qr)


def _least_norm(f: Objective, triangle: Array, hessian: Array) -> tuple[Array, Array]:
    """The factor and the null space. Rank is judged on scaled columns, but the norm is that of the user's."""
    xp, scale = namespace(triangle), diagonal_scale(hessian)
    eps = max(float(xp.finfo(scale.dtype).eps), f.design.rounding)
    _, singular, directions = xp.linalg.svd(xp.nan_to_num(triangle / scale[None], posinf=0, neginf=0))
    singular, directions = singular[::-1], directions[::-1].T  # the null space first
    is_null = (singular <= 16 * eps * singular[-1])[None]
    factor = xp.where(is_null, 0, directions / singular[None]) / scale[:, None]
    null = xp.where(is_null, directions, 0)
    # A column that has no part in any dependency must not get one by rounding, which its units could magnify.
    involved = ((null**2).sum(axis=1) > eps) & (xp.arange(len(scale)) >= int(f.intercept))
    null = xp.linalg.qr(xp.where(involved[:, None], null / scale[:, None], 0))[0]
    null = xp.where(is_null & involved[:, None], null, 0)
    overlap = matmul(null.T, factor)
    if f.intercept:  # it makes up for the others
        null = xp.concatenate([-matmul(hessian[:1], null) / hessian[0, 0], null[1:]])
    return factor - matmul(null, overlap), null


def _times_square(factor: Array, right: Array) -> Array:
    return matmul(factor, matmul(right.T, factor).T)


def _responses(f: Objective) -> Array:
    """Of a block, as columns. A row without weight may hold anything."""
    y = f.y.reshape(len(f.y), -1) - (0 if f.offset is None else f.offset.reshape(len(f.y), -1))
    return y if f.weights is None else namespace(y).where((f.weights[:, None] == 0) & ~(abs(y) < np.inf), 0, y)


def _weighted(f: Objective, columns: Array) -> Array:
    return columns if f.weights is None else f.weights[:, None] * columns


def _sums(f: Objective) -> tuple[Array, Array, Array]:
    y = _responses(f)
    return f.design.gram(f.weights), f.design.transpose_dot(_weighted(f, y)), (y * _weighted(f, y)).sum(axis=0)


def _loss(f: Objective, *, w: Array) -> Array:
    return _weighted(f, (_responses(f) - f.design.dot(w)) ** 2).sum() / 2


def _descent(f: Objective, *, w: Array) -> tuple[Array, Array]:
    residuals = _responses(f) - f.design.dot(w)
    return _weighted(f, residuals**2).sum() / 2, f.design.transpose_dot(_weighted(f, residuals))


def _exact_descent(f: Objective, *, w: Array) -> tuple[Array, Array]:
    """The loss in the first row and minus its gradient below, each as two parts."""
    xp = namespace(w)
    high, low, residuals = exact_descent(f.design.to_array(), _responses(f), f.weights, w)
    loss = _weighted(f, residuals**2).sum(axis=0, keepdims=True) / 2
    return xp.concatenate([loss, high]), xp.concatenate([0 * loss, low])
