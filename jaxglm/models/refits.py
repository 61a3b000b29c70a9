"""Fit one model to many variations of its data. Most go through the batched solver, and the hard ones one by one."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import jax
import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.design.threads import in_parallel
from jaxglm.errors import ConvergenceError, SeparationError
from jaxglm.estimation.estimate import Options, default_start, estimate
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import parameter_option
from jaxglm.inference.rank import null_vectors
from jaxglm.linalg import cholesky, triangular_inverse, variance_inflation
from jaxglm.models.assembly import centre_spared, limit_of
from jaxglm.progress import progress
from jaxglm.solvers.batched import Member, Shared, solve_batch

CONVERGED, SEPARATED, ALIASED, NOT_CONVERGED = "converged", "separated", "aliased", "not converged"

_FEWEST_BATCHED = 200  # small fits; fewer do not repay a compilation
_SMALL_FIT = 30_000  # entries of X, which cost as much as the interpreter does
_MOST_PARAMETERS = 400
_BATCH_ENTRIES = 2**18  # rows × fits, so that a batch's predictors stay in cache
# The batched solver takes a dense copy of X, which a design of codes or a sparse one only allows while it is small.
_LARGEST_COPY, _LARGEST_EXPANSION = 2**26, 2**21

# The setup of each fit by its number, or None if the response has one class only.
Variation = Callable[[int], Setup | None]


def refit(
    typical: Setup, variation: Variation, count: int, options: Options, aliased: np.ndarray, description: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's coefficients in the user's units, and its status. The `aliased` columns are so in all of them."""
    coefs, statuses = np.full((count, *typical.shape), np.nan), np.full(count, CONVERGED, object)
    pending = np.ones(count, bool)
    with progress(description, count) as advance:
        work = count * (1 + len(typical.f.y) * np.prod(typical.shape) / _SMALL_FIT)
        if count >= 8 and work >= _FEWEST_BATCHED and (shared := _shared(typical, options, aliased)) is not None:
            size = _batch_size(len(typical.f.y) * int(np.prod(typical.shape[1:])), shared.basis.shape[-1])
            batches = [np.arange(start, min(start + size, count)) for start in range(0, count, size)]

            def run(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                return _together(typical, shared, [variation(number) for number in numbers], size, options)

            # Closing cancels the batches that still wait, if the user interrupts.
            with closing(in_parallel(run, batches)) as results:  # type: ignore[type-var]
                for numbers, (found, sound) in zip(batches, results, strict=True):
                    coefs[numbers], pending[numbers] = found, ~sound
                    advance(int(sound.sum()))
        for number in np.flatnonzero(pending).tolist():
            coefs[number], statuses[number] = alone(variation(number), options, aliased)
            advance(1)
    if typical.f.family.is_multinomial and options.penalised:
        centre_spared(coefs, typical, options)
    return coefs, statuses


def alone(setup: Setup | None, options: Options, aliased: np.ndarray) -> tuple[np.ndarray | float, str]:
    """One fit, as `fit` would make it. Coefficients that its data do not determine are NaN."""
    if setup is None:
        return np.nan, SEPARATED
    try:
        optimum = estimate(setup, options)
    except SeparationError:
        return np.nan, SEPARATED
    except ConvergenceError:
        return np.nan, NOT_CONVERGED
    coef, status = setup.to_user(optimum.params).reshape(setup.shape), CONVERGED
    if (limit := limit_of(setup, optimum)) is not None:
        coef, status = coef + limit.signs, SEPARATED
    if optimum.aliased is not None and (optimum.aliased & ~aliased).any():
        coef[_entangled(setup, ~aliased, optimum.aliased)], status = np.nan, ALIASED
    return coef, status


def describe_failures(statuses: np.ndarray, noun: str) -> str:
    """Such as "3 of 100 draws failed (2 separated, 1 aliased)", or nothing."""
    counts = Counter(statuses[statuses != CONVERGED])
    causes = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{counts.total():,} of {len(statuses):,} {noun} failed ({causes})" if counts else ""


def _entangled(setup: Setup, allowed: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    """The columns whose coefficients change their meaning once the `dropped` ones are gone."""
    columns = np.flatnonzero(allowed)
    gram = setup.f.design.take_columns(columns).reduce(lambda block, weights: block.gram(weights), setup.f.weights)
    vectors = null_vectors(gram, np.ones(len(columns), bool))[1]
    vectors = vectors[:, dropped[columns] @ (vectors == 1)]
    lengths = np.sqrt(gram.diagonal())
    null = np.zeros((len(allowed), vectors.shape[1]))
    null[columns] = vectors * (abs(vectors) * lengths[:, None] >= 1e-7 * (lengths @ abs(vectors)))
    return (abs(setup.to_user(null)) > 1e-9 * abs(null)).any(axis=1) | (dropped & allowed)


def _batch_size(n_predictors: int, n_parameters: int) -> int:
    fitting = _BATCH_ENTRIES // max(n_predictors, n_parameters**2 // 8)
    return min(64, max(8, 1 << fitting.bit_length() >> 1))


def _shared(setup: Setup, options: Options, aliased: np.ndarray) -> Shared | None:
    """None if these fits need something that only `estimate` does, or X is too large to copy."""
    f, (n, p) = setup.f, setup.f.design.shape
    free = (setup.free(options.penalised).reshape(p, -1) & ~aliased[:, None]).ravel()
    estimates_parameter = parameter_option(f.family) and f.family.parameter is None
    largest = _LARGEST_COPY if isinstance(setup.problem.design, Dense) else _LARGEST_EXPANSION
    special = options.l1 or options.firth or estimates_parameter or (options.l2 and options.standardize)
    if special or len(free) > _MOST_PARAMETERS or n * p > largest or not free.any():
        return None
    f = replace(f, l2=options.l2 * shares_of(setup, options.penalty_factors, False).l2[int(f.intercept) :])
    w = _start(setup, options)
    ridge = setup.null.weight * f.ridge(w).ravel()[free]
    hessian = setup.f.derivatives(w).hessian[np.ix_(free, free)] + np.diag(ridge)
    factor = cholesky(hessian)
    if not variance_inflation(factor, hessian.diagonal()) < 1e8:
        return None
    basis = np.zeros((len(free), len(factor)))
    basis[free] = triangular_inverse(factor)
    f = replace(f, design=Dense(f.design.map(lambda block: block.to_array())))
    curvature = setup.f.derivatives(w, None).sizes.curvature
    return jax.device_put(Shared(f, basis.reshape(*setup.shape, -1), curvature, ridge @ basis[free] ** 2))


def _start(setup: Setup, options: Options) -> np.ndarray:
    return (default_start(setup) if options.start is None else options.start).reshape(setup.shape)


def _together(
    typical: Setup, shared: Shared, setups: list[Setup | None], size: int, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """One batch, filled up to the size that was compiled. Returns the coefficients, and which of them are sound."""
    filled = [setup or typical for setup in setups] + [setups[0] or typical] * (size - len(setups))
    ys, weights = [setup.f.y for setup in filled], [setup.f.weights for setup in filled]
    ones = np.ones(len(typical.f.y))
    members = Member(
        y=typical.f.y if all(y is typical.f.y for y in ys) else np.array(ys).T,
        weights=np.array([ones if row is None else row for row in weights]).T,
        l2=np.outer(shared.f.l2, [setup.null.weight for setup in filled]),
        start=np.stack([_start(s, options) for s in filled], -1) if options.start is None else _start(typical, options),
    )
    found, sound = solve_batch(shared, members, options.max_steps)
    coefs = np.moveaxis(typical.to_user(np.moveaxis(found, 0, -1)), -1, 0)
    return coefs[: len(setups)], sound[: len(setups)] & [setup is not None for setup in setups]
