"""A function to second order around a point, with its Hessian as a matrix or only as products."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, matmul, namespace
from jaxglm.design.dense import Dense
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.conjugate_gradients import Linear, conjugate_gradients
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.functions import Function
from jaxglm.solvers.implicit import undifferentiated
from jaxglm.solvers.preconditioners import Sketched, Standardised, Whitened, steering_curvature

MOST_FORMED = 1024  # parameters; beyond, a Hessian is known by its products
_COLUMNS_AT_A_TIME = 64
_SKETCHES = 16
_WIDEST_THIN, _LONGEST_THIN = 32, 4096  # for a larger matrix, its sketch could cost more than the products
_MOST_PRODUCTS = 20_000


class Expansion(NamedTuple):
    value: Array
    gradient: Array
    size: Array  # of the terms that were summed for the value
    times: Linear  # the Hessian
    diagonal: Array  # the sizes of the Hessian's diagonal entries
    # (b, free=True) -> roughly H⁻¹b, for the part of H in the mask `free`. Only products need it
    precondition: Callable[..., Array] = lambda right, free=True: right * free
    matrix: Array | None = None
    solve: Callable[[Array, Array], Array] | None = None  # (free, b) -> the same exactly, from a factor that is kept
    is_diagonal_known: bool = True  # an estimate is only good on average

    @classmethod
    def formed(cls, value: Array, gradient: Array, hessian: Array, size: Array) -> "Expansion":
        return cls(value, gradient, size, partial(matmul, hessian), abs(hessian.diagonal()), matrix=hessian)

    @property
    def is_formed(self) -> bool:
        return self.matrix is not None or self.solve is not None

    def inverse_times(self, right: Array) -> Array:
        """H⁺b, or NaN if b has a part along which H is flat."""
        if self.matrix is None:
            relative = max(float(jnp.finfo(right.dtype).eps) ** 1.2, 1e-17)
            length = jnp.where(right.any(), abs(right).max(), 1)  # so that no square underflows
            right = right / length
            found = conjugate_gradients(
                self.times, right, precondition=self.precondition, relative=relative, max_steps=_MOST_PRODUCTS
            )
            is_solved = found.size <= 1e4 * relative * matmul(right, self.precondition(right))
            return jnp.where(is_solved, found.solution * length, jnp.nan)
        values, vectors, scale, floor = spectrum(self.matrix)
        parts, flat = matmul(right / scale, vectors), abs(values) <= floor
        undetermined = (flat & (abs(parts) > jnp.sqrt(floor) * abs(parts).max())).any()
        solution = matmul(vectors, jnp.where(flat, 0, parts / values)) / scale
        return jnp.where(undetermined, jnp.nan, solution)


def expander(f: Function, w0: PyTree, penalty: Penalty) -> Callable[[Array], Expansion]:
    """Of f plus the penalty's quadratic part, at flat parameters."""
    start, unravel = ravel_pytree(w0)

    def smooth(w: Array) -> Array:
        return f(unravel(w)).astype(w.dtype) + penalty.smooth(w)

    def linearised(w: Array) -> tuple[Array, Linear, Array]:
        """The gradient, its derivative and the value. A product then does not evaluate f again."""
        return jax.linearize(lambda w: jax.value_and_grad(smooth)(w)[::-1], w, has_aux=True)

    def formed(w: Array) -> Expansion:
        if not isinstance(f, Objective):
            gradient, times, value = linearised(w)
            return Expansion.formed(value, gradient, _columns(times, w), abs(value))
        value, gradient, hessian, sizes = f.derivatives(unravel(w))
        if penalty.l2 is not None or penalty.matrix is not None:
            value, gradient = value + penalty.smooth(w), gradient + penalty.curvature_times(w)
            hessian = hessian + _columns(penalty.curvature_times, w)
        return Expansion.formed(value, gradient, hessian, sizes.loss + abs(value))

    if start.size <= MOST_FORMED:
        return formed
    if isinstance(f, Objective) and not f.family.has_layout:
        preconditioner = _by_columns(f.on_device(), w0, penalty)
    else:
        preconditioner = _by_sketches(lambda v: linearised(penalty.clip(start))[1](v), w0)

    def by_products(w: Array) -> Expansion:
        (gradient, times, value), solve = linearised(w), preconditioner(unravel(w))

        def precondition(right: Array, free: Array = True) -> Array:
            return jnp.where(free, solve(right), 0)

        diagonal = abs(times(fixed_noise(w)))
        return Expansion(value, gradient, abs(value), times, diagonal, precondition, is_diagonal_known=False)

    return by_products


def _by_columns(f: Objective, w0: Array, penalty: Penalty) -> Callable[[Array], Linear]:
    """At any point, the inverse Hessian as if every row had the mean curvature."""
    n, p = f.design.shape
    ridge = (f.ridge(w0).ravel() + (0 if penalty.l2 is None else penalty.l2)).reshape(p, -1).mean(axis=1)
    # The Gram matrix costs as much as p/predictors products. Sparse columns are seldom correlated enough.
    is_worth_it = isinstance(getattr(f.design, "inner", f.design), Dense) and p <= min(n, 2048, 200 * w0.size // p)
    columns = undifferentiated(lambda: (Whitened if is_worth_it else Standardised).of(f, f.weights, ridge * f.divisor))
    columns = jax.tree.map(lambda part: part.astype(w0.dtype), columns)

    def at(w: Array) -> Linear:
        total = n if f.weights is None else f.weights.sum()
        scales, axes = jnp.linalg.eigh(f.reduce(_summed_curvature, w=w, width=w.size // p).astype(w.dtype) / total)
        scales = jnp.maximum(scales, jnp.finfo(w.dtype).eps ** 0.5 * jnp.where(scales.any(), scales.max(), 1))
        return lambda v: matmul(columns.solve(matmul(v.reshape(p, -1), axes), scales[None]), axes.T).ravel() * f.divisor

    return at


def _by_sketches(times: Linear, w0: PyTree) -> Callable[[PyTree], Linear]:
    """For any function, from its Hessian at the start. Only thin matrices among the parameters gain by it."""
    (start, unravel), leaves = ravel_pytree(w0), jax.tree.leaves(w0)
    thin = [index for index, leaf in enumerate(leaves) if _is_thin(leaf.shape)]

    def upright(matrix: Array, index: int) -> Array:
        return matrix if len(leaves[index]) > _WIDEST_THIN else matrix.mT

    def sketch() -> dict[int, Sketched]:
        noise = fixed_noise(jnp.zeros((_SKETCHES, start.size), start.dtype).ravel()).reshape(_SKETCHES, -1)
        images = jax.tree.leaves(jax.vmap(lambda v: unravel(times(v)))(noise))
        return {index: Sketched.of(upright(images[index], index)) for index in thin}

    sketches = undifferentiated(sketch) if thin else {}

    def solve(right: Array) -> Array:
        parts = jax.tree.leaves(unravel(right))
        for index, sketched in sketches.items():
            parts[index] = upright(sketched.solve(upright(parts[index], index)), index)
        return ravel_pytree(parts)[0]

    return lambda _: solve


def _is_thin(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and 2 <= min(shape) <= _WIDEST_THIN < max(shape) <= _LONGEST_THIN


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
