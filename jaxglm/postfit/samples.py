"""Rows to average over. They are read once, as the fit read its own, and a column can then be set to other values."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxglm.arrays import Array
from jaxglm.design.base import Design, dot
from jaxglm.errors import InputError, listing, unknown, warn
from jaxglm.inputs.arrays import MatrixEncoder, as_design
from jaxglm.inputs.formulas.variables import columns_of
from jaxglm.inputs.problem import Rows
from jaxglm.inputs.tables.levels import as_categories
from jaxglm.inputs.tables.numerals import as_numeric
from jaxglm.inputs.term_lookup import innermost, whole_terms
from jaxglm.inputs.vectors import as_vector
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.reading import row_options, training_rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM


class Sample:
    """The rows of an array."""

    def __init__(self, model: "GLM", X: Any, options: dict[str, Any], by: dict[str, Any]) -> None:
        self.model, self.encoder = model, innermost(model.encoder)
        self.design, self.options, _ = self.encoder.encode(X, options)
        self.n_rows, self.columns = self.design.shape[0], self.encoder.terms
        labels = {name: self.numbers(way) if isinstance(way, str) else way for name, way in by.items()}
        self.labels = {name: np.asarray(as_vector(way, "by", self.n_rows)) for name, way in labels.items()}

    @property
    def weights(self) -> Array | None:
        given = [self.options[name] for name in ("weights", "trials") if name in self.options]
        return given[0] * given[1] if len(given) == 2 else given[0] if given else None

    def groups(self) -> list[tuple[tuple[Any, ...], np.ndarray | None]]:
        """Each group's labels and rows, in order. Without groupings there is one, of all rows."""
        if not self.labels:
            return [((), None)]
        parts = pd.DataFrame(self.labels).groupby(list(self.labels), observed=True)
        return [(key, part.index.to_numpy()) for key, part in parts]

    def require(self, name: str) -> None:
        if name not in self.columns:
            raise unknown("column of the model", name, self.columns)

    def lone_terms(self) -> dict[str, int]:
        """The columns that are a term as they stand, and in no other, each with its place among the coefficients."""
        if self.model.encoder is not self.encoder:  # features or several predictors come between
            return {}
        return {name: place for place, name in enumerate(self.columns, self.model.intercept)}

    def levels(self, name: str) -> tuple[str, dict[Any, Any]] | None:
        """The factor that a column makes, and a value for each level, the baseline first. A boolean's has no name."""
        return None

    def numbers(self, name: str) -> Array | None:
        """A column's values, unless they are dates."""
        self.require(name)
        return self.design.map(dot, w=1.0 * (np.array(self.columns) == name))

    def encoded(self, changes: Mapping[str, Any]) -> Rows:
        """The rows with these columns set, each to one value or to one for every row."""
        design = self.design
        for name, values in changes.items():
            column = np.full(self.n_rows, values, float) if np.isscalar(values) else values
            design = as_design(design.map(_with_column, column, where=np.array(self.columns) == name))
        return self.model.encode(design, self.options.get("offset"), self.options.get("exposure"))


class TableSample(Sample):
    """The complete rows of a table."""

    def __init__(
        self, model: "GLM", data: Any, options: dict[str, Any], by: dict[str, Any], cluster: Any, unseen: str
    ) -> None:
        self.model, self.encoder, self.unseen = model, innermost(model.encoder), unseen
        encoder, self.columns = self.encoder, self.encoder.columns
        self.sources = {name: source for name in ("offset", "exposure") if isinstance(source := options.get(name), str)}
        # An option whose name starts like this is read as labels.
        options = options | {f"cluster by {name}": way for name, way in by.items()}
        clusters = {f"cluster[{i}]": way for i, way in enumerate(cluster if isinstance(cluster, tuple) else [cluster])}
        named = [way for way in (*options.values(), *clusters.values()) if isinstance(way, str)]
        named += encoder.response.columns if encoder.response else ()
        frame, rows = replace(encoder.frame(data).spelled_as([*self.columns, *named]), batches=None), None
        if model.n_dropped and set(named) <= set(frame.names):  # it may be the fitted table, with holes in these too
            rows = encoder.read(frame, options | clusters, unseen, encoder.response)[0]
        if rows is None or frame.n_rows - rows.n_rows != model.n_dropped:
            rows = encoder.read(frame, options, unseen)[0]
            if rows.holes and frame.n_rows - rows.n_rows != model.n_dropped:
                warn(f"The averages leave out rows with missing values: {rows.describe_holes()}.")
        self.labels = {name: rows.options.pop(f"cluster by {name}").to_series() for name in by}
        self.options, self.n_rows, self.places, self.data = rows.row_columns(), rows.n_rows, rows.places, rows.data
        # Text that only supplies levels is kept as codes, which spares each encoding a search.
        self.coded = set(encoder.text) - set(columns_of(v for v in encoder.variables if v.is_computed))
        self.table = {
            name: replace(column, declared=column.declared or (column.is_text and name in self.coded)).to_series()
            for name, column in self.data.items()
        }

    def require(self, name: str) -> None:
        if name not in self.sources.values():
            super().require(name)

    def lone_terms(self) -> dict[str, int]:
        if self.model.encoder is not self.encoder:
            return {}
        terms = self.encoder.term_variables
        uses = Counter([*self.sources.values(), *(name for own in terms.values() for name in columns_of(own))])
        return {
            name: places[0]
            for name, places in whole_terms(self.encoder, self.model.intercept).items()
            if uses[name] == 1 and name in self.encoder.numeric and not self.levels(name)
        }

    def levels(self, name: str) -> tuple[str, dict[Any, Any]] | None:
        readers = [variable for variable in self.encoder.variables if name in variable.columns]
        if not readers:
            return None
        column, first = self.data[name], readers[0]
        if plain := next((v.levels for v in readers if v.levels is not None and not v.is_computed), None):
            values = [plain.values[plain.base], *plain.values]
        elif name not in self.encoder.numeric and column.levels is not None:
            values = self.encoder.orders.get(name) or (list if column.declared else sorted)(column.used_levels)
        elif column.is_numeric and column.values.dtype.kind == "b":
            return "", {False: False, True: True}
        elif len(readers) == len(first.columns) == 1 and first.levels:  # bins, as of cut(): any value in each will do
            codes = first.levels.codes(as_categories(first.compute(self.data, self.places)[""]), self.places)
            examples = dict(zip(*np.unique(codes, return_index=True), strict=True))
            if first.levels.base not in examples:
                return None
            found = {first.levels.values[c]: column.values[examples[c]] for c in (first.levels.base, *examples)}
            return first.short_name or first.name, found
        else:
            return None
        return name, {value: value for value in values}

    def numbers(self, name: str) -> Array | None:
        return as_numeric(self.data[name], self.places).values * 1.0 if name in self.encoder.numeric else None

    def encoded(self, changes: Mapping[str, Any]) -> Rows:
        options = {name: self.options.get(name) for name in ("offset", "exposure")}
        options |= {name: changes[source] for name, source in self.sources.items() if source in changes}
        table = self.table | {name: self._series(name, values) for name, values in changes.items()}
        new = table or pd.DataFrame(index=range(self.n_rows))
        encoded = self.model.encode(new, **options, unseen="average" if self.unseen == "average" else "error")
        if encoded.complete is not None:
            raise InputError(f"The formula has no value once {listing(list(changes))} is set so. Choose other values.")
        return encoded

    def _series(self, name: str, values: Any) -> pd.Series:
        if isinstance(values, str) and name in self.coded:
            return pd.Series(pd.Categorical.from_codes(np.zeros(self.n_rows, np.int8), [values]))
        return pd.Series(values, range(self.n_rows))


def sample_of(model: "GLM", X: Any, y: Any, options: dict[str, Any], unseen: str = "error", by: Any = None) -> Sample:
    """With y the rows must be the fitted ones. `by` names the columns that group them, or labels each row."""
    refuse_absorbed(model, "An average prediction or effect", "Average the values of predict")
    if y is not None:
        training_rows(model, X, y, options)
    options = row_options(model, options)
    cluster, by = options.pop("cluster", None), [] if by is None else [by] if isinstance(by, str) else by
    # The labels of rows repeat, and the names of columns do not.
    are_names = isinstance(by, list | tuple) and len({name for name in by if isinstance(name, str)}) == len(by)
    groupings = {name: name for name in by} if are_names else {"group": by}
    if isinstance(innermost(model.encoder), MatrixEncoder):
        sample = Sample(model, X, options, groupings)
    else:
        data, y = (y, None) if isinstance(X, str) and y is not None else (X, y)
        sample = TableSample(model, data, options | {"y": y}, groupings, cluster, unseen)
    if not sample.n_rows:
        raise InputError("There are no complete rows to average over.")
    return sample


def _with_column(block: Design, values: Array, where: Array) -> Array:
    return block.namespace.where(where, values[:, None], block.to_array())
