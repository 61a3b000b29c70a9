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

    def __str__(self) -> str:
        return "The loss is flat or concave in some effects, so they have no minimum. Leave out the smallest groups."


class Crossed:
    """Factors, as each row's column in a design and the part of its columns that each has. The terms' come first."""

    def __init__(self, columns: list[np.ndarray], parts: list[slice]) -> None:
        self.parts, self.terms = parts, slice(0, parts[0].start)
        self.sizes = [part.stop - part.start for part in parts]
        self.codes = [np.subtract(own, part.start, dtype=np.int32) for own, part in zip(columns, parts, strict=True)]
        entries = np.stack(columns, axis=1, dtype=np.int32).ravel()
        starts = np.arange(0, len(entries) + 1, len(parts), dtype=np.int32)
        self.matrix = sparse.csr_array((np.ones(len(entries)), entries, starts), (len(starts) - 1, parts[-1].stop))
        self.widest = int(np.argmax(self.sizes))
        self.few = np.flatnonzero(self.codes[self.widest] % 256 == 0)  # the rows of some levels

    def sums(self, values: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Xᵀ·values, where x holds the terms' columns."""
        return np.append(values @ x, (values @ self.matrix)[self.terms.stop :])

    def between(self, pair: tuple[int, int], h: np.ndarray) -> Any:
        """The sum of h for each two levels, in a form that takes about as much memory as the rows at most."""
        (first, second), shape = (self.codes[index] for index in pair), [self.sizes[index] for index in pair]
        entries = sparse.coo_array((h, (first, second)), shape)
        if shape[0] * shape[1] <= 2 * len(h):
            return entries.toarray()
        # Merging the rows of a pair takes a sort, which pays if many share one, as where few workers change firms.
        distinct = np.unique(first[self.few] + 1j * second[self.few])
        return entries if len(distinct) > len(self.few) / 2 else entries.tocsr()


class CrossedHessian:
    """Xᵀdiag(h)X, as its diagonal and a block for each two parts of the columns.

    The widest factor's own block is diagonal, so it is eliminated exactly, and conjugate gradients solve for the rest.
    One factor can make up for another, so the matrix is singular, but every system is consistent.
    """

    def __init__(self, factors: Crossed, h: np.ndarray, x: np.ndarray | None = None, least: Any = 0.0) -> None:
        """`x` holds the terms' columns, if they take part. The diagonal is raised to `least`."""
        self.matrix, self.h, parts, terms = factors.matrix, h, factors.parts, factors.terms
        pairs, diagonal = list(itertools.combinations(range(len(parts)), 2)), h @ self.matrix
        crossings = in_parallel(lambda pair: factors.between(pair, h), pairs)
        blocks = [(parts[i], parts[j], block) for (i, j), block in zip(pairs, crossings, strict=True)]
        if x is not None and x.size:
            border = np.column_stack(list(in_parallel(lambda column: factors.sums(h * column, x), list(x.T))))
            diagonal[terms] = border.diagonal()
            blocks += [(terms, terms, np.triu(border[terms], 1)), *((part, terms, border[part]) for part in parts)]
        if diagonal.min() < 0:
            raise NotConvex
        self.diagonal, self.wide = np.maximum(diagonal, least), parts[factors.widest]
        self.rest = np.r_[: self.wide.start, self.wide.stop : len(diagonal)]

        def in_rest(part: slice) -> slice:
            return slice(*np.searchsorted(self.rest, [part.start, part.stop]))

        # The blocks between the widest factor and a part of the rest, each with its transpose, and those within it.
        blocks += [(columns, rows, block.T) for rows, columns, block in blocks]
        self.couplings = [(in_rest(columns), block, block.T) for rows, columns, block in blocks if rows == self.wide]
        self.others = [(in_rest(i), in_rest(j), block) for i, j, block in blocks if self.wide not in (i, j)]

    def solve(self, right: np.ndarray, *, relative: float = 0.0, absolute: float) -> np.ndarray:
        """To within either tolerance on rᵀD⁻¹r, for the residual r and the diagonal D."""
        scale = per_row(1 / np.where(self.diagonal > 1e-300, self.diagonal, np.inf), right)  # an empty level stays put
        diagonal, rest_scale = per_row(self.diagonal[self.rest], right), scale[self.rest]
        shape = (len(self.rest), *right.shape[1:])

        def widest(rest: np.ndarray, target: Any = 0.0) -> np.ndarray:
            """The effects that solve the widest factor's own equations."""
            for part, block, _ in self.couplings:
                target = target - block @ rest[part]
            return np.asarray(target * scale[self.wide])

        def times(flat: np.ndarray, target: Any = 0.0) -> np.ndarray:
            """The left side of the other equations."""
            rest = flat.reshape(shape)
            product, effects = diagonal * rest, widest(rest, target)
            for rows, columns, block in self.others:
                product[rows] += block @ rest[columns]
            for part, _, transposed in self.couplings:
                product[part] += transposed @ effects
            return product.ravel()

        found = conjugate_gradients(
            times,
            right[self.rest].ravel() - times(np.zeros(shape), right[self.wide]),
            precondition=lambda flat: (rest_scale * flat.reshape(shape)).ravel(),
            relative=relative,
            absolute=absolute,
            max_steps=_MOST_STEPS,
        )
        if not found.curves:
            raise NotConvex
        if found.steps == _MOST_STEPS:
            raise ConvergenceError(
                "The fit did not converge: the absorbed factors are so weakly connected, by rows that share their "
                f"levels, that {_MOST_STEPS:,} iterations cannot tell their effects apart. Merge levels, absorb their "
                "combination as in 'y ~ x | a:b', or absorb only one of them."
            )
        solution, rest = np.empty_like(right), found.solution.reshape(shape)
        solution[self.rest], solution[self.wide] = rest, widest(rest, right[self.wide])
        return solution

    def partial_out(self, columns: list[np.ndarray], accuracy: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress each column on the levels: columns × residuals, columns × effects, and each one's spread."""
        total, count = self.h.sum(), len(columns)
        residuals, effects = np.empty((count, len(self.h))), np.zeros((count, len(self.diagonal)))

        def centre(j: int) -> tuple[np.ndarray, float]:
            effects[j, self.wide] = mean = self.h @ columns[j] / total
            weighted = self.h * np.subtract(columns[j], mean, out=residuals[j])
            return weighted @ self.matrix, abs(weighted @ residuals[j]) ** 0.5

        def regress(some: slice) -> np.ndarray:
            """A few at once, so that they share each reading of the blocks."""
            sums, lengths = map(np.array, zip(*map(centre, range(count)[some]), strict=True))
            found = (self.solve(np.divide(sums.T, lengths + 1e-300, order="C"), absolute=accuracy**2) * lengths).T
            effects[some] += found
            for left, own in zip(residuals[some], found, strict=True):
                left -= self.matrix @ own
            return lengths / total**0.5

        return residuals, effects, np.concatenate(list(in_parallel(regress, even_slices(count, 4))))
