"""Which columns are combinations of earlier ones, and a stable basis for the rest."""

from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, matmul
from jaxglm.design import base
from jaxglm.design.base import Design
from jaxglm.design.moments import triangular_factor
from jaxglm.design.views import Transformed
from jaxglm.linalg import cholesky, cholesky_solve, diagonal_scale, variance_inflation
from jaxglm.objectives.layout import Layout

# A Gram matrix resolves a column's distance from the others to about 1e-8 of its length, and no better.
_DOUBTFUL = 1e-9
# What rounding leaves of an exact combination, relative to its terms. NIST's Filip data has a true 1e-10.
_ALIASED = 1e-13


class Basis(NamedTuple):
    kept: np.ndarray  # which columns are not aliased
    whitener: np.ndarray | None  # X·whitener has orthonormal columns; None if X[:, kept] is good enough


def column_basis(
    design: Design,
    weights: Array | None,
    shift: np.ndarray,
    allowed: np.ndarray,
    gram: np.ndarray | None = None,
) -> Basis:
    """Keep each allowed column that the kept ones before it do not span.

    `shift` was subtracted from the columns: rounding errors are relative to their size before that.
    """
    if gram is None:
        gram = design.reduce(base.gram, weights)
    if isinstance(design, Layout) and design.cuts and design.columns[0] > design.columns[-1]:  # a cut never gives way
        order = np.argsort(design.columns > 0, kind="stable")
        kept, whitener = column_basis(design.take_columns(order), weights, shift, allowed[order], gram[order][:, order])
        back = order.argsort()
        return Basis(kept[back], None if whitener is None else whitener[back][:, order[kept].argsort()])
    lengths = np.sqrt(gram.diagonal()) + abs(shift) * np.sqrt(gram[0, 0])
    tolerance = max(_ALIASED, design.rounding)
    kept, vectors = null_vectors(gram, allowed)
    vectors = vectors[:, gram.diagonal() @ abs(vectors) > 0]  # a column of zeros needs no check
    left = design.reduce(_squared_lengths, weights, vectors=vectors, width=vectors.shape[1]) if vectors.size else 0.0
    exact = np.all(np.sqrt(left) <= tolerance * (lengths @ abs(vectors)))
    if exact and variance_inflation(cholesky(gram[np.ix_(kept, kept)]), gram.diagonal()[kept]) < 1e8:
        return Basis(kept, None)
    n_rows = design.shape[0] * (design.n_predictors if isinstance(design, Layout) else 1)
    return Basis(*orthogonal_basis(triangular_factor(design, weights)[:n_rows], allowed, tolerance * lengths))


def whitened(design: Design, basis: Basis) -> Design:
    assert basis.whitener is not None
    if isinstance(design, Layout):
        return design.whitened(basis.whitener, basis.kept)
    return Transformed(design, basis.whitener)


def null_vectors(gram: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The allowed columns that are clearly independent, and for each other one a v with Xv ≈ 0.

    Each v is 1 at its column and otherwise non-zero only at independent ones. Check them against the data.
    """
    scale = diagonal_scale(gram)

    def scaled(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        part = gram[np.ix_(rows, columns)]
        part /= scale[columns]
        part /= scale[rows, None]
        return part

    kept = allowed & (gram.diagonal() != 0)
    # With a small ridge the factorisation passes over a dependent column, leaving a pivot of the ridge's size.
    candidates = scaled(kept, kept)
    for ridge in 10.0 ** np.arange(-15, 0):
        np.fill_diagonal(candidates, 1 + ridge)
        pivots = cholesky(candidates).diagonal() ** 2
        if np.isfinite(pivots).all():
            kept[np.flatnonzero(kept)] = pivots > max(_DOUBTFUL, 100 * ridge)
            break
    del candidates
    dependent = np.flatnonzero(allowed & ~kept)
    vectors = np.zeros((len(gram), len(dependent)))
    vectors[dependent, np.arange(len(dependent))] = 1
    if gram.diagonal()[dependent].any():
        parts = cholesky_solve(cholesky(scaled(kept, kept)), scaled(kept, dependent))
        vectors[kept] = -parts * scale[dependent] / scale[kept, None]
    return kept, vectors


def _squared_lengths(block: Design, weights: Array | None, *, vectors: Array) -> Array:
    squares = block.dot(vectors) ** 2
    squares = squares.sum(axis=1) if squares.ndim == 3 else squares
    return squares.sum(axis=0) if weights is None else matmul(weights, squares)


def orthogonal_basis(triangle: np.ndarray, allowed: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram–Schmidt over R's columns, in order, passing over those whose remainder is within their noise."""
    kept = np.zeros(len(allowed), bool)
    orthonormal = np.zeros((len(triangle), len(triangle)), order="F")
    whitener = np.zeros((len(allowed), len(triangle)), order="F")
    rank = 0
    for column in np.flatnonzero(allowed):
        remainder, combination = triangle[:, column].copy(), np.zeros(len(allowed))
        combination[column] = 1
        for _ in range(2):  # twice is enough for orthogonality to rounding
            overlap = remainder @ orthonormal[:, :rank]
            remainder -= orthonormal[:, :rank] @ overlap
            combination -= whitener[:, :rank] @ overlap
        length = np.linalg.norm(remainder)
        if rank < len(triangle) and length > noise @ abs(combination):
            orthonormal[:, rank], whitener[:, rank] = remainder / length, combination / length
            kept[column] = True
            rank += 1
    return kept, whitener[:, :rank]
