"""A sum over the rows of a dense array as one compiled loop, which reads each block from memory only once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, PyTree
from jaxglm.design.base import add
from jaxglm.design.threads import in_parallel

# XLA shares a NumPy buffer only if it starts on such a boundary, and copies any other.
_ALIGNMENT = 64
_CACHED_ENTRIES = 2**17  # a block this size stays in a core's own cache
_BLOCKS_PER_WINDOW = 32
_FUSED_ENTRIES = 2**25  # below this, the compiled loop saves too little to repay a second of compilation
DEVICE_ENTRIES = 2**27  # an accelerator wants large blocks, but each makes a weighted copy of itself


def is_worth_fusing(values: np.ndarray) -> bool:
    """Whether XLA can read the array in place, and it is large enough to repay a compilation."""
    plain = values.dtype in (np.float64, np.float32) and values.flags.c_contiguous and values.flags.aligned
    return plain and values.size >= _FUSED_ENTRIES and len(values) >= 2 * _BLOCKS_PER_WINDOW * _block_rows(values)


def sum_in_place(function: Callable[..., PyTree], values: np.ndarray, row_arrays: Any) -> tuple[PyTree, np.ndarray]:
    """Sum `function(rows of values, *rows of each array)` in float64. Returns the sum and the few rows left out.

    XLA sees the array through windows of one fixed size, so the number of rows causes no compilation.
    """
    (n, p), flat = values.shape, values.reshape(-1)
    size, slack = _block_rows(values), _ALIGNMENT // values.itemsize
    # A window starts up to `slack` entries early, so the first and last rows cannot be in one.
    margin = -(-slack // p)
    n_blocks = (n - 2 * margin) // size

    def run(first: int) -> PyTree:
        start = min(first, n_blocks - _BLOCKS_PER_WINDOW)  # the last window overlaps the one before it
        rows = slice(margin + start * size, margin + (start + _BLOCKS_PER_WINDOW) * size)
        lead = flat[rows.start * p :].ctypes.data % _ALIGNMENT // values.itemsize
        window = flat[rows.start * p - lead : rows.stop * p - lead + slack]
        arrays = [None if array is None else array[rows] for array in row_arrays]
        with jax.enable_x64(True):
            return jax.device_get(_sum_window(function, window, arrays, lead, first - start, size, p))

    total = functools.reduce(add, in_parallel(run, range(0, n_blocks, _BLOCKS_PER_WINDOW)))
    return total, np.r_[:margin, margin + n_blocks * size : n]


def sum_on_device(function: Callable[..., PyTree], values: jax.Array, row_arrays: Any) -> PyTree:
    """Sum `function(rows of values, *rows of each array)` over blocks that suit the device."""
    n, p = values.shape
    size = _block_rows(values) if jax.default_backend() == "cpu" else max(1, DEVICE_ENTRIES // p)
    if n < 4 * size:
        return function(values, *row_arrays)

    @functools.partial(jax.checkpoint, static_argnums=1)  # or a derivative would keep a copy of every block
    def part(start: Array, length: int) -> PyTree:
        return function(*jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, length), (values, *row_arrays)))

    # The first part takes the rows that do not fill a block.
    head = n % size or size
    return jax.lax.fori_loop(0, (n - head) // size, lambda i, s: add(s, part(head + i * size, size)), part(0, head))


def _block_rows(values: Array) -> int:
    return min(8192, max(64, 1 << (_CACHED_ENTRIES // max(1, values.shape[1])).bit_length() >> 1))


@functools.partial(jax.jit, static_argnums=(5, 6))
def _sum_window(function: Any, window: Array, arrays: Any, lead: Array, first: Array, size: int, p: int) -> PyTree:
    def part(index: Array) -> PyTree:
        values = jax.lax.dynamic_slice_in_dim(window, lead + index * size * p, size * p).reshape(size, p)
        rows = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, index * size, size), arrays)
        return function(values.astype(jnp.float64), *rows)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, first))
    return jax.lax.fori_loop(first, _BLOCKS_PER_WINDOW, lambda index, total: add(total, part(index)), zeros)
