"""Gradient descent, and any optax optimizer, for a fixed number of steps."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.errors import InputError
from jaxglm.solvers.functions import Function, compiled, starting_point
from jaxglm.solvers.solution import History, Solution, Status

Optimizer: TypeAlias = Callable[[Any], optax.GradientTransformation]


def gradient_descent(
    f: Function,
    w0: PyTree,
    step_size: Any,
    *,
    steps: int = 500,
    optimizer: Optimizer = optax.sgd,
    history: bool = False,
) -> Solution:
    """Take exactly `steps` steps of w ← w − step_size·∇f(w), or of `optimizer(step_size)`.

    f is any scalar function of a pytree like `w0`. The status is `CONVERGED` if what is left to gain at the
    end is rounding. Derivatives of the result are those of these steps, not those of the minimiser.
    `step_size` may be an optax schedule.

    >>> float(gradient_descent(lambda w: (w - 3) ** 2, 0.0, step_size=0.25, steps=1).params)
    1.5
    """
    check_optimizer(optimizer)
    if not isinstance(steps, Integral) or steps < 0:
        raise InputError(f"steps={steps!r} must be a whole number, zero or more. Under `jit` it must be static.")
    if np.ndim(step_size):
        raise InputError("step_size must be one number. To try several, use jaxglm.sweep or jax.vmap.")
    # A schedule is a function of the step count, and `jit` takes a function only as a pytree.
    step_size = jax.tree_util.Partial(step_size) if callable(step_size) else step_size
    return compiled(_descend, f, steps=int(steps), optimizer=optimizer, history=history)(w0, step_size)


def check_optimizer(optimizer: object) -> None:
    if not callable(optimizer):
        raise InputError(
            "optimizer= takes a function of the step size: pass optax.adam, not optax.adam(0.1) or a name."
        )


def descent_step(
    f: Function, rule: optax.GradientTransformation, params: PyTree, rule_state: PyTree
) -> tuple[PyTree, PyTree, Array]:
    """The next parameters, the optimizer's next state, and the value before the step."""
    value, gradient = jax.value_and_grad(f)(params)
    updates, rule_state = optax.with_extra_args_support(rule).update(
        gradient, rule_state, params, value=value, grad=gradient, value_fn=f
    )
    return optax.apply_updates(params, updates), rule_state, value


def _descend(f: Function, w0: PyTree, step_size: Array, steps: int, optimizer: Optimizer, history: bool) -> Solution:
    w0, rule = starting_point(f, w0), optimizer(step_size)

    def advance(carry: tuple[PyTree, PyTree], _: None) -> tuple[tuple[PyTree, PyTree], History | None]:
        params, rule_state, value = descent_step(f, rule, *carry)
        return (params, rule_state), History(value, carry[0]) if history else None

    (params, _), trail = jax.lax.scan(advance, (w0, rule.init(w0)), length=steps)
    value = f(params)
    if history:
        trail = jax.tree.map(lambda old, last: jnp.concatenate([old, last[None]]), trail, History(value, params))
    return Solution(params, value, _status(f, jax.lax.stop_gradient(params), w0), jnp.asarray(steps), trail)


def _status(f: Function, params: PyTree, w0: PyTree) -> Array:
    """A small gradient means little without units, so the test is on what is left to gain."""
    flat, unravel = ravel_pytree(params)
    (value, gradient), linear = jax.linearize(jax.value_and_grad(lambda w: f(unravel(w))), flat)
    eps = jnp.finfo(flat.dtype).eps
    # For a minimum of 0, compare with the parameters' own size in the units of the value.
    extent = sum(abs(matmul(w, linear(w)[1])) for w in (flat, ravel_pytree(w0)[0]))
    converged = remaining_decrease(f, params) <= 8 * eps * abs(value) + eps**1.5 * extent / 2
    finite = jnp.isfinite(value) & jnp.isfinite(flat + gradient).all()
    return jnp.where(finite, jnp.where(converged, Status.CONVERGED, Status.MAX_STEPS), Status.NON_FINITE)


def remaining_decrease(f: Function, params: PyTree) -> Array:
    """½∇fᵀH⁻¹∇f, the fall that Newton's step promises, as a few conjugate gradients estimate it."""
    flat, unravel = ravel_pytree(params)
    gradient, curvature = jax.linearize(jax.grad(lambda w: f(unravel(w))), flat)
    eps = jnp.finfo(flat.dtype).eps

    def improve(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        decrement, residual, search = carry
        bent, size = curvature(search), matmul(residual, residual)
        # Once the residual is rounding, it may point along a flat direction and promise anything.
        live = size > eps * matmul(gradient, gradient)
        length = jnp.where(live, size / abs(matmul(search, bent)), 0)
        residual = residual - length * bent
        return (
            decrement + length * size,
            residual,
            residual + jnp.where(live, matmul(residual, residual) / size, 0) * search,
        )

    start = (jnp.zeros((), flat.dtype), gradient, gradient)
    return jax.lax.fori_loop(0, min(flat.size, 10), improve, start)[0] / 2
