import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.datasets import make_circles
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import PolynomialFeatures

import jaxglm
from jaxglm.features import kernel, polynomial
from tests.problems import response


def laplacian(a, b):
    return jnp.exp(-0.4 * jnp.abs(a - b).sum())


def curved(rng, n=150):
    X = rng.normal(size=(n, 3))
    return X, np.sin(X[:, 0]) * X[:, 1] + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
@pytest.mark.parametrize("interactions_only", [False, True])
def test_polynomial_equals_the_expanded_columns(rng, family, interactions_only):
    X = rng.uniform(-1, 1, (400, 3))
    y = response(family, X[:, :1] * X[:, 1:], rng)
    expand = PolynomialFeatures(3, include_bias=False, interaction_only=interactions_only).fit(X)
    model = jaxglm.fit(X, y, family=family, features=polynomial(3, interactions_only=interactions_only))
    plain = jaxglm.fit(expand.transform(X), y, family=family)
    assert model.terms[1:].tolist() == [name.replace(" ", ":") for name in expand.get_feature_names_out()]
    assert_allclose([model.coef, model.std_errors], [plain.coef, plain.std_errors], rtol=1e-6)
    assert_allclose(model.predict(csr_array(X / 2)), plain.predict(expand.transform(X / 2)), rtol=1e-6)


def test_polynomial_leaves_out_what_indicators_repeat(rng):
    X = np.column_stack([np.eye(3)[rng.integers(3, size=50), 1:], rng.normal(size=50)])
    model = jaxglm.fit(X, rng.normal(size=50), family="gaussian", features=polynomial(2))
    assert model.terms.tolist() == ["Intercept", "x0", "x1", "x2", "x0:x2", "x1:x2", "x2^2"]


@pytest.mark.parametrize(
    ("start", "degree", "dtype", "term"),
    [
        (2000, 2, float, "x0"),
        (2000, 5, float, "(x0-2010)"),
        (2000, 2, np.float32, "(x0-2010)"),
        (-1.7e9, 2, float, "(x0+1699999990)"),
    ],
)
def test_polynomial_of_an_uncentred_column(start, degree, dtype, term):
    t = np.arange(20)
    model = jaxglm.fit((start + t).astype(dtype), (t - 8) ** degree, family="gaussian", features=polynomial(degree))
    assert_allclose(model.predict([start + 30]), 22**degree, rtol=1e-8)
    assert model.terms[1] == term


def test_a_kernel_keeps_all_levels_equally_far_apart(rng, tmp_path):
    codes, (X, y) = rng.integers(3, size=150), curved(rng)
    data = {"g": np.array(list("abc"))[codes], "x": X[:, 0], "y": y}
    jaxglm.fit("y ~ x + g", data, family="gaussian", features=kernel(gamma=0.3), l2=0.01).save(tmp_path / "m")
    one_hot = np.column_stack([np.eye(3)[codes], X[:, 0]])
    expected = jaxglm.fit(one_hot, y, family="gaussian", features=kernel(gamma=0.3), l2=0.01).predict(one_hot)
    assert_allclose(jaxglm.load(tmp_path / "m").predict(data), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (kernel("linear"), {"kernel": "linear"}),
        (kernel("linear", landmarks=20), {"kernel": "linear"}),
        (
            kernel("polynomial", gamma=0.5, constant=2, degree=2),
            {"kernel": "poly", "gamma": 0.5, "coef0": 2, "degree": 2},
        ),
        (kernel("rbf", gamma=0.3), {"kernel": "rbf", "gamma": 0.3}),
        (kernel(laplacian), {"kernel": "laplacian", "gamma": 0.4}),
    ],
)
@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_kernel_ridge_matches_scikit_learn(rng, features, options, form):
    (X, y), new = curved(rng), rng.normal(size=(30, 3))
    weights = rng.integers(3, size=len(y))
    model = jaxglm.fit(form(X), y, family="gaussian", features=features, l2=1e-3, intercept=False, weights=weights)
    peer = KernelRidge(alpha=1e-3 * weights.sum(), **options).fit(X, y, sample_weight=weights)
    assert_allclose(model.predict(new), peer.predict(new), atol=1e-8)


def test_kernel_logistic_regression_satisfies_the_representer_theorem(rng):
    X, y = curved(rng)
    model = jaxglm.fit(X, y > 0, family="binomial", features=kernel(gamma=0.5), l2=0.01)
    dual = ((y > 0) - model.predict(X)) / (0.01 * len(y))
    assert_allclose(model.linear_predictor(X / 2), model.coef[0] + rbf_kernel(X / 2, X, gamma=0.5) @ dual, atol=1e-6)


@pytest.mark.parametrize("features", [kernel("rbf"), kernel("polynomial"), kernel("rbf", landmarks=30), polynomial(2)])
@pytest.mark.parametrize("shape", ["xor", "rings"])
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_separates_what_a_line_cannot(rng, features, shape, family):
    X, y = make_circles(400, noise=0.05, factor=0.4, random_state=0)
    if shape == "xor":
        X = rng.choice([-1, 1], (400, 2)) + 0.2 * rng.normal(size=(400, 2))
        y = X[:, 0] * X[:, 1] > 0
    line, curve = (jaxglm.fit(X[:200], y[:200], family=family, features=f, l2=1e-3) for f in (None, features))
    assert (curve.classify(X[200:]) == y[200:]).all()
    assert (line.classify(X[200:]) == y[200:]).mean() < 0.8


def test_nystrom_approaches_the_exact_fit(rng):
    X, y = curved(rng, 500)
    exact = KernelRidge(alpha=0.5, kernel="rbf", gamma=0.2).fit(X, y).predict(X)
    features = (kernel(gamma=0.2, landmarks=count) for count in (10, 60, 300))
    models = (jaxglm.fit(X, y, family="gaussian", features=f, l2=1e-3, intercept=False) for f in features)
    coarse, medium, fine = (np.std(model.predict(X) - exact) for model in models)
    assert fine < medium / 10 < coarse / 30


def test_landmarks_ignore_row_order_and_storage_but_follow_the_seed(rng):
    X, y = curved(rng)

    def predictions(rows, y, seed=0):
        return jaxglm.fit(rows, y, family="gaussian", features=kernel(landmarks=12, seed=seed), l2=0.01).predict(X)

    assert_allclose(predictions(csr_array(X[::-1]), y[::-1]), predictions(X, y), atol=1e-9)
    assert abs(predictions(X, y, seed=1) - predictions(X, y)).max() > 1e-3


def test_the_default_width_follows_the_units(rng):
    X, y = curved(rng)
    near, far = (
        jaxglm.fit(A, y, family="gaussian", features=kernel(), l2=1e-3).predict(A) for A in (X, 1e3 * X + 1.7e9)
    )
    assert_allclose(far, near, atol=1e-6)


@pytest.mark.parametrize("features", [polynomial(2), kernel(landmarks=40)])
def test_features_too_large_to_hold_give_the_same_fit(rng, monkeypatch, features):
    X, y = curved(rng, 3000)
    X[:, 2] += 100
    held = jaxglm.fit(X, y > 0, family="binomial", features=features, l2=1e-3)
    monkeypatch.setattr("jaxglm.features.mapping._MOST_HELD", 0)
    monkeypatch.setattr("jaxglm.design.base._WORKING_ENTRIES", 2**15)
    assert_allclose(
        jaxglm.fit(X, y > 0, family="binomial", features=features, l2=1e-3).predict(X), held.predict(X), 1e-5
    )


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda: "rbf", "not a feature map"),
        (lambda: kernel("rfb"), "Did you mean 'rbf'"),
        (lambda: kernel(gama=1), "Did you mean 'gamma'"),
        (lambda: kernel(gamma=0), "positive"),
        (lambda: kernel("rbf", degree=2), "does not apply"),
        (lambda: kernel(seed=None), "whole number"),
        (lambda: kernel(landmarks=0), "whole number"),
        (lambda: kernel(lambda a, b: a * b), "one number"),
        (lambda: kernel(lambda a, b: a @ b + a[0]), "not symmetric"),
        (lambda: kernel(lambda a, b: jnp.abs(a - b).sum()), "not positive semidefinite"),
        (lambda: polynomial(1.5), "whole number"),
        (lambda: polynomial(100), "176,850 terms"),
    ],
)
def test_refusals(rng, features, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.fit(*curved(rng), family="gaussian", features=features(), l2=1)


@pytest.mark.parametrize("features", [polynomial(2), kernel()])
def test_a_map_does_not_hide_an_infinity(rng, features):
    X, y = curved(rng)
    model = jaxglm.fit(X, y, family="gaussian", features=features, l2=1)
    X[3, 1] = np.inf
    with pytest.raises(jaxglm.InputError, match="row 3, column 1"):
        model.predict(X)
    with pytest.raises(jaxglm.InputError, match="row 3, column 1"):
        jaxglm.fit(X, y, family="gaussian", features=features, l2=1)


@pytest.mark.parametrize("role", ["kernel", "metric"])
def test_a_model_keeps_its_function_as_it_was_at_the_fit(rng, role):
    def function(a, b):
        distance = abs(a - b) @ scales
        return jnp.exp(-distance) if role == "kernel" else distance

    X, y, scales = rng.normal(size=(200, 2)), rng.integers(2, size=200), np.array([1.0, 0.1])
    if role == "kernel":
        model = jaxglm.fit(X, y, family="binomial", features=kernel(function), l2=1e-3)
    else:
        model = jaxglm.nearest_neighbors(X, y, metric=function)
    expected = model.predict(X)
    scales = scales[::-1]
    np.testing.assert_allclose(model.predict(X[:20]), expected[:20], rtol=1e-9)  # few rows compile anew


def test_features_that_are_not_held_serve_a_lasso(rng, monkeypatch):
    X, y = rng.normal(size=(200, 4)), rng.normal(size=200)
    options = {"family": "gaussian", "features": polynomial(3), "l1": 0.05}
    expected = jaxglm.fit(X, y + X[:, 0] * X[:, 1], **options).coef
    monkeypatch.setattr("jaxglm.features.mapping._MOST_HELD", 0)
    np.testing.assert_allclose(jaxglm.fit(X, y + X[:, 0] * X[:, 1], **options).coef, expected, atol=1e-8)


def test_a_kernel_that_overflows_is_refused(rng):
    with pytest.raises(jaxglm.InputError, match="largest value on these data is inf"):
        jaxglm.fit(1e120 * rng.random((9, 2)), np.arange(9), family="gaussian", features=kernel("polynomial", gamma=1))
