"""The last digits of a least-squares fit."""

from dataclasses import replace

import numpy as np

from jaxglm.arrays import Array, matmul, times_weights
from jaxglm.design.base import as_array
from jaxglm.design.vectors import summarised
from jaxglm.design.views import WithIntercept
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.solvers.refinement import exact_descent

# Exact residuals take some thirty copies of X, so a larger one is refined in plain float64.
_MOST_EXACT_ENTRIES = 2**18


def refined_fit(setup: Setup, optimum: Optimum) -> tuple[np.ndarray, float]:
    """The user's coefficients and the summed loss.

    One pass over the data settles both, unless columns are nearly dependent, the fit is nearly exact, or undoing the
    shift costs the intercept its digits.
    """
    f, factor = optimum.f, optimum.factor
    coef = setup.to_user(optimum.params)
    if factor is None:
        return coef, optimum.loss
    intercept_cancels = abs(setup.shift) @ abs(optimum.params) > 1e3 * abs(coef[0])
    if optimum.inflation < 1e3 and 2 * optimum.loss > 1e-4 * setup.null.squares and not intercept_cancels:
        return coef, optimum.loss

    ridge = f.ridge(coef)
    if np.prod(f.design.shape) > _MOST_EXACT_ENTRIES:
        params = optimum.params
        for _ in range(2):
            loss, gradient, _, _ = replace(f, l2=0.0).derivatives(params, None)
            step = (gradient + ridge * params) @ factor
            params = params - factor @ step
            if step @ step <= 1e-14 * loss:
                break
        return setup.to_user(params), float(loss)

    design = WithIntercept(setup.problem.design) if f.intercept else setup.problem.design
    x, factor = design.map(as_array), setup.to_user(factor)
    for _ in range(4):
        before, (coef, loss) = coef, summarised(_refined, x, f.y, f.weights, f.offset, ridge, coef, factor)
        if (abs(coef - before) <= 1e-11 * abs(coef)).all():
            break
    return coef, float(loss)


def _refined(
    x: Array, y: Array, weights: Array, offset: Array, ridge: Array, w: Array, factor: Array
) -> tuple[Array, Array]:
    """One step towards the minimum, where factor·factorᵀ ≈ H⁻¹, and the summed loss before it."""
    y = y if offset is None else y - offset
    high, low, residuals = (part[:, 0] for part in exact_descent(x, y[:, None], weights, w[:, None]))
    better = w + matmul(factor, matmul(high - ridge * w + low, factor))
    return better, residuals @ times_weights(residuals, weights) / 2
