"""Where arrays are: the one place that tells the CPU from an accelerator."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxglm.arrays import Array

_CACHED_ENTRIES = 2**17  # a block this size stays in a core's own cache
_ACCELERATOR_ENTRIES = 2**27  # an accelerator wants large blocks, but each makes a weighted copy of itself
# These loops compile sooner at a lower level, and run as fast.
_HOST_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 13):  # the versions that are known to take the option
    # Otherwise a library takes the sums as well as the products, and over a few classes it is four times slower.
    _HOST_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"


def has_accelerator() -> bool:
    """Whether compiled code should take the shapes that suit one. Tests force it through `jax.default_backend`."""
    return jax.default_backend() != "cpu"


def block_entries() -> int:
    """How many numbers compiled code should work on at a time."""
    return _ACCELERATOR_ENTRIES if has_accelerator() else _CACHED_ENTRIES


@cache
def host() -> jax.sharding.Sharding | None:
    """Where work on NumPy data is compiled for, even if a GPU is present. None if JAX was denied the CPU."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.zeros((), np.float32), device).sharding


def jit_for_host(function: Callable[..., Any], static_argnums: int | tuple[int, ...] = ()) -> Callable[..., Any]:
    """`jax.jit` for work on NumPy data."""
    return jax.jit(function, static_argnums=static_argnums, out_shardings=host(), compiler_options=_HOST_OPTIONS)


def is_on_accelerator(array: object) -> bool:
    """Whether this is a JAX array anywhere but on the first CPU device, which NumPy reads in place."""
    if isinstance(array, np.ndarray) or not isinstance(array, jax.Array) or is_traced(array):
        return False
    return (own := host()) is None or array.sharding.device_set != own.device_set


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def beside(array: jax.Array) -> jax.sharding.Sharding:
    """A whole copy on each of this array's devices."""
    sharding = array.sharding
    return jax.NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def send(array: Array, sharding: jax.sharding.Sharding) -> Array:
    """The array on those devices, with all its digits."""
    if is_traced(array) or (isinstance(array, jax.Array) and array.sharding == sharding):
        return array
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
