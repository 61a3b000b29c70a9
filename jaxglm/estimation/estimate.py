"""Choose how a fit's coefficients are found."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from jaxglm.arrays import Array, times_weights
from jaxglm.design.base import gram
from jaxglm.design.moments import column_moments
from jaxglm.design.threads import single_threaded_blas
from jaxglm.design.vectors import summarised
from jaxglm.errors import InputError
from jaxglm.estimation.boundaries import best_optimum, optimum_or_limit
from jaxglm.estimation.bounds import within_face
from jaxglm.estimation.edges import optimum_within_domain
from jaxglm.estimation.optimum import Optimum, require_converged
from jaxglm.estimation.penalised import PenalisedSearch, base_fit, flat_penalty
from jaxglm.estimation.penalty_factors import column_penalty, shares_of, tie_breaking_tilt
from jaxglm.estimation.search import Search
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import unset_option
from jaxglm.linalg import diagonal_scale
from jaxglm.memory import require_memory
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import run
from jaxglm.solvers.proximal import LARGEST_HESSIAN
from jaxglm.solvers.steepest import steepest_provider

_WIDEST_START = 3000  # columns for which a least-squares start is worth its Gram matrix
_MOST_CLASSES = 300  # each row's Hessian has the square of this
_HESSIAN_COPIES = 6  # the matrix, the workers' partial sums, its factor and the inverse


@dataclass(frozen=True)
class Options:
    l1: float = 0.0
    l2: float = 0.0
    penalty_factors: np.ndarray | None = None
    standardize: bool = False
    firth: bool = False
    solver: str = "newton"
    start: np.ndarray | None = None  # flat, for the setup's objective
    max_steps: int = 200
    covariance: str | None = None
    bounds: np.ndarray | None = None  # (lower, upper) × columns
    groups: np.ndarray | None = None  # each column's, for `l1`
    l2_criterion: str = ""  # what chose `l2`, if the user did not

    @property
    def penalised(self) -> bool:
        return self.l1 > 0 or self.l2 > 0

    def spared_columns(self, setup: Setup) -> np.ndarray:
        """Those that no penalty holds back."""
        if not self.penalised:
            return np.ones(len(setup.shift), bool)
        spared = setup.intercepts
        if self.penalty_factors is not None:
            spared[int(setup.f.intercept) :] = self.penalty_factors == 0
        return spared if self.bounds is None else spared & np.isinf(self.bounds).all(axis=0)

    def is_proximal(self, setup: Setup) -> bool:
        """Whether the fit goes without the Hessian of all parameters."""
        needs_hessian = self.covariance or self.firth or self.solver != "newton" or setup.f.family.has_layout
        return self.l1 > 0 or self.bounds is not None or (self.l2 > 0 and not (setup.is_small or needs_hessian))


def estimate(setup: Setup, options: Options) -> Optimum:
    free = setup.free(options.penalised)
    if (options.start is not None or setup.f.offset is not None) and _is_exact_at_zero(setup.f):
        options = replace(options, start=np.zeros(len(free)))
    proximal = options.is_proximal(setup)
    if not proximal:
        _require_few_classes(setup)
        require_room_for_hessian(len(free))
    # Idle BLAS threads spin, and slow the workers down. Only a very large Hessian gains more from them.
    sizeable = len(setup.f.y) * len(free) > 2**17
    with single_threaded_blas() if sizeable and (proximal or len(free) < LARGEST_HESSIAN) else nullcontext():
        if options.penalised or proximal:
            return _penalised(setup, options, free, proximal)
        return _by_hessian(setup, setup.f, options, free)


def _penalised(setup: Setup, options: Options, free: np.ndarray, proximal: bool) -> Optimum:
    """With a penalty or bounds. The terms that those spare are fitted first, to settle their rank and separation."""
    shares, terms = shares_of(setup, options.penalty_factors, options.standardize), slice(int(setup.f.intercept), None)
    is_uniform = options.penalty_factors is None and not options.standardize
    ridge = options.l2 * setup.null.weight * (1.0 if is_uniform else shares.l2[terms])
    intercept_separates = setup.f.family.support.open_side is not None and setup.null.mean == 0
    aliased = None
    if intercept_separates or not shares.l1[terms].all():
        params, aliased = base_fit(setup, shares, default_start(setup), options.bounds)
        options = replace(options, start=params.ravel())  # a given one might not leave the aliased terms at zero
        by_column, is_spared = free.reshape(setup.shape), shares.l2 == 0  # a view
        by_column[is_spared] = setup.free(penalised=False).reshape(setup.shape)[is_spared]
        by_column[aliased] = False
    if not proximal:
        optimum = _by_hessian(setup, replace(setup.f, l2=ridge), options, free)
        return optimum if aliased is None else optimum._replace(aliased=aliased)

    held = np.zeros(setup.shape, bool) if options.penalised else ~setup.free(penalised=False).reshape(setup.shape)
    if aliased is not None:
        held[aliased] = True
    # Under bounds a second fit gives the errors and, if there is no penalty, settles aliasing and separation.
    refits = options.bounds is not None and bool(options.covariance or (setup.is_small and not options.penalised))
    penalty = flat_penalty(column_penalty(setup, options, shares), held)
    start = default_start(setup) if options.start is None else options.start
    may_recede, tilt = refits and not options.l2, tie_breaking_tilt(setup, penalty, start)
    search = PenalisedSearch(setup.shape, setup.shift, False, options.max_steps, penalty, may_recede, tilt)
    optimum = _find(setup, search, setup.f, start, free, may_sample=False)._replace(aliased=aliased)
    if options.bounds is None or not refits:
        return optimum

    def refit(f: Objective, start: np.ndarray, held: np.ndarray) -> Optimum:
        require_room_for_hessian(len(free))
        return _by_hessian(setup, replace(f, l2=ridge), replace(options, start=start), free & ~held)

    return within_face(setup, options.bounds, optimum, refit)


def _by_hessian(setup: Setup, f: Objective, options: Options, free: np.ndarray) -> Optimum:
    start = default_start(setup) if options.start is None else _from_first_class(options.start, free, setup)
    descending = options.solver == "gradient_descent"
    needs_information = bool(options.covariance) or descending or f.family.is_least_squares
    search = Search(setup.shape, setup.shift, needs_information, Options.max_steps if descending else options.max_steps)
    if options.firth:
        from jaxglm.estimation.firth import firth_optimum

        return firth_optimum(f, search, start)
    optimum = _find(setup, search, f, start, free, may_sample=options.start is None and not f.family.is_least_squares)
    return _descend(optimum, setup, start, options.max_steps) if descending else optimum


def _find(setup: Setup, search: Search, f: Objective, start: np.ndarray, free: np.ndarray, may_sample: bool) -> Optimum:
    if unset_option(f.family):
        from jaxglm.estimation.nuisance import joint_optimum

        return joint_optimum(f, search, start, free)
    if f.family.predictors and may_sample and not f.has_ridge:
        return best_optimum(setup, f, search, start, free)
    if f.family.predictors:
        return optimum_or_limit(setup, f, search, start, free, may_sample)
    return optimum_within_domain(f, search, start, free, may_sample)


def _is_exact_at_zero(f: Objective) -> bool:
    """Then neither the residuals nor the coefficients have a size, by which an approach to 0 could be seen to end."""
    if f.family.link != "identity" or f.family.name not in ("gaussian", "huber"):
        return False
    return not summarised(_has_residuals, f.y, f.offset, f.weights)


def _has_residuals(y: Array, offset: Array | None, weights: Array | None) -> Array:
    return times_weights(y if offset is None else y - offset, weights).any()


def _require_few_classes(setup: Setup) -> None:
    if (count := math.prod(setup.shape[1:])) > _MOST_CLASSES:
        raise InputError(
            f"The response has {count:,} classes, and a fit with a Hessian takes at most {_MOST_CLASSES}. Pass a "
            "penalty such as l2=0.001 and no covariance, which needs none, or merge rare classes."
        )


def require_room_for_hessian(n_parameters: int) -> None:
    remedy = (
        "Absorb a factor of many levels after a bar, as in 'y ~ x | firm'; use fewer columns; or pass a penalty "
        "such as l2=0.01 and no covariance, which needs no Hessian."
    )
    require_memory(_HESSIAN_COPIES * 8 * n_parameters**2, f"The Hessian of {n_parameters:,} parameters", remedy)


def default_start(setup: Setup) -> np.ndarray:
    """The null model or, without an intercept, the nearest thing to it."""
    f, start = setup.f, np.zeros(setup.shape)
    if f.intercept:
        start[0] = setup.null.intercept
    elif isinstance(f.design, Layout):
        start[setup.intercepts] = setup.null.intercept[f.design.owners[setup.intercepts]]
    elif f.family.is_builtin and not (f.family.canonical and f.family.curvature_bound) and len(start) < _WIDEST_START:
        # Zero may be far from the data, or outside the link's domain.
        products, sums = f.design.reduce(gram, None), column_moments(f.design, None)[0]
        if np.isfinite(products).all():
            scale = diagonal_scale(products)
            start = setup.null.intercept * np.linalg.lstsq(products / scale / scale[:, None], sums / scale)[0] / scale
    return start.ravel()


def _from_first_class(start: np.ndarray, free: np.ndarray, setup: Setup) -> np.ndarray:
    """The same predictions, with the parameters that are not free at zero."""
    return (start.reshape(len(setup.shift), -1) - (start * ~free).reshape(len(setup.shift), -1)[:, :1]).ravel()


def _descend(optimum: Optimum, setup: Setup, start: np.ndarray, max_steps: int) -> Optimum:
    """Solve again by gradient descent. Newton's run has settled rank and separation, which it cannot see."""
    if optimum.factor is None:
        raise InputError("Gradient descent needs a loss that curves at its minimum. Use solver='newton'.")
    provider = steepest_provider(optimum.f, setup.shape, optimum.free, optimum.factor)
    state = run(provider, provider(start * optimum.free, None), max_steps)
    require_converged(state, max_steps)
    return optimum._replace(params=state.at.params, steps=state.steps)
