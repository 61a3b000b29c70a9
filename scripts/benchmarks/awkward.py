"""Data that are unlike the headline workloads, predictions, and the pure solvers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, coefficient_error, table
from benchmarks.dense import Call, fitting, ours, reference

Arrays = tuple[np.ndarray, np.ndarray]


def sorted_by_label(X: np.ndarray, y: np.ndarray) -> Arrays:
    return X[np.argsort(y)], np.sort(y)


def few_positives(X: np.ndarray, y: np.ndarray) -> Arrays:
    return X, y * (np.random.default_rng(1).random(len(y)) < 0.01 / y.mean())


def rare_column(X: np.ndarray, y: np.ndarray) -> Arrays:
    X[:, 0] = 0
    X[np.r_[np.flatnonzero(y)[1:5], np.flatnonzero(1 - y)[1:7]], 0] = 1
    return X, y


def heavy_tails(X: np.ndarray, y: np.ndarray) -> Arrays:
    rng = np.random.default_rng(1)
    X = rng.standard_t(2, X.shape)
    return X, 1.0 * (X @ rng.normal(0, 0.1, X.shape[1]) + rng.logistic(size=len(y)) > 0)


CHANGES: dict[str, Callable[..., Arrays]] = {
    "column-major": lambda X, y: (np.asfortranarray(X), y),
    "float32": lambda X, y: (X.astype(np.float32), y),
    "sorted by label": sorted_by_label,
    "1% positives": few_positives,
    "a column of ten rows": rare_column,
    "heavy tails": heavy_tails,
    "large means": lambda X, y: (X + 100 * X.std(axis=0), y),
}


def changed(name: str) -> Workload:
    return replace(
        fitting(f"awkward: {name}, 400k × 30", "binomial", 400_000, 30),
        data=lambda seed: CHANGES[name](*table(seed, 400_000, 30, "binomial")),
        reference=lambda data: reference("binomial", (data[0].astype(np.float64), data[1])),
    )


def ten_classes(seed: int) -> Arrays:
    X, rng = table(seed, 100_000, 30, "binomial")[0], np.random.default_rng(seed + 1)
    return X, (X / X.std(axis=0) @ rng.normal(0, 0.2, (30, 10)) + rng.gumbel(size=(len(X), 10))).argmax(axis=1)


def multinomial_peer(solver: str, data: Any, tol: float) -> Call:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=1000)

    def call() -> np.ndarray:
        coef = np.vstack([model.fit(*data).intercept_, model.coef_.T])
        return coef - coef[:, :1]

    return call


def predicting(library: str, rows: int, data: Any, _: None) -> Call:
    X, y = data[0][:5000], data[1][:5000]
    if library == "jaxglm":
        from jaxglm import fit

        return partial(fit(X, y, family="binomial").predict_proba, data[0][:rows])
    from sklearn.linear_model import LogisticRegression

    return partial(
        LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(X, y).predict_proba, data[0][:rows]
    )


def predictions(rows: int) -> Workload:
    return Workload(
        f"predict {rows:,} × 50",
        partial(table, n=max(rows, 5000), p=50, family="binomial"),
        lambda data: predicting("scikit-learn", rows, data, None)(),
        lambda data, result, expected: float(abs(result - expected).max()),
        {library: Contender(partial(predicting, library, rows)) for library in ("jaxglm", "scikit-learn")},
    )


def pure(family: str, data: Any, _: None) -> Call:
    import jax

    import jaxglm

    jax.config.update("jax_enable_x64", True)
    if family == "gaussian":
        return lambda: np.asarray(jaxglm.least_squares(*data, intercept=True).params)
    start = np.zeros(data[0].shape[1] + 1)
    return lambda: np.asarray(jaxglm.newton(jaxglm.objective(*data, family=family, intercept=True), start).params)


WORKLOADS = [
    *map(changed, CHANGES),
    fitting("awkward: 2 columns, 2M × 2", "binomial", 2_000_000, 2),
    fitting("awkward: 2,000 columns, 20k × 2,000", "binomial", 20_000, 2000),
    fitting("awkward: middling, 20k × 20", "poisson", 20_000, 20),
    fitting("awkward: small least squares, 500 × 8", "gaussian", 500, 8),
    Workload(
        "awkward: 10 classes, 100k × 30",
        ten_classes,
        lambda data: multinomial_peer("newton-cholesky", data, 1e-12)(),
        lambda data, coef, expected: coefficient_error(data, coef.T, expected.T),
        {
            "jaxglm": ours("multinomial"),
            "scikit-learn newton-cholesky": Contender(partial(multinomial_peer, "newton-cholesky"), TOLERANCES),
        },
    ),
    predictions(1),
    predictions(1_000_000),
    fitting("pure newton 200k × 40", "binomial", 200_000, 40, jaxglm=Contender(partial(pure, "binomial"))),
    fitting("pure least_squares 200k × 40", "gaussian", 200_000, 40, jaxglm=Contender(partial(pure, "gaussian"))),
]
