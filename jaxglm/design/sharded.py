"""A dense design whose rows stay on several devices, in one process or several."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxglm.arrays import Array, PyTree
from jaxglm.design import compiled, devices
from jaxglm.design.base import Design, as_array, split_rows
from jaxglm.design.dense import Dense
from jaxglm.design.passes import Pass, add
from jaxglm.errors import InputError

_ROWS, _WHOLE = PartitionSpec("rows"), PartitionSpec()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sharded(Design):
    """Device i holds the next `counts[i]` rows, padded to a common length. The padding is never read."""

    values: jax.Array
    counts: tuple[int, ...] = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    shift: Array | None = None

    @classmethod
    def of(cls, parts: Sequence[jax.Array], counts: Sequence[int], owners: Any) -> "Sharded | Dense":
        """From this process's parts, each on its device already. `counts` and `owners` are everyone's."""
        if len(counts) == 1:
            return Dense(parts[0])
        mesh, longest = Mesh(np.array(owners), ("rows",)), max(1, *counts)
        with jax.enable_x64(True):
            padded = [_with_rows(part, longest) for part in parts]
            shape = (longest * len(counts), parts[0].shape[1])
            values = jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _ROWS), padded)
        return cls(values, tuple(counts), mesh)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.counts), self.values.shape[1]

    @property
    def on_host(self) -> bool:
        return False

    @property
    def is_sharded(self) -> bool:
        return True

    @property
    def rounding(self) -> float:
        return Dense(self.values).rounding

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        return compiled.launch(self, task, row_arrays)

    def trace(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        starts, longest = np.cumsum([0, *self.counts[:-1]]), len(self.values) // len(self.counts)
        lengths, branch_of = np.unique(self.counts, return_inverse=True)

        def on_one_device(values: Array, shift: Array, task: Pass, row_arrays: PyTree) -> PyTree:
            index = jax.lax.axis_index("rows")

            def over(length: int) -> PyTree:
                start = jnp.asarray(starts)[index]
                own = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, length), row_arrays)
                result = Dense(values[:length], shift).trace(task, own)
                return result if task.combine else jax.tree.map(lambda leaf: _with_rows(leaf, longest), result)

            # Devices differ in their number of rows, and a shape must be known when it is compiled.
            result = jax.lax.switch(jnp.asarray(branch_of)[index], [functools.partial(over, int(n)) for n in lengths])
            return jax.tree.map(lambda leaf: leaf[None], result)

        specs = (_ROWS, _WHOLE, _WHOLE, _WHOLE)
        each = jax.shard_map(on_one_device, mesh=self.mesh, in_specs=specs, out_specs=_ROWS, check_vma=False)
        # Combining outside `shard_map` keeps derivatives right whichever side of it they are taken on.
        stacked, whole = each(self.values, self.shift, task, row_arrays), NamedSharding(self.mesh, _WHOLE)
        if task.combine is add:
            return jax.lax.with_sharding_constraint(jax.tree.map(lambda leaf: leaf.sum(axis=0), stacked), whole)
        stacked = jax.lax.with_sharding_constraint(stacked, whole)
        if task.combine is None:
            return jax.tree.map(lambda leaf: jnp.concatenate([leaf[i, :n] for i, n in enumerate(self.counts)]), stacked)
        return functools.reduce(task.merge, (jax.tree.map(itemgetter(i), stacked) for i in range(len(self.counts))))

    def place(self, array: Array) -> Array:
        return devices.send(array, NamedSharding(self.mesh, _WHOLE))

    def take_rows(self, rows: slice | np.ndarray) -> Design:
        chosen = split_rows(rows if isinstance(rows, slice) else np.asarray(rows), np.cumsum([0, *self.counts]))
        with jax.enable_x64(True):
            parts = [part[chosen[index]] for index, part in self._parts()]
        return replace(Sharded.of(parts, list(map(len, chosen)), self.mesh.devices), shift=self.shift)

    def take_columns(self, columns: np.ndarray) -> Design:
        with jax.enable_x64(True):
            parts = [part[:, columns] for _, part in self._parts()]
        taken = Sharded.of(parts, self.counts, self.mesh.devices)
        return taken if self.shift is None else replace(taken, shift=self.shift[columns])

    def centred(self) -> tuple[Design, np.ndarray]:
        few = self.take_rows(slice(None, None, 1 + self.shape[0] // 128))
        shift = Dense(np.asarray(few.map(as_array))).centred()[1]
        return (replace(self, shift=shift) if shift.any() else self), shift

    def shifted(self, shift: np.ndarray) -> Design:
        return replace(self, shift=shift)

    def _parts(self) -> Iterator[tuple[int, jax.Array]]:
        """This process's rows, by their device's position."""
        held = {shard.device: shard.data for shard in self.values.addressable_shards}
        for index, device in enumerate(self.mesh.devices):
            if device in held:
                yield index, held[device][: self.counts[index]]


def from_device_array(values: jax.Array) -> Design:
    """A matrix that is on one device stays there. One that is on several gets whole rows on each."""
    if not values.is_fully_addressable:
        raise InputError("X is spread over several processes. Pass each process's own rows to jaxglm.shard instead.")
    shards = sorted(values.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    owners = [shard.device for shard in shards]
    with jax.enable_x64(True):
        if values.sharding.shard_shape(values.shape) == (len(values) // len(shards), values.shape[1]):
            parts = [shard.data for shard in shards]
        else:
            parts = jax.device_put(jnp.array_split(jax.device_put(values, owners[0]), len(owners)), owners)
    return Sharded.of(parts, [len(part) for part in parts], owners)


def _with_rows(array: Array, count: int) -> Array:
    return array if len(array) == count else jnp.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))
