"""Least squares has its own routes to a lasso path and to `l2="auto"`. Each is held to a peer or a formula."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, LassoCV
from sklearn.model_selection import KFold

from jaxglm import FitWarning, InputError, fit, fit_path
from jaxglm.inference import kernel_ridge
from jaxglm.solvers import continuation
from tests import accelerator

KINDS = [np.asarray, scipy.sparse.csr_array, pd.DataFrame, accelerator.put]
OPTIONS = [(), ("weights", "offset", "standardize"), ("no intercept", "weights")]


def example(n, p, asked=(), density=1.0):
    """X and y; the options that were asked for; and the weights, y less the offset, and the columns' scales."""
    rng = np.random.default_rng(n + p)
    hidden = rng.normal(size=(n, 4))
    X = hidden @ rng.normal(size=(4, p)) + rng.normal(size=(n, p)) + 1
    X = np.float32(X * rng.uniform(0.5, 2, p) * (rng.random((n, p)) < density)).astype(float)
    y = X @ rng.normal(size=p) / np.sqrt(p * density) + rng.normal(size=n) + 3 * ("no intercept" not in asked)
    weights = np.arange(n) % 4 / 2 if "weights" in asked else np.ones(n)
    offset = rng.normal(size=n) * ("offset" in asked)
    scales = np.sqrt(np.average((X - weights @ X / weights.sum()) ** 2, axis=0, weights=weights))
    scales = np.where((scales > 0) & ("standardize" in asked), scales, 1)
    options = {name: value for name, value in [("weights", weights), ("offset", offset)] if name in asked}
    options |= {"family": "gaussian", "standardize": "standardize" in asked, "intercept": "no intercept" not in asked}
    return X, y, options, weights, y - offset, scales


@pytest.mark.parametrize("ratio", [1.0, 0.5])
@pytest.mark.parametrize("asked", OPTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_path_and_a_single_fit_are_scikit_learns(kind, asked, ratio):
    X, y, options, weights, target, scales = example(120, 12, asked)
    path = fit_path(kind(X), y, l1_ratio=ratio, penalties=30, folds=None, **options)
    for penalty, coef in list(zip(path.penalties, path.coefs, strict=True))[::4]:
        peer = ElasticNet(penalty, l1_ratio=ratio, fit_intercept=options["intercept"], tol=1e-13, max_iter=10**5)
        peer.fit(X / scales, target, sample_weight=weights)
        expected = np.append(peer.intercept_, peer.coef_ / scales)[-len(coef) :]
        assert_allclose(coef, expected, atol=1e-8)
        assert_allclose(
            fit(kind(X), y, l1=penalty * ratio, l2=penalty * (1 - ratio), **options).coef, expected, atol=1e-7
        )


@pytest.mark.parametrize("asked", OPTIONS)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_tall_fit_is_condensed_without_loss(kind, asked, monkeypatch):
    monkeypatch.setattr(continuation, "_SHARED_PASS", 0)
    X, y, options, weights, target, scales = example(300, 8, asked, density=0.1)
    model = fit(kind(X), y, l1=0.01, bounds=(0, None), **options)
    peer = ElasticNet(0.01, l1_ratio=1, fit_intercept=options["intercept"], positive=True, tol=1e-13)
    peer.fit(X / scales, target, sample_weight=weights)
    assert_allclose(model.coef[-8:], peer.coef_ / scales, atol=1e-9)
    assert_allclose(model.deviance, weights @ (target - peer.predict(X / scales)) ** 2)


@pytest.mark.parametrize(("n", "p"), [(100, 10), (250, 150)])  # the second updates its factor
def test_cross_validation_is_scikit_learns(n, p):
    X, y, *_ = example(n, p)
    path = fit_path(X, y, family="gaussian", penalties=40, min_ratio=1e-3, folds=KFold(3).split(X))
    peer = LassoCV(alphas=path.penalties, cv=3, tol=1e-11, max_iter=10**5).fit(X, y)
    assert_allclose(path.fold_losses, peer.mse_path_.T, rtol=1e-5)
    assert_allclose(path.best.coef[1:], peer.coef_, atol=1e-7)


@pytest.mark.parametrize("asked", OPTIONS)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_wide_lasso_far_below_the_first_penalty(kind, asked):
    X, y, options, weights, target, scales = example(40, 300, asked)
    model = fit(kind(X), y, l1=1e-3, **options)
    slopes, residuals = model.coef[-300:], target - model.coef[0] * options["intercept"] - X @ model.coef[-300:]
    pulls = (weights * residuals) @ X / weights.sum() / scales / 1e-3
    assert_allclose(pulls, np.where(slopes == 0, pulls.clip(-1, 1), np.sign(slopes)), atol=1e-7)


def test_a_path_goes_on_past_columns_that_are_all_but_equal():
    X, y, *_ = example(300, 6)
    X[:, 0] = X[:, 1] + 1e-4 * X[:, 0]
    path = fit_path(X, y, family="gaussian", penalties=40, min_ratio=1e-9, folds=None)
    pulls = (y - path.coefs[:, :1] - path.coefs[:, 1:] @ X.T) @ X / len(y) / path.penalties[:, None]
    assert path.n_nonzero[-1] == 6
    assert_allclose(pulls, np.where(path.coefs[:, 1:] == 0, pulls.clip(-1, 1), np.sign(path.coefs[:, 1:])), atol=1e-3)


def check_ridge(model, X, weights, target, shares):
    """Against the hat matrix, from a QR factor of X above the penalty's roots."""
    if model.intercept:
        X, shares = np.column_stack([np.ones(len(X)), X]), np.append(0, shares)
    x, y = (X * weights[:, None] ** 0.5)[weights > 0], (target * weights**0.5)[weights > 0]

    def solved(l2):
        q, r = np.linalg.qr(np.vstack([x, np.diag(np.sqrt(l2 * weights.sum() * shares))]))
        q = q[: len(y)]
        return (((y - q @ (y @ q)) / (1 - (q**2).sum(axis=1))) ** 2).sum(), np.linalg.solve(r, y @ q)

    loss, coef = solved(model.l2)
    assert model.l2_criterion == "leave-one-out"
    assert loss < 1.0001 * min(solved(l2)[0] for l2 in [*np.logspace(-4, 4, 17), 0.9 * model.l2, 1.1 * model.l2])
    assert_allclose(model.coef, coef, rtol=1e-6, atol=1e-8)
    assert_allclose(model.deviance, ((y - x @ coef) ** 2).sum(), rtol=1e-6)


@pytest.mark.parametrize("asked", OPTIONS)
@pytest.mark.parametrize(("kind", "density"), [*((kind, 1.0) for kind in KINDS), (scipy.sparse.csr_array, 0.04)])
def test_a_wide_ridge_has_the_least_left_out_loss(kind, density, asked):
    X, y, options, weights, target, scales = example(60, 90, asked, density)
    check_ridge(fit(kind(X), y, l2="auto", **options), X, weights, target, scales**2)


@pytest.mark.parametrize("asked", OPTIONS)
def test_a_tall_ridge_has_the_least_left_out_loss(asked):
    X, y, options, weights, target, scales = example(200, 20, asked)
    check_ridge(fit(X, y, l2="auto", **options), X, weights, target, scales**2)


@pytest.mark.parametrize("change", ["repeated rows", "a huge column", "a large mean", "spared columns", "in parts"])
def test_an_awkward_wide_ridge(change, monkeypatch):
    X, y, options, weights, _, factors = example(40, 70)
    if change == "repeated rows":
        X[:5] = X[5:10]
    elif change == "a huge column":
        X[:, 0] *= 1e8
    elif change == "a large mean":
        X[:, :3] += 1e5
    elif change == "spared columns":
        factors = np.arange(70) % 30 / 10
    else:
        monkeypatch.setattr(kernel_ridge, "_ENTRIES_AT_A_TIME", 1000)
    check_ridge(fit(X, y, l2="auto", penalty_factors=factors, **options), X, weights, y, factors)


def test_a_wide_ridge_sees_a_minimum_that_the_kernel_blurs(rng):
    x = np.linspace(0, 1, 12)
    X, y = x[:, None] ** np.arange(1, 15), np.sin(5 * x) + 1e-7 * rng.normal(size=12)
    model = fit(X, y, family="gaussian", l2="auto")
    assert model.l2 < 1e-11  # below every ridge that XXᵀ resolves


def test_a_wide_ridge_of_factors_with_standard_errors(rng):
    data = pd.DataFrame({name: rng.choice(list("abcdefghijkl"), 40) for name in "pqrst"})
    X = pd.get_dummies(data).to_numpy(float)
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=40)
    model = fit("y ~ .", data.assign(y=y), family="gaussian", l2="auto", covariance="classical")
    check_ridge(model, X, np.ones(40), y, np.ones(X.shape[1]))
    given = fit("y ~ .", data.assign(y=y), family="gaussian", l2=model.l2, covariance="classical")
    assert_allclose(model.std_errors, given.std_errors)


def test_a_wide_ridge_says_what_is_wrong():
    X, y = np.repeat(np.eye(15, 40), 2, axis=0), np.arange(30) % 2  # each row's twin has the other response
    with pytest.warns(FitWarning, match="predict nothing"):
        assert abs(fit(X, y, family="gaussian", l2="auto").coef[1:]).max() < 1e-4
    X[3, 7] = np.inf
    with pytest.raises(InputError, match="inf"):
        fit(X, y, family="gaussian", l2="auto")
