"""The search for a chord that lies below the graph. All it finds are candidates, until their noise is measured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxglm.analysis.landscape import Landscape

SAFETY = 16  # the noise is a typical error, and the search has kept the worst of perhaps a million
SCALES = 4.0 ** -np.arange(10)  # fractions of the radius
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

    @property
    def are_violated(self) -> np.ndarray:
        return self.gaps > SAFETY * self.floors

    def take(self, index: np.ndarray) -> "Chords":
        return Chords(*(array[index] for array in self))


def join(*parts: Chords) -> Chords:
    return Chords(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Search:
    """Evaluates f inside the box from `low` to `high`, and keeps count."""

    landscape: Landscape
    low: np.ndarray
    high: np.ndarray
    advance: Callable[[float], None]
    is_brief: bool = False  # with no zooming and no descent
    evaluated: int = 0
    skipped: int = 0
    chords: int = 0

    @property
    def radius(self) -> np.ndarray:
        return (self.high - self.low) / 2

    def values(self, points: np.ndarray) -> np.ndarray:
        """f along the last axis, with NaN for whatever is not finite."""
        values = self.landscape.values(points.reshape(-1, self.landscape.size)).reshape(points.shape[:-1])
        finite = np.isfinite(values)
        self.evaluated, self.skipped = self.evaluated + values.size, self.skipped + int((~finite).sum())
        self.advance(values.size)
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

    def descend(self, chords: Chords, count: int) -> Chords:
        """Slide and turn the least curved chords, at their own length, towards where f curves down."""
        lengths = self.lengths(chords.ends - chords.starts)
        bend = (SAFETY * chords.floors - chords.gaps) / lengths**2
        chords = chords.take(np.argsort(np.where(lengths > 0, bend, np.inf))[:count])
        arms = self.lengths(chords.ends - chords.starts)[:, None] / 2
        step_sizes = {"slide": arms.copy(), "turn": arms / 2}
        for kind in () if self.is_brief else ("slide", "turn") * _DESCENT_STEPS:
            starts, ends = np.clip(self._moved(chords, kind, step_sizes[kind], arms), self.low, self.high)
            trial = Chords(starts, ends, *self._gaps(*self.values(np.stack([starts, (starts + ends) / 2, ends]))))
            # A chord that a wall has shortened has a smaller gap for that reason alone.
            better = (trial.gaps > chords.gaps) & (self.lengths(ends - starts) > arms[:, 0])
            chords = join(chords, trial).take(np.arange(len(better)) + len(better) * better)
            step_sizes[kind] *= np.where(better, 1.5, 0.4)[:, None]
        return chords

    def _moved(self, chords: Chords, kind: str, step_sizes: np.ndarray, arms: np.ndarray) -> list[np.ndarray]:
        """The ends, after a step up the gradient of the gap. `arms` are their distances from the middle."""

        def step(rise: np.ndarray) -> np.ndarray:
            return np.nan_to_num(step_sizes * rise / self.lengths(rise)[:, None], posinf=0, neginf=0)

        middle, half = (chords.starts + chords.ends) / 2, (chords.ends - chords.starts) / 2
        slopes = self.landscape.gradients(np.concatenate([chords.starts, middle, chords.ends]))
        at_start, at_middle, at_end = np.split(slopes, 3)
        if kind == "slide":
            middle = middle + step((2 * at_middle - at_start - at_end) * self.radius**2)
        else:
            along = np.nansum((at_start - at_end) * half, axis=1, keepdims=True) / arms**2
            half = half + step((at_start - at_end) * self.radius**2 - along * half)
            half = np.nan_to_num(half * arms / self.lengths(half)[:, None])
        return [middle - half, middle + half]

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
