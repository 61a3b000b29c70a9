"""`newton` on a large objective outside traced code, where it can work as `fit` does.

That needs no copy of X and little compilation, and a sample of the rows supplies the start and the curvature.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design import devices
from jaxglm.solvers import iteration
from jaxglm.solvers.expansions import MOST_FORMED
from jaxglm.solvers.functions import Function, is_convex, on_host, starting_point
from jaxglm.solvers.quasi_newton import QuasiNewton, warm_start
from jaxglm.solvers.solution import Solution, Status

_FEWEST_ENTRIES = 2**20
_MOST_STEPS = 15  # more suggest a minimum at infinity, which only exact Newton steps show for certain


def on_tall_data(f: Function, w0: Array, max_steps: Array) -> Solution | None:
    """The solution, or None if the problem is not of this kind or does not converge quickly."""
    if not (is_convex(f) and math.prod(f.design.shape) >= _FEWEST_ENTRIES and np.ndim(w0) == 1):
        return None
    start = starting_point(f, w0)
    # Under `jit`, even an operation on constants is traced.
    if devices.is_traced(max_steps, jnp.copy(start)) or start.size > MOST_FORMED or (host := on_host(f)) is None:
        return None
    f.check_shape(start)
    summed = replace(host, l2=host.l2 * host.divisor, reduction="sum")
    accuracy = 1e-19 if start.dtype == np.float64 else 1e-13
    provider = QuasiNewton(summed, start.shape, np.ones(start.size, bool), False, tolerance=accuracy)
    with np.errstate(all="ignore"):
        opening = warm_start(provider, np.asarray(start, float))
    if opening is None:
        return None
    state = iteration.run(*opening, min(int(max_steps), _MOST_STEPS))
    if state.status != Status.CONVERGED:
        return None
    value = (state.at.value - state.at.decrement / 2) / host.divisor
    results = (state.params.astype(start.dtype), value.astype(start.dtype), *map(np.int32, (state.status, state.steps)))
    return Solution(*jax.device_put(results))
