"""`GLMClassifier` against scikit-learn's `LogisticRegression`, through the same calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, table

Call = Callable[[], Any]
Data = tuple[Any, np.ndarray]

_RIDGES = np.logspace(-4, -1, 8)
_FOLDS = 5


def data(n: int, p: int, seed: int, *, frame: bool = False) -> Data:
    import pandas as pd

    X, y = table(seed, n, p, "binomial")
    return pd.DataFrame(X).add_prefix("x") if frame else X, y.astype(int)


def estimator(solver: str | None, tol: float | None) -> Any:
    """Ours, or scikit-learn's with that solver."""
    if solver is None:
        from jaxglm.estimators import GLMClassifier

        return GLMClassifier()
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=5000)


def fit(solver: str | None, data: Data, tol: float | None) -> Call:
    model = estimator(solver, tol)
    return lambda: model.fit(*data).coef_[0] * np.asarray(data[0][:1000]).std(axis=0)


def predict(method: str, rows: slice, solver: str | None, data: Data, tol: float | None) -> Call:
    model = estimator(solver, tol).fit(data[0][:10_000], data[1][:10_000])
    return partial(getattr(model, method), data[0][rows])


def search(solver: str | None, data: Data, tol: float | None) -> Call:
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    grid = {"glm__C": 1 / (_RIDGES * len(data[1]) * (1 - 1 / _FOLDS))} if solver else {"glm__l2": _RIDGES}
    pipeline = Pipeline([("scale", StandardScaler()), ("glm", estimator(solver, tol))])
    searcher = GridSearchCV(pipeline, grid, cv=_FOLDS, scoring="neg_log_loss", refit=False)
    return lambda: searcher.fit(*data).cv_results_["mean_test_score"]


def workload(name: str, made: Callable[[int], Data], task: Callable[..., Call], *solvers: str) -> Workload:
    peers = {f"scikit-learn {solver}": Contender(partial(task, solver), TOLERANCES) for solver in solvers}
    return Workload(
        f"estimator {name}",
        made,
        lambda data: task("newton-cholesky", data, 1e-12)(),
        lambda _, result, expected: float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1)),
        {"jaxglm": Contender(partial(task, None)), **peers},
    )


_SMALL, _FRAME, _LARGE = partial(data, 1000, 10), partial(data, 1000, 10, frame=True), partial(data, 10**6, 50)
WORKLOADS = [
    workload("fit, 1,000 × 10", _SMALL, fit, "newton-cholesky"),
    workload("fit, frame of 1,000 × 10", _FRAME, fit, "newton-cholesky"),
    workload("fit, 1M × 50", _LARGE, fit, "newton-cholesky"),
    workload("probabilities, one row", _SMALL, partial(predict, "predict_proba", slice(1)), "newton-cholesky"),
    workload("probabilities, frame of one", _FRAME, partial(predict, "predict_proba", slice(1)), "newton-cholesky"),
    workload("probabilities, 1M × 50", _LARGE, partial(predict, "predict_proba", slice(None)), "newton-cholesky"),
    workload("labels, 1M × 50", _LARGE, partial(predict, "predict", slice(None)), "newton-cholesky"),
    workload("grid search of 8 × 5, 20k × 50", partial(data, 20_000, 50), search, "newton-cholesky", "lbfgs"),
]
