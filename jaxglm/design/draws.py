"""The bootstrap's draws, made where the design is.

Draw i is `np.random.default_rng([seed, i]).integers(n, size=n)` everywhere. NumPy would keep an accelerator waiting,
so a device works out the same numbers for itself. It can do so all at once, because NumPy's PCG64 is a linear
recurrence, s ← a·s + c modulo 2¹²⁸, whose state after j steps is s₀ + (1 + a + … + aʲ⁻¹)(s₁ − s₀).
"""

from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import Design
from jaxglm.design.threads import in_parallel

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # a
_LOW_32 = np.uint64(2**32 - 1)


class Draws:
    """How often each of n units is drawn, as bytes: it is once on average."""

    def __init__(self, design: Design, seed: int, n: int) -> None:
        self.design, self.seed, self.n = design, seed, n

    def one(self, number: int) -> np.ndarray:
        drawn = np.random.default_rng([self.seed, number]).integers(self.n, size=self.n)
        return np.bincount(drawn, minlength=self.n).astype(np.uint8)

    def several(self, numbers: range) -> Array:
        """Draws × units."""
        if self.design.on_host:
            return np.array(list(in_parallel(self.one, numbers)))
        streams = [np.random.PCG64([self.seed, number]).state["state"] for number in numbers]
        starts = _wide([stream["state"] for stream in streams])
        strides = _wide([(_MULTIPLIER - 1) * stream["state"] + stream["inc"] for stream in streams])
        with jax.enable_x64(True):
            return _counts(starts, strides, self._series, self.n)

    @cached_property
    def _series(self) -> Array:
        """1 + a + … + aʲ⁻¹ for j from 1. A step gives two numbers, and there are ample for those that are rejected."""
        rejected = 2**32 % self.n
        length = (self.n + 2 * self.n * rejected // (2**32 - rejected)) // 2 + 64
        series = _wide([1])
        while (known := series.shape[1]) < length:
            power = _wide([pow(_MULTIPLIER, known, 2**128)])
            series = np.hstack([series, _multiply_add(power, series, series[:, -1:])])
        return self.design.place(series[:, :length])


@partial(jax.jit, static_argnums=3)
@partial(jax.vmap, in_axes=(1, 1, None, None))
def _counts(start: Array, stride: Array, series: Array, n: int) -> Array:
    high, low = _multiply_add(stride, series, start)
    folded, turn = high ^ low, high >> 58
    words = (folded >> turn) | (folded << (-turn & 63))
    # Lemire's method: 32 random bits times n has a unit in its upper half, and its lower half may reject that.
    scaled = jnp.stack([words & _LOW_32, words >> 32], axis=1).ravel() * n
    accepted = scaled & _LOW_32 >= 2**32 % n
    makes_up = accepted[n:] & (accepted[n:].cumsum() <= n - accepted[:n].sum())
    is_drawn = jnp.concatenate([accepted[:n], makes_up]).astype(np.int32)
    return jnp.zeros(n, np.int32).at[(scaled >> 32).astype(np.uint32)].add(is_drawn).astype(np.uint8)


def _wide(numbers: Sequence[int]) -> np.ndarray:
    """Numbers modulo 2¹²⁸ as two rows: their high and their low 64 bits."""
    return np.array([divmod(number % 2**128, 2**64) for number in numbers], np.uint64).T


def _multiply_add(x: Array, y: Array, z: Array) -> Array:
    """x·y + z for such numbers. What the product of the low words carries is found from their halves."""
    x1, x0, y1, y0 = x[1] >> 32, x[1] & _LOW_32, y[1] >> 32, y[1] & _LOW_32
    middle = x1 * y0 + (x0 * y0 >> 32)
    carry = x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & _LOW_32)) >> 32)
    low = x[1] * y[1] + z[1]
    return namespace(low).stack([x[0] * y[1] + x[1] * y[0] + carry + z[0] + (low < z[1]), low])
