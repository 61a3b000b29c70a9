"""The one way in for every model."""

import os
from collections.abc import Mapping
from typing import Any

from jaxglm.errors import InputError
from jaxglm.inputs.arrays import matrix_problem
from jaxglm.inputs.problem import Problem


def intake(X: Any, y: Any, *, intercept: bool = True, **columns: Any) -> Problem:
    """Check `(X, y)` or `(formula, data)`. `columns` are weights, offset, exposure, trials and cluster.

    A table loses its rows with missing values, with a warning. An array X is not scanned for NaN and infinity,
    which would cost a pass: see `require_finite`.
    """
    if is_table(X):
        from jaxglm.inputs.formulas.learning import table_problem

        return table_problem(X, y, columns, intercept)
    problem = matrix_problem(X, y, columns, intercept)
    if problem.design.shape[0] == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")
    return problem


def is_table(data: Any) -> bool:
    """Whether this is a formula, a path or anything with named columns. No library is imported to find out."""
    if hasattr(data, "tocsr"):  # one of SciPy's sparse formats is a dict
        return False
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    if hasattr(data, "iloc") or hasattr(data, "to_arrow"):
        return hasattr(data, "columns") or bool(isinstance(data.name, str) and data.name)
    fields = getattr(getattr(data, "dtype", None), "names", None)
    return isinstance(data, str | os.PathLike | Mapping) or bool(fields) or hasattr(type(data), "schema")
