"""The interface between the data and everything that is computed from it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, PyTree, equal_slices, even_slices, matmul, namespace, times_weights
from jaxglm.design import devices
from jaxglm.design.passes import Pass, add
from jaxglm.design.threads import WORKERS, in_parallel

T = TypeVar("T")

_WORKING_ENTRIES = 2**21  # the most that a function should hold for one block


def rows_of(row_arrays: Sequence[Array], rows: slice | np.ndarray) -> list[Array]:
    return [None if array is None else array[rows] for array in row_arrays]


def split_rows(rows: slice | np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Rows, which must be in ascending order, as positions within each of the parts between `edges`."""
    index = np.arange(*rows.indices(edges[-1])) if isinstance(rows, slice) else rows
    index = np.flatnonzero(index) if index.dtype == bool else index
    assert len(edges) == 2 or (np.diff(index) >= 0).all()
    parts = np.split(index, np.searchsorted(index, edges[1:-1]))
    return [part - start for part, start in zip(parts, edges, strict=False)]


@functools.lru_cache(maxsize=8)
def symmetric_index(size: int) -> np.ndarray:
    """The place of each entry of a symmetric matrix among those of `np.tril_indices`."""
    high, low = (pick.outer(np.arange(size), np.arange(size)) for pick in (np.maximum, np.minimum))
    return np.asarray(high * (high + 1) // 2 + low)


class Design(ABC):
    """A matrix X of n rows and p columns, however it is stored.

    Callers make passes with `reduce` and `map`, which hand a function one block of rows at a time. A block is a design
    too, ready for arithmetic: `dot` and the methods after it are only ever called on blocks. On NumPy data the function
    runs on the worker threads. On JAX data it is traced, once, so it is a module-level one that serves both.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def take_rows(self, rows: slice | np.ndarray) -> "Design": ...

    @abstractmethod
    def take_columns(self, columns: np.ndarray) -> "Design": ...

    def reduce(
        self,
        function: Callable[..., T],
        /,
        *row_arrays: Array,
        combine: Callable[[T, T], T] = add,
        width: int = 1,
        fuse: bool = False,
        **shared: Any,
    ) -> T:
        """Combine `function(block, *the same rows of each array, **shared)` over all blocks. An array may be None.

        Blocks are combined in a fixed order, so the result does not depend on how threads are scheduled. It is NumPy's
        unless something is traced. `width` and `fuse` are as for a `Pass`.
        """
        return self.run(Pass(function, shared, combine, width, fuse), row_arrays)

    def map(self, function: Callable[..., PyTree], /, *row_arrays: Array, width: int = 1, **shared: Any) -> PyTree:
        """Stack the results of a function that gives one for each row. They stay where the design is."""
        parts = self.run(Pass(function, shared, None, width), row_arrays)
        if len(parts) == 1:
            return parts[0]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        n, p = self.shape
        fitting = max(_WORKING_ENTRIES // max(1, task.width), min(p, 1024), 16)
        most = min(self.block_rows, 1 << fitting.bit_length() - 1)  # row kernels pad to a power of two
        if n <= most:
            with np.errstate(all="ignore"):
                return task(self.block(slice(None)), *row_arrays)
        blocks = even_slices(n, most)

        def run(group: slice) -> PyTree:
            return functools.reduce(task.merge, (task(self.block(b), *rows_of(row_arrays, b)) for b in blocks[group]))

        # Several runs of blocks for each worker, so that a slow core does not hold the others up.
        groups = equal_slices(len(blocks), min(len(blocks), 4 * WORKERS))
        return functools.reduce(task.merge, in_parallel(run, groups))

    def trace(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        """`run`, inside the compiled program of a design of JAX arrays."""
        return task(self, *row_arrays)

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
    def namespace(self) -> Any:
        """The module for arrays with a value for each row: `numpy` or `jax.numpy`."""
        return np if self.on_host else jnp

    @property
    def compiles_each_shape(self) -> bool:
        """Whether another number of rows or columns costs a compilation."""
        return not self.on_host

    @property
    def is_small(self) -> bool:
        """Whether it is a few rows of NumPy's float64, which compiled code can take whole."""
        return False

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

    @property
    def diagonal_block(self) -> np.ndarray | None:
        """A mask of many columns of which no row has two, such as a wide factor's, if there are any."""
        return None

    def centred(self) -> tuple["Design", np.ndarray]:
        """(X − shift, shift), for a shift that keeps a large mean from hiding a column's spread."""
        return self, np.zeros(self.shape[1])

    def shifted(self, shift: np.ndarray) -> "Design":
        """X − shift, for a shift that `centred` gave for other rows of the same data."""
        raise NotImplementedError

    def place(self, array: Array) -> Array:
        """An array with a value for each row, moved to where this design computes."""
        return array

    def padded(self, count: int, most: int) -> int:
        """How many columns or points to take, of `most`, when `count` are needed. A device compiles for each number."""
        return count if self.on_host else most if most <= 1024 else min(most, max(1024, 1 << (count - 1).bit_length()))

    def dot(self, w: Array) -> Array:
        """Xw, for w of shape (p,) or (p, k)."""
        raise NotImplementedError

    def transpose_dot(self, r: Array) -> Array:
        """Xᵀr, for r of shape (n,) or (n, k)."""
        raise NotImplementedError

    def gram(self, h: Array | None) -> Array:
        """Xᵀdiag(h)X as a new dense array, or XᵀX without h. h may be negative; in float32, so may the product be."""
        raise NotImplementedError

    def grams(self, h: Array) -> Array:
        """Xᵀdiag(h[:, j])X for each j, as (m, p, p). For many, they are products of h with pairs of columns."""
        (n, p), m = self.shape, h.shape[1]
        if m <= p:
            return np.array(list(map(self.gram, h.T))) if namespace(h) is np else jax.lax.map(self.gram, h.T)
        x = self.to_array()
        if namespace(h) is np:
            x = np.asfortranarray(x)
            products = np.concatenate([matmul((x[:, : i + 1] * x[:, i, None]).T, h) for i in range(p)])
        else:
            pairs, at_once = jnp.array(np.tril_indices(p)).T, max(1, 16 * devices.block_entries() // max(1, n))
            products = jax.lax.map(lambda ij: matmul(x[:, ij[0]] * x[:, ij[1]], h), pairs, batch_size=at_once)
        return products[symmetric_index(p)].transpose(2, 0, 1)

    def sums(self, h: Array, gram: Array) -> Array:
        """Xᵀh, given Xᵀdiag(h)X."""
        return self.transpose_dot(h)

    def border(self, h: Array | None, block: np.ndarray) -> Array:
        """The columns of `gram(h)` that are outside the `diagonal_block`."""
        raise NotImplementedError

    def squares(self, h: Array) -> Array:
        """The diagonal of `gram(h)`."""
        return matmul(h, self.to_array() ** 2)

    def to_array(self) -> Any:
        """X as a dense array."""
        raise NotImplementedError


# The commonest functions of a block.


def as_array(block: Design) -> Array:
    return block.to_array()


def dot(block: Design, *, w: Array) -> Array:
    return block.dot(w)


def transpose_dot(block: Design, r: Array) -> Array:
    return block.transpose_dot(r)


def gram(block: Design, h: Array | None) -> Array:
    return block.gram(h)


def gram_times(block: Design, h: Array | None, *, v: Array) -> Array:
    """`gram(h)` times v, without forming it. With several predictors, each row's h is a matrix."""
    move = block.dot(v)
    is_matrix = h is not None and h.ndim == 3
    return block.transpose_dot((h * move[:, None]).sum(axis=2) if is_matrix else times_weights(move, h))
