"""Many runs of one optimizer, in lockstep. Every array of the batch has the runs on its one leading axis."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.analysis.minima import Minimum
from jaxglm.analysis.passes import HostLandscape
from jaxglm.analysis.sweeps.stepping import Samples, Stretch, by_passes, compiled, searches_lines
from jaxglm.analysis.traced import in_float64, is_traceable, storage
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import Function
from jaxglm.solvers.gradient_descent import Optimizer

# A loss costs more than a step, so the recorded ones get only this many entries in all.
_RECORDED_ENTRIES = 2**24
# Compiled steps are faster than passes in NumPy, but need a copy of X.
_MOST_COPIED = 2**27


class Trace(NamedTuple):
    """What happened in a batch of runs, as NumPy arrays."""

    steps: np.ndarray  # (records,): after how many steps each loss was recorded
    losses: np.ndarray  # (runs, records)
    strides: np.ndarray  # (runs, records): the longest step since the record before
    turned_back: np.ndarray  # (runs,)
    params: PyTree


def run_all(
    landscape: Landscape,
    minimum: Minimum,
    optimizer: Optimizer,
    step_sizes: np.ndarray,
    steps: int,
    samples: Samples | None,
    advance: Callable[[float], None],
) -> Trace:
    """Take `steps` steps at each step size, on all rows or on each of the `samples` of rows in turn."""
    needs_values = searches_lines(optimizer, landscape.w0)
    if samples and needs_values:
        raise InputError("This optimizer needs exact values of f, which a minibatch cannot give. Remove batch_size=.")
    quadratic = None if samples else _as_quadratic(landscape, minimum)
    recorded = _recorded_steps(steps, len(step_sizes) * (landscape.size if quadratic else landscape.width))
    wanted, sizes = np.isin(np.arange(1, steps + 1), recorded), step_sizes.astype(landscape.dtype)
    stretches: Iterator[Stretch]
    if not quadratic and isinstance(landscape, HostLandscape) and not (needs_values or _is_worth_copying(landscape.f)):
        stretches = by_passes(landscape, optimizer, sizes, wanted, samples or itertools.repeat(None), advance)
    else:
        f = quadratic or (in_float64(landscape.f) if isinstance(landscape.f, Objective) else landscape.scalar)
        stretches = compiled(f, landscape, optimizer, sizes, wanted, samples, advance)
    losses, strides = np.zeros((2, len(recorded), len(step_sizes)))
    losses[0], done = landscape.values(landscape.start[None]), 0
    for stretch in stretches:
        taken = done + 1 + np.arange(stretch.losses.shape[1])
        records, kept = np.searchsorted(recorded, taken), wanted[taken - 1]
        losses[records[kept]] = stretch.losses.T[kept]
        np.maximum.at(strides, records, stretch.lengths.T)
        done += len(taken)
    ends = [jax.device_get((group.turned_back, group.params)) for group in stretch.groups]
    return Trace(
        recorded, losses.T, strides.T, *jax.tree.map(lambda *parts: np.concatenate(parts)[: len(sizes)], *ends)
    )


def minibatches(n: int, size: int, seed: int) -> Samples:
    """Row numbers, shuffled anew for each epoch. The rows that do not fill a batch sit that epoch out."""
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.permutation(n)[: n - n % size].reshape(-1, size)


def _recorded_steps(steps: int, work: int) -> np.ndarray:
    """Every step if that is cheap. Otherwise enough for a logarithmic axis, each eighth, and the last few."""
    count = min(max(_RECORDED_ENTRIES // work, 12), 2000)
    if steps <= count:
        return np.arange(steps + 1)
    spread = np.geomspace(1, steps, count).round().astype(int)
    return np.unique(np.r_[spread, steps * np.arange(9) // 8, steps - 3 : steps])


def _is_worth_copying(f: Objective) -> bool:
    """On one CPU device, SciPy multiplies a sparse matrix faster than XLA does."""
    stored = storage(f)
    if is_traceable(f) and jax.local_device_count() > 1:
        return True
    return isinstance(stored, Dense) and stored.values.size <= _MOST_COPIED


def _as_quadratic(landscape: Landscape, minimum: Minimum) -> Function | None:
    """Least squares in terms of XᵀX, whose steps cost the same for any number of rows; None for any other f.

    It is expanded about the minimum, so that nothing cancels where the runs end up.
    """
    f = landscape.f
    if not (isinstance(f, Objective) and f.family.is_least_squares):
        return None
    if landscape.size > min(MOST_DENSE, f.design.shape[0]):
        return None
    value, gradient, hessian, _ = landscape.derivatives(minimum.point)
    way = landscape.start - minimum.point
    # With nearly collinear columns, the loss on the way there is a small difference of huge terms.
    if not abs(way) @ abs(hessian) @ abs(way) <= 1e4 * (way @ hessian @ way):
        return None
    return Partial(_quadratic, minimum.point, value, gradient, hessian)


def _quadratic(centre: Array, value: Array, gradient: Array, hessian: Array, w: Array) -> Array:
    return value + matmul(w - centre, gradient + matmul(hessian, w - centre) / 2)
