"""Telling tables from arrays, without importing a library to find out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def are_formulas(X: Any) -> bool:
    """Whether this is a dict of formulas by predictor, and not a table."""
    texts = list(X.values()) if isinstance(X, Mapping) and not hasattr(X, "tocsr") else []
    return all(isinstance(text, str) for text in texts) and any("~" in text for text in texts)


def is_table(data: Any) -> bool:
    """Whether this is a formula, a path or anything with named columns."""
    if hasattr(data, "tocsr"):  # one of SciPy's sparse formats is a dict
        return False
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    if hasattr(data, "iloc") or hasattr(data, "to_arrow"):
        return hasattr(data, "columns") or bool(isinstance(data.name, str) and data.name)
    fields = getattr(getattr(data, "dtype", None), "names", None)
    is_frame = hasattr(type(data), "schema") or hasattr(data, "data_names")  # another library's, or our own
    return isinstance(data, str | os.PathLike | Mapping) or bool(fields) or is_frame


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") or path.is_dir()
