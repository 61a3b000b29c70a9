"""From a table to a problem: what its encoder learns, from all of its columns at once or from one at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.errors import InputError, warn
from jaxglm.inputs.formulas.batches import Batches, is_large
from jaxglm.inputs.formulas.encoder import TableEncoder
from jaxglm.inputs.formulas.expressions import callers_names, column_words, expression_of, learns
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.terms import Factor, Formula, absorbed_products, term_products
from jaxglm.inputs.formulas.variables import Parts, Variable, columns_of
from jaxglm.inputs.kinds import are_formulas
from jaxglm.inputs.opening import as_frame
from jaxglm.inputs.problem import INTERCEPT, Encoder, Problem
from jaxglm.inputs.tables.columns import Column
from jaxglm.inputs.tables.frames import Frame
from jaxglm.inputs.tables.levels import Levels, as_categories, check_guessed, learn_levels
from jaxglm.inputs.tables.numerals import MISSING, as_numeric, require_categories
from jaxglm.inputs.term_lookup import innermost


def table_problem(
    X: Any, y: Any, options: Mapping[str, Any], intercept: bool, every_level: Any, fitted: Encoder | None, unseen: str
) -> Problem:
    """From `(formula, data)` or `(table, y)`, where y is values or a column's name."""
    sources = {option: name for option, name in options.items() if isinstance(name, str)}
    has_formula, encoder = isinstance(X, str) or are_formulas(X), innermost(fitted)
    is_fitted = isinstance(encoder, TableEncoder) and (encoder.response is not None or not has_formula)
    if isinstance(X, str) and "~" not in X:  # a path given first is refused as a formula, before anything is opened
        from jaxglm.inputs.formulas.parsing import parse

        parse(X, ())
    frame = as_frame(y if has_formula else X, encoder.text if is_fitted else None)
    if not has_formula and not isinstance(y, str):
        options = {**options, "y": () if y is None else y}
    if is_fitted:
        response = encoder.response if has_formula else Variable(y, True, (y,)) if isinstance(y, str) else None
        frame = frame.spelled_as([*encoder.columns, *(response.columns if response else ()), *sources.values()])
        rows, design = encoder.read(frame, options, unseen, response)
        rows.require_some()
    else:
        frame, formula = _formula(X, y, frame, list(sources.values()), intercept)
        encoder, rows, design = _learn(frame, formula, options, every_level)
        response = encoder.response
    column = _given_response(rows, getattr(y, "name", None)) if response is None else rows.computed[-1][""]
    if response is None or not response.is_marked:
        require_categories(column, rows.places, warns=False)
    column = as_numeric(column, rows.places) if column.levels is None else column
    if rows.holes:
        dropped = frame.n_rows - rows.n_rows
        warn(f"Dropped {dropped:,} of {frame.n_rows:,} rows with missing values: {rows.describe_holes()}.")
    classes, is_ordered = tuple(column.levels or ()) if column.declared else None, column.ordered
    if response is not None and (listed := response.coding[1]) is not None:
        classes, is_ordered = tuple(listed), True
        Levels(classes).matched(as_categories(column), rows.places)  # refuses any other value
    return Problem(
        design,
        encoder,
        column.to_array(),
        rows.row_columns(),
        encoder.intercept,
        response_name=column.name,
        declared_classes=classes,
        sources=sources,
        complete=rows.complete,
        places=rows.places,
        is_ordered=is_ordered,
    )


def _given_response(rows: Selection, name: Any) -> Column:
    """One that came as values, perhaps with a name."""
    column = rows.options["y"]
    if not (name and isinstance(name, str)):
        return column
    if name in rows.data and np.array_equal(rows.data[name].to_array(), column.to_array()):
        raise InputError(f"The response {name!r} is also a column of X. Remove it, or pass y={name!r}.")
    return replace(column, name=name)


def _formula(X: Any, y: Any, frame: Frame, claimed: Sequence[str], intercept: bool) -> tuple[Frame, Formula]:
    """The formula that the arguments stand for, and the table with its columns spelled as they are there.

    A `claimed` column, which gives the weights, say, is not also a predictor unless the formula names it.
    """
    if isinstance(X, str):
        return _parsed(X, frame, claimed, intercept)
    if are_formulas(X):
        return _joined(X, frame, claimed, intercept)
    response = Factor(y) if isinstance(y, str) else None
    if response and "~" in y and y not in frame.names:
        raise InputError("The formula comes first and the data second, as in fit('y ~ x', data, ...).")
    claimed = [*claimed, y] if response else claimed
    frame = frame.spelled_as(claimed)
    return frame, Formula(response, tuple((Factor(n),) for n in frame.data_names if n not in claimed), intercept)


def _parsed(text: str, frame: Frame, claimed: Sequence[str], intercept: bool) -> tuple[Frame, Formula]:
    from jaxglm.inputs.formulas.parsing import mentions, parse

    named = [factor.name for factor, _ in mentions(text) if factor.is_column]
    expressions = ", ".join(factor.name for factor, _ in mentions(text) if not factor.is_column)
    frame = frame.spelled_as([*claimed, *named, *(column_words(expressions, frame.n_rows) if expressions else ())])
    apart = {*claimed}
    for factor in (factor for factor, is_term in mentions(text) if not is_term):
        apart.update([factor.name] if factor.is_column else expression_of(factor.name, frame.names).columns)
    formula = parse(text, tuple(name for name in frame.data_names if name not in apart))
    for name in named:  # or a slip in `. - id` would leave that column in
        frame.position(name)
    return frame, formula._replace(intercept=bool(formula.absorbed) or (intercept and formula.intercept))


def _joined(texts: Mapping[str, str], frame: Frame, claimed: Sequence[str], intercept: bool) -> tuple[Frame, Formula]:
    """One formula with the variables of several, so that they lose the same rows and share their columns."""
    sides = {name: text.partition("~") for name, text in texts.items()}
    responses = {left.strip() for left, _, _ in sides.values()} - {""}
    if len(responses) != 1 or not all(tilde for _, tilde, _ in sides.values()):
        raise InputError(f"The formulas {texts} need one response between them, and a tilde each: 'y ~ a', then '~ b'.")
    (response,), parts = responses, {}
    for name, (_, _, right) in sides.items():
        frame, parts[name] = _parsed(f"{response} ~{right}", frame, claimed, intercept)
        if parts[name].absorbed:
            raise InputError(f"Effects cannot be absorbed with several predictors. Write those of {name!r} as terms.")
    terms = tuple(term for part in parts.values() for term in part.terms)
    return frame, next(iter(parts.values()))._replace(terms=terms, parts=parts)


def _variable(factor: Factor, frame: Frame) -> Variable:
    if factor.is_column:
        return Variable(factor.name, True, (factor.name,))
    expression = expression_of(factor.name, frame.names)
    names = callers_names(expression, frame.names, frame.n_rows)
    if not expression.columns:
        raise InputError(f"{factor.name} in the formula uses no column of the data. Remove it.")
    return Variable(factor.name, False, expression.columns, names, short_name=expression.short_name)


def _learn(
    frame: Frame, formula: Formula, options: Mapping[str, Any], every_level: Any
) -> tuple[TableEncoder, Selection, Design]:
    """Transforms learn from the rows without a missing cell, and levels from those that then have every value.

    In a stream, a variable with a state or levels gets its own columns whole, so it learns exactly the same.
    """
    variables = [_variable(factor, frame) for factor in formula.factors]
    responses = [_variable(formula.response, frame)] if formula.response else []
    is_streamed = is_large(frame, columns_of(variables)) and not formula.absorbed
    rows = sample = Selection(frame, columns_of(responses if is_streamed else variables + responses), options)
    stream = Batches(frame, columns_of(variables), rows) if is_streamed else None
    computed = [variable for variable in variables if variable.is_computed]
    if stream:
        stream.drop_missing()
        sample = stream.first()
        for variable in (variable for variable in computed if learns(variable.expression, variable.names)):
            variable.require_numbers(sample.data, sample.places)
            variable.learn_states(stream.whole(variable.columns).data)
    elif rows.complete is not None and rows.n_rows:
        _name_dropped_words(frame, variables, rows)
    rows.require_some()

    variables = [_with_values(variable, sample) for variable in variables]
    response = _with_values(responses[0], rows, is_response=True) if responses else None
    rows.drop_missing()
    if stream and any(variable.is_computed for variable in variables + responses):
        stream.drop_missing(lambda batch: batch.compute(computed))
        sample = stream.first()
        sample.compute(variables)
    rows.require_some()

    kinds, weights = sample.data | rows.data, rows.weights()
    for index, (variable, parts) in enumerate(zip(variables, sample.computed, strict=False)):
        if "" in parts and (variable.is_marked or parts[""].levels is not None):
            whole = stream.whole(variable.columns) if stream else rows
            parts = variable.compute(whole.data, whole.places) if stream else parts
            variables[index] = _with_levels(variable, parts, whole, weights)
            kinds |= {name: whole.data[name].among(np.zeros(0, np.intp)) for name in variable.columns}
            del whole, parts  # before the next is read
    encoder = _encoder(formula, variables, response, kinds, every_level)
    return encoder, rows, stream.design(encoder.encode_batch) if stream else encoder.design(rows)


def _name_dropped_words(frame: Frame, variables: Sequence[Variable], rows: Selection) -> None:
    """The word that made a column of numbers text may be in a dropped row, such as a row of units."""
    for name in columns_of(v for v in variables if v.is_column or (v.is_computed and not v.handles_text)):
        column = rows.data[name]
        if column.is_text and not column.declared and len(column.used_levels) < len(column.levels or ()):
            alone = Selection(frame, [name], {})
            require_categories(alone.data[name], alone.places, warns=False)


def _with_values(variable: Variable, rows: Selection, is_response: bool = False) -> Variable:
    """The variable with its states and labels. Its values are added to the rows."""
    variable, parts = variable.learn(rows.data, rows.places, is_response)
    if is_response and variable.labels != ("",):
        raise InputError(f"The response {variable.name} has several columns. Fit one at a time.")
    rows.computed.append(parts)
    return variable


def _with_levels(variable: Variable, parts: Parts, rows: Selection, weights: np.ndarray | None) -> Variable:
    if not variable.is_marked:
        require_categories(parts[""], rows.places)
    guessed = not (variable.is_marked or parts[""].declared)
    parts[""] = as_categories(parts[""])
    levels = learn_levels(parts[""], *variable.coding, weights)
    if guessed:
        check_guessed(variable.name, levels.values, rows.n_rows)
    return replace(variable, levels=levels)


def _encoder(
    formula: Formula,
    variables: list[Variable],
    response: Variable | None,
    kinds: Mapping[str, Column],
    every_level: Any,
) -> TableEncoder:
    """`kinds` has each column, for its type and its levels."""
    if formula.intercept and any(variable.name == INTERCEPT and variable.levels is None for variable in variables):
        raise InputError(f"The data have a column {INTERCEPT!r}, which the model adds itself. Pass intercept=False.")
    absorbed = absorbed_products(formula, variables)
    by_term, blocks = term_products(formula, variables, every_level)
    products = tuple(product for own in by_term.values() for product in own)
    for index in sorted({index for product in products for index, reduced in product if reduced}):
        if (levels := variables[index].levels) and len(levels.values) == 1:
            warn(f"{variables[index].name!r} has one level, {levels.values[0]!r}, so it gets no term. Leave it out.")
    computed = columns_of(variable for variable in variables if variable.is_computed)
    return TableEncoder(
        tuple(variables),
        products,
        formula.intercept,
        formula.text,
        response,
        numeric=tuple(name for name, kind in kinds.items() if kind.is_numeric),
        text={name: tuple(sorted(MISSING.intersection(c.levels or ()))) for name, c in kinds.items() if c.is_text},
        owners=tuple(name for name, own in by_term.items() for _ in own),
        orders={name: tuple(kinds[name].levels or ()) for name in computed if kinds[name].ordered},
        absorbed=absorbed,
        blocks=blocks,
    )
