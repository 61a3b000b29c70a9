"""What a column of a text file holds: numbers, booleans or text, with its missing values."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.inputs.tables.frames import from_arrow
from jaxglm.inputs.tables.numerals import MISSING, PLAIN

Cells: TypeAlias = pa.ChunkedArray

# Among words these could be levels, but among numbers they can only be gaps.
MISSING_NUMBER = MISSING | {"na", "None", "none", "-", "--", "–", "—", ".", "?", "n.a.", "N.A."}
_NUMBER = {  # by its decimal mark
    ".": rf"{PLAIN}|[-+]?[1-9]\d{{0,2}}(,\d{{3}})+(\.\d*)?|[-+]?(?i:inf|infinity)",
    ",": r"[-+]?(\d+,?\d*|,\d+)([eE][-+]?\d+)?|[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?",
}
_CODE = r"0\d+|\d{19,}"  # as a number, it would lose its zeros or its last digits
HEAD = 64  # cells that show what a column is likely to hold


def is_number(cell: str) -> bool:
    return re.fullmatch(PLAIN, cell.strip().replace(",", ".")) is not None


def are_decimals(head: Sequence[str]) -> bool:
    """Whether these are plain numbers, one of them with a point that cannot separate thousands."""
    given = [cell for cell in head if cell not in MISSING_NUMBER]
    has_point = any("." in cell and not re.fullmatch(_NUMBER[","], cell) for cell in given)
    return has_point and all(map(re.compile(PLAIN).fullmatch, given))


def as_text(cells: Cells, levels: Collection[str] = ()) -> pd.Series:
    """`levels` are spellings that do not mean a missing value here."""
    return _without(cells, MISSING.difference(levels)).to_pandas()


def typed(cells: Cells, decimal: str | None, choose_mark: Callable[[], str]) -> pd.Series:
    """`choose_mark` gives the decimal mark of a column whose every value reads both ways, as 1,234 does."""
    if cells.type != pa.string():
        return cells.to_pandas()
    coded = cells.dictionary_encode().combine_chunks() if len(pc.unique(cells[:HEAD])) < HEAD // 2 else None
    values = _parsed(_without(cells if coded is None else coded.dictionary, MISSING_NUMBER), decimal, choose_mark)
    if values is None:
        return as_text(cells)
    values = values if coded is None else values.take(coded.indices)
    if values.type == pa.int64() and (pc.max(pc.abs(values)).as_py() or 0) <= 2**53:
        return values.to_pandas()  # with gaps they become floats, as in pandas, since that rounds none of them
    return from_arrow(values)


def _parsed(cells: Cells, decimal: str | None, choose_mark: Callable[[], str]) -> Cells | None:
    """As booleans or numbers, or None for text."""
    if _all_match(cells, "(?i:true|false)") and cells.null_count < len(cells):
        return pc.equal(pc.utf8_lower(cells), "true")
    if _all_match(cells, r"[-+]?(0|[1-9]\d{0,17})"):
        return pc.utf8_ltrim(cells, "+").cast(pa.int64())
    if decimal != "," and are_decimals(cells[:HEAD].drop_null().to_pylist()):
        with suppress(pa.ArrowInvalid):  # that spares matching a pattern on every cell
            return cells.cast(pa.float64())
    cells = pc.replace_substring(cells, "−", "-")
    marks = _possible_marks(cells, decimal)
    if not marks or (_all_match(cells, r"\d+") and _any_match(cells, _CODE)):
        return None
    mark = choose_mark() if len(marks) == 2 and _any_match(cells, ".*[.,].*") else marks[0]
    plain = pc.replace_substring(pc.replace_substring(cells, "," if mark == "." else ".", ""), ",", ".")
    return pc.utf8_ltrim(plain, "+").cast(pa.float64())


def decimal_mark(cells: Cells, neighbours: Sequence[Cells], delimiter: str) -> str | None:
    """What the rest of the file says about cells that read both ways, if it says enough."""
    found = (_possible_marks(_without(c, MISSING_NUMBER)) if c.type == pa.string() else ["."] for c in neighbours)
    shown, has_comma = {marks[0] for marks in found if len(marks) == 1}, _any_match(cells, ".*,.*")
    if shown == {","} and (delimiter != "," or has_comma):
        return ","
    return "." if shown == {"."} or not (shown or delimiter == ";" or has_comma) else None


def _possible_marks(cells: Cells, given: str | None = None) -> list[str]:
    return [mark for mark in given or _NUMBER if _all_match(cells, _NUMBER[mark])]


def _without(cells: Cells, gaps: Collection[str]) -> Cells:
    """Without the spaces around them, and with nulls for the gaps."""
    cells = pc.utf8_trim_whitespace(cells)
    is_gap = pc.is_in(cells, pa.array(list(gaps), pa.string()))
    return pc.if_else(is_gap, None, cells) if pc.any(is_gap).as_py() else cells


def _all_match(cells: Cells, pattern: str) -> bool:
    parts = (cells[:HEAD], cells[HEAD:])  # most patterns fail on the first few cells
    return all(pc.all(_matches(part, pattern), min_count=0).as_py() for part in parts)


def _any_match(cells: Cells, pattern: str) -> bool:
    return bool(pc.any(_matches(cells, pattern)).as_py())


def _matches(cells: Cells, pattern: str) -> Cells:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")
