"""A model's whole terms, and finding one by the name that a person types."""

import re
from collections.abc import Sequence
from typing import Any

from jaxglm.errors import InputError, listing, unknown
from jaxglm.inputs.problem import INTERCEPT, Encoder


def innermost(encoder: Any) -> Any:
    """The encoder that reads the user's data, inside any feature maps."""
    while hasattr(encoder, "inner"):
        encoder = encoder.inner
    return encoder


def whole_terms(encoder: Encoder, intercept: bool) -> dict[str, range]:
    """The positions among the coefficients of each term but the intercept."""
    return {name: range(part.start + intercept, part.stop + intercept) for name, part in encoder.term_columns.items()}


def baselines(encoder: Encoder, intercept: bool) -> dict[str, int]:
    """The label of each factor's baseline, which has no coefficient, and where it would stand among them."""
    found, positions = {}, whole_terms(encoder, intercept)
    for name, (variable, *others) in ((name, own) for name, own in encoder.term_variables.items() if own):
        levels = variable.levels
        if not others and levels and levels.contrasts is None and len(positions[name]) < len(levels.values):
            label = f"{variable.short_name or variable.name}[{levels.values[levels.base]}]"
            found[label] = positions[name].start + levels.base
    return found


def term_positions(encoder: Encoder, intercept: bool, name: str, *, or_baseline: bool = False) -> range:
    """The coefficient of this name, or all those of the factor, spline or interaction of this name.

    Spaces and the order in an interaction do not matter, and a column stands for the only term that is made of it.
    A baseline level, where one is accepted, has no position.
    """
    columns = enumerate((INTERCEPT,) * intercept + encoder.terms)
    whole = whole_terms(encoder, intercept)
    known = whole | {column: range(position, position + 1) for position, column in columns}
    known |= dict.fromkeys(baselines(encoder, intercept) if or_baseline else (), range(0))
    if name in known:
        return known[name]
    typed = _bare(str(name))
    spellings = _spellings(getattr(encoder, "variables", ()), typed)
    whole_name = re.compile("(?<![^:])(" + "|".join(map(re.escape, spellings)) + r")(?![^:\[])")

    def is_meant(term: str) -> bool:
        respelled = whole_name.sub(lambda match: spellings.get(match[0], ""), _bare(term))
        return sorted(respelled.split(":")) == sorted(typed.split(":"))

    found = {place: term for term, place in known.items() if is_meant(term)}
    if len(found) > 1:
        raise InputError(f"{name!r} could mean {listing(list(found.values()))}. Give one of those.")
    if not found:
        raise unknown("term", name, known)
    return next(iter(found))


def _spellings(variables: Sequence[Any], typed: str) -> dict[str, str]:
    """From each variable's names in the terms to the one that `typed` uses, or else to its only column's."""
    plain, found = {variable.name for variable in variables if variable.is_column}, dict[str, str]()
    for variable in variables:
        own = [_bare(spelling) for spelling in (variable.name, variable.short_name) if spelling]
        is_alone = len(variable.columns) == 1 and variable.columns[0] not in plain
        otherwise = _bare(variable.columns[0]) if is_alone else own[0]
        found |= dict.fromkeys(own, next((spelling for spelling in own if spelling in typed), otherwise))
    return found


def _bare(name: str) -> str:
    return re.sub(r"[\s`'\"]|(?<=\[)T\.", "", name)
