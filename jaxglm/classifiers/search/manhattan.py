"""Dense Manhattan search: compiled float32 distances rule most rows out, and exact differences rank the rest."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array
from jaxglm.classifiers.search.direct import Scan
from jaxglm.classifiers.search.index import Index, Matches, ranked, shrinkage, smallest, taken
from jaxglm.design import devices
from jaxglm.forks import claim_runtime

_TILE_ROWS, _GROUP = 2048, 8
_UNROLLED = 16  # columns; XLA vectorises their sum over the queries, but not a reduction
_LARGEST = 1e30  # sums of such entries stay finite in float32


class ManhattanScreen(Index):
    batch = 64

    def __init__(self, points: np.ndarray) -> None:
        claim_runtime()
        self.points, self.scan = points, Scan(points, "cityblock")
        self.centre = np.median(points[:: 1 + len(points) // 256], axis=0)
        packed = self._packed(points, -(-len(points) // _TILE_ROWS) * _TILE_ROWS)
        self.fits = max(-packed.min(), packed.max()) < _LARGEST
        packed[len(points) :] = np.inf
        self.tiles = jax.device_put(np.split(packed, len(packed) // _TILE_ROWS), devices.host())

    def _packed(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Centred, in float32, and padded with zeros."""
        n, p = rows.shape
        packed = np.zeros((count, -(-p // _UNROLLED) * _UNROLLED), np.float32)
        np.subtract(rows, self.centre, out=packed[:n, :p])
        return packed

    def suited_to(self, count: int, attempt: int) -> Index:
        return self if self.fits and attempt < 2 and count * _GROUP <= len(self.points) // 16 else self.scan

    def nearest(self, queries: np.ndarray, count: int) -> Matches:
        (m, p), packed = queries.shape, self._packed(queries, self.batch)
        sizes = abs(packed[:m]).sum(axis=1, dtype=float)
        if m < self.batch // 8 or sizes.max() > _LARGEST:
            return self.scan.nearest(queries, count)
        claim_runtime()
        columns = jax.device_put(packed.T.copy(), devices.host())
        best = np.vstack([_best_of_groups(tile, columns) for tile in self.tiles])[:, :m].T
        groups = smallest(best, count)
        members = (groups[:, :, None] * _GROUP + np.arange(_GROUP)).reshape(m, -1)
        # Rounding moves each entry by a share of its size, and a row's size is at most the query's plus their distance.
        doubt = 2 * np.finfo(np.float32).eps * sizes + 4 * p * np.finfo(np.float32).tiny
        beyond = shrinkage(p, np.float32) * taken(best, groups).max(axis=1).astype(float) - doubt
        found = ranked(queries, self.points, members, beyond, power=1)
        distances, indices = found.distances[:, :count], found.indices[:, :count]
        return Matches(distances, indices, np.minimum(found.beyond, found.distances[:, count]))


@jax.jit
def _best_of_groups(tile: Array, columns: Array) -> Array:
    """The least distance in each group of rows, as groups × queries. The queries are the `columns`."""

    def add(total: Array, parts: tuple[Array, Array]) -> tuple[Array, None]:
        x, q = parts
        return total + sum(abs(x[:, j, None] - q[j]) for j in range(_UNROLLED)), None

    m = columns.shape[1]
    parts = tile.reshape(_TILE_ROWS, -1, _UNROLLED).swapaxes(0, 1), columns.reshape(-1, _UNROLLED, m)
    distances, _ = jax.lax.scan(add, jnp.zeros((_TILE_ROWS, m), jnp.float32), parts)
    return distances.reshape(-1, _GROUP, m).min(axis=1)
