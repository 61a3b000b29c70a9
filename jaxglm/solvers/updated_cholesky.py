"""Solves with a dense Hessian on an active set that keeps changing."""

import numpy as np
from scipy.linalg import lapack

from jaxglm.linalg import cholesky, cholesky_solve

# Of the diagonal. It makes dependent columns solvable, and only changes the route to the optimum.
_DAMPING = 1e-12
_FEWEST_UPDATED = 64  # a smaller factor is quicker to make again


class UpdatedCholesky:
    """scale·matrix + diag(ridge), solved by Cholesky's method.

    The active set changes by a few at a time. So the last factor is extended by those that enter, and those that
    have left are held at zero by a projection.
    """

    def __init__(self, matrix: np.ndarray, scale: float, ridge: np.ndarray, damping: float = _DAMPING) -> None:
        self.matrix, self.scale, self.ridge, self.damping = matrix, scale, ridge, damping
        self.diagonal = scale * matrix.diagonal() + ridge
        self._order, self._factor = np.empty(0, np.intp), np.empty((0, 0))

    def adapt(self, scale: float, ridge: np.ndarray) -> bool:
        """Whether the factor will do for this scale and ridge. Without a ridge, it does for any scale."""
        if self.ridge.any() or ridge.any():
            return bool((self.ridge == ridge).all()) and abs(self.scale / scale - 1) < 3e-3
        self.scale, self.diagonal = scale, scale * self.matrix.diagonal()
        return True

    @property
    def is_accurate(self) -> bool:
        """Whether the columns that were last factored are far enough from dependent."""
        return bool((self.scale * self._factor.diagonal() ** 2 > 1e-6 * self.diagonal[self._order]).all())

    def times(self, v: np.ndarray) -> np.ndarray:
        return self.scale * (v @ self.matrix) + self.ridge * v

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        """`right` is a vector, or several as rows."""
        solution, entering = np.zeros(right.shape), active.copy()
        entering[self._order] = False
        n_changes = np.count_nonzero(entering) + np.count_nonzero(~active[self._order])
        if n_changes and not (8 * n_changes < len(self._order) > _FEWEST_UPDATED and self._extend(entering)):
            self._factorise(active.nonzero()[0])
        order, factor = self._order, self._factor
        if not len(order):
            return solution
        half = lapack.dtrtrs(factor, (right * active).take(order, axis=-1).T / self.scale, trans=1)[0]
        if len(left := (~active[order]).nonzero()[0]):
            normals = lapack.dtrtrs(factor, np.equal.outer(left, np.arange(len(order))).T, trans=1)[0]
            half -= normals @ cholesky_solve(cholesky(normals.T @ normals), normals.T @ half)
        solution[..., order] = lapack.dtrtrs(factor, half)[0].T
        return solution * active

    def _factorise(self, kept: np.ndarray) -> None:
        for damping in (self.damping, 1e-8, 1e-4):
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
            factor[old:, old:] = cholesky(self._part(new, self.damping) - edge.T @ edge)
            self._order, self._factor = np.append(self._order, new), factor
        return self.is_accurate

    def _part(self, kept: np.ndarray, damping: float) -> np.ndarray:
        part, diagonal = self.matrix.take(kept, axis=0).take(kept, axis=1), self.diagonal[kept] / self.scale
        part.flat[:: len(kept) + 1] = diagonal * (1 + damping) + (diagonal == 0)
        return part
