"""Residuals, leverage, influence and leave-one-out. These are methods of `GLM`, and take its training data again."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.arrays import Array, namespace, times_weights
from jaxglm.design import base
from jaxglm.design.base import Design
from jaxglm.errors import InputError, unknown, warn
from jaxglm.estimation.aliasing import orthonormaliser
from jaxglm.estimation.estimate import require_room_for_hessian
from jaxglm.families import rows
from jaxglm.inference.covariance import squared_norms
from jaxglm.inference.leave_one_out import left_out
from jaxglm.objectives.hessians import restrict
from jaxglm.objectives.objective import Objective, chain_curvature
from jaxglm.penalties import Penalty
from jaxglm.plots.axes import Axes
from jaxglm.postfit import predictions
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.predictions import Predictor
from jaxglm.postfit.reading import Observed, fitted, observed_rows, training_rows
from jaxglm.solvers.directions import spectrum
from jaxglm.solvers.expansions import Expansion
from jaxglm.solvers.penalised_steps import on_face

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_KINDS = ("deviance", "pearson", "response", "working")


def residuals(model: "GLM", X: Any, y: Any = None, *, kind: str | None = None, **options: Any) -> np.ndarray:
    """One for each fitted row: "deviance", "pearson", "response" (y − μ) or "working".

    The default is the deviance residual where the family has one. Pass `(X, y)` and the row options as for
    `fit`, or only the data for a formula. Multinomial response residuals are rows × classes.
    """
    kind = _checked_kind(model, kind or ("deviance" if model.family.saturated else "response"))
    return np.array(training_rows(model, X, y, options).f.map(_residuals, predictor=model.predictor, kind=kind))


def leverage(model: "GLM", X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """The diagonal of the hat matrix, w·E[ℓ″]·xᵀ(XᵀWX + any ridge)⁻¹x, for each fitted row."""
    return np.array(_leverage(model, training_rows(model, X, y, options)))


def cooks_distance(model: "GLM", X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """How far each fitted row moves the coefficients: r²h / ((1 − h)²·dispersion·rank), r being Pearson's."""
    training = training_rows(model, X, y, options)
    hat, scale = _leverage(model, training), float(model.rank * (model.dispersion or np.nan))
    return np.array(training.f.map(_influence, hat, predictor=model.predictor, scale=scale))


def leave_one_out(model: "GLM", X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """Each fitted row's linear predictor, had the row been left out, by one Newton step from the fit to all.

    It is exact for least squares. A penalty keeps its strength on the summed loss, and zeros of a lasso and
    coefficients on a bound stay where they are.
    """
    refuse_absorbed(model, "leave_one_out", "Score the model on held-out rows")
    if model.firth or model.method:
        raise InputError("leave_one_out needs the minimum of a loss, which a Firth or Naive Bayes fit is not.")
    require_room_for_hessian(model.finite_coef.size)
    setup, predictor = training_rows(model, X, y, options).setup, model.predictor
    if limit := predictor.limit:
        limit = limit._replace(direction=setup.from_user(limit.direction), drift=None)
    shifted = predictor._replace(coef=setup.from_user(predictor.coef), limit=limit, null=None)
    k = model.coef[0].size
    factor = _inverse_factor(model, setup.f.reduce(_observed_hessian, predictor=shifted, width=k**2))
    found = np.array(setup.f.map(_left_out, predictor=shifted, factor=factor, width=factor[0].size * k))
    if count := np.isnan(found).reshape(len(found), -1).any(axis=1).sum():
        warn(f"{count:,} of {len(found):,} rows get NaN: each alone determines a coefficient.")
    return found


def plot_residuals(
    model: "GLM", X: Any, y: Any = None, *, kind: str | None = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Residuals against the linear predictor, with their average in bins. A trend means that a term is missing.

    The default is Pearson's residual where the family has one, because its average is 0 if the model is right.
    """
    from jaxglm.plots.diagnostics import residual_plot

    _require_one_predictor(model, "A residual plot")
    kind = _checked_kind(model, kind or ("pearson" if model.family.mean else "response"))
    f = training_rows(model, X, y, options).f
    eta = f.design.map(predictions.linear, f.offset, predictor=model.predictor)
    found = f.map(_residuals, predictor=model.predictor, kind=kind)
    counted = slice(None) if f.weights is None else np.asarray(f.weights) > 0
    return residual_plot(np.asarray(eta)[counted], np.asarray(found)[counted], f"{kind} residual", ax=ax)


def plot_calibration(
    model: "GLM", X: Any, y: Any = None, *, bins: int = 10, ax: Axes = None, unseen: str = "error", **options: Any
) -> Axes:
    """The mean response against the mean prediction, in bins of equal weight. The rows may be new ones."""
    from jaxglm.plots.diagnostics import calibration_plot

    f = observed_rows(model, X, y, options, unseen).f
    predicted = np.asarray(f.design.map(predictions.mean, f.offset, predictor=model.predictor))
    name = model.response_name if model.classes is None else "share of the class"
    if model.family.is_binomial and model.classes is not None:
        name = f"share with {model.response_name} = {model.classes[1]}"
    known = ~np.isnan(predicted).reshape(len(predicted), -1).any(axis=1)
    classes = model.classes if predicted.ndim == 2 else None
    observed = _like(np.asarray(f.y), predicted)[known]
    weights = None if f.weights is None else np.asarray(f.weights)[known]
    return calibration_plot(predicted[known], observed, weights, name=name, classes=classes, bins=bins, ax=ax)


def _checked_kind(model: "GLM", kind: str) -> str:
    if kind not in _KINDS:
        raise unknown("kind of residual", kind, _KINDS)
    if kind != "response" and (model.family.mean is None or (kind == "deviance" and model.family.saturated is None)):
        raise InputError(f"This loss does not define {kind} residuals. Use kind='response'.")
    if kind in ("pearson", "working"):
        _require_one_predictor(model, f"A {kind} residual")
    return kind


def _like(y: Array, mean: Array) -> Array:
    """The response in the shape of its mean: the index of a class becomes a row of 0s with a 1."""
    return y if y.ndim == mean.ndim else y[:, None] == np.arange(mean.shape[1])


def _residuals(f: Objective, predictor: Predictor, kind: str) -> Array:
    eta, loss, slope, information = fitted(f, predictor)
    xp, mean = namespace(eta), predictions.mean_of(f.family, eta)
    response = _like(f.y, mean) - mean
    if kind == "pearson" and f.family.name == "gaussian":  # the same, and it holds where the mean has gone to 0
        kind = "deviance"
    if kind == "response":
        return response
    if kind == "deviance":
        assert f.family.saturated is not None
        least = times_weights(f.family.saturated(f.y, *f.family.arguments), f.weights)
        return xp.sqrt(2 * xp.maximum(loss - least, 0)) * (xp.sign(response) if response.ndim == 1 else 1)
    information = xp.where(information > 0, information, np.inf)
    return -slope / information if kind == "working" else xp.sign(response) * abs(slope) / xp.sqrt(information)


def _leverage(model: "GLM", training: Observed) -> Array:
    refuse_absorbed(model, "Leverage", "Use residuals")
    _require_one_predictor(model, "Leverage")
    if model.l1 or model.family.mean is None:
        raise InputError("Leverage is defined for a likelihood without a lasso. Use leave_one_out for any fit.")
    design, information = training.setup.f.design, training.f.map(_information, predictor=model.predictor)
    gram = design.reduce(base.gram, information)
    if model.penalised or model.on_bound is not None:
        factor = _inverse_factor(model, gram)
    else:
        factor = orthonormaliser(design, information, training.setup.shift, np.ones(len(gram), bool), gram)
    return design.map(_hat, information, factor=factor)


def _inverse_factor(model: "GLM", hessian: np.ndarray) -> np.ndarray:
    """F such that F Fᵀ inverts the loss's Hessian plus the penalty's, in the coefficients that are free to move."""
    if model.penalised and model.penalty is None:
        raise InputError("The model was saved without the details of its penalty. Fit it again.")
    coef = model.finite_coef
    penalty, w = (model.penalty or Penalty()).on(coef, model.intercept), coef.ravel()
    hessian = hessian + np.diag(penalty.curvature_times(np.ones(len(w))))
    hessian = np.asarray(on_face(Expansion.formed(0, 0 * w, hessian, 0), penalty, w).matrix)
    free = ~model.is_held.ravel() & ((w != 0) | (not model.l1))
    values, vectors, scale, floor = spectrum(restrict(hessian, free))
    factor = np.zeros((len(w), max(1, len(values))))
    factor[free, : len(values)] = vectors / scale[:, None] / np.sqrt(np.where(values > floor, values, np.inf))
    return factor


def _observed_hessian(f: Objective, predictor: Predictor) -> Array:
    return chain_curvature(f.design, fitted(f, predictor, rows.observed).curvature)


def _left_out(f: Objective, predictor: Predictor, factor: Array) -> Array:
    eta, _, slope, curvature = fitted(f, predictor, rows.observed)
    return left_out(f.design, eta, slope, curvature, factor)


def _information(f: Objective, predictor: Predictor) -> Array:
    return fitted(f, predictor).curvature


def _hat(block: Design, information: Array, factor: Array) -> Array:
    return information * squared_norms(block, factor)


def _influence(f: Objective, hat: Array, predictor: Predictor, scale: float) -> Array:
    distance = (_residuals(f, predictor, "pearson") / (1 - hat)) ** 2 * hat / scale
    return namespace(hat).where(hat < 1 - 1e-10, distance, np.nan)


def _require_one_predictor(model: "GLM", what: str) -> None:
    if model.family.is_vector:
        remedy = "fit each class against the rest instead" if model.family.has_classes else "see plot_calibration"
        raise InputError(
            f"{what} is not defined for the {model.family.name} family. It has several predictors: {remedy}."
        )
