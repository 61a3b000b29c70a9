"""An objective inside compiled code that evaluates it at many points at once."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, matmul, namespace
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.views import View
from jaxglm.objectives.objective import Objective


def storage(f: Objective) -> Design:
    """The design that holds the entries of X."""
    design = f.design
    while isinstance(design, View):
        design = design.inner
    return design


def is_traceable(f: Objective) -> bool:
    """Whether X is made of arrays, as opposed to files or coded levels."""
    return not any(isinstance(leaf, Design) for leaf in jax.tree.leaves(f.design))


def in_float64(f: Objective) -> Objective:
    """f with its data on a device. Call this with 64-bit types enabled."""

    def widened(leaf: Array) -> Array:
        is_real = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(jnp.float64) if is_real else leaf

    return jax.tree.map(widened, f.on_device())


@jax.custom_jvp
def by_blocks(f: Objective, w: Array) -> Array:
    """f(w), differentiable in w alone.

    Reverse mode would keep a predictor for every row and point. The chain rule needs only one block's at a time,
    and where just the gradient is used, the compiler drops the value and its logarithms.
    """
    return f.derivatives(w, None).value


@by_blocks.defjvp
def _by_blocks_jvp(primals: tuple[Objective, Array], tangents: tuple[Objective, Array]) -> tuple[Array, Array]:
    value, gradient, *_ = primals[0].derivatives(primals[1], None)
    return value, matmul(gradient, tangents[1].ravel())


def on_sample(f: Objective, rows: Array) -> Objective:
    """The unbiased estimate of f from some rows. Their own weighted mean would be biased, or 0/0."""
    n, xp = f.design.shape[0], namespace(rows)
    weights = (xp.ones(len(rows)) if f.weights is None else f.weights[rows]) * (n / len(rows) / f.divisor)
    if xp is np or isinstance(storage(f), Dense):
        return replace(f.take_rows(rows), weights=weights, reduction="sum")
    # Compiled code cannot pick sparse or sharded rows, whose shapes would vary. It gives the others no weight.
    return replace(f, weights=jnp.zeros(n).at[rows].set(weights), reduction="sum")
