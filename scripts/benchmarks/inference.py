"""A Poisson fit of a table and what follows it, against statsmodels, and many responses against scikit-learn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, table

Call = Callable[[], np.ndarray]
_FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + region"


def policies(seed: int, n: int = 200_000) -> Any:
    import pandas as pd

    (X, y), rng = table(seed, n, 5, "poisson"), np.random.default_rng(seed)
    regions = pd.Categorical(rng.integers(0, 20, n))
    return pd.DataFrame(X).add_prefix("x").assign(y=y, region=regions, firm=rng.integers(0, n // 20, n))


def ours(task: str, data: Any, _: None) -> Call:
    import jaxglm

    fit = partial(jaxglm.fit, _FORMULA, data, family="poisson")
    if task == "clustered errors":
        return lambda: fit(cluster="firm").std_errors[1:6]
    if task == "intervals for the means":
        return lambda: fit().mean_intervals(data)
    return lambda: fit().marginal_effects(data).std_error.to_numpy()[:5]


def theirs(task: str, data: Any, _: None) -> Call:
    from statsmodels.formula.api import poisson

    def fit(**options: Any) -> Any:
        return poisson(_FORMULA, data).fit(disp=False, **options)

    if task == "clustered errors":
        return lambda: fit(cov_type="cluster", cov_kwds={"groups": data.firm}).bse.to_numpy()[-5:]
    if task == "intervals for the means":
        return lambda: fit().get_prediction(data).conf_int()
    return lambda: fit().get_margeff().margeff_se[-5:]


def responses(seed: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = table(seed, 5000, 20, "gaussian")
    return X, y[:, None] + np.random.default_rng(seed).standard_normal((5000, 1000))


def our_responses(data: Any, _: None) -> Call:
    from jaxglm import fit_many

    return lambda: fit_many(*data, family="gaussian").coefs[:, 1:]


def their_responses(data: Any, _: None) -> Call:
    from sklearn.linear_model import Ridge

    return lambda: Ridge(alpha=0, solver="cholesky").fit(*data).coef_


WORKLOADS = [
    Workload(
        f"Poisson with {task}, 200k rows",
        policies,
        lambda data, task=task: theirs(task, data, None)(),
        lambda _, result, expected: float(abs(result / expected - 1).max()),
        {"jaxglm": Contender(partial(ours, task)), "statsmodels": Contender(partial(theirs, task))},
    )
    for task in ("clustered errors", "intervals for the means", "marginal effects")
] + [
    Workload(
        "least squares for 1,000 responses, 5,000 × 20",
        responses,
        lambda data: np.linalg.lstsq(data[0] - data[0].mean(axis=0), data[1])[0].T,
        lambda _, result, expected: float(np.linalg.norm(result - expected) / np.linalg.norm(expected)),
        {"jaxglm": Contender(our_responses), "scikit-learn cholesky": Contender(their_responses)},
    )
]
