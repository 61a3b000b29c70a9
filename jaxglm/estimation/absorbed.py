"""A fit with absorbed effects, stage by stage: the columns and the rows that count, the optimum, its information."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from scipy import sparse

from jaxglm.design.base import dot, gram
from jaxglm.design.dense import Dense
from jaxglm.design.table import Table
from jaxglm.errors import InputError, SeparationError
from jaxglm.estimation.absorbed_search import AbsorbedSearch, Separated
from jaxglm.estimation.limits import Limit
from jaxglm.estimation.nuisance import joint_optimum
from jaxglm.estimation.optimum import NonFiniteStart
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.families.lookup import unset_option
from jaxglm.inference.rank import orthogonal_basis, triangular_factor
from jaxglm.inference.separation import can_separate, open_sides
from jaxglm.inference.separation_lp import possible_signs, spanning_rays
from jaxglm.memory import require_memory
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.crossed import Crossed, CrossedHessian

_EXACTLY = 1e-10  # how well the effects are partialled out, relative to a column's spread


class Absorption:
    """Parameters are in the order of the design: the terms, then the levels.

    The search runs on the columns `x`, which are orthonormal and have the effects partialled out. `basis` gives each
    of them in the design's parameters. `loose` is a random direction of the levels that moves no row that is left.
    """

    def __init__(self, setup: Setup, max_steps: int) -> None:
        f, encoder, self.table = setup.f, cast(Any, setup.problem.encoder), cast(Table, setup.problem.design)
        (n, width), self.p, coded = self.table.shape, len(encoder.terms), self.table.coded[-len(encoder.absorbed) :]
        needed = 8 * self.p * (4 * n + 4 * width + 6 * self.p)
        require_memory(needed, f"Absorbing effects from {self.p:,} columns", "Move the widest factors after the bar.")
        self.factors = Crossed([self.table.to_rows(c.columns) for c in coded], list(encoder.absorbed_columns.values()))
        self.weights = np.ones(n) if f.weights is None else f.weights  # 0 once a row is found to be separated
        self.sides = f.map(open_sides)[:, 0] * (self.weights > 0) if can_separate(f) else np.zeros(n)
        self.probe = np.append(np.zeros(self.p), np.random.default_rng(0).normal(size=width - self.p))
        self.direction, self.separated, free = np.zeros(width), np.zeros(n, bool), np.ones(width, bool)
        start = self._orthonormalise(_working_response(setup, self.factors.codes[self.factors.widest], self.weights))
        design = replace(self.table, numbers=Dense(self.x), positions=np.arange(self.p), coded=coded)
        is_joint = unset_option(f.family)
        search = AbsorbedSearch((width,), 0 * free, False, max_steps, self.factors, self.x, self.weights, self.sides)
        while True:
            self.counted = self._counted()
            f = replace(f, design=design, weights=self.counted, intercept=False)
            search = replace(search, weights=self.weights)
            try:
                self.optimum = joint_optimum(f, search, start, free) if is_joint else search.find(f, start, free, False)
                break
            except Separated as found:
                self._separate(self.given(found.args[0]))
        self.coef = self.given(self.optimum.params)
        self._find_information()

    def given(self, params: np.ndarray) -> np.ndarray:
        return np.append(np.zeros(self.p), params[self.p :]) + self.basis @ params[: self.p]

    def _orthonormalise(self, target: np.ndarray) -> np.ndarray:
        """Find the columns `x`, and those that the effects absorb. Returns the regression of the target on them all."""
        p, hessian, total = self.p, CrossedHessian(self.factors, self.weights), self.weights.sum()
        terms = self.table.numbers if len(self.table.positions) == p else self.table.take_columns(np.arange(p))
        x = terms.block(slice(None)).to_array()
        left, effects, spreads = hessian.partial_out([*x.T, target, self.factors.matrix @ self.probe], _EXACTLY)
        if not np.isfinite(spreads).all():
            raise NonFiniteStart("A column is too large to square. Rescale any with values beyond 1e150.")
        # The effects explain all of the probe, so what is left of it shows how exact the others are.
        error = abs(left[-1] * (self.weights > 0)).max()
        noise = (1e-9 + error) * spreads[:p] + 10 * terms.rounding * (spreads[:p] + abs(self.weights @ x) / total)
        triangle = triangular_factor(Dense(left[:-1].T), self.weights) / total**0.5
        self.kept, whitener = orthogonal_basis(triangle[:, :p], np.ones(p, bool), noise)
        whitener = np.pad(np.asarray(whitener), ((0, 0), (0, p - self.kept.sum())))
        fits = (triangle[:, :p] @ whitener).T @ triangle  # of each column and the target, on the new ones
        effects[:p, :p] = -np.eye(p)
        self.x, self.basis = (whitener.T @ left[:p]).T, -effects[:p].T @ whitener

        # Directions that move no row: one for each absorbed column, and a random one of the levels alone.
        null = (np.eye(p) - whitener @ fits[:, :p])[:, ~self.kept]
        null *= ~self.kept[:, None] | (abs(null) * spreads[:p, None] > noise @ abs(null))
        sizes = (spreads[:p] + 1e6 * noise) @ abs(null) + 1e-30
        null *= np.random.default_rng(0).uniform(1, 2, len(sizes)) / sizes
        self.dependencies, self.loose, self.tie = null, self.probe - effects[-1], 1e-5 + 100 * error
        self.null = self.loose - null.sum(axis=1) @ effects[:p]
        return np.append(fits[:, p], effects[p, p:])

    def _counted(self) -> np.ndarray:
        """The weights without the levels whose rows are all on one side, as counts of 0 are, and without singletons."""
        matrix = self.factors.matrix
        while self.sides.any():
            live = 1.0 * (self.weights > 0)
            pulls = self.sides * live @ matrix
            pulls = np.sign(pulls) * (abs(pulls) == live @ matrix)
            if not pulls.any():
                break
            self._separate(pulls)
        left = self.weights > 0
        while (alone := 1.0 * left @ matrix == 1).any():
            left &= matrix @ alone == 0
        if not left.any() and self.separated.any():
            raise SeparationError(
                "Complete separation: with the absorbed effects the model can fit every row's response perfectly, so "
                "no estimate exists. Check that no column gives the answer away, and absorb fewer or coarser factors."
            )
        if not left.any():
            raise InputError("Every row has an effect of its own, so nothing is left to fit. Absorb coarser factors.")
        return self.weights * left

    def _separate(self, direction: np.ndarray) -> None:
        """Add enough of the direction so far to keep its rows separated."""
        gains, before = self.sides * self.table.map(dot, w=direction), self.gains(self.direction)
        self.direction = direction + self.direction * ((1 - gains[self.separated]) / before).max(initial=1)
        self.separated |= gains > 0.5
        self.weights = self.weights * ~self.separated

    def gains(self, given: np.ndarray) -> np.ndarray:
        """How far these directions move each separated row towards a perfect fit."""
        chosen = np.flatnonzero(self.separated)
        return (self.table.take_rows(chosen).block(slice(None)).dot(given).T * self.sides[chosen]).T

    def _find_information(self) -> None:
        """Partial the effects out of `x` again, by each row's information. Directions left with none are `lost`."""
        f, params = self.optimum.f, self.optimum.params
        order = rows.information(f.family)
        loss, slope, h = replace(f, weights=self.weights).map(Objective.row_terms, w=params, order=order)
        pearson = np.nansum(slope**2 / h) if f.family.estimates_dispersion else np.nan
        self.optimum = self.optimum._replace(loss=float(loss @ (self.counted > 0)), pearson=float(pearson))
        self.whole_loss, rank, total = float(loss.sum()), self.kept.sum(), abs(h).sum()
        if rank and not f.family.is_least_squares:
            # A level whose rows are all on the straight part of a robust loss still needs a mean.
            hessian = CrossedHessian(self.factors, h + 1e-12 * total / self.weights.sum() * self.weights)
            left, effects, _ = hessian.partial_out(list(self.x.T), 1e-8)
            self.x, self.basis = left.T, self.basis - effects.T
        values, vectors = np.linalg.eigh(Dense(self.x).reduce(gram, h)[:rank, :rank] / total)
        vectors, is_lost = np.pad(vectors, ((0, self.p - rank), (0, 0))), (abs(values) < 1e-12) & self.separated.any()
        self.lost = self.basis @ vectors[:, is_lost]
        self.bread = vectors[:, ~is_lost] / np.sqrt(np.where(values < 1e-12, np.nan, values)[~is_lost] * total)
        if self.separated.any():
            hessian = CrossedHessian(self.factors, self.weights)
            self.loose = self.probe - hessian.partial_out([self.factors.matrix @ self.probe], _EXACTLY)[1][0]

    def limit(self) -> Limit:
        """The separated rows whose effects stay finite show which ways the lost terms can go."""
        rows = self.table.take_rows(np.flatnonzero(self.separated))
        gains = (self.gains(self.lost) / self.gains(self.direction)[:, None])[abs(self.gains(self.loose)) <= self.tie]
        gains = gains * (abs(gains) > self.tie * abs(gains).max(axis=1, initial=0, keepdims=True))
        cone = sparse.csr_array(gains[gains.any(axis=1)])
        forms = self.lost[: self.p]
        forms = forms * (np.linalg.norm(forms, axis=1) > 1e-6 * np.linalg.norm(self.basis[: self.p], axis=1))[:, None]
        lost = np.vstack([forms, self.lost[self.p :]])
        rises, falls = possible_signs(cone, forms)
        signs = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf])
        rivals = self._past_infinite_levels(lost @ spanning_rays(cone)[0])
        return Limit(self.direction, self.tie, signs).with_rivals(rivals).trusting(rows, None)

    def _past_infinite_levels(self, rays: np.ndarray) -> np.ndarray:
        """The rivals, given those of the terms. There may be too many infinite levels for each to have its own.

        Such a level goes at least as far as its anchor needs: a row in which no other level is infinite. So the rays
        leave the anchors where they are, and all the levels on one side share a rival that takes them further.
        """
        rows, sides = self.table.take_rows(np.flatnonzero(self.separated)), self.sides[self.separated]
        matrix = self.factors.matrix[self.separated]
        is_infinite = self.weights @ self.factors.matrix == 0
        own = matrix.multiply(is_infinite).tocsr()
        own.eliminate_zeros()
        candidates = np.flatnonzero(np.diff(own.indptr) == 1)
        candidates = candidates[np.argsort(self.gains(self.direction)[candidates], kind="stable")]  # the neediest first
        levels, first = np.unique(own[candidates].indices, return_index=True)
        anchors = candidates[first]
        rays = np.column_stack([rays, self.loose, -self.loose])
        rays[levels] -= rows.take_rows(anchors).block(slice(None)).dot(rays)
        further = np.zeros((len(rays), 2))
        further[levels, 1 * (sides[anchors] > 0)] = sides[anchors]
        return np.hstack([rays, further])

    def effects(self, sizes: np.ndarray) -> np.ndarray:
        """Each level's, against the levels of the commonest row. NaN where no chain of rows connects it to those."""
        matrix, parts = self.factors.matrix, self.factors.parts
        commonness = matrix @ (sizes + np.linspace(0.1, 0, len(sizes)))  # a tie goes to the first levels
        references = matrix[[np.argmax(commonness * (self.counted > 0))]].indices
        vectors = np.array([self.coef, self.direction, self.loose + self.lost.sum(axis=1)])
        for part, reference in zip(parts[1:], references[1:], strict=True):
            vectors[:, parts[0]] += (shift := vectors[:, [reference]])
            vectors[:, part] -= shift
        values, pulls, drift = vectors
        return np.select([abs(pulls) > self.tie, abs(drift) > self.tie], [pulls * np.inf, np.nan], values)


def _working_response(setup: Setup, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A predictor near each row's response. Regressing it on the design gives the start, and solves least squares."""
    f, eta = setup.f, setup.f.y
    if f.family.predictor is None:
        return np.zeros(len(weights))
    if f.family.link != "identity":
        means = np.bincount(groups, weights * f.y) / np.bincount(groups, weights)
        eta = f.family.predictor((f.y + means[groups]) / 2)
    return np.where(np.isfinite(eta), eta if f.offset is None else eta - f.offset, setup.null.intercept)
