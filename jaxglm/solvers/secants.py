"""The BFGS update of an inverse Hessian, kept as the steps that it has learned from."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jaxglm.arrays import Array, choose, matmul


class Secant(NamedTuple):
    move: Array
    change: Array  # of the gradient
    weight: Array  # 1/(move·change), or 0 for a step that teaches nothing


Secants: TypeAlias = tuple[Secant, ...]


def with_secant(secants: Secants, move: Array, change: Array, memory: int) -> Secants:
    """The last `memory` secants, this one included. A traced loop starts with that many of weight 0."""
    overlap = matmul(move, change)
    return (*secants, Secant(move, change, choose(overlap > 0, 1 / overlap, 0 * overlap)))[-memory:]


def secant_solve(solve: Callable[[Array], Array], secants: Secants, right: Array) -> Array:
    """B⁻¹·right, where B is the matrix that `solve` inverts, after a BFGS update for each secant."""
    amounts = []
    for move, change, weight in reversed(secants):
        amounts.append(weight * matmul(move, right))
        right = right - amounts[-1] * change
    solution = solve(right)
    for (move, change, weight), amount in zip(secants, reversed(amounts), strict=True):
        solution = solution + (amount - weight * matmul(change, solution)) * move
    return solution
