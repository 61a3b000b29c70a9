"""Any kind of table, or the path of one, as a `Frame`."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxglm.errors import InputError
from jaxglm.inputs.tables.frames import Frame, from_arrow, index_columns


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


def _from_mapping(data: Mapping[Any, Any]) -> Frame:
    """A single value stands for every row."""
    names, columns = tuple(map(str, data)), list(data.values())
    single = [pd.api.types.is_scalar(column) or getattr(column, "ndim", 1) == 0 for column in columns]
    lengths = Counter(len(column) for column, one in zip(columns, single, strict=True) if not one)
    n_rows = max(lengths, key=lengths.__getitem__, default=1)
    index = next((column.index for column in columns if isinstance(column, pd.Series)), None)

    def fetch(i: int) -> pd.Series:
        return frame.beside(np.repeat(columns[i], n_rows) if single[i] else columns[i], names[i])

    frame = Frame(names, n_rows, fetch, index)
    return frame


def _from_other_library(data: Any) -> Frame:
    import narwhals

    if isinstance(data, pa.RecordBatch):
        data = pa.table(data)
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
    listed = index_columns(data.schema if isinstance(data, pa.Table) else None)
    # Other libraries keep only the default names of an index.
    labelling = [i for i, name in enumerate(names) if name in listed or name.startswith("__index_level_")]
    return Frame(names, len(table), lambda i: from_arrow(table[names[i]].to_arrow()), labelling=labelling)
