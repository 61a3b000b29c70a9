"""`naive_bayes`: model each column within each class, and apply Bayes' rule."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxglm.analysis import event_models
from jaxglm.analysis.event_models import Linear
from jaxglm.arrays import Array, matmul
from jaxglm.bayes import checked_priors, posterior
from jaxglm.classifiers.base import Classifier, description
from jaxglm.classifiers.class_statistics import Moments, class_moments, class_sums
from jaxglm.design.base import Design
from jaxglm.design.entries import dense, entries, is_sparse, picked, with_values
from jaxglm.design.sparse import Sparse
from jaxglm.design.vectors import summarised, tally
from jaxglm.errors import InputError, listing, unknown
from jaxglm.families.lookup import resolve
from jaxglm.features.categories import Category, categories_of
from jaxglm.features.mapping import FeatureEncoder
from jaxglm.features.presence import Presence
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.inputs.responses import MOST_CLASSES, Labels, labels_of
from jaxglm.models.glm import GLM
from jaxglm.options import refuse_mistyped, require_size

_DEFAULT_SMOOTHING = {"bernoulli": 1.0, "multinomial": 1.0, "gaussian": 1e-9, "pooled_gaussian": 1e-9}
# Expanding (x − μ)²/σ² loses as many digits as μ²/σ² has.
_MOST_CANCELLATION = 1e4


class _Quadratic(NamedTuple):
    """Each class's score, as a polynomial in x − centre, except in the columns where that would cancel."""

    centre: Array | None
    constant: Array
    linear: Array  # columns × classes
    square: Array
    sharp: Array  # the numbers of those columns
    sharp_moments: Moments


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianNaiveBayes(Classifier):
    """`means` and `variances` are classes × columns. The boundary is quadratic, so there is no `coef`."""

    priors: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    levels: Linear | None = None  # the evidence of categories, whose columns have mean 0 and variance 1 throughout

    def _probabilities(self, design: Design) -> Array:
        has_sparse_blocks = isinstance(getattr(design, "example", design), Sparse)
        quadratic = self._about_zero if has_sparse_blocks else self._about_means
        probabilities = design.map(_posterior, width=len(self.classes), quadratic=quadratic)
        if np.isnan(probabilities.sum()):
            require_finite(design, self.encoder.terms)
            row = np.isnan(probabilities[:, 0]).argmax()
            raise InputError(f"Row {row} is so far from every class that its distance overflows. Check its units.")
        return probabilities

    @cached_property
    def _about_zero(self) -> _Quadratic:
        """This keeps sparse rows sparse. Its sharp columns are far from 0 throughout a class, so hardly sparse."""
        return self._expanded(None)

    @cached_property
    def _about_means(self) -> _Quadratic:
        narrowest = self.variances.argmin(axis=0, keepdims=True)
        return self._expanded(np.take_along_axis(self.means, narrowest, axis=0)[0])

    @np.errstate(all="ignore")
    def _expanded(self, centre: np.ndarray | None) -> _Quadratic:
        means, variances = self.means if centre is None else self.means - centre, self.variances
        # A column that is alike in all classes says nothing, but its terms could drown the others' digits.
        informs = (np.ptp(means, axis=0) > 0) | (np.ptp(variances, axis=0) > 0)
        sharp = informs & (means**2 > _MOST_CANCELLATION * variances).any(axis=0)
        mild = informs & ~sharp
        at_centre = event_models.gaussian(np.zeros((1, mild.sum())), means[:, mild], variances[:, mild])[0]
        constant, linear = np.log(self.priors) + at_centre, mild * means / variances
        if self.levels is not None:  # their columns' centre is 0
            constant, linear = constant + self.levels.bias, linear + self.levels.slopes
        tables = linear.T.copy(), (mild / variances / -2).T.copy()
        return _Quadratic(
            centre, constant, *tables, sharp.nonzero()[0], Moments(self.means[:, sharp], variances[:, sharp])
        )

    def _title(self) -> str:
        return "gaussian Naive Bayes"


def _posterior(block: Design, *, quadratic: _Quadratic) -> Array:
    X = entries(block)
    if is_sparse(X):
        scores = X @ quadratic.linear + with_values(X, X.data**2) @ quadratic.square
    else:
        gaps = X - quadratic.centre
        scores = matmul(gaps, quadratic.linear)
        gaps *= gaps
        scores += matmul(gaps, quadratic.square)
    if len(quadratic.sharp):
        scores += event_models.gaussian(dense(X[:, quadratic.sharp]), *quadratic.sharp_moments)
    return posterior(scores + quadratic.constant)


def naive_bayes(
    X: Any,
    y: Any,
    *,
    event_model: str = "gaussian",
    weights: Any = None,
    smoothing: float | None = None,
    priors: Any = None,
    **mistyped: Any,
) -> GLM | GaussianNaiveBayes:
    """P(c | x) ∝ P(c) ∏ⱼ P(xⱼ | c), for `(X, y)` or `(formula, data)`.

    `event_model` says what a column is: "bernoulli", present (positive) or absent; "multinomial", a count;
    "gaussian", normal with a mean and a variance in each class; or "pooled_gaussian", with one variance for all
    classes. All but "gaussian" are linear and give a `GLM`, whose `coef` yields the log-odds exactly.
    A table's categorical column is one variable, with a probability for each level, under any of them.

    `smoothing` is added to every count (default 1). For the Gaussian models it is the least variance, as a share
    of the column's own (default 1e-9), and levels' counts get 1. `priors` are in the order of the classes, or a
    mapping from labels; by default they are the classes' shares of the weight.

    >>> model = naive_bayes([[3, 0], [0, 3]], ["ham", "spam"], event_model="multinomial")
    >>> np.exp(model.coef).round(4).tolist(), model.predict_proba([[0, 1]]).round(4).tolist()
    ([1.0, 0.25, 4.0], [[0.2, 0.8]])
    """
    refuse_mistyped(mistyped, naive_bayes)
    if event_model not in tuple(_DEFAULT_SMOOTHING):
        raise unknown("event model", event_model, _DEFAULT_SMOOTHING)
    smoothing = _DEFAULT_SMOOTHING[event_model] if smoothing is None else smoothing
    smoothing = require_size("smoothing", smoothing, zero=True)
    problem = intake(X, y, weights=weights)
    if problem.design.shape[1] == 0:
        raise InputError("The data have no columns to tell the classes apart by. Give at least one predictor.")
    labels = labels_of(problem, MOST_CLASSES)
    sizes = 1.0 * summarised(tally, labels.codes, problem.columns.get("weights"), length=len(labels.classes))
    priors = sizes / sizes.sum() if priors is None else _ordered_priors(priors, labels.classes)
    categories, plain = categories_of(problem.encoder), np.ones(problem.design.shape[1], bool)
    for category in categories:
        plain[category.columns] = False
    if event_model == "bernoulli":
        encoder = FeatureEncoder(problem.encoder, Presence(problem.design.shape[1]))
        problem = replace(problem, design=encoder.features.design(problem.design, encoder), encoder=encoder)
    with np.errstate(all="ignore"):
        if event_model in ("bernoulli", "multinomial"):
            counts = _counts(problem, labels)
            levels, counts = _of_levels(categories, counts, sizes, smoothing), counts.compress(plain, axis=1)
            if event_model == "bernoulli":
                own = event_models.bernoulli(counts, sizes, smoothing)
            else:
                own = event_models.multinomial(counts, smoothing)
        else:
            moments = class_moments(problem.design, labels.codes, problem.columns.get("weights"), sizes)
            levels = _of_levels(categories, moments.means * sizes[:, None], sizes, 1.0)
            moments = Moments(moments.means * plain, moments.variances * plain)
            means, variances = _floored(moments, problem, labels, sizes, smoothing, pooled=event_model != "gaussian")
            if event_model == "gaussian":
                fields, evidence = description(problem, labels.classes), levels if categories else None
                return GaussianNaiveBayes(**fields, priors=priors, means=means, variances=variances, levels=evidence)
            own = event_models.pooled_gaussian(means[:, plain], variances[0, plain])
    levels.slopes[:, plain] = own.slopes
    return _as_glm(Linear(levels.bias + own.bias, levels.slopes), priors, problem, labels)


def _of_levels(categories: list[Category], counts: np.ndarray, sizes: np.ndarray, smoothing: float) -> Linear:
    """A category's indicators are one variable, not independent ones. Other columns get a slope of 0."""
    bias, slopes = np.zeros(len(sizes)), np.zeros(counts.shape)
    for columns, baseline in categories:
        if baseline is None:
            part = event_models.multinomial(counts[:, columns], smoothing)
        else:
            part = event_models.categorical(counts[:, columns], sizes, smoothing)
        bias, slopes[:, columns] = bias + part.bias, part.slopes
    return Linear(bias, slopes)


def _counts(problem: Problem, labels: Labels) -> np.ndarray:
    design, n_classes, weights = problem.design, len(labels.classes), problem.columns.get("weights")
    counts, any_negative = design.reduce(class_sums, labels.codes, weights, n_classes=n_classes)
    _require_finite(counts, problem)
    if any_negative:
        row = np.asarray(design.map(lambda block: dense(entries(block).min(axis=1)).ravel() < 0)).argmax()
        values = dense(picked(design, np.array([row])))[0]
        raise InputError(
            f"event_model='multinomial' takes counts, but X is {values.min():g} at row {row}, column "
            f"{values.argmin()} ({problem.encoder.terms[values.argmin()]}). For measurements, use 'gaussian'."
        )
    return counts


def _floored(
    moments: Moments, problem: Problem, labels: Labels, sizes: np.ndarray, smoothing: float, pooled: bool
) -> Moments:
    means, variances = moments
    shares, gaps = sizes / sizes.sum(), means - means[0]
    within = shares @ variances
    overall = within + shares @ (gaps - shares @ gaps) ** 2
    _require_finite(overall, problem)
    # The floor is in each column's own units. In a constant column any variance gives the same posterior.
    variances = np.maximum(within[None] if pooled else variances, np.where(overall > 0, smoothing * overall, 1))
    _require_smoothed(variances > 0, problem, labels, "is constant")
    return Moments(means, variances)


def _require_finite(statistics: np.ndarray, problem: Problem) -> None:
    if not np.isfinite(statistics).all():
        require_finite(problem.design, problem.encoder.terms)
        raise InputError("The values in X are so large that their sums overflow. Divide them by a constant.")


def _require_smoothed(valid: np.ndarray, problem: Problem, labels: Labels, fault: str) -> None:
    if not valid.all():
        code, column = np.argwhere(~valid)[0]
        raise InputError(
            f"Column {problem.encoder.terms[column]!r} {fault} in class {labels.classes.tolist()[code]!r}, so "
            "without smoothing its evidence is infinite. Make smoothing= positive, or leave it at its default."
        )


def _ordered_priors(priors: Any, classes: np.ndarray) -> np.ndarray:
    if isinstance(priors, Mapping) or hasattr(priors, "to_dict"):  # a pandas series is read by its labels
        priors, labels = dict(priors), classes.tolist()
        if set(priors) != set(labels):
            raise InputError(f"priors has the labels {listing(list(priors))}, but needs exactly {listing(labels)}.")
        priors = [priors[label] for label in labels]
    return checked_priors(priors, len(classes))


def _as_glm(linear: Linear, priors: np.ndarray, problem: Problem, labels: Labels) -> GLM:
    _require_smoothed(np.isfinite(linear.slopes), problem, labels, "is never seen, or never missing,")
    scores = np.vstack([linear.bias + np.log(priors), linear.slopes.T])
    log_odds = np.subtract(scores, scores[:, :1], order="C")
    binary = len(priors) == 2
    return GLM(
        **description(problem, labels.classes),
        family=resolve("binomial" if binary else "multinomial"),
        intercept=True,
        method="Naive Bayes",
        finite_coef=log_odds[:, 1].copy() if binary else log_odds,
    )
