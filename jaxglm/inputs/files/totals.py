"""A spreadsheet's row of totals, which would be fitted as one more observation."""

import math
import re
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxglm.inputs.files.cells import is_number

_TOTAL = re.compile(r"(grand )?totals?|sum")
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|mean|average|avg|median|(min|max)(imum)?|count|n|sd|std\.? ?(dev)?|variance")
_FEW_SUMMARIES, _MOST_SUMMARIES = 3, 20  # rows such as a total, a mean and a count, above or below the data
_MOST_UNLABELLED = 5  # summaries and the blank rows between them
# How many rows at the top and at the bottom may be summaries: a few at each end, or more at one.
_FEW, _MORE = range(_FEW_SUMMARIES + 1), range(_FEW_SUMMARIES + 1, _MOST_SUMMARIES + 1)
_SIZES = np.array([*product(_FEW, _FEW), *product([0], _MORE), *product(_MORE, [0])])


def row_of_totals(values: np.ndarray, labels: pa.ChunkedArray) -> int | None:
    """The row that holds the sum of the data, if that can be no accident. `labels` is the file's first column."""
    is_finite = np.isfinite(values)
    rows = range(len(values)) if is_finite.all() else np.flatnonzero(is_finite)
    x = values if len(rows) == len(values) else values[is_finite]
    n, total = len(x), x.sum()
    halves = np.flatnonzero((total / 2 - 1e-6 * abs(total) < x) & (x < total / 2 + 1e-6 * abs(total)))[:2]
    tried = np.array(sorted({*range(n)[:_MOST_SUMMARIES], *range(n)[-_MOST_SUMMARIES:], *halves}), int)
    names = [str(label).strip(" :").lower() for label in (labels[rows[at]].as_py() for at in tried.tolist())]
    # Each guess marks the summaries among the tried rows: those named as such, some at the ends, or one anywhere.
    is_named = np.array([_SUMMARY.fullmatch(name) is not None for name in names], bool)
    at_ends = (tried < _SIZES[:, :1]) | (tried >= n - _SIZES[:, 1:])
    guesses = np.vstack([is_named, at_ends, tried == halves[:, None]])
    summed = total - guesses @ x[tried]
    for guess, index in np.argwhere(guesses & (abs(summed[:, None] - x[tried]) < 1e-6 * abs(x[tried]))):
        at, summaries = tried[index], tried[guesses[guess]].tolist()
        if guess == 0:  # with the name, two summed rows are evidence enough
            is_total = bool(_TOTAL.fullmatch(names[index]) and np.count_nonzero(np.delete(x, summaries)) >= 2)
        else:
            is_total = _is_unlikely(x, at, summaries) and all(_stands_apart(labels, rows[i]) for i in summaries)
        if is_total:
            return int(rows[at])
    return None


def _is_unlikely(x: np.ndarray, at: int, summaries: list[int]) -> bool:
    """Whether `x[at]` would hardly be the sum of the rows outside `summaries` by chance."""
    data = np.delete(x, summaries)
    n_summed = np.count_nonzero(data)
    has_many_digits = not math.isclose(float(f"{x[at]:.3g}"), x[at])  # 0.1999999999999997 has one
    if n_summed < 3:
        return False
    # Few summed rows or many summaries need a second coincidence. A small whole mean would not be one.
    has_mean = np.isclose(x[summaries], data.mean(), rtol=0.005, atol=0).any() and (has_many_digits or data.mean() % 1)
    if n_summed < 5:
        return bool(has_many_digits and (len(summaries) == 1 or has_mean))
    n_above = sum(row == position for position, row in enumerate(summaries))
    if max(n_above, len(summaries) - n_above) > _FEW_SUMMARIES and not has_mean:
        return False
    if has_many_digits or summaries == [len(x) - 1]:
        return True
    # Small whole numbers pass by chance if they have both signs, or if any rows at all may be left out of the sum.
    others = x[[row for row in summaries if row != at]]
    return abs(x[at]) > abs(data).max() and (len(others) == 0 or _are_statistics(others, data))


def _are_statistics(values: np.ndarray, data: np.ndarray) -> bool:
    """Whether each value describes the data, perhaps rounded."""
    if len(np.unique([*data, *values])) <= 2:  # every row is then a minimum or a maximum
        return False
    exact = [data.min(), data.max(), np.median(data), len(data)]
    rounded = [data.mean(), data.std(), data.std(ddof=1), data.var(), data.var(ddof=1)]
    known = np.concatenate([exact, *(np.round(rounded, decimals) for decimals in range(4))])
    return bool(np.isclose(values[:, None], known, rtol=1e-3).any(axis=1).all())


def _stands_apart(labels: pa.ChunkedArray, row: int) -> bool:
    """Whether the row starts with a word of its own, or with nothing where few others do."""
    label = labels[row].as_py()
    if label is None:  # among numbers
        return labels.null_count <= _MOST_UNLABELLED
    return not is_number(str(label)) and pc.sum(pc.equal(labels, label)).as_py() <= (1 if label else _MOST_UNLABELLED)
