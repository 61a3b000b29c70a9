"""How each run of a sweep ended, judged from the second half of its records."""

from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

from jaxglm.arrays import PyTree

OUTCOMES = CONVERGED, SLOW, OSCILLATING, STUCK, DIVERGED = "converged", "slow", "oscillating", "stuck", "diverged"
SLOPE, LOSS, FIRST_METRIC = range(3)  # the columns of a log


class Trace(NamedTuple):
    """What happened in some runs, as NumPy arrays with the runs first."""

    log: np.ndarray  # (runs, records, columns)
    params: PyTree

    @classmethod
    def blank(cls, runs: int, records: int, metrics: int, w0: PyTree) -> "Trace":
        params = jax.tree.map(lambda leaf: np.empty((runs, *leaf.shape), leaf.dtype), w0)
        return cls(np.empty((runs, records, FIRST_METRIC + metrics)), params)

    @property
    def losses(self) -> np.ndarray:
        return self.log[..., LOSS]

    @property
    def slopes(self) -> np.ndarray:
        """The largest change that a step since the last record promised, to first order."""
        return self.log[..., SLOPE]

    def take(self, runs: int | slice) -> "Trace":
        return Trace(self.log[runs], jax.tree.map(lambda leaf: leaf[runs], self.params))


class Goal(NamedTuple):
    """Where the runs are meant to arrive, in the units of the loss."""

    lowest: float  # the best value known
    size: float  # of the terms that were summed for it
    eps: float  # the relative rounding of the loss
    tolerance: float
    most_excess: float  # a run further above the lowest value has not arrived, however far away it started
    has_minimum: bool | None = None  # True if `lowest` is one, False if there is none, None if that is not known
    convex: bool = False

    def noise(self, start: np.ndarray) -> np.ndarray:
        """A difference this small may be rounding."""
        return 16 * self.eps * (self.size + self.eps * abs(start)) + np.finfo(np.float64).tiny

    def allowed(self, start: np.ndarray) -> np.ndarray:
        """This far above the lowest value is close enough."""
        return np.clip(self.tolerance * (start - self.lowest), 0, self.most_excess) + self.noise(start)


def steps_to_judge(steps: int, noisy: bool) -> np.ndarray:
    """The fewest records for a verdict: the quarters, and without noise the last steps, which show a swing."""
    quarters = steps * np.arange(5) // 4
    return quarters if noisy else np.union1d(quarters, np.arange(max(steps - 3, 0), steps))


def ran_away(trace: Trace, steps: np.ndarray) -> np.ndarray:
    """The runs that overflowed, or whose steps grow without end, uphill or down into a bottomless pit."""
    start, final = trace.losses[:, 0], trace.losses[:, -1]
    second, third, last = _largest_by_quarter(trace.slopes, steps, after_mark=True)
    exploding = (last > 16 * third) & (third > 16 * second) & (second > 0)
    overflowed = ~np.isfinite(trace.losses + trace.slopes).all(axis=1)
    return overflowed | (exploding & ((final > start) | (final < -100 * abs(start))))


def classify(trace: Trace, steps: np.ndarray, goal: Goal, noisy: bool) -> np.ndarray:
    losses, (quarter, half, three_quarters, _) = trace.losses, _marks(steps)
    start, final, late = losses[:, 0], losses[:, -1], losses[:, half:]
    allowed, gap, first_gap = goal.allowed(start), final - goal.lowest, start - goal.lowest
    noise = goal.noise(start) + np.minimum(goal.eps * abs(start), allowed) + 16 * goal.eps * abs(final)
    highest = _largest_by_quarter(losses, steps)
    slopes = _largest_by_quarter(trace.slopes, steps, after_mark=True)
    changes, swing, last_slope = np.diff(late, axis=1), np.ptp(late, axis=1), slopes[-1]
    rises = (changes > noise[:, None]).any(axis=1)
    worse = final > start + allowed + noise

    if noisy:  # every run jitters; what matters is whether the loss still falls beneath the jitter
        restless = rises & (highest[-1] >= losses[:, quarter : half + 1].min(axis=1))
    else:
        # Momentum overshoots on its way to the minimum. That is stable if the swings die down. At a network's edge of
        # stability they only shrink with the loss.
        fading = 0.8 if goal.has_minimum else 0.4
        damped = ((slopes[1:] < fading * slopes[:-1]) & (highest[1:] < highest[:-1])).all(axis=0)
        # A run can hop for ever between two points of equal loss, though each step promises a fall.
        hopping = (last_slope >= 0.998 * slopes[-2]) & (last_slope > 16 * np.maximum(noise, swing))
        restless = (rises & (worse | ~damped)) | hopping

    # What is left to gain if the falls go on shrinking as they did from the third quarter to the last.
    earlier, later = losses[:, half] - losses[:, three_quarters], losses[:, three_quarters] - final
    left = np.select([later <= noise, later < earlier], [0, later**2 / (earlier - later)], np.inf)
    # A step too small to show in the loss is not rest.
    unmoved = (np.ptp(losses, axis=1) <= 4 * swing + noise) & (last_slope > 0)

    close = late - goal.lowest <= allowed[:, None]
    converged = (close.all(axis=1) & (last_slope <= 16 * allowed)) | (close[:, -1] & ~restless)
    if not goal.has_minimum:  # the best run is no yardstick for itself, unless it has come to rest
        converged &= (left <= allowed) & ~unmoved & (goal.has_minimum is None)

    if noisy:  # any nearer than this, the noise itself may be what holds a run up
        stuck = (swing <= 0.2 * gap) & (restless | (left <= 0.01 * gap)) & (gap > 0.05 * first_gap)
    else:
        stuck = np.max([swing, last_slope, left], axis=0) <= np.where(restless, 1e-2, 1e-3) * gap
    stuck &= ~unmoved & ~close[:, -1]
    if goal.convex:  # there is no other valley, so a run is stuck only if its steps have vanished
        stuck &= last_slope == 0

    # Far worse off than at the start, and not even swinging, a run was thrown far out.
    stranded = (stuck | ~restless) & (gap > 2 * first_gap)
    climbing = (changes > 0).all(axis=1) & ~stuck & (not noisy)
    diverged = ran_away(trace, steps) | (worse & (stranded | climbing))
    return np.select([diverged, converged, stuck, restless], [DIVERGED, CONVERGED, STUCK, OSCILLATING], SLOW)


def steps_to_converge(trace: Trace, steps: np.ndarray, goal: Goal, outcomes: np.ndarray) -> np.ndarray:
    """When each converged run came within the tolerance for good; infinity for the others.

    Between two records the excess loss is taken to fall geometrically, so the result is fractional.
    """
    arrival, start = np.where(outcomes == CONVERGED, 0, np.inf), trace.losses[:, :1]
    excess = np.maximum(trace.losses - goal.lowest, goal.noise(start)) / goal.allowed(start)
    for run in np.flatnonzero((arrival == 0) & (excess > 1).any(axis=1)):
        last = np.flatnonzero(excess[run] > 1)[-1]
        arrival[run] = np.interp(0, -np.log(excess[run, last : last + 2]), steps[last : last + 2])
    return arrival


def _marks(steps: np.ndarray) -> np.ndarray:
    """The records at which the four quarters end."""
    return np.searchsorted(steps, steps[-1] * np.arange(1, 5) // 4)


def _largest_by_quarter(records: np.ndarray, steps: np.ndarray, after_mark: bool = False) -> np.ndarray:
    """In the second, the third and the last."""
    quarters = [slice(min(first + after_mark, last), last + 1) for first, last in pairwise(_marks(steps))]
    return np.array([records[:, quarter].max(axis=1) for quarter in quarters])
