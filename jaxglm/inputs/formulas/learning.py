"""From a table to a problem: what its encoder learns, from all of its columns at once or from one at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.errors import InputError, warn
from jaxglm.inputs.formulas.batches import Batches, is_large
from jaxglm.inputs.formulas.encoder import TableEncoder
from jaxglm.inputs.formulas.expressions import column_words, expression_of
from jaxglm.inputs.formulas.products import Product, full_rank_products, width_of
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.terms import Factor, Formula, parse
from jaxglm.inputs.formulas.variables import Parts, Variable, columns_of, variable_of
from jaxglm.inputs.kinds import are_formulas
from jaxglm.inputs.opening import as_frame
from jaxglm.inputs.problem import INTERCEPT, Encoder, Problem
from jaxglm.inputs.tables.columns import Column
from jaxglm.inputs.tables.frames import Frame
from jaxglm.inputs.tables.levels import Levels, as_categories, check_guessed, learn_levels
from jaxglm.inputs.tables.numerals import MISSING, as_numeric, require_categories
from jaxglm.inputs.term_lookup import innermost

_MOST_COLUMNS = 10_000_000  # of one interaction; their names alone take a gigabyte

# From the variables and the response, as learnt, and each column's type and levels.
_Finish = Callable[[Sequence[Variable], Variable | None, Mapping[str, Column]], TableEncoder]
_Learnt = tuple[TableEncoder, Selection, Design]


def table_problem(
    X: Any, y: Any, options: Mapping[str, Any], intercept: bool, every_level: Any, fitted: Encoder | None, unseen: str
) -> Problem:
    """From `(formula, data)` or `(table, y)`, where y is values or a column's name."""
    sources = {option: name for option, name in options.items() if isinstance(name, str)}
    fitted = fitted and innermost(fitted)
    formulas, X = (X, "~") if are_formulas(X) else (None, X)
    fitted = fitted if isinstance(fitted, TableEncoder) and (fitted.response or not isinstance(X, str)) else None
    if isinstance(X, str) and "~" not in X:
        parse(X, ())  # so that a path given first is refused as a formula, before anything is opened
    frame = as_frame(y if isinstance(X, str) else X, fitted.text if fitted else None)
    if not isinstance(X, str) and not isinstance(y, str):
        options = {**options, "y": () if y is None else y}
    if fitted is None:
        claimed = list(sources.values())
        frame, formula = _joined(formulas, frame, claimed, intercept) if formulas else _formula(X, y, frame, claimed)
        formula = formula._replace(intercept=bool(formula.absorbed) or (intercept and formula.intercept))
        variables = [variable_of(factor, frame) for factor in formula.factors]
        response = None if formula.response is None else variable_of(formula.response, frame)
        is_streamed = is_large(frame, columns_of(variables)) and not formula.absorbed
        learn = _learn_in_batches if is_streamed else _learn_at_once
        encoder, rows, design = learn(frame, variables, response, options, partial(_encoder, formula, every_level))
    else:
        encoder, named = fitted, Variable(y, True, (y,)) if isinstance(y, str) else None
        response = fitted.response if isinstance(X, str) else named
        frame = frame.spelled_as([*encoder.columns, *(response.columns if response else ()), *sources.values()])
        rows, design = encoder.read(frame, options, unseen, response)
        _require_rows(rows)

    column = rows.options["y"] if response is None else rows.computed[-1][""]
    if response is None and isinstance(label := getattr(y, "name", None), str) and label:
        column = replace(column, name=label)
        if label in rows.data and np.array_equal(rows.data[label].to_array(), column.to_array()):
            raise InputError(f"The response {label!r} is also a column of X. Remove it, or pass y={label!r}.")
    if response is None or not response.is_marked:
        require_categories(column, rows.places, warns=False)
    column = as_numeric(column, rows.places) if column.levels is None else column
    if rows.holes:
        dropped = frame.n_rows - rows.n_rows
        warn(f"Dropped {dropped:,} of {frame.n_rows:,} rows with missing values: {rows.describe_holes()}.")
    classes = tuple(column.levels or ()) if column.declared else None
    listed = None if response is None else response.coding[1]
    if listed is not None:
        classes = tuple(listed)
        Levels(classes).codes(as_categories(column), rows.places)  # refuses any other value
    values, columns = column.to_array(), rows.row_columns()
    problem = Problem(
        design, encoder, values, columns, encoder.intercept, column.name, classes, sources, rows.complete, rows.places
    )
    return replace(problem, is_ordered=column.ordered or listed is not None)


def _formula(X: Any, y: Any, frame: Frame, claimed: Sequence[str]) -> tuple[Frame, Formula]:
    """The formula that the arguments stand for, and the table with its columns spelled as they are there."""

    def others(*responses: str) -> tuple[str, ...]:
        """A column that gives the weights, say, is not also a predictor unless the formula names it."""
        return tuple(name for name in frame.data_names if name not in claimed and name not in responses)

    if not isinstance(X, str):
        response = [y] if isinstance(y, str) else []
        if response and "~" in y and y not in frame.names:
            raise InputError("The formula comes first and the data second, as in fit('y ~ x', data, ...).")
        frame = frame.spelled_as([*claimed, *response])
        return frame, Formula(Factor(y) if response else None, tuple((Factor(n),) for n in others(*response)))
    formula = parse(X, others())
    assert formula.response is not None
    expressions = " ".join(factor.name + "," for factor in (formula.response, *formula.factors) if not factor.is_column)
    words = column_words(expressions, frame.n_rows) if expressions else []
    frame = frame.spelled_as([*claimed, *formula.named, *words])
    for name in formula.named:  # or a slip in `. - id` would leave that column in
        frame.position(name)
    # formulaic does not see every column inside a response such as log(Solar.R), and a dot would include it.
    apart = [formula.response, *(factor for _, term in formula.absorbed for factor in term)]
    inside = [name for part in apart if not part.is_column for name in expression_of(part.name, frame.names).columns]
    return frame, parse(X, others(*inside))


def _joined(texts: Mapping[str, str], frame: Frame, claimed: Sequence[str], intercept: bool) -> tuple[Frame, Formula]:
    """One formula with the variables of several, so that they lose the same rows and share their columns."""
    sides = {name: text.partition("~") for name, text in texts.items()}
    responses = {left.strip() for left, _, _ in sides.values()} - {""}
    if len(responses) != 1 or not all(tilde for _, tilde, _ in sides.values()):
        raise InputError(f"The formulas {texts} need one response between them, and a tilde each: 'y ~ a', then '~ b'.")
    (response,), parts = responses, {}
    for name, (_, _, right) in sides.items():
        frame, part = _formula(f"{response} ~{right}", None, frame, claimed)
        if part.absorbed:
            raise InputError(f"Effects cannot be absorbed with several predictors. Write those of {name!r} as terms.")
        parts[name] = part._replace(intercept=intercept and part.intercept)
    terms = tuple(term for part in parts.values() for term in part.terms)
    return frame, next(iter(parts.values()))._replace(terms=terms, parts=parts)


def _learn_at_once(
    frame: Frame, variables: list[Variable], response: Variable | None, options: Mapping[str, Any], finish: _Finish
) -> _Learnt:
    """Transforms learn from the rows without a missing cell, and levels from those that then have every value."""
    rows = Selection(frame, columns_of([*variables, response] if response else variables), options)
    _require_rows(rows)
    if rows.complete is not None:
        _name_dropped_words(frame, variables, rows)
    variables = [_learn(variable, rows) for variable in variables]
    response = response and _learn(response, rows, is_response=True)
    rows.drop_missing()
    _require_rows(rows)
    weights = rows.weights()
    variables = [_with_levels(v, parts, rows, weights) for v, parts in zip(variables, rows.computed, strict=False)]
    encoder = finish(variables, response, _emptied(rows))
    return encoder, rows, encoder.design(rows)


def _name_dropped_words(frame: Frame, variables: Sequence[Variable], rows: Selection) -> None:
    """The word that made a column of numbers text may be in a dropped row, such as a row of units."""
    for name in columns_of([variable for variable in variables if variable.is_column]):
        column = rows.data[name]
        if column.is_text and not column.declared and len(column.used_levels) < len(column.levels or ()):
            alone = Selection(frame, [name], {})
            require_categories(alone.data[name], alone.places, warns=False)


def _learn_in_batches(
    frame: Frame, variables: list[Variable], response: Variable | None, options: Mapping[str, Any], finish: _Finish
) -> _Learnt:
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
    kinds = _emptied(first) | _emptied(rows)
    for index, variable in enumerate(variables):
        if _is_categorical(variable, first.computed[index]):
            whole = batches.whole(variable.columns)
            variables[index] = _with_levels(variable, variable.compute(whole.data, whole.places), whole, rows.weights())
            kinds |= _emptied(whole)
            del whole
    encoder = finish(variables, response, kinds)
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


def _with_levels(variable: Variable, parts: Parts, rows: Selection, weights: np.ndarray | None) -> Variable:
    if not _is_categorical(variable, parts):
        return variable
    if not variable.is_marked:
        require_categories(parts[""], rows.places)
    guessed = not (variable.is_marked or parts[""].declared)
    parts[""] = as_categories(parts[""])
    levels = learn_levels(parts[""], *variable.coding, weights)
    if guessed:
        check_guessed(variable.name, levels.values, rows.n_rows)
    return replace(variable, levels=levels)


def _emptied(rows: Selection) -> dict[str, Column]:
    """Each column's type and levels, without its rows."""
    return {name: column.among(np.zeros(0, np.intp)) for name, column in rows.data.items()}


def _encoder(
    formula: Formula,
    every_level: Any,
    variables: Sequence[Variable],
    response: Variable | None,
    kinds: Mapping[str, Column],
) -> TableEncoder:
    if formula.intercept and any(variable.name == INTERCEPT and variable.levels is None for variable in variables):
        raise InputError(f"The data have a column {INTERCEPT!r}, which the model adds itself. Pass intercept=False.")
    absorbed = {name: tuple((formula.factors.index(f), False) for f in term) for name, term in formula.absorbed}
    for name, product in absorbed.items():
        if any(variables[index].levels is None for index, _ in product) or width_of(variables, product) > _MOST_COLUMNS:
            raise InputError(f"To absorb {name}, make it one column that labels each row's group.")
    by_term, blocks = dict[str, list[Product]](), dict[str, tuple[str | None, ...]]()
    for predictor, part in (formula.parts or {"": formula}).items():
        terms, blocks[predictor] = _terms(part, formula.factors, variables, every_level), (None,) * part.intercept
        for name, found in zip(terms, full_rank_products(list(terms.values()), part.intercept), strict=True):
            while by_term.setdefault(name, found) != found:  # another predictor codes this term differently
                name += " "
            blocks[predictor] += (name,) * bool(found)
    products = tuple(product for found in by_term.values() for product in found)
    owners = tuple(name for name, found in by_term.items() for _ in found)
    for index in sorted({index for product in products for index, reduced in product if reduced}):
        if (levels := variables[index].levels) and len(levels.values) == 1:
            warn(f"{variables[index].name!r} has one level, {levels.values[0]!r}, so it gets no term. Leave it out.")
    numeric = tuple(name for name, kind in kinds.items() if kind.is_numeric)
    text = {
        name: tuple(sorted(MISSING.intersection(kind.levels or ()))) for name, kind in kinds.items() if kind.is_text
    }
    computed = columns_of(variable for variable in variables if variable.is_computed)
    orders = {name: tuple(kinds[name].levels or ()) for name in computed if kinds[name].ordered}
    encoder = TableEncoder(tuple(variables), products, formula.intercept, formula.text, response, numeric, text)
    return replace(encoder, owners=owners, orders=orders, absorbed=absorbed, blocks=blocks if formula.parts else {})


def _terms(
    formula: Formula, order: Sequence[Factor], variables: Sequence[Variable], every_level: Any
) -> dict[str, Product]:
    """Each term's variables, with whether they may leave a level out.

    A penalty would draw the levels toward the one left out. So under one they do not, unless the user has given
    contrasts, in the formula or as keys of the penalty factors, or has spared the term.
    """
    factors = dict(every_level.items()) if hasattr(every_level, "items") else {}
    keys = "".join(f":{key}" for key in factors)
    spared = [set("".join(str(key).split()).split(":")) for key, factor in factors.items() if factor == 0]
    numbering, terms = {factor: index for index, factor in enumerate(order)}, {}

    def has_baseline(variable: Variable, term: Sequence[Variable]) -> bool:
        if variable.levels is None or every_level is False or len(variable.levels.values) == 1:
            return variable.levels is not None
        is_spared = {"".join(v.name.split()) for v in term} in spared or set(columns_of(term)) in spared
        return is_spared or variable.coding[0] is not None or f":{variable.name}[T." in keys

    for term in formula.terms:
        name, own = ":".join(factor.name for factor in term), {numbering[f]: variables[numbering[f]] for f in term}
        width = math.prod(len(v.labels if v.levels is None else v.levels.values) for v in own.values())
        if width > _MOST_COLUMNS and len(term) > 1:
            raise InputError(f"{name} has {width:,} columns, and the limit is {_MOST_COLUMNS:,}. Merge rare levels.")
        name = f"`{name}`" if name in terms else name
        terms[name] = tuple((i, has_baseline(v, [*own.values()])) for i, v in own.items())
    return terms


def _require_rows(rows: Selection) -> None:
    if rows.n_rows == 0 and rows.holes:
        raise InputError(
            f"Every row has a missing value ({rows.describe_holes()}), so no rows are left. Use other columns."
        )
    if rows.n_rows == 0:
        raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")
