"""A spreadsheet's row of totals, which would be fitted as one more observation."""

import re
from collections.abc import Callable

import numpy as np

_FEWEST_SUMMED = 5
_MOST_SUMMARIES = 3  # rows such as a total, a mean and a count, above or below the data
_MOST_NAMED = 20
_SUMMARY = re.compile(
    r"(?P<total>(grand )?totals?|sum)|mean|average|avg|median|min(imum)?|max(imum)?|count|n|sd|std\.? ?(dev)?|variance",
    re.IGNORECASE,
)


def named_summaries(label_of: Callable[[int], str | None], n_rows: int) -> dict[int, bool]:
    """The rows near either end that are named as summaries, and whether each is named as the total."""
    ends = sorted({*range(n_rows)[:_MOST_NAMED], *range(n_rows)[-_MOST_NAMED:]})
    names = {row: _SUMMARY.fullmatch((label_of(row) or "").strip(" :")) for row in ends}
    return {row: bool(name["total"]) for row, name in names.items() if name}


def named_total(values: np.ndarray, summaries: dict[int, bool]) -> int | None:
    """The row that is named as the total and holds it. With the name, two summed rows are evidence enough."""
    for row in (row for row, is_total in summaries.items() if is_total):
        data = np.nan_to_num(np.delete(values, list(summaries)), posinf=0, neginf=0)
        if np.count_nonzero(data) >= 2 and abs(data.sum() - values[row]) < 1e-6 * abs(values[row]):
            return row
    return None


def row_of_totals(values: np.ndarray, is_odd: Callable[[int], bool]) -> int | None:
    """The row that holds the sum of the data. `is_odd` says whether a row starts unlike any other."""
    rows = np.flatnonzero(np.isfinite(values))
    n, x = len(rows), values if len(rows) == len(values) else values[rows]
    if n <= _FEWEST_SUMMED:
        return None
    total, edge = x.sum(), range(_MOST_SUMMARIES + 1)
    # Each candidate, with the rows that are no data if it is the total.
    ends = ([*range(above), *range(n - below, n)] for above in edge for below in edge if above + below < n)
    between = np.flatnonzero(abs(x - total / 2) < 1e-6 * abs(total))[:2]
    for at, others in [*((at, end) for end in ends for at in end), *((at, [at]) for at in between)]:
        if not abs(total - x[others].sum() - x[at]) < 1e-6 * abs(x[at]):
            continue
        data = np.delete(x, others)
        # A column that is nearly all zeros, or of small whole numbers with both signs, would pass by chance.
        stands_out = others == [n - 1] or abs(x[at]) > abs(data).max() or float(f"{x[at]:.3g}") != x[at]
        if stands_out and np.count_nonzero(data) >= _FEWEST_SUMMED and all(is_odd(rows[row]) for row in others):
            return int(rows[at])
    return None
