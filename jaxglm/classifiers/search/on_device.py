"""Search where the rows are a JAX array: one pass that keeps the best of each block, in float64."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.pairs import PairFunction, pairwise
from jaxglm.arrays import Array, matmul
from jaxglm.classifiers.search.index import Index, Matches, in_order, shrinkage, smallest, taken
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.entries import Matrix, dense, squared_norms

Candidates = tuple[Array, Array, Array]  # queries × count: distances, rows, and a lower bound for each distance


class DeviceScan(Index):
    batch, workers = 2048, 1

    def __init__(self, points: jax.Array, metric: str | PairFunction) -> None:
        self.design = Dense(points)
        self.rows = self.design.place(np.arange(len(points)))
        self.metric = metric if callable(metric) else {"manhattan": _manhattan}.get(metric, _euclidean)
        self.pair_width = points.shape[1] if callable(metric) else 1  # XLA may not fuse a user's sum

    def batch_of(self, queries: Matrix, rows: np.ndarray) -> Matrix:
        """Padded to a power of two, so that few shapes are compiled."""
        return self.design.place(dense(queries[np.resize(rows, 1 << (len(rows) - 1).bit_length())]))

    def nearest(self, queries: Array, count: int) -> Matches:
        shared: dict[str, Any] = {"queries": queries, "metric": self.metric, "count": count}
        width = len(queries) * self.pair_width
        distances, rows, bounds = self.design.reduce(_best, self.rows, combine=_best_of_both, width=width, **shared)
        return in_order(distances, rows, bounds.max(axis=1))


def _best(block: Design, rows: Array, *, queries: Array, metric: PairFunction, count: int) -> Candidates:
    points, queries = block.to_array(), queries.astype(jnp.float64)
    if metric is _euclidean:
        x, q = points - points[0], queries - points[0]
        table = shrinkage(x.shape[1], np.float64) * (squared_norms(q)[:, None] + squared_norms(x)) - 2 * matmul(q, x.T)
        table = jnp.where(table < jnp.inf, table, 0)
    else:
        table = jnp.nan_to_num(pairwise(metric, queries, points).astype(jnp.float64), nan=-jnp.inf)
    chosen = smallest(table, min(count, len(points)))
    exact = jax.vmap(lambda query, own: pairwise(metric, query[None], points[own])[0])(queries, chosen)
    bounds = taken(table, chosen)
    bounds = jnp.sqrt(jnp.maximum(bounds, 0)) if metric is _euclidean else bounds
    padded = partial(jnp.pad, pad_width=[(0, 0), (0, count - chosen.shape[1])])
    return padded(1.0 * exact, constant_values=jnp.inf), padded(rows[chosen]), padded(bounds, constant_values=jnp.inf)


def _best_of_both(first: Candidates, second: Candidates) -> Candidates:
    distances, rows, bounds = map(jnp.hstack, zip(first, second, strict=True))
    chosen = smallest(bounds, bounds.shape[1] // 2)
    return taken(distances, chosen), taken(rows, chosen), taken(bounds, chosen)


def _euclidean(a: Array, b: Array) -> Array:
    return jnp.linalg.norm(a - b)


def _manhattan(a: Array, b: Array) -> Array:
    return abs(a - b).sum()
