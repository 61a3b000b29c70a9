"""A program as a graph of a few operations on real arrays. Equal expressions are the same node.

Shapes broadcast as NumPy's do, and axes count from the end. A node has no leading axes of length 1. Besides the
elementwise operations of mathematics there are these:

    given(x, ...)          x, where the other operands are defined: what is left when terms cancel
    step(x)                1 where x > 0, or x ≥ 0 unless the detail says that it is strict
    test(...)              0 or 1, by a test for NaN or infinity
    entropy(e, x, y)       e, which is x·log(x/y); the detail says whether x may be 0
    view(x), move(...)     the same entries: with the axes in other places, or picked by an index
    sum(x), largest(x)     along the axes in the detail
    sorted(x)              see `Order`
    unknown(...)           anything that has no rule
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.proof.intervals import Interval
from jaxglm.arrays import Array
from jaxglm.design.devices import is_on_accelerator

MOST_ENTRIES = 2**17  # beyond this, whole rows share one description
_MOST_FETCHED = 1024
_WHOLE_ARRAY = {"parameters", "constant", "unknown", "view", "move", "sum", "largest", "sorted"}

Axes = tuple[int, ...]


class Site(NamedTuple):
    name: str  # of a primitive, or of the library's jitted function that holds it
    traceback: Any


class Parameters(NamedTuple):
    """The detail of a leaf of the parameters."""

    box: Interval
    first: int  # its place among the flattened parameters


class Order(NamedTuple):
    """The detail of values that are sorted along the last axis."""

    kind: str  # "entries", or the eigenvalues of "eigh", or the singular values of "svd"
    ascends: bool


@dataclass(eq=False, repr=False)
class Node:
    operation: str
    operands: tuple["Node", ...]
    shape: tuple[int, ...]
    detail: Any  # an exponent, axes, an array: whatever else the operation needs
    varies: bool  # with the parameters
    site: Site | None = None
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_elementwise(self) -> bool:
        return self.operation not in _WHOLE_ARRAY

    @property
    def number(self) -> float | None:
        """Its value, if it is a single known number."""
        return self.detail if self.operation == "constant" and isinstance(self.detail, float) else None


_nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def make(operation: str, *operands: Node, detail: Any = None, shape: Any = None, key: Hashable = None) -> Node:
    """`key` stands for a detail that cannot be hashed."""
    shape = stripped(np.broadcast_shapes(*(each.shape for each in operands)) if shape is None else shape)
    key = (operation, operands, shape, detail if key is None else key)
    if (node := _nodes.get(key)) is None:
        varies = operation == "parameters" or any(each.varies for each in operands)
        node = _nodes[key] = Node(operation, operands, shape, detail, varies)
    return node


def attribute(node: Node, site: Site) -> None:
    """Give the site to the node, and to whatever new nodes it was made from."""
    for each in ancestors(node, lambda each: not each.site):
        each.site = each.site or site


def stripped(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(itertools.dropwhile(lambda length: length == 1, shape))


def is_large(array: Array) -> bool:
    """Too large to fetch or to compare."""
    return bool(np.size(array) > (_MOST_FETCHED if is_on_accelerator(array) else MOST_ENTRIES))


def parameters(box: Interval, first: int = 0) -> Node:
    return make("parameters", detail=Parameters(box, first), shape=box.low.shape, key=object())


def constant(value: Array) -> Node:
    if isinstance(value, Node):
        return value
    dtype = getattr(value, "dtype", float)
    if not (np.size(value) and any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))):
        return make("unknown", shape=np.shape(value), key=object())
    if is_large(value):
        return make("constant", detail=value, shape=value.shape, key=("large", id(value)))
    value = np.asarray(value, float)
    if (value == value.flat[0]).all():
        return make("constant", detail=float(value.flat[0]))
    return make("constant", detail=value, shape=value.shape, key=value.tobytes())


def view(node: Node, places: dict[int, int]) -> Node:
    """The node with each of its axes in another place.

    Views sink below elementwise operations, so that broadcasting and `vmap` do not hide what is equal.
    """
    viewed: dict[Node, Node] = {}
    for each in ancestors(node, lambda each: each.is_elementwise):
        moves = {axis: places.get(axis, axis) for axis in range(-len(each.shape), 0) if each.shape[axis] > 1}
        source = each
        if each.operation == "view":
            source, moves = each.operands[0], {axis: moves[place] for axis, place in each.detail}
        if all(axis == place for axis, place in moves.items()):
            viewed[each] = source
        elif each.is_elementwise:
            viewed[each] = make(each.operation, *(viewed[operand] for operand in each.operands), detail=each.detail)
        else:
            pairs = tuple(moves.items())
            shape = moved_axes(np.broadcast_to(0, source.shape), pairs).shape
            viewed[each] = make("view", source, detail=pairs, shape=shape)
        viewed[each].site = viewed[each].site or each.site
    return viewed[node]


def moved_axes(array: np.ndarray, pairs: tuple[tuple[int, int], ...]) -> np.ndarray:
    array = np.moveaxis(with_rank(array, -np.min(pairs)), *zip(*pairs, strict=True))
    return array.reshape(stripped(array.shape))


def with_rank(array: np.ndarray, rank: int) -> np.ndarray:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def reduction(operation: str, node: Node, axes: Axes) -> Node:
    """A "sum" or the "largest" along some axes, which stay with length 1."""
    axes = tuple(axis for axis in axes if spans(node, (axis,)))
    shape = [1 if axis in axes else node.shape[axis] for axis in range(-len(node.shape), 0)]
    return make(operation, node, detail=axes, shape=shape) if axes else node


def spans(node: Node, axes: Axes) -> bool:
    return any(-axis <= len(node.shape) and node.shape[axis] > 1 for axis in axes)


def move(sources: list[Node], index: Array) -> Node:
    """The entries that `index` picks from the flattened sources. Of a large index only the shape is kept."""
    if is_large(index):
        return make("move", *sources, shape=index.shape, key=object())
    index = np.asarray(index).reshape(stripped(index.shape))
    return make("move", *sources, detail=index, shape=index.shape, key=index.tobytes())


def positions(node: Node, shape: tuple[int, ...], first: int = 0) -> np.ndarray:
    """Which of the node's entries is at each place of an array that it is broadcast to."""
    return np.broadcast_to(np.arange(first, first + node.size, dtype=np.int32).reshape(node.shape), shape)


def ancestors(node: Node, through: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The node and all that it is made from, operands first, as far as `through` lets one pass."""
    found, waiting = {node}, [node]
    while waiting:
        if through(each := waiting.pop()):
            waiting += (fresh := set(each.operands) - found)
            found |= fresh
    return sorted(found, key=lambda each: each.age)
