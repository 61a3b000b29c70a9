"""Run an optimizer at many step sizes at once."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
import optax

from jaxglm.analysis.landscape import precision
from jaxglm.analysis.sweeps import outcomes
from jaxglm.analysis.sweeps.costs import recorded_steps
from jaxglm.analysis.sweeps.plans import Study
from jaxglm.analysis.sweeps.results import COLUMNS, Sweep, Sweeps, joined
from jaxglm.analysis.sweeps.runs import run_all
from jaxglm.analysis.sweeps.variants import variants_of
from jaxglm.arrays import Array, PyTree
from jaxglm.errors import InputError, listing, unknown
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_count, require_seed
from jaxglm.penalties import Penalty
from jaxglm.progress import progress
from jaxglm.solvers.optimizers import Optimizer


def sweep(
    f: Callable[..., Any],
    w0: PyTree,
    step_sizes: Any = None,
    *,
    steps: int = 500,
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] = optax.sgd,
    grid: Mapping[str, Sequence[Any]] | None = None,
    data: PyTree = None,
    batch_size: int | None = None,
    has_aux: bool = False,
    penalty: Penalty | None = None,
    seed: int = 0,
    seeds: int | Sequence[int] = 1,
    metrics: Mapping[str, Callable[[PyTree], Array]] | None = None,
    select: str | None = None,
    record_every: int | None = None,
    tolerance: float = 1e-6,
    dtype: Any = None,
) -> Any:
    """Run `gradient_descent` for every step size, seed and combination in `grid`, and judge each run.

    f, `w0`, `optimizer`, `data`, `batch_size`, `has_aux` and `penalty` are as there. An `objective` is evaluated in
    float64 unless `dtype` says otherwise. Without `step_sizes`, they come from f's curvature. `seeds` is a list of
    seeds, or how many from `seed` on. `metrics` are functions of the parameters, recorded with the loss.

    A run has converged if it stays within `tolerance`·(f(w0) − min f) of the best value known, and within
    √`tolerance` of that value's size. The best step size has the lowest mean over seeds of the final loss, or of the
    metric named by `select`.

    Returns a `Sweep`. With several optimizers, or a `grid` such as {"momentum": [0.5, 0.9], "batch_size": [16, 64]},
    it returns `Sweeps`: the same for all the runs, and a mapping with a `Sweep` for each combination.

    >>> s = sweep(lambda w: 2 * w**2, 1.0, [0.001, 0.2, 0.5, 0.6], steps=100)
    >>> s.outcomes.tolist(), s.best_step_size, s.local_threshold
    (['slow', 'converged', 'oscillating', 'diverged'], 0.2, 0.5)
    """
    steps, seed_list, dtype = require_count("steps", steps), _checked_seeds(seed, seeds), _checked_dtype(f, dtype)
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(f"tolerance={tolerance!r} must be between 0 and 1: it is a fraction of f(w0) − min f.")
    if not isinstance(metrics, Mapping | None) or not all(map(callable, (metrics or {}).values())):
        raise InputError("metrics= takes names with functions of the parameters, such as {'norm': optax.tree.norm}.")
    step_sizes = None if step_sizes is None else _checked_step_sizes(step_sizes)
    variants = variants_of(f, w0, optimizer, grid, batch_size)

    # An objective's minimum is found in float64, even for runs in float32. Those multiply as JAX does by default.
    products = "default" if isinstance(f, Objective) and dtype == np.float32 else None
    with precision(f, w0 if dtype is None else np.zeros(1, dtype), jax.default_matmul_precision.value or products):
        plans = Study(f, w0, step_sizes, data, has_aux, penalty, metrics or {}, seed_list, dtype).plans(variants)
        _check_names(plans[0].course.names, select, [*variants[0].labels])
        runs = len(seed_list) * sum(len(plan.descents) for plan in plans)
        if record_every is None:
            charged = [p.course.costs for p in plans if p.course.names or not p.course.loss_is_free(p.descents[0])]
            shown = recorded_steps(steps, runs, charged)
        else:
            shown = np.append(np.arange(0, steps, require_count("record_every", record_every)), steps)
        recorded = np.union1d(shown, outcomes.steps_to_judge(steps, all(plan.course.is_noisy for plan in plans)))
        with progress("Sweeping", steps * runs) as advance:
            traces = run_all(plans, seed_list, recorded, advance)

        findings, results = {}, {}
        for theory in dict.fromkeys(plan.theory for plan in plans):
            own = [trace for plan, trace in zip(plans, traces, strict=True) if plan.theory is theory]
            findings[theory] = theory.findings(joined(own), recorded, tolerance)
        for variant, plan, trace in zip(variants, plans, traces, strict=True):
            found = findings[plan.theory]
            verdicts = outcomes.classify(trace, recorded, found.goal, plan.course.is_noisy)
            log = trace.log[:, np.isin(recorded, shown)]
            results[variant.key] = Sweep(
                step_sizes=np.repeat(plan.step_sizes, len(seed_list)),
                seeds=np.tile(seed_list.astype(int), len(plan.step_sizes)),
                settings=variant.labels,
                params=trace.params,
                losses=log[..., outcomes.LOSS],
                metrics={name: log[..., i] for i, name in enumerate(plan.course.names, outcomes.FIRST_METRIC)},
                recorded_steps=shown,
                outcomes=verdicts,
                steps_to_converge=outcomes.steps_to_converge(trace, recorded, found.goal, verdicts),
                swings=np.ptp(trace.losses[:, recorded >= steps // 2], axis=1),
                select=None if select == "loss" else select,
                noisy=plan.course.is_noisy,
                minimum=found.goal.lowest,
                has_minimum=found.goal.has_minimum,
                rounding=float(found.goal.noise(trace.losses[:, 0]).max()),
                newton_losses=found.newton_losses,
                global_threshold=found.global_threshold,
                local_threshold=found.local_threshold,
            )
    return Sweeps(results) if variants[0].labels else results[()]


def _checked_step_sizes(step_sizes: Any) -> np.ndarray:
    sizes = np.atleast_1d(step_sizes)
    if sizes.ndim != 1 or not sizes.size or sizes.dtype.kind not in "fiu" or not np.all((sizes > 0) & (sizes < np.inf)):
        raise InputError(
            f"step_sizes={step_sizes!r} must be a list of positive, finite numbers. Leave it out to have them chosen."
        )
    return sizes.astype(np.float64)


def _checked_seeds(seed: int, seeds: Any) -> np.ndarray:
    first = require_seed(seed)
    values = np.atleast_1d(first + np.arange(require_count("seeds", seeds)) if isinstance(seeds, Integral) else seeds)
    valid = values.ndim == 1 and values.size and values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < 2**32
    if not valid or len(set(values)) < len(values) or (first and not isinstance(seeds, Integral)):
        raise InputError(
            "Give seeds= as how many, counted from seed=, or alone as a list of different whole numbers under 2³²."
        )
    return values.astype(np.uint32)


def _checked_dtype(f: Callable[..., Any], dtype: Any) -> np.dtype | None:
    if dtype is None:
        return np.dtype(np.float64) if isinstance(f, Objective) else None
    for known in ("float32", "float64"):
        if dtype == known or dtype == getattr(jax.numpy, known) or dtype == np.dtype(known):
            return np.dtype(known)
    raise unknown("dtype", dtype, ["float32", "float64"])


def _check_names(names: list[str], select: str | None, labels: list[str]) -> None:
    taken = [*COLUMNS, *labels, *names]
    if twice := [name for name in dict.fromkeys(taken) if taken.count(name) > 1]:
        raise InputError(f"The results would have two columns named {listing(twice)}. Rename the metric or option.")
    if select not in (None, "loss", *names):
        raise unknown("metric", select, ["loss", *names])
