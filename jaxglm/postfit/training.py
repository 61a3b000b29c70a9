"""A model holds no rows, so diagnostics take its training data again. This checks that they are the same."""

import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import InputError, OptionError, unknown
from jaxglm.estimation.setup import Setup, prepare
from jaxglm.families import rows
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import Problem, Rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_ROW_OPTIONS = ("weights", "offset", "exposure", "trials", "cluster")


class Training(NamedTuple):
    """The fitted rows. A separated row has an infinite predictor, and 0 for the last three."""

    setup: Setup
    eta: np.ndarray
    loss: np.ndarray  # wℓ
    slope: np.ndarray  # wℓ′
    information: np.ndarray  # w·E[ℓ″]


def fingerprint(setup: Setup) -> int:
    """A checksum of the response and weights. Dropping or moving a row shifts the ones that it samples."""
    f = setup.f
    checksum = zlib.crc32(np.array([len(f.y), setup.null.weight, setup.null.mean], np.float32).tobytes())
    for column in [f.y] if f.weights is None else [f.y, f.weights]:
        checksum = zlib.crc32(column[:: 1 + len(column) // 16384].tobytes(), checksum)
    return checksum


def require_row_options(options: dict[str, Any]) -> None:
    for name in options.keys() - set(_ROW_OPTIONS):
        raise unknown("option", name, _ROW_OPTIONS, OptionError)


def read_again(model: "GLM", X: Any, y: Any, options: dict[str, Any]) -> Problem:
    """The data as `fit` took them. A formula and the row options that were given by name may be left out."""
    require_row_options(options)
    options = {name: source for name, source in model.row_options.items() if source} | options
    for name in model.row_options.keys() - options.keys() - {"cluster"}:
        raise InputError(f"The model was fitted with {name}=, so pass the same {name}= here.")
    if y is None and model.encoder.formula is None:
        raise InputError("This needs the data that the model was fitted on: pass both X and y.")
    return intake(*((model.encoder.formula, X) if y is None else (X, y)), intercept=model.intercept, **options)


def training_rows(model: "GLM", X: Any, y: Any, options: dict[str, Any]) -> Training:
    other_data = InputError(
        "These are not the data that the model was fitted on. Pass the same rows, columns and row options, "
        "in the same order; use predict for new rows."
    )
    problem = read_again(model, X, y, options)
    problem = replace(problem, design=model.encoder.recode(problem), encoder=model.encoder)
    setup = prepare(problem, model.family)
    if fingerprint(setup) != model.fingerprint or setup.shape != model.finite_coef.shape:
        raise other_data
    f, eta = setup.f, model.predictor_of(Rows(problem.design, problem.columns))
    weights = np.ones(len(eta)) if f.weights is None else f.weights
    if eta.ndim == 1:
        # A separated row costs nothing, provided that it is on its own side.
        on_side = np.isinf(eta) & (f.y == model.mean_of(eta) if model.family.mean else True)
        weights = weights * ~on_side
    order = rows.slope if model.family.is_multinomial else rows.information(model.family)
    loss, slope, *information = rows.over_rows(order, model.family, np.clip(eta, -1e300, 1e300), f.y, weights)
    fitted = model.statistics.loss
    if fitted is not None and not abs(loss.sum() - fitted) <= 1e-6 * abs(loss).sum() + _rounding(eta, weights):
        raise other_data
    return Training(setup, eta, loss, slope, information[0] if information else np.zeros(0))


def _rounding(eta: np.ndarray, weights: np.ndarray) -> float:
    """What rounding in the predictors leaves of the loss of an exact fit."""
    return 1e-18 * float((weights * np.where(np.isfinite(eta), eta, 0).T ** 2).sum())
