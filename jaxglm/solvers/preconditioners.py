"""Approximations to a Hessian that is too large to form. They are quick to invert."""

from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, matmul, namespace
from jaxglm.design import base
from jaxglm.design.moments import column_moments
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective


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
        """For columns × predictors, of which only the `active` move. `scales` multiply each predictor's weights."""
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


class Sketched(NamedTuple):
    """For a matrix W that some data multiply: the few directions that stretch most in all of its columns alike."""

    basis: Array
    shrinkage: Array  # what brings each direction's curvature down to the rest's

    @classmethod
    def of(cls, images: Array) -> "Sketched":
        """From the Hessian's products with a few matrices of noise. Each of their columns samples those directions."""
        xp = namespace(images)
        samples = xp.nan_to_num(xp.concatenate(images, axis=1), posinf=0, neginf=0)
        basis, sizes, _ = xp.linalg.svd(samples, full_matrices=False)
        rank = len(sizes) // 2  # the others are sampled too poorly
        floor = xp.maximum(sizes[rank], xp.finfo(sizes.dtype).eps ** 0.25 * sizes[0])
        return cls(basis[:, :rank], xp.where(sizes > floor, 1 - floor / sizes, 0)[:rank, None])

    def solve(self, right: Array) -> Array:
        return right - matmul(self.basis, self.shrinkage * matmul(self.basis.T, right))


def steering_curvature(f: Objective, w: Array) -> Array:
    """wℓ″ of a block, made positive: it only steers, and a subproblem that is not convex has no solution."""
    loss, slope, curvature = f.row_terms(rows.observed, w)
    xp = namespace(curvature)
    if f.family.is_vector or (xp is np and curvature.min() > 0):
        return curvature
    return xp.where(curvature == 0, xp.nan_to_num(1e-3 * slope**2 / abs(loss), posinf=0), abs(curvature))
