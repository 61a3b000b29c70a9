"""A proof, or its failure, in words, with the user's source lines."""

import os
import re
from math import inf

import jax
import optax

from jaxglm.analysis.proof.graph import Node, ancestors
from jaxglm.analysis.proof.intervals import Interval
from jaxglm.analysis.proof.rules import Facts

_MOST_REASONS = 8
_REWRITTEN = {"log", "log1p", "pow", "mul", "dot_general"}  # these merge with what is inside them
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
LIBRARIES = tuple(folder + os.sep for folder in (*jax.__path__, *optax.__path__, _PACKAGE))
_PLUMBING = re.compile(r"jax._src.\w+\.py$|jaxglm.analysis")


def reasons(
    output: Node, known: dict[Node, Facts], arguments: dict[Node, Node], definite: dict[Node, bool]
) -> list[str]:
    """A line for each function that bends, innermost first."""
    lines: dict[int, str] = {}  # by the age of the node
    waiting, seen = [(output, output)], {output}
    for node, outermost in waiting:  # one call may make many nodes, and the outermost speaks for them
        name, line = _origin(node)
        if _origin(outermost) != (name, line) or name in _REWRITTEN:
            outermost = node
        below = node.operands
        if node in definite:
            below = ()
            why = "a quadratic form with" if definite[node] else "a sum whose Hessian is bounded by"
            sign = "positive" if known[node].is_convex else "negative"
            lines[node.age] = f"{name} gives {why} a {sign} semidefinite matrix{line}"
        elif node in arguments:
            below = (arguments[node],)
            why = f"by interval bounds on its derivatives, for an argument {span(known[arguments[node]])}"
            lines[node.age] = f"{name} gives a {_kind(known[node])} function, {why}{line}"
        elif node.operation == "given":
            below = below[:1]
        elif not known[node].is_affine.all() and not _is_linear(node, known):
            below = below[1:] if node.operation == "entropy" else below
            lines.setdefault(outermost.age, f"{_applied(outermost, known)} is {_kind(known[outermost])}{line}")
        waiting += [(each, outermost) for each in below if each.varies and each not in seen]
        seen.update(below)
    found = list(dict.fromkeys(lines[age] for age in sorted(lines)))
    if len(found) > _MOST_REASONS:
        found[_MOST_REASONS - 1 :] = [f"and {len(found) - _MOST_REASONS + 1} more such steps"]
    return [*found, "the rest is linear, with signs that keep convexity" if found else "it is affine"]


def obstacle(output: Node, known: dict[Node, Facts]) -> str:
    """The innermost operation that the failure goes back to."""
    node, is_defined = output, known[output].defined.all()

    def fails(each: Node) -> bool:
        holds = (known[each].convex < inf) | (known[each].concave > -inf) if is_defined else known[each].defined
        return each.operation != "constant" and not holds.all()

    while inner := next(filter(fails, node.operands), None):
        node = inner
    (name, line), operands = _origin(node), [known[each] for each in node.operands]
    if node.operation == "unknown":
        return f"there is no rule for {node.site.name if node.site else name}{line}"
    if node.operation in ("step", "test") or (node.operation == "select" and not operands[0].is_constant.all()):
        return f"{name} tests the parameters, so the result may jump{line}"
    if not (is_defined or (operands and all(each.defined.all() for each in operands))):
        return f"{name} meets a constant that is NaN or infinite{line}"
    if not is_defined:
        return f"{name} may leave its domain, with an argument {span(operands[0])}{line}. Try a smaller radius"
    if known[node].is_concave.all():
        return f"the result is concave{line}"
    if node.operation == "multiply" and all(each.is_affine.all() for each in operands):
        return f"{name} multiplies affine terms, and no positive semidefinite quadratic form was found{line}"
    return f"no rule makes {_applied(node, known)} convex{line}"


def span(bounds: Facts | Interval) -> str:
    low, high = bounds.low.min(), bounds.high.max()
    return "of any size" if -low == high == inf else f"from {low:.3g} to {high:.3g}"


def _origin(node: Node) -> tuple[str, str]:
    """The library function that the user called, or else the primitive, and the line of that call."""
    if not node.site:
        return "f", ""
    called, line = None, ""
    for frame in node.site.traceback.frames if node.site.traceback else ():
        if not frame.file_name.startswith(LIBRARIES):
            line = f" ({os.path.basename(frame.file_name)}:{frame.line_num})"
            break
        called = frame
    is_public = called and re.fullmatch(r"[a-z]\w*", called.function_name) and not _PLUMBING.search(called.file_name)
    return called.function_name if called and is_public else node.site.name.removeprefix("integer_"), line


def _is_linear(node: Node, known: dict[Node, Facts]) -> bool:
    if node.operation in ("multiply", "select"):
        return bool(known[node.operands[0]].is_constant.all())
    return node.operation in ("add", "sum", "view", "move")


def _applied(node: Node, known: dict[Node, Facts]) -> str:
    origin = _origin(node)
    inputs = [each for each in ancestors(node, lambda each: _origin(each) == origin) if _origin(each) != origin]
    kinds = " and ".join(dict.fromkeys(_kind(known[each], signed=True) for each in inputs if each.varies))
    own = "square" if node.operation == "power" and node.detail == 2 else node.operation
    name = own if origin[0] in _REWRITTEN and own in ("softplus", "square") else origin[0]
    return f"{name} of {kinds or 'affine'} terms"


def _kind(facts: Facts, *, signed: bool = False) -> str:
    kinds = {
        "affine": facts.is_affine,
        "log-convex": facts.convex <= 0,
        "non-negative convex": signed & facts.is_convex & (facts.low >= 0),
        "convex": facts.is_convex,
        "concave": facts.is_concave,
        "log-concave": facts.concave >= 0,
        "convex or concave": facts.is_convex | facts.is_concave,
    }
    return next((name for name, holds in kinds.items() if (holds | ~facts.defined).all()), "other")
