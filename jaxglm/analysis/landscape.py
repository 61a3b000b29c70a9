"""Any scalar function of a pytree, as the instruments see it: a function of flat NumPy vectors, many at a time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, as_float
from jaxglm.errors import InputError
from jaxglm.objectives import Objective
from jaxglm.solvers.functions import Function

# Up to this many parameters a Hessian is formed; beyond, only its products with vectors.
MOST_DENSE = 1024
# How many entries one intermediate array may have, over all the points of a batch.
_BATCH_ENTRIES = 2**22


def precision(f: Function, w0: PyTree) -> AbstractContextManager[Any]:
    """The context in which an instrument runs: float64 for an objective or a float64 start, else JAX's setting."""
    wide = isinstance(f, Objective) or any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(w0))
    return jax.enable_x64(True) if wide else nullcontext()


class Landscape:
    """f near w0. Points are rows of a float64 array, and so are the results, whatever precision f computes in."""

    def __init__(self, f: Function, w0: PyTree) -> None:
        self.f = f
        self.w0 = jax.tree.map(lambda leaf: jnp.asarray(leaf, as_float(leaf).dtype), w0)  # no weak types
        flat, self._unravel = ravel_pytree(self.w0)
        self.start, self.size, self._flat_dtype = np.asarray(flat, np.float64), flat.size, flat.dtype
        if not self.size or not np.isfinite(self.start).all():
            raise InputError("w0 is empty or not finite. Pass the parameters to start from, such as zeros.")
        self.dtype = min((leaf.dtype for leaf in jax.tree.leaves(self.w0)), key=lambda dtype: dtype.itemsize)
        result_dtype, self.width = self._inspect()
        self.eps = float(max(jnp.finfo(self.dtype).eps, jnp.finfo(result_dtype).eps))
        self.batch = max(1, _BATCH_ENTRIES // self.width)

    def _inspect(self) -> tuple[Any, int]:
        """The dtype of f's value, and the entries of the largest array that one evaluation makes."""
        try:
            program, result = jax.make_jaxpr(lambda w: self.f(w), return_shape=True)(self.w0)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise InputError("JAX cannot trace f. Write it with jax.numpy, and jnp.where in place of `if`.") from error
        if getattr(result, "shape", None) != ():
            raise InputError(f"f must return one number, not {result}. Sum or average the losses.")
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        return result.dtype if floating else self.dtype, max(self.size, _largest_array(program))

    def check_start(self) -> None:
        value = self.values(self.start[None])[0]
        if not np.isfinite(value):
            raise InputError(
                f"f(w0) is {value}. Start inside f's domain, and check the data for NaN "
                "and for a response outside the family's range."
            )

    def scalar(self, w: PyTree) -> Array:
        """f(w) as a float, even if f counts."""
        return jnp.asarray(self.f(w)).astype(self._flat_dtype)

    def flatten(self, tree: PyTree) -> np.ndarray:
        """The points of a pytree whose leaves have one leading axis."""
        return np.hstack([np.asarray(leaf, np.float64).reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)])

    def unflatten(self, point: np.ndarray) -> PyTree:
        """A point as NumPy arrays in the structure and dtypes of w0."""
        return jax.device_get(self._unravel(jnp.asarray(point, self._flat_dtype)))

    @property
    def units(self) -> np.ndarray:
        """A change in each parameter that is neither large nor small."""
        return np.ones(self.size)

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(self._values, points)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(self._gradients, points)

    def hessian_times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return np.asarray(self._product(self._cast(point), self._cast(vector)), np.float64)

    def derivatives(self, point: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """The value, gradient and Hessian, and the size of the terms that were summed for the value."""
        value, gradient, hessian = (np.asarray(a, np.float64)[()] for a in self._derivatives(self._cast(point)))
        return value, gradient, hessian, abs(value)

    def _cast(self, points: np.ndarray) -> np.ndarray:
        return points.astype(self._flat_dtype)

    def _in_batches(self, function: Callable[[Array], Array], points: np.ndarray) -> np.ndarray:
        size = min(self.batch, 128)  # always the same, so that one shape is compiled
        padded = self._cast(points)[np.arange(math.ceil(len(points) / size) * size) % len(points)]
        parts = [np.asarray(function(batch), np.float64) for batch in padded.reshape(-1, size, self.size)]
        return np.concatenate(parts)[: len(points)]

    def _flat(self, point: Array) -> Array:
        return self.scalar(self._unravel(point))

    @cached_property
    def _values(self) -> Callable[..., Array]:
        return jax.jit(jax.vmap(self._flat))

    @cached_property
    def _gradients(self) -> Callable[..., Array]:
        return jax.jit(jax.vmap(jax.grad(self._flat)))

    @cached_property
    def _product(self) -> Callable[..., Array]:
        return jax.jit(lambda point, vector: jax.jvp(jax.grad(self._flat), (point,), (vector,))[1])

    @cached_property
    def _derivatives(self) -> Callable[..., Array]:
        def derivatives(point: Array) -> tuple[Array, ...]:
            (value, gradient), linear = jax.linearize(jax.value_and_grad(self._flat), point)
            axes = jnp.eye(self.size, dtype=point.dtype)
            return value, gradient, jax.lax.map(linear, axes, batch_size=min(self.batch, self.size))[1]

        return jax.jit(derivatives)


def _largest_array(program: Any) -> int:
    sizes = [1]
    for equation in program.eqns:
        sizes += [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]
        sizes += [_largest_array(inner) for inner in jax.tree.leaves(equation.params) if hasattr(inner, "eqns")]
    return max(sizes)
