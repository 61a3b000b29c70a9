"""What the minimum and the curvature say about step sizes. Each is worked out only when it is asked for."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jax.tree_util import Partial

from jaxglm.analysis.landscape import Landscape, landscape_of
from jaxglm.analysis.minima import Minimum, find_minimum
from jaxglm.analysis.spectra import extreme_eigenvalues
from jaxglm.analysis.sweeps.costs import entries, entries_made, program_of
from jaxglm.analysis.sweeps.outcomes import Goal, Trace, ran_away
from jaxglm.arrays import Array, PyTree
from jaxglm.families.lookup import resolve
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.functions import Function
from jaxglm.solvers.losses import Loss
from jaxglm.solvers.optimizers import needs_values, started
from jaxglm.tracing import jitted, traced

# With more parameters than this, a function that is not convex has too many minima for any one to matter.
_FEW = 16
_CHEAP_WORK = 2**17  # numbers in one evaluation of the loss


class Findings(NamedTuple):
    """What the runs on one function are measured against, and what theory says about it where it says anything."""

    goal: Goal
    newton_losses: np.ndarray | None = None
    global_threshold: float | None = None
    local_threshold: float | None = None


@dataclass(eq=False)
class Theory:
    f: Function
    w0: PyTree
    penalty: Penalty | None
    has_layers: bool = False
    is_futile: bool = False  # whether a search would say nothing about the runs
    evaluations: float = np.inf  # that a search may take: any number before the runs, and a share of theirs after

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
        return find_minimum(self.landscape, self.landscape.start, self.penalty, self.evaluations)

    def findings(self, trace: Trace, recorded: np.ndarray, tolerance: float) -> Findings:
        """From all the runs on this function."""
        losses = np.where(ran_away(trace, recorded)[:, None], trace.losses[:, :1], trace.losses)
        lowest, start, best = float(losses.min()), float(losses[:, 0].max()), int(losses[:, -1].argmin())
        eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(self.w0))
        if not isinstance(self.f, Objective):
            self.evaluations = max(50, len(losses) * recorded[-1] / 32)
        if not self.applies:
            most_excess = np.inf if _is_zero(lowest, start, eps) else tolerance**0.5 * abs(lowest)
            return Findings(Goal(lowest, abs(lowest), eps, tolerance, most_excess))

        landscape, first = self.landscape, self.minimum
        minimum, end = first, landscape.flatten(trace.take(best).params)
        if losses[best, -1] < first.value - 1e3 * landscape.eps * (first.size + abs(first.value)) and not first.recedes:
            minimum = find_minimum(landscape, end, self.penalty, self.evaluations)  # a run found a lower valley
        # A network can have one valley that leads to infinity, and a minimum in another.
        has_minimum = minimum.attained if minimum.attained or (minimum.recedes and self.looks_convex) else None
        is_zero = _is_zero(min(minimum.value, lowest), start, landscape.eps)
        lowest = minimum.value if minimum.attained else min(minimum.value, lowest)
        most_excess = self._rise_near(minimum, tolerance**0.5) if is_zero else tolerance**0.5 * abs(lowest)
        convex = isinstance(self.f, Objective) and self.f.family.is_builtin
        size, eps = max(minimum.size, abs(lowest)), max(eps, landscape.eps)
        goal = Goal(lowest, size, eps, tolerance, most_excess, has_minimum, convex)

        # Of many minima, the curvature matters only at one that the runs are heading for.
        left, whole_way = np.linalg.norm(np.array([end, landscape.start]) - minimum.point, axis=1)
        edge = None
        if self.looks_convex or left <= whole_way / 2:
            edge = self.local_threshold if minimum is first else self._edge_at(minimum)
        return Findings(goal, first.newton_losses, self.global_threshold, edge)

    def _rise_near(self, minimum: Minimum, share: float) -> float:
        """Of f, over this share of the way from the minimum to the start. For a quadratic it is share² of the whole."""
        point = minimum.point + share * (self.landscape.start - minimum.point)
        value = self.landscape.value(point) + (self.penalty.value(point) if self.penalty else 0)
        return value - minimum.value if minimum.attained and value > minimum.value else np.inf

    @cached_property
    def local_threshold(self) -> float | None:
        """2/λmax at the minimum. Near it, gradient descent is stable below this and only below."""
        return self._edge_at(self.minimum)

    def _edge_at(self, minimum: Minimum) -> float | None:
        has_edge = minimum.attained and not minimum.is_flat and self.penalty is None
        return _edge(self.landscape, minimum.point) if has_edge else None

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


def theory_of(loss: Loss, w0: PyTree, options: dict[str, Array], penalty: Penalty | None) -> Theory:
    """Of a plain function. A smooth penalty counts as part of it."""
    smooth, kinked = (penalty, None) if penalty is None or penalty.is_smooth else (None, penalty)
    sources = [frozenset([index]) for index in range(len(jax.tree.leaves(w0)))]
    has_layers = _has_layers(program_of(loss.on_all), sources)
    # One draw of a loss's noise has a minimum of its own, and a search on many rows would outlast their minibatches.
    is_futile = loss.takes_key or (loss.is_noisy and entries_made(loss.on_all) > _CHEAP_WORK)
    return Theory(Partial(_value, loss, options, smooth), w0, kinked, has_layers, is_futile)


def _value(loss: Loss, options: dict[str, Array], penalty: Penalty | None, w: PyTree) -> Array:
    return loss.whole(options, w)[0] + (0 if penalty is None else penalty.smooth(w))


def _has_layers(program: Jaxpr, sources: list[frozenset[int]]) -> bool:
    """Whether parameters multiply other parameters, as in a network or a factorisation and not in a quadratic form.

    `sources` says which arrays of parameters each of the last arguments depends on.
    """
    depends: dict[Any, frozenset[int]] = dict(zip(program.invars[::-1], sources[::-1], strict=False))
    for equation in program.eqns:
        operands = [frozenset() if isinstance(a, Literal) else depends.get(a, frozenset()) for a in equation.invars]
        name, union = equation.primitive.name, frozenset().union(*operands)
        if name in ("dot_general", "conv_general_dilated") and all(operands) and entries(equation.outvars) > 1:
            return True
        if name == "mul" and all(operands) and operands[0].isdisjoint(operands[1]):
            return True
        given = [union] * len(operands) if name in ("scan", "while") else operands  # a loop mixes what it carries
        if union and any(_has_layers(inner, given) for inner in jaxprs_in_params(equation.params)):
            return True
        depends.update(dict.fromkeys(equation.outvars, union))
    return False


def _is_zero(lowest: float, start: float, eps: float) -> bool:
    """Whether a value is only rounding, and so no scale for a run's excess. Terms that cancel may leave it below 0."""
    return -16 * eps * abs(start) <= lowest <= eps**1.5 * abs(start)


def _edge(landscape: Landscape, point: np.ndarray) -> float | None:
    largest = float(extreme_eigenvalues(landscape, point)[1])
    return 2 / largest if largest > 0 else None


def _ignores_gradient_size(rule: optax.GradientTransformation, w0: PyTree) -> bool:
    """Adam's step size is a distance, where gradient descent's is a distance per unit of gradient."""

    def travelled(slope: Array) -> Array:
        gradient = jax.tree.map(lambda leaf: jnp.full_like(leaf, slope), w0)
        params, state = started(rule, w0)
        for _ in range(2):  # a warm-up starts with no step at all
            moves, state = rule.update(gradient, state, params)
        return optax.tree.norm(moves)

    move = jitted(operator.call, traced(travelled, np.float32(0)))
    return float(move(np.float32(1000))) < 10 * float(move(np.float32(10)))
