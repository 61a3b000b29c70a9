"""A pass as one compiled loop, which reads each block from memory only once."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, PyTree
from jaxglm.design import devices
from jaxglm.design.passes import Pass, add
from jaxglm.design.threads import in_parallel

if TYPE_CHECKING:
    from jaxglm.design.base import Design

# XLA shares a NumPy buffer only if it starts on such a boundary, and copies any other.
_ALIGNMENT = 64
_WINDOW_BLOCK_ENTRIES = 2**14  # XLA would hand a larger product to other threads, which are busy with windows
_BLOCKS_PER_WINDOW = 256
_FUSED_ENTRIES = 2**25  # below this, the compiled loop saves too little to repay a second of compilation
_MOST_CACHED_ROWS = 8192


def launch(design: "Design", task: Pass, row_arrays: Sequence[Array]) -> PyTree:
    """Run a pass over JAX data. In traced code it keeps their precision; otherwise a sum comes back as float64."""
    if devices.is_traced(design, task, row_arrays):
        return _program(design, replace(task, in_float64=False), row_arrays)
    with jax.enable_x64(True):
        result = _program(design, task, row_arrays)
    return result if task.combine is None or devices.is_traced(result) else jax.device_get(result)


@jax.jit
def _program(design: "Design", task: Pass, row_arrays: Sequence[Array]) -> PyTree:
    return design.trace(task, row_arrays)


def over_blocks(task: Pass, block_of: Partial, values: Array, row_arrays: Sequence[Array]) -> PyTree:
    """The traced loop over a matrix's rows, in blocks that suit the device."""
    n, width = len(values), max(values.shape[1], task.width)

    def widened(x: Array) -> Array:
        return x.astype(jnp.float64) if task.in_float64 else x

    large, size = devices.has_accelerator(), _rows_within(devices.block_entries(), width)
    size = size if large else min(size, _MOST_CACHED_ROWS)
    if n < (2 if large else 4) * size:
        return task(block_of(widened(values)), *row_arrays)

    @functools.partial(jax.checkpoint, static_argnums=1)  # or a derivative would keep a copy of every block
    def part(start: Array, length: int) -> PyTree:
        x, *arrays = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, length), (values, *row_arrays))
        return task(block_of(widened(x)), *arrays)

    head = n % size or size  # the rows that do not fill a block
    starts = jnp.arange(head, n, size)
    if task.combine is not None:
        return jax.lax.scan(lambda total, start: (task.merge(total, part(start, size)), None), part(0, head), starts)[0]
    rest = jax.lax.map(lambda start: part(start, size), starts)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b.reshape(n - head, *a.shape[1:])]), part(0, head), rest)


def is_worth_fusing(task: Pass, values: np.ndarray) -> bool:
    """Whether XLA can read the array in place, and it is large enough to repay a compilation."""
    if not (task.fuse and task.combine is add and values.size * max(1, task.width // 8) >= _FUSED_ENTRIES):
        return False
    plain = values.dtype in (np.float64, np.float32) and values.flags.c_contiguous and values.flags.aligned
    return plain and len(values) >= 2 * math.prod(_window_shape(task, values.shape[1]))


def sum_in_place(
    task: Pass, block_of: Partial, values: np.ndarray, row_arrays: Sequence[Array]
) -> tuple[PyTree, Array]:
    """A pass over a NumPy matrix, on the worker threads. Returns the sum and the few rows left out.

    XLA sees the array through windows of one fixed size, so the number of rows causes no compilation.
    """
    (n, p), flat = values.shape, values.reshape(-1)
    (count, size), slack = _window_shape(task, p), _ALIGNMENT // values.itemsize
    # A window starts up to `slack` entries early, so the first and last rows cannot be in one.
    margin = -(-slack // p)
    n_blocks = (n - 2 * margin) // size

    program = _window_program()

    def run(first: int) -> PyTree:
        start = min(first, n_blocks - count)  # the last window overlaps the one before it
        rows = slice(margin + start * size, margin + (start + count) * size)
        lead = flat[rows.start * p :].ctypes.data % _ALIGNMENT // values.itemsize
        window = flat[rows.start * p - lead : rows.stop * p - lead + slack]
        arrays = [None if array is None else array[rows] for array in row_arrays]
        with jax.enable_x64(True):
            return jax.device_get(program(task, block_of, window, arrays, lead, first - start, p))

    total = functools.reduce(add, in_parallel(run, range(0, n_blocks, count)))
    return total, np.r_[:margin, margin + n_blocks * size : n]


@functools.cache
def _window_program() -> Callable[..., PyTree]:
    return devices.jit_for_host(_sum_window, static_argnums=6)


def _sum_window(
    task: Pass, block_of: Partial, window: Array, arrays: PyTree, lead: Array, first: Array, p: int
) -> PyTree:
    count, size = _window_shape(task, p)

    def part(index: Array) -> PyTree:
        values = jax.lax.dynamic_slice_in_dim(window, lead + index * size * p, size * p).reshape(size, p)
        rows = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, index * size, size), arrays)
        return task(block_of(values.astype(jnp.float64)), *rows)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, first))
    return jax.lax.fori_loop(first, count, lambda index, total: add(total, part(index)), zeros)


def _window_shape(task: Pass, p: int) -> tuple[int, int]:
    """The blocks in a window, and the rows in a block. A wide result is dear to add up, so it gets taller blocks."""
    if task.width == 1:
        return _BLOCKS_PER_WINDOW, _rows_within(_WINDOW_BLOCK_ENTRIES, p)
    return _BLOCKS_PER_WINDOW // 16, 128 if p * task.width < 4 * _WINDOW_BLOCK_ENTRIES else 512


def _rows_within(entries: int, width: int) -> int:
    """A power of two."""
    return max(64, 1 << (entries // max(1, width)).bit_length() >> 1)
