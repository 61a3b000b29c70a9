"""Penalised least squares, for which scikit-learn has specialised solvers: lasso fits and paths, and a tuned ridge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, table
from benchmarks.solvers import relative_error

Call = Callable[[], Any]
PENALTIES, LASSO = np.geomspace(0.5, 5e-5, 100), 0.01


def our_lasso(task: str, data: Any, _: None) -> Call:
    from jaxglm import fit, fit_path

    if task == "fit":
        return lambda: fit(*data, family="gaussian", l1=LASSO).coef[1:]
    path = partial(fit_path, *data, family="gaussian", penalties=PENALTIES)
    if task == "path":
        return lambda: path(folds=None).coefs[:, 1:]
    n = len(data[1])
    return lambda: path(folds=np.arange(n) * 5 // n).fold_losses  # scikit-learn's folds


def their_lasso(task: str, data: Any, tol: float) -> Call:
    from sklearn.linear_model import Lasso, LassoCV, lasso_path

    (X, y), options = data, {"tol": tol, "max_iter": 10**6}
    if task == "fit":  # its Gram matrix is off by default, and much the quicker for tall data
        return lambda: Lasso(LASSO, precompute=len(X) > X.shape[1], **options).fit(X, y).coef_
    if task == "path":
        return lambda: lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=PENALTIES, **options)[1].T
    return lambda: LassoCV(alphas=PENALTIES, **options).fit(X, y).mse_path_.T


def lasso(task: str, size: str, n: int, p: int, correlated: bool = True) -> Workload:
    return Workload(
        f"least-squares lasso {task} {size}",
        partial(table, n=n, p=p, family="gaussian", correlated=correlated),
        lambda data: their_lasso(task, data, 1e-13)(),
        relative_error,
        {
            "jaxglm": Contender(partial(our_lasso, task)),
            "scikit-learn": Contender(partial(their_lasso, task), TOLERANCES),
        },
    )


def hidden_factors(seed: int, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    hidden = rng.standard_normal((n, 10))
    return hidden @ rng.standard_normal((10, p)) + rng.standard_normal((n, p)), hidden[:, 0] + rng.standard_normal(n)


def our_ridge(data: Any, _: None) -> Call:
    from jaxglm import fit

    return lambda: fit(*data, family="gaussian", l2="auto").l2 * len(data[1])


def their_ridge(data: Any, count: int) -> Call:
    from sklearn.linear_model import RidgeCV

    return lambda: RidgeCV(np.geomspace(1, 1e6, count)).fit(*data).alpha_


def least_left_out(data: Any, ridges: Any = None) -> float:
    """The least leave-one-out loss among these ridges, or on a fine grid."""
    from sklearn.linear_model import RidgeCV

    return -RidgeCV(np.geomspace(1, 1e6, 300) if ridges is None else ridges).fit(*data).best_score_


def ridge(size: str, n: int, p: int) -> Workload:
    return Workload(
        f"least-squares l2=auto {size}",
        partial(hidden_factors, n=n, p=p),
        least_left_out,
        # A leave-one-out loss within 0.1% of the least counts as accurate.
        lambda data, found, least: max(0, least_left_out(data, [float(found)]) / least - 1) / 1000,
        {"jaxglm": Contender(our_ridge), "RidgeCV": Contender(their_ridge, (13, 25, 49, 97))},
    )


WORKLOADS = [
    lasso("path", "50k × 100", 50_000, 100),
    lasso("path", "500 × 20", 500, 20),
    lasso("path", "10k × 500, uncorrelated", 10_000, 500, correlated=False),
    lasso("cross-validation", "50k × 100", 50_000, 100),
    lasso("cross-validation", "500 × 20", 500, 20),
    lasso("fit", "50k × 100", 50_000, 100),
    lasso("fit", "500 × 20", 500, 20),
    lasso("fit", "100 × 2k", 100, 2000, correlated=False),
    ridge("100 × 10k", 100, 10_000),
    ridge("1k × 5k", 1000, 5000),
    ridge("10k × 100", 10_000, 100),
]
