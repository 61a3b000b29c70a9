"""The stopping rule: an iteration ends once the decrease that it still promises is too small to matter."""

from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array

EPS = float(np.finfo(np.float64).eps)


class Stopping(NamedTuple):
    """What a provider says about its decrement. The numbers are in the units of the value."""

    tolerance: Array  # a decrement this small is convergence
    acceptable: Array  # and so is one this small, once it has stopped shrinking
    noise: Array  # a change of value this small may be rounding
    may_stop: Array = True  # False while the decrement may understate what is left
    is_solved: Array = False  # the provider knows by other means that its direction ends at the optimum
    has_value: Array = True  # False if only the slope can judge a step

    def is_met(self, decrement: Array, stalled: Array = False) -> Array:
        small = (decrement <= self.tolerance) | (stalled & (decrement <= self.acceptable))
        return self.is_solved | (self.may_stop & small)


def stopping_rule(accuracy: Array, spread: Array, size: Array, extent: Array, *, is_exact: bool = True) -> Stopping:
    """Stop when the squared error of the predictors is `accuracy` times that of the residuals, or is rounding.

    `spread` is the decrement of a step that moves every predictor by one typical residual, `size` that of the terms
    that were summed for the value, and `extent` is Σ|Hᵢᵢ|wᵢ². Only a Hessian that `is_exact` shows that rounding is
    what keeps a decrement from shrinking.
    """
    rounding = (8 * EPS) ** 2 * extent
    tolerance = accuracy * spread + rounding
    acceptable = 1e-13 * spread + 1e4 * rounding if is_exact else tolerance
    return Stopping(tolerance, acceptable, 1e-9 * size + abs(rounding * size) ** 0.5)
