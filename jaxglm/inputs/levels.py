"""The levels of a categorical variable, and the columns that stand for them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxglm.errors import InputError, listing, unknown
from jaxglm.inputs.columns import Column, plain_levels
from jaxglm.inputs.places import Places
from jaxglm.inputs.responses import factorise


@dataclass(frozen=True, eq=False)
class Levels:
    values: tuple[Any, ...]
    base: int = 0  # the one that treatment coding leaves out
    contrasts: np.ndarray | None = None  # levels × columns, for any other coding
    contrast_labels: tuple[str, ...] = ()

    def labels(self, reduced: bool) -> list[str]:
        if not reduced:
            return [f"[{level}]" for level in self.values]
        if self.contrasts is not None:
            return list(self.contrast_labels)
        return [f"[T.{level}]" for index, level in enumerate(self.values) if index != self.base]

    def codes(self, column: Column, places: Places) -> np.ndarray:
        """Each row's index into the levels, for a column from `as_categories`."""
        assert column.levels is not None
        lookup = np.array([self._find(level) for level in column.levels], np.intp)
        codes = lookup.take(column.values)
        if lookup.min(initial=0) < 0 and codes.min(initial=0) < 0:
            row = int(codes.argmin())
            raise InputError(
                f"Column {column.name!r} has the level {column.levels[column.values[row]]!r} at {places.of(row)}, "
                f"which is not among the model's levels: {listing(self.values)}. Correct it, drop the row, or fit "
                "on data that include it."
            )
        return codes

    def _find(self, level: Any) -> int:
        if level in self._positions or isinstance(level, str) == isinstance(self.values[0], str):
            return self._positions.get(level, -1)
        # One reader took the codes for numbers and another for text.
        return self._positions.get(str(level), self._by_number.get(_as_number(level), -1))

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {level: index for index, level in enumerate(self.values)}

    @cached_property
    def _by_number(self) -> dict[float | None, int]:
        """Without any number that two levels spell, as "7" and "007" do."""
        found: dict[float | None, int] = {}
        for index, number in enumerate(map(_as_number, self.values)):
            found[number] = -1 if number in found or number is None else index
        return found


def _as_number(level: Any) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(str(level).lower(), level))
    except ValueError:
        return None


def as_categories(column: Column) -> Column:
    """The column as codes, whatever it holds."""
    if column.levels is not None:
        return column
    if column.is_numeric and len(column.values):
        found, codes = factorise(column.values, column.name)
        return Column(column.name, codes, plain_levels(found))
    if column.is_numeric:
        return Column(column.name, np.zeros(0, np.intp), [])
    codes, dates = column.values.factorize()
    order = dates.argsort()
    return Column(column.name, np.argsort(order).take(codes), plain_levels(dates[order]), declared=True)


def learn_levels(column: Column, contrasts: Any, given: Any, keep_unused: bool) -> Levels:
    """`contrasts` and `given` are the options of C(...)."""
    assert column.levels is not None
    if given is not None:
        values = list(dict.fromkeys(plain_levels(np.array(list(given), object))))
        # A value outside the given levels is an error when the rows are encoded.
        finder = Levels(tuple(values))
        used = {finder._find(column.levels[code]) for code in np.flatnonzero(np.bincount(column.values))}
        values = [level for index, level in enumerate(values) if keep_unused or index in used or -1 in used]
    elif keep_unused and column.declared:
        values = column.levels
    else:
        values = [column.levels[code] for code in np.flatnonzero(np.bincount(column.values))]
        values = values if column.declared else sorted(values)
    return Levels(tuple(values)) if contrasts is None else _with_contrasts(column.name, values, contrasts)


def _with_contrasts(name: str, values: list[Any], contrasts: Any) -> Levels:
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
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
