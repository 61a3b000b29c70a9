"""Tables as input: learn an encoding from one, and apply it to that one or to any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, listing, warn
from jaxglm.inputs.columns import Column
from jaxglm.inputs.expressions import coding_of, expression_of
from jaxglm.inputs.formulas import Factor, Formula, full_rank_products, parse
from jaxglm.inputs.frames import Frame, as_frame
from jaxglm.inputs.intake import is_table
from jaxglm.inputs.levels import as_categories, learn_levels
from jaxglm.inputs.numerals import MISSING, as_numeric, require_categories
from jaxglm.inputs.problem import INTERCEPT, Encoder, Problem, Rows
from jaxglm.inputs.products import Product, design_of, term_names
from jaxglm.inputs.selection import Selection
from jaxglm.inputs.variables import Parts, Variable, variable_of


@dataclass(frozen=True, eq=False)
class TableEncoder(Encoder):
    """Columns are known by their name."""

    variables: tuple[Variable, ...]
    products: tuple[Product, ...]
    intercept: bool = True
    formula: str | None = None
    response: Variable | None = None
    numeric: tuple[str, ...] = ()  # the columns that held numbers
    # Those that held text, each with its levels that a file would otherwise take for missing values.
    text: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @cached_property
    def terms(self) -> tuple[str, ...]:  # type: ignore[override]
        return term_names(self.variables, self.products)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that a prediction reads."""
        return _columns(self.variables)

    def encode(self, new: Any, columns: Mapping[str, Any]) -> Rows:
        rows = self._select(self._frame(new), self.variables, columns)
        return Rows(self._design(rows), rows.row_columns(), rows.complete)

    def problem(self, data: Any, columns: Mapping[str, Any]) -> Problem:
        """More rows with their response, such as one batch of a large file. Dropped rows raise no warning."""
        assert self.response is not None
        rows = self._select(self._frame(data), (*self.variables, self.response), columns)
        return self._problem(rows, columns)

    def recode(self, problem: Problem) -> Design:
        positions = {term: index for index, term in enumerate(problem.encoder.terms)}
        if problem.encoder.terms == self.terms or not positions.keys() >= set(self.terms):
            return problem.design
        return problem.design.take_columns(np.array([positions[term] for term in self.terms]))

    def _frame(self, new: Any) -> Frame:
        if isinstance(new, pd.Series) and self.columns and set(self.columns) <= set(map(str, new.index[:10_000])):
            new = new.to_dict()  # one row of a frame
        elif self.formula is None and not is_table(new):
            values = np.asarray(new, None if isinstance(new, np.ndarray) else object)
            values = values.reshape((1, -1) if len(self.columns) > 1 else (-1, 1)) if values.ndim < 2 else values
            if values.shape[1:] != (len(self.columns),):
                raise InputError(
                    f"The new data have shape {values.shape}, but the model was fitted on {len(self.columns)} "
                    f"columns: {listing(self.columns)}. Pass a table with those."
                )
            new = dict(zip(self.columns, values.T, strict=True))
        return as_frame(new, self.text)

    def _select(self, frame: Frame, variables: Sequence[Variable], options: Mapping[str, Any]) -> Selection:
        rows = Selection(frame, _columns(variables), options)
        if rows.n_rows:
            # Where a column only supplies levels, text is matched to them as it stands.
            computed_on = _columns([v for v in variables if v.expression and not v.expression.is_column])
            for name in set(computed_on).intersection(self.numeric):
                rows.data[name] = as_numeric(rows.data[name], rows.places)
            rows.computed = [variable.compute(rows.data, rows.places) for variable in variables]
            rows.drop_missing()
        return rows

    def _design(self, rows: Selection) -> Design:
        if not rows.n_rows:
            return Dense(np.empty((0, len(self.terms))))
        values = [
            [as_numeric(parts[label], rows.places).values for label in variable.labels]
            if variable.levels is None
            else variable.levels.codes(as_categories(parts[""]), rows.places)
            for variable, parts in zip(self.variables, rows.computed, strict=False)
        ]
        return design_of(self.variables, self.products, values, rows.n_rows)

    def _problem(self, rows: Selection, options: Mapping[str, Any]) -> Problem:
        if self.response is None:
            y = rows.options["y"]
        else:
            y = rows.computed[-1][""] if rows.computed else Column(self.response.name, np.empty(0))
        if y.levels is None:
            y = as_numeric(y, rows.places)
        return Problem(
            self._design(rows),
            self,
            y.to_array(),
            rows.row_columns(),
            self.intercept,
            y.name,
            tuple(y.levels or ()) if y.declared else None,
            {option: name for option, name in options.items() if isinstance(name, str)},
            rows.complete,
            rows.places,
        )


def table_problem(X: Any, y: Any, options: Mapping[str, Any], intercept: bool) -> Problem:
    """From `(formula, data)` or `(table, y)`, where y is values or a column's name."""
    if isinstance(X, str):
        frame = as_frame(y)
        encoder, rows = _learn(_formula(X, frame.names, options), frame, options, intercept, False)
    else:
        if isinstance(y, str) and "~" in y:
            raise InputError("The formula comes first and the data second, as in fit('y ~ x', data, ...).")
        frame, named = as_frame(X), isinstance(y, str)
        terms = tuple((Factor(name),) for name in _unclaimed(frame.names, [y, *options.values()]))
        formula = Formula(Factor(y) if named else None, terms)
        encoder, rows = _learn(formula, frame, {**options, "y": None if named else y}, intercept, False)
        if not named and isinstance(name := getattr(y, "name", None), str) and name:
            rows.options["y"] = replace(rows.options["y"], name=name)
    if rows.n_dropped:
        warn(f"Dropped {rows.n_dropped:,} of {frame.n_rows:,} rows with missing values: {_holes(rows)}.")
    return encoder._problem(rows, options)


def learn_encoder(
    formula: str,
    data: Any,
    *,
    intercept: bool = True,
    keep_unused_levels: bool = False,
    options: Mapping[str, Any] | None = None,
) -> TableEncoder:
    """Levels and the transforms' states, from the complete rows of `data`.

    With `keep_unused_levels`, a categorical column keeps all of its declared levels, so `data` can be a sample.
    """
    frame, options = as_frame(data), options or {}
    return _learn(_formula(formula, frame.names, options), frame, options, intercept, keep_unused_levels)[0]


def formula_columns(formula: str, names: Sequence[str], options: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """Those of the columns `names` that a formula reads, its response's first. No data are needed."""
    parsed = _formula(formula, tuple(names), options or {})
    factors = [factor for factor in (parsed.response, *parsed.factors) if factor is not None]
    used = [(f.name,) if f.is_column else expression_of(f.name, tuple(names)).columns for f in factors]
    return tuple(dict.fromkeys(name for columns in used for name in columns))


def _formula(text: str, names: tuple[str, ...], options: Mapping[str, Any]) -> Formula:
    formula = parse(text, _unclaimed(names, list(options.values())))
    if formula.response is None or formula.response.is_column:
        return formula
    # formulaic does not see every column inside a response such as log(Solar.R), and a dot would include it.
    used = expression_of(formula.response.name, names).columns
    return parse(text, _unclaimed(names, [*options.values(), *used]))


def _unclaimed(names: tuple[str, ...], options: Sequence[Any]) -> tuple[str, ...]:
    """A column that gives the weights, say, is not also a predictor unless the formula names it."""
    claimed = {option for option in options if isinstance(option, str)}
    return tuple(name for name in names if name not in claimed)


def _learn(
    formula: Formula, frame: Frame, options: Mapping[str, Any], intercept: bool, keep_unused: bool
) -> tuple[TableEncoder, Selection]:
    factors, intercept = formula.factors, intercept and formula.intercept
    variables = [variable_of(factor, frame) for factor in (*factors, formula.response) if factor is not None]
    rows = Selection(frame, _columns(variables), options)
    _require_rows(rows)
    for index, variable in enumerate(variables):
        variables[index], parts = variable.learn(rows.data, rows.places, is_response=index == len(factors))
        rows.computed.append(parts)
    rows.drop_missing()
    _require_rows(rows)
    response = None if formula.response is None else variables.pop()
    if response is not None and response.labels != ("",):
        raise InputError(f"The response {response.name} has several columns. Fit one at a time.")
    if response is None or not response.is_marked:
        require_categories(rows.options["y"] if response is None else rows.computed[-1][""], rows.places, warns=False)
    variables = [_with_levels(v, parts, rows, keep_unused) for v, parts in zip(variables, rows.computed, strict=False)]
    if intercept and any(variable.name == INTERCEPT and variable.levels is None for variable in variables):
        raise InputError(f"The data have a column {INTERCEPT!r}, which the model adds itself. Pass intercept=False.")
    numbering = {factor: index for index, factor in enumerate(factors)}
    terms = tuple(tuple(numbering[factor] for factor in term) for term in formula.terms)
    products = full_rank_products(terms, tuple(variable.levels is not None for variable in variables), intercept)
    numeric = tuple(name for name, column in rows.data.items() if column.is_numeric)
    text = {name: tuple(sorted(MISSING.intersection(c.levels or ()))) for name, c in rows.data.items() if c.is_text}
    return TableEncoder(tuple(variables), products, intercept, formula.text, response, numeric, text), rows


def _with_levels(variable: Variable, parts: Parts, rows: Selection, keep_unused: bool) -> Variable:
    """The variable with its levels, if it is categorical."""
    if "" not in parts or not (variable.is_marked or parts[""].levels is not None):
        return variable
    coding = None, None
    if variable.expression is not None and variable.is_marked:
        coding = coding_of(variable.name, variable.expression, variable.names)
    else:
        require_categories(parts[""], rows.places)
    guessed = not (variable.is_marked or parts[""].declared)
    parts[""] = as_categories(parts[""])
    levels = learn_levels(parts[""], *coding, keep_unused)
    if guessed and len(levels.values) > max(20, 0.9 * rows.n_rows):
        raise InputError(
            f"Column {variable.name!r} has {len(levels.values):,} different texts in {rows.n_rows:,} rows, such as "
            f"{listing(levels.values[:2])}, so it is an identifier and not a category. Leave it out, or write "
            "C(...) around it in a formula for a coefficient for each."
        )
    return replace(variable, levels=levels)


def _columns(variables: Sequence[Variable]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for variable in variables for name in variable.columns))


def _require_rows(rows: Selection) -> None:
    if rows.n_rows == 0 and rows.holes:
        raise InputError(f"Every row has a missing value ({_holes(rows)}), so no rows are left. Use other columns.")
    if rows.n_rows == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")


def _holes(rows: Selection) -> str:
    worst = sorted(rows.holes, key=lambda name: -rows.holes[name])
    return ", ".join(f"{rows.holes[name]:,} in {name!r}" for name in worst[:8]) + ", ..." * (len(worst) > 8)
