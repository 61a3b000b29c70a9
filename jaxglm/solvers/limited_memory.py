"""Ridge fits of many classes, by L-BFGS. A step is two products with X, and holds a block of rows × classes.

The classes share one approximate Hessian, which each scales by its own curvature and centres on its own rows. That
removes the columns' units and correlations and the classes' imbalance, and leaves the secants little to learn.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective, total_weight
from jaxglm.solvers.iteration import Probe, State, run
from jaxglm.solvers.preconditioners import Standardised, Whitened
from jaxglm.solvers.secants import Secants, secant_solve, with_secant
from jaxglm.solvers.stopping import stopping_rule

_ACCURACY = 1e-15
_ROUGH_ACCURACY = 1e-9  # as far as products in float32 can lead
_MANY_CLASSES = 16  # beyond this the products, and not the reading of X, take the time
_MOST_SECANTS, _FEWEST_SECANTS, _SECANT_ENTRIES = 30, 8, 2**23
_WIDEST_WHITENED = 3000


def limited_memory(
    f: Objective, start: np.ndarray, ridge: np.ndarray, max_steps: int, advance: Callable[[float], None]
) -> State:
    """Minimise a summed objective plus a ridge that is the same for every class, with an entry for each column."""
    shape = start.shape
    (n, p), k, weight = f.design.shape, shape[1], total_weight(f)
    whitens = p <= _WIDEST_WHITENED and p**2 < 12 * n * k and f.design.gram_cost < 30 * k  # else it costs more passes
    approximation = (Whitened if whitens else Standardised).of(f, f.weights, ridge)
    memory = int(np.clip(_SECANT_ENTRIES // (p * k), _FEWEST_SECANTS, _MOST_SECANTS))
    centres = _class_centres(f, start)

    def precondition(right: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        right = right.reshape(shape)
        move = approximation.solve(right - centres * right[0], curvatures)
        move[0] -= (centres * move).sum(axis=0)
        # Only the penalty resists a shift of all classes, and the optimum has none.
        return np.ravel(move - move.mean(axis=1, keepdims=True))

    def provider(params: np.ndarray, previous: Probe | None, secants: Secants = (), rough: bool = False) -> Probe:
        w = params.reshape(shape)
        loss, steepness, gradient = f.reduce(_loss_and_slopes, w=w, rough=rough, width=k, fuse=k > _MANY_CLASSES)
        pull = (ridge[:, None] * w).ravel()
        value, gradient = loss + pull @ params / 2, gradient.ravel() + pull
        advance(1)

        solve = partial(precondition, curvatures=steepness / (2 * weight) + 1e-300)
        scale = 1.0
        if previous is not None:
            secants = with_secant(previous.memory, params - previous.params, gradient - previous.gradient, memory)
        if secants:
            _, change, inverse_overlap = secants[-1]
            scale = 1 / (inverse_overlap * (change @ solve(change))) if inverse_overlap > 0 else 1.0
        direction = -secant_solve(lambda right: scale * solve(right), secants, gradient)
        spread = min(steepness.sum(), 4 * value)
        stopping = stopping_rule(
            _ROUGH_ACCURACY if rough else _ACCURACY, spread, value, spread + pull @ params, is_exact=False
        )
        return Probe(params, value, gradient, direction, -(gradient @ direction), stopping, secants)

    params, secants, steps = (start - start.mean(axis=1, keepdims=True)).ravel(), (), 0
    if k > _MANY_CLASSES and not f.design.compiles_each_shape:
        rough = partial(provider, rough=True)
        near = run(rough, rough(params, None), max_steps, until=_meets_noise)
        if np.isfinite(near.at.decrement):
            params, secants, steps = near.at.params, near.at.memory, near.steps
    state = run(provider, provider(params, None, secants), max_steps - steps)
    return state._replace(steps=steps + state.steps)


def _class_centres(f: Objective, w: np.ndarray) -> np.ndarray:
    """The mean of the rows that bend each class's loss, less that of all classes. It takes an intercept to use them."""
    if not f.intercept:
        return np.zeros(w.shape)
    sums = f.reduce(_steep_sums, w=w, width=w.shape[1])
    return np.nan_to_num(sums / sums[0] - sums.sum(axis=1, keepdims=True) / sums[0].sum())


def _steep_sums(f: Objective, *, w: Array) -> Array:
    return f.design.transpose_dot(abs(f.row_terms(rows.slope, w)[1]))


def _meets_noise(state: State) -> bool:
    return bool(state.rejections > (0 if state.at.decrement < 1e-7 * state.at.value else 3))


def _loss_and_slopes(f: Objective, *, w: Array, rough: bool) -> tuple[Array, ...]:
    if rough and not f.design.on_host:  # a block of the fused loop, where float32 halves the time
        f, w = replace(f, design=jax.tree.map(lambda x: x.astype(np.float32), f.design)), w.astype(np.float32)
    loss, slope = f.row_terms(rows.slope, w)
    return loss.astype(float).sum(), abs(slope).sum(axis=0).astype(float), f.design.transpose_dot(slope).astype(float)
