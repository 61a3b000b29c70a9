"""Checks on what comes with one value for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxglm.arrays import Array, namespace, per_row
from jaxglm.design.base import Design
from jaxglm.design.vectors import over_vectors, summarised
from jaxglm.errors import InputError
from jaxglm.families.base import NON_NEGATIVE
from jaxglm.inputs.places import IN_ORDER, Places
from jaxglm.inputs.problem import spelled

_FILL_IN = "Drop those rows or fill the values in."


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


def as_vector(values: Any, name: str, n_rows: int, design: Design | None = None) -> Array:
    """n values of any type, none of them missing or infinite. Numbers go to the design's device, if it is on one."""
    array = beside(design, values, name)
    if array.ndim == 2 and array.shape[1] == 1:
        array = over_vectors(take_column, array, 0)
    if array.shape != (n_rows,):
        found = f"{len(array):,} values" if array.ndim == 1 else f"shape {array.shape}"
        raise InputError(f"{name} has {found}, but X has {n_rows:,} rows. Give one value for each row.")
    if array.dtype.kind == "f":
        require_range(array, name, "finite", _FILL_IN)
    elif array.dtype.kind == "O":
        from pandas import notna

        require(notna(array), array, name, "present", _FILL_IN)
    return array


def beside(design: Design | None, values: Any, name: str) -> Array:
    """An array where the design computes, unless it holds text. One that is there already never passes the host."""
    if design is None or design.on_host:
        return _as_array(values, name)
    array = values if namespace(values) is not np else _as_array(values, name)
    return design.place(array) if array.dtype.kind in "biuf" else np.asarray(array)


def as_floats(array: Array, name: str, places: Places = IN_ORDER) -> Array:
    """A checked vector, in float64."""
    if array.dtype.kind not in "biuf":
        array = as_numbers(array, name, places)
        require_range(array, name, "finite", _FILL_IN, places=places)
    return array if array.dtype == np.float64 else over_vectors(_in_float64, array)


def row_columns(
    options: Mapping[str, Any], n_rows: int, places: Places = IN_ORDER, design: Design | None = None
) -> dict[str, Array]:
    """The given ones of weights, offset, exposure, trials and cluster, checked."""
    columns = {}
    for name, values in options.items():
        if values is None:
            continue
        if isinstance(values, str):
            raise InputError(f"{name}={values!r} names a column, but X is not a table. Pass the values instead.")
        if name.startswith("cluster"):
            columns[name] = as_vector(values, name, n_rows, design)
            continue
        column = as_vector(np.full(n_rows, values) if np.isscalar(values) else values, name, n_rows, design)
        columns[name] = column = beside(design, as_floats(column, name, places), name)
        if name != "offset":
            remedy = "Correct those rows." if name == "exposure" else "Use 0 to leave a row out."
            largest = require_range(column, name, "zero or positive", remedy, NON_NEGATIVE.contains, places)[1]
            if n_rows and not largest and name != "exposure":
                raise InputError(f"All {name} are zero, so there is nothing to fit. Make some of them positive.")
    return columns


def extent(values: Array, weights: Array | None = None) -> np.ndarray:
    """The least and the greatest value of the rows that count. Both are NaN if any value is."""
    return np.array(summarised(_extent, values, weights) if values.size else (0, 0), float)


def require_range(
    values: Array,
    name: str,
    rule: str,
    remedy: str,
    holds: Callable[[Array], Array] = np.isfinite,
    places: Places = IN_ORDER,
) -> np.ndarray:
    """`require` for a rule that holds on an interval, so that the ends settle it. Returns those."""
    if not holds(ends := extent(values)).all() and values.size:
        require(holds(np.asarray(values)), values, name, rule, remedy, places)
    return ends


def require(valid: Array, values: Array, name: str, rule: str, remedy: str, places: Places = IN_ORDER) -> None:
    """Refuse `values` unless all are valid, naming the first that is not."""
    if not valid.all():
        valid, values = np.ravel(np.asarray(valid)), np.ravel(np.asarray(values))
        row = int(np.argmin(valid))
        raise InputError(
            f"{name} must be {rule}, but is {spelled(values[row])} at {places.of(row)} "
            f"({np.count_nonzero(~valid):,} of {len(valid):,} rows break the rule). {remedy}"
        )


def _extent(values: Array, weights: Array | None) -> tuple[Array, Array]:
    if weights is not None:
        values = namespace(values, weights).where(per_row(weights > 0, values), values, values[weights.argmax()])
    return values.min(), values.max()


def take_column(array: Array, index: int) -> Array:
    return array[:, index].copy()


def _in_float64(array: Array) -> Array:
    return array.astype(np.float64)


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
