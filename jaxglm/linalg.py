"""Factorisations of small symmetric matrices, on NumPy or JAX arrays."""

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from scipy.linalg import lapack

from jaxglm.arrays import Array, namespace, row_squares


def cholesky(matrix: Array) -> Array:
    """The upper triangular R with RᵀR = matrix, or NaN where there is none."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.cholesky(matrix, upper=True)
    # LAPACK directly: the wrappers' checks cost more than a small factorisation.
    factor, failed = lapack.dpotrf(matrix.T)
    if failed:
        factor.fill(np.nan)
    return factor


def is_safe(factor: Array, matrix: Array) -> Array:
    """Whether a Cholesky factor exists, with no pivot that is only rounding."""
    return (factor.diagonal() ** 2 > 64 * float(namespace(matrix).finfo(matrix.dtype).eps) * matrix.diagonal()).all()


def cholesky_solve(factor: Array, right: Array) -> Array:
    """Solve RᵀR x = right."""
    if not isinstance(factor, np.ndarray):
        return jax.scipy.linalg.cho_solve((factor, False), right)
    return lapack.dpotrs(factor, right)[0] if factor.size else right


def triangular_inverse(factor: Array) -> Array:
    """R⁻¹ for an upper triangular R."""
    if not isinstance(factor, np.ndarray):
        return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype))
    return lapack.dtrtri(factor)[0] if factor.size else factor


def diagonal_scale(matrix: Array) -> Array:
    """√|diagonal|, or 1 where that is 0. Dividing rows and columns by it removes their units."""
    diagonal = abs(matrix.diagonal())
    return (diagonal + (diagonal == 0).astype(diagonal.dtype)) ** 0.5


def variance_inflation(factor: np.ndarray, diagonal: np.ndarray) -> float:
    """The largest 1/(1 − R²) of one column on the others, from a Gram matrix's Cholesky factor and diagonal."""
    return float((row_squares(triangular_inverse(factor)) * diagonal).max(initial=1))
