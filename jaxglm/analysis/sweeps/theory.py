"""What the minimum and the curvature say about step sizes. Each is worked out only when it is asked for."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
import optax

from jaxglm.analysis.landscape import Landscape, landscape_of
from jaxglm.analysis.minima import Minimum, find_minimum, penalised_minimum
from jaxglm.analysis.spectra import extreme_eigenvalues
from jaxglm.arrays import Array, PyTree
from jaxglm.families.lookup import resolve
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.functions import Function
from jaxglm.solvers.optimizers import needs_values, started
from jaxglm.tracing import jitted, traced

# With more parameters than this, a function that is not convex has too many minima for any one to matter.
_FEW = 16


@dataclass(eq=False)
class Theory:
    f: Function
    w0: PyTree
    penalty: Penalty | None
    has_layers: bool = False
    is_futile: bool = False  # whether a search would say nothing about the runs
    evaluations: float = np.inf  # that a search may take

    @cached_property
    def landscape(self) -> Landscape:
        landscape = landscape_of(self.f, self.w0)
        landscape.check_start()
        return landscape

    @cached_property
    def looks_convex(self) -> bool:
        """A network's program shows that it is not, so it pays for no curvature."""
        if isinstance(self.f, Objective) or self.has_layers:
            return not self.has_layers
        softest, sharpest = self.first_curvatures
        return not softest < -(self.landscape.eps**0.5) * abs(sharpest)

    @property
    def applies(self) -> bool:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.w0))
        return not self.is_futile and (size <= _FEW or self.looks_convex)

    @cached_property
    def minimum(self) -> Minimum:
        return self.search(self.landscape.start)

    def search(self, start: np.ndarray) -> Minimum:
        if self.penalty is not None:
            return penalised_minimum(self.landscape, start, self.penalty)
        return find_minimum(self.landscape, start, self.evaluations)

    def search_below(self, value: float, point: np.ndarray) -> None:
        """Search again from a run's end, if that is lower than the minimum that was found from the start."""
        known = self.minimum
        if value < known.value - 1e3 * self.landscape.eps * (known.size + abs(known.value)) and not known.recedes:
            self.minimum = self.search(point)._replace(newton_losses=known.newton_losses)
            vars(self).pop("local_threshold", None)

    @cached_property
    def local_threshold(self) -> float | None:
        """2/λmax at the minimum. Near it, gradient descent is stable below this and only below."""
        if self.penalty is not None or not self.minimum.attained:
            return None
        return _edge(self.landscape, self.minimum.point)

    @cached_property
    def global_threshold(self) -> float | None:
        """2/L, where L bounds the curvature everywhere. Below this, every step of gradient descent lowers the loss.

        If ℓ″ ≤ c, the Hessian is at most c times that of least squares on the same rows, with a penalty of l2/c.
        """
        f = self.f
        if not isinstance(f, Objective) or not f.family.curvature_bound or self.penalty is not None:
            return None
        if f.family.is_least_squares:
            return self.local_threshold
        bound, origin = f.family.curvature_bound, np.zeros(f.design.shape[1])
        if f.y.ndim > 1:  # soft labels scale a row's curvature by their sum
            f = replace(f, y=f.y.sum(axis=1))
            bound *= float(f.design.namespace.nanmax(f.y))
        squares = replace(f, family=resolve("gaussian"), offset=None, l2=f.l2 / bound)
        threshold = _edge(landscape_of(squares, origin), origin)
        return None if threshold is None else threshold / bound

    @cached_property
    def first_curvatures(self) -> np.ndarray:
        return extreme_eigenvalues(self.landscape, self.landscape.start)

    def step_sizes(self, rule: optax.GradientTransformation) -> np.ndarray:
        """From far too small to too large, and closer together where the edge of stability is expected."""
        if needs_values(rule, self.w0):
            return np.geomspace(1e-3, 4, 24)
        landscape, sharpest = self.landscape, self.first_curvatures[1]
        attained = self.applies and self.minimum.attained
        distance = abs(self.minimum.point - landscape.start).max() if attained else 0
        distance = distance or np.maximum(landscape.units, abs(landscape.start)).max()
        if _ignores_gradient_size(rule, self.w0):
            return distance * np.geomspace(1e-4, 10, 32)
        known = (self.global_threshold, self.local_threshold) if self.applies else ()
        edges = [edge for edge in (2 / sharpest if sharpest > 0 else None, *known) if edge]
        # The step that would arrive at once is a guide where kinks hide the curvature.
        slope = abs(landscape.gradients(landscape.start[None])).max()
        direct = distance / slope if 0 < slope < np.inf else min(edges, default=1.0)
        edges = edges or [direct]
        # On the way to a minimum at infinity the curvature fades, and much larger steps are stable.
        low, high = min(direct, *edges) / 1000, max(edges) * (5 if attained else 500 if self.applies else 20)
        spread = np.geomspace(low, high, int(np.clip(4 * np.log10(high / low), 26, 58)))
        near_edge = edges[-1] * np.array([0.8, 0.9, 0.97, 1.03, 1.1, 1.25]) if attained else []
        return np.unique(np.append(spread, near_edge))


def _edge(landscape: Landscape, point: np.ndarray) -> float | None:
    largest = float(extreme_eigenvalues(landscape, point)[1])
    return 2 / largest if largest > 0 else None


def _ignores_gradient_size(rule: optax.GradientTransformation, w0: PyTree) -> bool:
    """Adam's step size is a distance, where gradient descent's is a distance per unit of gradient."""

    def travelled(slope: Array) -> Array:
        gradient = jax.tree.map(lambda leaf: (0 * leaf + slope).astype(leaf.dtype), w0)
        params, state = started(rule, w0)
        for _ in range(2):  # a warm-up starts with no step at all
            moves, state = rule.update(gradient, state, params)
        return optax.tree.norm(moves)

    move = jitted(operator.call, traced(travelled, np.float32(0)))
    return float(move(np.float32(1000))) < 10 * float(move(np.float32(10)))
