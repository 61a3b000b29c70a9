"""Rows to average over. They are read once, as the fit read its own, and a column can then be set to other values."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxglm.arrays import Array
from jaxglm.design.base import Design, dot
from jaxglm.errors import InputError, listing, unknown, warn
from jaxglm.inputs.arrays import MatrixEncoder, as_design
from jaxglm.inputs.formulas.selection import Selection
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

_BY = "cluster by "  # a row option whose name starts like this is read as labels


class Sample:
    """The rows of an array."""

    sources: Mapping[str, str] = {}  # the columns that an offset or an exposure is read from

    def __init__(self, model: "GLM", X: Any, options: dict[str, Any], by: dict[str, Any]) -> None:
        self.model, self.encoder = model, innermost(model.encoder)
        self.design, self.options, _ = self.encoder.encode(X, options)
        self.n_rows, self.columns, self.numeric = self.design.shape[0], self.encoder.terms, set(self.encoder.terms)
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
        if name not in self.columns and name not in self.sources.values():
            raise unknown("column of the model", name, self.columns)

    def lone_terms(self) -> dict[str, int]:
        """The columns that are a term as they stand, and in no other, each with its place among the coefficients."""
        if self.model.encoder is not self.encoder:  # features or several predictors come between
            return {}
        uses = Counter(name for own in self.encoder.term_variables.values() for name in columns_of(own))
        uses.update(self.sources.values())
        terms = whole_terms(self.encoder, self.model.intercept)
        return {name: terms[name][0] for name in self.numeric & set(terms) if uses[name] < 2 and not self.levels(name)}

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

    def __init__(self, model: "GLM", rows: Selection, options: dict[str, Any], by: Iterable[str], unseen: str) -> None:
        self.model, self.encoder, self.rows = model, innermost(model.encoder), rows
        self.n_rows, self.columns, self.numeric = rows.n_rows, self.encoder.columns, set(self.encoder.numeric)
        self.sources = {name: options[name] for name in ("offset", "exposure") if isinstance(options.get(name), str)}
        self.labels = {name: rows.options.pop(_BY + name).to_series() for name in by}
        self.options, self.unseen = rows.row_columns(), "average" if unseen == "average" else "error"
        # Text that only supplies levels is kept as codes, which spares each encoding a search.
        self.coded = set(self.encoder.text) - set(columns_of(v for v in self.encoder.variables if v.is_computed))
        self.table = {
            name: replace(column, declared=column.declared or (column.is_text and name in self.coded)).to_series()
            for name, column in rows.data.items()
        }

    def levels(self, name: str) -> tuple[str, dict[Any, Any]] | None:
        readers = [variable for variable in self.encoder.variables if name in variable.columns]
        if not readers:
            return None
        column = self.rows.data[name]
        if plain := next((v.levels for v in readers if v.levels is not None and not v.is_computed), None):
            return name, {value: value for value in (plain.values[plain.base], *plain.values)}
        if name not in self.numeric and column.levels is not None:  # text within an expression
            values = self.encoder.orders.get(name) or (list if column.declared else sorted)(column.used_levels)
            return name, {value: value for value in values}
        if column.is_numeric and column.values.dtype.kind == "b":
            return "", {False: False, True: True}
        binned, places = readers[0], self.rows.places
        if len(readers) > 1 or len(binned.columns) > 1 or not binned.levels:
            return None
        # Bins, as of cut(): any value in each will do.
        codes = binned.levels.codes(as_categories(binned.compute(self.rows.data, places)[""]), places)
        examples = dict(zip(*np.unique(codes, return_index=True), strict=True))
        if binned.levels.base not in examples:
            return None
        found = {binned.levels.values[code]: column.values[examples[code]] for code in (binned.levels.base, *examples)}
        return binned.short_name or binned.name, found

    def numbers(self, name: str) -> Array | None:
        return as_numeric(self.rows.data[name], self.rows.places).values * 1.0 if name in self.numeric else None

    def encoded(self, changes: Mapping[str, Any]) -> Rows:
        options = {name: self.options.get(name) for name in ("offset", "exposure")}
        options |= {name: changes[source] for name, source in self.sources.items() if source in changes}
        table = self.table | {name: self._series(name, values) for name, values in changes.items()}
        encoded = self.model.encode(table or pd.DataFrame(index=range(self.n_rows)), **options, unseen=self.unseen)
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
    cluster = options.pop("cluster", None)
    by = [] if by is None else [by] if isinstance(by, str) else by
    # The labels of rows repeat, and the names of columns do not.
    are_names = isinstance(by, list | tuple) and len({name for name in by if isinstance(name, str)}) == len(by)
    groupings = {name: name for name in by} if are_names else {"group": by}
    if isinstance(innermost(model.encoder), MatrixEncoder):
        sample = Sample(model, X, options, groupings)
    else:
        data, y = (y, None) if isinstance(X, str) and y is not None else (X, y)
        options |= {"y": y} | {_BY + name: way for name, way in groupings.items()}
        sample = TableSample(model, _complete_rows(model, data, options, cluster, unseen), options, groupings, unseen)
    if not sample.n_rows:
        raise InputError("There are no complete rows to average over.")
    return sample


def _complete_rows(model: "GLM", data: Any, options: dict[str, Any], cluster: Any, unseen: str) -> Selection:
    """The fitted table loses the rows that the fit dropped, even for a hole in the response or the clusters."""
    encoder = innermost(model.encoder)
    clusters = {f"cluster[{i}]": way for i, way in enumerate(cluster if isinstance(cluster, tuple) else [cluster])}
    named = [way for way in (options | clusters).values() if isinstance(way, str)]
    named += encoder.response.columns if encoder.response else ()
    frame = replace(encoder.frame(data).spelled_as([*encoder.columns, *named]), batches=None)
    if model.n_dropped and set(named) <= set(frame.names):
        rows = encoder.read(frame, options | clusters, unseen, encoder.response)[0]
        if frame.n_rows - rows.n_rows == model.n_dropped:
            return rows
    rows = encoder.read(frame, options, unseen)[0]
    if rows.holes and frame.n_rows - rows.n_rows != model.n_dropped:
        warn(f"The averages leave out rows with missing values: {rows.describe_holes()}.")
    return rows


def _with_column(block: Design, values: Array, where: Array) -> Array:
    return block.namespace.where(where, values[:, None], block.to_array())
