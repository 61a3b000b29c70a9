"""A design's entries, for the methods that need more of X than its products."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.sparse import Sparse, sparse_design

Matrix: TypeAlias = Any  # a NumPy array, or a SciPy CSR array


class SparseRows(NamedTuple):
    """A CSR array as plain arrays, which a model can store."""

    values: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray
    n_columns: int


def on_host(design: Design) -> Design:
    """The design with blocks that compute in NumPy."""
    return design if design.on_host else Dense(np.asarray(design.to_array()))


def entries(design: Design) -> Matrix:
    """X in float64: sparse if it was given so, else dense. It may share memory with the caller's X."""
    if isinstance(design, Sparse):
        return design.matrix
    if isinstance(design, Dense) and design.shift is None:
        return np.asarray(design.values, np.float64)
    return design.map(lambda block: block.to_array())


def design_of(matrix: Matrix) -> Design:
    return sparse_design(matrix) if is_sparse(matrix) else Dense(matrix)


def is_sparse(matrix: Matrix) -> bool:
    return not isinstance(matrix, np.ndarray)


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
    return np.einsum("ij,ij->i", matrix, matrix)


def row_hashes(matrix: Matrix, seed: int = 0) -> np.ndarray:
    """64 random-looking bits for each row. They depend on its values alone, not on its place or storage."""
    bits = (stored_values(matrix) + 0.0).view(np.uint64)  # adding zero turns −0.0 into 0.0
    multipliers = np.random.default_rng(seed).integers(2**64, size=matrix.shape[1], dtype=np.uint64) | np.uint64(1)
    for _ in range(2):  # each step is invertible and leaves 0 at 0
        bits ^= bits >> np.uint64(32)
        bits *= multipliers[matrix.indices] if is_sparse(matrix) else multipliers
    return with_values(matrix, bits).sum(axis=1)


def kept(matrix: Matrix) -> np.ndarray | SparseRows:
    """A read-only copy for a model to hold, which no later change to the caller's X reaches."""
    if is_sparse(matrix):
        return SparseRows(matrix.data.copy(), matrix.indices.copy(), matrix.indptr.copy(), matrix.shape[1])
    copy = np.empty(matrix.shape)
    Dense(matrix).reduce(lambda block, rows: np.copyto(rows, block.to_array()), copy)
    copy.flags.writeable = False
    return copy


def restored(rows: np.ndarray | SparseRows) -> Matrix:
    """The matrix that was `kept`."""
    if isinstance(rows, np.ndarray):
        return rows
    return scipy.sparse.csr_array(rows[:3], (len(rows.row_starts) - 1, rows.n_columns))
