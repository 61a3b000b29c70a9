"""Seeded problems, and a reference solver that shares no code with the package."""

import numpy as np
from scipy.special import expit, softmax

FAMILIES = ["gaussian", "binomial", "poisson", "gamma", "multinomial"]


def response(family, X, rng):
    n, p = X.shape
    z = (X - X.mean(axis=0)) / X.std(axis=0)
    if family == "multinomial":
        probabilities = softmax(z @ rng.normal(size=(p, 3)) / p**0.5, axis=1)
        return (probabilities.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    eta = 0.3 + 0.7 * z @ rng.normal(size=p) / p**0.5
    if family == "binomial":
        return 1.0 * (rng.random(n) < expit(eta))
    if family == "poisson":
        return 1.0 * rng.poisson(np.exp(eta))
    return rng.gamma(3, np.exp(eta) / 3) if family == "gamma" else eta + rng.normal(size=n)


def problem(family, n=200, p=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, response(family, X, rng)


def irls(X, y, family, weights=None):
    """Textbook Fisher scoring with an intercept: coefficients and standard errors."""
    X = np.column_stack([np.ones(len(y)), np.asarray(X, float)])
    weights = np.ones(len(y)) if weights is None else weights
    eta = {"gaussian": y, "binomial": 0 * y}.get(family, np.log(abs(y) + 0.5))
    for _ in range(100):
        mu = {"gaussian": eta, "binomial": expit(eta)}.get(family, np.exp(np.minimum(eta, 700)))
        rate = {"gaussian": 1 + 0 * mu, "binomial": mu * (1 - mu)}.get(family, mu) + 1e-300
        variance = mu**2 if family == "gamma" else rate
        root = np.sqrt(weights * rate / variance * rate)
        q, r = np.linalg.qr(X * root[:, None])
        coef = np.linalg.solve(r, q.T @ (root * (eta + (y - mu) / rate)))
        change, eta = abs(X @ coef - eta).max(), X @ coef
        if change < 1e-11:
            break
    pearson = (weights * (y - mu) ** 2 / variance).sum() / (np.count_nonzero(weights) - X.shape[1])
    dispersion = pearson if family in ("gaussian", "gamma") else 1
    return coef, np.linalg.norm(np.linalg.inv(r), axis=1) * dispersion**0.5
