"""A formula as terms, parsed by formulaic."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from jaxglm.errors import InputError

_QUOTED = re.compile(r"`([^`]*)`")
STRING_OR_BACKTICKS = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")


class Factor(NamedTuple):
    name: str
    is_column: bool = True  # otherwise a Python expression


class Formula(NamedTuple):
    response: Factor | None
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool = True
    text: str | None = None
    named: tuple[str, ...] = ()  # the columns that it spells out, even to remove them
    absorbed: tuple[tuple[str, tuple[Factor, ...]], ...] = ()  # the terms after a bar, each after its name
    parts: Mapping[str, "Formula"] = {}  # if it joins those of several predictors

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in (*self.terms, *dict(self.absorbed).values()) for factor in term))


@lru_cache(maxsize=256)
def parse(text: str, available: tuple[str, ...]) -> Formula:
    """`available` are the columns that a dot stands for."""
    import formulaic
    from formulaic.parser.algos import tokenize

    from jaxglm.inputs.formulas.operators import PARSER

    example = "Write the response, a tilde and the terms, as in 'y ~ x + log(z) + `a name with spaces`'."
    context = {"__formulaic_variables_available__": list(map(_alias, available))}
    try:
        parsed: Any = formulaic.Formula.from_spec(_with_aliases(text), parser=PARSER, context=context)
    except InputError:
        raise
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError, IndexError) as error:
        cause = (re.split(r"\n| \(<unknown>", _restored(str(error)))[0] or type(error).__name__).rstrip(".")
        raise InputError(f"Cannot read the formula {text!r}: {cause}. {example}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if has_bar := isinstance(sides[1], tuple) and len(sides[1]) == 2:
        sides[1:] = sides[1]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise InputError(f"The formula {text!r} needs one tilde, and at most one bar after it. {example}")
    tokens = list(tokenize(_with_escapes(text)))
    _refuse_idle_power(tokens)
    left, right, *beyond = ([tuple(term.factors) for term in side] for side in sides)  # type: ignore[union-attr]
    if len(left) != 1 or len(left[0]) != 1:
        raise InputError(f"The formula {text!r} must have one response. For a sum or a product, write I(a + b) ~ x.")
    (response,), factors, absorbed = _terms(left), _terms(right), _terms(beyond[0] if has_bar else [])
    if has_bar and not absorbed:
        raise InputError(f"The formula {text!r} has no factor after its bar. Name some, as in 'y ~ x | firm + year'.")
    if response in factors + absorbed:
        raise InputError(f"The response {response[0].name!r} is also a term of {text!r}. Remove it from the right.")
    named = tuple(token.token for token in tokens if token.kind is token.Kind.NAME and token.token != ".")
    marked = tuple((":".join(factor.name for factor in term), tuple(map(_marked, term))) for term in absorbed)
    return Formula(response[0], tuple(factors), len(factors) < len(right), text, named, marked)


def _terms(side: list[tuple[Any, ...]]) -> list[tuple[Factor, ...]]:
    """Without the intercept."""
    terms = (term for term in side if [(f.expr, f.eval_method.value) for f in term] != [("1", "literal")])
    return [tuple(map(_factor, term)) for term in terms]


def _marked(factor: Factor) -> Factor:
    """An absorbed column is categorical, whatever it holds."""
    if not factor.is_column and factor.name.endswith("]"):
        raise InputError(f"{factor.name} asks for a slope in each level. Write that before the bar, as in x:C(firm).")
    name = f"`{factor.name}`" if factor.is_column else factor.name
    return Factor(name if name.startswith("C(") else f"C({name})", False)


def python_in(text: str) -> list[str]:
    """Every expression in a formula, spelled as its factor is, whether or not a term keeps it."""
    if not set("([{").intersection(text):  # spares the import
        return []
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos import tokenize
    from formulaic.parser.algos.sanitize_tokens import sanitize_tokens

    try:
        tokens = sanitize_tokens(tokenize(_with_aliases(text)))
        return [_restored(token.token) for token in tokens if token.kind is token.Kind.PYTHON]
    except (FormulaicError, SyntaxError):
        raise InputError(f"Cannot read the formula {text!r}. Fit and save the model again.") from None


def unquoted(expression: str) -> str:
    """As Python reads it: a quoted name that needs no quotes is the same as its normal form without them."""
    return _QUOTED.sub(lambda m: unicodedata.normalize("NFKC", m[1]) if m[1].isidentifier() else m[0], expression)


def _alias(name: str) -> str:
    """formulaic takes a column named 1 for the intercept, and garbles a quoted name that another one starts with."""
    is_plain = re.fullmatch(r"[\w.]+", name) and not re.fullmatch(r"[\d.]+", name)
    return name if is_plain else f"#:{name.encode().hex()}#"


def _python_alias(quoted: re.Match[str]) -> str:
    """Inside an expression, Python would refuse a keyword, and refuse or respell a name such as CO₂."""
    name = quoted[1]
    is_kept = name.isascii() or (name.isidentifier() and unicodedata.is_normalized("NFKC", name))
    return quoted[0] if is_kept and not keyword.iskeyword(name) else f"`#:{name.encode().hex()}#`"


def _with_escapes(text: str) -> str:
    """formulaic pairs up the brackets inside a string too, and a level such as '(0,20]' has unpaired ones."""
    escapes = {ord(bracket): f"\\x{ord(bracket):x}" for bracket in "()[]"}
    return STRING_OR_BACKTICKS.sub(lambda match: match[1].translate(escapes) if match[1] else match[0], text)


def _with_aliases(text: str) -> str:
    from formulaic.parser.algos import tokenize

    text = _QUOTED.sub(lambda match: f"`{_alias(match[1])}`", _with_escapes(text))
    for token in list(tokenize(text)):
        if token.kind is token.Kind.PYTHON:
            text = text.replace(token.token, _QUOTED.sub(_python_alias, token.token))
    return text


def _restored(text: str) -> str:
    return re.sub(r"#:((?:[0-9a-f]{2})*)#", lambda match: bytes.fromhex(match[1]).decode(errors="replace"), text)


def _refuse_idle_power(tokens: list[Any]) -> None:
    """In a formula, x**2 is x crossed with itself, which is just x."""
    for base, operator in itertools.pairwise(tokens):
        if operator.token in ("**", "^") and base.kind in (base.Kind.NAME, base.Kind.PYTHON) and base.token != ".":
            raise InputError(
                f"In a formula, {operator.token} crosses terms, so it leaves {base.token} as it is. "
                f"For a power, write I({base.token} ** 2) or poly({base.token}, 2)."
            )


def _factor(factor: Any) -> Factor:
    if factor.eval_method.value == "literal":
        raise InputError(
            f"The formula has the constant {factor.expr} as a term. Put arithmetic inside I(...), as in I(2 * x), "
            "and a column's name between backticks."
        )
    return Factor(_restored(factor.expr), factor.eval_method.value == "lookup")
