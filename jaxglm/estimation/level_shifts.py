"""One choice among the lasso solutions that differ only in how a factor and the intercept share a constant."""

from typing import Any

import numpy as np

from jaxglm.estimation.estimate import Options
from jaxglm.estimation.penalty_factors import shares_of
from jaxglm.estimation.setup import Setup


def settle_levels(coef: np.ndarray, setup: Setup, options: Options) -> None:
    """A factor's median level is at 0. Where two are in the middle, make it the commoner, whatever their names."""
    encoder: Any = setup.problem.encoder
    is_plain = options.bounds is None and options.groups is None
    if options.l2 or not is_plain or not (options.l1 and setup.f.intercept and hasattr(encoder, "owners")):
        return
    by_term = np.moveaxis(coef, -len(setup.shape), -1)  # a view, with any penalties, draws and classes first
    shares = None
    for owner, ((index, reduced), *others) in zip(encoder.owners, encoder.products, strict=True):
        if others or reduced or (levels := encoder.variables[index].levels) is None:
            continue
        shares = shares_of(setup, options.penalty_factors, options.standardize).l1[1:] if shares is None else shares
        own, costs = by_term[..., 1:][..., encoder.term_columns[owner]], shares[encoder.term_columns[owner]]
        if not costs.any():
            continue
        order = own.argsort(axis=-1)
        below = costs[order].cumsum(axis=-1) - costs.sum() / 2
        low, high = (
            np.take_along_axis(order, (below > e).argmax(-1)[..., None], -1)
            for e in np.array([-1e-9, 1e-9]) * costs.sum()
        )
        shift = np.take_along_axis(own, np.where(levels.sizes[high] > levels.sizes[low], high, low), -1)
        own -= shift
        by_term[..., :1] += shift
