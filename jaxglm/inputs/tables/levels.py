"""The levels of a categorical variable, and the columns that stand for them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.errors import InputError, listing, unknown, warn
from jaxglm.inputs.places import Places
from jaxglm.inputs.responses import factorise
from jaxglm.inputs.tables.columns import Column, plain_levels
from jaxglm.inputs.tables.numerals import FEW_LEVELS

_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?(\b|T)|\d\d?[-/ ](\d\d?|[A-Z][a-z]{2})[-/ ]\d{4}\b|\d\d?/\d\d?/\d\d\b")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[ T]\d\d:)")
_TIME = re.compile(r"\d+:\d\d\b")
_SLOTS = 96  # the quarter hours of a day may be meant as levels
_MOST_CONTRASTED = 2000


class Codes(NamedTuple):
    """Each row's level in two steps, so that whatever follows from a level is looked up once for each row."""

    of_rows: np.ndarray
    levels: np.ndarray  # each code's index among the levels


@dataclass(frozen=True, eq=False)
class Levels:
    values: tuple[Any, ...]
    base: int = 0  # the one that treatment coding leaves out
    contrasts: np.ndarray | None = None  # levels × columns, for any other coding
    contrast_labels: tuple[str, ...] = ()
    sizes: np.ndarray | None = None  # each level's weight in the fitted data

    def labels(self, reduced: bool) -> list[str]:
        if not reduced:
            return [f"[{level}]" for level in self.values]
        if self.contrasts is not None:
            return list(self.contrast_labels)
        return [f"[T.{level}]" for index, level in enumerate(self.values) if index != self.base]

    def positions(self, column: Column) -> np.ndarray:
        """Where each level of a column from `as_categories` is among these, or −1."""
        known = self._positions
        return np.array([known[x] if x in known else self._find(x) for x in column.levels or ()], np.intp)

    def matched(self, column: Column, places: Places) -> Codes:
        """Any other level than these is an error."""
        positions = self.positions(column)
        if positions.min(initial=0) < 0 and (is_new := (positions < 0).take(column.values)).any():
            new = column.among(is_new)
            raise InputError(
                f"Column {column.name!r} has the level {new.value(0)!r} at {places.of(int(is_new.argmax()))}, which is "
                f"not among the model's levels: {listing(self.values)}. In all, {len(new.values):,} of "
                f"{len(is_new):,} rows have one of {listing(new.used_levels)}. Correct them, fit on data that include "
                "them, or predict with unseen='nan' or unseen='average'."
            )
        return Codes(column.values, positions)

    def codes(self, column: Column, places: Places) -> np.ndarray:
        """Each row's index into the levels."""
        return self.matched(column, places).levels.take(column.values)

    def _find(self, level: Any) -> int:
        """For a level that is not among these as it stands."""
        # One reader took the codes for numbers and another for text, or one parsed the dates and another did not.
        if isinstance(level, str) != isinstance(self.values[0], str):
            return self._positions.get(str(level), self._by_meaning.get(_meaning(level), -1))
        return self._by_meaning.get(_meaning(level), -1) if _ISO_DATE.match(str(level)) else -1

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {level: index for index, level in enumerate(self.values)}

    @cached_property
    def _by_meaning(self) -> dict[float | datetime | None, int]:
        """Without any that two levels spell, as "7" and "007" do."""
        found: dict[float | datetime | None, int] = {}
        for index, meaning in enumerate(map(_meaning, self.values)):
            found[meaning] = -1 if meaning in found or meaning is None else index
        return found


def _meaning(level: Any) -> float | datetime | None:
    """The number or the moment that a level spells, if any."""
    text = str(level)
    try:
        if _ISO_DATE.match(text):
            return pd.Timestamp(text)
        if text.isdecimal():  # a float would round a long identifier to its neighbour
            return int(text)
        return float({"true": 1, "false": 0}.get(text.lower(), level))
    except ValueError:
        return None


def as_categories(column: Column) -> Column:
    """The column as codes, whatever it holds."""
    if column.levels is not None:
        return column
    if column.is_numeric and len(column.values):
        found, codes = factorise(column.values, column.name)
    else:
        codes, found = pd.Series(column.values).factorize(sort=True)
    return Column(column.name, codes, plain_levels(found), declared=not column.is_numeric)


def learn_levels(column: Column, contrasts: Any, given: Any, weights: np.ndarray | None) -> Levels:
    """`contrasts` and `given` are the options of C(...)."""
    if given is not None:
        values = list(dict.fromkeys(plain_levels(np.array(list(given), object))))
        # A value outside the given levels is an error when the rows are encoded.
        used = set(Levels(tuple(values)).positions(column)[column.counts > 0].tolist())
        values = [level for index, level in enumerate(values) if index in used or -1 in used]
    else:
        values = column.used_levels if column.declared else sorted(column.used_levels)
    levels = Levels(tuple(values)) if contrasts is None else _with_contrasts(column.name, values, contrasts)
    sizes = column.counts if weights is None else np.bincount(column.values, weights, len(column.counts))
    return replace(levels, sizes=np.bincount(levels.positions(column) + 1, sizes, len(values) + 1)[1:])


def check_guessed(name: str, levels: Sequence[str], n_rows: int) -> None:
    """For a column that is categorical only because it holds text."""
    otherwise = "or write C(...) around it in a formula for a coefficient for each."
    for noun, pattern, most, unit in (("dates", _DATE, FEW_LEVELS, "days"), ("times", _TIME, _SLOTS, "minutes")):
        found = list(filter(pattern.match, levels))
        if len(found) > max(most, len(levels) / 2):
            raise InputError(
                f"Column {name!r} has {len(found):,} different {noun} as text, such as {found[0]!r}. Convert it to a "
                f"number, such as {unit} since the start, {otherwise}"
            )
    if len(levels) > max(FEW_LEVELS, 0.9 * n_rows):
        raise InputError(
            f"Column {name!r} has {len(levels):,} different texts in {n_rows:,} rows, such as {listing(levels[:2])}, "
            f"so it is an identifier and not a category. Leave it out, {otherwise}"
        )
    spellings: dict[str, str] = {}
    for level in levels:
        plain = " ".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".\0")
        # Codes of a letter or two, such as the genotypes Aa and AA, differ by case on purpose.
        if (other := spellings.setdefault(plain if len(plain) > 2 else level.strip(), level)) != level:
            warn(
                f"Column {name!r} has both {other!a} and {level!a}, which differ only in case, spacing or form, "
                f"and each is fitted as a level. Spell them alike, {otherwise}"
            )
            break


def _with_contrasts(name: str, values: list[Any], contrasts: Any) -> Levels:
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

    contrasts = contrasts() if callable(contrasts) else contrasts
    if len(values) > _MOST_CONTRASTED and not isinstance(contrasts, TreatmentContrasts):
        raise InputError(
            f"{name!r} has {len(values):,} levels, and these contrasts, which are dense columns, take at most "
            f"{_MOST_CONTRASTED:,}. Leave the contrasts out: the default coding makes the same predictions."
        )
    try:
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        labels = list(contrasts.get_coding_column_names(values, reduced_rank=True))
        if isinstance(contrasts, TreatmentContrasts):
            return Levels(tuple(values), values.index(set(values).difference(labels).pop()))
        matrix = np.array(contrasts.get_coding_matrix(values, reduced_rank=True), np.float64)
    except (ValueError, TypeError, IndexError) as error:
        if isinstance(contrasts, TreatmentContrasts):
            raise unknown(f"reference level of {name!r}:", contrasts.base, values) from None
        raise InputError(
            f"Cannot code the levels of {name!r}: {error}. Write, say, C(column, Treatment('a')) or C(column, Sum)."
        ) from error
    template = contrasts.get_factor_format(values, reduced_rank=True)
    return Levels(tuple(values), 0, matrix, tuple(template.format(name="", field=label) for label in labels))
