"""The interface between the data and everything that is computed from it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxglm.arrays import Array, PyTree, even_slices, namespace
from jaxglm.design.threads import WORKERS, in_parallel

T = TypeVar("T")


def add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x + y, a, b)


def rows_of(row_arrays: Sequence[Array], rows: slice | np.ndarray) -> list[Array]:
    return [None if array is None else array[rows] for array in row_arrays]


def split_rows(rows: slice | np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Rows, which must be in ascending order, as positions within each of the parts between `edges`."""
    index = np.arange(*rows.indices(edges[-1])) if isinstance(rows, slice) else rows
    index = np.flatnonzero(index) if index.dtype == bool else index
    assert len(edges) == 2 or (np.diff(index) >= 0).all()
    parts = np.split(index, np.searchsorted(index, edges[1:-1]))
    return [part - start for part, start in zip(parts, edges, strict=False)]


class Design(ABC):
    """A matrix X of n rows and p columns, however it is stored.

    Callers use `reduce`, `map`, `take_rows` and `take_columns`. The first two hand a function one block of
    rows at a time. A block is a design too, ready for arithmetic: `dot`, `transpose_dot`, `gram`,
    `combine_rows` and `to_array` are only ever called on blocks.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def take_rows(self, rows: slice | np.ndarray) -> "Design": ...

    @abstractmethod
    def take_columns(self, columns: np.ndarray) -> "Design": ...

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        """Combine `function(block, *the same rows of each array)` over all blocks. An array may be None.

        Blocks are combined in a fixed order, so the result does not depend on how threads are scheduled.
        Pass a `jax.tree_util.Partial` to say that the function can be traced, and the loop may be compiled.
        """
        if self.shape[0] <= self.block_rows:
            with np.errstate(all="ignore"):
                return function(self.block(slice(None)), *row_arrays)
        blocks = even_slices(self.shape[0], self.block_rows)

        def run(group: slice) -> T:
            return functools.reduce(combine, (function(self.block(b), *rows_of(row_arrays, b)) for b in blocks[group]))

        # Several runs of blocks for each worker, so that a slow core does not hold the others up.
        groups = even_slices(len(blocks), -(-len(blocks) // (4 * WORKERS)))
        return functools.reduce(combine, in_parallel(run, groups))

    def map(self, function: Callable[..., PyTree], *row_arrays: Array) -> PyTree:
        """Stack `function(block, *the same rows of each array)`, which gives one result for each row."""
        parts = self.reduce(lambda *block: [function(*block)], *row_arrays, combine=list.__add__)
        if len(parts) == 1:
            return parts[0]
        return jax.tree.map(lambda *leaves: namespace(*leaves).concatenate(leaves), *parts)

    def block(self, rows: slice) -> "Design":
        return self.take_rows(rows)

    @property
    def block_rows(self) -> int:
        """The most rows in a block."""
        return 65536

    @property
    def on_host(self) -> bool:
        """Whether blocks compute in NumPy, as opposed to JAX."""
        return True

    @property
    def is_sharded(self) -> bool:
        """Whether the rows are tied to their devices."""
        return False

    @property
    def gram_cost(self) -> float:
        """Roughly how many passes of `dot` and `transpose_dot` a pass of `gram` is worth."""
        return 1 + self.shape[1] / 50

    @property
    def rounding(self) -> float:
        """The relative precision to which the entries were stored."""
        return float(np.finfo(np.float64).eps)

    def centred(self) -> tuple["Design", np.ndarray]:
        """(X − shift, shift), for a shift that keeps a large mean from hiding a column's spread."""
        return self, np.zeros(self.shape[1])

    def shifted(self, shift: np.ndarray) -> "Design":
        """X − shift, for a shift that `centred` gave for other rows of the same data."""
        raise NotImplementedError

    def place(self, array: Array) -> Array:
        """An array with a value for each row, moved to where this design computes."""
        return array

    def dot(self, w: Array) -> Array:
        """Xw, for w of shape (p,) or (p, k)."""
        raise NotImplementedError

    def transpose_dot(self, r: Array) -> Array:
        """Xᵀr, for r of shape (n,) or (n, k)."""
        raise NotImplementedError

    def gram(self, h: Array | None) -> Array:
        """Xᵀdiag(h)X as a new dense array, or XᵀX without h. Entries of h may be negative."""
        raise NotImplementedError

    def combine_rows(self, amounts: Any) -> np.ndarray:
        """amounts·X as a dense array, for a SciPy sparse matrix with a column for each row of X."""
        return amounts @ np.asarray(self.to_array())

    def to_array(self) -> Any:
        """X as a dense array."""
        raise NotImplementedError
