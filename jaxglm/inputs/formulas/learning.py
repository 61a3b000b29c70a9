"""From a table to a problem: what its encoder learns, from all of its columns at once or from one at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.errors import InputError, warn
from jaxglm.inputs.formulas.batches import Batches, is_large
from jaxglm.inputs.formulas.encoder import TableEncoder
from jaxglm.inputs.formulas.expressions import coding_of, expression_of
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.terms import Factor, Formula, full_rank_products, parse
from jaxglm.inputs.formulas.variables import Parts, Variable, columns_of, variable_of
from jaxglm.inputs.problem import INTERCEPT, Problem
from jaxglm.inputs.tables.frames import Frame, as_frame
from jaxglm.inputs.tables.levels import as_categories, check_guessed, learn_levels
from jaxglm.inputs.tables.numerals import MISSING, as_numeric, require_categories


def table_problem(X: Any, y: Any, options: Mapping[str, Any], intercept: bool) -> Problem:
    """From `(formula, data)` or `(table, y)`, where y is values or a column's name."""
    sources = {option: name for option, name in options.items() if isinstance(name, str)}
    if isinstance(X, str):
        if "~" not in X:
            parse(X, ())  # so that a path given first is refused as a formula, before anything is opened
        frame = as_frame(y)
        formula = _formula(X, frame.names, list(sources.values()))
        for name in formula.named:  # or a slip in `. - id` would leave that column in
            frame.position(name)
    elif isinstance(y, str):
        frame = as_frame(X)
        if "~" in y and y not in frame.names:
            raise InputError("The formula comes first and the data second, as in fit('y ~ x', data, ...).")
        formula = Formula(Factor(y), tuple((Factor(n),) for n in _others(frame.names, [y, *sources.values()])))
    else:
        frame, options = as_frame(X), {**options, "y": () if y is None else y}
        formula = Formula(None, tuple((Factor(name),) for name in _others(frame.names, list(sources.values()))))
    formula = formula._replace(intercept=intercept and formula.intercept)
    variables = [variable_of(factor, frame) for factor in formula.factors]
    response = None if formula.response is None else variable_of(formula.response, frame)
    learn = _learn_in_batches if is_large(frame, columns_of(variables)) else _learn_at_once
    encoder, rows, design = learn(formula, frame, variables, response, options)

    column = rows.options["y"] if response is None else rows.computed[-1][""]
    if response is None and isinstance(label := getattr(y, "name", None), str) and label:
        column = replace(column, name=label)
        if label in rows.data and np.array_equal(rows.data[label].to_array(), column.to_array()):
            raise InputError(f"The response {label!r} is also a column of X. Remove it, or pass y={label!r}.")
    if response is None or not response.is_marked:
        require_categories(column, rows.places, warns=False)
    column = as_numeric(column, rows.places) if column.levels is None else column
    if rows.complete is not None:
        dropped = frame.n_rows - rows.n_rows
        warn(f"Dropped {dropped:,} of {frame.n_rows:,} rows with missing values: {rows.describe_holes()}.")
    classes = tuple(column.levels or ()) if column.declared else None
    values, columns = column.to_array(), rows.row_columns()
    return Problem(
        design, encoder, values, columns, formula.intercept, column.name, classes, sources, rows.complete, rows.places
    )


def _formula(text: str, names: tuple[str, ...], claimed: Sequence[str]) -> Formula:
    formula = parse(text, _others(names, claimed))
    if formula.response is None or formula.response.is_column:
        return formula
    # formulaic does not see every column inside a response such as log(Solar.R), and a dot would include it.
    return parse(text, _others(names, [*claimed, *expression_of(formula.response.name, names).columns]))


def _others(names: tuple[str, ...], claimed: Sequence[str]) -> tuple[str, ...]:
    """A column that gives the weights, say, is not also a predictor unless the formula names it."""
    return tuple(name for name in names if name not in claimed)


def _learn_at_once(
    formula: Formula, frame: Frame, variables: list[Variable], response: Variable | None, options: Mapping[str, Any]
) -> tuple[TableEncoder, Selection, Design]:
    """Transforms learn from the rows without a missing cell, and levels from those that then have every value."""
    rows = Selection(frame, columns_of([*variables, response] if response else variables), options)
    _require_rows(rows)
    if rows.complete is not None:
        _name_dropped_words(frame, variables, rows)
    variables = [_learn(variable, rows) for variable in variables]
    response = response and _learn(response, rows, is_response=True)
    rows.drop_missing()
    _require_rows(rows)
    variables = [_with_levels(v, parts, rows) for v, parts in zip(variables, rows.computed, strict=False)]
    encoder = _encoder(formula, variables, response, _kinds(rows))
    return encoder, rows, encoder.design(rows)


def _name_dropped_words(frame: Frame, variables: Sequence[Variable], rows: Selection) -> None:
    """The word that made a column of numbers text may be in a dropped row, such as a row of units."""
    for name in columns_of([variable for variable in variables if variable.is_column]):
        column = rows.data[name]
        if column.is_text and not column.declared and len(column.used_levels) < len(column.levels or ()):
            alone = Selection(frame, [name], {})
            require_categories(alone.data[name], alone.places, warns=False)


def _learn_in_batches(
    formula: Formula, frame: Frame, variables: list[Variable], response: Variable | None, options: Mapping[str, Any]
) -> tuple[TableEncoder, Selection, Design]:
    """The same steps. A variable with a state or levels gets its own columns whole, so it learns exactly the same."""
    rows = Selection(frame, response.columns if response else (), options)
    batches = Batches(frame, columns_of(variables), rows)
    sizes = batches.drop_missing()
    _require_rows(rows)
    first = next(batch for batch in batches if batch.n_rows)
    computed = [variable for variable in variables if variable.is_computed]
    for variable in computed:
        variable.require_numbers(first.data, first.places)
        if variable.has_state:
            variable.learn_states(batches.whole(variable.columns).data)
    response = response and _learn(response, rows, is_response=True)
    if computed or (response and response.is_computed):
        rows.drop_missing()
        sizes = batches.drop_missing(lambda batch: batch.compute(computed))
        _require_rows(rows)
        first = next(batch for batch in batches if batch.n_rows)
    variables = [_learn(variable, first) for variable in variables]
    kinds = _kinds(first) | _kinds(rows)
    for index, variable in enumerate(variables):
        if _is_categorical(variable, first.computed[index]):
            whole = batches.whole(variable.columns)
            variables[index] = _with_levels(variable, variable.compute(whole.data, whole.places), whole)
            kinds |= _kinds(whole)
            del whole
    encoder = _encoder(formula, variables, response, kinds)
    return encoder, rows, batches.design(sizes, encoder.encode_batch)


def _learn(variable: Variable, rows: Selection, is_response: bool = False) -> Variable:
    """The variable with its states and labels. Its values are added to the rows."""
    variable, parts = variable.learn(rows.data, rows.places, is_response)
    if is_response and variable.labels != ("",):
        raise InputError(f"The response {variable.name} has several columns. Fit one at a time.")
    rows.computed.append(parts)
    return variable


def _is_categorical(variable: Variable, parts: Parts) -> bool:
    return "" in parts and (variable.is_marked or parts[""].levels is not None)


def _with_levels(variable: Variable, parts: Parts, rows: Selection) -> Variable:
    if not _is_categorical(variable, parts):
        return variable
    coding = None, None
    if variable.expression is not None and variable.is_marked:
        coding = coding_of(variable.name, variable.expression, variable.names)
    else:
        require_categories(parts[""], rows.places)
    guessed = not (variable.is_marked or parts[""].declared)
    parts[""] = as_categories(parts[""])
    levels = learn_levels(parts[""], *coding)
    if guessed:
        check_guessed(variable.name, levels.values, rows.n_rows)
    return replace(variable, levels=levels)


def _kinds(rows: Selection) -> dict[str, tuple[str, ...] | None]:
    """None for each column of numbers. For one of text, its levels that a file would take for missing values."""
    return {
        name: None if column.is_numeric else tuple(sorted(MISSING.intersection(column.levels or ())))
        for name, column in rows.data.items()
        if column.is_numeric or column.is_text
    }


def _encoder(
    formula: Formula, variables: Sequence[Variable], response: Variable | None, kinds: Mapping[str, Any]
) -> TableEncoder:
    if formula.intercept and any(variable.name == INTERCEPT and variable.levels is None for variable in variables):
        raise InputError(f"The data have a column {INTERCEPT!r}, which the model adds itself. Pass intercept=False.")
    numbering = {factor: index for index, factor in enumerate(formula.factors)}
    terms = tuple(tuple(numbering[factor] for factor in term) for term in formula.terms)
    products = full_rank_products(terms, tuple(v.levels is not None for v in variables), formula.intercept)
    for index in sorted({index for product in products for index, reduced in product if reduced}):
        if (levels := variables[index].levels) and len(levels.values) == 1:
            warn(f"{variables[index].name!r} has one level, {levels.values[0]!r}, so it gets no term. Leave it out.")
    numeric = tuple(name for name, kind in kinds.items() if kind is None)
    text = {name: kind for name, kind in kinds.items() if kind is not None}
    return TableEncoder(tuple(variables), products, formula.intercept, formula.text, response, numeric, text)


def _require_rows(rows: Selection) -> None:
    if rows.n_rows == 0 and rows.holes:
        raise InputError(
            f"Every row has a missing value ({rows.describe_holes()}), so no rows are left. Use other columns."
        )
    if rows.n_rows == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")
