"""Many runs of one optimizer, in lockstep. Every array of the batch has the runs on its one leading axis."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.analysis.minima import Minimum
from jaxglm.analysis.passes import ObjectiveLandscape
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.errors import InputError
from jaxglm.objectives import Objective
from jaxglm.solvers.descent import Optimizer, descent_step, remaining_decrease
from jaxglm.solvers.functions import Function

# Entries to compute before Python gets a turn, to show progress and notice Ctrl-C: a fraction of a second.
_ENTRIES_PER_CALL = 2**25
# A loss costs more than a step, so the recorded ones get only this many entries in all.
_RECORDED_ENTRIES = 2**24


class Run(NamedTuple):
    step_size: Array
    params: PyTree
    rule_state: PyTree
    move: Array  # the last step, flat
    turned_back: Array  # whether it opposed the step before it


class Trace(NamedTuple):
    """What happened in a batch of runs, as NumPy arrays."""

    steps: np.ndarray  # (records,): after how many steps each loss was recorded
    losses: np.ndarray  # (runs, records)
    strides: np.ndarray  # (runs, records): the longest step since the record before
    turned_back: np.ndarray  # (runs,)
    params: PyTree


# The runs after some more steps, then their losses and step lengths as (runs, those steps).
Stretches = Iterator[tuple[Run, Array, Array]]


def run_all(
    landscape: Landscape,
    minimum: Minimum,
    optimizer: Optimizer,
    step_sizes: np.ndarray,
    steps: int,
    samples: Iterator[np.ndarray] | None,
    advance: Callable[[float], None],
) -> Trace:
    """Take `steps` steps at each step size, on all rows or on each of the `samples` of rows in turn."""
    runs = _start(optimizer, landscape.w0, step_sizes.astype(landscape.dtype))
    f, width = _compiled_form(landscape, minimum, optimizer, samples is not None)
    work = width * len(step_sizes)
    recorded = _recorded_steps(steps, work)
    wanted = np.isin(np.arange(1, steps + 1), recorded)
    if f is None:
        assert isinstance(landscape, ObjectiveLandscape)
        stretches = _by_passes(landscape, optimizer, runs, wanted, samples)
    else:
        stretches = _compiled(f, optimizer, runs, wanted, work, max(1, landscape.batch * landscape.width // width))
    losses, strides = np.zeros((2, len(recorded), len(step_sizes)))
    losses[0], done = landscape.values(landscape.start[None]), 0
    for runs, values, lengths in stretches:  # noqa: B007  (the last runs are the result)
        taken = done + 1 + np.arange(values.shape[1])
        records, kept = np.searchsorted(recorded, taken), wanted[taken - 1]
        losses[records[kept]] = values.T[kept]
        np.maximum.at(strides, records, lengths.T)
        done += len(taken)
        advance(len(taken))
    return Trace(recorded, losses.T, strides.T, *jax.device_get((runs.turned_back, runs.params)))


def minibatches(n: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Row numbers, shuffled anew for each epoch. The rows that do not fill a batch sit that epoch out."""
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.permutation(n)[: n - n % size].reshape(-1, size)


def searches_lines(optimizer: Optimizer, w0: PyTree) -> bool:
    """Whether the optimizer cannot do with the gradient alone, and asks for values of f."""
    rule = optimizer(1.0)
    try:
        jax.eval_shape(lambda w: rule.update(w, rule.init(w), w), w0)
    except TypeError:
        return True
    return False


def left_to_gain(landscape: Landscape, params: PyTree) -> np.ndarray:
    """For each run, an estimate of how far f could still fall near its last point."""
    each = partial(remaining_decrease, landscape.scalar)
    return np.asarray(jax.jit(lambda params: _over_runs(each, params, landscape.batch))(params), np.float64)


def _recorded_steps(steps: int, work: int) -> np.ndarray:
    """Every step if that is cheap. Otherwise enough for a logarithmic axis, each eighth, and the last few."""
    count = min(max(_RECORDED_ENTRIES // work, 12), 2000)
    if steps <= count:
        return np.arange(steps + 1)
    spread = np.geomspace(1, steps, count).round().astype(int)
    return np.unique(np.r_[spread, steps * np.arange(9) // 8, steps - 3 : steps])


def _compiled_form(
    landscape: Landscape, minimum: Minimum, optimizer: Optimizer, sampled: bool
) -> tuple[Function | None, int]:
    """f as an argument for `jit`, or None if passes over the data serve better; and the entries in one evaluation."""
    f, needs_values = landscape.f, searches_lines(optimizer, landscape.w0)
    if sampled and needs_values:
        raise InputError("This optimizer needs exact values of f, which a minibatch cannot give. Remove batch_size=.")
    if not isinstance(f, Objective):
        return Partial(landscape.scalar), landscape.width
    if f.family.is_least_squares and landscape.size <= min(MOST_DENSE, f.design.shape[0]) and not sampled:
        # Expanded about the minimum, so that nothing cancels where the runs end up.
        return Partial(_quadratic, minimum.point, *landscape.derivatives(minimum.point)[:3]), landscape.size
    if needs_values or not isinstance(landscape, ObjectiveLandscape):
        return f.on_device(), landscape.width
    return None, landscape.width


def _quadratic(centre: Array, value: Array, gradient: Array, hessian: Array, w: Array) -> Array:
    return value + matmul(w - centre, gradient + matmul(hessian, w - centre) / 2)


def _over_runs(function: Callable[[PyTree], PyTree], runs: PyTree, most: int | None = None) -> PyTree:
    """`vmap` over the batch, at `most` runs at a time. Nothing else maps over the runs."""
    if most is None or len(jax.tree.leaves(runs)[0]) <= most:
        return jax.vmap(function)(runs)
    return jax.lax.map(function, runs, batch_size=most)


@jax.jit
def _start(optimizer: Optimizer, w0: PyTree, step_sizes: Array) -> Run:
    def start(step_size: Array) -> Run:
        return Run(step_size, w0, optimizer(step_size).init(w0), 0 * ravel_pytree(w0)[0], jnp.asarray(False))

    return _over_runs(start, step_sizes)


def _step(f: Function, optimizer: Optimizer, run: Run) -> tuple[Run, Array]:
    params, rule_state, _ = descent_step(f, optimizer(run.step_size), run.params, run.rule_state)
    move = ravel_pytree(params)[0] - ravel_pytree(run.params)[0]
    return Run(run.step_size, params, rule_state, move, matmul(move, run.move) < 0), abs(move).max()


def _compiled(f: Function, optimizer: Optimizer, runs: Run, wanted: np.ndarray, work: int, most: int) -> Stretches:
    size = min(max(_ENTRIES_PER_CALL // work, 1), 256)
    for first in range(0, len(wanted), size):
        count = len(wanted[first : first + size])
        runs, *records = _take_steps(f, optimizer, runs, np.resize(wanted[first:], size), count, most)
        values, lengths = (np.asarray(record, np.float64)[:, :count] for record in records)
        yield runs, values, lengths


@partial(jax.jit, static_argnums=5)
def _take_steps(f: Function, optimizer: Optimizer, runs: Run, wanted: Array, count: Array, most: int) -> PyTree:
    def one_run(run: Run) -> PyTree:
        def advance(index: Array, carry: PyTree) -> PyTree:
            run, length = _step(f, optimizer, carry[0])
            value = jax.lax.cond(wanted[index], lambda: f(run.params).astype(length.dtype), lambda: 0 * length)
            return run, carry[1].at[index].set(value), carry[2].at[index].set(length)

        empty = jnp.zeros(len(wanted), run.move.dtype)
        return jax.lax.fori_loop(0, count, advance, (run, empty, empty))

    return _over_runs(one_run, runs, most)


def _by_passes(
    landscape: ObjectiveLandscape,
    optimizer: Optimizer,
    runs: Run,
    wanted: np.ndarray,
    samples: Iterator[np.ndarray] | None,
) -> Stretches:
    points = landscape.flatten(runs.params)
    for record, sample in zip(wanted, samples or itertools.repeat(None), strict=False):
        runs, lengths = _follow(optimizer, runs, landscape.gradients(points, sample))
        points = landscape.flatten(runs.params)
        values = landscape.values(points) if record else np.zeros(len(points))
        yield runs, values[:, None], np.asarray(lengths)[:, None]


@jax.jit
def _follow(optimizer: Optimizer, runs: Run, gradients: Array) -> tuple[Run, Array]:
    """A step on a known gradient g is a step on the linear function g·w."""
    return _over_runs(lambda pair: _step(lambda w: matmul(pair[1], w.ravel()), optimizer, pair[0]), (runs, gradients))
