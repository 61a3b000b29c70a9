"""Where a classifier of two columns changes its mind."""

from typing import Any

import numpy as np

from jaxglm.errors import InputError
from jaxglm.plots.axes import Axes, axis, literal

_MARKERS = "o^sDvP<X>*"
_MOST_POINTS = 5000


def decision_boundary(
    model: Any, X: Any, y: Any = None, *, truth: Any = None, resolution: int = 200, ax: Axes | None = None
) -> Axes:
    """Shade the plane by the most probable class, deeper where it is more probable, and draw the rows on top.

    `model` is anything with `classes` and `predict_proba`. X is an (n, 2) array or a frame of the two predictors.
    `truth` is a second classifier, such as a `jaxglm.bayes` distribution, whose boundary is dashed.

    >>> import jaxglm
    >>> from matplotlib.figure import Figure
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["even", "odd", "odd", "even"]
    >>> ax = decision_boundary(jaxglm.nearest_neighbors(X, y, k=1), X, y, ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['even', 'odd', 'boundary']
    """
    import narwhals as nw
    from matplotlib import colormaps

    if getattr(model, "classes", None) is None:
        raise InputError("The model has no classes, so it has no decision boundary. Fit a classifier.")
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    is_frame = isinstance(frame, nw.DataFrame)
    points = _two_columns(frame.to_numpy() if is_frame else X)
    labels = None if y is None else np.asarray(y).ravel()
    if labels is not None and len(labels) != len(points):
        raise InputError(f"y has {len(labels):,} values, but X has {len(points):,} rows. Give one for each row.")
    names = frame.columns if is_frame else ["x0", "x1"]
    across, up = (_ticks(column, resolution) for column in points.T)
    grid = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    if is_frame:
        grid = nw.from_dict(dict(zip(names, grid.T, strict=True)), backend=frame.implementation).to_native()

    def surface(classifier: Any) -> np.ndarray:
        return np.asarray(classifier.predict_proba(grid)).reshape(resolution, resolution, -1)

    probabilities, count = surface(model), len(model.classes)
    palette = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    shading = palette[probabilities.argmax(axis=-1)]
    shading[..., 3] = 0.06 + 0.3 * (probabilities.max(axis=-1) * count - 1) / (count - 1)
    ax = axis(ax)
    ax.imshow(shading, origin="lower", extent=(across[0], across[-1], up[0], up[-1]), aspect="auto")
    shown = slice(None, None, -(-len(points) // _MOST_POINTS))
    for index, label in enumerate(model.classes):
        # A set, because pandas' missing value refuses to be compared.
        rows = points[:0] if labels is None else points[shown][[each in {label} for each in labels[shown]]]
        marker = _MARKERS[index % len(_MARKERS)]
        ax.scatter(*rows.T, s=16, color=palette[index], marker=marker, ec="white", lw=0.4, label=literal(label))
    _outline(ax, across, up, probabilities, "solid", "boundary")
    if truth is not None:
        _outline(ax, across, up, surface(truth), "dashed", "true boundary")
    ax.set(xlabel=literal(names[0]), ylabel=literal(names[1]))
    ax.legend(loc="upper right", fontsize="small", framealpha=0.9)
    return ax


def _two_columns(X: Any) -> np.ndarray:
    remedy = "Pass just the two numeric predictors that the model was fitted on."
    try:
        points = np.asarray(X.toarray() if hasattr(X, "toarray") and X.shape[1:] == (2,) else X, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"X is not a table of numbers. {remedy}") from None
    if points.shape[1:] != (2,) or not np.isfinite(points).all(axis=1).any():
        raise InputError(
            f"A boundary is drawn over complete rows of two columns, but X has shape {points.shape}. {remedy}"
        )
    return points


def _ticks(column: np.ndarray, resolution: int) -> np.ndarray:
    finite = column[np.isfinite(column)]
    margin = 0.08 * np.ptp(finite) or 1
    return np.linspace(finite.min() - margin, finite.max() + margin, resolution)


def _outline(ax: Axes, across: np.ndarray, up: np.ndarray, probabilities: np.ndarray, style: str, label: str) -> None:
    """Trace where each class's lead over the best of the others is zero."""
    logs = np.log(probabilities + 1e-300)  # smooth where the probabilities jump from 0 to 1 within one cell
    for index in range(1, logs.shape[-1]):
        lead = logs[..., index] - np.delete(logs, index, axis=-1).max(axis=-1)
        if np.nanmin(lead) < 0 < np.nanmax(lead):
            ax.contour(across, up, lead, levels=[0], colors="black", linewidths=1.1, linestyles=style)
    ax.plot([], [], color="black", linewidth=1.1, linestyle=style, label=label)
