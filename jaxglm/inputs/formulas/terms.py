"""A formula's terms, and which levels each leaves out so that its columns add only what the others do not span."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxglm.errors import InputError
from jaxglm.inputs.formulas.products import Product, width_of
from jaxglm.inputs.formulas.variables import Variable, columns_of

_MOST_COLUMNS = 10_000_000  # of one interaction; their names alone take a gigabyte


class Factor(NamedTuple):
    name: str
    is_column: bool = True  # otherwise a Python expression


class Formula(NamedTuple):
    response: Factor | None
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool = True
    text: str | None = None
    absorbed: Mapping[str, tuple[Factor, ...]] = {}  # the terms after a bar, by name
    parts: Mapping[str, "Formula"] = {}  # if it joins those of several predictors

    @property
    def factors(self) -> dict[Factor, int]:
        """Each with the index of its variable."""
        distinct = dict.fromkeys(factor for term in (*self.terms, *self.absorbed.values()) for factor in term)
        return {factor: index for index, factor in enumerate(distinct)}


def term_products(
    formula: Formula, variables: Sequence[Variable], every_level: Any
) -> tuple[dict[str, list[Product]], dict[str, tuple[str | None, ...]]]:
    """The products of each term, and the terms of each predictor, with None for its intercept."""
    by_term, blocks, indices = dict[str, list[Product]](), dict[str, tuple[str | None, ...]](), formula.factors
    for predictor, part in (formula.parts or {"": formula}).items():
        terms: dict[str, Product] = {}
        for term in part.terms:
            name, own = ":".join(factor.name for factor in term), [indices[factor] for factor in term]
            if len(own) > 1 and (width := width_of(variables, tuple((i, False) for i in own))) > _MOST_COLUMNS:
                raise InputError(
                    f"{name} has {width:,} columns, and the limit is {_MOST_COLUMNS:,}. Merge rare levels."
                )
            crossed = [variables[i] for i in own]
            product = tuple((i, _has_baseline(variables[i], crossed, every_level)) for i in own)
            terms[f"`{name}`" if name in terms else name] = product
        blocks[predictor] = (None,) if part.intercept else ()
        for name, products in zip(terms, _full_rank(list(terms.values()), part.intercept), strict=True):
            while by_term.setdefault(name, products) != products:  # another predictor codes this term differently
                name += " "
            blocks[predictor] += (name,) if products else ()
    return by_term, blocks if formula.parts else {}


def absorbed_products(formula: Formula, variables: Sequence[Variable]) -> dict[str, Product]:
    found = {name: tuple((formula.factors[f], False) for f in term) for name, term in formula.absorbed.items()}
    for name, product in found.items():
        if any(variables[index].levels is None for index, _ in product) or width_of(variables, product) > _MOST_COLUMNS:
            raise InputError(f"To absorb {name}, make it one column that labels each row's group.")
    return found


def _has_baseline(variable: Variable, term: Sequence[Variable], every_level: Any) -> bool:
    """Whether the variable may leave a level out of this term.

    A penalty would draw the levels toward the one left out. So under one it does not, unless the user has given
    contrasts, in the formula or as keys of the penalty factors, or has spared the term.
    """
    if variable.levels is None:
        return False
    if every_level is False or len(variable.levels.values) == 1 or variable.coding[0] is not None:
        return True
    spellings = [{"".join(v.name.split()) for v in term}, set(columns_of(term))]
    return any(
        f":{variable.name}[T." in f":{key}" or (factor == 0 and set("".join(str(key).split()).split(":")) in spellings)
        for key, factor in (every_level.items() if hasattr(every_level, "items") else ())
    )


def _full_rank(terms: Sequence[Product], intercept: bool) -> list[list[Product]]:
    """Each term as products that add only what the terms before it do not span, as in patsy and formulaic.

    In `terms`, each variable comes with whether it may leave a level out.
    """
    spanned: set[frozenset[tuple[int, bool]]] = {frozenset()} if intercept else set()
    result = []
    for term in terms:
        # All the levels of a variable span its reduced columns and a constant, so a term spans these pieces.
        choices = itertools.product(*([(part,), ()] if part[1] else [(part,)] for part in term))
        pieces = [piece for choice in choices if frozenset(piece := sum(choice, ())) not in spanned]
        spanned.update(map(frozenset, pieces))
        result.append(_merged(sorted(pieces, key=len)))
    return result


def _merged(pieces: list[Product]) -> list[Product]:
    """A piece with a reduced variable, and an earlier one without that variable, are one with all of its levels."""
    kept: dict[frozenset[tuple[int, bool]], tuple[int, Product]] = {}
    for rank, piece in enumerate(pieces):
        while earlier := {part: rest for part in piece if part[1] and (rest := frozenset(piece) - {part}) in kept}:
            filled = min(earlier, key=lambda part: kept[earlier[part]])
            del kept[earlier[filled]]
            piece = tuple((part[0], False) if part == filled else part for part in piece)
        kept[frozenset(piece)] = rank, piece
    return [piece for _, piece in kept.values()]
