"""Where a compiled loop that reads the data again and again, such as a sweep's, should run."""

import math
from typing import TypeAlias

import jax
from jax.sharding import Sharding

from jaxglm.arrays import PyTree
from jaxglm.design import devices
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.threads import WORKERS
from jaxglm.design.views import View

Lane: TypeAlias = Sharding | jax.Device

_MOST_COPIED = 2**27


def lanes_for(data: PyTree) -> list[Lane]:
    """Where independent loops over these data can run side by side. A lone CPU appears once for each core."""
    arrays = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array)]
    if sharded := list(filter(_is_sharded, arrays)):  # every loop then needs all of their devices
        return [devices.beside(sharded[0])]
    local = jax.local_devices()
    if any(map(devices.is_on_accelerator, arrays)):
        host = devices.host()
        return [device for device in local if host is None or device not in host.device_set]
    return list(local) if len(local) > 1 or devices.has_accelerator() else WORKERS * list(local)


def placed(data: PyTree, lane: Lane) -> PyTree:
    """Rows that are sharded already stay so."""
    return jax.tree.map(lambda leaf: leaf if _is_sharded(leaf) else jax.device_put(leaf, lane), data)


def automatically_sharded(array: jax.Array) -> jax.Array:
    """The same shards. On the explicit axes of `jax.make_mesh`, gradients work only under `jax.set_mesh`."""
    if devices.is_traced(array) or not jax.sharding.get_abstract_mesh().empty:
        return array
    sharding = array.sharding
    if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes):
        return array
    mesh = jax.sharding.Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return jax.device_put(array, jax.NamedSharding(mesh, sharding.spec))


def loop_options() -> dict[str, int] | None:
    """For the compiler. On a CPU, these loops compile a quarter sooner at a lower level, and run as fast."""
    return None if devices.has_accelerator() else {"xla_backend_optimization_level": 1}


def stays_in_numpy(design: Design) -> bool:
    """Compiled code cannot read coded levels, needs a copy of X, and on one CPU trails SciPy on a sparse one."""
    if any(isinstance(leaf, Design) for leaf in jax.tree.leaves(design)):
        return True
    if not design.on_host or devices.has_accelerator() or jax.local_device_count() > 1:
        return False
    return not isinstance(storage(design), Dense) or math.prod(design.shape) > _MOST_COPIED


def storage(design: Design) -> Design:
    """The design that holds the entries of X."""
    while isinstance(design, View):
        design = design.inner
    return design


def _is_sharded(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
