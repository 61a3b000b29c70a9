"""A dense design whose rows stay on one device or several, in one process or several."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxglm.arrays import Array, even_slices
from jaxglm.design.base import Design, add, rows_of, split_rows
from jaxglm.design.dense import Dense
from jaxglm.design.fused import DEVICE_ENTRIES
from jaxglm.design.hosts import from_every_process
from jaxglm.errors import InputError

T = TypeVar("T")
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
    def of(cls, parts: Sequence[jax.Array], counts: Sequence[int], devices: Any) -> "Sharded":
        """From this process's parts, each on its device already. `counts` and `devices` are everyone's."""
        mesh, longest = Mesh(np.array(devices), ("rows",)), max(1, *counts)
        with jax.enable_x64(True):
            padded = [
                part if len(part) == longest else jnp.pad(part, ((0, longest - len(part)), (0, 0))) for part in parts
            ]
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

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        if isinstance(function, Partial) and combine is add:
            return _sum_over_devices(self, function, row_arrays)
        with jax.enable_x64(True):
            own = [
                _Fetching(part, self.shift).reduce(function, *rows_of(row_arrays, self._rows(index)), combine=combine)
                for index, part in self._parts()
            ]
        total = functools.reduce(combine, own)
        return total if self.values.is_fully_addressable else functools.reduce(combine, from_every_process(total))

    def place(self, array: Array) -> Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(self.mesh, _WHOLE), array.__getitem__)

    def take_rows(self, rows: slice | np.ndarray) -> Design:
        chosen = split_rows(rows, np.cumsum([0, *self.counts]))
        with jax.enable_x64(True):
            parts = [part[chosen[index]] for index, part in self._parts()]
        return replace(Sharded.of(parts, list(map(len, chosen)), self.mesh.devices), shift=self.shift)

    def take_columns(self, columns: np.ndarray) -> Design:
        with jax.enable_x64(True):
            parts = [part[:, columns] for _, part in self._parts()]
        taken = Sharded.of(parts, self.counts, self.mesh.devices)
        return taken if self.shift is None else replace(taken, shift=self.shift[columns])

    def centred(self) -> tuple[Design, np.ndarray]:
        shift = centring_shift(self)
        return (replace(self, shift=shift) if shift.any() else self), shift

    def _rows(self, index: int) -> slice:
        return slice(sum(self.counts[:index]), sum(self.counts[: index + 1]))

    def _parts(self) -> Iterator[tuple[int, jax.Array]]:
        """This process's rows, by their device's position."""
        held = {shard.device: shard.data for shard in self.values.addressable_shards}
        for index, device in enumerate(self.mesh.devices):
            if device in held:
                yield index, held[device][: self.counts[index]]


def from_device_array(values: jax.Array) -> Sharded:
    """A matrix that is on one device stays there. One that is on several gets whole rows on each."""
    if not values.is_fully_addressable:
        raise InputError("X is spread over several processes. Pass each process's own rows to jaxglm.shard instead.")
    shards = sorted(values.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    devices = [shard.device for shard in shards]
    with jax.enable_x64(True):
        if values.sharding.shard_shape(values.shape) == (len(values) // len(shards), values.shape[1]):
            parts = [shard.data for shard in shards]
        else:
            parts = jax.device_put(jnp.array_split(jax.device_put(values, devices[0]), len(devices)), devices)
    return Sharded.of(parts, [len(part) for part in parts], devices)


def centring_shift(design: Design) -> np.ndarray:
    """What `Dense` would subtract from each column, judged by a few rows."""
    few = design.take_rows(slice(None, None, 1 + design.shape[0] // 128))
    return Dense(few.map(lambda block: block.to_array())).centred()[1]


@jax.jit
def _sum_over_devices(design: Sharded, function: Callable[..., T], row_arrays: tuple[Array, ...]) -> T:
    starts = np.cumsum([0, *design.counts[:-1]])
    lengths, branch_of = np.unique(design.counts, return_inverse=True)

    def on_one_device(values: Array, shift: Array, function: Any, row_arrays: Any) -> Any:
        index = jax.lax.axis_index("rows")

        def over(length: int) -> Any:
            start = jnp.asarray(starts)[index]
            own = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, length), row_arrays)
            return Dense(values[:length], shift).reduce(function, *own)

        # Devices differ in their number of rows, and a shape must be known when it is compiled.
        total = jax.lax.switch(jnp.asarray(branch_of)[index], [functools.partial(over, int(n)) for n in lengths])
        return jax.tree.map(lambda leaf: leaf[None], total)

    specs = (_ROWS, _WHOLE, _WHOLE, _WHOLE)
    each = jax.shard_map(on_one_device, mesh=design.mesh, in_specs=specs, out_specs=_ROWS, check_vma=False)
    # Summing outside `shard_map` keeps derivatives right whichever side of it they are taken on.
    return jax.tree.map(
        lambda leaf: jax.lax.with_sharding_constraint(leaf.sum(axis=0), NamedSharding(design.mesh, _WHOLE)),
        each(design.values, design.shift, function, row_arrays),
    )


class _Fetching(Dense):
    """A block that computes on its device and answers in NumPy, for code that was not written to be traced."""

    @property
    def block_rows(self) -> int:
        return max(1, DEVICE_ENTRIES // max(1, self.shape[1]))

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        blocks = even_slices(self.shape[0], self.block_rows)
        with np.errstate(all="ignore"):
            return functools.reduce(combine, (function(self.block(b), *rows_of(row_arrays, b)) for b in blocks))

    def block(self, rows: slice) -> "_Fetching":
        values = self.values[rows].astype(jnp.float64)
        return _Fetching(values if self.shift is None else values - self.shift)

    def take_columns(self, columns: np.ndarray) -> "_Fetching":
        return _Fetching(self.values[:, columns])

    def dot(self, w: Array) -> np.ndarray:
        return np.array(super().dot(w))

    def transpose_dot(self, r: Array) -> np.ndarray:
        return np.array(super().transpose_dot(r))

    def gram(self, h: Array | None) -> np.ndarray:
        return np.array(super().gram(h))

    def to_array(self) -> np.ndarray:
        return np.asarray(self.values)
