"""Files as tables."""

import csv
import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from jaxglm.errors import InputError, unknown
from jaxglm.inputs.files.delimited import open_delimited
from jaxglm.inputs.kinds import is_parquet
from jaxglm.inputs.tables.frames import Frame

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_NOT_READ = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".zip", ".feather", ".dta", ".sav", ".rds", ".pkl", ".npy")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    text: Mapping[str, Collection[str]] | Collection[str] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """A CSV, TSV or Parquet file, or a folder of Parquet files, as a pandas data frame: what `fit` sees in it.

    `text` lists columns to keep as text, or maps each to any spellings, such as "NA", that are levels of it and not
    missing values. `decimal` is "." or ",", for a file whose numbers do not show which.
    """
    kept = {name: _listed(text[name]) if isinstance(text, Mapping) else () for name in _listed(text or ())}
    frame = open_table(path, text=kept, decimal=decimal, encoding=encoding)
    frame = frame.spelled_as([*kept, *_listed(columns or ())])
    for name in kept:
        frame.position(name)
    names = frame.names if columns is None else tuple(_listed(columns))
    table = pd.DataFrame({name: frame.series(name) for name in names}, copy=False)
    return table.set_index([names[i] for i in frame.labelling]) if frame.labelling and columns is None else table


def _listed(names: Collection[str]) -> Collection[str]:
    return [names] if isinstance(names, str) else names


def open_table(
    path: str | os.PathLike[str],
    *,
    text: Mapping[str, Collection[str]] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    content: bytes | None = None,
) -> Frame:
    """`read_table`, but a column is converted only when it is asked for. `content` is a pipe's, if it was read."""
    file = Path(path).expanduser()
    if decimal not in (None, ".", ","):
        raise unknown("decimal mark", decimal, ".,")
    if file.suffix.lower() in _NOT_READ:
        raise InputError(f"Cannot read {file}: only CSV, TSV and Parquet are supported. Save it as one of those.")
    try:
        if is_parquet(file):
            from jaxglm.inputs.files.parquet import open_parquet

            file.stat()
            return open_parquet(file)
        content = file.read_bytes() if content is None else content
        if compression := _COMPRESSIONS.get(file.suffix.lower()):
            content = pa.input_stream(pa.py_buffer(content), compression).read()
        if encoding != "utf-8-sig" or not content.isascii():
            content = unicodedata.normalize("NFC", content.decode(encoding)).encode()
        return open_delimited(file, content, text or {}, decimal)
    except FileNotFoundError:
        raise InputError(f"There is no file {str(file)!r}. Check the path, which starts from {Path.cwd()}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file} is not {error.encoding.upper()} text: see line {line}. Save it as 'CSV UTF-8', or name its "
            "encoding, as in jaxglm.read_table(path, encoding='cp1252')."
        ) from None
    except (OSError, LookupError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {file}: {error}. Check that it is a whole CSV, TSV or Parquet file.") from None
