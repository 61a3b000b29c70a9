"""`sweep` against the loop that a JAX user would write."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import Contender, Workload, table

Call = Callable[[], Any]

# Asking JAX would make this process hold the GPU's memory while the contenders run.
HAS_GPU = bool(shutil.which("nvidia-smi"))
# Hundreds of steps in float32, or in a GPU's TF32, keep about three digits. That counts as accurate.
FLOAT32_ALLOWANCE = 1e4
PEER = "hand-written jit(vmap(scan))"


class Problem(NamedTuple):
    """The step sizes are all stable: no two programs agree on where a chaotic run ends."""

    X: np.ndarray
    y: np.ndarray
    w0: Any
    step_sizes: np.ndarray
    steps: int
    family: str | None = None


def linear(n: int, p: int, runs: int, steps: int, family: str, dtype: str, seed: int) -> Problem:
    X, y = table(seed, n, p, family)
    X /= X.std(axis=0)
    edge = 2 / np.linalg.eigvalsh(X.T @ X / n)[-1] * (4 if family == "binomial" else 1)
    sizes = edge * np.geomspace(1e-3, 0.95, runs)
    return Problem(X.astype(dtype), y.astype(dtype), np.zeros(p, dtype), sizes.astype(dtype), steps, family)


def network(n: int, widths: tuple[int, ...], runs: int, steps: int, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, widths[0]), np.float32)
    y = np.tanh(X @ rng.standard_normal((widths[0], 16))) @ rng.standard_normal((16, widths[-1]))
    w0 = [(rng.standard_normal((a, b), np.float32) / a**0.5, np.zeros(b, "f")) for a, b in itertools.pairwise(widths)]
    return Problem(X, y.argmax(axis=1), w0, np.geomspace(1e-3, 0.3, runs, dtype=np.float32), steps)


def loss_of(family: str | None) -> Callable[..., Any]:
    import jax
    import optax

    def of_network(w: Any, data: Any) -> Any:
        hidden = data[0]
        for matrix, bias in w[:-1]:
            hidden = jax.nn.relu(hidden @ matrix + bias)
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ w[-1][0] + w[-1][1], data[1]).mean()

    row_loss = optax.sigmoid_binary_cross_entropy if family == "binomial" else optax.l2_loss
    return of_network if family is None else lambda w, data: row_loss(data[0] @ w, data[1]).mean()


def placed(problem: Problem, on_device: bool) -> Any:
    import jax

    jax.config.update("jax_enable_x64", problem.X.dtype == np.float64)
    return jax.block_until_ready(jax.device_put(problem[:2])) if on_device else problem[:2]


def ours(on_device: bool, problem: Problem, _: None) -> Call:
    from jaxglm import objective, sweep

    data, (*_, w0, sizes, steps, family) = placed(problem, on_device), problem
    if family is None:
        loss = loss_of(None)
        return lambda: sweep(loss, w0, sizes, steps=steps, data=data).params
    return lambda: sweep(objective(*data, family=family), w0, sizes, steps=steps, dtype=w0.dtype).params


def by_hand(on_device: bool, problem: Problem, _: None) -> Call:
    import jax

    data, loss = placed(problem, on_device), loss_of(problem.family)

    def run(step_size: Any, w0: Any, data: Any) -> Any:
        def step(w: Any, _: None) -> Any:
            value, gradient = jax.value_and_grad(loss)(w, data)
            return jax.tree.map(lambda w, g: w - step_size * g, w, gradient), value

        return jax.lax.scan(step, w0, length=problem.steps)

    compiled = jax.jit(jax.vmap(run, (0, None, None)))
    return lambda: jax.device_get(compiled(problem.step_sizes, problem.w0, data))[0]


def reference(problem: Problem) -> np.ndarray:
    """Three of the runs, in NumPy: the coefficients, or a network's last matrix."""
    from scipy.special import expit

    X, y, w0, step_sizes, steps, family = problem
    X, sizes = X.astype(float), some(step_sizes).astype(float)
    if family is None:
        return np.array([backpropagated(X, y, w0, size, steps).ravel() for size in sizes])
    w = np.zeros((X.shape[1], len(sizes)))
    for _ in range(steps):
        w -= sizes * (X.T @ ((expit(X @ w) if family == "binomial" else X @ w) - y[:, None])) / len(y)
    return w.T


def backpropagated(X: np.ndarray, y: np.ndarray, w: Any, size: float, steps: int) -> np.ndarray:
    from scipy.special import softmax

    w = list(w)
    for _ in range(steps):
        inputs = [X]
        for matrix, bias in w[:-1]:
            inputs.append(np.maximum(inputs[-1] @ matrix + bias, 0))
        slopes = (softmax(inputs[-1] @ w[-1][0] + w[-1][1], axis=1) - np.eye(len(w[-1][1]))[y]) / len(y)
        for layer in reversed(range(len(w))):
            matrix, bias = w[layer]
            w[layer] = matrix - size * inputs[layer].T @ slopes, bias - size * slopes.sum(axis=0)
            slopes = slopes @ matrix.T * (inputs[layer] > 0)
    return w[-1][0]


def some(runs: np.ndarray) -> np.ndarray:
    return runs[[0, len(runs) // 2, -1]]


def error(problem: Problem, params: Any, reference: np.ndarray) -> float:
    found = some(params if problem.family else params[-1][0]).reshape(reference.shape)
    worst = (np.linalg.norm(found - reference, axis=1) / np.linalg.norm(reference, axis=1)).max()
    return float(worst / (FLOAT32_ALLOWANCE if problem.X.dtype == np.float32 else 1))


def workload(name: str, data: Callable[[int], Problem]) -> Workload:
    on_device = name.startswith("device")
    contenders = {"jaxglm": Contender(partial(ours, on_device)), PEER: Contender(partial(by_hand, on_device))}
    return Workload(name, data, reference, error, contenders)


def with_adam(batch_size: int, problem: Problem, _: None) -> Call:
    import optax

    from jaxglm import sweep

    loss, (X, y, w0, sizes, steps, _) = loss_of(None), problem
    options = {"steps": steps, "data": (X, y), "batch_size": batch_size, "optimizer": optax.adam}
    return lambda: sweep(loss, w0, sizes / 30, **options).params


def with_adam_by_hand(batch_size: int, problem: Problem, _: None) -> Call:
    """It draws rows with replacement, and logs only their losses."""
    import jax
    import optax

    loss, (X, y, w0, sizes, steps, _) = loss_of(None), problem

    def run(step_size: Any, w0: Any, data: Any) -> Any:
        optimizer = optax.adam(step_size)

        def step(carry: Any, rows: Any) -> Any:
            w, state = carry
            value, gradient = jax.value_and_grad(loss)(w, (data[0][rows], data[1][rows]))
            moves, state = optimizer.update(gradient, state)
            return (optax.apply_updates(w, moves), state), value

        batches = jax.random.randint(jax.random.key(0), (steps, batch_size), 0, len(y))
        (w, _), losses = jax.lax.scan(step, (w0, optimizer.init(w0)), batches)
        return w, losses

    compiled = jax.jit(jax.vmap(run, (0, None, None)))
    return lambda: jax.device_get(compiled(sizes / 30, w0, (X, y)))[0]


def mean_losses(problem: Problem, params: Any) -> np.ndarray:
    """Of each run, on all the rows, in NumPy."""
    from scipy.special import log_softmax

    hidden = problem.X
    for matrix, bias in params:
        logits = hidden @ matrix + bias[..., None, :]
        hidden = np.maximum(logits, 0)
    return -log_softmax(logits, axis=-1)[..., np.arange(len(problem.y)), problem.y].mean(axis=-1)


def of_minibatches(n: int, widths: tuple[int, ...], runs: int, steps: int, batch_size: int) -> Workload:
    """The contenders see other batches, so a sweep counts as accurate if its best run halves the loss."""
    return Workload(
        f"sweep Adam on batches of {batch_size}, {'-'.join(map(str, widths))} on {n:,} rows, "
        f"{runs} step sizes × {steps} steps",
        partial(network, n, widths, runs, steps),
        lambda problem: mean_losses(problem, problem.w0),
        lambda problem, params, start: float(mean_losses(problem, params).min() > start / 2),
        {
            "jaxglm": Contender(partial(with_adam, batch_size)),
            PEER: Contender(partial(with_adam_by_hand, batch_size)),
        },
    )


def of_objective(
    title: str, n: int, p: int, runs: int, steps: int, family: str = "binomial", dtype: str = "float64"
) -> Workload:
    name = f"{title} {n:,} × {p}, {runs} step sizes × {steps} steps" + ", float32" * (dtype == "float32")
    return workload(name, partial(linear, n, p, runs, steps, family, dtype))


def of_network(title: str, n: int, widths: tuple[int, ...], runs: int, steps: int) -> Workload:
    name = f"{title} {'-'.join(map(str, widths))} on {n:,} rows, {runs} step sizes × {steps} steps"
    return workload(name, partial(network, n, widths, runs, steps))


LARGE = (500_000, 100, 512, 200) if HAS_GPU else (20_000, 100, 16, 100)
WORKLOADS = [
    of_objective("sweep logistic", 20_000, 50, 64, 200),
    of_objective("sweep least squares", 20_000, 50, 64, 200, "gaussian"),
    of_objective("sweep small logistic", 500, 30, 32, 500),
    of_objective("sweep tall logistic", 200_000, 10, 20, 100),
    of_network("sweep tiny network", 150, (4, 8, 3), 8, 500),
    of_network("sweep small network", 150, (4, 8, 3), 32, 200),
    of_network("sweep medium network", 1000, (20, 32, 32, 3), 16, 200),
    of_network("sweep large network", 1000, (64, 256, 128, 10), 8, 100),
    of_minibatches(1797, (64, 32, 10), 8, 500, 32),
    of_minibatches(20_000, (64, 32, 10), 8, 500, 32),
    of_minibatches(20_000, (64, 32, 10), 16, 2000, 64),
    of_objective("device sweep large", *LARGE),
    of_objective("device sweep large", *LARGE, dtype="float32"),
    of_objective("device sweep small", 20_000, 50, 64, 200),
    of_network("device sweep network", 20_000 if HAS_GPU else 500, (64, 128, 10), 32, 200),
]
