"""Crossed factors with too many levels for a Hessian to be formed, and that Hessian as an operator."""

import itertools
from functools import cached_property

import numpy as np
from scipy import sparse

from jaxglm.design.dense import Dense
from jaxglm.design.table import Coded, Table, renumbered
from jaxglm.design.threads import in_parallel
from jaxglm.errors import ConvergenceError
from jaxglm.solvers.conjugate_gradients import conjugate_gradients

_MOST_STEPS = 20_000


class NotConvex(ConvergenceError):
    """The Hessian is flat or negative along a direction that the solution needs."""

    def __init__(self) -> None:
        super().__init__("The fit did not converge: the loss is flat in some effects. Leave out the smallest groups.")


class Crossed:
    """Factors whose used levels are numbered in one sequence, the widest factor's first."""

    def __init__(self, columns: list[np.ndarray], width: int) -> None:
        """For each factor, the column that each row has in a design of this width."""
        found = sorted((renumbered(own, width) for own in columns), key=lambda pair: -len(pair[1]))
        self.edges = np.cumsum([0, *(len(used) for _, used in found)])
        self.codes = [codes + start for (codes, _), start in zip(found, self.edges, strict=False)]
        self.columns = np.concatenate([used for _, used in found])  # of that design, for each level
        self.size, self.widest = len(self.columns), len(found[0][1])

    def beside(self, numbers: np.ndarray) -> Table:
        """The design with a column for each level, and then these."""
        positions = self.size + np.arange(numbers.shape[1])
        return Table(Dense(numbers), positions, tuple(map(Coded, self.codes)), self.size + len(positions))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Over the rows of each level."""
        return np.sum([np.bincount(codes, values, self.size) for codes in self.codes], axis=0)

    def spread(self, effects: np.ndarray) -> np.ndarray:
        """For each row, the sum over its levels."""
        return sum((effects.take(codes) for codes in self.codes[1:]), effects.take(self.codes[0]))

    def partial_out(self, weights: np.ndarray, columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress each column on the levels: the residuals, the effects, and its length about its mean."""
        hessian, shares = CrossedHessian(self, weights, np.empty((self.size, 0))), weights / weights.sum()
        residuals = np.empty((len(weights), len(columns)), order="F")
        effects, lengths = np.empty((self.size, len(columns))), np.empty(len(columns))

        def regress(j: int) -> None:
            mean = shares @ columns[j]
            centred = np.subtract(columns[j], mean, out=residuals[:, j])
            weighted = weights * centred
            lengths[j] = abs(weighted @ centred) ** 0.5
            effects[:, j] = hessian.solve(self.sums(weighted), absolute=1e-24 * lengths[j] ** 2)
            centred -= self.spread(effects[:, j])
            effects[: self.widest, j] += mean

        list(in_parallel(regress, range(len(columns))))
        return residuals, effects, lengths

    @cached_property
    def meetings(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each two factors: every row's place among the pairs of levels that occur, and those pairs."""

        def meet(two: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            keys, places = np.unique(two[0] * self.size + two[1], return_inverse=True)
            first, second = np.divmod(keys, self.size)
            return places, first.astype(np.int32), (second - self.widest).astype(np.int32)

        return list(in_parallel(meet, list(itertools.combinations(self.codes, 2))))


class CrossedHessian:
    """Xᵀdiag(h)X for the levels and any further columns, with an entry only for levels that share a row.

    The widest factor's block is diagonal, and is eliminated exactly. Conjugate gradients solve for the rest without
    visiting the rows. One factor can make up for another, so the matrix is singular, but the systems are consistent.
    """

    def __init__(self, factors: Crossed, h: np.ndarray, border: np.ndarray, least: np.ndarray | float = 0.0) -> None:
        """`border` holds the Hessian's further columns. A level's curvature is raised to `least`."""
        cut, size, rest, levels = factors.widest, factors.size, len(border) - factors.widest, factors.sums(h)
        if min(levels.min(), border[size:].diagonal().min(initial=0)) < 0:
            raise NotConvex
        self.diagonal = np.append(np.maximum(levels, least), border[size:].diagonal())
        self.cut, self.inverse = cut, _reciprocal(self.diagonal[:cut])

        self.wide, self.corner = [], sparse.diags_array(self.diagonal[cut:]).tocsr()
        columns = sparse.csr_array(np.triu(border, 1 - size)) @ sparse.eye_array(len(border) - size, rest, k=size - cut)
        for places, first, second in factors.meetings:
            if first[0] < cut:
                self.wide.append(sparse.coo_array((np.bincount(places, h), (first, second)), (cut, rest)))
            else:
                part = sparse.coo_array((np.bincount(places, h), (first - cut, second)), (rest, rest))
                self.corner += part + part.T
        self.corner += columns[cut:] + columns[cut:].T
        self.wide.append(columns[:cut])
        self.transposed = [part.T for part in self.wide]

    def solve(self, right: np.ndarray, *, relative: float = 0.0, absolute: float) -> np.ndarray:
        """To within either tolerance on rᵀD⁻¹r, for the residual r and the diagonal D."""

        def across(rest: np.ndarray) -> np.ndarray:
            return self.inverse * sum(part @ rest for part in self.wide)

        def back(wide: np.ndarray) -> np.ndarray:
            return sum(part @ wide for part in self.transposed)

        head, scale = self.inverse * right[: self.cut], _reciprocal(self.diagonal[self.cut :])
        found = conjugate_gradients(
            lambda rest: self.corner @ rest - back(across(rest)),
            right[self.cut :] - back(head),
            precondition=lambda residual: scale * residual,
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
                "combination as in `| a:b`, or absorb only one of them."
            )
        return np.concatenate([head - across(found.solution), found.solution])


def _reciprocal(values: np.ndarray) -> np.ndarray:
    """0 for a level without a row that counts, which then never moves."""
    return 1 / np.where(values > 1e-300, values, np.inf)
