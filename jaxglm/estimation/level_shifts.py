"""One choice among penalised solutions that differ only by a constant, which levels or classes can pass around."""

import numpy as np

from jaxglm.estimation.estimate import Options
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup


def settle_levels(coef: np.ndarray, setup: Setup, options: Options) -> None:
    """Change `coef` in place. It may have penalties or draws along a first axis."""
    is_plain = options.bounds is None and options.groups is None
    if options.l1 and not options.l2 and is_plain and setup.f.intercept:
        _zero_median_levels(coef, setup, options)
    if len(setup.shape) > 1 and options.penalised:  # nothing else fixes the level of a multinomial's unpenalised rows
        spared = options.spared_columns(setup)
        coef[..., spared, :] -= coef[..., spared, :].mean(axis=-1, keepdims=True)


def _zero_median_levels(coef: np.ndarray, setup: Setup, options: Options) -> None:
    """A factor's median level is at 0. Where two are in the middle, make it the commoner, whatever their names."""
    if not (factors := [factor for factor in setup.problem.encoder.factors if not factor.reduced]):
        return
    by_term = np.moveaxis(coef, -len(setup.shape), -1)  # a view, with any penalties, draws and classes first
    shares = shares_of(setup, options.penalty_factors, options.standardize).l1[1:]
    for _, levels, _, columns in factors:
        own, costs = by_term[..., 1:][..., columns], shares[columns]
        if levels.sizes is None or not costs.any():
            continue
        order = own.argsort(axis=-1)
        below, tie = costs[order].cumsum(axis=-1) - costs.sum() / 2, 1e-9 * costs.sum()
        low, high = (np.take_along_axis(order, (below > edge).argmax(-1)[..., None], -1) for edge in (-tie, tie))
        shift = np.take_along_axis(own, np.where(levels.sizes[high] > levels.sizes[low], high, low), -1)
        own -= shift
        by_term[..., :1] += shift
