"""Eigenvalues of a symmetric matrix that is known only by its products. The vectors stay on their device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxglm.arrays import Array, matmul

Times = Callable[[Array], Array]  # the product with each row of a matrix
_CYCLE = 32  # steps of `top_vector` between restarts
_MOST_CYCLES = 10
_BASIS_ENTRIES = 2**26
_CHECK_EVERY = 4  # steps of `extremes` between looks at the eigenvalues


class Eigenpairs(NamedTuple):
    values: np.ndarray  # the k smallest and the k largest, ascending; all lie within the true range
    vectors: Array  # one in each row
    errors: np.ndarray  # a true eigenvalue is at most this far from each value


def extremes(times: Times, noise: Array, products: int) -> Eigenpairs | None:
    """Both ends of the spectrum, by block Lanczos with thick restarts from the k random rows of `noise`.

    A single vector would find a repeated eigenvalue only once. ARPACK gives nothing when the eigenvalues at an end
    are too close to tell apart, as they usually are here. None if a product is not finite.
    """
    (k, size), tolerance = noise.shape, float(jnp.finfo(noise.dtype).eps) ** (2 / 3)
    wanted = min(max(160, 16 * k), products + k, size, _BASIS_ENTRIES // size)
    most, steps = k * max(8, wanted // k), max(products // k, 2)
    basis, block, _ = _extend(jnp.zeros((most, size), noise.dtype), noise, noise, 0)
    projected, used = np.zeros((most, most)), 0
    for step in range(1, steps + 1):
        used += k
        basis, block, column = _extend(basis, times(block), noise, used)
        column = np.asarray(column, np.float64)
        if not np.isfinite(column).all():
            return None
        projected[:used, used - k : used] = column[:used]
        is_full = used + 2 * k > most
        if step % _CHECK_EVERY and step < steps and not is_full:
            continue
        values, mixes = scipy.linalg.eigh(projected[:used, :used], lower=False)
        ends = np.r_[:k, used - k : used]
        errors = np.linalg.norm(column[used : used + k] @ mixes[-k:, ends], axis=0)
        if step == steps or errors.max() <= tolerance * abs(values).max():
            break
        if is_full:  # start again from the best vectors at each end, and the newest block
            kept = np.r_[: most // 5, used - most // 5 : used]
            rotation = scipy.linalg.block_diag(mixes[:, kept].T, np.eye(k))
            basis = _rotate(_padded(rotation, most, most), basis)
            projected, used = _padded(np.diag(values[kept]), most, most), len(kept)
    return Eigenpairs(values[ends], _rotate(_padded(mixes[:, ends].T, 2 * k, most), basis), errors)


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.pad(matrix, [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])


@jax.jit
def _rotate(rotation: Array, basis: Array) -> Array:
    return matmul(rotation.astype(basis.dtype), basis)


@partial(jax.jit, donate_argnums=0)
def _extend(basis: Array, images: Array, noise: Array, used: Array) -> tuple[Array, Array, Array]:
    """The basis with what is new in `images` from row `used` on, those new rows, and the images' coordinates."""
    write = partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
    # But for rounding and restarts, the images involve only the last two blocks. So the rest are read just once.
    first = jnp.maximum(used - 2 * len(images), 0)
    recent = jax.lax.dynamic_slice_in_dim(basis, first, 2 * len(images))
    along_recent = matmul(recent, images.T)
    rest, size = images - matmul(along_recent.T, recent), abs(images).max()
    # Where the images hold nothing new, noise of the size of their rounding supplies a direction.
    rounding = jnp.finfo(rest.dtype).eps * jnp.roll(noise, used, axis=1)
    block = _orthonormal(rest / jnp.where(size > 0, size, 1) + rounding)
    overlaps = matmul(basis, block.T)
    coordinates = write(jnp.zeros_like(overlaps), along_recent, first) + matmul(overlaps, matmul(block, rest.T))
    block = _orthonormal(block - matmul(overlaps.T, basis))
    return write(basis, block, used), block, write(coordinates, matmul(block, images.T), used)


def _orthonormal(rows: Array) -> Array:
    return jnp.linalg.qr(rows.T)[0].T


def quadrature(times: Times, probes: Array, known: Array, steps: int) -> tuple[np.ndarray, ...]:
    """For each random probe, eigenvalues that stand for all but the `known` vectors', with their shares and errors.

    This is stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).
    """
    current = _without(known, probes)
    current = current / jnp.linalg.norm(current, axis=1, keepdims=True)
    behind, entries = jnp.zeros_like(current), []
    for _ in range(steps):
        (current, behind), entry = _step(current, behind, _without(known, times(current)))
        entries.append(entry)
    diagonals, lengths = np.array(jax.device_get(entries), np.float64).transpose(1, 2, 0)
    values, mixes = np.linalg.eigh([np.diag(a) + np.diag(b[:-1], -1) for a, b in zip(diagonals, lengths, strict=True)])
    return values, mixes[:, 0] ** 2, abs(lengths[:, -1:] * mixes[:, -1])


@jax.jit
def _without(known: Array, vectors: Array) -> Array:
    return vectors - matmul(matmul(vectors, known.T), known)


@jax.jit
def _step(current: Array, behind: Array, image: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The three-term recurrence, along the last axis: the next vectors, and the next entries of the tridiagonal."""
    rest = image - behind
    diagonal = (rest * current).sum(axis=-1, keepdims=True)
    rest = rest - diagonal * current
    size = jnp.maximum(abs(rest).max(axis=-1, keepdims=True), jnp.finfo(rest.dtype).tiny)  # or squares may overflow
    length = size * jnp.linalg.norm(rest / size, axis=-1, keepdims=True)
    following = jnp.where(length > 0, rest / jnp.where(length > 0, length, 1), current)
    return (following, length * current), (diagonal[..., 0], length[..., 0])


def top_vector(times: Callable[[Array], Array], start: Array) -> Array:
    """The eigenvector of the largest eigenvalue, by restarted Lanczos in compiled loops."""

    def step(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        following, entry = _step(*pair, times(pair[0]))
        return following, (pair[0], *entry)

    def cycle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        vector, _, cycles = state
        basis, diagonal, lengths = jax.lax.scan(step, (vector, jnp.zeros_like(vector)), length=_CYCLE)[1]
        values, mixes = jnp.linalg.eigh(jnp.diag(diagonal) + jnp.diag(lengths[:-1], -1) + jnp.diag(lengths[:-1], 1))
        vector = matmul(mixes[:, -1], basis)
        unsettled = abs(lengths[-1] * mixes[-1, -1]) > jnp.finfo(start.dtype).eps ** 0.5 * abs(values).max()
        return vector / jnp.linalg.norm(vector), unsettled, cycles + 1

    state = start / jnp.linalg.norm(start), jnp.array(True), jnp.array(0)
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < _MOST_CYCLES), cycle, state)[0]
