"""A family, a design and a penalty, as a function of the coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, PyTree, as_float, matmul, namespace, per_row
from jaxglm.design import devices
from jaxglm.design.base import Design, symmetric_index
from jaxglm.design.views import WithIntercept
from jaxglm.families import rows
from jaxglm.families.base import CLASSES, Family
from jaxglm.objectives.hessians import Formed, Hessian, Schur
from jaxglm.objectives.layout import Layout, moves_along, with_offset


class Sizes(NamedTuple):
    """Sums over the rows that ride along with the derivatives. They give tolerances their units."""

    loss: Array  # Σ|wℓ|
    slope: Array  # Σ|wℓ′|
    curvature: Array  # Σ|wℓ″|
    saturation: Array = np.nan  # Σ 1/|wℓ′|, which is huge if any row is fitted almost perfectly
    pearson: Array = np.nan  # Σ wℓ′²/ℓ″


class Derivatives(NamedTuple):
    value: Array
    gradient: Array  # flat
    hessian: Array | None  # of the flat parameters
    sizes: Sizes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Objective:
    """f(w) = Σ weights·loss(Xw + offset, y) / divisor + l2/2·‖w‖². Build one with `objective`.

    It is a pytree whose leaves are the data, so `jit` takes them as arguments and `grad` reaches them.
    """

    design: Design  # includes the column of ones
    y: Array
    family: Family
    weights: Array | None = None
    offset: Array | None = None
    l2: Array = 0.0  # one number, or one for each penalised row of w
    intercept: bool = field(default=False, metadata={"static": True})  # the first row of w is not penalised
    reduction: str = field(default="mean", metadata={"static": True})

    def __call__(self, w: Array) -> Array:
        f, w = self.on_device(), as_float(w)
        f.check_shape(w)
        # One product differentiates faster than a loop over blocks, but rows on several devices need the loop.
        whole = None if f.design.is_sharded else replace(f, design=f.design.block(slice(None)))
        loss = f.reduce(_loss, w=w) if whole is None else _loss(whole, w=w)
        return loss / f.divisor + (f.ridge(w) * w**2).sum() / 2

    def reduce(self, function: Callable[..., PyTree], /, *row_arrays: Array, **options: Any) -> PyTree:
        """`Design.reduce`, where the function's block is the summed, unpenalised objective of those rows."""
        return self.design.reduce(_on_block, *self._rows, *row_arrays, apply=function, family=self.family, **options)

    def map(self, function: Callable[..., PyTree], /, *row_arrays: Array, **options: Any) -> PyTree:
        """Likewise for `Design.map`."""
        return self.design.map(_on_block, *self._rows, *row_arrays, apply=function, family=self.family, **options)

    def predictor(self, w: Array) -> Array:
        """The linear predictor of a block."""
        block = self.design
        if isinstance(block, WithIntercept) and namespace(w) is np and not w[1:].any():  # as where a fit starts
            return with_offset(block, np.full((block.shape[0], *w.shape[1:]), w[0]), self.offset)
        return with_offset(block, block.dot(w), self.offset)

    def row_terms(self, order: rows.RowFunction, w: Array) -> tuple[Array, ...]:
        """(wℓ, wℓ′, ...) for each row of a block."""
        return rows.over_rows(order, self.family, self.predictor(w), self.y, self.weights)

    def derivatives(
        self,
        w: Array,
        order: rows.RowFunction | None = rows.observed,
        *,
        runs: int = 1,
        as_operator: bool = False,
        in_single: bool = False,
    ) -> Derivatives:
        """The value, gradient and Hessian in one pass, by the chain rule from those of the per-row loss.

        `order` is `rows.observed`, `rows.expected`, or None for no Hessian. NumPy data and a NumPy `w` are
        evaluated in float64 on the worker threads; anything else in JAX. Under `vmap`, which hides it, `runs` is the
        number of points, so that the blocks are sized for all of them. `as_operator` gives a NumPy Hessian as a
        `Formed` or a `Schur`, whichever suits the design. `in_single` lets it be formed in float32, at half the cost.
        """
        f = self if namespace(w) is np else self.on_device()
        # BLAS uses the Hessian's symmetry, so it beats a compiled loop at a wide one or one without weights.
        unweighted = f.family.is_least_squares and f.weights is None
        fuse = not f.family.is_vector and (order is None or (w.size <= 80 and not unweighted))
        width = runs * (hessian_width(w) if order else math.prod(w.shape[1:]))
        block = f.design.diagonal_block if as_operator and order and w.ndim == 1 else None
        value, gradient, sums, sizes = f.reduce(
            _derivatives, w=w, order=order, block=block, in_single=in_single, width=width, fuse=fuse
        )
        hessian: Hessian | None = None
        if block is not None:
            hessian = Schur(block, *sums)
        elif order is not None:
            hessian = Formed(sums if w.ndim == 1 else _interleaved(sums, w.shape[1]))
        if f.reduction == "mean":
            scale = 1 / f.divisor
            value, gradient, hessian = value * scale, gradient * scale, hessian and hessian.scaled(scale)
            sizes = sizes * namespace(sizes).asarray([scale, scale, scale, 1 / scale, scale], sizes.dtype)
        if f.has_ridge:
            ridge, flat = f.ridge(w).ravel(), w.ravel()
            value, gradient = value + (ridge * flat**2).sum() / 2, gradient + ridge * flat
            hessian = hessian and hessian.plus(ridge)
        return Derivatives(value, gradient, hessian if as_operator else hessian and hessian.matrix, Sizes(*sizes))

    def at_points(self, points: Array, *, values: bool = True, gradients: bool = True) -> Derivatives:
        """`derivatives` without the Hessian, at each point along the first axis, in one pass.

        What is not asked for is None: the value's logarithm can cost more than the gradient.
        """
        f, xp, count = self if namespace(points) is np else self.on_device(), namespace(points), len(points)
        if xp is np and count > 1:
            points = np.resize(points, (f.design.padded(count, -(-count // 16) * 16), *points.shape[1:]))
        order = rows.cheapest(f.family) if values and gradients else rows.loss_alone if values else rows.slope_alone
        copies = 16 if xp is np else 2 if devices.has_accelerator() else 8  # so that a block's predictors stay in cache
        width = copies * points.size // points.shape[1]
        sums, gradient = f.reduce(_at_points, points=points, order=order, width=width)
        ridge, flat = f.ridge(points[0]).ravel(), points[:count].reshape(count, -1)
        value, *sizes = sums[:, :count] / f.divisor
        return Derivatives(
            value + matmul(flat**2, ridge) / 2 if values else None,
            gradient[:count] / f.divisor + ridge[None] * flat if gradients else None,
            None,
            Sizes(*sizes),
        )

    def hessian_times(self, w: Array, vectors: Array) -> Array:
        """The Hessian at w times each flat vector along the first axis, in one pass and without forming it."""
        f = self if namespace(w, vectors) is np else self.on_device()
        moves = vectors.reshape(len(vectors), *w.shape)
        products = f.reduce(_hessian_times, w=w, moves=moves, width=2 * moves.size // len(w))
        return products / f.divisor + f.ridge(w).reshape(1, -1) * vectors

    @property
    def divisor(self) -> Array:
        if self.reduction == "sum":
            return 1
        return self.design.shape[0] if self.weights is None else total(self.weights)

    @property
    def has_ridge(self) -> bool:
        """Whether any coefficient is penalised, or may be: a traced strength is not known."""
        if isinstance(self.l2, float):
            return self.l2 != 0
        return devices.is_traced(self.l2) or bool(np.any(self.l2))

    def ridge(self, w: Array) -> Array:
        """The L2 penalty on each entry of w."""
        xp = namespace(w, self.l2)
        strength = xp.broadcast_to(xp.asarray(self.l2, w.dtype), (len(w) - self.intercept,))
        strength = xp.concatenate([xp.zeros(int(self.intercept), w.dtype), strength])
        return xp.broadcast_to(per_row(strength, w), w.shape)

    def take_rows(self, index: slice | np.ndarray) -> "Objective":
        y, weights, offset = (None if a is None else a[index] for a in (self.y, self.weights, self.offset))
        return replace(self, design=self.design.take_rows(index), y=y, weights=weights, offset=offset)

    def on_device(self) -> "Objective":
        """The same objective on JAX arrays, in the precision that JAX's settings allow at this moment."""
        row_arrays = jax.tree.map(as_float, {"y": self.y, "weights": self.weights, "offset": self.offset})
        return replace(self, design=jax.tree.map(jnp.asarray, self.design), **row_arrays)

    @property
    def _rows(self) -> tuple[Array, ...]:
        return (self.y, self.weights, self.offset) if self.design.on_host else self._placed_rows

    @cached_property
    def _placed_rows(self) -> tuple[Array, ...]:
        """Beside the design, so that they are sent there only once."""
        return tuple(jax.tree.map(self.design.place, (self.y, self.weights, self.offset)))

    def check_shape(self, w: Array) -> None:
        import chex  # here, because `fit` starts sooner without it

        columns = self.design.shape[1]
        chex.assert_shape(
            w,
            (columns, None) if self.family.support is CLASSES else (columns,),
            custom_message="w needs a row for each column of X, after one for the intercept if there is one, "
            "and then one for each constant predictor",
        )


def _on_block(
    block: Design, y: Array, weights: Array, offset: Array, /, *more: Array, apply: Any, family: Family, **shared: Any
) -> PyTree:
    return apply(Objective(block, y, family, weights, offset, reduction="sum"), *more, **shared)


def total(values: Array) -> Array:
    """The sum of a row array. Unless it is traced, that is NumPy's float64 wherever the array is."""
    if namespace(values) is np or devices.is_traced(values):
        return values.sum()
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return float(values.sum(dtype=jnp.float64))


def total_weight(f: Objective) -> float:
    return f.design.shape[0] if f.weights is None else float(total(f.weights))


def on_columns(f: Objective, columns: np.ndarray) -> Objective:
    """An objective without a ridge penalty, with its other coefficients fixed at zero."""
    return f if len(columns) == f.design.shape[1] else replace(f, design=f.design.take_columns(columns))


def _loss(f: Objective, *, w: Array) -> Array:
    return _differentiable_losses(f.family, f.predictor(w), f.y, f.weights).sum()


def _differentiable_losses(family: Family, eta: Array, y: Array, weights: Array | None) -> Array:
    y = y.astype(eta.dtype)
    if weights is None:
        return jax.vmap(family.row_loss)(eta, y)
    # A row of weight zero is masked only if it must be: its loss is the derivative by its weight.
    kept = (weights != 0) | jnp.isfinite(jax.vmap(family.row_loss)(jax.lax.stop_gradient(eta), y))
    losses = jax.vmap(family.row_loss)(jnp.where(per_row(kept, eta), eta, 1), jnp.where(per_row(kept, y), y, 1))
    return weights * jnp.where(kept, losses, 0)


def _derivatives(
    f: Objective, *, w: Array, order: rows.RowFunction | None, block: Array | None, in_single: bool
) -> tuple[Array, ...]:
    if f.family.is_least_squares and f.weights is None and block is None:
        return _of_plain_squares(f, w, with_hessian=order is not None)
    loss, slope, *rest = f.row_terms(order or rows.cheapest(f.family), w)
    xp, steepness = namespace(loss), abs(slope)
    bend = steepness if slope.ndim > 1 else abs(rest[0])
    pearson = 0
    if order and f.family.estimates_dispersion:
        pearson = (slope**2 / xp.where(slope == 0, 1, bend)).sum()
    sizes = xp.asarray([abs(loss).sum(), steepness.sum(), bend.sum(), (1 / steepness).sum(), pearson])
    hessian = None
    if block is not None:
        hessian = f.design.squares(rest[0]), f.design.border(rest[0], block)
    elif order is not None:
        hessian = _grams(f.design, rest[0].astype(np.float32) if in_single else rest[0])
    return loss.sum(), f.design.transpose_dot(slope).ravel(), hessian, sizes


def _of_plain_squares(f: Objective, w: Array, with_hessian: bool) -> tuple[Array, ...]:
    """The normal equations. They need no row kernel, so an ordinary least-squares fit compiles nothing."""
    eta = f.predictor(w)
    residuals = eta - f.y.astype(eta.dtype, copy=False)
    squares = matmul(residuals, residuals)
    sizes = namespace(eta).asarray([squares / 2, abs(residuals).sum(), len(eta), np.inf, squares], eta.dtype)
    return squares / 2, f.design.transpose_dot(residuals), f.design.gram(None) if with_hessian else None, sizes


def predictors_at(f: Objective, points: Array) -> Array:
    """A block's predictors at each of several points, from one product: rows × points, and × predictors."""
    if isinstance(f.design, Layout):
        eta = moves_along(f.design, points.T).swapaxes(1, 2)
        return eta if f.offset is None else eta + with_offset(f.design, 0 * eta[:, 0], f.offset)[:, None]
    eta = f.design.dot(points.swapaxes(0, 1).reshape(points.shape[1], -1))
    eta = eta.reshape(len(eta), len(points), *points.shape[2:])
    return eta if f.offset is None else eta + (f.offset[:, None] if f.offset.ndim > 1 else per_row(f.offset, eta))


def by_point(block: Design, slopes: Array) -> Array:
    """Xᵀ times slopes that are laid out as `predictors_at` has them, as a flat vector for each point."""
    if isinstance(block, Layout):
        return block.transpose_dot(slopes.swapaxes(1, 2)).T
    n, count = slopes.shape[:2]
    products = block.transpose_dot(slopes.reshape(n, math.prod(slopes.shape[1:])))
    return products.reshape(len(products), count, -1).swapaxes(0, 1).reshape(count, -1)


def _at_points(f: Objective, *, points: Array, order: rows.RowFunction) -> tuple[Array, Array | None]:
    terms = rows.over_points(order, f.family, predictors_at(f, points), f.y, f.weights)
    xp = namespace(terms[0])
    ones = xp.ones(len(f.y), terms[0].dtype)

    def summed(term: Array) -> Array:
        return matmul(ones, term.reshape(len(term), math.prod(term.shape[1:]))).reshape(len(points), -1).sum(axis=1)

    if order is rows.slope_alone:
        return xp.zeros((4, len(points)), ones.dtype), by_point(f.design, terms[0])
    if order is rows.loss_alone:
        return xp.tile(summed(terms[0]), (4, 1)), None
    loss, slope, bend = terms[0], terms[1], terms[-1]
    return xp.stack([summed(term) for term in (loss, abs(loss), abs(slope), abs(bend))]), by_point(f.design, slope)


def _hessian_times(f: Objective, *, w: Array, moves: Array) -> Array:
    eta, changes = f.predictor(w), predictors_at(replace(f, offset=None), moves)
    if eta.ndim == 1:
        return by_point(f.design, rows.over_rows(rows.observed, f.family, eta, f.y, f.weights)[2][:, None] * changes)
    xp = namespace(eta)
    pairs = xp.stack([xp.broadcast_to(eta[:, None], changes.shape), changes], axis=2)
    return by_point(f.design, rows.over_points(rows.bent, f.family, pairs, f.y, f.weights)[0])


def hessian_width(w: Array) -> int:
    """The numbers that a row's own Hessian takes, with the temporaries of its derivation."""
    return 1 if w.ndim == 1 else 6 * w.shape[1] ** 2


def chain_curvature(block: Design, curvature: Array | None) -> Array:
    """Xᵀdiag(curvature)X. For symmetric (n, k, k) curvatures, the (p·k, p·k) matrix that matches a flattened w."""
    grams = _grams(block, curvature)
    return grams if curvature is None or grams.ndim == 2 else _interleaved(grams, curvature.shape[1])


def _grams(block: Design, curvature: Array | None) -> Array:
    """The Gram matrix for each pair of predictors."""
    if curvature is None or curvature.ndim == 1 or isinstance(block, Layout):
        return block.gram(curvature)
    n, k, _ = curvature.shape
    return block.grams(curvature.reshape(n, k * k).take(np.flatnonzero(np.tri(k)), axis=1))


def _interleaved(grams: Array, k: int) -> Array:
    return grams[symmetric_index(k)].transpose(2, 0, 3, 1).reshape(k * grams.shape[1], -1)
