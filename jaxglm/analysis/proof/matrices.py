"""Matrices between which a scalar's Hessian lies, over the whole region.

The scalar is taken apart into a weighted sum of terms. A product of two affine functions gives its own matrix. A
function of one affine function gives the bounds on its second derivative. Any other term gives only a sign.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy import inf, where
from scipy import sparse

from jaxglm.analysis.proof.graph import Node, ancestors, moved_axes, positions
from jaxglm.analysis.proof.intervals import EPS, Interval
from jaxglm.analysis.proof.rules import Facts
from jaxglm.arrays import Array
from jaxglm.design.devices import is_on_accelerator

_MOST_PARAMETERS = 2048
_MOST_ENTRIES = 2**22


class Sum(NamedTuple):
    """An array, with the sum of the sizes of the terms that it came from, which shows what has cancelled."""

    value: Array
    size: Array

    def plus(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value, self.size + other.size)

    def after(self, link: sparse.sparray) -> "Sum":
        return Sum(link @ self.value, abs(link) @ self.size)

    @property
    def hessian(self) -> "Sum":
        """Of a bound, the part without the constant 1."""
        return Sum(self.value[:-1, :-1], self.size[:-1, :-1])


class Bounds(NamedTuple):
    """Each has a last row and column for the constant 1. None is no bound."""

    lower: Sum | None
    upper: Sum | None
    is_quadratic: bool = False  # then both are the matrix Q of the scalar's value ½·(w, 1)ᵀQ(w, 1)

    def plus(self, other: "Bounds") -> "Bounds":
        lower = self.lower.plus(other.lower) if self.lower and other.lower else None
        upper = self.upper.plus(other.upper) if self.upper and other.upper else None
        return Bounds(lower, upper, self.is_quadratic and other.is_quadratic)


def is_semidefinite(form: Sum, sign: int = 1) -> bool:
    """To the last digits of float64, whatever the units, and by a margin if terms have cancelled."""
    used = np.ix_(*[form.size.any(axis=0)] * 2)
    matrix, sizes = sign * form.value[used], form.size[used]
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
    _jacobians: dict[Node, Sum | None] = field(default_factory=dict)

    def bounds(self, scalar: Node) -> Bounds:
        """Each entry's weight is passed down through the linear operations, to the terms."""
        weights = {scalar: Sum(np.ones(1), np.ones(1))}
        total = Bounds(self._zero, self._zero, is_quadratic=True)
        for node in reversed(ancestors(scalar)):
            weight = weights.pop(node, None)
            if weight is None or not weight.size.any():
                continue
            links = self._links(node) if node.varies and not self.is_whole(node) else []
            for operand, link in links:
                weights[operand] = weight.after(link.T).plus(weights.get(operand, Sum(0, 0)))
            if not links:
                total = total.plus(self._quadratic(node, weight) or self._bounded(node, weight))
            if not (total.lower or total.upper):
                break
        return total

    @property
    def _columns(self) -> int:
        """One for each free parameter, unless they are too many, and one for the constant 1."""
        count = int(self.free.sum())
        return 1 + count if count <= _MOST_PARAMETERS else 1

    @property
    def _zero(self) -> Sum:
        zeros = np.broadcast_to(0.0, (self._columns, self._columns))
        return Sum(zeros, zeros)

    def _quadratic(self, node: Node, weight: Sum) -> Bounds | None:
        """If the node is affine, or a product of two affine factors."""
        if node.size > _MOST_ENTRIES:
            return None
        if first := self._jacobian(node):
            one = _picking(np.full(node.size, self._columns - 1), self._columns)
            second: Sum | None = Sum(one, one)
        elif node.operation == "multiply" or (node.operation == "power" and node.detail == 2):
            first, second = self._jacobian(node.operands[0], node), self._jacobian(node.operands[-1], node)
        if not (first and second):
            return None
        half = _gram(first, weight, second)
        form = half.plus(Sum(half.value.T, half.size.T))
        return Bounds(form, form, is_quadratic=True)

    def _bounded(self, node: Node, weight: Sum) -> Bounds:
        doubt = 8 * EPS * (weight.size - abs(weight.value))
        if node.operation == "largest":  # a softmax's shift is taken off in one term and put back in another
            doubt = where(weight.value == 0, 0, doubt)
        scale = Interval((weight.value - doubt).reshape(node.shape), (weight.value + doubt).reshape(node.shape))
        if node.operation == "sorted":
            lower, upper = (self._zero if self._favours_largest(node, each) else None for each in (scale, -scale))
            return Bounds(lower, upper)
        known = self.known[node].broadcast(node.shape)
        signs = scale * Interval(where(known.is_convex, 0, -inf), where(known.is_concave, 0, inf))
        sides = [None if end.any() else self._zero for end in signs.ends]
        if (found := self.bend(node)) and (argument := self._jacobian(found[0], node)):
            bend = scale * found[1]
            for side, end in enumerate([np.maximum(bend.low, signs.low), np.minimum(bend.high, signs.high)]):
                if np.isfinite(end).all():
                    sides[side] = _gram(argument, Sum(end.ravel(), abs(end).ravel()), argument)
        return Bounds(sides[0], sides[1])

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

    def _jacobian(self, node: Node, within: Node | None = None) -> Sum | None:
        """An affine node as a matrix that multiplies (w, 1), with a row for each entry of the node it is `within`."""
        for each in ancestors(node, lambda each: each.varies and each not in self._jacobians):
            if each not in self._jacobians:
                self._jacobians[each] = self._own_jacobian(each)
        if within is None:
            return self._jacobians[node]
        return self._combined([(node, _picking(positions(node, within.shape), node.size))])

    def _own_jacobian(self, node: Node) -> Sum | None:
        if node.size > _MOST_ENTRIES or self._columns == 1:
            return None
        if node.varies and node.operation != "parameters":
            return self._combined(self._links(node))
        columns, values = np.full(node.size, self._columns - 1), self._value(node).ravel()
        if node.varies:  # a parameter that is held fixed is a constant
            own = slice(node.detail.first, node.detail.first + node.size)
            columns = where(self.free[own], np.cumsum(self.free)[own] - 1, columns)
            values = where(self.free[own], 1, node.detail.box.low.ravel())
        matrix = _picking(columns, self._columns, values)
        return Sum(matrix, abs(matrix))

    def _combined(self, links: list[tuple[Node, sparse.csr_array]]) -> Sum | None:
        """Σ link × Jacobian, if all those nodes have one, and the result is not too large."""
        parts = [(jacobian, link) for node, link in links if (jacobian := self._jacobians[node])]
        entries = sum(np.diff(jacobian.size.indptr)[link.indices].sum() for jacobian, link in parts)
        if not links or len(parts) < len(links) or entries > 2 * _MOST_ENTRIES:
            return None
        return reduce(Sum.plus, (jacobian.after(link) for jacobian, link in parts))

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
        low, high = self.known[node].range.ends
        return np.broadcast_to(where(high - low <= 8 * EPS * abs(low), low / 2 + high / 2, np.nan), node.shape)


def _picking(index: Array, columns: int, scale: Array = 1.0) -> sparse.csr_array:
    entries = np.broadcast_to(scale, np.shape(index)).ravel(), np.ravel(index), np.arange(np.size(index) + 1)
    return sparse.csr_array(entries, shape=(np.size(index), columns), copy=True)


def _gram(a: Sum, weights: Sum, b: Sum) -> Sum:
    """aᵀdiag(weights)b, for sparse a and b."""

    def product(a: sparse.csr_array, weights: Array, b: sparse.csr_array) -> np.ndarray:
        if a.shape[0] * a.shape[1] <= _MOST_ENTRIES:
            return a.toarray().T @ (weights[:, None] * b.toarray())
        return (a.T @ b.multiply(weights[:, None])).toarray()

    return Sum(*map(product, a, weights, b))
