"""The minimum that an instrument measures against."""

from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.penalties import Penalty
from jaxglm.solvers import iteration
from jaxglm.solvers.newton import exact_provider, newton
from jaxglm.solvers.solution import Status


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    attained: bool  # False if the search gave up, or followed f towards infinity
    size: float  # of the terms that were summed for the value
    newton_losses: np.ndarray | None = None  # None where the Hessian is too large to form
    recedes: bool = False  # whether f goes on falling towards infinity
    is_flat: bool = False  # whether the curvature fades to nothing there, as that of w⁴ does


def find_minimum(landscape: Landscape, start: np.ndarray, penalty: Penalty | None, evaluations: float) -> Minimum:
    """By Newton's method, unless its Hessians would be too large or cost far more than so many `evaluations`."""
    if penalty is not None:
        solution = jax.device_get(newton(landscape.f, landscape.unflatten(start), penalty=penalty, history=True))
        value, losses = float(solution.value), solution.history.values[: solution.steps + 1].astype(np.float64)
        return Minimum(landscape.flatten(solution.params), value, bool(solution.converged), abs(value), losses)
    if landscape.size <= min(MOST_DENSE, max(evaluations / 2, 2**22 / landscape.width)):
        return _by_newton(landscape, start)
    found = quasi_newton(landscape, start, max_steps=int(min(evaluations, 1000)))
    recedes = _falls_beyond(landscape, found, found.point - start)
    return found._replace(attained=found.attained and not recedes, recedes=recedes)


def _by_newton(landscape: Landscape, start: np.ndarray) -> Minimum:
    """In a Python loop, which needs no compilation beyond the landscape's."""
    # The provider takes its tolerances from this dtype.
    rounded = start.astype(np.float64 if landscape.eps < jnp.finfo(np.float32).eps else np.float32)
    sizes, curvatures = [], []

    def evaluate(point: np.ndarray) -> tuple[Any, ...]:
        value, gradient, hessian, size = landscape.derivatives(point)
        sizes.append(size)
        curvatures.append(hessian.trace())
        return value, gradient, hessian, size

    provider = exact_provider(evaluate, rounded)
    last = iteration.run(provider, provider(start, None), 100, record=lambda s: [*s.log, s.at], log=[])
    losses, attained = np.array([at.value for at in last.log]), bool(last.status == Status.CONVERGED)
    found = Minimum(last.params, float(losses[-1]), attained, float(sizes[-1]), losses)
    stride = found.point - next((at.params for at in last.log[::-1] if (at.params != found.point).any()), start)
    is_flat = sum(later < 0.8 * earlier for earlier, later in pairwise(curvatures[-4:])) == 3
    if attained and not (is_flat and _falls_onward(landscape, found, stride)):
        return found._replace(is_flat=is_flat)
    is_long = np.linalg.norm(stride) > 1e-3 * np.linalg.norm(found.point - start)
    recedes = bool(is_long) and _falls_beyond(landscape, found, 8 * stride)
    return found._replace(attained=False, size=0.0, recedes=recedes)


def _falls_onward(landscape: Landscape, found: Minimum, move: np.ndarray) -> bool:
    """Curvature fades at a flat minimum, but also at an inflection, as that of w³ + w⁴, and towards an asymptote."""
    onward = landscape.value(found.point + _far(landscape, found, move) / 10)
    return bool(onward < found.value - 16 * landscape.eps * abs(found.value))


def _falls_beyond(landscape: Landscape, found: Minimum, move: np.ndarray) -> bool:
    """A search also ends unfinished at a kink, where f is level or falls for a short way. So this looks far."""
    beyond = landscape.value(found.point + _far(landscape, found, move))
    level = beyond <= found.value + 16 * landscape.eps * abs(found.value)
    return bool(level and move.any() and landscape.gradients(found.point[None]).any())


def _far(landscape: Landscape, found: Minimum, move: np.ndarray) -> np.ndarray:
    """The move, lengthened if no parameter would change by its own size or its unit."""
    reach = abs(move / np.maximum(landscape.units, abs(found.point))).max()
    return move / reach if 0 < reach < 1 else move


def quasi_newton(landscape: Landscape, start: np.ndarray, max_steps: int, bounds: Any = None) -> Minimum:
    """L-BFGS, within `bounds` = (low, high) if they are given."""
    from scipy.optimize import Bounds, minimize

    best: list[Any] = [np.inf, start]
    unit = abs(np.nan_to_num(landscape.value(start), posinf=0, neginf=0)) or 1  # SciPy stops relative to 1

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = landscape.value(point), landscape.gradients(point[None])[0]
        if not np.isfinite(value + gradient.sum()):
            return (best[0] + abs(best[0])) / unit + 1, np.zeros_like(point)  # infinity would end the search
        if value < best[0]:
            best[:] = value, point.copy()
        return value / unit, gradient / unit

    options = {"maxfun": max_steps, "maxiter": max_steps, "ftol": landscape.eps, "gtol": 0}
    result = minimize(evaluate, start, jac=True, method="L-BFGS-B", bounds=bounds and Bounds(*bounds), options=options)
    return Minimum(np.asarray(best[1]), float(best[0]), result.status != 1, abs(float(best[0])))
