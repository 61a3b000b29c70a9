"""Choose how a fit's coefficients are found."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError
from jaxglm.families.lookup import parameter_option
from jaxglm.linalg import diagonal_scale
from jaxglm.models.optimum import Optimum, Search, require_converged
from jaxglm.models.setup import Setup
from jaxglm.solvers.economical import last
from jaxglm.solvers.iteration import iterate
from jaxglm.solvers.steepest import steepest_provider

_HESSIAN_COPIES = 6  # the matrix, the workers' partial sums, its factor and the inverse


@dataclass(frozen=True)
class Options:
    l2: float = 0.0
    firth: bool = False
    solver: str = "newton"
    start: np.ndarray | None = None  # flat, for the setup's objective
    max_steps: int = 200
    covariance: str | None = None

    @property
    def penalised(self) -> bool:
        return self.l2 > 0


def estimate(setup: Setup, options: Options) -> Optimum:
    require_room_for_hessian(math.prod(setup.shape))
    f = replace(setup.f, l2=options.l2 * setup.null.weight) if options.l2 else setup.f
    free = setup.free(options.penalised)
    start = _default_start(setup) if options.start is None else _from_first_class(options.start, free, setup)
    descending = options.solver == "gradient_descent"
    needs_information = bool(options.covariance) or descending or f.family.is_least_squares
    search = Search(setup.shape, setup.shift, needs_information, Options.max_steps if descending else options.max_steps)
    # Idle BLAS threads spin, and slow the workers down. Only a very large Hessian gains more from them.
    with single_threaded_blas() if len(free) < 1500 and len(f.y) * len(free) > 2**17 else nullcontext():
        if options.firth:
            from jaxglm.models.firth import firth_optimum

            return firth_optimum(f, search, start)
        if parameter_option(f.family) and f.family.parameter is None:
            from jaxglm.models.nuisance import joint_optimum

            optimum = joint_optimum(f, search, start, free)
        else:
            optimum = search.find(f, start, free, may_sample=options.start is None and not f.family.is_least_squares)
        return _descend(optimum, setup, start, options.max_steps) if descending else optimum


def require_room_for_hessian(n_parameters: int) -> None:
    needed = _HESSIAN_COPIES * 8 * n_parameters**2
    if needed < 2**30:
        return
    import psutil

    available = psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"The Hessian of {n_parameters:,} parameters needs about {needed / 2**30:,.0f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB are free. Use fewer columns, or pass a penalty such as l2=0.01 and "
            "no covariance, which needs no Hessian."
        )


def _default_start(setup: Setup) -> np.ndarray:
    """The null model or, without an intercept, the nearest thing to it."""
    f, start = setup.f, np.zeros(setup.shape)
    if f.intercept:
        start[0] = setup.null.intercept
    elif f.family.is_builtin and not (f.family.canonical and f.family.curvature_bound):
        # Zero may be far from the data, or outside the link's domain.
        gram, sums = f.design.reduce(lambda block: (block.gram(None), block.transpose_dot(np.ones(block.shape[0]))))
        if np.isfinite(gram).all():
            scale = diagonal_scale(gram)
            start = setup.null.intercept * np.linalg.lstsq(gram / scale / scale[:, None], sums / scale)[0] / scale
    return start.ravel()


def _from_first_class(start: np.ndarray, free: np.ndarray, setup: Setup) -> np.ndarray:
    """The same predictions, with the parameters that are not free at zero."""
    return (start.reshape(len(setup.shift), -1) - (start * ~free).reshape(len(setup.shift), -1)[:, :1]).ravel()


def _descend(optimum: Optimum, setup: Setup, start: np.ndarray, max_steps: int) -> Optimum:
    """Solve again by gradient descent. Newton's run has settled rank and separation, which it cannot see."""
    if optimum.factor is None:
        raise InputError("Gradient descent needs a loss that curves at its minimum. Use solver='newton'.")
    provider = steepest_provider(optimum.f, setup.shape, optimum.free, optimum.factor)
    state = last(iterate(provider, provider(start * optimum.free, None), max_steps))
    require_converged(state, max_steps)
    return optimum._replace(params=state.at.params, steps=state.steps)
