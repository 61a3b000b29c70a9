"""What a spline or a polynomial learns from a long column, without forming its basis for all of the rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxglm.arrays import even_slices
from jaxglm.inputs.formulas.transforms import ns

State = dict[str, Any]
_PIECE = 2**16


def learn_state(transform: Callable[..., Any], state: State, /, *arguments: Any, **options: Any) -> None:
    """Leave in `state` what `transform(*arguments, **options)` would."""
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
