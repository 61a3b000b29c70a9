"""CSV and TSV files. Arrow reads them; this finds the delimiter and the header, and names the row of any fault."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxglm.errors import InputError
from jaxglm.inputs.files.cells import HEAD, MISSING_NUMBER, Cells, are_decimals, as_text, decimal_mark, is_number, typed
from jaxglm.inputs.files.totals import row_of_totals
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import Frame, respelled

_DELIMITERS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS, _SAMPLE_BYTES = 200, 2**20
_LONGEST_CELL = 2**24
_QUOTE_CELLS = "put quotes around any cell that contains {!r}, such as a number with a decimal comma."


class _Row(NamedTuple):
    number: int  # from 1, as a spreadsheet counts
    cells: list[str]
    n_filled: int
    last_line: int


class _Layout(NamedTuple):
    evidence: tuple[bool, float]  # for this delimiter
    delimiter: str
    width: int  # how many cells a row has
    header: _Row
    first_rows: list[list[str]]


def open_delimited(file: Path, content: bytes, text: Mapping[str, Collection[str]], decimal: str | None) -> Frame:
    """`content` is in UTF-8."""
    content = content.removesuffix(b"\x1a")  # DOS's end of file
    if b"\r\r\n" in content[:_SAMPLE_BYTES]:  # Python's csv module can end every line so on Windows
        content = content.replace(b"\r\r\n", b"\r\n")
    layouts = [layout for delimiter in _DELIMITERS if (layout := _layout(content[:_SAMPLE_BYTES], delimiter))]
    layout = max(layouts, key=lambda layout: layout.evidence, default=None)
    if layout is None:
        raise InputError(f"{file} is empty. It needs a row of column names, and then the data.")
    _require_closed_quotes(file, content, layout.delimiter)
    header = respelled([cell.strip() for cell in layout.header.cells], text)
    if all(is_number(name) for name in header if name):
        raise InputError(f"Row {layout.header.number} of {file} holds numbers, not names. Add a header above it.")
    heads = enumerate(zip(header, zip(*layout.first_rows, strict=True), strict=False))
    decimals = [i for i, (name, head) in heads if name and name not in text and decimal != "," and are_decimals(head)]
    cells = _cells(file, content, layout, decimals)
    if any(header[layout.width :]) or any(len(_filled_rows(column)) for column in cells[len(header) :]):
        raise InputError(
            f"The header at row {layout.header.number} of {file} has {len(header)} cells, but the rows below it have "
            f"{layout.width}. Name every column, and {_QUOTE_CELLS.format(layout.delimiter)}"
        )
    # Without a name, the first columns are row labels, and a mostly empty one has notes or follows a last delimiter.
    first, n_rows = next(i for i, name in enumerate(header) if name), len(cells[0])
    kept = [i for i in range(first, len(cells[: len(header)])) if header[i] or 2 * len(_filled_rows(cells[i])) > n_rows]

    def place(row: int) -> str:
        numbers = (own.number for own in _body(content, layout) if max(1, len(own.cells)) == layout.width)
        return f"row {next(itertools.islice(numbers, row, None))} of {file.name}"

    def choose_mark(name: str, column: Cells) -> str:
        if mark := decimal_mark(column, cells, layout.delimiter):
            return mark
        row = pc.index(pc.match_substring_regex(column, r"\d[.,]\d"), True).as_py()
        raise InputError(
            f"Column {name!r} has {column[row].as_py()!r} at {place(row)}, where the mark could be a decimal point or "
            "comma, or a thousands separator. Save the file with decimal points and without separators, or say which "
            "with jaxglm.read_table(path, decimal=',') or decimal='.'."
        )

    def fetch(position: int) -> pd.Series:
        index = kept[position]
        name, column = header[index], cells[index]
        if not name:
            raise InputError(
                f"Column {index + 1} of {file} has values but no name. Name it in the header, or remove it."
            )
        if name in text:
            return as_text(column, text[name])
        series = typed(column, decimal, lambda: choose_mark(name, column))
        row = row_of_totals(series.to_numpy(float, na_value=np.nan), cells[0]) if series.dtype.kind in "if" else None
        if row is not None:
            raise InputError(
                f"Column {name!r} has {series.iloc[row]} at {place(row)}, which is the sum of the other rows. "
                "Remove that row of totals, and any other summary. If it is data, use a data frame or a Parquet file."
            )
        return series

    names = tuple(header[i] or f"(column {i + 1})" for i in kept)
    return Frame(names, n_rows, fetch, places=Places(place, is_typed=False))


def _rows(content: bytes, delimiter: str, **dialect: bool) -> Iterator[_Row]:
    """By Python's reader: slower than Arrow's, but it skips nothing, so that rows can be numbered."""
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", "ignore", newline="")
        reader = csv.reader(lines, delimiter=delimiter, **dialect)  # type: ignore[arg-type]
        for number, cells in enumerate(reader, 1):
            yield _Row(number, cells, sum(map(bool, map(str.strip, cells))), reader.line_num)
    finally:
        csv.field_size_limit(limit)


def _body(content: bytes, layout: _Layout) -> Iterator[_Row]:
    return itertools.islice(_rows(content, layout.delimiter), layout.header.number, None)


def _layout(sample: bytes, delimiter: str) -> _Layout | None:
    filled = (row for row in _rows(sample, delimiter, skipinitialspace=True) if row.n_filled)
    rows = list(itertools.islice(filled, _SAMPLE_ROWS))
    if len(sample) == _SAMPLE_BYTES and len(rows) > 1:
        rows.pop()  # it may be cut short
    if not rows:
        return None
    width, agreeing = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
    header = _header(rows, width)
    if len(rows[0].cells) == 1 and is_number(delimiter.join(header.cells)):  # one column, with decimal commas
        width = 0
    evidence = (width > 1, (width > 1 and _has_names(header, width)) + agreeing / len(rows))
    below = [row.cells for row in rows if row.number > header.number and len(row.cells) == width]
    return _Layout(evidence, delimiter, width, header, below[:HEAD])


def _header(rows: list[_Row], width: int) -> _Row:
    """The first row that fills most of the table's width. Above it are titles and notes."""
    top = rows[0]
    # The header is empty above row labels, which may be most of the columns.
    if len(rows) > 1 and len(top.cells) == width == len(rows[1].cells):
        n_labels = width - top.n_filled
        if all(top.cells[n_labels:]) and all(rows[1].cells[:n_labels]):
            return top
    counts = sorted(row.n_filled for row in rows if len(row.cells) == width)
    # Notes beside a narrow table make a few rows far fuller than its header.
    needed = min(counts[-1] // 2 + 1, max(2, counts[len(counts) // 2]))
    uncommented = (row for row in rows if len(row.cells) == width or not row.cells[0].startswith("#"))
    wide = [row for row in uncommented if row.n_filled >= needed]
    if len(wide[0].cells) == width:
        return wide[0]
    return next((row for row in wide[:3] if _has_names(row, width)), wide[0])


def _has_names(row: _Row, width: int) -> bool:
    return len(row.cells) == width and not any(map(is_number, row.cells))


def _cells(file: Path, content: bytes, layout: _Layout, decimals: list[int]) -> list[Cells]:
    """Every column as text, but those of `decimals` as numbers if the whole file is regular.

    A blank line is no row. A row of empty cells is one, unless no data follow it: predictions must line up.
    """
    start = sum(map(len, content[:_SAMPLE_BYTES].splitlines(keepends=True)[: layout.header.last_line]))
    body = pa.py_buffer(memoryview(content)[start:] or b"\n")
    as_texts = {str(position): pa.string() for position in range(layout.width)}
    parsing = pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=layout.width > 1)
    parsing.newlines_in_values = content.find(b'"', start) >= 0  # allowing for them is slower

    def read(types: dict[str, pa.DataType], **options: int) -> list[Cells]:
        reading = pyarrow.csv.ReadOptions(column_names=list(types), **options)
        converting = pyarrow.csv.ConvertOptions(column_types=types, null_values=list(MISSING_NUMBER), check_utf8=False)
        return pyarrow.csv.read_csv(pa.BufferReader(body), reading, parsing, converting).columns

    with suppress(pa.ArrowInvalid):
        columns = read(as_texts | {str(position): pa.float64() for position in decimals})
        if any(len(_filled_rows(column[-1:])) for column in columns):
            return columns
    skipped: list[str] = []
    parsing.invalid_row_handler = lambda row: skipped.append(row.text) or "skip"  # type: ignore[func-returns-value]
    columns = read(as_texts, use_threads=False, block_size=_LONGEST_CELL)
    if odd := [line for line in skipped if line.strip(layout.delimiter + ' \t"')]:
        row = next(row for row in _body(content, layout) if row.n_filled and len(row.cells) != layout.width)
        raise InputError(
            f"Row {row.number} of {file} has {len(row.cells)} cells, but the others have {layout.width}: "
            f"{odd[0][:80]!r}. Correct or remove it, and {_QUOTE_CELLS.format(layout.delimiter)}"
        )
    n_rows = max(_filled_rows(column).max(initial=-1) for column in columns) + 1
    return [column[:n_rows] for column in columns]


def _filled_rows(column: Cells) -> np.ndarray:
    text = column.cast(pa.string()).fill_null("")
    return np.flatnonzero(pc.binary_length(pc.utf8_trim_whitespace(text)).to_numpy())


def _require_closed_quotes(file: Path, content: bytes, delimiter: str) -> None:
    """Arrow lets a stray quote take the rows after it into one cell, without a word."""
    characters = np.frombuffer(content, np.uint8)[: content.rfind(b'"') + 1]
    quotes, line_ends = np.flatnonzero(characters == ord('"')), np.flatnonzero(characters <= ord("\r"))
    if len(quotes) % 2 == 0 and not (np.searchsorted(quotes, line_ends) % 2).any():
        return
    n_read = 0
    try:
        for _ in _rows(content, delimiter, strict=True):
            n_read += 1
    except csv.Error:
        raise InputError(
            f'Row {n_read + 1} of {file} has a quote that does not close its cell. Close it, or write it twice ("") '
            "inside a quoted cell."
        ) from None
