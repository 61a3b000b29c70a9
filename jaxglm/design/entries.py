"""A design's entries, for the methods that need more of X than its products."""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, namespace
from jaxglm.design import devices
from jaxglm.design.base import Design, as_array
from jaxglm.design.dense import Dense
from jaxglm.design.sparse import Sparse, sparse_design

Matrix: TypeAlias = Any  # a NumPy or JAX array, or a SciPy CSR array


class SparseRows(NamedTuple):
    """A CSR array as plain arrays, which a model can store."""

    values: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray
    n_columns: int


def entries(design: Design) -> Matrix:
    """X in float64, where it is: sparse if it was given so, else dense. It may share memory with the caller's X."""
    if isinstance(design, Sparse):
        return design.matrix
    if isinstance(design, Dense) and design.shift is None and (design.on_host or devices.is_traced(design)):
        return design.block(slice(None)).values
    return design.map(as_array)


def picked(design: Design, rows: np.ndarray) -> Matrix:
    """A few rows, in this order, on the host. Some designs only give rows in their own order."""
    return jax.device_get(entries(design.take_rows(np.sort(rows))))[rows.argsort().argsort()]


def design_of(matrix: Matrix) -> Design:
    return sparse_design(matrix) if is_sparse(matrix) else Dense(matrix)


def is_sparse(matrix: Matrix) -> bool:
    return isinstance(matrix, scipy.sparse.sparray)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def in_form_of(model: Matrix, matrix: Matrix) -> Matrix:
    """`matrix`, sparse if `model` is and dense if not."""
    return scipy.sparse.csr_array(matrix) if is_sparse(model) else dense(matrix)


def stored_values(matrix: Matrix) -> np.ndarray:
    return matrix.data if is_sparse(matrix) else matrix


def with_values(matrix: Matrix, values: np.ndarray) -> Matrix:
    """`matrix` with other `stored_values`."""
    if not is_sparse(matrix):
        return values
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def squared_norms(matrix: Matrix) -> np.ndarray:
    if is_sparse(matrix):
        return with_values(matrix, matrix.data**2).sum(axis=1)
    return np.einsum("ij,ij->i", matrix, matrix) if namespace(matrix) is np else (matrix**2).sum(axis=1)


def row_hashes(matrix: Matrix, seed: int = 0) -> np.ndarray:
    """64 random-looking bits for each row. They depend on its values alone, not on its place or storage."""
    values = stored_values(matrix)
    bits = values.view(np.uint64) * (values != 0)  # −0.0 is 0.0
    multipliers = np.random.default_rng(seed).integers(2**64, size=matrix.shape[1], dtype=np.uint64) | np.uint64(1)
    for _ in range(2):  # each step is invertible and leaves 0 at 0
        bits ^= bits >> np.uint64(32)
        bits *= multipliers[matrix.indices] if is_sparse(matrix) else multipliers
    return with_values(matrix, bits).sum(axis=1)


def copied(design: Design) -> Array:
    """X as a new dense array, where it is."""
    if not design.on_host:
        return design.map(as_array)
    copy = np.empty(design.shape)
    design.reduce(lambda block, rows: np.copyto(rows, block.to_array()), copy)
    return copy


def kept(design: Design) -> Array | SparseRows:
    """A copy for a model to hold, which no later change to the caller's X reaches."""
    if not isinstance(design, Sparse):
        return copied(design)
    matrix = design.matrix
    return SparseRows(matrix.data.copy(), matrix.indices.copy(), matrix.indptr.copy(), matrix.shape[1])


def restored(rows: Array | SparseRows) -> Matrix:
    """The matrix that was `kept`."""
    if not isinstance(rows, SparseRows):
        return rows
    return scipy.sparse.csr_array(rows[:3], (len(rows.row_starts) - 1, rows.n_columns))
