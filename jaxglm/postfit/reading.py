"""A model holds no rows, so its methods take data again. They all read them here, as the fit did."""

import math
import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxglm.arrays import Array, namespace, times_weights
from jaxglm.design.base import Design, transpose_dot
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, OptionError, unknown
from jaxglm.estimation.setup import Setup, prepare
from jaxglm.families import rows
from jaxglm.families.base import CLASSES
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import Rows
from jaxglm.inputs.term_lookup import innermost
from jaxglm.objectives.objective import Objective
from jaxglm.postfit.predictions import Predictor, linear, mean_of

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_ROW_OPTIONS = ("weights", "offset", "exposure", "trials", "cluster")
_EXPONENT = 200.0  # as good as infinite, and its exponential can still be squared
_ENDLESS = 1e200  # a loss beyond this has a separated row on the wrong side


class Observed(NamedTuple):
    """Rows with their response."""

    setup: Setup
    f: Objective  # the setup's, on the columns as they were given
    loss: float  # of the model, summed
    rounding: float  # how far that may be off, even if the fit is exact


class Fitted(NamedTuple):
    """For a block of rows. A separated one has an infinite predictor, and 0 for the rest."""

    eta: Array
    loss: Array  # wℓ
    slope: Array  # wℓ′
    curvature: Array = None  # unless another kind was asked for, w·E[ℓ″] of a single predictor


def fingerprint(setup: Setup) -> int:
    """A checksum of the response and weights."""
    null = setup.null
    totals = np.array([len(setup.f.y), null.weight, null.mean], np.float32)
    return 2**32 + zlib.crc32(totals.tobytes() + np.array(null.checksums).tobytes())


def have_same_rows(first: "GLM", second: "GLM") -> bool:
    return first.n_rows == second.n_rows and not _differ(first.fingerprint, second.fingerprint)


def _differ(first: int, second: int) -> bool:
    """The earliest saved models have a fingerprint of another kind, below 2³², which says nothing against these."""
    return first != second and first >> 32 == second >> 32


def column_marks(design: Design) -> np.ndarray:
    """A weighted sum of a few rows: the same that centring reads, so that a device compiles nothing more."""
    few = design.take_rows(slice(None, None, 1 + design.shape[0] // 128))
    amounts = np.log(np.arange(2.0, few.shape[0] + 2))
    return amounts @ np.asarray(few.values) if isinstance(few, Dense) else few.reduce(transpose_dot, amounts)


def row_options(model: "GLM", given: dict[str, Any]) -> dict[str, Any]:
    """Those that were given now, and those that the fit read from named columns."""
    for name in given.keys() - _ROW_OPTIONS:
        raise unknown("option", name, _ROW_OPTIONS, OptionError)
    options = {name: model.row_option(name, given.get(name)) for name in _ROW_OPTIONS}
    return {name: value for name, value in options.items() if value is not None}


def observed_rows(model: "GLM", X: Any, y: Any, options: dict[str, Any], unseen: str = "error") -> Observed:
    """Any rows with a response: `(X, y)` as for `fit`, or only the table. They need no clusters."""
    observed = _read(model, X, y, row_options(model, options) | {"cluster": None}, unseen)
    if math.isnan(observed.loss):
        problem = observed.setup.problem
        model.over_rows(linear, Rows(problem.design, problem.columns))  # says why
    return observed


def training_rows(model: "GLM", X: Any, y: Any, options: dict[str, Any]) -> Observed:
    """The same, if they are the rows that the model was fitted on."""
    observed, loss = _read(model, X, y, row_options(model, options), "error"), model.statistics.loss
    has_same_loss = loss is None or abs(observed.loss - loss) <= observed.rounding < _ENDLESS
    if not has_same_loss or _differ(fingerprint(observed.setup), model.fingerprint):
        raise InputError(
            "These are not the data that the model was fitted on. Pass the same rows, columns and row options, "
            "in the same order; use predict or score for new rows."
        )
    return observed


def fitted(f: Objective, predictor: Predictor, order: rows.RowFunction | None = None) -> Fitted:
    eta = linear(f.design, f.offset, predictor)
    xp, family = namespace(eta), f.family
    weights = xp.ones(len(eta)) if f.weights is None else f.weights
    if eta.ndim == 1 and predictor.limit is not None:  # a separated row costs nothing, if it is on its own side
        weights = weights * ~(xp.isinf(eta) & (f.y == mean_of(family, eta) if family.mean else True))
    order = order or (rows.information(family) if eta.ndim == 1 else rows.slope)
    finite = xp.where(xp.isinf(eta), xp.sign(eta) * (_EXPONENT if family.predictors else 1e300), eta)
    return Fitted(eta, *rows.over_rows(order, family, finite, f.y, weights))


def _read(model: "GLM", X: Any, y: Any, options: dict[str, Any], unseen: str) -> Observed:
    encoder = innermost(model.encoder)
    if y is None:
        if getattr(encoder, "response", None) is None:
            raise InputError("This needs the response as well: pass both X and y.")
        X, y = (encoder.formula, X) if encoder.formula else (X, encoder.response.name)
    soft = model.family.support is CLASSES
    problem = intake(X, y, intercept=model.intercept, fitted=model.encoder, unseen=unseen, soft=soft, **options)
    if problem.design.shape[1] != encoder.width:
        raise InputError(
            f"These are not the data that the model reads: they have {problem.design.shape[1]} columns, and it was "
            f"fitted on {len(encoder.terms)}. Pass the same columns in the same order."
        )
    intercept = problem.intercept and not model.family.has_layout  # a layout has its own, as columns
    problem = replace(problem, design=model.encoder.recode(problem), encoder=model.encoder, intercept=intercept)
    with jax.enable_x64(True):
        setup = prepare(problem, model.family, classes=model.classes)
    f = replace(setup.f, design=model.design_of(Rows(problem.design, {})))
    loss, rounding = f.reduce(_loss, predictor=model.predictor, width=model.predictor.coef[0].size)
    return Observed(setup, f, math.inf if loss > _ENDLESS else float(loss), float(rounding))


def _loss(f: Objective, predictor: Predictor) -> tuple[Array, Array]:
    """And its rounding."""
    eta, loss, *_ = fitted(f, predictor)
    xp = namespace(eta)
    squares = times_weights(xp.where(xp.isfinite(eta), eta, 0) ** 2, f.weights)
    # Some losses have no value at an infinite predictor on the wrong side.
    loss = xp.where(xp.isnan(loss) & xp.isinf(eta).reshape(len(eta), -1).any(axis=1), np.inf, loss)
    return loss.sum(), 1e-6 * abs(loss).sum() + 1e-18 * squares.sum()
