"""The one way in for every model."""

from typing import Any

from jaxglm.errors import InputError
from jaxglm.inputs.matrices import matrix_problem
from jaxglm.inputs.problem import Problem


def intake(X: Any, y: Any, *, intercept: bool = True, **columns: Any) -> Problem:
    """Check `(X, y)` or `(formula, data)`. `columns` are weights, offset, exposure, trials and cluster.

    X itself is not scanned for NaN and infinity, which would cost a pass: see `require_finite`.
    """
    problem = matrix_problem(X, y, columns, intercept)
    if problem.design.shape[0] == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")
    return problem
