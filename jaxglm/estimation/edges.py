"""Links under which a predictor can be impossible: a start within their domain, and an optimum on its edge."""

from contextlib import suppress
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array
from jaxglm.errors import ConvergenceError, InputError
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalised import optimum_at
from jaxglm.estimation.search import Search
from jaxglm.families.base import Family
from jaxglm.families.builtin import predictor_domain, reaches_edge
from jaxglm.inference.likelihood import NullModel
from jaxglm.objectives.objective import Objective

_PATIENCE = 40  # steps, after which a fit is taken to be stuck at the edge


def optimum_within_domain(
    f: Objective, search: Search, start: np.ndarray, free: np.ndarray, may_sample: bool
) -> Optimum:
    """`search.find`, for any link."""
    if predictor_domain(f.family) is None:
        return search.find(f, start, free, may_sample)
    has_edge = reaches_edge(f.family)
    brief = replace(search, max_steps=min(search.max_steps, _PATIENCE)) if has_edge else search
    with suppress(ConvergenceError):
        return brief.find(f, start, free, may_sample and not has_edge)
    mean = float(NullModel.of(f, search.shape).mean) or 1.0
    start = _valid_start(f, search, start, free, mean)
    if not has_edge:
        return search.find(f, start, free, may_sample=False)
    # A row that is fitted best at the edge does not resist a step across it, so Newton's method can jam there.
    # Moving such a response inwards adds a logarithmic barrier, and less and less of that leads to the optimum.
    for share in np.logspace(-1, -9, 9):
        inner = search.find(with_barrier(f, share * mean), start, free, may_sample=False)
        start = inner.params
    with suppress(ConvergenceError):
        return brief.find(f, start, free, may_sample=False)
    actual = optimum_at(replace(inner.f, y=f.y), start, inner.steps)
    return inner._replace(f=actual.f, loss=actual.loss, pearson=actual.pearson).without_errors(_account(f.family))


def with_barrier(f: Objective, height: float) -> Objective:
    return replace(f, y=f.map(_inwards, by=float(height)))


def _inwards(f: Objective, *, by: float) -> Array:
    return f.y + by * (f.y == 0) * (f.family.link == "identity") - by * (f.y == 1) * f.family.is_binomial


def _account(family: Family) -> str:
    edge = "mean of 0" if not family.is_binomial else "probability of " + ("1" if family.link == "log" else "0 or 1")
    other = "poisson" if family.link == "log" else "gaussian"
    robust = f", or family={other!r} with covariance='HC0', which has no such edge" if family.is_binomial else ""
    return (
        f"The optimum lies on the edge of the {family.link} link's domain: some rows have a fitted {edge}. The "
        "coefficients are the best that keep every row within it, but standard errors and Wald tests do not hold "
        f"at a boundary. For intervals use `bootstrap`{robust}."
    )


def _valid_start(f: Objective, search: Search, start: np.ndarray, free: np.ndarray, mean: float) -> np.ndarray:
    """The start, moved if need be by least squares on how far the predictors lie outside ever more of the domain."""
    assert f.family.predictor is not None
    domain, typical = np.array(predictor_domain(f.family)), f.family.predictor(mean)
    plain = Search(search.shape, search.shift, needs_information=False, max_steps=200)
    for margin in (0.3, 1e-2, 1e-4, 1e-6, None):
        if not f.reduce(_count_outside, w=start, domain=domain):
            return start
        if margin is not None:
            bounds = np.append(typical + (1 - margin) * (domain - typical), [typical, margin**2])
            outside = Family(_outside, name="outside", link="identity", parameter=bounds)
            start = plain.find(replace(f, family=outside, l2=0.0), start, free, may_sample=False).params
    raise InputError(
        f"No coefficients give every row a possible mean with the {f.family.link} link. Add an intercept, check "
        "any offset, or use the default link."
    )


def _count_outside(f: Objective, *, w: Array, domain: Array) -> Array:
    eta = f.predictor(w)
    inside = (eta > domain[0]) & (eta < domain[1])
    return (~inside if f.weights is None else ~inside & (f.weights > 0)).sum()


def _outside(eta: Array, _: Array, bounds: Array) -> Array:
    low, high, typical, pull = bounds
    return jnp.where(eta < low, low - eta, jnp.where(eta > high, eta - high, 0)) ** 2 + pull * (eta - typical) ** 2
