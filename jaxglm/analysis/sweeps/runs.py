"""Take the steps of every run, a group at a time, and record what happens."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxglm.analysis.landscape import check_first_values
from jaxglm.analysis.sweeps.costs import grouped
from jaxglm.analysis.sweeps.outcomes import FIRST_METRIC, LOSS, SLOPE, Trace
from jaxglm.analysis.sweeps.plans import Course, Plan, scalars_of
from jaxglm.arrays import Array, PyTree
from jaxglm.design.devices import block_entries
from jaxglm.design.placement import Lane, lanes_for, loop_options, placed
from jaxglm.design.threads import in_parallel
from jaxglm.solvers.gradient_descent import Descent
from jaxglm.solvers.losses import Loss
from jaxglm.solvers.optimizers import Run, value_dtype
from jaxglm.tracing import Traced, jitted

_STRETCH = 0.03  # seconds that a call of compiled steps aims at
_TURN = 0.25  # seconds before the main thread gets a turn, to show progress and notice Ctrl-C
_MOST_STEPS, _FIRST_WORK = 256, 2**26  # in one call, and the numbers that the first may compute


class _Member(NamedTuple):
    descent: Descent
    trace: Trace  # to fill in: a run for each seed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stack:
    """Descents of one structure, for `vmap`. Each leaf is in one list, and None in the other."""

    varied: list[Array | None]
    shared: list[Array | None]  # such as a penalty's matrix, which is too large to repeat
    structure: PyTreeDef = field(metadata={"static": True})
    count: int = field(metadata={"static": True})

    @classmethod
    def of(cls, descents: list[Descent]) -> "_Stack":
        varied, shared = [], []
        for leaves in zip(*map(jax.tree.leaves, descents), strict=True):
            is_shared = np.ndim(leaves[0]) and all(leaf is leaves[0] for leaf in leaves)
            varied.append(None if is_shared else _stacked(*leaves))
            shared.append(leaves[0] if is_shared else None)
        return cls(varied, shared, jax.tree.structure(descents[0]), len(descents))

    def over_runs(self, function: Callable[..., PyTree], by_seed: PyTree, *by_run: PyTree) -> PyTree:
        """`function(descent, by_seed, *by_run)` for every run. `by_run` and the result are seeds × descents."""

        def one(varied: list[Array | None], *arguments: PyTree) -> PyTree:
            leaves = [shared if own is None else own for own, shared in zip(varied, self.shared, strict=True)]
            return function(self.structure.unflatten(leaves), *arguments)

        axes = [0] * len(by_run)
        over_descents = jax.vmap(one, (0, None, *axes), axis_size=self.count)
        return jax.vmap(over_descents, (None, 0, *axes))(self.varied, by_seed, *by_run)


def run_all(
    plans: list[Plan], seeds: np.ndarray, recorded: np.ndarray, advance: Callable[[float], None]
) -> list[Trace]:
    """A trace for each plan, whose runs go by step size and then by seed. `advance` is told of every run's steps."""
    traces, alike = [], defaultdict[tuple[Course, Hashable], list[_Member]](list)
    for plan in plans:
        count = len(plan.descents) * len(seeds)
        traces.append(Trace.blank(count, len(recorded), len(plan.course.names), plan.course.starts[0]))
        for first, descent in zip(range(0, count, len(seeds)), plan.descents, strict=True):
            own = traces[-1].take(slice(first, first + len(seeds)))
            alike[plan.course, jax.tree.structure(descent)].append(_Member(descent, own))

    lanes = lanes_for([(plan.course.loss, plan.course.metrics) for plan in plans])
    if any(plan.course.in_numpy for plan in plans):  # those passes take all the cores themselves
        lanes = lanes[:1]
    fleets = [_Fleet(course, members, seeds, recorded, lanes) for (course, _), members in alike.items()]
    work = []
    for index in range(len(lanes)):
        first = index % len(fleets)  # each lane begins with another fleet, so that their programs compile side by side
        work.append(itertools.chain(*(fleet.share(index) for fleet in fleets[first:] + fleets[:first])))
    _side_by_side(work, advance)
    return traces


def _side_by_side(work: Sequence[Iterator[float]], advance: Callable[[float], None]) -> None:
    wide, products = jax.enable_x64.value, jax.default_matmul_precision.value

    def take_turn(stretches: Iterator[float]) -> list[float]:
        amounts, deadline = [], time.monotonic() + _TURN
        with jax.enable_x64(wide), jax.default_matmul_precision(products):  # each thread has its own settings
            while time.monotonic() < deadline and (amount := next(stretches, None)) is not None:
                amounts.append(amount)
        return amounts

    while turns := [amount for amounts in in_parallel(take_turn, work) for amount in amounts]:
        for amount in turns:
            advance(amount)


class _Fleet:
    """The runs that one compiled program serves: descents of one structure on one course, with every seed."""

    def __init__(
        self, course: Course, members: list[_Member], seeds: np.ndarray, recorded: np.ndarray, lanes: list[Lane]
    ) -> None:
        self.course, self.members, self.seeds, self.recorded, self.lanes = course, members, seeds, recorded, lanes
        self.groups = grouped(len(seeds), len(members), course.costs.most_runs, len(lanes))
        self.group_size = len(self.groups[0][0]) * len(self.groups[0][1])
        in_turn = not course.by_passes and self.group_size * course.costs.record > 8 * block_entries()
        static = {"free": course.loss_is_free(members[0].descent), "n_metrics": len(course.names), "in_turn": in_turn}
        program = partial(jitted, _advance, compiler_options=loop_options(), **static)
        self.programs = {lane: program(*placed((course.loss, course.metrics), lane)) for lane in set(lanes)}

    def share(self, index: int) -> Iterator[float]:
        """Run this lane's groups. After each stretch of steps, yield how much of the work that was."""
        for rows, columns in self.groups[index :: len(self.lanes)]:
            for steps in self._run(rows, [self.members[column] for column in columns], self.lanes[index]):
                yield steps * len(self.members) * len(self.seeds) / len(self.groups)

    def _run(self, rows: np.ndarray, members: list[_Member], lane: Lane) -> Iterator[int]:
        """Fill in the members' traces for the seeds in these `rows`."""
        course, seeds, recorded, advance = self.course, self.seeds[rows], self.recorded, self.programs[lane]
        starts = jax.tree.map(_stacked, *(course.starts[row] for row in rows))
        stack, starts = placed((_Stack.of([member.descent for member in members]), starts), lane)
        runs, passes, steps = _start(stack, starts), course.in_numpy, recorded[-1]
        kept = np.zeros((len(recorded), len(seeds), len(members), FIRST_METRIC + len(course.names)))
        done, count = 0, _FIRST_WORK // (course.costs.step * self.group_size)
        while True:
            count = 1 if passes else max(1, min(count, _MOST_STEPS, steps - done))
            taken, began = done + np.arange(_MOST_STEPS), time.monotonic()
            records = np.searchsorted(recorded, taken).clip(max=len(recorded) - 1)
            wanted = recorded[records] == taken
            gradients = passes.gradients(runs.training, seeds, done) if passes else None
            runs, params, log = advance(stack, seeds, runs, gradients, wanted, np.int32(done), np.int32(count))
            _keep(kept, np.asarray(log)[:count], records[:count], wanted[:count])
            if passes and wanted[0]:  # the compiled code saw only the penalty
                kept[records[0], ..., LOSS] += passes.values(params)
            check_first_values(kept[0, ..., LOSS])
            if done == steps:  # that was a step too many, taken for its record of where it began
                break
            done, seconds = done + count, time.monotonic() - began
            yield count
            count = int(count * _STRETCH / (seconds + 1e-9))
        ends = jax.tree.leaves(Trace(np.moveaxis(kept, 0, 2), jax.device_get(params)))
        for column, member in enumerate(members):
            for target, end in zip(jax.tree.leaves(member.trace), ends, strict=True):
                target[rows] = end[:, column]


def _keep(kept: np.ndarray, log: np.ndarray, records: np.ndarray, wanted: np.ndarray) -> None:
    """Thin a log of every step. Each step belongs to the next record, and is `wanted` if it is that record."""
    kept[records[wanted], ..., LOSS:] = log[wanted, ..., LOSS:]
    firsts = np.flatnonzero(np.diff(records, prepend=-1))
    slopes = np.maximum.reduceat(abs(log[..., SLOPE]), firsts)
    kept[records[firsts], ..., SLOPE] = np.maximum(kept[records[firsts], ..., SLOPE], slopes)


def _stacked(*leaves: Array) -> Array:
    is_key = jax.dtypes.issubdtype(leaves[0].dtype, jax.dtypes.prng_key)
    return jnp.stack(leaves) if is_key else np.stack(leaves)


@jax.jit
def _start(stack: _Stack, starts: PyTree) -> Run:
    # No weak types: a compiled program must take its own results as arguments.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), stack.over_runs(Descent.start, starts))


def _advance(
    loss: Loss,
    metrics: dict[str, Traced],
    stack: _Stack,
    seeds: Array,
    runs: Run,
    gradients: Array | None,
    wanted: Array,
    first: Array,
    count: Array,
    *,
    free: bool,
    n_metrics: int,
    in_turn: bool,
) -> tuple[Run, PyTree, Array]:
    """`count` steps. Returns the runs after them, the parameters before them, and a log of what each began with.

    Records are taken `in_turn` where those of a whole group would not fit in the cache.
    """
    dtype = value_dtype(runs.training)

    def measure(loss: Loss, metrics: dict[str, Traced], descent: Descent, params: PyTree) -> Array:
        value, aux = descent.evaluate(loss, params)
        values = [0 if free else value, *(metric(params) for metric in metrics.values()), *scalars_of(aux).values()]
        return jnp.stack([jnp.asarray(value, dtype) for value in values])

    record = jax.custom_batching.sequential_vmap(measure) if in_turn else measure

    def step(index: Array, descent: Descent, seed: Array, run: Run, gradient: Array | None) -> tuple[Run, Array]:
        stepping = descent if gradient is None else descent._replace(options={"gradient": gradient})
        moved, value, slope = stepping.step(loss, jax.random.key(seed), first + index, run)
        measured = nothing = jnp.zeros(1 + n_metrics, dtype)
        if n_metrics or not free:
            measured = jax.lax.cond(wanted[index], lambda: record(loss, metrics, descent, run.result), lambda: nothing)
        return moved, jnp.hstack([slope, value if free else measured[0], measured[1:]])

    def advance(index: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        moved, entry = stack.over_runs(partial(step, index), seeds, carry[0], gradients)
        return moved, jax.lax.dynamic_update_index_in_dim(carry[1], entry, index, 0)

    params = stack.over_runs(lambda descent, seed, run: run.result, seeds, runs)
    log = jnp.zeros((len(wanted), len(seeds), stack.count, FIRST_METRIC + n_metrics), dtype)
    runs, log = jax.lax.fori_loop(np.int32(0), count, advance, (runs, log))
    return runs, params, log
