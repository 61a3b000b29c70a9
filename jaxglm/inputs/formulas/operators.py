"""formulaic's operators, with crossing that takes time in proportion to the terms and refuses too many."""

import math
from typing import Any

from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Term

from jaxglm.errors import InputError

_MOST_TERMS = 50_000


def _require_few(count: int) -> None:
    if count > _MOST_TERMS:
        raise InputError(
            f"The formula crosses its terms into {count:,} or more, and the limit is {_MOST_TERMS:,}. "
            "Cross fewer terms, or to a lower power."
        )


def _products(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    return OrderedSet(a * b for a in left for b in right)


def _interact(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    _require_few(len(left) * len(right))
    return _products(left, right)


def _cross(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    _require_few((len(left) + 1) * (len(right) + 1) - 1)
    return OrderedSet([*left, *right, *_products(left, right)])


def _power(terms: OrderedSet[Term], exponent: OrderedSet[Term]) -> OrderedSet[Term]:
    if not (digits := "+".join(map(str, exponent))).isdecimal():
        raise ValueError("the power of terms must be a positive whole number, and a:b combines two factors")
    degree, factors = min(int(digits), len(terms)), {factor for term in terms for factor in term.factors}
    _require_few(min(2 ** len(factors) - 1, sum(math.comb(len(terms), k) for k in range(1, min(degree, 20) + 1))))
    result = terms
    for _ in range(degree - 1):
        result = _products(result, terms)
    return result


class _Resolver(DefaultOperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        own: dict[str, Any] = {":": _interact, "*": _cross, "**": _power, "^": _power}
        return [
            Operator(o.symbol, arity=2, precedence=o.precedence, associativity=o.associativity, to_terms=own[o.symbol])
            if o.symbol in own
            else o
            for o in super().operators
        ]


PARSER = DefaultFormulaParser(operator_resolver=_Resolver())
