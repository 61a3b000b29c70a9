"""Profile-likelihood intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.design.views import WithIntercept
from jaxglm.errors import ConvergenceError, InputError
from jaxglm.models.hypotheses import term_positions
from jaxglm.models.setup import Setup
from jaxglm.models.training import training_rows
from jaxglm.progress import progress
from jaxglm.solvers.economical import Economical, last
from jaxglm.solvers.iteration import iterate
from jaxglm.solvers.solution import Status

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_DOUBLINGS = 40


def profile_intervals(
    model: "GLM", X: Any, y: Any = None, *, terms: Sequence[str] | None = None, level: float = 0.95, **options: Any
) -> np.ndarray:
    """The values of each coefficient that a likelihood-ratio test would not reject: terms × (lower, upper).

    They beat Wald intervals in small samples, and give a separated term one finite end. Each end takes a few
    refits, so `terms` can choose some. Pass `(X, y)` and the row options as for `fit`, or only the data.
    """
    critical = model.critical_value(level)
    if model.firth or model.covariance_type != "classical":
        raise InputError("A profile needs a maximum-likelihood fit with classical errors. Use confidence_intervals.")
    training = training_rows(model, X, y, options)
    names = model.terms.tolist() if terms is None else [terms] if isinstance(terms, str) else terms
    chosen = np.arange(model.coef.size).reshape(model.coef.shape)[[i for n in names for i in term_positions(model, n)]]
    intervals = np.full((chosen.size, 2), np.nan)
    with np.errstate(all="ignore"), progress("Profiling", chosen.size) as advance:
        for interval, index in zip(intervals, chosen.ravel().tolist(), strict=True):
            if model.estimated.flat[index] or not np.isfinite(model.coef.flat[index]):
                profile = _profile(model, training.setup, index, training.loss.sum())
                interval[:] = [_end(model, profile, index, side, critical) for side in (-1, 1)]
            advance(1)
    return intervals.reshape(*chosen.shape, 2)


def _profile(model: "GLM", setup: Setup, index: int, least: float) -> Callable[[float], float]:
    """The root of the likelihood-ratio statistic, as a function of the value at which one coefficient is held."""
    if model.intercept and index < model.coef[0].size:  # on shifted columns the intercept means something else
        setup = replace(setup, f=replace(setup.f, design=WithIntercept(setup.problem.design)), shift=0 * setup.shift)
    free = (model.estimated | ~np.isfinite(model.coef)).ravel()
    free[index] = False
    provider = Economical(setup.f, setup.shape, free, needs_information=False)
    factor, best = model.require_inference(), model.finite_coef.ravel()
    # To first order the others follow this one along its covariances.
    path = factor @ factor[index] / (factor[index] @ factor[index]) if model.estimated.flat[index] else 0 * best
    path[index] = 1

    def profile(value: float) -> float:
        first = provider(setup.from_user(best + (value - best[index]) * path), None)
        state = last(iterate(provider, first, max_steps=200))
        if state.status == Status.NON_FINITE:  # outside the link's domain
            return 1e3
        # Separated terms never settle, but the loss does.
        if state.status != Status.CONVERGED and state.at.decrement > 1e-8 * (model.dispersion or 1):
            raise ConvergenceError(f"The fit with one coefficient held at {value:.6g} did not converge.")
        return math.sqrt(max(0, 2 * (state.at.value - state.at.decrement / 2 - least) / (model.dispersion or 1)))

    return profile


def _end(model: "GLM", profile: Callable[[float], float], index: int, side: int, critical: float) -> float:
    from scipy.optimize import brentq

    estimate, inside = model.coef.flat[index], model.finite_coef.flat[index]
    if np.isfinite(estimate):
        step = critical * np.asarray(model.std_errors).flat[index]
        if not step > 0:
            return estimate + step
    elif estimate != -side * math.inf:
        return side * math.inf
    else:
        # Come in from infinity, in steps that move the separated rows' predictors by about 1.
        assert model.limit is not None
        step = abs(model.limit.direction.flat[index]) or 1.0
        inside = next(
            (at for k in range(_DOUBLINGS) if profile(at := inside - side * step * 2**k) < critical), math.nan
        )
    for k in range(_DOUBLINGS):
        outside = inside + side * step * 2**k
        if profile(outside) > critical:
            return brentq(lambda value: profile(value) - critical, inside, outside, xtol=1e-8 * step)
        inside = outside
    return side * math.inf
