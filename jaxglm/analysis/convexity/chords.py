"""The search for a chord that lies below the graph. All it finds are candidates, until their noise is measured."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxglm.analysis.landscape import Landscape

_NODES = 33  # on each line
_ZOOMS = 4  # each onto 4 of the 32 cells
_DESCENT_STEPS = 30
_LINE_ENTRIES = 2**21  # coordinates held at a time
# Every chord between two nodes that are a power of two apart: its first, middle and last node.
_TRIPLES = np.array([(i, i + half, i + 2 * half) for half in (1, 2, 4, 8, 16) for i in range(_NODES - 2 * half)]).T


class Chords(NamedTuple):
    starts: np.ndarray  # (chords, parameters)
    ends: np.ndarray
    gaps: np.ndarray  # f(middle) − (f(start) + f(end))/2, which is positive only if f is not convex
    floors: np.ndarray  # the least that rounding could add to a gap

    def take(self, index: np.ndarray) -> "Chords":
        return Chords(*(array[index] for array in self))


def join(*parts: Chords) -> Chords:
    return Chords(*map(np.concatenate, zip(*parts, strict=True)))


class Search:
    """Evaluates f inside the box from `low` to `high`, and keeps count."""

    def __init__(
        self,
        landscape: Landscape,
        low: np.ndarray,
        high: np.ndarray,
        advance: Callable[[float], None],
        *,
        is_brief: bool = False,
    ) -> None:
        self.landscape, self.low, self.high, self._advance = landscape, low, high, advance
        self.radius = (high - low) / 2
        self.evaluated = self.skipped = self.chords = 0
        self.is_brief = is_brief  # with no zooming and no descent

    def values(self, points: np.ndarray) -> np.ndarray:
        """f along the last axis, with NaN for whatever is not finite."""
        values = self.landscape.values(points.reshape(-1, self.landscape.size)).reshape(points.shape[:-1])
        finite = np.isfinite(values)
        self.evaluated, self.skipped = self.evaluated + values.size, self.skipped + int((~finite).sum())
        self._advance(values.size)
        return np.where(finite, values, np.nan)

    def lengths(self, vectors: np.ndarray) -> np.ndarray:
        """As fractions of the box's radius."""
        return np.linalg.norm(vectors / np.where(self.radius > 0, self.radius, 1), axis=-1)

    def through(self, points: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the lines point ± vector, shortened to stay in the box."""
        walls = np.stack([self.low - points, self.high - points]) / np.where(vectors == 0, np.nan, vectors)
        back = np.fmax.reduce(walls.min(axis=0), axis=-1, initial=-1, keepdims=True)
        forth = np.fmin.reduce(walls.max(axis=0), axis=-1, initial=1, keepdims=True)
        return points + back * vectors, points + forth * vectors

    def scan(self, starts: np.ndarray, ends: np.ndarray) -> Chords:
        """The worst chord on each line, and on each of a few ever shorter parts of it."""
        found, size = [], max(1, _LINE_ENTRIES // (_NODES * self.landscape.size))
        for first in range(0, len(starts), size):
            line = starts[first : first + size], ends[first : first + size]
            for _ in range(1 if self.is_brief else 1 + _ZOOMS):
                nodes = np.linspace(*line, _NODES, axis=1)
                values, lines = self.values(nodes), np.arange(len(nodes))
                gaps, floors = self._gaps(*(values[:, node] for node in _TRIPLES))
                worst = (gaps - floors).argmax(axis=1)
                start, _, end = _TRIPLES[:, worst]
                found.append(Chords(nodes[lines, start], nodes[lines, end], gaps[lines, worst], floors[lines, worst]))
                centre = _most_suspicious(values)
                line = nodes[lines, centre - 2], nodes[lines, centre + 2]
        return join(*found)

    def measure(self, starts: np.ndarray, ends: np.ndarray) -> Chords:
        return Chords(starts, ends, *self._gaps(*self.values(np.stack([starts, (starts + ends) / 2, ends]))))

    def descend(self, chords: Chords, count: int) -> Chords:
        """Slide and turn the least curved chords, at their own length, towards where f curves down."""
        lengths = self.lengths(chords.ends - chords.starts)
        bend = (16 * chords.floors - chords.gaps) / lengths**2
        chords = chords.take(np.argsort(np.where(lengths > 0, bend, np.inf))[:count])
        lengths = self.lengths(chords.ends - chords.starts)[:, None] / 2
        # Sliding and turning take turns, as each needs a step size of its own.
        reach = np.stack([lengths, lengths / 2])
        for step in range(0 if self.is_brief else 2 * _DESCENT_STEPS):
            middle, half, turning = (chords.starts + chords.ends) / 2, (chords.ends - chords.starts) / 2, step % 2
            slopes = self.landscape.gradients(np.concatenate([chords.starts, middle, chords.ends]))
            at_start, at_middle, at_end = np.split(slopes, 3)
            rise = (at_start - at_end if turning else 2 * at_middle - at_start - at_end) * self.radius**2
            if turning:
                along = np.nansum(rise * half / self.radius**2, axis=1, keepdims=True) / lengths**2
                rise = rise - along * half
            move = np.nan_to_num(reach[turning] * rise / self.lengths(rise)[:, None], posinf=0, neginf=0)
            if turning:
                half = np.nan_to_num((half + move) * lengths / self.lengths(half + move)[:, None])
            else:
                middle = middle + move
            trial = self.measure(*np.clip([middle - half, middle + half], self.low, self.high))
            # A chord that a wall has shortened has a smaller gap for that reason alone.
            better = (trial.gaps > chords.gaps) & (self.lengths(trial.ends - trial.starts) > lengths[:, 0])
            chords = join(chords, trial).take(np.arange(len(better)) + len(better) * better)
            reach[turning] *= np.where(better, 1.5, 0.4)[:, None]
        return chords

    def _gaps(self, start: np.ndarray, middle: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gaps = middle - start / 2 - end / 2
        valid = np.isfinite(gaps)
        self.chords += int(valid.sum())
        floors = self.landscape.eps * abs(np.stack([start, middle, end])).max(axis=0)
        return np.where(valid, gaps, -np.inf), np.where(valid, floors, 0)


def _most_suspicious(values: np.ndarray) -> np.ndarray:
    """For each line, the node to look closer at: on even lines the least curved, on odd ones the least smooth.

    The second finds a dent that is too shallow, at this spacing, to outweigh the curvature around it.
    """
    suspicion = -np.diff(values, 2, axis=1)[:, 1:-1]
    suspicion[1::2] = abs(np.diff(values[1::2], 4, axis=1))
    return 2 + np.where(np.isfinite(suspicion), suspicion, -np.inf).argmax(axis=1)
