"""What every solver returns."""

from enum import IntEnum
from typing import NamedTuple

from jaxglm.arrays import Array, PyTree


class Status(IntEnum):
    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2  # no step lowers the value, or the minimum is at infinity
    NON_FINITE = 3


class History(NamedTuple):
    """The start, then one entry for each step. Entries after the last step repeat the result."""

    values: Array
    params: PyTree


class Solution(NamedTuple):
    params: PyTree
    value: Array
    status: Array
    steps: Array
    history: History | None = None

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED
