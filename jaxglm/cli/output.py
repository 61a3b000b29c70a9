"""Results as JSON and CSV."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.errors import InputError
from jaxglm.models.atomic import replacing
from jaxglm.models.glm import GLM
from jaxglm.models.summary import columns, printable

Table = Mapping[str, np.ndarray]

_FIGURES = (
    *("n_rows", "n_dropped", "covariance_type", "df_residual", "log_likelihood", "deviance", "null_deviance"),
    *("dispersion", "aic", "bic", "r_squared", "theta", "firth", "steps", "aliased", "separated"),
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_ROWS_AT_ONCE = 2**16


def write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()  # now, while a closed pipe or a full disk can still be handled


def write_model(model: Any, *, json: bool) -> None:
    if json and not isinstance(model, GLM):
        raise InputError("--json gives a coefficient table, which only a GLM has. Leave it out for this model.")
    write(f"{as_json(_description(model), indent=2) if json else model}\n")


def _description(model: GLM) -> dict[str, Any]:
    """What the printed table says, and more digits."""
    return {
        "formula": model.encoder.formula,
        "response": model.response_name,
        "family": model.family.name,
        "link": model.family.link,
        "classes": model.classes,
        "penalties": model.penalties,
        **{figure: getattr(model, figure) for figure in _FIGURES},
        "coefficients": records(columns(model)),
    }


def records(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*(c.tolist() for c in table.values()), strict=True)]


def as_json(value: Any, *, indent: int | None = None) -> str:
    return json.dumps(_plain(value), indent=indent, allow_nan=False, default=str)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity. The first is null, and the second is text that number parsers accept."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)
    return None if pd.isna(value) else value


def write_table(table: Table, path: Path | None, *, json: bool) -> None:
    """To `path`, or else to stdout."""
    on_terminal = path is None and sys.stdout.isatty()
    pieces = _json_pieces(table) if json else _csv_pieces(table, on_terminal)
    if path is None:
        for piece in pieces:
            write(piece)
        return
    with replacing(path) as file:
        file.writelines(piece.encode() for piece in pieces)


def _batches(table: Table) -> Iterator[Table]:
    for start in range(0, len(next(iter(table.values()))), _ROWS_AT_ONCE):
        yield {name: values[start : start + _ROWS_AT_ONCE] for name, values in table.items()}


def _json_pieces(table: Table) -> Iterator[str]:
    yield "["
    for index, batch in enumerate(_batches(table)):
        yield "," * bool(index) + "\n" + ",\n".join(map(as_json, records(batch)))
    yield "\n]\n"


def _csv_pieces(table: Table, on_terminal: bool) -> Iterator[str]:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # The writer quotes a cell only for the line end that it uses itself.
        return inert(printable(value) if on_terminal else value.replace("\r\n", "\n").replace("\r", "\n"))

    def cells(values: np.ndarray) -> list[Any]:
        present = np.where(pd.isna(values), None, values.astype(object)).tolist()
        return present if values.dtype.kind in "biuf" else list(map(cell, present))

    def lines(rows: Any) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue()

    yield lines([map(cell, table)])
    for batch in _batches(table):
        yield lines(zip(*map(cells, batch.values()), strict=True))


def inert(text: str) -> str:
    """Text that a spreadsheet will show and not compute: an apostrophe goes before what would start a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text
