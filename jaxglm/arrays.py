"""What lets one piece of code run both on NumPy arrays, eagerly, and on JAX arrays, traced."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # NumPy's or JAX's
PyTree: TypeAlias = Any
T = TypeVar("T")

_NOT_JAX = (np.ndarray, np.generic, float, int, type(None))  # far quicker to test for than `jax.Array`


def namespace(*arrays: object) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    for array in arrays:
        if not isinstance(array, _NOT_JAX) and isinstance(array, jax.Array):
            return jnp
    return np


def matmul(a: Array, b: Array) -> Array:
    """a @ b in full precision, unless `jax.default_matmul_precision` is set: a GPU would round to TF32."""
    if namespace(a, b) is not np:
        return jnp.matmul(a, b, precision=jax.default_matmul_precision.value or "highest")
    # `@` holds the interpreter lock when its result is small. `dot` never does, but copies a strided array.
    return np.dot(a, b) if a.flags.forc and b.flags.forc and b.ndim <= 2 else a @ b


def branch(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` for a JAX condition, a plain `if` for any other."""
    if namespace(condition) is np:
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def loop(goes_on: Callable[[T], Array], advance: Callable[[T], T], state: T, *, traced: bool) -> T:
    """`lax.while_loop`, or a plain `while`, which allows threads, streaming and Ctrl-C."""
    if traced:
        return jax.lax.while_loop(goes_on, advance, state)
    with np.errstate(all="ignore"):
        while goes_on(state):
            state = advance(state)
    return state


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """Pick one of two pytrees by a scalar condition."""
    if namespace(condition) is np:
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def per_row(values: Array, like: Array) -> Array:
    """Give one value per row the trailing axes that it needs to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def times_weights(values: Array, weights: Array | None) -> Array:
    """Each row times its weight, as floats. None stands for weights of 1."""
    return 1.0 * values if weights is None else values * per_row(weights, values)


def row_squares(matrix: Array) -> Array:
    """The sum of squares along the last axis."""
    return namespace(matrix).einsum("...i,...i->...", matrix, matrix)


def as_float(array: Any) -> jax.Array:
    """A JAX array that keeps a floating dtype, and turns any other into JAX's default one."""
    array = jnp.asarray(array)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def even_slices(n: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` rows that cover n rows, all of nearly the same length."""
    return equal_slices(n, max(1, -(-n // most)))


def equal_slices(n: int, count: int) -> list[slice]:
    return [slice(n * i // count, n * (i + 1) // count) for i in range(count)]
