"""A spreadsheet's row of totals, which would be fitted as one more observation."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.inputs.files.cells import is_number

_TOTAL = re.compile(r"(grand )?totals?|sum")
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|mean|average|avg|median|(min|max)(imum)?|count|n|sd|std\.? ?(dev)?|variance")
_FEW_SUMMARIES, _MOST_SUMMARIES = 3, 20  # rows such as a total, a mean and a count, above or below the data
_MOST_UNLABELLED = 5  # summaries and the blank rows between them


def row_of_totals(values: np.ndarray, labels: pa.ChunkedArray) -> int | None:
    """The row that holds the sum of the data, if that can be no accident. `labels` is the file's first column."""
    is_finite = np.isfinite(values)
    rows = range(len(values)) if is_finite.all() else np.flatnonzero(is_finite)
    x = values if len(rows) == len(values) else values[is_finite]
    ends = {*range(len(x))[:_MOST_SUMMARIES], *range(len(x))[-_MOST_SUMMARIES:]}
    names = {at: str(labels[rows[at]].as_py()).strip(" :").lower() for at in sorted(ends)}
    named, total = [at for at, name in names.items() if _SUMMARY.fullmatch(name)], x.sum()
    for summaries in (named, *_possible_summaries(x, total)):
        own = x[summaries].tolist()
        summed = total - sum(own)
        for at in (at for at, value in zip(summaries, own, strict=True) if abs(summed - value) < 1e-6 * abs(value)):
            if summaries is named:  # with the name, two summed rows are evidence enough
                is_total = _TOTAL.fullmatch(names[at]) and np.count_nonzero(np.delete(x, named)) >= 2
            else:
                is_total = _is_unlikely(x, at, summaries) and all(_stands_apart(labels, rows[i]) for i in summaries)
            if is_total:
                return int(rows[at])
    return None


def _possible_summaries(x: np.ndarray, total: float) -> Iterator[list[int]]:
    """A few rows at each end, more at one end, or one row anywhere."""
    n, few, more = len(x), range(_FEW_SUMMARIES + 1), range(_FEW_SUMMARIES + 1, _MOST_SUMMARIES + 1)
    sizes = [*((a, b) for a in few for b in few), *((0, b) for b in more), *((a, 0) for a in more)]
    yield from ([*range(above), *range(n - below, n)] for above, below in sizes if above + below < n)
    low, high = total / 2 - 1e-6 * abs(total), total / 2 + 1e-6 * abs(total)
    yield from ([at] for at in np.flatnonzero((low < x) & (x < high))[:2])


def _is_unlikely(x: np.ndarray, at: int, summaries: list[int]) -> bool:
    """Whether `x[at]` would hardly be the sum of the rows outside `summaries` by chance."""
    data = np.delete(x, summaries)
    n_summed, has_many_digits = np.count_nonzero(data), float(f"{x[at]:.3g}") != x[at]
    # Few summed rows or many summaries need a second coincidence. A small whole mean would not be one.
    has_mean = np.isclose(x[summaries], data.mean(), rtol=0.005, atol=0).any() and (has_many_digits or data.mean() % 1)
    if n_summed < 5:
        return bool(n_summed >= 3 and has_many_digits and (len(summaries) == 1 or has_mean))
    n_above = sum(row == position for position, row in enumerate(summaries))
    if max(n_above, len(summaries) - n_above) > _FEW_SUMMARIES and not has_mean:
        return False
    # A column that is nearly all zeros, or of small whole numbers with both signs, would pass by chance.
    return summaries == [len(x) - 1] or abs(x[at]) > abs(data).max() or has_many_digits


def _stands_apart(labels: pa.ChunkedArray, row: int) -> bool:
    """Whether the row starts with a word of its own, or with nothing where few others do."""
    label = labels[row].as_py()
    if label is None:  # among numbers
        return labels.null_count <= _MOST_UNLABELLED
    return not is_number(str(label)) and pc.sum(pc.equal(labels, label)).as_py() <= (1 if label else _MOST_UNLABELLED)
