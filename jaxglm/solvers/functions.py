"""Prepare any scalar function of any pytree for a solver."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import chex
import jax
import jax.numpy as jnp

from jaxglm.arrays import Array, PyTree, as_float
from jaxglm.objectives.objective import Objective

Function: TypeAlias = Callable[[PyTree], Array]
T = TypeVar("T")


def compiled(solver: Callable[..., T], f: Function, **static: Any) -> Callable[..., T]:
    """`solver(f, ..., **static)` under `jit`.

    An objective's data become arguments, so new data of the same shape compile nothing. Any other function is
    compiled afresh, so it sees the present value of whatever it closes over, and no cache keeps that alive.
    """
    if isinstance(f, Objective):
        return partial(jax.jit(solver, static_argnames=tuple(static)), f, **static)
    return jax.jit(partial(solver, f, **static))


def starting_point(f: Function, w0: PyTree) -> PyTree:
    """w0 as floating-point arrays. For an objective they are as wide as its data."""
    if isinstance(f, Objective):
        w0 = as_float(w0)
        return w0.astype(jnp.result_type(w0, jax.eval_shape(f, w0).dtype))
    w0 = jax.tree.map(lambda leaf: as_float(leaf).astype(as_float(leaf).dtype), w0)  # no weak types
    chex.assert_shape(jax.eval_shape(f, w0), (), custom_message="f must return a scalar")
    return w0
