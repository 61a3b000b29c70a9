"""What a traced function's program says without running it."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from jaxglm.tracing import Traced


def numbers_in(function: object) -> int:
    """The entries of every array that a traced function makes, all of which reverse mode may keep."""
    return _numbers(function.program.jaxpr) if isinstance(function, Traced) else 0


def numbers_read(function: object) -> int:
    """The entries of its arguments and constants."""
    program = function.program.jaxpr if isinstance(function, Traced) else None
    return 0 if program is None else _entries([*program.constvars, *program.invars])


def has_layers(program: Jaxpr, sources: list[frozenset[int]]) -> bool:
    """Whether parameters multiply other parameters, as in a network or a factorisation and not in a quadratic form.

    `sources` says which arrays of parameters each of the last arguments depends on.
    """
    depends: dict[Any, frozenset[int]] = dict(zip(program.invars[::-1], sources[::-1], strict=False))
    for equation in program.eqns:
        operands = [frozenset() if isinstance(a, Literal) else depends.get(a, frozenset()) for a in equation.invars]
        name, union = equation.primitive.name, frozenset().union(*operands)
        if name in ("dot_general", "conv_general_dilated") and all(operands) and _entries(equation.outvars) > 1:
            return True
        if name == "mul" and all(operands) and operands[0].isdisjoint(operands[1]):
            return True
        given = [union] * len(operands) if name in ("scan", "while") else operands  # a loop mixes what it carries
        if union and any(has_layers(inner, given) for inner in jaxprs_in_params(equation.params)):
            return True
        depends.update(dict.fromkeys(equation.outvars, union))
    return False


def _numbers(program: Jaxpr) -> int:
    total = 0
    for equation in program.eqns:
        inner = sum(map(_numbers, jaxprs_in_params(equation.params))) * (equation.params.get("length") or 1)
        total += inner or _entries(equation.outvars)
    return total


def _entries(variables: Sequence[Var]) -> int:
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)
