"""How a model that was fitted on a table reads other rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, listing
from jaxglm.inputs.formulas.batches import Batches, is_large
from jaxglm.inputs.formulas.products import Product, design_of, term_names
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.variables import Variable, columns_of
from jaxglm.inputs.intake import is_table
from jaxglm.inputs.problem import Encoder, Problem, Rows
from jaxglm.inputs.tables.frames import Frame, as_frame
from jaxglm.inputs.tables.levels import as_categories
from jaxglm.inputs.tables.numerals import as_numeric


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
        return columns_of(self.variables)

    def encode(self, new: Any, columns: Mapping[str, Any]) -> Rows:
        frame = self._frame(new)
        if is_large(frame, self.columns):
            rows = Selection(frame, (), columns)
            batches = Batches(frame, self.columns, rows)
            sizes = batches.drop_missing(self._compute)
            design = batches.design(sizes, self.encode_batch) if rows.n_rows else self.design(rows)
        else:
            rows = Selection(frame, self.columns, columns)
            self._compute(rows)
            design = self.design(rows)
        return Rows(design, rows.row_columns(), rows.complete)

    def encode_batch(self, rows: Selection) -> Design:
        """Every batch of a stream must be stored in the same way, however short it is."""
        self._compute(rows)
        return self.design(rows, keep_codes=True)

    def design(self, rows: Selection, keep_codes: bool = False) -> Design:
        """For rows whose variables have been computed."""
        if not rows.n_rows:
            return Dense(np.empty((0, len(self.terms))))
        values = [
            [as_numeric(parts[label], rows.places).values for label in variable.labels]
            if variable.levels is None
            else variable.levels.codes(as_categories(parts[""]), rows.places)
            for variable, parts in zip(self.variables, rows.computed, strict=False)
        ]
        return design_of(self.variables, self.products, values, rows.n_rows, keep_codes)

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

    def _compute(self, rows: Selection) -> None:
        if not rows.n_rows:
            return
        # Where a column only supplies levels, text is matched to them as it stands.
        for name in columns_of(v for v in self.variables if v.is_computed):
            if name in self.numeric:
                rows.data[name] = as_numeric(rows.data[name], rows.places)
            elif rows.data[name].is_text != (name in self.text):  # a comparison would run, and be wrong
                raise InputError(
                    f"Column {name!r} was {'' if name in self.text else 'not '}text in the fitted data, and the "
                    "formula computes with it. Convert it to the type that it had there."
                )
        rows.compute(self.variables)
