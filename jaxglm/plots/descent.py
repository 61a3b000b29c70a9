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
    "slow": ("-", "s", "tab:blue"),
    "stuck": ("--", "v", "tab:purple"),
    "oscillating": ("-", "D", "tab:orange"),
    "diverged": (":", "^", "tab:red"),
}
_EXCESS = "loss − minimum"
_BESIDE = {"fontsize": "small", "loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
_STAR = {"marker": "*", "s": 170, "color": "gold", "edgecolors": "k", "linewidths": 0.7, "zorder": 5, "label": "best"}
_SPIKES, _HEADROOM, _DEPTH = 1e7, 100, 1e-10  # times the start; what happens further out would squash the rest
_WIDE = (8, 4.6)  # inches, for a legend beside the axis


def loss_curves(
    steps: Any,
    excess: Any,
    step_sizes: Any,
    outcomes: Any,
    *,
    newton: Any = None,
    best: int | None = None,
    name: str = _EXCESS,
    ax: Axes | None = None,
) -> Axes:
    """A curve against `steps` for each step size or label, from (curves, records) or (curves, seeds, records).

    Seeds give their mean, in a band of their range. `newton` is the same loss after each of Newton's steps. The view
    holds the spikes that a run recovers from.
    """
    from matplotlib import colormaps

    ax, values = axis(ax, _WIDE), np.asarray(excess, float).reshape(len(outcomes), -1, len(steps))
    diverged = np.asarray(outcomes) == "diverged"
    low, high = _fit_view(ax, _worth_seeing(values, diverged, best or 0), headroom=diverged.any())
    far = 1e3 * abs(high - low)
    values = np.fmin(values, high + far).clip(low - far)  # overflows leave the view
    by_size = not isinstance(step_sizes[0], str)
    shades = colormaps["viridis"](np.linspace(0, 0.8, len(values)))
    for index, (runs, size, outcome) in enumerate(zip(values, step_sizes, outcomes, strict=True)):
        label = f"{size:.3g}, {outcome}" if by_size else f"{literal(size)}, {outcome}"
        colour = shades[index] if by_size else f"C{index}"
        # A run that swings would hide the others, so it is drawn thin and beneath them.
        width, layer = (0.7, 2.0) if outcome == "oscillating" else (1.3, 3.0)
        if index == best:
            width, layer, label = width + 0.8, layer + 0.5, f"{label}, best"
            colour = "crimson" if by_size else colour
        ax.plot(steps, runs.mean(axis=0), label=label, ls=_STYLES[outcome][0], color=colour, lw=width, zorder=layer)
        if len(runs) > 1 and outcome != "diverged":
            ax.fill_between(steps, runs.min(axis=0), runs.max(axis=0), color=colour, alpha=0.15, linewidth=0)
    if newton is not None:
        ax.plot(newton, "k.-", linewidth=1, label="Newton", zorder=4)
        ax.set_xscale("symlog", linthresh=1, linscale=0.3, subs=range(2, 10))
    ax.set(xlabel="step", ylabel=literal(name), xlim=(0, steps[-1]))
    ax.legend(title="step size" if by_size else "at its best step size", **_BESIDE)
    return ax


def _worth_seeing(values: np.ndarray, diverged: np.ndarray, best: int) -> np.ndarray:
    """The starts, and what is not far above them. A spike may be much higher if its run recovers."""
    starts, kept = values[..., 0], values[~diverged]
    usual = np.fmax(abs(starts).max(), np.fmax.reduce(abs(values[best]), None))
    recovers = kept[..., -1:] < kept[..., :1] / 2
    seen = np.append(starts, kept[kept <= usual * np.where(recovers, _SPIKES, _HEADROOM)])
    return np.where(seen > 0, seen.clip(_DEPTH * starts.min()), seen)


def final_losses(
    step_sizes: Any,
    excess: Any,
    outcomes: Any,
    *,
    start: float,
    others: Any = (),
    thresholds: Mapping[str, float] | None = None,
    label: str | None = None,
    best: float | None = None,
    name: str = _EXCESS,
    ax: Axes | None = None,
) -> Axes:
    """Each run's last value against its step size, with a marker for its outcome. A second axis holds seeds.

    `start` is the value before the first step. Runs far above it sit on the top edge. With a `label`, the runs share
    one colour, so that several sweeps can share the axis; its view then holds the `others`' values too.
    """
    ax, order = axis(ax, None if label is None else _WIDE), np.argsort(step_sizes)
    sizes, outcomes = np.asarray(step_sizes)[order], np.asarray(outcomes)[order].reshape(len(order), -1)
    heights = np.where(outcomes == "diverged", np.inf, np.asarray(excess, float)[order].reshape(outcomes.shape))
    known = np.r_[start, heights.ravel(), others]
    usual = max(abs(start), np.sort(abs(known))[len(known) // 4])
    _, top = _fit_view(ax, known[known <= _HEADROOM * usual], headroom=False)
    means, heights = np.fmin(heights.mean(axis=1), top), np.fmin(heights, top)
    [line] = ax.plot(sizes, means, linewidth=1, **({"color": "0.6"} if label is None else {"label": literal(label)}))
    ax.fill_between(sizes, heights.min(axis=1), heights.max(axis=1), color=line.get_color(), alpha=0.15, linewidth=0)
    for outcome, (_, marker, colour) in _STYLES.items():
        if (chosen := outcomes == outcome).any():
            fill, key = (colour, colour) if label is None else (line.get_color(), "0.4")
            area = 18 if heights.shape[1] == 1 else 10
            ax.scatter(
                sizes[chosen.nonzero()[0]], heights[chosen], area, color=fill, marker=marker, zorder=3, clip_on=False
            )
            if outcome not in ax.get_legend_handles_labels()[1]:
                ax.scatter([], [], s=18, color=key, marker=marker, label=outcome)
    if best is not None:
        ax.scatter(best, means[sizes == best][0], **_STAR)
    for index, (text, value) in enumerate((thresholds or {}).items()):
        style = {"linestyle": ("-", "--", ":")[index % 3], "color": "0.6" if index == 0 else "k"}
        ax.axvline(value, linewidth=1, label=f"{text} = {value:.3g}", **style)
    ax.set(xlabel="step size", ylabel=f"final {literal(name)}", xscale="log")
    entries = sorted(zip(*ax.get_legend_handles_labels(), strict=True), key=lambda e: e[1] in [*_STYLES, "best"])
    ax.legend(*zip(*entries, strict=True), **({"fontsize": "small"} if label is None else _BESIDE))
    return ax


def step_size_map(
    rows: Mapping[Any, Mapping[float, float]],
    *,
    against: str,
    name: str,
    best: tuple[Any, float | None] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A row of cells for each key, from its values by step size. A cell that is not finite has diverged."""
    from matplotlib import colormaps, colors

    ax, every = axis(ax), np.array([value for row in rows.values() for value in row.values()])
    every = every[np.isfinite(every)] if np.isfinite(every).any() else np.ones(1)
    # A few wild runs would take all the colours.
    low, high = every.min(), np.quantile(every, 0.75)
    norm = colors.LogNorm(low, high) if 0 < 5 * low < high else colors.Normalize(low, high)
    palette = colormaps["viridis_r"].with_extremes(bad="0.85")
    for height, row in enumerate(rows.values()):
        sizes, values = np.array(sorted(row.items())).T
        logs = np.log(sizes)
        outer = [2 * logs[0] - logs[1], 2 * logs[-1] - logs[-2]] if len(logs) > 1 else [logs[0] - 1, logs[0] + 1]
        edges = np.exp((np.r_[outer[0], logs] + np.r_[logs, outer[1]]) / 2)
        cells = ax.pcolormesh(
            edges, [height - 0.5, height + 0.5], np.ma.masked_invalid([values]), norm=norm, cmap=palette
        )
        if (lost := sizes[~np.isfinite(values)]).size:
            label = None if ax.get_legend_handles_labels()[1] else "diverged"
            ax.scatter(lost, np.full(len(lost), height), s=18, color="0.4", marker="x", label=label)
    if best is not None:
        ax.scatter(best[1], list(rows).index(best[0]), **_STAR)
    ax.set(xlabel="step size", ylabel=literal(against), xscale="log")
    ax.set_yticks(range(len(rows)), [literal(f"{key:g}" if isinstance(key, float) else key) for key in rows])
    ax.figure.colorbar(cells, ax=ax, label=literal(name), extend="max" if every.max() > high else "neither")
    ax.legend(fontsize="small", loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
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


def _fit_view(ax: Axes, values: np.ndarray, headroom: bool) -> tuple[float, float]:
    """Set a height that holds the finite values, on a logarithmic scale if they are positive and far apart."""
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = values.min(), values.max()
    if low == 0:  # which a logarithmic scale can do without
        low = values[values > 0].min(initial=high)
    if 0 < 10 * low < high or (headroom and low == high > 0):
        margin = max((high / low) ** 0.06, 1.3)
        ax.set(yscale="log", ylim=(low / margin, high * margin * (3 if headroom else 1)))
    else:
        margin = 0.08 * (np.ptp(values) or abs(high) or 1)
        ax.set(yscale="linear", ylim=(values.min() - margin, high + margin))
    return ax.get_ylim()
