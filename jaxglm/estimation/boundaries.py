"""Losses of several predictors are seldom convex: a good start, and an optimum that lies at infinity or nowhere."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import dot, gram
from jaxglm.errors import SeparationError, listing
from jaxglm.estimation.optimum import Optimum, Search, Unconverged
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.inference.rank import null_vectors
from jaxglm.inference.separation import Cells
from jaxglm.objectives.layout import with_offset
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.iteration import run
from jaxglm.solvers.quasi_newton import QuasiNewton, sample_of

_FAR = 40.0  # a move that takes an exponent to its limit
_FADED = 1e-6  # the change of a row's loss, in nats, that such a move may make


def staged_start(f: Objective, start: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A rough fit of each predictor in turn, with the others held: by itself, each is usually convex."""
    f = sample_of(f) or f
    for block in np.unique(owners := f.design.owners):  # type: ignore[attr-defined]
        provider = QuasiNewton(f, start.shape, free & (owners == block), False, tolerance=1e-3)
        start = run(provider, provider(start, None), max_steps=60).at.params
    return start


def optimum_or_limit(
    setup: Setup, f: Objective, search: Search, start: np.ndarray, free: np.ndarray, may_sample: bool
) -> Optimum:
    """`search.find`. Terms that go to infinity are reported as separated, and the others get their limits.

    No linear program can show that beforehand, since some rows' losses may rise on the way. So the solver runs until
    the loss stops falling, and the test is then whether going on for ever would change any row's.
    """
    failure = None
    try:
        optimum = search.find(f, start, free, may_sample)
    except Unconverged as error:
        optimum, failure = error.reached, error
    sides, collapsed = f.map(_examined, w=optimum.params, rounding=1e-13 if failure is None else 1e-7)
    if collapsed.any():
        raise _without_spread(setup, collapsed, optimum.free)
    separation = None
    if sides.any():
        cells, spared = Cells(replace(f, y=sides, l2=0.0), search.shape), optimum.free & search.spared(f)
        separation = cells.find(cells.open, spared)
    if separation is None:
        if failure:
            raise failure
        return optimum
    # What has gone to infinity stays as far out as it is, in an offset, while the other terms settle.
    gone = spared & ~separation.free
    held, free = separation.null @ optimum.params[gone], optimum.free & ~gone
    limit = replace(f, offset=with_offset(f.design, f.design.map(dot, w=held), f.offset))
    settled = search.find(limit, (optimum.params - held) * free, free, may_sample=False)
    return settled._replace(steps=optimum.steps + settled.steps, aliased=optimum.aliased, separation=separation)


def _examined(f: Objective, *, w: Array, rounding: Array) -> tuple[Array, Array]:
    """For each row and predictor, the side on which it has reached its limit, or 0; and the rows without spread.

    Such a row's loss curves so sharply that it feels the rounding of its first predictor.
    """
    eta = f.predictor(w)
    sides, curvature = rows.over_rows(_limits, f.family, eta, f.y, f.weights)
    size = abs(eta[:, 0]) + abs(eta[:, 0]).sum() / max(1, len(eta))
    return sides, curvature * (rounding * size) ** 2 > 0.1


def _limits(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    def loss_at(values: Array) -> Array:
        """With each predictor in turn at its value."""
        return jax.vmap(partial(family.row_loss, y=y))(jnp.where(jnp.eye(len(eta), dtype=bool), values, eta))

    here = family.row_loss(eta, y)
    below, above = (abs(loss_at(side * (abs(eta) + _FAR)) - here) < _FADED for side in (-1, 1))
    # A predictor can also cease to matter because another has gone. It then goes the way that it was pulled.
    pulled = jnp.where(jax.grad(family.row_loss)(eta, y) > 0, -1, 1)
    idle = abs(loss_at(0 * eta) - here) < _FADED
    side = jnp.where(idle, pulled, jnp.where(above & (eta > 0), 1, jnp.where(below & (eta < 0), -1, 0)))
    return rows.weighted(jnp.sign(weight), side * (below | above) * 1.0, jax.hessian(family.row_loss)(eta, y)[0, 0])


def _without_spread(setup: Setup, collapsed: Array, free: np.ndarray) -> SeparationError:
    f, found = setup.f, np.flatnonzero(np.asarray(collapsed))
    others = f.design.reduce(gram, ~collapsed * (1.0 if f.weights is None else f.weights))
    null = null_vectors(others, free & (f.design.owners > 0))[1]  # type: ignore[attr-defined]
    terms = np.array(setup.problem.terms)[(abs(null) > 1e-6).any(axis=1)].tolist()
    return SeparationError(
        f"The model fits {len(found):,} of the rows exactly, the first at {setup.problem.places.of(found[0])}, and "
        f"{listing(terms) if terms else 'it'} can shrink their spread to 0. The likelihood then grows without limit, "
        "so no estimate exists. Merge any level whose responses are all the same, or give the spread fewer terms."
    )
