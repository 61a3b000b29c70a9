"""What elementwise primitives compute, and the library functions whose bodies are too subtle for the rules."""

import math
from collections.abc import Callable
from fractions import Fraction

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxglm.analysis.proof.algebra import (
    absolute,
    add,
    exceeds,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    subtract,
)
from jaxglm.analysis.proof.graph import Node, ancestors, constant, make
from jaxglm.arrays import Array
from jaxglm.families import links

_LN2 = math.log(2)


def select(index: Node, *cases: Node) -> Node:
    if len(cases) == 1:
        return cases[0]
    if len(cases) == 2:
        return make("select", index, *(_assuming(index, number, case) for number, case in enumerate(cases)))
    beyond = exceeds(index, constant(len(cases) - 1), strictly=False)
    return make("select", beyond, select(minimum(index, constant(len(cases) - 2)), *cases[:-1]), cases[-1])


def _assuming(index: Node, number: int, case: Node) -> Node:
    """Within a branch its condition is known, so the harmless argument that it gets elsewhere can go."""
    if not index.varies:
        return case
    new: dict[Node, Node] = {}
    for node in ancestors(case, lambda node: node.is_elementwise and node.age > index.age):
        operands = tuple(new.get(each, each) for each in node.operands)
        if node.operation == "select" and operands[0] is index:
            new[node] = operands[1 + number]
        elif node.is_elementwise and operands != node.operands:
            new[node] = make(node.operation, *operands, detail=node.detail)
            new[node].site = node.site
    return new.get(case, case)


def _equal(a: Node, b: Node) -> Node:
    return minimum(exceeds(a, b, strictly=False), exceeds(b, a, strictly=False))


def _logistic(x: Node) -> Node:
    return power(add(1, exp(negative(x))), -1)


def raised(base: Node, exponent: Node, dtype: np.dtype) -> Node:
    if exponent.number is None or not math.isfinite(exponent.number):
        return exp(multiply(exponent, log(base)))
    simple = float(Fraction(exponent.number).limit_denominator(100))  # such as 1/7, which was rounded when stored
    return power(base, simple if float(dtype.type(simple)) == exponent.number else exponent.number)


def _logaddexp(a: Node, b: Node) -> Node:
    a, b = sorted((a, b), key=lambda x: x.varies)
    return log(add(exp(a), exp(b))) if a.varies else add(a, make("softplus", subtract(b, a)))


def _relative_entropy(x: Node, y: Node) -> Node:
    return make("entropy", multiply(x, subtract(log(x), log(y))), x, y, detail=True)


def _xlogy(x: Node, y: Node) -> Node | None:
    if x is y:
        return _relative_entropy(x, constant(1))
    return multiply(x, log(y)) if x.varies else None


# These also serve whole numbers and truth values, which are 0 and 1.
ORDERINGS: dict[str, Callable[..., Node]] = {
    "gt": lambda a, b: exceeds(a, b, strictly=True),
    "ge": lambda a, b: exceeds(a, b, strictly=False),
    "lt": lambda a, b: exceeds(b, a, strictly=True),
    "le": lambda a, b: exceeds(b, a, strictly=False),
    "eq": _equal,
    "ne": lambda a, b: subtract(1, _equal(a, b)),
    "is_finite": lambda x: make("test", x),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "select_n": select,
    **dict.fromkeys(("stop_gradient", "copy", "copy_p", "name", "sharding_constraint"), lambda x: x),
}
LOGIC: dict[str, Callable[..., Node]] = {"and": minimum, "or": maximum, "not": lambda x: subtract(1, x)}
ARITHMETIC: dict[str, Callable[..., Node]] = {
    "add": add,
    "add_any": add,
    "sub": subtract,
    "neg": negative,
    "mul": multiply,
    "div": lambda a, b: multiply(a, power(b, -1)),
    "abs": absolute,
    "sign": lambda x: subtract(exceeds(x, constant(0), strictly=True), exceeds(constant(0), x, strictly=True)),
    "square": lambda x: power(x, 2),
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "exp": exp,
    "exp2": lambda x: exp(multiply(_LN2, x)),
    "expm1": lambda x: add(exp(x), -1),
    "log": log,
    "log1p": log1p,
    "logistic": _logistic,
    "tanh": lambda x: add(multiply(2, _logistic(multiply(2, x))), -1),
    "cosh": lambda x: multiply(0.5, add(exp(x), exp(negative(x)))),
    "sinh": lambda x: multiply(0.5, subtract(exp(x), exp(negative(x)))),
    "sin": lambda x: make("sin", x),
    "cos": lambda x: make("sin", add(x, math.pi / 2)),
    "erfc": lambda x: multiply(2, exp(make("log_cdf", multiply(-math.sqrt(2), x), detail="normal"))),
    "lgamma": lambda x: make("log_gamma", x),
}
# A call's name only says which of these to compare its body with. Each has its meaning beside it.
FUNCTIONS: list[tuple[str, Callable[..., Array], Callable[..., Node | None]]] = [
    ("logaddexp", jnp.logaddexp, _logaddexp),
    ("logaddexp2", jnp.logaddexp2, lambda a, b: multiply(1 / _LN2, _logaddexp(multiply(_LN2, a), multiply(_LN2, b)))),
    ("hypot", jnp.hypot, lambda a, b: power(add(power(a, 2), power(b, 2)), 0.5)),
    ("xlogy", jax.scipy.special.xlogy, _xlogy),
    ("rel_entr", jax.scipy.special.rel_entr, _relative_entropy),
    ("rel_entr", jax.scipy.special.kl_div, lambda x, y: add(_relative_entropy(x, y), subtract(y, x))),
    ("log_ndtr", jax.scipy.special.log_ndtr, lambda x: make("log_cdf", x, detail="normal")),
    ("softplus", links.softplus, lambda x: make("softplus", x)),
    ("log_sigmoid", links.log_sigmoid, lambda x: negative(make("softplus", negative(x)))),
    ("logistic_loss", links.logistic_loss, lambda x, y: subtract(make("softplus", x), multiply(y, x))),
    ("log_normal_cdf", links.log_normal_cdf, lambda x: make("log_cdf", x, detail="normal")),
    ("log_gumbel_cdf", links.log_gumbel_cdf, lambda x: make("log_cdf", x, detail="gumbel")),
]
