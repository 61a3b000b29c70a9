"""`fit`: from the user's data to a fitted model."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from jaxglm.errors import InputError, unknown
from jaxglm.estimation.estimate import estimate
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import FamilyLike
from jaxglm.inference import covariance as covariances
from jaxglm.inputs.vectors import as_numbers
from jaxglm.models.assembly import assemble
from jaxglm.models.glm import GLM
from jaxglm.models.prologue import prepared

_MAX_STEPS = {"newton": 200, "gradient_descent": 20_000}


def fit(
    X: Any,
    y: Any,
    *,
    family: FamilyLike,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    l1: float = 0.0,
    l2: float | Literal["auto"] = 0.0,
    penalty_factors: Any = None,
    penalty_groups: Any = None,
    bounds: Any = None,
    standardize: bool = False,
    intercept: bool = True,
    power: float | None = None,
    theta: float | None = None,
    threshold: float | None = None,
    firth: bool = False,
    features: Any = None,
    solver: str = "newton",
    start: Any = None,
    max_steps: int | None = None,
    covariance: str | None = "auto",
    cluster: Any = None,
    **mistyped: Any,
) -> GLM:
    """Minimise the weighted mean loss + l1·‖w‖₁ + l2/2·‖w‖² in float64, for `(X, y)` or `(formula, data)`.

    `family` is a name, a function `loss(eta, y)` or a `Family`. `power`, `theta` and `threshold` belong to
    the Tweedie, negative binomial and Huber families; the last two are estimated unless given. `exposure`
    adds its logarithm to the offset. With `trials`, a binomial y counts successes. `start` has the layout of
    `coef`. `covariance` is "classical", "HC0" to "HC3" or None; "auto" clusters if `cluster` is given, gives
    none for a penalised fit and HC0 for a loss that is no likelihood, and is otherwise classical.

    A family of several predictors also takes a dict of formulas, as in {"mean": "y ~ a", "zero": "~ b"}.
    Factors after a bar, as in "y ~ x | firm + year", are absorbed: fitted, but not among the terms.

    The intercept is never penalised. `penalty_factors` multiplies both penalties for each other term: one
    number for each, or a dict from some terms' names. `standardize` penalises each coefficient times its
    column's standard deviation; `coef` stays in the given units. With `penalty_groups`, "terms" or a label for
    each coefficient, `l1` is a group lasso. `l2="auto"` minimises the leave-one-out loss. `bounds` is
    (lower, upper) for all but the intercept, or a dict from some terms' names.

    >>> model = fit([0, 0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 0, 1, 1, 1, 0], family="binomial")
    >>> model.coef.round(4).tolist(), model.predict([0, 1]).round(4).tolist()
    ([-1.0986, 2.1972], [0.25, 0.75])
    """
    if solver not in _MAX_STEPS:
        raise unknown("solver", solver, _MAX_STEPS)
    if l1 and (solver != "newton" or cluster is not None or covariance not in ("auto", None)):
        raise InputError(
            "l1= makes a kink at zero, so it does not go with solver=, cluster= or covariance=. "
            "Leave those out; `bootstrap` shows how the coefficients vary."
        )
    if firth and solver != "newton":
        raise InputError(f"firth=True has its own iteration, so it does not go with solver={solver!r}. Leave that out.")
    if bounds is not None and (firth or solver != "newton"):
        raise InputError("bounds= does not go with firth= or solver=. Leave those out.")
    if tunes := isinstance(l2, str):
        if l2 != "auto" or l1 or firth:
            raise InputError(f"l2={l2!r} must be a number, or 'auto' without l1= and firth=. fit_path chooses a lasso.")
        l2 = 1.0  # until it is chosen
    max_steps = _MAX_STEPS[solver] if max_steps is None else max_steps
    with prepared(fit, locals(), absorbs=solver == "newton" and start is None) as (setup, options):
        kind = _covariance_kind(covariance, setup, options.penalised)
        start = None if start is None else _checked_start(start, setup)
        options = replace(options, solver=solver, start=start, covariance=kind)
        if getattr(setup.problem.encoder, "absorbed", None):
            from jaxglm.models.absorbing import absorbed_model

            return absorbed_model(setup, options)
        if tunes:
            from jaxglm.models.ridge_choice import best_ridge_fit

            return assemble(setup, *best_ridge_fit(setup, options))
        return assemble(setup, estimate(setup, options), options)


def _checked_start(start: Any, setup: Setup) -> np.ndarray:
    values = as_numbers(start, "start").astype(np.float64)
    if values.shape != setup.shape or not np.isfinite(values).all():
        first = ", the intercept first" if setup.f.intercept else ""
        raise InputError(f"start must be finite and of shape {setup.shape}{first}, but has shape {values.shape}.")
    return setup.from_user(values.ravel())


def _covariance_kind(asked: str | None, setup: Setup, penalised: bool) -> str | None:
    clustered = "cluster" in setup.problem.columns
    if asked is not None and asked not in covariances.KINDS:
        raise unknown("covariance", asked, covariances.KINDS)
    if clustered != (asked == "cluster") and asked != "auto":
        raise InputError(f"covariance={asked!r} does not go with cluster=. Give cluster=, and leave covariance out.")
    if asked == "classical" and setup.f.family.mean is None:
        raise InputError(
            "Classical standard errors need a likelihood, and this loss has no mean. Use covariance='HC0', "
            "or jaxglm.Family(loss, mean=...) if it is one."
        )
    if asked != "auto":
        return asked
    if clustered:
        return "cluster"
    return None if penalised else "HC0" if setup.f.family.mean is None else "classical"
