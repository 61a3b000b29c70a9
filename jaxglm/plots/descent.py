"""Pictures of optimizers at work."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxglm.errors import InputError
from jaxglm.plots.axes import Axes, axis, literal

# A line style, a marker and a colour for each outcome, so that none depends on colour alone.
_STYLES = {
    "converged": ("-", "o", "tab:green"),
    "slow": ("--", "s", "tab:blue"),
    "oscillating": ("-.", "D", "tab:orange"),
    "diverged": (":", "^", "tab:red"),
}
_EXCESS = "loss − minimum"
_HEADROOM = 100  # times the starting loss; a diverged run would otherwise squash all the others


def loss_curves(
    steps: Any, excess: Any, step_sizes: Any, outcomes: Any, *, newton: Any = None, ax: Axes | None = None
) -> Axes:
    """The loss above its minimum, (runs, records), against `steps`. Colour is the step size, and style the outcome.

    Of more than 12 runs, 12 are drawn. `newton` is the same loss after each of Newton's steps.
    """
    from matplotlib import colormaps

    ax, excess, step_sizes = axis(ax), np.asarray(excess, float), np.asarray(step_sizes)
    order = np.argsort(step_sizes)
    shown = order[np.unique(np.linspace(0, len(order) - 1, 12).round().astype(int))]
    top = _HEADROOM * excess[:, 0].max()
    for run, colour in zip(shown, colormaps["plasma"](np.linspace(0, 0.85, len(shown))), strict=True):
        curve = np.fmin(excess[run], 1e3 * top)  # so that an overflow leaves through the top
        label = f"{step_sizes[run]:.3g}, {outcomes[run]}"
        # A run that swings would hide the others, so it is drawn thin and beneath them.
        weight = {"linewidth": 0.7, "zorder": 1} if outcomes[run] == "oscillating" else {"linewidth": 1.3}
        ax.plot(steps, curve, _STYLES[outcomes[run]][0], color=colour, label=label, **weight)
    if newton is not None:
        ax.plot(newton, "k.-", linewidth=1, label="Newton")
    ax.set(xlabel="step", ylabel=_EXCESS, yscale="log", xlim=(0, steps[-1]))
    ax.set_xscale("symlog", linthresh=1, linscale=0.3, subs=range(2, 10))
    ax.set_ylim(_bottom(excess[shown], top), top)
    ax.legend(title="step size", fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax


def final_losses(
    step_sizes: Any,
    excess: Any,
    outcomes: Any,
    *,
    start: float,
    thresholds: Mapping[str, float] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each run's last loss above the minimum against its step size, with a marker for its outcome.

    `start` is that loss before the first step. Runs far above it sit on the top edge. With a `label`, the runs
    share one colour, so that several sweeps can share the axis.
    """
    ax, order = axis(ax), np.argsort(step_sizes)
    sizes, outcomes = np.asarray(step_sizes)[order], np.asarray(outcomes)[order]
    heights = np.fmin(np.asarray(excess, float)[order], _HEADROOM * start)
    style = {"color": "0.7"} if label is None else {"label": literal(label)}
    [line] = ax.plot(sizes, heights, linewidth=1, **style)
    for outcome, (_, marker, colour) in _STYLES.items():
        if (chosen := outcomes == outcome).any():
            fill, key = (colour, colour) if label is None else (line.get_color(), "0.4")
            ax.scatter(sizes[chosen], heights[chosen], s=18, color=fill, marker=marker, zorder=3)
            if outcome not in ax.get_legend_handles_labels()[1]:
                ax.scatter([], [], s=18, color=key, marker=marker, label=outcome)
    for index, (name, value) in enumerate((thresholds or {}).items()):
        style = {"linestyle": ("-", "--", ":")[index % 3], "color": "0.6" if index == 0 else "k"}
        ax.axvline(value, linewidth=1, label=f"{name} = {value:.3g}", **style)
    ax.set(xlabel="step size", ylabel=f"final {_EXCESS}", xscale="log", yscale="log")
    entries = sorted(zip(*ax.get_legend_handles_labels(), strict=True), key=lambda entry: entry[1] in _STYLES)
    ax.legend(*zip(*entries, strict=True), fontsize="small")
    return ax


def solver_paths(f: Callable[[Any], Any], paths: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """Named paths, each (steps, 2) like a solver's `history.params`, over the contours of f.

    The view fits the paths that end no higher than they start.
    """
    arrays = {name: np.asarray(path, float) for name, path in paths.items()}
    if not arrays or any(path.ndim != 2 or path.shape[1] != 2 for path in arrays.values()):
        raise InputError("Each path must have shape (steps, 2). Fix all but two parameters, or project onto two.")
    ax = axis(ax)
    framed = np.concatenate([path if f(path[-1]) <= f(path[0]) else path[:2] for path in arrays.values()])
    framed = framed[np.isfinite(framed).all(axis=1)]
    low, high = framed.min(axis=0), framed.max(axis=0)
    margin = 0.25 * np.where(high > low, high - low, (high - low).max() or 1)
    xs, ys = np.linspace(low - margin, high + margin, 100).T
    grid = np.stack(np.meshgrid(xs, ys), axis=-1)
    values = np.ma.masked_invalid(jax.lax.map(jax.vmap(lambda w: f(w)), grid))
    # Evenly spaced in the square root, as a quadratic's contours are evenly spaced on the page.
    reach = np.quantile(values.compressed(), 0.95) - values.min()
    levels = np.unique(values.min() + reach * np.linspace(0.04, 1, 14) ** 2)
    ax.contour(xs, ys, values, levels, colors="0.8", linewidths=0.8, linestyles="solid")
    for name, path in arrays.items():
        ax.plot(*np.clip(path, low - 1e3 * margin, high + 1e3 * margin).T, ".-", ms=4, lw=1, label=literal(name))
    ax.plot(*np.array([path[0] for path in arrays.values()]).T, "ko", label="start")
    ax.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]], xlabel="$w_0$", ylabel="$w_1$")
    ax.legend(fontsize="small")
    return ax


def _bottom(excess: np.ndarray, top: float) -> float:
    return excess[excess > 0].min(initial=top / _HEADROOM) / 3
