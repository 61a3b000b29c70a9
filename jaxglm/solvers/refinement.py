"""Iterative refinement of least squares, on residuals that are computed to about twice the precision.

Every operation that has to be exact here is exact however it is rounded or fused, so compilers cannot spoil it.
"""

import numpy as np

from jaxglm.arrays import Array, matmul, namespace

Parts = tuple[Array, Array]  # a number, and a far smaller one that belongs to it


def exact_descent(x: Array, y: Array, weights: Array | None, w: Array) -> tuple[Array, Array, Array]:
    """xᵀdiag(weights)(y − xw) in two parts, and y − xw. y and w have a column for each response."""
    xp = namespace(x, w)
    x_parts = _halves(x[None])  # responses × rows × columns
    residual, remainder = _exact_sum(xp.concatenate([y.T[..., None], *_products(x_parts, -w.T[:, None])], axis=-1))
    if weights is None:
        pull, pull_remainder = residual, remainder
    else:
        terms = [*_products(_halves(weights[None]), residual), weights[None] * remainder]
        pull, pull_remainder = _exact_sum(xp.stack(terms, axis=-1))
    terms = _products((x_parts[0].mT, x_parts[1].mT), pull[:, None])
    high, low = _exact_sum(xp.concatenate([*terms, matmul(pull_remainder, x)[..., None]], axis=-1))
    return high.T, low.T, residual.T


def add_exactly(a: Parts, b: Parts) -> Parts:
    return _exact_sum(namespace(*a).stack([*a, *b], axis=-1))


def _round_to(values: Array, size: Array, bits: int) -> Array:
    """Round to multiples of the power of two that is `bits` below `size`."""
    xp = namespace(values)
    info, integer = xp.finfo(values.dtype), np.dtype(f"int{8 * values.dtype.itemsize}")
    # By clearing the mantissa: JAX's ldexp calls pow, which need not be exact on a GPU.
    power = (abs(size).view(integer) >> info.nmant << info.nmant).view(values.dtype)
    unit = xp.maximum(power * 2.0 ** (1 - bits), 2 * info.tiny)
    return xp.round(values / unit) * unit


def _halves(values: Array) -> Parts:
    """Two parts with half of the digits each, so that products of parts are exact."""
    high = _round_to(values, values, (namespace(values).finfo(values.dtype).nmant + 1) // 2)
    return high, values - high


def _products(a: Parts, b: Array) -> list[Array]:
    """Four arrays whose exact sum is the product."""
    return [a_part * b_part for b_part in _halves(b) for a_part in a]


def _exact_sum(terms: Array) -> Parts:
    """The sum along the last axis, rounded, and what the rounding lost."""
    # Terms on a common grid, with room for their number, add without error. The rest is tiny.
    bits = namespace(terms).finfo(terms.dtype).nmant - terms.shape[-1].bit_length()
    coarse = _round_to(terms, abs(terms).max(axis=-1, keepdims=True), bits)
    high, low = coarse.sum(axis=-1), (terms - coarse).sum(axis=-1)
    total = high + low
    return total, (high - total) + low
