"""Products of columns."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, groupby

import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, dense
from jaxglm.design.passes import larger
from jaxglm.errors import InputError
from jaxglm.features.mapping import FeatureMap, Features, mapped
from jaxglm.inputs.problem import Problem
from jaxglm.options import require_count

_MOST_TERMS = 50_000


@dataclass(frozen=True, eq=False)
class Monomials(FeatureMap):
    """Each feature is the product of the columns that one tuple lists."""

    factors: tuple[tuple[int, ...], ...]
    centres: np.ndarray | None = None  # subtracted from the columns first

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        if self.centres is not None:
            terms = tuple(f"({t}{-c:+.16g})" if c else t for t, c in zip(terms, self.centres, strict=True))

        def power(column: int, count: int) -> str:
            return terms[column] if count == 1 else f"{terms[column]}^{count}"

        return tuple(":".join(power(*item) for item in Counter(product).items()) for product in self.factors)

    def function(self) -> Partial:
        by_degree = [np.array(list(products)).T for _, products in groupby(self.factors, len)]
        return Partial(_products, by_degree=by_degree, centres=self.centres)


def _products(X: Matrix, by_degree: list[Array], centres: Array) -> Array:
    X = dense(X) if centres is None else dense(X) - centres
    return namespace(X).concatenate([math.prod(X[:, columns] for columns in table) for table in by_degree], axis=1)


@dataclass(frozen=True)
class Polynomial(Features):
    degree: int
    interactions_only: bool

    def apply(self, problem: Problem) -> Problem:
        design, p = problem.design, problem.design.shape[1]
        degrees = range(1, 1 + (min(p, self.degree) if self.interactions_only else self.degree))
        count = sum(math.comb(p, d) if self.interactions_only else math.comb(p + d - 1, d) for d in degrees)
        if self.degree == 1:
            return problem
        if count > _MOST_TERMS:
            raise InputError(
                f"A polynomial of degree {self.degree} in {p:,} columns has {count:,} terms, too many to fit. "
                f"Use jaxglm.features.kernel('polynomial', degree={self.degree}), which never lists them."
            )
        negated, high, is_varied, together = design.reduce(_survey, problem.columns.get("weights"), combine=larger)
        # A 0/1 column adds nothing times itself, or times another that is never 1 in the same row.
        idle = np.outer(~is_varied, ~is_varied) & (~together | np.eye(p, dtype=bool))
        choose = combinations if self.interactions_only else combinations_with_replacement
        products = (product for degree in degrees for product in choose(range(p), degree))
        factors = tuple(c for c in products if not any(idle[pair] for pair in combinations(c, 2)))
        centres = _centres(-negated, high, design.rounding ** (-0.5 / degrees[-1])) if problem.intercept else None
        return mapped(problem, Monomials(factors, centres))


def _survey(block: Design, weights: Array) -> tuple[Array, ...]:
    """Of the rows that count: minus each column's least, its most, whether it is more than 0/1, and which meet."""
    x, xp = block.to_array(), block.namespace
    counts = True if weights is None else weights[:, None] > 0
    negated, high = (xp.max(values, axis=0, where=counts, initial=-np.inf) for values in (-x, x))
    together = block.gram(None if weights is None else 1.0 * (weights > 0)) != 0
    return negated, high, ((x != 0) & (x != 1) & counts).any(axis=0), together


def _centres(low: np.ndarray, high: np.ndarray, most_widths: float) -> np.ndarray | None:
    """A round number within each column that lies so far from 0 that its powers would lose half their digits."""
    middle, width = (high + low) / 2, high - low
    far = (width > 0) & (np.maximum(low, -high) > width * most_widths)
    unit = 10 ** np.floor(np.log10(np.where(far, width, 1)))
    return np.where(far, np.round(middle / unit) * unit, 0) if far.any() else None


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
