"""Minimise a quadratic plus an L1 penalty, by guessing the signs and solving for the rest.

Unlike coordinate descent, this takes no longer when columns are correlated, and its work is in LAPACK.
"""

from typing import Protocol

import numpy as np

_FEWEST_ENTERING = 16


class Quadratic(Protocol):
    """A positive semidefinite matrix H."""

    diagonal: np.ndarray
    is_exact: bool  # whether `solve` is

    def times(self, v: np.ndarray) -> np.ndarray:
        """Hv"""

    def solve(self, active: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The x that is zero outside the mask `active`, with Hx = right inside it."""


def lasso_step(
    hessian: Quadratic, gradient: np.ndarray, w: np.ndarray, l1: np.ndarray, guess: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """The d that minimises gradient·d + ½ dᵀHd + Σ l1·|w + d|, and whether it was reached.

    Every move lowers that function, starting from `guess` or else from zero. Where w + d should be zero, it is
    exactly so.
    """
    step, slope = (np.zeros(len(w)), gradient) if guess is None else (guess, gradient + hessian.times(guess))
    unpenalised = l1 == 0
    # Most zeros that want to enter no longer do once the others have moved, so those move first if that is cheap.
    signs = np.sign(w + step) if hessian.is_exact else _with_entering(np.sign(w + step), slope, l1, False)
    # An inexact solve is dear, and the next Newton step carries on from wherever this one ends.
    for _ in range(100 + 4 * len(w) if hessian.is_exact else 6):
        z, pull = w + step, slope + l1 * signs
        move = hessian.solve((signs != 0) | unpenalised, -pull)
        crossing = (signs * (z + move) < 0) & ~unpenalised
        if not crossing.any():
            step = step + move
            if not hessian.is_exact:
                return step, True
            slope = slope + hessian.times(move)
            held = np.sign(w + step)
            signs = _with_entering(held, slope, l1, True)
            if (signs == held).all():
                return step, True
        elif found := _projected(hessian, pull, z, move, crossing):
            move, change = found
            step, slope = np.where(z + move == 0, -w, step + move), slope + change
            signs = np.sign(w + step)
        else:
            signs = np.where(crossing & (z == 0), 0, signs)
    return step, False


def _with_entering(signs: np.ndarray, slope: np.ndarray, l1: np.ndarray, limited: bool) -> np.ndarray:
    """Give a sign to the zeros whose slope beats their penalty by more than rounding."""
    entering = np.flatnonzero((abs(slope) > l1 * (1 + 1e-11)) & (signs == 0) & (l1 > 0))
    if not len(entering):
        return signs
    if limited:  # correlated columns all want to enter, and most would have to leave again
        most = max(_FEWEST_ENTERING, np.count_nonzero(signs) // 2)
        entering = entering[np.argsort(l1[entering] / abs(slope[entering]))[:most]]
    signs = signs.copy()
    signs[entering] = -np.sign(slope[entering])
    return signs


def _projected(
    hessian: Quadratic, pull: np.ndarray, z: np.ndarray, move: np.ndarray, crossing: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """As much of the move as pays when no coordinate may cross zero, and H times it.

    None means that coordinates which have just entered want the other sign, and must leave first.
    """
    reach = np.full(len(z), np.inf)
    reach[crossing] = -z[crossing] / move[crossing]
    lengths = np.append(np.sort(reach[crossing]), 1.0)
    index = len(lengths) - 1
    while lengths[index] > 0:
        shortened = np.where(reach <= lengths[index], -z, lengths[index] * move)
        change = hessian.times(shortened)
        if index == 0 or shortened @ (pull + change / 2) < 0:
            return shortened, change
        if lengths[0] == 0 and hessian.is_exact:
            break
        index //= 2
    return None
