"""The curvature of an elementwise function of one array, from interval bounds on its derivatives.

The argument's range is cut at every point where a branch changes. Between those, overlapping cells are divided
until each has a sign of ℓ″, or the composition rules settle it. Across them, the value must not jump, and the slope
may jump only one way. A branch point that is missed leaves a cell undecided, so the search for them need not be
complete. Entries of the array that are alike form a group, and all groups are treated at once.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import inf, where

from jaxglm.analysis.proof.graph import Node, ancestors
from jaxglm.analysis.proof.intervals import EPS, ONE, WHOLE, ZERO, Interval, either
from jaxglm.analysis.proof.rules import Facts, coarse, infer
from jaxglm.arrays import Array

_MOST_GROUPS, _MOST_CELLS, _LEVELS, _PARTS = 64, 8192, 6, 16
_NEAR_ZERO = 1e-100  # its square does not underflow
_SWITCHES = ("step", "abs", "maximum")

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


class _Cells(NamedTuple):
    """Parts of the argument's range, each for one group."""

    group: Array
    low: Array
    high: Array

    def take(self, index: Array) -> "_Cells":
        return _Cells(self.group[index], self.low[index], self.high[index])

    def grid(self, parts: int) -> Array:
        """A row of points for each cell: evenly spaced near 0, and geometrically far from it."""
        first, last = np.arcsinh(np.clip([self.low, self.high], -1e15, 1e15))
        inner = np.sinh(np.linspace(first, last, parts + 1, axis=1))[:, 1:-1]
        return np.column_stack([self.low, np.clip(inner, self.low[:, None], self.high[:, None]), self.high])

    def divided(self, parts: int) -> "_Cells":
        """Into cells that overlap, so that no kink can hide where two meet."""
        points = self.grid(parts + 1)
        return _Cells(np.repeat(self.group, parts), points[:, :-2].ravel(), points[:, 2:].ravel())


@dataclass
class _Function:
    path: list[Node]  # from just after the argument to the result
    argument: Node
    constants: dict[Node, Facts]  # an entry for each group
    span: _Cells  # each group's whole range

    def facts(self, cells: _Cells) -> dict[Node, Facts]:
        known = {node: each.map(lambda array: array[cells.group]) for node, each in self.constants.items()}
        known[self.argument] = Facts(cells.low, cells.high, convex=1.0, concave=1.0).settled()
        for node in self.path:
            known[node] = infer(node, [known[operand] for operand in node.operands])
        return known

    def on(self, cells: _Cells) -> tuple[Facts, Interval, Interval]:
        """The facts, slope and second derivative on each cell."""
        known = self.facts(cells)
        jets = dict.fromkeys(self.constants, (ZERO, ZERO)) | {self.argument: (ONE, ZERO)}
        for node in self.path:
            jets[node] = _jet(node, known, jets)
        result = known[self.path[-1]].broadcast(cells.low.shape)
        return result, *_choose(result.defined, jets[self.path[-1]], _ROUGH)

    def every(self, cells: _Cells, flags: Array) -> Array:
        """For each group, whether all its cells have the flag."""
        return np.bincount(cells.group, ~flags, len(self.span.group)) == 0

    def hull(self, cells: _Cells, bounds: Interval) -> Interval:
        """For each group, bounds that hold on all its cells."""
        low, high = np.full(len(self.span.group), inf), np.full(len(self.span.group), -inf)
        np.minimum.at(low, cells.group, bounds.low)
        np.maximum.at(high, cells.group, bounds.high)
        return Interval(low, high)


def curve(node: Node, argument: Node, known: dict[Node, Facts], eps: float) -> Curve:
    """`node` depends on the parameters only through `argument`. The program's constants were rounded to `eps`."""
    f, members = _grouped(node, argument, known)
    gaps = _gaps(f)
    rises, falls, smooth, defined = _joints(f, gaps.take(gaps.low < gaps.high), eps)
    between = _Cells(gaps.group[1:], gaps.high[:-1], gaps.low[1:]).take(np.diff(gaps.group) == 0)
    cells = between.divided(4 * _PARTS)
    result, slope, bend = f.on(cells)
    convex, concave = _curvature(f, cells, result, bend, convex=rises, concave=falls)
    defined = (defined & f.every(cells, result.defined)) | convex | concave
    is_continuous = rises | falls
    unsigned = f.every(cells, result.low >= 0) & is_continuous
    slope, bend = either(is_continuous, f.hull(cells, slope), WHOLE), f.hull(cells, bend)
    # Where the slope jumps, the second derivative has no bound in that direction.
    low, high = where(rises, bend.low, -inf), where(falls | (smooth & convex), bend.high, inf)
    bend = Interval(where(convex, np.maximum(low, 0), low), where(concave, np.minimum(high, 0), high))
    return Curve(convex[members], concave[members], defined[members], unsigned[members], slope[members], bend[members])


def _grouped(node: Node, argument: Node, known: dict[Node, Facts]) -> tuple[_Function, np.ndarray]:
    """The function, and the group of each entry. Where too many entries differ, they share their bounds."""
    nodes = ancestors(node, lambda each: each.varies and each is not argument)
    path = [each for each in nodes if each.varies and each is not argument]
    fixed = [each for each in nodes if not each.varies]
    inputs = coarse([known[each] for each in (argument, *fixed)])
    shape = np.broadcast_shapes(*(each.low.shape for each in inputs))
    inputs = [each.broadcast(shape).map(np.ravel) for each in inputs]
    ends = [end for each in inputs for end in each.range.ends]
    for told_apart in (ends, ends[2:], []):  # by everything, by the constants alone, or not at all
        members = np.zeros(len(ends[0]), int)
        for end in filter(np.ptp, told_apart):
            members = np.unique(members + 1j * np.nan_to_num(end), return_inverse=True)[1]  # numbers each pair
        if members.max() < _MOST_GROUPS:
            break
    x, *constants = (each.by_group(members) for each in inputs)
    span = _Cells(np.arange(len(x.low)), x.low, x.high)
    return _Function(path, argument, dict(zip(fixed, constants, strict=True)), span), members.reshape(shape)


def _curvature(
    f: _Function, cells: _Cells, result: Facts, bend: Interval, *, convex: Array, concave: Array
) -> tuple[Array, Array]:
    """Which of the groups that may be convex, or concave, are so on every cell. Cells in doubt are divided."""
    for level in range(1, _LEVELS + 1):
        up, down = result.is_convex | (bend.low >= 0), result.is_concave | (bend.high <= 0)
        convex, concave = convex & f.every(cells, bend.high >= 0), concave & f.every(cells, bend.low <= 0)
        in_doubt = (convex[cells.group] & ~up) | (concave[cells.group] & ~down)
        if level == _LEVELS or not 0 < in_doubt.sum() <= _MOST_CELLS / _PARTS:
            break
        cells = cells.take(in_doubt).divided(_PARTS)
        result, _, bend = f.on(cells)
    return convex & f.every(cells, up), concave & f.every(cells, down)


def _gaps(f: _Function) -> _Cells:
    """In order, each group's two ends, and cells of a few rounding errors that hold its branch points."""
    span, (group, low, high) = f.span, _branch_points(f)
    margin = 8 * EPS * abs(low) + _NEAR_ZERO
    low, high = np.clip([low - margin, high + margin], span.low[group], span.high[group])
    group = np.r_[span.group, group, span.group]
    low, high = np.r_[span.low, low, span.high], np.r_[span.low, high, span.high]
    group, low, high = _Cells(group, low, high).take(np.lexsort((high, low, group)))
    # Gaps that touch are one, but a range of one point keeps its two ends.
    apart = (np.diff(group) > 0) | (low[1:] > high[:-1]) | (span.low == span.high)[group[1:]]
    firsts = np.flatnonzero(np.r_[True, apart])
    return _Cells(group[firsts], low[firsts], np.maximum.reduceat(high, firsts))


def _branch_points(f: _Function) -> _Cells:
    """Neighbouring floats between which a branch changes."""
    switches = [node for node in f.path if node.operation in _SWITCHES]
    if not switches:
        return f.span.take(slice(0))
    f = replace(f, path=f.path[: f.path.index(switches[-1]) + 1])
    near_zero = np.clip([-_NEAR_ZERO, 0, _NEAR_ZERO], f.span.low[:, None], f.span.high[:, None])
    group, points = f.span.group, np.sort(np.nan_to_num(np.column_stack([f.span.grid(64), near_zero])))
    for _ in range(8):  # each time 9 more of a float's 64 bits
        known = f.facts(_Cells(np.repeat(group, points.shape[1]), points.ravel(), points.ravel()))
        taken = [np.broadcast_to(_branch(node, known), points.size).reshape(points.shape) for node in switches]
        rows, at = np.argwhere(np.diff(taken).any(axis=0))[: 4 * _MOST_GROUPS].T
        group, low, high = group[rows], points[rows, at], points[rows, at + 1]
        if (high - low <= EPS * abs(low) + _NEAR_ZERO).all():
            break
        # Floats of one sign are in the order of their bits, so these steps cross as many floats each.
        near, far = np.sort([abs(low), abs(high)], axis=0).view(np.int64)[..., None]
        bits = np.minimum(near + -((near - far) // 512) * np.arange(513), far)
        points = np.sort(where(low < 0, -1, 1)[:, None] * bits.view(float))
    return _Cells(group, low, high)


def _branch(switch: Node, known: dict[Node, Facts]) -> Array:
    """Which way it goes, where the facts are those of single points."""
    if switch.operation == "maximum":
        return known[switch.operands[0]].low > known[switch.operands[1]].low
    return known[switch if switch.operation == "step" else switch.operands[0]].low > 0


def _joints(f: _Function, gaps: _Cells, eps: float) -> list[Array]:
    """For each group: whether the slope does not fall in any gap, does not rise, does not jump; and if f is defined.

    Each gap is compared with a cell as wide before it, and one after it.
    """
    group, low, high = gaps
    if not len(group):
        return [np.ones(len(f.span.group), bool)] * 4
    edges = np.clip([2 * low - high, low, high, 2 * high - low], f.span.low[group], f.span.high[group])
    result, slope, _ = f.on(_Cells(np.tile(group, 3), edges[:-1].ravel(), edges[1:].ravel()))
    before, within, after = np.arange(3 * len(group)).reshape(3, -1)
    change, spread = result.range.width, slope[before].width + slope[after].width

    # Unless each constant is one number, these widths are not those of rounding.
    constants = [each.range[group] for each in f.constants.values()]
    is_exact = np.all([each.width <= 8 * EPS * abs(each.low) for each in constants], axis=0)
    # Two branches that should meet can miss by the rounding of their constants, such as δ and δ²/2 in Huber's loss.
    rounded = np.zeros(len(group))
    for each in constants if f.path[-1].operation == "select" else ():
        has_many_digits = np.frexp(each.low)[0] * 2**16 % 1 != 0
        rounded = np.maximum(rounded, where(has_many_digits, abs(each.low), 0))
    value_slack = 2 * eps * np.minimum(abs(result.low[within]), rounded * (1 + abs(low)))
    slope_slack = 2 * eps * np.minimum(abs(slope.low[before]), rounded)

    around = change[before] + change[after]
    meet = is_exact & np.isfinite(around + spread) & (change[within] <= 1.5 * around + value_slack)
    rises = meet & (slope.high[after] >= slope.low[before] - slope_slack)
    falls = meet & (slope.low[after] <= slope.high[before] + slope_slack)
    smooth = meet & (abs(slope.high[after] - slope.high[before]) <= 3 * spread + slope_slack)
    return [f.every(gaps, flags) for flags in (rises, falls, smooth, result.defined[within])]


def _choose(condition: Array, a: Jet, b: Jet) -> Jet:
    return either(condition, a[0], b[0]), either(condition, a[1], b[1])


def _jet(node: Node, known: dict[Node, Facts], jets: dict[Node, Jet]) -> Jet:
    """Bounds on a node's derivatives. They are `_ROUGH` wherever it may not be twice differentiable."""
    a, b = known[node.operands[0]].range, known[node.operands[-1]].range
    u, v, value = jets[node.operands[0]], jets[node.operands[-1]], known[node].range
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
            return _choose(a.low > 0, v, _choose(a.high <= 0, jets[node.operands[1]], _ROUGH))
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
