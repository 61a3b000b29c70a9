"""Checks on what comes with one value for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxglm.errors import InputError
from jaxglm.inputs.places import IN_ORDER, Places
from jaxglm.inputs.problem import spelled


def as_numbers(values: Any, name: str, places: Places = IN_ORDER) -> np.ndarray:
    """An array of real numbers, in its own dtype if it has one."""
    array = _as_array(values, name)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "cmM":
        raise InputError(f"{name} has dtype {array.dtype}. Convert it to real numbers, in units that you choose.")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        place = next(index for index in np.ndindex(array.shape) if not _is_number(array[index]))
    where = ", column ".join([f" at {places.of(place[0])}", *map(str, place[1:])]) if place else ""
    otherwise = "; or, for a predictor with text levels, pass a data frame" if name == "X" else ""
    raise InputError(f"{name} has {spelled(array[place])}{where}, which is not a number. Correct it{otherwise}.")


def as_vector(values: Any, name: str, n_rows: int) -> np.ndarray:
    """n values of any type, none of them missing or infinite."""
    array = _as_array(values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (n_rows,):
        found = f"{len(array):,} values" if array.ndim == 1 else f"shape {array.shape}"
        raise InputError(f"{name} has {found}, but X has {n_rows:,} rows. Give one value for each row.")
    if array.dtype.kind == "f":
        require(np.isfinite(array), array, name, "finite", "Drop those rows or fill the values in.")
    elif array.dtype.kind == "O":
        from pandas import notna

        require(notna(array), array, name, "present", "Drop those rows or fill the values in.")
    return array


def numeric_vector(values: Any, name: str, n_rows: int, places: Places = IN_ORDER) -> np.ndarray:
    return as_vector(as_numbers(values, name, places), name, n_rows).astype(np.float64, copy=False)


def row_columns(options: Mapping[str, Any], n_rows: int, places: Places = IN_ORDER) -> dict[str, np.ndarray]:
    """The given ones of weights, offset, exposure, trials and cluster, checked."""
    columns = {}
    for name, values in options.items():
        if values is None:
            continue
        if isinstance(values, str):
            raise InputError(f"{name}={values!r} names a column, but X is not a table. Pass the values instead.")
        if name.startswith("cluster"):
            columns[name] = as_vector(values, name, n_rows)
            continue
        column = numeric_vector(np.full(n_rows, values) if np.isscalar(values) else values, name, n_rows)
        if name == "exposure":
            require(column >= 0, column, name, "zero or positive", "Correct those rows.", places)
        elif name != "offset":
            require(column >= 0, column, name, "zero or positive", "Use 0 to leave a row out.", places)
            if n_rows and not column.any():
                raise InputError(f"All {name} are zero, so there is nothing to fit. Make some of them positive.")
        columns[name] = column
    return columns


def require(
    valid: np.ndarray, values: np.ndarray, name: str, rule: str, remedy: str, places: Places = IN_ORDER
) -> None:
    """Refuse `values` unless all are valid, naming the first that is not."""
    if not valid.all():
        row = int(np.argmin(valid))
        raise InputError(
            f"{name} must be {rule}, but is {spelled(values[row])} at {places.of(row)} "
            f"({np.count_nonzero(~valid):,} of {len(valid):,} rows break the rule). {remedy}"
        )


def declared_order(values: Any) -> tuple[Any, ...] | None:
    """The levels of a pandas categorical or a polars enum."""
    categories: Any = getattr(getattr(values, "dtype", None), "categories", None)
    return tuple(categories.to_list()) if hasattr(categories, "to_list") else None


def _as_array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):  # `asarray` would expose what the mask hides
        return np.where(np.ma.getmaskarray(values), np.nan, values.data) if values.mask.any() else values.data
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give every row the same columns.") from None
    # In a list with text, NumPy turns numbers and NaN into text as well.
    if array.dtype.kind == "U" and isinstance(values, list | tuple) and array.ndim == 1:
        return array if all(isinstance(value, str) for value in values) else np.array(values, object)
    return array


def _is_number(value: Any) -> bool:
    try:
        np.float64(value).item()
    except (TypeError, ValueError):
        return False
    return True
