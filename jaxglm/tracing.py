"""Recognise a user's function by what it computes.

JAX looks compiled code up by a function's identity. That is wrong in both directions: a new lambda of the same
formula compiles again, and an old one keeps a global variable's old value. So each call traces the function anew.
The program keys the compiled code, and the arrays that it closes over are arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from jaxglm.arrays import Array, PyTree
from jaxglm.errors import InputError

T = TypeVar("T")
Equation: TypeAlias = Any  # a JaxprEqn, whose annotations hide the shapes of its variables

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_ORDERS = 2  # custom derivative rules are compared up to this order
_MOST_EMBEDDED = 256  # entries of an array that a cache may keep inside a program


@dataclass(frozen=True)
class Program:
    fingerprint: Hashable
    cacheable: bool  # False if the program holds on to a user's data
    inputs: PyTreeDef
    outputs: PyTreeDef
    jaxpr: Jaxpr = field(compare=False)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Traced:
    """A function as it computed when `traced` saw it. It is a pytree, so `jit` takes it as an argument."""

    program: Program
    constants: list[Array]
    source: Callable[..., PyTree] | None = None  # flattening drops it where a cache could get it

    def __call__(self, *arguments: PyTree) -> PyTree:
        program, accepted = self.program, self.accepts(*arguments)
        # A derivative rule that closes over the function's own values works only where those are computed.
        if self.source is not None and not (accepted and program.cacheable):
            return self.source(*arguments)
        if not accepted:
            given = jax.tree.map(jax.typeof, arguments)
            raise TypeError(f"The function was traced for {self._examples}, but called with {given}.")
        results = jaxpr_as_fun(ClosedJaxpr(program.jaxpr, self.constants))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(program.outputs, results)

    def accepts(self, *arguments: PyTree) -> bool:
        leaves, structure = jax.tree.flatten(arguments)
        types = [(given.shape, given.dtype) for given in map(jax.typeof, leaves)]
        expected = [(example.shape, example.dtype) for example in map(_example, self.program.jaxpr.invars)]
        return structure == self.program.inputs and types == expected

    @property
    def results(self) -> PyTree:
        """Their shapes and dtypes."""
        return jax.tree.unflatten(self.program.outputs, map(_example, self.program.jaxpr.outvars))

    @property
    def is_scalar(self) -> bool:
        return isinstance(results := self.results, jax.ShapeDtypeStruct) and not results.shape

    @property
    def _examples(self) -> tuple[PyTree, ...]:
        return jax.tree.unflatten(self.program.inputs, map(_example, self.program.jaxpr.invars))

    def __eq__(self, other: object) -> bool:
        same_program = isinstance(other, Traced) and self.program == other.program
        return same_program and all(map(np.array_equal, self.constants, jax.tree.leaves(other)))

    def __hash__(self) -> int:
        return hash(self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.source, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._examples))

    def tree_flatten(self) -> tuple[list[Array], tuple[Program, Any]]:
        return self.constants, (self.program, None if self.program.cacheable else self.source)

    @classmethod
    def tree_unflatten(cls, static: tuple[Program, Any], constants: list[Array]) -> "Traced":
        return cls(static[0], list(constants), static[1])


def traced(function: Callable[..., PyTree], *examples: PyTree, orders: int = _ORDERS) -> Traced:
    """`function` as it is now, for arguments like `examples`, and for derivatives up to so many `orders`."""
    if isinstance(function, Traced) and function.accepts(*examples):
        return function
    require_integers_to_fit(examples)
    closed, results = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)
    if any(map(_hides_constants, closed.jaxpr.eqns)):
        closed = jax.make_jaxpr(partial(_inlined, closed))(*map(_example, closed.jaxpr.invars))
    # From JAX 0.12 on, a Jaxpr holds its constants unless it is given others.
    jaxpr = ClosedJaxpr(closed.jaxpr, list(map(_example, closed.jaxpr.constvars))).jaxpr
    try:
        fingerprint, cacheable = _of_equations(jaxpr, orders), True
    except _UncacheableError:
        fingerprint, cacheable = object(), False
    program = Program(fingerprint, cacheable, jax.tree.structure(examples), jax.tree.structure(results), jaxpr)
    return Traced(program, [jnp.asarray(constant) for constant in closed.consts], function)


def require_integers_to_fit(tree: PyTree) -> None:
    """Unless 64 bits are enabled, JAX silently keeps only the low 32 of NumPy's integers."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)]
    for given in map(np.asarray, leaves):
        if given.dtype not in (np.int64, np.uint64):
            continue
        lost = given[given != given.astype(jax.dtypes.canonicalize_dtype(given.dtype), copy=False)]
        if lost.size:
            raise InputError(
                f"The data hold {lost[0]}, which does not fit JAX's 32-bit integers. "
                "Convert them to floats, or enable jax_enable_x64."
            )


def _unpickled(source: Callable[..., PyTree], examples: tuple[PyTree, ...]) -> Traced:
    with jax.enable_x64(any(leaf.itemsize == 8 for leaf in jax.tree.leaves(examples))):
        return traced(source, *examples)


def jitted(
    solver: Callable[..., T], *functions: PyTree, compiler_options: dict[str, Any] | None = None, **static: Hashable
) -> Callable[..., T]:
    """`partial(solver, *functions, **static)` under `jit`, where `functions` are pytrees that may hold a `Traced`.

    Equal programs share their compilation, unless a cache would then keep a user's arrays alive.
    """
    jit = partial(jax.jit, compiler_options=compiler_options)
    if is_cacheable(functions):
        return partial(jit(solver, static_argnames=tuple(static)), *functions, **static)
    return jit(partial(solver, *functions, **static))


def is_cacheable(tree: PyTree) -> bool:
    """Whether a cache may keep the programs in this pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return all(node.program.cacheable for node in nodes if isinstance(node, Traced))


def _hides_constants(equation: JaxprEqn) -> bool:
    """A jitted function keeps what it closes over in a program of its own."""
    inner = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
    return inner is not None and (bool(inner.consts) or any(map(_hides_constants, inner.eqns)))


def _inlined(closed: ClosedJaxpr, *arguments: Array) -> list[Array]:
    """Evaluate a program, and step into the jitted functions that hide constants."""

    def evaluate(equation: Equation, operands: list[Array]) -> list[Array]:
        if _hides_constants(equation):
            return _inlined(equation.params["jaxpr"], *operands)
        return apply_equation(equation, *operands)

    return interpret(closed, arguments, evaluate)


def interpret(program: Any, arguments: Sequence[Any], rule: Callable[[Equation, list[Any]], list[Any]]) -> list[Any]:
    """The outputs of an open or closed jaxpr, where `rule(equation, operands)` gives the results of each equation."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: list[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def body_of(equation: Equation) -> Any:
    """The program that an equation calls, or None. Of a function with a custom derivative, that which gives values."""
    is_call = equation.primitive.name in _CALLS
    return (equation.params.get("jaxpr") or equation.params["call_jaxpr"]) if is_call else None


def scan_parts(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are the same at each step, and how many after those are carried."""
    body = equation.params["jaxpr"]
    whole = sum(each.aval.ndim == inner.ndim for each, inner in zip(equation.invars, body.in_avals, strict=True))
    carried = sum(each.aval.ndim == inner.ndim for each, inner in zip(equation.outvars, body.out_avals, strict=True))
    return whole - carried, carried


def apply_equation(equation: JaxprEqn, *operands: Array) -> list[Array]:
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _example(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype, weak_type=atom.aval.weak_type)


class _UncacheableError(Exception):
    """A program holds a large array, a tracer or a derivative rule that cannot be compared."""


# JAX reuses the programs of jitted functions, jax.numpy's among them.
_known: WeakKeyDictionary[Jaxpr, dict[int, Hashable]] = WeakKeyDictionary()


def _fingerprint(part: Any, orders: int) -> Hashable:
    """Of a program or any part of one. Printing would leave out nested constants and custom derivative rules."""
    if isinstance(part, tuple | list):
        return tuple(_fingerprint(item, orders) for item in part)
    if isinstance(part, ClosedJaxpr):  # from JAX 0.12 on, every Jaxpr is one
        return _of_equations(part.jaxpr, orders), _fingerprint(part.consts, orders)
    if isinstance(part, Jaxpr):
        return _of_equations(part, orders)
    if hasattr(part, "__array__") and not isinstance(part, type):
        if isinstance(part, jax.core.Tracer) or part.size > _MOST_EMBEDDED:
            raise _UncacheableError
        is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
        return part.dtype, part.shape, np.asarray(jax.random.key_data(part) if is_key else part).tobytes()
    return repr(part) if isinstance(part, float) else part  # 0.0 equals −0.0, and NaN nothing


def _of_equations(jaxpr: Jaxpr, orders: int) -> Hashable:
    """The equations, with the variables numbered in order."""
    known = _known.setdefault(jaxpr, {})
    if orders in known:
        return known[orders]
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def named(atom: Any) -> Hashable:
        return (atom.aval, _fingerprint(atom.val, orders)) if isinstance(atom, Literal) else numbers[atom]

    equations = tuple((e.primitive, *map(named, e.invars), _of_parameters(e, orders)) for e in jaxpr.eqns)
    types = tuple(variable.aval for variable in variables)
    known[orders] = len(jaxpr.constvars), types, equations, tuple(map(named, jaxpr.outvars))
    return known[orders]


def _of_parameters(equation: JaxprEqn, orders: int) -> Hashable:
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return tuple((name, _fingerprint(value, orders)) for name, value in sorted(equation.params.items()))
    function = _fingerprint(equation.params["call_jaxpr"], orders)
    if not orders:
        return function

    # The rule is a Python function that has not run yet. Differentiating runs it.
    def pulled_back(*operands: Array) -> PyTree:
        closed_over, own = operands[: equation.params["num_consts"]], operands[equation.params["num_consts"] :]
        results, pull_back = jax.vjp(partial(apply_equation, equation, *closed_over), *own)
        return pull_back(
            [r if jnp.issubdtype(r.dtype, jnp.inexact) else np.zeros(r.shape, jax.float0) for r in results]
        )

    try:
        rule = jax.make_jaxpr(pulled_back)(*map(_example, equation.invars))
    except Exception as error:  # a rule may refuse a derivative that the solver never asks for
        raise _UncacheableError from error
    return function, _fingerprint(rule, orders - 1)
