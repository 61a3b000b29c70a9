"""Wide least squares under every ridge at once, with its exact leave-one-out loss, from the eigenvectors of XXᵀ.

Each row is multiplied by the root of its weight, and those of weight 0 are left out.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import even_slices, row_squares
from jaxglm.design.base import Design, as_array, transpose_dot
from jaxglm.design.moments import column_moments
from jaxglm.design.sparse import Sparse
from jaxglm.design.views import WithIntercept
from jaxglm.objectives.objective import Objective

MOST_ROWS = 4096  # their eigenvectors take seconds
MARGIN = 1e4  # this far beyond the data's least and greatest curvature, a ridge changes nothing more
_ENTRIES_AT_A_TIME = 2**23
_DENSE_ENOUGH = 0.05  # with more of its entries stored, BLAS beats a sparse product
# Shares of the largest eigenvalue: one that may be 0, one with digits enough to compare losses, and enough for a fit.
_ROUNDING, _RESOLVED, _ACCURATE = 1e-13, 1e-10, 1e-6


class Choice(NamedTuple):
    ridge: float  # for the summed loss
    params: np.ndarray
    is_accurate: bool  # otherwise the parameters are only a start
    leaves_nothing: bool


def best_kernel_ridge(f: Objective, shares: np.ndarray) -> Choice | None:
    """`shares` are the columns' factors. None if rounding would decide, or the spared ones are singular."""
    weights = np.ones(len(f.y)) if f.weights is None else np.asarray(f.weights, np.float64)
    roots, rows, spared = np.sqrt(weights), np.flatnonzero(weights), np.flatnonzero(shares == 0)
    if len(spared) > len(rows) - 2:
        return None
    columns = (roots[:, None] * _columns(f.design, spared))[rows]
    basis, triangle = np.linalg.qr(columns)
    is_aliased = abs(triangle.diagonal()) <= 1e-4 * np.linalg.norm(columns, axis=0)
    if is_aliased.any() or row_squares(basis).max() > 1 - 1e-8:  # or one row alone determines a coefficient
        return None

    variances = np.where(shares > 0, 1 / shares, 0)
    terms = f.design.inner if isinstance(f.design, WithIntercept) else f.design
    kernel = _kernel(terms, np.sqrt(variances[-terms.shape[1] :]))
    if f.weights is not None:
        kernel = kernel[np.ix_(rows, rows)] * np.outer(roots[rows], roots[rows])
    if not 0 < kernel.trace() < np.inf:
        return None
    along = kernel @ basis
    values, vectors = _spectrum_beside(basis, kernel, along)
    scale = max(values[-1], abs(basis.T @ along).max(initial=0))
    floor = _RESOLVED * scale
    if values[0] < floor:  # rows are dependent, unless rounding hides what tells them apart
        sizes = column_moments(f.design, f.weights)[1] * variances
        is_blurred = (values > _ROUNDING * scale) & (values < floor)
        if values[-1] < floor or is_blurred.any() or ((sizes > 0) & (sizes < floor)).any():
            return None

    y = (roots * np.asarray(f.y if f.offset is None else f.y - f.offset))[rows]
    lowest, highest = values[0] / MARGIN if values[0] > floor else floor, values[-1] * MARGIN
    ridge = _least_left_out(values, vectors, y, lowest, highest)
    dual = np.zeros(len(weights))
    dual[rows] = vectors @ (y @ vectors / (values + ridge))
    params = variances * f.design.reduce(transpose_dot, roots * dual)
    params[spared] = np.linalg.solve(triangle, y @ basis - dual[rows] @ along)
    return Choice(ridge, params, values[0] + ridge > _ACCURATE * scale, ridge == highest)


def _columns(design: Design, columns: np.ndarray) -> np.ndarray:
    if not len(columns):
        return np.empty((design.shape[0], 0))
    return np.asarray((design if len(columns) == design.shape[1] else design.take_columns(columns)).map(as_array))


def _kernel(design: Design, scales: np.ndarray) -> np.ndarray:
    """XXᵀ for the columns times their scales, without a dense copy of a large X."""
    n, p = design.shape
    if isinstance(design, Sparse) and len(design.values) < _DENSE_ENOUGH * n * p:
        return np.asarray((design.matrix.multiply(scales**2).tocsr() @ design.matrix.T).toarray())
    kernel = np.zeros((n, n))
    for part in even_slices(p, _ENTRIES_AT_A_TIME // n):
        x = _columns(design, np.arange(p)[part])
        x = x if (scales[part] == 1).all() else x * scales[part]
        kernel += x @ x.T
    return kernel


def _spectrum_beside(basis: np.ndarray, kernel: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising eigenvalues and the eigenvectors at right angles to a basis. `along` is kernel·basis."""
    count = basis.shape[1]
    # The basis gets a negative eigenvalue, which sets it apart from the kernel's own null space.
    corner = basis.T @ along - kernel.diagonal().mean() * np.eye(count)
    half = along - basis @ corner / 2
    values, vectors = np.linalg.eigh(kernel - np.hstack([basis, half]) @ np.hstack([half, basis]).T)
    return values[count:].clip(0), vectors[:, count:]


def _least_left_out(values: np.ndarray, vectors: np.ndarray, y: np.ndarray, low: float, high: float) -> float:
    """The best ridge from `low` to `high`. With G = (kernel + ridge)⁻¹, a left-out residual is (Gy)ᵢ/Gᵢᵢ."""
    squares, parts = vectors**2, y @ vectors
    for count in (math.ceil(2 * math.log(high / low)), 41):  # the whole range, and then beside its best point
        ridges = np.geomspace(low, high, count)
        inverses = 1 / (values + ridges[:, None])
        best = int(np.argmin(row_squares((inverses * parts) @ vectors.T / (inverses @ squares.T))))
        low, high = ridges[max(best - 1, 0)], ridges[min(best + 1, count - 1)]
    return float(ridges[best])
