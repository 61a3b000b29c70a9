"""Arithmetic on nodes, and what each elementwise primitive computes in its terms.

It rewrites what the rules could not see through. Values and domains stay the same.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxglm.analysis.proof.graph import Axes, Node, ancestors, constant, make, reduction, spans
from jaxglm.arrays import Array
from jaxglm.families import links

_MOST_TERMS = 32  # of a sum, that are searched for some that cancel
_LN2 = math.log(2)


def add(a: Array, b: Array) -> Node:
    a, b = _constant_first(a, b)
    if a.number == 0:
        return b
    terms = _terms(a, b)
    if gone := [term for term, count in terms.items() if term.varies and not count]:
        return make("given", _sum_of(terms), *gone)
    return make("add", a, b)


def subtract(a: Array, b: Array) -> Node:
    a, b = constant(a), constant(b)
    if a.number == 1 and b.operation == "power" and b.detail == -1 and (z := _logistic_argument(b.operands[0])):
        return power(add(1, exp(negative(z))), -1)  # 1 − σ(z) = σ(−z)
    if a.operation == "entropy" and b.operation == "multiply" and b.operands[1].operation == "log":
        (_, x, y), (factor, logarithm) = a.operands, b.operands
        if y.number == 1 and factor is x:
            return make("entropy", add(a, negative(b)), x, *logarithm.operands, detail=a.detail)
    if (b.varies, -b.age) > (a.varies, -a.age):  # so that a − b and b − a share a node
        return negative(add(b, negative(a)))
    return add(a, negative(b))


def negative(x: Array) -> Node:
    return multiply(-1, x)


def multiply(a: Array, b: Array) -> Node:
    a, b = _constant_first(a, b)
    if a.number is not None:
        scale, rest = _scaled(b)
        if b.number is not None:
            return constant(a.number * b.number)
        if 1e-100 < abs(product := a.number * scale) < 1e100:
            return rest if product == 1 else make("multiply", constant(product), rest)
    if not a.varies:
        return make("multiply", a, b)
    (base, first), (other, second) = _as_power(a), _as_power(b)
    if base is other:
        return power(base, first + second)
    for x, y in (a, b), (b, a):
        if (divisor := _log_of_ratio(x, y)) is not None:
            return make("entropy", make("multiply", x, y), x, divisor, detail=False)
    for x, y in (a, b), (b, a):
        if x.operation == "multiply" and not x.operands[0].varies:
            return multiply(x.operands[0], multiply(x.operands[1], y))
    (first_exponent, first_rest), (second_exponent, second_rest) = _exponential(a), _exponential(b)
    if first_exponent and second_exponent:
        return multiply(exp(add(first_exponent, second_exponent)), multiply(first_rest, second_rest))
    return make("multiply", a, b)


def power(x: Node, exponent: float) -> Node:
    if exponent in (0, 1):
        return x if exponent else make("given", constant(1), x)
    if x.number and exponent == -1:
        return constant(1 / x.number)
    inside, rest = _exponential(x)
    if inside:
        return multiply(exp(multiply(exponent, inside)), rest if rest.number == 1 else power(rest, exponent))
    return make("power", x, detail=float(exponent))


def exp(x: Node) -> Node:
    terms = _terms(x)
    if masked := next((term for term in terms if terms[term] == 1 and _is_masked(term)), None):
        terms.update({masked: -1, masked.operands[2]: 1})
        return multiply(masked.operands[0], exp(_sum_of(terms)))
    scale, rest = _scaled(x)
    return make("given", power(rest.operands[0], scale), rest) if rest.operation == "log" else make("exp", x)


def log(x: Node) -> Node:
    inside, rest = _exponential(x)
    if inside:
        return inside if rest.number == 1 else add(inside, log(rest))
    if x.operation == "power" and x.detail == -1:
        return negative(log(x.operands[0]))
    return make("softplus", z) if (z := _logistic_argument(x)) else make("log", x)


def log1p(x: Node) -> Node:
    return log(subtract(1, negative(x)) if _scaled(x)[0] == -1 else add(1, x))


def absolute(x: Node) -> Node:
    inside, rest = _exponential(x)
    return multiply(exp(inside), absolute(rest)) if inside else make("abs", x)


def maximum(a: Node, b: Node) -> Node:
    a, b = _constant_first(a, b)
    return b if a.number == -math.inf else make("maximum", a, b)


def minimum(a: Node, b: Node) -> Node:
    return negative(maximum(negative(a), negative(b)))


def exceeds(a: Node, b: Node, *, strictly: bool) -> Node:
    """1 where a > b, or a ≥ b, and else 0."""
    finite = [x for x in (a, b) if x.number not in (math.inf, -math.inf)]
    if a is b or len(finite) < 2:  # a test for NaN or overflow, which real numbers do not foretell
        return make("test", *finite, detail=(strictly, a.number, b.number))
    return make("step", subtract(a, b), detail=strictly)


def total(x: Node, axes: Axes, shape: tuple[int, ...]) -> Node:
    """The sum along some axes of an array of that shape. The shift in a stable logsumexp comes out of it."""
    repeats = math.prod(shape[axis] for axis in axes if not spans(x, (axis,)))
    inside, rest = _exponential(x)
    if x.operation == "select" and not x.operands[0].varies and x.operands[1].number == 0:
        inside, rest = _exponential(multiply(x.operands[0], x.operands[2]))
    terms = _terms(inside) if inside else Counter()
    shift = Counter({term: count for term, count in terms.items() if term.varies and not spans(term, axes)})
    if not shift or len(shift) == len(terms):
        return multiply(repeats, reduction("sum", x, axes))
    terms.subtract(shift)
    return multiply(exp(_sum_of(shift)), total(multiply(exp(_sum_of(terms)), rest), axes, shape))


def largest(x: Node, axes: Axes) -> Node:
    if _is_masked(x):
        x = make("select", x.operands[0], constant(-sys.float_info.max), x.operands[2])
    return reduction("largest", x, axes)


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


def _is_masked(x: Node) -> bool:
    """Whether x is where(mask, ..., −∞) for a constant mask, as in a logsumexp of some entries."""
    return x.operation == "select" and not x.operands[0].varies and x.operands[1].number == -math.inf


def _constant_first(a: Array, b: Array) -> tuple[Node, Node]:
    a, b = sorted(map(constant, (a, b)), key=lambda x: (x.varies, x.number is None))
    return a, b


def _scaled(x: Node) -> tuple[float, Node]:
    """x as a number times a node."""
    number = x.operands[0].number if x.operation == "multiply" else None
    return (1.0, x) if number is None else (number, x.operands[1])


def _as_power(x: Node) -> tuple[Node, float]:
    return (x.operands[0], x.detail) if x.operation == "power" and x.detail > 0 and not x.detail % 1 else (x, 1)


def _exponential(x: Node) -> tuple[Node | None, Node]:
    """x as exp(first)·second, if it has such a factor."""
    if x.operation == "exp" and x.varies:
        return x.operands[0], constant(1)
    for a, b in (x.operands, x.operands[::-1]) if x.operation == "multiply" else ():
        inside, rest = _exponential(a)
        if inside:
            return inside, multiply(rest, b)
    return None, x


def _logistic_argument(x: Node) -> Node | None:
    """z, if x is 1 + exp(z)."""
    is_sum = x.operation == "add" and x.operands[0].number == 1
    return x.operands[1].operands[0] if is_sum and x.operands[1].operation == "exp" else None


def _log_of_ratio(x: Node, logarithm: Node) -> Node | None:
    """y, if the logarithm is log(x/y)."""
    if logarithm.operation != "log":
        return None
    inner = logarithm.operands[0]
    if inner is x:
        return constant(1)
    if inner.operation == "multiply" and x in inner.operands:
        other = inner.operands[inner.operands[0] is x]
        return other.operands[0] if other.operation == "power" and other.detail == -1 else power(other, -1)
    return None


def _terms(*nodes: Node) -> Counter[Node]:
    """How often each term is added, less how often it is subtracted."""
    terms: Counter[Node] = Counter()
    waiting = [(node, 1) for node in nodes]
    for node, sign in waiting:
        if node.operation == "add" and len(waiting) < _MOST_TERMS:
            waiting += [(operand, sign) for operand in node.operands]
        elif _scaled(node)[0] == -1:
            waiting.append((node.operands[1], -sign))
        else:
            terms[node] += sign
    return terms


def _sum_of(terms: Counter[Node]) -> Node:
    return reduce(add, (multiply(count, term) for term, count in terms.items() if count), constant(0))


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
