"""Factors that stay as codes, against their dummy columns."""

import numpy as np
import pytest

import jaxglm
from jaxglm.design import base
from jaxglm.design.dense import Dense
from jaxglm.design.table import Coded, Table
from jaxglm.objectives.hessians import Schur


@pytest.mark.parametrize("n", [500, 70_000])
@pytest.mark.parametrize("counts", [(3, 9), (3, 9, 4, 20), (2, 5, 200)])
def test_products_are_those_of_the_dummies(n, counts, rng):
    numbers, codes = rng.normal(size=(n, 1)), [rng.integers(count, size=n) for count in counts]
    X = np.hstack([numbers, *(np.eye(count)[code, 1:] for code, count in zip(codes, counts, strict=True))])
    p, starts = X.shape[1], np.cumsum([0, *(count - 1 for count in counts)])
    coded = tuple(Coded(np.where(code == 0, p, start + code)) for code, start in zip(codes, starts, strict=False))
    table, h, w = Table(Dense(numbers), np.array([0]), coded, p), rng.normal(size=n), rng.normal(size=(p, 2))
    np.testing.assert_allclose(table.map(base.dot, w=w), X @ w, atol=1e-12)
    np.testing.assert_allclose(table.reduce(base.transpose_dot, h), h @ X, atol=1e-9)
    np.testing.assert_allclose(table.reduce(base.gram, h), X.T * h @ X, atol=1e-9)
    rows, columns = slice(5, None, 2), np.arange(0, p, 2)
    part = X[rows][:, columns]
    taken = table.take_rows(rows).take_columns(columns)
    np.testing.assert_allclose(taken.reduce(base.gram, h[rows]), part.T * h[rows] @ part, atol=1e-9)
    squares = table.reduce(lambda block, h: block.squares(h), h)
    np.testing.assert_allclose(squares, h @ X**2, atol=1e-9)


def test_a_schur_hessian_is_the_dense_one(rng):
    n, levels = 2000, 300
    numbers, codes, y = rng.normal(size=(n, 2)), np.arange(n) % levels, rng.poisson(2, n)
    table = Table(Dense(numbers), np.arange(2), (Coded(2 + codes),), 2 + levels)
    w, X = 0.1 * rng.normal(size=3 + levels), np.c_[np.ones(n), numbers, np.eye(levels)[codes]]
    f = jaxglm.objective(table, y, family="poisson", intercept=True, l2=0.01)
    hessian = f.derivatives(w, as_operator=True).hessian
    expected = X.T * np.exp(X @ w) @ X / n + np.diag([0] + [0.01] * (2 + levels))
    assert isinstance(hessian, Schur)
    np.testing.assert_allclose(hessian.matrix, expected, atol=1e-13)
    factor = hessian.inverse(np.ones(len(w), bool)).factor()
    np.testing.assert_allclose(factor @ factor.T, np.linalg.inv(expected), atol=1e-9)
