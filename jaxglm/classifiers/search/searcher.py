"""Choose a search for the metric and the data, and widen it until no row that is left out could tie."""

import operator
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxglm.analysis.pairs import PairFunction
from jaxglm.analysis.votes import TIE
from jaxglm.arrays import Array, even_slices, namespace
from jaxglm.classifiers.search.direct import Scan, Tree, tree_prunes
from jaxglm.classifiers.search.index import BUDGET, Index, Matches, directions
from jaxglm.classifiers.search.manhattan import ManhattanScreen
from jaxglm.classifiers.search.on_device import DeviceScan
from jaxglm.classifiers.search.screens import DenseScreen, SparseScreen
from jaxglm.design.entries import Matrix, in_form_of, is_sparse, row_hashes
from jaxglm.design.threads import in_parallel
from jaxglm.design.vectors import over_vectors, summarised
from jaxglm.errors import InputError
from jaxglm.progress import progress

METRICS = ("euclidean", "manhattan", "cosine")

_SMALLEST_BATCH = 128  # worth a thread of its own
_FEWEST_COMPILED = 2**16  # entries; a scan of fewer would not repay a compilation
_SAME_DIRECTION = 1e-14  # rounding moves a unit vector by less, however near its neighbour is

Summary = Callable[[Matches, np.ndarray], np.ndarray]


class Searcher:
    def __init__(self, points: Matrix, labels: Array, metric: str | PairFunction) -> None:
        self.points, self.labels, self.metric = points, labels, metric
        with np.errstate(all="ignore"):
            self.index = _index(self._embedded(points), metric)

    def each(self, queries: Matrix, k: int, summarise: Summary, kinds: np.ndarray | None = None) -> np.ndarray:
        """Stack `summarise(matches, the numbers of their queries)`, which gives one result for each query.

        The matches are sorted, and include every row that ties with the k-th. Equal queries may share one result,
        unless `kinds` gives them different integers.
        """
        if queries.shape[0] == 0:
            none = np.zeros((0, k), np.intp)
            return summarise(Matches(1.0 * none, none, None, none), np.arange(0))
        pending, copies = _distinct(queries, kinds)
        count, attempt, settled, results = k + self.index.spare, 0, list[np.ndarray](), []
        with progress("Searching", len(pending)) as advance:
            while len(pending):
                count = min(count, self.points.shape[0])
                index = self.index.suited_to(count, attempt)
                share = max(_SMALLEST_BATCH, -(-len(pending) // index.workers))
                size = min(share, index.batch, 1 + BUDGET // (8 * count))
                # The first few queries show whether ties are so common that all the others should start wider.
                few = index.workers * size
                n_tried = len(pending) if settled or len(pending) < 4 * few else few
                batches, doubts = [pending[part] for part in even_slices(n_tried, size)], []
                search = partial(self._search, index, queries, k, count, summarise)
                for unsure, rows, result in (in_parallel if index.workers > 1 else map)(search, batches):
                    doubts.append(unsure)
                    settled.append(rows)
                    results.append(result)
                    advance(len(result))
                if n_tried == len(pending) or 3 * sum(map(len, doubts)) > n_tried:
                    count, attempt = 4 * count, attempt + 1
                pending = np.concatenate([*doubts, pending[n_tried:]])
        by_query = np.empty((queries.shape[0], *results[0].shape[1:]), results[0].dtype)
        by_query[np.concatenate(settled)] = np.concatenate(results)
        return by_query[copies]

    def _search(
        self, index: Index, queries: Matrix, k: int, count: int, summarise: Summary, rows: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The queries that so many candidates leave in doubt, the others, and their results."""
        with jax.enable_x64(True), np.errstate(all="ignore"):
            found = index.nearest(self._embedded(in_form_of(self.points, index.batch_of(queries, rows))), count)
        labels = summarised(operator.getitem, self.labels, found.indices)
        found = Matches(*(values[: len(rows)] for values in (*found[:3], labels)))
        slack = _SAME_DIRECTION if self.metric == "cosine" else 0
        sure = (found.beyond > found.distances[:, k - 1] * (1 + 4 * TIE) + slack) | (count == self.points.shape[0])
        distances, indices, _, labels = found if sure.all() else (values[sure] for values in found)
        _require_valid(distances, k)
        if self.metric == "cosine":
            is_further = np.diff(distances, axis=1, prepend=0) > slack
            distances = np.maximum.accumulate(distances * is_further, axis=1) ** 2 / 2
        return rows[~sure], rows[sure], summarise(Matches(distances, indices, None, labels), rows[sure])

    def _embedded(self, rows: Matrix) -> Matrix:
        return over_vectors(directions, rows) if self.metric == "cosine" else rows


def _require_valid(distances: np.ndarray, k: int) -> None:
    if np.isnan(distances[:, -1]).any():
        raise InputError("The metric gave NaN or infinity for some rows. Make it finite for every pair.")
    if not np.isfinite(distances[:, k - 1]).all():
        raise InputError("The distances overflow float64. Divide the columns by their spread first.")
    if distances[:, 0].min(initial=0) < 0:
        raise InputError(
            f"The metric gave {distances.min():g}, but a distance cannot be negative. "
            "If that is rounding, wrap it in jnp.maximum(..., 0)."
        )


def _index(points: Matrix, metric: str | PairFunction) -> Index:
    if namespace(points) is not np:
        return DeviceScan(points, metric)
    if callable(metric):
        return Scan(points, metric)
    power = 1 if metric == "manhattan" else 2
    if is_sparse(points):
        return SparseScreen(points, power)
    if tree_prunes(points, power):
        return Tree(points, power)
    if power == 2:
        return DenseScreen(points)
    return ManhattanScreen(points) if points.size >= _FEWEST_COMPILED else Scan(points, "cityblock")


def _distinct(queries: Matrix, kinds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | slice]:
    """The queries to search, and the one that stands for each query. Data with many ties has many copies."""
    m = queries.shape[0]
    sample = row_hashes(queries[:: 1 + m // 512]).tolist() if m >= _SMALLEST_BATCH and namespace(queries) is np else []
    if len(set(sample)) >= 0.99 * len(sample):
        return np.arange(m), slice(None)
    keys = np.concatenate([row_hashes(queries[rows]) for rows in even_slices(m, 4096)])
    keys = keys if kinds is None else keys + kinds.astype(np.uint64)
    _, first, copies = np.unique(keys, return_index=True, return_inverse=True)
    return first, first[copies]
