"""Files as tables. Arrow reads them; for CSV and TSV, this finds the delimiter and the header."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxglm.errors import InputError, unknown
from jaxglm.inputs.files.cells import typed
from jaxglm.inputs.files.totals import named_summaries, named_total, row_of_totals
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import Frame, respelled
from jaxglm.inputs.tables.numerals import PLAIN

_DELIMITERS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS, _SAMPLE_BYTES = 200, 2**20
_LONGEST_CELL = 2**24
_MOST_UNLABELLED = 5  # summaries and the blank rows between them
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
    names = frame.names if columns is None else _listed(columns)
    table = pd.DataFrame({name: frame.series(name) for name in names}, copy=False)
    return table.set_index([n for n in names if n in frame.index_names]) if frame.index_names and not columns else table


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
    with _reading(file):
        if file.suffix.lower() in (".parquet", ".pq") or file.is_dir():
            from jaxglm.inputs.files.parquet import open_parquet

            file.stat()
            return open_parquet(file)
        content = file.read_bytes() if content is None else content
        if compression := _COMPRESSIONS.get(file.suffix.lower()):
            content = pa.input_stream(pa.py_buffer(content), compression).read()
        if encoding != "utf-8-sig" or not content.isascii():
            content = unicodedata.normalize("NFC", content.decode(encoding)).encode()
        return _delimited(file, content, text or {}, decimal)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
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


@contextmanager
def _rows(content: bytes, delimiter: str, **dialect: Any) -> Iterator[Any]:
    """Python's reader: slower than Arrow's, but it skips nothing, so that rows can be numbered."""
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", "ignore", newline="")
        yield csv.reader(lines, delimiter=delimiter, **dialect)
    finally:
        csv.field_size_limit(limit)


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_row: int  # from 1
    n_lines: int  # before the rows
    width: int  # how many cells a row has
    evidence: tuple[bool, float]  # for this delimiter


def _layout(sample: bytes, delimiter: str) -> _Layout:
    """The header is the first row that fills most of the table's width. Above it are titles and notes."""
    with _rows(sample, delimiter, skipinitialspace=True) as reader:
        found = ((n, cells, _filled(cells), reader.line_num) for n, cells in enumerate(reader, 1) if _filled(cells))
        rows = list(itertools.islice(found, _SAMPLE_ROWS))
    if len(sample) == _SAMPLE_BYTES and len(rows) > 1:
        rows.pop()  # it may be cut short
    if not rows:
        return _Layout(delimiter, [], 0, 0, 0, (False, 0))
    width, agreeing = Counter(len(cells) for _, cells, _, _ in reversed(rows)).most_common(1)[0]
    counts = sorted(filled for _, cells, filled, _ in rows if len(cells) == width)
    # Notes beside a narrow table make a few rows far fuller than its header.
    needed = min(counts[-1] // 2 + 1, max(2, counts[len(counts) // 2]))
    wide = [row for row in rows if row[2] >= needed and not (row[1][0].startswith("#") and len(row[1]) != width)]
    # The header is empty above row labels, which may be most of the columns.
    if len(rows) > 1 and len(rows[0][1]) == width == rows[1][2] and all(rows[0][1][-rows[0][2] :]):
        wide = rows
    exact = [row for row in wide[:3] if len(row[1]) == width and not any(map(_is_number, row[1]))]
    number, header, _, n_lines = (exact if len(wide[0][1]) != width and exact else wide)[0]
    if len(rows[0][1]) == 1 and _is_number(delimiter.join(header)):  # one column, with decimal commas
        width = 0
    splits = width > 1 and not any(map(_is_number, header)) if len(header) == width else False
    return _Layout(delimiter, header, number, n_lines, width, (width > 1, splits + agreeing / len(rows)))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_number(cell: str) -> bool:
    return re.fullmatch(PLAIN, cell.strip().replace(",", ".")) is not None


def _delimited(file: Path, content: bytes, text: Mapping[str, Collection[str]], decimal: str | None) -> Frame:
    content = content.removesuffix(b"\x1a")  # DOS's end of file
    if b"\r\r\n" in content[:_SAMPLE_BYTES]:  # Python's csv module can end every line so on Windows
        content = content.replace(b"\r\r\n", b"\r\n")
    sample = content[:_SAMPLE_BYTES]
    layout = max((_layout(sample, delimiter) for delimiter in _DELIMITERS), key=lambda layout: layout.evidence)
    if not layout.header:
        raise InputError(f"{file} is empty. It needs a row of column names, and then the data.")
    _require_closed_quotes(file, content, layout.delimiter)
    header = [cell.strip() for cell in layout.header]
    if all(_is_number(cell) for cell in header if cell):
        raise InputError(f"Row {layout.header_row} of {file} holds numbers, not names. Add a header above it.")
    cells = _cells(file, content, layout)
    if any(header[layout.width :]) or any(len(_filled_rows(column)) for column in cells[len(header) :]):
        raise InputError(
            f"The header at row {layout.header_row} of {file} has {len(header)} cells, but the rows below it have "
            f"{layout.width}. Name every column, and put quotes around any cell that contains {layout.delimiter!r}, "
            "such as a number with a decimal comma."
        )
    # Without a name, the first columns are row labels, and a mostly empty one has notes or follows a last delimiter.
    first, n_rows = next(index for index, name in enumerate(header) if name), len(cells[0])
    kept = [
        i for i in range(first, min(len(header), len(cells))) if header[i] or 2 * len(_filled_rows(cells[i])) > n_rows
    ]
    names = respelled([header[i] or f"(column {i + 1})" for i in kept], text)
    places = Places(lambda row: f"row {_row_number(content, layout, row)} of {file.name}", is_typed=False)
    summaries = named_summaries(lambda row: cells[0][row].as_py(), n_rows)

    def is_odd(row: int) -> bool:
        label = cells[0][row].as_py()
        return not _is_number(label) and pc.sum(pc.equal(cells[0], label)).as_py() <= (1 if label else _MOST_UNLABELLED)

    def fetch(position: int) -> pd.Series:
        name, index = names[position], kept[position]
        if not header[index]:
            raise InputError(
                f"Column {index + 1} of {file} has values but no name. Name it in the header, or remove it."
            )
        series = typed(name, cells[index], text.get(name), decimal, layout.delimiter, cells, places)
        if series.dtype.kind not in "if":
            return series
        values = series.to_numpy(float, na_value=np.nan)
        if (row := named_total(values, summaries)) is not None or (row := row_of_totals(values, is_odd)) is not None:
            raise InputError(
                f"Column {name!r} has {series.iloc[row]} at {places.of(row)}, which is the sum of the other rows. "
                "Remove that row of totals, and any other summary."
            )
        return series

    return Frame(names, n_rows, fetch, places=places)


def _cells(file: Path, content: bytes, layout: _Layout) -> list[pa.ChunkedArray]:
    """Every column as text.

    A blank line is no row. A row of empty cells is one, unless no data follow it: predictions must line up.
    """
    start = sum(map(len, content[:_SAMPLE_BYTES].splitlines(keepends=True)[: layout.n_lines]))
    names, odd_rows = [str(position) for position in range(layout.width)], []

    def read(on_odd_row: Callable[[Any], str] | None) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(memoryview(content)[start:] or b"\n"),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=not on_odd_row, block_size=_LONGEST_CELL if on_odd_row else 2**20
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=content.find(b'"', start) >= 0,
                ignore_empty_lines=layout.width > 1,
                invalid_row_handler=on_odd_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    def note(row: Any) -> str:
        if row.text.strip(layout.delimiter + ' \t"'):
            odd_rows.append(row)
        return "skip"

    try:
        table = read(None)
    except pa.ArrowInvalid:
        table = read(note)
    for row in odd_rows[:1]:
        with _rows(content, layout.delimiter) as reader:
            odd = (n for n, cells in enumerate(reader, 1) if len(cells) != layout.width and _filled(cells))
            number = next(n for n in odd if n > layout.header_row)
        raise InputError(
            f"Row {number} of {file} has {row.actual_columns} cells, but the others have "
            f"{layout.width}: {row.text[:80]!r}. Correct or remove it, and put quotes around any cell that contains "
            f"{layout.delimiter!r}, such as a number with a decimal comma."
        )
    if not any(len(_filled_rows(column[-1:])) for column in table.columns):
        table = table[: max(_filled_rows(column).max(initial=-1) for column in table.columns) + 1]
    return table.columns


def _filled_rows(column: pa.ChunkedArray) -> np.ndarray:
    return np.flatnonzero(pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy())


def _row_number(content: bytes, layout: _Layout, row: int) -> int:
    """As a spreadsheet counts, with the titles and blank lines."""
    with _rows(content, layout.delimiter) as reader:
        whole = (n for n, cells in enumerate(reader, 1) if max(1, len(cells)) == layout.width)
        numbers = (n for n in whole if n > layout.header_row)
        return next(itertools.islice(numbers, row, None))


def _require_closed_quotes(file: Path, content: bytes, delimiter: str) -> None:
    """Arrow lets a stray quote take the rows after it into one cell, without a word."""
    characters = np.frombuffer(content, np.uint8)[: content.rfind(b'"') + 1]
    quotes, line_ends = np.flatnonzero(characters == ord('"')), np.flatnonzero(characters <= ord("\r"))
    if len(quotes) % 2 == 0 and not (np.searchsorted(quotes, line_ends) % 2).any():
        return
    row = 1
    try:
        with _rows(content, delimiter, strict=True) as reader:
            for _ in reader:
                row += 1
    except csv.Error:
        raise InputError(
            f'Row {row} of {file} has a quote that does not close its cell. Close it, or write it twice ("") '
            "inside a quoted cell."
        ) from None
