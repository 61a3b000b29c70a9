"""`fit` behind scikit-learn's conventions, for pipelines and searches."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxglm.errors import InputError, SeparationError, listing, warn
from jaxglm.families.base import REAL
from jaxglm.families.lookup import FamilyLike, resolve
from jaxglm.inputs.arrays import MatrixEncoder
from jaxglm.inputs.predictors import LayoutEncoder
from jaxglm.inputs.problem import INTERCEPT, Encoder
from jaxglm.inputs.responses import factorise
from jaxglm.inputs.vectors import row_columns
from jaxglm.models.fitting import fit
from jaxglm.models.glm import GLM
from jaxglm.options import require_size

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxglm.estimators needs scikit-learn: pip install scikit-learn", name="sklearn"
    ) from error

__all__ = ["GLMClassifier", "GLMRegressor"]

# The parameters that are not options of `fit` under the same name.
_OWN_PARAMETERS = ("fit_intercept", "separation_l2", "class_weight")
# `fit` and the model name any NaN or infinity in an array themselves, without a pass of their own over X.
_X_RULES: Any = {"accept_sparse": ("csr", "csc"), "dtype": (np.float64, np.float32), "ensure_all_finite": False}
_FEW_ROWS = 256  # for so few, a call into XLA takes longer than the work


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator):
    link: str | None = None
    l1: float = 0.0
    l2: float | Literal["auto"] = 0.0
    penalty_factors: Any = None
    penalty_groups: Any = None
    bounds: Any = None
    standardize: bool = False
    fit_intercept: bool = True
    separation_l2: float | None = 1e-3
    covariance: str | None = "auto"
    max_steps: int | None = None

    def _fit(self, X: Any, y: np.ndarray, **options: Any) -> None:
        shared = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _OWN_PARAMETERS}
        options = shared | options | {"intercept": self.fit_intercept}
        names = list(getattr(self, "feature_names_in_", ()))
        if len(set(names) - {INTERCEPT}) == X.shape[1] and isinstance(X, np.ndarray):
            if not np.isfinite(X).all():  # a table would lose those rows
                with _as_input_error():
                    assert_all_finite(X, input_name="X")
            X = dict(zip(names, X.T, strict=True))  # so that the coefficients and the warnings are named
        self.model_: GLM = fit(X, y, **options) if self.separation_l2 is None else self._finite_fit(X, y, options)
        self.n_iter_, self.l2_ = self.model_.steps, self.model_.l2

    def _finite_fit(self, X: Any, y: np.ndarray, options: dict[str, Any]) -> GLM:
        """One separable fold must not end a search, and scorers refuse infinite scores."""
        require_size("separation_l2", self.separation_l2)
        try:
            model = fit(X, y, **options)
            # No penalty reaches a further predictor, which is a constant here: no excess zeros, say.
            if not set(model.separated) - {f"{name}: {INTERCEPT}" for name in model.family.predictors[1:]}:
                return model
            cause = f"{listing(model.separated)} had no finite estimate"
        except SeparationError:
            cause = "The data are completely separated"
        warn(
            f"{cause}, so the model was refitted with l2={self.separation_l2:g} on standardised columns. "
            "Set l2= to choose the penalty yourself."
        )
        options.update(l2=self.separation_l2, standardize=True, penalty_factors=None)
        return fit(X, y, **options)

    def _split_coef(self) -> tuple[Any, np.ndarray]:
        """The intercept, and the slopes with the features along the last axis."""
        coef = self.model_.coef[: self.n_features_in_ + bool(self.fit_intercept)].copy()  # the first predictor's
        return (coef[0], coef[1:].T) if self.fit_intercept else (np.zeros(coef.shape[1:]), coef.T)

    def _training_data(self, X: Any, y: Any, **rules: Any) -> tuple[Any, np.ndarray]:
        values, names = _plain(X)
        response = y.to_numpy() if type(y) is pd.Series else y
        are_numbers = type(response) is np.ndarray and response.dtype.kind in "biuf" and np.isfinite(response).all()
        if values is None or not are_numbers or response.shape != values.shape[:1]:
            with _as_input_error():
                return validate_data(self, X, y, **_X_RULES, **rules)
        self.n_features_in_ = values.shape[1]
        if names:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return values, response

    def _model_and_rows(self, X: Any) -> tuple[GLM, Any]:
        """The model, taking columns by position, and X once its columns are known to be in that order."""
        if not hasattr(self, "model_"):
            check_is_fitted(self, "model_")
        model, (values, names) = self.model_, _plain(X)
        is_as_fitted = values is not None and values.shape[1] == self.n_features_in_
        if not is_as_fitted or names != list(getattr(self, "feature_names_in_", ())):
            with _as_input_error():
                values = validate_data(self, X, reset=False, **_X_RULES)
        if not isinstance(model.encoder, MatrixEncoder):
            model = replace(model, encoder=_by_position(model.encoder, self.n_features_in_))
        if model.null_space is None and model.limit is None:
            return model, values
        if count := model.count_undetermined(model.encode(values)):  # scorers refuse NaN
            warn(
                f"{count:,} of {values.shape[0]:,} rows cannot be estimated, so their predictions are arbitrary. "
                f"{self.model_.why_undetermined()} Set l2= to settle them."
            )
        return replace(model, null_space=None, limit=model.limit and model.limit._replace(drift=None)), values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class GLMRegressor(RegressorMixin, _Estimator):
    """A generalized linear model of a number. The options are those of `jaxglm.fit`, so nothing is penalised.

    After `fit`, `coef_` has one entry for each feature, `intercept_` is a number, and `model_` is the
    `jaxglm.GLM`, with its standard errors. `separation_l2` is as for `GLMClassifier`: counts are separated
    where a group has only zeros. In a family of several predictors, X serves the first and the others are constants.

    >>> GLMRegressor(family="poisson").fit([[0], [0], [1], [1]], [1, 3, 5, 7]).predict([[1]]).round(6).tolist()
    [6.0]
    """

    family: FamilyLike = "gaussian"
    power: float | None = None
    theta: float | None = None
    threshold: float | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.family == "multinomial":
            raise InputError("family='multinomial' predicts classes. Use GLMClassifier.")
        if self.family == "ordinal":
            raise InputError("family='ordinal' predicts the probability of each level, not a number. Use jaxglm.fit.")
        X, y = self._training_data(X, y, y_numeric=True)
        self._fit(X, y, weights=row_columns({"weights": sample_weight}, len(y)).get("weights"))
        intercept, self.coef_ = self._split_coef()
        self.intercept_ = float(intercept)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted mean of each row."""
        model, rows = self._model_and_rows(X)
        return model.predict(rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with suppress(InputError):  # options are only refused in `fit`
            tags.target_tags.positive_only = resolve(self.family, power=self.power).support is not REAL
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class GLMClassifier(ClassifierMixin, _Estimator):
    """A binomial model of two classes, or a multinomial one of more. The options are those of `jaxglm.fit`.

    Nothing is penalised unless the data are separated, completely or in part, so that no finite estimate exists.
    The model is then refitted with `l2=separation_l2` on standardised columns, and a warning says so.
    With `separation_l2=None` it behaves as `jaxglm.fit` does.

    After `fit`, `coef_` is (1, features) for two classes and (classes, features) for more, and `model_` is the
    `jaxglm.GLM`. `class_weight` is "balanced" or a weight for each label.

    >>> classifier = GLMClassifier().fit([[0], [0], [0], [0], [1], [1], [1], [1]], list("ynnnyyyn"))
    >>> classifier.predict([[1]]).tolist(), classifier.predict_proba([[1]]).round(6).tolist()
    (['y'], [[0.25, 0.75]])
    """

    firth: bool = False
    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._training_data(X, y)
        weights = row_columns({"weights": sample_weight}, len(y)).get("weights")
        with _as_input_error():
            labels, codes = factorise(y, "y")
            if y.dtype.kind not in "biu" or len(labels) > 20:  # a few whole numbers always pass
                check_classification_targets(y if len(labels) > 20 else labels)
            if self.class_weight is not None:
                factors = compute_class_weight(self.class_weight, classes=labels, y=y)[codes]
                if self.class_weight == "balanced" and weights is not None:  # scikit-learn 1.6 ignores the weights
                    totals = np.bincount(codes, weights)
                    factors = (totals.sum() / len(totals) / np.where(totals > 0, totals, np.inf))[codes]
                weights = factors if weights is None else factors * weights
        counted = np.bincount(codes, weights) > 0
        if counted.sum() < 2:
            raise InputError(f"y has only one class, {listing(labels[counted].tolist())}. Include rows of another.")
        # A row of a class that has no weight borrows another's number, and still counts for nothing.
        numbers = np.maximum(counted.cumsum() - 1, 0)[codes]
        self._fit(X, numbers, weights=weights, family="binomial" if counted.sum() == 2 else "multinomial")
        self.model_ = replace(self.model_, classes=labels[counted])
        intercept, slopes = self._split_coef()
        self.classes_, self.intercept_, self.coef_ = labels[counted], np.atleast_1d(intercept), np.atleast_2d(slopes)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The linear predictor. For two classes it is measured from even odds, which only moves the cloglog link's."""
        model, rows = self._model_and_rows(X)
        eta, predictor = model.linear_predictor(rows), model.family.predictor
        return eta if eta.ndim == 2 or predictor is None else eta - predictor(np.float64(0.5))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        scores = self.decision_function(X)
        return self.classes_.take(scores > 0 if scores.ndim == 1 else scores.argmax(axis=1))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Rows × classes, in the order of `classes_`."""
        model, rows = self._model_and_rows(X)
        is_logistic = model.family.link == "logit" and model.finite_coef.ndim == 1 and model.limit is None
        if is_logistic and isinstance(rows, np.ndarray) and len(rows) <= _FEW_ROWS:
            coef = model.finite_coef
            with np.errstate(all="ignore"):
                log_odds = rows.dot(coef[1:]) + coef[0] if model.intercept else rows.dot(coef)
            if np.isfinite(log_odds).all():  # or else the model names the cause
                return expit(np.multiply.outer(log_odds, (-1.0, 1.0)))
        return model.predict_proba(rows)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


def _by_position(encoder: Encoder, n_features: int) -> Encoder:
    """One that gives the same design from an array."""
    plain = MatrixEncoder(n_features)
    if not isinstance(encoder, LayoutEncoder):
        return plain
    renamed: dict[str | None, str] = dict(zip(encoder.inner.term_columns, plain.terms, strict=True))
    return LayoutEncoder(plain, {name: tuple(map(renamed.get, terms)) for name, terms in encoder.blocks.items()})


def _plain(X: Any) -> tuple[Any, list[str]]:
    """X's values and its columns' names, or None if it needs scikit-learn's checks, which outlast a small fit."""
    names = []
    if type(X) is pd.DataFrame and X.size <= 2**20:  # a large one may have sparse columns, which must stay sparse
        names = X.columns.tolist()
        if set(map(type, names)) == {str} and X.columns.is_unique:
            X = X.to_numpy()
    is_plain = type(X) is np.ndarray and X.dtype in _X_RULES["dtype"] and X.ndim == 2 and X.size > 0
    return X if is_plain else None, names


@contextmanager
def _as_input_error() -> Iterator[None]:
    """scikit-learn's own checks and wording, under this library's exception."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error
