"""The rows that do not count: those that are separated, and singletons. And what the first say about new rows."""

import numpy as np
from scipy import sparse

from jaxglm.design.base import dot
from jaxglm.design.table import Table
from jaxglm.errors import InputError, SeparationError
from jaxglm.estimation.absorbed.columns import Within
from jaxglm.estimation.limits import Limit
from jaxglm.inference.separation_lp import possible_signs, spanning_rays
from jaxglm.solvers.crossed import Crossed


class LiveRows:
    """The rows that have not been found to be separated so far, and a direction that separates the others."""

    def __init__(self, table: Table, factors: Crossed, weights: np.ndarray, sides: np.ndarray) -> None:
        """`sides` has the sign of the infinite predictor that fits each row best, or 0."""
        self.table, self.matrix, self.weights, self.sides = table, factors.matrix, weights, sides * (weights > 0)
        self.direction, self.separated = np.zeros(table.width), np.zeros(len(weights), bool)
        self._separate_levels()

    def separate(self, direction: np.ndarray) -> None:
        """Leave out the rows that this moves towards a perfect fit, and any level that is then all on one side."""
        self._add(direction)
        self._separate_levels()

    def without_singletons(self) -> np.ndarray:
        """The weights of the rows that count."""
        left = self.weights > 0
        while (alone := 1.0 * left @ self.matrix == 1).any():
            left &= self.matrix @ alone == 0
        if not left.any() and self.separated.any():
            raise SeparationError(
                "Complete separation: with the absorbed effects the model can fit every row's response perfectly, so "
                "no estimate exists. Check that no column gives the answer away, and absorb fewer or coarser factors."
            )
        if not left.any():
            raise InputError("Every row has an effect of its own, so nothing is left to fit. Absorb coarser factors.")
        return self.weights * left

    def limit(self, columns: Within, lost: np.ndarray) -> Limit:
        """`lost` has a direction for each term that only the separated rows vary.

        There may be too many infinite levels for each to have its own rival. Such a level goes at least as far as its
        anchor needs: a row in which no other level is infinite. So the levels on one side share a rival that takes
        them further, and the other rivals leave the anchors where they are.
        """
        levels, anchors = self._anchors()
        sides = self.sides[self.separated][anchors]
        further = np.zeros((self.table.width, 2))
        further[levels, 1 * (sides > 0)] = sides
        others = np.column_stack([columns.loose, lost])
        others[levels] -= sides[:, None] * self._gains(others)[anchors]
        loose, lost = others[:, :1], others[:, 1:] / abs(self._gains(others[:, 1:])).max(axis=0)

        # The rows that no level can help show which ways the terms can go.
        is_helped = (self._gains(np.hstack([further, loose, -loose])) > columns.tie).any(axis=1)
        gains = self._gains(lost)[~is_helped]
        cone = sparse.csr_array(gains * (abs(gains) > columns.tie))
        rises, falls = possible_signs(cone, lost[: len(columns.kept)])
        signs = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf])
        rivals = np.hstack([further, loose, -loose, lost @ spanning_rays(cone, columns.tie)[0]])
        limit = Limit(self.direction, columns.tie, signs).with_rivals(rivals)
        return limit.trusting(self.table.take_rows(np.flatnonzero(self.separated)), None)

    def _anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """The infinite levels that have one, and its place among the separated rows: the row that needs most."""
        infinite = self.matrix[self.separated].multiply(self.weights @ self.matrix == 0).tocsr()
        infinite.eliminate_zeros()
        candidates = np.flatnonzero(np.diff(infinite.indptr) == 1)
        candidates = candidates[np.argsort(self._gains(self.direction)[candidates])]
        levels, first = np.unique(infinite[candidates].indices, return_index=True)
        return levels, candidates[first]

    def _separate_levels(self) -> None:
        while self.sides.any():
            live = 1.0 * (self.weights > 0)
            pulls = self.sides * live @ self.matrix
            pulls = np.sign(pulls) * (abs(pulls) == live @ self.matrix)
            if not pulls.any():
                return
            self._add(pulls)

    def _add(self, direction: np.ndarray) -> None:
        gains = self.sides * self.table.map(dot, w=direction)
        # It may move the earlier rows back, so enough of the earlier direction goes with it.
        enough = ((1 - gains[self.separated]) / self._gains(self.direction)).max(initial=1)
        self.direction = direction + enough * self.direction
        self.separated |= gains > 0.5
        self.weights = self.weights * ~self.separated

    def _gains(self, directions: np.ndarray) -> np.ndarray:
        """How far these move each separated row towards a perfect fit."""
        chosen = np.flatnonzero(self.separated)
        return (self.table.take_rows(chosen).block(slice(None)).dot(directions).T * self.sides[chosen]).T
