"""Ridge fits of many classes, by L-BFGS. A step is two products with X, and holds a block of rows × classes.

The classes share one approximate Hessian, which each scales by its own curvature. That removes the columns' units and
correlations and the classes' imbalance, and leaves the secants little to learn.
"""

from collections.abc import Callable

import numpy as np

from jaxglm.arrays import Array
from jaxglm.families import rows
from jaxglm.objectives.objective import Objective, total_weight
from jaxglm.solvers.iteration import Probe, Provider
from jaxglm.solvers.matrix_free import Standardised, Whitened
from jaxglm.solvers.secants import Secants, secant_solve, with_secant
from jaxglm.solvers.stopping import stopping_rule

_ACCURACY = 1e-14
_MOST_SECANTS, _FEWEST_SECANTS, _SECANT_ENTRIES = 30, 8, 2**23
_WIDEST_WHITENED = 3000


def limited_memory_provider(
    f: Objective, shape: tuple[int, ...], ridge: np.ndarray, advance: Callable[[float], None]
) -> Provider:
    """For a summed objective plus a ridge that is the same for every class. `ridge` has an entry for each column."""
    (n, p), k, weight = f.design.shape, shape[1], total_weight(f)
    whitens = p <= _WIDEST_WHITENED and p**2 < 12 * n * k and f.design.gram_cost < 30 * k  # else it costs more passes
    approximation = (Whitened if whitens else Standardised).of(f, f.weights, ridge)
    memory = int(np.clip(_SECANT_ENTRIES // (p * k), _FEWEST_SECANTS, _MOST_SECANTS))

    def provider(params: np.ndarray, previous: Probe | None) -> Probe:
        w = params.reshape(shape)
        loss, steepness, gradient = f.reduce(_loss_and_slopes, w=w, width=k)
        pull = (ridge[:, None] * w).ravel()
        value, gradient = loss + pull @ params / 2, gradient.ravel() + pull
        advance(1)

        def solve(right: np.ndarray) -> np.ndarray:
            move = approximation.solve(right.reshape(shape), steepness / (2 * weight) + 1e-300)
            # Only the penalty resists a shift of all classes, and the optimum has none.
            return (move - move.mean(axis=1, keepdims=True)).ravel()

        secants: Secants = ()
        scale = 1.0
        if previous is not None:
            secants = with_secant(previous.memory, params - previous.params, gradient - previous.gradient, memory)
            _, change, inverse_overlap = secants[-1]
            scale = 1 / (inverse_overlap * (change @ solve(change))) if inverse_overlap > 0 else 1.0
        direction = -secant_solve(lambda right: scale * solve(right), secants, gradient)
        spread = min(steepness.sum(), 4 * value)
        stopping = stopping_rule(_ACCURACY, spread, value, spread + pull @ params, is_exact=False)
        return Probe(params, value, gradient, direction, -(gradient @ direction), stopping, secants)

    return provider


def _loss_and_slopes(f: Objective, *, w: Array) -> tuple[Array, ...]:
    loss, slope = f.row_terms(rows.slope, w)
    return loss.sum(), abs(slope).sum(axis=0), f.design.transpose_dot(slope)
