"""Tell a minimum from a plateau, an inflection or a saddle, where the derivatives cannot.

From the point, it looks both ways along some lines for where the value first differs by more than rounding. At a
minimum, the value has risen there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array, matmul
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.expansions import Expansion, fixed_noise

_MOST_LOOKS = 24  # along each ray
_MOST_PRODUCTS = 16  # in the search for a direction that is flat or curves down


class Survey(NamedTuple):
    move: Array  # to a lower point, or zero
    decrease: Array
    is_level: Array  # whether the value differed nowhere


def survey(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    at: Expansion,
    w: Array,
    value: Array,
    step: Array,
    free: Array,
    start: Array,
    wanted: Array,
) -> Survey:
    """Look along Newton's `step`, and along a direction of little curvature. Unless `wanted`, it costs nothing."""
    eps, tiny = jnp.finfo(w.dtype).eps, jnp.finfo(w.dtype).tiny
    scale = jnp.maximum(abs(w), abs(start))
    rounding = 16 * eps * (at.size + matmul(at.diagonal, scale**2)) + tiny / eps
    # Each parameter moves enough to change the value visibly, or by its own size if it has no curvature.
    scale = jnp.where(scale > 0, scale, 1)
    units = jnp.where(free, jnp.minimum(jnp.sqrt(64 * rounding / at.diagonal), scale), 0)
    least_curved = conjugate_gradients(
        lambda v: units * at.times(units * v) / rounding,
        jnp.where(free, fixed_noise(w), 0),
        relative=eps,
        max_steps=jnp.where(wanted, _MOST_PRODUCTS, 0),
    )
    lines = jnp.stack([step, units * jnp.where(least_curved.curves, least_curved.solution, least_curved.search)])

    def along(carry: tuple[Array, Survey]) -> tuple[Array, Survey]:
        index, before = carry
        line = lines[index // 2] * jnp.where(index % 2 == 0, 1.0, -1.0)
        line = jnp.nan_to_num(line / (abs(line) / scale).max())
        found = _look(value_and_gradient, w, value, line, matmul(line, at.times(line)), at.diagonal, rounding)
        return index + 1, found._replace(is_level=before.is_level & found.is_level)

    nothing = Survey(jnp.zeros_like(w), jnp.zeros_like(value), wanted)
    return jax.lax.while_loop(lambda c: wanted & (c[0] < 4) & (c[1].decrease == 0), along, (0, nothing))[1]


def _look(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    w: Array,
    value: Array,
    line: Array,
    bend: Array,
    diagonal: Array,
    rounding: Array,
) -> Survey:
    """Go out along `line` while the value does not rise. If it leaps, search the stretch that was skipped."""

    def look(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, length, near, far, best, decrease, _ = carry
        there, gradient = value_and_gradient(w + length * line)
        rise, slope = there - value, length * matmul(gradient, line)
        noise = rounding + 16 * jnp.finfo(w.dtype).eps * matmul(diagonal, (length * line) ** 2)
        # The slope has to agree, because terms that cancel can leave more rounding in a value than it shows.
        lower = (rise < -noise - decrease) & ((slope <= 0) | (bend == 0))
        beyond = ~((rise <= noise) & (slope <= noise))
        best, decrease = jnp.where(lower, length, best), jnp.where(lower, -rise, decrease)
        near, far = jnp.where(beyond, near, length), jnp.where(beyond, length, far)
        following = jnp.where(far == jnp.inf, 4 * length, jnp.where(near == 0, far / 8, (near + far) / 2))
        is_minimum = beyond & (rise > 0) & (rise < 1024 * noise)
        done = is_minimum | ((decrease > 0) & (far < jnp.inf)) | (following > 64) | ~line.any()
        return count + 1, following, near, far, best, decrease, done

    zero, first = jnp.zeros_like(value), jnp.minimum(jnp.sqrt(64 * rounding / abs(bend)), 1)
    start = (0, first, zero, zero + jnp.inf, zero, zero, False)
    *_, far, best, decrease, _ = jax.lax.while_loop(lambda c: (c[0] < _MOST_LOOKS) & ~c[-1], look, start)
    return Survey(best * line, decrease, (far == jnp.inf) & (decrease == 0))
