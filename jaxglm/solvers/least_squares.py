"""Least squares in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from jaxglm.arrays import Array, matmul
from jaxglm.linalg import cholesky, diagonal_scale
from jaxglm.objectives.objective import Objective, objective
from jaxglm.solvers import implicit
from jaxglm.solvers.refinement import refine
from jaxglm.solvers.solution import Solution, Status

_REFINEMENTS = 3


def least_squares(
    X: Any, y: Any, *, weights: Any = None, offset: Any = None, l2: Any = 0.0, intercept: bool = False
) -> Solution:
    """Minimise the weighted mean of ½(y − Xw − offset)², plus l2/2·‖w‖². X is (n, p) and y is (n,).

    It solves the normal equations where they are accurate, and otherwise uses QR with iterative refinement.
    Collinear columns share their coefficient. The result is differentiable in every argument.

    >>> least_squares([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], intercept=True).params.round(4).tolist()
    [1.0, 2.0]
    """
    return _least_squares(
        objective(X, y, family="gaussian", weights=weights, offset=offset, l2=l2, intercept=intercept)
    )


@jax.jit
def _least_squares(f: Objective) -> Solution:
    zeros = jnp.zeros(f.design.shape[1], jnp.result_type(jax.eval_shape(_matrix, f), f.y))
    w, factor, steps, converged = _solve(jax.lax.stop_gradient(f), zeros)
    w = implicit.minimiser(f, w, lambda b: matmul(factor, matmul(b, factor)))
    params = implicit.differentiable_if(converged, w)
    failure = jnp.where(jnp.isfinite(w).all(), Status.STALLED, Status.NON_FINITE)
    return Solution(params, f(params), jnp.where(converged, Status.CONVERGED, failure), steps)


def _matrix(f: Objective) -> Array:
    return f.design.map(lambda block: block.to_array())


def _solve(f: Objective, zeros: Array) -> tuple[Array, Array, Array, Array]:
    """The solution, an F with F Fᵀ = H⁻¹, the number of steps, and whether they converged."""
    eps = jnp.finfo(zeros.dtype).eps
    _, gradient, hessian, _ = f.derivatives(zeros)
    assert hessian is not None
    inverse = jax.scipy.linalg.solve_triangular(cholesky(hessian), jnp.eye(len(zeros), dtype=zeros.dtype))

    def normal_equations() -> tuple[Array, Array, Array, Array]:
        w = -matmul(inverse, matmul(gradient, inverse))
        w -= matmul(inverse, matmul(f.derivatives(w, None).gradient, inverse))
        return w, inverse, jnp.asarray(2), jnp.isfinite(w).all()

    def qr() -> tuple[Array, Array, Array, Array]:
        x = _matrix(f).astype(zeros.dtype)
        weights = None if f.weights is None else f.weights.astype(x.dtype)
        y = (f.y if f.offset is None else f.y - f.offset).astype(x.dtype)
        y = y if weights is None else jnp.where(weights == 0, 0, y)
        ridge = (f.ridge(zeros) * f.divisor).astype(x.dtype)
        rows = x if weights is None else x * jnp.sqrt(weights)[:, None]
        triangle = jnp.linalg.qr(jnp.concatenate([rows, jnp.diag(jnp.sqrt(ridge))]), mode="r")
        scale = diagonal_scale(hessian)
        _, singular, directions = jnp.linalg.svd(jnp.nan_to_num(triangle / scale))
        factor = directions.T * jnp.where(singular > 16 * eps * singular[0], 1 / singular, 0) / scale[:, None]

        def improve(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return refine(x, y, weights, ridge, pair[0], factor)[0], pair[0]

        w, before = jax.lax.fori_loop(0, 1 + _REFINEMENTS, improve, (zeros, zeros))
        settled = abs((w - before) * scale).max() <= jnp.sqrt(eps) * (abs(w * scale).max() + abs(y).max())
        return w, factor * jnp.sqrt(f.divisor).astype(x.dtype), jnp.asarray(1 + _REFINEMENTS), settled

    # The normal equations lose as many digits as the largest variance inflation factor has. Allow a quarter.
    inflation = (hessian.diagonal() * (inverse**2).sum(axis=1)).max()
    return jax.lax.cond(inflation < eps**-0.25, normal_equations, qr)
