"""Many fits that share X, as one compiled program: Newton's iteration under `vmap`.

All start from one shared Hessian, and each corrects its own copy by BFGS, so a step is two products with X for
the whole batch. That never sees a fit's true Hessian, which may be singular, so the end is checked against it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, matmul
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective, predictor
from jaxglm.solvers import iteration
from jaxglm.solvers.iteration import Probe
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import Stopping

# The squared change of the predictors, relative to the residuals, that the last step may make.
_TOLERANCE = 1e-13
_MOST_STEPS = 60
# A Hessian with less than this of the shared one along some direction may belong to separated or aliased data.
_LEAST_CURVATURE = 1e-3
_SOLVED = 1e-8  # a squared residual; along a flat direction, it stays at the square of a standard normal number


class Shared(NamedTuple):
    """What the fits have in common. Coefficients move as `basis`·u, and the shared Hessian in u is the identity."""

    f: Objective  # summed, on the device
    basis: Array  # the coefficients' shape, then one axis for u
    curvature: Array  # Σ|wℓ″| of the shared Hessian
    ridge_share: Array  # of each u's curvature


class Member(NamedTuple):
    """What differs from fit to fit."""

    y: Array
    weights: Array
    l2: Array
    start: Array


def solve_batch(shared: Shared, members: Member, max_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of each member, and whether they are a minimum that is unique and finite.

    A field of `members` with one more axis than `shared.f` has differs between them, along the last.
    """
    ranks = Member(1, 1, 1, shared.basis.ndim - 1)
    axes = Member(*(-1 if np.ndim(field) > rank else None for field, rank in zip(members, ranks, strict=True)))
    with jax.enable_x64(True):
        return jax.device_get(_solve_batch(shared, members, min(max_steps, _MOST_STEPS), axes))


@jax.jit(static_argnums=3)
def _solve_batch(shared: Shared, members: Member, max_steps: Array, axes: Member) -> tuple[Array, Array]:
    return jax.vmap(_solve, (None, axes, None))(shared, members, max_steps)


def _solve(shared: Shared, member: Member, max_steps: Array) -> tuple[Array, Array]:
    f = replace(shared.f, y=member.y, weights=member.weights, l2=member.l2)

    def row_terms(w: Array) -> tuple[Array, ...]:
        """(wℓ, wℓ′, wℓ″). XLA only computes those that are used."""
        return rows.over_rows(rows.observed, f.family, predictor(f.design, w, f.offset), f.y, f.weights)

    def probe(u: Array, w: Array, previous: Probe | None) -> Probe:
        _, slopes, curvatures = row_terms(w)
        gradient = _to_basis(shared.basis, f.design.transpose_dot(slopes) + f.ridge(w) * w)
        if previous is None:
            steepness = abs(slopes).sum()
            bend = steepness if f.family.is_multinomial else abs(curvatures).sum()
            inverse = jnp.diag(1 / (bend / shared.curvature * (1 - shared.ridge_share) + shared.ridge_share))
            tolerance = _TOLERANCE * steepness**2 / bend
        else:
            inverse = _bfgs_update(previous.memory, u - previous.params, gradient - previous.gradient)
            tolerance = previous.stopping.tolerance
        direction = -matmul(inverse, gradient)
        # The loss costs more than all the rest.
        stopping = Stopping(tolerance, tolerance, 0.0, has_value=False)
        return Probe(u, jnp.zeros(()), gradient, direction, -matmul(gradient, direction), stopping, inverse)

    def provider(u: Array, previous: Probe | None) -> Probe:
        return probe(u, member.start + matmul(shared.basis, u), previous)

    first = probe(jnp.zeros(shared.basis.shape[-1]), member.start, None)
    state = iteration.run(provider, first, max_steps)
    w = member.start + matmul(shared.basis, state.params)
    losses, _, curvatures = row_terms(w)
    # A slope can be finite outside the link's domain.
    in_domain = True if f.family.curvature_bound else jnp.isfinite(losses.sum())
    hessian = f.design, curvatures, f.ridge(w), shared.basis * first.memory.diagonal() ** 0.5
    return w, (state.status == Status.CONVERGED) & in_domain & _curves_everywhere(*hessian)


def _to_basis(basis: Array, gradient: Array) -> Array:
    return matmul(gradient.ravel(), basis.reshape(gradient.size, -1))


def _bfgs_update(inverse: Array, move: Array, change: Array) -> Array:
    overlap, image = matmul(move, change), matmul(inverse, change)
    half = jnp.outer(move, (1 + matmul(change, image) / overlap) / 2 * move - image) / overlap
    return jnp.where(overlap > 0, inverse + half + half.T, inverse)


def _curves_everywhere(*hessian: Any) -> Array:
    """Whether Hx = b has a short solution for a random b. It has none if H is flat along any direction."""
    design, curvatures, ridge, basis = jax.tree.map(lambda array: array.astype(jnp.float32), hessian)

    def times(u: Array) -> Array:
        v = matmul(basis, u)
        move = design.dot(v)
        change = curvatures * move if move.ndim == 1 else (curvatures * move[:, None]).sum(axis=2)
        return _to_basis(basis, design.transpose_dot(change) + ridge * v)

    b = jnp.asarray(np.random.default_rng(0).standard_normal(basis.shape[-1]), jnp.float32)

    # Conjugate gradients. JAX's own do not return their residual, and take two more products to find it.
    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, size, steps = state
        image = times(direction)
        bend = matmul(direction, image)
        length = jnp.where(bend > 0, size / bend, jnp.nan)
        residual = residual - length * image
        new_size = matmul(residual, residual)
        return x + length * direction, residual, residual + new_size / size * direction, new_size, steps + 1

    x, _, _, size, _ = jax.lax.while_loop(
        lambda state: (state[3] > _SOLVED) & (state[4] < _MOST_STEPS), advance, (0 * b, b, b, matmul(b, b), 0)
    )
    return (size <= _SOLVED) & (jnp.linalg.norm(x) * _LEAST_CURVATURE < 1)
