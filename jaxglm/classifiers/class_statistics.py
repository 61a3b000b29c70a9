"""Weighted sums, means and variances of each column within each class, in one pass over a design."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxglm.arrays import even_slices
from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, dense, entries, is_sparse, stored_values

_FEW_CLASSES = 8  # up to here, BLAS on a dense table of memberships beats a sparse one
_CACHED_ENTRIES = 2**16


class Sums(NamedTuple):
    sums: np.ndarray  # classes × columns
    any_negative: bool


class Moments(NamedTuple):
    means: np.ndarray  # classes × columns
    variances: np.ndarray


def cached_slices(n: int, p: int) -> list[slice]:
    """Runs of rows that stay in a core's own cache while they are read several times."""
    return even_slices(n, max(16, _CACHED_ENTRIES // max(1, p)))


def class_sums(design: Design, codes: np.ndarray, weights: np.ndarray | None, n_classes: int) -> Sums:
    def tally(block: Design, codes: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, int]:
        X = entries(block)
        return _by_class(X, codes, weights, n_classes), int(stored_values(X).min(initial=0) < 0)

    sums, negatives = design.reduce(tally, codes, weights)
    return Sums(sums, negatives > 0)


def class_moments(design: Design, codes: np.ndarray, weights: np.ndarray | None, sizes: np.ndarray) -> Moments:
    """Maximum-likelihood means and variances. `sizes` holds the total weight of each class."""
    n_classes = len(sizes)
    # Deviations from a row of the class do not cancel as raw squares would, and are 0 in a constant column.
    anchors = dense(entries(design.take_rows(_heaviest_rows(codes, weights, n_classes))))

    def tally(block: Design, codes: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        X = entries(block)
        if is_sparse(X):
            return _sparse_deviations(X, codes, np.ones(len(codes)) if weights is None else weights, anchors)
        total = np.zeros((2, *anchors.shape))
        for rows in cached_slices(*X.shape) if n_classes <= _FEW_CLASSES else [slice(None)]:
            members = _members(codes[rows], None if weights is None else weights[rows], n_classes)
            deviations = anchors.take(codes[rows], axis=0)
            total[0] += members @ np.subtract(X[rows], deviations, out=deviations)
            total[1] += members @ np.square(deviations, out=deviations)
        return total

    first, second = design.reduce(tally, codes, weights) / sizes[:, None]
    return Moments(anchors + first, np.maximum(second - first**2, 0))


def _heaviest_rows(codes: np.ndarray, weights: np.ndarray | None, n_classes: int) -> np.ndarray:
    rows, chosen = np.arange(len(codes)), np.zeros(n_classes, np.intp)
    if weights is not None:
        most = np.zeros(n_classes)
        np.maximum.at(most, codes, weights)
        rows = rows[weights == most[codes]]
        codes = codes[rows]
    chosen[codes] = rows
    return chosen


def _members(codes: np.ndarray, weights: np.ndarray | None, n_classes: int) -> Matrix:
    """Classes × rows: each row's weight, in its class."""
    n = len(codes)
    if n_classes <= _FEW_CLASSES:
        return np.multiply(codes == np.arange(n_classes)[:, None], 1.0 if weights is None else weights)
    return scipy.sparse.csc_array((np.ones(n) if weights is None else weights, codes, np.arange(n + 1)), (n_classes, n))


def _by_class(X: Matrix, codes: np.ndarray, weights: np.ndarray | None, n_classes: int) -> np.ndarray:
    if not is_sparse(X) or n_classes <= _FEW_CLASSES // 2:
        return _members(codes, weights, n_classes) @ X
    values = X.data if weights is None else X.data * np.repeat(weights, np.diff(X.indptr))
    return np.bincount(_cells(X, codes), values, n_classes * X.shape[1]).reshape(n_classes, -1)


def _cells(X: Matrix, codes: np.ndarray) -> np.ndarray:
    """Each stored entry's flat position in a table of classes × columns."""
    return np.repeat(codes * X.shape[1], np.diff(X.indptr)) + X.indices


def _sparse_deviations(X: Matrix, codes: np.ndarray, weights: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """The weighted sums of x − anchor and of its square. The zeros that are not stored count all at once."""
    cells, weight = _cells(X, codes), np.repeat(weights, np.diff(X.indptr))
    deviations = X.data - anchors.ravel()[cells]
    first, second, stored = (
        np.bincount(cells, values, anchors.size).reshape(anchors.shape)
        for values in (weight * deviations, weight * deviations**2, weight)
    )
    # Exactly 0 for a full column, because both sums add the same weights in the same order.
    absent = np.bincount(codes, weights, len(anchors))[:, None] - stored
    return np.stack([first - absent * anchors, second + absent * anchors**2])
