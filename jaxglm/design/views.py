"""Designs that are derived from another, a block at a time, without a copy of it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxglm.arrays import Array, PyTree, namespace
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.passes import Pass


@dataclass(frozen=True, eq=False)
class View(Design):
    """The same rows as `inner`, which keeps the say over how they are read, with other columns."""

    inner: Design

    @abstractmethod
    def derive(self, block: Design) -> Design:
        """This design's block, from the inner design's."""

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        width = max(task.width, self.row_width)
        return self.inner.run(replace(task, views=(self, *task.views), width=width), row_arrays)

    @property
    def row_width(self) -> int:
        """How many numbers `derive` makes for each row."""
        return 1

    def block(self, rows: slice) -> Design:
        return self.derive(self.inner.block(rows))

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WithIntercept(View):
    """A column of ones, then X."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.inner.shape[1] + 1

    def derive(self, block: Design) -> Design:
        return WithIntercept(block)

    @property
    def is_small(self) -> bool:
        return self.inner.is_small

    @property
    def diagonal_block(self) -> np.ndarray | None:
        block = self.inner.diagonal_block
        return None if block is None else np.append(False, block)

    def take_columns(self, columns: np.ndarray) -> Design:
        """The intercept, if it is taken, must come first. Traced columns must include it."""
        if namespace(columns) is not np:
            return WithIntercept(self.inner.take_columns(columns[1:] - 1))
        taken = self.inner.take_columns(columns[columns > 0] - 1)
        return WithIntercept(taken) if 0 in columns[:1] else taken

    def dot(self, w: Array) -> Array:
        return self.inner.dot(w[1:]) + w[:1]

    def transpose_dot(self, r: Array) -> Array:
        product = self.inner.transpose_dot(r)
        return namespace(product).concatenate([r.sum(axis=0, keepdims=True), product])

    def gram(self, h: Array | None) -> Array:
        corner = self.inner.gram(h)
        xp = namespace(corner)
        h = xp.ones(self.shape[0], corner.dtype) if h is None else h
        edge = xp.concatenate([h.sum(keepdims=True), self.inner.sums(h, corner)])
        if xp is not np:
            return xp.block([[edge[None, :]], [edge[1:, None], corner]])
        gram = np.empty((len(edge), len(edge)))
        gram[0], gram[:, 0], gram[1:, 1:] = edge, edge, corner
        return gram

    def border(self, h: Array | None, block: np.ndarray) -> Array:
        edge = self.transpose_dot(np.ones(self.shape[0]) if h is None else h)
        return np.column_stack([edge, np.vstack([edge[~block][1:], self.inner.border(h, block[1:])])])

    def squares(self, h: Array) -> Array:
        return namespace(h).concatenate([h.sum(keepdims=True), self.inner.squares(h)])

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

    @property
    def row_width(self) -> int:
        return int(self.matrix.shape[1])

    def derive(self, block: Design) -> Design:
        return Dense(block.dot(self.matrix))

    def take_columns(self, columns: np.ndarray) -> Design:
        return Transformed(self.inner, self.matrix[:, columns])
