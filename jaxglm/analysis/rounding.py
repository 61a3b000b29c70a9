"""A function as it might have come out with other rounding errors.

Cancellation can turn a smooth loss into a staircase, which its values alone cannot tell from a true one such as
the zero-one loss. Moving the terms that cancel by one rounding error changes the first, and not the second.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxglm.arrays import Array

# Where a small relative error in an operand can become a large one in the result.
_AMPLIFIERS = {"add", "add_any", "sub", "log", "log1p"}
_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_BODIES = {"scan": "jaxpr", "cond": "branches"}  # the option that holds them
# A body cannot read traced signs. In these, the two operands of most sums move opposite ways.
_FIXED_SIGNS = (1, -1, -1, 1, -1, 1, 1, -1, 1, -1, -1, 1, 1)

Term = tuple[Array, bool]  # a value, and whether it depends on the argument


def shaken(f: Callable[[Array], Array], x: Array, signs: Array) -> Array:
    """f(x), with each operand of a sum or a logarithm moved by a rounding error, as the next of the `signs` says."""
    cycle = (signs[index % len(signs)] for index in itertools.count())
    return _evaluate(jax.make_jaxpr(lambda x: f(x))(x), [(x, True)], cycle)[0][0]


def _evaluate(program: Any, arguments: list[Term], signs: Iterator[Array]) -> list[Term]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {name: (value, False) for name, value in zip(jaxpr.constvars, constants, strict=True)}

    def read(names: Any) -> list[Term]:
        return [(name.val, False) if hasattr(name, "val") else known[name] for name in names]

    for equation in jaxpr.eqns:
        terms, primitive, options = read(equation.invars), equation.primitive, equation.params
        if (key := _BODIES.get(primitive.name)) and any(varies for _, varies in terms):
            options = {**options, key: jax.tree.map(_shaken_body, options[key])}
        if primitive.name in _CALLS:
            results = _evaluate(options.get("jaxpr") or options["call_jaxpr"], terms, signs)
        else:
            amplifies = primitive.name in _AMPLIFIERS
            operands = [_moved(value, next(signs)) if amplifies and varies else value for value, varies in terms]
            values = jax.tree.leaves(primitive.bind(*operands, **options))
            results = [(value, any(varies for _, varies in terms)) for value in values]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _shaken_body(body: Any) -> Any:
    def run(*arguments: Array) -> list[Array]:
        signs = map(jnp.asarray, itertools.cycle(_FIXED_SIGNS))
        return [value for value, _ in _evaluate(body, [(argument, True) for argument in arguments], signs)]

    return jax.make_jaxpr(run)(*body.in_avals)


def _moved(value: Array, sign: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return value * (1 + sign.astype(value.dtype) * jnp.finfo(value.dtype).eps)
