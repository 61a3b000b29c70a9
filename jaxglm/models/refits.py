"""Fit one model to many variations of its data. Most go through the batched solver, and the hard ones one by one."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxglm.design import devices
from jaxglm.design.base import as_array
from jaxglm.design.dense import Dense
from jaxglm.design.threads import in_parallel, single_threaded_blas
from jaxglm.errors import ConvergenceError, SeparationError
from jaxglm.estimation.aliasing import Dependencies, settle
from jaxglm.estimation.estimate import Options, default_start, estimate
from jaxglm.estimation.level_shifts import settle_levels
from jaxglm.estimation.limits import limit_of
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import unset_option
from jaxglm.linalg import cholesky, triangular_inverse, variance_inflation
from jaxglm.progress import progress
from jaxglm.solvers.batched import Members, Shared, solve_batch
from jaxglm.solvers.solution import Status

_WORDS = {Status.CONVERGED: "converged", Status.SEPARATED: "separated", Status.ALIASED: "aliased"}

_FEWEST_BATCHED = 200  # small fits; fewer do not repay a compilation
_SMALL_FIT = 30_000  # entries of X, which cost as much as the interpreter does
_MOST_PARAMETERS = 400
_BATCH_ENTRIES = 2**18  # rows × fits on a CPU, so that a batch's predictors stay in cache
# NumPy data are copied for the batched solver, which a design of codes or a sparse one only allows while it is small.
_LARGEST_COPY, _LARGEST_EXPANSION = 2**26, 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Refits:
    """A coefficient that a fit sends to infinity is ±inf, and one that it leaves open is NaN."""

    coefs: np.ndarray  # fits × terms, and × classes for a multinomial model
    statuses: np.ndarray  # "converged", "separated", "aliased" or "not converged"

    @property
    def converged(self) -> np.ndarray:
        return self.statuses == _WORDS[Status.CONVERGED]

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


def refit(
    typical: Setup, variations: Variations, options: Options, aliased: np.ndarray, description: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's coefficients in the user's units, and its status. The `aliased` columns are so in all of them."""
    count, design = variations.n_fits, typical.f.design
    coefs, pending = np.full((count, *typical.shape), np.nan), np.ones(count, bool)
    statuses = np.full(count, _WORDS[Status.CONVERGED], object)
    start = (default_start(typical) if options.start is None else options.start).reshape(typical.shape)
    with progress(description, count) as advance:
        work = count * (1 + design.shape[0] * start.size / _SMALL_FIT)
        pays = count >= 8 and (work >= _FEWEST_BATCHED or not design.on_host)
        if pays and (shared := _shared(typical, options, aliased, start)):
            size = min(count, batch_size(typical))
            # The last batch overlaps the one before it, so that all have the shape that was compiled.
            batches = [range(first, first + size) for first in [*range(0, count - size, size), count - size]]

            def run(numbers: range) -> tuple[np.ndarray, np.ndarray]:
                with jax.enable_x64(True):
                    members, on_accelerator = variations.several(numbers, start), not design.on_host
                    return jax.device_get(solve_batch(shared, members, options.max_steps, on_accelerator))

            # Closing cancels the batches that still wait, if the user interrupts.
            results = in_parallel(run, batches) if design.on_host else (run(numbers) for numbers in batches)
            with closing(results):  # type: ignore[type-var]
                for numbers, (found, sound) in zip(batches, results, strict=True):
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
    """One fit, as `fit` would make it. Coefficients that its data do not determine are NaN."""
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


def batch_size(setup: Setup) -> int:
    on_host, entries = setup.f.design.on_host, len(setup.f.y) * math.prod(setup.shape[1:])
    if not on_host:
        return max(8, devices.block_entries() // (entries * math.prod(setup.shape[1:])))
    return min(64, max(8, 1 << (_BATCH_ENTRIES // entries).bit_length() >> 1))


@single_threaded_blas()  # or its idle threads would spin beside the workers
def _shared(setup: Setup, options: Options, aliased: np.ndarray, start: np.ndarray) -> Shared | None:
    """None if these fits need something that only `estimate` does, or X is too large to copy."""
    f, (n, p) = setup.f, setup.f.design.shape
    free = (setup.free(options.penalised).reshape(p, -1) & ~aliased[:, None]).ravel()
    largest = _LARGEST_COPY if isinstance(setup.problem.design, Dense) else _LARGEST_EXPANSION
    special = options.l1 or options.firth or unset_option(f.family) or (options.l2 and options.standardize)
    special = special or f.family.has_layout or setup.problem.is_soft
    if special or len(free) > _MOST_PARAMETERS or (f.design.on_host and n * p > largest) or not free.any():
        return None
    _, _, hessian, sizes = f.derivatives(start)
    assert hessian is not None
    f = replace(f, l2=options.l2 * shares_of(setup, options.penalty_factors, False).l2[int(f.intercept) :])
    ridge = setup.null.weight * f.ridge(start).ravel()[free]
    hessian = hessian[np.ix_(free, free)] + np.diag(ridge)
    factor = cholesky(hessian)
    if not variance_inflation(factor, hessian.diagonal()) < 1e8:
        return None
    basis = np.zeros((len(free), len(factor)))
    basis[free] = triangular_inverse(factor)
    if f.design.on_host:
        f = jax.device_put(replace(f, design=Dense(f.design.map(as_array))), devices.host())
    return Shared(f, basis.reshape(*setup.shape, -1), sizes.curvature, ridge @ basis[free] ** 2)
