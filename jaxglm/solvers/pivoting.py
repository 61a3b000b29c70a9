"""Minimise a quadratic plus a lasso by guessing the signs of the solution: block principal pivoting.

A guess costs one solve, and its errors make the next. From a nearby solution that takes a round or two,
each far cheaper than one of `penalised_step`. Nothing makes it descend, so it gives up early, and that takes over.
"""

import numpy as np

from jaxglm.solvers.updated_cholesky import UpdatedCholesky

_MOST_GUESSES = 10
_SLACK = 1 + 1e-10  # rounding must free no parameter
_ENTRIES_AT_ONCE = 800  # so many take little longer than one


def pivoted(
    hessian: UpdatedCholesky, gradient: np.ndarray, w: np.ndarray, lassos: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The minimisers of an expansion around w plus each row of `lassos`, for as long as they share their signs.

    There are none if it gives up. `signs` is a guess at the first one's, and a guess at the next one's is returned.
    """
    is_spared = lassos[0] == 0
    for _ in range(_MOST_GUESSES):
        is_free = np.logical_or(signs, is_spared)
        base, pulls = w * is_free, lassos * signs
        slope = gradient + hessian.times(base - w) if (base != w).any() else gradient
        moves = hessian.solve(is_free, slope + pulls)
        if not hessian.is_accurate:
            break
        points, slopes = base - moves, slope - hessian.times(moves)
        is_wrong = np.where(is_free, points * pulls < 0, abs(slopes) > _SLACK * lassos)
        first = int(is_wrong.argmax()) // len(w)
        if not is_wrong[first].any():
            return points, signs
        signs = np.where(is_wrong[first], np.where(is_free, 0, -np.sign(slopes[first])), signs)
        if first:
            return points[:first], signs
    return lassos[:0], signs


def pivoted_path(
    hessian: np.ndarray, gradient: np.ndarray, w: np.ndarray, lassos: np.ndarray, ridges: np.ndarray
) -> np.ndarray:
    """The minimisers for each row of `lassos` and `ridges` in turn, until it gives up."""
    path, signs, done, has_ridge = np.empty(lassos.shape), np.sign(w), 0, ridges.any()
    at_once = 1 if has_ridge else 1 + _ENTRIES_AT_ONCE // len(w)  # each ridge makes a Hessian of its own
    while done < len(lassos):
        if not done or has_ridge:
            factor = UpdatedCholesky(hessian, 1.0, ridges[done], damping=0)  # no later step would undo its bias
        last = path[done - 1] if done else w
        slope = gradient + hessian @ (last - w) + ridges[done] * last
        points, signs = pivoted(factor, slope, last, lassos[done : done + at_once], signs)
        if not len(points):
            break
        path[done : done + len(points)] = points
        done += len(points)
    return path[:done]
