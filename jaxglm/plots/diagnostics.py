"""Residual, calibration and effect plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxglm.plots.axes import Axes, axis, literal

_MOST_POINTS = 5000


def residual_plot(predictor: np.ndarray, residuals: np.ndarray, label: str, *, ax: Axes | None = None) -> Axes:
    """Residuals against the predictor. Of many rows it draws a sample and the largest, and averages all."""
    ax, finite = axis(ax), np.isfinite(predictor)
    predictor, residuals = predictor[finite], residuals[finite]
    sample = np.arange(0, len(predictor), 1 + len(predictor) // _MOST_POINTS)
    shown = np.union1d(sample, np.argsort(abs(residuals))[-50:])
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.scatter(predictor[shown], residuals[shown], s=10, alpha=0.5 if len(shown) < 1000 else 0.2, linewidths=0)
    x, y, _ = _binned(predictor, residuals, None, min(20, 1 + len(predictor) // 15))
    ax.plot(x, y, color="C3", marker="o", markersize=3, label="average")
    ax.set(xlabel="linear predictor", ylabel=label)
    ax.legend()
    return ax


def calibration_plot(
    predicted: np.ndarray,
    observed: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    name: str = "y",
    classes: Sequence[Any] | np.ndarray | None = None,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Mean outcome against mean prediction in bins, ± 2 standard errors. Arrays are (n,) or (n, classes)."""
    ax = axis(ax)
    ax.axline((predicted.mean(),) * 2, slope=1, color="0.5", linewidth=0.8, label="calibrated")
    columns = zip(predicted.reshape(len(predicted), -1).T, observed.reshape(len(observed), -1).T, strict=True)
    for index, (prediction, outcome) in enumerate(columns):
        x, y, error = _binned(prediction, outcome, weights, bins)
        label = "bins, ± 2 standard errors" if classes is None else literal(classes[index])
        ax.errorbar(x, y, 2 * error, marker="o", markersize=4, capsize=2, label=label)
    ax.set(xlabel=f"predicted {literal(name)}", ylabel=f"observed {literal(name)}")
    ax.legend()
    return ax


def effect_plots(
    panels: Mapping[str, tuple[np.ndarray, np.ndarray]],
    label: str,
    level: float | None,
    classes: np.ndarray | None = None,
) -> Any:
    """A figure. Each column has its values, numbers or levels, and values × curves × (estimate, lower, upper)."""
    import matplotlib.pyplot as plt

    across = min(3, len(panels)) if len(panels) != 4 else 2
    down = -(-len(panels) // across)
    size = (0.8 + 3.4 * across, 0.6 + 2.8 * down)
    figure, axes = plt.subplots(down, across, figsize=size, squeeze=False, sharey=True, layout="constrained")
    for ax, (name, (values, curves)) in zip(axes.flat, panels.items(), strict=False):
        is_curve = values.dtype != object and len(values) > 2
        for index, (estimate, lower, upper) in enumerate(curves.transpose(1, 2, 0)):
            style = {"color": f"C{index}", "label": None if classes is None else literal(classes[index])}
            if is_curve:
                ax.plot(values, estimate, **style)
                ax.fill_between(values, lower, upper, color=style["color"], alpha=0.2, linewidth=0)
            else:
                places = np.arange(len(values)) + 0.4 * ((index + 0.5) / curves.shape[1] - 0.5)
                ax.errorbar(places, estimate, [estimate - lower, upper - estimate], fmt="o", capsize=3, **style)
        if not is_curve:
            names = [literal(f"{value:g}" if isinstance(value, float) else value) for value in values.tolist()]
            crowded = len(names) * max(map(len, names)) > 36
            slant = {"rotation": 45 if len(names) < 15 else 90, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
            ax.set_xticks(range(len(names)), names, **(slant if crowded else {}))
            ax.set_xlim(-0.5, len(names) - 0.5)
        ax.set_xlabel(literal(name))
        ax.grid(axis="y", alpha=0.3)
    for ax in axes.flat[len(panels) :]:
        ax.remove()
    intervals = "" if level is None else f"\nwith {100 * level:g}% intervals"
    figure.supylabel(literal(label) + intervals, fontsize="medium", multialignment="center")
    if classes is not None:
        figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=min(6, len(classes)))
    return figure


def _binned(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, bins: int) -> tuple[np.ndarray, ...]:
    """The means of x and y, and y's standard error, in bins of x of equal weight. Equal x share a bin."""
    weights = np.ones(len(x)) if weights is None else weights
    edges = np.quantile(x, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    index = np.searchsorted(edges, x)
    total = np.bincount(index, weights)
    used, total = total > 0, np.where(total > 0, total, 1)
    mean_x, mean_y = (np.bincount(index, weights * values) / total for values in (x, y))
    error = np.sqrt(np.bincount(index, (weights * (y - mean_y[index])) ** 2)) / total
    return mean_x[used], mean_y[used], error[used]
