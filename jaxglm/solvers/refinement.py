"""Iterative refinement of least squares, on residuals that are computed to about twice the precision.

Every operation that has to be exact here is exact however it is rounded or fused, so compilers cannot spoil it.
"""

from jaxglm.arrays import Array, matmul, namespace


def refine(x: Array, y: Array, weights: Array | None, ridge: Array, w: Array, factor: Array) -> tuple[Array, Array]:
    """One step towards the minimum of ½Σ weights·(y − xw)² + ½Σ ridge·w², where factor·factorᵀ ≈ H⁻¹.

    Returns the better w, and the residuals of the given one.
    """
    xp = namespace(x, w)
    x_parts = _halves(x)
    residual, remainder = _exact_sum(xp.concatenate([y[:, None], *_products(x_parts, -w)], axis=1))
    if weights is None:
        pull, pull_remainder = residual, remainder
    else:
        terms = [*_products(_halves(weights), residual), weights * remainder]
        pull, pull_remainder = _exact_sum(xp.stack(terms, axis=1))
    terms = _products((x_parts[0].T, x_parts[1].T), pull)
    small = matmul(pull_remainder, x) - ridge * w
    descent, _ = _exact_sum(xp.concatenate([*terms, small[:, None]], axis=1))
    return w + matmul(factor, matmul(descent, factor)), residual


def _round_to(values: Array, size: Array, bits: int) -> Array:
    """Round to multiples of the power of two that is `bits` below `size`."""
    xp = namespace(values)
    exponent = xp.maximum(xp.frexp(size)[1] - bits, xp.finfo(values.dtype).minexp + 1)
    unit = xp.ldexp(xp.ones_like(size), exponent)
    return xp.round(values / unit) * unit


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts with half of the digits each, so that products of parts are exact."""
    high = _round_to(values, values, (namespace(values).finfo(values.dtype).nmant + 1) // 2)
    return high, values - high


def _products(a: tuple[Array, Array], b: Array) -> list[Array]:
    """Four arrays whose exact sum is the product."""
    return [a_part * b_part for b_part in _halves(b) for a_part in a]


def _exact_sum(terms: Array) -> tuple[Array, Array]:
    """The sum of each row, rounded, and what the rounding lost."""
    # Terms on a common grid, with room for their number, add without error. The rest is tiny.
    bits = namespace(terms).finfo(terms.dtype).nmant - terms.shape[1].bit_length()
    coarse = _round_to(terms, abs(terms).max(axis=1, keepdims=True), bits)
    high, low = coarse.sum(axis=1), (terms - coarse).sum(axis=1)
    total = high + low
    return total, (high - total) + low
