"""How runs are stacked into groups, and where each group runs."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxglm.analysis.sweeps.plans import Course
from jaxglm.analysis.sweeps.programs import numbers_read
from jaxglm.arrays import Array, PyTree
from jaxglm.design import devices
from jaxglm.design.sparse import Sparse
from jaxglm.design.threads import WORKERS
from jaxglm.solvers.gradient_descent import Descent
from jaxglm.solvers.minibatches import storage

_MOST_HELD = 2**26  # numbers that a group may hold on a CPU
_MOST_PREDICTORS = 64  # for one row and core: more do not make the matrix products any faster


class Placement(NamedTuple):
    shared: Sharding | jax.Device  # a whole copy on each device
    spread: Sharding | jax.Device  # for arrays of seeds × settings × ...
    devices: int  # over which the settings are spread
    cores: int  # how many groups run at once

    def place(self, leaf: Array) -> Array:
        is_spread = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
        return leaf if is_spread else jax.device_put(leaf, self.shared)


def placement_of(course: Course) -> Placement:
    arrays = [leaf for leaf in jax.tree.leaves((course.loss, course.metrics)) if isinstance(leaf, jax.Array)]
    for array in arrays:
        if len(array.sharding.device_set) > 1:  # rows that are sharded already stay so
            return Placement(devices.beside(array), devices.beside(array), 1, 1)
    local, accelerated = jax.local_devices(), any(map(devices.is_on_accelerator, arrays))
    if accelerated and (host := devices.host()):
        local = [device for device in local if device not in host.device_set]
    if len(local) == 1 or course.on_host:
        takes_turns = accelerated or devices.has_accelerator() or course.on_host
        return Placement(local[0], local[0], 1, 1 if takes_turns else WORKERS)
    mesh = Mesh(np.array(local), ("runs",))
    return Placement(NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P(None, "runs")), len(local), 1)


def grouped(course: Course, placement: Placement, settings: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The seeds and settings of each group, by number. All have one shape, so the last may repeat some."""
    seeds, lanes = len(course.starts), placement.cores * placement.devices
    rounds = -(-seeds * settings // (_most_runs(course) * lanes))
    most = -(-seeds * settings // (rounds * lanes)) * placement.devices
    # The runs of a seed share its minibatches, so they come first.
    columns = _equal_parts(settings, most, placement.devices)
    rows = _equal_parts(seeds, 1 if course.on_host else max(1, most // columns.shape[1]), 1)
    return [(row, column) for row in rows for column in columns]


def records_take_turns(course: Course) -> bool:
    """Whether the losses and metrics are too large for a core's cache to hold those of a whole group."""
    is_large = course.work.loss + course.work.metrics > devices.block_entries()
    return is_large and course.objective is None and not devices.has_accelerator()


def stacked(descents: list[Descent]) -> tuple[list[Any], tuple[int | None, ...]]:
    """Each leaf of all the descents, and its axis for `vmap`. An array that they all share is not repeated."""
    columns = list(zip(*map(jax.tree.leaves, descents), strict=True))
    axes = tuple(None if np.ndim(c[0]) and all(leaf is c[0] for leaf in c) else 0 for c in columns)
    return [c[0] if axis is None else stack(*c) for c, axis in zip(columns, axes, strict=True)], axes


def stack(*leaves: PyTree) -> PyTree:
    is_key = jax.dtypes.issubdtype(leaves[0].dtype, jax.dtypes.prng_key)
    return jax.numpy.stack(leaves) if is_key else np.stack(leaves)


def _most_runs(course: Course) -> int:
    """On one core, as many as stay in its cache. On an accelerator, as many as fit its memory."""
    work, f, w0, large = course.work, course.objective, course.starts[0], devices.has_accelerator()
    room = max(_MOST_HELD, devices.block_entries())
    if f is None and large:
        return max(1, room // max(work.step, work.loss + work.metrics))
    if f is None:  # where reading the data is most of the work, as in a linear model, many runs should share that
        sharing = min(8 * numbers_read(course.loss.on_batch) // work.step, _MOST_PREDICTORS, room // work.step)
        return max(1, devices.block_entries() // work.step, sharing)
    # A pass goes by blocks of rows, except that compiled code multiplies all the entries of a sparse X at once.
    stored, classes = storage(f), w0.size // len(w0)
    entries = max(stored.shape[0], len(stored.values)) if isinstance(stored, Sparse) and not course.on_host else 0
    held = 4 * (w0.size + entries * classes) + work.metrics
    return max(1, min(room // held, room if large else _MOST_PREDICTORS // classes))


def _equal_parts(n: int, most: int, multiple: int) -> np.ndarray:
    count = -(-n // most)
    return np.resize(np.arange(n), (count, multiple * -(-n // (count * multiple))))
