"""Minimise a quadratic plus a lasso by guessing the signs of the solution: block principal pivoting.

A guess costs one small Cholesky factor, and its errors make the next. From a nearby solution that takes a round or two,
each far cheaper than one of `penalised_step`. Nothing makes it descend, so it gives up early, and that takes over.
"""

import numpy as np

from jaxglm.linalg import cholesky, cholesky_solve

LARGEST_FACE = 128  # beyond it, updating a factor beats making a new one
_MOST_GUESSES = 6
_LEAST_PIVOT = 1e-6  # of the diagonal; below it, a Gram matrix has lost too many digits
_SLACK = 1 + 1e-10  # rounding must free no parameter
_AT_ONCE = 16


def pivoted(
    hessian: np.ndarray, gradient: np.ndarray, w: np.ndarray, lassos: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The minimisers of an expansion around w plus each row of `lassos`, for as long as they share their signs.

    There are none if it gives up. `signs` is a guess at the first one's, and a guess at the next one's is returned.
    """
    is_spared = lassos[0] == 0
    for _ in range(_MOST_GUESSES):
        is_free = np.logical_or(signs, is_spared)
        (free,) = is_free.nonzero()
        if len(free) > LARGEST_FACE:
            break
        rows = hessian.take(free, axis=0)
        face = rows.take(free, axis=1)
        factor = cholesky(face)
        if not (factor.diagonal() ** 2 > _LEAST_PIVOT * face.diagonal()).all():
            break
        base, pulls = w * is_free, lassos * signs
        slope = gradient + hessian @ (base - w)
        moves = np.zeros(lassos.shape)
        moves[:, free] = cholesky_solve(factor, (slope + pulls)[:, free].T).T
        points, slopes = base - moves, slope - moves[:, free] @ rows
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
    while done < len(lassos):
        if has_ridge:  # each has a Hessian of its own
            ridge = ridges[done]
            points, signs = pivoted(hessian + np.diag(ridge), gradient + ridge * w, w, lassos[done : done + 1], signs)
        else:
            points, signs = pivoted(hessian, gradient, w, lassos[done : done + _AT_ONCE], signs)
        if not len(points):
            break
        path[done : done + len(points)] = points
        done += len(points)
    return path[:done]
