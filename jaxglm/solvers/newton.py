"""Newton's method, for any function and any penalty."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, choose, matmul, namespace
from jaxglm.design import devices
from jaxglm.design.threads import single_threaded_blas
from jaxglm.families import rows
from jaxglm.penalties import Penalty
from jaxglm.solvers import implicit, iteration
from jaxglm.solvers.directions import newton_direction, promised_decrease, truncated_direction
from jaxglm.solvers.expansions import MOST_FORMED, Expansion, expander
from jaxglm.solvers.functions import Function, is_convex, on_host, penalty_for, prepared, starting_point
from jaxglm.solvers.iteration import Probe, Provider, State
from jaxglm.solvers.penalised_steps import on_face, penalised_step
from jaxglm.solvers.plateaus import survey
from jaxglm.solvers.quasi_newton import QuasiNewton, warm_start
from jaxglm.solvers.solution import History, Solution, Status
from jaxglm.solvers.stopping import EPS, Stopping
from jaxglm.tracing import jitted

_FEWEST_TALL_ENTRIES = 2**20
_MOST_TALL_STEPS = 15  # more suggest a minimum at infinity, which only exact Newton steps show for certain

# Flat parameters -> value, gradient, Hessian, and the size of the terms that were summed for the value.
Evaluate = Callable[[Array], tuple[Array, Array, Array, Array]]


def newton(
    f: Callable[..., Array],
    w0: PyTree,
    *,
    data: PyTree = None,
    penalty: Penalty | None = None,
    max_steps: int = 100,
    history: bool = False,
) -> Solution:
    """Minimise f by w ← w − t·H⁻¹∇f, with a line search for t and a safe step where H is not positive definite.

    f is any scalar function of a pytree like `w0`, or f(w, data). `penalty` comes from `jaxglm.penalties`, and its
    zeros and bounds are met exactly. Beyond 1,024 parameters H is never formed. It stops when what is left to gain
    is rounding, whatever the units of f and w. The result is differentiable in all that f and the penalty depend
    on; the derivatives are NaN unless it converged. With `history`, `max_steps` must be a Python integer.

    >>> solution = newton(lambda w: jnp.exp(w) - 2 * w, 0.0)
    >>> bool(solution.converged), round(float(solution.params), 4)  # log 2
    (True, 0.6931)
    """
    f, penalty = prepared(f, w0, data), penalty_for(f, w0, penalty)
    if not (history or jax.tree.leaves(penalty)) and (solution := _on_tall_data(f, w0, max_steps)):
        return solution
    return jitted(_newton, f, n_recorded=max_steps + 1 if history else 0)(w0, penalty, max_steps)


def _on_tall_data(f: Function, w0: Array, max_steps: Array) -> Solution | None:
    """Outside traced code, a large objective is solved as by `fit`: with no copy of X, and from a sample's solution.

    None if the problem is not of this kind, or does not converge quickly.
    """
    if not (is_convex(f) and math.prod(f.design.shape) >= _FEWEST_TALL_ENTRIES and np.ndim(w0) == 1):
        return None
    start = starting_point(f, w0)
    # Under `jit`, even an operation on constants is traced.
    if devices.is_traced(max_steps, jnp.copy(start)) or start.size > MOST_FORMED or (host := on_host(f)) is None:
        return None
    f.check_shape(start)
    summed = replace(host, l2=host.l2 * host.divisor, reduction="sum")
    # With an exact Hessian, `fit`'s last step ends at rounding. Where that is dear, more passes get there for less.
    is_cheap = summed.design.gram_cost < 3
    tolerance = None if is_cheap or start.dtype != np.float64 else 1e-19
    provider = QuasiNewton(summed, start.shape, np.ones(start.size, bool), False, tolerance=tolerance)
    with np.errstate(all="ignore"), single_threaded_blas():
        if (opening := warm_start(provider, np.asarray(start, float))) is None:
            return None
        provider, first = opening
        if is_cheap:
            first = first._replace(memory=first.memory._replace(next_order=rows.observed))
        state = iteration.run(provider, first, min(int(max_steps), _MOST_TALL_STEPS))
    if state.status != Status.CONVERGED:
        return None
    value = (state.at.value - state.at.decrement / 2) / host.divisor
    results = state.params.astype(start.dtype), value.astype(start.dtype), np.int32(state.status), np.int32(state.steps)
    return Solution(*jax.device_put(results))


def _newton(f: Function, w0: PyTree, penalty: Penalty, max_steps: Array, n_recorded: int) -> Solution:
    w0 = starting_point(f, w0)
    (flat0, unravel), expand = ravel_pytree(w0), expander(f, w0, penalty)

    def total(w: Array) -> Array:
        return f(unravel(w)).astype(w.dtype) + replace(penalty, lower=None, upper=None).value(w)

    def solve() -> tuple[Array, Array, Array, Array]:
        start = penalty.clip(flat0)
        provider = partial(_probe, expand, penalty, start, None if is_convex(f) else total)
        return _run(provider, start, max_steps, n_recorded)

    found, status, steps, trail = implicit.undifferentiated(solve)
    # A parameter that is not free stays at zero, or moves with its bound.
    free, held = penalty.is_free(found), found
    if penalty.lower is not None:
        held = jnp.select([found == penalty.lower, found == penalty.upper], [penalty.lower, penalty.upper], found)

    def on_free(w: Array) -> Array:
        return total(jnp.where(free, w, held)) + (jnp.where(free, 0, w - found) ** 2).sum() / 2

    def inverse_hessian(right: Array) -> Array:
        return on_face(expand(found), penalty, found).inverse_times(jnp.where(free, right, 0))

    flat = jnp.where(free, implicit.minimiser(on_free, found, inverse_hessian), held)
    flat = implicit.differentiable_if(status == Status.CONVERGED.value, flat)
    recorded = History(trail[:, 0], jax.vmap(unravel)(trail[:, 1:])) if n_recorded else None
    return Solution(unravel(flat), total(flat), status, steps, recorded)


def _run(provider: Provider, start: Array, max_steps: Array, n_recorded: int) -> tuple[Array, Array, Array, Array]:
    """The parameters, the status, the number of steps, and a row of value and parameters for each step."""

    def best(state: State) -> Array:
        return jnp.where(state.status == Status.CONVERGED.value, state.at.memory, state.at.params)

    def entry(state: State) -> Array:
        return jnp.concatenate([jnp.where(state.at.value < huge, state.at.value, jnp.nan)[None], best(state)])

    def record(state: State) -> Array:
        return state.log.at[state.steps].set(entry(state))

    # The loop's first step goes from a blank probe to the start, so that the provider is compiled only once.
    zero, huge = jnp.zeros((), start.dtype), jnp.finfo(start.dtype).max / 4
    stopping = Stopping(zero, zero, zero, jnp.array(False))
    blank = Probe(start, zero + huge, jnp.zeros_like(start), jnp.zeros_like(start), zero + huge, stopping, start)
    log = jnp.zeros((n_recorded + 1, 1 + len(start)), start.dtype) if n_recorded else None
    state = iteration.run(provider, blank, max_steps + 1, record=record if n_recorded else None, log=log)
    status = jnp.where(state.at.value < huge, state.status, Status.NON_FINITE.value)
    steps = jnp.where(state.at.value < huge, state.steps - 1, 0)
    trail = jnp.where(jnp.arange(n_recorded)[:, None] > steps, entry(state), state.log[1:]) if n_recorded else None
    return best(state), status.astype(jnp.int32), steps.astype(jnp.int32), trail


def _probe(
    expand: Callable[[Array], Expansion],
    penalty: Penalty,
    start: Array,
    total: Function | None,
    w: Array,
    previous: Probe | None,
) -> Probe:
    """Its memory is where its direction ends. With the function's `total`, it looks around before it stops."""
    norms = replace(penalty, l2=None, matrix=None)  # the expansion has the rest
    w = norms.clip(w)
    at, cost = expand(w), norms.norms(w)
    at = at._replace(size=at.size + cost)
    value, gradient = at.value + cost, norms.optimality_gap(w, at.gradient)
    extent = matmul(at.diagonal, w**2)
    # Where a square overflows, so does the tolerance. A slope there is on the way to infinity.
    is_in_range = ((w**2 < np.inf) | (gradient == 0)).all()
    stopping = _rounding_rule(at, extent, start)._replace(may_stop=is_in_range)
    relative = float(jnp.finfo(start.dtype).eps) ** 0.75
    if at.matrix is None:
        assert previous is not None
        relative = _forcing(value, gradient, at.size, stopping, previous)

    if not norms.is_smooth:
        target, is_settled = penalised_step(at, norms, w, relative)
        stopping = stopping._replace(may_stop=is_settled & is_in_range)
        direction = target - w
        decrement = abs(matmul(at.gradient, direction) + norms.change(w, direction))
    elif at.matrix is None:
        direction, decrement = truncated_direction(at.times, at.precondition, gradient, relative, at.size + extent)
        target = w + direction
    else:
        direction = newton_direction(at.matrix, gradient, at.size + extent)
        target, decrement = w + direction, promised_decrease(at.matrix, gradient, direction)
    decrement += 0 * (at.diagonal.sum() + gradient.sum())  # derivatives that are not finite must not pass for zeros
    probe = Probe(w, value, gradient, direction, decrement, stopping, target)
    return probe if total is None else _looked_around(probe, at, norms, start, total)


def _looked_around(probe: Probe, at: Expansion, norms: Penalty, start: Array, total: Function) -> Probe:
    """The probe, or one that leads on if it was about to stop where there is no minimum."""
    w, value, gradient, direction, decrement, stopping, _ = probe
    within = jax.value_and_grad(lambda w: total(norms.clip(w)))
    wanted = stopping.is_met(decrement, stalled=True)
    movable = norms.is_free(w) | (gradient != 0) | (at.gradient == 0)  # not pressed against a bound or a kink
    around = survey(within, at, w, value, direction, movable, start, wanted)
    # Where nothing at all can be seen, the next step is refused and the iteration stalls.
    is_blind = around.is_level & ~at.diagonal.any() & ~at.gradient.any()
    onward = probe._replace(
        direction=norms.clip(w + around.move) - w,
        decrement=jnp.where(is_blind, at.size + 1, around.decrease),
        stopping=stopping._replace(may_stop=False, noise=0 * value),
    )
    return choose((around.decrease > 0) | is_blind, onward, probe)


def _rounding_rule(at: Expansion, extent: Array, start: Array) -> Stopping:
    """Stop at rounding, in any precision. `extent` is Σ|Hᵢᵢ|wᵢ², and the start's counts for a minimum at 0."""
    xp, info = namespace(extent), np.finfo(start.dtype)
    eps, tiny = float(info.eps), float(info.tiny)
    rounding = eps * xp.minimum(at.size, extent) + (4 * eps) ** 2 * (extent + matmul(at.diagonal, start**2))
    # In float32, the rounding of a sum over many parameters can hide one that is far off. The slopes still show it.
    share = max(1 / max(1, start.size), EPS / eps)
    return Stopping(
        tolerance=share * rounding,
        # The last term stops a descent towards an asymptote at 0 before it underflows.
        acceptable=16 * eps * at.size + eps**1.5 * extent + tiny / eps,
        noise=eps**0.5 * at.size + 16 * eps * extent,
    )


def _forcing(value: Array, gradient: Array, size: Array, stopping: Stopping, previous: Probe) -> Array:
    """By how much to reduce the squared residual of a Newton step: more as the minimum nears, but not past it."""
    expected = previous.decrement * matmul(gradient, gradient) / matmul(previous.gradient, previous.gradient)
    relative = jnp.maximum(jnp.sqrt(expected / size), 0.1 * stopping.tolerance / expected)
    relative = jnp.where(relative < 0.1, jnp.maximum(relative, 1e-8), 0.1)
    # A trial that is sure to be rejected needs no direction.
    return jnp.where(value <= previous.value + previous.stopping.noise, relative, 1.0)


def exact_provider(evaluate: Evaluate, start: Array) -> Provider:
    """Directions from the exact Hessian, and tolerances at the level of rounding."""
    return partial(_probe, lambda w: Expansion.formed(*evaluate(w)), Penalty(), start, None)
