"""Weighted sums, means and variances of each column within each class, in one pass over a design."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import Design
from jaxglm.design.dense import tall_product
from jaxglm.design.entries import Matrix, dense, entries, is_sparse, picked, stored_values
from jaxglm.design.vectors import summarised

_FEW_CLASSES = 8  # up to here, a product with a dense table of memberships is the quickest way to sum by class


class Moments(NamedTuple):
    means: np.ndarray  # classes × columns
    variances: np.ndarray


def class_sums(block: Design, codes: Array, weights: Array, *, n_classes: int) -> tuple[Array, Array]:
    """Classes × columns, and 1 if the block has a negative entry."""
    X = entries(block)
    if not is_sparse(X) or n_classes <= _FEW_CLASSES // 2:
        sums = _by_class(X, codes, weights, n_classes)
    else:
        values = X.data if weights is None else X.data * np.repeat(weights, np.diff(X.indptr))
        sums = np.bincount(_cells(X, codes), values, n_classes * X.shape[1]).reshape(n_classes, -1)
    return sums, 1 * (stored_values(X).min(initial=0) < 0)


def class_moments(design: Design, codes: Array, weights: Array, sizes: np.ndarray) -> Moments:
    """Maximum-likelihood means and variances. `sizes` holds the total weight of each class."""
    # Deviations from a row of the class do not cancel as raw squares would, and are 0 in a constant column.
    anchors = dense(picked(design, summarised(_heaviest_rows, codes, weights, n_classes=len(sizes))))
    first, second = design.reduce(_deviations, codes, weights, fuse=True, anchors=anchors) / sizes[:, None]
    return Moments(anchors + first, np.maximum(second - first**2, 0))


def _deviations(block: Design, codes: Array, weights: Array, *, anchors: Array) -> Array:
    """The weighted sums of x − anchor and of its square."""
    X = entries(block)
    if is_sparse(X):
        return _sparse_deviations(X, codes, np.ones(len(codes)) if weights is None else weights, anchors)
    gaps = anchors.take(codes, axis=0)
    gaps -= X  # in place, because a second temporary costs more than the arithmetic
    first = -_by_class(gaps, codes, weights, len(anchors))
    gaps *= gaps
    return namespace(gaps).stack([first, _by_class(gaps, codes, weights, len(anchors))])


def _heaviest_rows(codes: Array, weights: Array, *, n_classes: int) -> Array:
    def most(values: Array) -> Array:
        if namespace(codes, values) is not np:
            return jax.ops.segment_max(values, codes, n_classes)
        np.maximum.at(result := np.zeros(n_classes, values.dtype), codes, values)
        return result

    rows = namespace(codes).arange(len(codes))
    return most(rows if weights is None else rows * (weights == most(weights)[codes]))


def _by_class(X: Matrix, codes: Array, weights: Array, n_classes: int) -> Array:
    """The weighted sum of each class's rows."""
    n, xp = len(codes), namespace(X, codes)
    weights = xp.ones(n) if weights is None else weights
    if n_classes <= _FEW_CLASSES:
        members = (codes == xp.arange(n_classes)[:, None]) * weights
        return members @ X if is_sparse(X) else tall_product(members.T, X)
    if xp is np:
        return scipy.sparse.csc_array((weights, codes, np.arange(n + 1)), (n_classes, n)) @ X
    return jax.ops.segment_sum(X * weights[:, None], codes, n_classes)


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
