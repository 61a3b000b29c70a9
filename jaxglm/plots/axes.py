"""What all plots share."""

from typing import Any, TypeAlias

from jaxglm.text import printable

Axes: TypeAlias = Any


def axis(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    """The given axis, or that of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def literal(text: object) -> str:
    """A user's name as matplotlib will show it unchanged: no mathematics, and not hidden from a legend."""
    escaped = printable(text).replace("$", r"\$")
    return "\u200b" + escaped if escaped.startswith("_") else escaped
