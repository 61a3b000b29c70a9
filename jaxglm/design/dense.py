"""A design held in one array."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import iadd
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, PyTree, as_float, even_slices, matmul, namespace
from jaxglm.design import compiled, devices
from jaxglm.design.base import Design, rows_of
from jaxglm.design.passes import Pass, add
from jaxglm.design.threads import WORKERS, single_threaded_blas

# A block is read twice, so it should stay in the last-level cache; smaller ones cost more calls into XLA.
_BLOCK_ENTRIES = 2**20
# The weighted copy that `gram` makes should stay in a core's own cache.
_GRAM_ENTRIES = 2**16
_WAKING_ENTRIES = 2**18  # BLAS spreads a larger product over its threads
_FEW_ROWS = 2**15
# An accelerator keeps more of its cores busy on a batch of such products than on one tall one.
_BATCH_ROWS, _MOST_PARTIAL_SUMS = 8192, 2**24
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
    def is_small(self) -> bool:
        return self.on_host and len(self.values) <= _FEW_ROWS and self.values.dtype == np.float64

    @property
    def block_rows(self) -> int:
        if not self.on_host:
            return max(1, self.shape[0])
        n, p = self.shape[0], max(1, self.shape[1])
        cached = 1 << (_BLOCK_ENTRIES // p).bit_length() >> 1
        # A wide Gram matrix is dear to add up, so its blocks are taller, as far as memory and idle workers allow.
        tall = min(max(1024, min(2 * p, 8 * _BLOCK_ENTRIES // p)), -(-n // WORKERS))
        return min(65536, max(cached, tall, 1))

    @property
    def rounding(self) -> float:
        single = (self.values.dtype if self.stored_as is None else self.stored_as) == np.float32
        return float(np.finfo(np.float32 if single else np.float64).eps)

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        if not self.on_host:
            return compiled.launch(self, task, row_arrays)
        if not compiled.is_worth_fusing(task, self.values):
            # Once woken, BLAS's own threads spin for a tenth of a second, on the cores that the next job needs.
            with single_threaded_blas() if self.values.size > _WAKING_ENTRIES else nullcontext():
                return super().run(task, row_arrays)
        total, rest = compiled.sum_in_place(task, Partial(_block_of, self.shift), self.values, row_arrays)
        return add(total, self.take_rows(rest).run(task, rows_of(row_arrays, rest)))

    def trace(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        return compiled.over_blocks(task, Partial(_block_of, self.shift), self.values, row_arrays)

    def place(self, array: Array) -> Array:
        if self.on_host or devices.is_traced(self.values):
            return array
        return devices.send(array, devices.beside(self.values))

    def take_rows(self, rows: slice | np.ndarray) -> "Dense":
        values = self._at(rows)
        if self.on_host and isinstance(rows, slice) and rows.step and values.strides[1] != values.itemsize:
            values = np.asfortranarray(values)  # a stride through column-major data wastes each cache line
        return replace(self, values=values)

    def take_columns(self, columns: np.ndarray) -> "Dense":
        shift = None if self.shift is None else self.shift[columns]
        return replace(self, values=self._at((slice(None), columns)), shift=shift)

    def _at(self, index: Any) -> Array:
        with jax.enable_x64(True) if not self.on_host and self.values.dtype == np.float64 else nullcontext():
            return self.values[index]

    def block(self, rows: slice) -> "Dense":
        values = np.asarray(self.values[rows], np.float64) if self.on_host else as_float(self.values[rows])
        return Dense(values if self.shift is None else values - self.shift)

    def centred(self) -> tuple[Design, np.ndarray]:
        # Any typical value will do as the shift, and subtracting it costs a copy of every block.
        sample = np.sort(np.asarray(self._at(slice(None, None, 1 + self.shape[0] // 128)), np.float64), axis=0)
        n = len(sample)
        low, middle, high = sample[n // 10], sample[n // 2], sample[-1 - n // 10]
        far = abs(middle) > _LARGE_MEAN * (high - low)
        shift = np.where(far, middle, 0.0)
        return (self.shifted(shift) if far.any() else self), shift

    def shifted(self, shift: np.ndarray) -> "Dense":
        return replace(self, shift=shift)

    def dot(self, w: Array) -> Array:
        return matmul(self.values, w)

    def transpose_dot(self, r: Array) -> Array:
        return matmul(r, self.values) if r.ndim == 1 else tall_product(self.values, r)

    def gram(self, h: Array | None) -> Array:
        x = self.values
        if h is None:
            return tall_product(x, x)
        if namespace(x, h) is not np:
            if devices.has_accelerator():
                return tall_product(x * h[:, None], x)
            return matmul(jax.lax.optimization_barrier(x.T * h[None]), x)  # XLA's product is slow to transpose
        if x.size < _GRAM_ENTRIES // 2:
            return matmul(x.T * h, x)
        # NumPy calls the symmetric product, at half the work, when both factors are the same array.
        sign = 1 if h.min(initial=0) >= 0 else -1 if h.max() <= 0 else 0
        factor = np.sqrt(abs(h)) if sign else h
        precision = np.float32 if h.dtype == np.float32 else np.float64

        def product(rows: slice) -> np.ndarray:
            scaled = np.multiply(x[rows], factor[rows, None], dtype=precision)
            return matmul(scaled.T, scaled if sign else x[rows]).astype(np.float64, copy=False)

        p = x.shape[1]
        total = reduce(iadd, map(product, even_slices(len(x), max(1024, 2 * p, _GRAM_ENTRIES // p))))
        return -total if sign < 0 else total

    def to_array(self) -> Array:
        return self.values


def tall_product(a: Array, b: Array) -> Array:
    """aᵀb, for matrices with as many rows."""
    if namespace(a, b) is np or not devices.has_accelerator():
        return matmul(a.T, b)
    count = min(len(a) // _BATCH_ROWS, _MOST_PARTIAL_SUMS // max(1, a.shape[1] * b.shape[1]))
    if count < 2:
        return matmul(a.T, b)
    count = 1 << count.bit_length() - 1  # which divides a block
    end = len(a) - len(a) % count
    batches = (array[:end].reshape(count, end // count, array.shape[1]) for array in (a, b))
    return matmul(next(batches).mT, next(batches)).sum(axis=0) + matmul(a[end:].T, b[end:])


def _block_of(shift: Array | None, values: Array) -> Dense:
    return Dense(values, shift).block(slice(None))
