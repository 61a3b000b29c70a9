"""What every kind of search does: find a fixed number of near rows, and say how far all the others must be."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, namespace
from jaxglm.design.entries import Matrix, dense, is_sparse, squared_norms

BUDGET = 2**22  # the most numbers in any one working array of a thread


class Matches(NamedTuple):
    """Queries × candidates, nearest first."""

    distances: Array
    indices: Array
    beyond: Array  # for each query: no other row is nearer than this
    labels: Array = None


def in_order(distances: Array, indices: Array, beyond: Array, *labels: Array) -> Matches:
    order = distances.argsort(axis=1)
    return Matches(taken(distances, order), taken(indices, order), beyond, *(taken(each, order) for each in labels))


class Index(ABC):
    batch: int  # how many queries to search at a time
    spare = 2  # how many candidates beyond k to try first

    @abstractmethod
    def nearest(self, queries: Matrix, count: int) -> Matches: ...

    def suited_to(self, count: int, attempt: int) -> "Index":
        """The search to use for so many candidates, after so many attempts that left a doubt."""
        return self


def smallest(table: Array, count: int) -> Array:
    """Where each row has its `count` smallest entries. They lie in the `count` groups with the smallest least ones."""
    (m, n), xp = table.shape, namespace(table)
    fold = min(128, math.isqrt(n // count))
    if fold < 8:
        return _partitioned(table, count) if xp is np else jax.lax.top_k(-table, count)[1]
    size = n // fold
    groups = smallest(table[:, : size * fold].reshape(m, fold, size).min(axis=1), count)
    members = (groups[:, :, None] + size * xp.arange(fold)).reshape(m, -1)
    members = xp.hstack([members, xp.broadcast_to(xp.arange(size * fold, n), (m, n % fold))])
    return taken(members, smallest(taken(table, members), count))


def _partitioned(table: np.ndarray, count: int) -> np.ndarray:
    """Without ties, finding the values first is three times as quick as `argpartition`."""
    rows, columns = np.divmod(np.flatnonzero(table <= np.partition(table, count - 1)[:, [count - 1]]), table.shape[1])
    if np.array_equal(rows, np.arange(len(table)).repeat(count)):
        return columns.reshape(-1, count)
    return np.argpartition(table, count - 1)[:, :count]


def taken(table: Array, columns: Array) -> Array:
    """These entries of each row."""
    rows = np.arange(len(table))[:, None]
    if namespace(table) is np and table.flags.forc:  # twice as quick
        down, across = (step // table.itemsize for step in table.strides)
        return table.ravel("K").take(rows * down + columns * across)
    return table[rows, columns]


def shrinkage(p: int, dtype: type) -> float:
    """With both norms times this, ‖q‖² + ‖x‖² − 2q·x stays below ‖q − x‖² however it cancels."""
    return 1 - (p + 8) * float(np.finfo(dtype).eps)


def directions(rows: Matrix) -> Matrix:
    """Unit vectors, between which ½‖u − v‖² is 1 − cos. Rows of zeros get an axis of their own."""
    xp = namespace(rows)
    largest = dense(abs(rows).max(axis=1)).reshape(-1, 1)
    empty = 1.0 * (largest == 0)
    rows = rows / (largest + empty)  # or the squares could overflow
    rows = rows.tocsr() if is_sparse(rows) else rows
    rows = rows / (xp.sqrt(squared_norms(rows))[:, None] + empty)
    if is_sparse(rows):
        return scipy.sparse.hstack([rows, scipy.sparse.csr_array(empty)], format="csr")
    return xp.hstack([rows, empty])
