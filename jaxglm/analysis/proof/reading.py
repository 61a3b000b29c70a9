"""From a jaxpr to a graph. What does not depend on the parameters is computed; what has no rule becomes "unknown"."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxglm.analysis.proof import algebra
from jaxglm.analysis.proof.graph import Axes, Node, Order, Site, attribute, constant, make, move, positions, view
from jaxglm.analysis.proof.wording import LIBRARIES
from jaxglm.arrays import Array
from jaxglm.tracing import Equation, apply_equation, body_of, interpret, scan_parts

_MOST_UNROLLED = 256
_MOST_COEFFICIENTS = 2**22
# Primitives that only copy entries, and the operands that they copy from.
_MOVES = dict.fromkeys(
    ["reshape", "slice", "rev", "concatenate", "pad", "split", "stack", "unstack", "tile"], slice(None)
)
_MOVES |= {"gather": slice(1), "dynamic_slice": slice(1), "dynamic_update_slice": slice(2), "scatter": slice(0, 3, 2)}
# Primitives that are affine in any one of these sets of operands.
_LINEAR = {
    "cumsum": [{0}],
    "reduce_window_sum": [{0}],
    "scatter-add": [{0, 2}],
    "conv_general_dilated": [{0}, {1}],
    "triangular_solve": [{1}],
}

Value: TypeAlias = Any  # a node, or a concrete array


def read(program: Any, arguments: Sequence[Value], site: Site | None = None, *, verbatim: bool = False) -> list[Value]:
    """The program's outputs. Read `verbatim`, for comparison, nothing in it is computed or recognised."""
    return interpret(program, arguments, partial(_equation, site=site, verbatim=verbatim))


def _equation(equation: Equation, operands: list[Value], *, site: Site | None, verbatim: bool) -> list[Value]:
    """`site` is the user's call of a library function that holds this equation."""
    if not (verbatim or equation.effects or any(isinstance(each, Node) for each in operands)):
        return apply_equation(equation, *operands)
    kind, traceback = equation.primitive.name, equation.source_info.traceback
    results: list[Value] | None
    if body := body_of(equation):
        name, _, path = (getattr(body, "jaxpr", body).debug_info.func_src_info or "").partition(" at ")
        if not site and path.startswith(LIBRARIES):  # its program is cached, with the lines of whoever called it first
            site = Site(name.lstrip("_"), traceback)
        meaning = None if verbatim else _recognised(name.lstrip("_"), body, operands, site)
        results = [meaning] if meaning else read(body, operands, site, verbatim=verbatim)
    elif kind == "cond" and not verbatim:
        branches = [read(branch, operands[1:], site) for branch in equation.params["branches"]]
        results = [algebra.select(*map(constant, (operands[0], *cases))) for cases in zip(*branches, strict=True)]
    elif kind == "scan" and not verbatim:
        results = _loop(equation, operands, site)
    else:
        results = _primitive(equation, operands)
    results = results or _unknown(equation, operands, verbatim)
    for result in results:
        if isinstance(result, Node):
            attribute(result, site or Site(kind, traceback))
    outputs = zip((each.aval for each in equation.outvars), results, strict=True)
    return [np.zeros(aval.shape, aval.dtype) if 0 in getattr(aval, "shape", ()) else each for aval, each in outputs]


def _unknown(equation: Equation, operands: list[Value], verbatim: bool = False) -> list[Node]:
    """A body that is read `verbatim` is compared with one for scalars, so its shapes follow from the operands."""
    nodes, key = list(map(constant, operands)), (equation.primitive, *sorted(equation.params.items()))
    shapes = [None if verbatim else getattr(each.aval, "shape", ()) for each in equation.outvars]
    return [make("unknown", *nodes, shape=shape, key=(index, key)) for index, shape in enumerate(shapes)]


def _recognised(name: str, body: Any, operands: list[Value], site: Site | None) -> Node | None:
    """The meaning of a known function, if this body makes the very same graph of these operands."""
    results = [each.aval for each in getattr(body, "jaxpr", body).outvars]
    for claimed, function, meaning in algebra.FUNCTIONS:
        is_alike = claimed == name and len(operands) == meaning.__code__.co_argcount and len(results) == 1
        if is_alike and _is_real(results[0].dtype):
            with suppress(ValueError):  # if the operands do not broadcast as they stand
                [expected] = read(_reference(function, len(operands), results[0].dtype), operands, site, verbatim=True)
                if read(body, operands, site, verbatim=True)[0] is expected:
                    return meaning(*map(constant, operands))
    return None


@cache
def _reference(function: Callable[..., Array], count: int, dtype: np.dtype) -> Any:
    return jax.make_jaxpr(lambda *arguments: function(*arguments))(*[np.ones((), dtype)] * count)


def _loop(equation: Equation, operands: list[Value], site: Site | None) -> list[Value] | None:
    """A scan without a carry is a `vmap`. A short one with a carry is unrolled."""
    step, length = jaxpr_as_fun(equation.params["jaxpr"]), equation.params["length"]
    shared, carried = scan_parts(equation)
    whole = shared + carried

    def unrolled(*arguments: Array) -> list[Array]:
        fixed, carry, outputs = arguments[:shared], arguments[shared:whole], {}
        for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
            results = step(*fixed, *carry, *(rows[index] for rows in arguments[whole:]))
            carry, outputs[index] = results[:carried], results[carried:]
        return [*carry, *map(jnp.stack, zip(*(outputs[index] for index in range(length)), strict=True))]

    if equation.effects or not length or ((carried or whole == len(operands)) and length > _MOST_UNROLLED):
        return None
    mapped = jax.vmap(step, [None] * whole + [0] * (len(operands) - whole))
    function = unrolled if carried or whole == len(operands) else mapped
    examples = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in equation.invars]
    return read(jax.make_jaxpr(function)(*examples), operands, site)


def _primitive(equation: Equation, operands: list[Value]) -> list[Node] | None:
    if equation.effects or not operands or not equation.outvars:
        return None
    name, result, nodes = equation.primitive.name, equation.outvars[0].aval, list(map(constant, operands))
    varying = [each.aval.dtype for each, node in zip(equation.invars, nodes, strict=True) if node.varies]
    if _is_real(result.dtype) and any(_is_real(dtype) and not np.can_cast(dtype, result.dtype) for dtype in varying):
        return None  # rounding to fewer digits makes a staircase
    if name in _MOVES and not equation.params.get("update_jaxpr"):
        return _moved(equation, operands)
    node = _of_any_numbers(equation, nodes)
    if node is None and _is_real(result.dtype) and _is_real(equation.invars[0].aval.dtype):  # whole numbers wrap around
        if name in ("sort", "top_k", "eigh", "svd"):
            return _ordered(equation, nodes[0])
        node = _linear(equation, operands) if name in _LINEAR else _of_real_numbers(equation, nodes)
    return None if node is None else [node]


def _is_real(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _of_any_numbers(equation: Equation, nodes: list[Node]) -> Node | None:
    name, options = equation.primitive.name, equation.params
    first, result = equation.invars[0].aval, equation.outvars[0].aval
    if name == "convert_element_type":
        return nodes[0] if _is_real(result.dtype) or first.dtype in (bool, result.dtype) else None
    if name in ("broadcast_in_dim", "transpose", "squeeze"):
        order = options.get("permutation") or np.delete(np.arange(first.ndim), options.get("dimensions", ()))
        places = options.get("broadcast_dimensions", range(result.ndim))
        return view(nodes[0], {int(a) - first.ndim: int(b) - result.ndim for a, b in zip(order, places, strict=True)})
    if name == "dot_general" and _is_real(result.dtype):  # a mask or counts may come as they are
        return _product(equation, *nodes)
    own = algebra.ARITHMETIC if _is_real(result.dtype) else algebra.LOGIC if first.dtype == bool else {}
    rule = algebra.ORDERINGS.get(name) or own.get(name)
    return rule(*nodes) if rule else None


def _of_real_numbers(equation: Equation, nodes: list[Node]) -> Node | None:
    name, options, first = equation.primitive.name, equation.params, equation.invars[0].aval
    if name in ("pow", "integer_pow"):
        exponent = nodes[1] if name == "pow" else constant(options["y"])
        return algebra.raised(nodes[0], exponent, equation.outvars[0].aval.dtype)
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return _reduced(name, nodes[0], tuple(axis - first.ndim for axis in options["axes"]), first.shape)
    if name == "cumlogsumexp":
        sums = _linear(equation.replace(primitive=jax.lax.cumsum_p), [algebra.exp(nodes[0])])
        return sums and algebra.log(sums)
    return None


def _moved(equation: Equation, operands: list[Value]) -> list[Node] | None:
    """Run the primitive on the entries' positions, to see where they go."""
    copied, arguments = range(len(operands))[_MOVES[equation.primitive.name]], list(operands)
    sources = [constant(operands[index]) for index in copied]
    for index, source, start in zip(copied, sources, np.cumsum([0] + [s.size for s in sources]), strict=False):
        arguments[index] = positions(source, equation.invars[index].aval.shape, start)
    if any(isinstance(each, Node) for each in arguments):
        return None
    options, fill = dict(equation.params), equation.params.get("fill_value")
    if equation.primitive.name == "slice":  # the commonest, and JAX would compile for each
        bounds = options["start_indices"], options["limit_indices"], options["strides"] or [1] * arguments[0].ndim
        return [move(sources, arguments[0][tuple(map(slice, *bounds))])]
    if "fill_value" in options:
        options["fill_value"] = sum(source.size for source in sources)
    results = apply_equation(equation.replace(params=options), *arguments)
    if "fill_value" in options and (results[0] == options["fill_value"]).any():
        sources.append(constant(np.nan if fill is None else fill))
    return [move(sources, index) for index in results]


def _product(equation: Equation, left: Node, right: Node) -> Node:
    """As a broadcast product with the axes [batch, left's own, right's own, contracted], and its sum."""
    (contracted, batch), shapes = equation.params["dimension_numbers"], [each.aval.shape for each in equation.invars]
    shape = (*equation.outvars[0].aval.shape, *(shapes[0][axis] for axis in contracted[0]))
    factors, summed, start = [], tuple(range(-len(contracted[0]), 0)), len(batch[0])
    for node, own, shared, inner in zip((left, right), shapes, batch, contracted, strict=True):
        free = [axis for axis in range(len(own)) if axis not in (*shared, *inner)]
        places = [*np.r_[: len(shared), start : start + len(free)] - len(shape), *summed]
        moves = zip((*shared, *free, *inner), places, strict=True)
        factors.append(view(node, {axis - len(own): int(place) for axis, place in moves}))
        start += len(free)
    return _total(algebra.multiply(*factors), summed, shape)


def _reduced(name: str, x: Node, axes: Axes, shape: tuple[int, ...]) -> Node | None:
    if name == "reduce_sum":
        return _total(x, axes, shape)
    if name == "reduce_prod" or (x.operation == "sorted" and axes == (-1,)):
        kept = [axis for axis in range(-len(shape), 0) if axis not in axes]
        index = positions(x, shape).transpose(*axes, *kept).reshape(-1, *(shape[axis] for axis in kept))
        if name == "reduce_prod":
            return reduce(algebra.multiply, (move([x], row) for row in index)) if len(index) <= _MOST_UNROLLED else None
        return move([x], index[-1 if (name == "reduce_max") == x.detail.ascends else 0])
    sign = 1 if name == "reduce_max" else -1
    return _without(axes, shape, algebra.multiply(sign, algebra.largest(algebra.multiply(sign, x), axes)))


def _total(x: Node, axes: Axes, shape: tuple[int, ...]) -> Node:
    return _without(axes, shape, algebra.total(x, axes, shape))


def _without(axes: Axes, shape: tuple[int, ...], x: Node) -> Node:
    """Drop the axes that a reduction has left with length 1."""
    kept = [axis for axis in range(-len(shape), 0) if axis not in axes]
    return view(x, dict(zip(kept, range(-len(kept), 0), strict=True)))


def _linear(equation: Equation, operands: list[Value]) -> Node | None:
    """As a product with the primitive's own matrix."""
    varying = {index: equation.invars[index].aval for index, each in enumerate(operands) if isinstance(each, Node)}
    shape = equation.outvars[0].aval.shape
    too_large = math.prod(shape) * sum(aval.size for aval in varying.values()) > _MOST_COEFFICIENTS
    if too_large or not any(varying.keys() <= allowed for allowed in _LINEAR[equation.primitive.name]):
        return None

    def run(given: dict[int, Array]) -> Array:
        return apply_equation(equation, *(given.get(index, each) for index, each in enumerate(operands)))[0]

    zeros = {index: jnp.zeros(aval.shape, aval.dtype) for index, aval in varying.items()}
    result = constant(run(zeros))
    for index, matrix in jax.jit(jax.jacfwd(run))(zeros).items():
        product, axes = algebra.multiply(matrix, operands[index]), tuple(range(-varying[index].ndim, 0))
        result = algebra.add(result, _total(product, axes, matrix.shape))
    return result


def _ordered(equation: Equation, x: Node) -> list[Node] | None:
    """Sorted entries, eigenvalues or singular values."""
    name, options, shape = equation.primitive.name, equation.params, equation.invars[0].aval.shape
    results = _unknown(equation, [x])
    is_last = options.get("dimension", options.get("axis", -1)) in (-1, len(shape) - 1)
    if name in ("sort", "top_k") and is_last and len(equation.invars) == 1:
        entries = make("sorted", x, detail=Order("entries", ascends=name == "sort"), shape=shape)
        results[0] = entries if name == "sort" else move([entries], positions(entries, shape)[..., : options["k"]])
    elif name in ("eigh", "svd") and not options.get("subset_by_index") and options.get("sort_eigenvalues", True):
        index = int(name == "eigh")
        key, shape = (results[index], shape), equation.outvars[index].aval.shape
        results[index] = make("sorted", x, detail=Order(name, ascends=name == "eigh"), shape=shape, key=key)
    else:
        return None
    return results
