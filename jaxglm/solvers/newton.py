"""Newton's method with the exact Hessian, for any function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, namespace
from jaxglm.objectives.objective import Objective
from jaxglm.solvers import implicit, iteration
from jaxglm.solvers.directions import newton_direction, promised_decrease
from jaxglm.solvers.functions import Function, prepared, starting_point
from jaxglm.solvers.iteration import Probe, Provider, State
from jaxglm.solvers.solution import History, Solution, Status
from jaxglm.solvers.stopping import Stopping
from jaxglm.tracing import jitted

# Flat parameters -> value, gradient, Hessian, and the size of the terms that were summed for the value.
Evaluate = Callable[[Array], tuple[Array, Array, Array, Array]]


def newton(
    f: Callable[..., Array], w0: PyTree, *, data: PyTree = None, max_steps: int = 100, history: bool = False
) -> Solution:
    """Minimise f by w ← w − t·H⁻¹∇f, with a line search for t and a safe step where H is not positive definite.

    f is any scalar function of a pytree like `w0`. It stops when what is left to gain is rounding, whatever
    the units of f and w. The result is differentiable in all that f depends on; the derivatives are NaN
    unless it converged. With `history`, `max_steps` must be a Python integer.

    >>> solution = newton(lambda w: jnp.exp(w) - 2 * w, 0.0)
    >>> bool(solution.converged), round(float(solution.params), 4)  # log 2
    (True, 0.6931)
    """
    return jitted(_newton, prepared(f, w0, data), n_recorded=max_steps + 1 if history else 0)(w0, max_steps)


def _newton(f: Function, w0: PyTree, max_steps: Array, n_recorded: int) -> Solution:
    flat0, unravel = ravel_pytree(starting_point(f, w0))

    def flat_f(flat: Array) -> Array:
        return f(unravel(flat)).astype(flat.dtype)

    def evaluate(flat: Array) -> tuple[Array, Array, Array, Array]:
        if isinstance(f, Objective):
            value, gradient, hessian, sizes = f.derivatives(unravel(flat))
            return value, gradient, hessian, sizes.loss + abs(value)
        value, gradient = jax.value_and_grad(flat_f)(flat)
        return value, gradient, jax.hessian(flat_f)(flat), abs(value)

    def solve(start: Array) -> tuple[Array, PyTree]:
        state, trail = _run(exact_provider(evaluate, start), start, max_steps, n_recorded)
        return state.params, (jnp.array([state.status, state.steps], jnp.float32), trail)

    flat, (outcome, trail) = implicit.minimiser(flat_f, flat0, solve)
    status, steps = outcome.astype(jnp.int32)
    params = unravel(implicit.differentiable_if(status == Status.CONVERGED, flat))
    recorded = History(trail[:, 0], jax.vmap(unravel)(trail[:, 1:])) if n_recorded else None
    return Solution(params, f(params), status, steps, recorded)


def _run(provider: Provider, start: Array, max_steps: Array, n_recorded: int) -> tuple[State, Array]:
    def entry(state: State) -> Array:
        return jnp.concatenate([state.at.value[None], state.params])

    def record(state: State) -> Array:
        return state.log.at[state.steps].set(entry(state))

    blank = jnp.zeros((n_recorded, 1 + len(start)), start.dtype)
    state = iteration.run(provider, provider(start, None), max_steps, record=record if n_recorded else None, log=blank)
    trail = state.log if n_recorded else blank
    return state, jnp.where(jnp.arange(n_recorded)[:, None] > state.steps, entry(state), trail)


def exact_provider(evaluate: Evaluate, start: Array) -> Provider:
    """Directions from the exact Hessian, and tolerances at the level of rounding."""
    xp = namespace(start)
    eps, tiny = float(xp.finfo(start.dtype).eps), float(xp.finfo(start.dtype).tiny)

    def provider(params: Array, previous: Probe | None) -> Probe:
        value, gradient, hessian, size = evaluate(params)
        # The parameters' sizes in the units of the value. The start's counts too, for a minimum at 0.
        extent = (abs(hessian.diagonal()) * params**2).sum()
        travelled = (abs(hessian.diagonal()) * start**2).sum()
        direction = newton_direction(hessian, gradient, size + extent)
        return Probe(
            params,
            value,
            gradient,
            direction,
            decrement=promised_decrease(hessian, gradient, direction),
            stopping=Stopping(
                tolerance=eps * xp.minimum(size, extent) + (4 * eps) ** 2 * (extent + travelled),
                # The last term stops a descent towards an asymptote at 0 before it underflows.
                acceptable=16 * eps * size + eps**1.5 * extent + tiny / eps,
                noise=eps**0.5 * size + 16 * eps * extent,
            ),
        )

    return provider
