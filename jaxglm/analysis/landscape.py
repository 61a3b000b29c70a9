"""Any scalar function of a pytree, as the instruments see it: a function of flat NumPy vectors, many at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxglm.analysis.rounding import shaken
from jaxglm.arrays import Array, PyTree
from jaxglm.design import devices
from jaxglm.design.moments import column_moments
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError
from jaxglm.families.base import CLASSES
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import Function, prepared, starting_point
from jaxglm.solvers.losses import on_device, traced_number
from jaxglm.solvers.optimizers import value_dtype
from jaxglm.tracing import jitted, traced

MOST_DENSE = 1024  # up to this many parameters a Hessian is formed; beyond, only its products with vectors
_MOST_POINTS = 128  # at a time; more would not make the matrix products any more efficient


@contextmanager
def precision(f: Callable[..., Array], w0: PyTree, products: str | None = "highest") -> Iterator[None]:
    """Where an instrument runs: in float64 for an objective or a float64 start, and by default not in a GPU's TF32."""
    wide = isinstance(f, Objective) or any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(w0))
    with (
        jax.enable_x64(wide or jax.enable_x64.value),
        jax.default_matmul_precision(products),
        single_threaded_blas(),  # idle BLAS threads would slow XLA's
        np.errstate(all="ignore"),
    ):
        yield


def landscape_of(f: Callable[..., Array], w0: PyTree, data: PyTree = None) -> "Landscape":
    """Of f as it computes now."""
    w0, data = checked_start(f, w0), on_device(data)
    if isinstance(f, Objective):
        return ObjectiveLandscape(prepared(f, w0, data), w0)
    function = traced_number(f, w0, data)
    return Landscape(prepared(function, w0, data), w0, function.results.dtype)


def checked_start(f: Callable[..., Array], w0: PyTree) -> PyTree:
    """As floating-point arrays, which for an objective are NumPy's float64."""
    if devices.is_traced(w0):
        raise InputError(
            "This cannot run under jit, vmap or grad. Call it outside, or use gradient_descent or sharpness."
        )
    if isinstance(f, Objective):
        w0, columns, classes = np.asarray(w0, np.float64), f.design.shape[1], f.family.support is CLASSES
        if w0.ndim != 1 + classes or len(w0) != columns:
            raise InputError(
                f"w0 has shape {w0.shape}, and must be ({columns},{' classes' * classes}): "
                "a row for each column of X, after one for the intercept if there is one."
            )
    else:
        w0 = starting_point(f, w0)
    leaves = jax.device_get(jax.tree.leaves(w0))
    if not (any(leaf.size for leaf in leaves) and all(np.isfinite(leaf).all() for leaf in leaves)):
        raise InputError("w0 is empty or not finite. Pass the parameters to start from, such as zeros.")
    return w0


def check_first_values(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"f(w0) is {values[~np.isfinite(values)][0]}. Start inside f's domain, and check the data for NaN "
            "and for a response outside the family's range."
        )


class Landscape:
    """f near w0. Points are rows of a float64 array, and so are the results, whatever precision f computes in."""

    def __init__(self, f: Function, w0: PyTree, result_dtype: Any = np.float64) -> None:
        self.f, self.w0, dtypes = f, w0, [leaf.dtype for leaf in jax.tree.leaves(w0)]
        self.start = self.flatten(w0)
        self.size, self._flat_dtype = self.start.size, jnp.result_type(*dtypes)
        self.dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        self.eps = max(float(jnp.finfo(d).eps) for d in (self.dtype, result_dtype))
        self.rounding = 16 * self.size**0.5 * self.eps  # of an eigenvalue, relative to the largest
        self._flat = flat = Partial(_at_flat, f, w0)
        self._program = cache(lambda function, **static: jitted(function, flat, **static))

    @cached_property
    def width(self) -> int:
        """The entries of the largest array that one evaluation makes."""
        # Among so many points, an array that all of them share counts for nothing.
        many = jax.ShapeDtypeStruct((2**20, self.size), self._flat_dtype)
        return max(self.size, _largest_array(jax.make_jaxpr(_values)(self._flat, many).jaxpr) // len(many))

    @property
    def units(self) -> np.ndarray:
        """A change in each parameter that is neither large nor small."""
        return np.ones(self.size)

    def check_start(self) -> None:
        check_first_values(self.values(self.start[None]))

    def value(self, point: np.ndarray) -> float:
        return self.values(point[None])[0]

    def flatten(self, tree: PyTree) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])

    def unflatten(self, point: np.ndarray) -> PyTree:
        """A point, or a row of points, as NumPy arrays in the structure and dtypes of w0."""
        leaves, structure = jax.tree.flatten(self.w0)
        parts = zip(np.split(point, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1), leaves, strict=True)
        return jax.tree.unflatten(structure, (a.reshape(point.shape[:-1] + w.shape).astype(w.dtype) for a, w in parts))

    def noise(self, count: int, seed: int) -> Array:
        """Random directions. A common seed could reproduce the user's own simulated data, which is no random probe."""
        normal = np.random.default_rng(0x9E3779B97F4A7C15 + seed).standard_normal((count, self.size))
        return jnp.asarray(normal, value_dtype(self.w0))

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(points, gradients=False)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self._in_batches(points, gradients=True)

    def shaken_values(self, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """The values at a few points, under the rounding errors that a vector of signs picks."""
        return self._run(_shaken_values, points, signs)

    def hessian_times(self, point: np.ndarray, vectors: Array) -> Array:
        """The Hessian's product with each row. Both stay on the device."""
        return self._program(_hessian_products, batch=self._product_batch)(point.astype(self._flat_dtype), vectors)

    def derivatives(self, point: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """The value, gradient and Hessian, and the size of the terms that were summed for the value."""
        found = self._program(_derivatives, batch=self._product_batch)(point.astype(self._flat_dtype))
        value, gradient, hessian = (np.asarray(part, np.float64) for part in found)
        return value[()], gradient, hessian, abs(value)

    @property
    def _batch(self) -> int:
        return min(max(1, max(2**22, devices.block_entries()) // self.width), _MOST_POINTS)

    @property
    def _product_batch(self) -> int:
        """A product with the Hessian makes several arrays for each of f's own, and all should stay in the cache."""
        return min(max(5, 4 * devices.block_entries() // self.width), self._batch)

    def _in_batches(self, points: np.ndarray, gradients: bool) -> np.ndarray:
        size = 1 if len(points) == 1 else self._batch  # so that two shapes are compiled
        batches = np.resize(points, (math.ceil(len(points) / size), size, self.size))
        found = [self._run(_gradients if gradients else _values, batch) for batch in batches]
        return np.concatenate(found)[: len(points)]

    def _run(self, function: Callable[..., Array], *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(self._program(function)(*(array.astype(self._flat_dtype) for array in arrays)), np.float64)


class ObjectiveLandscape(Landscape):
    """Many points share one pass over the data, wherever and however those are stored."""

    f: Objective

    @cached_property
    def width(self) -> int:
        return max(self.size, self.f.design.shape[0] * self.size // len(self.w0))

    @cached_property
    def units(self) -> np.ndarray:
        """What moves the linear predictor by about 1."""
        spread = np.sqrt(column_moments(self.f.design, None)[1] / self.f.design.shape[0])
        return np.repeat(1 / np.where(spread > 0, spread, 1), self.size // len(self.w0))

    def shaken_values(self, points: np.ndarray, signs: np.ndarray) -> np.ndarray:
        family, design = self.f.family, self.f.design
        eta = np.ones(design.n_predictors if isinstance(design, Layout) else self.w0.shape[1:])
        row = eta, np.ones(self.f.y.shape[1:])
        loss = traced(lambda eta, y, signs: shaken(family.row_loss, signs, eta, y), *row, signs)
        return type(self)(replace(self.f, family=replace(family, loss=loss, parameter=signs)), self.w0).values(points)

    def hessian_times(self, point: np.ndarray, vectors: Array) -> Array:
        return self.f.hessian_times(point.reshape(self.w0.shape), np.asarray(vectors))

    def derivatives(self, point: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        value, gradient, hessian, sizes = self.f.derivatives(point.reshape(self.w0.shape))
        return value, gradient, np.asarray(hessian), sizes.loss + abs(value)

    def _in_batches(self, points: np.ndarray, gradients: bool) -> np.ndarray:
        results = []
        for batch in np.split(points, range(_MOST_POINTS, len(points), _MOST_POINTS)):
            count = 1 if len(points) == 1 else self.f.design.padded(len(batch), _MOST_POINTS)
            padded = np.resize(batch, (count, *self.w0.shape))
            found = self.f.at_points(padded, values=not gradients, gradients=gradients)
            results.append((found.gradient if gradients else found.value)[: len(batch)])
        return np.concatenate(results)


def _at_flat(f: Function, like: PyTree, point: Array) -> Array:
    return f(ravel_pytree(like)[1](point)).astype(point.dtype)


def _gradient(f: Function, point: Array) -> Array:
    try:
        return jax.grad(f)(point)
    except ValueError:  # reverse mode cannot run a while loop backwards
        try:
            return jax.jacfwd(f)(point)
        except ValueError as error:
            raise InputError(
                f"JAX cannot differentiate f. Give that part a jax.custom_jvp. Its reason: {error}"
            ) from error


def hessian_at(f: Function, point: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The gradient, and the Hessian's product with a vector. What all products share is computed once."""
    gradient, times = jax.linearize(partial(_gradient, f), point)
    return gradient, lambda vector: times(vector.astype(point.dtype)).astype(vector.dtype)


def over_rows(times: Callable[[Array], Array], vectors: Array, batch: int) -> Array:
    """In batches of one size, so that `times` is compiled once."""
    count = math.ceil(len(vectors) / batch)
    batches = jnp.resize(vectors, (count, math.ceil(len(vectors) / count), vectors.shape[1]))
    return jax.lax.map(jax.vmap(times), batches).reshape(-1, vectors.shape[1])[: len(vectors)]


def _values(f: Function, points: Array) -> Array:
    return jax.vmap(f)(points)


def _shaken_values(f: Function, points: Array, signs: Array) -> Array:
    return jax.lax.map(partial(shaken, f, signs), points)


def _gradients(f: Function, points: Array) -> Array:
    return jax.vmap(partial(_gradient, f))(points)


def _hessian_products(f: Function, point: Array, vectors: Array, *, batch: int) -> Array:
    return over_rows(hessian_at(f, point)[1], vectors, batch)


def _derivatives(f: Function, point: Array, *, batch: int) -> tuple[Array, Array, Array]:
    gradient, times = hessian_at(f, point)
    return f(point), gradient, over_rows(times, jnp.eye(point.size, dtype=point.dtype), batch)


def _largest_array(program: Any) -> int:
    sizes = [1]
    for equation in program.eqns:
        sizes += [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]
        sizes += map(_largest_array, jaxprs_in_params(equation.params))
    return max(sizes)
