"""Firth's bias reduction, which also keeps separated estimates finite."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.views import Transformed
from jaxglm.errors import InputError
from jaxglm.estimation.optimum import Optimum, require_converged, require_finite_start
from jaxglm.estimation.search import Search
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.inference.rank import column_basis
from jaxglm.linalg import cholesky, cholesky_solve, triangular_inverse
from jaxglm.objectives.objective import Objective, on_columns
from jaxglm.solvers.iteration import Probe, run
from jaxglm.solvers.secants import Secants, secant_solve, with_secant
from jaxglm.solvers.stopping import stopping_rule

_SECANTS = 7


def firth_optimum(f: Objective, search: Search, start: np.ndarray) -> Optimum:
    """Solve Xᵀ(ℓ′ − leverage·μ″/2μ′) = 0. With a canonical link that minimises the loss − ½ log det(information)."""
    if f.family.name not in FIRTH_FAMILIES or np.any(f.l2):
        raise InputError("firth=True is for the binomial and Poisson families, and takes no other penalty.")
    order = rows.information(f.family)
    require_finite_start(f.derivatives(start, order, as_operator=True))
    kept, basis = column_basis(f.design, f.weights, search.shift, np.ones(len(start), bool))
    if basis is None:
        basis, design = np.eye(len(kept))[:, kept], on_columns(f, np.flatnonzero(kept)).design
    else:
        design = Transformed(f.design, basis)
    reduced = replace(f, design=design, intercept=False)

    def provider(params: np.ndarray, previous: Probe | None) -> Probe:
        loss, gradient, information, sizes = reduced.derivatives(params, order)
        triangle = cholesky(information)
        factor = triangular_inverse(triangle)
        gradient = gradient - reduced.reduce(_adjustment, w=params, factor=factor, width=len(factor))
        secants: Secants = ()
        if previous is not None:
            secants = with_secant(previous.memory[0], params - previous.params, gradient - previous.gradient, _SECANTS)
        direction = -secant_solve(partial(cholesky_solve, triangle), secants, gradient)
        value = loss - np.log(triangle.diagonal()).sum()
        # With another link no function has this gradient, so only slopes can judge a step.
        stopping = stopping_rule(1e-18, 1.0, sizes.loss + abs(value), 0.0)._replace(has_value=f.family.canonical)
        return Probe(params, value, gradient, direction, -(gradient @ direction), stopping, (secants, loss, factor))

    first = provider(np.linalg.solve(basis[kept], start[kept]), None)
    state = run(provider, first, search.max_steps)
    require_converged(state, search.max_steps)
    _, loss, factor = state.at.memory
    return Optimum(f, basis @ state.at.params, float(loss), np.nan, state.steps, kept, basis @ factor, aliased=~kept)


def _adjustment(f: Objective, *, w: Array, factor: Array) -> Array:
    (pull,) = rows.over_rows(_pull, f.family, f.predictor(w), f.weights)
    return f.design.transpose_dot(pull * (f.design.dot(factor) ** 2).sum(axis=1))


def _pull(family: Family, eta: Array, weight: Array) -> tuple[Array, ...]:
    """w·E[ℓ″]·μ″/2μ′"""
    assert family.mean is not None
    rate, bend = jax.value_and_grad(jax.grad(family.mean))(eta)
    information = jax.hessian(family.row_loss)(eta, family.mean(eta))
    return rows.weighted(weight * (rate != 0), information * bend / (2 * rate))
