"""A design that is read a batch of rows at a time, on every pass."""

import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxglm.arrays import Array, PyTree, even_slices
from jaxglm.design.base import Design, rows_of, split_rows
from jaxglm.design.dense import Dense
from jaxglm.design.passes import Pass
from jaxglm.progress import progress

BATCH_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class Streamed(Design):
    batches: Callable[[], Iterator[Design]]  # reads them all again, in order
    edges: np.ndarray  # the first row of each batch, then the number of rows
    example: Design  # a few rows from all over, in memory, stored as the batches are

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.edges[-1]), self.example.shape[1]

    @property
    def gram_cost(self) -> float:
        return 1.0  # reading costs more than either

    @property
    def rounding(self) -> float:
        return self.example.rounding

    def run(self, task: Pass, row_arrays: Sequence[Array]) -> PyTree:
        parts = (batch.run(task, rows_of(row_arrays, rows)) for rows, batch in self._read())
        return functools.reduce(task.merge, parts)

    def take_rows(self, rows: slice | np.ndarray) -> Design:
        """These are kept in memory."""
        chosen = split_rows(rows, self.edges)
        kept = [batch.take_rows(own) for own, (_, batch) in zip(chosen, self._read(), strict=True) if len(own)]
        if len(kept) <= 1:
            return kept[0] if kept else self.example.take_rows(slice(0))
        return Streamed(kept.__iter__, np.cumsum([0, *(batch.shape[0] for batch in kept)]), self.example)

    def take_columns(self, columns: np.ndarray) -> Design:
        return self._each(lambda batch: batch.take_columns(columns))

    def centred(self) -> tuple[Design, np.ndarray]:
        shift = self.example.centred()[1]
        return (self._each(lambda batch: batch.shifted(shift)) if shift.any() else self), shift

    def _each(self, change: Callable[[Design], Design]) -> "Streamed":
        return replace(self, batches=lambda: map(change, self.batches()), example=change(self.example))

    def _read(self) -> Iterator[tuple[slice, Design]]:
        with progress("Reading rows", self.shape[0]) as advance:
            for start, stop, batch in zip(self.edges, self.edges[1:], self.batches(), strict=False):
                yield slice(start, stop), batch
                advance(stop - start)


def from_memory_map(values: np.memmap) -> Design:
    """A matrix in a file. The pages of each batch are handed back, so the file never counts as used memory."""
    mapping: Any = values.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    array = np.asarray(values)
    # A copy-on-write map holds changes that the file does not.
    if values.size <= BATCH_ENTRIES or values.mode == "c" or not hasattr(mapping, "madvise"):
        return Dense(array)
    slices = even_slices(len(array), max(1, BATCH_ENTRIES // array.shape[1]))

    def batches() -> Iterator[Design]:
        for rows in slices:
            yield Dense(array[rows])
            mapping.madvise(mmap.MADV_DONTNEED)

    edges = np.array([0, *(rows.stop for rows in slices)])
    return Streamed(batches, edges, Dense(array[:: 1 + len(array) // 128].copy()))
