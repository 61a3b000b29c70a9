"""The two ways to step a batch of runs: in compiled code, or on gradients from passes over NumPy data."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxglm.analysis.landscape import Landscape, on_accelerator
from jaxglm.analysis.passes import HostLandscape
from jaxglm.analysis.traced import by_blocks, on_sample, storage
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.design.dense import Dense
from jaxglm.design.sharded import Sharded
from jaxglm.design.threads import WORKERS, in_parallel
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import Function
from jaxglm.solvers.gradient_descent import Optimizer, descent_step

Samples: TypeAlias = Iterator[np.ndarray]

_PATIENCE = 0.1  # seconds of compiled steps before Python gets a turn, to show progress and notice Ctrl-C
_MOST_STEPS, _MOST_SAMPLED = 256, 2**22  # steps and row numbers in one call
# Runs for one core: fewer make poor matrix products, and more do not fit its cache.
_FEWEST_RUNS, _MOST_RUNS = 8, 64


class Run(NamedTuple):
    step_size: Array
    params: PyTree
    rule_state: PyTree
    move: Array  # the last step, flat
    turned_back: Array  # whether it opposed the step before it


class Stretch(NamedTuple):
    """Some more steps of every run."""

    groups: list[Run]  # the last may end in padding
    losses: np.ndarray  # (runs, steps), and 0 where none was wanted
    lengths: np.ndarray  # (runs, steps)


def searches_lines(optimizer: Optimizer, w0: PyTree) -> bool:
    """Whether the optimizer cannot do with the gradient alone, and asks for values of f."""
    rule = optimizer(1.0)
    try:
        jax.eval_shape(lambda w: rule.update(w, rule.init(w), w), w0)
    except TypeError:
        return True
    return False


def compiled(
    f: Function,
    landscape: Landscape,
    optimizer: Optimizer,
    step_sizes: np.ndarray,
    wanted: np.ndarray,
    samples: Samples | None,
    advance: Callable[[float], None],
) -> Iterator[Stretch]:
    """Step the runs in groups that fit in memory. Each group is sharded over the devices, or else gets a core."""
    rows_are_sharded = isinstance(f, Objective) and isinstance(storage(f), Sharded)
    devices = 1 if rows_are_sharded else jax.local_device_count()
    threaded = devices == 1 and not (rows_are_sharded or on_accelerator())
    grouped = _grouped(step_sizes, _runs_at_a_time(f, landscape), devices, WORKERS if threaded else 1)
    groups = [_start(optimizer, landscape.w0, sizes) for sizes in grouped]

    capacity = _MOST_STEPS
    rows: Array = None  # the sample for each step of a call
    if samples is not None:
        first = next(samples)
        capacity = min(max(_MOST_SAMPLED // len(first), 1), _MOST_STEPS)
        samples, rows = itertools.chain([first], samples), np.tile(first, (capacity, 1))

    # A plain function is traced anew, and what it closes over is not kept alive by a cache of compiled code.
    is_data = isinstance(f, Objective | Partial)
    take_steps, data = (_take_steps, (f,)) if is_data else (partial(_take_steps, f), ())
    if devices > 1:
        mesh = Mesh(np.array(jax.local_devices()), ("runs",))
        groups = jax.device_put(groups, NamedSharding(mesh, PartitionSpec("runs")))
        data = jax.device_put(data, NamedSharding(mesh, PartitionSpec()))
    placed = jax.tree.map(lambda leaf: leaf.sharding, groups[0]) if devices > 1 else None
    # Compiled here, because JAX's settings are those of the calling thread.
    program = jax.jit(take_steps, out_shardings=(placed, None)).lower(
        *data, optimizer, groups[0], np.zeros(capacity, bool), np.int32(0), rows
    )
    run, wide = program.compile(), jax.enable_x64.value

    def step_group(flags: Array, count: int, rows: Array, group: Run) -> tuple[Run, np.ndarray]:
        with jax.enable_x64(wide):
            group, records = run(*data, optimizer, group, flags, np.int32(count), rows)
            return group, np.asarray(records, np.float64)[..., :count]

    done, count = 0, 1
    while count := min(count, len(wanted) - done):
        started, results = time.monotonic(), []
        if samples is not None:
            rows = np.resize(list(itertools.islice(samples, count)), rows.shape)
        each = partial(step_group, np.resize(wanted[done : done + count], capacity), count, rows)
        for result in in_parallel(each, groups) if threaded else map(each, groups):
            results.append(result)
            advance(count / len(groups))
        groups, records = [group for group, _ in results], np.concatenate([part for _, part in results])
        yield Stretch(groups, *records[: len(step_sizes)].swapaxes(0, 1))
        done += count
        count = int(np.clip(count * _PATIENCE / (time.monotonic() - started + 1e-9), 1, capacity))


def by_passes(
    landscape: HostLandscape,
    optimizer: Optimizer,
    step_sizes: np.ndarray,
    wanted: np.ndarray,
    samples: Iterator[np.ndarray | None],
    advance: Callable[[float], None],
) -> Iterator[Stretch]:
    runs = _start(optimizer, landscape.w0, step_sizes)
    points = landscape.flatten(runs.params)
    for record, sample in zip(wanted, samples, strict=False):
        runs, lengths = _follow(optimizer, runs, landscape.gradients(points, sample))
        points = landscape.flatten(runs.params)
        losses = landscape.values(points) if record else np.zeros(len(points))
        advance(1)
        yield Stretch([runs], losses[:, None], np.asarray(lengths)[:, None])


def _runs_at_a_time(f: Function, landscape: Landscape) -> int:
    """On one device or core. A CPU takes dense rows in small blocks, and a quadratic has no rows."""
    if isinstance(f, Partial):
        return 1024
    if on_accelerator():
        return landscape.batch
    in_blocks = isinstance(f, Objective) and isinstance(storage(f), Dense)
    return max(1, _MOST_RUNS * len(landscape.w0) // landscape.size) if in_blocks else landscape.batch


def _grouped(step_sizes: np.ndarray, most: int, devices: int, cores: int) -> np.ndarray:
    """Equal groups, as rows: a multiple of `cores` of them, each a multiple of `devices` long. The end is padding."""
    cores = min(cores, max(1, len(step_sizes) // min(most, _FEWEST_RUNS)))
    count = cores * -(-len(step_sizes) // (most * devices * cores))
    return np.resize(step_sizes, (count, devices * -(-len(step_sizes) // (count * devices))))


@jax.jit
def _start(optimizer: Optimizer, w0: PyTree, step_sizes: Array) -> Run:
    def start(step_size: Array) -> Run:
        return Run(step_size, w0, optimizer(step_size).init(w0), 0 * ravel_pytree(w0)[0], jnp.asarray(False))

    # No weak types: a compiled program must take its own results as arguments.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), jax.vmap(start)(step_sizes))


def _step(f: Function, optimizer: Optimizer, run: Run) -> tuple[Run, Array]:
    params, rule_state, _ = descent_step(f, optimizer(run.step_size), run.params, run.rule_state)
    move = ravel_pytree(params)[0] - ravel_pytree(run.params)[0]
    return Run(run.step_size, params, rule_state, move, matmul(move, run.move) < 0), abs(move).max()


def _take_steps(
    f: Function, optimizer: Optimizer, runs: Run, wanted: Array, count: Array, samples: Array | None
) -> tuple[Run, Array]:
    """`count` steps, with their wanted losses and their lengths as (runs, 2, steps)."""

    def on_rows(rows: Array | None) -> Function:
        if not isinstance(f, Objective):
            return f
        return partial(by_blocks, f if rows is None else on_sample(f, rows))

    def advance(index: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, length = _step(on_rows(None if samples is None else samples[index]), optimizer, carry[0])
        loss = jax.lax.cond(wanted[index], lambda: on_rows(None)(run.params).astype(length.dtype), lambda: 0 * length)
        return run, carry[1].at[:, index].set(jnp.stack([loss, length]))

    def one_run(run: Run) -> tuple[Run, Array]:
        return jax.lax.fori_loop(0, count, advance, (run, jnp.zeros((2, len(wanted)), run.move.dtype)))

    return jax.vmap(one_run)(runs)


@jax.jit
def _follow(optimizer: Optimizer, runs: Run, gradients: Array) -> tuple[Run, Array]:
    """A step on a known gradient g is a step on the linear function g·w."""
    return jax.vmap(lambda run, gradient: _step(lambda w: matmul(gradient, w.ravel()), optimizer, run))(runs, gradients)
