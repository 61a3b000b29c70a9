"""Search in many dimensions: a matrix product rules most rows out, and exact differences rank the rest.

The score of a row x for a query q is ‖x‖² − 2q·x, which is ‖q − x‖² − ‖q‖². It is cheap, but it cancels, so the norms
are shrunk until it is a lower bound.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, vstack

from jaxglm.arrays import even_slices
from jaxglm.classifiers.search.direct import Scan
from jaxglm.classifiers.search.index import (
    BUDGET,
    CACHED_ENTRIES,
    Index,
    Matches,
    powers,
    ranked,
    shrinkage,
    smallest,
    taken,
)
from jaxglm.design.entries import Matrix, squared_norms, with_values
from jaxglm.design.threads import in_parallel

_TILE_ROWS = 1024  # a tile's scores stay in a core's own cache


class DenseScreen(Index):
    """Scores in float32, of which only the best in each group of rows is kept."""

    def __init__(self, points: np.ndarray, dtype: type[np.floating] = np.float32) -> None:
        n, p = points.shape
        self.points, self.dtype, self.shrinkage = points, dtype, shrinkage(p, dtype)
        self.largest_norm = np.finfo(dtype).max / 1e3
        self.centre = np.median(points[:: 1 + n // 256], axis=0)
        self.group = 32 if n > 2**16 else 8 if n > 2**12 else 1
        tiles = -(-n // _TILE_ROWS)
        self.groups_per_tile = -(-n // (tiles * self.group))
        # Each row, then its squared norm, so that one product gives the score.
        self.packed = np.zeros((tiles * self.groups_per_tile * self.group, p + 1), dtype)
        self.packed[n:, p] = np.finfo(dtype).max
        self.fits = all(list(in_parallel(self._pack, even_slices(n, 1 + CACHED_ENTRIES // p))))
        self.batch = min(256, max(1, BUDGET * self.group // n))

    def _pack(self, rows: slice) -> bool:
        centred = self.points[rows] - self.centre
        norms = self.shrinkage * squared_norms(centred)
        self.packed[rows, :-1], self.packed[rows, -1] = centred, norms
        return norms.max() < self.largest_norm

    @cached_property
    def _finer(self) -> Index:
        return DenseScreen(self.points, np.float64)

    def suited_to(self, count: int, attempt: int) -> Index:
        if self.dtype == np.float32 and (attempt > 1 or not self.fits):
            return self._finer.suited_to(count, attempt)
        is_useful = self.fits and count * self.group <= len(self.points) // 2
        return self if is_useful else Scan(self.points, "euclidean")

    def nearest(self, queries: np.ndarray, count: int) -> Matches:
        (m, p), centred = queries.shape, queries - self.centre
        factors = np.ones((m, p + 1), self.dtype)
        factors[:, :p] = -2 * centred
        best = self._best_of_groups(factors).T
        indices = smallest(best, count)
        last = taken(best, indices).max(axis=1)  # no row that is left out scores less
        if self.group > 1:
            members = self._members(indices)
            parts = even_slices(m, 1 + CACHED_ENTRIES // (members.shape[1] * p))
            scores = np.vstack([self.packed.take(members[part], 0) @ factors[part, :, None] for part in parts])[..., 0]
            chosen = smallest(scores, count)
            last, indices = np.minimum(last, taken(scores, chosen).max(axis=1)), taken(members, chosen)
        norms = self.shrinkage * squared_norms(centred)
        beyond = np.where(norms < self.largest_norm, last + norms - (p + 8) * np.finfo(self.dtype).tiny, 0)
        return ranked(queries, self.points, indices, beyond, power=2)

    def _members(self, groups: np.ndarray) -> np.ndarray:
        """The rows of each query's groups. A group's rows are evenly spaced through its tile."""
        tile, first = np.divmod(groups[..., None], self.groups_per_tile)
        return (first + (tile * self.group + np.arange(self.group)) * self.groups_per_tile).reshape(len(groups), -1)

    def _best_of_groups(self, factors: np.ndarray) -> np.ndarray:
        """Groups × queries."""
        if self.group == 1 or len(factors) * len(self.packed) < _TILE_ROWS * 256:
            scores = (self.packed @ factors.T).reshape(-1, self.group, self.groups_per_tile * len(factors))
            return scores.min(axis=1).reshape(-1, len(factors))
        tiles = self.packed.reshape(-1, self.groups_per_tile * self.group, self.packed.shape[1])
        best = np.empty((len(tiles), self.groups_per_tile, len(factors)), self.dtype)
        scores, columns = np.empty((tiles.shape[1], len(factors)), self.dtype), factors.T.copy()
        grouped = scores.reshape(self.group, -1, len(factors))
        for tile, out in zip(tiles, best, strict=True):
            np.matmul(tile, columns, out=scores)
            np.minimum.reduce(grouped, axis=0, out=out)
        return best.reshape(-1, len(factors))


class SparseScreen(Index):
    """Scores in float64, from the columns that a query and a row both use. Power 1 is the Manhattan distance."""

    def __init__(self, points: Matrix, power: int) -> None:
        self.points, self.power, self.shrinkage = points, power, shrinkage(points.shape[1], np.float64)
        self.transposed, self.norms = points.T.tocsr(), self.shrinkage * powers(points, power)
        # In text, a few words make most of the products. Their dense copy is at most 8 times the entries stored.
        self.common = np.diff(self.transposed.indptr) > points.shape[0] / 8
        self.common_rows = self.transposed[self.common].toarray() if power == 2 else None
        self.batch = min(512, max(1, BUDGET // 8 // points.shape[0]))
        self.spare = 4 + points.shape[0] // 4096  # counts tie often

    def nearest(self, queries: Matrix, count: int) -> Matches:
        scores = self._products(-2 * queries) if self.power == 2 else self._overlaps(queries).toarray()
        scores += self.norms
        if np.isinf(self.norms.max()):  # a score that overflowed rules nothing out
            scores[np.isnan(scores)] = -np.inf
        indices = smallest(scores, count)
        beyond = taken(scores, indices).max(axis=1) + self.shrinkage * powers(queries, self.power)
        return ranked(queries, self.points, indices, np.nan_to_num(beyond, posinf=0), self.power)

    def _products(self, queries: Matrix) -> np.ndarray:
        products = queries[:, self.common].toarray() @ self.common_rows
        rare = with_values(queries, queries.data * ~self.common[queries.indices]).copy()
        rare.eliminate_zeros()
        products += (rare @ self.transposed).toarray()
        return products

    def _overlaps(self, queries: Matrix) -> Matrix:
        """Queries × rows, with an entry |q − x| − |q| − |x| for each column that they share."""
        counts = np.diff(self.transposed.indptr)[queries.indices]
        if counts.sum() > BUDGET and (half := queries.shape[0] // 2):
            return vstack([self._overlaps(queries[:half]), self._overlaps(queries[half:])])
        x, q = self.transposed[queries.indices], np.repeat(queries.data, counts)
        arrays = abs(q - x.data) - abs(q) - abs(x.data), x.indices, x.indptr[queries.indptr]
        return csr_array(arrays, (queries.shape[0], x.shape[1]))
