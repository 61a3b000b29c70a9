"""Recognise a user's function by what it computes.

JAX looks compiled code up by a function's identity. That is wrong in both directions: a new lambda of the same
formula compiles again, and an old one keeps a global variable's old value. So each call traces the function anew.
The program keys the compiled code, and the arrays that it closes over are arguments.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from jaxglm.arrays import Array, PyTree

T = TypeVar("T")

_ORDERS = 2  # custom derivative rules are compared up to this order
_MOST_EMBEDDED = 256  # entries of an array that a cache may keep inside a program


class Fingerprint(NamedTuple):
    key: Hashable
    cacheable: bool = True  # False if the program holds on to a user's data


@dataclass(frozen=True)
class Program:
    fingerprint: Fingerprint
    inputs: PyTreeDef
    outputs: PyTreeDef
    jaxpr: Jaxpr = field(compare=False)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Traced:
    """A function as it computed when `traced` saw it. It is a pytree, so `jit` takes it as an argument."""

    program: Program
    constants: list[Array]
    source: Callable[..., PyTree] | None = None  # flattening drops it, so that it never enters a cache

    def __call__(self, *arguments: PyTree) -> PyTree:
        program, accepted = self.program, self.accepts(*arguments)
        # A derivative rule that closes over the function's own values works only where those are computed.
        if self.source is not None and not (accepted and program.fingerprint.cacheable):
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
    def is_scalar(self) -> bool:
        results = [_example(atom).shape for atom in self.program.jaxpr.outvars]
        return self.program.outputs == jax.tree.structure(0) and results == [()]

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

    def tree_flatten(self) -> tuple[list[Array], Program]:
        return self.constants, self.program

    @classmethod
    def tree_unflatten(cls, program: Program, constants: list[Array]) -> "Traced":
        return cls(program, list(constants))


def traced(function: Callable[..., PyTree], *examples: PyTree, orders: int = _ORDERS) -> Traced:
    """`function` as it is now, for arguments like `examples`, and for derivatives up to so many `orders`."""
    if isinstance(function, Traced) and function.accepts(*examples):
        return function
    closed, results = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)
    if any(map(_hides_constants, closed.jaxpr.eqns)):
        closed = jax.make_jaxpr(partial(_inlined, closed))(*map(_example, closed.jaxpr.invars))
    structures = jax.tree.structure(examples), jax.tree.structure(results)
    # From JAX 0.12 on, a Jaxpr holds its constants unless it is given others.
    jaxpr = ClosedJaxpr(closed.jaxpr, list(map(_example, closed.jaxpr.constvars))).jaxpr
    program = Program(_of_equations(jaxpr, orders), *structures, jaxpr)
    return Traced(program, [jnp.asarray(constant) for constant in closed.consts], function)


def _unpickled(source: Callable[..., PyTree], examples: tuple[PyTree, ...]) -> Traced:
    with jax.enable_x64(any(leaf.itemsize == 8 for leaf in jax.tree.leaves(examples))):
        return traced(source, *examples)


def jitted(solver: Callable[..., T], *functions: PyTree, **static: Hashable) -> Callable[..., T]:
    """`partial(solver, *functions, **static)` under `jit`, where `functions` are pytrees that may hold a `Traced`.

    Equal programs share their compilation, unless a cache would then keep a user's arrays alive.
    """
    nodes = jax.tree.leaves(functions, is_leaf=lambda node: isinstance(node, Traced))
    if all(node.program.fingerprint.cacheable for node in nodes if isinstance(node, Traced)):
        return partial(jax.jit(solver, static_argnames=tuple(static)), *functions, **static)
    return jax.jit(partial(solver, *functions, **static))


def _hides_constants(equation: JaxprEqn) -> bool:
    """A jitted function keeps what it closes over in a program of its own."""
    inner = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
    return inner is not None and (bool(inner.consts) or any(map(_hides_constants, inner.eqns)))


def _inlined(closed: ClosedJaxpr, *arguments: Array) -> list[Array]:
    """Evaluate a program, and step into the jitted functions that hide constants."""
    values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: list[Any]) -> list[Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in closed.jaxpr.eqns:
        run = (
            partial(_inlined, equation.params["jaxpr"])
            if _hides_constants(equation)
            else partial(apply_equation, equation)
        )
        values.update(zip(equation.outvars, run(*read(equation.invars)), strict=True))
    return read(closed.jaxpr.outvars)


def apply_equation(equation: JaxprEqn, *operands: Array) -> list[Array]:
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _example(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype, weak_type=atom.aval.weak_type)


# JAX reuses the programs of jitted functions, jax.numpy's among them.
_known: WeakKeyDictionary[Jaxpr, dict[int, Fingerprint]] = WeakKeyDictionary()


def _fingerprint(part: Any, orders: int) -> Fingerprint:
    """Of a program or any part of one. Printing would leave out nested constants and custom derivative rules."""
    if isinstance(part, ClosedJaxpr):  # from JAX 0.12 on, every Jaxpr is one
        return _fingerprint((_of_equations(part.jaxpr, orders), *part.consts), orders)
    if isinstance(part, Jaxpr):
        return _of_equations(part, orders)
    if isinstance(part, Fingerprint):
        return part
    if isinstance(part, tuple | list):
        parts = [_fingerprint(item, orders) for item in part]
        return Fingerprint(tuple(item.key for item in parts), all(item.cacheable for item in parts))
    if hasattr(part, "__array__") and not isinstance(part, type):
        if isinstance(part, jax.core.Tracer) or part.size > _MOST_EMBEDDED:
            return Fingerprint(object(), cacheable=False)
        is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
        return Fingerprint(
            (part.dtype, part.shape, np.asarray(jax.random.key_data(part) if is_key else part).tobytes())
        )
    return Fingerprint(repr(part) if isinstance(part, float) else part)  # 0.0 equals −0.0, and NaN nothing


def _of_equations(jaxpr: Jaxpr, orders: int) -> Fingerprint:
    known = _known.setdefault(jaxpr, {})
    if orders not in known:
        known[orders] = _fingerprint(_listing(jaxpr, orders), orders)
    return known[orders]


def _listing(jaxpr: Jaxpr, orders: int) -> list[Any]:
    """The equations, with the variables numbered in order."""
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def named(atoms: list[Any]) -> list[Any]:
        return [(atom.aval, atom.val) if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    equations = [(e.primitive, named(e.invars), _parameters(e, orders)) for e in jaxpr.eqns]
    return [len(jaxpr.constvars), Fingerprint(tuple(v.aval for v in variables)), equations, named(jaxpr.outvars)]


def _parameters(equation: JaxprEqn, orders: int) -> list[Any]:
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return sorted(equation.params.items())
    if not orders:
        return [equation.params["call_jaxpr"]]

    # The rule is a Python function that has not run yet. Differentiating runs it.
    def pulled_back(*operands: Array) -> PyTree:
        closed_over, own = operands[: equation.params["num_consts"]], operands[equation.params["num_consts"] :]
        results, pull_back = jax.vjp(partial(apply_equation, equation, *closed_over), *own)
        return pull_back(
            [r if jnp.issubdtype(r.dtype, jnp.inexact) else np.zeros(r.shape, jax.float0) for r in results]
        )

    try:
        rule = _fingerprint(jax.make_jaxpr(pulled_back)(*map(_example, equation.invars)), orders - 1)
    except Exception:  # a rule may refuse a derivative that the solver never asks for
        rule = Fingerprint(object(), cacheable=False)
    return [equation.params["call_jaxpr"], rule]
