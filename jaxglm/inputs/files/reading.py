"""Files as tables. Arrow reads them; for CSV and TSV, this finds the delimiter and the header."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import Frame, respelled
from jaxglm.inputs.tables.numerals import PLAIN

_DELIMITERS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**20
_FEWEST_SUMMED = 5
_BLANK = "\x1a"  # DOS's end of file, which no cell means to hold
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
) -> Frame:
    """`read_table`, but a column is converted only when it is asked for."""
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
        with file.open("rb") as raw, pa.input_stream(raw, _COMPRESSIONS.get(file.suffix.lower())) as stream:
            content = b"".join(iter(lambda: stream.read(2**24), b""))
        return _delimited(file, unicodedata.normalize("NFC", content.decode(encoding)), text or {}, decimal)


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


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_row: int  # from 1
    start: int  # the character at which the rows begin
    width: int  # how many cells a row has
    evidence: tuple[bool, float]  # for this delimiter


def _layout(sample: str, delimiter: str) -> _Layout:
    """The header is the first row that fills most of the table's width. Above it are titles and notes."""
    stream = io.StringIO(sample, newline="")
    rows = []
    for number, cells in enumerate(csv.reader(stream, delimiter=delimiter, skipinitialspace=True), 1):
        if filled := sum(bool(cell.strip()) for cell in cells):
            rows.append((number, cells, filled, stream.tell()))
        if len(rows) == _SAMPLE_ROWS:
            break
    if not rows:
        return _Layout(delimiter, [], 0, 0, 0, (False, 0))
    width, agreeing = Counter(len(cells) for _, cells, _, _ in reversed(rows)).most_common(1)[0]
    counts = sorted(filled for _, cells, filled, _ in rows if len(cells) == width)
    # Notes beside a narrow table make a few rows far fuller than its header.
    needed = min(counts[-1] // 2 + 1, max(2, counts[len(counts) // 2]))
    wide = [row for row in rows if row[2] >= needed and not (row[1][0].startswith("#") and len(row[1]) != width)]
    exact = [row for row in wide[:3] if len(row[1]) == width and not any(map(_is_number, row[1]))]
    number, header, _, start = (exact if len(wide[0][1]) != width and exact else wide)[0]
    if len(rows[0][1]) == 1 and _is_number(delimiter.join(header)):  # one column, with decimal commas
        width = 0
    splits = width > 1 and not any(map(_is_number, header)) if len(header) == width else False
    return _Layout(delimiter, header, number, start, width, (width > 1, splits + agreeing / len(rows)))


def _is_number(cell: str) -> bool:
    return re.fullmatch(PLAIN, cell.strip().replace(",", ".")) is not None


def _delimited(file: Path, content: str, text: Mapping[str, Collection[str]], decimal: str | None) -> Frame:
    sample = content[:_SAMPLE_CHARACTERS]
    layout = max((_layout(sample, delimiter) for delimiter in _DELIMITERS), key=lambda layout: layout.evidence)
    if not layout.header:
        raise InputError(f"{file} is empty. It needs a row of column names, and then the data.")
    _require_closed_quotes(file, content, layout.delimiter)
    header = [cell.strip() for cell in layout.header]
    if all(_is_number(cell) for cell in header if cell):
        raise InputError(f"Row {layout.header_row} of {file} holds numbers, not names. Add a header above it.")
    cells, numbers = _cells(file, content[layout.start :], layout)
    if any(header[layout.width :]) or any(pc.any(pc.not_equal(c, "")).as_py() for c in cells[len(header) :]):
        raise InputError(
            f"The header at row {layout.header_row} of {file} has {len(header)} cells, but the rows below it have "
            f"{layout.width}. Name every column, and put quotes around any cell that contains {layout.delimiter!r}, "
            "such as a number with a decimal comma."
        )
    # A column without a name holds row labels, or is what a trailing delimiter leaves.
    named = [(name, column) for name, column in zip(header, cells, strict=False) if name]
    places = Places(lambda row: f"row {numbers[row]} of {file.name}", is_typed=False)
    names = respelled([name for name, _ in named], text)

    def fetch(position: int) -> pd.Series:
        name, column = names[position], named[position][1]
        series = typed(name, column, text.get(name), decimal, layout.delimiter, cells, places)
        if _ends_in_total(series, cells[0]):
            raise InputError(
                f"Column {name!r} has {series.iloc[-1]} at {places.of(len(series) - 1)}, which is the sum of the "
                "rows above it. Remove that row of totals."
            )
        return series

    return Frame(names, len(numbers), fetch, places=places)


def _ends_in_total(series: pd.Series, labels: pa.ChunkedArray) -> bool:
    """Whether the last number is the sum of the others, in a row that starts unlike any other."""
    if series.dtype.kind not in "if" or len(series) <= _FEWEST_SUMMED:
        return False
    values = series.to_numpy(float, na_value=np.nan)
    above, last = np.nan_to_num(values[:-1], posinf=0, neginf=0), values[-1]
    # Any column that sums to zero, or is nearly all zeros, would pass by chance.
    if np.count_nonzero(above) < _FEWEST_SUMMED or not abs(above.sum() - last) < 1e-6 * abs(last):
        return False
    return not _is_number(labels[-1].as_py()) and pc.index(labels, labels[-1]).as_py() == len(labels) - 1


def _cells(file: Path, body: str, layout: _Layout) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """Every column as trimmed text, and each row's number in the file.

    A blank line is no row. A row of empty cells is one, unless no data follow it: predictions must line up.
    """
    # Arrow would read a blank line as a row of empty cells.
    marked = re.sub(r"\n(?=[\r\n])", "\n" + _BLANK, "\n" + body)[1:]
    if "\r" in marked and "\r\r" in marked:  # Python's csv module can end every line with \r\r\n on Windows
        marked = re.sub(r"\r(?=\r)", "\r" + _BLANK, marked.replace("\r\r\n", "\r\n"))
    odd_rows: list[Any] = []

    def note(row: Any) -> str:
        odd_rows.append(row)
        return "error" if row.text.strip(layout.delimiter + ' \t"' + _BLANK) else "skip"

    names = [str(position) for position in range(layout.width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((marked or "\n").encode()),
            # Only one thread can number the rows.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not odd_rows:
            raise
        row = odd_rows[-1]
        raise InputError(
            f"Row {layout.header_row + row.number} of {file} has {row.actual_columns} cells, but the others have "
            f"{layout.width}: {row.text[:80]!r}. Correct or remove it, and put quotes around any cell that contains "
            f"{layout.delimiter!r}, such as a number with a decimal comma."
        ) from None
    numbers = np.delete(np.arange(1, len(table) + len(odd_rows) + 1), [row.number - 1 for row in odd_rows])
    cells = table.columns
    if _BLANK in marked:  # it can be inside a quoted cell
        cells = [pc.replace_substring(column, _BLANK, "") for column in cells]
    cells = [pc.utf8_trim_whitespace(column) for column in cells]
    filled = np.zeros(len(table), bool)
    for column in cells:
        filled |= pc.binary_length(column).to_numpy() > 0
    n_rows = int(np.flatnonzero(filled).max(initial=-1)) + 1
    return [column[:n_rows] for column in cells], numbers[:n_rows] + layout.header_row


def _require_closed_quotes(file: Path, content: str, delimiter: str) -> None:
    """Arrow lets a stray quote take the rows after it into one cell, without a word."""
    if '"' not in content or not any(line.count('"') % 2 for line in content.splitlines()):
        return
    row = 1
    try:
        for _ in csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, strict=True):
            row += 1
    except csv.Error:
        raise InputError(
            f'Row {row} of {file} has a quote that does not close its cell. Close it, or write it twice ("") '
            "inside a quoted cell."
        ) from None
