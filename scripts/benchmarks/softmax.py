"""A ridge softmax on embeddings, at scikit-learn's default penalty."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, coefficient_error
from benchmarks.dense import Call


def embeddings(seed: int, n: int, p: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Class means, beside noise whose variances fall as a power law along random directions."""
    rng = np.random.default_rng(seed)
    y, means = rng.integers(k, size=n), rng.standard_normal((k, p)) * 3.5 / p**0.5
    rotation = np.linalg.qr(rng.standard_normal((p, p)))[0]
    return (means[y] + rng.standard_normal((n, p))) * np.arange(1, p + 1) ** -0.5 @ rotation * 3, y


def centred(coef: np.ndarray) -> np.ndarray:
    return coef - coef.mean(axis=1, keepdims=True)


def reference(data: Any) -> np.ndarray:
    """SciPy's trust-region Newton method, on whitened columns."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    X, y = np.column_stack([np.ones(len(data[1])), data[0]]), data[1]
    ridge, labels = np.diag(np.arange(X.shape[1]) > 0) * 1.0, np.eye(y.max() + 1)[y]
    basis = np.linalg.inv(np.linalg.cholesky(X.T @ X * 0.2 / labels.shape[1] + ridge)).T
    Z, ridge, shape, at = X @ basis, basis.T @ ridge @ basis, (X.shape[1], -1), {}

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(shape)
        logs = log_softmax(Z @ w, axis=1)
        at["chances"] = np.exp(logs)
        return (w * (ridge @ w)).sum() / 2 - (labels * logs).sum(), (Z.T @ (at["chances"] - labels) + ridge @ w).ravel()

    def times(_: np.ndarray, flat: np.ndarray) -> np.ndarray:
        move = at["chances"] * (Z @ flat.reshape(shape))
        return (Z.T @ (move - at["chances"] * move.sum(axis=1, keepdims=True)) + ridge @ flat.reshape(shape)).ravel()

    start = np.zeros(X.shape[1] * labels.shape[1])
    found = minimize(value_and_gradient, start, jac=True, hessp=times, method="trust-ncg", options={"gtol": 1e-8})
    return centred(basis @ found.x.reshape(shape))


def ours(data: Any, _: None) -> Call:
    from jaxglm import fit

    return lambda: fit(*data, family="multinomial", l2=1 / len(data[1])).coef


def scikit_learn(solver: str, data: Any, tol: float) -> Call:
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")
    model = LogisticRegression(solver=solver, tol=tol, max_iter=2000)
    return lambda: centred(np.vstack([model.fit(*data).intercept_, model.coef_.T]))


PEERS = {
    f"scikit-learn {solver}": Contender(partial(scikit_learn, solver), (1e-8, 1e-9, 1e-10))
    for solver in ("lbfgs", "newton-cg")
}
WORKLOADS = [
    Workload(
        f"softmax: {n // 1000}k × {p}, {k} classes",
        partial(embeddings, n=n, p=p, k=k),
        reference,
        lambda data, coef, expected: coefficient_error(data, coef.T, expected.T),
        {"jaxglm": Contender(ours), **PEERS},
    )
    for n, p, k in [(30_000, 384, 100), (50_000, 512, 10)]
]
