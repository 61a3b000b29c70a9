"""Newton's direction from a Hessian that may be singular or indefinite."""

from typing import NamedTuple

from jaxglm.arrays import Array, branch, matmul, namespace
from jaxglm.linalg import cholesky, cholesky_solve, diagonal_scale


class Spectrum(NamedTuple):
    """The eigenvalues and vectors of a Hessian whose rows and columns were divided by `scale`."""

    values: Array
    vectors: Array
    scale: Array
    floor: Array  # an eigenvalue smaller than this is rounding


def spectrum(hessian: Array) -> Spectrum:
    xp, scale = namespace(hessian), diagonal_scale(hessian)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(hessian / scale / scale[:, None], posinf=0, neginf=0))
    return Spectrum(values, vectors, scale, 16 * xp.finfo(hessian.dtype).eps * abs(values).max(initial=1))


def is_safe(factor: Array, hessian: Array) -> Array:
    """Whether a Cholesky factor exists, with no pivot that is only rounding."""
    eps = namespace(hessian).finfo(hessian.dtype).eps
    return (factor.diagonal() ** 2 > 64 * eps * hessian.diagonal()).all()


def newton_direction(hessian: Array, gradient: Array, reach: Array) -> Array:
    """−H⁻¹g where H is positive definite, and otherwise `safe_direction`."""
    factor = cholesky(hessian)
    return branch(
        is_safe(factor, hessian),
        lambda: -cholesky_solve(factor, gradient),
        lambda: safe_direction(hessian, gradient, reach),
    )


def safe_direction(hessian: Array, gradient: Array, reach: Array) -> Array:
    """A descent direction for any Hessian. `reach` is a typical size of the function's value.

    It divides by the size of each eigenvalue, stays still along directions that are flat and level, and
    leaves a saddle along its most negative curvature.
    """
    xp = namespace(hessian)
    eps = xp.finfo(hessian.dtype).eps
    values, vectors, scale, floor = spectrum(hessian)
    slopes = matmul(gradient / scale, vectors)
    level = abs(slopes) <= 64 * eps * (abs(slopes).max(initial=0) + xp.sqrt(reach))
    moves = xp.where(level & (abs(values) <= floor), 0, -slopes / xp.maximum(abs(values), floor))
    on_saddle = (values[0] < -xp.sqrt(eps)) & (-matmul(slopes, moves) <= xp.sqrt(eps) * reach)
    escape = xp.where(slopes[0] > 0, -1, 1) * xp.sqrt(reach + (reach == 0))
    moves = xp.where(on_saddle & (xp.arange(len(moves)) == 0), escape, moves)
    # A non-finite Hessian must not pass for a flat one.
    return matmul(vectors, moves) / scale + 0 * hessian.sum()


def promised_decrease(hessian: Array, gradient: Array, direction: Array) -> Array:
    """−g·d, plus what negative curvature along d adds to it."""
    bend = matmul(direction, matmul(hessian, direction))
    return abs(matmul(gradient, direction)) - bend * (bend < 0)
