"""Searches that compute each distance they look at exactly: a k-d tree, and a scan of all rows."""

from collections.abc import Callable

import numpy as np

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
    """Every distance, from `tabulate(queries, points)`."""

    spare = 32

    def __init__(self, points: Matrix, tabulate: Callable[[Matrix, Matrix], np.ndarray]) -> None:
        self.points, self.tabulate = points, tabulate
        self.batch = min(512, max(1, BUDGET // points.shape[0]))

    def nearest(self, queries: Matrix, count: int) -> Matches:
        table = self.tabulate(queries, self.points)
        distances = taken(table, indices := smallest(table, count))
        return in_order(distances, indices, distances.max(axis=1))


def minkowski(queries: np.ndarray, points: np.ndarray, power: int) -> np.ndarray:
    """(Σ|q − x|ᵖ)^(1/p) for every pair, with a power of 1 or 2."""
    from scipy.spatial.distance import cdist

    table = np.empty((len(queries), len(points)))
    for rows in even_slices(len(points), max(64, CACHED_ENTRIES // 2 // points.shape[1])):
        table[:, rows] = cdist(queries, points[rows], "cityblock" if power == 1 else "euclidean")
    return table
