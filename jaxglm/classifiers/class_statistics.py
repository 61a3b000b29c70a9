"""Weighted sums, means and variances of each column within each class, in one pass over a design."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, even_slices, namespace
from jaxglm.design.base import Design
from jaxglm.design.dense import tall_product
from jaxglm.design.entries import Matrix, dense, entries, is_sparse, picked, stored_values
from jaxglm.design.vectors import summarised

_FEW_CLASSES = 8  # up to here, BLAS on a dense table of memberships beats a sparse one
_CACHED_ENTRIES = 2**16


class Moments(NamedTuple):
    means: np.ndarray  # classes × columns
    variances: np.ndarray


def cached_slices(X: Matrix) -> list[slice]:
    """Runs of rows that stay in a core's own cache while NumPy reads them several times."""
    n, p = X.shape
    return even_slices(n, max(16, _CACHED_ENTRIES // max(1, p))) if namespace(X) is np else [slice(None)]


def class_sums(block: Design, codes: Array, weights: Array, *, n_classes: int) -> tuple[Array, Array]:
    """Classes × columns, and 1 if the block has a negative entry."""
    X = entries(block)
    if not is_sparse(X) or n_classes <= _FEW_CLASSES // 2:
        sums = _by_class(_members(codes, weights, n_classes), X)
    else:
        values = X.data if weights is None else X.data * np.repeat(weights, np.diff(X.indptr))
        sums = np.bincount(_cells(X, codes), values, n_classes * X.shape[1]).reshape(n_classes, -1)
    return sums, 1 * (stored_values(X).min(initial=0) < 0)


def class_moments(design: Design, codes: Array, weights: Array, sizes: np.ndarray) -> Moments:
    """Maximum-likelihood means and variances. `sizes` holds the total weight of each class."""
    # Deviations from a row of the class do not cancel as raw squares would, and are 0 in a constant column.
    anchors = dense(picked(design, summarised(_heaviest_rows, codes, weights, n_classes=len(sizes))))
    width = 1 if design.on_host else len(sizes)
    first, second = design.reduce(_deviations, codes, weights, width=width, anchors=anchors) / sizes[:, None]
    return Moments(anchors + first, np.maximum(second - first**2, 0))


def _deviations(block: Design, codes: Array, weights: Array, *, anchors: Array) -> Array:
    """The weighted sums of x − anchor and of its square."""
    X = entries(block)
    if is_sparse(X):
        return _sparse_deviations(X, codes, np.ones(len(codes)) if weights is None else weights, anchors)
    first = second = 0
    for rows in cached_slices(X) if len(anchors) <= _FEW_CLASSES else [slice(None)]:
        members = _members(codes[rows], None if weights is None else weights[rows], len(anchors))
        gaps = anchors.take(codes[rows], axis=0)
        gaps -= X[rows]
        first -= _by_class(members, gaps)
        gaps *= gaps
        second += _by_class(members, gaps)
    return block.namespace.stack([first, second])


def _heaviest_rows(codes: Array, weights: Array, *, n_classes: int) -> Array:
    def most(values: Array) -> Array:
        if namespace(codes, values) is not np:
            return jax.ops.segment_max(values, codes, n_classes)
        np.maximum.at(result := np.zeros(n_classes, values.dtype), codes, values)
        return result

    rows = namespace(codes).arange(len(codes))
    return most(rows if weights is None else rows * (weights == most(weights)[codes]))


def _members(codes: Array, weights: Array, n_classes: int) -> Matrix:
    """Classes × rows: each row's weight, in its class."""
    n, xp = len(codes), namespace(codes)
    if n_classes <= _FEW_CLASSES or xp is not np:
        return (codes == xp.arange(n_classes)[:, None]) * (1.0 if weights is None else weights)
    return scipy.sparse.csc_array((np.ones(n) if weights is None else weights, codes, np.arange(n + 1)), (n_classes, n))


def _by_class(members: Matrix, X: Matrix) -> Array:
    return members @ X if namespace(X) is np else tall_product(members.T, X)


def _cells(X: Matrix, codes: np.ndarray) -> np.ndarray:
    """Each stored entry's flat position in a table of classes × columns."""
    return np.repeat(codes * X.shape[1], np.diff(X.indptr)) + X.indices


def _sparse_deviations(X: Matrix, codes: np.ndarray, weights: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """The zeros that are not stored count all at once."""
    cells, weight = _cells(X, codes), np.repeat(weights, np.diff(X.indptr))
    deviations = X.data - anchors.ravel()[cells]
    first, second, stored = (
        np.bincount(cells, values, anchors.size).reshape(anchors.shape)
        for values in (weight * deviations, weight * deviations**2, weight)
    )
    # Exactly 0 for a full column, because both sums add the same weights in the same order.
    absent = np.bincount(codes, weights, len(anchors))[:, None] - stored
    return np.stack([first - absent * anchors, second + absent * anchors**2])
