import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm.solvers import proximal
from tests import accelerator
from tests.problems import problem


def table(n=300):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": 5 * rng.normal(size=n), "z": rng.normal(size=n), "w": rng.integers(1, 4, n)})
    data["g"], data["idle"] = rng.choice(list("abc"), n), rng.choice(list("pqrs"), n)
    return data.assign(y=rng.poisson(np.exp(0.1 * data.x - 0.3 * data.z + 0.7 * (data.g == "b"))))


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, accelerator.put])
def test_bounded_least_squares_matches_scipy(kind, rng):
    X = rng.normal(size=(80, 12)) + rng.normal(size=(80, 1))
    y = X @ rng.normal(size=12) - 4 + rng.normal(size=80)
    model = jaxglm.fit(kind(X), y, family="gaussian", bounds=(-0.3, [0.7] * 6 + [None] * 6))
    ends = [-np.inf] + [-0.3] * 12, [np.inf] + [0.7] * 6 + [np.inf] * 6
    peer = scipy.optimize.lsq_linear(np.column_stack([np.ones(80), X]), y, ends, method="bvls")
    assert_allclose(model.coef, peer.x, atol=1e-10)
    assert_array_equal(model.on_bound, peer.active_mask != 0)
    assert_array_equal(np.isnan(model.p_values), model.on_bound)


@pytest.mark.parametrize("options", [{}, {"covariance": "HC1"}, {"family": "negative_binomial"}])
@pytest.mark.filterwarnings("ignore:Dropped 1")
def test_the_others_are_as_with_an_offset_and_the_model_is_saved(options, tmp_path):
    data, options = table().assign(y=lambda d: d.y * d.w), {"family": "poisson", "weights": "w", **options}
    data.loc[3, "x"] = np.nan
    model = jaxglm.fit("y ~ x + g + z", data, bounds={"z": (-0.1, None), "g": (-5, 5)}, **options)
    held = jaxglm.fit("y ~ x + g", data, offset=-0.1 * data.z, **options)
    model.save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    assert model.coef[-1] == -0.1
    assert_allclose(model.coef[:-1], held.coef, rtol=1e-6)
    assert_allclose(model.std_errors, [*held.std_errors, np.nan], rtol=1e-6)
    assert_allclose(model.aic, held.aic)
    assert "on a bound" in str(model)
    with pytest.raises(jaxglm.InputError, match="bounds"):
        model.term_tests(data)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.05}, {"l1": 0.01, "l2": 0.01}])
def test_bounds_match_glum(penalty):
    glum = pytest.importorskip("glum")
    X, y = problem("binomial", 300, 8)
    alpha = sum(penalty.values())
    ends = {"lower_bounds": np.full(8, -0.05), "upper_bounds": np.full(8, 0.3)}
    peer = glum.GeneralizedLinearRegressor(
        family="binomial", alpha=alpha, l1_ratio=penalty.get("l1", 0) / (alpha or 1), gradient_tol=1e-10, **ends
    )
    model = jaxglm.fit(X, y, family="binomial", bounds=(-0.05, 0.3), **penalty)
    assert 0 < model.on_bound.sum() < 8
    assert_allclose(model.coef, [peer.fit(X, y).intercept_, *peer.coef_], atol=1e-7)


def test_bounds_with_separation_and_aliasing():
    data = table().assign(y=lambda d: d.y * (d.g != "c"), twin=lambda d: d.x)
    with pytest.warns(jaxglm.FitWarning, match="Partial separation"):
        model = jaxglm.fit("y ~ g + z", data, family="poisson", bounds={"z": (0, None)})
    assert_allclose(model.coef, [*jaxglm.fit("y ~ g", data[data.g != "c"], family="poisson").coef, -np.inf, 0])
    assert jaxglm.fit("y ~ g", data, family="poisson", bounds=(-3, None)).coef[2] == -3
    alone = jaxglm.fit("y ~ x", data, family="poisson").coef[1]
    with pytest.warns(jaxglm.FitWarning):
        shared = jaxglm.fit("y ~ x + twin", data, family="poisson", bounds=(0.1 * alone, 0.8 * alone)).coef[1:]
    assert_allclose(shared.sum(), alone)
    assert (shared >= 0.1 * alone).all() and (shared <= 0.8 * alone).all()


@pytest.mark.parametrize("l2", [0, 0.01])
def test_bounds_for_classes(l2, x64):
    X, y = problem("multinomial")
    model = jaxglm.fit(X, y, family="multinomial", bounds=(0, None), l2=l2)
    f = jaxglm.objective(X, y, family="multinomial", l2=l2, intercept=True)
    slopes = f.derivatives(model.coef).gradient.reshape(model.coef.shape)[:, int(not l2) :]
    on_bound = model.on_bound[:, int(not l2) :]
    assert model.coef[1:].min() == 0
    assert_allclose(slopes[~on_bound], 0, atol=1e-9)
    assert slopes[on_bound].min() > 0


def assert_group_optimal(X, residuals, coef, labels, l1, scales=1.0):
    pull, w = X.T @ residuals / len(X) / scales, coef * scales
    for label in set(labels):
        own = np.equal(labels, label)
        strength, norm = l1 * w[own].size ** 0.5, np.linalg.norm(w[own])
        if norm:
            assert_allclose(pull[own], strength * w[own] / norm, atol=1e-6 * strength)
        else:
            assert np.linalg.norm(pull[own]) <= strength * (1 + 1e-9)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_factor_leaves_whole(standardize):
    data = table()
    options = {"family": "poisson", "penalty_groups": "terms", "standardize": standardize}
    model = jaxglm.fit("y ~ x + g + idle", data, l1=0.12 if standardize else 0.05, **options)
    X = pd.get_dummies(data[["x", "g", "idle"]]).to_numpy(float)
    assert_array_equal(model.coef[1:] != 0, [1] * 4 + [0] * 4)
    scales = X.std(axis=0) if standardize else 1.0
    assert_group_optimal(X, data.y - model.predict(data), model.coef[1:], [0, 1, 1, 1, 2, 2, 2, 2], model.l1, scales)
    path = jaxglm.fit_path("y ~ x + g + idle", data, penalties=[1, model.l1], folds=None, **options)
    assert_allclose(path.coefs[1], model.coef, atol=1e-7)


def test_wide_paths_of_groups_and_bounds(rng):
    X, labels = rng.normal(size=(60, 900)), rng.permutation(900) // 3
    y = X[:, labels < 2].sum(axis=1) - 2 * X[:, labels == 2][:, 0] + rng.normal(size=60)
    path = jaxglm.fit_path(X, y, family="gaussian", penalty_groups=labels, penalties=15, folds=None)
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]
    for l1, coef in zip(path.penalties, path.coefs, strict=True):
        assert_group_optimal(X, y - coef[0] - X @ coef[1:], coef[1:], labels, l1)
    path = jaxglm.fit_path(X, y, family="gaussian", bounds=(0, 0.5), penalties=15, folds=None)
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]
    assert path.coefs[:, 1:].max() == 0.5
    for l1, coef in zip(path.penalties, path.coefs, strict=True):
        pull, w = X.T @ (y - coef[0] - X @ coef[1:]) / 60 - l1, coef[1:]
        assert_allclose(np.clip(w + pull, 0, 0.5), w, atol=1e-7)


def test_groups_and_bounds_without_a_hessian(rng, monkeypatch):
    monkeypatch.setattr(proximal, "LARGEST_HESSIAN", 0)
    X, labels = rng.normal(size=(50, 60)) + rng.normal(size=(50, 1)), np.arange(60) // 3
    y = X[:, :6].sum(axis=1) + rng.normal(size=50)
    model = jaxglm.fit(X, y, family="gaussian", l1=0.02, penalty_groups=labels)
    assert_group_optimal(X, y - model.predict(X), model.coef[1:], labels, 0.02)
    model = jaxglm.fit(X, y, family="gaussian", l1=0.002, bounds=(0, 0.5))
    w, pull = model.coef[1:], X.T @ (y - model.predict(X)) / 50 - 0.002
    assert_allclose(np.clip(w + pull, 0, 0.5), w, atol=1e-8)


def test_a_group_has_all_classes_of_its_columns():
    X, y = problem("multinomial")
    model = jaxglm.fit(X, y, family="multinomial", l1=0.03, penalty_groups=list("aabc"))
    assert_group_optimal(X, np.eye(3)[y.astype(int)] - model.predict(X), model.coef[1:], [0, 0, 1, 2], 0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "No value of 'x'"),
        ({"bounds": 0}, r"takes \(lower, upper\)"),
        ({"bounds": ([0, 0, 0], None)}, "one for each"),
        ({"bounds": {"Intercept": (0, 1)}}, "intercept takes no"),
        ({"bounds": {"xx": (0, 1)}}, "'x'"),
        ({"bounds": (0, 1), "firth": True}, "firth"),
        ({"penalty_groups": "terms"}, "needs a lasso"),
        ({"penalty_groups": [0], "l1": 1}, "a label for each"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.fit("y ~ x + z", table(), family="poisson", **options)
