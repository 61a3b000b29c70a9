"""From the `family=` argument and its options to a `Family`."""

import copyreg
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxglm.errors import InputError, listing, unknown
from jaxglm.families.base import POSITIVE, REAL, Family
from jaxglm.families.builtin import FAMILIES
from jaxglm.families.links import LINKS

FamilyLike: TypeAlias = str | Family | Callable[..., Any]

# Tweedie's loss divides by zero at the powers of these families.
_TWEEDIE_LIMITS = {1: "poisson", 2: "gamma"}
_ALIASES = {"quasipoisson": "quasi_poisson", "quasibinomial": "quasi_binomial"}


def resolve(family: FamilyLike, link: str | None = None, **parameters: Any) -> Family:
    """Look a family up. `parameters` are `power`, `theta` and `threshold`; one left as None stays unset."""
    given = {option: value for option, value in parameters.items() if value is not None}
    if not isinstance(family, str):
        return _custom(family, [*given, *(["link"] if link else [])])
    name = _ALIASES.get(family, family)
    if name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    entry = FAMILIES[name]
    if link is not None and link not in entry.links:
        if link in LINKS:  # no slip of the pen, and a link with a similar name would estimate something else
            raise InputError(f"family={name!r} has no {link!r} link. Choose from {listing(list(entry.links))}.")
        raise unknown(f"{name} link", link, entry.links)
    for option in given.keys() - {entry.parameter}:
        owner = next(other for other in FAMILIES if FAMILIES[other].parameter == option)
        raise InputError(f"{option}= belongs to family={owner!r}, not {name!r}. Remove it or change the family.")
    resolved = _builtin(name, link or next(iter(entry.links)))
    value = given.get(entry.parameter or "")
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not (value is None or isinstance(value, jax.Array) or (isinstance(value, Real) and 0 < float(value) < math.inf)):
        raise InputError(f"{entry.parameter}={value!r} must be a positive, finite number.")
    if name == "tweedie":
        return _tweedie(resolved, value)
    return resolved if value is None else replace(resolved, parameter=1.0 * value)


def parameter_option(family: Family) -> str | None:
    """The name of the option that sets this family's parameter, if it has one."""
    return FAMILIES[family.name].parameter if family.is_builtin else None


def unset_option(family: Family) -> str | None:
    """That name, if the parameter is still to be estimated."""
    return parameter_option(family) if family.parameter is None else None


def arguments_of(family: Family) -> tuple[str, str | None, dict[str, Any]] | None:
    """What makes `resolve` give this family, if it is a built-in one."""
    if not family.is_builtin:
        return None
    option = parameter_option(family)
    own: Any = (family.name, family.link, {option: float(family.parameter)} if option and family.parameter else {})
    limits: Any = [("tweedie", None, {"power": float(power)}) for power in _TWEEDIE_LIMITS]
    return next((found for found in (own, *limits) if resolve(*found[:2], **found[2]) == family), None)


def _pickled(family: Family) -> tuple[Any, ...]:
    """A built-in family's functions are closures, which pickle refuses, so it travels by name."""
    if arguments := arguments_of(family):
        return partial(resolve, **arguments[2]), arguments[:2]
    return partial(Family, **vars(family)), ()


copyreg.pickle(Family, _pickled)


@cache
def _builtin(name: str, link_name: str) -> Family:
    """Cached, because compiled code is looked up by the identity of the family's functions."""
    link = FAMILIES[name].links[link_name]
    family = FAMILIES[name].define(link)
    if family.support.open_side and link_name == "identity":  # here a finite predictor reaches the boundary
        family = replace(family, support=family.support._replace(open_side=REAL.open_side))
    mean = None if name == "huber" else family.mean or link.mean
    return replace(family, mean=mean, name=name, link=link_name, predictor=link.predictor)


def _tweedie(family: Family, power: Any) -> Family:
    if power is None or power < 1:
        raise InputError(
            f"family='tweedie' needs power= of at least 1, not {power}. "
            "Between 1 and 2 suits amounts with exact zeros; power 0 is family='gaussian'."
        )
    if power in _TWEEDIE_LIMITS:
        return replace(_builtin(_TWEEDIE_LIMITS[power], "log"), estimates_dispersion=True, normaliser=None)
    return replace(family, parameter=float(power), support=family.support if power < 2 else POSITIVE)


def _custom(family: Any, options: list[str]) -> Family:
    if not isinstance(family, Family) and not callable(family):
        raise InputError(
            f"family={family!r} must be a name ({', '.join(FAMILIES)}), a function loss(eta, y) or a Family."
        )
    if options:
        raise InputError(f"{options[0]}= only applies to a built-in family. Write it into your loss instead.")
    if not isinstance(family, Family):
        return Family(family)
    names = family.predictors
    if not isinstance(names, tuple | list) or len({name for name in names if isinstance(name, str)}) < len(names):
        raise InputError(f"predictors={names!r} must list different names, as in predictors=('centre', 'log_spread').")
    return replace(family, predictors=tuple(names)) if isinstance(names, list) else family
