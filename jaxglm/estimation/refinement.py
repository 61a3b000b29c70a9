"""The last digits of a least-squares fit."""

from dataclasses import replace

import numpy as np

from jaxglm.design.views import WithIntercept
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.solvers.refinement import refine

# Exact residuals take some thirty copies of X, so a larger one is refined in plain float64.
_MOST_EXACT_ENTRIES = 2**18


def refined_fit(setup: Setup, optimum: Optimum) -> tuple[np.ndarray, float]:
    """The user's coefficients and the summed loss.

    One pass over the data settles both, unless columns are nearly dependent or the fit is nearly exact.
    """
    f, factor = optimum.f, optimum.factor
    coef = setup.to_user(optimum.params)
    if factor is None:
        return coef, optimum.loss
    response = f.y if f.weights is None else f.y * f.weights
    if optimum.inflation < 1e3 and 2 * optimum.loss > 1e-4 * (response @ f.y) and not setup.shift.any():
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
    x = np.asarray(design.map(lambda block: block.to_array()))
    y = f.y if f.offset is None else f.y - f.offset
    factor = setup.to_user(factor)
    for _ in range(4):
        before, (coef, residuals) = coef, refine(x, y, f.weights, ridge, coef, factor)
        if (abs(coef - before) <= 1e-11 * abs(coef)).all():
            break
    return coef, float(residuals @ (residuals if f.weights is None else f.weights * residuals)) / 2
