"""A logistic fit on whatever device is present. Each contender starts with X already there."""

import shutil
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, coefficient_error, table
from benchmarks.dense import Call, reference

# Asking JAX would make this process hold the GPU's memory while the contenders run.
ROWS = 10_000_000 if shutil.which("nvidia-smi") else 500_000


def ours(data: Any, _: None) -> Call:
    import jaxglm

    X, y = jaxglm.shard(*data)
    return lambda: jaxglm.fit(X, y, family="binomial").coef


def plain_newton(data: Any, tol: float) -> Call:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    X, y = jnp.column_stack([jnp.ones(len(data[1])), data[0]]), jnp.asarray(data[1])

    @jax.jit
    def solve(X: jax.Array, y: jax.Array) -> jax.Array:
        def step(state: Any) -> Any:
            p = jax.nn.sigmoid(X @ state[0])
            gradient = (p - y) @ X
            move = jnp.linalg.solve((X.T * (p * (1 - p))) @ X, gradient)
            return state[0] - move, gradient @ move / len(y)

        return jax.lax.while_loop(lambda state: state[1] > tol, step, (jnp.zeros(X.shape[1]), jnp.inf))[0]

    return lambda: np.asarray(solve(X, y))


def torch_lbfgs(data: Any, tol: float) -> Call:
    import torch

    X, y = (torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu") for array in data)

    def call() -> np.ndarray:
        spread = X.std(dim=0)  # L-BFGS needs columns of like size
        w = torch.zeros(X.shape[1] + 1, dtype=X.dtype, device=X.device, requires_grad=True)
        options = {"tolerance_grad": tol, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimizer = torch.optim.LBFGS([w], max_iter=500, **options)

        def loss() -> Any:
            optimizer.zero_grad()
            value = torch.nn.functional.binary_cross_entropy_with_logits(X @ (w[1:] / spread) + w[0], y)
            value.backward()
            return value

        optimizer.step(loss)
        return torch.cat([w[:1], w[1:] / spread]).detach().cpu().numpy()

    return call


WORKLOADS = [
    Workload(
        f"device logistic {ROWS:,} × 100",
        "0.1 s for 10,000,000 rows on an H100",
        partial(table, n=ROWS, p=100, family="binomial"),
        partial(reference, "binomial"),
        coefficient_error,
        {
            "jaxglm": Contender(ours),
            "plain JAX Newton": Contender(plain_newton, TOLERANCES),
            "PyTorch L-BFGS": Contender(torch_lbfgs, TOLERANCES[4:], needs="torch"),
        },
    )
]
