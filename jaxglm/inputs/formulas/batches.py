"""A table that is too large to hold: which of its rows are complete, and a design that reads it on every pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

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
        for name in names:
            frame.position(name)
        self.frame, self.names, self.rows = frame, names, rows

    def __iter__(self) -> Iterator[Selection]:
        assert self.frame.batches is not None
        start, complete = 0, self.rows.complete
        for batch in self.frame.batches(self.names, min(_MOST_BATCH_ROWS, _BATCH_VALUES // len(self.names) + 1)):
            allowed = None if complete is None else complete[start : start + batch.n_rows]
            yield Selection(batch, self.names, {}, allowed)
            start += batch.n_rows

    def whole(self, names: Sequence[str]) -> Selection:
        rows = Selection(self.frame, names, {}, self.rows.complete)
        pyarrow.default_memory_pool().release_unused()
        return rows

    def drop_missing(self, compute: Callable[[Selection], object] | None = None) -> np.ndarray:
        """Drop from `rows` those with a value missing here, or once computed. Returns how many each batch keeps."""
        masks, holes = [], Counter[str]()
        with progress("Checking rows", self.frame.n_rows) as advance:
            for batch in self:
                if compute is not None:
                    compute(batch)
                masks.append(np.ones(batch.n_rows, bool) if batch.complete is None else batch.complete)
                holes.update(batch.holes)
                advance(len(masks[-1]))
        self.rows.holes |= holes
        self.rows.keep_only(np.concatenate(masks))
        return np.array([np.count_nonzero(mask) for mask in masks])

    def design(self, sizes: np.ndarray, encode: Callable[[Selection], Design]) -> Streamed:
        """`sizes` are from the last `drop_missing`."""

        def designs() -> Iterator[Design]:
            for size, batch in zip(sizes, self, strict=True):
                if size == 0:
                    continue
                design = encode(batch)
                if design.shape[0] != size:
                    raise InputError("The formula gives other values each time. Compute them as columns first.")
                yield design

        first = next(designs())
        example = first.take_rows(np.arange(0, first.shape[0], 1 + first.shape[0] // _EXAMPLE_ROWS))
        pyarrow.default_memory_pool().release_unused()
        return Streamed(designs, np.cumsum([0, *sizes[sizes > 0]]), example)
