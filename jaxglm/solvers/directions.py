"""Newton's direction from a Hessian that may be singular or indefinite."""

from typing import NamedTuple

from jaxglm.arrays import Array, branch, matmul, namespace
from jaxglm.linalg import cholesky, cholesky_solve, diagonal_scale, is_safe
from jaxglm.solvers.conjugate_gradients import Linear, conjugate_gradients


class Spectrum(NamedTuple):
    """The eigenvalues and vectors of a Hessian whose rows and columns were divided by `scale`."""

    values: Array
    vectors: Array
    scale: Array
    floor: Array  # an eigenvalue smaller than this is rounding


def spectrum(hessian: Array) -> Spectrum:
    xp, scale = namespace(hessian), diagonal_scale(hessian)
    # Near a saddle the diagonal can vanish beside the other entries, and says little about units.
    scale = scale * xp.sqrt(abs(hessian / scale[None] / scale[:, None]).max(axis=1, initial=1))
    values, vectors = xp.linalg.eigh(xp.nan_to_num(hessian / scale[None] / scale[:, None], posinf=0, neginf=0))
    return Spectrum(values, vectors, scale, 16 * xp.finfo(hessian.dtype).eps * abs(values).max(initial=1))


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
    # As in a trust region, no curvature counts as less than the most negative one. Otherwise the steps wander along a
    # curved valley of minima, such as those of a product of factors.
    least = xp.maximum(floor, -values[0])
    moves = xp.where(level & (abs(values) <= floor), 0, -slopes / xp.maximum(abs(values), least))
    # Negative curvature is trusted for a distance in proportion to it, and followed once that promises the most.
    distance = xp.minimum(-values[0], 1) * xp.sqrt(xp.where(reach == 0, 1, reach))
    on_saddle = (values[0] < -xp.sqrt(eps)) & (-matmul(slopes, moves) <= -values[0] * distance**2)
    escape = xp.where(slopes[0] > 0, -distance, distance)
    moves = xp.where(on_saddle & (xp.arange(len(moves)) == 0), escape, moves)
    # A non-finite Hessian must not pass for a flat one.
    return matmul(vectors, moves) / scale + 0 * hessian.sum()


def truncated_direction(
    times: Linear, precondition: Linear, gradient: Array, relative: Array, reach: Array
) -> tuple[Array, Array]:
    """Newton's direction by conjugate gradients, and the decrease that it promises.

    Where they meet a direction that does not curve up, they go on along it for as much again as they had gained.
    """
    xp = namespace(gradient)
    found = conjugate_gradients(times, -gradient, precondition=precondition, relative=relative, max_steps=1000)
    gained = -matmul(gradient, found.solution)
    more = xp.where(found.curves, 0, xp.where(gained > 0, gained, xp.where(reach > 0, reach, found.size)))
    return found.solution + xp.where(found.curves, 0, more / found.size) * found.search, abs(gained) + more


def promised_decrease(hessian: Array, gradient: Array, direction: Array) -> Array:
    """−g·d, plus what negative curvature along d adds to it."""
    bend = matmul(direction, matmul(hessian, direction))
    return abs(matmul(gradient, direction)) + (abs(bend) - bend) / 2
