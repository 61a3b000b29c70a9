"""The rows that each step sees."""

from dataclasses import replace
from numbers import Integral

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array, PyTree, namespace
from jaxglm.design.dense import Dense
from jaxglm.design.placement import storage
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective

_ROUNDS = 16  # two rows share their fate in all of them once in 65,536 times


def row_count(data: PyTree) -> int:
    if isinstance(data, Objective):
        return data.design.shape[0]
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if not shapes:
        raise InputError("batch_size= needs to know the rows. Pass them as data=, or build f with jaxglm.objective.")
    if not all(shape and shape[0] == shapes[0][0] for shape in shapes):
        raise InputError(f"The arrays in data= must have the same rows, on their first axis, not shapes {shapes[:9]}.")
    return shapes[0][0]


def checked_batch_size(batch_size: object, data: PyTree) -> int | None:
    """None for all the rows."""
    if batch_size is None:
        return None
    n = row_count(data)
    if not (isinstance(batch_size, Integral) and 1 <= int(batch_size) <= n):
        raise InputError(f"batch_size={batch_size!r} must be a whole number from 1 to the {n:,} rows, or None.")
    return None if batch_size == n else int(batch_size)


def batch_rows(key: Array, step: Array, n: int, size: int) -> Array:
    """Each epoch goes through the rows in a new order. Those that do not fill a batch sit that epoch out.

    The order is a swap-or-not shuffle, which finds the row at any one place. Unlike `jax.random.permutation`, it
    needs no sort and no state that grows with the rows.
    """
    epoch, batch = jnp.divmod(jnp.asarray(step, jnp.uint32), n // size)
    words = jax.random.key_data(key)
    salt = _hashed(_hashed(_hashed(words[0] + 1) + words[-1]) + epoch)

    def swap_or_not(rows: Array, turn: Array) -> tuple[Array, None]:
        secret = _hashed(salt + turn)
        partners = (secret % n + n - rows) % n
        return jnp.where(_hashed(jnp.maximum(rows, partners) ^ secret) & 1 == 1, partners, rows), None

    places = batch * size + jnp.arange(size, dtype=jnp.uint32)
    return jax.lax.scan(swap_or_not, places, jnp.arange(_ROUNDS, dtype=jnp.uint32))[0].astype(jnp.int32)


def _hashed(x: Array) -> Array:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def on_rows(data: PyTree, rows: Array) -> PyTree:
    """Some rows of the data. For an objective, its unbiased estimate: their own weighted mean could be 0/0."""
    if not isinstance(data, Objective):
        return jax.tree.map(lambda leaf: _gathered(leaf, rows), data)
    f, n, xp = data, row_count(data), namespace(rows)
    weights = (xp.ones(len(rows), f.y.dtype) if f.weights is None else f.weights[rows]) * (n / len(rows) / f.divisor)
    if xp is not jnp or isinstance(storage(f.design), Dense):
        return replace(f.take_rows(rows), weights=weights, reduction="sum")
    # Compiled code cannot pick sparse or sharded rows, whose shapes would vary. It gives the others no weight.
    return replace(f, weights=jnp.zeros(n, weights.dtype).at[rows].set(weights), reduction="sum")


def _gathered(array: Array, rows: Array) -> Array:
    """Under an explicit mesh, JAX must be told where the rows go: to every device."""
    is_explicit = any(jax.typeof(array).sharding.spec)
    return array.at[rows].get(out_sharding=jax.P() if is_explicit else None)
