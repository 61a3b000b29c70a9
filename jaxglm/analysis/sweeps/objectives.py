"""An objective as a sweep's loss: all the runs share one pass over the rows, and least squares needs none."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.design import devices
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import prepared
from jaxglm.solvers.losses import Loss
from jaxglm.solvers.minibatches import storage

_MOST_COPIED = 2**27


def stays_on_host(f: Objective) -> bool:
    """Compiled code cannot read coded levels, needs a copy of X, and on one CPU trails SciPy on a sparse one."""
    if any(isinstance(leaf, Design) for leaf in jax.tree.leaves(f.design)):
        return True
    if not f.design.on_host or devices.has_accelerator() or jax.local_device_count() > 1:
        return False
    return not isinstance(storage(f), Dense) or math.prod(f.design.shape) > _MOST_COPIED


def in_dtype(tree: PyTree, dtype: np.dtype) -> PyTree:
    """As JAX arrays, with the real ones in this precision."""
    return jax.tree.map(
        lambda a: jnp.asarray(a, dtype if jnp.issubdtype(jnp.result_type(a), jnp.floating) else None), tree
    )


def compiled_loss(f: Objective, w0: Array) -> Loss:
    placed = in_dtype({name: getattr(f, name) for name in ("design", "y", "weights", "offset")}, w0.dtype)
    return Loss(Partial(_by_passes), Partial(_by_passes), prepared(replace(f, **placed), w0))


def quadratic_loss(landscape: Landscape, minimum: np.ndarray, dtype: np.dtype) -> Loss | None:
    """Least squares in terms of XᵀX, whose steps cost the same for any number of rows; None for any other f.

    It is expanded about the minimum, so that nothing cancels where the runs end up.
    """
    f = landscape.f
    if not (isinstance(f, Objective) and f.family.is_least_squares):
        return None
    if landscape.size > min(MOST_DENSE, f.design.shape[0]):
        return None
    value, gradient, hessian, _ = landscape.derivatives(minimum)
    way = landscape.start - minimum
    # With nearly collinear columns, the loss on the way there is a small difference of huge terms.
    if not abs(way) @ abs(hessian) @ abs(way) <= 1e4 * (way @ hessian @ way):
        return None
    return Loss(Partial(_quadratic), Partial(_quadratic), in_dtype((minimum, value, gradient, hessian), dtype))


def _quadratic(terms: tuple[Array, ...], key: None, options: PyTree, w: Array) -> tuple[Array, None]:
    centre, value, gradient, hessian = terms
    return value + matmul(w - centre, gradient + matmul(hessian, w - centre) / 2), None


def _linear(data: None, key: None, options: dict[str, Array], w: Array) -> tuple[Array, None]:
    return (options["gradient"] * w).sum(), None


# A step on a gradient g that was found outside compiled code is a step on the function g·w.
LINEAR = Loss(Partial(_linear), Partial(_linear))


def _by_passes(f: Objective, key: None, options: PyTree, w: Array) -> tuple[Array, None]:
    return _value(f, w), None


@jax.custom_jvp
def _value(f: Objective, w: Array) -> Array:
    """f(w), differentiable in w alone. Reverse mode would keep a predictor for every row and run."""
    return _at_points(f, w[None], gradients=False)[0]


@_value.defjvp
def _value_jvp(primals: tuple[Objective, Array], tangents: tuple[Objective, Array]) -> tuple[Array, Array]:
    f, w = primals  # where only the gradient is used, the compiler drops the pass for the value
    return _value(f, w), (_at_points(f, w[None], gradients=True)[0] * tangents[1].ravel()).sum()


def _at_points(f: Objective, points: Array, *, gradients: bool) -> Array:
    """Under `vmap` the points gather into one pass, which then knows how wide its blocks of rows are."""

    def direct(f: Objective, points: Array) -> Array:
        found = f.at_points(points, values=not gradients, gradients=gradients)
        return (found.gradient if gradients else found.value).astype(points.dtype)

    gathering = jax.custom_batching.custom_vmap(direct)

    @gathering.def_vmap
    def batched(count: int, varies: list[PyTree], f: Objective, points: Array) -> tuple[Array, bool]:
        if any(jax.tree.leaves(varies[0])):  # each seed has its own minibatch
            return jax.vmap(direct, jax.tree.map(lambda leaf: 0 if leaf else None, tuple(varies)))(f, points), True
        found = _at_points(f, points.reshape(-1, *points.shape[2:]), gradients=gradients)
        return found.reshape(count, -1, *found.shape[1:]), True

    return gathering(f, points)
