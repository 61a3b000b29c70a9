"""Every kind of table, as named pandas series that are fetched when they are needed."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.errors import InputError, unknown
from jaxglm.inputs.places import IN_ORDER, Places
from jaxglm.inputs.tables.columns import Column, column_of, is_coded_text


@dataclass(frozen=True)
class Frame:
    names: tuple[str, ...]
    n_rows: int
    fetch: Callable[[int], pd.Series]  # by position
    index: pd.Index | None = None  # the labels of a pandas frame's rows
    places: Places = IN_ORDER
    # Where the table need not be read whole: these columns, at most so many rows at a time.
    batches: Callable[[Sequence[str], int], Iterator["Frame"]] | None = None

    def position(self, name: str) -> int:
        if (count := self.names.count(name)) != 1:
            if count == 0:
                raise unknown("column", name, self.names)
            raise InputError(f"The data have {count} columns named {name!r}. Rename or remove all but one.")
        return self.names.index(name)

    def column(self, name: str) -> Column:
        return column_of(self.fetch(self.position(name)), name, self.places)

    def series(self, name: str) -> pd.Series:
        series = self.fetch(self.position(name))
        if is_coded_text(series.dtype):
            return series.array.__arrow_array__().cast(series.dtype.pyarrow_dtype.value_type).to_pandas()
        return series

    def beside(self, values: Any, name: str) -> pd.Series:
        """Values that were given apart from the table, one for each of its rows."""
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        series = as_series(values, name)
        if len(series) != self.n_rows:
            raise InputError(
                f"{name} has {len(series):,} values, but the table has {self.n_rows:,} rows. "
                "Give one value for each row."
            )
        if isinstance(values, pd.Series) and self.index is not None and not values.index.equals(self.index):
            raise InputError(
                f"The index of {name} differs from the table's, so their rows may not belong together. Match them "
                f"by label with {name}.loc[table.index], or by position with {name}.to_numpy()."
            )
        return series


def as_frame(data: Any, text: Mapping[str, Collection[str]] | None = None) -> Frame:
    """`text` is for a file: see `read_table`."""
    if isinstance(data, Frame):
        return data
    if isinstance(data, str | os.PathLike):
        from jaxglm.inputs.files.reading import open_table

        return open_table(data, text=text)
    if isinstance(data, pd.Series):
        data = data.to_frame()
    elif isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        data = pd.DataFrame(list(data))
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame):
        labels = data.columns.tolist()
        return Frame(tuple(map(str, labels)), len(data), lambda i: data[labels[i]], data.index)
    return _from_mapping(data) if isinstance(data, Mapping) else _from_other_library(data)


def as_series(values: Any, name: str) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if hasattr(values, "to_arrow"):
        import narwhals

        return _from_narwhals(narwhals.from_native(values, series_only=True))
    if not isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
        # As objects, the numbers and NaN in a list with text do not become text too.
        values = np.array(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise InputError(f"{name} has shape {values.shape}. Give one value for each row.")
    return pd.Series(values, copy=False)


def _from_mapping(data: Mapping[Any, Any]) -> Frame:
    """A single value stands for every row."""
    names, columns = tuple(map(str, data)), list(data.values())
    single = [pd.api.types.is_scalar(column) or getattr(column, "ndim", 1) == 0 for column in columns]
    lengths = Counter(len(column) for column, one in zip(columns, single, strict=True) if not one)
    n_rows = max(lengths, key=lengths.__getitem__, default=1)
    index = next((column.index for column in columns if isinstance(column, pd.Series)), None)
    frame = Frame(
        names,
        n_rows,
        lambda i: frame.beside(np.repeat(columns[i], n_rows) if single[i] else columns[i], names[i]),
        index,
    )
    return frame


def _from_other_library(data: Any) -> Frame:
    import narwhals
    import pyarrow

    if isinstance(data, pyarrow.RecordBatch):
        data = pyarrow.table(data)
    table = narwhals.from_native(data, pass_through=True, allow_series=True)
    if isinstance(table, narwhals.Series):
        table = table.to_frame()
    if isinstance(table, narwhals.LazyFrame):
        table = table.collect()
    if not isinstance(table, narwhals.DataFrame):
        raise InputError(
            f"The data must have named columns, but are of type {type(data).__name__}. "
            "Pass a pandas or polars data frame, a dict of columns or the path of a file."
        )
    names = tuple(table.columns)
    return Frame(names, len(table), lambda i: _from_narwhals(table[names[i]]))


def _from_narwhals(series: Any) -> pd.Series:
    return from_arrow(series.to_arrow())


def from_arrow(array: Any, keep_order: bool = False) -> pd.Series:
    """An unordered dictionary lists its levels as they happened to come, so they are sorted unless `keep_order`."""
    import pyarrow

    if pyarrow.types.is_integer(array.type) and array.null_count:  # floats would round long identifiers
        return array.to_pandas(types_mapper=pd.ArrowDtype)
    series = array.to_pandas()
    if isinstance(series.dtype, pd.CategoricalDtype) and not (series.dtype.ordered or keep_order):
        return series.cat.reorder_categories(series.cat.categories.sort_values())
    return series
