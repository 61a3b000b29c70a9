"""A Hessian that is too large to form: its products with vectors, and an approximation that is quick to invert."""

import math
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, matmul, namespace
from jaxglm.design import base
from jaxglm.design.moments import column_moments
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.conjugate_gradients import conjugate_gradients

_MOST_PRODUCTS = 2000  # in one solve


class Standardised(NamedTuple):
    """The Hessian as if the centred columns were uncorrelated, and every predictor had these row weights."""

    means: Array  # 0 throughout if there is no intercept to take them up
    variances: Array  # summed
    ridge: Array  # for each column

    @classmethod
    def of(cls, f: Objective, weights: Array | None, ridge: Array) -> "Standardised":
        sums, squares = column_moments(f.design, weights)
        xp = namespace(sums)
        means = xp.where((xp.arange(len(sums)) > 0) & f.intercept, sums / xp.where(sums[0] == 0, 1, sums[0]), 0)
        return cls(means, xp.maximum(squares - means * sums, 4096 * xp.finfo(sums.dtype).eps * squares), ridge)

    def solve(self, right: Array, scales: Array = 1.0, active: Array = True) -> Array:
        """For columns × predictors. `scales` multiply each predictor's weights."""
        xp = namespace(right)
        diagonal = self.variances[:, None] * scales + self.ridge[:, None]
        right = xp.where(active, right, 0)
        move = xp.where(active, right - xp.outer(self.means, right[0]), 0) / xp.where(diagonal == 0, 1, diagonal)
        return xp.where(active, xp.concatenate([(move[0] - matmul(self.means, move))[None], move[1:]]), 0)


class Whitened(NamedTuple):
    """The same with the columns' correlations, in a basis in which the Gram matrix and the ridge are both diagonal."""

    basis: Array
    variances: Array  # and the ridge is 1 − variances

    @classmethod
    def of(cls, f: Objective, weights: Array | None, ridge: Array) -> "Whitened":
        gram = f.design.reduce(base.gram, weights)
        xp = namespace(gram)
        added = ridge + xp.finfo(gram.dtype).eps ** 0.625 * gram.diagonal()
        scale = xp.sqrt(xp.where(added == 0, 1, added))
        values, vectors = xp.linalg.eigh(gram / scale[:, None] / scale[None])
        values = xp.maximum(values, 0)
        return cls(vectors / scale[:, None] / xp.sqrt(1 + values)[None], values / (1 + values))

    def solve(self, right: Array, scales: Array = 1.0) -> Array:
        diagonal = self.variances[:, None] * scales + (1 - self.variances[:, None])
        return matmul(self.basis, matmul(self.basis.T, right) / diagonal)


class Products:
    """v ↦ Xᵀ(ℓ″·Xv) + ridge·v for a summed objective, solved by conjugate gradients on standardised columns.

    Residuals are measured as a decrement is. A solve stops at `floor`, or at a fraction of the first residual
    that shrinks as that falls below `spread`, which keeps Newton's convergence faster than linear.
    """

    is_exact = False

    def __init__(self, f: Objective, w: np.ndarray, ridge: np.ndarray, spread: float, floor: float) -> None:
        self.f, self.w, self.ridge, self.spread, self.floor = f, w, ridge, spread, floor
        self.curvature = f.map(typical_curvature, w=w, width=math.prod(w.shape[1:]))
        self.columns = Standardised.of(f, self.curvature, ridge.reshape(len(w), -1)[:, 0])
        self.diagonal = np.repeat(self.columns.variances, w.size // len(w)) + ridge

    def times(self, v: np.ndarray) -> np.ndarray:
        if not self.f.family.is_vector:
            return np.asarray(self.f.design.reduce(base.gram_times, self.curvature, v=v) + self.ridge * v)
        return np.asarray(self.f.hessian_times(self.w, v[None])[0] + self.ridge * v)  # ℓ″ is too large to keep

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        def precondition(residual: np.ndarray) -> np.ndarray:
            by_column = len(self.w), -1
            return self.columns.solve(residual.reshape(by_column), active=active.reshape(by_column)).ravel()

        size = right @ precondition(right)
        forcing = np.clip((size / self.spread) ** 0.5, 1e-6, 0.04) if self.spread > 0 else 1e-6
        limits = {"relative": forcing, "absolute": self.floor, "max_steps": _MOST_PRODUCTS}
        found = conjugate_gradients(self.times, right, precondition=precondition, **limits)
        return np.asarray(found.solution if found.steps or found.curves else found.search)


def typical_curvature(f: Objective, *, w: Array) -> Array:
    """One positive number for each row of a block. Of several predictors, the slopes' sizes stand in for ℓ″."""
    return abs(f.row_terms(rows.slope, w)[1]).mean(axis=1) / 2 if f.family.is_vector else steering_curvature(f, w)


def steering_curvature(f: Objective, w: Array) -> Array:
    """wℓ″ of a block, made positive: it only steers, and a subproblem that is not convex has no solution."""
    loss, slope, curvature = f.row_terms(rows.observed, w)
    xp = namespace(curvature)
    if f.family.is_vector or (xp is np and curvature.min() > 0):
        return curvature
    return xp.where(curvature == 0, xp.nan_to_num(1e-3 * slope**2 / abs(loss), posinf=0), abs(curvature))
