"""The terms' columns with the effects partialled out: those that are left, and the directions that move no row."""

from typing import NamedTuple

import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.design.moments import triangular_factor
from jaxglm.design.table import Table
from jaxglm.estimation.optimum import NonFiniteStart
from jaxglm.inference.rank import orthogonal_basis
from jaxglm.solvers.crossed import Crossed, CrossedHessian

_EXACTLY = 1e-10  # how well the effects are partialled out, relative to a column's spread


class Within(NamedTuple):
    """The search runs on `x` and the levels. `basis`, `null` and `loose` are in the design's own parameters."""

    x: np.ndarray  # rows × terms: an orthonormal column for each kept term, and then zeros
    basis: np.ndarray  # what gives each of those columns
    kept: np.ndarray  # the terms that are no combination of the effects and earlier terms
    null: np.ndarray  # for each other term, a direction that moves no row, at a random scale
    loose: np.ndarray  # a random such direction of the levels alone
    tie: float  # the most that rounding lets those move a row
    start: np.ndarray  # the regression of the target on `x` and the levels

    def to_design(self, params: np.ndarray) -> np.ndarray:
        p = len(self.kept)
        return np.append(np.zeros(p), params[p:]) + self.basis @ params[:p]


def within(table: Table, factors: Crossed, weights: np.ndarray, target: np.ndarray) -> Within:
    p, total = factors.terms.stop, weights.sum()
    terms = table.numbers if len(table.positions) == p else table.take_columns(np.arange(p))
    x = terms.block(slice(None)).to_array()
    probe = np.append(np.zeros(p), np.random.default_rng(0).normal(size=table.width - p))
    columns = [*x.T, target, factors.matrix @ probe]
    left, effects, spreads = CrossedHessian(factors, weights).partial_out(columns, _EXACTLY)
    if not np.isfinite(spreads).all():
        raise NonFiniteStart("A column is too large to square. Rescale any with values beyond 1e150.")
    # Column j less its effects is the design times to_left[:, j].
    to_left, spreads = np.eye(table.width, p) - effects[:p].T, spreads[:p]

    # The effects explain all of the probe, so what is left of it shows how exact the others are.
    error = abs(left[-1] * (weights > 0)).max()
    noise = (1e-9 + error) * spreads + 10 * terms.rounding * (spreads + abs(weights @ x) / total)
    triangle = triangular_factor(Dense(left[:-1].T), weights) / total**0.5
    kept, whitener = orthogonal_basis(triangle[:, :p], np.ones(p, bool), noise)
    whitener = np.pad(whitener, ((0, 0), (0, p - kept.sum())))
    fits = (triangle[:, :p] @ whitener).T @ triangle  # of each column and the target, on the orthonormal ones

    null = (np.eye(p) - whitener @ fits[:, :p])[:, ~kept]
    null *= ~kept[:, None] | (abs(null) * spreads[:, None] > noise @ abs(null))
    sizes = (spreads + 1e6 * noise) @ abs(null) + 1e-30
    null *= np.random.default_rng(0).uniform(1, 2, len(sizes)) / sizes
    return Within(
        x=(whitener.T @ left[:p]).T,
        basis=to_left @ whitener,
        kept=kept,
        null=to_left @ null,
        loose=probe - effects[-1],
        tie=1e-5 + 100 * error,
        start=np.append(fits[:, p], effects[p, p:]),
    )
