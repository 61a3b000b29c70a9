"""Matrices between which a scalar's Hessian lies, over the whole region.

The scalar is taken apart into a weighted sum of terms. A product of two affine functions gives its own matrix. A
function of one affine function gives the bounds on its second derivative. Any other term gives only a sign.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import inf, where
from scipy import sparse

from jaxglm.analysis.proof.graph import Node, ancestors, moved_axes, positions
from jaxglm.analysis.proof.intervals import EPS, Interval
from jaxglm.analysis.proof.rules import Facts
from jaxglm.arrays import Array
from jaxglm.design.devices import is_on_accelerator

MOST_PARAMETERS = 2048
_MOST_ENTRIES = 2**22

Pair = tuple[Array, Array]  # a value, and the sum of the sizes of the terms that it came from


class Bounds(NamedTuple):
    """Each has a last row and column for the constant 1. None is no bound."""

    lower: Pair | None
    upper: Pair | None
    is_quadratic: bool  # then both are the matrix Q of the scalar's value ½·(w, 1)ᵀQ(w, 1)


def is_semidefinite(matrix: Array, sizes: Array) -> bool:
    """To the last digits of float64, whatever the units, and by a margin if terms have cancelled."""
    used = sizes.any(axis=0)
    matrix, sizes = matrix[used][:, used], sizes[used][:, used]
    if not (np.isfinite(sizes).all() and (matrix.diagonal() > 0).all()):
        return False
    scale = np.outer(*[matrix.diagonal() ** 0.5] * 2)
    if not (abs(matrix) <= 2 * scale).all():
        return False
    values, cancelled = np.linalg.eigvalsh(matrix / scale), np.linalg.norm((sizes - abs(matrix)) / scale)
    return bool(values.min(initial=inf) >= EPS * (2 * cancelled - 8 * values.max(initial=0)))


@dataclass
class Terms:
    known: dict[Node, Facts]
    free: np.ndarray  # for each parameter, whether the region lets it move
    is_whole: Callable[[Node], bool]  # whether a node's proof would be lost if it were taken apart
    bend: Callable[[Node], tuple[Node, Interval] | None]  # its affine argument, and its second derivative in that
    _jacobians: dict[Node, Pair | None] = field(default_factory=dict)

    def bounds(self, scalar: Node) -> Bounds:
        weights = {scalar: np.ones((2, 1))}
        zeros = np.zeros((self._columns,) * 2)
        sides: list[Pair | None] = [(zeros, zeros), (zeros, zeros)]
        is_quadratic = True
        for node in reversed(ancestors(scalar)):
            if (weight := weights.pop(node, None)) is None or not weight[1].any():
                continue
            if node.varies and not self.is_whole(node) and (links := self._links(node)):
                for operand, link in links:
                    weights[operand] = weights.get(operand, 0) + np.array([link.T @ weight[0], abs(link).T @ weight[1]])
                continue
            exact = self._quadratic(node, weight)
            is_quadratic &= exact is not None
            terms = (exact, exact) if exact else self._bounded(node, weight, zeros)
            sides = [
                side and term and (side[0] + term[0], side[1] + term[1])
                for side, term in zip(sides, terms, strict=True)
            ]
            if not any(sides):
                break
        return Bounds(sides[0], sides[1], is_quadratic)

    @property
    def _columns(self) -> int:
        return 1 + int(self.free.sum()) * (self.free.sum() <= MOST_PARAMETERS)

    def _quadratic(self, node: Node, weight: Array) -> Pair | None:
        if node.size > _MOST_ENTRIES:
            return None
        factors = node.operands * 2 if node.operation == "power" and node.detail == 2 else node.operands
        if own := self._jacobian(node):
            one = sparse.eye_array(1, self._columns, k=self._columns - 1, format="csr")[np.zeros(node.size, int)]
            pairs = [own, (one, one)]
        elif node.operation in ("multiply", "power") and len(factors) == 2:
            pairs = [pair for each in factors if (pair := self._jacobian(each, node))]
        else:
            return None
        if len(pairs) < 2:
            return None
        value, size = (_gram(a, w, b) for a, b, w in zip(*pairs, weight, strict=True))
        return value + value.T, size + size.T

    def _bounded(self, node: Node, weight: Array, zeros: Array) -> list[Pair | None]:
        known = self.known[node].map(lambda array: np.broadcast_to(array, node.shape))
        doubt = 8 * EPS * (weight[1] - abs(weight[0]))
        if node.operation == "largest":  # a softmax's shift is taken off in one term and put back in another
            doubt = where(weight[0] == 0, 0, doubt)
        scale = Interval((weight[0] - doubt).reshape(node.shape), (weight[0] + doubt).reshape(node.shape))
        if node.operation == "sorted":
            return [(zeros, zeros) if self._favours_largest(node, each) else None for each in (scale, -scale)]
        signs = scale * Interval(where(known.is_convex, 0, -inf), where(known.is_concave, 0, inf))
        sides: list[Pair | None] = [None if end.any() else (zeros, zeros) for end in (signs.low, signs.high)]
        if (found := self.bend(node)) and (pair := self._jacobian(found[0], node)):
            bend = scale * found[1]
            for side, end in enumerate([np.maximum(bend.low, signs.low), np.minimum(bend.high, signs.high)]):
                if np.isfinite(end := end.ravel()).all():
                    sides[side] = _gram(pair[0], end, pair[0]), _gram(pair[1], abs(end), pair[1])
        return sides

    def _favours_largest(self, node: Node, weight: Interval) -> bool:
        """A weighted sum of sorted values is the largest over their orders, if a larger one never weighs less."""
        (kind, ascends), x = node.detail, self.known[node.operands[0]]
        rising = np.atleast_1d(weight.low)[..., :: 1 if ascends else -1]
        unsigned, is_ordered = (rising >= 0).all(), (np.diff(rising) >= 0).all() and (weight.low == weight.high).all()
        is_convex = {
            "entries": x.is_affine | (x.is_convex & unsigned),
            "eigh": x.is_affine,
            "svd": x.is_affine & unsigned,
        }
        return bool(is_ordered and is_convex[kind].all())

    def _jacobian(self, node: Node, within: Node | None = None) -> Pair | None:
        """An affine node as a matrix that multiplies (w, 1), with a row for each entry of the node it is `within`."""
        for each in ancestors(node, lambda each: each.varies and each not in self._jacobians):
            if each not in self._jacobians:
                self._jacobians[each] = self._own_jacobian(each)
        pair = self._jacobians[node]
        if not (pair and within):
            return pair
        rows = positions(node, within.shape).ravel()
        too_large = np.diff(pair[1].indptr)[rows].sum() > 2 * _MOST_ENTRIES
        return None if too_large else (pair[0][rows], pair[1][rows])

    def _own_jacobian(self, node: Node) -> Pair | None:
        if node.size > _MOST_ENTRIES or self._columns == 1:
            return None
        if not node.varies or node.operation == "parameters":
            columns, values = np.full(node.size, self._columns - 1), self._value(node).ravel()
            if node.varies:
                own = slice(node.detail[0], node.detail[0] + node.size)
                columns = where(self.free[own], np.cumsum(self.free)[own] - 1, columns)
                values = where(self.free[own], 1, node.detail[1].low.ravel())
            return (matrix := _picking(columns, self._columns, values)), abs(matrix)
        links = self._links(node)
        pairs = [(link, pair) for operand, link in links if (pair := self._jacobians[operand])]
        if not links or len(pairs) < len(links):
            return None
        if sum(np.diff(pair[1].indptr)[link.indices].sum() for link, pair in pairs) > 2 * _MOST_ENTRIES:
            return None
        return sum(link @ pair[0] for link, pair in pairs), sum(abs(link) @ pair[1] for link, pair in pairs)

    def _links(self, node: Node) -> list[tuple[Node, sparse.csr_array]]:
        """A linear operation as a matrix for each operand. Nothing for any other."""
        operands = node.operands
        if max(each.size for each in (node, *operands)) > _MOST_ENTRIES:
            return []
        scaled: list[tuple[Node, Array]]
        match node.operation:
            case "add" | "given":
                scaled = [(each, 1.0) for each in operands[: 1 if node.operation == "given" else 2]]
            case "multiply" if not operands[0].varies:
                scaled = [(operands[1], self._value(operands[0]))]
            case "select" if not operands[0].varies:
                chosen = self._value(operands[0]).clip(0, 1)
                scaled = [(operands[1], 1 - chosen), (operands[2], chosen)]
            case "view":
                moved = moved_axes(positions(operands[0], operands[0].shape), node.detail)
                return [(operands[0], _picking(moved, node.size))]
            case "sum":
                return [(operands[0], _picking(positions(node, operands[0].shape), node.size).T.tocsr())]
            case "move" if node.detail is not None:
                edges = np.cumsum([0, *(each.size for each in operands)])
                link = _picking(node.detail, edges[-1])
                return [(each, link[:, a:b]) for each, a, b in zip(operands, edges, edges[1:], strict=False)]
            case _:
                return []
        if not all(np.isfinite(scale).all() for _, scale in scaled):
            return []
        return [(each, _picking(positions(each, node.shape), each.size, scale)) for each, scale in scaled]

    def _value(self, node: Node) -> np.ndarray:
        """Of a constant. NaN where it is not known, or where rows of data would have to be fetched."""
        if node.operation == "view":
            return moved_axes(self._value(node.operands[0]), node.detail)
        is_stored = node.operation == "constant" and not isinstance(node.detail, Interval)
        if is_stored and not (is_on_accelerator(node.detail) and node.size > self._columns**2):
            return np.asarray(node.detail, float).reshape(node.shape)
        low, high = self.known[node][:2]
        return np.broadcast_to(where(high - low <= 8 * EPS * abs(low), low / 2 + high / 2, np.nan), node.shape)


def _picking(index: Array, columns: int, scale: Array = 1.0) -> sparse.csr_array:
    entries = np.broadcast_to(scale, np.shape(index)).ravel(), np.ravel(index), np.arange(np.size(index) + 1)
    return sparse.csr_array(entries, shape=(np.size(index), columns), copy=True)


def _gram(a: sparse.csr_array, weights: Array, b: sparse.csr_array) -> np.ndarray:
    if a.shape[0] * a.shape[1] <= _MOST_ENTRIES:
        return a.toarray().T @ (weights[:, None] * b.toarray())
    return (a.T @ b.multiply(weights[:, None])).toarray()
