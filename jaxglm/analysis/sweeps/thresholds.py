"""What the curvature says about step sizes."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from jaxglm.analysis.landscape import Landscape
from jaxglm.analysis.minima import Minimum
from jaxglm.analysis.passes import landscape_of
from jaxglm.analysis.spectra import largest_eigenvalue
from jaxglm.analysis.sweeps.stepping import searches_lines
from jaxglm.families.lookup import resolve
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.gradient_descent import Optimizer


def local_threshold(landscape: Landscape, point: np.ndarray) -> float | None:
    """2/λmax of the Hessian at a point. Near a minimum, gradient descent is stable below this and only below."""
    largest = largest_eigenvalue(landscape, point)
    return None if largest is None else 2 / largest


def global_threshold(f: Any) -> float | None:
    """2/L, where L bounds the curvature everywhere. Below this, every step of gradient descent lowers the loss.

    If ℓ″ ≤ c, the Hessian is at most c times that of least squares on the same rows, with a penalty of l2/c.
    """
    if not isinstance(f, Objective) or not f.family.curvature_bound:
        return None
    bound, (n, p) = f.family.curvature_bound, f.design.shape
    squares = replace(f, family=resolve("gaussian"), y=np.zeros(n), offset=None, l2=f.l2 / bound)
    threshold = local_threshold(landscape_of(squares, np.zeros(p)), np.zeros(p))
    return None if threshold is None else threshold / bound


def default_step_sizes(
    landscape: Landscape, optimizer: Optimizer, minimum: Minimum, thresholds: list[float | None]
) -> np.ndarray:
    """From far too small to too large, and closer together where the edge of stability is expected."""
    if searches_lines(optimizer, landscape.w0):
        return np.geomspace(1e-3, 4, 24)
    edges = [edge for edge in (local_threshold(landscape, landscape.start), *thresholds) if edge]
    distance = abs(minimum.point - landscape.start).max()
    distance = (
        distance if minimum.attained and distance > 0 else np.maximum(landscape.units, abs(landscape.start)).max()
    )
    if _ignores_gradient_size(optimizer, landscape.w0):
        return distance * np.geomspace(1e-4, 10, 32)
    # The step that would arrive at once is a guide where kinks hide the curvature.
    slope = abs(landscape.gradients(landscape.start[None])).max()
    direct = distance / slope if 0 < slope < np.inf else min(edges, default=1.0)
    edges = edges or [direct]
    # On the way to a minimum at infinity the curvature fades, and much larger steps are stable.
    low, high = min(direct, *edges) / 1000, max(edges) * (5 if minimum.attained else 500)
    count = int(np.clip(4 * np.log10(high / low), 26, 58))
    return np.unique(np.append(np.geomspace(low, high, count), edges[-1] * np.array([0.8, 0.9, 0.97, 1.03, 1.1, 1.25])))


def _ignores_gradient_size(optimizer: Optimizer, w0: Any) -> bool:
    """Adam's step size is a distance, where gradient descent's is a distance per unit of gradient."""
    rule = optimizer(1.0)

    def first_move(slope: float) -> float:
        gradient = jax.tree.map(lambda leaf: 0 * leaf + slope, w0)
        return float(optax.tree.norm(rule.update(gradient, rule.init(w0), w0)[0]))

    return first_move(1000.0) < 10 * first_move(10.0)
