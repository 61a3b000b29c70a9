"""Which terms each of a family's several predictors has, and what their coefficients are called."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.errors import InputError, listing, unknown, warn
from jaxglm.families.base import ORDERED_CLASSES, Family
from jaxglm.inputs.problem import INTERCEPT, Encoder, Problem, Rows
from jaxglm.inputs.responses import labels_of
from jaxglm.objectives.layout import Layout

if TYPE_CHECKING:
    from jaxglm.inputs.formulas.variables import Variable

_MOST_LEVELS = 300  # each row's Hessian has the square of this


@dataclass(frozen=True, eq=False)
class LayoutEncoder(Encoder):
    """Its terms are those of every predictor in turn, intercepts included."""

    inner: Encoder
    # For each predictor, its whole terms among the inner encoder's, with None for an intercept.
    blocks: dict[str, tuple[str | None, ...]]
    cuts: bool = False

    @property
    def formula(self) -> str | None:  # type: ignore[override]
        return self.inner.formula

    @cached_property
    def terms(self) -> tuple[str, ...]:  # type: ignore[override]
        names = (INTERCEPT, *self.inner.terms)
        return tuple(self._label(block, names[column]) for block in self.blocks for column in self._columns(block))

    @cached_property
    def term_columns(self) -> dict[str, slice]:
        found, stop = dict[str, slice](), 0
        for block, terms in self.blocks.items():
            for term in terms:
                start, stop = stop, stop + len(self._places[term])
                found |= {} if term is None else {self._label(block, term): slice(start, stop)}
        return found

    @cached_property
    def term_variables(self) -> dict[str, set["Variable"]]:
        """Each predictor has its own copy of a variable, so that no term contains one of another predictor."""
        found, variables = dict[str, set["Variable"]](), self.inner.term_variables
        every = set().union(*variables.values())
        for block, terms in self.blocks.items():
            copies = {v: replace(v, short_name=self._label(block, v.short_name or v.name)) for v in every}
            found |= {self._label(block, term): {copies[v] for v in variables[term]} for term in terms if term}
        return found

    def encode(self, new: Any, columns: Mapping[str, Any], unseen: str = "error") -> Rows:
        rows = self.inner.encode(new, columns, unseen)
        return rows._replace(design=self.layout(rows.design))

    def recode(self, problem: Problem) -> Design:
        return self.layout(self.inner.recode(problem))

    def without_separated(self, direction: np.ndarray, tie: float) -> "LayoutEncoder":
        if not hasattr(self.inner, "without_separated"):
            return self
        by_column = self.layout(Dense(np.empty((0, len(self.inner.terms))))).as_matrix(direction)
        return replace(self, inner=self.inner.without_separated(by_column, tie))

    def layout(self, design: Design) -> Layout:
        return Layout.of(design, [self._columns(block) for block in self.blocks], self.cuts)

    @cached_property
    def _places(self) -> dict[str | None, range]:
        return {None: range(1)} | {term: range(s.start + 1, s.stop + 1) for term, s in self.inner.term_columns.items()}

    def _columns(self, block: str) -> list[int]:
        return [column for term in self.blocks[block] for column in self._places[term]]

    def _label(self, block: str, term: str) -> str:
        return (block or term if self.cuts else f"{block}: {term}").rstrip()


def in_order(formulas: Mapping[str, str], family: Family) -> dict[str, str]:
    """A dict of formulas, in the order of the family's predictors."""
    if not family.predictors:
        raise InputError(
            f"The {family.name} family takes one formula, not a dict of them. Pass it as text, or name the "
            "predictors of your own loss: jaxglm.Family(loss, predictors=(...))."
        )
    for name in formulas.keys() - family.predictors:
        raise unknown(f"predictor of the {family.name} family", name, family.predictors)
    return {name: formulas[name] for name in family.predictors if name in formulas}


def with_layout(problem: Problem, family: Family) -> Problem:
    """One formula or one X serves the first predictor. A predictor without a formula is a constant."""
    encoder, cuts = problem.encoder, family.support is ORDERED_CLASSES
    terms: tuple[str | None, ...] = tuple(encoder.term_columns)
    if cuts:
        blocks = {"": terms} | {f"{low}|{high}": (None,) for low, high in pairwise(_ordered_levels(problem))}
    else:
        given = getattr(encoder, "blocks", None) or {family.predictors[0]: (None,) * problem.intercept + terms}
        blocks = {name: given.get(name, (None,)) for name in family.predictors}
    encoder = LayoutEncoder(encoder, blocks, cuts)
    return replace(problem, design=encoder.layout(problem.design), encoder=encoder, intercept=False)


def _ordered_levels(problem: Problem) -> list[Any]:
    name, classes = problem.response_name, labels_of(problem, _MOST_LEVELS).classes
    levels = classes.tolist()
    if not problem.intercept:
        raise InputError("An ordinal model's cuts are its intercepts, so it cannot go without. Leave them in.")
    if not (problem.is_ordered or (classes.dtype.kind in "biuf" and levels == sorted(levels))):
        raise InputError(
            f"family='ordinal' needs to know the order of {name}'s levels, {listing(levels, 6)}. Number them, or "
            f"list them from lowest to highest: pd.Categorical({name}, [...], ordered=True), or in a formula "
            f"C({name}, levels=[...]) ~ x."
        )
    if empty := [level for level in problem.declared_classes or () if level not in set(levels)]:
        warn(f"No row of {name} has {listing(empty)}, so the model has no such level and no cut for it.")
    return levels
