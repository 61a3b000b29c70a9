"""Softmax fits with many classes: right, in bounded memory, or refused at once."""

import tracemalloc
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

import jaxglm
from jaxglm.design import compiled


def embeddings(rng, n, p, k, separation=0.5):
    """Unequal classes, on correlated columns in many units."""
    y = np.r_[np.arange(k), rng.choice(k, n - k, p=(shares := 1 / np.arange(1, k + 1)) / shares.sum())]
    X = (separation * rng.normal(size=(k, p))[y] + rng.normal(size=(n, p))) / np.arange(1, p + 1) ** 0.5
    return X @ np.linalg.qr(rng.normal(size=(p, p)))[0] * np.logspace(-1, 1, p) + 3, y


def gradient(model, X, y, l2, weights=1.0):
    slopes = (softmax(model.coef[0] + X @ model.coef[1:], axis=1) - np.eye(y.max() + 1)[y]).T * weights
    total = np.sum(weights * np.ones(len(y)))
    return np.vstack([slopes.sum(axis=1) / total, (slopes @ X).T / total + (l2 * model.coef[1:].T).T])


def test_a_ridge_softmax_is_scikit_learns(rng):
    (X, y), weights = embeddings(rng, 2000, 12, 30), rng.integers(1, 4, 2000)
    model = jaxglm.fit(X, y, family="multinomial", l2=1 / weights.sum(), weights=weights)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    assert_allclose(model.coef, np.vstack([peer.intercept_ - peer.intercept_.mean(), peer.coef_.T]), atol=2e-6)
    assert model.steps < 100


@pytest.mark.parametrize("case", ["separable", "sparse", "spared", "repeated"])
def test_the_gradient_vanishes(case, rng):
    X, y = embeddings(rng, 2000, 12, 30, separation=5 if case == "separable" else 0.5)
    l2, factors = 1e-7 if case == "separable" else 1e-3, np.ones(12)
    if case == "sparse":
        X = scipy.sparse.random_array((2000, 4000), density=0.003, rng=rng, format="csr")
        factors = np.ones(4000)
    elif case == "spared":
        factors[0] = 0
    elif case == "repeated":
        X[:, 1], X[:, 2] = X[:, 0], 0
    model = jaxglm.fit(X, y, family="multinomial", l2=l2, penalty_factors=factors)
    assert abs(gradient(model, X, y, l2 * factors)).max() < 1e-5 * l2**0.5
    assert_allclose(model.coef.sum(axis=1), 0, atol=1e-8)


@pytest.mark.parametrize("scale", [1, 1e40, 1e-4])
def test_early_steps_in_float32_leave_no_trace(scale, rng, monkeypatch):
    X, y = embeddings(rng, 6000, 12, 30)
    X[:, 0] = scale * X[:, 0] + (X[:, 1] if scale < 1 else 0)  # beyond float32's range, or nearly collinear
    plain = jaxglm.fit(X, y, family="multinomial", l2=1e-4)
    monkeypatch.setattr(compiled, "_FUSED_ENTRIES", 0)
    with mock.patch.object(compiled, "sum_in_place", wraps=compiled.sum_in_place) as fused:
        model = jaxglm.fit(X, y, family="multinomial", l2=1e-4)
    assert fused.called and model.steps < plain.steps + 15
    assert_allclose(model.predict(X), plain.predict(X), atol=1e-5)


@pytest.mark.parametrize(("n", "k", "l2"), [(3000, 100, 0.0), (20_000, 1000, 1e-2)])
def test_memory_does_not_grow_with_rows_times_classes(n, k, l2, rng):
    y = np.arange(n) % k
    X = rng.normal(size=(len(y), 1)) + y[:, None] / k
    tracemalloc.start()
    try:
        model = jaxglm.fit(X, y, family="multinomial", l2=l2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 120e6 and abs(gradient(model, X, y, l2)).max() < 1e-8


def test_too_many_classes_for_a_hessian_are_refused(rng):
    with pytest.raises(jaxglm.InputError, match=r"1,000 classes.*at most 300.*l2="):
        jaxglm.fit(rng.normal(size=20_000), np.arange(20_000) % 1000, family="multinomial")


def test_soft_labels(rng, x64):
    X, shares, w = rng.normal(size=(50, 3)), rng.dirichlet(np.ones(4), 50), rng.normal(size=(3, 4))
    f = jaxglm.objective(X, shares, family="multinomial", weights=np.arange(50))
    assert_allclose(
        jax.jit(f)(w), -np.average((shares * log_softmax(X @ w, axis=1)).sum(axis=1), weights=np.arange(50))
    )
    assert_allclose(f.derivatives(w).hessian, jax.jit(jax.hessian(f))(w).reshape(12, 12), atol=1e-12)
    assert np.isnan(jaxglm.objective(X, -shares, family="multinomial").derivatives(w).value)
