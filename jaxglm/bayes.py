"""The Bayes classifier: the best rule there is, given the true P(y | x).

The functions are pure and take NumPy or JAX arrays. The distributions know their own P(y | x), so they can say
how far any fitted classifier is from the best.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from jaxglm.arrays import Array, matmul, namespace
from jaxglm.errors import InputError
from jaxglm.inputs.vectors import as_numbers
from jaxglm.options import require_count, require_seed

__all__ = ["Distribution", "GaussianClasses", "LogisticModel", "decide", "posterior", "risk"]

_POINTS = 2**14  # for each Gaussian component of an integral


def posterior(scores: Array) -> Array:
    """Bayes' rule: P(c | x) from log P(x | c) + log P(c), both (rows, classes).

    >>> posterior(np.log([[0.1, 0.3]])).round(6).tolist()
    [[0.25, 0.75]]
    """
    xp = namespace(scores)
    scores = np.asfortranarray(scores) if xp is np else scores  # NumPy is slow to reduce short rows
    odds = xp.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def decide(probabilities: Array, *, costs: Array | None = None) -> Array:
    """The index of the class with the least expected cost, for each row of P(y | x). A tie goes to the first.

    `costs[true, chosen]` is 1 for every mistake unless given.

    >>> decide(np.array([[0.8, 0.2]])).tolist(), decide(np.array([[0.8, 0.2]]), costs=[[0, 1], [9, 0]]).tolist()
    ([0], [1])
    """
    return _expected_costs(probabilities, costs).argmin(axis=1)


def risk(probabilities: Array, decisions: Array | None = None, *, costs: Array | None = None) -> Array:
    """The mean over rows of Σᶜ P(c | x)·costs[c, decision]. Without `decisions` it is the least possible.

    A decision is a class's index, and any other value gives NaN.

    >>> P = np.array([[0.75, 0.25], [0.25, 0.75]])
    >>> float(risk(P)), float(risk(P, np.array([0, 0])))
    (0.25, 0.5)
    """
    expected = _expected_costs(probabilities, costs)
    if decisions is None:
        return expected.min(axis=1).mean()
    xp = namespace(expected, decisions)
    decisions = xp.asarray(decisions)
    if decisions.shape != expected.shape[:1]:
        raise InputError(f"decisions has shape {decisions.shape}. Give a class index for each of {len(expected)} rows.")
    chosen = decisions[:, None] == xp.arange(expected.shape[1])
    return xp.where(chosen.any(axis=1), xp.where(chosen, expected, 0).sum(axis=1), xp.nan).mean()


def _expected_costs(probabilities: Array, costs: Array | None) -> Array:
    xp = namespace(probabilities, costs)
    probabilities = 1.0 * xp.asarray(probabilities)  # or the costs would be rounded to integers
    n_classes = probabilities.shape[-1]
    table = xp.asarray(1 - np.eye(n_classes) if costs is None else costs, probabilities.dtype)
    if probabilities.ndim != 2 or table.shape != (n_classes, n_classes):
        raise InputError(
            "The probabilities must be rows × classes and the costs classes × classes, but their shapes are "
            f"{probabilities.shape} and {table.shape}."
        )
    return matmul(probabilities, table)


def checked_priors(priors: Any, n_classes: int) -> np.ndarray:
    values = as_numbers(priors, "priors").astype(np.float64)
    if values.shape != (n_classes,) or not ((values > 0).all() and abs(values.sum() - 1) < 1e-6):
        raise InputError(f"priors={priors!r} must be {n_classes} positive numbers, one for each class, that sum to 1.")
    return values / values.sum()


class Distribution(ABC):
    """A known distribution of (x, y), in which x is a mixture of Gaussians. It is its own Bayes classifier."""

    def __init__(self, means: np.ndarray, covariances: Any, shares: np.ndarray, n_classes: int) -> None:
        self.means, self.shares, self.classes = means, shares, np.arange(n_classes)
        self.factors = _cholesky_factors(covariances, *means.shape)

    @abstractmethod
    def _scores(self, X: np.ndarray) -> np.ndarray: ...

    def predict_proba(self, X: Any) -> np.ndarray:
        """The true P(y | x), as rows × classes."""
        X, p = _finite(X, "X"), self.means.shape[1]
        X = X.reshape((-1, 1) if p == 1 else (1, -1)) if X.ndim < 2 else X
        if X.shape[1:] != (p,):
            raise InputError(f"X has shape {X.shape}, but must be rows × {p}, like this distribution's samples.")
        return posterior(self._scores(X))

    def classify(self, X: Any) -> np.ndarray:
        """The Bayes classifier's label for each row."""
        return decide(self.predict_proba(X))

    def sample(self, n: int, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """X of shape (n, p) and labels 0, 1, ... of shape (n,)."""
        rng = np.random.default_rng(require_seed(seed))
        component = rng.choice(len(self.shares), require_count("n", n), p=self.shares)
        X = rng.standard_normal((n, self.means.shape[1]))
        for index, (mean, factor) in enumerate(zip(self.means, self.factors, strict=True)):
            X[component == index] = mean + X[component == index] @ factor.T
        return X, (self.predict_proba(X).cumsum(axis=1)[:, :-1] < rng.random((n, 1))).sum(axis=1)

    def risk(self, model: Any = None, *, points: int = _POINTS, seed: int = 0) -> float:
        """The probability that `model.classify` errs; without a model, the Bayes risk E[1 − maxᶜ P(c | x)].

        It integrates over quasi-random x, `points` (rounded up to a power of two) from each Gaussian. No labels
        are drawn, so it is far more precise than a test set of that size.
        """
        from scipy.stats import qmc

        normal = qmc.MultivariateNormalQMC(np.zeros(self.means.shape[1]), rng=require_seed(seed))
        standard, total = normal.random(1 << (require_count("points", points) - 1).bit_length()), 0.0
        for share, mean, factor in zip(self.shares, self.means, self.factors, strict=True):
            X = mean + standard @ factor.T
            total += share * risk(self.predict_proba(X), None if model is None else self._decisions(model, X))
        return float(total)

    def excess_risk(self, model: Any, *, points: int = _POINTS, seed: int = 0) -> float:
        """`risk(model)` less the Bayes risk, on the same points, so it is never negative."""
        return self.risk(model, points=points, seed=seed) - self.risk(points=points, seed=seed)

    def _decisions(self, model: Any, X: np.ndarray) -> np.ndarray:
        labels = np.asarray(model.classify(X))
        if not np.isin(labels, self.classes).all():
            raise InputError(f"The model's labels are not among {self.classes.tolist()}. Fit it to `sample`'s labels.")
        return labels.astype(np.intp)


class GaussianClasses(Distribution):
    """x | y = c is normal with `means[c]`. `means` is (classes, p), or (classes,) for one column.

    `covariance` is one variance or one (p, p) matrix for all classes, which makes the best boundary linear, or
    (classes, p, p), which makes it quadratic. `priors` are equal unless given.

    >>> round(GaussianClasses([[-1, 0], [1, 0]]).risk(), 4)  # Φ(−1)
    0.1587
    """

    def __init__(self, means: Any, *, covariance: Any = 1.0, priors: Any = None) -> None:
        means = _finite(means, "means")
        if means.ndim not in (1, 2) or len(means) < 2 or not means.size:
            raise InputError(f"means has shape {means.shape}, but needs a row for each of at least two classes.")
        count = len(means)
        shares = np.full(count, 1 / count) if priors is None else checked_priors(priors, count)
        super().__init__(means.reshape(count, -1), covariance, shares, count)

    def _scores(self, X: np.ndarray) -> np.ndarray:
        squares = ((np.linalg.inv(self.factors) @ (X.T - self.means[:, :, None])) ** 2).sum(axis=1)
        return np.log(self.shares) - np.log(self.factors.diagonal(axis1=1, axis2=2)).sum(axis=1) - squares.T / 2


class LogisticModel(Distribution):
    """x is normal with mean 0, and the log-odds of y = 1 are coef[0] + x·coef[1:].

    >>> LogisticModel([0, np.log(3)]).predict_proba([1]).round(6).tolist()
    [[0.25, 0.75]]
    """

    def __init__(self, coef: Any, *, covariance: Any = 1.0) -> None:
        self.coef = _finite(coef, "coef")
        if self.coef.ndim != 1 or len(self.coef) < 2:
            raise InputError(f"coef has shape {self.coef.shape}, but must list the intercept and then the slopes.")
        super().__init__(np.zeros((1, len(self.coef) - 1)), covariance, np.ones(1), 2)

    def _scores(self, X: np.ndarray) -> np.ndarray:
        return np.column_stack([np.zeros(len(X)), self.coef[0] + X @ self.coef[1:]])


def _finite(values: Any, name: str) -> np.ndarray:
    array = as_numbers(values, name).astype(np.float64)
    if not np.isfinite(array).all():
        raise InputError(f"{name} has NaN or infinity at {np.argwhere(~np.isfinite(array))[0].tolist()}. Replace it.")
    return array


def _cholesky_factors(covariance: Any, count: int, p: int) -> np.ndarray:
    matrices = _finite(covariance, "covariance")
    matrices = matrices * np.eye(p) if matrices.ndim == 0 else matrices
    if matrices.shape not in ((p, p), (count, p, p)):
        raise InputError(f"covariance has shape {matrices.shape}, but must be a number, {(p, p)} or {(count, p, p)}.")
    if not np.allclose(matrices, matrices.mT, atol=1e-12 * abs(matrices).max()):
        raise InputError("covariance is not symmetric. Give the whole matrix, not a factor of it.")
    try:
        return np.broadcast_to(np.linalg.cholesky(matrices), (count, p, p))
    except np.linalg.LinAlgError:
        raise InputError("covariance is not positive definite. Add a small variance to its diagonal.") from None
