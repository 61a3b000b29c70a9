"""What a model keeps of a partial separation: enough to give a new row its limit, or to see that it has none."""

from typing import Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array, even_slices, namespace
from jaxglm.design.base import Design
from jaxglm.design.views import WithIntercept
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.inference.separation import limiting_signs
from jaxglm.objectives.layout import moves_along

_RIVALS_AT_ONCE = 32
_RIVAL_TIE = 1e-6  # the rounding in a move along a rival, relative to that along the direction


class Limit(NamedTuple):
    """The coefficients go to infinity along `direction`. A whole cone of other directions fits the data as well."""

    direction: np.ndarray
    tie: float  # |x·direction| up to this is rounding
    signs: np.ndarray  # ±inf or NaN for each coefficient that does not stay finite, else 0
    drift: np.ndarray | None = None  # a random one of the cone's directions; without it, `direction` alone decides
    # The cone's edges, as flat columns. If it has too many, those of a wider cone, which may dispute a fitted row.
    rivals: np.ndarray | None = None
    marks: np.ndarray | None = None  # then a row's key is its product with these random numbers,
    cells: np.ndarray | None = None  # and these are the keys of the disputed fitted rows, in order

    def sides(self, block: Design) -> Array:
        """For each row and predictor, the sign of its infinite limit, 0 if it stays finite, or NaN if that is open."""
        pulls = block.dot(self.direction)
        xp = namespace(pulls)
        if self.direction.ndim > 1:  # only the classes that are pulled furthest keep any probability
            pulls = pulls - pulls.max(axis=1, keepdims=True)
        pulls = xp.where(abs(pulls) > self.tie, pulls, 0)
        if self.drift is None or self.rivals is None:
            return xp.sign(pulls)
        if xp is np:  # most rows are in no separated level; the bar is low, since rivals cancel in part
            moved = np.flatnonzero(_as_matrix(abs(block.dot(self.drift)) > self.tie / 1000).any(axis=1))
            disputed = np.zeros(pulls.shape, bool)
            disputed[moved] = self._disputed(block.take_rows(moved).block(slice(None)), pulls[moved])
        else:
            disputed = self._disputed(block, pulls)
        return xp.where(disputed, np.nan, xp.sign(pulls))

    def _disputed(self, block: Design, pulls: Array) -> Array:
        """Whether any rival moves a predictor against its pull, or moves one that has none."""
        assert self.rivals is not None
        xp, own = namespace(pulls), _as_matrix(pulls)[..., None]
        disputed = xp.zeros(own.shape[:2], bool)
        for some in even_slices(self.rivals.shape[1], _RIVALS_AT_ONCE):
            moves = moves_along(block, self.rivals[:, some])
            if self.direction.ndim > 1:
                moves = moves - xp.take_along_axis(moves, own.argmax(axis=1, keepdims=True), axis=1)
            against = xp.where(own == 0, abs(moves), -xp.sign(own) * moves)
            disputed |= (against > self.tie + _RIVAL_TIE * (1 + abs(own))).any(axis=2)
        if self.cells is not None:
            disputed &= ~_is_among(_keys(block, self.marks), self.cells)[:, None]
        return disputed.reshape(pulls.shape)

    def with_rivals(self, rivals: np.ndarray) -> "Limit":
        drift = rivals @ np.random.default_rng(0).uniform(1, 10, rivals.shape[1])
        return self._replace(rivals=rivals, drift=drift.reshape(self.direction.shape))

    def trusting(self, fitted: Design, weights: Array | None) -> "Limit":
        """For rivals that span too wide a cone: the fitted rows have their limits, whatever those say."""
        assert self.rivals is not None
        sizes = abs(self.rivals).max(axis=1)
        marks = (sizes * np.random.default_rng(0).uniform(1, 2, len(sizes)))[:, None]
        keys = fitted.map(_disputed_keys, weights, limit=self._replace(marks=marks))
        cells = np.asarray(fitted.namespace.unique(keys[keys == keys]))
        return self._replace(marks=marks, cells=cells) if len(cells) else self


def limit_of(setup: Setup, optimum: Optimum) -> Limit | None:
    if (separation := optimum.separation) is None:
        return None
    from jaxglm.inference.separation_lp import spanning_rays

    null = setup.to_user(separation.null)
    # Undoing the shift can leave rounding in the intercept of a direction that does not move it.
    null = np.where(abs(null) > 1e-9 * abs(separation.null), null, 0)
    direction, signs = setup.to_user(separation.direction), limiting_signs(separation, null)
    rays, is_exact = spanning_rays(separation.margins)
    limit = Limit(direction.reshape(setup.shape), separation.tie, signs.reshape(setup.shape)).with_rivals(null @ rays)
    if is_exact:
        return limit
    design = WithIntercept(setup.problem.design) if setup.f.intercept else setup.problem.design
    return limit.trusting(design, setup.f.weights)


def encoder_in(limit: Limit | None, setup: Setup) -> Any:
    """The problem's encoder, with no share in an average level for the separated ones."""
    problem, encoder = setup.problem, setup.problem.encoder
    if limit is None or not hasattr(encoder, "without_separated"):
        return encoder
    assert limit.drift is not None  # along it, opposite infinities cannot cancel
    pulls = limit.drift if problem.intercept or setup.f.family.has_layout else np.insert(limit.drift, 0, 0, axis=0)
    return encoder.without_separated(pulls, limit.tie)


def _as_matrix(by_row: Array) -> Array:
    return by_row if by_row.ndim == 2 else by_row[:, None]


def _keys(block: Design, marks: Array) -> Array:
    return moves_along(block, marks).sum(axis=(1, 2))


def _disputed_keys(block: Design, weights: Array | None, *, limit: Limit) -> Array:
    """NaN for the other rows."""
    xp = block.namespace
    is_disputed = _as_matrix(xp.isnan(limit.sides(block))).any(axis=1)
    return xp.where(is_disputed if weights is None else is_disputed & (weights > 0), _keys(block, limit.marks), np.nan)


def _is_among(keys: Array, cells: Array) -> Array:
    """To within rounding, which depends on how the rows are stored."""
    xp = namespace(keys, cells)
    rounding = 1e-13 * abs(cells).max()
    return xp.searchsorted(cells, keys - rounding) < xp.searchsorted(cells, keys + rounding, side="right")
