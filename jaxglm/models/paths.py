"""`fit_path`: fits at a sequence of penalties, and the choice among them by cross-validation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxglm.arrays import Array, times_weights
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import ConvergenceError, InputError, warn
from jaxglm.estimation.edges import with_barrier
from jaxglm.estimation.estimate import Options, default_start
from jaxglm.estimation.level_shifts import settle_levels
from jaxglm.estimation.optimum import require_converged
from jaxglm.estimation.penalised import base_fit, evaluate_start, flat_penalty, optimum_at
from jaxglm.estimation.penalty_factors import column_penalty, shares_of, tie_breaking_tilt
from jaxglm.estimation.setup import Setup
from jaxglm.families.builtin import reaches_edge
from jaxglm.families.lookup import FamilyLike, unset_option
from jaxglm.inputs.vectors import as_numbers
from jaxglm.models.assembly import assemble
from jaxglm.models.folds import Fold, are_labels, held_out_losses, make_folds
from jaxglm.models.glm import GLM
from jaxglm.models.prologue import prepared
from jaxglm.objectives.objective import Objective, total_weight
from jaxglm.penalties import Penalty
from jaxglm.plots.axes import Axes
from jaxglm.progress import progress
from jaxglm.solvers.continuation import Stretch, follow

_BARRIER = 1e-6  # of the mean response
# No ridge penalty zeroes a coefficient, so its grid starts where this share of lasso would.
_LEAST_L1_RATIO = 1e-3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenaltyPath:
    """Coefficients at falling penalties. Everything from `fold_losses` on is None without cross-validation."""

    terms: np.ndarray
    intercept: bool
    intercepts: np.ndarray  # which terms are one: several predictors have several
    classes: np.ndarray | None
    l1_ratio: float
    penalties: np.ndarray
    coefs: np.ndarray  # penalties × terms, and × classes for a multinomial model
    loss_name: str
    fold_losses: np.ndarray | None = None  # folds × penalties: the weighted mean over the held-out rows
    losses: np.ndarray | None = None  # their mean, with each fold weighted by its rows
    loss_errors: np.ndarray | None = None  # the standard error of that mean
    best_index: int | None = None
    one_se_index: int | None = None
    best: GLM | None = None  # the fit to all rows at the penalty of least loss
    one_se: GLM | None = None  # and at the largest penalty within one standard error of it

    @property
    def best_penalty(self) -> float | None:
        return None if self.best_index is None else float(self.penalties[self.best_index])

    @property
    def one_se_penalty(self) -> float | None:
        return None if self.one_se_index is None else float(self.penalties[self.one_se_index])

    @property
    def n_nonzero(self) -> np.ndarray:
        """How many terms beside the intercept are in the model at each penalty."""
        slopes = self.coefs[:, ~self.intercepts]
        return np.count_nonzero(slopes if slopes.ndim == 2 else slopes.any(axis=2), axis=1)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The coefficients against the penalty. A multinomial term shows as the norm of its coefficients."""
        from jaxglm.plots.paths import plot_coefficients

        used = np.flatnonzero(self.coefs.reshape(*self.coefs.shape[:2], -1).any(axis=(0, 2)))
        used = used[~self.intercepts[used]]
        slopes = self.coefs[:, used]
        values, name = (slopes, "coefficient") if slopes.ndim == 2 else (np.linalg.norm(slopes, axis=2), "norm")
        return plot_coefficients(self.penalties, values, self.terms[used], name, self._choices(), ax)

    def plot_validation(self, ax: Axes | None = None) -> Axes:
        """The held-out loss and its standard error against the penalty."""
        from jaxglm.plots.paths import plot_validation

        if self.losses is None or self.loss_errors is None:
            raise InputError("The path was not cross-validated. Fit it again with folds=5.")
        name = f"held-out mean {self.loss_name}"
        return plot_validation(self.penalties, self.losses, self.loss_errors, name, self._choices(), ax)

    def _choices(self) -> dict[str, int]:
        if self.best_index is None or self.one_se_index is None:
            return {}
        return {"best": self.best_index, "one standard error": self.one_se_index}

    def __repr__(self) -> str:
        first, last, counts = self.penalties[0], self.penalties[-1], self.n_nonzero
        lines = [f"{len(self.penalties)} penalties from {first:.4g} to {last:.4g}, l1_ratio = {self.l1_ratio:g}"]
        for name, index in self._choices().items():
            assert self.losses is not None and self.loss_errors is not None
            lines.append(
                f"{name}: penalty {self.penalties[index]:.4g}, {counts[index]:,} terms, "
                f"held-out {self.loss_name} {self.losses[index]:.4g} ± {self.loss_errors[index]:.2g}"
            )
        return "\n".join(lines)


def fit_path(
    X: Any,
    y: Any,
    *,
    family: FamilyLike,
    l1_ratio: float = 1.0,
    penalties: Any = 100,
    min_ratio: float | None = None,
    folds: Any = 5,
    groups: Any = None,
    seed: int = 0,
    penalty_factors: Any = None,
    penalty_groups: Any = None,
    bounds: Any = None,
    standardize: bool = False,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    intercept: bool = True,
    power: float | None = None,
    theta: float | None = None,
    threshold: float | None = None,
    features: Any = None,
    max_steps: int = 200,
    **mistyped: Any,
) -> PenaltyPath:
    """`fit` with l1 = λ·l1_ratio and l2 = λ·(1 − l1_ratio) for each penalty λ, and cross-validation to choose one.

    `penalties` is their values, or their number. They then fall geometrically from the smallest that zeroes
    every term to `min_ratio` times that: by default 1e-4, or 1e-2 with more columns than rows.

    `folds` is a number of random folds, which spread classes evenly and keep `groups` together; or each row's
    fold; or pairs of training and held-out row indices; or None. The other options are `fit`'s.

    >>> x = np.arange(12.0)
    >>> path = fit_path(x, 2 * x, family="gaussian", penalties=3, min_ratio=0.25, folds=None)
    >>> path.coefs[:, 1].round(6).tolist()
    [0.0, 1.0, 1.5]
    """
    if not (isinstance(l1_ratio, Real) and 0 <= l1_ratio <= 1):
        raise InputError(f"l1_ratio={l1_ratio!r} must be a number from 0 (ridge) to 1 (lasso).")
    if hasattr(folds, "get_n_splits"):
        raise InputError("folds= takes a splitter's pairs of rows, not the splitter. Pass folds=splitter.split(X, y).")
    if groups is not None and not isinstance(folds, Integral):
        raise InputError("groups= keeps rows together in random folds. Give it with a number, as in folds=5.")
    given, labels = {**locals(), "l1": l1_ratio, "l2": 1 - l1_ratio}, "folds" if are_labels(folds) else "groups"
    with prepared(fit_path, given, labels=labels) as (setup, options), single_threaded_blas():
        if option := unset_option(setup.f.family):
            raise InputError(
                f"family={family!r} needs {option}= here, so that all penalties are judged by the same loss. "
                "`fit` with one penalty estimates it."
            )
        made = [] if folds is None else make_folds(setup, folds, setup.labels, seed)
        start, unit = _opening(setup, options)
        strengths = _grid(setup, start, unit, l1_ratio, penalties, min_ratio)
        with progress("Penalty path", len(strengths) * (1 + len(made))) as advance:
            tilt = tie_breaking_tilt(setup, unit, start)
            stretches = list(_follow(setup, start, unit, strengths, options, advance, tilt))
            fold_losses = np.array([_held_out(setup, fold, strengths, options, advance) for fold in made])
        coefs = np.array([setup.to_user(params) for stretch in stretches for params in stretch.params])
        settle_levels(coefs, setup, options)
        path = PenaltyPath(
            terms=np.array(setup.problem.terms, object),
            intercept=setup.f.intercept,
            intercepts=setup.intercepts,
            classes=setup.classes,
            l1_ratio=float(l1_ratio),
            penalties=strengths,
            coefs=coefs,
            loss_name="loss" if setup.f.family.saturated is None else "deviance",
        )
        return _validated(path, setup, options, stretches, made, fold_losses) if made else path


def _opening(setup: Setup, options: Options) -> tuple[np.ndarray, Penalty]:
    """The coefficients at an infinite penalty, and the penalty at λ = 1."""
    shares = shares_of(setup, options.penalty_factors, options.standardize)
    if not shares.l1.any():
        raise InputError("The model has no terms beside the intercept, so there is nothing to penalise.")
    base = base_fit(setup, shares, (default_start(setup).reshape(setup.shape).T * setup.intercepts).T, options.bounds)
    held = np.zeros(setup.shape, bool)
    held[base.aliased] = True
    unit = flat_penalty(column_penalty(setup, options, shares), held)
    return unit.clip(base.params.ravel()).reshape(setup.shape), unit


def _grid(setup: Setup, start: np.ndarray, unit: Penalty, l1_ratio: float, asked: Any, min_ratio: Any) -> np.ndarray:
    at = evaluate_start(setup.f, start)
    if not isinstance(asked, Integral):
        given = np.sort(as_numbers(asked, "penalties").astype(np.float64).ravel())[::-1]
        if not (len(given) and (given > 0).all() and np.isfinite(given).all()) or min_ratio is not None:
            raise InputError("penalties= must be a count, or else positive finite values and no min_ratio=.")
        return given
    if min_ratio is None:
        min_ratio = 1e-4 if setup.null.n_rows > len(start) else 1e-2
        min_ratio *= 1 if l1_ratio > _LEAST_L1_RATIO else _LEAST_L1_RATIO
    if int(asked) < 1 or not (isinstance(min_ratio, Real) and 0 < float(min_ratio) < 1):
        raise InputError(f"penalties={asked} must be at least 1, and min_ratio={min_ratio!r} between 0 and 1.")
    if l1_ratio <= _LEAST_L1_RATIO:
        unit = replace(unit, l1=_LEAST_L1_RATIO * (unit.l1 + unit.l2), groups=None)
    eagerness = unit.eagerness(0 * at.params, at.gradient)
    largest = eagerness[eagerness < np.inf].max(initial=0)
    if not largest > 0:
        raise InputError("No term improves the fit at any penalty. Check that the response and the columns vary.")
    return largest * np.geomspace(1, float(min_ratio), int(asked))


def _follow(
    setup: Setup,
    start: np.ndarray,
    unit: Penalty,
    strengths: np.ndarray,
    options: Options,
    advance: Callable[[float], None],
    tilt: np.ndarray | None = None,
) -> Iterator[Stretch]:
    stretches: Iterable[Stretch] = follow(setup.f, start, unit, strengths, options.max_steps, tilt)
    if reaches_edge(setup.f.family):  # a path that jams on the edge of the link's domain is followed just inside it
        stretches = list(stretches)
        if stretches[-1].failure:
            inside = with_barrier(setup.f, _BARRIER * setup.null.mean)
            stretches = follow(inside, start, unit, strengths, options.max_steps, tilt)
    for stretch in stretches:
        if stretch.failure and setup.f.family.predictors and stretch.failure.receding >= 3:
            raise ConvergenceError(
                "An intercept goes to infinity, as it does without excess zeros, so there is no path. `fit` with one "
                "penalty says which. Use the simpler family that is its limit."
            )
        if stretch.failure:
            require_converged(stretch.failure, options.max_steps)
        advance(len(stretch.params))
        yield stretch


def _held_out(
    setup: Setup, fold: Fold, strengths: np.ndarray, options: Options, advance: Callable[[float], None]
) -> np.ndarray:
    """The mean loss at each penalty. Nothing in the fit, not even the columns' scales, sees the held-out rows."""
    training, judge = setup.reweighted(fold.training), setup.f.take_rows(fold.held_out)
    stretches = _follow(training, *_opening(training, options), strengths, options, advance)
    losses = np.concatenate([held_out_losses(training, judge, stretch.params) for stretch in stretches])
    if judge.family.saturated is not None:
        losses = 2 * (losses - judge.reduce(_least_loss))
    return losses / total_weight(judge)


def _least_loss(f: Objective) -> Array:
    assert f.family.saturated is not None
    return times_weights(f.family.saturated(f.y, *f.family.arguments), f.weights).sum()


def _validated(
    path: PenaltyPath, setup: Setup, options: Options, stretches: list[Stretch], folds: list[Fold], found: np.ndarray
) -> PenaltyPath:
    weights = setup.f.weights
    sizes = [len(fold.held_out) if weights is None else float(weights[fold.held_out].sum()) for fold in folds]
    losses = np.average(found, axis=0, weights=sizes)
    errors = np.sqrt(np.average((found - losses) ** 2, axis=0, weights=sizes) / (len(folds) - 1))
    best = int(np.argmin(losses))
    one_se = int(np.argmax(losses <= losses[best] + errors[best]))
    _warn_at_edge(path, best)
    steps = [count for stretch in stretches for count in stretch.steps]

    def model(index: int) -> GLM:
        strength = float(path.penalties[index])
        optimum = optimum_at(setup.f, setup.from_user(path.coefs[index].copy()), steps[index])
        return assemble(setup, optimum, replace(options, l1=strength * options.l1, l2=strength * options.l2))

    validation: dict[str, Any] = {"fold_losses": found, "losses": losses, "loss_errors": errors}
    return replace(path, best_index=best, one_se_index=one_se, best=model(best), one_se=model(one_se), **validation)


def _warn_at_edge(path: PenaltyPath, best: int) -> None:
    if len(path.penalties) == 1 or 0 < best < len(path.penalties) - 1:
        return
    if best:
        advice = "smallest, so a smaller one may do better. Lower min_ratio=, or give smaller penalties="
    else:
        advice = "largest, so the terms may predict nothing, or a larger one may do better. Check plot_validation()"
    warn(f"The best penalty, {path.penalties[best]:.4g}, is at the edge of the grid: it is the {advice}.")
