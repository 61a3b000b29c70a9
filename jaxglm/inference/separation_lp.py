"""Linear programs on the cone {u : Au ≥ 0}."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

# Each program sees only this many more rows than the last; the others are checked against its answer.
_ROWS_PER_ROUND = 500
_ZERO = 1e-9
_NOT_A_SUM = 1e-7


def widest_direction(a: scipy.sparse.csr_array) -> np.ndarray:
    """A u with Au ≥ 0 that makes as many rows positive as any can, each of them at least 1."""
    u = np.zeros(a.shape[1])
    for columns, part in _independent_parts(a):
        scale = abs(part).max(axis=0)
        rows = _unit_rows(part / scale)
        direction = np.linalg.solve(rows, np.ones(len(rows))) if _is_invertible(rows) else _widest(rows)
        positive = rows @ direction > 0.5
        if positive.any():
            u[columns] = direction / scale / (part[positive] @ (direction / scale)).min()
    return u


def possible_signs(a: scipy.sparse.csr_array, forms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row c of `forms`, whether c·u can be positive, and whether it can be negative, on the cone."""
    positive, negative = np.zeros(len(forms), bool), np.zeros(len(forms), bool)
    for columns, part in _independent_parts(a):
        scale = abs(part).max(axis=0)
        rows = _unit_rows(part / scale)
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


def scattered_directions(a: scipy.sparse.csr_array, count: int) -> np.ndarray:
    """Random u with Au ≥ 0, as columns. Most are on the cone's faces, where a form of either sign shows it soonest."""
    u = np.random.default_rng(0).normal(size=(a.shape[1], count)) ** 3
    for columns, part in _independent_parts(a):
        scale = abs(part).max(axis=0)
        rows, noise = _unit_rows(part / scale), u[columns]
        if len(columns) == 1 or _is_invertible(rows):
            nearest = np.linalg.solve(rows[: len(columns)], noise.clip(0))
        else:
            from scipy.optimize import nnls

            nearest = np.transpose([g + rows.T @ nnls(rows.T, -g, maxiter=100 * len(rows))[0] for g in noise.T])
        u[columns] = nearest / scale[:, None]
    return u


def _is_invertible(rows: np.ndarray) -> bool:
    """As the distinct rows of one factor's separated levels are, however many of them there may be."""
    return len(rows) == rows.shape[1] > 1 and bool(np.linalg.cond(rows, 1) < 1e7)


def _is_combination(rows: np.ndarray, form: np.ndarray) -> bool:
    """By Farkas's lemma, form·u ≥ 0 on the whole cone if and only if it is a non-negative sum of rows."""
    if len(form) == 1:
        return bool((rows * form > 0).any())
    from scipy.optimize import nnls

    return bool(nnls(rows.T, form, maxiter=100 * len(rows))[1] < _NOT_A_SUM)


def _independent_parts(a: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of columns that share no row, each with its distinct rows as a dense array. A rare level is one column."""
    count, labels = connected_components(abs(a).T @ abs(a), directed=False)
    by_column = a.tocsc()
    for label in range(count):
        columns = np.flatnonzero(labels == label)
        part = by_column[:, columns]
        if part.nnz:
            part = part.tocsr()[np.unique(part.indices)]
            # Equal rows, and no others, have the same product with arbitrary numbers.
            keys = part @ (np.random.default_rng(0).uniform(1, 2, (len(columns), 2)) / abs(part).sum(axis=0)[:, None])
            yield columns, part[np.sort(np.unique(keys.view(complex), return_index=True)[1])].toarray()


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
