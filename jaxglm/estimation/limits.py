"""What a model keeps of a partial separation."""

from typing import Any, NamedTuple

import numpy as np

from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.inference.separation import limiting_signs


class Limit(NamedTuple):
    """Partial separation: the coefficients go to infinity along `direction`."""

    direction: np.ndarray
    tie: float  # |x·direction| up to this is rounding
    signs: np.ndarray  # ±inf or NaN for each coefficient that does not stay finite, else 0
    drift: np.ndarray | None = None  # a random change of direction after which it fits the data just as well
    # With absorbed effects, a row is surely infinite if it is a sum of fitted ones on one side, or has their levels.
    marks: np.ndarray | None = None  # for each level: its sign, 1 if infinite, what such sums cancel, a random key
    cells: np.ndarray | None = None  # the summed keys of the fitted rows that are not such sums
    rivals: np.ndarray | None = None  # as columns, very different directions that also fit as well


def limit_of(setup: Setup, optimum: Optimum) -> Limit | None:
    separation = optimum.separation
    if separation is None:
        return None
    null = setup.to_user(separation.null)
    # Undoing the shift can leave rounding in the intercept of a direction that does not move it.
    null = np.where(abs(null) > 1e-9 * abs(separation.null), null, 0)
    direction, signs = setup.to_user(separation.direction), limiting_signs(separation, null)
    # Every separated row has a margin of at least 1, and keeps half of it.
    mix = np.random.default_rng(0).normal(size=null.shape[1]) / (abs(separation.margins).max(axis=0).toarray() + 1e-9)
    drift = null @ mix / (2 * abs(separation.margins @ mix).max())
    shape = setup.shape
    limit = Limit(direction.reshape(shape), separation.tie, signs.reshape(shape), drift.reshape(shape))
    if null.shape[1] == 1 or setup.f.family.is_vector:
        return limit
    from jaxglm.inference.separation_lp import scattered_directions

    return limit._replace(rivals=direction[:, None] + 1000 * null @ scattered_directions(separation.margins, 32))


def encoder_in(limit: Limit | None, setup: Setup) -> Any:
    """The problem's encoder, with no share in an average level for the separated ones."""
    problem, encoder = setup.problem, setup.problem.encoder
    if limit is None or not hasattr(encoder, "without_separated"):
        return encoder
    pulls = limit.direction + limit.drift  # with the drift, opposite infinities cannot cancel
    pulls = pulls if problem.intercept or setup.f.family.has_layout else np.insert(pulls, 0, 0, axis=0)
    return encoder.without_separated(pulls, limit.tie)
