"""What aliased columns leave undetermined, and which column of a dependency gives way."""

import math
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, namespace, per_row
from jaxglm.design import base
from jaxglm.design.base import Design
from jaxglm.design.views import WithIntercept
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.inference.rank import column_basis
from jaxglm.inputs.term_lookup import whole_terms
from jaxglm.linalg import cholesky, triangular_inverse


class Dependencies(NamedTuple):
    aliased: np.ndarray  # the columns whose coefficient is 0
    # Terms × dependencies, with X·null = 0 for the fitted rows. The columns are scaled at random, so their sum
    # stands for them all: a row can be estimated if its product with the sum is within `tie`.
    null: np.ndarray
    tie: float
    reduced: np.ndarray  # the same for shifted columns, each 1 at its aliased column and 0 at the others


def settle(setup: Setup, optimum: Optimum, spared: np.ndarray) -> tuple[Optimum, Dependencies | None]:
    """The same fit, with the right column of each dependency at 0. `spared` are the columns without a penalty."""
    if optimum.aliased is None or not optimum.aliased.any():
        return optimum, None
    found = dependencies(setup, optimum.aliased, spared)
    if (found.aliased == optimum.aliased).all():
        return optimum, found

    def moved(params: np.ndarray) -> np.ndarray:
        before = params.reshape(len(found.aliased), -1)
        return _less_product(before, found.reduced, before[found.aliased]).reshape(params.shape)

    if (separation := optimum.separation) is not None:
        separation = separation._replace(direction=moved(separation.direction), null=moved(separation.null))
    factor = None if optimum.factor is None else moved(optimum.factor)
    settled = optimum._replace(params=moved(optimum.params), factor=factor, aliased=found.aliased)
    return settled._replace(separation=separation), found


def dependencies(setup: Setup, aliased: np.ndarray, spared: np.ndarray) -> Dependencies:
    """For these aliased columns, each a combination of the others."""
    f, p = setup.f, len(aliased)
    columns = np.flatnonzero(spared)
    design = f.design if len(columns) == p else f.design.take_columns(columns)
    gram = design.reduce(base.gram, f.weights)
    null, spread = np.zeros((p, int(aliased.sum()))), np.zeros(p)
    null[columns] = _null_vectors(design, f.weights, setup.shift[columns], aliased[columns], gram)
    spread[columns] = np.sqrt(gram.diagonal() / setup.null.weight)
    noise = (1e-8 * spread + max(1e-15, design.rounding) * (spread + abs(setup.shift))) @ abs(null)
    null *= aliased[:, None] | (abs(null) * spread[:, None] > noise)

    # Column by column, eliminate the least wanted of the terms that are left.
    order, chosen = _least_wanted_first(setup), []
    for index, vector in enumerate(null.T):
        chosen.append(pivot := order[np.argmax(vector[order] != 0)])
        vector /= vector[pivot]
        others = np.flatnonzero((null[pivot] != 0) & (np.arange(null.shape[1]) != index))
        null[:, others] = _less_product(null[:, others], vector[:, None], null[pivot, others][None])
    null = null[:, np.argsort(chosen)]

    size, origin = spread @ abs(null), abs(setup.shift) @ abs(null)
    given = setup.to_user(null).copy()
    given[0] *= (abs(given[0]) > 1e-8 * size + 1e-14 * origin) | (not f.intercept)
    scale = np.select([size > 0, origin > 0], [size, origin], 1e-30)
    given *= np.random.default_rng(0).uniform(1, 2, len(size)) / scale
    rows = WithIntercept(setup.problem.design) if f.intercept else setup.problem.design
    rounding = math.sqrt(rows.reduce(_squares, f.weights, vector=given.sum(axis=1)) / setup.null.n_rows)
    return Dependencies(np.isin(np.arange(p), chosen), given, 1e-6 + 1000 * rounding, null)


def orthonormaliser(
    design: Design, weights: Array | None, shift: np.ndarray, allowed: np.ndarray, gram: np.ndarray
) -> np.ndarray:
    """A matrix T for which √weights·X·T has orthonormal columns, with the span of the allowed ones."""
    kept, whitener = column_basis(design, weights, shift, allowed, gram)
    if whitener is None:
        whitener = np.zeros((len(kept), kept.sum()))
        whitener[kept] = triangular_inverse(cholesky(gram[np.ix_(kept, kept)]))
    return whitener


def _null_vectors(
    design: Design, weights: Array | None, shift: np.ndarray, aliased: np.ndarray, gram: np.ndarray
) -> np.ndarray:
    """Each aliased column, less its regression on the others."""
    null = 1.0 * np.equal.outer(np.arange(len(aliased)), np.flatnonzero(aliased))
    if not gram.diagonal()[aliased].any():
        return null
    basis = orthonormaliser(design, weights, shift, ~aliased, gram)
    null -= basis @ (basis.T @ gram[:, aliased])
    if ((basis**2).sum(axis=1) * gram.diagonal()).max() > 1e6:  # the Gram matrix has lost too many digits
        for _ in range(2):
            null -= basis @ (basis.T @ design.reduce(base.gram_times, weights, v=null, width=null.shape[1]))
    return null


def _least_wanted_first(setup: Setup) -> np.ndarray:
    """A term gives way to a finer factor that absorbs it, and otherwise to earlier terms.

    If a level gave way instead, the absorbed term would show a coefficient that only describes that level.
    """
    encoder, fineness = setup.problem.encoder, np.zeros(len(setup.shift))
    fineness[setup.intercepts] = np.inf
    if any((variables := encoder.term_variables).values()):
        cells = [(own, math.prod(len(v.levels.values) for v in own if v.levels)) for own in variables.values()]
        for name, positions in whole_terms(encoder, setup.f.intercept).items():
            fineness[positions] = max(count for own, count in cells if own >= variables[name])
    return np.argsort(-fineness, kind="stable")[::-1]


def _less_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """a − b·c, with an exact 0 where the terms cancel."""
    rest = a - b @ c
    return np.where(abs(rest) <= 1e-9 * (abs(b) @ abs(c)), 0.0, rest)


def _squares(block: Design, weights: Array | None, vector: Array) -> Array:
    squares = block.dot(vector) ** 2
    return (squares if weights is None else namespace(squares).where(per_row(weights > 0, squares), squares, 0)).sum()
