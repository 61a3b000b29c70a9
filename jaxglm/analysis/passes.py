"""The landscape of an objective. Many points share one pass over the data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.analysis.landscape import Landscape, gaussian_noise, on_accelerator
from jaxglm.analysis.rounding import shaken
from jaxglm.analysis.traced import by_blocks, in_float64, is_traceable, on_sample, storage
from jaxglm.arrays import Array, PyTree, even_slices
from jaxglm.design.base import Design
from jaxglm.design.sharded import Sharded
from jaxglm.design.sparse import Sparse
from jaxglm.errors import InputError
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.objectives.objective import Objective, predictor

_MOST_POINTS = 128  # in one pass; more would not make the matrix products any more efficient
_TILE_ENTRIES = 2**17  # predictors at a time, so that they stay in a core's own cache


def landscape_of(f: Callable[..., Array], w0: PyTree, data: PyTree = None) -> Landscape:
    if not callable(f):
        raise InputError(f"f is a {type(f).__name__}. Pass a function of the parameters, or a jaxglm.objective.")
    if not isinstance(f, Objective):
        return Landscape(f if data is None else lambda w: f(w, jax.tree.map(jnp.asarray, data)), w0)
    w0 = np.asarray(w0, np.float64)
    columns, classes = f.design.shape[1], f.family.is_multinomial
    if w0.ndim != 1 + classes or len(w0) != columns:
        raise InputError(
            f"w0 has shape {w0.shape}, and must be ({columns},{' classes' * classes}): "
            "a row for each column of X, after one for the intercept if there is one."
        )
    if isinstance(storage(f), Sharded) or (on_accelerator() and is_traceable(f)):
        return ObjectiveLandscape(in_float64(f), w0)
    weights = None if f.weights is None else np.asarray(f.weights, np.float64)
    return HostLandscape(jax.device_get(replace(f, weights=weights)), w0)


class ObjectiveLandscape(Landscape):
    """For data on a device. They are arguments of the compiled code, not constants in it."""

    f: Objective

    def _inspect(self) -> tuple[Any, int]:
        stored = storage(self.f)
        entries = max(self.f.design.shape[0], len(stored.values) if isinstance(stored, Sparse) else 0)
        return np.float64, max(self.size, entries * self.size // len(self.w0))

    def _bind(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return partial(jax.jit(function), Partial(_at_flat, self.f))

    @property
    def units(self) -> np.ndarray:
        """What moves the linear predictor by about 1. For Gaussian noise r, the mean of (Xᵀr)² is XᵀX's diagonal."""
        n = self.f.design.shape[0]
        products = np.asarray(self.f.design.reduce(lambda block, r: block.transpose_dot(r), gaussian_noise(n, 4)))
        spread = np.sqrt((products**2).mean(axis=1) / n)
        return np.repeat(1 / np.where(spread > 0, spread, 1), self.size // len(self.w0))

    def derivatives(self, point: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        value, gradient, hessian, sizes = self.f.derivatives(point.reshape(self.w0.shape))
        return value, gradient, np.asarray(hessian), sizes.loss + abs(value)

    def shaken_values(self, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
        family = replace(self.f.family, loss=self._shaken_loss, parameter=signs)
        return type(self)(replace(self.f, family=family), self.w0).values(points)

    @cached_property
    def _shaken_loss(self) -> Callable[..., Array]:
        row_loss = self.f.family.row_loss
        return lambda eta, y, signs: shaken(lambda eta: row_loss(eta, y), eta, signs)


def _at_flat(f: Objective, point: Array) -> Array:
    return by_blocks(f, point.reshape(f.design.shape[1], -1) if f.family.is_multinomial else point)


class HostLandscape(ObjectiveLandscape):
    """For data in NumPy or SciPy, which are neither copied nor converted."""

    @cached_property
    def ridge(self) -> np.ndarray:
        return self.f.ridge(self.start.reshape(self.w0.shape)).ravel()

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._total(_tile_values, self.f, points) + points**2 @ self.ridge / 2

    def gradients(self, points: np.ndarray, sample: np.ndarray | None = None) -> np.ndarray:
        """With a `sample` of row numbers, the unbiased estimate from those rows."""
        f = self.f if sample is None else on_sample(self.f, sample)
        return self._total(_tile_gradients, f, points) + self.ridge * points

    def hessian_times(self, point: np.ndarray, vectors: Array) -> Array:
        return np.array([self._times(point, vector) for vector in np.asarray(vectors)])

    def _times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        f, w, v = self.f, point.reshape(self.w0.shape), vector.reshape(self.w0.shape)

        def product(block: Design, y: Array, weights: Array, offset: Array) -> Array:
            bend = rows.over_rows(rows.observed, f.family, predictor(block, w, offset), y, weights)[2]
            return block.transpose_dot(np.einsum("n,n->n" if w.ndim == 1 else "nab,nb->na", bend, block.dot(v)))

        return f.design.reduce(product, f.y, f.weights, f.offset).ravel() / f.divisor + self.ridge * vector

    def _total(self, function: Callable[..., Array], f: Objective, points: np.ndarray) -> np.ndarray:
        """The mean or sum of `function` over the rows, a tile of rows × points at a time."""
        totals = []
        for first in range(0, len(points), _MOST_POINTS):
            group = points[first : first + _MOST_POINTS]
            count = len(group) if len(group) == 1 else -(-len(group) // 16) * 16  # so that few shapes are compiled
            stacked = np.resize(group, (count, *self.w0.shape)).swapaxes(0, 1).copy()
            over_tiles = partial(_over_tiles, function, f.family, stacked)
            totals.append(f.design.reduce(over_tiles, f.y, f.weights, f.offset)[: len(group)])
        return np.concatenate(totals) / f.divisor


def _over_tiles(
    function: Callable[..., Array], family: Family, stacked: Array, block: Design, *columns: Array
) -> Array:
    """`stacked` is (p, points), or (p, points, classes)."""
    matrix = stacked.reshape(len(stacked), -1)

    def on_tile(index: slice) -> Array:
        tile = block if len(tiles) == 1 else block.take_rows(index)
        eta = tile.dot(matrix).reshape(-1, *stacked.shape[1:])
        return function(family, tile, eta, *(c if c is None else np.asarray(c[index], np.float64) for c in columns))

    # A tile with fewer rows than columns would spend its time on the result.
    tiles = even_slices(block.shape[0], max(_TILE_ENTRIES // matrix.shape[1], len(matrix)))
    with jax.enable_x64(True):
        return reduce(np.add, map(on_tile, tiles))


def _tile_values(family: Family, tile: Design, eta: Array, *columns: Array) -> Array:
    return np.asarray(_row_losses(family, eta, *columns)).sum(axis=0)


def _tile_gradients(family: Family, tile: Design, eta: Array, *columns: Array) -> Array:
    slopes = np.asarray(_row_slopes(family, eta, *columns)).reshape(len(eta), -1)
    return tile.transpose_dot(slopes).reshape(-1, *eta.shape[1:]).swapaxes(0, 1).reshape(eta.shape[1], -1)


def _per_entry(which: int, family: Family, eta: Array, y: Array, weights: Array, offset: Array) -> Array:
    """ℓ or ℓ′ for each row and point. Compiled apart, the slope is spared the logarithm that the loss needs."""

    def entry(eta: Array, y: Array, weight: Array, offset: Array) -> Array:
        weight = jnp.ones_like(y) if weight is None else weight
        return rows.slope(family, eta if offset is None else eta + offset, y, weight)[which]

    return jax.vmap(jax.vmap(entry, (0, None, None, None)))(eta, y, weights, offset)


_row_losses, _row_slopes = jax.jit(partial(_per_entry, 0)), jax.jit(partial(_per_entry, 1))
