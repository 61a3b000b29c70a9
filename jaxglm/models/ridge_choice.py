"""`l2="auto"`: the ridge penalty with the least leave-one-out loss, or else with the least loss over folds."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicHermiteSpline, CubicSpline

from jaxglm.arrays import namespace
from jaxglm.design.base import as_array
from jaxglm.design.dense import Dense
from jaxglm.design.moments import column_moments
from jaxglm.design.threads import single_threaded_blas
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError, warn
from jaxglm.estimation.estimate import Options, estimate
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalised import optimum_at
from jaxglm.estimation.penalty_factors import column_penalty, shares_of
from jaxglm.estimation.setup import Setup
from jaxglm.inference.kernel_ridge import MARGIN, MOST_ROWS, best_kernel_ridge
from jaxglm.inference.leave_one_out import RidgeFit
from jaxglm.inputs.responses import factorise
from jaxglm.models.folds import held_out_losses, make_folds
from jaxglm.solvers.proximal import LARGEST_HESSIAN

_FOLDS = 5
_MOST_CONDENSED = 2**24  # entries of X, which that copies
_FORECAST_POINTS, _MOST_FITS = 24, 20
_NEAR = 0.15  # in log l2: over such a distance a forecast is as good as a fit
_NOTHING_LEFT = "l2='auto' finds that the terms predict nothing, so their coefficients are all but 0."


class _Visit(NamedTuple):
    place: float  # log l2
    loss: float
    slope: float
    forecast: np.ndarray
    params: np.ndarray


def best_ridge_fit(setup: Setup, options: Options) -> tuple[Optimum, Options]:
    """The fit, and the options with `l2` chosen."""
    f, (n, p) = setup.f, setup.problem.design.shape
    is_wide = n <= MOST_ROWS and (n < p or not setup.is_small)
    is_plain = options.bounds is None and "cluster" not in setup.problem.columns
    choice = None
    if f.family.is_least_squares and is_wide and is_plain:
        choice = best_kernel_ridge(f, shares_of(setup, options.penalty_factors, options.standardize).l2)
    if choice is None:
        options = _with_best_ridge(setup, options)
        return estimate(setup, options), options
    if choice.leaves_nothing:
        warn(_NOTHING_LEFT)
    options = replace(options, l2=choice.ridge / setup.null.weight, start=choice.params, l2_criterion="leave-one-out")
    is_finished = choice.is_accurate and options.covariance is None and options.solver == "newton"
    return optimum_at(f, choice.params, steps=1) if is_finished else estimate(setup, options), options


def _with_best_ridge(setup: Setup, options: Options) -> Options:
    """The options with `l2` chosen, and a start near its fit."""
    options = replace(options, l2=_first_guess(setup, options))
    plain = replace(options, covariance=None, solver="newton")
    small, small_options = _condensed(setup, plain)
    if "cluster" in setup.problem.columns:
        cause = "the rows of a cluster are not independent"
    elif options.bounds is not None:
        cause = "leaving a row out can move a coefficient off its bound"
    elif not small.is_small:
        cause = f"{math.prod(setup.shape):,} coefficients of so many rows are too many for their Hessian"
    else:
        with single_threaded_blas():
            if found := _by_leaving_out(small, small_options):
                start = found[1] if small is setup else None
                return replace(options, l2=found[0], start=start, l2_criterion="leave-one-out")
        cause = "one Newton step does not show what leaving a row out does here"
    l2 = _by_folds(setup, plain)
    warn(f"l2='auto' chose {l2:.3g} by folds, and not by leave-one-out, because {cause}.")
    return replace(options, l2=l2, l2_criterion="folds")


def _first_guess(setup: Setup, options: Options) -> float:
    """The ridge of a prior under which the predictor has a variance of about 1."""
    sums, squares = (total / setup.null.weight for total in column_moments(setup.f.design, setup.f.weights))
    shares = shares_of(setup, options.penalty_factors, options.standardize).l2
    if not shares.any():
        raise InputError("The model has no terms beside the intercept, so l2='auto' has nothing to penalise.")
    variances = (abs(squares - setup.f.intercept * sums**2) / shares)[shares > 0]
    # A ridge that suits one column in far larger units would hide all the others from the search.
    total = variances.clip(max=1e6 * np.median(variances[variances > 0]) if (variances > 0).any() else 0).sum()
    return float(total if 0 < total < np.inf else 1) / setup.null.n_rows


def _condensed(setup: Setup, options: Options) -> tuple[Setup, Options]:
    """n rows span only n directions, and a ridge stays within them. So n columns give the same predictors as many."""
    (n, p), intercept = setup.problem.design.shape, setup.f.intercept
    shares = shares_of(setup, options.penalty_factors, options.standardize).l2[intercept:]
    if not (n < min(p, LARGEST_HESSIAN) and n * p <= _MOST_CONDENSED and shares.all()) or setup.f.family.has_layout:
        return setup, options
    x = setup.f.design.map(as_array)[:, intercept:] / np.sqrt(shares)
    columns = Dense(namespace(x).linalg.qr((x - intercept * x.mean(axis=0)).T, mode="r").T)
    f = replace(setup.f, design=WithIntercept(columns) if intercept else columns)
    small = Setup(replace(setup.problem, design=columns), f, np.zeros(n + intercept), setup.classes)
    return small, replace(options, penalty_factors=None, standardize=False, start=None)


def _by_leaving_out(setup: Setup, options: Options) -> tuple[float, np.ndarray] | None:
    """The ridge and nearby parameters, or None if the approximation fails.

    Each fit forecasts the loss over the whole range, so a lower minimum elsewhere is seen. The next fit is where the
    best one's forecast is least, once that agrees with every loss and derivative that is known.
    """
    visits: list[_Visit] = []
    grid, place = np.empty(0), math.log(options.l2)
    for _ in range(_MOST_FITS):
        options = replace(options, l2=math.exp(place))
        optimum = estimate(setup, options)
        if not visits:  # a family's own parameter is held at its first estimate, so that the losses compare
            setup = replace(setup, f=replace(setup.f, family=optimum.f.family))
        if (fit := _ridge_fit(setup, options, optimum)) is None:
            return None
        grid = grid if visits else place + _range(fit.shares)
        visits.append(_Visit(place, *fit.outlook(setup.f, np.exp(grid - place)), optimum.params))
        if not np.isfinite(visits[-1].loss + visits[-1].slope):
            return None
        if setup.f.family.is_least_squares:
            nearest = visits[0]
            place = _least_exact(setup, fit, grid, nearest)
            break
        place = _least_forecast(grid, visits)
        nearest = min(visits, key=lambda visit: abs(visit.place - place))
        options = replace(options, start=nearest.params)
        if abs(place - nearest.place) < _NEAR:
            break
    # Where the classes are separated, one step can understate what a row costs, and ever more as the ridge falls.
    if place == grid[0] and setup.f.family.support.open_side is not None and fit and fit.shares.max() > 0.01:
        return None
    if place == grid[-1]:
        warn(_NOTHING_LEFT)
    return math.exp(place), nearest.params


def _ridge_fit(setup: Setup, options: Options, optimum: Optimum) -> RidgeFit | None:
    """None if its Hessian is not positive definite."""
    w = optimum.params.reshape(setup.shape)
    ridge, free = column_penalty(setup, options).on(w).l2, np.ones(setup.shape, bool)
    if w.ndim > 1:
        free[ridge.reshape(w.shape)[:, 0] == 0, 0] = False
    if optimum.aliased is not None:
        free[optimum.aliased] = False
    try:
        return RidgeFit.of(setup.f, w, ridge, free.ravel())
    except np.linalg.LinAlgError:
        return None


def _range(shares: np.ndarray) -> np.ndarray:
    """The logarithms of factors on the ridge that reach from no effect to nothing left."""
    curvatures = 1 / shares[(shares > 1e-13) & (shares < 1 - 1e-11)] - 1  # the data's, as multiples of the ridge
    low, high = curvatures.min(initial=1), curvatures.max(initial=1)
    return np.linspace(math.log(low / MARGIN), math.log(high * MARGIN), _FORECAST_POINTS)


def _least_forecast(grid: np.ndarray, visits: list[_Visit]) -> float:
    best = min(visits, key=lambda visit: visit.loss)
    # A spline would swing wildly beside a value that is far too high to matter.
    ceiling = best.loss + abs(best.loss) + 10 * (best.loss - np.nanmin([best.loss, *best.forecast]))
    forecast = CubicSpline(grid, np.fmin(best.forecast, ceiling))
    places, losses, slopes = np.array(sorted(visit[:3] for visit in visits)).T
    errors, tilts = losses - forecast(places), slopes - forecast(places, 1)
    fine = np.linspace(grid[0], grid[-1], 4000)
    inside = fine.clip(places[0], places[-1])
    between = CubicHermiteSpline(places, errors, tilts)(inside) if len(visits) > 1 else 0
    beyond = np.interp(fine, places, tilts) * np.tanh(fine - inside)
    return float(fine[np.argmin(forecast(fine) + between + beyond)])


def _least_exact(setup: Setup, fit: RidgeFit, grid: np.ndarray, visit: _Visit) -> float:
    """The forecasts of least squares are exact. So look ever closer beside the least, without another fit."""
    forecast = visit.forecast
    if grid[1] - grid[0] > 1.2:  # a dip could lie between two points
        grid = np.linspace(grid[0], grid[-1], 2 * _FORECAST_POINTS)
        forecast = fit.outlook(setup.f, np.exp(grid - visit.place))[2]
    best = int(np.nanargmin(forecast))
    while grid[1] - grid[0] > _NEAR / 3:
        grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 2 * _FORECAST_POINTS)
        best = int(np.nanargmin(fit.outlook(setup.f, np.exp(grid - visit.place))[2]))
    return float(grid[best])


def _by_folds(setup: Setup, options: Options) -> float:
    """Go down from a ridge that leaves nothing, until the held-out loss has stopped falling."""
    groups = setup.problem.columns.get("cluster")
    groups = groups if groups is None or groups.ndim == 1 else min(groups.T, key=lambda codes: codes.max())
    available = setup.null.n_rows if groups is None else len(factorise(groups, "cluster").classes)
    folds = make_folds(setup, min(_FOLDS, available), groups, seed=0)
    first = estimate(setup, replace(options, l2=options.l2 * setup.null.n_rows))
    setup = replace(setup, f=replace(setup.f, family=first.f.family))
    curvature = setup.f.derivatives(first.params.reshape(setup.shape), None).sizes.curvature / setup.null.weight
    grid = options.l2 * setup.null.n_rows * (curvature or 1) * np.logspace(2, -12, 29)
    trainings, starts, losses = [setup.reweighted(fold.training) for fold in folds], [first.params] * len(folds), []
    for l2 in grid:
        total = 0.0
        for index, (fold, training) in enumerate(zip(folds, trainings, strict=True)):
            starts[index] = estimate(training, replace(options, l2=l2, start=starts[index])).params
            total += held_out_losses(
                training, setup.f.take_rows(fold.held_out), starts[index].reshape(1, *setup.shape)
            )[0]
        losses.append(total)
        gained = losses[0] - min(losses)
        has_levelled = len(losses) > 4 and np.ptp(losses[-4:]) < 1e-3 * gained
        if has_levelled or (len(losses) - np.argmin(losses) > 2 and losses[-1] - min(losses) > 0.01 * gained > 0):
            break
    best = int(np.argmin(losses))
    if not (0 < best < len(losses) - 1 and np.isfinite(losses[best + 1] + losses[best - 1])):
        return float(grid[best])
    before, least, after = losses[best - 1 : best + 2]
    return float(grid[best] * (grid[1] / grid[0]) ** ((before - after) / (2 * (before + after - 2 * least))))
