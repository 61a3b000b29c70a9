"""Work on arrays with a value for each row that needs no X. It runs where they are, on a device as one program."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, PyTree, namespace


def over_vectors(function: Callable[..., PyTree], /, *arrays: PyTree, **static: Any) -> PyTree:
    """Call a module-level function that is written for both NumPy and JAX. What it returns stays on the device."""
    if namespace(*arrays) is np:
        with np.errstate(all="ignore"):
            return function(*arrays, **static)
    with jax.enable_x64(True):
        return _compiled(function, tuple(static))(*arrays, **static)


def summarised(function: Callable[..., PyTree], /, *arrays: PyTree, **static: Any) -> PyTree:
    """Likewise for a small result, which comes to the host."""
    result = over_vectors(function, *arrays, **static)
    return result if namespace(*arrays) is np else jax.device_get(result)


@cache
def _compiled(function: Callable[..., PyTree], static: tuple[str, ...]) -> Callable[..., PyTree]:
    return jax.jit(function, static_argnames=static)


def tally(codes: Array, weights: Array | None, length: int) -> Array:
    """The weight of each code, or its count."""
    if namespace(codes, weights) is np:
        return np.bincount(codes.astype(np.intp, copy=False), weights, length)
    return jnp.bincount(codes.astype(int), weights, length=length)
