"""How runs are stacked into groups, and where each group runs."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxglm.analysis.sweeps.plans import Course
from jaxglm.analysis.sweeps.programs import numbers_in
from jaxglm.arrays import Array, PyTree
from jaxglm.design import devices
from jaxglm.design.sparse import Sparse
from jaxglm.design.threads import WORKERS
from jaxglm.solvers.gradient_descent import Descent
from jaxglm.solvers.minibatches import storage
from jaxglm.tracing import Traced

_MOST_HELD = 2**26  # numbers that a group may hold while its losses and metrics are evaluated on a CPU
_MOST_PREDICTORS = 64  # for one row and core: more do not make the matrix products any faster


class Placement(NamedTuple):
    shared: Sharding | jax.Device  # a whole copy on each device
    spread: Sharding | jax.Device  # for arrays of seeds × settings × ...
    devices: int  # over which the settings are spread
    cores: int  # how many groups run at once

    def place(self, leaf: Array) -> Array:
        is_spread = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
        return leaf if is_spread else jax.device_put(leaf, self.shared)


class Work(NamedTuple):
    """How many numbers one run computes."""

    step: int
    record: int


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


def work_of(course: Course) -> Work:
    loss, w0 = course.loss, course.starts[0]
    size, f = sum(leaf.size for leaf in jax.tree.leaves(w0)), course.objective
    if f is not None:
        rows, classes = f.design.shape[0], size // len(w0)
        step, record = (loss.batch_size or course.host_batch_size or rows) * classes, rows * classes
    else:
        step, record = _numbers(loss.on_batch), _numbers(loss.on_all)
    return Work(step + 4 * size, record + size + sum(map(_numbers, course.metrics.values())))


def grouped(course: Course, placement: Placement, settings: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The seeds and settings of each group, by number. All have one shape, so the last may repeat some."""
    seeds, lanes = len(course.starts), placement.cores * placement.devices
    rounds = -(-seeds * settings // (_most_runs(course) * lanes))
    most = -(-seeds * settings // (rounds * lanes)) * placement.devices
    # The runs of a seed share its minibatches, so they come first.
    columns = _equal_parts(settings, most, placement.devices)
    rows = _equal_parts(seeds, 1 if course.on_host else max(1, most // columns.shape[1]), 1)
    return [(row, column) for row in rows for column in columns]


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
    work, f, w0 = work_of(course), course.objective, course.starts[0]
    room = max(_MOST_HELD, devices.block_entries())
    if f is None:
        return max(1, min(devices.block_entries() // work.step, room // work.record))
    # A pass goes by blocks of rows, except that compiled code multiplies all the entries of a sparse X at once.
    stored, classes = storage(f), w0.size // len(w0)
    entries = max(stored.shape[0], len(stored.values)) if isinstance(stored, Sparse) and not course.on_host else 0
    held = 4 * (w0.size + entries * classes) + sum(map(_numbers, course.metrics.values()))
    return max(1, min(room // held, room if devices.has_accelerator() else _MOST_PREDICTORS // classes))


def _equal_parts(n: int, most: int, multiple: int) -> np.ndarray:
    count = -(-n // most)
    return np.resize(np.arange(n), (count, multiple * -(-n // (count * multiple))))


def _numbers(function: Any) -> int:
    return numbers_in(function.program.jaxpr) if isinstance(function, Traced) else 0
