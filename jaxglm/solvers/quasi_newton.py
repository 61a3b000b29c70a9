"""The cheapest curvature that makes progress: what `fit` steers by.

The Hessian only steers; the gradient over all rows decides the answer. So a large fit starts from the fit to a
sample of its rows, corrects that sample's Hessian by BFGS, and pays for an exact one when progress is slow or
the standard errors need it.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.design.passes import larger
from jaxglm.families import rows
from jaxglm.families.lookup import resolve
from jaxglm.objectives.hessians import Hessian, Inverse, restrict
from jaxglm.objectives.objective import Derivatives, Objective, Sizes, total_weight
from jaxglm.solvers.directions import promised_decrease, safe_direction
from jaxglm.solvers.iteration import Probe, State, run
from jaxglm.solvers.secants import Secants, secant_solve, with_secant
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import stopping_rule

_SECANTS = 30
# Below this many multiplications a Hessian costs less than the interpreter does, so every step has one.
_FREE_HESSIAN = 4e6
_DEAR_HESSIAN = 3  # in passes for the gradient
# Primes, so that a sample does not fall in step with data that repeat by hour, weekday or month.
_STRIDES = (251, 127, 61, 29, 17, 11, 5, 3)
_SAMPLE_ROWS_PER_COLUMN, _FEWEST_SAMPLED, _MOST_SAMPLED = 35, 3000, 200_000


class Memory(NamedTuple):
    """What the provider remembers from one probe to the next."""

    hessian: Hessian  # here, or at an earlier point, or on a sample
    inverse: Inverse | None  # of its free part, if that is positive definite
    order: rows.RowFunction | None  # how it was formed, if it is exact at this point
    secants: Secants  # changes of parameters and gradient since
    sizes: Sizes
    next_order: rows.RowFunction | None  # what the next probe should form


@dataclass(frozen=True)
class QuasiNewton:
    """A provider for an objective on NumPy parameters, which moves only the `free` ones."""

    f: Objective
    shape: tuple[int, ...]
    free: np.ndarray
    needs_information: bool  # whether the last probe should have an exact Hessian
    sample: Objective | None = None  # rows that are known to span all free columns
    tolerance: float | None = None  # relative to the residuals; by default, all that matters
    in_single: bool = False  # whether its Hessians only steer, so that float32 will do

    def __call__(self, params: np.ndarray, previous: Probe | None) -> Probe:
        order = previous.memory.next_order if previous else rows.observed
        return self.probe(params, self.derivatives(params, order), order, previous)

    def derivatives(self, params: np.ndarray, order: rows.RowFunction | None = rows.observed) -> Derivatives:
        return self.f.derivatives(params.reshape(self.shape), order, as_operator=True, in_single=self.in_single)

    def from_sample(self, fitted: State) -> Probe:
        """The first probe, at the solution for the sample and with the sample's Hessian."""
        assert self.sample is not None
        hessian = fitted.at.memory.hessian.scaled(total_weight(self.f) / total_weight(self.sample))
        return self.probe(fitted.params, self.derivatives(fitted.params, None)._replace(hessian=hessian), None, None)

    def steered_by(self, rough: Probe) -> Probe:
        """The first probe, from one whose Hessian is not exact."""
        derivatives = Derivatives(rough.value, rough.gradient, rough.memory.hessian, rough.memory.sizes)
        return self.probe(rough.params, derivatives, None, None, rough.memory.inverse)

    def opening(self, start: np.ndarray, derivatives: Derivatives | None = None) -> Probe | None:
        """The first probe, if its Hessian can be inverted with half its digits to spare."""
        derivatives = derivatives or self.derivatives(start)
        assert derivatives.hessian is not None
        inverse, diagonal = derivatives.hessian.inverse(self.free), derivatives.hessian.diagonal[self.free]
        if inverse is None or not (inverse.variances() * diagonal).max(initial=1) < (1e4 if self.in_single else 1e8):
            return None
        return self.probe(start, derivatives, rows.observed, None, inverse)

    def probe(
        self,
        params: np.ndarray,
        derivatives: Derivatives,
        order: rows.RowFunction | None,
        previous: Probe | None,
        inverse: Inverse | None = None,
    ) -> Probe:
        value, gradient, hessian, sizes = derivatives
        free = self.free
        secants: Secants = ()
        if hessian is not None:
            inverse = inverse or hessian.inverse(free)
        else:
            assert previous is not None
            hessian, inverse, _, secants, _, _ = previous.memory
            move, change = (params - previous.params)[free], (gradient - previous.gradient)[free]
            secants = with_secant(secants, move, change, _SECANTS)

        extent = abs(hessian.diagonal) @ params**2 + fixed_extent(self.f, sizes)
        direction = np.zeros(len(params))
        if inverse is None:
            direction[free] = safe_direction(restrict(hessian.matrix, free), gradient[free], sizes.loss + extent)
            decrement = promised_decrease(hessian.matrix, gradient, direction)
        else:
            direction[free] = -secant_solve(inverse.solve, secants, gradient[free])
            decrement = -(gradient @ direction)

        spread = residual_scale(sizes)
        accuracy = self._relative_tolerance(direction, decrement, spread, sizes, order)
        size = sizes.loss + fixed_extent(self.f, sizes)  # a row's terms can cancel, as in μ − y·η at y = e
        rule = stopping_rule(accuracy, spread, size, extent, is_exact=order is not None)
        # A convex problem's last step is safe with an old Hessian. Any other could be at a saddle.
        may_stop = order is not None or not (self.needs_information or not self.f.family.is_builtin)
        next_order = self._next_order(decrement, rule.tolerance, previous) if inverse else rows.observed
        is_solved = self.f.family.is_least_squares and order is not None  # one exact step solves a quadratic
        memory = Memory(hessian, inverse, order, secants, sizes, next_order)
        stopping = rule._replace(may_stop=may_stop, is_solved=is_solved)
        return Probe(params, value, gradient, direction, decrement, stopping, memory)

    def _relative_tolerance(
        self,
        direction: np.ndarray,
        decrement: float,
        spread: float,
        sizes: Sizes,
        order: rows.RowFunction | None,
    ) -> float:
        """The squared change of the predictors, relative to the residuals, that the last step may make."""
        if self.tolerance is not None:
            return self.tolerance
        if self.sample is None or not 0 < decrement < 1e-5 * spread:
            return 1e-16
        # Passes are dear, and the sample shows how far the step moves the row that it moves most. An exact
        # last step squares that distance; any other shrinks it by a factor.
        step = direction.reshape(self.shape)
        peak = self.sample.design.reduce(largest_move, w=step, combine=larger, width=step[0].size)
        squared = rows.information(self.f.family) is rows.observed and (order is not None or self.needs_information)
        return max(1e-16, (1e-9 if squared else 1e-11) * decrement / (peak**2 * sizes.curvature + decrement))

    def _next_order(self, decrement: float, tolerance: float, previous: Probe | None) -> rows.RowFunction | None:
        # With levels as codes a Hessian costs less than a second pass, and rare levels need Newton's own steps.
        cheap = self.f.design.gram_cost < 1 and len(self.free) ** 2 < self.f.design.shape[0] and len(self.shape) == 1
        if has_free_hessian(self.f, len(self.free)) or (cheap and self.sample is None):
            return rows.observed
        if self.tolerance is not None and self.f.design.compiles_each_shape:
            return rows.observed  # a sample is not worth a second compilation
        last = rows.information(self.f.family) if self.needs_information else None
        if decrement <= tolerance:
            return last or rows.observed
        if previous is None:
            return None
        rate = decrement / previous.decrement
        passes_left = math.log(tolerance / decrement) / math.log(rate) if 0 < rate < 1 and tolerance > 0 else 1e9
        if passes_left <= 1:
            return last
        # An exact Hessian should save more passes than it costs. Newton still takes a few itself.
        cost = self.f.design.gram_cost * (self.shape[1] if len(self.shape) > 1 else 1)
        return rows.observed if passes_left > 6 + 3 * cost else None


def has_free_hessian(f: Objective, n_parameters: int) -> bool:
    return f.design.shape[0] * n_parameters**2 < _FREE_HESSIAN


def is_small_fit(f: Objective, n_parameters: int) -> bool:
    """Whether the interpreter takes most of each step, so that a sample saves nothing."""
    return f.design.is_small and has_free_hessian(f, n_parameters)


def largest_move(block: Design, *, w: Array) -> Array:
    return abs(block.dot(w)).max(initial=0)


def residual_scale(sizes: Sizes) -> float:
    """The decrement of a step that moves every predictor by one typical residual."""
    return min(sizes.slope**2 / sizes.curvature, 4 * sizes.loss) if sizes.curvature > 0 else sizes.loss


def fixed_extent(f: Objective, sizes: Sizes) -> float:
    """Where the predictor is an exponent, it is rounded as if it were at least 1."""
    return 0.0 if f.family.link in (None, "identity", "inverse", "inverse_squared") else sizes.curvature


def _stride(f: Objective) -> int | None:
    n, p = f.design.shape
    wanted = max(_FEWEST_SAMPLED, _SAMPLE_ROWS_PER_COLUMN * p, min(n // 17, _MOST_SAMPLED))
    return next((stride for stride in _STRIDES if n // stride >= wanted), None)


def sample_of(f: Objective) -> Objective | None:
    """Evenly spaced rows of a summed objective, if it has enough for a sample to pay."""
    if (stride := _stride(f)) is None:
        return None
    sample = f.take_rows(slice(None, None, stride))
    return replace(sample, l2=f.l2 * total_weight(sample) / total_weight(f))


def warm_start(provider: QuasiNewton, start: np.ndarray) -> tuple[QuasiNewton, Probe] | None:
    """A provider and its first probe, for less than an exact Hessian costs: from a sample, or else in float32.

    A result proves that the free columns are independent.
    """
    f = provider.f
    if is_small_fit(f, len(start)):
        return None
    is_wide = f.design.gram_cost > _DEAR_HESSIAN and not (
        f.design.compiles_each_shape or has_free_hessian(f, len(start))
    )
    sample = sample_of(f)
    if sample is None or total_weight(sample) == 0:
        first = replace(provider, in_single=True).opening(start) if is_wide else None
        return None if first is None else (provider, provider.steered_by(first))
    # The sample's own error is about columns/rows in this measure, so solving it more exactly is wasted.
    tolerance = 0.05 * len(start) / sample.design.shape[0]
    rough = QuasiNewton(sample, provider.shape, provider.free, True, None, tolerance, in_single=is_wide)
    fitted = _fitted(rough, start)
    if fitted is None and is_wide:
        fitted = _fitted(replace(rough, in_single=False), start)
    if fitted is None or fitted.status != Status.CONVERGED or fitted.at.memory.inverse is None:
        return None
    provider = replace(provider, sample=sample)
    first = provider.from_sample(fitted)
    # The sample may have missed an outlier for which its solution is far worse than the start.
    return (provider, first) if first.decrement <= residual_scale(first.memory.sizes) else None


def _fitted(rough: QuasiNewton, start: np.ndarray) -> State | None:
    """The fit to a sample, unless its columns seem dependent."""
    opening = None if rough.f.design.compiles_each_shape or _stride(rough.f) is None else warm_start(rough, start)
    if opening is None and (first := rough.opening(start)):
        opening = rough, first
    return None if opening is None else run(*opening, max_steps=25)


def regression_start(provider: QuasiNewton, start: np.ndarray) -> np.ndarray:
    """For large counts, the regression of their logarithms. From the null model, Newton's steps overshoot those."""
    f = provider.f
    is_poisson = f.family.canonical and f.family.link == "log"
    if not is_poisson or f.design.compiles_each_shape or has_free_hessian(f, len(start)):
        return start
    is_null = f.intercept and not start[1:].any() and not f.has_ridge
    if not is_null or np.average(f.y, weights=f.weights) < 1:
        return start
    means = f.y + 0.5
    working, weights = np.log(means) - 0.5 / means, means if f.weights is None else means * f.weights
    squares = replace(provider, f=replace(f, y=working, weights=weights, family=resolve("gaussian")))
    first = squares.opening(0 * start)
    return start if first is None else first.direction
