"""The normal equations cost n·p² once, and gradient descent n·p for each step. Conditioning sets how many."""

import timeit
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxglm
from experiments import Result, panels

ROWS, FEATURES = 4000, [10, 100, 1000]
CORRELATIONS = {"independent": 0.0, "correlated": 0.7}


def run() -> Result:
    rng = np.random.default_rng(0)
    figure, (by_time, by_steps) = panels(2)
    direct, descent = [], {name: {"steps": [], "seconds": [], "error": []} for name in CORRELATIONS}
    for p in FEATURES:
        for name, correlation in CORRELATIONS.items():
            mixing = np.linalg.cholesky(correlation ** abs(np.arange(p)[:, None] - np.arange(p)))
            X = jax.device_put(rng.normal(size=(ROWS, p)) @ mixing.T)
            y = X @ rng.normal(size=p) + rng.normal(size=ROWS)
            exact = jaxglm.least_squares(X, y).params

            # At the best step size, each step multiplies the error by (κ − 1)/(κ + 1). Aim for three digits.
            low, *_, high = np.linalg.eigvalsh(X.T @ X / ROWS)
            steps = int(np.ceil(np.log(1e-3) / np.log((high - low) / (high + low))))
            f = jaxglm.objective(X, y, family="gaussian")
            descend = partial(jaxglm.gradient_descent, f, np.zeros(p), 2 / (low + high), steps=steps)
            descent[name]["error"].append(np.linalg.norm(descend().params - exact) / np.linalg.norm(exact))
            descent[name]["steps"].append(steps)
            descent[name]["seconds"].append(seconds(descend))
        direct.append(seconds(partial(jaxglm.least_squares, X, y)))

    by_time.loglog(FEATURES, direct, "ko-", label="normal equations")
    for name, numbers in descent.items():
        by_time.loglog(FEATURES, numbers["seconds"], "o--", label=f"descent, {name} columns")
        by_steps.loglog(FEATURES, numbers["steps"], "o--", label=f"{name} columns")
    by_time.set(xlabel="features", ylabel="seconds", title=f"Least squares on {ROWS:,} rows")
    by_steps.set(xlabel="features", ylabel="steps", title="Steps of descent for three digits")
    by_time.legend()
    by_steps.legend()
    return figure, {"features": FEATURES, "normal_equations_seconds": direct, **descent}


def seconds(solve: Callable[[], jaxglm.Solution]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(solve()), number=1, repeat=2))
