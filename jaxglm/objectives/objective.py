"""A family, a design and a penalty, as a function of the coefficients."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, as_float, namespace, per_row
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError, unknown
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.families.lookup import FamilyLike, parameter_option, resolve


class Sizes(NamedTuple):
    """Sums over the rows that ride along with the derivatives. They give tolerances their units."""

    loss: Array  # Σ|wℓ|
    slope: Array  # Σ|wℓ′|
    curvature: Array  # Σ|wℓ″|
    saturation: Array  # Σ 1/|wℓ′|, which is huge if any row is fitted almost perfectly
    pearson: Array  # Σ wℓ′²/ℓ″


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
        total = (Partial if f.design.is_sharded else partial)(_block_loss, f.family, w)
        penalty = (f.ridge(w) * w**2).sum() / 2
        return f.design.reduce(total, f.y, f.weights, f.offset) / f.divisor + penalty

    def derivatives(self, w: Array, order: rows.RowFunction | None = rows.observed) -> Derivatives:
        """The value, gradient and Hessian in one pass, by the chain rule from those of the per-row loss.

        `order` is `rows.observed`, `rows.expected`, or None for no Hessian. NumPy data and a NumPy `w` are
        evaluated in float64 on the worker threads; anything else in JAX.
        """
        if namespace(w) is np and not self.design.on_host:
            with jax.enable_x64(True):
                return jax.device_get(_derivatives_on_device(self._placed, w, order))
        f = self if namespace(w) is np else self.on_device()
        # BLAS uses the Hessian's symmetry, so it beats a compiled loop at a wide one or one without weights.
        unweighted = f.family.is_least_squares and f.weights is None
        fusible = order is None or (w.size <= 80 and w.ndim == 1 and not unweighted)
        bind = Partial if not f.design.on_host or (fusible and f.design.shape[0] > 4096) else partial
        block_derivatives = bind(_block_derivatives, f.family, w, order and bind(order))
        value, gradient, hessian, sizes = f.design.reduce(block_derivatives, f.y, f.weights, f.offset)
        if f.reduction == "mean":
            scale = 1 / f.divisor
            value, gradient, hessian = (
                value * scale,
                gradient * scale,
                None if order is None else hessian * scale,
            )
            sizes = sizes * namespace(sizes).asarray([scale, scale, scale, 1 / scale, scale], sizes.dtype)
        if not isinstance(f.l2, float) or f.l2:
            xp, ridge, flat = namespace(w), f.ridge(w).ravel(), w.ravel()
            value, gradient = value + (ridge * flat**2).sum() / 2, gradient + ridge * flat
            hessian = None if order is None else hessian + xp.diag(ridge)
        return Derivatives(value, gradient, hessian, Sizes(*sizes))

    @property
    def divisor(self) -> Array:
        if self.reduction == "sum":
            return 1
        return self.design.shape[0] if self.weights is None else self.weights.sum()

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

    @cached_property
    def _placed(self) -> "Objective":
        """With the row arrays beside the design, so that they are sent there only once."""
        row_arrays = {"y": self.y, "weights": self.weights, "offset": self.offset}
        return replace(self, **jax.tree.map(self.design.place, row_arrays))

    def check_shape(self, w: Array) -> None:
        import chex  # here and in `objective`, because `fit` needs neither and starts sooner without it

        columns = self.design.shape[1]
        chex.assert_shape(
            w,
            (columns, None) if self.family.is_multinomial else (columns,),
            custom_message="w needs a row for each column of X, after one for the intercept if there is one",
        )


_derivatives_on_device = jax.jit(Objective.derivatives, static_argnums=2)


def predictor(block: Design, w: Array, offset: Array | None) -> Array:
    """The linear predictor of a block of rows."""
    if isinstance(block, WithIntercept) and namespace(w) is np and not w[1:].any():  # as where a fit starts
        eta = np.full((block.shape[0], *w.shape[1:]), w[0])
    else:
        eta = block.dot(w)
    return eta if offset is None else eta + per_row(offset, eta)


def _block_loss(family: Family, w: Array, block: Design, y: Array, weights: Array, offset: Array) -> Array:
    return _differentiable_losses(family, predictor(block, w, offset), y, weights).sum()


def _differentiable_losses(family: Family, eta: Array, y: Array, weights: Array | None) -> Array:
    y = y.astype(eta.dtype)
    if weights is None:
        return jax.vmap(family.row_loss)(eta, y)
    # A row of weight zero is masked only if it must be: its loss is the derivative by its weight.
    kept = (weights != 0) | jnp.isfinite(jax.vmap(family.row_loss)(jax.lax.stop_gradient(eta), y))
    losses = jax.vmap(family.row_loss)(jnp.where(per_row(kept, eta), eta, 1), jnp.where(kept, y, 1))
    return weights * jnp.where(kept, losses, 0)


def _block_derivatives(
    family: Family, w: Array, order: Any, block: Design, y: Array, weights: Array, offset: Array
) -> tuple[Array, ...]:
    eta = predictor(block, w, offset)
    xp = namespace(eta)
    loss, slope, *rest = rows.over_rows(order.func if order else rows.cheapest(family), family, eta, y, weights)
    steepness = abs(slope)
    bend = steepness if family.is_multinomial else abs(rest[0])
    pearson = xp.nansum(slope**2 / bend) if order and family.estimates_dispersion else 0
    sizes = xp.asarray([abs(loss).sum(), steepness.sum(), bend.sum(), (1 / steepness).sum(), pearson])
    hessian = None
    if order is not None:
        hessian = chain_curvature(block, None if family.is_least_squares and weights is None else rest[0])
    return loss.sum(), block.transpose_dot(slope).ravel(), hessian, sizes


def chain_curvature(block: Design, curvature: Array | None) -> Array:
    """Xᵀdiag(curvature)X. For (n, k, k) curvatures, the (p·k, p·k) matrix that matches a flattened w."""
    if curvature is None or curvature.ndim == 1:
        return block.gram(curvature)
    xp, k, p = namespace(curvature), curvature.shape[1], block.shape[1]
    # Between two classes the curvature is negative, and the fast product needs positive weights.
    pairs = {(a, b): block.gram(-curvature[:, a, b]) for a in range(k) for b in range(a)}

    def between(a: int, b: int) -> Array:
        if a != b:
            return -pairs[max(a, b), min(a, b)]
        # Adding a constant to every class changes nothing, so each row of the curvature sums to zero.
        return sum(gram for pair, gram in pairs.items() if a in pair)

    grid = xp.stack([xp.stack([between(a, b) for b in range(k)], axis=-1) for a in range(k)], axis=1)
    return grid.reshape(p * k, p * k)


def objective(
    X: Any,
    y: Any,
    *,
    family: FamilyLike,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    l2: Any = 0.0,
    intercept: bool = False,
    reduction: str = "mean",
    power: float | None = None,
    theta: Any = None,
    threshold: Any = None,
) -> Objective:
    """The function w ↦ weighted mean loss(Xw + offset, y) + l2/2·‖w‖².

    X is (n, p), dense or SciPy sparse; y, `weights` and `offset` are (n,). w is (p,), or (p, classes) for the
    multinomial family, whose y holds class indices. With `intercept`, w has one more row, first, which is not
    penalised. `reduction="sum"` sums the loss.
    A binomial y of −1 reads as 0; a y outside the family's range gives NaN.

    >>> f = objective([[1.0], [2.0]], [1.0, 3.0], family="gaussian")
    >>> float(f(jnp.ones(1))), float(jax.grad(f)(jnp.ones(1))[0])
    (0.25, -1.0)
    """
    import chex

    resolved = resolve(family, link, power=power, theta=theta, threshold=threshold)
    if parameter_option(resolved) and resolved.parameter is None:
        raise InputError(f"family={family!r} needs {parameter_option(resolved)}= here. Only `fit` estimates it.")
    if reduction not in ("mean", "sum"):
        raise unknown("reduction", reduction, ["mean", "sum"])
    design = _as_design(X)
    y, weights, offset = (None if array is None else _as_array(array) for array in (y, weights, offset))
    chex.assert_equal(len(design.shape), 2, custom_message="X must be a matrix of rows × columns")
    for name, array in (("y", y), ("weights", weights), ("offset", offset)):
        if array is not None and not (name == "offset" and resolved.is_multinomial):
            chex.assert_shape(array, design.shape[:1], custom_message=f"{name} needs one value for each row of X")
    design = WithIntercept(design) if intercept else design
    l2 = float(l2) if isinstance(l2, int | float) else _as_array(l2)
    return Objective(design, _in_range(resolved, y), resolved, weights, offset, l2, intercept, reduction)


def _as_design(X: Any) -> Design:
    if hasattr(X, "tocsr"):
        from jaxglm.design.sparse import sparse_design

        return sparse_design(X)
    return X if isinstance(X, Design) else Dense(_as_array(X))


def _as_array(values: Any) -> Array:
    """NumPy data stay NumPy, so that a later float64 evaluation sees every digit."""
    return values if isinstance(values, jax.Array) else np.asarray(values)


def _in_range(family: Family, y: Array) -> Array:
    xp = namespace(y)
    y = y if xp.issubdtype(y.dtype, xp.floating) else y.astype(float)
    if family.is_binomial:
        y = xp.where(y == -1, 0, y)
    return xp.where(family.support.contains(y), y, xp.nan)


def log_likelihood(w: Array, X: Any, y: Any, *, family: FamilyLike, dispersion: Any = 1.0, **options: Any) -> Array:
    """Σ weights·log p(y | Xw + offset), constants included where the family has them in closed form.

    `options` are `objective`'s: `link`, `weights`, `offset`, `intercept` and the family's parameter.

    >>> gradient = jax.grad(log_likelihood)(jnp.zeros(1), [[1.0], [3.0]], [0, 1], family="binomial")
    >>> float(gradient[0])  # Xᵀ(y − p)
    1.0
    """
    f = objective(X, y, family=family, l2=0.0, reduction="sum", **options).on_device()
    if f.family.normaliser is None:
        return -f(w) / dispersion
    constants = f.family.normaliser(f.y, jnp.asarray(dispersion, f.y.dtype), *f.family.arguments)
    if f.weights is not None:
        constants = f.weights * jnp.where((f.weights == 0) & ~jnp.isfinite(constants), 0, constants)
    return constants.sum() - f(w) / dispersion
