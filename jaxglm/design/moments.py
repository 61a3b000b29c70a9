"""Weighted means and variances of a design's columns, and their QR factor, without its Gram matrix."""

import numpy as np

from jaxglm.arrays import Array, matmul, namespace, per_row
from jaxglm.design.base import Design


def column_moments(design: Design, weights: Array | None) -> tuple[np.ndarray, np.ndarray]:
    """(Σ weights·x, Σ weights·x²) for each column."""
    return design.reduce(_moments, weights)


def _moments(block: Design, weights: Array | None) -> tuple[Array, Array]:
    weights = block.namespace.ones(block.shape[0]) if weights is None else weights
    return block.transpose_dot(weights), block.squares(weights)


def triangular_factor(design: Design, weights: Array | None) -> Array:
    """The R of √weights·X = QR, merged over blocks."""
    return design.reduce(_triangle, weights, combine=_joint_triangle, width=design.shape[1])


def _triangle(block: Design, weights: Array | None) -> Array:
    x, xp = block.to_array(), block.namespace
    if xp is not np:  # XLA would copy all of X into the column order that QR needs. It stops at a product
        x = matmul(x, xp.eye(x.shape[-1], dtype=x.dtype))
    x = x if weights is None else x * per_row(xp.sqrt(weights), x)
    x = x.reshape(-1, x.shape[2]) if x.ndim == 3 else x  # a row for each predictor
    triangle = xp.linalg.qr(x, mode="r")
    return xp.pad(triangle, ((0, x.shape[1] - len(triangle)), (0, 0)))  # a loop's results must have one shape


def _joint_triangle(a: Array, b: Array) -> Array:
    xp = namespace(a)
    return xp.linalg.qr(xp.vstack([a, b]), mode="r")
