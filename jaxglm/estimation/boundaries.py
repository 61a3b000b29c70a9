"""Losses of several predictors are seldom convex: a good start, and an optimum that lies at infinity or nowhere."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxglm.arrays import Array, times_weights
from jaxglm.design.base import dot, gram
from jaxglm.design.moments import column_moments
from jaxglm.errors import ConvergenceError, SeparationError, listing
from jaxglm.estimation.optimum import Optimum, Unconverged
from jaxglm.estimation.search import Search
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.families.base import COUNTS
from jaxglm.inference.rank import null_vectors
from jaxglm.inference.separation import Cells
from jaxglm.objectives.layout import Layout, with_offset
from jaxglm.objectives.objective import Objective, total_weight
from jaxglm.solvers.iteration import run
from jaxglm.solvers.quasi_newton import QuasiNewton, sample_of

_PLENTY, _FEW = 20, 10  # rows for each coefficient
_MOST_TILTED = 10  # each slope costs two more fits
_STEEP = 2.0  # the change of a predictor, for one standard deviation of a column
_FAR = 40.0  # a move that takes an exponent to its limit
_FADED = 1e-6  # the change of a row's loss, in nats, that such a move may make
# What it means if a predictor has gone to this side in every row.
_LIMITS = {
    ("zero", -1): "The counts have no excess zeros, so this is the fit without zero inflation.",
    ("theta", 1): "Zeros aside, the counts vary no more than Poisson ones, so θ is infinite.",
}


def best_optimum(setup: Setup, f: Objective, search: Search, start: np.ndarray, free: np.ndarray) -> Optimum:
    """From the null model. Local optima are common where rows are few or a term is infinite, so more starts follow."""
    if f.family.support is COUNTS and setup.null.mean == 0:
        raise SeparationError("Every response is 0, so no estimate exists. Include rows with a positive one.")
    found, failures, rows_each = [], [], setup.null.n_rows / len(start)
    for guess in _starts(setup, sample_of(f) or f, start, free, is_thorough=rows_each <= _FEW):
        try:
            found.append(optimum_or_limit(setup, f, search, guess, free, may_sample=True))
        except (ConvergenceError, SeparationError) as error:
            failures.append(error)
        if found and not found[0].separation and rows_each > _PLENTY:
            break
    if not found:
        raise failures[0]
    least = min(optimum.loss for optimum in found)
    return next(optimum for optimum in found if optimum.loss <= least + _FADED)


def _starts(setup: Setup, f: Objective, start: np.ndarray, free: np.ndarray, is_thorough: bool) -> Iterator[np.ndarray]:
    """Rough fits of each predictor in turn, with the others held: by itself, each is usually convex."""
    assert isinstance(f.design, Layout)
    owners, order = f.design.owners, np.unique(f.design.owners)

    def staged(params: np.ndarray, blocks: np.ndarray, movable: np.ndarray) -> np.ndarray:
        for block in blocks:
            provider = QuasiNewton(f, start.shape, movable & (owners == block), False, tolerance=1e-3)
            params = run(provider, provider(params, None), max_steps=60).at.params
        return params

    yield staged(start, order, free)
    yield start
    yield staged(start, order[::-1], free)
    # A few rows can also be fitted by a steep slope in a later predictor, which the null model does not lead to.
    slopes = np.flatnonzero(free & (owners > 0) & ~setup.intercepts)
    if not is_thorough or len(slopes) > _MOST_TILTED:
        return
    means, squares = np.divide(column_moments(f.design, f.weights), total_weight(f))
    variances = squares - means**2
    for index in slopes[variances[slopes] > 1e-12 * squares[slopes]]:
        is_tilted = np.arange(len(start)) == index
        centred = is_tilted - means[index] * (setup.intercepts & (owners == owners[index]))
        tilt = _STEEP * centred / np.sqrt(variances[index])
        for sign in (1, -1):
            yield staged(start + sign * tilt, order, free & ~is_tilted)


def optimum_or_limit(
    setup: Setup, f: Objective, search: Search, start: np.ndarray, free: np.ndarray, may_sample: bool
) -> Optimum:
    """`search.find`. Terms that go to infinity are reported as separated, and the others get their limits.

    No linear program can show that beforehand, since some rows' losses may rise on the way. So the solver runs until
    the loss stops falling, and the test is then whether going on for ever would change any row's.
    """
    failure = None
    try:
        optimum = search.find(f, start, free, may_sample)
    except Unconverged as error:
        assert error.reached is not None
        optimum, failure = error.reached, error
    is_level, collapsed = f.map(_examined, w=optimum.params, rounding=1e-13 if failure is None else 1e-7)
    if collapsed.any():
        raise _without_spread(setup, collapsed, optimum.free)
    separation, spared = None, optimum.free & search.spared(f)
    if is_level.any():
        sides = f.map(_sides_reached, w=optimum.params)
        cells = Cells(replace(f, y=sides, l2=0.0), search.shape)
        separation = cells.find(cells.open, spared)
    if separation is None:
        if failure:
            raise failure
        return optimum
    # What has gone to infinity stays as far out as it is, in an offset, while the other terms settle.
    gone = spared & ~separation.free
    held, free = separation.null @ optimum.params[gone], optimum.free & ~gone
    limit = replace(f, offset=with_offset(f.design, f.design.map(dot, w=held), f.offset))
    settled = search.find(limit, (optimum.params - held) * free, free, may_sample=False)
    ends = zip(f.family.predictors, np.asarray((sides * separation.separated).sum(axis=0)), strict=True)
    caution = " ".join(_LIMITS.get((name, total / setup.null.n_rows), "") for name, total in ends).strip()
    settled = settled._replace(steps=optimum.steps + settled.steps, caution=caution * f.family.is_builtin)
    return settled._replace(aliased=optimum.aliased, separation=separation)


def _examined(f: Objective, *, w: Array, rounding: Array) -> tuple[Array, Array]:
    """The rows whose loss is level in some predictor, and those whose loss feels the rounding of the first."""
    eta = f.predictor(w)
    _, slope, curvature = rows.over_rows(rows.observed, f.family, eta, f.y, None)
    is_level = (abs(slope) + abs(curvature.diagonal(0, 1, 2)) < 10 * _FADED).any(axis=1)
    size = abs(eta[:, 0]) + abs(eta[:, 0]).sum() / max(1, len(eta))
    counts = True if f.weights is None else f.weights > 0
    return counts & is_level, counts & (curvature[:, 0, 0] * (rounding * size) ** 2 > 0.1)


def _sides_reached(f: Objective, *, w: Array) -> Array:
    """For each row and predictor, the side on which it has reached its limit, or 0."""
    eta, xp = f.predictor(w), f.design.namespace

    def change(values: Array) -> Array:
        """Of the loss, with each predictor in turn at its value."""
        points = xp.where(np.eye(eta.shape[1], dtype=bool), values[:, None], eta[:, None])
        return rows.over_points(rows.loss_alone, f.family, points, f.y, None)[0] - here

    here = rows.over_rows(rows.loss_alone, f.family, eta, f.y, None)[0][:, None]
    # A predictor can also cease to matter because another has gone. It then goes the way that it is pulled.
    is_idle = (abs(change(0 * eta)) < _FADED) & (abs(eta) < _FAR / 3)
    sides = xp.where(is_idle, xp.where(change(eta + 1) > 0, -1, 1), xp.sign(eta))
    return sides * (abs(change(eta + sides * _FAR)) < _FADED)


def _without_spread(setup: Setup, collapsed: Array, free: np.ndarray) -> SeparationError:
    f, found = setup.f, np.flatnonzero(np.asarray(collapsed))
    assert isinstance(f.design, Layout)
    others = f.design.reduce(gram, times_weights(~collapsed, f.weights))
    null = null_vectors(others, free & (f.design.owners > 0))[1]
    terms = np.array(setup.problem.terms)[(abs(null) > 1e-6).any(axis=1)].tolist()
    return SeparationError(
        f"The model fits {len(found):,} of the rows exactly, the first at {setup.problem.places.of(found[0])}, and "
        f"{listing(terms) if terms else 'it'} can shrink their spread to 0. The likelihood then grows without limit, "
        "so no estimate exists. Merge any level whose responses are all the same, or give the spread fewer terms."
    )
