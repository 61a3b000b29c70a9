"""Penalties and bounds. They add: `l1(0.1) + box(0, None)`.

A strength or a bound is one number, an array with a value for each parameter or each row of them, or a pytree
that is a prefix of the parameters.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxglm.arrays import Array, PyTree, matmul, namespace
from jaxglm.errors import InputError

__all__ = ["Penalty", "box", "group_l1", "l1", "l2", "quadratic"]

# What each field is for a parameter that the penalty spares.
_NEUTRAL = {"l1": 0, "l2": 0, "group_l1": 0, "groups": -1, "lower": -np.inf, "upper": np.inf}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Penalty:
    """Σ l1·|w| + Σ l2/2·w² + ½ wᵀ·matrix·w + Σ ‖group_l1·w‖ over groups, for w between `lower` and `upper`.

    A field is None where there is no such term. `value`, `smooth` and `prox` take any pytree. The other methods
    take a flat NumPy or JAX vector, and need the penalty that `on` gives.
    """

    l1: PyTree = None
    l2: PyTree = None
    matrix: Array | None = None
    group_l1: PyTree = None
    groups: PyTree = None  # each parameter's group, as a number
    lower: PyTree = None
    upper: PyTree = None
    # A sum has only these. They stay apart until `on`, because each decides for itself whether it spares an intercept.
    terms: tuple["Penalty", ...] = ()

    def __add__(self, other: "Penalty") -> "Penalty":
        if not isinstance(other, Penalty):
            return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts at 0
        terms = (self.terms or (self,)) + (other.terms or (other,))
        n_grouped, boxes = sum(t.groups is not None for t in terms), [t for t in terms if t.lower is not None]
        if n_grouped > 1 or (n_grouped and boxes):
            raise InputError(
                "group_l1 cannot be added to a box or to another group_l1, because the sum has no proximal step in "
                "closed form. Use one group_l1, with l1, l2 or quadratic if you like."
            )
        _require_overlap(boxes)
        return Penalty(terms=terms)

    __radd__ = __add__

    def on(self, params: PyTree, intercept: bool | Array = False) -> "Penalty":
        """With one entry for each flat parameter.

        With `intercept`, what does not cover the first row spares it. If that is a mask, single numbers spare those.
        """
        fields: dict[str, Array] = {}
        for term in self.terms or (self,):
            for name, given in term._fields.items():
                flat = _spread(name, given, params, intercept)
                fields[name] = _combined(name, fields[name], flat) if name in fields else flat
        if "lower" in fields:
            fields["lower"] = _ordered(fields["lower"], fields["upper"])
        return Penalty(**fields)

    @property
    def _fields(self) -> dict[str, PyTree]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "terms"}

    def _flattened(self, params: PyTree) -> tuple["Penalty", Array]:
        """The flat penalty, and the flat parameters as a JAX array if either is one."""
        flat, w = self.on(params), _ravel(params)[0]
        return flat, namespace(w, *flat._fields.values()).asarray(w)

    def value(self, params: PyTree) -> Array:
        """The penalty, which is infinite outside the bounds."""
        flat, w = self._flattened(params)
        value = matmul(w, flat.curvature_times(w)) / 2 + flat.norms(w)
        if flat.lower is None:
            return value
        return namespace(w).where(((w < flat.lower) | (w > flat.upper)).any(), np.inf, value)

    def smooth(self, params: PyTree) -> Array:
        """The quadratic part, which a solver adds to the loss."""
        flat, w = self._flattened(params)
        return matmul(w, flat.curvature_times(w)) / 2

    def prox(self, params: PyTree, step: Array) -> PyTree:
        """The w that minimises ‖w − params‖²/(2·step) plus all but the quadratic part. Step 0 only enforces bounds.

        With a step for each parameter, step·group_l1² must be the same throughout a group.

        >>> (l1(1.0) + box(None, 2.0)).prox(np.array([-3.0, 0.5, 9.0]), 1.0).tolist()
        [-2.0, 0.0, 2.0]
        """
        flat, w = self._flattened(params)
        xp = namespace(w, step)
        if flat.l1 is not None:
            w = xp.where(abs(w) < step * flat.l1, 0, w - xp.sign(w) * step * flat.l1)
        if flat.groups is not None:
            norms, pull = flat.group_norms(w), step * flat.group_l1**2
            w = xp.where(norms < pull, 0, w - w * pull / xp.where(norms == 0, 1, norms))
        return _ravel(params)[1](flat.clip(w))

    @property
    def is_smooth(self) -> bool:
        """Whether it has no kinks and no bounds."""
        return self.l1 is None and self.groups is None and self.lower is None

    def curvature_times(self, v: Array) -> Array:
        """The quadratic part's Hessian times v."""
        ridge = (0 if self.l2 is None else self.l2) * v
        if self.matrix is None:
            return ridge
        return ridge + matmul(self.matrix, v.reshape(len(self.matrix), -1)).ravel()

    def clip(self, w: Array) -> Array:
        if self.lower is None:
            return w
        xp = namespace(w)
        return xp.where(w > self.lower, xp.where(w >= self.upper, self.upper, w), xp.where(xp.isnan(w), w, self.lower))

    def norms(self, w: Array) -> Array:
        """The lasso's and the groups' part of the value."""
        total = 0 if self.l1 is None else matmul(self.l1, abs(w))
        return total if self.groups is None else total + matmul(w, self._group_slope(w))

    def change(self, w: Array, move: Array) -> Array:
        """How much the norms grow from w to w + move. Subtracting their values would cancel."""
        xp, total = namespace(w), 0
        if self.l1 is not None:
            signs = xp.sign(w + move)
            total += matmul(self.l1, signs * move - (abs(w) - signs * w))
        if self.groups is not None:
            both = self.group_norms(w) + self.group_norms(w + move)
            total += matmul(self.group_l1**2, move * (2 * w + move) / xp.where(both == 0, 1, both))
        return total

    def is_free(self, w: Array) -> Array:
        """Which parameters are neither on a bound nor held at zero. The penalty is smooth in those."""
        free = namespace(w).ones(w.shape, bool) if self.l1 is None else (w != 0) | (self.l1 == 0)
        if self.groups is not None:
            free = free & ((self.group_norms(w) != 0) | (self.group_l1 == 0))
        return free if self.lower is None else free & (self.lower < w) & (w < self.upper)

    def slope(self, w: Array) -> Array:
        """The gradient of the norms, with 0 at their kinks."""
        slope = 0 * w if self.l1 is None else self.l1 * namespace(w).sign(w)
        return slope if self.groups is None else slope + self._group_slope(w)

    def _group_slope(self, w: Array) -> Array:
        norms = self.group_norms(w)
        return self.group_l1**2 * w / namespace(w).where(norms == 0, 1, norms)

    def optimality_gap(self, w: Array, gradient: Array) -> Array:
        """The smallest subgradient of a loss with this gradient plus the penalty. It is zero at their minimum."""
        xp = namespace(w)
        gap = gradient + self.slope(w)
        if self.l2 is not None or self.matrix is not None:
            gap = gap + self.curvature_times(w)
        # At a kink, the penalty absorbs as much of the gradient as its prox does.
        if self.l1 is not None:
            gap = xp.where(w == 0, gap - xp.minimum(xp.maximum(gap, -self.l1), self.l1), gap)
        if self.groups is not None:
            excess = 1 - 1 / xp.maximum(self._dual_norms(gap), 1)
            gap = xp.where((self.group_norms(w) == 0) & (self.group_l1 != 0), gap * excess, gap)
        if self.lower is None:
            return gap
        return xp.where(((w <= self.lower) & (gap > 0)) | ((w >= self.upper) & (gap < 0)), 0, gap)

    def eagerness(self, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """How hard the loss pulls each parameter from zero, as a share of what holds it: above 1 it must move.

        It is infinite for one that has moved, or that nothing holds. The penalty has `l1` or groups, not both.
        """
        if self.lower is not None:
            gradient = np.where(np.where(gradient > 0, self.lower, -self.upper) >= 0, 0, gradient)
        if self.groups is None:
            return np.where(w != 0, np.inf, np.where(gradient == 0, 0, abs(gradient) / self.l1))
        is_held = (self.group_norms(w) == 0) & (self.group_l1 != 0)
        return np.where(is_held, self._dual_norms(gradient), np.where((w == 0) & (gradient == 0), 0, np.inf))

    def times(self, factor: float) -> "Penalty":
        """With every strength multiplied by a number."""
        strengths = {name: getattr(self, name) for name in ("l1", "l2", "matrix", "group_l1")}
        return replace(self, **{name: factor * value for name, value in strengths.items() if value is not None})

    def take(self, kept: np.ndarray) -> "Penalty":
        """For some of the parameters, while the others are zero. There must be no matrix."""
        part = Penalty(**{name: value[kept] for name, value in self._fields.items()})
        return part if part.groups is None else replace(part, groups=np.unique(part.groups, return_inverse=True)[1])

    def spares(self, w: Array) -> Array:
        """Which parameters no term involves: its null space, along which only the data can decide."""
        xp = namespace(w)
        spared = xp.ones(w.shape, bool)
        for name in self._fields.keys() - {"groups", "matrix"}:
            spared = spared & (getattr(self, name) == _NEUTRAL[name])
        if self.matrix is None:
            return spared
        return spared & xp.repeat(self.matrix.diagonal() == 0, len(w) // len(self.matrix))

    def group_sums(self, values: Array) -> Array:
        """For each parameter, the sum over its group. The spared ones share the last number."""
        index = self.groups % len(values)
        if namespace(values, index) is np:
            return np.bincount(index, values)[index]
        return jnp.zeros_like(values).at[index].add(values)[index]

    def group_norms(self, w: Array) -> Array:
        """For each parameter, what its group adds to the penalty. At 0 its derivative is 0."""
        squares = self.group_sums((self.group_l1 * w) ** 2)
        xp = namespace(squares)
        return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))

    def _dual_norms(self, gradient: Array) -> Array:
        strengths = namespace(gradient).where(self.group_l1 == 0, np.inf, self.group_l1)
        return self.group_sums((gradient / strengths) ** 2) ** 0.5


def l1(strength: PyTree) -> Penalty:
    """strength × Σ|w|, the lasso."""
    return Penalty(l1=_strength(strength, "l1"))


def l2(strength: PyTree) -> Penalty:
    """strength/2 × Σw², the ridge."""
    return Penalty(l2=_strength(strength, "l2"))


def group_l1(strength: Any, labels: PyTree) -> Penalty:
    """strength × Σ‖w_g‖₂, where a group g is the parameters with the same label.

    `strength` is one number, or one for each group in the sorted order of the labels.
    """
    leaves, structure = jax.tree.flatten(labels, is_leaf=_is_flat_list)
    xp = namespace(*leaves)
    every = xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in leaves])
    codes = xp.unique(every, return_inverse=True, **({} if xp is np else {"size": every.size}))[1]
    strength = _strength(strength, "group_l1")
    if np.ndim(strength) and not isinstance(codes, jax.core.Tracer) and strength.shape != (codes.max() + 1,):
        raise InputError(f"group_l1 needs one strength, or one for each of the {codes.max() + 1} groups.")
    parts = xp.split(codes, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    groups = jax.tree.unflatten(structure, map(xp.reshape, parts, map(np.shape, leaves)))
    each = namespace(strength, codes).broadcast_to(strength, np.shape(strength) or every.shape)
    return Penalty(group_l1=jax.tree.map(lambda part: each[part], groups), groups=groups)


def quadratic(matrix: Any) -> Penalty:
    """½ wᵀ·matrix·w, for a positive semidefinite matrix over the flat parameters or over their rows."""
    matrix = matrix if isinstance(matrix, jax.Array) else np.asarray(matrix, float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"quadratic needs a square matrix, not one of shape {matrix.shape}.")
    return Penalty(matrix=(matrix + matrix.T) / 2)


def box(lower: PyTree = None, upper: PyTree = None) -> Penalty:
    """lower ≤ w ≤ upper. None is no bound."""
    penalty = Penalty(lower=_numbers(lower, -np.inf), upper=_numbers(upper, np.inf))
    _require_overlap([penalty])
    return penalty


def _strength(strength: PyTree, name: str) -> PyTree:
    message = f"The strength of {name} must be finite, and zero or positive."
    return jax.tree.map(lambda s: _checked(s, (s >= 0) & (s < np.inf), message), _numbers(strength, 0.0))


def _numbers(tree: PyTree, missing: float) -> PyTree:
    def converted(leaf: Any) -> Array:
        return leaf if isinstance(leaf, jax.Array) else np.asarray(missing if leaf is None else leaf, float)

    return jax.tree.map(converted, tree, is_leaf=lambda node: node is None or _is_flat_list(node))


def _is_flat_list(node: Any) -> bool:
    """A list of numbers or names is an array. Any other container is a pytree."""
    return isinstance(node, list) and all(isinstance(item, Real | str) or _is_flat_list(item) for item in node)


def _checked(values: Array, valid: Array, message: str) -> Array:
    """Traced values cannot raise an error, so they turn into NaN, and the solver reports that."""
    if isinstance(valid, jax.core.Tracer):
        return jnp.where(valid, values, jnp.nan)
    if not np.all(valid):
        raise InputError(message)
    return values


def _ordered(lower: Array, upper: Array) -> Array:
    message = "No value lies between the bounds. Each lower bound must be a number, and at most the upper one."
    return _checked(lower, lower <= upper, message)


def _require_overlap(boxes: list[Penalty]) -> None:
    """Bounds of one shape can be compared at once. The others are when `on` has spread them."""
    for a, b in product(boxes, boxes):
        if hasattr(a.lower, "shape") and a.lower.shape == getattr(b.upper, "shape", None):
            _ordered(a.lower, b.upper)


def _combined(name: str, a: Array, b: Array) -> Array:
    """A field of the sum of two flat penalties."""
    xp = namespace(a, b)
    if len(a) != len(b):  # one matrix is over the rows, and the other over the flat parameters
        a, b = (xp.kron(m, xp.eye(max(len(a), len(b)) // len(m), dtype=m.dtype)) for m in (a, b))
    return {"lower": xp.maximum, "upper": xp.minimum}.get(name, xp.add)(a, b)


def _ravel(params: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    if isinstance(params, np.ndarray):
        return params.ravel(), lambda flat: flat.reshape(params.shape)
    return ravel_pytree(params)


def _spread(name: str, given: PyTree, params: PyTree, intercept: bool | Array) -> Array:
    """One value for each flat parameter."""
    if not isinstance(intercept, bool):
        flat = _spread(name, given, params, False)
        return namespace(flat, intercept).where(intercept, _NEUTRAL[name], flat) if np.ndim(given) == 0 else flat
    if name == "matrix":
        return _fitted_matrix(given, params, intercept)
    w = _ravel(params)[0]
    xp = namespace(w, *jax.tree.leaves(given))
    dtype = np.int32 if name == "groups" else xp.result_type(w, float)
    if getattr(given, "shape", None) == w.shape:
        return xp.asarray(given, dtype)

    def for_leaf(value: Array, leaf: Array) -> Array:
        value, shape = xp.asarray(value, dtype), np.shape(leaf)
        spared = int(intercept and value.shape[:1] != shape[:1])
        shape = (shape[0] - 1, *shape[1:]) if spared else shape
        values = xp.broadcast_to(value.reshape(value.shape + (1,) * (len(shape) - value.ndim)), shape).ravel()
        return xp.concatenate([xp.full(spared * math.prod(shape[1:]), _NEUTRAL[name], dtype), values])

    try:
        parts = jax.tree.map(lambda value, part: [for_leaf(value, a) for a in jax.tree.leaves(part)], given, params)
    except ValueError as error:
        raise InputError(
            f"The penalty's {name} has shape {jax.tree.map(np.shape, given)}, which does not suit parameters of shape "
            f"{jax.tree.map(np.shape, params)}. Give one value, one for each parameter, or one for each row."
        ) from error
    return xp.concatenate(jax.tree.leaves(parts))


def _fitted_matrix(matrix: Array, params: PyTree, intercept: bool) -> Array:
    w = _ravel(params)[0]
    xp, rows = namespace(w, matrix), len(params) if getattr(params, "ndim", 0) else w.size
    matrix = xp.asarray(matrix, xp.result_type(w, float))
    if intercept and len(matrix) == rows - 1:
        return xp.pad(matrix, (1, 0))
    if len(matrix) not in (rows, w.size):
        raise InputError(f"quadratic has a matrix of {len(matrix)} rows, but the parameters have {rows}.")
    return matrix
