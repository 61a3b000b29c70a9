"""How often `newton` and SciPy's trust-exact reach a local minimum of non-convex functions, from random starts.

Most of the functions are from Moré, Garbow and Hillstrom, "Testing unconstrained optimization software" (1981).
"""

import sys
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import jaxglm

STARTS, STEPS = 50, 100
T = 0.1 * np.arange(1, 11)
LINE = np.linspace(-2, 2, 20)


def squares(*residuals: jax.Array) -> jax.Array:
    return sum((residual**2).sum() for residual in residuals)


def wood(w: jax.Array) -> jax.Array:
    valleys = squares(10 * (w[1] - w[0] ** 2), 1 - w[0], 90**0.5 * (w[3] - w[2] ** 2), 1 - w[2])
    return valleys + 10 * (w[1] + w[3] - 2) ** 2 + (w[1] - w[3]) ** 2 / 10


def brown_dennis(w: jax.Array) -> jax.Array:
    t = np.arange(1, 21) / 5
    return squares((w[0] + t * w[1] - np.exp(t)) ** 2 + (w[2] + w[3] * np.sin(t) - np.cos(t)) ** 2)


def six_hump_camel(w: jax.Array) -> jax.Array:
    return (4 - 2.1 * w[0] ** 2 + w[0] ** 4 / 3) * w[0] ** 2 + w[0] * w[1] + 4 * (w[1] ** 2 - 1) * w[1] ** 2


# name: (function, parameters, the spread of the starts)
FUNCTIONS: dict[str, tuple[Callable[[jax.Array], jax.Array], int, float]] = {
    "Rosenbrock": (lambda w: squares(10 * (w[1:] - w[:-1] ** 2), 1 - w[:-1]), 2, 2),
    "Rosenbrock, 10": (lambda w: squares(10 * (w[1:] - w[:-1] ** 2), 1 - w[:-1]), 10, 2),
    "Freudenstein and Roth": (
        lambda w: squares(w[0] - 13 + ((5 - w[1]) * w[1] - 2) * w[1], w[0] - 29 + ((w[1] + 1) * w[1] - 14) * w[1]),
        2,
        5,
    ),
    "Beale": (lambda w: squares(np.array([1.5, 2.25, 2.625]) - w[0] * (1 - jnp.cumprod(jnp.full(3, w[1])))), 2, 2),
    "Box": (lambda w: squares(jnp.exp(-T * w[0]) - jnp.exp(-T * w[1]) - w[2] * (np.exp(-T) - np.exp(-10 * T))), 3, 3),
    "Powell singular": (
        lambda w: squares(w[0] + 10 * w[1], 5**0.5 * (w[2] - w[3]), (w[1] - 2 * w[2]) ** 2, 3 * (w[0] - w[3]) ** 2),
        4,
        3,
    ),
    "Wood": (wood, 4, 3),
    "Brown and Dennis": (brown_dennis, 4, 10),
    "trigonometric": (lambda w: squares(6 - jnp.cos(w).sum() + np.arange(1, 7) * (1 - jnp.cos(w)) - jnp.sin(w)), 6, 1),
    "Brown almost linear": (lambda w: squares(w[:-1] + w.sum() - 6, w.prod() - 1), 5, 2),
    "Himmelblau": (lambda w: squares(w[0] ** 2 + w[1] - 11, w[0] + w[1] ** 2 - 7), 2, 3),
    "six-hump camel": (six_hump_camel, 2, 2),
    "Rastrigin": (lambda w: (w**2 - 10 * jnp.cos(2 * np.pi * w)).sum(), 6, 3),
    "a product": (lambda w: squares(w.prod() - 1), 2, 3),
    "a product of four": (lambda w: squares(w.prod() - 1), 4, 2),
    "matrix factors": (lambda w: squares(w[:8].reshape(4, 2) @ w[8:].reshape(2, 4) - np.diag([4, 3, 2, 1])), 16, 2),
    "a linear network": (lambda w: squares(w[:4].reshape(2, 2) @ w[4:8].reshape(2, 2) @ w[8:] - T[:2]), 10, 1),
    "a tanh network": (lambda w: squares(jnp.tanh(LINE[::5, None] * w[:3] + w[3:6]) @ w[6:] - LINE[::5] ** 2), 9, 1),
    "sigmoids": (lambda w: squares(jax.nn.sigmoid(w) - np.array([0.7, 0.2, 0.5])), 3, 3),
    "a sigmoid curve": (lambda w: squares(jax.nn.sigmoid(w[0] + w[1] * LINE) - 1 / (1 + np.exp(1 - 2 * LINE))), 2, 3),
    "a Gaussian well": (lambda w: 1 - jnp.exp(-squares(w - 1) / 2), 3, 2),
}


def compare(f: Callable[[jax.Array], jax.Array], size: int, spread: float) -> tuple[int, int, int, float, float]:
    """How many starts end at a minimum for each, how many other ends `newton` calls converged, and median steps."""
    starts = spread * np.random.default_rng(size).normal(size=(STARTS, size))
    value, hessian = jax.jit(jax.value_and_grad(f)), jax.jit(jax.hessian(f))

    def trust_exact(start: np.ndarray, steps: int) -> tuple[np.ndarray, int]:
        options = {"gtol": 1e-10, "maxiter": steps}
        result = minimize(
            value, start, jac=True, hess=lambda w: np.array(hessian(w)), method="trust-exact", options=options
        )
        return result.x, result.nit

    def is_minimum(w: np.ndarray) -> bool:
        """Stationary, nowhere curving down, and not on the way to infinity."""
        (least, gradient), values = value(w), np.linalg.eigvalsh(np.nan_to_num(hessian(w)))
        stationary = abs(gradient).max() < 1e-6 * max(1, values[-1]) and values[0] > -1e-7 * max(1, values[-1])
        # Saturated sigmoids are stationary too, but only their minimum of 0 counts.
        is_inside = values[-1] > 1e-4 and abs(w).max() < 15 * spread and np.asarray(hessian(w)).diagonal().min() > 1e-10
        return bool(stationary and (abs(least) < 1e-12 or is_inside))

    ours = [jaxglm.newton(f, start, max_steps=STEPS) for start in starts]
    theirs = [trust_exact(start, STEPS) for start in starts]
    reached = [is_minimum(solution.params) for solution in ours]
    return (
        sum(good and bool(solution.converged) for good, solution in zip(reached, ours, strict=True)),
        sum(is_minimum(end) for end, _ in theirs),
        sum(not good and bool(solution.converged) for good, solution in zip(reached, ours, strict=True)),
        np.median([solution.steps for solution in ours]),
        np.median([steps for _, steps in theirs]),
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print("| function | newton | trust-exact | converged elsewhere | steps | trust-exact's |\n|---|" + "--:|" * 5)
    for name in sys.argv[1:] or FUNCTIONS:
        print(f"| {name} | " + " | ".join(f"{figure:g}" for figure in compare(*FUNCTIONS[name])) + " |", flush=True)
