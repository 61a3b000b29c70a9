"""The curvature of an elementwise function of one array, from interval bounds on its derivatives.

The argument's range is cut at every point where a branch changes. Between those, overlapping cells are divided
until each has a sign of ℓ″, or the composition rules settle it. Across them, the value must not jump, and the slope
may jump only one way. A branch point that is missed leaves a cell undecided, so the search for them need not be
complete.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import inf, where

from jaxglm.analysis.proof.graph import Node, ancestors
from jaxglm.analysis.proof.intervals import EPS, ONE, WHOLE, ZERO, Interval, either
from jaxglm.analysis.proof.rules import Facts, coarse, facts, infer
from jaxglm.arrays import Array

_MOST_GROUPS, _MOST_CELLS, _LEVELS, _PARTS = 64, 8192, 6, 16
_NEAR_ZERO = 1e-100  # its square does not underflow

Jet = tuple[Interval, Interval]  # the first and second derivatives
_ROUGH: Jet = WHOLE, WHOLE


class Curve(NamedTuple):
    """For each entry, over the range of its argument."""

    convex: Array
    concave: Array
    defined: Array
    unsigned: Array  # never negative
    slope: Interval
    bend: Interval  # infinite at a kink


@dataclass
class _Function:
    path: list[Node]  # from just after the argument to the result
    argument: Node
    constants: dict[Node, Facts]  # an entry for each group

    def values(self, group: Array, low: Array, high: Array) -> dict[Node, Facts]:
        known = {node: each.map(lambda array: array[group]) for node, each in self.constants.items()}
        known[self.argument] = facts(Interval(low, high), 1.0, 1.0)
        for node in self.path:
            known[node] = infer(node, [known[operand] for operand in node.operands])
        return known

    def on(self, group: Array, low: Array, high: Array) -> tuple[Facts, Interval, Interval]:
        """The facts, slope and second derivative on each cell."""
        known = self.values(group, low, high)
        jets = dict.fromkeys(self.constants, (ZERO, ZERO)) | {self.argument: (ONE, ZERO)}
        for node in self.path:
            jets[node] = _jet(node, known, jets)
        result = known[self.path[-1]].map(lambda array: np.broadcast_to(array, low.shape))
        return result, *_choose(result.defined, jets[self.path[-1]], _ROUGH)

    def branches(self, group: Array, points: Array) -> Array:
        """For each row of points, whether any branch changes between neighbours."""
        known = self.values(np.repeat(group, points.shape[1]), points.ravel(), points.ravel())
        changes = np.zeros((len(points), points.shape[1] - 1), bool)
        for node in filter(_switches, self.path):
            first, last = (known[operand].low for operand in (node.operands[0], node.operands[-1]))
            taken = {"step": known[node].low > 0, "abs": first > 0, "maximum": first > last}[node.operation]
            changes |= np.diff(np.broadcast_to(taken, points.size).reshape(points.shape))
        return changes


def curve(node: Node, argument: Node, known: dict[Node, Facts], eps: float) -> Curve:
    """`node` depends on the parameters only through `argument`. The program's constants were rounded to `eps`."""
    nodes = ancestors(node, lambda each: each.varies and each is not argument)
    fixed = [each for each in nodes if not each.varies]
    grouped, members = _groups([known[each] for each in (argument, *fixed)])
    path = [each for each in nodes if each.varies and each is not argument]
    f, span = _Function(path, argument, dict(zip(fixed, grouped[1:], strict=True))), grouped[0]
    group, starts, ends = _gaps(f, span)
    count, between, real = len(span.low), group[1:] == group[:-1], starts < ends

    def every(flags: Array, group: Array) -> Array:
        return np.bincount(group, ~flags, count) == 0

    def hull(bounds: Interval, group: Array) -> Interval:
        low, high = np.full(count, inf), np.full(count, -inf)
        np.minimum.at(low, group, bounds.low)
        np.maximum.at(high, group, bounds.high)
        return Interval(low, high)

    rises = falls = smooth = defined = np.ones(count, bool)
    if real.any():
        joints = _joints(f, span, group[real], starts[real], ends[real], eps)
        rises, falls, smooth, defined = (every(a, group[real]) for a in joints)
    cells = _divided(group[1:][between], ends[:-1][between], starts[1:][between], 4 * _PARTS)
    result, slope, bend = f.on(*cells)
    slopes, bends = either(rises | falls, hull(slope, cells[0]), WHOLE), hull(bend, cells[0])
    unsigned = every(result.low >= 0, cells[0]) & (rises | falls)
    convex, concave, defined = rises, falls, defined & every(result.defined, cells[0])
    for level in range(1, _LEVELS + 1):
        group = cells[0]
        up, down = result.is_convex | (bend.low >= 0), result.is_concave | (bend.high <= 0)
        convex, concave = convex & every(bend.high >= 0, group), concave & every(bend.low <= 0, group)
        unsettled = (convex[group] & ~up) | (concave[group] & ~down)
        if level == _LEVELS or not 0 < unsettled.sum() <= _MOST_CELLS / _PARTS:
            break
        cells = _divided(group[unsettled], cells[1][unsettled], cells[2][unsettled], _PARTS)
        result, _, bend = f.on(*cells)
    convex, concave = convex & every(up, group), concave & every(down, group)
    low, high = where(rises, bends.low, -inf), where(falls | (smooth & convex), bends.high, inf)
    bends = Interval(where(convex, np.maximum(low, 0), low), where(concave, np.minimum(high, 0), high))
    slopes, bends = (Interval(each.low[members], each.high[members]) for each in (slopes, bends))
    defined = defined | convex | concave
    return Curve(convex[members], concave[members], defined[members], unsigned[members], slopes, bends)


def _groups(columns: list[Facts]) -> tuple[list[Facts], np.ndarray]:
    """Entries that are alike are treated once. Where too many differ, they share their bounds."""
    columns = coarse(columns)
    shape = np.broadcast_shapes(*(each.low.shape for each in columns))
    columns = [each.map(lambda array: np.broadcast_to(array, shape).ravel()) for each in columns]
    ends = [end for each in columns for end in (each.low, each.high)]
    for told_apart in (ends, ends[2:], []):  # by everything, by the constants alone, or not at all
        members = np.zeros(len(ends[0]), int)
        for end in filter(np.ptp, told_apart):
            members = np.unique(members + 1j * np.nan_to_num(end), return_inverse=True)[1]
        if members.max() < _MOST_GROUPS:
            break
    return [each.by_group(members) for each in columns], members.reshape(shape)


def _switches(node: Node) -> bool:
    return node.operation in ("step", "abs", "maximum")


def _gaps(f: _Function, span: Facts) -> tuple[Array, Array, Array]:
    """In order, each group's two ends, and intervals of a few rounding errors that hold its branch points."""
    groups = np.arange(len(span.low))
    group, low, high = groups[:0], span.low[:0], span.low[:0]
    if any(map(_switches, f.path)):
        f = _Function(f.path[: max(i for i, node in enumerate(f.path) if _switches(node)) + 1], f.argument, f.constants)
        near_zero = np.clip([-_NEAR_ZERO, 0, _NEAR_ZERO], span.low[:, None], span.high[:, None])
        grid = np.column_stack([_grid(span.low, span.high, 64), near_zero])
        group, points = groups, np.sort(np.nan_to_num(grid))
        for _ in range(8):  # each time 9 more of a float's 64 bits
            rows, at = (index[: 4 * _MOST_GROUPS] for index in np.nonzero(f.branches(group, points)))
            group, low, high = group[rows], points[rows, at], points[rows, at + 1]
            if (high - low <= EPS * abs(low) + _NEAR_ZERO).all():
                break
            near, far = np.sort([abs(low), abs(high)], axis=0).view(np.int64)[..., None]
            bits = np.minimum(near + -((near - far) // 512) * np.arange(513), far)
            points = np.sort(where(low < 0, -1, 1)[:, None] * bits.view(float))
    margin = 8 * EPS * abs(low) + _NEAR_ZERO
    low, high = (np.clip(end, span.low[group], span.high[group]) for end in (low - margin, high + margin))
    group, low, high = np.r_[groups, group, groups], np.r_[span.low, low, span.high], np.r_[span.low, high, span.high]
    group, low, high = (array[np.lexsort((high, low, group))] for array in (group, low, high))
    # Gaps that touch are one, but a range of one point keeps its two ends.
    apart = (np.diff(group) > 0) | (low[1:] > high[:-1]) | (span.low == span.high)[group[1:]]
    firsts = np.flatnonzero(np.r_[True, apart])
    return group[firsts], low[firsts], np.maximum.reduceat(high, firsts)


def _joints(f: _Function, span: Facts, group: Array, low: Array, high: Array, eps: float) -> tuple[Array, ...]:
    """For each gap: whether the slope does not fall there, does not rise, does not jump, and whether f is defined."""
    edges = np.clip([2 * low - high, low, high, 2 * high - low], span.low[group], span.high[group])
    result, slope, _ = f.on(np.tile(group, 3), edges[:-1].ravel(), edges[1:].ravel())
    lows, highs, least, most = (a.reshape(3, -1) for a in (result.low, result.high, slope.low, slope.high))
    (before, within, after), spread = highs - lows, (most - least)[0] + (most - least)[2]
    # Unless each constant is one number, these widths are not those of rounding.
    constants = np.array([(each.low[group], each.high[group]) for each in f.constants.values()] or [(0 * low,) * 2])
    sizes = abs(constants[:, 0])
    joined = (np.ptp(constants, axis=1) <= 8 * EPS * sizes).all(axis=0) & np.isfinite(before + after + spread)
    # Two branches that should meet can miss by the rounding of their constants, such as δ and δ²/2 in Huber's loss.
    rounded = where(np.frexp(sizes)[0] * 2**16 % 1, sizes, 0).max(axis=0) * (f.path[-1].operation == "select")
    joined &= within <= 1.5 * (before + after) + 2 * eps * np.minimum(abs(lows[1]), rounded * (1 + abs(low)))
    slack = 2 * eps * np.minimum(abs(least[0]), rounded)
    rises, falls = joined & (most[2] >= least[0] - slack), joined & (least[2] <= most[0] + slack)
    return rises, falls, joined & (abs(most[2] - most[0]) <= 3 * spread + slack), result.defined.reshape(3, -1)[1]


def _grid(low: Array, high: Array, parts: int) -> Array:
    """Evenly spaced near 0, and geometrically far from it."""
    first, last = np.arcsinh(np.clip([low, high], -1e15, 1e15))
    inner = np.sinh(np.linspace(first, last, parts + 1, axis=1))[:, 1:-1]
    return np.column_stack([low, np.clip(inner, low[:, None], high[:, None]), high])


def _divided(group: Array, low: Array, high: Array, parts: int) -> tuple[Array, Array, Array]:
    """Cells that overlap, so that no kink can hide where two meet."""
    points = _grid(low, high, parts + 1)
    return np.repeat(group, parts), points[:, :-2].ravel(), points[:, 2:].ravel()


def _choose(condition: Array, a: Jet, b: Jet) -> Jet:
    return either(condition, a[0], b[0]), either(condition, a[1], b[1])


def _jet(node: Node, known: dict[Node, Facts], jets: dict[Node, Jet]) -> Jet:
    """Bounds on a node's derivatives. They are `_ROUGH` wherever it may not be twice differentiable."""
    a, b, *_ = (known[operand].range for operand in 2 * node.operands)
    u, v, *more = (jets[operand] for operand in 2 * node.operands)
    value = known[node].range
    match node.operation:
        case "add":
            return u[0] + v[0], u[1] + v[1]
        case "multiply":
            cross = u[0] * v[0]
            return u[0] * b + a * v[0], u[1] * b + a * v[1] + cross + cross
        case "given" | "entropy":
            return u
        case "abs":
            return _choose(a.low >= 0, u, _choose(a.high <= 0, (-u[0], -u[1]), _ROUGH))
        case "maximum":
            return _choose(a.low >= b.high, u, _choose(b.low >= a.high, v, _ROUGH))
        case "step":
            return _choose(value.low == value.high, (ZERO, ZERO), _ROUGH)
        case "select":
            return _choose(a.low > 0, more[0], _choose(a.high <= 0, v, _ROUGH))
        case "exp":
            first = second = value
        case "log":
            first, second = a**-1, -(a**-2)
        case "sin":
            first, second = (a + Interval(np.pi / 2, np.pi / 2)).sine(), -value
        case "softplus":
            first = (ONE + (-a).monotone(np.exp)) ** -1
            second = abs(a).monotone(lambda x: np.exp(-x) / (1 + np.exp(-x)) ** 2, (0,), ulps=8)
        case "power":
            k = node.detail
            first = Interval(k, k) * a ** (k - 1)
            second = Interval(k, k) * Interval(k - 1, k - 1) * (ONE if k == 2 else a ** (k - 2))
            first, second = _choose((k < 2) & (abs(a).low == 0), _ROUGH, (first, second))
        case _:
            return _ROUGH
    return first * u[0], first * u[1] + second * u[0] ** 2
