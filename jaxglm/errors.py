"""The library's exceptions and warnings."""

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType


class Error(Exception):
    """Base of every exception that jaxglm raises."""


class InputError(Error, ValueError):
    """The data or the options cannot be used."""


class OptionError(InputError, TypeError):
    """A keyword that the function does not take."""


class ConvergenceError(Error):
    """The solver stopped short of the optimum."""


class SeparationError(Error):
    """The outcome is perfectly predictable, so no finite estimate exists."""


class FitWarning(UserWarning):
    """The result is valid, but something about it needs attention."""


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the caller's line outside this package."""
    inside = (str(Path(__file__).parent) + os.sep, contextlib.__file__)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def listing(items: Sequence[object], limit: int = 12) -> str:
    """Quote some names, and count the rest."""
    shown = ", ".join(repr(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def unknown(kind: str, name: object, known: Iterable[str], error: type[InputError] = InputError) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a suggestion."""
    choices, typed = {str(choice).lower(): choice for choice in known}, str(name).lower()
    if any(word in kind for word in ("column", "term", "level", "option")):
        nearest = difflib.get_close_matches(typed, choices, n=1, cutoff=0.5)
    else:  # Methods with like names answer other questions, as "log" and "logit" do: only a slip gets a suggestion.
        nearest = [c for c in choices if sorted(typed) == sorted(c) or typed in (c[:-1], c + "s")]
        nearest += difflib.get_close_matches(typed, [c for c in choices if typed not in c and c not in typed], 1, 0.8)
    hint = f" Did you mean {choices[nearest[0]]!r}?" if nearest else ""
    return error(f"Unknown {kind} {name!r}.{hint} Choose from {listing(list(choices.values()), 20)}.")
