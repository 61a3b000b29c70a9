"""Arrays and nested lists as input."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.devices import is_on_accelerator
from jaxglm.design.streamed import from_memory_map
from jaxglm.errors import InputError
from jaxglm.inputs.problem import Encoder, Problem, Rows
from jaxglm.inputs.vectors import as_numbers, as_vector, declared_order, row_columns


@dataclass(frozen=True)
class MatrixEncoder(Encoder):
    """Columns are known by their position."""

    n_columns: int

    @cached_property
    def terms(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"x{column}" for column in range(self.n_columns))

    def encode(self, new: Any, columns: Mapping[str, Any], unseen: str = "error") -> Rows:
        design = as_design(new, flat_is_row=self.n_columns > 1)
        if design.shape[1] != self.n_columns:
            raise InputError(
                f"The new data have {design.shape[1]} columns, but the model was fitted on {self.n_columns}. "
                "Pass the same columns in the same order, without a column of ones."
            )
        return Rows(design, row_columns(columns, design.shape[0], design=design))


def matrix_problem(X: Any, y: Any, columns: Mapping[str, Any], intercept: bool) -> Problem:
    design = as_design(X)
    n, p = design.shape
    response, checked = as_vector(y, "y", n, design), row_columns(columns, n, design=design)
    classes = declared_order(y)
    is_ordered = classes is not None and getattr(y.dtype, "ordered", True)  # a polars enum always is
    return Problem(design, MatrixEncoder(p), response, checked, intercept, "y", classes, is_ordered=is_ordered)


def as_design(X: Any, flat_is_row: bool = False) -> Design:
    """X without a copy wherever it is an array of numbers already. A flat X is one column, or one row."""
    if isinstance(X, Design):
        return X
    if hasattr(X, "tocsr"):
        from jaxglm.design.sparse import sparse_design

        return sparse_design(X)
    on_devices = is_on_accelerator(X)
    values: Any = X if on_devices or _is_mapped(X) else as_numbers(X, "X")
    if values.ndim > 2:
        raise InputError(f"X has shape {values.shape}, but must be rows × columns. Flatten each row first.")
    if values.ndim < 2:
        values = values.reshape((1, -1) if flat_is_row else (-1, 1))
    if on_devices:
        from jaxglm.design.sharded import from_device_array

        return from_device_array(values)
    return from_memory_map(values) if isinstance(values, np.memmap) else Dense(values)


def _is_mapped(X: Any) -> bool:
    return isinstance(X, np.memmap) and X.dtype.kind in "biuf"
