"""An objective as a sweep's loss: all the runs share one pass over the rows, and least squares needs none."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.analysis.landscape import MOST_DENSE
from jaxglm.analysis.sweeps.theory import Theory
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import prepared
from jaxglm.solvers.losses import Loss
from jaxglm.solvers.minibatches import batch_rows, on_rows
from jaxglm.tracing import traced


def in_dtype(tree: PyTree, dtype: np.dtype | None) -> PyTree:
    """As JAX arrays, with the real ones in this precision, if there is one."""
    return jax.tree.map(
        lambda a: jnp.asarray(a, dtype if jnp.issubdtype(jnp.result_type(a), jnp.floating) else None), tree
    )


def quadratic_loss(theory: Theory) -> Loss | None:
    """Least squares in terms of XᵀX, whose steps cost the same for any number of rows; None for any other f.

    It is expanded about the minimum, so that nothing cancels where the runs end up.
    """
    landscape, f = theory.landscape, theory.f
    if not (isinstance(f, Objective) and f.family.is_least_squares):
        return None
    if landscape.size > min(MOST_DENSE, f.design.shape[0]):
        return None
    minimum = theory.minimum.point
    value, gradient, hessian, _ = landscape.derivatives(minimum)
    way = landscape.start - minimum
    # With nearly collinear columns, the loss on the way there is a small difference of huge terms.
    if not abs(way) @ abs(hessian) @ abs(way) <= 1e4 * (way @ hessian @ way):
        return None
    terms = in_dtype((minimum, value, gradient, hessian), theory.w0.dtype)
    quadratic = traced(_quadratic, terms, None, {}, theory.w0)
    return Loss(quadratic, quadratic, terms)


def _quadratic(terms: tuple[Array, ...], key: None, options: PyTree, w: Array) -> tuple[Array, None]:
    centre, value, gradient, hessian = terms
    return value + matmul(w - centre, gradient + matmul(hessian, w - centre) / 2), None


class NumPyPasses(NamedTuple):
    """An objective whose passes run between the compiled steps. Parameters come as seeds × settings × w."""

    f: Objective
    batch_size: int | None

    def gradients(self, params: Array, seeds: np.ndarray, step: int) -> np.ndarray:
        found = []
        for points, seed in zip(np.asarray(params, np.float64), seeds, strict=True):
            f = self.f
            if self.batch_size is not None:
                f = on_rows(f, np.sort(_batch_rows(jax.random.key(seed), step, f.design.shape[0], self.batch_size)))
            found.append(f.at_points(points, values=False).gradient)
        return np.reshape(found, params.shape).astype(params.dtype)

    def values(self, params: Array) -> np.ndarray:
        return np.array([self.f.at_points(points, gradients=False).value for points in np.asarray(params, np.float64)])


_batch_rows = jax.jit(batch_rows, static_argnums=(2, 3))


def _linear(data: None, key: None, options: dict[str, Array], w: Array) -> tuple[Array, None]:
    return (options["gradient"] * w).sum(), None


# A step on a gradient g that was found outside compiled code is a step on the function g·w.
LINEAR = Loss(Partial(_linear), Partial(_linear))


def compiled_copy(f: Objective, dtype: np.dtype | None) -> Any:
    """On JAX arrays in this precision."""
    arrays = in_dtype({name: getattr(f, name) for name in ("design", "y", "weights", "offset")}, dtype)
    return prepared(replace(f, **arrays), np.zeros(1, dtype))


def loss_by_passes(f: Objective, batch_size: int | None) -> Loss:
    return Loss(Partial(_by_passes), Partial(_by_passes), f, batch_size)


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
