"""A function to second order around a point, with its Hessian as a matrix or only as products."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array, PyTree, matmul, namespace
from jaxglm.design.dense import Dense
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.conjugate_gradients import Linear
from jaxglm.solvers.functions import Function
from jaxglm.solvers.matrix_free import Standardised, Whitened, steering_curvature

MOST_FORMED = 1024  # parameters; beyond, a Hessian is known by its products
_COLUMNS_AT_A_TIME = 64


class Expansion(NamedTuple):
    value: Array
    gradient: Array
    size: Array  # of the terms that were summed for the value
    times: Linear  # the Hessian
    diagonal: Array  # the sizes of the Hessian's diagonal entries
    precondition: Linear
    matrix: Array | None = None
    is_diagonal_known: bool = True  # an estimate is only good on average

    @classmethod
    def formed(cls, value: Array, gradient: Array, hessian: Array, size: Array) -> "Expansion":
        diagonal = abs(hessian.diagonal())
        units = namespace(hessian).where(diagonal > 0, diagonal, 1)
        return cls(value, gradient, size, partial(matmul, hessian), diagonal, lambda v: v / units, hessian)


def whitened_columns(f: Function, w: PyTree, penalty: Penalty) -> Standardised | Whitened | None:
    """What an objective's columns say about a Hessian that is too large to form."""
    if not isinstance(f, Objective) or w.size <= MOST_FORMED or f.family.has_layout:
        return None
    f, (n, p) = f.on_device(), f.design.shape
    ridge = (f.ridge(w).ravel() + (0 if penalty.l2 is None else penalty.l2)).reshape(p, -1).mean(axis=1)
    # The Gram matrix costs as much as p/predictors products. Sparse columns are seldom correlated enough.
    is_worth_it = isinstance(getattr(f.design, "inner", f.design), Dense) and p <= min(n, 2048, 200 * w.size // p)
    columns = (Whitened if is_worth_it else Standardised).of(f, f.weights, ridge * f.divisor)
    return jax.tree.map(lambda part: part.astype(w.dtype), columns)


def expander(
    f: Function, unravel: Callable[[Array], PyTree], penalty: Penalty, columns: Standardised | Whitened | None
) -> Callable[[Array], Expansion]:
    """Of f plus the penalty's quadratic part, at flat parameters."""

    def preconditioner(w: Array) -> Linear:
        """The inverse Hessian as if every row had the mean curvature."""
        if columns is None or not isinstance(f, Objective):
            return lambda v: v
        g = f.on_device()
        total = g.design.shape[0] if g.weights is None else g.weights.sum()
        between = g.reduce(_summed_curvature, w=w, width=w.size // len(w)).astype(w.dtype) / total
        scales, axes = jnp.linalg.eigh(between)
        scales = jnp.maximum(scales, jnp.finfo(w.dtype).eps ** 0.5 * jnp.where(scales.any(), scales.max(), 1))

        def precondition(v: Array) -> Array:
            solved = columns.solve(matmul(v.reshape(len(w), -1), axes), scales[None])
            return matmul(solved, axes.T).ravel() * g.divisor

        return precondition

    def smooth(w: Array) -> Array:
        return f(unravel(w)).astype(w.dtype) + penalty.smooth(w)

    def expand(w: Array) -> Expansion:
        if isinstance(f, Objective) and w.size <= MOST_FORMED:
            value, gradient, hessian, sizes = f.derivatives(unravel(w))
            if penalty.l2 is not None or penalty.matrix is not None:
                value, gradient = value + penalty.smooth(w), gradient + penalty.curvature_times(w)
                hessian = hessian + _columns(penalty.curvature_times, w)
            return Expansion.formed(value, gradient, hessian, sizes.loss + abs(value))
        # Linearised, so that a product does not evaluate f again.
        gradient, times, value = jax.linearize(lambda w: jax.value_and_grad(smooth)(w)[::-1], w, has_aux=True)
        if w.size <= MOST_FORMED:
            return Expansion.formed(value, gradient, _columns(times, w), abs(value))
        diagonal = abs(times(fixed_noise(w)))
        return Expansion(
            value, gradient, abs(value), times, diagonal, preconditioner(unravel(w)), is_diagonal_known=False
        )

    return expand


def _summed_curvature(f: Objective, *, w: Array) -> Array:
    """Predictors × predictors. Of several, the products of the slopes stand in for ℓ″, which is their expectation."""
    if w.ndim == 1:
        return steering_curvature(f, w).sum().reshape(1, 1)
    slope = f.row_terms(rows.slope, w)[1]
    return matmul(slope.T, slope if f.weights is None else slope / jnp.where(f.weights == 0, 1, f.weights)[:, None])


def fixed_noise(like: Array) -> Array:
    """Numbers near ±1 without a pattern that a user's function could share. A random key would take long to compile."""
    xp = namespace(like)
    wave = xp.sin(1e4 * xp.sin(xp.arange(1, like.size + 1, dtype=like.dtype)))
    return xp.where(wave < 0, -0.75, 0.75) + 0.4 * wave


def _columns(times: Linear, like: Array) -> Array:
    """The matrix of a product. Each column holds as much as a gradient does, so they are taken in batches."""
    n = like.size
    batches = max(1, -(-n // _COLUMNS_AT_A_TIME))
    axes = jnp.eye(batches * -(-n // batches), n, dtype=like.dtype)
    if batches == 1:
        return jax.vmap(times)(axes)
    return jax.lax.map(jax.vmap(times), axes.reshape(batches, -1, n)).reshape(-1, n)[:n]
