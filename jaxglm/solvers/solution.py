"""What every solver returns."""

from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, PyTree


class Status(IntEnum):
    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2  # no step lowers the value, or the minimum is at infinity
    NON_FINITE = 3
    SEPARATED = 4  # only the fits of `bootstrap` and `fit_many` end in this or the next
    ALIASED = 5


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
    aux: PyTree = None  # what f returned beside its value, with `has_aux`

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self._asdict().items() if value is not None}
        with suppress(TypeError, IndexError):  # under `jit` the status has no value yet
            shown["status"] = str(np.array([status.name for status in Status])[np.asarray(self.status)])
        return f"Solution({', '.join(f'{name}={text}' for name, text in shown.items())})"
