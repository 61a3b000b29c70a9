"""Tell a minimum from a plateau, an inflection or a saddle, where the derivatives cannot.

From the point, it looks both ways along some lines for where the value first differs by more than rounding. At a
minimum, the value has risen there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, loop, matmul, namespace
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.expansions import Expansion, fixed_noise

_MOST_LOOKS = 24  # along each ray
_MOST_PRODUCTS = 16  # in the search for a direction that is flat or curves down


class Survey(NamedTuple):
    move: Array  # to a lower point, or zero
    decrease: Array
    is_level: Array  # whether the value differed nowhere


class _Ray(NamedTuple):
    """The search along one line. Places on it are multiples of the line."""

    following: Array  # where to look next
    near: Array  # the farthest place at which the value has not risen
    far: Array  # the nearest at which it has
    best: Array
    decrease: Array
    done: Array
    looks: Array


def survey(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    at: Expansion,
    w: Array,
    value: Array,
    step: Array,
    free: Array,
    start: Array,
    wanted: Array = np.True_,
) -> Survey:
    """Look along Newton's `step`, and along a direction of little curvature. Unless `wanted`, it costs nothing."""
    xp = namespace(w)
    eps, tiny = xp.finfo(w.dtype).eps, xp.finfo(w.dtype).tiny
    scale = xp.maximum(abs(w), abs(start))
    rounding = 16 * eps * (at.size + matmul(at.diagonal, scale**2)) + tiny / eps
    # Each parameter moves enough to change the value visibly, or by its own size if it has no curvature.
    scale = xp.where(scale > 0, scale, 1)
    units = xp.where(free, xp.minimum(xp.sqrt(64 * rounding / at.diagonal), scale), 0)
    least_curved = conjugate_gradients(
        lambda v: units * at.times(units * v) / rounding + eps**0.5 * v,  # or a flat one would overflow
        xp.where(free, fixed_noise(w), 0),
        relative=eps,
        max_steps=xp.where(wanted, _MOST_PRODUCTS, 0),
    )
    lines = xp.stack([step, units * xp.where(least_curved.curves, least_curved.solution, least_curved.search)])

    def along(carry: tuple[Array, Survey]) -> tuple[Array, Survey]:
        index, before = carry
        line = lines[index // 2] * xp.where(index % 2 == 0, 1.0, -1.0)
        line = xp.nan_to_num(line / (abs(line) / scale).max())
        found = _look(value_and_gradient, w, value, line, matmul(line, at.times(line)), at.diagonal, rounding)
        return index + 1, found._replace(is_level=before.is_level & found.is_level)

    nothing = Survey(xp.zeros_like(w), xp.zeros_like(value), wanted)
    return loop(lambda c: wanted & (c[0] < 4) & (c[1].decrease == 0), along, (0, nothing), traced=xp is not np)[1]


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
    xp = namespace(w)

    def look(ray: _Ray) -> _Ray:
        length, near, far, best, decrease, _, looks = ray
        there, gradient = value_and_gradient(w + length * line)
        rise, slope = there - value, length * matmul(gradient, line)
        noise = rounding + 16 * xp.finfo(w.dtype).eps * matmul(diagonal, (length * line) ** 2)
        # The slope has to agree, because terms that cancel can leave more rounding in a value than it shows.
        lower = (rise < -noise - decrease) & ((slope <= 0) | (bend == 0))
        beyond = ~((rise <= noise) & (slope <= noise))
        best, decrease = xp.where(lower, length, best), xp.where(lower, -rise, decrease)
        near, far = xp.where(beyond, near, length), xp.where(beyond, length, far)
        following = xp.where(far == np.inf, 4 * length, xp.where(near == 0, far / 8, (near + far) / 2))
        is_minimum = beyond & (rise > 0) & (rise + abs(slope) < 4096 * noise)
        done = is_minimum | ((decrease > 0) & (far < np.inf)) | (following > 64) | ~line.any()
        return _Ray(following, near, far, best, decrease, done, looks + 1)

    zero, first = xp.zeros_like(value), xp.minimum(xp.sqrt(64 * rounding / abs(bend)), 1)
    start = _Ray(first, near=zero, far=zero + np.inf, best=zero, decrease=zero, done=np.False_, looks=0)
    ray = loop(lambda ray: (ray.looks < _MOST_LOOKS) & ~ray.done, look, start, traced=xp is not np)
    return Survey(ray.best * line, ray.decrease, (ray.far == np.inf) & (ray.decrease == 0))
