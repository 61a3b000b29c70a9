"""Weighted means and variances of a design's columns, without its Gram matrix."""

import numpy as np

from jaxglm.arrays import even_slices
from jaxglm.design.base import Design
from jaxglm.design.views import WithIntercept

_DENSE_ENTRIES = 2**20


def column_moments(design: Design, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """(Σ weights·x, Σ weights·x²) for each column."""

    def part(block: Design, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        weights = np.ones(block.shape[0]) if weights is None else weights
        return np.asarray(block.transpose_dot(weights)), _squares(block, weights)

    return design.reduce(part, weights)


def _squares(block: Design, weights: np.ndarray) -> np.ndarray:
    if isinstance(block, WithIntercept):
        return np.append(weights.sum(), _squares(block.inner, weights))
    if hasattr(block, "squared"):
        return np.asarray(block.squared().transpose_dot(weights))
    n, p = block.shape
    slices = even_slices(n, max(1, _DENSE_ENTRIES // max(1, p)))
    return np.sum([weights[rows] @ np.asarray(block.take_rows(rows).to_array()) ** 2 for rows in slices], axis=0)
