"""The factor of a Hessian that is mostly one diagonal block, as the levels of a wide categorical make it.

With those columns first, the Cholesky factor is [[diag(roots), coupling], [0, corner]]. That takes linear time
where the plain factor takes cubic.
"""

from typing import NamedTuple

import numpy as np

from jaxglm.linalg import cholesky, cholesky_solve, triangular_inverse
from jaxglm.solvers.directions import is_safe

_SMALLEST_BLOCK = 256


class Schur(NamedTuple):
    """Like a plain factor, it covers only the free parameters."""

    inner: np.ndarray  # which of them are in the diagonal block
    roots: np.ndarray
    coupling: np.ndarray  # block × others
    corner: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution, scaled = np.empty_like(right), right[self.inner] / self.roots
        solution[~self.inner] = others = cholesky_solve(self.corner, right[~self.inner] - scaled @ self.coupling)
        solution[self.inner] = (scaled - self.coupling @ others) / self.roots
        return solution

    def inverse(self, free: np.ndarray) -> np.ndarray:
        """F, with a row for every parameter, such that F Fᵀ is the inverse Hessian of the free ones."""
        rows, size = np.flatnonzero(free), len(self.roots)
        inverse = np.zeros((len(free), len(rows)))
        inverse[rows[self.inner], np.arange(size)] = 1 / self.roots
        inverse[rows, size:] = self._border_of_inverse()
        return inverse

    def variances(self) -> np.ndarray:
        """The diagonal of the inverse Hessian."""
        variances = (self._border_of_inverse() ** 2).sum(axis=1)
        variances[self.inner] += self.roots**-2
        return variances

    def _border_of_inverse(self) -> np.ndarray:
        border = np.empty((len(self.inner), len(self.corner)))
        border[~self.inner] = corner = triangular_inverse(self.corner)
        border[self.inner] = -self.coupling @ corner / self.roots[:, None]
        return border


def diagonal_block(matrix: np.ndarray) -> np.ndarray | None:
    """Which columns form a large diagonal block of neighbours, if some do."""
    if len(matrix) < _SMALLEST_BLOCK:
        return None
    edges = np.r_[0, np.flatnonzero(matrix.diagonal(1)) + 1, len(matrix)]
    longest = np.diff(edges).argmax()
    run = slice(edges[longest], edges[longest + 1])
    if run.stop - run.start < _SMALLEST_BLOCK:
        return None
    block = np.zeros(len(matrix), bool)
    # The run may reach into the next factor: leave out each column that meets an earlier one.
    meets = matrix[run, run] != 0
    np.fill_diagonal(meets, True)
    block[run] = meets.argmax(axis=1) == np.arange(len(meets))
    return block if block.sum() >= _SMALLEST_BLOCK else None


def schur_factor(hessian: np.ndarray, block: np.ndarray, free: np.ndarray) -> Schur | None:
    """None unless the free part of the Hessian is safely positive definite."""
    inner, outer = free & block, free & ~block
    diagonal = hessian.diagonal()[inner]
    if not (diagonal > 0).all():
        return None
    roots, others = np.sqrt(diagonal), hessian[np.ix_(outer, outer)]
    coupling = hessian[np.ix_(inner, outer)] / roots[:, None]
    corner = cholesky(others - coupling.T @ coupling) if others.size else others
    return Schur(block[free], roots, coupling, corner) if is_safe(corner, others) else None
