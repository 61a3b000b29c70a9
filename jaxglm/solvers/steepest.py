"""Gradient descent for `fit`: on standardised columns, with step sizes that it finds itself."""

import numpy as np

from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import Probe, Provider
from jaxglm.solvers.quasi_newton import residual_scale
from jaxglm.solvers.stopping import stopping_rule


def steepest_provider(f: Objective, shape: tuple[int, ...], free: np.ndarray, factor: np.ndarray) -> Provider:
    """Directions along the gradient, scaled by Barzilai and Borwein's rule.

    `factor`·`factor`ᵀ is the inverse Hessian near the optimum. It only judges when to stop: a small gradient
    alone does not say how far away the optimum is.
    """
    gram = f.design.reduce(lambda block, weights: block.gram(weights), f.weights)
    means = np.zeros(len(gram))
    if f.intercept and free.reshape(len(gram), -1)[0].any():
        means[1:] = gram[0, 1:] / gram[0, 0]
    variances = gram.diagonal() - means**2 * gram[0, 0] + f.ridge(means)
    variances = np.where(variances > 0, variances, 1)[:, None]
    movable = free.reshape(len(gram), -1)

    def standardised(gradient: np.ndarray) -> np.ndarray:
        """The gradient in standardised columns, as a move in the given ones."""
        gradient = gradient.reshape(movable.shape) * movable
        move = (gradient - np.outer(means, gradient[0])) / variances * movable
        move[0] -= means @ move
        return (move * movable).ravel()

    def provider(params: np.ndarray, previous: Probe | None) -> Probe:
        value, gradient, _, sizes = f.derivatives(params.reshape(shape), None)
        step_size = 1.0
        if previous is not None:
            move, change = params - previous.params, gradient - previous.gradient
            bend = move @ change
            step_size = bend / (change @ standardised(change)) if bend > 0 else 2 * previous.memory
        direction = -step_size * standardised(gradient)
        extent = (gram.diagonal() @ params.reshape(movable.shape) ** 2).sum()
        rule = stopping_rule(1e-18, residual_scale(sizes), sizes.loss, extent)
        stopping = rule._replace(may_stop=False, is_solved=rule.is_met(((gradient @ factor) ** 2).sum()))
        return Probe(params, value, gradient, direction, -(gradient @ direction), stopping, step_size)

    return provider
