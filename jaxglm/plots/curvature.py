"""Pictures of convexity and its absence."""

from typing import Any

import numpy as np

from jaxglm.plots.axes import Axes, axis


def spectrum(eigenvalues: Any, *, ax: Axes | None = None) -> Axes:
    """A Hessian's eigenvalues, largest first, on a logarithmic scale that also shows zero and negative ones."""
    from matplotlib.ticker import MaxNLocator

    ax, values = axis(ax), np.sort(np.asarray(eigenvalues, float))[::-1]
    ranks, negative = np.arange(1, len(values) + 1), values < 0
    ax.plot(ranks[~negative], values[~negative], "o", markersize=4)
    if (values > 0).all():
        ax.set(yscale="log", title=f"condition number {values[0] / values[-1]:.3g}")
    else:
        ax.plot(ranks[negative], values[negative], "v", color="tab:red")
        ax.axhline(0, color="0.7", linewidth=1)
        smallest = abs(values[values != 0]).min(initial=abs(values).max(initial=0) or 1)
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)))
        ax.autoscale_view()  # the margins, on the new scale
        ax.set_title(f"{negative.sum()} of {len(values)} negative")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="rank", ylabel="eigenvalue of the Hessian")
    return ax


def spectral_density(eigenvalues: Any, counts: Any, extremes: Any = (), *, ax: Axes | None = None) -> Axes:
    """A histogram of estimated eigenvalues that each stand for `counts` true ones, with the `extremes` marked."""
    ax, values = axis(ax), np.asarray(eigenvalues, float)
    # One bar is centred on 0, so that a null space is not split by its rounding.
    width = (np.ptp(values) if np.ptp(values) > 1e-3 * abs(values).max() else abs(values).max() or 1) / 40
    places, bars = np.unique(np.round(values / width), return_inverse=True)
    heights = np.bincount(bars, counts)
    colours = np.select([places < 0, places > 0], ["tab:red", "tab:blue"], "tab:gray")
    ax.bar(width * places, heights, width, color=colours, alpha=0.6, log=True)
    if len(extremes):
        ax.plot(extremes, np.ones(len(extremes)), "k|", markersize=14, label="the extremes, found one by one")
        ax.legend(fontsize="small")
    ax.set(xlabel="eigenvalue of the Hessian", ylabel="estimated count", ylim=(0.5, 4 * heights.max()))
    return ax


def witness(profile: Any, *, ax: Axes | None = None) -> Axes:
    """A function above its chord. `profile` is an odd number of its values, evenly spaced from end to end."""
    ax, profile = axis(ax), np.asarray(profile, float)
    along, middle = np.linspace(0, 1, len(profile)), profile[len(profile) // 2]
    chord = np.linspace(profile[0], profile[-1], len(profile))
    ax.plot(along, profile, label="f")
    ax.plot(along, chord, "k--", linewidth=1, label="chord")
    ax.fill_between(along, chord, profile, where=profile > chord, color="tab:red", alpha=0.12, linewidth=0)
    below = (profile[0] + profile[-1]) / 2
    ax.plot([0.5, 0.5], [below, middle], color="tab:red", label=f"above by {middle - below:.3g}")
    ax.plot([0, 0.5, 1], [profile[0], middle, profile[-1]], "ko")
    ax.set_xticks([0, 0.5, 1], ["start", "middle", "end"])
    ax.set(xlabel="along the witness", ylabel="f")
    ax.legend(fontsize="small")
    return ax
