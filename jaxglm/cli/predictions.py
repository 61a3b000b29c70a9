"""What `jaxglm predict` and `jaxglm score` write."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.cli.files import Source
from jaxglm.cli.output import Table
from jaxglm.errors import InputError, warn
from jaxglm.inputs.arrays import MatrixEncoder
from jaxglm.inputs.tables.frames import Frame
from jaxglm.inputs.tables.numerals import MISSING, as_numeric
from jaxglm.inputs.term_lookup import innermost
from jaxglm.models.glm import GLM


def predictions(
    model: Any, source: Source, *, keep: Sequence[str], linear: bool, interval: float | None, unseen: str, **given: Any
) -> Table:
    """One row for each of the file's. Offset and exposure may be `given`, each as a column's name or a number."""
    if not isinstance(model, GLM) and (linear or any(value is not None for value in (interval, *given.values()))):
        raise InputError("--offset, --exposure, --linear and --interval need a GLM. Leave them out for this model.")
    frame, new = _read(model, source, keep, [*getattr(model, "row_options", {}).values(), *given.values()])
    kept = {name: _values(name, frame.spelled_as([name]).series(name)) for name in keep}
    if isinstance(model, GLM):  # once, for every kind of result
        new = model.encode(new, unseen=unseen, **given)
    means = (model.predict if model.classes is None else model.predict_proba)(new, unseen=unseen)
    empty = np.isnan(means if means.ndim == 1 else means[:, 0])
    binary = model.family.is_binomial if isinstance(model, GLM) else len(model.classes) == 2
    table = _by_class("prediction", means[:, 1] if binary and means.ndim == 2 else means, model.classes)
    if model.classes is not None:  # as `classify` would give, without a second search or pass
        table["class"] = pd.Categorical.from_codes(np.where(empty, -1, means.argmax(axis=1)), model.classes.tolist())
    if linear:
        names = [name for name in model.encoder.blocks if name] if model.family.has_layout else model.classes
        table |= _by_class("linear", model.linear_predictor(new), names)
    if interval is not None:
        bounds = model.mean_intervals(new, level=interval)
        table |= _by_class("lower", bounds[..., 0], model.classes) | _by_class("upper", bounds[..., 1], model.classes)
    for name in kept.keys() & table.keys():
        raise InputError(f"The result has a column {name!r} of its own, so that one cannot be kept. Rename it.")
    if empty.any():
        warn(f"{empty.sum():,} of {len(empty):,} rows have no prediction: a value is missing, or is new to the model.")
    return kept | table


def scores(model: Any, source: Source, **options: Any) -> dict[str, float]:
    encoder = innermost(model.encoder)
    if not isinstance(model, GLM) or isinstance(encoder, MatrixEncoder):
        raise InputError("score needs a GLM that was fitted on a table, so that it knows its columns by name.")
    y = model.response_name if encoder.response is None else None
    return model.score(source.open(encoder.text), y, **options)


def _read(model: Any, source: Source, keep: Sequence[str], named: Collection[Any]) -> tuple[Frame, Any]:
    """The file, and its rows as the model takes them. `named` are the columns that hold row options."""
    encoder = innermost(model.encoder)
    if isinstance(encoder, MatrixEncoder):  # fitted on an array, so it knows columns only by their position
        frame = source.open(dict.fromkeys(keep, MISSING)).spelled_as(keep)
        columns = [as_numeric(frame.column(name), frame.places).values for name in frame.data_names if name not in keep]
        return frame, np.array(columns, float).reshape(len(columns), frame.n_rows).T
    # Columns that are only copied stay text, so that 007 and NA come out as they went in.
    used = {name.casefold() for name in (*encoder.columns, *named) if isinstance(name, str)}
    frame = source.open({**{name: MISSING for name in keep if name.casefold() not in used}, **encoder.text})
    return frame, frame


def _values(name: str, series: pd.Series) -> Any:
    if series.dtype == object and any(map(pd.api.types.is_list_like, series.dropna()[:1])):
        raise InputError(f"Column {name!r} holds lists or records, which do not fit in a cell. Keep an ID instead.")
    return series.to_numpy() if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf" else series.array


def _by_class(name: str, values: np.ndarray, labels: Any) -> dict[str, Any]:
    if values.ndim == 1:
        return {name: values}
    return {f"{name}[{label}]": column for label, column in zip(labels, values.T, strict=True)}
