"""A model's whole terms, and finding one by the name that a person types."""

import re
from typing import Any

from jaxglm.errors import InputError, listing, unknown
from jaxglm.inputs.problem import INTERCEPT, Encoder


def innermost(encoder: Encoder) -> Any:
    """The encoder that reads the user's data, inside any feature maps."""
    while hasattr(encoder, "inner"):
        encoder = encoder.inner
    return encoder


def whole_terms(encoder: Encoder, intercept: bool) -> dict[str, range]:
    """The positions among the coefficients of each term but the intercept."""
    return {name: range(part.start + intercept, part.stop + intercept) for name, part in encoder.term_columns.items()}


def term_variables(encoder: Any) -> dict[str, set[Any]]:
    """The variables of a formula that each term multiplies. Without a formula there are none."""
    found: dict[str, set[Any]] = {name: set() for name in encoder.term_columns}
    if hasattr(encoder, "products"):
        for name, product in zip(encoder.owners or found, encoder.products, strict=False):
            found[name].update(encoder.variables[index] for index, _ in product)
    return found


def term_positions(encoder: Encoder, intercept: bool, name: str) -> range:
    """The coefficient of this name, or all those of the factor, spline or interaction of this name.

    Spaces and the order in an interaction do not matter, and a column stands for the only term that is made of it.
    """
    columns = enumerate((INTERCEPT,) * intercept + encoder.terms)
    whole = whole_terms(encoder, intercept)
    known = whole | {column: range(position, position + 1) for position, column in columns}
    if name in known:
        return known[name]
    variables = sorted(getattr(encoder, "variables", ()), key=lambda variable: -len(variable.name))
    short = {v.name: v.short_name for v in variables if v.short_name}
    sources = {spelling: v.columns[0] for v in variables if len(v.columns) == 1 for spelling in (v.name, v.short_name)}
    wanted = _plain(str(name), {})
    for replaced in ({}, short, sources):
        found = {place: term for term, place in known.items() if _plain(term, replaced) == wanted}
        if len(found) > 1:
            raise InputError(f"{name!r} could mean {listing(list(found.values()))}. Give one of those.")
        if found:
            return next(iter(found))
    raise unknown("term", name, known)


def _plain(name: str, replaced: dict[str, str]) -> list[str]:
    for variable, column in replaced.items():
        name = name.replace(variable, column) if variable else name
    return sorted(re.sub(r"[\s`'\"]|(?<=\[)T\.", "", name).split(":"))
