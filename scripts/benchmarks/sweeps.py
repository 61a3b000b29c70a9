"""`sweep` against the loop that a JAX user would write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, table

Call = Callable[[], Any]


def problem(n: int, p: int, runs: int, steps: int, family: str, seed: int) -> Any:
    """The step sizes are all stable: no two programs agree on where a chaotic run ends."""
    X, y = table(seed, n, p, family)
    X /= X.std(axis=0)
    edge = 2 / np.linalg.eigvalsh(X.T @ X / n)[-1] * (4 if family == "binomial" else 1)
    return X, y, family, edge * np.geomspace(1e-3, 0.95, runs), steps


def ours(data: Any, _: None) -> Call:
    from jaxglm import objective, sweep

    X, y, family, step_sizes, steps = data
    return lambda: sweep(objective(X, y, family=family), np.zeros(X.shape[1]), step_sizes, steps=steps).params


def by_hand(data: Any, _: None) -> Call:
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)
    X, y, family, step_sizes, steps = data
    row_loss = optax.sigmoid_binary_cross_entropy if family == "binomial" else optax.l2_loss

    def run(step_size: Any, X: Any, y: Any) -> Any:
        def step(w: Any, _: None) -> Any:
            loss, gradient = jax.value_and_grad(lambda w: row_loss(X @ w, y).mean())(w)
            return w - step_size * gradient, loss

        return jax.lax.scan(step, jnp.zeros(X.shape[1]), length=steps)

    compiled = jax.jit(jax.vmap(run, (0, None, None)))
    return lambda: jax.device_get(compiled(step_sizes, X, y))[0]


def reference(data: Any) -> np.ndarray:
    """Three of the runs, in NumPy."""
    from scipy.special import expit

    X, y, family, step_sizes, steps = data
    sizes = some(step_sizes)
    w = np.zeros((X.shape[1], len(sizes)))
    for _ in range(steps):
        w -= sizes * (X.T @ ((expit(X @ w) if family == "binomial" else X @ w) - y[:, None])) / len(y)
    return w.T


def some(runs: np.ndarray) -> np.ndarray:
    return runs[[0, len(runs) // 2, -1]]


def error(_: Any, params: np.ndarray, reference: np.ndarray) -> float:
    return float((np.linalg.norm(some(params) - reference, axis=1) / np.linalg.norm(reference, axis=1)).max())


def workload(name: str, target: str, *sizes: Any) -> Workload:
    contenders = {"jaxglm": Contender(ours), "hand-written jit(vmap(scan))": Contender(by_hand)}
    return Workload(name, target, partial(problem, *sizes), reference, error, contenders)


WORKLOADS = [
    workload("sweep logistic 20k x 50, 64 step sizes x 200 steps", "2.5×", 20_000, 50, 64, 200, "binomial"),
    workload("sweep least squares 20k x 50, 64 step sizes x 200 steps", "30×", 20_000, 50, 64, 200, "gaussian"),
    workload("sweep small logistic 500 x 30, 32 step sizes x 500 steps", "none", 500, 30, 32, 500, "binomial"),
    workload("sweep tall logistic 200k x 10, 20 step sizes x 100 steps", "none", 200_000, 10, 20, 100, "binomial"),
]
