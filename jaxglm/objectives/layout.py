"""The parameter layout of a loss of several predictors: which column and which predictor each coefficient has.

Where every predictor has every column, as the classes of a multinomial model do, w is a matrix and needs no layout.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxglm.arrays import Array, matmul, namespace, per_row
from jaxglm.design.base import Design
from jaxglm.design.views import Transformed, View, WithIntercept


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Layout(View):
    """A design with a column for each flat coefficient, whose product with them is rows × predictors.

    Coefficients come in blocks, one for each predictor. With `cuts` the first block has no predictor of its own, and
    is subtracted from all the others. `inner` holds the distinct columns, the first of them ones.
    """

    columns: Array  # of `inner`, for each coefficient
    owners: Array  # each coefficient's block
    varies: tuple[bool, ...] = field(metadata={"static": True})  # for each block, whether it is more than a constant
    cuts: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, design: Design, blocks: Sequence[Sequence[int]], cuts: bool = False) -> "Layout":
        """Each block lists its columns: 0 for an intercept, and the design's own from 1."""
        columns = np.array([column for block in blocks for column in block], np.intp)
        owners = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
        return cls(WithIntercept(design), columns, owners, tuple(map(any, blocks)), cuts)

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], len(self.columns)

    @property
    def is_small(self) -> bool:
        return self.inner.is_small

    @property
    def n_predictors(self) -> int:
        return len(self.varies) - self.cuts

    @property
    def row_width(self) -> int:
        return 6 * self.n_predictors**2

    @property
    def loadings(self) -> np.ndarray:
        """Blocks × predictors: what each adds to each."""
        own = np.eye(self.n_predictors, dtype=np.float32)
        return np.vstack([-own.sum(axis=0), own]) if self.cuts else own

    def derive(self, block: Design) -> Design:
        return replace(self, inner=block)

    def take_columns(self, columns: np.ndarray) -> Design:
        xp = namespace(columns)
        return replace(self, columns=xp.asarray(self.columns)[columns], owners=xp.asarray(self.owners)[columns])

    def as_matrix(self, w: Array) -> Array:
        """Flat coefficients, or columns of them, as the inner design's columns × predictors."""
        xp, shape = namespace(w, self.columns), (self.inner.shape[1], len(self.varies), *w.shape[1:])
        matrix = xp.zeros(shape, w.dtype)
        if xp is np:
            matrix[self.columns, self.owners] = w
        else:
            matrix = matrix.at[self.columns, self.owners].set(w)
        return matrix[:, 1:] - matrix[:, :1] if self.cuts else matrix

    def whitened(self, whitener: np.ndarray, kept: np.ndarray) -> "Layout":
        """This design times a matrix, each of whose columns moves the predictors as one kept coefficient does."""
        loadings = self.loadings[self.owners[kept]]
        matrix = np.einsum("pkc,ck->pc", self.as_matrix(whitener), loadings) / abs(loadings).sum(axis=1)
        inner, columns = WithIntercept(Transformed(self.inner, matrix)), 1 + np.arange(len(loadings))
        return Layout(inner, columns, self.owners[kept], (True,) * len(self.varies), self.cuts)

    def dot(self, w: Array) -> Array:
        matrix = self.as_matrix(w)
        return self.inner.dot(matrix.reshape(len(matrix), -1)).reshape(self.shape[0], *matrix.shape[1:])

    def transpose_dot(self, r: Array) -> Array:
        """r is rows × predictors, and may have a further axis. One number for each row goes with the plain columns."""
        if r.ndim == 1:
            return self.inner.transpose_dot(r)[self.columns]
        sums = self.inner.transpose_dot(r.reshape(len(r), math.prod(r.shape[1:]))).reshape(-1, *r.shape[1:])
        if self.cuts:
            sums = namespace(sums).concatenate([-sums.sum(axis=1, keepdims=True), sums], axis=1)
        return sums[self.columns, self.owners]

    def gram(self, h: Array | None) -> Array:
        """h is rows × predictors × predictors, or one number for each row's identity matrix."""
        n, blocks, loadings = self.shape[0], len(self.varies), self.loadings
        h = self.inner.namespace.ones(n) if h is None else h
        xp, flat = namespace(h, self.columns), h.reshape(n, math.prod(h.shape[1:]))

        def against_all(sums: Array, block: int) -> Array:
            """From rows of flat h, the curvature between this block and each."""
            pairs = (loadings @ loadings[block])[None] if h.ndim == 1 else np.kron(loadings[block], loadings).T
            return matmul(sums, xp.asarray(pairs, h.dtype))

        # A constant costs a sum, and a product with the columns. Only two blocks that both vary need a Gram matrix.
        total, varying = matmul(xp.ones((1, n), h.dtype), flat), np.flatnonzero(self.varies).tolist()
        left, right = self.owners[:, None], self.owners[None]
        gram = xp.vstack([against_all(total, block) for block in range(blocks)])[left, right]
        curvatures = {block: against_all(flat, block) for block in varying}
        for block in varying if len(varying) < blocks else ():
            edge = self.inner.transpose_dot(curvatures[block])[self.columns[:, None], right]
            gram = xp.where(left == block, edge, xp.where(right == block, edge.T, gram))
        for a, b in itertools.combinations_with_replacement(varying, 2):
            part = self.inner.gram(curvatures[a][:, b])[self.columns[:, None], self.columns[None]]
            between = (left == a) & (right == b)
            gram = xp.where(between | between.T, part, gram)
        return gram

    def squares(self, h: Array) -> Array:
        return self.inner.squares(h)[self.columns]

    def to_array(self) -> Array:
        """Rows × predictors × coefficients."""
        x = self.inner.to_array()
        return x[:, None, self.columns] * namespace(x).asarray(self.loadings)[self.owners].T


def with_offset(block: Design, eta: Array, offset: Array | None) -> Array:
    """In a layout, one offset for each row goes with the first block."""
    if offset is None:
        return eta
    if not isinstance(block, Layout) or offset.ndim > 1:
        return eta + per_row(offset, eta)
    is_first = np.arange(block.n_predictors)[None] == 0
    return eta - offset[:, None] if block.cuts else eta + namespace(offset).where(is_first, offset[:, None], 0)


def moves_along(block: Design, directions: Array) -> Array:
    """Rows × predictors × directions, for columns of flat parameters of any shape or layout."""
    (n, p), count = block.shape, directions.shape[1]
    moves = block.dot(directions.reshape(p, directions.size // p))
    return moves if moves.ndim == 3 else moves.reshape(n, len(directions) // p, count)


def pulled_back(block: Design, slopes: Array) -> Array:
    """The transpose of that: from rows × predictors × count to flat parameters × count."""
    if isinstance(block, Layout):
        return block.transpose_dot(slopes)
    return block.transpose_dot(slopes.reshape(len(slopes), math.prod(slopes.shape[1:]))).reshape(-1, slopes.shape[2])
