"""Levels that the fit did not have: which rows hold them, and the average level that may stand in for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.errors import listing, unknown, warn
from jaxglm.inputs.formulas.products import Product, design_of
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.formulas.variables import Variable
from jaxglm.inputs.tables.levels import Codes, Levels, as_categories

_CHOICES = {"error": "", "nan": "They get no prediction.", "average": "They get the average of the fitted levels."}


class Unseen:
    """Counts such rows over any number of batches, and drops them if they are to get no prediction."""

    def __init__(self, choice: str) -> None:
        if choice not in tuple(_CHOICES):
            raise unknown("choice for unseen", choice, _CHOICES)
        self.choice, self.n_rows, self.n_mixed = choice, 0, 0
        self.levels: dict[str, dict[Any, None]] = {}

    @property
    def is_averaged(self) -> bool:
        return self.choice == "average" and self.n_rows > 0

    def note(self, variables: Sequence[Variable], rows: Selection) -> None:
        if self.choice == "error" or not rows.n_rows:
            return
        touched = np.zeros(rows.n_rows, bool)
        for variable, parts in zip(variables, rows.computed, strict=False):
            if variable.levels is not None:
                column = as_categories(parts[""])
                if (new := (variable.levels.positions(column) < 0).take(column.values)).any():
                    self.levels.setdefault(column.name, {}).update(dict.fromkeys(column.among(new).used_levels))
                    touched |= new
        self.n_rows += int(touched.sum())
        if self.choice == "nan":
            rows.drop_missing(~touched)

    def drop_mixed(self, rows: Selection, is_mixed: np.ndarray) -> None:
        self.n_mixed += int(is_mixed.sum())
        rows.drop_missing(~is_mixed)

    def report(self, n_rows: int) -> None:
        if self.n_rows:
            found = "; ".join(f"{listing(list(levels))} in {name!r}" for name, levels in self.levels.items())
            fate = _CHOICES[self.choice]
            if self.n_mixed:
                fate += f" For {self.n_mixed:,} of them it would take in a separated cell, so they get no prediction."
            warn(f"{self.n_rows:,} of {n_rows:,} rows have a level that the fit did not: {found}. {fate}")


def averaged_design(
    variables: Sequence[Variable], products: Sequence[Product], values: Sequence[Any], n: int
) -> Design:
    """`design_of`, where the level after a variable's last stands for the average of them all."""
    from scipy import sparse

    from jaxglm.design.sparse import sparse_design

    def coding(variable: Variable, reduced: bool) -> Any:
        """A row of the design for each level, and then their average over the fitted data."""
        rows, levels = sparse.eye_array(variable.width(False), format="csr"), variable.levels
        if levels is None:
            return rows
        if reduced:
            is_kept = np.arange(len(levels.values)) != levels.base
            rows = rows[:, is_kept] if levels.contrasts is None else sparse.csr_array(levels.contrasts)
        sizes = np.ones(len(levels.values)) if levels.sizes is None else levels.sizes
        return sparse.vstack([rows, sparse.csr_array(sizes[None] / sizes.sum()) @ rows])

    extended = [v if v.levels is None else replace(v, levels=Levels((*v.levels.values, None))) for v in variables]
    table: Any = design_of(extended, [tuple((i, False) for i, _ in p) for p in products], values, n, keep_codes=True)
    blocks = [reduce(sparse.kron, [coding(variables[i], reduced) for i, reduced in p[::-1]]) for p in products]
    return sparse_design(table.matrix @ sparse.block_diag(blocks, format="csr"))


def reweighted(variable: Variable) -> Variable:
    """The same levels have a share in its average, but by arbitrary amounts."""
    if (levels := variable.levels) is None or levels.sizes is None:
        return variable
    sizes = (levels.sizes > 0) * np.random.default_rng(0).uniform(size=len(levels.sizes))
    return replace(variable, levels=replace(levels, sizes=sizes))


def finite_sizes(
    variables: Sequence[Variable],
    products: Sequence[Product],
    sizes: Mapping[int, np.ndarray],
    index: int,
    drift: np.ndarray,
) -> np.ndarray:
    """The `sizes` of one variable's levels, with 0 for those that are infinite along `drift` where another is not.

    If that is all of them, only those that are never finite get 0.
    Each level is tried beside the same draws of the other factors, with the numbers at 0 and at 1.
    """
    count, rng = len(sizes[index]), np.random.default_rng(0)
    trials = 2 * max(8, 2048 // count)
    numbers = np.tile([0.0, 1.0], count * trials // 2)
    values: list[Any] = [[numbers] * len(variable.labels) for variable in variables]
    for other, size in sizes.items():
        drawn = np.tile(rng.choice(len(size), trials, p=size**0.5 / np.sum(size**0.5)), count)
        values[other] = Codes(np.arange(count).repeat(trials) if other == index else drawn, np.arange(len(size)))
    design = design_of(variables, products, values, count * trials, keep_codes=True)
    pulls = drift[0] + design.block(slice(None)).dot(drift[1:])
    is_finite = (abs(pulls) <= 1).reshape(count, -1) & (sizes[index] > 0)[:, None]
    is_best = (is_finite == is_finite.any(axis=0)).all(axis=1)
    return sizes[index] * (is_best if is_best.any() else is_finite.any(axis=1))
