"""Products of columns."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, combinations_with_replacement, groupby

import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, dense
from jaxglm.errors import InputError
from jaxglm.features.mapping import FeatureMap, Features, mapped
from jaxglm.inputs.problem import Problem
from jaxglm.options import require_count

_MOST_TERMS = 50_000


@dataclass(frozen=True, eq=False)
class Monomials(FeatureMap):
    """Each feature is the product of the columns that one tuple lists. It takes NumPy or JAX arrays.

    >>> Monomials(((0,), (0, 0), (0, 1)))(np.array([[2.0, 5.0]])).tolist()
    [[2.0, 4.0, 10.0]]
    """

    factors: tuple[tuple[int, ...], ...]
    centres: np.ndarray | None = None  # subtracted from the columns first

    @property
    def n_features(self) -> int:
        return len(self.factors)

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        if self.centres is not None:
            terms = tuple(f"({t}{-c:+.16g})" if c else t for t, c in zip(terms, self.centres, strict=True))

        def power(column: int, count: int) -> str:
            return terms[column] if count == 1 else f"{terms[column]}^{count}"

        return tuple(":".join(power(*item) for item in Counter(product).items()) for product in self.factors)

    @cached_property
    def _by_degree(self) -> list[np.ndarray]:
        return [np.array(list(products)).T for _, products in groupby(self.factors, len)]

    def __call__(self, X: Matrix) -> Array:
        xp = namespace(X)
        X = dense(X) if xp is np else X
        X = X if self.centres is None else X - self.centres
        return xp.concatenate([math.prod(X[:, columns] for columns in table) for table in self._by_degree], axis=1)


@dataclass(frozen=True)
class Polynomial(Features):
    degree: int
    interactions_only: bool

    def apply(self, problem: Problem, counted: np.ndarray) -> Problem:
        n, p = problem.design.shape
        degrees = range(1, 1 + (min(p, self.degree) if self.interactions_only else self.degree))
        count = sum(math.comb(p, d) if self.interactions_only else math.comb(p + d - 1, d) for d in degrees)
        if self.degree == 1:
            return problem
        if count > _MOST_TERMS:
            raise InputError(
                f"A polynomial of degree {self.degree} in {p:,} columns has {count:,} terms, too many to fit. "
                f"Use jaxglm.features.kernel('polynomial', degree={self.degree}), which never lists them."
            )
        design = problem.design if len(counted) == n else problem.design.take_rows(counted)
        idle = _idle_pairs(design)
        choose = combinations if self.interactions_only else combinations_with_replacement
        products = (product for degree in degrees for product in choose(range(p), degree))
        factors = tuple(c for c in products if not any(idle[pair] for pair in combinations(c, 2)))
        return mapped(problem, Monomials(factors, _centres(design, degrees[-1]) if problem.intercept else None))


def _centres(design: Design, degree: int) -> np.ndarray | None:
    """A round number within each column that lies so far from 0 that its powers would lose half their digits."""

    def extremes(block: Design) -> np.ndarray:
        values = block.to_array()
        return np.stack([-values.min(axis=0), values.max(axis=0)])

    negated, high = design.reduce(extremes, combine=lambda a, b: np.maximum(a, b))
    middle, width = (high - negated) / 2, high + negated
    far = (width > 0) & (-np.minimum(negated, high) > width * design.rounding ** (-0.5 / degree))
    unit = 10 ** np.floor(np.log10(np.where(far, width, 1)))
    return np.where(far, np.round(middle / unit) * unit, 0) if far.any() else None


def _idle_pairs(design: Design) -> np.ndarray:
    """Which products add nothing: a 0/1 column with itself, or with another that is never 1 in the same row."""

    def tally(block: Design) -> tuple[np.ndarray, np.ndarray]:
        values = block.to_array()
        return ((values != 0) & (values != 1)).sum(axis=0), block.gram(None)

    others, together = design.reduce(tally)
    return np.outer(others == 0, others == 0) & ((together == 0) | np.eye(len(others), dtype=bool))


def polynomial(degree: int = 2, *, interactions_only: bool = False) -> Features:
    """Every product of up to `degree` columns; with `interactions_only`, of different columns.

    Powers of a 0/1 column and products of two levels of one category add nothing, and are left out. With an
    intercept, a column as far from 0 as a timestamp is shifted first, and its terms' names say by how much.

    >>> import jaxglm
    >>> model = jaxglm.fit([0, 1, 2, 3], [1, 2, 5, 10], family="gaussian", features=polynomial(2))
    >>> model.terms.tolist(), model.predict([10]).round(6).tolist()
    (['Intercept', 'x0', 'x0^2'], [101.0])
    """
    return Polynomial(require_count("degree", degree), bool(interactions_only))
