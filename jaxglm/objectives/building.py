"""From a user's arrays and a family's name to an `Objective`, or a log-likelihood."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design import devices
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.placement import automatically_sharded
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError, unknown
from jaxglm.families.base import CLASSES, ORDERED_CLASSES, Family
from jaxglm.families.lookup import FamilyLike, resolve, unset_option
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective


def objective(
    X: Any,
    y: Any,
    *,
    family: FamilyLike,
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    l2: Any = 0.0,
    intercept: bool = False,
    reduction: str = "mean",
    power: float | None = None,
    theta: Any = None,
    threshold: Any = None,
) -> Objective:
    """The function w ↦ weighted mean loss(Xw + offset, y) + l2/2·‖w‖².

    X is (n, p), dense or SciPy sparse; y, `weights` and `offset` are (n,). w is (p,), or (p, classes) for the
    multinomial family, whose y holds class indices or is (n, classes) of soft labels. With `intercept`, w has one more
    row, first, which is not penalised. `reduction="sum"` sums the loss.
    With several predictors w is flat: X serves the first and the others are constants, or X is a dict of matrices
    by predictor. An ordinal y numbers its levels from 0, and w ends with the cuts. Constants are not penalised.
    A binomial y of −1 reads as 0; a y outside the family's range gives NaN.

    >>> f = objective([[1.0], [2.0]], [1.0, 3.0], family="gaussian")
    >>> float(f(jnp.ones(1))), float(jax.grad(f)(jnp.ones(1))[0])
    (0.25, -1.0)
    """
    resolved = resolve(family, link, power=power, theta=theta, threshold=threshold)
    if option := unset_option(resolved):
        raise InputError(f"family={family!r} needs {option}= here. Only `fit` estimates it.")
    if reduction not in ("mean", "sum"):
        raise unknown("reduction", reduction, ["mean", "sum"])
    y, weights, offset = (None if array is None else _as_array(array) for array in (y, weights, offset))
    l2 = float(l2) if isinstance(l2, int | float) else _as_array(l2)
    design: Design
    if resolved.has_layout:
        layout = _as_layout(X, y, resolved, intercept)
        design, l2, intercept = layout, l2 * (layout.columns > 0), False
    else:
        design = WithIntercept(_as_design(X)) if intercept else _as_design(X)
    for name, array in (("y", y), ("weights", weights), ("offset", offset)):
        if array is not None:
            is_wide = resolved.is_vector if name == "offset" else name == "y" and resolved.support is CLASSES
            shape = array.shape[: 1 if is_wide and array.ndim == 2 else None]
            chex.assert_equal(shape, design.shape[:1], custom_message=f"{name} needs one value for each row of X")
    return Objective(design, _in_range(resolved, y), resolved, weights, offset, l2, intercept, reduction)


def _as_design(X: Any) -> Design:
    if hasattr(X, "tocsr"):
        from jaxglm.design.sparse import sparse_design

        return sparse_design(X)
    design = X if isinstance(X, Design) else Dense(_as_array(X))
    chex.assert_equal(len(design.shape), 2, custom_message="X must be a matrix of rows × columns")
    return design


def _as_layout(X: Any, y: Array, family: Family, intercept: bool) -> Layout:
    if family.support is ORDERED_CLASSES:
        if intercept or devices.is_traced(y):
            raise InputError(
                "The ordinal family counts its cuts from y, and they are its intercepts. "
                "Build the objective outside jit and vmap, without intercept=."
            )
        with jax.ensure_compile_time_eval():
            design, n_cuts = _as_design(X), int(y.max())
        return Layout.of(design, [range(1, design.shape[1] + 1), *[[0]] * n_cuts], cuts=True)
    parts = dict(X) if isinstance(X, Mapping) and not hasattr(X, "tocsr") else {family.predictors[0]: X}
    designs, blocks, stop = [], {name: [0] for name in family.predictors}, 1
    for name, part in parts.items():
        if name not in blocks:
            raise unknown("predictor", name, family.predictors)
        designs.append(_as_design(part))
        start, stop = stop, stop + designs[-1].shape[1]
        blocks[name] = [0] * intercept + list(range(start, stop))
    if len(designs) > 1:
        arrays = [design.to_array() for design in designs]
        designs = [Dense(namespace(*arrays).hstack(arrays))]
    return Layout.of(designs[0], list(blocks.values()))


def _as_array(values: Any) -> Array:
    """NumPy data stay NumPy, so that a later float64 evaluation sees every digit."""
    return automatically_sharded(values) if isinstance(values, jax.Array) else np.asarray(values)


def _in_range(family: Family, y: Array) -> Array:
    xp = namespace(y)
    y = y if xp.issubdtype(y.dtype, xp.floating) else y.astype(float)
    with jax.enable_x64(jax.enable_x64.value or y.dtype == np.float64):  # or a float64 y on a device loses digits
        if family.is_binomial:
            y = xp.where(y == -1, 0, y)
        return xp.where(y >= 0 if y.ndim == 2 else family.support.contains(y), y, xp.nan)


def log_likelihood(w: Array, X: Any, y: Any, *, family: FamilyLike, dispersion: Any = 1.0, **options: Any) -> Array:
    """Σ weights·log p(y | Xw + offset), constants included where the family has them in closed form.

    `options` are `objective`'s: `link`, `weights`, `offset`, `intercept` and the family's parameter.

    >>> gradient = jax.grad(log_likelihood)(jnp.zeros(1), [[1.0], [3.0]], [0, 1], family="binomial")
    >>> float(gradient[0])  # Xᵀ(y − p)
    1.0
    """
    f = objective(X, y, family=family, l2=0.0, reduction="sum", **options).on_device()
    if f.family.normaliser is None:
        return -f(w) / dispersion
    constants = f.family.normaliser(f.y, jnp.asarray(dispersion, f.y.dtype), *f.family.arguments)
    if f.weights is not None:
        constants = f.weights * jnp.where((f.weights == 0) & ~jnp.isfinite(constants), 0, constants)
    return constants.sum() - f(w) / dispersion
