"""What a column of a text file holds: numbers, booleans or text, with its missing values."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.design.threads import in_parallel
from jaxglm.errors import InputError
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.frames import from_arrow
from jaxglm.inputs.tables.numerals import MISSING, PLAIN

Cells: TypeAlias = pa.ChunkedArray

# Among words these could be levels, but among numbers they can only be gaps.
_MISSING_NUMBER = MISSING | {"na", "None", "none", "-", "--", "–", "—", ".", "?", "n.a.", "N.A."}
_NUMBER = {
    ".": rf"{PLAIN}|[-+]?[1-9]\d{{0,2}}(,\d{{3}})+(\.\d*)?|[-+]?(?i:inf|infinity)",
    ",": r"[-+]?(\d+,?\d*|,\d+)([eE][-+]?\d+)?|[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?",
}
_CODE = r"0\d+|\d{19,}"  # as a number, it would lose its zeros or its last digits
_OTHER_MARK = {".": ",", ",": "."}


def typed(
    name: str,
    cells: Cells,
    levels: Collection[str] | None,
    decimal: str | None,
    delimiter: str,
    neighbours: Sequence[Cells],
    places: Places,
) -> pd.Series:
    """With `levels`, the column is text, and those spellings do not mean a missing value."""
    head = cells[:64]
    if levels is None and decimal != "," and _possible_marks(head) == ["."] and _any_match(head, r".*\..*"):
        with suppress(pa.ArrowInvalid):  # plain decimals, the usual case, need no pattern matched on every cell
            return pa.chunked_array(in_parallel(lambda chunk: chunk.cast(pa.float64()), cells.chunks)).to_pandas()
    cells = pc.utf8_trim_whitespace(cells)
    if levels is None:
        present = _without(cells, _MISSING_NUMBER)
        if _all_match(present, "(?i:true|false)") and present.null_count < len(present):
            return from_arrow(pc.equal(pc.utf8_lower(present), "true"))
        if _all_match(present, r"[-+]?(0|[1-9]\d{0,17})"):
            whole = pc.utf8_ltrim(present, "+").cast(pa.int64())
            # With gaps they become floats, as in pandas, unless that would round them.
            return from_arrow(whole) if (pc.max(pc.abs(whole)).as_py() or 0) > 2**53 else whole.to_pandas()
        if decimal != "," and _possible_marks(present[:64]) == ["."]:
            with suppress(pa.ArrowInvalid):
                return present.cast(pa.float64()).to_pandas()
        present = pc.replace_substring(present, "−", "-")
        marks = _possible_marks(present, decimal)
        if marks and not (_all_match(present, r"\d+") and _any_match(present, _CODE)):
            if len(marks) == 2 and _any_match(present, ".*[.,].*"):
                marks = [_decimal_mark(name, present, delimiter, neighbours, places)]
            plain = pc.replace_substring(pc.replace_substring(present, _OTHER_MARK[marks[0]], ""), ",", ".")
            return pc.utf8_ltrim(plain, "+").cast(pa.float64()).to_pandas()
    return _without(cells, MISSING.difference(levels or ())).to_pandas()


def _possible_marks(cells: Cells, given: str | None = None) -> list[str]:
    return [mark for mark in given or _NUMBER if _all_match(cells, _NUMBER[mark])]


def _decimal_mark(name: str, cells: Cells, delimiter: str, neighbours: Sequence[Cells], places: Places) -> str:
    """For a column whose every value reads both ways, as 1,234 does."""
    found = (_possible_marks(_without(pc.utf8_trim_whitespace(column), _MISSING_NUMBER)) for column in neighbours)
    shown = {marks[0] for marks in found if len(marks) == 1}
    if len(shown) == 1 and (shown == {"."} or delimiter != "," or _any_match(cells, ".*,.*")):
        return shown.pop()
    if "," not in shown and delimiter != ";" and not _any_match(cells, ".*,.*"):
        return "."
    row = pc.index(pc.match_substring_regex(cells, "[.,]"), True).as_py()
    raise InputError(
        f"Column {name!r} has {cells[row].as_py()!r} at {places.of(row)}, where the mark could be a decimal point or "
        "comma, or a thousands separator. Save the file with decimal points and without separators, or say which "
        "with jaxglm.read_table(path, decimal=',') or decimal='.'."
    )


def _without(cells: Cells, spellings: Collection[str]) -> Cells:
    gaps = pc.is_in(cells, pa.array(list(spellings), pa.string()))
    return pc.if_else(gaps, None, cells) if pc.any(gaps).as_py() else cells


def _all_match(cells: Cells, pattern: str) -> bool:
    head = pc.unique(cells[:64])
    if not pc.all(_matches(head, pattern), min_count=0).as_py():  # most patterns fail on the first few cells
        return False
    return pc.all(_matches(pc.unique(cells) if len(head) < 32 else cells, pattern), min_count=0).as_py()


def _any_match(cells: Cells, pattern: str) -> bool:
    return bool(pc.any(_matches(cells, pattern)).as_py())


def _matches(cells: Cells, pattern: str) -> Cells:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")
