"""A Parquet file, or a folder of them, read a column or a batch of rows at a time."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.types import is_dictionary

from jaxglm.errors import InputError
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import Frame, from_arrow

_BUFFER_BYTES = 2**20  # without a buffer, the reader loads a whole row group's column, however large


def open_parquet(path: Path) -> Frame:
    """Only the files' footers are read here."""
    files = _files_in(path) if path.is_dir() else [_File(path, {})]
    starts = [0, *itertools.accumulate(file.metadata.num_rows for file in files)]
    names = files[0].names if len(files) == 1 else dict.fromkeys(name for file in files for name in file.names)

    def place(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return f"row {row - starts[index]} of {files[index].path}"

    def fetch(position: int) -> pd.Series:
        column = _Column(whole.names[position], files)
        chunks = (chunk for file in files for chunk in file.column(column).chunks)
        series = column.to_series(pa.chunked_array(chunks, column.type))
        pa.default_memory_pool().release_unused()  # Arrow keeps what the chunks took, and NumPy cannot use it
        return series

    def batches(wanted: Sequence[str], most_rows: int) -> Iterator[Frame]:
        columns = [_Column(name, files) for name in wanted]
        start = 0
        for file in files:
            for n_rows, arrays in file.batches(columns, most_rows):
                series = [column.to_series(array) for column, array in zip(columns, arrays, strict=True)]
                yield Frame(tuple(wanted), n_rows, series.__getitem__, places=whole.places.after(start))
                start += n_rows

    whole = Frame(tuple(names), starts[-1], fetch, places=Places(place), batches=batches)
    return whole


def _files_in(folder: Path) -> list["_File"]:
    """In the order of their paths. A folder named like year=2020 gives the files in it a column."""
    import pyarrow.dataset

    if (folder / "_delta_log").exists():
        raise InputError(f"{folder} is a Delta table, whose files include deleted rows. Export it to Parquet first.")
    with _reading(folder):
        fragments = list(pyarrow.dataset.dataset(folder, format="parquet", partitioning="hive").get_fragments())
    if not fragments:
        raise InputError(f"The folder {folder} has no Parquet files. Give a file, or a folder that has some.")
    fragments.sort(key=lambda fragment: fragment.path)
    return [_File(Path(f.path), pyarrow.dataset.get_partition_keys(f.partition_expression)) for f in fragments]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot read {path} as Parquet: {cause}. Write it again, or remove it.") from None


class _File:
    def __init__(self, path: Path, constants: dict[str, Any]) -> None:
        self.path = path
        with _reading(path), pq.ParquetFile(path) as reader:
            self.stamp, self.metadata, schema = self._stamp(), reader.metadata, reader.schema_arrow
        self.constants = {name: pa.scalar(value) for name, value in constants.items() if name not in schema.names}
        self.types = {field.name: field.type for field in schema} | {n: c.type for n, c in self.constants.items()}
        self.names = [name for name in (*schema.names, *self.constants) if not name.startswith("__index_level_")]
        described = (schema.pandas_metadata or {}).get("columns", ())
        self.pandas_categoricals = {c["field_name"] for c in described if c["pandas_type"] == "categorical"}

    def column(self, column: "_Column") -> pa.ChunkedArray:
        with self._open([column]) as (reader, stored):
            array = self._array(column, reader.read(stored), self.metadata.num_rows)
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])

    def batches(self, columns: Sequence["_Column"], most_rows: int) -> Iterator[tuple[int, list[pa.Array]]]:
        with self._open(columns) as (reader, stored):
            for batch in reader.iter_batches(most_rows, columns=stored):
                self._require_unchanged()
                yield len(batch), [self._array(column, batch, len(batch)) for column in columns]

    def _array(self, column: "_Column", table: Any, n_rows: int) -> Any:
        constant = self.constants.get(column.name)
        return (table[column.name] if constant is None else pa.repeat(constant, n_rows)).cast(column.type)

    @contextmanager
    def _open(self, columns: Sequence["_Column"]) -> Iterator[tuple[pq.ParquetFile, list[str]]]:
        stored = [column for column in columns if column.name not in self.constants]
        text = [column.name for column in stored if is_dictionary(column.type)]
        options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
        with _reading(self.path):
            self._require_unchanged()
            with pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=text, **options) as reader:
                yield reader, [column.name for column in stored]
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if self._stamp() != self.stamp:
            raise InputError(f"{self.path} changed while it was being read. Try again once nothing writes to it.")

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class _Column:
    """The one type that a column gets in every file. Text is read as codes, which is how Parquet stores it."""

    def __init__(self, name: str, files: Sequence[_File]) -> None:
        self.name, self.type = name, pa.null()
        for file in files:
            if name not in file.types:
                raise InputError(f"{file.path} has no column {name!r}, which other files have. Add it or remove it.")
            own = file.types[name].value_type if is_dictionary(file.types[name]) else file.types[name]
            schemas = [pa.schema([(name, pa.string() if _is_text(t) else t)]) for t in (self.type, own)]
            try:
                self.type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except pa.ArrowException:
                raise InputError(
                    f"Column {name!r} has type {own} in {file.path}, but {self.type} in the files before it. "
                    "Write them all with the same types."
                ) from None
        by_pandas = any(name in file.pandas_categoricals for file in files)
        coded = [file.types[name] for file in files if is_dictionary(file.types[name])]
        self.declared, self.keep_order = by_pandas or bool(coded), by_pandas and _is_text(self.type)
        if _is_text(self.type):
            self.type = pa.dictionary(pa.int32(), pa.string(), any(own.ordered for own in coded))

    def to_series(self, array: Any) -> pd.Series:
        if self.declared:
            return from_arrow(array.dictionary_encode(), self.keep_order)
        return array.to_pandas(types_mapper=pd.ArrowDtype) if is_dictionary(self.type) else from_arrow(array)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())
