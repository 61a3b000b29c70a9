"""Many fits that share X, as one compiled program: Newton's iteration under `vmap`.

On an accelerator, where products are cheap, all Hessians of few columns are one product: of the curvatures with the
rows' pairs of columns. Otherwise the fits start from one shared Hessian and correct it by secants. That never sees a
fit's own Hessian, which may be singular, so the end is checked against it.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, matmul, times_weights
from jaxglm.design.base import gram_times, symmetric_index
from jaxglm.families import rows
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.iteration import Probe, run
from jaxglm.solvers.secants import Secant, Secants, secant_solve, with_secant
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import Stopping

# The squared change of the predictors, relative to the residuals, that the last step may make.
_TOLERANCE = 1e-13
_MOST_STEPS, _SECANTS = 60, 8
_MOST_PAIRED = 32  # columns
# A Hessian with less than this of the shared one along some direction may belong to separated or aliased data.
_LEAST_CURVATURE = 1e-3
_SOLVED = 1e-8  # a squared residual; along a flat direction, it stays at the square of a standard normal number


class Shared(NamedTuple):
    """What the fits have in common. Coefficients move as `basis`·u, and the shared Hessian in u is the identity."""

    f: Objective  # the loss is summed, and `l2` is for a unit of weight
    basis: Array  # flat coefficients × u
    curvature: Array  # Σ|wℓ″| of the shared Hessian
    ridge: Array  # its ridge, for each flat coefficient
    inflation: float  # a solve with it loses as many digits as this has


class Members(NamedTuple):
    """What differs from fit to fit, or else None for what they share."""

    start: Array  # fits × the coefficients' shape
    y: Array | None = None  # rows × fits
    weights: Array | None = None  # rows × fits
    counts: Array | None = None  # fits × units: how often each row's unit was drawn
    units: Array | None = None  # of the rows, unless each is its own


class _Memory(NamedTuple):
    scale: Array  # a member's curvature along each u, roughly
    secants: Secants = ()
    response: Array = None  # H⁻¹b for a random b, where H is formed


def solve_least_squares(shared: Shared, members: Members) -> tuple[Array, Array]:
    """`solve_batch` where the shared Hessian is each member's own: a Newton step, and perhaps one for rounding."""
    w, basis = members.start.T, shared.basis
    for _ in range(1 if shared.inflation < 1e4 else 2):
        gradient = shared.f.reduce(_gradients, members.y, w=w, width=w.shape[1]) + shared.ridge[:, None] * w
        w = w - basis @ (basis.T @ gradient)
    return w.T, np.isfinite(w).all(axis=0)


def solve_batch(shared: Shared, members: Members, max_steps: Array, has_cheap_products: bool) -> tuple[Array, Array]:
    """The coefficients of each member, and whether they are a minimum that is unique and finite."""
    is_narrow = members.start.ndim == 2 and members.start.shape[1] <= _MOST_PAIRED
    is_exact = has_cheap_products and is_narrow and not shared.f.family.is_least_squares
    solve = partial(_solve, shared, jnp.minimum(max_steps, _MOST_STEPS), len(members.start), is_exact)
    return jax.vmap(solve, (Members(0, 1, 1, 0, None),))(members)


def _solve(shared: Shared, max_steps: Array, runs: int, is_exact: bool, member: Members) -> tuple[Array, Array]:
    f, shape, basis = _objective_of(shared.f, member), member.start.shape, shared.basis
    ridge, width = f.ridge(member.start).ravel(), runs * math.prod(shape[1:])
    # Hx = b has no short solution for a random b if H is flat along any direction.
    noise = np.random.default_rng(0).standard_normal(basis.shape[1])

    def provider(u: Array, previous: Probe | None) -> Probe:
        w = member.start.ravel() + matmul(basis, u)
        products, pairs, sizes = f.reduce(
            _terms, w=w.reshape(shape), with_pairs=is_exact, with_sizes=previous is None, width=width
        )
        gradient = matmul(products.ravel() + ridge * w, basis)
        scale, stopping = _scales(shared, *sizes) if previous is None else (previous.memory.scale, previous.stopping)
        if is_exact:
            factor = cholesky(matmul(basis.T, matmul(pairs[symmetric_index(len(w))] + jnp.diag(ridge), basis)))
            memory = _Memory(scale, response=cholesky_solve(factor, noise * scale**0.5) * scale**0.5)
            direction = -cholesky_solve(factor, gradient)
        else:
            secants = (Secant(0 * u, 0 * u, jnp.zeros(())),) * _SECANTS
            if previous is not None:
                move, change = u - previous.params, gradient - previous.gradient
                secants = with_secant(previous.memory.secants, move, change, _SECANTS)
            memory = _Memory(scale, secants)
            direction = -secant_solve(lambda right: right / scale, secants, gradient)
        return Probe(u, jnp.zeros(()), gradient, direction, -matmul(gradient, direction), stopping, memory)

    until = (lambda state: ~_is_short(state.at.memory.response)) if is_exact else None
    state = run(provider, provider(jnp.zeros(basis.shape[1]), None), max_steps, until=until)
    w = member.start + matmul(basis, state.params).reshape(shape)
    sound = (state.status == Status.CONVERGED) & _is_possible(f, w, width)
    if is_exact:
        return w, sound & _is_short(state.at.memory.response)
    curvatures, root = f.map(_curvatures, w=w, width=width * math.prod(shape[1:])), state.at.memory.scale**0.5

    def hessian_times(u: Array) -> Array:
        v = matmul(basis, u / root)
        product = f.design.reduce(gram_times, curvatures, v=v.reshape(shape), width=width)
        return matmul(product.ravel() + ridge * v, basis) / root

    x, _, _, size, *_ = conjugate_gradients(hessian_times, jnp.asarray(noise), absolute=_SOLVED, max_steps=_MOST_STEPS)
    return w, sound & (size <= _SOLVED) & _is_short(x)


def _scales(shared: Shared, slope: Array, curvature: Array) -> tuple[Array, Stopping]:
    """From Σ|wℓ′| and Σ|wℓ″| at a member's start: its curvature along each u, and when it stops."""
    ridge_share, tolerance = matmul(shared.ridge, shared.basis**2), _TOLERANCE * slope**2 / curvature
    stopping = Stopping(tolerance, tolerance, 0.0, has_value=False)  # the loss costs more than all the rest
    return curvature / shared.curvature * (1 - ridge_share) + ridge_share, stopping


def _is_short(response: Array) -> Array:
    return jnp.linalg.norm(response) * _LEAST_CURVATURE < 1


def _is_possible(f: Objective, w: Array, width: int) -> Array:
    """What neither the slope nor the Hessian shows: that w is within the link's domain, and no class is absent."""
    possible = True if f.family.curvature_bound else jnp.isfinite(f.reduce(_loss, w=w, width=width))
    if not f.intercept and (f.family.is_binomial or f.family.has_classes):
        shares = jax.nn.one_hot(f.y.astype(int), w.shape[1]) if w.ndim > 1 else jnp.stack([f.y, 1 - f.y], axis=1)
        possible &= times_weights(shares, f.weights).sum(axis=0).all()
    return possible


def resampled(weights: Array | None, counts: Array, units: Array | None) -> Array:
    """The rows' weights, when each unit is taken so many times."""
    return times_weights((counts if units is None else counts[units]).astype(float), weights)


def _objective_of(f: Objective, member: Members) -> Objective:
    weights = f.weights if member.weights is None else member.weights
    if member.counts is not None:
        weights = resampled(weights, member.counts, member.units)
    total = f.design.shape[0] if weights is None else weights.sum()
    return replace(f, y=f.y if member.y is None else member.y, weights=weights, l2=f.l2 * total)


def _terms(f: Objective, *, w: Array, with_pairs: bool, with_sizes: bool) -> tuple[Array, ...]:
    """The gradient, the Hessian's lower triangle, and Σ|wℓ′| and Σ|wℓ″|. XLA only computes the row terms in use."""
    _, slopes, curvatures = f.row_terms(rows.observed, w)
    pairs = sizes = None
    if with_pairs:
        x, (first, second) = f.design.to_array().astype(w.dtype), np.tril_indices(len(w))
        pairs = matmul(curvatures, x[:, first] * x[:, second])
    if with_sizes:
        sizes = abs(slopes).sum(), abs(slopes if f.family.is_vector else curvatures).sum()
    return f.design.transpose_dot(slopes), pairs, sizes


def _gradients(f: Objective, y: Array, *, w: Array) -> Array:
    """Of least squares, for each column of y and w."""
    residuals = f.predictor(w)
    residuals -= y  # in place, since a new array costs as much as the product
    return f.design.transpose_dot(residuals if f.weights is None else residuals * f.weights[:, None])


def _loss(f: Objective, *, w: Array) -> Array:
    return f.row_terms(rows.loss_alone, w)[0].sum()


def _curvatures(f: Objective, *, w: Array) -> Array:
    return f.row_terms(rows.observed, w)[2]
