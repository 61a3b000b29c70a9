"""A Hessian that has been formed, as an operator: dense, or a Schur form where the design has a wide factor."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, namespace, row_squares
from jaxglm.linalg import cholesky, cholesky_solve, is_safe, triangular_inverse


class Cholesky(NamedTuple):
    """The inverse of a Hessian's part in the free parameters. Vectors have an entry for each of those."""

    free: np.ndarray
    triangle: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray:
        return cholesky_solve(self.triangle, right)

    def factor(self) -> np.ndarray:
        """F, with a row for every parameter, such that F Fᵀ is the inverse."""
        factor = np.zeros((len(self.free), len(self.triangle)))
        factor[self.free] = triangular_inverse(self.triangle)
        return factor

    def variances(self) -> np.ndarray:
        """The inverse's diagonal."""
        return row_squares(triangular_inverse(self.triangle))


class Elimination(NamedTuple):
    """Likewise, from the factor [[diag(roots), coupling], [0, corner]], which takes linear time and not cubic."""

    free: np.ndarray
    inner: np.ndarray  # which of the free parameters are in the diagonal block
    roots: np.ndarray
    coupling: np.ndarray  # block × others
    corner: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution, scaled = np.empty_like(right), right[self.inner] / self.roots
        solution[~self.inner] = others = cholesky_solve(self.corner, right[~self.inner] - scaled @ self.coupling)
        solution[self.inner] = (scaled - self.coupling @ others) / self.roots
        return solution

    def factor(self) -> np.ndarray:
        rows, size = np.flatnonzero(self.free), len(self.roots)
        factor = np.zeros((len(self.free), len(rows)))
        factor[rows[self.inner], np.arange(size)] = 1 / self.roots
        factor[rows, size:] = self._border_of_factor()
        return factor

    def variances(self) -> np.ndarray:
        variances = (self._border_of_factor() ** 2).sum(axis=1)
        variances[self.inner] += self.roots**-2
        return np.asarray(variances)

    def _border_of_factor(self) -> np.ndarray:
        border = np.empty((len(self.inner), len(self.corner)))
        border[~self.inner] = corner = triangular_inverse(self.corner)
        border[self.inner] = -self.coupling @ corner / self.roots[:, None]
        return border


class Formed(NamedTuple):
    matrix: Array

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix.diagonal()

    def scaled(self, by: float) -> "Formed":
        return Formed(self.matrix * by)

    def plus(self, ridge: Array) -> "Formed":
        return Formed(self.matrix + namespace(ridge).diag(ridge))

    def inverse(self, free: np.ndarray) -> Cholesky | None:
        """None unless the part in the free parameters is safely positive definite."""
        part = restrict(self.matrix, free)
        triangle = cholesky(part)
        return Cholesky(free, triangle) if is_safe(triangle, part) else None


@dataclass(frozen=True)
class Schur:
    """No row is in two levels of a factor, so their block of the Hessian is diagonal."""

    block: np.ndarray  # a mask
    diagonal: np.ndarray  # of all parameters
    border: np.ndarray  # the Hessian's columns for those outside the block

    @cached_property
    def matrix(self) -> np.ndarray:
        matrix = np.diag(self.diagonal)
        matrix[:, ~self.block], matrix[~self.block] = self.border, self.border.T
        return matrix

    def scaled(self, by: float) -> "Schur":
        return Schur(self.block, self.diagonal * by, self.border * by)

    def plus(self, ridge: np.ndarray) -> "Schur":
        border = self.border.copy()
        border[~self.block] += np.diag(ridge[~self.block])
        return Schur(self.block, self.diagonal + ridge, border)

    def inverse(self, free: np.ndarray) -> Elimination | None:
        inner, columns = free & self.block, self.border[:, free[~self.block]]
        if not (self.diagonal[inner] > 0).all():
            return None
        roots, others = np.sqrt(self.diagonal[inner]), columns[free & ~self.block]
        coupling = columns[inner] / roots[:, None]
        corner = cholesky(others - coupling.T @ coupling) if others.size else others
        return Elimination(free, self.block[free], roots, coupling, corner) if is_safe(corner, others) else None


Hessian = Formed | Schur
Inverse = Cholesky | Elimination


def restrict(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return matrix if kept.all() else matrix[np.ix_(kept, kept)]
