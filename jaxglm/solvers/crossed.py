"""The Hessian of crossed factors with too many levels to form it, as an operator."""

import itertools
from typing import Any

import numpy as np
from scipy import sparse

from jaxglm.arrays import even_slices, per_row
from jaxglm.design.threads import in_parallel
from jaxglm.errors import ConvergenceError
from jaxglm.solvers.conjugate_gradients import conjugate_gradients

_MOST_STEPS = 20_000


class NotConvex(ConvergenceError):
    """The Hessian is flat or negative along a direction that the solution needs."""


class Crossed:
    """Factors, as each row's column in a design and as the part of its columns that each has. Others come first."""

    def __init__(self, columns: list[np.ndarray], parts: list[slice]) -> None:
        self.parts, self.others, self.width = parts, slice(parts[0].start), parts[-1].stop
        self.codes = [np.subtract(own, part.start, dtype=np.int32) for own, part in zip(columns, parts, strict=True)]
        self.widest = int(np.argmax([part.stop - part.start for part in parts]))
        entries = np.stack(columns, axis=1, dtype=np.int32).ravel()
        starts = np.arange(0, len(entries) + 1, len(parts), dtype=np.int32)
        self.matrix = sparse.csr_array((np.ones(len(entries)), entries, starts), (len(starts) - 1, self.width))

    def between(self, pair: tuple[int, int], h: np.ndarray) -> Any:
        """The sum of h for each two levels, in a form that takes about as much memory as the rows at most."""
        first, second = (self.codes[index] for index in pair)
        shape = [self.parts[index].stop - self.parts[index].start for index in pair]
        entries = sparse.coo_array((h, (first, second)), shape)
        if shape[0] * shape[1] <= 2 * len(h):
            return entries.toarray()
        # Merging the rows of a pair takes a sort, which pays if many share one, as where few workers change firms.
        few = np.flatnonzero(first % 64 == 0) if len(h) > 2**16 else []
        return entries if len(np.unique(first[few] + 1j * second[few])) > len(few) / 2 else entries.tocsr()


class CrossedHessian:
    """Xᵀdiag(h)X, as its diagonal and a block for each two parts of the columns.

    The widest factor's own block is diagonal, so it is eliminated exactly, and conjugate gradients solve for the rest.
    One factor can make up for another, so the matrix is singular, but every system is consistent.
    """

    def __init__(self, factors: Crossed, h: np.ndarray, x: np.ndarray | None = None, least: Any = 0.0) -> None:
        """`x` holds the other columns, if they take part. The diagonal is raised to `least`."""
        self.factors, self.h, parts, others = factors, h, factors.parts, factors.others
        pairs, diagonal = list(itertools.combinations(range(len(parts)), 2)), h @ factors.matrix
        crossings = in_parallel(lambda pair: factors.between(pair, h), pairs)
        blocks = [(parts[i], parts[j], block) for (i, j), block in zip(pairs, crossings, strict=True)]
        if x is not None and x.size:

            def column(j: int) -> np.ndarray:
                return np.append((weighted := h * x[:, j]) @ x, (weighted @ factors.matrix)[others.stop :])

            border = np.column_stack(list(in_parallel(column, range(x.shape[1]))))
            diagonal[others] = border.diagonal()
            blocks += [(others, others, np.triu(border[others], 1)), *((part, others, border[part]) for part in parts)]
        if diagonal.min() < 0:
            raise NotConvex("The loss is concave in some effect.")
        self.blocks = blocks + [(columns, rows, block.T) for rows, columns, block in blocks]
        self.diagonal, self.wide = np.maximum(diagonal, least), parts[factors.widest]

    def solve(self, right: np.ndarray, *, relative: float = 0.0, absolute: float) -> np.ndarray:
        """To within either tolerance on rᵀD⁻¹r, for the residual r and the diagonal D."""
        wide, diagonal = self.wide, per_row(self.diagonal, right)
        scale = 1 / np.where(diagonal > 1e-300, diagonal, np.inf)  # a level without rows stays where it is

        def completed(rest: np.ndarray, target: Any = 0.0) -> np.ndarray:
            """With the widest factor's effects that solve their own equations."""
            whole, pull = (
                rest.copy(),
                sum(block @ rest[columns] for rows, columns, block in self.blocks if rows == wide),
            )
            whole[wide] = (target - pull) * scale[wide]
            return whole

        def times(whole: np.ndarray) -> np.ndarray:
            """In the other equations."""
            product = diagonal * whole
            for rows, columns, block in self.blocks:
                product[rows] += 0 if rows == wide else block @ whole[columns]
            product[wide] = 0
            return product

        reduced = right - times(completed(0 * right, right[wide]))
        reduced[wide] = 0
        found = conjugate_gradients(
            lambda flat: times(completed(flat.reshape(right.shape))).ravel(),
            reduced.ravel(),
            precondition=lambda flat: (scale * flat.reshape(right.shape)).ravel(),
            relative=relative,
            absolute=absolute,
            max_steps=_MOST_STEPS,
        )
        if not found.curves:
            raise NotConvex(
                "The fit did not converge: the loss is flat in some effects. Leave out the smallest groups."
            )
        if found.steps == _MOST_STEPS:
            raise ConvergenceError(
                "The fit did not converge: the absorbed factors are so weakly connected, by rows that share their "
                f"levels, that {_MOST_STEPS:,} iterations cannot tell their effects apart. Merge levels, absorb their "
                "combination as in 'y ~ x | a:b', or absorb only one of them."
            )
        return completed(found.solution.reshape(right.shape), right[wide])

    def partial_out(self, columns: list[np.ndarray], accuracy: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress each column on the levels: the residuals, the effects, and its spread. Each has a row for each."""
        matrix, total, count = self.factors.matrix, self.h.sum(), len(columns)
        residuals, effects = np.empty((count, len(self.h))), np.empty((count, self.factors.width))

        def regress(some: slice) -> np.ndarray:
            """A few at once, so that they share each reading of the blocks."""
            means = np.array([self.h @ column for column in columns[some]]) / total
            sums, squares = [], []
            for column, mean, left in zip(columns[some], means, residuals[some], strict=True):
                weighted = self.h * np.subtract(column, mean, out=left)
                sums.append(weighted @ matrix)
                squares.append(abs(weighted @ left))
            lengths = np.sqrt(squares)
            effects[some] = (self.solve(np.column_stack(sums) / (lengths + 1e-300), absolute=accuracy**2) * lengths).T
            for left, own in zip(residuals[some], effects[some], strict=True):
                left -= matrix @ own
            effects[some, self.wide] += means[:, None]
            return lengths / total**0.5

        return residuals, effects, np.concatenate(list(in_parallel(regress, even_slices(count, 4))))
