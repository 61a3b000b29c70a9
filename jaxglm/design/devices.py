"""Where arrays are: the one place that tells the CPU from an accelerator."""

from functools import cache

import jax
import numpy as np

from jaxglm.arrays import Array

_CACHED_ENTRIES = 2**17  # a block this size stays in a core's own cache
_ACCELERATOR_ENTRIES = 2**27  # an accelerator wants large blocks, but each makes a weighted copy of itself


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
