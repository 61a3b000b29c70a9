"""A formula's text as terms. formulaic parses it, but never sees a quoted name or a string, which it would garble."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import formulaic
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Term, Token

from jaxglm.errors import InputError
from jaxglm.inputs.formulas.expressions import STRING_OR_BACKTICKS
from jaxglm.inputs.formulas.terms import Factor, Formula

_MOST_TERMS = 50_000
_EXAMPLE = "Write the response, a tilde and the terms, as in 'y ~ x + log(z) + `a name with spaces`'."
_FIXED_EFFECTS = "There are no random effects. For a fixed effect of each level, write 'y ~ x | firm'."
_FACTORS = (Token.Kind.NAME, Token.Kind.PYTHON)
_HIDDEN = re.compile(r"_quoted_([0-9a-f]+)_")


@lru_cache(maxsize=256)
def parse(text: str, available: tuple[str, ...]) -> Formula:
    """`available` are the columns that a dot stands for."""
    context = {"__formulaic_variables_available__": list(map(_marked, available))}
    with _reading(text):
        parsed = formulaic.Formula.from_spec(_hidden(text), parser=_PARSER, context=context)
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    right, beyond = right if isinstance(right, tuple) and len(right) == 2 else (right, None)
    if not (isinstance(left, formulaic.SimpleFormula) and isinstance(right, formulaic.SimpleFormula)):
        raise InputError(f"The formula {text!r} needs one tilde, and at most one bar after it. {_EXAMPLE}")
    for base, operator in itertools.pairwise(_tokens(text)):
        if operator.token in ("**", "^") and base.kind in _FACTORS:  # x crossed with itself is just x
            raise InputError(
                f"In a formula, {operator.token} crosses terms, so it leaves {base.token} as it is. "
                f"For a power, write I({base.token} ** 2) or poly({base.token}, 2)."
            )
    responses, terms, absorbed = _terms(left), _terms(right), _terms(beyond or ())
    if len(left) != 1 or list(map(len, responses)) != [1]:
        raise InputError(f"The formula {text!r} must have one response. For a sum or a product, write I(a + b) ~ x.")
    if beyond is not None and not absorbed:
        raise InputError(f"The formula {text!r} has no factor after its bar. Name some, as in 'y ~ x | firm + year'.")
    (response,) = responses[0]
    if (response,) in terms + absorbed:
        raise InputError(f"The response {response.name!r} is also a term of {text!r}. Remove it from the right.")
    groups = {":".join(factor.name for factor in term): tuple(map(_categorical, term)) for term in absorbed}
    return Formula(response, terms, len(terms) < len(right), text, groups)


@lru_cache(maxsize=256)
def mentions(text: str) -> list[tuple[Factor, bool]]:
    """Every factor that it spells out, even to remove it, and whether that is between the tilde and any bar."""
    found, side = [], 0
    for token in _tokens(text):
        if token.kind is Token.Kind.OPERATOR:
            side += "~" in token.token or "|" in token.token
        elif token.kind in _FACTORS:
            found.append((_factor(token.to_factor()), side == 1))
    return found


def _tokens(text: str) -> list[Token]:
    with _reading(text):
        return _PARSER.get_tokens_from_formula(_hidden(text), context={})


@contextmanager
def _reading(text: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError, IndexError, TypeError) as error:
        cause = re.split(r"\n| \(<unknown>", _HIDDEN.sub(_revealed, str(error)))[0] or type(error).__name__
        remedy = _FIXED_EFFECTS if "`|`" in cause else _EXAMPLE
        raise InputError(f"Cannot read the formula {text!r}: {cause.rstrip('.')}. {remedy}") from None


def _terms(side: Any) -> tuple[tuple[Factor, ...], ...]:
    """Without the intercept."""
    return tuple(tuple(map(_factor, term.factors)) for term in side if str(term) != "1")


def _factor(factor: Any) -> Factor:
    if factor.eval_method.value == "literal":
        raise InputError(
            f"The formula has the constant {factor.expr} as a term. Put arithmetic inside I(...), as in I(2 * x), "
            "and a column's name between backticks."
        )
    if factor.eval_method.value == "python":
        return Factor(factor.expr, False)
    return Factor(factor.expr if factor.expr.isidentifier() else factor.expr[1:-1])


def _categorical(factor: Factor) -> Factor:
    """An absorbed column is categorical, whatever it holds."""
    if not factor.is_column and factor.name.endswith("]"):
        raise InputError(f"{factor.name} asks for a slope in each level. Write that before the bar, as in x:C(firm).")
    name = f"`{factor.name}`" if factor.is_column else factor.name
    return Factor(name if name.startswith("C(") else f"C({name})", False)


def _hidden(text: str) -> str:
    return STRING_OR_BACKTICKS.sub(lambda quoted: f" _quoted_{quoted[0].encode().hex()}_ ", text)


def _revealed(hidden: re.Match[str]) -> str:
    return bytes.fromhex(hidden[1]).decode()


def _in_python(hidden: re.Match[str]) -> str:
    """A string has one spelling, whichever quotes it came in."""
    quoted = _revealed(hidden)
    return quoted if quoted.startswith("`") else repr(ast.literal_eval(quoted))


def _marked(name: str) -> str:
    """So that a column named 1 is not the intercept, nor one named log(x) that expression."""
    return name if name.isidentifier() else f"`{name}`"


class _Parser(DefaultFormulaParser):
    def get_tokens_from_formula(self, formula: str, *, context: Any) -> list[Token]:
        tokens = list(super().get_tokens_from_formula(formula, context=context))
        for token in tokens:
            if token.kind is Token.Kind.PYTHON:
                token.token = _HIDDEN.sub(_in_python, token.token)
            elif token.kind is Token.Kind.NAME:
                name = _HIDDEN.sub(_revealed, token.token)
                if name.startswith(("'", '"')):
                    token.token, token.kind = name, Token.Kind.VALUE
                else:
                    token.token = _marked(name.strip("`"))
        return tokens


class _Resolver(DefaultOperatorResolver):
    """formulaic's operators, with crossing that takes time in proportion to the terms and refuses too many."""

    @property
    def operators(self) -> list[Operator]:
        own: dict[str, Any] = {":": _interact, "*": _cross, "**": _power, "^": _power}
        return [
            Operator(o.symbol, arity=2, precedence=o.precedence, associativity=o.associativity, to_terms=own[o.symbol])
            if o.symbol in own
            else o
            for o in super().operators
        ]


def _interact(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    _require_few(len(left) * len(right))
    return OrderedSet(a * b for a in left for b in right)


def _cross(left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
    _require_few((len(left) + 1) * (len(right) + 1) - 1)
    return OrderedSet([*left, *right, *_interact(left, right)])


def _power(terms: OrderedSet[Term], exponent: OrderedSet[Term]) -> OrderedSet[Term]:
    if not (digits := "+".join(map(str, exponent))).isdecimal():
        raise ValueError("the power of terms must be a positive whole number, and a:b combines two factors")
    degree, factors = min(int(digits), len(terms)), {factor for term in terms for factor in term.factors}
    _require_few(min(2 ** len(factors) - 1, sum(math.comb(len(terms), k) for k in range(1, min(degree, 20) + 1))))
    result = terms
    for _ in range(degree - 1):
        result = OrderedSet(a * b for a in result for b in terms)
    return result


def _require_few(count: int) -> None:
    if count > _MOST_TERMS:
        raise InputError(
            f"The formula crosses its terms into {count:,} or more, and the limit is {_MOST_TERMS:,}. "
            "Cross fewer terms, or to a lower power."
        )


_PARSER = _Parser(operator_resolver=_Resolver())
