"""A Poisson fit of a table and what follows it, against statsmodels."""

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
    return lambda: fit().marginal_effects(data).std_error.to_numpy()[:5]


def theirs(task: str, data: Any, _: None) -> Call:
    from statsmodels.formula.api import poisson

    def fit(**options: Any) -> Any:
        return poisson(_FORMULA, data).fit(disp=False, **options)

    if task == "clustered errors":
        return lambda: fit(cov_type="cluster", cov_kwds={"groups": data.firm}).bse.to_numpy()[-5:]
    return lambda: fit().get_margeff().margeff_se[-5:]


WORKLOADS = [
    Workload(
        f"Poisson with {task}, 200k rows",
        "no slower",
        policies,
        lambda data, task=task: theirs(task, data, None)(),
        lambda _, result, expected: float(abs(result / expected - 1).max()),
        {"jaxglm": Contender(partial(ours, task)), "statsmodels": Contender(partial(theirs, task))},
    )
    for task in ("clustered errors", "marginal effects")
]
