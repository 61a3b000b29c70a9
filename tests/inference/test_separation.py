import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer, load_iris

import jaxglm
from tests.problems import irls, problem

X7, Y7 = np.array([0, 0, 0, 0, 1, 1, 1]), [0, 1, 0, 1, 1, 1, 1]


def separated_fit(X, y, match="Partial separation", **options):
    with pytest.warns(jaxglm.FitWarning, match=match):
        return jaxglm.fit(X, y, **options)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("data", [(np.arange(6), [0, 0, 0, 1, 1, 1]), load_breast_cancer(return_X_y=True)])
def test_complete_separation_is_an_error(data, link):
    with pytest.raises(jaxglm.SeparationError, match=r"l2=.*firth=True"):
        jaxglm.fit(*data, family="binomial", link=link)


def test_complete_separation_of_other_kinds(rng):
    X = rng.normal(size=(30_000, 3))
    for y, options in [
        (X @ [1, 2, 3] > 0.5, {"family": "binomial"}),
        (X[:, 0] > 0, {"family": "binomial", "offset": X[:, 1]}),
        (X.argmax(axis=1), {"family": "multinomial"}),
        (np.zeros(len(X)), {"family": "poisson"}),
    ]:
        with pytest.raises(jaxglm.SeparationError):
            jaxglm.fit(X, y, **options)


def test_a_penalty_gives_separated_data_a_finite_fit():
    X, y = load_breast_cancer(return_X_y=True)
    model = jaxglm.fit(X, y, family="binomial", l2=1e-4)
    assert_allclose(X.T @ (y - model.predict(X)) / len(y), 1e-4 * model.coef[1:], atol=1e-9)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_partial_separation(link):
    model = separated_fit(X7, Y7, "'x0'", family="binomial", link=link)
    assert_allclose(model.coef, [np.log(np.log(2)) if link == "cloglog" else 0, np.inf], atol=1e-12)
    assert_allclose(model.predict([0, 1]), [0.5, 1])
    assert_allclose(model.log_likelihood, 4 * np.log(0.5))


@pytest.mark.parametrize("origin", [0, 2020])
def test_separated_baseline(origin):
    model = separated_fit(origin + 1 - X7, Y7, family="binomial")
    assert model.coef.tolist() == [np.inf, -np.inf]
    assert_allclose(model.predict_proba([origin + 1, origin]), [[0.5, 0.5], [0, 1]])


@pytest.mark.parametrize(
    "options",
    [
        {"family": "poisson"},
        {"family": "quasi_poisson"},
        {"family": "tweedie", "power": 1.5},
        {"family": "negative_binomial", "theta": 2},
        {"family": jaxglm.Family(lambda eta, y: jnp.exp(eta) - y * eta, mean=jnp.exp)},
    ],
)
def test_separated_counts(options):
    model = separated_fit([0, 0, 0, 1, 1, 1], [2, 3, 4, 0, 0, 0], **options)
    assert_allclose(model.coef, [np.log(3), -np.inf])
    assert_allclose(model.predict([0, 1]), [3, 0])


@pytest.mark.parametrize(("family", "n"), [("binomial", 300), ("binomial", 60_000), ("poisson", 60_000)])
def test_other_terms_keep_their_values_and_errors(family, n):
    X, y = problem(family, n)
    rare = np.zeros((n, 2))
    rare[:3, 0], rare[3:5, 1], y[:3], y[3:5] = 1, 1, 0, family == "binomial"
    model = separated_fit(np.column_stack([X, rare]), y, "'x4', 'x5'", family=family)
    coef, errors = irls(X[5:], y[5:], family)
    assert_allclose(model.coef, [*coef, -np.inf, np.inf if family == "binomial" else -np.inf], rtol=1e-7)
    assert_allclose(model.std_errors, [*errors, np.nan, np.nan], rtol=1e-6)


def test_a_sign_that_the_data_do_not_fix_is_nan():
    X = np.column_stack([X7, [0, 0, 0, 0, 1, -1, 0]])
    model = separated_fit(X, Y7, family="binomial")
    assert_allclose(model.coef, [0, np.inf, np.nan], atol=1e-12)
    assert_allclose(model.predict(X), [0.5] * 4 + [1] * 3)


def test_ties_on_a_continuous_boundary():
    model = separated_fit([1, 2, 3.3, 3.3, 3.3, 4, 5], [0, 0, 0, 1, 1, 1, 1], family="binomial")
    assert_allclose(model.predict([2, 3.3, 3.31]), [0, 2 / 3, 1])


def test_one_class_of_three_is_separated():
    X, y = load_iris(return_X_y=True)
    model = separated_fit(X, y, family="multinomial")
    rest = jaxglm.fit(X[50:], y[50:], family="binomial")
    assert_allclose(model.predict_proba(X[50:])[:, 1:], rest.predict_proba(X[50:]), atol=1e-9)
    assert (model.predict_proba(X[:50])[:, 0] == 1).all()
    assert_allclose(model.log_likelihood, rest.log_likelihood)


def test_a_level_that_never_has_one_class():
    model = separated_fit([0] * 4 + [1] * 3, list("abccabb"), family="multinomial")
    assert_allclose(model.coef, [[0, 0, np.log(2)], [0, np.log(2), -np.inf]], atol=1e-12)
    assert_allclose(model.predict_proba([0, 1]), [[1 / 4, 1 / 4, 1 / 2], [1 / 3, 2 / 3, 0]])


def test_good_and_exact_fits_are_not_separation():
    x = np.array([-300, -2, -1, -1e-3, 1e-3, 1, 2, 300])
    nearly = jaxglm.fit(x, [0, 0, 0, 1, 0, 1, 1, 1], family="binomial")
    assert_allclose((np.array([0, 0, 0, 1, 0, 1, 1, 1]) - nearly.predict(x)) @ x, 0, atol=1e-12)
    assert_allclose(jaxglm.fit(range(4), [1, 2, 4, 8], family="poisson").coef, [0, np.log(2)], atol=1e-12)
    assert_allclose(jaxglm.fit([0, 1], [0.25, 0.75], family="binomial").deviance, 0, atol=1e-14)


def separable_rows(X, y):
    """By one linear program for each row."""
    signed = np.column_stack([np.ones(len(y)), X]) * (2 * y - 1)[:, None]
    return np.array([linprog(-row, -signed, np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-9 for row in signed])


def test_random_small_tables_agree_with_a_linear_program(rng):
    kinds = set()
    for _ in range(60):
        X = rng.integers(-1, 2, size=(rng.integers(8, 16), 3))
        y = (X @ [2, -1, 1] + rng.logistic(size=len(X)) > 0).astype(int)
        expected = separable_rows(X, y)
        kinds.add(int(expected.any()) + int(expected.all()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jaxglm.FitWarning)
            try:
                found = np.isinf(jaxglm.fit(X, y, family="binomial").linear_predictor(X))
            except jaxglm.SeparationError:
                found = np.ones(len(y), bool)
        assert found.tolist() == expected.tolist()
    assert kinds == {0, 1, 2}


@pytest.mark.parametrize("options", [{"family": "poisson"}, {"family": "tweedie", "power": 1.5}])
def test_zeros_are_separated_where_the_other_rows_fit_exactly(options):
    rng = np.random.default_rng(0)
    X, y = 2000 + np.vstack([np.zeros(2), rng.uniform(0.1, 2, (11, 2))]), np.r_[4, np.zeros(11)]
    weights, X[:, 1] = rng.choice([0.1, 1, 20], 12), np.r_[0, rng.integers(0, 2, 11)]
    with pytest.warns(jaxglm.FitWarning, match="Partial separation"):
        model = jaxglm.fit(X, y, weights=weights, **options)
    np.testing.assert_allclose(model.predict(X), y)


@pytest.mark.parametrize("n_separable", [1500, 0])
def test_more_suspects_than_one_linear_program_takes(n_separable, rng):
    """Far rows fade too, but only those with a last column are separated, and only by two columns together."""
    X = np.column_stack([rng.normal(size=3000), np.zeros((3000, 2))])
    y = X[:, 0] + rng.logistic(size=3000) > 0
    X[:1500, 1:] = rng.normal(size=(1500, 2))
    y[:1500] = X[:1500, 1] > 2 * X[:1500, 2]
    if not n_separable:
        y[abs(X[:1500, 1] - 2 * X[:1500, 2]).argsort()[5]] ^= True
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        model = jaxglm.fit(X, y, family="binomial")
    assert np.isinf(model.linear_predictor(X)).sum() == n_separable
    if n_separable:
        assert_allclose(model.coef, [*irls(X[1500:, :1], y[1500:], "binomial")[0], np.inf, -np.inf], rtol=1e-7)
