"""What `fit`, `fit_path`, `bootstrap` and `fit_many` all do first: check their common options and read the data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.errors import InputError
from jaxglm.estimation.bounds import checked_bounds
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.optimum import NonFiniteStart
from jaxglm.estimation.penalty_factors import checked_factors, checked_groups
from jaxglm.estimation.setup import Setup, prepare
from jaxglm.families.base import CLASSES, Family, traced_family
from jaxglm.families.lookup import resolve
from jaxglm.forks import claim_runtime
from jaxglm.inputs.intake import intake
from jaxglm.inputs.kinds import are_formulas
from jaxglm.inputs.predictors import in_order, with_layout
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.options import refuse_mistyped, require_count, require_size


@contextmanager
def prepared(
    function: Callable[..., object],
    given: Mapping[str, Any],
    *,
    labels: str = "",
    with_response: bool = True,
    absorbs: bool = False,
) -> Iterator[tuple[Setup, Options]]:
    """Compute in float64 on what `function` was `given`: its arguments by name, as `locals()` has them.

    `labels` names the argument that groups the rows for resampling. Without the response, y is only a stand-in,
    and the caller puts each real one into the objective.
    """
    refuse_mistyped(given["mistyped"], function)
    family = resolve(given["family"], given["link"], **{name: given[name] for name in ("power", "theta", "threshold")})
    l1, l2 = (require_size(name, given[name], zero=True) for name in ("l1", "l2"))
    bounds, penalty_groups = given.get("bounds"), given.get("penalty_groups")
    if penalty_groups is not None and (bounds is not None or not l1):
        raise InputError(
            "penalty_groups= says what the lasso drops together. It needs a lasso penalty, and no bounds=."
        )
    firth, max_steps = given.get("firth", False), require_count("max_steps", given["max_steps"])
    if l1 and firth:
        raise InputError("l1= makes a kink at zero, so it does not go with firth=. Leave one of them out.")
    if family.has_layout and not with_response:
        raise InputError(f"fit_many does not take the {family.name} family's several predictors. Call fit for each.")
    if are_formulas(given["X"]) and given["features"] is not None:
        raise InputError("features= maps one formula's columns. With several, write poly(...) or bs(...) in each.")
    claim_runtime()
    absorbs = absorbs and bounds is None and not (l1 or l2 or firth or family.is_vector) and given["features"] is None
    problem = _read(given, family, labels or "cluster", penalised=l1 > 0 or l2 > 0, absorbs=absorbs)
    groups = None
    if labels and "cluster" in problem.columns:
        columns = dict(problem.columns)
        groups, problem = columns.pop("cluster"), replace(problem, columns=columns)
        if groups.ndim > 1:
            raise InputError(f"{labels}= takes one label for each row here, not {groups.shape[1]}. Give one column.")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        if given["features"] is not None:
            from jaxglm.features import with_features

            problem = with_features(problem, given["features"])
        problem = with_layout(problem, family) if family.has_layout else problem
        setup = prepare(problem, traced_family(family), with_response=with_response)
        setup = setup if groups is None else replace(setup, labels=groups)
        factors = checked_factors(given["penalty_factors"], problem)
        bounds, column_groups = checked_bounds(bounds, setup), checked_groups(penalty_groups, setup)
        options = Options(
            l1, l2, factors, given["standardize"], firth, max_steps=max_steps, bounds=bounds, groups=column_groups
        )
        try:
            yield setup, options
        except NonFiniteStart:
            require_finite(problem.design, problem.encoder.terms)
            raise


def _read(given: Mapping[str, Any], family: Family, labels: str, penalised: bool, absorbs: bool) -> Problem:
    columns = {name: given[name] for name in ("weights", "offset", "exposure", "trials")}
    columns["cluster"] = given.get(labels)
    every_level = penalised and (True if given["penalty_factors"] is None else given["penalty_factors"])
    X, y, intercept = given["X"], given["y"], given["intercept"]
    X, columns["soft"] = in_order(X, family) if are_formulas(X) else X, family.support is CLASSES
    if family.predictors and hasattr(every_level, "items"):  # the formulas know their terms without the predictor
        every_level = {str(name).partition(": ")[2]: factor for name, factor in every_level.items()}
    try:  # the intake reads a cluster column as labels, and drops rows from it in step with the rest
        return intake(X, y, intercept=intercept, every_level=every_level, absorbs=absorbs, **columns)
    except InputError as error:
        if labels == "cluster" or not str(error).startswith("cluster"):
            raise
        raise InputError(str(error).replace("cluster", labels, 1)) from None
