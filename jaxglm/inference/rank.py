"""Which columns are combinations of earlier ones, and a stable basis for the rest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from jaxglm.arrays import Array, even_slices
from jaxglm.design.base import Design, add, rows_of
from jaxglm.design.table import indicator_columns
from jaxglm.design.views import View
from jaxglm.linalg import cholesky, cholesky_solve, diagonal_scale, variance_inflation

# A Gram matrix resolves a column's distance from the others to about 1e-8 of its length, and no better.
_DOUBTFUL = 1e-9
# What rounding leaves of an exact combination, relative to its terms. NIST's Filip data has a true 1e-10.
_ALIASED = 1e-13
_VECTORS_PER_PASS = 16
_DENSE_ENTRIES = 2**21

T = TypeVar("T")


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
        gram = design.reduce(lambda block, w: block.gram(w), weights)
    lengths = np.sqrt(gram.diagonal()) + abs(shift) * np.sqrt(gram[0, 0])
    tolerance = max(_ALIASED, design.rounding)
    kept, vectors = null_vectors(gram, allowed)

    def squares(block: Design, w: Array, some: np.ndarray) -> np.ndarray:
        products = np.asarray(block.dot(some)) ** 2
        return products.sum(axis=0) if w is None else np.asarray(w) @ products

    vectors = vectors[:, gram.diagonal() @ abs(vectors) > 0]  # a column of zeros needs no check
    left = [design.reduce(lambda block, w, v=some: squares(block, w, v), weights) for some in batches(vectors)]
    exact = (np.sqrt(np.concatenate([[], *left])) <= tolerance * (lengths @ abs(vectors))).all()
    if exact and variance_inflation(cholesky(gram[np.ix_(kept, kept)]), gram.diagonal()[kept]) < 1e8:
        return Basis(kept, None)
    return _orthogonal_basis(_triangular_factor(design, weights), allowed, tolerance * lengths)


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


@dataclass(frozen=True, eq=False)
class InSmallBlocks(View):
    """For work that makes each block dense. A design of codes has blocks that are far too long for that."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    def derive(self, block: Design) -> Design:
        return block

    def take_columns(self, columns: np.ndarray) -> Design:
        return InSmallBlocks(self.inner.take_columns(columns))

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        def in_pieces(block: Design, *arrays: Array) -> T:
            pieces = even_slices(block.shape[0], max(block.shape[1], _DENSE_ENTRIES // block.shape[1]))
            return functools.reduce(combine, (function(block.take_rows(p), *rows_of(arrays, p)) for p in pieces))

        return self.inner.reduce(in_pieces, *row_arrays, combine=combine)

    map = Design.map


def in_small_blocks(design: Design) -> Design:
    return design if indicator_columns(design) is None else InSmallBlocks(design)


def batches(vectors: np.ndarray) -> list[np.ndarray]:
    """A few columns at a time, so that X times them stays small."""
    return [vectors[..., i : i + _VECTORS_PER_PASS] for i in range(0, vectors.shape[-1], _VECTORS_PER_PASS)]


def _triangular_factor(design: Design, weights: Array | None) -> np.ndarray:
    """The R of √weights·X = QR, merged over blocks."""

    def factor(block: Design, w: Array) -> Array:
        x = np.asarray(block.to_array())
        return np.linalg.qr(x if w is None else x * np.sqrt(np.asarray(w))[:, None], mode="r")

    return in_small_blocks(design).reduce(
        factor, weights, combine=lambda a, b: np.linalg.qr(np.vstack([a, b]), mode="r")
    )


def _orthogonal_basis(triangle: np.ndarray, allowed: np.ndarray, noise: np.ndarray) -> Basis:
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
            orthonormal[:, rank], whitener[:, rank], kept[column] = (
                remainder / length,
                combination / length,
                True,
            )
            rank += 1
    return Basis(kept, whitener[:, :rank])
