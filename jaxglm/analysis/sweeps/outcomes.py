"""How each run of a sweep ended, judged from the second half of its trace."""

from typing import NamedTuple

import numpy as np
from jax.tree import leaves

from jaxglm.analysis.sweeps.runs import Trace

CONVERGED, SLOW, OSCILLATING, DIVERGED = "converged", "slow", "oscillating", "diverged"


class Goal(NamedTuple):
    """Where the runs are meant to arrive, in the units of the loss."""

    floor: np.ndarray  # (runs, 1): the minimum that each is heading for
    allowed: float  # this far above it is close enough
    noise: float  # a change this small may be rounding
    eps: float  # the relative rounding of the loss and the parameters
    attained: bool  # whether f has a minimum at all, as far as is known


def classify(trace: Trace, goal: Goal, sampled: bool) -> np.ndarray:
    losses = trace.losses
    marks = np.searchsorted(trace.steps, trace.steps[-1] * np.arange(1, 5) // 4)
    quarters = [slice(marks[i], marks[i + 1] + 1) for i in range(3)]  # the second, third and last
    worst = [losses[:, quarter].max(axis=1) for quarter in quarters]
    stride = [trace.strides[:, min(q.start + 1, q.stop - 1) : q.stop].max(axis=1) for q in quarters]
    late = losses[:, marks[1] :]
    changes, noise = np.diff(late, axis=1), goal.noise + 16 * goal.eps * abs(late[:, 1:])

    # Momentum overshoots on its way to the minimum. That is stable if the swings die down.
    damped = (stride[2] < 0.9 * stride[1]) & (stride[1] < 0.9 * stride[0])
    damped &= (worst[2] < worst[1]) & (worst[1] < worst[0])
    # Jitter, and wild swings above the starting loss, can shrink by chance.
    worse = losses[:, -1] > losses[:, 0] + goal.allowed
    damped &= ~worse & (not sampled)
    # A run can hop between two points of equal loss for ever. Between two neighbouring floats, that is rest.
    extent = np.max([abs(leaf).reshape(len(leaf), -1).max(axis=1, initial=0) for leaf in leaves(trace.params)], axis=0)
    hopping = trace.turned_back & (stride[2] >= 0.999 * stride[1]) & (stride[2] > 256 * goal.eps * extent)
    restless = ((changes > noise).any(axis=1) & ~damped) | hopping
    if sampled:  # every minibatch run jitters; what matters is whether the loss still falls beneath the jitter
        restless &= worst[2] >= losses[:, quarters[0]].min(axis=1)

    close = abs(late - goal.floor) <= goal.allowed
    converged = close.all(axis=1) | (close[:, -1] & ~restless)

    exploding = (stride[2] > 4 * stride[1]) & (stride[1] > 4 * stride[0]) & (stride[0] > 0)
    climbing = (changes > 0).all(axis=1)
    # A run that is worse off than at the start and not even swinging was thrown far out.
    diverged = worse & (exploding | climbing | ~restless) | (exploding & (not goal.attained))
    diverged |= ~np.isfinite(losses + trace.strides).all(axis=1)
    return np.select([diverged, converged, restless], [DIVERGED, CONVERGED, OSCILLATING], SLOW)


def steps_to_converge(trace: Trace, goal: Goal, outcomes: np.ndarray) -> np.ndarray:
    """When each converged run came within the tolerance for good; infinity for the others.

    Between two records the excess loss is taken to fall geometrically, so the result is fractional.
    """
    steps = np.where(outcomes == CONVERGED, 0, np.inf)
    excess = np.maximum(abs(trace.losses - goal.floor), goal.noise) / goal.allowed
    for run in np.flatnonzero((steps == 0) & (excess > 1).any(axis=1)):
        last = np.flatnonzero(excess[run] > 1)[-1]
        steps[run] = np.interp(0, -np.log(excess[run, last : last + 2]), trace.steps[last : last + 2])
    return steps


def best_run(trace: Trace, outcomes: np.ndarray, arrival: np.ndarray, sampled: bool) -> int | None:
    """The first to converge; or else the lowest at the end, and a stable one if there is any."""
    if (outcomes == CONVERGED).any():
        return int(np.lexsort((trace.losses[:, -1], arrival))[0])
    eligible = outcomes == SLOW if (outcomes == SLOW).any() and not sampled else outcomes != DIVERGED
    # The last loss of an oscillating run is luck, so it is judged by the worst of its last few.
    level = np.where(outcomes == SLOW, trace.losses[:, -1], trace.losses[:, -4:].max(axis=1))
    return int(np.where(eligible, level, np.inf).argmin()) if eligible.any() else None
