"""Derivatives of the per-row loss, and how a function of one row runs over many."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, even_slices, namespace
from jaxglm.design.devices import has_accelerator, jit_for_host
from jaxglm.families.base import Family
from jaxglm.forks import claim_runtime

RowFunction = Callable[..., tuple[Array, ...]]

# NumPy rows are padded to a power of two in this range, so that few shapes are ever compiled.
_FEWEST_ROWS, _MOST_ROWS, _MOST_ENTRIES = 1024, 65536, 2**21
_MOST_COSTLY_ROWS = 4096  # a loss of several predictors is slow to compile, so one shape serves all large data
# XLA runs a loop with a body as short as a canonical loss on the calling thread, and anything else on another.
# For so few rows, waking that one takes longer than the work.
_MOST_LOOPED = 2048
_HANDFUL = 16  # with many classes, padding a single row any further costs more than the call


def slope(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """(wℓ, wℓ′)"""
    return weighted(weight, *jax.value_and_grad(family.row_loss)(eta, y))


def loss_alone(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    return slope(family, eta, y, weight)[:1]


def slope_alone(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    return slope(family, eta, y, weight)[1:]


def bent(family: Family, pair: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """(wℓ″v,) for the pair (η, v), without the matrix ℓ″."""
    return weighted(weight, jax.jvp(lambda eta: jax.grad(family.row_loss)(eta, y), (pair[0],), (pair[1],))[1])


def observed(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """(wℓ, wℓ′, wℓ″)"""
    if family.is_vector:  # tracing the loss only once compiles sooner
        first, linear = jax.linearize(partial(slope, family, y=y, weight=weight), eta)
        return *first, jax.vmap(linear)(jnp.eye(len(eta), dtype=eta.dtype))[1]
    return *slope(family, eta, y, weight), *weighted(weight, jax.hessian(family.row_loss)(eta, y))


def expected(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """(wℓ, wℓ′, w·E[ℓ″]). In an exponential family ℓ″ is linear in y, so its mean is ℓ″ at the mean of y."""
    if family.expected_loss is not None:
        return *slope(family, eta, y, weight), *weighted(weight, jax.hessian(family.expected_loss)(eta, eta))
    assert family.mean is not None
    at, centre = partial(jax.hessian(family.row_loss), eta), family.mean(eta)
    if family.is_builtin:
        curvature = at(centre)
    else:  # where a user's ℓ″ is not linear in y, as Student's t's is not, the observed one estimates its mean
        (curvature, change), seen = jax.jvp(at, (centre,), (y - centre,)), at(y)
        curvature = jnp.where(abs(curvature + change - seen) <= 1e-6 * (abs(curvature) + abs(seen)), curvature, seen)
    return *slope(family, eta, y, weight), *weighted(weight, curvature)


def cheapest(family: Family) -> RowFunction:
    """For (wℓ, wℓ′, ...). A scalar ℓ″ is nearly free, and sharing its kernel saves a compilation."""
    return slope if family.is_vector else observed


def information(family: Family) -> RowFunction:
    """`expected` where that exists and differs from `observed`."""
    is_known = family.expected_loss if family.is_vector else family.mean and not family.canonical
    return expected if is_known else observed


def mean(family: Family, eta: Array) -> tuple[Array, ...]:
    """(μ,), or the first predictor for a loss without a mean."""
    return (family.mean(eta) if family.mean else eta[0] if family.predictors else eta,)


def both_chances(family: Family, eta: Array) -> tuple[Array, ...]:
    """((1 − μ, μ),) for a binomial family. Where the link is symmetric, a tiny 1 − μ keeps its digits."""
    assert family.mean is not None
    chance = family.mean(eta)
    return (jnp.stack([family.mean(-eta) if family.link in ("logit", "probit") else 1 - chance, chance]),)


def weighted(weight: Array, *values: Array) -> tuple[Array, ...]:
    """A row of weight zero counts for nothing, even where its loss overflows."""
    return tuple(jnp.where(weight == 0, 0, weight * value) for value in values)


def over_rows(function: RowFunction, family: Family, eta: Array, *columns: Array) -> tuple[Array, ...]:
    """Apply `function(family, η, ...)` to every row: JAX arrays in, JAX out; NumPy in, float64 NumPy out.

    `eta` is (n,) or (n, k). Each further column has n rows, or is None for ones. `function` keys the cache of
    compiled code, so it must be the same object at every call.
    """
    if namespace(eta, *columns) is not np:
        filled = [jnp.ones(len(eta), eta.dtype) if c is None else jnp.asarray(c, eta.dtype) for c in columns]
        return jax.vmap(partial(function, family))(eta, *filled)
    most = min(
        _MOST_COSTLY_ROWS if family.predictors else _MOST_ROWS, max(_HANDFUL, _MOST_ENTRIES // math.prod(eta.shape[1:]))
    )
    if len(eta) <= most:
        return _over_padded_rows(function, family, eta, columns)
    chunks = [
        _over_padded_rows(function, family, eta[rows], [None if c is None else c[rows] for c in columns])
        for rows in even_slices(len(eta), most)
    ]
    return tuple(np.concatenate(parts) for parts in zip(*chunks, strict=True))


def over_points(function: RowFunction, family: Family, eta: Array, *columns: Array) -> tuple[Array, ...]:
    """`over_rows` for an η of rows × points × ..., whose points share each row's columns."""
    n, count = eta.shape[:2]
    if namespace(eta) is not np:
        if eta.ndim == 2 and not has_accelerator():  # with the points first, a CPU multiplies the result faster
            outputs = jax.vmap(lambda eta: over_rows(function, family, eta, *columns))(eta.T)
            return tuple(output.swapaxes(0, 1) for output in outputs)
        return jax.vmap(lambda eta: over_rows(function, family, eta, *columns), 1, 1)(eta)
    repeated = (None if column is None else np.repeat(column, count, axis=0) for column in columns)
    outputs = over_rows(function, family, eta.reshape(n * count, *eta.shape[2:]), *repeated)
    return tuple(output.reshape(n, count, *output.shape[1:]) for output in outputs)


def _over_padded_rows(function: RowFunction, family: Family, eta: Array, columns: Any) -> tuple[Array, ...]:
    n, width = len(eta), math.prod(eta.shape[1:])
    if n > _FEWEST_ROWS:  # XLA's threads take over
        claim_runtime()
    fewest = _HANDFUL if width > (4 if n <= _HANDFUL else 32) else _FEWEST_ROWS
    length = max(fewest, 1 << (n - 1).bit_length())
    leaves, structure = jax.tree.flatten(family)
    if eta.ndim > 1:
        arrays = [np.ones(length) if array is None else _padded(array, length) for array in (eta, *columns)]
        with jax.enable_x64(True):
            return tuple(np.asarray(output)[:n] for output in _wide_kernel(function, structure)(leaves, *arrays))
    # One array in and one out: each further one costs as much as the arithmetic on a thousand rows.
    packed = np.empty((1 + len(columns), length))
    packed[:, n:] = 1
    for channel, column in enumerate((eta, *columns)):
        packed[channel, :n] = 1 if column is None else column
    kernel, shapes = _packed_kernel(function, structure)
    with jax.enable_x64(True):
        result = np.asarray(kernel(packed, *leaves))
    outputs, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        outputs.append(result[start:stop, :n].T.reshape(n, *shape) if shape else result[start, :n])
        start = stop
    return tuple(outputs)


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.empty((length, *array.shape[1:]))
    padded[: len(array)], padded[len(array) :] = array, 1
    return padded


@lru_cache(maxsize=256)
def _wide_kernel(function: RowFunction, structure: Any) -> Callable[..., tuple[Array, ...]]:
    @jit_for_host
    def kernel(leaves: list[Array], *arrays: Array) -> tuple[Array, ...]:
        return jax.vmap(partial(function, jax.tree.unflatten(structure, leaves)))(*arrays)

    return kernel


@lru_cache(maxsize=256)
def _packed_kernel(function: RowFunction, structure: Any) -> tuple[Callable[..., Array], list[tuple[int, ...]]]:
    """The compiled form of `function` on packed rows of one predictor, and the shapes of its outputs for one row."""
    shapes: list[tuple[int, ...]] = []  # known once the kernel is traced

    @jit_for_host
    def kernel(packed: Array, *leaves: Array) -> Array:
        family = jax.tree.unflatten(structure, leaves)

        def one_row(row: Array) -> list[Array]:
            outputs = function(family, *row)
            shapes[:] = [output.shape for output in outputs]
            return [output.ravel() for output in outputs]

        if family.canonical and packed.shape[1] <= _MOST_LOOPED:
            return jax.lax.map(lambda row: jnp.concatenate(one_row(row)), packed.T, batch_size=4).T
        channels = jax.vmap(one_row, in_axes=1, out_axes=1)(packed)
        # XLA vectorises updates in place, but not a concatenation.
        result, start = jnp.zeros((sum(map(len, channels)), packed.shape[1])), 0
        for channel in channels:
            result, start = jax.lax.dynamic_update_slice(result, channel, (start, 0)), start + len(channel)
        return result

    return kernel, shapes
