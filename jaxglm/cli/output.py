"""Results as text, JSON and CSV."""

import json
import math
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.cli.messages import in_flags
from jaxglm.errors import InputError
from jaxglm.models.glm import GLM
from jaxglm.postfit.summary import as_text, columns
from jaxglm.storage.atomic import replacing
from jaxglm.text import printable

if TYPE_CHECKING:
    from jaxglm.classifiers.base import Classifier
    from jaxglm.models.paths import PenaltyPath

Table = Mapping[str, Any]  # columns of equal length: NumPy's or pandas' arrays

_FIGURES = (
    *("n_rows", "n_dropped", "covariance_type", "n_clusters", "df_residual"),
    *("log_likelihood", "deviance", "null_deviance", "dispersion", "aic", "bic", "r_squared"),
    *("theta", "theta_std_error", "firth", "steps", "aliased", "separated"),
)
_ABSORBED_FIGURES = ("n_levels", "n_singletons", "n_separated")
_SPREADSHEET_FORMULA = r"^[\s\p{Z}]*[-+=@]"
_NUMBER = r"^[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"
_ROWS_AT_ONCE = 2**16


def write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()  # now, while a closed pipe or a full disk can still be handled


def model_as_text(
    model: "GLM | Classifier", flags: Collection[str], path: "PenaltyPath | None" = None, **asked: bool
) -> str:
    """With the tables that are asked for, after the penalty path that led to it."""
    if not (isinstance(model, GLM) or any(asked.values())):
        return str(model)
    glm = _require_glm(model)
    text = as_text(glm, most_rows=None)
    for caution in glm.cautions():
        text = text.replace(caution, in_flags(caution, flags))
    for name, table in _tables(glm, **asked).items():
        table = table.rename(index=printable, columns={"coef": "exp(coef)"})
        shown = table.to_string(float_format="{:.6g}".format, na_rep="", index_names=False)
        text += f"\n\n{name.replace('_', ' ')}\n{shown}"
    return text if path is None else f"{path}\n\n{text}"


def model_as_json(model: "GLM | Classifier", path: "PenaltyPath | None" = None, **asked: bool) -> str:
    """What the text says, with every digit."""
    glm = _require_glm(model)
    description = {
        "formula": glm.encoder.formula,
        "response": glm.response_name,
        "family": glm.family.name,
        "link": glm.family.link,
        "classes": glm.classes,
        "penalties": glm.penalties,
        **{figure: getattr(glm, figure) for figure in _FIGURES},
        "absorbed": glm.absorbed and {name: getattr(glm.absorbed, name) for name in _ABSORBED_FIGURES},
        "coefficients": records(columns(glm)),
        **{name: table.reset_index().to_dict("records") for name, table in _tables(glm, **asked).items()},
    }
    if path is not None:
        figures = {"penalty": path.penalties, "n_terms": path.n_nonzero, "loss": path.losses}
        description["path"] = records(figures | {"loss_error": path.loss_errors})
    return as_json(description, indent=2)


def _require_glm(model: "GLM | Classifier") -> GLM:
    if not isinstance(model, GLM):
        raise InputError("Only a GLM has coefficients. Leave --json, --exponentiate and --term-tests out.")
    return model


def _tables(model: GLM, exponentiate: bool = False, term_tests: bool = False) -> dict[str, pd.DataFrame]:
    ratios = {"ratios": model.to_frame(exponentiate=True)} if exponentiate else {}
    return ratios | ({"term_tests": model.term_tests()} if term_tests else {})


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
    pieces = _json_pieces(table) if json else _csv_pieces(table, on_terminal=path is None and sys.stdout.isatty())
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
    """An array with one row on each line."""
    yield "["
    for index, batch in enumerate(_batches(table)):
        parts = [part for name, values in batch.items() for part in (", ", f"{as_json(name)}: ", _json_cells(values))]
        yield "," * bool(index) + "\n" + _joined(pc.binary_join_element_wise("{", *parts[1:], "}", ""), ",\n")
    yield "\n]\n"


def _json_cells(values: Any) -> pa.Array:
    if _are_numbers(values) and not np.isinf(values).any():
        return _digits(values).fill_null("null")
    codes, distinct = _factorized(values)
    return pa.array([*map(as_json, distinct), "null"]).take(codes % (len(distinct) + 1))


def _csv_pieces(table: Table, on_terminal: bool) -> Iterator[str]:
    """Arrow's own writer would quote all text, and leave a blank line, which readers skip, for a lone gap."""
    header = {name: np.array([name], object) for name in table}
    for batch in (header, *_batches(table)):
        cells = [_csv_cells(values, on_terminal).fill_null('""' * (len(table) == 1)) for values in batch.values()]
        yield _joined(pc.binary_join_element_wise(*cells, ","), "\n") + "\n"


def _csv_cells(values: Any, on_terminal: bool) -> pa.Array:
    if _are_numbers(values):
        return _digits(values)
    codes, distinct = _factorized(values)
    text = pa.array(list(map(printable if on_terminal else str, distinct.tolist())), pa.string())
    # After an apostrophe, a spreadsheet shows what it would otherwise compute.
    computes = pc.and_not(pc.match_substring_regex(text, _SPREADSHEET_FORMULA), pc.match_substring_regex(text, _NUMBER))
    text = pc.if_else(computes, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    text = pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted, text)
    return text.take(pa.array(codes, mask=codes < 0))


def _factorized(values: Any) -> tuple[np.ndarray, Any]:
    # On pandas 2, `pd.factorize` warns about pandas' own wrapper of a NumPy array.
    return pd.factorize(values) if isinstance(values, np.ndarray) else values.factorize()


def _are_numbers(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "iuf"


def _digits(values: np.ndarray) -> pa.Array:
    """The fewest that give each number back exactly."""
    return pa.array(values, from_pandas=True).cast(pa.string())


def _joined(lines: pa.Array, separator: str) -> str:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), separator)[0].as_py()
