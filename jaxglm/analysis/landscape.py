"""Any scalar function of a pytree, as the instruments see it: a function of flat NumPy vectors, many at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxglm.analysis.rounding import shaken
from jaxglm.arrays import Array, PyTree, as_float
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import Function

# Up to this many parameters a Hessian is formed; beyond, only its products with vectors.
MOST_DENSE = 1024
# How many entries one intermediate array may have, over all the points of a batch.
_HOST_ENTRIES, _ACCELERATOR_ENTRIES = 2**22, 2**27


def gaussian_noise(*shape: int, seed: int = 0) -> np.ndarray:
    """A common seed could reproduce the user's own simulated data, which is no random probe."""
    return np.random.default_rng(0x9E3779B97F4A7C15 + seed).standard_normal(shape)


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


@contextmanager
def precision(f: Function, w0: PyTree) -> Iterator[None]:
    """Where an instrument runs: in float64 for an objective or a float64 start, and never in a GPU's TF32."""
    wide = isinstance(f, Objective) or any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(w0))
    with (
        jax.enable_x64(wide or jax.enable_x64.value),
        jax.default_matmul_precision("highest" if on_accelerator() else jax.default_matmul_precision.value),
        nullcontext() if on_accelerator() else single_threaded_blas(),  # idle BLAS threads would slow XLA's
        np.errstate(all="ignore"),
    ):
        yield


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
        self.rounding = 16 * self.size**0.5 * self.eps  # of an eigenvalue, relative to the largest
        self.batch = max(1, (_ACCELERATOR_ENTRIES if on_accelerator() else _HOST_ENTRIES) // self.width)
        self._programs: dict[Callable[..., Any], Callable[..., Any]] = {}

    def _inspect(self) -> tuple[Any, int]:
        """The dtype of f's value, and the entries of the largest array that one evaluation makes."""
        try:
            result = jax.eval_shape(lambda w: self.f(w), self.w0)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise InputError("JAX cannot trace f. Write it with jax.numpy, and jnp.where in place of `if`.") from error
        if getattr(result, "shape", None) != ():
            raise InputError(f"f must return one number, not {result}. Sum or average the losses.")
        # Among so many points, an array that all of them share counts for nothing.
        many = jax.ShapeDtypeStruct((2**20, self.size), self._flat_dtype)
        width = _largest_array(jax.make_jaxpr(jax.vmap(self._flat))(many)) // len(many)
        return result.dtype if jnp.issubdtype(result.dtype, jnp.floating) else self.dtype, max(self.size, width)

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
        """A point, or a row of points, as NumPy arrays in the structure and dtypes of w0."""
        leaves, structure = jax.tree.flatten(self.w0)
        parts = zip(np.split(point, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1), leaves, strict=True)
        return structure.unflatten(part.reshape(point.shape[:-1] + w.shape).astype(w.dtype) for part, w in parts)

    def noise(self, count: int, seed: int) -> Array:
        """Random directions, as `hessian_times` takes them."""
        return jnp.asarray(gaussian_noise(count, self.size, seed=seed), jnp.promote_types(self._flat_dtype, np.float32))

    @property
    def units(self) -> np.ndarray:
        """A change in each parameter that is neither large nor small."""
        return np.ones(self.size)

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(_values, points)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(_gradients, points)

    def shaken_values(self, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """The values at a few points, under the rounding errors that a vector of signs picks."""
        return self._run(_shaken_values, points, signs)

    def hessian_times(self, point: np.ndarray, vectors: Array) -> Array:
        """The Hessian's product with each row. Both stay on the device."""
        return self._program(_hessian_products)(point.astype(self._flat_dtype), vectors)

    def derivatives(self, point: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """The value, gradient and Hessian, and the size of the terms that were summed for the value."""
        groups = -(-self.size // self.batch)
        axes = np.resize(np.eye(self.size), (groups, -(-self.size // groups), self.size))
        value, gradient, hessian = self._run(_derivatives, point, axes)
        return value[()], gradient, hessian, abs(value)

    def _in_batches(self, function: Callable[..., Array], points: np.ndarray) -> np.ndarray:
        size = min(self.batch, 128)  # always the same, so that one shape is compiled
        batches = np.resize(points, (math.ceil(len(points) / size), size, self.size))
        return np.concatenate([self._run(function, batch) for batch in batches])[: len(points)]

    def _run(self, function: Callable[..., PyTree], *arrays: np.ndarray) -> PyTree:
        result = self._program(function)(*(array.astype(self._flat_dtype) for array in arrays))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), result)

    def _program(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        if function not in self._programs:
            self._programs[function] = self._bind(function)
        return self._programs[function]

    def _bind(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function`, compiled, with f of a flat point as its first argument."""
        return jax.jit(partial(function, self._flat))

    def _flat(self, point: Array) -> Array:
        return self.scalar(self._unravel(point))


def _values(f: Function, points: Array) -> Array:
    return jax.vmap(f)(points)


def _shaken_values(f: Function, points: Array, signs: Array) -> Array:
    return jax.lax.map(lambda point: shaken(f, point, signs), points)


def _gradients(f: Function, points: Array) -> Array:
    return jax.vmap(jax.grad(f))(points)


def hessian_times(f: Function, point: Array, vector: Array) -> Array:
    return jax.jvp(jax.grad(f), (point,), (vector.astype(point.dtype),))[1].astype(vector.dtype)


def _hessian_products(f: Function, point: Array, vectors: Array) -> Array:
    return jax.vmap(partial(hessian_times, f, point))(vectors)


def _derivatives(f: Function, point: Array, axes: Array) -> tuple[Array, ...]:
    """`axes` holds the unit vectors, in groups that fit in memory."""
    gradient, times = jax.linearize(jax.grad(f), point)
    return f(point), gradient, jax.lax.map(jax.vmap(times), axes).reshape(-1, point.size)[: point.size]


def _largest_array(program: Any) -> int:
    sizes = [1]
    for equation in program.eqns:
        sizes += [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]
        sizes += [_largest_array(inner) for inner in jax.tree.leaves(equation.params) if hasattr(inner, "eqns")]
    return max(sizes)
