"""Searches that compute each distance they look at exactly: a k-d tree, and a scan of all rows."""

import numpy as np

from jaxglm.analysis.pairs import PairFunction, tabulate
from jaxglm.arrays import even_slices
from jaxglm.classifiers.search.index import BUDGET, CACHED_ENTRIES, Index, Matches, in_order, smallest, taken
from jaxglm.design.entries import Matrix

# Beyond these, a tree costs more to build or to descend than it can save.
_MOST_TREE_COLUMNS, _FEWEST_TREE_ROWS = 24, 4096


class Tree(Index):
    """SciPy's k-d tree, for the Minkowski distance of power 1 or 2."""

    batch, spare = 1024, 1

    def __init__(self, points: np.ndarray, power: int) -> None:
        from scipy.spatial import cKDTree

        self.tree, self.power = cKDTree(points, leafsize=32, balanced_tree=False), power

    def nearest(self, queries: np.ndarray, count: int) -> Matches:
        distances, indices = self.tree.query(queries, count, p=self.power)
        indices[indices == self.tree.n] = 0  # where a distance overflows
        return Matches(distances, indices, distances[:, -1])


def tree_prunes(points: np.ndarray, power: int) -> bool:
    """Whether a tree beats looking at every row: it does while the rows far outnumber the 2ᵈ corners of a cell.

    d counts the directions in which the rows spread further than from one to the next.
    """
    n, p = points.shape
    most = max(4, np.log2(n) * (0.55 if power == 1 else 0.42))  # the Euclidean screen is the quicker one
    if p <= most or p > _MOST_TREE_COLUMNS or n < _FEWEST_TREE_ROWS:
        return p <= most
    sample = points[:: n // 256]
    with np.errstate(all="ignore"):
        spreads = np.linalg.svdvals(np.nan_to_num(sample - sample[0]))
        spacing = np.exp(((np.log(spreads).cumsum() - np.log(n)) / np.arange(1, p + 1)).max())
        return bool((np.minimum(spreads / spacing, 1) ** power).sum() <= most)


class Scan(Index):
    """Every distance, by a user's function or by one of SciPy's metrics."""

    spare = 32

    def __init__(self, points: Matrix, metric: str | PairFunction) -> None:
        self.points, self.metric = points, metric
        self.batch = min(512, max(1, BUDGET // points.shape[0]))

    def nearest(self, queries: Matrix, count: int) -> Matches:
        table = self._table(queries)
        indices = smallest(table, count)
        distances = taken(table, indices)
        return in_order(distances, indices, distances.max(axis=1))

    def _table(self, queries: Matrix) -> np.ndarray:
        if callable(self.metric):
            return tabulate(self.metric, queries, self.points, "metric")
        from scipy.spatial.distance import cdist

        n, p = self.points.shape
        table = np.empty((len(queries), n))
        for rows in even_slices(n, max(64, CACHED_ENTRIES // 2 // p)):
            table[:, rows] = cdist(queries, self.points[rows], self.metric)
        return table
