"""The table that `jaxglm predict` writes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jaxglm.cli.files import Source
from jaxglm.cli.output import Table
from jaxglm.errors import InputError, warn
from jaxglm.inputs.matrices import MatrixEncoder
from jaxglm.inputs.numerals import MISSING
from jaxglm.models.glm import GLM


def predictions(
    model: Any, source: Source, *, keep: Sequence[str], linear: bool, level: float | None, **row_options: str | None
) -> Table:
    """One row for each of the file's. `row_options` are offset and exposure, each a column's name or a number."""
    options = {name: _number_or_name(value) for name, value in row_options.items() if value is not None}
    if not isinstance(model, GLM) and (options or linear or level is not None):
        raise InputError("--offset, --exposure, --linear and --interval need a GLM. Leave them out for this model.")
    kept, new = _copied(source, keep), _new_rows(model, source)
    means = model.predict(new, **options)
    table = _by_class("prediction", means, model)
    if model.classes is not None:
        table["class"] = model.classify(new, **options)
    if linear:
        table |= _by_class("linear", model.linear_predictor(new, **options), model)
    if level is not None:
        bounds = model.mean_intervals(new, level=level, **options)
        table |= _by_class("lower", bounds[..., 0], model) | _by_class("upper", bounds[..., 1], model)
    for name in kept.keys() & table.keys():
        raise InputError(f"The result has a column {name!r} of its own, so that one cannot be kept. Rename it.")
    if n_empty := np.isnan(means).any(axis=tuple(range(1, means.ndim))).sum():
        warn(f"{n_empty:,} of {len(means):,} rows have missing values, and so no prediction.")
    return kept | table


def _new_rows(model: Any, source: Source) -> Any:
    encoder = model.encoder
    while hasattr(encoder, "inner"):
        encoder = encoder.inner
    if isinstance(encoder, MatrixEncoder):  # fitted on an array, so it knows columns only by their position
        frame = source.open()
        return np.column_stack([frame.series(name) for name in frame.names])
    if source.path.is_dir():
        return source.path
    frame = source.open(encoder.text)
    return replace(frame, fetch=cache(frame.fetch))  # each kind of result reads the same columns


def _copied(source: Source, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Read apart, and as text, so that 007 and NA come out as they went in."""
    if not names:
        return {}
    if source.path.is_fifo():
        raise InputError("--keep reads the data twice, which a pipe does not allow. Give a file.")
    frame = source.open(dict.fromkeys(names, MISSING))
    return {name: frame.series(name).to_numpy(object) for name in names}


def _by_class(name: str, values: np.ndarray, model: Any) -> dict[str, np.ndarray]:
    if values.ndim == 1:
        return {name: values}
    return {f"{name}[{label}]": column for label, column in zip(model.classes, values.T, strict=True)}


def _number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
