"""How a model that was fitted on a table reads other rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.design.base import Design, dot
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, listing
from jaxglm.inputs.formulas.batches import Batches, is_large
from jaxglm.inputs.formulas.products import Product, design_of, term_names, width_of
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.unseen import Unseen, averaged_design, finite_sizes, reweighted
from jaxglm.inputs.formulas.variables import Variable, columns_of
from jaxglm.inputs.kinds import is_table
from jaxglm.inputs.opening import as_frame
from jaxglm.inputs.problem import CodedFactor, Encoder, Rows
from jaxglm.inputs.tables.columns import Column
from jaxglm.inputs.tables.frames import Frame
from jaxglm.inputs.tables.levels import Codes, Levels, as_categories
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
    owners: tuple[str, ...] = ()  # the formula's term that each product is part of
    orders: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # of ordered columns in expressions
    absorbed: dict[str, Product] = field(default_factory=dict)  # a design has their columns after those of `terms`
    # With a formula for each of several predictors, the terms of each. None is its intercept.
    blocks: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    # After a separation, a row is infinite if its product with this exceeds 1. The intercept's entry comes first.
    drift: np.ndarray | None = None

    @cached_property
    def terms(self) -> tuple[str, ...]:  # type: ignore[override]
        return term_names(self.variables, self.products)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that a prediction reads."""
        return columns_of(self.variables)

    @cached_property
    def term_columns(self) -> dict[str, slice]:
        """Each term of the formula, with its place among `terms`."""
        found: dict[str, slice] = {}
        for owner, part in zip(self._owners, self._parts, strict=False):
            found[owner] = slice(found.get(owner, part).start, part.stop)
        return found

    @property
    def term_variables(self) -> dict[str, set[Variable]]:
        found = super().term_variables
        for owner, product in zip(self._owners, self.products, strict=True):
            found[owner].update(self.variables[index] for index, _ in product)
        return found

    @property
    def factors(self) -> list[CodedFactor]:
        found = []
        for ((index, reduced), *others), part in zip(self._all_products, self._parts, strict=True):
            if not others and (levels := self.variables[index].levels):
                found.append(CodedFactor(self.variables[index], levels, reduced, part))
        return found

    @property
    def absorbed_columns(self) -> dict[str, slice]:
        return dict(zip(self.absorbed, self._parts[len(self.products) :], strict=True))

    @property
    def width(self) -> int:
        return self._parts[-1].stop if self._parts else 0

    @property
    def _all_products(self) -> tuple[Product, ...]:
        return *self.products, *self.absorbed.values()

    @cached_property
    def _parts(self) -> list[slice]:
        """The columns of each of those."""
        edges = accumulate((width_of(self.variables, product) for product in self._all_products), initial=0)
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @property
    def _owners(self) -> Sequence[str]:
        return self.owners or [":".join(self.variables[i].name for i, _ in product) for product in self.products]

    def encode(self, new: Any, columns: Mapping[str, Any], unseen: str = "error") -> Rows:
        named = [name for name in columns.values() if isinstance(name, str)]
        rows, design = self.read(self.frame(new).spelled_as([*self.columns, *named]), columns, unseen)
        return Rows(design, rows.row_columns(), rows.complete)

    def read(
        self, frame: Frame, options: Mapping[str, Any], unseen: str, response: Variable | None = None
    ) -> tuple[Selection, Design]:
        """The complete rows and their design. The last that they have computed is the response, if one is given."""
        responses, met = [] if response is None else [response], Unseen(unseen)
        if is_large(frame, self.columns):
            rows = Selection(frame, columns_of(responses), options)
            rows.compute(responses)
            batches = Batches(frame, self.columns, rows)
            batches.drop_missing(lambda batch: self._note(met, self._computed(batch)))
            encode = partial(self.encode_batch, average=met.is_averaged)
            design = batches.design(encode) if rows.n_rows else self.design(rows)
        else:
            rows = Selection(frame, columns_of([*self.variables, *responses]), options)
            self._note(met, self._computed(rows, *responses))
            design = self.design(rows, average=met.is_averaged)
        met.report(frame.n_rows)
        return rows, design

    def encode_batch(self, rows: Selection, average: bool = False) -> Design:
        """Every batch of a stream must be stored in the same way, however short it is."""
        return self.design(self._computed(rows), keep_codes=True, average=average)

    def design(self, rows: Selection, keep_codes: bool = False, average: bool = False) -> Design:
        """For rows whose variables have been computed. Unless `average`, a level that is new is an error."""
        if not rows.n_rows:
            return Dense(np.empty((0, self.width)))
        values: list[Any] = []
        for variable, parts in zip(self.variables, rows.computed, strict=False):
            if (levels := variable.levels) is None:
                values.append([as_numeric(parts[label], rows.places).values for label in variable.labels])
            elif average:  # a new level's −1 wraps round to the one after the last
                column = as_categories(parts[""])
                values.append(Codes(column.values, levels.positions(column) % (len(levels.values) + 1)))
            else:
                values.append(levels.matched(as_categories(parts[""]), rows.places))
        if average:
            return averaged_design(self.variables, self._all_products, values, rows.n_rows)
        return design_of(self.variables, self._all_products, values, rows.n_rows, keep_codes or bool(self.absorbed))

    def without_separated(self, direction: np.ndarray, tie: float, live: Any = None) -> "TableEncoder":
        """With a share in each average level only for the levels that stay finite along `direction`, if any do.

        Its first row is the intercept's. `live` says which absorbed levels have rows that are not separated.
        """
        sizes = {i: v.levels.sizes for i, v in enumerate(self.variables) if v.levels and v.levels.sizes is not None}
        known = {own[0][0]: self.absorbed_columns[name] for name, own in self.absorbed.items() if len(own) == 1}
        sizes |= {index: sizes[index] * live[columns] for index, columns in known.items()}
        variables: list[Any] = list(self.variables)
        drift = direction / (tie + 1e-6)
        for index, kept in sizes.items():
            if index not in known:
                kept = finite_sizes(self.variables, self._all_products, sizes, index, drift)
            variables[index] = replace(variables[index], levels=replace(variables[index].levels, sizes=kept))
        return replace(self, variables=tuple(variables), drift=drift if sizes else None)

    def frame(self, new: Any) -> Frame:
        """New data of any kind as a table, with its columns spelled as the model's are."""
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
        return as_frame(new, self.text).spelled_as(self.columns)

    def _note(self, met: Unseen, rows: Selection) -> None:
        met.note(self.variables, rows)
        if met.is_averaged and self.drift is not None and rows.n_rows:
            # Unless the levels are alike at infinity, one separated cell would take their whole average there.
            rival = replace(self, variables=tuple(map(reweighted, self.variables)))
            ours, theirs = (encoder.design(rows, average=True).map(dot, w=self.drift[1:]) for encoder in (self, rival))
            met.drop_mixed(rows, (abs(ours - theirs) > 1).reshape(rows.n_rows, -1).any(axis=1))

    def _computed(self, rows: Selection, *more: Variable) -> Selection:
        if not rows.n_rows:
            return rows
        # Where a column only supplies levels, text is matched to them as it stands.
        for name in columns_of(v for v in self.variables if v.is_computed):
            if name in self.orders:  # new rows may come as text, or declare another order
                codes = Levels(self.orders[name]).codes(as_categories(rows.data[name]), rows.places)
                rows.data[name] = Column(name, codes, list(self.orders[name]), declared=True, ordered=True)
            elif name in self.numeric:
                rows.data[name] = as_numeric(rows.data[name], rows.places)
            elif rows.data[name].is_text != (name in self.text):  # a comparison would run, and be wrong
                raise InputError(
                    f"Column {name!r} was {'' if name in self.text else 'not '}text in the fitted data, and the "
                    "formula computes with it. Convert it to the type that it had there."
                )
        rows.compute([*self.variables, *more])
        return rows
