"""The optimum of a model whose factors are absorbed: the rows and columns that count, then Newton's iteration."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, SeparationError
from jaxglm.estimation.absorbed_search import AbsorbedSearch, Separated
from jaxglm.estimation.nuisance import joint_optimum
from jaxglm.estimation.optimum import NonFiniteStart, Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import parameter_option
from jaxglm.inference.rank import orthogonal_basis, triangular_factor
from jaxglm.inference.separation import can_separate, open_side
from jaxglm.solvers.crossed import Crossed


class Within(NamedTuple):
    """The other columns, less what the effects explain of them on some rows. Parameters have the levels first."""

    numbers: np.ndarray  # an orthonormal basis of what is left
    basis: np.ndarray  # each of those as parameters
    kept: np.ndarray  # the columns that it spans
    null: np.ndarray  # directions that move no row: a random one of the levels alone, then one for each other column
    tie: float  # what rounding leaves of a row's product with one
    start: np.ndarray  # for the levels and the basis

    def to_given(self, params: np.ndarray) -> np.ndarray:
        """From parameters for the levels and the basis."""
        levels = len(self.basis) - len(self.kept)
        return np.append(params[:levels], 0 * self.kept) + self.basis @ params[levels:]


class Solved(NamedTuple):
    optimum: Optimum  # its objective gives singletons and separated rows no weight
    within: Within  # on the rows that are not separated
    on_all_rows: Within
    direction: np.ndarray  # moves each separated row's predictor by at least 1, and no other
    separated: np.ndarray
    whole: Design  # the levels, then the columns as they were given


def absorbed_optimum(setup: Setup, factors: Crossed, others: Design, max_steps: int) -> Solved:
    f, (n, p) = setup.f, others.shape
    given = np.ones(n) if f.weights is None else f.weights
    sides = f.map(open_side) * (given > 0) if can_separate(f) else np.zeros(n)
    x = np.asfortranarray(others.block(slice(None)).to_array())
    within_rows = partial(_within, factors, x, others.rounding, _working_response(setup, factors, given))
    whole, direction, separated = factors.beside(x), np.zeros(factors.size + p), np.zeros(n, bool)
    found = None
    while True:
        weights = given * ~separated
        if found is None:
            found = np.append(_one_sided_levels(factors, sides, weights > 0), np.zeros(p))
        if found.any():  # what was found before must stay separated
            margins, before = sides * whole.dot(found), sides * whole.dot(direction)
            direction = found + direction * ((1 - margins[separated]) / before[separated]).max(initial=1)
            separated, found = separated | (margins > 0.5), None
            continue
        counted = weights * ~_singletons(factors, weights > 0)
        _require_rows(counted, separated)
        within = within_rows(weights)
        search = AbsorbedSearch(
            within.start.shape, 0 * within.start, False, max_steps, factors, within.numbers, weights, sides
        )
        reduced = replace(f, design=factors.beside(within.numbers), weights=counted, intercept=False)
        try:
            free = np.ones(len(within.start), bool)
            if parameter_option(f.family) and f.family.parameter is None:
                optimum = joint_optimum(reduced, search, within.start, free)
            else:
                optimum = search.find(reduced, within.start, free, may_sample=False)
            return Solved(
                optimum, within, within_rows(given) if separated.any() else within, direction, separated, whole
            )
        except Separated as separation:
            found = within.to_given(separation.args[0])


def _one_sided_levels(factors: Crossed, sides: np.ndarray, live: np.ndarray) -> np.ndarray:
    """±1 for the levels of one factor whose rows are all fitted best at that infinity, such as counts of 0."""
    found = np.zeros(factors.size)
    for codes in factors.codes if sides.any() else ():
        pulls, counts = (np.bincount(codes, amounts, factors.size) for amounts in (sides * live, live))
        if (found := np.sign(pulls) * (abs(pulls) == counts)).any():
            break
    return found


def _singletons(factors: Crossed, live: np.ndarray) -> np.ndarray:
    """The rows that are alone in a level, or become so without the others. Their own effect fits them exactly."""
    left = live.copy()
    while (alone := factors.sums(left) == 1).any():
        left &= ~factors.spread(alone)
    return live & ~left


def _require_rows(counted: np.ndarray, separated: np.ndarray) -> None:
    if not counted.any() and separated.any():
        raise SeparationError(
            "Complete separation: with the absorbed effects the model can fit every row's response perfectly, so no "
            "estimate exists. Check that no column gives the answer away, and absorb fewer or coarser factors."
        )
    if not counted.any():
        raise InputError("Every row has an absorbed effect of its own, so nothing is left to fit. Absorb coarser ones.")


def _working_response(setup: Setup, factors: Crossed, weights: np.ndarray) -> np.ndarray:
    """A predictor near each row's response. Regressing it on the design gives the start, and solves least squares."""
    f, groups = setup.f, factors.codes[0]
    if f.family.predictor is None:
        return np.zeros(len(weights))
    eta = f.y
    if f.family.link != "identity":
        means = np.bincount(groups, weights * f.y) / np.bincount(groups, weights)
        eta = f.family.predictor((f.y + means[groups]) / 2)
    return np.where(np.isfinite(eta), eta if f.offset is None else eta - f.offset, setup.null.intercept)


def _within(factors: Crossed, x: np.ndarray, rounding: float, target: np.ndarray, weights: np.ndarray) -> Within:
    p, root = x.shape[1], math.sqrt(weights.sum())
    probe = np.random.default_rng(0).normal(size=factors.size)
    residuals, effects, lengths = factors.partial_out(weights, [*x.T, target, factors.spread(probe)])
    if not np.isfinite(lengths).all():
        raise NonFiniteStart("A column is too large to square. Rescale any with values beyond 1e150.")
    # The effects explain all of the probe, so what is left of it shows how exact the others are.
    error = abs(residuals[weights > 0, -1]).max()
    noise = (1e-10 + 10 * error) * lengths[:p] + 10 * rounding * (lengths[:p] + abs(weights @ x) / root)
    triangle = triangular_factor(Dense(residuals[:, :-1]), weights)[: p + 1] / root
    kept, whitener = orthogonal_basis(triangle[:, :p], np.ones(p, bool), noise / root)
    assert whitener is not None
    fits = (triangle[:, :p] @ whitener).T @ triangle  # of each column and the target, in the basis
    lift = np.vstack([-effects[:, :p], np.eye(p)])

    dependencies = (np.eye(p) - whitener @ fits[:, :p])[:, ~kept]
    dependencies *= ~kept[:, None] | (abs(dependencies) * lengths[:p, None] > noise @ abs(dependencies))
    sizes = (lengths[:p] + 1e6 * noise) @ abs(dependencies) / root
    dependencies *= np.random.default_rng(0).uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1e-30)
    null = np.column_stack([np.append(probe - effects[:, -1], np.zeros(p)), lift @ dependencies])
    tie = 1e-5 + 100 * error
    numbers = (whitener.T @ residuals[:, :p].T).T
    return Within(numbers, lift @ whitener, kept, null, tie, np.append(effects[:, p], fits[:, p]))
