"""Derivatives of a minimiser, by the implicit function theorem.

At the minimum ∇f(w, θ) = 0, so dw = −H⁻¹ ∂∇f/∂θ dθ with the observed Hessian H. Differentiating a solver's
loop instead is silently wrong: from a warm start it gives 0.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxglm.arrays import Array
from jaxglm.solvers.conjugate_gradients import Linear

T = TypeVar("T")


def undifferentiated(compute: Callable[[], T]) -> T:
    """`compute()`, with all that it closes over held constant, so that JAX never differentiates its loops."""
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    results = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, jax.lax.stop_gradient(closed.consts)))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def minimiser(f: Callable[[Array], Array], found: Array, inverse_hessian: Linear) -> Array:
    """`found`, which minimises f, with its derivatives in all that f closes over."""

    def tangent_solve(hessian_times: Linear, right: Array) -> Array:
        return jax.lax.custom_linear_solve(hessian_times, right, lambda _, b: inverse_hessian(b), symmetric=True)

    return jax.lax.custom_root(jax.grad(f), found, lambda _, start: start, tangent_solve)


@jax.custom_jvp
def differentiable_if(converged: Array, params: Array) -> Array:
    """`params`, with NaN derivatives unless the solver converged: the theorem only holds at a minimum."""
    return params


@differentiable_if.defjvp
def _differentiable_if_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return differentiable_if(*primals), tangents[1] * jnp.where(primals[0], 1, jnp.nan).astype(tangents[1].dtype)


@jax.custom_jvp
def known_as(value: Array, computed: Array) -> Array:
    """`value`, with the derivatives of `computed`, which equals it. Without those, the compiler drops `computed`."""
    return value


known_as.defjvp(lambda primals, tangents: (known_as(*primals), tangents[1]))
