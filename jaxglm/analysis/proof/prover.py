"""Prove a function convex on a box: by the composition rules, and where they fail by bounds on second derivatives."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy import inf, where

from jaxglm.analysis.proof import scalar, wording
from jaxglm.analysis.proof.graph import Node, ancestors, constant, parameters
from jaxglm.analysis.proof.intervals import EPS, WHOLE, Interval
from jaxglm.analysis.proof.matrices import Terms, is_semidefinite
from jaxglm.analysis.proof.reading import read
from jaxglm.analysis.proof.rules import Facts, infer
from jaxglm.arrays import Array, PyTree

_MOST_ATTEMPTS = 200  # at the costlier methods
_LONGEST_CHAIN = 64


class Proof(NamedTuple):
    proved: bool
    lines: list[str]  # why, or where it stopped
    strong_convexity: float | None = None
    smoothness: float | None = None


@np.errstate(all="ignore")
def prove(f: Callable[[PyTree], Array], w0: PyTree, low: np.ndarray, high: np.ndarray) -> Proof:
    """`low` and `high` bound the flattened parameters."""
    inputs, start = [], 0
    for leaf in (leaves := jax.tree.leaves(w0)):
        box = Interval(*(end[start : start + leaf.size].reshape(leaf.shape) for end in (low, high)))
        inputs.append(parameters(box, start) if leaf.size else leaf)
        start += leaf.size
    [output] = read(jax.make_jaxpr(lambda w: f(w))(w0), inputs)
    prover = Prover(constant(output), low < high, min(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves))
    if not prover.succeeded:
        return Proof(False, prover.lines())
    lower, upper, _ = prover.bounds(prover.output)
    least, most = (None if side is None else side.hessian.value for side in (lower, upper))
    return Proof(True, prover.lines(), *constants(least, most, np.trace(lower.hessian.size) if lower else 0))


def constants(lower: Array, upper: Array, size: float) -> tuple[float | None, float | None]:
    """Strong convexity and smoothness from two bounds on the Hessian, beyond the rounding of terms of that size."""

    def eigenvalues(matrix: Array) -> np.ndarray:
        is_known = matrix is not None and matrix.size and np.isfinite(matrix).all()
        return np.linalg.eigvalsh(matrix) if is_known else np.full(1, np.nan)

    of_lower = eigenvalues(lower)
    of_upper = of_lower if np.array_equal(lower, upper) else eigenvalues(upper)
    least, most = float(of_lower[0]), float(of_upper[-1])
    return least if least > 16 * EPS * size else None, None if np.isnan(most) else max(most, 0.0)


class Prover:
    """The facts of every node: first by the rules alone, and if those fail, again with the costlier methods."""

    def __init__(self, output: Node, free: np.ndarray, eps: float) -> None:
        self.output, self.eps, self.attempts = output, eps, 0
        self.known: dict[Node, Facts] = {}
        self.arguments: dict[Node, Node] = {}  # of the nodes that intervals have settled
        self.definite: dict[Node, bool] = {}  # the nodes that matrices have settled, and whether they are quadratic
        self._chains: dict[Node, list[Node]] = {}
        terms = Terms(self.known, free, self.arguments.__contains__, cache(self._affine_bend))
        self.bounds = lru_cache(1)(terms.bounds)
        for thorough in (False, True):
            for node in ancestors(output):
                self.known[node] = infer(node, [self.known[operand] for operand in node.operands])
                if thorough and node.varies:
                    self._improve(node)
                self._chains[node] = self._chain(node)
            if self.succeeded:
                break

    @property
    def succeeded(self) -> bool:
        return bool(self.known[self.output].is_convex.all())

    def lines(self) -> list[str]:
        if self.succeeded:
            return wording.reasons(self.output, self.known, self.arguments, self.definite)
        return [wording.obstacle(self.output, self.known)]

    def bend(self, node: Node, argument: Node) -> Interval:
        """Bounds on the node's second derivative in the argument."""
        return scalar.curve(node, argument, self.known, self.eps).bend if argument in self._chains[node] else WHOLE

    def _chain(self, node: Node) -> list[Node]:
        """The nodes of which this one is an elementwise function, nearest first."""
        if not (node.varies and node.is_elementwise):
            return []
        first, *others = ([each, *self._chains[each]] for each in node.operands if each.varies)
        return [each for each in first if all(each in chain for chain in others)][:_LONGEST_CHAIN]

    def _affine_argument(self, node: Node) -> Node | None:
        return next((each for each in self._chains[node] if self.known[each].is_affine.all()), None)

    def _affine_bend(self, node: Node) -> tuple[Node, Interval] | None:
        x = self._affine_argument(node)
        return None if x is None else (x, self.bend(node, x))

    def _improve(self, node: Node) -> None:
        if self.known[node].has_curvature or node.operation in ("step", "test") or self.attempts >= _MOST_ATTEMPTS:
            return
        curved = [each for each in self._chains[node] if self.known[each].has_curvature]
        affine = self._affine_argument(node)
        for argument in [affine] if affine else dict.fromkeys(curved[:1] + curved[-1:]):  # the nearest and the furthest
            self._by_intervals(node, argument)
            if self.known[node].has_curvature:
                return
        if node.size == 1 and self.known[node].defined and node.operation in ("add", "sum", "move", "multiply"):
            self._by_matrices(node)

    def _by_intervals(self, node: Node, argument: Node) -> None:
        self.attempts += 1
        curve, x = scalar.curve(node, argument, self.known, self.eps), self.known[argument]
        rises, falls = curve.slope.low >= 0, curve.slope.high <= 0
        convex = curve.convex & (x.is_affine | (rises & x.is_convex) | (falls & x.is_concave))
        concave = curve.concave & (x.is_affine | (rises & x.is_concave) | (falls & x.is_convex))
        if (convex | concave).any():
            self.arguments[node] = argument
        self._learn(node, where(convex, 1, inf), where(concave, 1, -inf), curve.unsigned, curve.defined)

    def _by_matrices(self, node: Node) -> None:
        self.attempts += 1
        lower, upper, is_quadratic = self.bounds(node)
        convex = lower is not None and is_semidefinite(lower.hessian)
        concave = upper is not None and is_semidefinite(upper.hessian, sign=-1)
        # A form that is semidefinite with its linear and constant terms is the square of a norm.
        is_square = convex and is_quadratic and node is not self.output and lower and is_semidefinite(lower)
        if convex or concave:
            self.definite[node] = is_quadratic
            grade = 0.5 if is_square else 1 if convex else inf
            self._learn(node, grade, 1 if concave else -inf, bool(is_square), True)

    def _learn(self, node: Node, convex: Array, concave: Array, unsigned: Array, defined: Array) -> None:
        known = self.known[node]
        self.known[node] = known._replace(
            low=np.maximum(known.low, where(unsigned, 0, -inf)),
            convex=np.minimum(known.convex, convex),
            concave=np.maximum(known.concave, concave),
            defined=known.defined | defined,
        ).settled(known.is_constant)
