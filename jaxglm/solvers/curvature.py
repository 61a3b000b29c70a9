"""The Hessian of a penalised fit in two forms: as a matrix, and as products when that would be too large."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.objectives import Objective, chain_curvature, predictor
from jaxglm.solvers.columns import column_moments

# Of the diagonal. It makes dependent columns solvable, and only changes the route to the optimum.
_DAMPING = 1e-12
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

    return f.design.reduce(part, f.y, f.weights, f.offset)


def _row_curvature(family: Family, eta: Array, y: Array, weights: Array) -> np.ndarray:
    """wℓ″, made positive: it only steers, and a subproblem that is not convex has no solution."""
    loss, slope, curvature = rows.over_rows(rows.observed, family, np.asarray(eta), y, weights)
    if family.is_multinomial or curvature.min() > 0:
        return curvature
    straight = np.nan_to_num(1e-3 * slope**2 / abs(loss), posinf=0)
    return np.where(curvature == 0, straight, abs(curvature))


class Formed:
    """scale·matrix + diag(ridge), solved by Cholesky's method. It keeps the last factor."""

    is_exact = True

    def __init__(self, matrix: np.ndarray, scale: float, ridge: np.ndarray) -> None:
        self.matrix, self.scale, self.ridge = matrix, scale, ridge
        self.diagonal = scale * matrix.diagonal() + ridge
        self._active, self._factor = b"", np.empty((0, 0))

    def times(self, v: np.ndarray) -> np.ndarray:
        return self.scale * (self.matrix @ v) + self.ridge * v

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        if active.tobytes() != self._active:
            self._active, self._factor = active.tobytes(), self._factorise(np.flatnonzero(active))
        solution = np.zeros(len(right))
        solution[active] = cholesky_solve(self._factor, right[active] / self.scale)
        return solution

    def _factorise(self, kept: np.ndarray) -> np.ndarray:
        part, diagonal = self.matrix.take(kept, axis=0).take(kept, axis=1), self.diagonal[kept] / self.scale
        for damping in (_DAMPING, 1e-8, 1e-4):
            np.fill_diagonal(part, diagonal * (1 + damping) + (diagonal == 0))
            factor = cholesky(part) if len(kept) else part
            if np.isfinite(factor.diagonal()).all():
                break
        return factor


class Products:
    """v ↦ Xᵀ(ℓ″·Xv) + ridge·v, solved by conjugate gradients on implicitly centred and scaled columns.

    Residuals are measured as a decrement is. A solve stops at `floor`, or at a fraction of the first residual
    that shrinks as that falls below `spread`, which keeps Newton's convergence faster than linear.
    """

    is_exact = False

    def __init__(self, f: Objective, w: np.ndarray, ridge: np.ndarray, spread: float, floor: float) -> None:
        self.f, self.shape, self.ridge, self.spread, self.floor = f, w.shape, ridge, spread, floor

        def part(block: Design, y: Array, weights: Array, offset: Array) -> tuple[np.ndarray, np.ndarray]:
            eta = np.asarray(predictor(block, w, offset))
            if f.family.is_multinomial:
                return eta, rows.over_rows(_mean_curvature, f.family, eta, y, weights)[0]
            return eta, _row_curvature(f.family, eta, y, weights)

        self.eta, self.curvature = f.design.map(part, f.y, f.weights, f.offset)
        # Classes share their scales, or steps would stray along the shifts that only the penalty resists.
        sums, squares = column_moments(f.design, self.curvature)
        self.means = sums / sums[0] if f.intercept else np.zeros(len(w))
        self.means[0] = 0
        variances = np.maximum(squares - self.means * sums, 1e-12 * squares)
        self.diagonal = np.repeat(variances, w.size // len(w)) + ridge

    def times(self, v: np.ndarray) -> np.ndarray:
        f, direction = self.f, v.reshape(self.shape)

        def part(block: Design, curvature: Array, eta: Array, y: Array, weights: Array) -> np.ndarray:
            move = np.asarray(block.dot(direction))
            if not f.family.is_multinomial:
                return np.asarray(block.transpose_dot(curvature * move))
            (change,) = rows.over_rows(_slope_change, f.family, np.hstack([eta, move]), y, weights)
            return np.asarray(block.transpose_dot(change))

        return f.design.reduce(part, self.curvature, self.eta, f.y, f.weights).ravel() + self.ridge * v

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


def _mean_curvature(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """The mean of the eigenvalues of wℓ″, apart from the zero that belongs to a shift of all classes."""
    return rows.weighted(weight, jnp.trace(jax.hessian(family.row_loss)(eta, y)) / (len(eta) - 1))


def _slope_change(family: Family, eta_and_move: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """wℓ″ times a move of η, without the classes × classes matrix."""
    eta, move = jnp.split(eta_and_move, 2)
    return rows.weighted(weight, jax.jvp(lambda at: jax.grad(family.row_loss)(at, y), (eta,), (move,))[1])
