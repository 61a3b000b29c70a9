"""Search where the rows are a JAX array: one pass that keeps the best of each block, in float64."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.pairs import PairFunction, pairwise
from jaxglm.arrays import Array, matmul
from jaxglm.classifiers.search.index import Index, Matches, directions, in_order, shrinkage, smallest, taken
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.entries import squared_norms


class DeviceScan(Index):
    batch = 2048

    def __init__(self, points: jax.Array, labels: Array, metric: str | PairFunction) -> None:
        self.design = Dense(points)
        self.row_arrays = self.design.place(np.arange(len(points))), self.design.place(labels)
        # A new object, so that no program is reused that was compiled for the function as it once was.
        self.metric = partial(metric) if callable(metric) else metric

    def nearest(self, queries: Array, count: int) -> Matches:
        shared: dict[str, Any] = {"queries": self.design.place(queries), "metric": self.metric, "count": count}
        width = len(queries) * (queries.shape[1] if callable(self.metric) else 1)  # XLA may not fuse a user's sum
        found = self.design.reduce(_best_of_block, *self.row_arrays, combine=_best_of_both, width=width, **shared)
        return in_order(found.distances, found.indices, found.beyond.max(axis=1), found.labels)


def _best_of_block(block: Design, rows: Array, labels: Array, *, queries: Array, metric: Any, count: int) -> Matches:
    """Until the pass ends, `beyond` has a lower bound for the distance of each candidate."""
    points, queries = block.to_array(), queries.astype(jnp.float64)
    if metric == "cosine":
        points, queries = directions(points), directions(queries)
    if metric in ("euclidean", "cosine"):
        x, q = points - points[0], queries - points[0]
        table = shrinkage(x.shape[1], np.float64) * (squared_norms(q)[:, None] + squared_norms(x)) - 2 * matmul(q, x.T)
        table, function = jnp.where(table < jnp.inf, table, 0), _euclidean
    else:
        function = _manhattan if metric == "manhattan" else metric
        table = jnp.nan_to_num(pairwise(function, queries, points).astype(jnp.float64), nan=-jnp.inf)
    chosen = smallest(table, min(count, len(points)))
    exact = jax.vmap(lambda query, own: pairwise(function, query[None], points[own])[0])(queries, chosen)
    bounds = taken(table, chosen)
    bounds = jnp.sqrt(jnp.maximum(bounds, 0)) if function is _euclidean else bounds

    def padded(values: Array, fill: float) -> Array:
        return jnp.pad(values, [(0, 0), (0, count - chosen.shape[1])], constant_values=fill)

    return Matches(
        padded(1.0 * exact, jnp.inf), padded(rows[chosen], 0), padded(bounds, jnp.inf), padded(labels[chosen], 0)
    )


def _best_of_both(first: Matches, second: Matches) -> Matches:
    both = Matches(*map(jnp.hstack, zip(first, second, strict=True)))
    chosen = smallest(both.beyond, first.beyond.shape[1])
    return Matches(*(taken(values, chosen) for values in both))


def _euclidean(a: Array, b: Array) -> Array:
    return jnp.linalg.norm(a - b)


def _manhattan(a: Array, b: Array) -> Array:
    return abs(a - b).sum()
