"""A pass: what to compute from each block of rows, and how the blocks' results come together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.arrays import Array, PyTree, namespace

if TYPE_CHECKING:
    from jaxglm.design.base import Design
    from jaxglm.design.views import View


def add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x + y, a, b)


def larger(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: namespace(x, y).maximum(x, y), a, b)


@jax.tree_util.register_pytree_node_class
@dataclass
class Pass:
    """As a pytree, its leaves are the arrays and floats that it shares, so new values of them compile nothing."""

    function: Callable[..., PyTree]
    shared: dict[str, Any]
    combine: Callable[[PyTree, PyTree], PyTree] | None  # None keeps each block's result, in a list
    width: int = 1  # the most numbers that the function holds for one row
    fuse: bool = False  # whether it repays a compilation on a large NumPy array
    in_float64: bool = True  # or else in the precision of X
    views: tuple["View", ...] = ()  # from the stored block to the function's

    def __call__(self, block: "Design", *row_arrays: Array) -> PyTree:
        for view in self.views:
            block = view.derive(block)
        result = self.function(block, *row_arrays, **self.shared)
        return [result] if self.combine is None else result

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return first + second if self.combine is None else self.combine(first, second)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        hollow = tuple(replace(view, inner=None) for view in self.views)  # type: ignore[arg-type]
        leaves, structure = jax.tree.flatten((self.shared, hollow))
        varies = [isinstance(leaf, np.ndarray | np.generic | float | jax.Array) for leaf in leaves]
        fixed = tuple(None if vary else leaf for leaf, vary in zip(leaves, varies, strict=True))
        arrays = [leaf for leaf, vary in zip(leaves, varies, strict=True) if vary]
        return arrays, (self.function, structure, fixed, self.combine, self.width, self.fuse, self.in_float64)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: list[Any]) -> "Pass":
        function, structure, fixed, combine, width, fuse, in_float64 = static
        remaining = iter(arrays)
        shared, views = jax.tree.unflatten(structure, [next(remaining) if leaf is None else leaf for leaf in fixed])
        return cls(function, shared, combine, width, fuse, in_float64, views)
