"""Many responses for the same rows. The intake reads the predictors with each row's number as their response."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.devices import is_on_accelerator
from jaxglm.design.vectors import over_vectors
from jaxglm.errors import InputError, listing, warn
from jaxglm.inputs.kinds import is_table
from jaxglm.inputs.problem import Problem
from jaxglm.inputs.vectors import as_vector, take_column

if TYPE_CHECKING:
    from jaxglm.inputs.tables.frames import Frame

_ROW = "(row)"


class Outputs(NamedTuple):
    names: list[str]
    # (the problem whose response is the row numbers, a response's position) -> that response's problem
    problem: Callable[[Problem, int], Problem]
    numbers: Array | None = None  # rows × responses, if they were given as one array of numbers


def separate_outputs(X: Any, Y: Any) -> tuple[Any, Any, Outputs]:
    """The two arguments for the intake, and the responses."""
    if isinstance(X, str):
        return _from_formula(X, Y)
    if is_table(Y):
        import pandas as pd

        from jaxglm.inputs.opening import as_frame

        frame = as_frame(Y)
        return X, pd.Series(np.arange(frame.n_rows), frame.index), _from_frame(frame, list(frame.data_names))
    if hasattr(Y, "toarray"):
        raise InputError("Y is sparse. Pass Y.toarray(), a few thousand responses at a time if it is large.")
    try:
        values = Y if is_on_accelerator(Y) else np.asanyarray(Y)
    except ValueError:
        raise InputError("The rows of Y differ in length. Give every row the same responses.") from None
    if values.ndim != 2 or not values.size:
        raise InputError(f"Y has shape {values.shape}, but must be rows × responses. For one response, call `fit`.")

    def problem(common: Problem, index: int) -> Problem:
        column = as_vector(over_vectors(take_column, values, index), f"y{index}", len(values), common.design)
        column = column if common.complete is None else column[common.complete]
        return replace(common, response=column, response_name=f"y{index}")

    names = [f"y{index}" for index in range(values.shape[1])]
    return X, np.arange(len(values)), Outputs(names, problem, values if values.dtype.kind in "biuf" else None)


def _from_formula(formula: str, data: Any) -> tuple[str, Any, Outputs]:
    import pandas as pd

    from jaxglm.inputs.opening import as_frame

    left, tilde, right = formula.partition("~")
    if not tilde or not left.strip():
        raise InputError(f"Cannot read the formula {formula!r}. Name the responses' columns, as in 'y1 + y2 ~ a + b'.")
    names = [name.strip().strip("`") for name in re.findall(r"(?:`[^`]*`|[^+])+", left)]
    frame = as_frame(data).spelled_as(names)
    outputs = _from_frame(frame, names)
    kept = [position for position, name in enumerate(frame.names) if name not in names]  # so that no term uses one

    def fetch(index: int) -> pd.Series:
        return frame.fetch(kept[index]) if index < len(kept) else pd.Series(np.arange(frame.n_rows), frame.index)

    labelling = [index for index, position in enumerate(kept) if position in frame.labelling]
    rest = replace(frame, names=(*(frame.names[position] for position in kept), _ROW), fetch=fetch, labelling=labelling)
    if read := frame.batches:
        rest = replace(rest, batches=lambda indices, most_rows: read([kept[index] for index in indices], most_rows))
    return f"`{_ROW}` ~{right}", rest, outputs


def _from_frame(frame: "Frame", names: list[str]) -> Outputs:
    from jaxglm.inputs.tables.columns import column_of

    if not names:
        raise InputError("Y has no columns. Give it one for each response.")
    columns = [column_of(frame.series(name), name, frame.places) for name in names]
    if incomplete := [column.name for column in columns if column.missing is not None]:
        warn(f"Values are missing from {listing(incomplete)}. Each response is fitted on the rows that have it.")

    def problem(common: Problem, index: int) -> Problem:
        column, rows, options = columns[index], np.asarray(common.response, np.intp), common.columns
        if column.missing is not None:  # such a row gets no weight, and another row's value to pass the checks
            present = ~column.missing[rows]
            options = {**options, "weights": present * options.get("weights", 1.0)}
            rows = np.where(present, rows, rows[present.argmax()])
            if "trials" in options:
                options["trials"] = np.where(present, options["trials"], options["trials"][present.argmax()])
            if not present.any():
                return replace(common, columns=options)
        declared = tuple(column.levels or ()) if column.declared else None
        values = column.among(rows).to_array()
        return replace(common, response=values, response_name=column.name, declared_classes=declared, columns=options)

    is_plain = not incomplete and all(column.is_numeric for column in columns)
    return Outputs(names, problem, np.array([column.values for column in columns]).T if is_plain else None)
