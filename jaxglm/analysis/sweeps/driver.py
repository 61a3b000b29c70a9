"""Run an optimizer at many step sizes at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
import optax

from jaxglm.analysis.sweeps import outcomes
from jaxglm.analysis.sweeps.plans import Study
from jaxglm.analysis.sweeps.results import COLUMNS, Sweep, Sweeps
from jaxglm.analysis.sweeps.runs import Trace, recorded_steps, run_all
from jaxglm.analysis.sweeps.theory import Theory
from jaxglm.analysis.sweeps.variants import variants_of
from jaxglm.arrays import Array, PyTree
from jaxglm.design.threads import single_threaded_blas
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

    A run has converged if it stays within `tolerance`·(f(w0) − min f) of the best value known. The best step size
    has the lowest mean over seeds of the final loss, or of the metric named by `select`.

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

    with _precision(f, w0, dtype):
        plans = Study(f, w0, data, has_aux, penalty, metrics or {}, seed_list, dtype).plans(variants, step_sizes)
        names = plans[0].course.names
        _check_names(names, select, [*variants[0].labels])
        if record_every is None:
            recorded = recorded_steps(plans, steps)
        else:
            recorded = np.append(np.arange(0, steps, require_count("record_every", record_every)), steps)
        with progress("Sweeping", steps * len(seed_list) * sum(len(plan.descents) for plan in plans)) as advance:
            traces = run_all(plans, seed_list, recorded, advance)
        results = {}
        for theory in dict.fromkeys(plan.theory for plan in plans):
            own = [run for run in zip(variants, plans, traces, strict=True) if run[1].theory is theory]
            goal, known = _goal(theory, [trace for _, _, trace in own], recorded, tolerance)
            for variant, plan, trace in own:
                verdicts = outcomes.classify(trace, recorded, goal, plan.course.is_noisy)
                results[variant.key] = Sweep(
                    step_sizes=np.repeat(plan.step_sizes, len(seed_list)),
                    seeds=np.tile(seed_list.astype(int), len(plan.step_sizes)),
                    settings=variant.labels,
                    params=trace.params,
                    losses=trace.losses,
                    metrics=trace.metrics(names),
                    recorded_steps=recorded,
                    outcomes=verdicts,
                    steps_to_converge=outcomes.steps_to_converge(trace, recorded, goal, verdicts),
                    select=None if select == "loss" else select,
                    noisy=plan.course.is_noisy,
                    minimum=goal.lowest,
                    has_minimum=goal.has_minimum,
                    rounding=float(goal.noise(trace.losses[:, 0]).max()),
                    **known,
                )
    return Sweeps({each.key: results[each.key] for each in variants}) if variants[0].labels else results[()]


def _goal(
    theory: Theory, traces: list[Trace], recorded: np.ndarray, tolerance: float
) -> tuple[outcomes.Goal, dict[str, Any]]:
    """What the runs on one function are measured against, and what theory says about it where it says anything."""
    trace = jax.tree.map(lambda *parts: np.concatenate(parts), *traces)
    losses = np.where(outcomes.ran_away(trace, recorded)[:, None], trace.losses[:, :1], trace.losses)
    lowest, best = float(losses.min()), losses[:, -1].argmin()
    eps = max(float(jax.numpy.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(trace.params))
    if not isinstance(theory.f, Objective):
        theory.evaluations = max(50, len(losses) * recorded[-1] / 32)
    if not theory.applies:
        return outcomes.Goal(lowest, abs(lowest), eps, tolerance, None, False), {}
    end = theory.landscape.flatten(jax.tree.map(lambda leaf: leaf[best], trace.params))
    theory.search_below(losses[best, -1], end)
    minimum, start = theory.minimum, theory.landscape.start
    known = {"newton_losses": minimum.newton_losses, "global_threshold": theory.global_threshold}
    # Of many minima, the curvature matters only at one that the runs are heading for.
    if theory.looks_convex or np.linalg.norm(end - minimum.point) <= np.linalg.norm(start - minimum.point) / 2:
        known["local_threshold"] = theory.local_threshold
    # A network can have one valley that leads to infinity, and a minimum in another.
    has_minimum = True if minimum.attained else False if minimum.recedes and theory.looks_convex else None
    lowest = minimum.value if minimum.attained else min(minimum.value, lowest)
    eps, size = max(eps, theory.landscape.eps), max(minimum.size, abs(lowest))
    convex = isinstance(theory.f, Objective) and theory.f.family.is_builtin
    return outcomes.Goal(lowest, size, eps, tolerance, has_minimum, convex), known


@contextmanager
def _precision(f: Callable[..., Any], w0: PyTree, dtype: np.dtype | None) -> Iterator[None]:
    """An objective's minimum is found in float64, even for runs in float32. Those multiply as JAX does by default."""
    dtypes = [dtype] if dtype else [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(w0)]
    wide = isinstance(f, Objective) or any(each is not None and each == np.float64 for each in dtypes)
    products = jax.default_matmul_precision.value or ("default" if isinstance(f, Objective) and dtype == "f4" else None)
    with (
        jax.enable_x64(wide or jax.enable_x64.value),
        jax.default_matmul_precision(products),
        np.errstate(all="ignore"),
        single_threaded_blas() if isinstance(f, Objective) else nullcontext(),  # idle BLAS threads would slow XLA's
    ):
        yield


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
