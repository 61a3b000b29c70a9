"""A design held in one array."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, as_float, even_slices, matmul, namespace
from jaxglm.design import fused
from jaxglm.design.base import Design, add, rows_of

T = TypeVar("T")

# A block is read twice, so it should stay in the last-level cache; smaller ones cost more calls into XLA.
_BLOCK_ENTRIES = 2**20
# The weighted copy that `gram` makes should stay in a core's own cache.
_GRAM_ENTRIES = 2**16
# A mean this many times the spread costs the Gram matrix two of its sixteen digits.
_LARGE_MEAN = 10


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dense(Design):
    """`values − shift`. NumPy values, of any dtype and memory order, are only converted a block at a time."""

    values: Array
    shift: Array | None = None
    stored_as: Any = field(default=None, metadata={"static": True})  # the dtype before a conversion

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def on_host(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @property
    def block_rows(self) -> int:
        if not self.on_host:
            return max(1, self.shape[0])
        fitting = _BLOCK_ENTRIES // max(1, self.shape[1])
        return min(65536, max(1024, 1 << fitting.bit_length() >> 1))

    @property
    def rounding(self) -> float:
        single = (self.values.dtype if self.stored_as is None else self.stored_as) == np.float32
        return float(np.finfo(np.float32 if single else np.float64).eps)

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        if not (isinstance(function, Partial) and combine is add):
            return super().reduce(function, *row_arrays, combine=combine)
        if not self.on_host:
            return fused.sum_on_device(Partial(_on_values, function, self.shift), self.values, row_arrays)
        if not fused.is_worth_fusing(self.values):
            return super().reduce(function, *row_arrays)
        total, rest = fused.sum_in_place(Partial(_on_values, function, self.shift), self.values, row_arrays)
        return add(total, self.take_rows(rest).reduce(function, *rows_of(row_arrays, rest)))

    def take_rows(self, rows: slice | np.ndarray) -> "Dense":
        values = self.values[rows]
        if self.on_host and isinstance(rows, slice) and rows.step and values.strides[1] != values.itemsize:
            values = np.asfortranarray(values)  # a stride through column-major data wastes each cache line
        return replace(self, values=values)

    def take_columns(self, columns: np.ndarray) -> "Dense":
        return Dense(self.values[:, columns], None if self.shift is None else self.shift[columns])

    def block(self, rows: slice) -> "Dense":
        values = np.asarray(self.values[rows], np.float64) if self.on_host else as_float(self.values[rows])
        return Dense(values if self.shift is None else values - self.shift)

    def centred(self) -> tuple[Design, np.ndarray]:
        # Any typical value will do as the shift, and subtracting it costs a copy of every block.
        sample = np.sort(np.asarray(self.values[:: 1 + self.shape[0] // 128], np.float64), axis=0)
        low, middle, high = (
            sample[len(sample) // 10],
            sample[len(sample) // 2],
            sample[-1 - len(sample) // 10],
        )
        far = abs(middle) > _LARGE_MEAN * (high - low)
        shift = np.where(far, middle, 0.0)
        return (self.shifted(shift) if far.any() else self), shift

    def shifted(self, shift: np.ndarray) -> "Dense":
        return replace(self, shift=shift)

    def dot(self, w: Array) -> Array:
        return matmul(self.values, w)

    def transpose_dot(self, r: Array) -> Array:
        return matmul(r.T, self.values).T

    def gram(self, h: Array | None) -> Array:
        x = self.values
        if h is None:
            return matmul(x.T, x)
        if namespace(x, h) is not np or x.size < _GRAM_ENTRIES // 2:
            return matmul(x.T * h, x)
        # NumPy calls the symmetric product, at half the work, when both factors are the same array.
        symmetric = h.min(initial=0) >= 0
        factor = np.sqrt(h) if symmetric else h
        total: Any = 0
        most = max(1024, _GRAM_ENTRIES // max(1, x.shape[1]))
        for rows in even_slices(len(x), most):
            scaled = x[rows] * factor[rows, None]
            total += matmul(scaled.T, scaled if symmetric else x[rows])
        return total

    def to_array(self) -> Array:
        return self.values


def _on_values(function: Callable[..., T], shift: Array | None, values: Array, *row_arrays: Array) -> T:
    return function(Dense(values, shift).block(slice(None)), *row_arrays)
