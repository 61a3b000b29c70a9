"""SciPy sparse matrices as X."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import InputError, fit, fit_path
from tests.optimality import violation
from tests.problems import FAMILIES, irls, response


def small(family, n=300, p=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.3)
    return X, response(family, X, rng)


def documents(n, p, classes, length=20):
    """Half of each document's words come from its class's own part of the vocabulary."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    words = (p * rng.random((n, length)) ** 4).astype(int)
    words[:, ::2] = (words[:, ::2] + 7 * y[:, None]) % p
    rows = np.repeat(np.arange(n), length)
    return scipy.sparse.csr_array((np.ones(n * length), (rows, words.ravel())), shape=(n, p)), y


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array"])
def test_every_format_gives_the_textbook_fit(form):
    X, y = small("poisson")
    model = fit(getattr(scipy.sparse, form)(X), y, family="poisson")
    assert_allclose([model.coef, model.std_errors], irls(X, y, "poisson"), rtol=1e-7)
    assert_allclose(model.predict(getattr(scipy.sparse, form)(X[:5])), model.predict(X[:5]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "standardize": True}, {"l1": 0.01, "standardize": True}])
def test_sparse_equals_dense(family, options):
    X, y = small(family)
    X[:, 0] += 1e6  # a column that needs centring
    dense, sparse = (fit(x, y, family=family, **options) for x in (X, scipy.sparse.csr_array(X)))
    assert_allclose(sparse.coef[1:], dense.coef[1:], atol=1e-8)
    assert_allclose(sparse.predict(X), dense.predict(X), atol=1e-7)


@pytest.mark.parametrize("n_clusters", [4, 40])  # fewer and more than the coefficients
def test_clustered_errors_agree_with_statsmodels(n_clusters):
    import statsmodels.api as sm

    X, y = small("poisson")
    groups = np.arange(len(y)) % n_clusters
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(cov_type="cluster", cov_kwds={"groups": groups})
    for x in (X, scipy.sparse.csr_array(X)):
        assert_allclose(fit(x, y, family="poisson", cluster=groups).covariance, peer.cov_params(), rtol=1e-5)


def test_repeated_entries_add_up_and_the_input_is_untouched():
    X = scipy.sparse.csr_array((np.array([100, 100, 1, 3], np.int8), [0, 0, 0, 0], [0, 2, 3, 4, 4]), shape=(4, 1))
    assert_allclose(fit(X, [401, 3, 7, 1], family="gaussian").coef, [1, 2])
    assert X.data.tolist() == [100, 100, 1, 3]


def test_a_missing_value_is_located():
    X, y = small("gaussian")
    X[11, 3] = np.nan
    for options in ({}, {"l1": 0.1}):
        with pytest.raises(InputError, match="row 11, column 3"):
            fit(scipy.sparse.csr_array(X), y, family="gaussian", **options)


def test_objective_and_sweep(x64):
    X, y = small("binomial")
    dense, sparse = (jaxglm.objective(x, y, family="binomial", intercept=True) for x in (X, scipy.sparse.csr_array(X)))
    w = np.linspace(-1, 1, 9)
    both = jax.jit(lambda f: (f(w), jax.grad(f)(w), jax.hessian(f)(w)))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), both(sparse), both(dense))
    swept = [jaxglm.sweep(f, np.zeros(9), [0.5, 1.0, 2.0], steps=10).params for f in (sparse, dense)]
    assert_allclose(*swept, atol=1e-10)


def test_wide_ridge_agrees_with_scikit_learn():
    from sklearn.linear_model import LogisticRegression

    X, y = documents(1000, 5000, 2)
    peer = LogisticRegression(C=1, solver="newton-cg", tol=1e-11).fit(X, y)
    assert_allclose(fit(X, y, family="binomial", l2=1e-3).coef, np.append(peer.intercept_, peer.coef_), atol=1e-7)


def test_twenty_classes_on_fifty_thousand_words():
    X, y = documents(1000, 50_000, 20)
    tracemalloc.start()
    model = fit(X, y, family="multinomial", l2=1e-2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert violation(model.coef, X, y, "multinomial", l2=1e-2) < 1e-8
    assert peak < 8 * 1000 * 50_000  # X as a dense array


@pytest.mark.parametrize(("family", "classes"), [("binomial", 2), ("multinomial", 4)])
def test_a_cross_validated_path_on_word_counts(family, classes):
    X, y = documents(400, 20_000, classes, length=8)
    path = fit_path(X, y, family=family, penalties=8, min_ratio=0.02, folds=3)
    assert max(violation(c, X, y, family, s) for s, c in zip(path.penalties, path.coefs, strict=True)) < 1e-7
    assert (path.best.classify(X) == y).mean() > 1 / classes + 0.2


def test_an_unpenalised_hessian_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match=r"GiB.*l2="):
        fit(*documents(100, 2_000_000, 2), family="binomial")
