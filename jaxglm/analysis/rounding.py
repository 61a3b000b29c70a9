"""A function as it might have come out with other rounding errors.

Cancellation can turn a smooth loss into a staircase, which its values alone cannot tell from a true one such as
the zero-one loss. Moving the terms that cancel by one rounding error changes the first, and not the second.
Every term has a sign of its own, in loops and branches too, so no order of summing or fused multiply-add hides it.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxglm.arrays import Array
from jaxglm.tracing import apply_equation

CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
# Where a small relative error in an operand can become a large one in the result.
_AMPLIFIERS = {"add", "add_any", "sub", "log", "log1p", "reduce_sum", "cumsum", "dot_general"}

Equation: TypeAlias = Any  # a JaxprEqn, whose annotations hide the shapes of its variables
Term = tuple[Array, bool]  # a value, and whether it depends on the argument


def shaken(f: Callable[..., Array], signs: Array, x: Array, *fixed: Array) -> Array:
    """f(x, *fixed), with each term of a sum or a logarithm moved by a rounding error, as the `signs` say."""
    program = jax.make_jaxpr(lambda *arguments: f(*arguments))(x, *fixed)
    rotations = (jnp.roll(signs, -index) for index in itertools.count())
    return _evaluate(program, [(x, True), *((each, False) for each in fixed)], rotations)[0][0]


def scan_parts(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are the same at each step, and how many after those are carried."""
    body = equation.params["jaxpr"]
    whole = sum(each.aval.ndim == inner.ndim for each, inner in zip(equation.invars, body.in_avals, strict=True))
    carried = sum(each.aval.ndim == inner.ndim for each, inner in zip(equation.outvars, body.out_avals, strict=True))
    return whole - carried, carried


def _evaluate(program: Any, arguments: list[Term], signs: Iterator[Array]) -> list[Term]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {name: (value, False) for name, value in zip(jaxpr.constvars, constants, strict=True)}

    def read(names: Any) -> list[Term]:
        return [(name.val, False) if isinstance(name, Literal) else known[name] for name in names]

    for equation in jaxpr.eqns:
        terms, name, options = read(equation.invars), equation.primitive.name, equation.params
        varies = any(varies for _, varies in terms)
        if name in CALLS:
            results = _evaluate(options.get("jaxpr") or options["call_jaxpr"], terms, signs)
        elif varies and name in ("cond", "scan", "while"):
            results = [(value, True) for value in _through_control(equation, terms, signs)]
        else:
            operands = [
                _moved(value, next(signs)) if name in _AMPLIFIERS and moves else value for value, moves in terms
            ]
            results = [(value, varies) for value in apply_equation(equation, *operands)]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _through_control(equation: Equation, terms: list[Term], signs: Iterator[Array]) -> list[Array]:
    """The same branch or loop, built anew so that its body can read the signs."""
    options, values = equation.params, [value for value, _ in terms]

    def run(body: Any, fixed: list[Term], changing: list[Array]) -> list[Array]:
        return [value for value, _ in _evaluate(body, [*fixed, *((each, True) for each in changing)], signs)]

    if equation.primitive.name == "cond":
        return jax.lax.switch(values[0], [partial(run, branch, terms[1:], []) for branch in options["branches"]])
    if equation.primitive.name == "while":
        first, second = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        body = partial(run, options["body_jaxpr"], terms[first:second])
        return jax.lax.while_loop(
            lambda state: run(options["cond_jaxpr"], terms[:first], state)[0], body, values[second:]
        )
    fixed, carried = scan_parts(equation)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(options["jaxpr"], terms[:fixed], carry + rows)
        return results[:carried], results[carried:]

    start, rows = values[fixed : fixed + carried], values[fixed + carried :]
    return jax.tree.leaves(jax.lax.scan(step, start, rows, options["length"], options["reverse"]))


def _moved(value: Array, signs: Array) -> Array:
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    value = jnp.asarray(value)
    return value * (1 + jnp.resize(signs, value.shape).astype(value.dtype) * jnp.finfo(value.dtype).eps)
