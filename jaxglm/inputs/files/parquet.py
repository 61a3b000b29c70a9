"""A Parquet file, or a folder of them, read a column or a batch of rows at a time."""

import bisect
import itertools
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.types import is_dictionary

from jaxglm.errors import InputError, warn
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import Frame, from_arrow, index_columns

_BUFFER_BYTES = 2**20  # without a buffer, the reader loads a whole row group's column, however large
_CHUNK_ROWS = 2**20


def open_parquet(path: Path) -> Frame:
    """Only the files' footers are read here."""
    files = _files_in(path) if path.is_dir() else [_File(path, {}, {})]
    starts = [0, *itertools.accumulate(file.metadata.num_rows for file in files)]
    names = tuple(files[0].names if len(files) == 1 else dict.fromkeys(name for file in files for name in file.names))

    def place(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return f"row {row - starts[index]} of {files[index].path}"

    def fetch(position: int) -> pd.Series:
        column = _Column(names[position], files)
        chunks = (chunk for file in files for _, (chunk,) in file.batches([column], _CHUNK_ROWS))
        series = column.to_series(pa.chunked_array(chunks, column.type))
        pa.default_memory_pool().release_unused()  # Arrow keeps what the chunks took, and NumPy cannot use it
        return series

    def batches(positions: Sequence[int], most_rows: int) -> Iterator[Frame]:
        columns, start = [_Column(names[position], files) for position in positions], 0
        for n_rows, arrays in (batch for file in files for batch in file.batches(columns, most_rows)):
            series = [column.to_series(array) for column, array in zip(columns, arrays, strict=True)]
            yield Frame(tuple(c.name for c in columns), n_rows, series.__getitem__, places=Places(place).after(start))
            start += n_rows

    labelling = [i for i, name in enumerate(names) if any(name in file.index_columns for file in files)]
    return Frame(names, starts[-1], fetch, places=Places(place), batches=batches, labelling=labelling)


def _files_in(folder: Path) -> list["_File"]:
    """In the order of their paths. A folder named like year=2020 gives the files in it a column."""
    import pyarrow.dataset

    if (folder / "_delta_log").exists():
        raise InputError(f"{folder} is a Delta table, whose files include deleted rows. Export it to Parquet first.")
    with _reading(folder):
        paths = [Path(name) for name in sorted(pyarrow.dataset.dataset(folder, pa.schema([]), "parquet").files)]
    if not paths:
        raise InputError(f"The folder {folder} has no Parquet files. Give a file, or a folder that has some.")
    keys = [dict(_key(part) for part in path.parts[len(folder.parts) : -1] if "=" in part) for path in paths]
    spellings = {name: [own.get(name) for own in keys] for name in set().union(*keys)}
    guessed = {name: _guessed_type(values) for name, values in spellings.items()}
    return [_File(path, own, guessed) for path, own in zip(paths, keys, strict=True)]


def _key(folder: str) -> tuple[str, str | None]:
    name, value = map(urllib.parse.unquote, folder.split("=", 1))
    return name, None if value == "__HIVE_DEFAULT_PARTITION__" else value


def _guessed_type(spellings: Sequence[str | None]) -> pa.DataType:
    """For a partition whose writer left no record of its type. Numbers that are codes, as 02139 is, stay text."""
    given = [text for text in spellings if text is not None]
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,17})", text) for text in given):
        return pa.int64()
    return pa.float64() if all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", text) for text in given) else pa.string()


def _recorded_type(described: dict[str, Any], guessed: pa.DataType) -> pa.DataType:
    """Of a partition, from pandas' metadata. Those do not say what a categorical's levels are."""
    kind = described.get("pandas_type", "categorical")
    if kind == "categorical":
        return guessed
    if kind.startswith("datetime"):
        return pa.timestamp("ns", (described["metadata"] or {}).get("timezone"))
    kind = {"date": "date32", "decimal": "float64"}.get(kind, kind)
    return pa.type_for_alias(kind) if kind.startswith(("int", "uint", "float", "bool", "date")) else pa.string()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot read {path} as Parquet: {cause}. Write it again, or remove it.") from None


class _File:
    def __init__(self, path: Path, keys: dict[str, str | None], guessed: dict[str, pa.DataType]) -> None:
        """`keys` are the values that its folders' names give."""
        self.path = path
        with _reading(path), pq.ParquetFile(path) as reader:
            self.stamp, self.metadata, schema = self._stamp(), reader.metadata, reader.schema_arrow
            self.described = {c["field_name"]: c for c in (schema.pandas_metadata or {}).get("columns", ())}
            self.constants = {
                name: pa.scalar(value, pa.string()).cast(_recorded_type(self.described.get(name, {}), guessed[name]))
                for name, value in keys.items()
                if name not in schema.names
            }
        self.types = {field.name: field.type for field in schema} | {n: c.type for n, c in self.constants.items()}
        self.names = [name for name in (*schema.names, *self.constants) if not name.startswith("__index_level_")]
        self.index_columns = index_columns(schema)

    def batches(self, columns: Sequence["_Column"], most_rows: int) -> Iterator[tuple[int, list[pa.Array]]]:
        stored = [column for column in columns if column.name not in self.constants]
        text = [column.name for column in stored if is_dictionary(column.type)]
        options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
        with _reading(self.path):
            self._require_unchanged()
            with pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=text, **options) as reader:
                for batch in reader.iter_batches(most_rows, columns=[column.name for column in stored]):
                    self._require_unchanged()
                    yield len(batch), [self._array(column, batch) for column in columns]

    def _array(self, column: "_Column", batch: pa.RecordBatch) -> pa.Array:
        constant = self.constants.get(column.name)
        return (batch[column.name] if constant is None else pa.repeat(constant, len(batch))).cast(column.type)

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
        by_pandas = any(file.described.get(name, {}).get("pandas_type") == "categorical" for file in files)
        is_partition = name in files[0].constants
        if by_pandas and is_partition and _is_text(self.type) and files[0].described[name]["metadata"]["ordered"]:
            warn(
                f"pandas does not store the order of the partition column {name!r}, so its levels are sorted. "
                "Give the order with C(column, levels=[...])."
            )
        coded = [file.types[name] for file in files if is_dictionary(file.types[name])]
        self.declared = by_pandas or bool(coded)
        self.keep_order = by_pandas and _is_text(self.type) and not is_partition
        if _is_text(self.type):
            self.type = pa.dictionary(pa.int32(), pa.string(), any(own.ordered for own in coded))

    def to_series(self, array: Any) -> pd.Series:
        if self.declared:
            return from_arrow(array.dictionary_encode(), self.keep_order)
        return array.to_pandas(types_mapper=pd.ArrowDtype) if is_dictionary(self.type) else from_arrow(array)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())
