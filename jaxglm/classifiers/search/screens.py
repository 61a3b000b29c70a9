"""Search in many dimensions: a matrix product rules most rows out, and exact differences rank the rest.

The score of a row x for a query q is ‖x‖² − 2q·x, which is ‖q − x‖² − ‖q‖². It is cheap, but it cancels. So a row
is only ruled out if it is behind the k-th by more than rounding can explain.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxglm.arrays import even_slices
from jaxglm.classifiers.search.direct import Scan, minkowski
from jaxglm.classifiers.search.matches import (
    BUDGET,
    REACH,
    Index,
    Matches,
    kth_smallest,
    matches_of,
    places,
    require_room,
)
from jaxglm.design.entries import Matrix, squared_norms, with_values
from jaxglm.design.threads import in_parallel

_TILE_ROWS = 1024  # a tile's scores stay in a core's own cache
_CACHED_ENTRIES = 2**17


class DenseScreen:
    """Scores in float32, of which only the best in each group of rows is kept."""

    def __init__(self, points: np.ndarray, dtype: Any = np.float32) -> None:
        n, p = points.shape
        self.points, self.dtype = points, dtype
        self.centre = np.median(points[:: 1 + n // 256], axis=0)
        self.group = 32 if n > 2**16 else 8 if n > 2**12 else 1
        tiles = -(-n // _TILE_ROWS)
        self.groups_per_tile = -(-n // (tiles * self.group))
        # Each row, then its squared norm, so that one product gives the score.
        self.packed = np.zeros((tiles * self.groups_per_tile * self.group, p + 1), dtype)
        self.packed[n:, p] = np.finfo(dtype).max
        self.largest = max(in_parallel(self._pack, even_slices(n, 1 + _CACHED_ENTRIES // p)))
        self.batch = min(256, max(1, BUDGET * self.group // n))

    def _pack(self, rows: slice) -> float:
        centred = self.points[rows] - self.centre
        self.packed[rows, :-1], self.packed[rows, -1] = centred, (norms := squared_norms(centred))
        return norms.max()

    @cached_property
    def finer(self) -> Index:
        """What takes over when rounding leaves too many candidates, or the numbers leave this dtype's range."""
        if self.dtype == np.float32:
            return DenseScreen(self.points, np.float64)
        return Scan(self.points, partial(minkowski, power=2))

    def nearest(self, queries: np.ndarray, k: int) -> Matches:
        (m, p), n = queries.shape, len(self.points)
        centred = queries - self.centre
        norms = squared_norms(centred)
        if max(self.largest, norms.max()) > np.finfo(self.dtype).max / 1e3 or k * self.group > n // 2:
            return self._hand_over(queries, k)
        factors = np.ones((m, p + 1), self.dtype)
        factors[:, :p] = -2 * centred
        best = self._best_of_groups(factors)
        # Any k groups bound the k-th score. The best of a few groups each are nearly as tight, and fewer to rank.
        fold = max(1, min(32, len(best) // (16 * k)))
        coarse = best[: len(best) // fold * fold].reshape(fold, -1, m).min(axis=0)
        limit = _limit(kth_smallest(coarse.T, k), norms, p, self.dtype)
        group, query = places(best <= limit)
        if len(group) > m * (4 * k + len(best) // 32):
            return self._hand_over(queries, k)
        require_room(m, len(group) * self.group // m)
        order = query.argsort(kind="stable")
        query, group = query[order], group[order]
        if self.group == 1:
            return _ranked(queries, self.points, query, group)
        pair, member = places(self._scores(factors, query, group) <= limit[query, None])
        return _ranked(queries, self.points, query[pair], group[pair] * self.group + member)

    def _hand_over(self, queries: np.ndarray, k: int) -> Matches:
        require_room(len(queries), BUDGET // self.finer.batch)
        return self.finer.nearest(queries, k)

    def _best_of_groups(self, factors: np.ndarray) -> np.ndarray:
        """Groups × queries."""
        if self.group == 1:
            return self.packed @ factors.T
        if len(factors) * len(self.packed) < _TILE_ROWS * 256:
            scores = (self.packed @ factors.T).reshape(-1, self.group, len(factors))
            return scores.swapaxes(0, 1).copy().min(axis=0)  # NumPy is slow to reduce short rows
        tiles = self.packed.reshape(-1, self.groups_per_tile * self.group, self.packed.shape[1])
        best = np.empty((len(tiles), self.groups_per_tile, len(factors)), self.dtype)
        scores, columns = np.empty((tiles.shape[1], len(factors)), self.dtype), factors.T.copy()
        grouped = scores.reshape(-1, self.group, len(factors))
        for tile, out in zip(tiles, best, strict=True):
            np.matmul(tile, columns, out=scores)
            np.minimum.reduce(grouped, axis=1, out=out)
        return best.reshape(-1, len(factors))

    def _scores(self, factors: np.ndarray, query: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Pairs × members of the group."""
        groups = self.packed.reshape(-1, self.group, self.packed.shape[1])
        parts = even_slices(len(query), 1 + _CACHED_ENTRIES // groups[0].size)
        return np.concatenate([groups[group[part]] @ factors[query[part], :, None] for part in parts])[..., 0]


class SparseScreen:
    """Scores in float64, from the columns that a query and a row both use. Power 1 is the Manhattan distance."""

    def __init__(self, points: Matrix, power: int) -> None:
        self.points, self.power = points, power
        self.transposed, self.norms = points.T.tocsr(), _powers(points, power)
        # In text, a few words make most of the products. Their dense copy is at most 8 times the entries stored.
        self.common = np.diff(self.transposed.indptr) > points.shape[0] / 8
        self.common_rows = self.transposed[self.common].toarray() if power == 2 else None
        self.batch = min(512, max(1, BUDGET // 8 // points.shape[0]))

    def nearest(self, queries: Matrix, k: int) -> Matches:
        scores = self._products(-2 * queries) if self.power == 2 else self._overlaps(queries).toarray()
        scores += self.norms
        limit = _limit(kth_smallest(scores, k), _powers(queries, self.power), queries.shape[1], np.float64)
        # A score that overflowed rules nothing out.
        return _ranked(queries, self.points, *places(~(scores > limit[:, None])), self.power)

    def _products(self, queries: Matrix) -> np.ndarray:
        products = queries[:, self.common].toarray() @ self.common_rows
        rare = with_values(queries, queries.data * ~self.common[queries.indices]).copy()
        rare.eliminate_zeros()
        products += (rare @ self.transposed).toarray()
        return products

    def _overlaps(self, queries: Matrix) -> Matrix:
        """Queries × rows, with an entry |q − x| − |q| − |x| for each column that they share."""
        counts = np.diff(self.transposed.indptr)[queries.indices]
        require_room(queries.shape[0], counts.sum() // queries.shape[0])
        x, q = self.transposed[queries.indices], np.repeat(queries.data, counts)
        arrays = abs(q - x.data) - abs(q) - abs(x.data), x.indices, x.indptr[queries.indptr]
        return csr_array(arrays, (queries.shape[0], x.shape[1]))


def _powers(rows: Matrix, power: int) -> np.ndarray:
    return squared_norms(rows) if power == 2 else abs(rows).sum(axis=1)


def _limit(score: np.ndarray, norms: np.ndarray, p: int, dtype: Any) -> np.ndarray:
    """The worst score that a row can have and still be as near as one with the given score.

    A score is off by at most γ(‖q‖² + 2‖x‖²). As ‖x‖ ≤ ‖q‖ + d, that is within γ(5‖q‖² + 4d²) at a distance d.
    The same holds for Manhattan distances without the squares.
    """
    gamma = (p + 8) * float(np.finfo(dtype).eps) / 2
    slack = 5 * gamma * norms + (p + 8) * float(np.finfo(dtype).tiny)
    farthest = (score + norms + slack) / (1 - 4 * gamma) * REACH**2
    return np.nextafter((farthest * (1 + 4 * gamma) + slack - norms).astype(dtype), dtype(np.inf))


def _ranked(queries: Matrix, points: Matrix, query: np.ndarray, indices: np.ndarray, power: int = 2) -> Matches:
    """The candidates, by their exact distances."""
    require_room(queries.shape[0], int(np.bincount(query).max()))
    per_pair = 1 + points.size // points.shape[0] + queries.size // queries.shape[0]  # `size` counts what is stored
    parts = even_slices(len(query), 1 + 4 * _CACHED_ENTRIES // per_pair)
    sums = [_powers(points[indices[part]] - queries[query[part]], power) for part in parts]
    return matches_of(queries.shape[0], query, indices, np.concatenate(sums) ** (1 / power))
