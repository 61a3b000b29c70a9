"""The composition rules: what is known of each entry of a node, from what is known of its operands.

Curvature is graded. A function f ≥ 0 is s-convex if fˢ/s is convex, or log f for s = 0, and likewise s-concave. An
s-convex function is t-convex for every t ≥ s. So 1 is plain convexity, a sum of squares is ½-convex, which makes its
root convex, and a sum of exponentials is 0-convex, which makes its logarithm convex. A function that may be negative
has the grade 1 or none.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import inf, where

from jaxglm.analysis.proof.graph import MOST_ENTRIES, Node, is_large, moved_axes, stripped, with_rank
from jaxglm.analysis.proof.intervals import EPS, WHOLE, Interval, either
from jaxglm.arrays import Array


class Facts(NamedTuple):
    """Arrays of one shape, which broadcasts to the node's. They hold over the whole region."""

    low: Array
    high: Array
    convex: Array  # s-convex from this s on: −∞ for a constant, and ∞ if nothing is known
    concave: Array  # s-concave up to this s
    positive: Array  # strictly, even if `low` has underflowed to 0
    defined: Array  # a real number, and not NaN or infinite

    @property
    def range(self) -> Interval:
        return Interval(self.low, self.high)

    @property
    def is_convex(self) -> Array:
        return self.convex <= 1

    @property
    def is_concave(self) -> Array:
        return self.concave >= 1

    @property
    def is_affine(self) -> Array:
        return self.is_convex & self.is_concave

    @property
    def has_curvature(self) -> bool:
        """Whether every entry is known to be convex or concave."""
        return bool((self.is_convex | self.is_concave).all())

    @property
    def is_constant(self) -> Array:
        return self.convex == -inf

    def map(self, function: Callable[[Array], Array]) -> "Facts":
        return Facts(*map(function, self))

    def hull(self, axes: tuple[int, ...]) -> "Facts":
        """What is true of every entry along some axes."""
        return Facts(*(weaker.reduce(a, axes, keepdims=True) for weaker, a in zip(_WEAKER, self, strict=True)))

    def by_group(self, groups: np.ndarray) -> "Facts":
        """What is true of every entry in each of the groups 0, 1, ..."""
        order = np.argsort(groups)
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        return Facts(*(weaker.reduceat(a[order], firsts) for weaker, a in zip(_WEAKER, self, strict=True)))

    def __neg__(self) -> "Facts":
        convex, concave = where(self.is_concave, 1.0, inf), where(self.is_convex, 1.0, -inf)
        return facts(-self.range, convex, concave, self.high < 0, self.defined, self.is_constant)


_WEAKER = (np.minimum, np.maximum, np.maximum, np.minimum, np.minimum, np.minimum)


def facts(
    range: Interval,
    convex: Array = inf,
    concave: Array = -inf,
    positive: Array = False,
    defined: Array = True,
    constant: Array = False,
) -> Facts:
    """With what follows from these, and without what does not hold."""
    low, high = where(defined, range.low, -inf), where(defined, range.high, inf)
    positive = (positive | (low > 0)) & defined
    low, constant = where(positive, np.maximum(low, 0), low), (constant | (low == high)) & defined

    def graded(s: Array, side: int) -> Array:
        s = where(abs(s - 1) <= 4 * EPS, 1, s)  # as for (1/3)·3
        plain = where(defined & (side * (s - 1) <= 0), 1, side * inf)
        return where(constant, -side * inf, where((low < 0) | (s == -side * inf), plain, s))

    entries = np.broadcast_arrays(low, high, graded(convex, 1), graded(concave, -1), positive, defined)
    return Facts(*(array.reshape(stripped(array.shape)) for array in entries))


def infer(node: Node, operands: list[Facts]) -> Facts:
    if not node.is_elementwise:
        return coarse([_WHOLE_ARRAY[node.operation](node, *operands)])[0]
    operands = coarse(operands)
    result = _ELEMENTWISE[node.operation](node.detail, *operands)
    if node.operation in ("select", "entropy"):  # these need not have all of their operands
        return _settled(result)
    defined, constant = result.defined, True
    for each in operands:
        defined, constant = defined & each.defined, constant & each.is_constant
    return _settled(result._replace(defined=defined), constant)


def coarse(operands: list[Facts]) -> list[Facts]:
    """With the longest axes sharing one description, until the operands can be broadcast cheaply."""
    while math.prod(shape := np.broadcast_shapes(*(each.low.shape for each in operands))) > MOST_ENTRIES:
        axis = int(np.argmax(shape)) - len(shape)
        operands = [each.hull((axis,)) if -axis <= each.low.ndim else each for each in operands]
    return operands


def _pick(condition: Array, a: Facts, b: Facts) -> Facts:
    return Facts(*(where(condition, first, second) for first, second in zip(a, b, strict=True)))


def _join(a: Facts, b: Facts) -> Facts:
    return Facts(*(weaker(first, second) for weaker, first, second in zip(_WEAKER, a, b, strict=True)))


def _draft(
    range: Interval, convex: Array = inf, concave: Array = -inf, positive: Array = False, defined: Array = True
) -> Facts:
    """A rule's result, until it is `_settled`."""
    return Facts(range.low, range.high, convex, concave, positive, defined)


def _settled(draft: Facts, constant: Array = False) -> Facts:
    return facts(draft.range, draft.convex, draft.concave, draft.positive, draft.defined, constant | draft.is_constant)


def _summed(terms: Facts, range: Interval, any_positive: Array) -> Facts:
    """`terms` holds for each. Grades up to 1 survive addition, by Minkowski's inequality."""
    signed = terms.low < 0
    convex = where(terms.is_convex, where(signed, 1, terms.convex), inf)
    concave = where(terms.is_concave, where(signed, 1, terms.concave), -inf)
    return _draft(range, convex, concave, any_positive & ~signed, terms.defined)


def _multiply(_: None, a: Facts, b: Facts) -> Facts:
    # By Hölder's inequality, the reciprocals of the grades add.
    up = [where(each.convex == 0, -inf, 1 / each.convex) for each in (a, b)]
    down = [where(each.concave == 0, inf, 1 / each.concave) for each in (a, b)]
    unsigned = (a.low >= 0) & (b.low >= 0)
    is_convex = (np.minimum(*up) < 0) & ((np.maximum(*up) < 0) | (up[0] + up[1] > 0))
    convex = where(unsigned & is_convex, 1 / (up[0] + up[1]), inf)
    concave = where(unsigned & (np.minimum(*down) > 0), 1 / (down[0] + down[1]), -inf)
    for scale, x in (a, b), (b, a):
        keeps, flips = (scale.low >= 0, scale.high <= 0)
        as_convex = where(keeps, x.convex, where(x.is_concave & (flips | x.is_convex), 1, inf))
        as_concave = where(keeps, x.concave, where(x.is_convex & (flips | x.is_concave), 1, -inf))
        convex, concave = where(scale.is_constant, as_convex, convex), where(scale.is_constant, as_concave, concave)
    return _draft(a.range * b.range, convex, concave, a.positive & b.positive)


def _absolute(_: None, x: Facts) -> Facts:
    folded = _draft(abs(x.range), where(x.is_affine, 1.0, inf))
    return _pick(x.low >= 0, x, _pick(x.high <= 0, -x, folded))


def _power(exponent: float, x: Facts) -> Facts:
    size = _absolute(None, x) if exponent % 1 == 0 else x
    convex, concave = (size.convex, size.concave) if exponent > 0 else (size.concave, size.convex)
    defined = size.positive if exponent < 0 else size.low >= 0
    result = _draft(size.range**exponent, convex / exponent, concave / exponent, size.positive, defined)
    if exponent % 2 != 1:
        return result
    return _pick(x.low >= 0, result, _pick(x.high <= 0, -result, _draft(x.range**exponent, defined=defined)))


def _exp(_: None, x: Facts) -> Facts:
    return _draft(x.range.monotone(np.exp, (0,)), where(x.is_convex, 0, inf), where(x.is_concave, 0, -inf), True)


def _log(_: None, x: Facts) -> Facts:
    convex, concave = where(x.convex <= 0, 1, inf), where(x.concave >= 0, 1, -inf)
    return _draft(x.range.monotone(np.log, (1,)), convex, concave, defined=x.positive)


def _softplus(_: None, x: Facts) -> Facts:
    return _draft(x.range.monotone(lambda x: np.logaddexp(x, 0), ulps=4), where(x.is_convex, 1, inf), positive=True)


def _log_cdf(_: None, x: Facts) -> Facts:
    """Of a log-concave density."""
    return _draft(Interval(-inf, 0.0), concave=where(x.is_concave, 1, -inf))


def _maximum(_: None, a: Facts, b: Facts) -> Facts:
    range = Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high))
    mixed = _draft(range, np.maximum(a.convex, b.convex), positive=a.positive | b.positive)
    return _pick(a.low >= b.high, a, _pick(b.low >= a.high, b, mixed))


def _step(strictly: bool, x: Facts) -> Facts:
    return _draft(Interval(*(1.0 * (end > 0 if strictly else end >= 0) for end in (x.low, x.high))))


def _select(_: None, condition: Facts, if_false: Facts, if_true: Facts) -> Facts:
    both = _join(if_false, if_true)
    switching = both._replace(convex=inf, concave=-inf, defined=both.defined & condition.defined)
    undecided = _pick(condition.is_constant, both, switching)
    return _pick(condition.low > 0, if_true, _pick(condition.high <= 0, if_false, undecided))


def _entropy(includes_zero: bool, written: Facts, x: Facts, y: Facts) -> Facts:
    """x·log(x/y), which is convex in both, and falls with y."""
    defined = (x.positive | (includes_zero & (x.low >= 0))) & y.positive
    range = either(written.defined, written.range, WHOLE)
    return _pick(defined & x.is_affine & y.is_concave, _draft(range, 1.0), written)


_ELEMENTWISE: dict[str, Callable[..., Facts]] = {
    "add": lambda _, a, b: _summed(_join(a, b), a.range + b.range, a.positive | b.positive),
    "multiply": _multiply,
    "abs": _absolute,
    "power": _power,
    "exp": _exp,
    "log": _log,
    "softplus": _softplus,
    "log_normal_cdf": _log_cdf,
    "log_gumbel_cdf": _log_cdf,
    "log_gamma": lambda _, x: _draft(Interval(-0.13, inf), where(x.is_affine, 1, inf), defined=x.positive),
    "sin": lambda _, x: _draft(x.range.sine()),
    "maximum": _maximum,
    "step": _step,
    "test": lambda *_: _draft(Interval(0.0, 1.0)),
    "select": _select,
    "entropy": _entropy,
    "given": lambda _, x, *others: x,  # x, where the others are defined
}


def _constant(node: Node) -> Facts:
    """A large array is summed up where it lies, and only its bounds are fetched."""
    low, high = (node.detail.low, node.detail.high) if isinstance(node.detail, Interval) else (node.detail,) * 2
    while is_large(low):
        axis = int(np.argmax(low.shape))
        low, high = low.min(axis, keepdims=True), high.max(axis, keepdims=True)
    range = Interval(np.asarray(low, float), np.asarray(high, float))
    return facts(range, defined=np.isfinite(range.low) & np.isfinite(range.high), constant=True)


def _move(node: Node, *sources: Facts) -> Facts:
    if node.detail is None:
        everything = [each.hull(tuple(range(each.low.ndim))).map(np.ravel) for each in sources]
        return _settled(Facts(*map(np.concatenate, zip(*everything, strict=True))).hull((0,)))
    shapes = [operand.shape for operand in node.operands]
    flat = [[np.broadcast_to(a, shape).ravel() for a in each] for each, shape in zip(sources, shapes, strict=True)]
    return _settled(Facts(*(np.concatenate(parts)[node.detail] for parts in zip(*flat, strict=True))))


def _reduce(node: Node, x: Facts) -> Facts:
    shape, axes = node.operands[0].shape, node.detail
    x = x.map(lambda array: with_rank(array, len(shape)))
    terms, any_positive = x.hull(axes), x.positive.any(axes, keepdims=True)
    if node.operation == "largest":
        range = Interval(x.low.max(axes, keepdims=True), terms.high)
        return facts(range, terms.convex, -inf, any_positive, terms.defined, terms.is_constant)
    repeats = math.prod(shape[axis] // x.low.shape[axis] for axis in axes)
    total = _summed(terms, x.range.total(axes) * Interval(repeats, repeats), any_positive)
    return _settled(total, terms.is_constant)


def _sorted(node: Node, x: Facts) -> Facts:
    x = x.hull(tuple(range(x.low.ndim)))
    return facts({"entries": x.range, "eigh": WHOLE, "svd": Interval(0.0, inf)}[node.detail[0]], defined=x.defined)


_WHOLE_ARRAY: dict[str, Callable[..., Facts]] = {
    "parameters": lambda node, *_: facts(node.detail[1], 1.0, 1.0),
    "constant": _constant,
    "unknown": lambda *_: facts(WHOLE, defined=False),
    "view": lambda node, x, *_: x.map(partial(moved_axes, pairs=node.detail)),
    "move": _move,
    "sum": _reduce,
    "largest": _reduce,
    "sorted": _sorted,
}
