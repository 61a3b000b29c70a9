"""Numbers that arrived as text."""

import re

import numpy as np

from jaxglm.errors import InputError, warn
from jaxglm.inputs.places import Places
from jaxglm.inputs.tables.columns import Column

# What a file may have in an empty cell. "None" and "-" are not here: they are common levels.
MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PLAIN = re.compile(rf"\s*{PLAIN}\s*")
_WHOLE = re.compile(r"\s*\d+\s*")
# With a decimal comma, separators, a currency, a per cent sign, or a bookkeeper's minus.
_FORMATTED = re.compile(r"[-+−–('=\"\s]*[$€£¥₹]?[-−\s]*[.,]?\d[\d.,'’_\s]*(?:[eE][-+]?\d+)?[%$€£¥₹)\"\s]*-?")
# As in "USD 5", "$1.5K", "<0.1", "2.5*" or "36 months". A few of these may well be levels.
_WITH_UNIT = re.compile(
    r"(?:[A-Z]{3}\s|[A-Z]{0,2}[$€£¥₹]\s?|[<>~≈≤≥]=?\s?)?[-+−]?\d[\d.,\s]*(?:\D{0,5}|\s[^\W\d]{6,12})"
)
FEW_LEVELS = 20
_ROWS_PER_CODE = 20


def as_numeric(column: Column, places: Places) -> Column:
    """A column, without missing rows, that has to hold numbers."""
    if column.is_numeric:
        return column
    if column.levels is None:
        raise InputError(
            f"Column {column.name!r} holds dates or durations. Convert it to a number in units that you choose, "
            "such as days since the start, or write C(...) around it in a formula for a level for each value."
        )
    numbers = np.array([float(x) if not isinstance(x, str) or _PLAIN.fullmatch(x) else np.nan for x in column.levels])
    if not np.isfinite(numbers)[column.values].all():
        raise _not_a_number(column, ~np.isfinite(numbers), places, "")
    return Column(column.name, numbers.take(column.values))


def require_categories(column: Column, places: Places, warns: bool = True) -> None:
    """Refuse text that is really numbers, before each of its values gets a coefficient."""
    if column.declared or column.levels is None:
        return
    counts = column.counts

    def matching(pattern: re.Pattern[str]) -> np.ndarray:
        return np.array([pattern.fullmatch(level) is not None for level in column.levels or ()], bool) & (counts > 0)

    with_unit = matching(_WITH_UNIT)
    numeric = matching(_FORMATTED) | (with_unit if with_unit.sum() > FEW_LEVELS else False)
    n_levels, n_numbers, n_words = numeric.sum(), counts[numeric].sum(), counts[~numeric].sum()
    most_levels, most_rows = 2 * n_levels > np.count_nonzero(counts), n_numbers > n_words
    if not (most_levels or most_rows):
        return
    quoted = column.name if column.name.isidentifier() else f"`{column.name}`"
    otherwise = f" If its values are categories, write C({quoted}) in a formula, or give it a categorical type."
    is_varied = n_levels > FEW_LEVELS or 2 * n_levels > n_numbers  # as a quantity is, and categories are not
    if n_words and (is_varied or (most_rows and n_words <= max(1, len(column.values) // 10))):
        raise _not_a_number(column, ~numeric, places, otherwise)
    if (decorated := numeric & ~matching(_PLAIN)).any() and (is_varied or not n_words):
        raise _not_a_number(column, decorated, places, otherwise)
    row, are_whole = int(numeric[column.values].argmax()), matching(_WHOLE)[numeric].all()
    example = f"{column.value(row)!r} at {places.of(row)}"
    fact = f"Column {column.name!r} holds {n_levels:,} different numbers as text, such as {example}"
    if is_varied and not (are_whole and len(column.values) >= _ROWS_PER_CODE * n_levels):
        raise InputError(f"{fact}. Convert it to numbers.{otherwise}")
    # A few whole numbers that the user stored as text are meant as levels.
    if warns and (is_varied or n_words or not (are_whole and places.is_typed)):
        warn(f"{fact}, and each is fitted as a category. If it is a quantity, convert it to numbers.{otherwise}")


def _not_a_number(column: Column, bad_levels: np.ndarray, places: Places, otherwise: str) -> InputError:
    bad = bad_levels[column.values]
    row = int(bad.argmax())
    value = str(column.value(row))
    cause, remedy = "which is not a number", "Correct it, or mark it as missing (an empty cell, in a file)."
    if _FORMATTED.fullmatch(value) or _WITH_UNIT.fullmatch(value):
        extra = "a decimal comma or a thousands separator" if "," in value else "a symbol, a unit or a separator"
        cause, remedy = f"a number written with {extra}", "Write plain numbers, as in 1234.5."
    return InputError(
        f"Column {column.name!r} has {value!r} at {places.of(row)}, {cause} "
        f"({bad.sum():,} of {len(bad):,} rows are like that). {remedy}{otherwise}"
    )
