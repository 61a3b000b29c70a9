"""A table as named pandas series that are fetched when they are needed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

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
    # Where the table need not be read whole: the columns at these positions, at most so many rows at a time.
    batches: Callable[[Sequence[int], int], Iterator["Frame"]] | None = None
    labelling: Collection[int] = ()  # the positions of columns that label the rows, and are only read when named

    @property
    def data_names(self) -> tuple[str, ...]:
        return tuple(name for position, name in enumerate(self.names) if position not in self.labelling)

    def spelled_as(self, wanted: Iterable[str]) -> "Frame":
        """With the columns renamed that are wanted in another letter case."""
        return replace(self, names=respelled(self.names, wanted))

    def position(self, name: str) -> int:
        if name not in self._positions:
            raise unknown("column", name, self.names)
        if len(self._positions) < len(self.names) and (count := self.names.count(name)) > 1:
            raise InputError(f"The data have {count} columns named {name!r}. Rename or remove all but one.")
        return self._positions[name]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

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


def respelled(names: Sequence[str], wanted: Iterable[str]) -> tuple[str, ...]:
    """The names, with a wanted one in place of the only one that differs from it just in letter case."""
    wanted, result = set(wanted), list(names)
    absent = {name: name.casefold() for name in wanted.difference(names)}
    folded = [name.casefold() for name in names] if absent else []
    for name, fold in absent.items():
        if folded.count(fold) == list(absent.values()).count(fold) == 1 and names[folded.index(fold)] not in wanted:
            result[folded.index(fold)] = name
    return tuple(result)


def index_columns(schema: pa.Schema | None) -> list[str]:
    """The columns in which pandas stored a frame's index."""
    return (getattr(schema, "pandas_metadata", None) or {}).get("index_columns", [])


def as_series(values: Any, name: str) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if hasattr(values, "to_arrow"):
        import narwhals

        return from_arrow(narwhals.from_native(values, series_only=True).to_arrow())
    if not isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
        # As objects, the numbers and NaN in a list with text do not become text too.
        values = np.array(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if values.ndim != 1:
            raise InputError(f"{name} has shape {values.shape}. Give one value for each row.")
    return pd.Series(values, copy=False)


def from_arrow(array: Any, keep_order: bool = False) -> pd.Series:
    """An unordered dictionary lists its levels as they happened to come, so they are sorted unless `keep_order`."""
    if pa.types.is_integer(array.type) and array.null_count:  # floats would round long identifiers
        return array.to_pandas(types_mapper=pd.ArrowDtype)
    if pa.types.is_dictionary(array.type):  # older versions refuse the unsigned codes that polars writes
        array = array.cast(pa.dictionary(pa.int32(), array.type.value_type, array.type.ordered))
    series = array.to_pandas()
    if isinstance(series.dtype, pd.CategoricalDtype) and not (series.dtype.ordered or keep_order):
        return series.cat.reorder_categories(series.cat.categories.sort_values())
    return series
