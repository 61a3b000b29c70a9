"""One column of a table, as numbers or as codes."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.errors import InputError
from jaxglm.inputs.places import Places

_NUMBERS_AS_OBJECTS = {"boolean": bool, "integer": np.int64} | dict.fromkeys(
    ("floating", "decimal", "mixed-integer-float", "empty"), np.float64
)


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Any  # NumPy numbers, codes into `levels`, or a pandas array of dates or durations
    levels: list[Any] | None = None  # some may be unused
    declared: bool = False  # whether the user made it categorical, and so ordered the levels
    missing: np.ndarray | None = None  # None if no row is
    ordered: bool = False  # whether its levels can be compared

    @property
    def is_numeric(self) -> bool:
        return self.levels is None and isinstance(self.values, np.ndarray)

    @property
    def is_text(self) -> bool:
        return self.levels is not None and all(isinstance(level, str) for level in self.levels[:1])

    @cached_property
    def counts(self) -> np.ndarray:
        """The rows of each level."""
        return np.bincount(self.values, minlength=len(self.levels or ()))

    @property
    def used_levels(self) -> list[Any]:
        return list(itertools.compress(self.levels or (), self.counts.tolist()))

    def value(self, row: int) -> Any:
        return self.values[row] if self.levels is None else self.levels[self.values[row]]

    def among(self, kept: np.ndarray) -> "Column":
        """These rows, none of which is missing."""
        return replace(self, values=self.values[kept], missing=None)

    def to_array(self) -> Any:
        if self.levels is None:
            return self.values
        return np.array(self.levels, object if self.is_text else None).take(self.values)

    def to_series(self) -> pd.Series:
        if self.declared:
            return pd.Series(pd.Categorical.from_codes(self.values, pd.Index(self.levels), self.ordered))
        return pd.Series(self.to_array(), copy=False)


def column_of(series: pd.Series, name: str, places: Places) -> Column:
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = series.array.codes
        return Column(name, codes, plain_levels(dtype.categories), True, _if_any(codes < 0), bool(dtype.ordered))
    if is_coded_text(dtype):
        text = series.array.__arrow_array__().combine_chunks()
        codes = text.indices.fill_null(-1).to_numpy()
        return Column(name, codes, text.dictionary.to_pylist(), missing=_if_any(codes < 0))
    if dtype.kind == "f":
        native = isinstance(dtype, np.dtype) and dtype in (np.float32, np.float64)
        return _floats(series.to_numpy() if native else series.to_numpy(np.float64, na_value=np.nan), name, places)
    if dtype.kind in "biu":
        if isinstance(dtype, np.dtype):
            return Column(name, series.to_numpy())
        filled = series.fillna(False if dtype.kind == "b" else 0).to_numpy(getattr(dtype, "numpy_dtype", np.int64))
        return Column(name, filled, missing=_if_any(series.isna().to_numpy()))
    if dtype.kind in "mM":
        return Column(name, series.array, missing=_if_any(series.isna().to_numpy()))
    if dtype.kind == "c":
        raise InputError(f"Column {name!r} holds complex numbers. Take their real part or their modulus.")
    return _objects(series, name, places)


def is_coded_text(dtype: Any) -> bool:
    """Whether it is text as the Parquet reader gives it: stored as codes, but not declared to be categories."""
    return isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary<values=string, indices=int32")


def plain_levels(levels: Any) -> list[Any]:
    """Text, numbers or booleans, which can be stored. Dates, intervals and mixtures become text."""
    found = levels.tolist()
    kinds = set(map(type, found))
    return found if kinds <= {int, float} or kinds in ({str}, {bool}) else [str(level) for level in found]


def _floats(values: np.ndarray, name: str, places: Places) -> Column:
    if np.isfinite(values).all():
        return Column(name, values)
    if (infinite := np.isinf(values)).any():
        row = int(infinite.argmax())
        raise InputError(
            f"Column {name!r} is {values[row]} at {places.of(row)}, and must be finite "
            f"({infinite.sum():,} of {len(values):,} rows are infinite). Drop those rows or correct them."
        )
    return Column(name, values, missing=np.isnan(values))


def _objects(series: pd.Series, name: str, places: Places) -> Column:
    try:
        codes, found = series.factorize()
    except (TypeError, NotImplementedError):
        raise InputError(f"Column {name!r} holds lists or records. Give each part a column of its own.") from None
    missing = _if_any(codes < 0)
    kind = pd.api.types.infer_dtype(found) if len(found) else "empty"
    if kind in _NUMBERS_AS_OBJECTS:
        try:
            numbers = np.array([*found, 0], _NUMBERS_AS_OBJECTS[kind]).take(codes)
        except OverflowError:
            raise InputError(
                f"Column {name!r} has whole numbers beyond 64 bits. Convert it to float if it is a quantity, "
                "or to text if it holds identifiers."
            ) from None
        return replace(column_of(pd.Series(numbers, copy=False), name, places), missing=missing)
    if kind in ("date", "datetime"):
        return column_of(pd.to_datetime(series), name, places)
    if kind != "string":  # 1 and "1" are one level
        merged, found = pd.factorize(np.array([str(level) for level in found], object))
        codes = merged.take(codes)
    return Column(name, codes, found.tolist(), missing=missing)


def _if_any(mask: np.ndarray) -> np.ndarray | None:
    return mask if mask.any() else None
