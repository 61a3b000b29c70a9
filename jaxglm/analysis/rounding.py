"""A function as it might have come out with other rounding errors.

Cancellation can turn a smooth loss into a staircase, which its values alone cannot tell from a true one such as
the zero-one loss. Moving the terms that cancel by one rounding error changes the first, and not the second.
Every term has a sign of its own, in loops and branches too, so no order of summing or fused multiply-add hides it.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array
from jaxglm.tracing import Equation, apply_equation, body_of, interpret, scan_parts

# Where a small relative error in an operand can become a large one in the result.
_AMPLIFIERS = {"add", "add_any", "sub", "log", "log1p", "reduce_sum", "cumsum", "dot_general"}


class _Varying(NamedTuple):
    """A value that depends on the argument. Others stay bare."""

    value: Array


def shaken(f: Callable[..., Array], signs: Array, x: Array, *fixed: Array) -> Array:
    """f(x, *fixed), with each term of a sum or a logarithm moved by a rounding error, as the `signs` say."""
    program = jax.make_jaxpr(lambda *arguments: f(*arguments))(x, *fixed)
    rotations = (jnp.roll(signs, -index) for index in itertools.count())
    return _bare(interpret(program, [_Varying(x), *fixed], partial(_shake, rotations)))[0]


def _shake(signs: Iterator[Array], equation: Equation, terms: list[Any]) -> list[Any]:
    if body := body_of(equation):
        return interpret(body, terms, partial(_shake, signs))
    if not any(isinstance(term, _Varying) for term in terms):
        return apply_equation(equation, *terms)
    if equation.primitive.name in ("cond", "scan", "while"):
        return list(map(_Varying, _through_control(signs, equation, terms)))
    if equation.primitive.name in _AMPLIFIERS:
        terms = [_moved(term.value, next(signs)) if isinstance(term, _Varying) else term for term in terms]
    return list(map(_Varying, apply_equation(equation, *_bare(terms))))


def _through_control(signs: Iterator[Array], equation: Equation, terms: list[Any]) -> list[Array]:
    """The same branch or loop, built anew so that its body can read the signs."""
    options, values = equation.params, _bare(terms)

    def run(body: Any, fixed: list[Any], changing: list[Array]) -> list[Array]:
        return _bare(interpret(body, [*fixed, *map(_Varying, changing)], partial(_shake, signs)))

    if equation.primitive.name == "cond":
        return jax.lax.switch(values[0], [partial(run, branch, terms[1:], []) for branch in options["branches"]])
    if equation.primitive.name == "while":
        first, second = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        test = partial(run, options["cond_jaxpr"], terms[:first])
        body = partial(run, options["body_jaxpr"], terms[first:second])
        return jax.lax.while_loop(lambda state: test(state)[0], body, values[second:])
    fixed, carried = scan_parts(equation)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(options["jaxpr"], terms[:fixed], carry + rows)
        return results[:carried], results[carried:]

    start, rows = values[fixed : fixed + carried], values[fixed + carried :]
    return jax.tree.leaves(jax.lax.scan(step, start, rows, options["length"], options["reverse"]))


def _bare(terms: list[Any]) -> list[Array]:
    return [term.value if isinstance(term, _Varying) else term for term in terms]


def _moved(value: Array, signs: Array) -> Array:
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    value = jnp.asarray(value)
    return value * (1 + jnp.resize(signs, value.shape).astype(value.dtype) * jnp.finfo(value.dtype).eps)
