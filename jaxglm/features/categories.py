"""Categories without a baseline.

A regression leaves one level out at no cost. A distance cannot: that level would be nearer to the others than they
are to each other, so renaming the levels would change the predictions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxglm.design.entries import Matrix, dense
from jaxglm.features.mapping import FeatureMap, mapped
from jaxglm.inputs.problem import Encoder, Problem


class Category(NamedTuple):
    columns: slice
    baseline: str | None  # the term that the level without a column would have


def categories_of(encoder: Encoder) -> list[Category]:
    """The terms that are one categorical variable, coded by indicators."""
    return [
        Category(columns, f"{variable.name}[T.{levels.values[levels.base]}]" if reduced else None)
        for variable, levels, reduced, columns in encoder.factors
        if not reduced or levels.contrasts is None
    ]


@dataclass(frozen=True)
class Baselines(FeatureMap):
    """The columns, and then an indicator for each level that had none."""

    n_columns: int
    spans: tuple[tuple[int, int], ...]  # each category's columns
    terms: tuple[str, ...]

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        return terms + self.terms

    def function(self) -> Partial:
        return Partial(_with_rest, spans=self.spans)


def _with_rest(X: Matrix, spans: tuple[tuple[int, int], ...]) -> np.ndarray:
    X = dense(X)
    return np.column_stack([X, *(1 - X[:, start:stop].sum(axis=1) for start, stop in spans)])


def with_baselines(problem: Problem) -> Problem:
    """The problem with a column for every level, so that any two levels of a category are √2 apart."""
    reduced = {baseline: columns for columns, baseline in categories_of(problem.encoder) if baseline is not None}
    spans = tuple((columns.start, columns.stop) for columns in reduced.values())
    return mapped(problem, Baselines(problem.design.shape[1], spans, tuple(reduced))) if reduced else problem
