"""Coefficients and held-out losses along a path of penalties."""

from collections.abc import Mapping

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter

from jaxglm.plots.axes import Axes, axis, literal

_MOST_NAMED, _MOST_DRAWN = 8, 500


def plot_coefficients(
    penalties: np.ndarray,
    values: np.ndarray,
    names: np.ndarray,
    quantity: str,
    choices: Mapping[str, int],
    ax: Axes | None = None,
) -> Axes:
    """One line for each column of `values`. The largest at the first of `choices`, or at the end, are named."""
    ax = axis(ax)
    order = np.lexsort((-abs(values[-1]), -abs(values[next(iter(choices.values()), -1)])))
    for column in order[:_MOST_NAMED]:
        ax.plot(penalties, values[:, column], label=literal(names[column]))
    if len(order) > _MOST_NAMED:
        others = ax.plot(penalties, values[:, order[_MOST_NAMED:_MOST_DRAWN]], color="0.8", linewidth=0.5, zorder=1)
        others[0].set_label(f"{len(others):,} more" + (f" of {len(order):,}" if len(order) > _MOST_DRAWN else ""))
    _finish(ax, penalties, quantity, choices)
    if len(order) or choices:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def plot_validation(
    penalties: np.ndarray,
    losses: np.ndarray,
    errors: np.ndarray,
    quantity: str,
    choices: Mapping[str, int],
    ax: Axes | None = None,
) -> Axes:
    """The losses, in a band of one standard error."""
    ax = axis(ax)
    (line,) = ax.plot(penalties, losses, label="mean over folds")
    band = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
    ax.fill_between(penalties, losses - errors, losses + errors, label="± one standard error", **band)
    _finish(ax, penalties, quantity, choices)
    ax.legend()
    return ax


def _finish(ax: Axes, penalties: np.ndarray, quantity: str, choices: Mapping[str, int]) -> None:
    for (name, index), style in zip(choices.items(), ("--", ":"), strict=False):
        ax.axvline(penalties[index], color="black", linestyle=style, linewidth=1, label=f"penalty: {name}")
    ax.set(xscale="log", xlabel="penalty (falling)", ylabel=quantity)
    ax.xaxis.set_inverted(True)
    # Over a decade or two, the default labels of the minor ticks run into each other.
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if penalties[0] < 300 * penalties[-1] else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
