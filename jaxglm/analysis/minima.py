"""The minimum that an instrument measures against."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.solvers import iteration
from jaxglm.solvers.newton import exact_provider
from jaxglm.solvers.solution import Status


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    attained: bool  # False if the search gave up, or followed f towards infinity
    size: float  # of the terms that were summed for the value
    newton_losses: np.ndarray | None  # None where the Hessian is too large to form


def find_minimum(landscape: Landscape, start: np.ndarray) -> Minimum:
    if landscape.size > MOST_DENSE:
        found = quasi_newton(landscape, start, max_steps=1000)
        # If f is no higher twice as far away, the search stopped on its way to infinity.
        beyond = landscape.values(2 * found.point[None] - start)[0]
        return found._replace(attained=found.attained and not (beyond <= found.value and any(found.point != start)))
    # The provider takes its tolerances from this dtype.
    rounded = start.astype(np.float64 if landscape.eps < jnp.finfo(np.float32).eps else np.float32)
    sizes = []

    def evaluate(point: np.ndarray) -> tuple[Any, ...]:
        *derivatives, size = landscape.derivatives(point)
        sizes.append(size)
        return *derivatives, size

    provider = exact_provider(evaluate, rounded)
    last = iteration.run(provider, provider(start, None), 100, record=lambda s: [*s.log, s.at.value], log=[])
    losses = np.array(last.log)
    attained = last.status == Status.CONVERGED
    return Minimum(last.params, float(losses[-1]), attained, float(sizes[-1] if attained else 0), losses)


def quasi_newton(landscape: Landscape, start: np.ndarray, max_steps: int, bounds: Any = None) -> Minimum:
    """L-BFGS, within `bounds` = (low, high) if they are given."""
    from scipy.optimize import Bounds, minimize

    best: list[Any] = [np.inf, start]
    unit = abs(np.nan_to_num(landscape.values(start[None])[0], posinf=0, neginf=0)) or 1  # SciPy stops relative to 1

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = landscape.values(point[None])[0], landscape.gradients(point[None])[0]
        if not np.isfinite(value + gradient.sum()):
            return (best[0] + abs(best[0])) / unit + 1, np.zeros_like(point)  # infinity would end the search
        if value < best[0]:
            best[:] = value, point.copy()
        return value / unit, gradient / unit

    options = {"maxfun": max_steps, "maxiter": max_steps, "ftol": landscape.eps, "gtol": 0}
    result = minimize(evaluate, start, jac=True, method="L-BFGS-B", bounds=bounds and Bounds(*bounds), options=options)
    return Minimum(np.asarray(best[1]), float(best[0]), result.status != 1, abs(float(best[0])), None)
