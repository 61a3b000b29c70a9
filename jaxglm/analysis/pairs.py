"""A function of two rows, such as a metric or a kernel, for every pair of rows."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design import devices
from jaxglm.design.entries import Matrix, dense
from jaxglm.errors import InputError
from jaxglm.tracing import Traced, jitted, traced

PairFunction: TypeAlias = Callable[[Array, Array], Array]

# XLA may hold a value for every column of every pair, so that is what a tile bounds.
_TILE_ENTRIES = 2**22


def pairwise(function: PairFunction, A: Array, B: Array) -> Array:
    """The (m, n) matrix of function(aᵢ, bⱼ), for A of shape (m, p) and B of shape (n, p).

    >>> points = jax.numpy.array([[0.0, 0.0], [3.0, 4.0]])
    >>> pairwise(lambda a, b: abs(a - b).max(), points, points).tolist()
    [[0.0, 4.0], [4.0, 0.0]]
    """
    return jax.vmap(lambda a: jax.vmap(lambda b: function(a, b))(B))(A)


def frozen(function: PairFunction, n_columns: int, role: str) -> Traced:
    """A user's function as it computes now, which is how a model must go on seeing it."""
    row = jax.ShapeDtypeStruct((n_columns,), np.float64)
    try:
        with jax.enable_x64(True):
            program = traced(function, row, row, orders=0)
    except (TypeError, IndexError) as error:
        raise InputError(
            f"JAX cannot trace the {role}. Write it for two rows with jax.numpy, using jnp.where in place of "
            f"`if`. The cause: {str(error).splitlines()[0]}"
        ) from error
    if not program.is_scalar:
        raise InputError(f"The {role} must return one number for two rows. Sum over the columns, for example.")
    return program


def tabulate(function: PairFunction, A: Matrix, B: Matrix, role: str = "kernel") -> Array:
    """`pairwise` of a `frozen` function. NumPy or sparse rows go in float64 and in tiles of few shapes."""
    if namespace(A, B) is not np:
        return pairwise(function, A, B)

    def tile(rows: Matrix, start: int, size: int) -> np.ndarray:
        return dense(rows[np.minimum(np.arange(start, start + size), rows.shape[0] - 1)])

    compiled, table = jitted(pairwise, function), np.empty((A.shape[0], B.shape[0]))
    side = min(512, max(8, int((_TILE_ENTRIES / A.shape[1]) ** 0.5)))
    height = 8 if len(table) < side // 4 else side
    with jax.enable_x64(True):
        for i in range(0, len(table), height):
            left = jax.device_put(tile(A, i, height), devices.host())  # which keeps the work off any GPU
            for j in range(0, B.shape[0], side):
                part = table[i : i + height, j : j + side]
                part[:] = np.asarray(compiled(left, tile(B, j, side)))[: len(part), : part.shape[1]]
    if not np.isfinite(table).all():
        raise InputError(f"The {role} gave NaN or infinity for some rows. Make it finite for every pair.")
    return table
