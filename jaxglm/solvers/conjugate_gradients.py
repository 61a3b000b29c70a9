"""Solve Hx = b from products with a symmetric H, eagerly on NumPy arrays or traced on JAX's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, choose, loop, matmul, namespace

Linear = Callable[[Array], Array]


class Progress(NamedTuple):
    solution: Array
    residual: Array  # b − Hx
    search: Array  # the next direction; unless `curves`, one along which H is flat or negative
    size: Array  # of the residual: rᵀM⁻¹r, for the preconditioner M
    steps: Array
    curves: Array  # whether H was positive along every direction so far


def conjugate_gradients(
    times: Linear,
    right: Array,
    *,
    precondition: Linear = lambda residual: residual,
    relative: Array = 0.0,
    absolute: Array = 0.0,
    max_steps: Array,
) -> Progress:
    """Go from x = 0 until the residual's size is under `absolute` or `relative` times the first, or H does not curve.

    >>> conjugate_gradients(lambda v: [2, 4] * v, np.ones(2), max_steps=2).solution.round(9).tolist()
    [0.5, 0.25]
    """
    xp, search = namespace(right), precondition(right)
    size = matmul(right, search)
    goal = xp.maximum(relative * size, absolute)

    def advance(at: Progress) -> Progress:
        image = times(at.search)
        bend = matmul(at.search, image)
        length = at.size / xp.where(bend > 0, bend, 1)
        residual = at.residual - length * image
        scaled = precondition(residual)
        size = matmul(residual, scaled)
        search = scaled + size / at.size * at.search
        moved = Progress(at.solution + length * at.search, residual, search, size, at.steps + 1, bend > 0)
        return choose(bend > 0, moved, at._replace(curves=bend > 0))

    start = Progress(xp.zeros_like(right), right, search, size, 0, True)
    return loop(lambda at: at.curves & (at.size > goal) & (at.steps < max_steps), advance, start, traced=xp is not np)
