"""Separation: a direction along which no row's loss rises and some row's falls for ever.

The unit here is a cell: one predictor of one row. A cell's margin is how far a direction moves that predictor towards
the perfect fit, or for a multinomial row, below that of the row's own class. The solver only suggests which cells
to suspect. A linear program then finds the direction, and it is checked against every row.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array, even_slices, matmul, namespace, times_weights
from jaxglm.design.passes import larger
from jaxglm.families import rows
from jaxglm.families.base import CLASSES, ORDERED_CLASSES
from jaxglm.inference.rank import null_vectors
from jaxglm.objectives.layout import moves_along, with_offset
from jaxglm.objectives.objective import Objective, chain_curvature

# An offset that takes a probability to exactly 0 or 1.
_INFINITE = 1e30
# What counts as a margin of 0, relative to the terms that were summed for it.
TIE = 1e-9
_DIRECTIONS_AT_ONCE = 16


class Separation(NamedTuple):
    direction: np.ndarray  # flat; separated cells have a margin of at least 1, the others of 0
    tie: float  # the largest margin that may be rounding
    separated: np.ndarray  # rows × cells
    free: np.ndarray  # the parameters that the other cells still determine
    null: np.ndarray  # the directions that they do not, as columns
    # Separated cells × those directions, relative to their margins along `direction`. It is sparse, and cells that
    # others imply may be left out.
    margins: Any


@dataclass(frozen=True)
class Cells:
    """The cells of an unpenalised objective whose parameters have this shape. Masks stay where its rows are.

    For a family with named predictors, y must hold each cell's side, since its responses do not tell.
    """

    f: Objective
    shape: tuple[int, ...]

    @property
    def per_row(self) -> int:
        return getattr(self.f.design, "n_predictors", math.prod(self.shape[1:]))

    @property
    def counted(self) -> Array:
        """Rows × cells: those that the likelihood depends on."""
        return self._masks[0]

    @property
    def open(self) -> Array:
        """Those that an infinite predictor would fit best."""
        return self._masks[1]

    @cached_property
    def _masks(self) -> tuple[Array, Array]:
        return self.f.map(_counted_and_open, per_row=self.per_row, width=self.per_row)

    def margins(self, w: np.ndarray) -> Array:
        return self.f.map(_margins, directions=w.reshape(-1, 1), width=self.per_row)[..., 0]

    def saturated(self, w: np.ndarray, limit: float) -> Array:
        """The open cells whose slope at w is under `limit`."""
        return self.f.map(_saturated, w=w.reshape(self.shape), limit=float(limit), width=self.per_row)

    def without(self, separated: np.ndarray) -> Objective:
        """The objective in the limit, where the separated cells no longer pull on the parameters."""
        f = self.f
        if _is_gaussian(f):
            return replace(f, offset=(0 if f.offset is None else f.offset) - _INFINITE * separated[:, 0])
        if not f.family.is_vector:
            return replace(f, weights=times_weights(~separated[:, 0], f.weights))
        return replace(f, offset=f.map(_limiting_offset, separated, width=self.per_row))

    def find(self, suspects: np.ndarray, free: np.ndarray) -> Separation | None:
        """The largest separation that involves only suspected cells, if there is one."""
        still_free, null, margins = self._null_space(suspects, free)
        if not null.size:
            return None
        from jaxglm.inference.separation_lp import widest_direction

        direction = null @ widest_direction(margins)
        found = self.margins(direction)
        separated = suspects & (found > 0.5)
        tie = float(namespace(found).where(self.counted & ~separated, abs(found), 0).max())
        if not separated.any() or tie > 1e-4:
            return None
        if (suspects & ~separated).any():
            still_free, null, margins = self._null_space(separated, free)
        heights = np.maximum(margins @ direction[free & ~still_free], 0.5)
        margins = margins.multiply(1 / heights[:, None])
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
        lengths = np.sqrt(gram.diagonal())
        is_rounding = abs(null) * lengths[:, None] < TIE * (lengths @ abs(null))
        null[is_rounding & kept[:, None]] = 0
        noise = TIE * (lengths @ abs(null)) / np.sqrt(max(1, int(tied.sum())))  # in one cell's margin
        # Nearly dependent columns look like null directions in a Gram matrix, but move tied cells. A column
        # that is zero in all of those, as a rare level's is, needs no such check.
        real, doubtful = np.ones(null.shape[1], bool), noise > 0
        if doubtful.any():
            real[doubtful] = self._largest_margins(tied, null[:, doubtful], noise[doubtful]) == 0
        still_free = free.copy()
        still_free[np.flatnonzero(free & ~kept)[real]] = False
        return still_free, null[:, real], self._cone(excluded, null[:, real], noise[real]) if real.any() else None

    def _cone(self, cells: Array, directions: np.ndarray, noise: np.ndarray) -> Any:
        """These cells × the directions, sparse and without repeats."""
        import scipy.sparse

        used = namespace(cells).flatnonzero(cells.any(axis=1))
        few, cells = replace(self, f=self.f.take_rows(used)), cells[used]
        row, cell = few._distinct(cells, directions, noise)
        f, chosen, parts = few.f.take_rows(row), cells[row] & np.eye(self.per_row, dtype=bool)[cell], []
        width = self.per_row * directions.shape[1]
        for some in even_slices(directions.shape[1], _DIRECTIONS_AT_ONCE):
            margins = f.map(_clear_margins, chosen, directions=directions[:, some], noise=noise[some], width=width)
            parts.append(scipy.sparse.coo_array(np.asarray(margins.sum(axis=1))))
        return scipy.sparse.hstack(parts, format="csr")

    def _distinct(self, cells: Array, directions: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of cells whose margins are multiples of each other, only the smallest: each one's row, and place in it."""
        xp, scale = namespace(cells), self._largest_margins(cells, directions, noise)
        scale = np.where(scale > 0, scale, 1)
        mix, width = np.random.default_rng(0).uniform(1, 2, len(scale)), self.per_row * len(scale)
        keys, sizes = self.f.map(_keys, cells, directions=directions / scale, noise=noise / scale, mix=mix, width=width)
        order = xp.lexsort((sizes.ravel(), keys.ravel()))
        firsts = order[xp.flatnonzero(xp.diff(keys.ravel()[order], prepend=-np.inf) > 1e-13)]
        return np.divmod(np.sort(np.asarray(firsts)), self.per_row)

    def _largest_margins(self, cells: Array, directions: np.ndarray, noise: np.ndarray) -> np.ndarray:
        width = self.per_row * directions.shape[1]
        return self.f.reduce(_largest_margins, cells, directions=directions, noise=noise, combine=larger, width=width)

    def _gram(self, cells: Array) -> np.ndarray:
        """The matrix whose quadratic form is the sum of these cells' squared margins."""
        return self.f.reduce(_gram, cells, width=self.per_row**2)


# Functions of a block of rows.


def open_sides(f: Objective, per_row: int = 1) -> Array:
    """For each cell, the sign of the predictor that fits it perfectly, or 0."""
    xp, support = f.design.namespace, f.family.support
    if f.family.predictors:
        return f.y
    if support is CLASSES:
        return -1.0 * (f.y == 0 if f.y.ndim == 2 else ~_own_class(f, per_row))
    if support is ORDERED_CLASSES:  # the cuts above and below the row's level
        return 1.0 * (f.y[:, None] == np.arange(per_row)) - (f.y[:, None] == np.arange(per_row) + 1)
    if support.open_side is not None:
        return support.open_side(f.y)[:, None]

    def fades(sign: int) -> Array:
        """Whether a user's loss keeps falling, ever more slowly, far out on this side."""
        near, far, beyond = (
            sign * rows.over_rows(rows.cheapest(f.family), f.family, xp.full(len(f.y), sign * t), f.y, None)[1]
            for t in (1.0, 25.0, 100.0)
        )
        return (near < 0) & (far < 0) & (far > 1e-6 * near) & ~(beyond > 0)

    return (1.0 * fades(1) - fades(-1))[:, None]


def _is_gaussian(f: Objective) -> bool:
    """Under its log link, responses of both signs can together send a mean to 0, where they still cost y²/2."""
    return f.family.name == "gaussian"


def _own_class(f: Objective, n_classes: int) -> Array:
    """Of soft labels, the one with the largest share. Others with any share are tied to it."""
    return (f.y if f.y.ndim == 1 else f.y.argmax(axis=1))[:, None] == np.arange(n_classes)


def _counted_and_open(f: Objective, *, per_row: int) -> tuple[Array, Array]:
    is_open, support = open_sides(f, per_row) != 0, f.family.support
    counted = ~_own_class(f, per_row) if support is CLASSES else is_open | (support is not ORDERED_CLASSES)
    counted = counted if f.weights is None else counted & (f.weights > 0)[:, None]
    return counted, counted & is_open


def _limiting_offset(f: Objective, separated: Array) -> Array:
    sides = open_sides(f, separated.shape[1])
    return f.design.namespace.where(separated, sides * _INFINITE, with_offset(f.design, 0 * sides, f.offset))


def _saturated(f: Objective, *, w: Array, limit: Array) -> Array:
    slopes = f.row_terms(rows.cheapest(f.family), w)[1]
    slopes = slopes if slopes.ndim == 2 else slopes[:, None]
    counted, is_open = _counted_and_open(f, per_row=slopes.shape[1])
    saturated = is_open & (abs(slopes) <= limit)
    if _is_gaussian(f):
        mean = f.design.namespace.exp(f.predictor(w))
        saturated |= counted & ((mean**2 <= limit) & (mean < 1e-3 * abs(f.y)))[:, None]
    return saturated


def _margins(f: Objective, *, directions: Array) -> Array:
    """Rows × cells × directions."""
    moves, xp = moves_along(f.design, directions), f.design.namespace
    if f.family.support is CLASSES:
        return xp.take_along_axis(moves, _own_class(f, moves.shape[1]).argmax(axis=1)[:, None, None], axis=1) - moves
    return moves * xp.where((open_sides(f, moves.shape[1]) < 0) | _is_gaussian(f), -1, 1)[..., None]


def _clear_margins(f: Objective, cells: Array, *, directions: Array, noise: Array) -> Array:
    """0 for other cells, and where a margin may be rounding."""
    margins = _margins(f, directions=directions)
    return f.design.namespace.where(cells[..., None] & (abs(margins) > noise), margins, 0)


def _largest_margins(f: Objective, cells: Array, **along: Array) -> Array:
    return abs(_clear_margins(f, cells, **along)).max(axis=(0, 1), initial=0)


def _keys(f: Objective, cells: Array, *, mix: Array, **along: Array) -> tuple[Array, Array]:
    """A number that only positive multiples of a cell share with it, and its size."""
    margins = _clear_margins(f, cells, **along)
    sizes = abs(margins).max(axis=2)
    return matmul(f.design.namespace.cbrt(margins / (sizes + (sizes == 0))[..., None]), mix), sizes


def _gram(f: Objective, cells: Array) -> Array:
    cells = cells.astype(float)
    if f.family.support is not CLASSES:
        return f.design.gram(cells[..., None] * np.eye(cells.shape[1]) if f.family.is_vector else cells[:, 0])
    own = _own_class(f, cells.shape[1])
    links = own[:, :, None] * cells[:, None] + cells[:, :, None] * own[:, None]
    return chain_curvature(f.design, links.sum(axis=2)[..., None] * np.eye(cells.shape[1]) - links)


def can_separate(f: Objective) -> bool:
    """Whether the responses show which predictors could go to infinity, and to which side."""
    family = f.family
    return not family.predictors and (
        family.has_classes or family.support.open_side is not None or not family.is_builtin
    )


def limiting_signs(separation: Separation, null: np.ndarray) -> np.ndarray:
    """What each parameter tends to: ±inf, NaN if the data do not fix its sign, and 0 if it stays finite.

    `null` is the separation's null basis in the coordinates of interest.
    """
    from jaxglm.inference.separation_lp import possible_signs

    rises, falls = possible_signs(separation.margins, null)
    return np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], 0.0)
