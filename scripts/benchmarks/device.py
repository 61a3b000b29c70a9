"""Every job with X already on a device, beside a few lines of plain JAX.

The sizes suit an H100. Without a GPU they shrink, and a second CPU device stands in for it. Each contender draws the
data on the device, and its answer is checked there, so no large array passes through the host.
"""

import shutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import Contender, Workload
from benchmarks.dense import Call

# Asking JAX would make this process hold the GPU's memory while the contenders run.
ON_GPU = bool(shutil.which("nvidia-smi"))
TOLERANCES = (1e-6, 1e-7, 1e-8, 1e-10)
FITS, QUERIES, PENALTIES = (2000, 2048, 50) if ON_GPU else (200, 256, 10)
L2, NEIGHBOURS = 1e-3, 10


class Job(NamedTuple):
    rows: int
    columns: int
    response: str  # "binomial", "gaussian", "many" or "classes"
    classes: int = 0
    dtype: str = "float64"
    seed: int = 0


@cache
def drawn(job: Job) -> tuple[Any, Any]:
    """X and y, on the device. Neighbouring columns are correlated."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    from by_hand import draw

    device = jax.devices()[0 if ON_GPU else 1]
    return jax.block_until_ready(draw(jax.device_put(jax.random.key(job.seed), device), job, FITS))


def timed(run: Callable[..., Any], tolerances: tuple[Any, ...] = (None,), needs: str | None = None) -> Contender:
    def prepare(job: Job, tolerance: float | None) -> Call:
        X, y = drawn(job)
        return run(X, y) if tolerance is None else run(X, y, tolerance)

    return Contender(prepare, tolerances, needs)


def plain(name: str, tolerances: tuple[Any, ...] = (None,), **options: Any) -> Contender:
    def run(*arguments: Any) -> Call:
        import by_hand

        return lambda: np.asarray(getattr(by_hand, name)(*arguments, **options))

    return timed(run, tolerances)


def fitted(figure: str, **options: Any) -> Contender:
    def run(X: Any, y: Any) -> Call:
        from jaxglm import fit

        return lambda: getattr(fit(X, y, **options), figure)

    return timed(run)


def least_squares(X: Any, y: Any) -> Call:
    from jaxglm import least_squares

    return lambda: np.asarray(least_squares(X, y, intercept=True).params)


def predict(X: Any, y: Any) -> Call:
    from jaxglm import fit

    model = fit(np.asarray(X[:5000]), np.asarray(y[:5000]), family="binomial")
    return lambda: model.predict(X)


def plain_predict(X: Any, y: Any) -> Call:
    import by_hand

    w = by_hand.newton(X[:5000], y[:5000], 1e-10)
    return lambda: np.asarray(by_hand.chances(X, w))


def fit_many(X: Any, Y: Any) -> Call:
    from jaxglm import fit_many

    return lambda: fit_many(X, Y, family="binomial").coefs


def bootstrap(X: Any, y: Any) -> Call:
    from jaxglm import bootstrap

    return lambda: bootstrap(X, y, family="binomial", draws=FITS).coefs


def lasso_path(X: Any, y: Any) -> Call:
    from jaxglm import fit_path

    return lambda: fit_path(X, y, family="binomial", penalties=PENALTIES, min_ratio=0.01, folds=None).coefs


def neighbours(X: Any, y: Any) -> Call:
    from jaxglm import nearest_neighbors

    model, queries = nearest_neighbors(X, y, k=NEIGHBOURS), X[:QUERIES] / 2
    return lambda: model.neighbors(queries)[1]


def naive_bayes(X: Any, y: Any) -> Call:
    from jaxglm import naive_bayes

    few = np.asarray(X[:100])
    return lambda: naive_bayes(X, y, smoothing=0).predict_proba(few)


def torch_lbfgs(X: Any, y: Any, tolerance: float) -> Call:
    import torch

    X, y = torch.from_dlpack(X), torch.from_dlpack(y)

    def call() -> np.ndarray:
        w = torch.zeros(X.shape[1] + 1, dtype=X.dtype, device=X.device, requires_grad=True)
        options = {"tolerance_grad": tolerance, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimizer = torch.optim.LBFGS([w], max_iter=500, **options)

        def loss() -> Any:
            optimizer.zero_grad()
            value = torch.nn.functional.binary_cross_entropy_with_logits(X @ w[1:] + w[0], y)
            value.backward()
            return value

        optimizer.step(loss)
        return w.detach().cpu().numpy()

    return call


def workload(name: str, job: Job, check: str, ours: Contender, peers: dict[str, Contender]) -> Workload:
    """`check` names the function in `by_hand` that gives an answer's error."""

    def error(job: Job, result: Any, _: None) -> float:
        import by_hand

        return float(getattr(by_hand, check)(*drawn(job), result))

    title = f"device {name}, {job.rows:,} × {job.columns:,}"
    contenders = {"jaxglm": ours, **peers}
    return Workload(title, lambda seed: job._replace(seed=seed), lambda _: None, error, contenders)


def sized(on_gpu: tuple[int, int], on_cpu: tuple[int, int], *rest: Any) -> Job:
    return Job(*(on_gpu if ON_GPU else on_cpu), *rest)


tall = partial(sized, (10_000_000, 100), (100_000, 100))
small = partial(sized, (50_000, 20), (2_000, 20))
CLASSES = 100 if ON_GPU else 10
NEWTON = {"plain JAX Newton": plain("newton", (1e-3, 1e-4, 1e-6))}
NORMAL_EQUATIONS = {"plain JAX normal equations": plain("normal_equations")}
LOGISTIC = fitted("coef", family="binomial")

WORKLOADS = [
    workload(
        "logistic",
        tall("binomial"),
        "logistic_error",
        LOGISTIC,
        {**NEWTON, "PyTorch L-BFGS": timed(torch_lbfgs, TOLERANCES[1:], "torch")},
    ),
    workload(
        "logistic with HC1",
        tall("binomial"),
        "sandwich_error",
        fitted("std_errors", family="binomial", covariance="HC1"),
        {"plain JAX Newton": plain("sandwich", (1e-3, 1e-4, 1e-6))},
    ),
    workload("Gaussian", tall("gaussian"), "squares_error", fitted("coef", family="gaussian"), NORMAL_EQUATIONS),
    workload("least_squares", tall("gaussian"), "squares_error", timed(least_squares), NORMAL_EQUATIONS),
    workload("predict", tall("binomial"), "prediction_error", timed(predict), {"plain JAX": timed(plain_predict)}),
    workload(
        "wide logistic",
        sized((500_000, 2_000), (20_000, 300), "binomial"),
        "logistic_error",
        LOGISTIC,
        NEWTON,
    ),
    workload(
        f"softmax of {CLASSES} classes",
        sized((200_000, 768), (10_000, 64), "classes", CLASSES),
        "softmax_error",
        fitted("coef", family="multinomial", l2=L2),
        {"optax L-BFGS": plain("softmax", TOLERANCES, classes=CLASSES)},
    ),
    workload(
        f"fit_many of {FITS:,}",
        small("many"),
        "many_error",
        timed(fit_many),
        {"vmapped Newton": plain("many", (1e-3, 1e-4, 1e-6))},
    ),
    workload(
        f"bootstrap of {FITS:,}",
        small("binomial"),
        "bootstrap_error",
        timed(bootstrap),
        {"vmapped Newton": plain("bootstrap", (1e-3, 1e-4, 1e-6), draws=FITS)},
    ),
    workload(
        f"lasso path of {PENALTIES}",
        sized((200_000, 500), (10_000, 50), "binomial"),
        "path_error",
        timed(lasso_path),
        {"plain JAX FISTA": plain("lasso_path", TOLERANCES, count=PENALTIES)},
    ),
    workload(
        f"neighbours of {QUERIES:,}",
        sized((1_000_000, 128), (20_000, 128), "classes", 10, "float32"),
        "neighbour_error",
        timed(neighbours),
        {"plain JAX top_k": plain("neighbours", queries=QUERIES)},
    ),
    workload(
        "Naive Bayes",
        tall("classes", 10),
        "bayes_error",
        timed(naive_bayes),
        {"plain JAX": plain("naive_bayes", classes=10)},
    ),
]
