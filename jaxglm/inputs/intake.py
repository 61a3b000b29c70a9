"""The one way in for every model."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.arrays import namespace
from jaxglm.design.devices import is_on_accelerator
from jaxglm.errors import InputError
from jaxglm.inputs.arrays import matrix_problem
from jaxglm.inputs.kinds import are_formulas, is_table
from jaxglm.inputs.problem import Encoder, Problem
from jaxglm.inputs.responses import factorise
from jaxglm.inputs.vectors import as_numbers

_MOST_WAYS = 5  # a longer list of texts labels the rows


def intake(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    every_level: Any = False,
    fitted: Encoder | None = None,
    unseen: str = "error",
    absorbs: bool = False,
    soft: bool = False,
    **columns: Any,
) -> Problem:
    """Check `(X, y)` or `(formula, data)`. `columns` are weights, offset, exposure, trials and cluster.

    A table loses its rows with missing values, with a warning. An array X is not scanned for NaN and infinity,
    which would cost a pass: see `require_finite`. Several clusterings become one array of codes, rows × ways.

    `every_level` is for a penalty, which would favour a baseline: True, or the user's `penalty_factors`.
    With a model's `fitted` encoder a table is read as that model reads it, and nothing is learnt.
    Only a caller that `absorbs` takes a formula with a bar.
    With `soft`, y may be rows × classes.
    """
    if soft and not (isinstance(X, str) or are_formulas(X)) and _is_matrix(y):
        rows = np.arange(len(y))
        problem = intake(X, rows, intercept=intercept, every_level=every_level, fitted=fitted, unseen=unseen, **columns)
        shares, names = y if is_on_accelerator(y) else as_numbers(y, "Y"), getattr(y, "columns", None)
        shares = shares if problem.complete is None else shares[problem.complete]
        return replace(problem, response=shares, is_soft=True, declared_classes=None if names is None else tuple(names))
    ways = {f"cluster[{index}]": way for index, way in enumerate(_ways(columns.get("cluster"), X))}
    if ways:
        columns = {**columns, "cluster": ways.popitem()[1] if len(ways) == 1 else None, **ways}
    if is_table(X):
        from jaxglm.inputs.formulas.learning import table_problem

        problem = table_problem(X, y, columns, intercept, every_level, fitted, unseen)
        if problem.encoder.width > len(problem.encoder.terms) and not absorbs and fitted is None:
            raise InputError(
                "Absorbed effects, after the formula's |, are only for a plain `fit` with one predictor: no penalty, "
                "bounds, firth=, features=, solver=, start= or refits. Leave that out, or write the factors as terms, "
                "C(firm). In place of a bootstrap, fit with cluster=. A family of several predictors takes a dict of "
                "formulas, as in {'mean': 'y ~ a', 'zero': '~ b'}."
            )
    else:
        problem = matrix_problem(X, y, columns, intercept)
    if problem.design.shape[0] == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")
    if not ways:
        return problem
    checked, sources = dict(problem.columns), dict[str, Any](problem.sources)
    codes = [factorise(checked.pop(way), way).codes for way in ways]
    with jax.enable_x64(True):
        checked["cluster"] = namespace(*codes).stack(codes, axis=1)
    if all(names := tuple(sources.pop(way, None) for way in ways)):
        sources["cluster"] = names
    return replace(problem, columns=checked, sources=sources)


def _is_matrix(y: Any) -> bool:
    shape = (len(y), *np.shape(y[0])) if isinstance(y, list | tuple) and y else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _ways(cluster: Any, X: Any) -> list[Any]:
    """Each clustering, as a column's name or as labels, if `cluster` lists clusterings and not rows."""
    if hasattr(cluster, "columns"):
        return [cluster[name] for name in getattr(cluster, "column_names", cluster.columns)]
    if not isinstance(cluster, list | tuple):
        return list(cluster.T) if getattr(cluster, "ndim", 1) == 2 else []
    if cluster and isinstance(cluster[0], list | tuple) and len(cluster) > len(cluster[0]):
        return list(map(list, zip(*cluster, strict=True)))
    if any(hasattr(way, "__len__") and not isinstance(way, str | bytes) for way in cluster[:_MOST_WAYS]):
        return list(cluster)
    # The labels of rows repeat, and the names of columns do not.
    are_names = len(cluster) <= _MOST_WAYS and len({way for way in cluster if isinstance(way, str)}) == len(cluster)
    return list(cluster) if are_names and is_table(X) else []
