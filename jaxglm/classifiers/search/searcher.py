"""Choose a search for the metric and the data, and run it over batches of queries."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse

from jaxglm.analysis.pairs import PairFunction, tabulator
from jaxglm.arrays import even_slices
from jaxglm.classifiers.search.direct import Scan, Tree, minkowski, tree_prunes
from jaxglm.classifiers.search.matches import BUDGET, Crowded, Index, Matches
from jaxglm.classifiers.search.screens import DenseScreen, SparseScreen
from jaxglm.design.entries import Matrix, in_form_of, is_sparse, row_hashes, squared_norms
from jaxglm.design.threads import WORKERS, in_parallel
from jaxglm.errors import InputError
from jaxglm.progress import progress

METRICS = ("euclidean", "manhattan", "cosine")

_SMALLEST_BATCH = 128  # worth a thread of its own
_PARALLEL = 1e-28  # a cosine distance below this is the rounding of two rows that point the same way
_OVERFLOW = "The distances overflow float64. Divide the columns by their spread first."


class Searcher:
    def __init__(self, points: Matrix, metric: str | PairFunction) -> None:
        self.points, self.metric = points, metric
        with np.errstate(all="ignore"):
            self.index = _index(self._embedded(points), metric)

    def each(
        self,
        queries: Matrix,
        k: int,
        summarise: Callable[[Matches, np.ndarray], np.ndarray],
        kinds: np.ndarray | None = None,
    ) -> np.ndarray:
        """Stack `summarise(matches, the numbers of their queries)`, which gives one result for each query.

        Equal queries may share one result, unless `kinds` gives them different integers.
        """
        if queries.shape[0] == 0:
            return summarise(Matches(np.zeros((0, k)), np.zeros((0, k), np.intp)), np.arange(0))

        def search(rows: np.ndarray) -> np.ndarray:
            batch = self._embedded(in_form_of(self.points, queries[rows]))
            try:
                found = self.index.nearest(batch, k)
            except Crowded:
                return np.concatenate([search(half) for half in np.array_split(rows, 2)])
            return summarise(self._checked(found, k), rows)

        distinct, copies = _distinct(queries, kinds)
        m, results = len(distinct), []
        most = min(self.index.batch, 1 + BUDGET // (4 * k), max(_SMALLEST_BATCH, -(-m // WORKERS)))
        with progress("Searching", m) as advance:
            for result in in_parallel(search, [distinct[part] for part in even_slices(m, most)]):
                results.append(result)
                advance(len(result))
        return np.concatenate(results)[copies]

    def _embedded(self, rows: Matrix) -> Matrix:
        return _directions(rows) if self.metric == "cosine" else rows

    def _checked(self, found: Matches, k: int) -> Matches:
        if found.distances.shape[1] < k or not np.isfinite(found.distances[:, k - 1]).all():
            raise InputError(_OVERFLOW)
        if found.distances[:, 0].min() < 0:
            raise InputError(
                f"The metric gave {found.distances.min():g}, but a distance cannot be negative. "
                "If that is rounding, wrap it in jnp.maximum(..., 0)."
            )
        if self.metric != "cosine":
            return found
        distances = found.distances**2 / 2
        return Matches(np.where(distances < _PARALLEL, 0, distances), found.indices)


def _index(points: Matrix, metric: str | PairFunction) -> Index:
    if callable(metric):
        return Scan(points, tabulator(metric, points.shape[1], "metric"))
    power = 1 if metric == "manhattan" else 2
    if is_sparse(points):
        return SparseScreen(points, power)
    if tree_prunes(points, power):
        return Tree(points, power)
    return Scan(points, partial(minkowski, power=1)) if power == 1 else DenseScreen(points)


def _distinct(queries: Matrix, kinds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | slice]:
    """The queries to search, and which of them each query is. Data with many ties has many copies."""
    m = queries.shape[0]
    if m < _SMALLEST_BATCH or len(np.unique(sample := row_hashes(queries[:: 1 + m // 512]))) > 0.99 * len(sample):
        return np.arange(m), slice(None)
    keys = np.concatenate([row_hashes(queries[rows]) for rows in even_slices(m, 4096)])
    _, first, copies = np.unique(keys if kinds is None else keys + kinds.astype(np.uint64), True, True)
    return first, copies


def _directions(rows: Matrix) -> Matrix:
    """Unit vectors, between which ½‖u − v‖² is 1 − cos. Rows of zeros get an axis of their own."""
    lengths = np.sqrt(squared_norms(rows))[:, None]
    if np.isinf(lengths).any():
        raise InputError(_OVERFLOW)
    empty = 1.0 * (lengths == 0)
    if is_sparse(rows):
        return scipy.sparse.hstack([rows / (lengths + empty), scipy.sparse.csr_array(empty)], format="csr")
    return np.hstack([rows / (lengths + empty), empty])
