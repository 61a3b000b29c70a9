"""The commands' arguments and options. Most are handed to the library under their own names."""

from pathlib import Path
from typing import Any

from click import Argument, BadParameter, Context, Option, Parameter

# Spelled out because looking them up imports JAX. A test keeps the list complete.
FAMILIES = (
    "gaussian, binomial, multinomial, poisson, negative_binomial, gamma, inverse_gaussian, tweedie, huber, "
    "quasi_binomial, quasi_poisson, ordinal, beta, location_scale, zero_inflated_poisson or "
    "zero_inflated_negative_binomial."
)


def option(name: str, meaning: str, **settings: Any) -> Option:
    meaning += " Repeatable." * settings.get("multiple", False)
    return Option(name.split(), help=meaning, show_default=True, **settings)


def flag(name: str, meaning: str) -> Option:
    return Option([name], help=meaning, is_flag=True)


def column(name: str, meaning: str, multiple: bool = False) -> Option:
    return option(name, meaning, metavar="COLUMN", multiple=multiple)


def _formula(context: Context, parameter: Parameter, text: str) -> str:
    if "~" not in text:
        raise BadParameter(f"{text!r} has no ~. Give the file, then a formula between quotes, as in 'y ~ x'")
    return text


def _predictors(context: Context, parameter: Parameter, given: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given:
        name, tilde, terms = text.partition("~")
        if not tilde or name.strip() in ("mean", *found):
            raise BadParameter(f"{text!r} must name a further one, as in 'zero ~ age'")
        found[name.strip()] = tilde + terms
    return found


def _bounds(context: Context, parameter: Parameter, given: tuple[str, ...]) -> object:
    """From LOW:HIGH for every term, or TERM=LOW:HIGH for some. A side that is left empty has no bound."""
    found: dict[str, tuple[float | None, float | None]] = {}
    for text in given:
        term, _, pair = text.rpartition("=")
        try:
            low, high = (float(side) if side else None for side in pair.split(":"))
        except ValueError:
            raise BadParameter(f"{text!r} is not like 0: or age=-1:1") from None
        if term in found or (found and "" in (term, *found)):
            raise BadParameter(f"{text!r} bounds a term a second time")
        found[term] = low, high
    return found.get("", found or None)


def _number_or_auto(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise BadParameter(f"{text!r} is neither a number nor auto") from None


def _number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def replacement(name: str) -> Option:
    return option(name, "Or a number, in place of the fit's column.", type=_number_or_name, metavar="COLUMN")


PREDICTOR = option("--predictor", "Another's terms, as in 'zero ~ age'.", multiple=True, callback=_predictors)
L2 = option("--l2", "The ridge penalty on the mean loss, or auto.", type=_number_or_auto, default=0, metavar="NUMBER")
MODEL = Argument(["model"], type=Path, help="A file that fit --save wrote.")
DATA = Argument(["data"], type=Path, help="A CSV, TSV or Parquet file, a Parquet folder, or - for stdin.")
JSON = flag("--json", "Give the result as JSON.")
FILES = [
    option("--decimal", "The decimal mark, '.' or ',', where the file does not show which."),
    option("--encoding", "Such as cp1252, for a file that is not UTF-8."),
    column("--text", "Read it as text, so that NA is a level.", multiple=True),
    JSON,
]
FITTING = [
    DATA,
    Argument(["formula"], callback=_formula, help="As in 'y ~ x + log(z)', in quotes."),
    option("--family", FAMILIES, required=True),
    option("--link", "Such as probit, in place of the family's usual link."),
    option("--power", "Tweedie's variance power.", type=float),
    option("--theta", "The negative binomial's theta.", type=float),
    option("--threshold", "Where Huber's loss turns linear.", type=float),
    column("--weights", "Each row's weight."),
    column("--offset", "Added to the linear predictor."),
    column("--exposure", "The time or amount over which a count was taken."),
    column("--trials", "The trials of which a binomial response counts the successes."),
    *FILES,
]
ESTIMATING = [
    option("--intercept/--no-intercept", "Whether the model has an intercept.", default=True),
    flag("--standardize", "Penalise as if every column had variance 1."),
    option("--penalty-groups", "'terms' makes the lasso keep or drop whole terms."),
    option("--bounds", "On coefficients, as in 0:.", multiple=True, callback=_bounds, metavar="[TERM=]LOW:HIGH"),
    option("--save", "Write the model here, for predict.", type=Path),
]
APPLYING = [
    MODEL,
    DATA,
    *map(replacement, ("--offset", "--exposure")),
    option("--unseen", "For a level that the fit did not have: error, nan or average.", default="error"),
    *FILES,
]
TABLES = [
    flag("--exponentiate", "Add exp(coef): odds ratios or relativities."),
    flag("--term-tests", "Add a type II Wald test of each whole term."),
]
