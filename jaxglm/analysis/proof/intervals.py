"""Interval arithmetic on NumPy arrays. Bounds are rounded outwards, but never across zero, so signs stay exact."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxglm.arrays import Array

EPS, _TINY, _HUGE = np.finfo(float).eps, np.finfo(float).tiny, np.finfo(float).max


@dataclass(frozen=True, slots=True)
class Interval:
    """Finite numbers from `low` to `high`. An infinite bound is no bound."""

    low: Array
    high: Array

    @property
    def ends(self) -> tuple[Array, Array]:
        return self.low, self.high

    def __getitem__(self, index: Array) -> "Interval":
        return Interval(self.low[index], self.high[index])

    @property
    def width(self) -> Array:
        return self.high - self.low

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.low, -self.high), 0.0), np.maximum(-self.low, self.high))

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(_sum_below(self.low, other.low), -_sum_below(-self.high, -other.high))

    def __mul__(self, other: "Interval") -> "Interval":
        return Interval(_product_below(self, other), -_product_below(-self, other))

    def __pow__(self, exponent: float) -> "Interval":
        base = abs(self) if exponent % 2 == 0 else self
        if exponent % 1 or exponent % 2 == 0:  # adding 0 turns −0 into 0
            positive = Interval(np.maximum(base.low, 0) + 0.0, np.maximum(base.high, 0) + 0.0)
            return positive.monotone(lambda x: x**exponent, exact=(0, 1))
        has_pole = (exponent < 0) & (base.low <= 0) & (base.high >= 0)
        return either(has_pole, WHOLE, base.monotone(lambda x: np.power(x, exponent), exact=(0, 1)))

    def monotone(self, function: Callable[[Array], Array], exact: tuple[int, ...] = (), ulps: int = 2) -> "Interval":
        """The image under a function that errs by at most `ulps`, and not at all at the `exact` arguments."""
        ends = np.array(np.broadcast_arrays(*self.ends), float)
        values = function(ends)
        error = ulps * EPS * np.minimum(abs(values), _HUGE) + _TINY
        slack = np.where(sum(ends == point for point in exact), 0, error)
        smaller, larger = np.clip(abs(values) - slack, 0, _HUGE), abs(values) + slack
        bounds = np.copysign([smaller, larger], values)  # `fmax` and `fmin` then turn NaN into no bound
        return Interval(np.fmax(bounds.min(axis=(0, 1)), -np.inf), np.fmin(bounds.max(axis=(0, 1)), np.inf))

    def sine(self) -> "Interval":
        centre = np.sin(self.low / 2 + self.high / 2)
        reach = self.width / 2 + 4 * EPS * (1 + abs(self).high)
        return Interval(np.fmax(centre - reach, -1), np.fmin(centre + reach, 1))

    def total(self, axes: tuple[int, ...]) -> "Interval":
        slack = EPS * np.prod([self.low.shape[axis] for axis in axes])

        def part(clip: np.ufunc) -> Interval:  # within one sign nothing cancels
            sums = Interval(*(clip(end, 0).sum(axes, keepdims=True) for end in self.ends))
            return sums * Interval(1 - slack, 1 + slack)

        return part(np.maximum) + part(np.minimum)


ZERO, ONE, WHOLE = Interval(0.0, 0.0), Interval(1.0, 1.0), Interval(-np.inf, np.inf)


def either(condition: Array, a: Interval, b: Interval) -> Interval:
    return Interval(np.where(condition, a.low, b.low), np.where(condition, a.high, b.high))


def _sum_below(a: Array, b: Array) -> Array:
    total = a + b
    lost = (a - (total - (total - a))) + (b - (total - a))  # exactly, by Knuth's two-sum
    return np.fmax(np.where(lost >= 0, total, np.nextafter(total, -np.inf)), -np.inf)


def _product_below(a: Interval, b: Interval) -> Array:
    # Only 0·∞ is NaN, and `fmin` passes over it.
    least = np.fmin(np.fmin(a.low * b.low, a.low * b.high), np.fmin(a.high * b.low, a.high * b.high))
    exact = ((a.low == a.high) & (abs(a.low) == 1)) | ((b.low == b.high) & (abs(b.low) == 1))
    least = np.where(exact, least, np.nextafter(least, -np.inf))
    may_be_negative = ((a.low < 0) & (b.high > 0)) | ((a.high > 0) & (b.low < 0))
    return np.fmax(least, np.where(may_be_negative, -np.inf, 0.0))
