"""Fit one model to many variations of its data. Most go through the batched solver, and the hard ones one by one."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxglm.design.batches import batching, in_jax
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import ConvergenceError, SeparationError
from jaxglm.estimation.aliasing import Dependencies, settle
from jaxglm.estimation.estimate import Options, default_start, estimate
from jaxglm.estimation.level_shifts import settle_levels
from jaxglm.estimation.limits import limit_of
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import unset_option
from jaxglm.linalg import cholesky, variance_inflation
from jaxglm.objectives.hessians import Cholesky, restrict
from jaxglm.progress import progress
from jaxglm.solvers.batched import Members, Shared, solve_batch, solve_least_squares
from jaxglm.solvers.solution import Status

_WORDS = {Status.CONVERGED: "converged", Status.SEPARATED: "separated", Status.ALIASED: "aliased"}
_FEWEST_BATCHED = 200  # small fits; fewer do not repay a compilation
_SMALL_FIT = 30_000  # entries of X, which cost as much as the interpreter does
_MOST_PARAMETERS = 400


@dataclass(frozen=True, eq=False, repr=False)
class Refits:
    """A coefficient that a fit sends to infinity is ±inf, and one that it leaves open is NaN."""

    coefs: np.ndarray  # fits × terms, and × classes for a multinomial model
    statuses: np.ndarray  # "converged", "separated", "aliased" or "not converged"

    @property
    def converged(self) -> np.ndarray:
        return self.statuses == "converged"

    @property
    def n_failed(self) -> int:
        return int(np.count_nonzero(~self.converged))

    def _failures(self, noun: str) -> str:
        """Such as "3 of 100 draws failed (2 separated, 1 aliased)", or nothing."""
        counts = Counter(self.statuses[~self.converged])
        causes = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        return f"{counts.total():,} of {len(self.statuses):,} {noun} failed ({causes})" if counts else ""


class Variations(NamedTuple):
    n_fits: int
    one: Callable[[int], Setup | None]  # by its number; None if the response has one class only
    several: Callable[[range, np.ndarray], Members]  # from their numbers and the typical start
    share_hessian: bool = False  # as least squares do, if only y varies


def refit(
    typical: Setup, variations: Variations, options: Options, aliased: np.ndarray, description: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's coefficients in the user's units, and its status. The `aliased` columns are so in all of them."""
    count = variations.n_fits
    coefs, pending = np.full((count, *typical.shape), np.nan), np.ones(count, bool)
    statuses = np.full(count, "converged", object)
    # Closing cancels the batches that still wait, if the user interrupts.
    with progress(description, count) as advance, closing(_batched(typical, variations, options, aliased)) as batches:
        for numbers, found, sound in batches:
            advance(int((sound & pending[numbers]).sum()))
            coefs[numbers] = np.moveaxis(typical.to_user(np.moveaxis(found, 0, -1)), -1, 0)
            pending[numbers] = ~sound
        for number in np.flatnonzero(pending).tolist():
            coefs[number], status = alone(variations.one(number), options, aliased)
            statuses[number] = _WORDS.get(status, "not converged")
            advance(1)
    settle_levels(coefs, typical, options)
    return coefs, statuses


def settled_optimum(setup: Setup, options: Options) -> tuple[Optimum, Dependencies | None]:
    return settle(setup, estimate(setup, options), options.spared_columns(setup))


def alone(setup: Setup | None, options: Options, aliased: np.ndarray) -> tuple[np.ndarray | float, Status]:
    """One fit, as `fit` would make it, and its status. Coefficients that its data do not determine are NaN."""
    if setup is None:
        return np.nan, Status.SEPARATED
    try:
        optimum, found = settled_optimum(setup, options)
    except SeparationError:
        return np.nan, Status.SEPARATED
    except ConvergenceError:
        return np.nan, Status.STALLED
    coef, status = setup.to_user(optimum.params).reshape(setup.shape), Status.CONVERGED
    if (limit := limit_of(setup, optimum)) is not None:
        coef, status = coef + limit.signs, Status.SEPARATED
    if found is not None and (entangled := found.null[:, ~aliased[found.aliased]].any(axis=1)).any():
        coef[entangled], status = np.nan, Status.ALIASED
    return coef, status


def _batched(
    typical: Setup, variations: Variations, options: Options, aliased: np.ndarray
) -> Generator[tuple[range, np.ndarray, np.ndarray], None, None]:
    """Each batch's numbers, coefficients and which of those are sound. There are none unless batches suit and pay."""
    f, count = typical.f, variations.n_fits
    start = (default_start(typical) if options.start is None else options.start).reshape(typical.shape)
    work = count * (1 + len(f.y) * start.size / _SMALL_FIT)
    pays = count >= 8 and (work >= _FEWEST_BATCHED or f.design.compiles_each_shape)
    if not (pays or variations.share_hessian) or not (shared := _shared(typical, options, aliased, start)):
        return
    plan = batching(f.design, start[0].size)
    if variations.share_hessian:
        solve = partial(solve_least_squares, shared)
    elif (design := in_jax(f.design)) is not None:
        rows = jax.tree.map(design.place, {"y": f.y, "weights": f.weights, "offset": f.offset})
        shared = shared._replace(f=replace(shared.f, design=design, **rows))
        solve = partial(plan.compile(solve_batch), shared, max_steps=options.max_steps)
    else:
        return

    def run(numbers: range) -> tuple[range, np.ndarray, np.ndarray]:
        with jax.enable_x64(True):
            coefs, sound = jax.device_get(solve(variations.several(numbers, start)))
        return numbers, coefs, sound

    # The last batch overlaps the one before it, so that all have the shape that was compiled.
    size = min(count, plan.size)
    yield from plan.map(run, [range(first, first + size) for first in [*range(0, count - size, size), count - size]])


@single_threaded_blas()  # or its idle threads would spin beside the workers
def _shared(setup: Setup, options: Options, aliased: np.ndarray, start: np.ndarray) -> Shared | None:
    """None if these fits need something that only `estimate` does."""
    f, free = setup.f, setup.free(options.penalised) & ~aliased.repeat(start[0].size)
    if options.l1 or options.firth or (options.l2 and options.standardize) or setup.problem.is_soft:
        return None
    if unset_option(f.family) or f.family.has_layout or len(free) > _MOST_PARAMETERS or not free.any():
        return None
    _, _, hessian, sizes = f.derivatives(start)
    assert hessian is not None
    f = replace(f, l2=options.l2 * shares_of(setup, options.penalty_factors, False).l2[int(f.intercept) :])
    ridge = setup.null.weight * f.ridge(start).ravel()
    hessian = restrict(hessian + np.diag(ridge), free)
    factor = cholesky(hessian)
    inflation = variance_inflation(factor, hessian.diagonal())
    return Shared(f, Cholesky(free, factor).factor(), sizes.curvature, ridge, inflation) if inflation < 1e8 else None
