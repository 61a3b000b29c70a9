"""Designs that are derived from another, a block at a time, without a copy of it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array, namespace
from jaxglm.design.base import Design, add
from jaxglm.design.dense import Dense

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class View(Design):
    """The same rows as `inner`, which keeps the say over how they are read, with other columns."""

    inner: Design

    @abstractmethod
    def derive(self, block: Design) -> Design:
        """This design's block, from the inner design's."""

    def reduce(self, function: Callable[..., T], *row_arrays: Array, combine: Callable[[T, T], T] = add) -> T:
        if isinstance(function, Partial):
            hollow = replace(self, inner=None)  # type: ignore[arg-type]
            return self.inner.reduce(Partial(_on_derived, function, hollow), *row_arrays, combine=combine)
        return self.inner.reduce(partial(_on_derived, function, self), *row_arrays, combine=combine)

    def map(self, function: Callable[..., Any], *row_arrays: Array) -> Any:
        return self.inner.map(partial(_on_derived, function, self), *row_arrays)

    def take_rows(self, rows: slice | np.ndarray) -> Design:
        return replace(self, inner=self.inner.take_rows(rows))

    def place(self, array: Array) -> Array:
        return self.inner.place(array)

    @property
    def on_host(self) -> bool:
        return self.inner.on_host

    @property
    def is_sharded(self) -> bool:
        return self.inner.is_sharded

    @property
    def gram_cost(self) -> float:
        return self.inner.gram_cost

    @property
    def rounding(self) -> float:
        return self.inner.rounding


def _on_derived(function: Callable[..., T], view: View, block: Design, *row_arrays: Array) -> T:
    return function(view.derive(block), *row_arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WithIntercept(View):
    """A column of ones, then X."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.inner.shape[1] + 1

    def derive(self, block: Design) -> Design:
        return WithIntercept(block)

    def take_columns(self, columns: np.ndarray) -> Design:
        """The intercept, if it is taken, must come first."""
        taken = self.inner.take_columns(columns[columns > 0] - 1)
        return WithIntercept(taken) if 0 in columns[:1] else taken

    def dot(self, w: Array) -> Array:
        return self.inner.dot(w[1:]) + w[0]

    def transpose_dot(self, r: Array) -> Array:
        product = self.inner.transpose_dot(r)
        return namespace(product).concatenate([r.sum(axis=0, keepdims=True), product])

    def gram(self, h: Array | None) -> Array:
        corner = self.inner.gram(h)
        xp = namespace(corner)
        edge = self.transpose_dot(xp.ones(self.shape[0], corner.dtype) if h is None else h)
        if xp is not np:
            return xp.block([[edge[None, :]], [edge[1:, None], corner]])
        gram = np.empty((len(edge), len(edge)))
        gram[0], gram[:, 0], gram[1:, 1:] = edge, edge, corner
        return gram

    def combine_rows(self, amounts: Any) -> np.ndarray:
        return np.column_stack([amounts.sum(axis=1), self.inner.combine_rows(amounts)])

    def to_array(self) -> Array:
        x = self.inner.to_array()
        xp = namespace(x)
        return xp.concatenate([xp.ones((len(x), 1), x.dtype), x], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Transformed(View):
    """X times a matrix."""

    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.matrix.shape[1]

    def derive(self, block: Design) -> Design:
        return Dense(block.dot(self.matrix))

    def take_columns(self, columns: np.ndarray) -> Design:
        return Transformed(self.inner, self.matrix[:, columns])
