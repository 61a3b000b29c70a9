"""Leave-one-out, the ridge that it chooses, and what else a ridge fit offers."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxglm
from jaxglm.estimators import GLMClassifier
from tests import accelerator
from tests.problems import problem


def refitted(X, y, rows, weights, l1=0.0, l2=0.0, **options):
    """With the same penalty on the summed loss."""
    for row in rows:
        kept = weights * (np.arange(len(y)) != row)
        ratio = weights.sum() / kept.sum()
        model = jaxglm.fit(X, y, weights=kept, l1=l1 * ratio, l2=l2 * ratio, covariance=None, **options)
        yield model.linear_predictor(X[row : row + 1])[0]


@pytest.mark.parametrize("options", [{}, {"l2": 0.3, "standardize": True, "penalty_factors": [0, 1, 2, 3]}])
def test_least_squares_is_exact(options, tmp_path):
    X, y = problem("gaussian", 30)
    X, weights = X + np.array([1e4, 0, 0, 0]), np.arange(30) % 3
    jaxglm.fit(X, y, family="gaussian", weights=weights, **options).save(tmp_path / "model.json")
    found = jaxglm.load(tmp_path / "model.json").leave_one_out(X, y, weights=weights)
    if options:  # a refit would standardise without the row
        variances = np.cov(X.T, aweights=weights, ddof=0).diagonal()
        options = {"l2": 0.3, "penalty_factors": variances * [0, 1, 2, 3]}
    assert_allclose(found, list(refitted(X, y, range(30), weights, family="gaussian", **options)), rtol=1e-8)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("binomial", {"family": "binomial", "link": "probit", "l2": 0.01}),
        ("poisson", {"family": "poisson", "l1": 0.01, "penalty_groups": [0, 0, 1, 1]}),
        ("binomial", {"family": "binomial", "bounds": (0, None)}),
        ("gaussian", {"family": lambda eta, y: jnp.log(jnp.cosh(eta - y))}),
        ("multinomial", {"family": "multinomial", "l2": 0.01}),
        ("multinomial", {"family": "ordinal"}),
    ],
)
def test_one_step_is_close_to_a_refit(data, options):
    X, y = problem(data)
    model = jaxglm.fit(X, y, **options)
    exact = np.array(list(refitted(X, y, range(5), np.ones(len(y)), **options)))
    assert abs(model.leave_one_out(X, y)[:5] - exact).max() < 0.05 * abs(model.linear_predictor(X[:5]) - exact).max()


def test_a_level_of_one_row_and_a_separated_one():
    data = pd.DataFrame({"g": list("aaabcc"), "y": [1, 2, 6, 4, 0, 0], "t": 2.0})
    with pytest.warns(jaxglm.FitWarning, match="separation"):
        model = jaxglm.fit("y ~ g", data, family="poisson", exposure="t")
    with pytest.warns(jaxglm.FitWarning, match="1 of 6 rows"):
        found = model.leave_one_out(data)
    assert_allclose(found, [*(np.log(3) + (3 - np.array([1, 2, 6])) / 6), np.nan, -np.inf, -np.inf])


def criterion(X, y, l2, **options):
    model = jaxglm.fit(X, y, l2=l2, **options)
    weights = options.get("weights")
    eta = model.leave_one_out(X, y, **({} if weights is None else {"weights": weights}))
    with jax.enable_x64(True):
        return np.average(jax.vmap(model.family.row_loss)(eta, 1.0 * y), weights=weights)


@pytest.mark.parametrize(
    ("family", "options"),
    [("binomial", {"weights": np.arange(90) % 3}), ("poisson", {"standardize": True}), ("multinomial", {})],
)
def test_the_choice_is_the_minimum(family, options):
    X, y = problem(family, 90, 25)
    model = jaxglm.fit(X, y, family=family, l2="auto", **options)
    assert "chosen by leave-one-out" in str(model)
    assert_allclose(model.coef, jaxglm.fit(X, y, family=family, l2=model.l2, **options).coef, atol=1e-7)
    losses = [criterion(X, y, model.l2 * factor, family=family, **options) for factor in (1, 0.9, 1.1, 0.01, 100)]
    assert np.argmin(losses) == 0


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, accelerator.put])
def test_the_choice_is_the_same_for_any_kind_of_x(kind):
    X, y = problem("binomial", 90, 25)
    models = [jaxglm.fit(x, y, family="binomial", l2="auto") for x in (X, kind(X))]
    assert_allclose(models[0].l2, models[1].l2, rtol=0.01)


def test_of_several_minima_it_finds_the_least():
    grid, n_several = np.logspace(-9, 7, 400), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, 12)) * np.repeat([100, 1, 0.01], 4)
        y = X @ (rng.normal(size=12) * np.repeat([0.005, 0.1, 35], 4)) + rng.normal(size=30)
        u, s, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)

        def exact(l2, u=u, s=s, y=y):
            hat = u * (s**2 / (s**2 + 30 * l2)) @ u.T + 1 / 30
            return (((y - hat @ y) / (1 - hat.diagonal())) ** 2).sum()

        losses = np.array([exact(l2) for l2 in grid])
        n_several += (np.diff(np.sign(np.diff(losses))) > 0).sum() > 1
        assert exact(jaxglm.fit(X, y, family="gaussian", l2="auto").l2) < 1.0001 * losses.min()
    assert n_several >= 6


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_far_more_columns_than_rows_need_no_folds(kind, rng):
    hidden = rng.normal(size=(40, 5))
    X = (hidden @ rng.normal(size=(5, 2000)) + rng.normal(size=(40, 2000)) + 3) * np.logspace(-2, 2, 2000)
    y = hidden[:, 0] + rng.normal(size=40)
    model = jaxglm.fit(kind(X), y, family="gaussian", l2="auto", standardize=True)
    u, s, _ = np.linalg.svd((X - X.mean(axis=0)) / X.std(axis=0), full_matrices=False)

    def exact(l2):
        hat = u * (s**2 / (s**2 + 40 * l2)) @ u.T + 1 / 40
        return (((y - hat @ y) / (1 - hat.diagonal())) ** 2).sum()

    assert model.l2_criterion == "leave-one-out"
    assert exact(model.l2) < 1.0001 * min(map(exact, np.logspace(-3, 6, 300)))


def test_without_a_minimum():
    X = np.tile([[1.0], [-1]], (10, 1))
    with pytest.warns(jaxglm.FitWarning, match="predict nothing"):
        assert abs(jaxglm.fit(X, np.arange(20) // 10 + 0.01 * X[:, 0], family="gaussian", l2="auto").coef[1]) < 1e-5
    assert_allclose(jaxglm.fit(X, 3 * X[:, 0], family="gaussian", l2="auto").coef[1], 3, rtol=1e-3)


def test_repeated_rows_in_clusters_get_folds(rng):
    X = rng.normal(size=(40, 20))
    y = X[:, :5].sum(axis=1) + 2 * rng.normal(size=40)
    rows = np.repeat(np.arange(40), 8)
    with pytest.warns(jaxglm.FitWarning, match="by folds"):
        clustered = jaxglm.fit(X[rows], y[rows], family="gaussian", l2="auto", cluster=rows)
    single, fooled = (jaxglm.fit(X[kept], y[kept], family="gaussian", l2="auto").l2 for kept in (slice(None), rows))
    assert 5 * fooled < single / 2 < clustered.l2 < 3 * single


def test_bounds_get_folds():
    X, y = problem("gaussian", 60, 10)
    with pytest.warns(jaxglm.FitWarning, match="off its bound"):
        model = jaxglm.fit(X, y, family="gaussian", l2="auto", bounds=(0, None))
    assert model.l2_criterion == "folds"
    assert_allclose(model.coef, jaxglm.fit(X, y, family="gaussian", l2=model.l2, bounds=(0, None)).coef, atol=1e-8)


def test_wide_classes_get_the_minimum_too():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(60, 3))
    X, y = hidden @ rng.normal(size=(3, 90)) + rng.normal(size=(60, 90)), hidden[:, 0] + rng.logistic(size=60) / 2 > 0
    l2 = jaxglm.fit(X, y, family="binomial", l2="auto").l2
    assert np.argmin([criterion(X, y, l2 * factor, family="binomial") for factor in (1, 0.9, 1.1, 0.01, 100)]) == 0


def test_the_estimators_choose_too():
    X, y = problem("binomial", 90, 25)
    assert GLMClassifier(l2="auto").fit(X, y).l2_ == jaxglm.fit(X, y, family="binomial", l2="auto").l2


def test_laplace_intervals_and_leverage():
    X, y = problem("binomial", 50)
    model, ones = jaxglm.fit(X, y, family="binomial", l2=0.1, covariance="classical"), np.column_stack([np.ones(50), X])
    eta = ones @ model.coef
    curvature = expit(eta) * expit(-eta)
    variances = (ones @ np.linalg.inv(ones.T * curvature @ ones + np.diag([0, 5, 5, 5, 5])) * ones).sum(axis=1)
    assert_allclose(
        model.mean_intervals(X), expit(eta[:, None] + np.outer(variances**0.5, [-1.959964, 1.959964])), 1e-6
    )
    assert_allclose(model.leverage(X, y), curvature * variances)
    with pytest.raises(jaxglm.InputError, match="covariance='classical'"):
        jaxglm.fit(X, y, family="binomial", l2=0.1).mean_intervals(X)
    with pytest.raises(jaxglm.InputError, match="biases"):
        model.confidence_intervals()


def test_a_wide_ridge_spends_its_effective_degrees_of_freedom(rng):
    X, y = rng.normal(size=(20, 50)), rng.normal(size=20)
    model = jaxglm.fit(X, y, family="gaussian", l2=3.0, covariance="classical")
    assert_allclose(model.dispersion, model.deviance / (20 - model.leverage(X, y).sum()))
    assert np.isfinite(model.mean_intervals(X)).all()


@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_a_model_as_a_function(family):
    X, y = problem(family)
    options = {"offset": X[:, 0]} if family == "poisson" else {}
    model = jaxglm.fit(X, y, family=family, **options)
    params, predict = model.as_function()
    assert_allclose(jax.jit(predict)(params, X, **options), model.predict(X, **options), rtol=1e-5)
    if family == "poisson":
        slope = jax.grad(predict, 1)(params, X[0], 0.0)
        assert_allclose(slope, model.coef[1:] * model.predict(X[:1], offset=0), rtol=1e-5)
    with pytest.raises(jaxglm.InputError, match="array's own columns"):
        jaxglm.fit("y ~ log(x)", {"x": [1, 2, 3], "y": [1, 3, 2]}, family="gaussian").as_function()
