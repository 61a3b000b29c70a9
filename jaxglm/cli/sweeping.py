"""What `jaxglm sweep` runs, prints and draws."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxglm.analysis.sweeps import Sweep, sweep
from jaxglm.cli.output import as_json, records
from jaxglm.design.entries import dense, entries
from jaxglm.errors import InputError, unknown
from jaxglm.families.lookup import resolve
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.inputs.responses import response_for
from jaxglm.inputs.tables.frames import Frame
from jaxglm.objectives.building import objective
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_size
from jaxglm.storage.atomic import replacing

_OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adagrad": optax.adagrad,
    "rmsprop": optax.rmsprop,
}


def run(
    formula: str, table: Frame, step_size: Sequence[float], steps: int, optimizer: str, batch_size: int, **options: Any
) -> Sweep:
    if optimizer not in _OPTIMIZERS:
        raise unknown("optimizer", optimizer, _OPTIMIZERS)
    rows = {name: options.pop(name) for name in ("weights", "offset", "exposure", "trials")}
    f, zeros = _objective_and_start(intake(formula, table, **rows), **options)
    sizes = list(step_size) or None
    return sweep(f, zeros, sizes, steps=steps, optimizer=_OPTIMIZERS[optimizer], batch_size=batch_size)


def _objective_and_start(
    problem: Problem, family: str, l2: float, standardize: bool, **family_options: Any
) -> tuple[Objective, np.ndarray]:
    """The mean loss, and zeros. Unlike `fit`, this does not shift the columns, since that changes the descent."""
    require_size("l2", l2, zero=True)
    require_finite(problem.design, problem.encoder.terms)
    resolved = resolve(family, **family_options)
    if resolved.has_layout:
        raise InputError(
            f"sweep starts from zeros, which does not suit the {family} family. Use jaxglm.sweep in Python."
        )
    y, weights, offset, classes = response_for(problem, resolved)
    X: Any = problem.design
    if standardize and X.shape[1]:
        X = dense(entries(X))
        centred = X - np.average(X, axis=0, weights=weights)
        spread = np.sqrt(np.average(centred**2, axis=0, weights=weights))
        # Without an intercept, centring would change the model.
        X = (centred if problem.intercept else X) / np.where(np.ptp(X, axis=0) > 0, spread, 1)
    f = objective(
        X, y, family=family, weights=weights, offset=offset, intercept=problem.intercept, l2=l2, **family_options
    )
    by_class = [len(classes)] if classes is not None and resolved.has_classes else []
    return f, np.zeros((len(problem.terms), *by_class))


def report(result: Sweep, *, json: bool) -> str:
    runs = {
        "step_size": result.step_sizes,
        "outcome": result.outcomes,
        "final_loss": result.losses[:, -1],
        "steps_to_converge": np.ceil(np.where(result.outcomes == "converged", result.steps_to_converge, np.nan)),
    }
    if json:
        thresholds = ("observed_threshold", "local_threshold", "global_threshold")
        figures = ("best_step_size", "minimum", "has_minimum", *thresholds)
        return as_json({name: getattr(result, name) for name in figures} | {"runs": records(runs)}, indent=2)
    lines = [f"{'step size':>10}  {'outcome':12}{'final loss':>13}  steps to converge"]
    for size, outcome, loss, steps in zip(*runs.values(), strict=True):
        lines.append(f"{size:10.3g}  {outcome:12}{loss:13.6g}" + ("" if np.isnan(steps) else f"{steps:19,.0f}"))
    return "\n".join([*lines, "", str(result)])


def draw(result: Sweep, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for kind, ax in zip(("curves", "final"), figure.subplots(1, 2), strict=True):
        result.plot(kind, ax=ax)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:], dpi=150)
