"""Bounds on coefficients: reading them, and the fit of the others once it is known which lie on theirs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxglm.errors import InputError
from jaxglm.estimation.aliasing import settle
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalty_factors import by_column
from jaxglm.estimation.setup import Setup
from jaxglm.inference.separation import limiting_signs
from jaxglm.inputs.problem import INTERCEPT
from jaxglm.objectives.objective import Objective


def checked_bounds(given: Any, setup: Setup) -> np.ndarray | None:
    """(lower, upper) × columns, from one pair or from a mapping of some terms to theirs. Intercepts have none."""
    if given is None:
        return None
    bounds, is_term = np.tile([[-np.inf], [np.inf]], len(setup.shift)), ~setup.intercepts
    if isinstance(given, Mapping):
        if INTERCEPT in given:
            raise InputError("The intercept takes no bounds. For that, pass intercept=False and a column of ones.")
        pairs = by_column(given, setup.problem.encoder, (None, None))
        bounds[:, setup.f.intercept :] = np.hstack([bounds[:, :0], *(_pair(pair, 1) for pair in pairs)])
        bounds[:, ~is_term] = [[-np.inf], [np.inf]]
    else:
        bounds[:, is_term] = _pair(given, int(is_term.sum()))
    if not (valid := (bounds[0] <= bounds[1]) & (bounds[0] < np.inf) & (bounds[1] > -np.inf)).all():
        first = int(np.argmin(valid))
        lower, upper = bounds[:, first]
        raise InputError(
            f"No value of {setup.problem.terms[first]!r} lies between its bounds, {lower:g} and {upper:g}."
        )
    return bounds if np.isfinite(bounds).any() else None


def _pair(given: Any, count: int) -> np.ndarray:
    try:
        lower, upper = (
            [none if v is None else v for v in np.ravel(end)]
            for end, none in zip(given, (-np.inf, np.inf), strict=True)
        )
        return np.array([np.broadcast_to(lower, count), np.broadcast_to(upper, count)], float)
    except (TypeError, ValueError):
        raise InputError(
            "bounds= takes (lower, upper), or a dict from some terms' names to such pairs. Each end is a number or "
            f"None, or else has one for each of the terms beside any intercept. It got {given!r:.200}."
        ) from None


def is_on_bound(bounds: np.ndarray, coef: np.ndarray) -> np.ndarray:
    return np.asarray(((bounds[0] == coef.T) | (bounds[1] == coef.T)).T)


def within_face(
    setup: Setup, bounds: np.ndarray, found: Optimum, fit: Callable[[Objective, np.ndarray, np.ndarray], Optimum]
) -> Optimum:
    """Fit again with the coefficients on a bound as an offset, for standard errors, aliasing and separation.

    `fit` takes the objective, its start and which parameters are held. If its answer leaves the bounds, the solution
    is not unique, and the one that was found stands.
    """
    w = found.params.reshape(setup.shape)
    held = is_on_bound(bounds, w)
    if found.aliased is not None:
        held[found.aliased] = True
    if held.all():
        return found._replace(factor=np.zeros((w.size, 1)))
    fixed = w * held
    optimum = fit(_plus_offset(found.f, fixed), (w - fixed).ravel(), held.ravel())
    optimum = optimum._replace(
        f=_plus_offset(optimum.f, -fixed),
        params=optimum.params + fixed.ravel(),
        steps=optimum.steps + found.steps,
        aliased=optimum.aliased if found.aliased is None else found.aliased,
    )
    limits = settle(setup, optimum, np.ones(len(w), bool))[0].params if found.aliased is None else optimum.params
    if (separation := optimum.separation) is not None:
        limits = limits + np.nan_to_num(limiting_signs(separation, separation.null), posinf=np.inf, neginf=-np.inf)
    limits = limits.reshape(setup.shape).T
    return optimum if ((bounds[0] <= limits) & (limits <= bounds[1]) | held.T).all() else found


def _plus_offset(f: Objective, w: np.ndarray) -> Objective:
    return replace(f, offset=f.map(Objective.predictor, w=w, width=w[0].size)) if w.any() else f
