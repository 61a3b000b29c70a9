"""The transforms that learn from the fitted rows: formulaic's, and R's `ns` and `cut`, which it lacks."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_transform

from jaxglm.arrays import even_slices

State = dict[str, Any]
_PIECE = 2**16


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


def learn_state(transform: Callable[..., Any], state: State, /, *arguments: Any, **options: Any) -> None:
    """Leave in `state` what `transform(*arguments, **options)` would, without forming a basis for every row."""
    if transform is TRANSFORMS["poly"]:
        _polynomial(state, *arguments, **options)
    elif transform in (ns, *(TRANSFORMS[name] for name in ("bs", "cr", "cs", "cc"))):
        _spline(transform, state, *arguments, **options)
    else:
        transform(*arguments, **options, _state=state)


class _Learnt(Exception):
    pass


class _UntilKnots(dict[str, Any]):
    """Splines store their knots last, just before they form the basis."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "knots":
            raise _Learnt


def _spline(transform: Callable[..., Any], state: State, x: Any, df: Any = None, *rest: Any, **options: Any) -> None:
    centred = isinstance(options.get("constraints"), str) and options["constraints"] == "center"
    if centred:  # the constraint takes one column from a basis that has one more
        df, options = df and df + 1, options | {"constraints": None}
    x, learnt = np.asarray(x), _UntilKnots()
    with suppress(_Learnt):
        transform(x, df, *rest, **options, _state=learnt)
    state.update(learnt)
    if centred:
        if options.get("extrapolation") == "zero":  # formulaic zeroes those rows only after it has centred
            options["extrapolation"] = "extend"
        bases = (transform(x[rows], df, *rest, **options, _state=state) for rows in even_slices(len(x), _PIECE))
        state["constraints"] = sum(np.array([[part.sum() for part in basis.values()]]) for basis in bases) / len(x)


def _polynomial(state: State, x: Any, degree: int = 1, raw: bool = False) -> None:
    """The coefficients of the three-term recurrence of the polynomials that are orthogonal over x."""
    if raw:
        return
    x = np.asarray(x, np.float64)
    alpha: list[float] = []
    norms: list[float] = []

    def moments(piece: np.ndarray) -> np.ndarray:
        piece = piece[~np.isnan(piece)]
        before, current = np.zeros(len(piece)), np.ones(len(piece))
        for k in range(len(alpha)):
            before, current = current, (piece - alpha[k]) * current - norms[k] / norms[k - 1] * before
        return np.array([current @ current, (piece * current) @ current])

    for _ in range(degree + 1):
        norm, moment = np.sum([moments(x[rows]) for rows in even_slices(len(x), _PIECE)], axis=0)
        alpha.append(moment / norm)
        norms.append(norm)
    state.update(alpha=tuple(alpha[:degree]), norms2=tuple(norms))
