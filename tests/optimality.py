"""The optimality conditions of a penalised fit, from textbook formulas."""

import numpy as np
from scipy.special import expit, softmax
from scipy.stats import norm

# The loss's derivative by the linear predictor.
SLOPES = {
    "gaussian": lambda eta, y: eta - y,
    "binomial": lambda eta, y: expit(eta) - y,
    "probit": lambda eta, y: norm.pdf(eta) * ((1 - y) / norm.sf(eta) - y / norm.cdf(eta)),
    "poisson": lambda eta, y: np.exp(eta) - y,
    "gamma": lambda eta, y: 1 - y * np.exp(-eta),
    "inverse_gaussian": lambda eta, y: np.exp(-eta) - y * np.exp(-2 * eta),
    "tweedie": lambda eta, y: np.exp(eta / 2) - y * np.exp(-eta / 2),  # power 1.5
    "negative_binomial": lambda eta, y: 2 * (np.exp(eta) - y) / (np.exp(eta) + 2),  # θ = 2
    "huber": lambda eta, y: np.clip(eta - y, -1, 1),  # threshold 1
    "pseudo_huber": lambda eta, y: (eta - y) / np.sqrt(1 + (eta - y) ** 2),
    "multinomial": lambda eta, y: softmax(eta, axis=1) - np.eye(eta.shape[1])[y],
}


def violation(coef, X, y, loss, l1=0.0, l2=0.0, weights=None):
    """The largest distance of any coordinate's gradient from what optimality allows. Penalties may be by column."""
    weights = np.ones(len(y)) if weights is None else weights
    slopes = (SLOPES[loss](coef[0] + X @ coef[1:], y).T * weights / weights.sum()).T
    w = coef[1:].T
    gradient = (X.T @ slopes).T + l2 * w
    excess = np.where(w == 0, abs(gradient) - l1, abs(gradient + l1 * np.sign(w)))
    return max(excess.max(), abs(slopes.sum(axis=0)).max())
