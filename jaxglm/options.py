"""Checks on options that are single values."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real

from jaxglm.errors import InputError, OptionError, unknown


def refuse_mistyped(mistyped: Mapping[str, object], function: Callable[..., object]) -> None:
    """Refuse the keywords that `function` caught in `**mistyped`, and suggest the nearest of its own."""
    for option in mistyped:
        parameters = inspect.signature(function).parameters.values()
        raise unknown("option", option, [p.name for p in parameters if p.kind is p.KEYWORD_ONLY], OptionError)


def require_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} must be a whole number of at least 1.")
    return int(value)


def require_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(f"seed={seed!r} must be a whole number that is zero or positive.")
    return int(seed)


def require_size(name: str, value: object, *, zero: bool = False) -> float:
    """A finite, positive number, or else zero if that is allowed."""
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf and (zero or value != 0)):
        raise InputError(f"{name}={value!r} must be a finite number that is {'zero or ' * zero}positive.")
    return float(value)


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level={level} must lie between 0 and 1, as in level=0.95.")
