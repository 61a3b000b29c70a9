"""Lasso paths, sparse data and the bootstrap."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import expit

from benchmarks import TOLERANCES, Contender, Workload, table

Call = Callable[[], Any]
DRAWS = 500


def lasso_problem(seed: int, n: int, p: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standardised AR(1) columns, of which 20 matter, and 100 penalties down to a hundredth of the largest."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((p, n))
    for column in range(1, p):
        X[column] = 0.9 * X[column - 1] + 0.19**0.5 * X[column]
    X = np.ascontiguousarray(X.T)
    eta = X[:, rng.choice(p, 20, replace=False)] @ rng.standard_normal(20)
    y = 1.0 * (2 * eta / eta.std() + rng.logistic(size=n) > 0.3)
    return X, y, abs((y - y.mean()) @ X).max() / n * np.geomspace(1, 0.01, 100)


def our_path(data: Any, _: None) -> Call:
    from jaxglm import fit_path

    X, y, penalties = data
    return lambda: fit_path(X, y, family="binomial", penalties=penalties, folds=None).coefs


def glum_path(data: Any, tol: float) -> Call:
    from glum import GeneralizedLinearRegressor

    warnings.simplefilter("ignore")
    X, y, penalties = data
    options = {"alpha_search": True, "alpha": list(penalties), "gradient_tol": tol}
    model = GeneralizedLinearRegressor(family="binomial", l1_ratio=1, **options)
    return lambda: np.column_stack([model.fit(X, y).intercept_path_, model.coef_path_])


def adelie_path(threads: int, data: Any, tol: float) -> Call:
    import adelie

    X, y, penalties = data
    options = {"tol": tol, "irls_tol": tol, "early_exit": False, "progress_bar": False, "n_threads": threads}

    def call() -> np.ndarray:
        matrix = adelie.matrix.dense(np.asfortranarray(X), n_threads=threads)
        state = adelie.grpnet(matrix, adelie.glm.binomial(y), lmda_path=penalties, **options)
        return np.column_stack([state.intercepts, state.betas.toarray()])

    return call


def path_error(data: Any, coefs: np.ndarray, _: None) -> float:
    """The distance from the exact path, relative to its size. Each point is solved again from the one given."""
    X, y, penalties = data
    checked = np.arange(9, len(penalties), 10)
    exact = np.array([exact_lasso(X, y, penalties[index], coefs[index]) for index in checked])
    return float(np.linalg.norm(coefs[checked] - exact) / np.linalg.norm(exact))


def exact_lasso(X: np.ndarray, y: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
    """Newton's method on the optimality conditions, from nearby. NaN unless all of them hold in the end."""
    w, signs = start.copy(), np.sign(start[1:])
    for _ in range(30):
        mean = expit(w[0] + X @ w[1:])
        slope = np.append((mean - y).mean(), (mean - y) @ X / len(y))
        signs = np.where((signs == 0) & (abs(slope[1:]) > penalty + 1e-13), -np.sign(slope[1:]), signs)
        kept = np.append(True, signs != 0)
        residual = (slope + penalty * np.append(0, signs))[kept]
        if abs(residual).max() < 1e-13:
            return w
        Z = np.column_stack([np.ones(len(y)), X[:, kept[1:]]]) * np.sqrt(mean * (1 - mean) / len(y))[:, None]
        w[kept] -= np.linalg.solve(Z.T @ Z, residual)
        signs[signs * w[1:] < 0] = 0
        w[1:][signs == 0] = 0
    return w * np.nan


def lasso_path(name: str, n: int, p: int) -> Workload:
    # Looser tolerances miss by a wide margin, and each try takes many seconds. adelie's are on squared changes.
    plain = (1e-8, 1e-9, 1e-10) if n < p else (1e-6, 1e-7, 1e-8)
    squared = (1e-17, 1e-18, 1e-20) if n < p else (1e-13, 1e-14, 1e-15, 1e-16)
    contenders = {
        "jaxglm": Contender(our_path),
        "glum": Contender(glum_path, plain),
        "adelie": Contender(partial(adelie_path, 1), squared, needs="adelie"),
        "adelie, two threads": Contender(partial(adelie_path, 2), squared, needs="adelie"),
    }
    return Workload(name, partial(lasso_problem, n=n, p=p), lambda data: None, path_error, contenders)


def word_counts(seed: int, n: int = 100_000, p: int = 50_000, stored: int = 5_000_000) -> tuple[Any, ...]:
    """Words of Zipf's frequencies."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / (np.arange(p) + 10)
    words = rng.choice(p, int(1.07 * stored), p=frequencies / frequencies.sum()).astype(np.int32)
    rows = rng.integers(n, size=len(words), dtype=np.int32)
    X = scipy.sparse.csr_array((np.ones(len(words)), (rows, words)), shape=(n, p))
    eta = X @ rng.standard_normal(p)
    return X, 1.0 * (2 * (eta - eta.mean()) / eta.std() + rng.logistic(size=n) > 0.3)


def our_ridge(data: Any, _: None) -> Call:
    from jaxglm import fit

    return lambda: fit(*data, family="binomial", l2=1 / len(data[1])).coef


def scikit_learn_ridge(solver: str, data: Any, tol: float) -> Call:
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")
    model = LogisticRegression(C=1, solver=solver, tol=tol, max_iter=2000)
    return lambda: np.append(model.fit(*data).intercept_, model.coef_)


def relative_error(spread: np.ndarray, coefs: np.ndarray, reference: np.ndarray) -> float:
    spread = np.append(1, spread)
    return float(np.linalg.norm((coefs - reference) * spread) / np.linalg.norm(reference * spread))


def sparse_error(data: Any, coef: np.ndarray, reference: np.ndarray) -> float:
    X = data[0]
    return relative_error(np.sqrt(X.power(2).mean(axis=0) - X.mean(axis=0) ** 2), coef, reference)


def our_bootstrap(data: Any, _: None) -> Call:
    from jaxglm import bootstrap

    return lambda: bootstrap(*data, family="binomial", draws=DRAWS, seed=0).coefs


def scikit_learn_bootstrap(solver: str, data: Any, tol: float) -> Call:
    """The same draws as weights, each from the fit to all rows."""
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")
    (X, y), n = data, len(data[1])

    def call() -> np.ndarray:
        model = LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=1000, warm_start=True).fit(X, y)
        start, coefs = (model.intercept_, model.coef_), []
        for draw in range(DRAWS):
            counts = np.bincount(np.random.default_rng([0, draw]).integers(n, size=n), minlength=n)
            model.intercept_, model.coef_ = (part.copy() for part in start)
            coefs.append(np.append(model.fit(X, y, counts).intercept_, model.coef_))
        return np.array(coefs)

    return call


WORKLOADS = [
    lasso_path("tall lasso path 50k × 300", 50_000, 300),
    lasso_path("wide lasso path 500 × 10k", 500, 10_000),
    Workload(
        "sparse ridge 100k × 50k",
        word_counts,
        lambda data: scikit_learn_ridge("newton-cg", data, 1e-12)(),
        sparse_error,
        {
            "jaxglm": Contender(our_ridge),
            # liblinear penalises the intercept, so it solves another problem.
            **{
                f"scikit-learn {solver}": Contender(partial(scikit_learn_ridge, solver), (1e-7, 1e-8, 1e-10))
                for solver in ("newton-cg", "lbfgs")
            },
        },
    ),
    Workload(
        "bootstrap 500 of 5,000 × 20",
        partial(table, n=5000, p=20, family="binomial"),
        lambda data: scikit_learn_bootstrap("newton-cholesky", data, 1e-12)(),
        lambda data, coefs, reference: relative_error(data[0].std(axis=0), coefs, reference),
        {
            "jaxglm": Contender(our_bootstrap),
            "scikit-learn newton-cholesky": Contender(partial(scikit_learn_bootstrap, "newton-cholesky"), TOLERANCES),
        },
    ),
]
