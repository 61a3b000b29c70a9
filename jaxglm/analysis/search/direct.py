"""Searches that compute each distance they look at exactly: a k-d tree, and a scan of all rows."""

from collections.abc import Callable

import numpy as np

from jaxglm.analysis.search.matches import BUDGET, REACH, Matches, kth_smallest, matches_of, places, require_room
from jaxglm.design.entries import Matrix, dense, is_sparse, with_values
from jaxglm.families.rows import even_slices

_CACHED_ENTRIES = 2**16


class Tree:
    """SciPy's k-d tree, for the Minkowski distance of power 1 or 2."""

    batch = 1024

    def __init__(self, points: np.ndarray, power: int) -> None:
        from scipy.spatial import cKDTree

        self.tree, self.power = cKDTree(points, leafsize=32, balanced_tree=False), power

    def nearest(self, queries: np.ndarray, k: int) -> Matches:
        found = self._query(queries, k + 1)
        reach = found.distances[:, k - 1] * REACH
        tied = np.flatnonzero(found.distances[:, -1] <= reach)
        if not len(tied) or k + 1 >= self.tree.n:
            return found
        width = max(k + 1, self.tree.query_ball_point(queries[tied], reach[tied], self.power, return_length=True).max())
        require_room(len(queries), width)
        margin = (0, 0), (0, width - k - 1)
        wide = Matches(np.pad(found.distances, margin, constant_values=np.inf), np.pad(found.indices, margin))
        wide.distances[tied], wide.indices[tied] = self._query(queries[tied], width)
        return wide

    def _query(self, queries: np.ndarray, width: int) -> Matches:
        found = self.tree.query(queries, min(width, self.tree.n), p=self.power)
        return Matches(*(array.reshape(len(queries), -1) for array in found))


class Scan:
    """Every distance, from `tabulate(queries, points)`."""

    def __init__(self, points: Matrix, tabulate: Callable[[Matrix, Matrix], np.ndarray]) -> None:
        self.points, self.tabulate = points, tabulate
        self.batch = min(512, max(1, BUDGET // points.shape[0]))

    def nearest(self, queries: Matrix, k: int) -> Matches:
        table = self.tabulate(queries, self.points)
        last = kth_smallest(table, k)
        query, indices = places(table <= np.maximum(last, last * REACH)[:, None])
        return matches_of(len(table), query, indices, table[query, indices])


def minkowski(queries: Matrix, points: Matrix, power: int) -> np.ndarray:
    """(Σ|q − x|ᵖ)^(1/p) for every pair, with a power of 1 or 2."""
    from scipy.spatial.distance import cdist

    (n, p), metric = points.shape, "cityblock" if power == 1 else "euclidean"
    table, rest = np.empty((queries.shape[0], n)), None
    if is_sparse(points):  # in a column that no query uses, a row is as far from all of them
        used = np.zeros(p, bool)
        used[queries.indices] = True
        rest = with_values(points, abs(points.data) ** power) @ (1.0 - used)
        queries, points = queries[:, used], points[:, used]
    queries = dense(queries)
    for rows in even_slices(n, max(64, _CACHED_ENTRIES // max(1, queries.shape[1]))):
        table[:, rows] = cdist(queries, dense(points[rows]), metric)
    return table if rest is None else (table**power + rest) ** (1 / power)
