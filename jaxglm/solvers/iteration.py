"""Newton's iteration: a line search and a stopping rule around a direction that a provider supplies.

`init` and `step` are pure. `run` drives them on JAX arrays in `lax.while_loop`, or on NumPy arrays in a Python loop.
Each evaluates the data once; a trial that the line search rejects is just another step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxglm.arrays import Array, branch, choose, loop, matmul, namespace
from jaxglm.solvers.solution import Status
from jaxglm.solvers.stopping import Stopping


class Probe(NamedTuple):
    """What a provider finds at one point."""

    params: Array  # flat
    value: Array
    gradient: Array
    direction: Array
    decrement: Array  # −gradient·direction: twice the decrease that the direction promises
    stopping: Stopping
    memory: Any = None  # the provider's own


# (point, the last accepted probe or None) -> probe
Provider: TypeAlias = Callable[[Array, Probe | None], Probe]


class State(NamedTuple):
    at: Probe
    length: Array  # of the next trial, as a fraction of the direction
    rejections: Array  # in a row
    receding: Array  # steps in a row that look like a minimum at infinity
    steps: Array
    status: Array  # MAX_STEPS while it runs
    log: Any = None  # what `run` was asked to record

    @property
    def params(self) -> Array:
        """The best point known. After convergence, the last direction squares the error for free."""
        at = self.at
        return choose(self.status == _CONVERGED, at.params + at.direction, at.params)


_CONVERGED, _RUNNING, _STALLED, _NON_FINITE = map(int, list(Status)[:4])
# A step must gain this much of what it promised. The usual 1e-4 accepts a leap over a valley onto a plateau.
ARMIJO = 0.1


def init(at: Probe) -> State:
    status = choose(_is_finite(at), choose(at.stopping.is_met(at.decrement), _CONVERGED, _RUNNING), _NON_FINITE)
    whole_step = at.value**0  # 1, in the value's precision
    return State(at, whole_step, 0, 0, 0, status)


def step(provider: Provider, state: State) -> State:
    at = state.at
    trial = provider(at.params + state.length * at.direction, at)
    # The part of a promise that rests on negative curvature shrinks with the square of the length.
    slope = namespace(at.value).minimum(abs(matmul(at.gradient, at.direction)), at.decrement)
    promised = state.length * (slope + state.length * (at.decrement - slope))
    noise, has_value = at.stopping.noise, at.stopping.has_value
    lower = has_value & (trial.value <= at.value - ARMIJO * promised)
    # Where rounding hides the decrease, the slope still shows whether the step overshot.
    too_small = (promised <= noise) & (at.decrement - slope <= noise)
    hidden = choose(has_value, too_small & (trial.value <= at.value + noise), True)
    overshot = matmul(trial.gradient, at.direction) > 0.8 * at.decrement
    accepted = _is_finite(trial) & (lower | (hidden & namespace(overshot).logical_not(overshot)))
    return branch(accepted, lambda: _accept(state, trial), lambda: _reject(state, trial))


def is_running(state: State, max_steps: Array) -> Array:
    return (state.status == _RUNNING) & (state.steps < max_steps)


def run(
    provider: Provider,
    first: Probe,
    max_steps: Array,
    *,
    until: Callable[[State], Array] | None = None,
    record: Callable[[State], Any] | None = None,
    log: Any = None,
) -> State:
    """Step from the provider's first probe until the iteration ends, or `until(state)` holds.

    `record(state)` gives the new `state.log`, which starts as `log`, for the first state and after each step.
    """
    xp = namespace(first.value)

    def recorded(state: State, log: Any) -> State:
        return state if record is None else state._replace(log=record(state._replace(log=log)))

    def goes_on(state: State) -> Array:
        running = is_running(state, max_steps)
        return running if until is None else running & xp.logical_not(until(state))

    def advance(state: State) -> State:
        return recorded(step(provider, state), state.log)

    return loop(goes_on, advance, recorded(init(first), log), traced=xp is not np)


def _accept(state: State, trial: Probe) -> State:
    at = state.at
    ratio = trial.decrement / at.decrement
    # Towards an asymptote the decrement falls by a steady factor near 1/e while the steps do not shrink.
    steady = matmul(trial.direction, at.direction) > 0.85 * matmul(at.direction, at.direction)
    receding = choose(steady & (ratio > 0.15) & (ratio < 0.6), state.receding + 1, 0)
    at_infinity = (receding >= 5) & (trial.decrement <= 1000 * trial.stopping.acceptable) & trial.stopping.may_stop
    converged = trial.stopping.is_met(trial.decrement, stalled=ratio > 0.9)
    status = choose(at_infinity, _STALLED, choose(converged, _CONVERGED, _RUNNING))
    # After a shortened step, the next may promise only four times as much.
    trusted = 4 * state.length / ratio
    length = choose((state.length < 1) & (trusted < 1), trusted, 1.0)
    return State(trial, length, 0, receding, state.steps + 1, status)


def _reject(state: State, trial: Probe) -> State:
    at, rejections = state.at, state.rejections + 1
    at_floor = at.stopping.is_met(at.decrement, stalled=rejections >= 2)
    status = choose(at_floor, _CONVERGED, choose((trial.params == at.params).all(), _STALLED, _RUNNING))
    # Ever larger cuts, because a nearly flat Hessian can overshoot by hundreds of orders of magnitude.
    return State(at, state.length * 0.5**rejections, rejections, state.receding, state.steps + 1, status)


def _is_finite(probe: Probe) -> Array:
    return namespace(probe.value).isfinite(probe.value + probe.decrement)
