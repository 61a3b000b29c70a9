"""A table that is too large to hold: which of its rows are complete, and a design that reads it on every pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow

from jaxglm.design.base import Design
from jaxglm.design.streamed import Streamed
from jaxglm.errors import InputError
from jaxglm.inputs.formulas.selection import Selection
from jaxglm.inputs.tables.frames import Frame
from jaxglm.progress import progress

MOST_VALUES_HELD = 2**25  # 256 MB as float64; a fit in memory takes about three times its data
_BATCH_VALUES, _MOST_BATCH_ROWS = 2**22, 2**18
_EXAMPLE_ROWS = 128


def is_large(frame: Frame, names: Sequence[str]) -> bool:
    """Whether these columns should be read in batches."""
    return frame.batches is not None and frame.n_rows * len(names) > MOST_VALUES_HELD


class Batches:
    """Some columns of a table, for the rows that `rows` keeps. That holds the few columns that are needed whole."""

    def __init__(self, frame: Frame, names: Sequence[str], rows: Selection) -> None:
        self.frame, self.names, self.rows = frame, tuple(names), rows
        self.positions = [frame.position(name) for name in names]
        self.sizes: list[int] = []  # how many rows each batch kept in the last `drop_missing`

    def __iter__(self) -> Iterator[Selection]:
        assert self.frame.batches is not None
        start, complete = 0, self.rows.complete
        for batch in self.frame.batches(self.positions, min(_MOST_BATCH_ROWS, _BATCH_VALUES // len(self.names) + 1)):
            allowed = None if complete is None else complete[start : start + batch.n_rows]
            yield Selection(replace(batch, names=self.names), self.names, {}, allowed)
            start += batch.n_rows

    def first(self) -> Selection:
        self.rows.require_some()
        return next(batch for batch in self if batch.n_rows)

    def whole(self, names: Sequence[str]) -> Selection:
        rows = Selection(self.frame, names, {}, self.rows.complete)
        pyarrow.default_memory_pool().release_unused()
        return rows

    def drop_missing(self, compute: Callable[[Selection], object] = lambda batch: None) -> None:
        """Drop from `rows` those with a value missing here, or once computed."""
        masks, holes = [], Counter[str]()
        with progress("Checking rows", self.frame.n_rows) as advance:
            for batch in self:
                compute(batch)
                masks.append(np.ones(batch.n_rows, bool) if batch.complete is None else batch.complete)
                holes.update(batch.holes)
                advance(len(masks[-1]))
        kept, self.sizes = np.concatenate(masks), [int(np.count_nonzero(mask)) for mask in masks]
        self.rows.holes |= holes
        self.rows.drop_missing(kept if self.rows.complete is None else kept[self.rows.complete])

    def design(self, encode: Callable[[Selection], Design]) -> Streamed:
        def designs() -> Iterator[Design]:
            for size, batch in zip(self.sizes, self, strict=True):
                if size == 0:
                    continue
                design = encode(batch)
                if design.shape[0] != size:
                    raise InputError("The formula gives other values each time. Compute them as columns first.")
                yield design

        first = next(designs())
        example = first.take_rows(np.arange(0, first.shape[0], 1 + first.shape[0] // _EXAMPLE_ROWS))
        pyarrow.default_memory_pool().release_unused()
        return Streamed(designs, np.cumsum([0, *filter(None, self.sizes)]), example)
