"""Prepare any scalar function of any pytree for a solver."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, PyTree, as_float
from jaxglm.design import devices
from jaxglm.design.placement import automatically_sharded
from jaxglm.errors import InputError
from jaxglm.families.base import traced_family
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.tracing import Traced, traced

Function: TypeAlias = Callable[[PyTree], Array]


def prepared(f: Callable[..., Array], w0: PyTree, data: PyTree = None) -> Function:
    """w ↦ f(w), or f(w, data), as f computes now. The result is a pytree whose leaves are the data."""
    if isinstance(f, Objective):
        if data is not None:
            raise InputError("An objective holds its own data. Remove data=, or pass a function f(params, data).")
        return replace(f, family=traced_family(f.family, widest_dtype(f, as_float(w0))))
    data = jax.tree.map(lambda leaf: automatically_sharded(leaf) if isinstance(leaf, jax.Array) else leaf, data)
    examples = (starting_point(f, w0),) if data is None else (starting_point(f, w0), data)
    function = traced(f, *examples)
    if not function.is_scalar:
        raise AssertionError(f"f must return a scalar, not {jax.eval_shape(function, *examples)}")
    return function if data is None else Partial(_on_data, function, data)


def starting_point(f: Function, w0: PyTree) -> PyTree:
    """w0 as floating-point arrays. For an objective they are as wide as its data."""
    if any(map(jnp.iscomplexobj, jax.tree.leaves(w0))):
        raise InputError("w0 is complex. Pass its real and imaginary parts as two real arrays.")
    if isinstance(f, Objective):
        return jnp.asarray(w0, widest_dtype(f, as_float(w0)))
    return jax.tree.map(lambda leaf: as_float(leaf).astype(as_float(leaf).dtype), w0)  # no weak types


def penalty_for(f: Function, w0: PyTree, penalty: Penalty | None) -> Penalty:
    """The penalty with one entry for each flat parameter. Like its own `l2`, it spares an objective's intercept."""
    if not isinstance(penalty, Penalty | None):
        raise InputError(f"penalty={penalty!r} must come from jaxglm.penalties, as in l1(0.1) + box(0, None).")
    intercept: bool | Array = isinstance(f, Objective) and f.intercept
    if isinstance(f, Objective) and isinstance(f.design, Layout):  # its cuts and constants are intercepts
        intercept = f.design.columns == 0
    return (penalty or Penalty()).on(starting_point(f, w0), intercept)


def on_host(f: Objective) -> Objective | None:
    """f on NumPy arrays, with float64 rows, if its data are concrete and in the CPU's memory. X is not copied."""
    leaves = jax.tree.leaves(f)
    if devices.is_traced(leaves) or any(map(devices.is_on_accelerator, leaves)):
        return None
    f = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, f)
    rows = {"y": f.y, "weights": f.weights, "offset": f.offset, "l2": f.l2}
    return replace(f, **jax.tree.map(lambda array: np.asarray(array, float), rows)) if f.design.on_host else None


def is_convex(f: Function) -> TypeGuard[Objective]:
    """Whether that is known without looking."""
    return isinstance(f, Objective) and f.family.is_builtin and f.family.canonical


def widest_dtype(f: Objective, *others: Array) -> np.dtype:
    arrays = [leaf for leaf in jax.tree.leaves((f.design, f.y, f.weights, f.offset)) if hasattr(leaf, "dtype")]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(float, *others, *arrays)


def _on_data(f: Traced, data: PyTree, w: PyTree) -> Array:
    return f(w, data)
