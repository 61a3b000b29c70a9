"""The cone {u : Au ≥ 0}: a direction deep inside it, the signs that forms take on it, and its edges."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jaxglm.arrays import even_slices
from jaxglm.design.threads import single_threaded_blas
from jaxglm.linalg import triangular_inverse

# Each program sees only this many more rows than the last; the others are checked against its answer.
_ROWS_PER_ROUND = 500
_ZERO = 1e-9
_NOT_A_SUM = 1e-7
_MOST_RAYS = 1000  # beyond one for each dimension; their number can grow exponentially with that


def widest_direction(a: scipy.sparse.sparray) -> np.ndarray:
    """A u with Au ≥ 0 that makes as many rows positive as any can, each of them at least 1."""
    u = np.zeros(a.shape[1])
    for columns, part, scale in _independent_parts(a):
        rows = _unit_rows(part)
        direction = np.linalg.solve(rows, np.ones(len(rows))) if _is_invertible(rows) else _widest(rows)
        positive = rows @ direction > 0.5
        if positive.any():
            u[columns] = direction / scale / (part[positive] @ direction).min()
    return u


def possible_signs(a: scipy.sparse.sparray, forms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row c of `forms`, whether c·u can be positive, and whether it can be negative, on the cone."""
    positive = np.count_nonzero(forms[:, abs(a).sum(axis=0) == 0], axis=1) > 0  # no row bounds those columns
    negative = positive.copy()
    for columns, part, scale in _independent_parts(a):
        rows = _unit_rows(part)
        touched = np.flatnonzero(forms[:, columns].any(axis=1))
        if _is_invertible(rows):  # each form is then a sum of rows in just one way
            shares = np.linalg.solve(rows.T, _unit_rows(forms[np.ix_(touched, columns)] / scale).T)
            positive[touched] |= (shares > _NOT_A_SUM).any(axis=0)
            negative[touched] |= (shares < -_NOT_A_SUM).any(axis=0)
            continue
        for index in touched:
            form = _unit_rows(forms[None, index, columns] / scale)[0]
            positive[index] = positive[index] or not _is_combination(rows, -form)
            negative[index] = negative[index] or not _is_combination(rows, form)
    return positive, negative


@single_threaded_blas()
def spanning_rays(a: scipy.sparse.sparray, rounding: float = 0.0) -> tuple[np.ndarray, bool]:
    """Columns whose non-negative sums include the whole cone, and whether they are its edges and so give no more.

    Some u must make every row positive. It is best if Au = 1, and the rays are then about as long as that u.
    Columns that are dependent to within `rounding` leave the cone open both ways.
    """
    blocks, is_exact = [], True
    for columns, part, scale in _independent_parts(a):
        rays, is_finished = _edges(part, rounding)
        blocks.append(np.zeros((a.shape[1], rays.shape[1])))
        blocks[-1][columns] = rays / scale[:, None]
        is_exact &= is_finished
    unbounded = np.equal.outer(np.arange(a.shape[1]), np.flatnonzero(abs(a).sum(axis=0) == 0)).astype(float)
    return np.hstack([*blocks, unbounded, -unbounded]), is_exact


def _edges(a: np.ndarray, rounding: float) -> tuple[np.ndarray, bool]:
    """The double description method: start from as many rows as the rank, and cut the cone with one more at a time."""
    if a.shape[1] == 1:
        return 1 / a[[abs(a).argmax()]], True
    # Pivoting picks rows that are no sum of others, which for a factor's levels are all that matter.
    axes, triangle, _ = scipy.linalg.qr(a.T, pivoting=True)
    rank = np.count_nonzero(abs(triangle.diagonal()) > max(rounding, 1e-15) * abs(triangle[0, 0]))
    basis, lines = axes[:, :rank] @ triangular_inverse(triangle[:rank, :rank]).T, axes[:, rank:]
    rows = a @ basis
    rows = rows[np.argsort(rows.min(axis=1))]  # the deepest cuts first
    rays, is_finished = _cut_by_all(rows[rows.min(axis=1) < -_ZERO])
    return np.hstack([basis @ rays, lines, -lines]), is_finished


def _cut_by_all(rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """The edges of {u ≥ 0 : rows·u ≥ 0}, each with a sum of 1. If there are too many, those for some of the rows."""
    rank = rows.shape[1]
    rays, on_face = np.eye(rank), ~np.eye(rank, dtype=bool)  # rays × the faces so far
    for some in even_slices(len(rows), _ROWS_PER_ROUND):
        left = rows[some]
        while (depths := (left @ rays).min(axis=1)).min(initial=0) < -_ZERO:
            heights = left[depths.argmin()] @ rays
            left, kept = left[depths < -_ZERO], heights >= -_ZERO
            pairs = _neighbours(on_face, np.flatnonzero(heights > _ZERO), np.flatnonzero(~kept), rank)
            is_flat = heights.max() <= _ZERO  # what is left would be thinner than rounding
            if is_flat or pairs is None or kept.sum() + pairs.shape[1] > rank + _MOST_RAYS:
                return rays, False
            above, below = pairs
            share = heights[above] / (heights[above] - heights[below])
            rays = np.hstack([rays[:, kept], (1 - share) * rays[:, above] + share * rays[:, below]])
            on_new_face = np.append(heights[kept] <= _ZERO, np.ones(len(share), bool))
            on_face = np.column_stack([np.vstack([on_face[kept], on_face[above] & on_face[below]]), on_new_face])
    return rays, True


def _neighbours(on_face: np.ndarray, first: np.ndarray, second: np.ndarray, rank: int) -> np.ndarray | None:
    """Pairs of one ray from each list such that no third is on all their common faces. None if too many may be."""
    faces = on_face.astype(np.float32)
    i, j = np.nonzero(faces[first] @ faces[second].T >= rank - 2)
    if len(i) > 16 * _MOST_RAYS:
        return None
    common = faces[first[i]] * faces[second[j]]
    is_edge = np.count_nonzero(common @ (1 - faces).T == 0, axis=1) == 2
    return np.array([first[i], second[j]])[:, is_edge]


def _is_invertible(rows: np.ndarray) -> bool:
    """As the distinct rows of one factor's separated levels are, however many of them there may be."""
    return len(rows) == rows.shape[1] > 1 and bool(np.linalg.cond(rows, 1) < 1e7)


def _is_combination(rows: np.ndarray, form: np.ndarray) -> bool:
    """By Farkas's lemma, form·u ≥ 0 on the whole cone if and only if it is a non-negative sum of rows."""
    if len(form) == 1:
        return bool((rows * form > 0).any())
    from scipy.optimize import nnls

    return bool(nnls(rows.T, form, maxiter=100 * len(rows))[1] < _NOT_A_SUM)


def _independent_parts(a: scipy.sparse.sparray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Groups of columns that share no row, each with its rows as a dense array, and what its columns were divided by.

    A rare level is a part of one column.
    """
    entries, n_rows = a.tocoo(), a.shape[0]
    row, column, values = (part[entries.data != 0] for part in (entries.row, entries.col, entries.data))
    links = scipy.sparse.coo_array((values, (row, n_rows + column)), shape=(sum(a.shape),) * 2)
    labels = connected_components(links, directed=False)[1][row]
    order = np.argsort(labels)
    for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        rows, i = np.unique(row[own], return_inverse=True)
        columns, j = np.unique(column[own], return_inverse=True)
        part = np.zeros((len(rows), len(columns)))
        part[i, j] = values[own]
        scale = abs(part).max(axis=0)
        yield columns, part / scale, scale


def _unit_rows(a: np.ndarray) -> np.ndarray:
    return a / abs(a).max(axis=1, keepdims=True)


def _widest(a: np.ndarray) -> np.ndarray:
    if a.shape[1] == 1:
        return np.sign(a[0]) * (a * a[0] > 0).all()
    basis = np.eye(a.shape[1])
    working = np.arange(len(a)) % (1 + len(a) // _ROWS_PER_ROUND) == 0
    while basis.size:
        projected = a @ basis
        live = abs(projected).max(axis=1) > _ZERO
        if not (working & live).any():
            if not live.any():
                break
            working[np.flatnonzero(live)[:_ROWS_PER_ROUND]] = True
        chosen = projected[working & live]
        u, positive = _solve(chosen)
        if not positive.all():  # those rows are 0 on the whole cone, so it lies in their null space
            basis = basis @ scipy.linalg.null_space(chosen[~positive], rcond=_ZERO)
            continue
        margins = np.where(live & ~working, projected @ u, np.inf)
        if margins.min() > 0.75:
            return basis @ u
        worst = np.argsort(margins)[:_ROWS_PER_ROUND]
        working[worst[margins[worst] <= 0.75]] = True
    return np.zeros(a.shape[1])


def _solve(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maximise Σt subject to Au ≥ t and 0 ≤ t ≤ 1. Scaling u up makes each t either 0 or 1."""
    from scipy.optimize import linprog

    m, r = a.shape
    result = linprog(
        np.concatenate([np.zeros(r), -np.ones(m)]),
        A_ub=scipy.sparse.hstack([-a, scipy.sparse.eye_array(m)]),
        b_ub=np.zeros(m),
        bounds=[(None, None)] * r + [(0, 1)] * m,
    )
    if result.x is None:
        return np.zeros(r), np.zeros(m, bool)
    return result.x[:r], result.x[r:] > 0.5
