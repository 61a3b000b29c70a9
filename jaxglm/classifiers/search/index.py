"""What every kind of search does: find a fixed number of near rows, and say how far all the others must be."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxglm.arrays import Array, even_slices, namespace
from jaxglm.design.entries import Matrix, dense, in_form_of, is_sparse, squared_norms
from jaxglm.design.threads import WORKERS

BUDGET = 2**22  # the most numbers in any one working array of a thread
CACHED_ENTRIES = 2**17  # so many stay in a core's own cache


class Matches(NamedTuple):
    """Queries × candidates, nearest first."""

    distances: Array
    indices: Array
    beyond: Array  # for each query: no other row is nearer than this
    labels: Array = None


def in_order(distances: Array, indices: Array, beyond: Array) -> Matches:
    order = distances.argsort(axis=1)
    return Matches(taken(distances, order), taken(indices, order), beyond)


def ranked(queries: Matrix, points: Matrix, indices: np.ndarray, beyond: np.ndarray, power: int) -> Matches:
    """The candidates with their exact distances. `beyond` is a distance to that power. Any padding comes last."""
    query, row = np.arange(len(indices)).repeat(indices.shape[1]), np.minimum(indices.ravel(), points.shape[0] - 1)
    per_pair = 1 + points.size // points.shape[0] + queries.size // queries.shape[0]  # `size` counts what is stored
    parts = even_slices(len(query), 1 + 4 * CACHED_ENTRIES // per_pair)
    sums = np.concatenate([powers(points[row[part]] - queries[query[part]], power) for part in parts])
    distances = np.where(row == indices.ravel(), sums, np.inf).reshape(indices.shape) ** (1 / power)
    return in_order(distances, row.reshape(indices.shape), np.maximum(beyond, 0) ** (1 / power))


def powers(rows: Matrix, power: int) -> np.ndarray:
    """Σ|x|ᵖ for each row, with a power of 1 or 2."""
    return squared_norms(rows) if power == 2 else abs(rows).sum(axis=1)


class Index(ABC):
    batch: int  # how many queries to search at a time
    spare = 2  # how many candidates beyond k to try first
    workers = WORKERS  # how many batches to search at a time

    @abstractmethod
    def nearest(self, queries: Matrix, count: int) -> Matches: ...

    def batch_of(self, queries: Matrix, rows: np.ndarray) -> Matrix:
        """These queries, where the search needs them, and perhaps some padding after them."""
        return jax.device_get(queries[rows])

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
    lengths = xp.sqrt(squared_norms(rows))[:, None]
    if xp is not np or not ((lengths > 1e-100) & (lengths < 1e100)).all():  # the squares may have left float64's range
        largest = dense(abs(rows).max(axis=1)).reshape(-1, 1)
        rows = in_form_of(rows, rows / (largest + (largest == 0)))
        lengths = xp.sqrt(squared_norms(rows))[:, None]
    empty = 1.0 * (lengths == 0)
    if is_sparse(rows):
        return scipy.sparse.hstack([rows / (lengths + empty), scipy.sparse.csr_array(empty)], format="csr")
    units = xp.hstack([rows, empty])
    units /= lengths + empty
    return units
