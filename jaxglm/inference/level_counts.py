"""The separation that a tally shows before any fitting: a level whose rows all have the same extreme response."""

from typing import NamedTuple

import numpy as np

from jaxglm.design.base import Design, dot
from jaxglm.design.table import indicator_columns
from jaxglm.inference.separation import TIE, Cells, Separation
from jaxglm.objectives.objective import Objective

# With these, a mean reaches the edge of its range only at an infinite predictor.
_OPEN_LINKS = {True: ("logit", "probit", "cloglog"), False: ("log",)}
_RAREST_SAMPLED = 1000  # a sample says too little about a level with fewer rows


class LevelCounts(NamedTuple):
    """For each column of the design. Only those that stand for a level are counted."""

    is_level: np.ndarray
    rows: np.ndarray
    sides: np.ndarray  # ±1 where all of the rows are fitted best by a predictor of ±inf, else 0

    @property
    def empty(self) -> np.ndarray:
        return self.is_level & (self.rows == 0)

    @property
    def suit_a_sample(self) -> bool:
        """Evenly spaced rows of a sorted panel can miss most levels, and a table of few numbers is quick to read."""
        rarest = self.rows[self.is_level & ~self.empty].min(initial=np.inf)
        return bool(rarest >= _RAREST_SAMPLED and (~self.is_level).sum() > 10)


def level_counts_of(f: Objective) -> LevelCounts | None:
    """None unless the design keeps its levels as codes, which makes counting cheap."""
    is_level = indicator_columns(f.design)
    if is_level is None:
        return None
    open_side = f.family.support.open_side if f.family.link in _OPEN_LINKS[f.family.is_binomial] else None

    def count(block: Design, y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        live = np.ones(len(y)) if weights is None else 1.0 * (weights > 0)
        rows = block.transpose_dot(live)
        sides = 0 * live if open_side is None else live * open_side(y)
        return rows, block.transpose_dot(sides) if sides.any() else 0 * rows

    rows, signed = f.design.reduce(count, f.y, f.weights)
    return LevelCounts(is_level, rows, np.sign(signed) * (is_level & (abs(signed) == rows)))


def separated_cells(cells: Cells, sides: np.ndarray) -> np.ndarray:
    return cells.counted & (cells.f.design.map(dot, w=sides) != 0)[:, None]


def plain_separation(cells: Cells, sides: np.ndarray, separated: np.ndarray, free: np.ndarray) -> Separation | None:
    """The separation by these levels alone, provided that the other rows determine every other free column.

    Each level needs a row that is in none of the others, which fixes the sign of its coefficient.
    """
    import scipy.sparse

    columns = np.flatnonzero(sides)
    few = cells.f.design.take_rows(np.flatnonzero(separated))
    if not few.reduce(lambda block: block.transpose_dot(1.0 * (block.dot(abs(sides)) == 1)))[columns].all():
        return None
    null = np.zeros((len(sides), len(columns)))
    null[columns, np.arange(len(columns))] = 1
    margins = scipy.sparse.diags_array(sides[columns], format="csr")
    return Separation(sides, TIE, separated, free & (sides == 0), null, margins)
