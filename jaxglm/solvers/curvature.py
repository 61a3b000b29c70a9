"""The Hessian of a penalised fit in two forms: as a matrix, and as products when that would be too large."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import lapack

from jaxglm.arrays import Array, even_slices
from jaxglm.design.base import Design
from jaxglm.design.moments import column_moments
from jaxglm.design.threads import in_parallel
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.objectives.objective import Objective, chain_curvature, predictor

# Of the diagonal. It makes dependent columns solvable, and only changes the route to the optimum.
_DAMPING = 1e-12
_FEWEST_UPDATED = 64  # a smaller factor is quicker to make again
_WORTH_SHARING = 2e7  # multiplications
_MOST_PRODUCTS = 2000  # in one solve


def on_columns(f: Objective, columns: np.ndarray) -> Objective:
    """An objective without a ridge penalty, with its other coefficients fixed at zero."""
    return f if len(columns) == f.design.shape[1] else replace(f, design=f.design.take_columns(columns))


def formed_hessian(f: Objective, w: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Of the summed loss in `w[columns]`, flat. All other rows of w must be zero."""

    def part(block: Design, y: Array, weights: Array, offset: Array) -> np.ndarray:
        block = block if len(columns) == len(w) else block.take_columns(columns)
        curvature = _row_curvature(f.family, predictor(block, w[columns], offset), y, weights)
        return np.asarray(chain_curvature(block, curvature))

    def total(some: Objective) -> np.ndarray:
        return some.design.reduce(part, some.y, some.weights, some.offset)

    n = f.design.shape[0]
    if n > 1024 or n * len(columns) ** 2 < _WORTH_SHARING or not f.design.on_host:
        return total(f)
    # So few rows are a single block, which would leave all workers but one idle.
    return functools.reduce(np.add, in_parallel(total, [f.take_rows(half) for half in even_slices(n, n // 2 + 1)]))


def _row_curvature(family: Family, eta: Array, y: Array, weights: Array) -> np.ndarray:
    """wℓ″, made positive: it only steers, and a subproblem that is not convex has no solution."""
    loss, slope, curvature = rows.over_rows(rows.observed, family, np.asarray(eta), y, weights)
    if family.is_multinomial or curvature.min() > 0:
        return curvature
    straight = np.nan_to_num(1e-3 * slope**2 / abs(loss), posinf=0)
    return np.where(curvature == 0, straight, abs(curvature))


class Formed:
    """scale·matrix + diag(ridge), solved by Cholesky's method.

    The active set changes by a few at a time. So the last factor is extended by those that enter, and those that
    have left are held at zero by a projection.
    """

    is_exact = True

    def __init__(self, matrix: np.ndarray, scale: float, ridge: np.ndarray) -> None:
        self.matrix, self.scale, self.ridge = matrix, scale, ridge
        self.diagonal = scale * matrix.diagonal() + ridge
        self._order, self._factor = np.empty(0, np.intp), np.empty((0, 0))

    def rescale(self, scale: float) -> bool:
        """Whether the factor will do for this scale. Without a ridge it always does."""
        if self.ridge.any():
            return abs(self.scale / scale - 1) < 3e-3
        self.scale, self.diagonal = scale, scale * self.matrix.diagonal()
        return True

    def times(self, v: np.ndarray) -> np.ndarray:
        return self.scale * (self.matrix @ v) + self.ridge * v

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        solution, entering = np.zeros(len(right)), active.copy()
        entering[self._order] = False
        n_changes = np.count_nonzero(entering) + np.count_nonzero(~active[self._order])
        if n_changes and not (8 * n_changes < len(self._order) > _FEWEST_UPDATED and self._extend(entering)):
            self._factorise(np.flatnonzero(active))
        order, factor = self._order, self._factor
        if not len(order):
            return solution
        half = lapack.dtrtrs(factor, (right * active)[order] / self.scale, trans=1)[0]
        if len(left := np.flatnonzero(~active[order])):
            normals = lapack.dtrtrs(factor, np.equal.outer(left, np.arange(len(order))).T, trans=1)[0]
            half -= normals @ cholesky_solve(cholesky(normals.T @ normals), half @ normals)
        solution[order] = lapack.dtrtrs(factor, half)[0]
        return solution * active

    def _factorise(self, kept: np.ndarray) -> None:
        for damping in (_DAMPING, 1e-8, 1e-4):
            self._order, self._factor = kept, cholesky(self._part(kept, damping)) if len(kept) else np.empty((0, 0))
            if np.isfinite(self._factor.diagonal()).all():
                break

    def _extend(self, entering: np.ndarray) -> bool:
        """False if the columns are too nearly dependent for a projection to be accurate."""
        if len(new := np.flatnonzero(entering)):
            old, size = len(self._order), len(self._order) + len(new)
            edge = lapack.dtrtrs(self._factor, self.matrix[new][:, self._order].T, trans=1)[0]
            factor = np.zeros((size, size), order="F")
            factor[:old, :old], factor[:old, old:] = self._factor, edge
            factor[old:, old:] = cholesky(self._part(new, _DAMPING) - edge.T @ edge)
            self._order, self._factor = np.append(self._order, new), factor
        return bool((self.scale * self._factor.diagonal() ** 2 > 1e-6 * self.diagonal[self._order]).all())

    def _part(self, kept: np.ndarray, damping: float) -> np.ndarray:
        part, diagonal = self.matrix.take(kept, axis=0).take(kept, axis=1), self.diagonal[kept] / self.scale
        np.fill_diagonal(part, diagonal * (1 + damping) + (diagonal == 0))
        return part


class Products:
    """v ↦ Xᵀ(ℓ″·Xv) + ridge·v, solved by conjugate gradients on implicitly centred and scaled columns.

    Residuals are measured as a decrement is. A solve stops at `floor`, or at a fraction of the first residual
    that shrinks as that falls below `spread`, which keeps Newton's convergence faster than linear.
    """

    is_exact = False

    def __init__(self, f: Objective, w: np.ndarray, ridge: np.ndarray, spread: float, floor: float) -> None:
        self.f, self.shape, self.ridge, self.spread, self.floor = f, w.shape, ridge, spread, floor

        def part(block: Design, y: Array, weights: Array, offset: Array) -> np.ndarray:
            eta = np.asarray(predictor(block, w, offset))
            if f.family.is_multinomial:
                return np.ascontiguousarray(rows.over_rows(rows.mean, f.family, eta)[0])
            return _row_curvature(f.family, eta, y, weights)

        # For each row wℓ″, or the classes' probabilities: ℓ″ is their covariance, and too large to keep.
        self.rows = curvature = f.design.map(part, f.y, f.weights, f.offset)
        if f.family.is_multinomial:
            # Classes share their scales, or steps would stray along the shifts that only the penalty resists.
            curvature = (self.rows * (1 - self.rows)).sum(axis=1) / (w.shape[1] - 1)
            curvature = curvature if f.weights is None else curvature * f.weights
        sums, squares = column_moments(f.design, curvature)
        self.means = sums / sums[0] if f.intercept else np.zeros(len(w))
        self.means[0] = 0
        variances = np.maximum(squares - self.means * sums, 1e-12 * squares)
        self.diagonal = np.repeat(variances, w.size // len(w)) + ridge

    def times(self, v: np.ndarray) -> np.ndarray:
        f, direction = self.f, v.reshape(self.shape)

        def part(block: Design, factors: Array, weights: Array) -> np.ndarray:
            move = np.asarray(block.dot(direction))
            if f.family.is_multinomial:
                move = move - np.einsum("ij,ij->i", factors, move)[:, None]
                move = move if weights is None else move * weights[:, None]
            return np.asarray(block.transpose_dot(factors * move))

        return f.design.reduce(part, self.rows, f.weights).ravel() + self.ridge * v

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        kept: Any = slice(None) if active.all() else np.flatnonzero(active)
        units = (self.diagonal[kept] + (self.diagonal[kept] == 0)) ** -0.5
        n_classes = len(right) // len(self.means)

        def to_given(u: np.ndarray) -> np.ndarray:
            v = np.zeros(len(right))
            v[kept] = units * u
            v[:n_classes] -= self.means @ v.reshape(-1, n_classes)
            return v

        def to_standard(g: np.ndarray) -> np.ndarray:
            return units * (g - np.outer(self.means, g[:n_classes]).ravel())[kept]

        b = to_standard(right)
        operator = LinearOperator((len(b), len(b)), lambda u: to_standard(self.times(to_given(u))), dtype=float)
        forcing = float(np.clip((b @ b / self.spread) ** 0.25, 1e-3, 0.2)) if self.spread > 0 else 1e-3
        return to_given(cg(operator, b, rtol=forcing, atol=self.floor**0.5, maxiter=_MOST_PRODUCTS)[0])
