"""A small fit that keeps coming back, as in a simulation, takes its plain Newton steps in one compiled loop.

On so few rows the interpreter costs more than the arithmetic. The loop only supplies a start, which the iteration
then judges as it would any other, so the result differs from an eager one by rounding alone.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, matmul
from jaxglm.design.devices import jit_for_host
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.objectives.hessians import Formed
from jaxglm.objectives.objective import Derivatives, Sizes
from jaxglm.solvers.iteration import ARMIJO, Probe
from jaxglm.solvers.quasi_newton import QuasiNewton, is_small_fit

_EAGER_FITS = 20  # of one shape and family, before a third of a second is spent on compiling
_MOST_STEPS = 15


class _Iterate(NamedTuple):
    w: Array
    derivatives: Derivatives
    direction: Array
    decrement: Array
    steps: Array
    is_descending: Array


def compiled_start(provider: QuasiNewton, start: np.ndarray, max_steps: int) -> tuple[Probe, int] | None:
    """A probe at the optimum and the steps to it, if this fit has come often and full steps lead there."""
    f, p = provider.f, len(start)
    if not is_small_fit(f, p) or max_steps <= _MOST_STEPS:
        return None
    leaves, structure = jax.tree.flatten(f)
    fits, program = _program(structure, provider.shape, *(getattr(leaf, "shape", ()) for leaf in leaves))
    if next(fits) < _EAGER_FITS:
        return None
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):  # a failed loop is no error
        packed = np.asarray(program(start, provider.free, leaves))
    is_sound, steps, value, *sizes = packed[:8]
    w, gradient, hessian = packed[8 : 8 + p], packed[8 + p : 8 + 2 * p], packed[8 + 2 * p :].reshape(p, p)
    first = provider.opening(w, Derivatives(value, gradient, Formed(hessian), Sizes(*sizes))) if is_sound else None
    return None if first is None else (first, int(steps))


@lru_cache(maxsize=64)
def _program(structure: Any, shape: tuple[int, ...], *_: object) -> tuple[Iterator[int], Callable[..., Array]]:
    """For each kind of fit, a count of them and the loop."""
    return itertools.count(), jit_for_host(partial(_full_steps, structure, shape))


def _full_steps(structure: Any, shape: tuple[int, ...], start: Array, free: Array, leaves: list[Array]) -> Array:
    """The result is one array, because each further one costs as much as a step."""
    f = jax.tree.unflatten(structure, leaves)

    def derivatives_at(w: Array) -> Derivatives:
        return f.derivatives(w.reshape(shape))

    def advance(last: _Iterate) -> _Iterate:
        w = last.w + last.direction
        value, gradient, hessian, sizes = derivatives = derivatives_at(w)
        assert hessian is not None
        factor = cholesky(jnp.where(free[None] & free[:, None], hessian, jnp.eye(len(w))))
        direction = -cholesky_solve(factor, jnp.where(free, gradient, 0))
        ceiling = last.derivatives.value - ARMIJO * last.decrement + 1e-12 * sizes.loss
        is_descending = (last.steps < 0) | (value <= ceiling)
        return _Iterate(w, derivatives, direction, -matmul(gradient, direction), last.steps + 1, is_descending)

    def has_settled(at: _Iterate) -> Array:
        sizes = at.derivatives.sizes
        return at.decrement * sizes.curvature < 1e-16 * sizes.slope**2

    def goes_on(at: _Iterate) -> Array:
        return at.is_descending & ~has_settled(at) & (at.steps < _MOST_STEPS)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(derivatives_at, start))
    end = jax.lax.while_loop(goes_on, advance, _Iterate(start, nothing, 0 * start, 0.0, -1, True))
    is_sound = has_settled(end) & end.is_descending
    value, gradient, hessian, sizes = end.derivatives
    parts = is_sound, end.steps, value, *sizes, end.w, gradient, hessian
    return jnp.concatenate([jnp.asarray(part, float).ravel() for part in parts])
