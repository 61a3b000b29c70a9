"""A formula as terms, and which level of a factor each term leaves out. formulaic decides both."""

import itertools
import re
from functools import lru_cache
from typing import Any, NamedTuple

from jaxglm.errors import InputError


class Factor(NamedTuple):
    name: str
    is_column: bool = True  # otherwise a Python expression


class Formula(NamedTuple):
    response: Factor | None
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool = True
    text: str | None = None
    named: tuple[str, ...] = ()  # the columns that it spells out, even to remove them

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))


@lru_cache(maxsize=256)
def parse(text: str, available: tuple[str, ...]) -> Formula:
    """`available` are the columns that a dot stands for."""
    import formulaic
    from formulaic.parser.algos import tokenize

    example = "Write the response, a tilde and the terms, as in 'y ~ x + log(z) + `a name with spaces`'."
    context = {"__formulaic_variables_available__": list(map(_alias, available))}
    try:
        parsed: Any = formulaic.Formula.from_spec(_with_aliases(text), context=context)
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError, IndexError) as error:
        cause = (re.split(r"\n| \(<unknown>", _restored(str(error)))[0] or type(error).__name__).rstrip(".")
        raise InputError(f"Cannot read the formula {text!r}: {cause}. {example}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise InputError(f"The formula {text!r} needs one tilde with one part on each side. {example}")
    tokens = list(tokenize(text))
    _refuse_idle_power(tokens)
    left, right = ([tuple(term.factors) for term in side] for side in sides)  # type: ignore[union-attr]
    if len(left) != 1 or len(left[0]) != 1:
        raise InputError(f"The formula {text!r} must have one response. For a sum or a product, write I(a + b) ~ x.")
    terms = [term for term in right if [(f.expr, f.eval_method.value) for f in term] != [("1", "literal")]]
    response, *factors = (tuple(_factor(factor) for factor in term) for term in left + terms)
    if response in factors:
        raise InputError(f"The response {response[0].name!r} is also a term of {text!r}. Remove it from the right.")
    named = tuple(token.token for token in tokens if token.kind is token.Kind.NAME and token.token != ".")
    return Formula(response[0], tuple(factors), len(terms) < len(right), text, named)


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


def _alias(name: str) -> str:
    """formulaic takes a column named 1 for the intercept, and garbles a quoted name that another one starts with."""
    is_plain = re.fullmatch(r"[\w.]+", name) and not re.fullmatch(r"[\d.]+", name)
    return name if is_plain else f"#:{name.encode().hex()}#"


def _with_aliases(text: str) -> str:
    return re.sub(r"`([^`]*)`", lambda match: f"`{_alias(match[1])}`", text)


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


@lru_cache(maxsize=256)
def full_rank_products(
    terms: tuple[tuple[int, ...], ...], categorical: tuple[bool, ...], intercept: bool
) -> tuple[tuple[tuple[int, bool], ...], ...]:
    """The terms as products of (factor, whether it leaves a level out), so that none repeats what others span."""
    if all(len(term) == 1 for term in terms):  # frames without a formula should not have to import formulaic
        first = None if intercept else next((index for (index,) in terms if categorical[index]), None)
        return tuple(((index, categorical[index] and index != first),) for (index,) in terms)
    import formulaic
    import pandas as pd

    # The answer depends only on which factors are categorical, so two rows of stand-ins are enough.
    rows = pd.DataFrame({f"f{i}": pd.Categorical(["a", "b"]) if c else [0.0, 1.0] for i, c in enumerate(categorical)})
    text = " + ".join([str(int(intercept)), *(":".join(f"f{index}" for index in term) for term in terms)])
    structure = formulaic.model_matrix(text, rows, context={}).model_spec.structure
    products = (product.factors for term in structure for product in term.scoped_terms if product.factors)
    return tuple(tuple((int(part.factor.expr[1:]), part.reduced) for part in product) for product in products)
