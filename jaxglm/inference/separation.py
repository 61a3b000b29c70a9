"""Separation: a direction along which no row's loss rises and some row's falls for ever.

The unit here is a cell: a row, or for the multinomial family a row and a class that it does not have. A cell's
margin is how far a direction moves its predictor towards the perfect fit. The solver only suggests which cells
to suspect. A linear program then finds the direction, and it is checked against every row.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array, per_row
from jaxglm.design.base import Design
from jaxglm.families import rows
from jaxglm.inference.rank import batches, null_vectors
from jaxglm.objectives.objective import Objective, chain_curvature, predictor

# An offset that takes a class's probability to exactly 0.
_EXCLUDED = -1e30
# What counts as a margin of 0, relative to the terms that were summed for it.
TIE = 1e-9


class Separation(NamedTuple):
    direction: np.ndarray  # flat; separated cells have a margin of at least 1, the others of 0
    tie: float  # the largest margin that may be rounding
    separated: np.ndarray  # rows × cells
    free: np.ndarray  # the parameters that the other cells still determine
    null: np.ndarray  # the directions that they do not, as columns
    margins: Any  # separated cells × those directions, sparse; cells that others imply may be left out


@dataclass(frozen=True)
class Cells:
    """The cells of an unpenalised objective whose parameters have this shape."""

    f: Objective
    shape: tuple[int, ...]
    side: np.ndarray  # for each row, the sign of the predictor that fits it perfectly, or 0

    @property
    def counted(self) -> np.ndarray:
        """Rows × cells: those that the likelihood depends on."""
        f = self.f
        live = np.ones(len(f.y), bool) if f.weights is None else np.asarray(f.weights) > 0
        if f.family.is_multinomial:
            return live[:, None] & (np.asarray(f.y)[:, None] != np.arange(self.shape[1]))
        return live[:, None]

    @property
    def open(self) -> np.ndarray:
        """Those that an infinite predictor would fit best."""
        return self.counted & (self.side != 0)[:, None]

    def margins(self, w: np.ndarray) -> np.ndarray:
        return self.f.design.map(lambda *block: self._margins(w[:, None], *block)[..., 0], self.f.y, self.side)

    def saturated(self, w: np.ndarray, limit: float) -> np.ndarray:
        """The open cells whose slope at w is under `limit`."""
        f = self.f

        def slopes(block: Design, y: Array, weights: Array, offset: Array) -> np.ndarray:
            eta = predictor(block, w.reshape(self.shape), offset)
            return np.asarray(rows.over_rows(rows.cheapest(f.family), f.family, eta, y, weights)[1]).reshape(len(y), -1)

        return self.open & (abs(f.design.map(slopes, f.y, f.weights, f.offset)) <= limit)

    def count(self, cells: np.ndarray) -> int:
        return int(cells.sum())

    def without(self, separated: np.ndarray) -> Objective:
        """The objective in the limit, where the separated cells cost nothing."""
        f = self.f
        if not f.family.is_multinomial:
            return replace(f, weights=~separated[:, 0] * (1.0 if f.weights is None else f.weights))
        offset = 0 if f.offset is None else per_row(f.offset, separated)
        return replace(f, offset=np.where(separated, _EXCLUDED, offset))

    def find(self, suspects: np.ndarray, free: np.ndarray) -> Separation | None:
        """The largest separation that involves only suspected cells, if there is one."""
        still_free, null, margins = self._null_space(suspects, free)
        if not null.size:
            return None
        from jaxglm.inference.separation_lp import widest_direction

        direction = null @ widest_direction(margins)
        found = self.margins(direction)
        separated = suspects & (found > 0.5)
        tie = abs(found[self.counted & ~separated]).max(initial=0)
        if self.count(separated) == 0 or tie > 1e-4:
            return None
        if self.count(separated) < self.count(suspects):
            still_free, null, margins = self._null_space(separated, free)
        return Separation(direction, max(TIE, 1000 * tie), separated, still_free, null, margins)

    def spans(self, cells: np.ndarray, free: np.ndarray) -> bool:
        """Whether these cells alone determine every free parameter."""
        return not null_vectors(self._gram(cells), free)[1].size

    def _null_space(self, excluded: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """The directions that move only excluded cells, the parameters left free, and those cells' margins."""
        tied = self.counted & ~excluded
        gram = self._gram(tied)
        kept, null = null_vectors(gram, free)
        if not null.size:
            return free, null, None
        import scipy.sparse

        lengths = np.sqrt(gram.diagonal())
        null[abs(null) * lengths[:, None] < TIE * (lengths @ abs(null)) * kept[:, None]] = 0
        n_tied = max(1, self.count(tied))
        noise = TIE * (lengths @ abs(null)) / np.sqrt(n_tied)

        def moves(block: Design, y: Array, side: Array, cells: Array, chosen: np.ndarray) -> list[Any]:
            """These cells × the chosen directions, sparse."""
            if not cells.all() and 2 * len(used := np.flatnonzero(cells.any(axis=1))) < len(cells):
                block, y, side, cells = block.take_rows(used), y[used], side[used], cells[used]
            parts = []
            for some in batches(chosen):
                margins = self._margins(null[:, some], block, y, side)[cells]
                parts.append(scipy.sparse.csr_array(margins * (abs(margins) > noise[some])))
            return [scipy.sparse.hstack(parts)]

        def measure(cells: np.ndarray, chosen: np.ndarray) -> Any:
            arrays = self.f.y, self.side, cells
            parts = self.f.design.reduce(partial(moves, chosen=chosen), *arrays, combine=list.__add__)
            return scipy.sparse.vstack(parts, format="csr")

        # Nearly dependent columns look like null directions in a Gram matrix, but move tied cells. A column
        # that is zero in all of those, as a rare level's is, needs no such check.
        real = np.ones(null.shape[1], bool)
        for some in batches(np.flatnonzero(noise > 0)):
            real[some] = abs(measure(tied, some)).sum(axis=0) == 0
        margins = measure(excluded, np.arange(null.shape[1]))
        still_free = free.copy()
        still_free[np.flatnonzero(free & ~kept)[real]] = False
        return still_free, null[:, real], margins[:, real]

    def _margins(self, directions: np.ndarray, block: Design, y: Array, side: Array) -> np.ndarray:
        """Rows × cells × directions."""
        moves = np.asarray(block.dot(directions.reshape(self.shape[0], -1)))
        moves = moves.reshape(len(y), math.prod(self.shape[1:]), directions.shape[1])
        if self.f.family.is_multinomial:
            return moves[np.arange(len(y)), np.asarray(y, int)][:, None] - moves
        return moves * np.where(side < 0, -1, 1)[:, None, None]

    def _gram(self, cells: np.ndarray) -> np.ndarray:
        """The matrix whose quadratic form is the sum of these cells' squared margins."""

        def gram(block: Design, y: Array, cells: np.ndarray) -> np.ndarray:
            if not self.f.family.is_multinomial:
                return np.asarray(block.gram(cells[:, 0].astype(float)))
            contrasts = np.eye(self.shape[1])[np.asarray(y, int)][:, None] - np.eye(self.shape[1])
            return np.asarray(chain_curvature(block, (contrasts * cells[..., None]).mT @ contrasts))

        return self.f.design.reduce(gram, self.f.y, cells)


def can_separate(f: Objective) -> bool:
    return f.family.is_multinomial or f.family.support.open_side is not None or not f.family.is_builtin


def cells_of(f: Objective, shape: tuple[int, ...]) -> Cells:
    y = np.asarray(f.y)
    if f.family.is_multinomial:
        return Cells(f, shape, np.ones(len(y)))
    if f.family.support.open_side is not None:
        return Cells(f, shape, f.family.support.open_side(y))

    def fades(sign: int) -> np.ndarray:
        """Whether a user's loss keeps falling, ever more slowly, far out on this side."""
        near, far = (
            sign * rows.over_rows(rows.cheapest(f.family), f.family, np.full(len(y), sign * t), y, None)[1]
            for t in (1.0, 25.0)
        )
        return (near < 0) & (far < 0) & (far > 1e-6 * near)

    return Cells(f, shape, 1.0 * fades(1) - fades(-1))


def limiting_signs(separation: Separation, null: np.ndarray) -> np.ndarray:
    """What each parameter tends to: ±inf, NaN if the data do not fix its sign, and 0 if it stays finite.

    `null` is the separation's null basis in the coordinates of interest.
    """
    from jaxglm.inference.separation_lp import possible_signs

    rises, falls = possible_signs(separation.margins, null)
    return np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], 0.0)
