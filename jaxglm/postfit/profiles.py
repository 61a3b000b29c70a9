"""Profile-likelihood intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import dot
from jaxglm.design.views import WithIntercept
from jaxglm.errors import ConvergenceError, InputError
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.search import Search
from jaxglm.estimation.setup import Setup
from jaxglm.inference.separation import Cells
from jaxglm.inputs.term_lookup import term_positions
from jaxglm.objectives.layout import with_offset
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.predictions import linear
from jaxglm.postfit.reading import Observed, training_rows
from jaxglm.progress import progress

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_DOUBLINGS, _HALVINGS = 40, 12
_SETTLED = 3.0  # a margin at which a row costs little, but still curves


def profile_intervals(
    model: "GLM", X: Any, y: Any = None, *, terms: Sequence[str] | None = None, level: float = 0.95, **options: Any
) -> np.ndarray:
    """The values of each coefficient that a likelihood-ratio test would not reject: terms × (lower, upper).

    They beat Wald intervals in small samples, and give a separated term one finite end. Each end takes a few
    refits, so `terms` can choose some. Pass `(X, y)` and the row options as for `fit`, or only the data.
    """
    refuse_absorbed(model, "A profile", "Use confidence_intervals")
    critical = model.critical_value(level)
    if model.firth or model.covariance_type != "classical" or model.on_bound is not None:
        raise InputError(
            "A profile needs a maximum-likelihood fit with classical errors and no bounds. Use confidence_intervals."
        )
    if model.limit is not None and model.family.predictors:
        raise InputError("A profile does not start from a fit on the boundary. Use confidence_intervals or bootstrap.")
    training = training_rows(model, X, y, options)
    names = model.terms.tolist() if terms is None else [terms] if isinstance(terms, str) else terms
    positions = [position for name in names for position in term_positions(model.encoder, model.intercept, name)]
    chosen = np.arange(model.coef.size).reshape(model.coef.shape)[positions]
    intervals = np.full((chosen.size, 2), np.nan)
    with jax.enable_x64(True), np.errstate(all="ignore"), progress("Profiling", chosen.size) as advance:
        for interval, index in zip(intervals, chosen.ravel().tolist(), strict=True):
            if not model.is_held.flat[index]:
                interval[:] = [_end(model, training, index, side, critical) for side in (-1, 1)]
            advance(1)
    return intervals.reshape(*chosen.shape, 2)


def _end(model: "GLM", training: Observed, index: int, side: int, critical: float) -> float:
    """Stride from within the interval until the profile passes the critical value, and then find where it does."""
    from scipy.optimize import brentq

    estimate, setup, best = model.coef.flat[index], training.setup, model.finite_coef.ravel()
    if math.isfinite(estimate):
        factor = model.require_inference().factor
        error = float(np.linalg.norm(factor[index]))
        if not error > 0:  # the fit is exact, or has no errors
            return estimate if error == 0 else math.nan
        move = critical * factor @ factor[index] / error  # to the end of Wald's interval
        if model.limit is not None:  # holding a finite coefficient leaves the separated rows as they are
            cells, separated = _separated(model, training)
            setup = replace(setup, f=cells.without(separated))
    elif model.limit is not None and estimate == -side * math.inf:
        # Come in from where every separated row is fitted well, in steps that move their predictors by about 1.
        (cells, separated), move = _separated(model, training), model.limit.direction.ravel()
        margins, rates = (cells.margins(setup.from_user(w)) for w in (best, move))
        best = best + move * float(namespace(rates).where(separated, (_SETTLED - margins) / rates, -np.inf).max())
    else:
        return side * math.inf

    step, inside = abs(move[index]), best[index]
    profile = _profile(model, setup, index, training.loss, best, move / move[index], critical)
    if math.isinf(estimate):
        further = (inside - side * step * (2**k - 1) for k in range(_DOUBLINGS))
        inside = next((value for value in further if profile(value) < critical), math.nan)
        if math.isnan(inside):
            return inside
    for k in range(_DOUBLINGS):
        outside = inside + side * step * 2**k
        if profile(outside) > critical:
            return brentq(lambda value: profile(value) - critical, inside, outside, xtol=1e-8 * step)
        inside = outside
    return side * math.inf


def _separated(model: "GLM", training: Observed) -> tuple[Cells, Array]:
    cells = Cells(training.setup.f, training.setup.shape)
    eta = training.f.design.map(linear, None, predictor=model.predictor)
    return cells, cells.counted & (abs(eta) == np.inf).reshape(len(eta), -1)


def _profile(
    model: "GLM", setup: Setup, index: int, least: float, best: np.ndarray, path: np.ndarray, critical: float
) -> Callable[[float], float]:
    """The root of the likelihood-ratio statistic, as a function of the value at which one coefficient is held.

    To first order the others follow it from `best` along `path`. Beyond `critical` the result may be too low.
    """
    if model.intercept and index < model.coef[0].size:  # on shifted columns the intercept means something else
        setup = replace(setup, f=replace(setup.f, design=WithIntercept(setup.problem.design)), shift=0 * setup.shift)
    f, held = setup.f, np.arange(len(best)) == index
    free = ~model.is_held.ravel() & ~held
    column = f.design.map(dot, w=1.0 * held.reshape(setup.shape))
    search, solved = Search(setup.shape, setup.shift, False, Options.max_steps), {best[index]: setup.from_user(best)}
    path = setup.from_user(path)

    @cache
    def profile(value: float, halvings: int = _HALVINGS) -> float:
        nearest = min(solved, key=lambda known: abs(known - value))
        offset = with_offset(f.design, value * column, f.offset)
        start = (solved[nearest] + (value - nearest) * path) * free
        try:
            optimum = search.find(replace(f, offset=offset), start, free, may_sample=False)
        except ConvergenceError as error:
            if halvings:  # too long a stride can overflow, or leave the link's domain
                halfway = profile((nearest + value) / 2, halvings - 1)
                return halfway if halfway > critical else profile(value, halvings - 1)
            raise ConvergenceError(
                f"The fit with {model.terms[index // model.coef[0].size]!r} held at {value:.6g} did not converge. "
                "Choose other terms=, or use confidence_intervals."
            ) from error
        if optimum.separation is None or np.isfinite(model.coef.flat[index]):
            solved[value] = optimum.params
        return math.sqrt(max(0, 2 * (optimum.loss - least) / (model.dispersion or 1)))

    return profile
