"""The composition rules: what is known of each entry of a node, from what is known of its operands.

Curvature is graded. A function f ≥ 0 is s-convex if fˢ/s is convex, or log f for s = 0, and likewise s-concave. An
s-convex function is t-convex for every t ≥ s. So 1 is plain convexity, a sum of squares is ½-convex, which makes its
root convex, and a sum of exponentials is 0-convex, which makes its logarithm convex. A function that may be negative
has the grade 1 or none.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import inf, where

from jaxglm.analysis.proof.graph import MOST_ENTRIES, Node, is_large, moved_axes, stripped, with_rank
from jaxglm.analysis.proof.intervals import EPS, WHOLE, Interval, either
from jaxglm.arrays import Array


class Facts(NamedTuple):
    """What holds over the whole region. Once `settled`, arrays of one shape, which broadcasts to the node's."""

    low: Array = -inf
    high: Array = inf
    convex: Array = inf  # s-convex from this s on: −∞ for a constant, and ∞ if nothing is known
    concave: Array = -inf  # s-concave up to this s
    positive: Array = False  # strictly, even if `low` has underflowed to 0
    defined: Array = True  # a real number, and not NaN or infinite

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

    def broadcast(self, shape: tuple[int, ...]) -> "Facts":
        return self.map(lambda array: np.broadcast_to(array, shape))

    def hull(self, axes: tuple[int, ...] | None = None) -> "Facts":
        """What is true of every entry along some axes, or along all."""
        return Facts(*(weaker.reduce(a, axes, keepdims=True) for weaker, a in zip(_WEAKER, self, strict=True)))

    def by_group(self, groups: np.ndarray) -> "Facts":
        """What is true of every entry in each of the groups 0, 1, ..."""
        order = np.argsort(groups)
        firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        return Facts(*(weaker.reduceat(a[order], firsts) for weaker, a in zip(_WEAKER, self, strict=True)))

    def __neg__(self) -> "Facts":
        convex, concave = where(self.is_concave, 1.0, inf), where(self.is_convex, 1.0, -inf)
        return Facts(-self.high, -self.low, convex, concave, self.high < 0, self.defined).settled(self.is_constant)

    def settled(self, is_constant: Array = False) -> "Facts":
        """With what follows from these facts, and without what does not hold."""
        defined = self.defined
        low, high = where(defined, self.low, -inf), where(defined, self.high, inf)
        positive = (self.positive | (low > 0)) & defined
        low = where(positive, np.maximum(low, 0), low)
        is_constant = (is_constant | (low == high)) & defined

        def graded(s: Array, nothing: float) -> Array:
            """A grade other than 1 needs a sign, and only a constant has the best."""
            s = where(abs(s - 1) <= 4 * EPS, 1, s)  # as for (1/3)·3
            plain = where(defined & (s <= 1 if nothing > 0 else s >= 1), 1, nothing)
            return where(is_constant, -nothing, where((low < 0) | (s == -nothing), plain, s))

        arrays = np.broadcast_arrays(low, high, graded(self.convex, inf), graded(self.concave, -inf), positive, defined)
        return Facts(*(array.reshape(stripped(array.shape)) for array in arrays))


_WEAKER = (np.minimum, np.maximum, np.maximum, np.minimum, np.minimum, np.minimum)  # of two values of each field


def infer(node: Node, operands: list[Facts]) -> Facts:
    if not node.is_elementwise:
        return coarse([_whole_array(node, *operands)])[0]
    operands = coarse(operands)
    result = _elementwise(node, *operands) if operands else Facts(0.0, 1.0)  # a test of two infinities
    if node.operation in ("select", "entropy"):  # these need not have all of their operands
        return result.settled(result.is_constant)
    defined, is_constant = result.defined, True
    for each in operands:
        defined, is_constant = defined & each.defined, is_constant & each.is_constant
    return result._replace(defined=defined).settled(is_constant | result.is_constant)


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


def _elementwise(node: Node, x: Facts, *others: Facts) -> Facts:
    """The result is not yet settled."""
    match node.operation:
        case "add":
            return _summed(_join(x, others[0]), x.range + others[0].range, x.positive | others[0].positive)
        case "multiply":
            return _multiply(x, *others)
        case "abs":
            return _absolute(x)
        case "power":
            return _power(x, node.detail)
        case "exp":
            convex, concave = where(x.is_convex, 0, inf), where(x.is_concave, 0, -inf)
            return Facts(*x.range.monotone(np.exp, exact=(0,)).ends, convex, concave, positive=True)
        case "log":
            convex, concave = where(x.convex <= 0, 1, inf), where(x.concave >= 0, 1, -inf)
            return Facts(*x.range.monotone(np.log, exact=(1,)).ends, convex, concave, defined=x.positive)
        case "softplus":
            values = x.range.monotone(lambda x: np.logaddexp(x, 0), ulps=4)
            return Facts(*values.ends, convex=where(x.is_convex, 1, inf), positive=True)
        case "log_cdf":  # of a log-concave density
            return Facts(high=0.0, concave=where(x.is_concave, 1, -inf))
        case "log_gamma":
            return Facts(low=-0.13, convex=where(x.is_affine, 1, inf), defined=x.positive)
        case "sin":
            return Facts(*x.range.sine().ends)
        case "maximum":
            return _maximum(x, *others)
        case "step":  # the detail says whether it is strict
            return Facts(*(1.0 * (end > 0 if node.detail else end >= 0) for end in x.range.ends))
        case "select":
            return _select(x, *others)
        case "entropy":
            return _entropy(x, *others, includes_zero=node.detail)
        case "given":
            return x
        case "test":
            return Facts(0.0, 1.0)
    raise NotImplementedError(node.operation)


def _summed(terms: Facts, range: Interval, any_positive: Array) -> Facts:
    """`terms` holds for each. Grades up to 1 survive addition, by Minkowski's inequality."""
    signed = terms.low < 0
    convex = where(terms.is_convex, where(signed, 1, terms.convex), inf)
    concave = where(terms.is_concave, where(signed, 1, terms.concave), -inf)
    return Facts(*range.ends, convex, concave, any_positive & ~signed, terms.defined)


def _multiply(a: Facts, b: Facts) -> Facts:
    # By Hölder's inequality, the reciprocals of the grades add.
    up = [where(each.convex == 0, -inf, 1 / each.convex) for each in (a, b)]
    down = [where(each.concave == 0, inf, 1 / each.concave) for each in (a, b)]
    unsigned = (a.low >= 0) & (b.low >= 0)
    is_convex = (np.minimum(*up) < 0) & ((np.maximum(*up) < 0) | (up[0] + up[1] > 0))
    convex = where(unsigned & is_convex, 1 / (up[0] + up[1]), inf)
    concave = where(unsigned & (np.minimum(*down) > 0), 1 / (down[0] + down[1]), -inf)
    for scale, x in (a, b), (b, a):  # a constant keeps the other's grades, or flips them
        keeps, flips = scale.low >= 0, scale.high <= 0
        as_convex = where(keeps, x.convex, where(x.is_concave & (flips | x.is_convex), 1, inf))
        as_concave = where(keeps, x.concave, where(x.is_convex & (flips | x.is_concave), 1, -inf))
        convex, concave = where(scale.is_constant, as_convex, convex), where(scale.is_constant, as_concave, concave)
    return Facts(*(a.range * b.range).ends, convex, concave, a.positive & b.positive)


def _absolute(x: Facts) -> Facts:
    folded = Facts(*abs(x.range).ends, convex=where(x.is_affine, 1.0, inf))
    return _pick(x.low >= 0, x, _pick(x.high <= 0, -x, folded))


def _power(x: Facts, exponent: float) -> Facts:
    size = _absolute(x) if exponent % 1 == 0 else x
    convex, concave = (size.convex, size.concave) if exponent > 0 else (size.concave, size.convex)
    defined = size.positive if exponent < 0 else size.low >= 0
    result = Facts(*(size.range**exponent).ends, convex / exponent, concave / exponent, size.positive, defined)
    if exponent % 2 != 1:
        return result
    either_sign = Facts(*(x.range**exponent).ends, defined=defined)
    return _pick(x.low >= 0, result, _pick(x.high <= 0, -result, either_sign))


def _maximum(a: Facts, b: Facts) -> Facts:
    mixed = _join(a, b)._replace(low=np.maximum(a.low, b.low), concave=-inf, positive=a.positive | b.positive)
    return _pick(a.low >= b.high, a, _pick(b.low >= a.high, b, mixed))


def _select(condition: Facts, if_false: Facts, if_true: Facts) -> Facts:
    both = _join(if_false, if_true)
    switching = both._replace(convex=inf, concave=-inf, defined=both.defined & condition.defined)
    undecided = _pick(condition.is_constant, both, switching)
    return _pick(condition.low > 0, if_true, _pick(condition.high <= 0, if_false, undecided))


def _entropy(written: Facts, x: Facts, y: Facts, *, includes_zero: bool) -> Facts:
    """x·log(x/y), which is convex in both, and falls with y."""
    defined = (x.positive | (includes_zero & (x.low >= 0))) & y.positive
    range = either(written.defined, written.range, WHOLE)
    return _pick(defined & x.is_affine & y.is_concave, Facts(*range.ends, convex=1.0), written)


def _whole_array(node: Node, *operands: Facts) -> Facts:
    match node.operation:
        case "parameters":
            box = node.detail.box
            return Facts(box.low, box.high, convex=1.0, concave=1.0).settled()
        case "constant":
            return _constant(node.detail)
        case "view":
            return operands[0].map(lambda array: moved_axes(array, node.detail))
        case "move":
            return _move(node, operands)
        case "sum" | "largest":
            return _reduce(node, operands[0])
        case "sorted":
            x = operands[0].hull()
            range = {"entries": x.range, "eigh": WHOLE, "svd": Interval(0.0, inf)}[node.detail.kind]
            return Facts(*range.ends, defined=x.defined).settled()
    return Facts(defined=False).settled()


def _constant(value: Array | Interval) -> Facts:
    """A large array is summed up where it lies, and only its bounds are fetched."""
    low, high = value.ends if isinstance(value, Interval) else (value, value)
    while is_large(low):
        axis = int(np.argmax(low.shape))
        low, high = low.min(axis, keepdims=True), high.max(axis, keepdims=True)
    low, high = np.asarray(low, float), np.asarray(high, float)
    return Facts(low, high, defined=np.isfinite(low) & np.isfinite(high)).settled(is_constant=True)


def _move(node: Node, sources: tuple[Facts, ...]) -> Facts:
    if node.detail is None:  # the index was too large to keep, so any entry may be anywhere
        result = reduce(_join, (each.hull() for each in sources))
    else:
        flat = [each.broadcast(source.shape).map(np.ravel) for each, source in zip(sources, node.operands, strict=True)]
        result = Facts(*(np.concatenate(parts)[node.detail] for parts in zip(*flat, strict=True)))
    return result.settled(result.is_constant)


def _reduce(node: Node, x: Facts) -> Facts:
    shape, axes = node.operands[0].shape, node.detail
    x = x.map(lambda array: with_rank(array, len(shape)))
    terms, any_positive = x.hull(axes), x.positive.any(axes, keepdims=True)
    if node.operation == "largest":
        result = terms._replace(low=x.low.max(axes, keepdims=True), concave=-inf, positive=any_positive)
    else:
        repeats = math.prod(shape[axis] // x.low.shape[axis] for axis in axes)
        result = _summed(terms, x.range.total(axes) * Interval(repeats, repeats), any_positive)
    return result.settled(terms.is_constant)
