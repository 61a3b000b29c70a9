"""Take the steps of every run, a group at a time, and record what happens."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.sweeps import groups
from jaxglm.analysis.sweeps.plans import Course, Plan, scalars_of
from jaxglm.arrays import Array, PyTree
from jaxglm.design.threads import in_parallel
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.gradient_descent import Descent
from jaxglm.solvers.losses import Loss
from jaxglm.solvers.minibatches import batch_rows, on_rows
from jaxglm.solvers.optimizers import Run, value_dtype
from jaxglm.tracing import Traced, jitted

_PATIENCE = 0.1  # seconds of compiled steps before Python gets a turn, to show progress and notice Ctrl-C
_MOST_STEPS, _FIRST_WORK = 256, 2**26  # in one call, and the numbers that the first may compute
_SMALL_WORK, _MOST_RECORDED = 2**24, 2**22  # numbers that the records may always cost, and losses that are kept
_SLOPE, _LOSS = range(2)  # the columns of a log; the metrics follow


class Trace(NamedTuple):
    """What happened in some runs, as NumPy arrays with the runs first."""

    log: np.ndarray  # (runs, records, columns)
    params: PyTree

    @property
    def losses(self) -> np.ndarray:
        return self.log[..., _LOSS]

    @property
    def slopes(self) -> np.ndarray:
        """The largest change that a step since the last record promised, to first order."""
        return self.log[..., _SLOPE]

    def metrics(self, names: list[str]) -> dict[str, np.ndarray]:
        return dict(zip(names, np.moveaxis(self.log[..., _LOSS + 1 :], -1, 0), strict=True))


def recorded_steps(plans: list[Plan], steps: int) -> np.ndarray:
    """Every step if that is cheap. Otherwise as many as a tenth of the work buys, for linear and logarithmic axes."""
    runs = sum(len(plan.descents) * len(plan.course.starts) for plan in plans)
    count = max(_MOST_RECORDED // runs, 2000)
    for course, plan in {plan.course: plan for plan in plans}.items():
        if course.names or not _is_free(course, plan.descents[0]):
            step, record = course.work.step, course.work.loss + course.work.metrics
            if record > steps * step:  # one look at all the rows costs as much as the minibatches
                return np.unique(steps * np.arange(5) // 4)
            count = min(count, 2000, max(_SMALL_WORK // runs, steps * step // 8) // record)
    if steps <= count:
        return np.arange(steps + 1)
    early = np.geomspace(1, steps, max(count // 2, 8)).round().astype(int)
    parts = 8 * max(count // 16, 1)
    return np.unique(np.r_[early, steps * np.arange(parts + 1) // parts, max(steps - 3, 0) : steps])


def run_all(
    plans: list[Plan], seeds: np.ndarray, recorded: np.ndarray, advance: Callable[[float], None]
) -> list[Trace]:
    """A trace for each plan, whose runs go by step size and then by seed. `advance` is told of every run's steps."""
    alike: list[tuple[Any, list[Descent]]] = []
    places = []
    for plan in plans:
        for descent in plan.descents:
            kind = plan.course, jax.tree.structure(descent)
            index = next((index for index, (other, _) in enumerate(alike) if other == kind), len(alike))
            if index == len(alike):
                alike.append((kind, []))
            places.append((index, len(alike[index][1])))
            alike[index][1].append(descent)
    stacks = [_Stack(course, descents, seeds, recorded) for (course, _), descents in alike]
    # Each stack's first group comes early, so that their programs compile side by side.
    turns = itertools.zip_longest(*([stack.run(*group) for group in stack.groups] for stack in stacks))
    jobs = [job for turn in turns for job in turn if job]
    if all(stack.placement.cores > 1 for stack in stacks):
        _on_all_cores(jobs, advance)
    else:
        for amount in itertools.chain(*jobs):
            advance(amount)
    traces = []
    for plan in plans:
        mine, places = places[: len(plan.descents)], places[len(plan.descents) :]
        each = [stacks[index].traces[setting, seed] for index, setting in mine for seed in range(len(seeds))]
        traces.append(jax.tree.map(lambda *runs: np.stack(runs), *each))
    return traces


def _on_all_cores(jobs: list[Iterator[float]], advance: Callable[[float], None]) -> None:
    wide, products = jax.enable_x64.value, jax.default_matmul_precision.value

    def resume(job: Iterator[float]) -> float | None:
        with jax.enable_x64(wide), jax.default_matmul_precision(products):  # each thread has its own settings
            return next(job, None)

    while jobs:
        resumed, jobs = jobs, []
        for job, amount in zip(resumed, in_parallel(resume, resumed), strict=True):
            if amount is not None:
                advance(amount)
                jobs.append(job)


class _Stack:
    """Descents that one compiled program serves."""

    def __init__(self, course: Course, descents: list[Descent], seeds: np.ndarray, recorded: np.ndarray) -> None:
        self.course, self.seeds, self.recorded = course, seeds, recorded
        self.placement, self.structure = groups.placement_of(course), jax.tree.structure(descents[0])
        self.groups = groups.grouped(course, self.placement, len(descents))
        self.share = len(descents) * len(seeds) / len(self.groups)
        self.leaves, self.axes = groups.stacked(descents)
        self.traces: dict[tuple[int, int], Trace] = {}
        shared = jax.tree.map(self.placement.place, (course.loss, course.metrics))
        free, columns = _is_free(course, descents[0]), len(course.names)
        in_turn = self.placement.devices == 1 and groups.records_take_turns(course)
        self.advance = jitted(_advance, *shared, axes=self.axes, free=free, columns=columns, in_turn=in_turn)

    def run(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[float]:
        """Run one group of seeds × settings. After each stretch of steps, yield how much of the work that was."""
        steps, host = self.recorded[-1], self.course.on_host
        leaves = (leaf if axis is None else leaf[columns] for leaf, axis in zip(self.leaves, self.axes, strict=True))
        descents, seeds = jax.tree.unflatten(self.structure, leaves), self.seeds[rows]
        starts = jax.tree.map(groups.stack, *(self.course.starts[row] for row in rows))
        runs = _start(descents, starts, self.axes)
        kept = np.zeros((len(self.recorded), len(rows), len(columns), 2 + len(self.course.names)))
        done, count = 0, _FIRST_WORK // (self.course.work.step * len(rows) * len(columns))
        while True:
            count = 1 if host else max(1, min(count, _MOST_STEPS, steps - done))
            taken, began = done + np.arange(_MOST_STEPS), time.monotonic()
            records = np.searchsorted(self.recorded, taken).clip(max=len(kept) - 1)
            wanted = self.recorded[records] == taken
            runs = jax.device_put(runs, self.placement.spread) if not done or self.placement.devices > 1 else runs
            gradients = host and _host_gradients(host, self.course.host_batch_size, runs, seeds[0], done)
            runs, params, log = self.advance(descents, seeds, runs, gradients, wanted, np.int32(done), np.int32(count))
            _keep(kept, np.asarray(log)[:count], records[:count], wanted[:count])
            if host and wanted[0]:  # the compiled code saw only the penalty
                points = np.asarray(params, np.float64)[0]
                kept[records[0], 0, :, _LOSS] += host.at_points(points, gradients=False).value
            _check_start(kept[0, ..., _LOSS])
            if done == steps:  # that was a step too many, taken for its record of where it began
                break
            seconds = time.monotonic() - began
            yield self.share * count
            done, count = done + count, int(count * _PATIENCE / (seconds + 1e-9))
        trace = Trace(np.moveaxis(kept, 0, 2), jax.device_get(params))
        for place in np.ndindex(len(rows), len(columns)):
            self.traces[columns[place[1]], rows[place[0]]] = jax.tree.map(itemgetter(place), trace)


def _keep(kept: np.ndarray, log: np.ndarray, records: np.ndarray, wanted: np.ndarray) -> None:
    """Thin a log of every step. Each step belongs to the next record, and is `wanted` if it is that record."""
    kept[records[wanted], ..., _LOSS:] = log[wanted, ..., _LOSS:]
    firsts = np.flatnonzero(np.diff(records, prepend=-1))
    slopes = np.maximum.reduceat(abs(log[..., _SLOPE]), firsts)
    kept[records[firsts], ..., _SLOPE] = np.maximum(kept[records[firsts], ..., _SLOPE], slopes)


def _is_free(course: Course, descent: Descent) -> bool:
    """Whether each step gives the loss for nothing. An objective's takes a pass of its own."""
    return course.objective is None and descent.steps_show_the_loss(course.loss)


def _check_start(losses: np.ndarray) -> None:
    if not np.isfinite(losses).all():
        raise InputError(
            f"f(w0) is {losses[~np.isfinite(losses)][0]}. Start inside f's domain, and check the data for NaN."
        )


def _host_gradients(f: Objective, batch_size: int | None, runs: Run, seed: int, step: int) -> np.ndarray:
    if batch_size is not None:
        f = on_rows(f, np.sort(_batch_rows(jax.random.key(seed), step, f.design.shape[0], batch_size)))
    points = np.asarray(runs.training)
    return f.at_points(points[0].astype(np.float64), values=False).gradient.reshape(points.shape).astype(points.dtype)


_batch_rows = jax.jit(batch_rows, static_argnums=(2, 3))


def _over_runs(function: Callable[..., PyTree], descents: Descent, axes: tuple[int | None, ...], *by_run: int) -> Any:
    """Of (descent, something of its seed, *arrays of seeds × settings)."""
    structure, leaves = jax.tree.structure(descents), jax.tree.leaves(descents)

    def one(leaves: list[Array], *arguments: PyTree) -> PyTree:
        return function(jax.tree.unflatten(structure, leaves), *arguments)

    size = next((len(leaf) for leaf, axis in zip(leaves, axes, strict=True) if axis == 0), 1)
    return partial(jax.vmap(jax.vmap(one, (list(axes), None, *by_run), axis_size=size), (None, 0, *by_run)), leaves)


@partial(jax.jit, static_argnums=2)
def _start(descents: Descent, starts: PyTree, axes: tuple[int | None, ...]) -> Run:
    # No weak types: a compiled program must take its own results as arguments.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), _over_runs(Descent.start, descents, axes)(starts))


def _advance(
    loss: Loss,
    metrics: dict[str, Traced],
    descents: Descent,
    seeds: Array,
    runs: Run,
    gradients: Array | None,
    wanted: Array,
    first: Array,
    count: Array,
    *,
    axes: tuple[int | None, ...],
    free: bool,
    columns: int,
    in_turn: bool,
) -> tuple[Run, PyTree, Array]:
    """`count` steps. Returns the runs after them, the parameters before them, and a log of what each began with."""
    dtype, shape = value_dtype(runs.training), jax.tree.leaves(runs.params)[0].shape[:2]

    def measure(descent: Descent, params: PyTree) -> Array:
        value, aux = descent.evaluate(loss, params)
        values = [0 if free else value, *(metric(params) for metric in metrics.values()), *scalars_of(aux).values()]
        return jnp.stack([jnp.asarray(value, dtype) for value in values])

    def step(index: Array, descent: Descent, seed: Array, run: Run, gradient: Array | None) -> tuple[Run, Array, Array]:
        stepping = descent if gradient is None else descent._replace(options={"gradient": gradient})
        return stepping.step(loss, jax.random.key(seed), first + index, run)

    def record(runs: Run) -> Array:
        if in_turn:
            return jax.lax.map(lambda row: jax.lax.map(measure_column, (jnp.arange(shape[1]), row)), runs)
        return _over_runs(lambda descent, _, run: measure(descent, run.result), descents, axes, 0)(seeds, runs)

    def measure_column(place: tuple[Array, Run]) -> Array:
        leaves, structure = jax.tree.flatten(descents)
        own = [leaf if axis is None else leaf[place[0]] for leaf, axis in zip(leaves, axes, strict=True)]
        return measure(jax.tree.unflatten(structure, own), place[1].result)

    def advance(index: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        runs, value, slope = _over_runs(partial(step, index), descents, axes, 0, 0)(seeds, carry[0], gradients)
        measured = nothing = jnp.zeros((*shape, 1 + columns), dtype)
        if columns or not free:
            measured = jax.lax.cond(wanted[index], record, lambda _: nothing, carry[0])
        entry = jnp.dstack([slope, value if free else measured[..., 0], measured[..., 1:]])
        return runs, jax.lax.dynamic_update_index_in_dim(carry[1], entry, index, 0)

    params = _over_runs(lambda descent, seed, run: run.result, descents, axes, 0)(seeds, runs)
    log = jnp.zeros((len(wanted), *shape, 2 + columns), dtype)
    runs, log = jax.lax.fori_loop(np.int32(0), count, advance, (runs, log))
    return runs, params, log
