"""Weighted means and variances of a design's columns, without its Gram matrix."""

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design


def column_moments(design: Design, weights: Array | None) -> tuple[np.ndarray, np.ndarray]:
    """(Σ weights·x, Σ weights·x²) for each column."""
    return design.reduce(_moments, weights)


def _moments(block: Design, weights: Array | None) -> tuple[Array, Array]:
    weights = block.namespace.ones(block.shape[0]) if weights is None else weights
    return block.transpose_dot(weights), block.squares(weights)
