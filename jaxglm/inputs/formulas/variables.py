"""A factor of a formula: a column, or an expression of columns together with what it learned in the fit."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.errors import InputError
from jaxglm.inputs.formulas.expressions import Expression, coding_of, evaluate, expression_of, unstorable
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.columns import Column, column_of
from jaxglm.inputs.tables.frames import as_series
from jaxglm.inputs.tables.levels import Levels
from jaxglm.inputs.tables.numerals import require_categories

Parts = dict[str, Column]  # a variable's values, by what follows its name in a term: "", or "[1]", "[2]", ...


@dataclass(frozen=True, eq=False)
class Variable:
    name: str  # as in the formula
    is_column: bool
    columns: tuple[str, ...]  # those of the data that it reads
    names: dict[str, Any] = field(default_factory=dict)  # the caller's constants and functions
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # of its transforms: means, knots
    labels: tuple[str, ...] = ("",)  # the keys of its parts
    levels: Levels | None = None
    short_name: str = ""  # in place of `name`, in the names of its columns

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties, since compiled code cannot be pickled."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @cached_property
    def expression(self) -> Expression:
        if self.is_column:
            return expression_of("x", ("x",))._replace(columns=self.columns)
        return expression_of(self.name, self.columns)

    @property
    def is_marked(self) -> bool:
        """Whether the formula has C(...) around it."""
        return self.expression.coding is not None

    @cached_property
    def coding(self) -> tuple[Any, Any]:
        """The contrasts and the levels that C(...) gives it."""
        return coding_of(self.name, self.expression, self.names)

    @property
    def is_computed(self) -> bool:
        return not isinstance(self.expression.body, ast.Name)

    @property
    def handles_text(self) -> bool:
        return any(map(_handles_text, self.expression.nodes()))

    def column_labels(self, reduced: bool) -> Sequence[str]:
        return self.labels if self.levels is None else self.levels.labels(reduced)

    def width(self, reduced: bool) -> int:
        """How many columns it has. A factor may have too many to spell out for a count."""
        if self.levels is None or (reduced and self.levels.contrasts is not None):
            return len(self.column_labels(reduced))
        return len(self.levels.values) - reduced

    def compute(self, data: Mapping[str, Column], places: Places) -> Parts:
        """Its values for rows that have no missing cell. Transforms without a state learn one."""
        if not self.is_computed:
            return {"": data[self.columns[0]]}
        inputs = self._inputs(data, copy=True)  # which no expression can write through
        result = evaluate(self.name, self.expression.code, inputs, self.names, self.states)
        parts = {}
        for label, values in _split(result).items():
            series = as_series(values, self.name)
            if len(series) != len(inputs[0]):
                raise InputError(f"{self.name} gives {len(series):,} values for {len(inputs[0]):,} rows, not one each.")
            parts[label] = column_of(series, self.name + label, places)
        return parts

    def learn(self, data: Mapping[str, Column], places: Places, is_response: bool) -> tuple["Variable", Parts]:
        """The variable with its transforms' states, and its values."""
        if not self.is_computed:
            return self, self.compute(data, places)
        self.require_numbers(data, places)
        parts = self.compute(data, places)
        learned = replace(self, states=_storable(self.states), labels=tuple(parts))
        if not is_response and unstorable(self.expression, self.names):  # the storable functions all pass
            learned._require_rowwise(data, parts, places)
        return learned, parts

    def learn_states(self, data: Mapping[str, Column]) -> None:
        """Fill in `states` alone, in less memory than `learn` needs. `data` must not be the caller's own."""
        inputs, is_call = self._inputs(data, copy=False), isinstance(self.expression.body, ast.Call)
        evaluate(self.name, self.expression.code, inputs, self.names, self.states, only_learn=is_call)

    def require_numbers(self, data: Mapping[str, Column], places: Places) -> None:
        """Name the cell that made a column of numbers text, before arithmetic on it fails less clearly."""
        if not self.handles_text:
            for name in self.columns:
                require_categories(data[name], places, warns=False)

    def _inputs(self, data: Mapping[str, Column], copy: bool) -> list[pd.Series]:
        return [_widened(data[name], self.is_marked, copy).to_series() for name in self.columns]

    def _require_rowwise(self, data: Mapping[str, Column], parts: Parts, places: Places) -> None:
        n = len(data[self.columns[0]].values)
        # A cap or a threshold at a quantile only shows in the tails.
        numbers = [data[name].values for name in self.columns if data[name].is_numeric]
        for row in {0, n // 2, n - 1, *(int(at) for x in numbers for at in (x.argmin(), x.argmax()))}:
            alone = self.compute({name: data[name].among(np.array([row])) for name in self.columns}, places)
            if list(alone) != list(parts) or not all(_agree(parts[key], row, alone[key]) for key in parts):
                raise InputError(
                    f"The value of {self.name} in one row depends on the other rows, so predictions for new data "
                    "would be wrong. Use center(...) or scale(...), which remember the fitted data, or compute it "
                    "as a column first."
                )


def columns_of(variables: Iterable[Variable]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for variable in variables for name in variable.columns))


def _widened(column: Column, whole: bool, copy: bool) -> Column:
    """Integers would overflow silently in a power. In C(...) they stay whole, for the levels' names."""
    if not column.is_numeric or column.values.dtype.kind == "b":
        return column
    dtype = np.int64 if whole and column.values.dtype.kind != "f" else np.float64
    return replace(column, values=column.values.astype(dtype, copy=copy))


def _split(result: Any) -> dict[str, Any]:
    names = getattr(getattr(result, "__formulaic_metadata__", None), "column_names", None)
    result = getattr(result, "__wrapped__", result)
    if isinstance(result, dict | pd.DataFrame):
        return {f"[{key}]": values for key, values in result.items() if not str(key).startswith("__")}
    if np.ndim(result) == 2:
        columns = np.asarray(result).T
        return {f"[{key}]": values for key, values in zip(names or range(len(columns)), columns, strict=True)}
    return {"": result}


def _handles_text(node: ast.AST) -> bool:
    is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_string or (isinstance(node, ast.Attribute) and node.attr in ("str", "astype", "map", "to_numeric"))


def _agree(column: Column, row: int, alone: Column) -> bool:
    is_missing = column.missing is not None and bool(column.missing[row])
    if is_missing or alone.missing is not None:
        return is_missing and alone.missing is not None
    a, b = column.value(row), alone.value(0)
    return bool(np.isclose(a, b, rtol=1e-9, atol=0) if column.is_numeric and alone.is_numeric else a == b)


def _storable(state: Any) -> Any:
    """Dicts with text keys, tuples, arrays and Python's own numbers."""
    if isinstance(state, dict):
        if state and set(state) == set(range(len(state))):
            return tuple(_storable(state[index]) for index in range(len(state)))
        return {key: _storable(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return tuple(map(_storable, state))
    return state.item() if isinstance(state, np.generic | np.ndarray) and state.ndim == 0 else state
