"""What runs cost, and so how many of them go together and how often their losses are recorded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxglm.arrays import Array, PyTree
from jaxglm.design.devices import block_entries
from jaxglm.design.placement import storage
from jaxglm.design.sparse import Sparse
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.losses import Loss
from jaxglm.tracing import Traced

_MOST_HELD = 2**26  # numbers that a group may hold, where a block is smaller
_LEAST_ROWS = 2048  # in a block that many runs share: more runs would not make its matrix products any faster
_SMALL_WORK = 2**24  # numbers that the records may always cost
_MOST_KEPT = 2**22  # losses, of all the runs


class Costs(NamedTuple):
    """Work is counted in the numbers that one run computes."""

    step: int
    record: int  # of the loss on all the rows, and the metrics
    most_runs: int  # in a group: as many as stay in a core's cache, or fit an accelerator's memory


def costs_of_function(loss: Loss, metrics: dict[str, Traced], w0: PyTree) -> Costs:
    size = sum(leaf.size for leaf in jax.tree.leaves(w0))
    step = entries_made(loss.on_batch) + 4 * size
    record = entries_made(loss.on_all) + size + sum(map(entries_made, metrics.values()))
    # Where reading the data is most of the work, as in a linear model, many runs should share that.
    program = program_of(loss.on_batch)
    read = entries([*program.constvars, *program.invars])
    sharing = min(8 * read // step, block_entries() // _LEAST_ROWS, _MOST_HELD // step)
    return Costs(step, record, max(1, block_entries() // step, sharing))


def costs_of_objective(
    f: Objective, batch_size: int | None, metrics: dict[str, Traced], w0: Array, *, compiled: bool
) -> Costs:
    rows, classes, stored = f.design.shape[0], w0.size // len(w0), storage(f.design)
    of_metrics = sum(map(entries_made, metrics.values()))
    # A pass goes by blocks of rows, except that compiled code multiplies all the entries of a sparse X at once.
    at_once = max(rows, len(stored.values)) if compiled and isinstance(stored, Sparse) else 0
    held = 4 * (w0.size + at_once * classes) + of_metrics
    most_runs = min(max(_MOST_HELD, block_entries()) // held, block_entries() // _LEAST_ROWS // classes)
    return Costs((batch_size or rows) * classes + 4 * w0.size, rows * classes + of_metrics, max(1, most_runs))


def grouped(seeds: int, settings: int, most_runs: int, lanes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The seeds and settings of each group, by number. All have one shape, so the last may repeat some."""
    rounds = math.ceil(seeds * settings / (most_runs * lanes))
    runs = math.ceil(seeds * settings / (rounds * lanes))
    # The runs of a seed share its minibatches, so they go together first.
    columns = _equal_parts(settings, runs)
    rows = _equal_parts(seeds, max(1, runs // columns.shape[1]))
    return [(row, column) for row in rows for column in columns]


def recorded_steps(steps: int, runs: int, charged: list[Costs]) -> np.ndarray:
    """Every step if that is cheap. Otherwise as many as an eighth of the work buys, for linear and logarithmic axes.

    `charged` leaves out the runs whose steps give the record for nothing.
    """
    count = max(_MOST_KEPT // runs, 2000)
    for costs in charged:
        count = min(count, 2000, max(_SMALL_WORK // runs, steps * costs.step // 8) // costs.record)
    if steps <= count:
        return np.arange(steps + 1)
    # The grid below has at least some twenty records, which would outweigh small minibatches.
    if count < 16 and any(costs.record > 2 * costs.step for costs in charged):
        parts = 4 if any(8 * costs.record > steps * costs.step for costs in charged) else 8
        return np.unique(steps * np.arange(parts + 1) // parts)
    early = np.geomspace(1, steps, max(count // 2, 8)).round().astype(int)
    parts = 8 * max(count // 16, 1)
    return np.unique(np.r_[early, steps * np.arange(parts + 1) // parts, max(steps - 3, 0) : steps])


def entries_made(function: object) -> int:
    """The entries of every array that a traced function makes, all of which reverse mode may keep."""
    return _entries_made(program_of(function))


def _entries_made(program: Jaxpr) -> int:
    total = 0
    for equation in program.eqns:
        inner = sum(map(_entries_made, jaxprs_in_params(equation.params))) * (equation.params.get("length") or 1)
        total += inner or entries(equation.outvars)
    return total


def entries(variables: Sequence[Var]) -> int:
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)


def program_of(function: object) -> Jaxpr:
    assert isinstance(function, Traced)
    return function.program.jaxpr


def _equal_parts(n: int, most: int) -> np.ndarray:
    count = math.ceil(n / most)
    return np.resize(np.arange(n), (count, math.ceil(n / count)))
