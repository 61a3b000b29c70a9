"""A design of numeric columns beside categorical terms, which stay as codes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array, per_row
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.dummies import Dummies
from jaxglm.design.streamed import Streamed
from jaxglm.design.views import WithIntercept

# Work on cells is repeated for each block of rows, so it pays only while they are fewer than a block's rows.
_MOST_CELLS = 40_000
_FEWEST_STACKED = 20_000  # rows that repay SciPy's overhead
_SMALLEST_BLOCK = 256  # of columns that are worth eliminating
_WIDEST_GRAM = 2**14  # beyond this, passes make only vectors


class Coded(NamedTuple):
    """At most one entry in each row. No two of these share a column."""

    columns: np.ndarray  # the entry's column for each cell, or the design's width where there is none
    values: np.ndarray | None = None  # the entry for each row, or None for 1


@dataclass(frozen=True, eq=False)
class Table(Design):
    """Rows with the same levels share a cell. Sums go to the cells first, and from there to the columns."""

    numbers: Dense
    positions: np.ndarray  # the column that each of `numbers` is
    coded: tuple[Coded, ...]
    width: int
    cells: np.ndarray | None = None  # each row's cell; None if every row is its own
    dummies: Dummies | None = None  # `coded` again, in a block for which that is faster

    @property
    def shape(self) -> tuple[int, int]:
        return self.numbers.shape[0], self.width

    @property
    def block_rows(self) -> int:
        # Each block visits every cell and makes a whole Gram matrix, which should not cost more than its rows do.
        rows = self.numbers.block_rows
        by_width = self.width**2 // 2 if self.width < _WIDEST_GRAM else 2 * self.width
        return max(rows if self.cells is None else 8 * min(self._n_cells, rows), rows, by_width)

    @property
    def gram_cost(self) -> float:
        pairs = len(self.coded) / 6 if self.cells is None else 0
        return max(0.5, pairs) + len(self.positions) / 30

    @property
    def rounding(self) -> float:
        return self.numbers.rounding

    @cached_property
    def diagonal_block(self) -> np.ndarray | None:
        if self.width < _SMALLEST_BLOCK or not self.coded:
            return None
        masks = (np.bincount(columns, minlength=self.width + 1)[:-1] > 0 for columns, _ in self.coded)
        widest = max(masks, key=np.count_nonzero)
        return widest if widest.sum() >= _SMALLEST_BLOCK else None

    def take_rows(self, rows: slice | np.ndarray) -> "Table":
        cells = None if self.cells is None else self.cells[rows]
        chosen: slice | np.ndarray = rows if cells is None else slice(None)
        if cells is not None and len(cells) < self._n_cells:
            chosen, cells = cells, None
        coded = tuple(Coded(columns[chosen], None if v is None else v[rows]) for columns, v in self.coded)
        return Table(self.numbers.take_rows(rows), self.positions, coded, self.width, cells)

    def take_columns(self, columns: np.ndarray) -> "Table":
        moved = np.full(self.width + 1, len(columns))
        moved[:-1][columns] = np.arange(len(columns))
        kept = np.flatnonzero(moved[self.positions] < len(columns))
        coded = tuple(Coded(moved[part.columns], part.values) for part in self.coded)
        coded = tuple(part for part in coded if part.columns.min(initial=len(columns)) < len(columns)) or coded[:1]
        return Table(self.numbers.take_columns(kept), moved[self.positions[kept]], coded, len(columns), self.cells)

    def block(self, rows: slice) -> "Table":
        block = self.take_rows(rows)
        dummies = None if self._stacked is None else Dummies(self._stacked[rows], self.width + 1)
        return replace(block, numbers=self.numbers.block(rows), dummies=dummies)

    @cached_property
    def _stacked(self) -> np.ndarray | None:
        is_large = self.cells is None and self.shape[0] >= _FEWEST_STACKED
        if not (is_large and len(self.coded) > 2 and self._has_only_indicators):
            return None
        return np.stack([columns for columns, _ in self.coded], axis=1, dtype=np.int32, casting="unsafe")

    def centred(self) -> tuple[Design, np.ndarray]:
        shift = np.zeros(self.width)
        shift[self.positions] = self.numbers.centred()[1]
        return (self.shifted(shift) if shift.any() else self), shift

    def shifted(self, shift: np.ndarray) -> "Table":
        return replace(self, numbers=self.numbers.shifted(shift[self.positions]))

    def dot(self, w: Array) -> Array:
        w = np.concatenate([w, np.zeros((1, *w.shape[1:]))])
        product = self.numbers.dot(w[self.positions])
        if self.dummies is not None:
            return product + self.dummies.dot(w)
        if indicators := [w.take(columns, axis=0) for columns, values in self.coded if values is None]:
            product += self.to_rows(sum(indicators[1:], indicators[0]))
        for columns, values in self.coded:
            if values is not None:
                product += self.to_rows(w.take(columns, axis=0)) * per_row(values, product)
        return product

    def transpose_dot(self, r: Array) -> Array:
        if r.ndim == 2:
            return np.column_stack([self.transpose_dot(column) for column in r.T])
        product = self._coded_transpose_dot(r)
        product[self.positions] = self.numbers.transpose_dot(r)
        return product

    def gram(self, h: Array | None) -> Array:
        h = np.ones(self.shape[0]) if h is None else h
        gram = self._coded_gram(h.astype(np.float64, copy=False))[:-1, :-1]
        for position, column in zip(self.positions, self.numbers.values.T, strict=True):
            gram[position] = gram[:, position] = self._coded_transpose_dot(h * column)
        gram[np.ix_(self.positions, self.positions)] = self.numbers.gram(h)
        return gram

    def _coded_gram(self, h: np.ndarray) -> np.ndarray:
        size, plain = self.width + 1, self._to_cells(h)
        if self.dummies is not None and size**2 < len(h):
            return self.dummies.between_factors(h) + np.diag(self.dummies.transpose_dot(h))

        def weights(a: Coded, b: Coded) -> np.ndarray:
            if a.values is None and b.values is None:
                return plain
            return self._to_cells(h * (1 if a.values is None else a.values) * (1 if b.values is None else b.values))

        # Transposing a wide matrix costs more than adding every entry a second time.
        gram, both_halves = np.zeros((size, size)), self._n_cells < size**2
        for a, b in (itertools.permutations if both_halves else itertools.combinations)(self.coded, 2):
            np.add.at(gram.ravel(), a.columns * size + b.columns, weights(a, b))
        if not both_halves:
            gram += gram.T
        np.fill_diagonal(gram, sum(np.bincount(a.columns, weights(a, a), size) for a in self.coded))
        return gram

    def sums(self, h: Array, gram: Array) -> Array:
        if not self._has_only_indicators:
            return self.transpose_dot(h)
        sums = gram.diagonal().copy()  # an indicator is its own square
        sums[self.positions] = self.numbers.transpose_dot(h)
        return sums

    def border(self, h: Array | None, block: np.ndarray) -> Array:
        h, outside = np.ones(self.shape[0]) if h is None else h, np.append(~block, True)
        others = self.take_columns(np.flatnonzero(~block))
        border = np.zeros((self.width + 1, others.width + 1))
        for part in (part for part in self.coded if not outside[part.columns].all()):
            rows, weights = self.to_rows(part.columns), h if part.values is None else h * part.values
            for position, column in zip(others.positions, others.numbers.values.T, strict=True):
                border[:, position] += np.bincount(rows, weights * column, len(border))
            for columns, values in others.coded:
                amounts = self._to_cells(weights if values is None else weights * values)
                np.add.at(border.ravel(), part.columns * border.shape[1] + columns, amounts)
        border[np.flatnonzero(~block), :-1] = others.gram(h)
        return border[:-1, :-1]

    def squares(self, h: Array) -> Array:
        coded = tuple(Coded(columns, None if values is None else values**2) for columns, values in self.coded)
        return replace(self, numbers=Dense(self.numbers.to_array() ** 2), coded=coded).transpose_dot(h)

    @property
    def matrix(self) -> Any:
        """X as a SciPy CSR array."""
        import scipy.sparse

        n, numbers = self.shape[0], self.numbers.to_array()
        values = np.column_stack([numbers, *(np.ones(n) if v is None else v for _, v in self.coded)])
        columns = [np.broadcast_to(self.positions, numbers.shape), *(self.to_rows(c) for c, _ in self.coded)]
        starts = np.arange(n + 1) * values.shape[1]
        padded = scipy.sparse.csr_array((values.ravel(), np.column_stack(columns).ravel(), starts), (n, self.width + 1))
        return padded[:, :-1]

    def to_array(self) -> np.ndarray:
        array, rows = np.zeros((self.shape[0], self.width + 1), order="F"), np.arange(self.shape[0])
        array[:, self.positions] = self.numbers.to_array()
        for columns, values in self.coded:
            array[rows, self.to_rows(columns)] = 1 if values is None else values
        return array[:, :-1]

    @property
    def _has_only_indicators(self) -> bool:
        return all(values is None for _, values in self.coded)

    @property
    def _n_cells(self) -> int:
        return len(self.coded[0].columns)

    def to_rows(self, by_cell: np.ndarray) -> np.ndarray:
        return by_cell if self.cells is None else by_cell.take(self.cells, axis=0)

    def _to_cells(self, by_row: np.ndarray) -> np.ndarray:
        return by_row if self.cells is None else np.bincount(self.cells, by_row, self._n_cells)

    def _coded_transpose_dot(self, r: np.ndarray) -> np.ndarray:
        if self.dummies is not None:
            return self.dummies.transpose_dot(r)[:-1]
        product, plain = np.zeros(self.width + 1), self._to_cells(r)
        for columns, values in self.coded:
            product += np.bincount(columns, plain if values is None else self._to_cells(r * values), len(product))
        return product[:-1]


def indicator_columns(design: Design) -> np.ndarray | None:
    """Which columns mark a level with 1 and are otherwise 0, or None for a design without codes."""
    if isinstance(design, WithIntercept):
        inner = indicator_columns(design.inner)
        return None if inner is None else np.append(False, inner)
    if isinstance(design, Streamed):
        return indicator_columns(design.example)
    if not isinstance(design, Table):
        return None
    marks = np.ones(design.width + 1, bool)
    marks[design.positions] = False
    for columns, values in design.coded:
        if values is not None:
            marks[columns] = False
    return marks[:-1]


def shared_cells(codes: Sequence[np.ndarray], counts: Sequence[int]) -> tuple[np.ndarray | None, list[np.ndarray]]:
    """Each row's cell and each factor's code for each cell, or None and the same codes if few rows share one."""
    n = len(codes[0])
    if len(codes) == 1 or n < 4096:
        return None, list(codes)
    cells, size = codes[0].astype(np.intp), counts[0]
    for more, count in zip(codes[1:], counts[1:], strict=True):
        if size * count > 2 * n or size > _MOST_CELLS:
            cells, size = _renumbered(cells, size)
        if size > _MOST_CELLS or size * count > 8 * n:
            return None, list(codes)
        cells *= count
        cells += more
        size *= count
    cells, size = _renumbered(cells, size)
    if size > min(_MOST_CELLS, n // 2):
        return None, list(codes)
    example = np.empty(size, np.intp)
    example[cells] = np.arange(n)
    return cells, [factor[example] for factor in codes]


def _renumbered(codes: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """The codes without gaps, and how many there are."""
    present = np.zeros(size, bool)
    present[codes] = True
    used = np.flatnonzero(present)
    numbers = np.empty(size, np.intp)
    numbers[used] = np.arange(len(used))
    return numbers.take(codes), len(used)
