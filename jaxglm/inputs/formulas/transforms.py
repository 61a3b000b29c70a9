"""R's `ns` and `cut`, which formulaic lacks. Each keeps in `_state` what it learns from the fitted rows."""

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from formulaic.utils.stateful_transforms import stateful_transform


@stateful_transform
def ns(
    x: Any,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    _state: Any = None,
) -> dict[int, np.ndarray]:
    """A cubic spline that is straight beyond its bounds: the B-splines' combinations without curvature there."""
    from scipy.interpolate import BSpline

    x = np.asarray(x, np.float64)
    if "knots" not in _state:
        low = np.nanmin(x) if lower_bound is None else lower_bound
        high = np.nanmax(x) if upper_bound is None else upper_bound
        if df is not None and (knots is not None or not isinstance(df, Integral) or df <= include_intercept):
            raise ValueError("give either df, as a positive whole number, or knots")
        given = [] if knots is None else knots
        inner = _quantiles(x, df - 1 - include_intercept, low, high) if df else np.sort(np.ravel(given))
        if not (low < high and ((low < inner) & (inner < high)).all()):
            raise ValueError(f"its knots must lie strictly between {low:g} and {high:g}, so use fewer or others")
        _state["knots"] = np.concatenate([[low] * 4, inner, [high] * 4], dtype=np.float64)
    t = _state["knots"]
    chosen = np.eye(len(t) - 4)[:, 0 if include_intercept else 1 :]
    curvatures = BSpline(t, chosen, 3)(t[[0, -1]], 2) + 0.0  # the sign of a zero would choose another basis
    spline = BSpline(t, chosen @ np.linalg.qr(curvatures.T, "complete").Q[:, 2:], 3)
    within = np.clip(x, t[0], t[-1])
    basis, beyond = spline(within), np.flatnonzero(x != within)
    basis[beyond] += spline(within[beyond], 1) * (x - within)[beyond, None]
    return dict(enumerate(basis.T, 1))


def _quantiles(x: np.ndarray, count: int, low: float, high: float) -> np.ndarray:
    """Those that fall on a bound, as many equal values make them, move an eighth of the way to the next."""
    knots = np.quantile(x[(low <= x) & (x <= high)], np.linspace(0, 1, count + 2)[1:-1])
    for bound in (low, high):
        if len(others := knots[knots != bound]):
            knots[knots == bound] += (others[abs(others - bound).argmin()] - bound) / 8
    return knots


@stateful_transform
def cut(
    x: Any,
    breaks: int | Sequence[float],
    labels: Sequence[str] | None = None,
    right: bool = True,
    include_lowest: bool = False,
    _state: Any = None,
) -> pd.Categorical:
    """The interval that each value is in, or none. A number of `breaks` makes that many of equal length."""
    x, digits = np.asarray(x, np.float64), 12
    if isinstance(breaks, int | np.integer):
        if breaks < 2:
            raise ValueError("it needs two or more intervals")
        if "breaks" not in _state:
            low, high = np.nanmin(x), np.nanmax(x)
            margin = (high - low) / 1000
            _state["breaks"] = np.r_[low - margin, np.linspace(low, high, breaks + 1)[1:-1], high + margin]
        breaks, digits = _state["breaks"], 3
    edges = np.sort(np.asarray(breaks, np.float64))
    if len(edges) < 2 or not (np.diff(edges) > 0).all() or (labels is not None and len(labels) != len(edges) - 1):
        raise ValueError("it needs two or more different breaks, and one label fewer if it has labels")
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    closed = 0 if right else len(edges) - 2  # the interval that `include_lowest` closes at both ends
    if include_lowest:
        codes[x == edges[0 if right else -1]] = closed
    if labels is None:
        spellings = ([f"{edge:.{d}g}".replace("inf", "Inf") for edge in edges] for d in range(digits, 18))
        pairs = itertools.pairwise(next(texts for texts in spellings if len(set(texts)) == len(texts)))
        ends = ["[]" if include_lowest and i == closed else "(]" if right else "[)" for i in range(len(edges) - 1)]
        labels = [f"{end[0]}{a},{b}{end[1]}" for end, (a, b) in zip(ends, pairs, strict=True)]
    return pd.Categorical.from_codes(np.where(codes < len(labels), codes, -1), labels)
