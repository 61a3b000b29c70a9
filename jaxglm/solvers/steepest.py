"""Gradient descent for `fit`: on standardised columns, with step sizes that it finds itself."""

import numpy as np

from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import Probe, Provider
from jaxglm.solvers.preconditioners import Standardised
from jaxglm.solvers.quasi_newton import residual_scale
from jaxglm.solvers.stopping import stopping_rule


def steepest_provider(f: Objective, shape: tuple[int, ...], free: np.ndarray, factor: np.ndarray) -> Provider:
    """Directions along the gradient, scaled by Barzilai and Borwein's rule.

    `factor`·`factor`ᵀ is the inverse Hessian near the optimum. It only judges when to stop: a small gradient
    alone does not say how far away the optimum is.
    """
    columns, movable = Standardised.of(f, f.weights, f.ridge(np.zeros(shape[0]))), free.reshape(shape[0], -1)

    def standardised(gradient: np.ndarray) -> np.ndarray:
        """The gradient in standardised columns, as a move in the given ones."""
        return columns.solve(gradient.reshape(movable.shape), active=movable).ravel()

    squares = columns.variances + columns.means**2 * columns.variances[0]

    def provider(params: np.ndarray, previous: Probe | None) -> Probe:
        value, gradient, _, sizes = f.derivatives(params.reshape(shape), None)
        step_size = 1.0
        if previous is not None:
            move, change = params - previous.params, gradient - previous.gradient
            bend = move @ change
            step_size = bend / (change @ standardised(change)) if bend > 0 else 2 * previous.memory
        direction = -step_size * standardised(gradient)
        extent = (squares @ params.reshape(movable.shape) ** 2).sum()
        rule = stopping_rule(1e-18, residual_scale(sizes), sizes.loss, extent)
        stopping = rule._replace(may_stop=False, is_solved=rule.is_met(((gradient @ factor) ** 2).sum()))
        return Probe(params, value, gradient, direction, -(gradient @ direction), stopping, step_size)

    return provider
