"""A design in compressed sparse rows. SciPy multiplies NumPy data; gathers and segment sums multiply JAX data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, PyTree, even_slices, namespace, per_row
from jaxglm.design import compiled
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.passes import Pass
from jaxglm.errors import InputError

_BLOCK_ENTRIES = 2**21  # each block returns a dense Xᵀr, so small ones cost more than they save
# With more of its entries stored than this, BLAS on dense slices of X beats a sparse product.
_DENSE_ENOUGH = 0.05
_LARGE_MEAN = 10  # times the range


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sparse(Design):
    """The three arrays of SciPy's CSR format, without duplicates. Build one with `sparse_design`."""

    values: Array
    columns: Array
    row_starts: Array
    n_columns: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_starts) - 1, self.n_columns

    @property
    def on_host(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @property
    def block_rows(self) -> int:
        n, p = self.shape
        if not self.on_host:
            return max(1, n)
        return min(65536, max(1024, n * max(_BLOCK_ENTRIES, 8 * p) // max(1, len(self.values))))

    @property
    def gram_cost(self) -> float:
        n, p = self.shape
        stored = max(1, len(self.values))
        return 1 + min(3 * stored / n, n * p * (1 + p / 50) / stored) + p**2 / stored

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.values.dtype).eps)

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        """X in float64. It may share memory with the caller's matrix, so it must not be changed."""
        return self._wrap(scipy.sparse.csr_array(self.shape), np.asarray(self.values, np.float64))

    @cached_property
    def _transposed(self) -> scipy.sparse.csc_array:
        return self._wrap(scipy.sparse.csc_array(self.shape[::-1]), self.matrix.data)

    def _wrap(self, empty: Any, values: np.ndarray) -> Any:
        # SciPy's constructors copy a slice of a larger array, which every block is.
        empty.data, empty.indices, empty.indptr = values, np.asarray(self.columns), np.asarray(self.row_starts)
        return empty

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        return super().run(task, row_arrays) if self.on_host else compiled.launch(self, task, row_arrays)

    @cached_property
    def _blocks(self) -> dict[tuple[int, int], "Sparse"]:
        return {}

    def block(self, rows: slice) -> "Sparse":
        start, stop, _ = rows.indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        if (start, stop) not in self._blocks:  # a matrix-free solver asks for the same ones hundreds of times
            starts = self.row_starts[start : stop + 1]
            entries = slice(starts[0], starts[-1])
            block = Sparse(self.values[entries], self.columns[entries], starts - starts[0], self.n_columns)
            self._blocks[start, stop] = block
        return self._blocks[start, stop]

    def take_rows(self, rows: slice | np.ndarray) -> "Sparse":
        return self._like(self.matrix[rows])

    def take_columns(self, columns: np.ndarray) -> "Sparse":
        return self._like(self.matrix[:, columns])

    def _like(self, matrix: scipy.sparse.csr_array) -> "Sparse":
        return Sparse(matrix.data.astype(self.values.dtype, copy=False), matrix.indices, matrix.indptr, matrix.shape[1])

    def centred(self) -> tuple[Design, np.ndarray]:
        """Only a column without zeros can have a mean far beyond its spread, and shifting it fills nothing in."""
        n, p = self.shape
        first_row = self.columns[: self.row_starts[1]]
        sample = self.matrix[:: 1 + n // 128][:, first_row].toarray()
        middle = np.median(sample, axis=0)
        far = abs(middle) > _LARGE_MEAN * np.ptp(sample, axis=0)
        shift = np.zeros(p)
        if not far.any():
            return self, shift
        shift[first_row[far]] = middle[far]
        shift[np.bincount(self.columns, minlength=p) < n] = 0
        return replace(self, values=self.values - shift[self.columns]), shift

    def dot(self, w: Array) -> Array:
        if namespace(self.values, w) is np:
            return self.matrix @ w
        terms = per_row(self.values, w) * jnp.asarray(w)[self.columns]
        return jax.ops.segment_sum(terms, self._rows(), self.shape[0], indices_are_sorted=True)

    def transpose_dot(self, r: Array) -> Array:
        if namespace(self.values, r) is np:
            return self._transposed @ r
        terms = per_row(self.values, r) * jnp.asarray(r)[self._rows()]
        return jax.ops.segment_sum(terms, self.columns, self.n_columns)

    def gram(self, h: Array | None) -> Array:
        n, p = self.shape
        if namespace(self.values, h) is not np:

            def column(index: Array) -> Array:
                x = self.dot(jax.nn.one_hot(index, p, dtype=self.values.dtype))
                return self.transpose_dot(x if h is None else h * x)

            return jax.lax.map(column, jnp.arange(p))
        if len(self.values) > _DENSE_ENOUGH * n * p:
            slices = even_slices(n, max(256, _BLOCK_ENTRIES // 4 // p))
            return sum(Dense(self.matrix[rows].toarray()).gram(None if h is None else h[rows]) for rows in slices)
        values = self.matrix.data if h is None else self.matrix.data * np.repeat(h, np.diff(self.row_starts))
        return (self._transposed.tocsr() @ replace(self, values=values).matrix).toarray()

    def squares(self, h: Array) -> Array:
        return replace(self, values=self.values.astype(h.dtype) ** 2).transpose_dot(h)

    def to_array(self) -> Array:
        if self.on_host:
            return self.matrix.toarray()
        return jnp.zeros(self.shape, self.values.dtype).at[self._rows(), self.columns].set(self.values)

    def _rows(self) -> Array:
        """The row of each stored entry."""
        return jnp.repeat(jnp.arange(self.shape[0]), jnp.diff(self.row_starts), total_repeat_length=len(self.values))


def sparse_design(X: Any) -> Sparse:
    """Any SciPy sparse matrix as a design. A sorted CSR matrix of floats is not copied, and none is changed.

    >>> sparse_design(scipy.sparse.eye_array(2)).dot(np.array([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    if X.dtype.kind not in "biuf":
        raise InputError(f"X has dtype {X.dtype}. Convert it to real numbers, in units that you choose.")
    if X.ndim != 2:
        raise InputError(f"X has shape {X.shape}, but must be rows × columns. Reshape it first.")
    matrix = (X if X.dtype in (np.float32, np.float64) else X.astype(np.float64)).tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    stored = matrix.indptr[-1]
    return Sparse(matrix.data[:stored], matrix.indices[:stored], matrix.indptr, matrix.shape[1])
