"""How well a model predicts rows that it may not have seen."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design.vectors import over_vectors
from jaxglm.families.base import REAL
from jaxglm.objectives.objective import Objective
from jaxglm.postfit import predictions
from jaxglm.postfit.predictions import Predictor
from jaxglm.postfit.reading import observed_rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_TIE = 1e-13  # equal rows can differ by this much in their predictions


def score(model: "GLM", X: Any, y: Any = None, *, unseen: str = "error", **options: Any) -> dict[str, float]:
    """Figures by name, for rows with a response: `(X, y)` and row options as for `fit`, or only the table.

    They are `n_rows`, `mean_deviance` and `deviance_explained`; then `log_loss` and `accuracy` for classes, `auc`
    for two of them, `gini` for two classes or a response that is never negative, and `rmse` for a number.
    A loss without a deviance gives `mean_loss`.

    >>> from jaxglm import fit
    >>> model = fit([0, 1, 2, 3], [0, 1, 0, 1], family="binomial")
    >>> model.score([0, 1, 2, 3, 4], [0, 0, 1, 0, 1])["auc"]  # 5 of the 6 pairs are in the right order
    0.8333333333333334
    """
    observed = observed_rows(model, X, y, options, unseen)
    f, family, null = observed.f, model.family, observed.setup.null
    found: dict[str, Any] = {}
    with jax.enable_x64(True), np.errstate(all="ignore"):
        if family.saturated is None:
            found["mean_loss"] = observed.loss / null.weight
        else:
            statistics = null.statistics(family, observed.loss, math.nan, 0)
            deviance: Any = statistics.deviance if math.isfinite(observed.loss) else observed.loss
            found["mean_deviance"] = np.divide(deviance, null.weight)
            found["deviance_explained"] = 1 - np.divide(deviance, statistics.null_deviance or math.nan)
        total = f.reduce(_hits if model.classes is not None else _squares, predictor=model.predictor) / null.weight
        if model.classes is not None:
            found |= {"log_loss": observed.loss / null.weight, "accuracy": total}
        else:
            found["rmse"] = total**0.5
        if family.is_binomial or (family.support != REAL and family.is_builtin and model.classes is None):
            ordered = over_vectors(_concordance, *f.map(_ranked, predictor=model.predictor))
            ordered = math.nan if np.isnan(total) else ordered  # sorting would hide a row without a prediction
            if family.is_binomial:
                found["auc"] = ordered
            found["gini"] = 2 * ordered - 1
        return {"n_rows": null.n_rows} | {name: float(value) for name, value in found.items()}


def _total(values: Array, weights: Array | None) -> Array:
    return (values if weights is None else namespace(values).where(weights > 0, weights * values, 0)).sum()


def _hits(f: Objective, predictor: Predictor) -> Array:
    best = predictions.likeliest(f.design, f.offset, predictor)
    if f.y.ndim == 2:  # soft labels
        hits = (f.y * (best[:, None] == np.arange(f.y.shape[1]))).sum(axis=1)
    else:
        hits = 1 - abs(best - f.y) if f.family.is_binomial else best == f.y
    return _total(namespace(best).where(best == best, hits, np.nan), f.weights)


def _squares(f: Objective, predictor: Predictor) -> Array:
    return _total((predictions.mean(f.design, f.offset, predictor) - f.y) ** 2, f.weights)


def _ranked(f: Objective, predictor: Predictor) -> tuple[Array, Array, Array]:
    """What orders the rows; how much each has of the response; and how much of the rest, or of the exposure."""
    xp = namespace(f.y)
    weights = xp.ones_like(f.y) if f.weights is None else f.weights
    if f.offset is not None and f.family.link == "log" and not f.family.is_binomial:  # by the rate, not the count
        return predictions.mean(f.design, None, predictor), weights * f.y, weights * xp.exp(f.offset)
    rest = weights * (1 - f.y) if f.family.is_binomial else weights
    return predictions.mean(f.design, f.offset, predictor), weights * f.y, rest


def _concordance(values: Array, first: Array, second: Array) -> Array:
    """The chance that a row drawn by the first weights has a higher value than one drawn by the second.

    A tie counts half. Twice this, less 1, is twice the area between the diagonal and the Lorenz curve.
    """
    xp = namespace(values)
    order = xp.argsort(values)
    values, below = values[order], xp.concatenate([xp.zeros(1), second[order].cumsum()])
    lower, upper = xp.searchsorted(values, values * (1 - _TIE)), xp.searchsorted(values, values * (1 + _TIE), "right")
    return (first[order] * (below[lower] + below[upper])).sum() / (2 * first.sum() * below[-1])
