"""Derivatives of a minimiser, by the implicit function theorem.

At the minimum ∇f(w, θ) = 0, so dw = −H⁻¹ ∂∇f/∂θ dθ with the observed Hessian H. Differentiating a solver's
loop instead is silently wrong: from a warm start it gives 0.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.solvers.directions import spectrum

Solve = Callable[[Array], Array]


def minimiser(
    f: Callable[[Array], Array],
    w0: Array,
    solve: Callable[[Array], tuple[Array, PyTree]],
    inverse_hessian: Solve | None = None,
) -> tuple[Array, PyTree]:
    """`solve(w0)`: a flat minimiser of f, differentiable in all that f closes over, and other float outputs."""

    def tangent_solve(hessian_times: Solve, right: Array) -> Array:
        def invert(product: Solve, b: Array) -> Array:
            return inverse_hessian(b) if inverse_hessian else _pseudo_solve(jax.jacfwd(product)(b), b)

        return jax.lax.custom_linear_solve(hessian_times, right, invert, symmetric=True)

    return jax.lax.custom_root(jax.grad(f), w0, lambda _, start: solve(start), tangent_solve, has_aux=True)


def _pseudo_solve(hessian: Array, right: Array) -> Array:
    """H⁺b, or NaN if b has a part along which the minimiser is not unique."""
    values, vectors, scale, floor = spectrum(hessian)
    parts, flat = matmul(right / scale, vectors), abs(values) <= floor
    undetermined = (flat & (abs(parts) > jnp.sqrt(floor) * abs(parts).max())).any()
    solution = matmul(vectors, jnp.where(flat, 0, parts / values)) / scale
    return jnp.where(undetermined, jnp.nan, solution)


@jax.custom_jvp
def differentiable_if(converged: Array, params: Array) -> Array:
    """`params`, with NaN derivatives unless the solver converged: the theorem only holds at a minimum."""
    return params


@differentiable_if.defjvp
def _differentiable_if_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return differentiable_if(*primals), tangents[1] * jnp.where(primals[0], 1, jnp.nan).astype(tangents[1].dtype)
