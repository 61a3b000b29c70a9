"""`spectrum` against SciPy's Lanczos on jitted Hessian-vector products, and the time of a proof of convexity."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, table

K, WIDTH = 5, 200


def network_problem(seed: int) -> tuple[np.ndarray, Any]:
    X, y = table(seed, 500, 50, "gaussian", correlated=False)
    return np.random.default_rng(seed + 1).standard_normal(51 * WIDTH) / 10, (X, y)


def network(w: Any, data: Any) -> Any:
    import jax.numpy as jnp

    return ((jnp.tanh(data[0] @ w[WIDTH:].reshape(-1, WIDTH)) @ w[:WIDTH] - data[1]) ** 2).mean()


def our_extremes(problem: Any, products: int) -> Callable[[], np.ndarray]:
    from jaxglm import spectrum

    def call() -> np.ndarray:
        found = spectrum(network, problem[0], data=problem[1], k=K, products=products)
        return np.append(found.smallest, found.largest[::-1])

    return call


def scipy_extremes(problem: Any, tolerance: float) -> Callable[[], np.ndarray]:
    import jax
    from scipy.sparse.linalg import LinearOperator, eigsh

    jax.config.update("jax_enable_x64", True)
    w, data = jax.device_put(problem)
    times = jax.jit(lambda w, data, v: jax.jvp(lambda w: jax.grad(network)(w, data), (w,), (v,))[1])
    hessian = LinearOperator((len(w), len(w)), lambda v: np.array(times(w, data, v)), dtype=float)
    return lambda: np.sort(eigsh(hessian, 2 * K, which="BE", tol=tolerance, v0=np.ones(len(w)))[0])


def proof(as_objective: bool, data: Any, _: None) -> Callable[[], bool]:
    import jax
    import optax

    from jaxglm import check_convexity, objective

    def loss(w: Any, data: Any) -> Any:
        return optax.sigmoid_binary_cross_entropy(data[0] @ w, data[1]).mean() + 0.01 * w @ w

    w0 = np.zeros(data[0].shape[1])
    if as_objective:
        return lambda: check_convexity(objective(*data, family="binomial", l2=0.02), w0).proved
    return lambda: check_convexity(loss, jax.numpy.asarray(w0), data=data).proved


WORKLOADS = [
    Workload(
        "spectrum of a network of 10,200 weights",
        network_problem,
        lambda problem: scipy_extremes(problem, 1e-12)(),
        lambda _, found, exact: float(abs(found - exact).max() / abs(exact).max()),
        {
            "jaxglm": Contender(our_extremes, (500, 600, 700, 850, 1000, 2000, 4000)),
            "SciPy": Contender(scipy_extremes, (1e-3, 3e-4, 1e-4, 1e-5, 1e-6)),
        },
    ),
    *(
        Workload(
            f"convexity of a logistic {'objective' if as_objective else 'function'}, 2,000 × 20",
            lambda seed: table(seed, 2000, 20, "binomial"),
            lambda _: True,
            lambda _, proved, expected: float(proved != expected),
            {"jaxglm": Contender(partial(proof, as_objective))},
        )
        for as_objective in (True, False)
    ),
]
