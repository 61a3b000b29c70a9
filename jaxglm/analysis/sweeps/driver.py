"""Run an optimizer at many step sizes at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import optax

from jaxglm.analysis.landscape import Landscape, precision
from jaxglm.analysis.minima import Minimum, find_minimum
from jaxglm.analysis.passes import landscape_of
from jaxglm.analysis.sweeps import outcomes, thresholds
from jaxglm.analysis.sweeps.results import Sweep, Sweeps
from jaxglm.analysis.sweeps.runs import Trace, minibatches, run_all
from jaxglm.analysis.sweeps.variants import penalised, variants_of
from jaxglm.arrays import PyTree
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_count, require_seed
from jaxglm.progress import progress
from jaxglm.solvers.functions import Function
from jaxglm.solvers.gradient_descent import Optimizer


def sweep(
    f: Function,
    w0: PyTree,
    step_sizes: Any = None,
    *,
    steps: int = 500,
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] = optax.sgd,
    grid: Mapping[str, Sequence[Any]] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    tolerance: float = 1e-6,
) -> Any:
    """Take `steps` steps of w ← w − η·∇f(w) from `w0`, for every η in `step_sizes`, and judge each run.

    f is any scalar function of a pytree, or an `objective`, which is evaluated in float64. Without `step_sizes`,
    they come from f's curvature. A run has converged if it stays within `tolerance`·(f(w0) − min f) of min f.

    `optimizer` is any optax factory of a step size. `batch_size` gives every run the same minibatches of an
    objective's rows, shuffled by `seed`. Returns a `Sweep`.

    A list or dictionary of optimizers, or a `grid` such as {"momentum": [0.5, 0.9]} or {"l2": [0.01, 0.1]},
    returns `Sweeps`: a mapping with a `Sweep` for each.

    >>> s = sweep(lambda w: 2 * w**2, 1.0, [0.001, 0.2, 0.5, 0.6], steps=100)
    >>> s.outcomes.tolist(), s.best_step_size, s.local_threshold
    (['slow', 'converged', 'oscillating', 'diverged'], 0.2, 0.5)
    """
    steps, seed = require_count("steps", steps), require_seed(seed)
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(f"tolerance={tolerance!r} must be between 0 and 1: it is a fraction of f(w0) − min f.")
    step_sizes = None if step_sizes is None else _checked_step_sizes(step_sizes)
    _check_batch_size(f, batch_size)
    variants = variants_of(optimizer, grid)

    @cache
    def problem(l2: float | None) -> tuple[Landscape, Minimum, float | None]:
        landscape = landscape_of(penalised(f, l2), w0)
        landscape.check_start()
        return landscape, find_minimum(landscape, landscape.start), thresholds.global_threshold(landscape.f)

    def one_sweep(factory: Optimizer, l2: float | None, advance: Callable[[float], None]) -> Sweep:
        landscape, minimum, safe = problem(l2)
        edge = thresholds.local_threshold(landscape, minimum.point) if minimum.attained else None
        sizes = step_sizes
        if sizes is None:
            sizes = thresholds.default_step_sizes(landscape, factory, minimum, [safe, edge])
        samples = minibatches(f.design.shape[0], batch_size, seed) if isinstance(f, Objective) and batch_size else None
        trace = run_all(landscape, minimum, factory, sizes, steps, samples, advance)
        lowest, goal = _goal(landscape, minimum, trace, tolerance)
        if lowest is not minimum:
            edge = thresholds.local_threshold(landscape, lowest.point) if lowest.attained else None
        verdicts = outcomes.classify(trace, goal, samples is not None)
        arrival = outcomes.steps_to_converge(trace, goal, verdicts)
        best = outcomes.best_run(trace, verdicts, arrival, samples is not None)
        return Sweep(
            step_sizes=sizes,
            params=trace.params,
            losses=trace.losses,
            recorded_steps=trace.steps,
            outcomes=verdicts,
            steps_to_converge=arrival,
            best_step_size=None if best is None else float(sizes[best]),
            minimum=lowest.value,
            rounding=goal.noise,
            newton_losses=minimum.newton_losses,
            global_threshold=safe,
            local_threshold=edge,
        )

    with precision(f, w0), progress("Sweeping", steps * len(variants)) as advance:
        results = {key: one_sweep(*variant, advance) for key, variant in variants.items()}
    return results[()] if () in results else Sweeps(results, next(iter(grid)) if grid else None)


def _goal(landscape: Landscape, minimum: Minimum, trace: Trace, tolerance: float) -> tuple[Minimum, outcomes.Goal]:
    """The lowest minimum that is known after the runs, and what each run is measured against."""
    start, final = trace.losses[0, 0], np.where(np.isfinite(trace.losses[:, -1]), trace.losses[:, -1], np.inf)
    if final.min() < minimum.value - tolerance * (start - minimum.value) - _rounding(landscape, minimum, start):
        lower = find_minimum(landscape, landscape.flatten(trace.params)[final.argmin()])
        minimum = lower if lower.attained or not minimum.attained else minimum
    noise = _rounding(landscape, minimum, start)
    floor = np.full(len(final), minimum.value)
    # Without a minimum, the lowest value seen says nothing about the size of a real gain.
    gain = start - minimum.value if minimum.attained else min(start - minimum.value, abs(start))
    allowed = tolerance * gain + noise
    if not isinstance(landscape.f, Objective):
        # f may have other valleys. A run is in one if it has next to nothing left to gain where it is.
        left = landscape.left_to_gain(landscape.flatten(trace.params))
        settled = (left <= allowed) & (left < 1e-3 * abs(final - minimum.value)) & (final <= start)
        floor = np.where(settled, final - left, floor)
    elif not minimum.attained and final.min() <= minimum.value + noise and minimum.value < 0:
        floor[:] = -np.inf  # the best run is no yardstick for itself
    return minimum, outcomes.Goal(floor[:, None], allowed, noise, landscape.eps, minimum.attained)


def _rounding(landscape: Landscape, minimum: Minimum, start: float) -> float:
    eps = landscape.eps
    return 16 * eps * (minimum.size + eps * abs(start)) + np.finfo(np.float64).tiny


def _checked_step_sizes(step_sizes: Any) -> np.ndarray:
    sizes = np.atleast_1d(step_sizes)
    if sizes.ndim != 1 or not sizes.size or sizes.dtype.kind not in "fiu" or not np.all((sizes > 0) & (sizes < np.inf)):
        raise InputError(
            f"step_sizes={step_sizes!r} must be a list of positive, finite numbers. Leave it out to have them chosen."
        )
    return sizes.astype(np.float64)


def _check_batch_size(f: Function, batch_size: Any) -> None:
    if batch_size is None:
        return
    if not isinstance(f, Objective):
        raise InputError("batch_size= needs to know the rows of the data. Build f with jaxglm.objective.")
    if not (isinstance(batch_size, Integral) and 1 <= int(batch_size) <= f.design.shape[0]):
        raise InputError(f"batch_size={batch_size!r} must be a whole number from 1 to the {f.design.shape[0]:,} rows.")
