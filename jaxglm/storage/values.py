"""Python values as strict JSON, and back with the same types and bits.

None, booleans, integers, text, finite floats and tuples are JSON's own. Anything else is an object whose "@"
names its kind.
"""

import base64
import dataclasses
import datetime
import decimal
import math
import pkgutil
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.errors import InputError, listing
from jaxglm.families.base import Family
from jaxglm.families.lookup import arguments_of, resolve
from jaxglm.inputs.formulas.expressions import FUNCTIONS, unstorable

# Above this many entries nobody reads the digits, which take long to write and three times the room.
_MOST_LISTED = 10_000
_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\w+\]|object|text|str|bytes")
_QUOTED = re.compile(r"`([^`]*)`")


class UnknownName(Exception):
    """The file has a kind of value, or a field, that this version does not."""


class _Kind(NamedTuple):
    """A class that is rebuilt from a few simpler values."""

    home: str
    parts: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any] | None = None  # the class itself, unless given


def _family_parts(family: Family) -> tuple[str, str | None, dict[str, float]]:
    if arguments := arguments_of(family):
        return arguments
    raise InputError(
        "A model with a custom loss cannot be saved: the loss is Python code, and loading a model never runs "
        "code. Use a built-in family, or keep model.coef and the source of the loss."
    )


_KINDS = {
    "float": _Kind("builtins.float", lambda value: (str(value),)),
    "list": _Kind("builtins.list", tuple, lambda *items: list(items)),
    "dict": _Kind("builtins.dict", lambda value: tuple(value.items()), lambda *items: dict(items)),
    "bytes": _Kind("builtins.bytes", lambda value: (value.hex(),), bytes.fromhex),
    "decimal": _Kind("decimal.Decimal", lambda value: (str(value),), decimal.Decimal),
    "date": _Kind("datetime.date", lambda value: (value.isoformat(),), datetime.date.fromisoformat),
    "time": _Kind("datetime.time", lambda value: (value.isoformat(),), datetime.time.fromisoformat),
    "datetime": _Kind("datetime.datetime", lambda value: (value.isoformat(),), datetime.datetime.fromisoformat),
    "duration": _Kind("datetime.timedelta", lambda value: (value.days, value.seconds, value.microseconds)),
    "family": _Kind("jaxglm.families.base.Family", _family_parts, lambda *parts: resolve(*parts[:2], **parts[2])),
    "pandas_interval": _Kind("pandas.Interval", lambda value: (value.left, value.right, value.closed)),
    "pandas_period": _Kind("pandas.Period", lambda value: (str(value), value.freqstr)),
    "pandas_timedelta": _Kind("pandas.Timedelta", lambda value: (value.to_timedelta64(),)),
    "pandas_timestamp": _Kind("pandas.Timestamp", lambda value: (value.isoformat(),)),
}


class Codec:
    """`records` gives, for each name, the path of a dataclass or NamedTuple to store field by field."""

    def __init__(self, records: Mapping[str, str]) -> None:
        self.records = records
        self.homes = {**{name: kind.home for name, kind in _KINDS.items()}, **records}
        self.names = {*self.homes, "array", "scalar"}

    def store(self, value: Any, place: str) -> Any:
        """`place` says where in the model the value is, for an error."""
        value = np.asarray(value) if isinstance(value, jax.Array) else value
        if value is None or type(value) in (bool, int, str, np.str_):
            return value
        if type(value) in (float, np.float64) and math.isfinite(value):
            return value
        if type(value) is tuple:
            return [self.store(item, place) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return {"@": "array" if isinstance(value, np.ndarray) else "scalar", **self._store_array(value, place)}
        name = self._name_of(type(value), place)
        if name in _KINDS:
            return {"@": name, "parts": self.store(_KINDS[name].parts(value), place)}
        _require_safe(value)
        fields = {field: self.store(getattr(value, field), f"{place}.{field}") for field in _fields(type(value))}
        return {"@": name, **fields}

    def restore(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(self.restore, stored))
        if not isinstance(stored, dict):
            return stored
        name = stored["@"]
        if name not in self.names:
            raise UnknownName(repr(name))
        if name in ("array", "scalar"):
            array = self._restore_array(stored)
            return array if name == "array" else array[()]
        cls = pkgutil.resolve_name(self.homes[name])
        if name in _KINDS:
            return (_KINDS[name].build or cls)(*self.restore(stored["parts"]))
        for field in stored.keys() - {"@", *_fields(cls)}:
            raise UnknownName(f"the field {field!r} of {name!r}")
        record = cls(**{field: self.restore(value) for field, value in stored.items() if field != "@"})
        _require_safe(record)
        return record

    def _name_of(self, cls: type, place: str) -> str:
        for name, home in self.homes.items():
            if home.endswith(f".{cls.__name__}") and pkgutil.resolve_name(home) is cls:
                return name
        kind = "function" if "__call__" in dir(cls) else cls.__name__
        raise InputError(
            f"The model cannot be saved, because {place} holds a {kind}, and a model file holds only data "
            "and jaxglm's own parts. Use text or numbers as labels, and apply your own functions to the data first."
        )

    def _store_array(self, value: Any, place: str) -> dict[str, Any]:
        array = np.asarray(value)
        kind = array.dtype.kind
        dtype = {"U": "str", "S": "bytes", "T": "text"}.get(kind, array.dtype.name)
        if not _DTYPES.fullmatch(dtype):
            raise InputError(f"The model cannot be saved, because {place} has dtype {dtype}. Use text or real numbers.")
        # Sums are taken in memory order, so the last bit of a prediction can depend on it.
        order: Any = "F" if array.flags.fnc else "C"
        layout, flat = {"dtype": dtype, "shape": list(array.shape), "order": order}, array.ravel(order)
        if kind in "biuf" and array.size > _MOST_LISTED:
            return layout | {"planes": _packed(flat)}
        values = (flat.astype(np.int64) if kind in "mM" else flat).tolist()
        return layout | {"values": [self.store(item, place) for item in values]}

    def _restore_array(self, stored: dict[str, Any]) -> np.ndarray:
        if not _DTYPES.fullmatch(stored["dtype"]):
            raise UnknownName(f"the dtype {stored['dtype']!r}")
        dtype = np.dtype("T" if stored["dtype"] == "text" else stored["dtype"])
        if "planes" in stored:
            flat = _unpacked(stored["planes"], dtype, math.prod(stored["shape"]))
        else:
            values = self.restore(stored["values"])
            flat = np.fromiter(values, object) if dtype.kind == "O" else np.array(values, dtype)
        array = flat.reshape(stored["shape"], order=stored["order"])
        array.flags.writeable = False
        return array


def _fields(cls: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.init] if dataclasses.is_dataclass(cls) else list(cls._fields)


def _require_safe(record: Any) -> None:
    """A formula's expressions are evaluated as Python when the model predicts, so they must be of a fixed list."""
    if not hasattr(record, "variables"):
        return
    computed = {v.name: v for v in (*record.variables, record.response) if v is not None and not v.is_column}
    for name, variable in computed.items():
        if reason := unstorable(variable.expression, variable.names):
            raise InputError(
                f"The formula's {name} cannot be stored or loaded, because it uses {reason}. A saved model may use "
                f"only arithmetic, comparisons and {listing(FUNCTIONS, 99)}. Compute it as a column first."
            )
    # Whoever fits the formula's text again would run what is in it, so it may hold nothing more.
    if set("([{").intersection(record.formula or ""):
        from jaxglm.inputs.formulas.parsing import mentions

        known = set(map(_unquoted, computed))
        for factor, _ in mentions(record.formula):
            name = _unquoted(factor.name)
            if not factor.is_column and known.isdisjoint([name, f"C({name})"]):  # an absorbed one gets the C
                raise InputError(
                    f"The formula's {factor.name} cannot be stored or loaded, because the model has no such term. "
                    "Leave it out."
                )


def _unquoted(expression: str) -> str:
    """As Python reads it: a quoted name that needs no quotes is the same as its normal form without them."""
    return _QUOTED.sub(lambda m: unicodedata.normalize("NFKC", m[1]) if m[1].isidentifier() else m[0], expression)


def _packed(flat: np.ndarray) -> list[str]:
    """Every entry's lowest byte, then every entry's next, and so on, each in Zstandard and Base64.

    Apart, the exponents and a triangular factor's zeros shrink to almost nothing.
    """
    import pyarrow

    planes = flat.astype(flat.dtype.newbyteorder("<"), copy=False).view(np.uint8).reshape(len(flat), -1).T
    return [base64.b64encode(pyarrow.compress(np.ascontiguousarray(plane), "zstd")).decode() for plane in planes]


def _unpacked(planes: list[str], dtype: np.dtype, size: int) -> np.ndarray:
    import pyarrow

    if dtype.kind not in "biuf" or len(planes) != dtype.itemsize:  # bytes must never be read as object pointers
        raise ValueError(f"an array of {dtype} has the wrong packing")
    entries = np.empty((size, len(planes)), np.uint8)
    for index, plane in enumerate(planes):
        entries[:, index] = np.frombuffer(pyarrow.decompress(base64.b64decode(plane), size, "zstd"), np.uint8)
    return entries.ravel().view(dtype.newbyteorder("<")).astype(dtype, copy=False)
