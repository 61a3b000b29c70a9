"""Residuals, leverage and influence. These are methods of `GLM`, and take its training data again."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.errors import InputError, unknown
from jaxglm.inference.covariance import squared_norms
from jaxglm.inference.rank import column_basis
from jaxglm.inputs.responses import response_for
from jaxglm.linalg import cholesky, triangular_inverse
from jaxglm.postfit.training import Training, read_again, training_rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_KINDS = ("deviance", "pearson", "response", "working")


def residuals(model: "GLM", X: Any, y: Any = None, *, kind: str | None = None, **options: Any) -> np.ndarray:
    """One for each fitted row: "deviance", "pearson", "response" (y − μ) or "working".

    The default is the deviance residual where the family has one. Pass `(X, y)` and the row options as for
    `fit`, or only the data for a formula. Multinomial response residuals are rows × classes.
    """
    return _residuals(model, training_rows(model, X, y, options), kind)


def leverage(model: "GLM", X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """The diagonal of the hat matrix, w·E[ℓ″]·xᵀ(XᵀWX)⁻¹x, for each fitted row."""
    return _leverage(model, training_rows(model, X, y, options))


def cooks_distance(model: "GLM", X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """How far each fitted row moves the coefficients: r²h / ((1 − h)²·dispersion·rank), r being Pearson's."""
    training = training_rows(model, X, y, options)
    pearson, hat = _residuals(model, training, "pearson"), _leverage(model, training)
    assert model.dispersion is not None
    with np.errstate(all="ignore"):
        return np.where(hat < 1 - 1e-10, (pearson / (1 - hat)) ** 2 * hat / (model.dispersion * model.rank), np.nan)


def plot_residuals(
    model: "GLM", X: Any, y: Any = None, *, kind: str | None = None, ax: Any = None, **options: Any
) -> Any:
    """Residuals against the linear predictor, with their average in bins. A trend means that a term is missing.

    The default is Pearson's residual where the family has one, because its average is 0 if the model is right.
    """
    from jaxglm.plots.diagnostics import residual_plot

    _require_one_predictor(model, "A residual plot")
    training, kind = training_rows(model, X, y, options), kind or ("pearson" if model.family.mean else "response")
    counted = slice(None) if training.setup.f.weights is None else training.setup.f.weights > 0
    return residual_plot(training.eta[counted], _residuals(model, training, kind)[counted], f"{kind} residual", ax=ax)


def plot_calibration(model: "GLM", X: Any, y: Any = None, *, bins: int = 10, ax: Any = None, **options: Any) -> Any:
    """The mean response against the mean prediction, in bins of equal weight. The rows may be new ones."""
    from jaxglm.plots.diagnostics import calibration_plot

    problem = read_again(model, X, y, options)
    predicted = model.predict(y if isinstance(X, str) else X, **{n: options.get(n) for n in ("offset", "exposure")})
    predicted = predicted[problem.complete] if problem.n_dropped else predicted
    weights = problem.columns.get("weights")
    if model.family.is_multinomial:
        assert model.classes is not None
        observed = problem.response[:, None] == model.classes
    else:
        observed, weights, _, _ = response_for(problem, model.family)
    names = model.classes if model.family.is_multinomial else None
    name = model.response_name if model.classes is None else "share of the class"
    if model.family.is_binomial and model.classes is not None:
        name = f"share with {model.response_name} = {model.classes[1]}"
    return calibration_plot(predicted, observed, weights, name=name, classes=names, bins=bins, ax=ax)


def _residuals(model: "GLM", training: Training, kind: str | None) -> np.ndarray:
    family, f = model.family, training.setup.f
    kind = kind or ("deviance" if family.saturated else "response")
    if kind not in _KINDS:
        raise unknown("kind of residual", kind, _KINDS)
    mean = model.mean_of(training.eta)
    response = (f.y[:, None] == np.arange(mean.shape[1]) if family.is_multinomial else f.y) - mean
    if kind == "response":
        return response
    if family.mean is None or (kind == "deviance" and family.saturated is None):
        raise InputError(f"This loss does not define {kind} residuals. Use kind='response'.")
    if kind == "deviance":
        assert family.saturated is not None
        least = family.saturated(f.y, *family.arguments) * (1 if f.weights is None else f.weights)
        size = np.sqrt(2 * np.maximum(training.loss - least, 0))
        return size if family.is_multinomial else np.sign(response) * size
    _require_one_predictor(model, f"A {kind} residual")
    information = np.where(training.information > 0, training.information, np.inf)
    if kind == "working":
        return -training.slope / information
    return np.sign(response) * abs(training.slope) / np.sqrt(information)


def _leverage(model: "GLM", training: Training) -> np.ndarray:
    _require_one_predictor(model, "Leverage")
    if model.penalised or model.family.mean is None:
        raise InputError(
            "Leverage is defined for an unpenalised likelihood. Refit with a built-in family and no penalty."
        )
    design, weights = training.setup.f.design, training.information
    gram = design.reduce(lambda block, h: np.asarray(block.gram(h)), weights)
    kept, factor = column_basis(design, weights, training.setup.shift, np.ones(len(gram), bool), gram)
    if factor is None:
        factor = np.zeros((len(kept), kept.sum()))
        factor[kept] = triangular_inverse(cholesky(gram[np.ix_(kept, kept)]))
    return weights * design.map(lambda block: squared_norms(block, factor))


def _require_one_predictor(model: "GLM", what: str) -> None:
    if model.family.is_multinomial:
        raise InputError(f"{what} is not defined for the multinomial family. Fit each class against the rest instead.")
