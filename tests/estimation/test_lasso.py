"""L1 and elastic-net fits."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import FitWarning, InputError, SeparationError, fit
from jaxglm.objectives import objective
from tests.optimality import violation
from tests.problems import problem

# The loss's name in `SLOPES`: how y is drawn, and the options of the fit.
CASES = {
    "gaussian": ("gaussian", {"family": "gaussian"}),
    "binomial": ("binomial", {"family": "binomial"}),
    "probit": ("binomial", {"family": "binomial", "link": "probit"}),
    "poisson": ("poisson", {"family": "poisson"}),
    "gamma": ("gamma", {"family": "gamma"}),
    "inverse_gaussian": ("gamma", {"family": "inverse_gaussian"}),
    "tweedie": ("poisson", {"family": "tweedie", "power": 1.5}),
    "negative_binomial": ("poisson", {"family": "negative_binomial", "theta": 2.0}),
    "huber": ("gaussian", {"family": "huber", "threshold": 1.0}),
    "pseudo_huber": ("gaussian", {"family": lambda eta, y: jnp.sqrt(1 + (y - eta) ** 2)}),
    "multinomial": ("multinomial", {"family": "multinomial"}),
}


def test_the_lasso_revisits_a_zero():
    X = np.array([[-1, -1, 3, 1, -2], [-1, 0, 4, 1, -4], [1, 1, 2, 1, -5]]).T
    model = fit(X, [-2, -5, -3, -3, 13], family="gaussian", l1=0.25)
    assert_allclose(model.coef[1:], [0.5722997, 0, -2.760453], rtol=1e-6)
    assert model.coef[2] == 0 and model.std_errors is None


@pytest.mark.parametrize("loss", CASES)
@pytest.mark.parametrize(("n", "p", "l2"), [(200, 30, 0.0), (50, 200, 0.0), (50, 200, 0.02)])
def test_every_coordinate_is_optimal(loss, n, p, l2, rng):
    drawn, options = CASES[loss]
    (X, y), weights = problem(drawn, n, p), rng.integers(0, 4, n)
    coef = fit(X, y, l1=0.03, l2=l2, weights=weights, **options).coef
    assert violation(coef, X, y, loss, 0.03, l2, weights) < 1e-8
    assert 0 < np.count_nonzero(coef[1:]) < coef[1:].size


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
def test_agrees_with_glum(family, rng):
    glum = pytest.importorskip("glum")

    X, y = problem(family, 300, 12)
    factors, rows = rng.integers(0, 3, 12) * 1.0, {"offset": rng.normal(size=300) / 5}
    peer = glum.GeneralizedLinearRegressor(
        family=family, alpha=0.04, l1_ratio=0.75, P1=factors, P2=factors, gradient_tol=1e-12
    )
    with warnings.catch_warnings(action="ignore"):
        peer.fit(X, y, **rows)
    model = fit(X, y, family=family, l1=0.03, l2=0.01, penalty_factors=factors, **rows)
    assert_allclose(model.coef, np.append(peer.intercept_, peer.coef_), atol=1e-8)
    assert ((model.coef[1:] == 0) == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("intercept", [True, False])
def test_agrees_with_scikit_learn_on_wide_least_squares(intercept):
    from sklearn.linear_model import ElasticNet

    X, y = problem("gaussian", 40, 120)
    peer = ElasticNet(0.05, l1_ratio=0.8, tol=1e-14, max_iter=100_000, fit_intercept=intercept).fit(X, y)
    model = fit(X, y, family="gaussian", l1=0.04, l2=0.01, intercept=intercept)
    assert_allclose(model.coef[-120:], peer.coef_, atol=1e-9)


def test_agrees_with_scikit_learn_on_classes():
    from sklearn.linear_model import LogisticRegression

    X, y = problem("multinomial", 150, 6)
    peer = LogisticRegression(C=1 / (150 * 0.04), l1_ratio=0.5, solver="saga", tol=1e-12, max_iter=20_000)
    if getattr(peer, "penalty", None) == "l2":  # before scikit-learn 1.8, l1_ratio does not choose the penalty
        peer.set_params(penalty="elasticnet")
    peer.fit(X, y)
    model = fit(X, y, family="multinomial", l1=0.02, l2=0.02)
    assert_allclose(model.coef, np.vstack([peer.intercept_, peer.coef_.T]), atol=1e-7)


@pytest.mark.parametrize("penalty", [{"l1": 0.02}, {"l2": 0.1}, {"l1": 0.02, "l2": 0.1}])
def test_standardize_makes_units_irrelevant(penalty):
    X, y = problem("binomial", 200, 6)
    scaled = fit((X - X.mean(axis=0)) / X.std(axis=0), y, family="binomial", **penalty)
    given = (X + np.array([0, 1e5, 0, 0, 50, 0])) * np.logspace(-6, 6, 6)
    model = fit(given, y, family="binomial", standardize=True, **penalty)
    assert_allclose(model.coef[1:] * given.std(axis=0), scaled.coef[1:], atol=1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_stopping_rule_has_no_units(unit):
    X, y = problem("gaussian", 100, 20)
    expected = fit(X, y, family="gaussian", l1=0.05).coef
    assert_allclose(fit(X, unit * y, family="gaussian", l1=0.05 * unit).coef / unit, expected, atol=1e-10)


def test_repeated_constant_and_empty_columns():
    X, y = problem("poisson", 100, 4)
    X = np.column_stack([X, X, np.ones(100), np.zeros(100)])
    coef = fit(X, y, family="poisson", l1=0.01).coef
    assert violation(coef, X, y, "poisson", 0.01) < 1e-9 and not coef[-2:].any()


@pytest.mark.parametrize("terms", ["g * h + x", "g * x + h + g:h"])
@pytest.mark.parametrize("balanced", [False, True])
def test_no_name_decides_among_equally_good_solutions(terms, balanced, rng):
    g, h = (np.arange(120) % 4, np.arange(120) // 60) if balanced else (rng.integers(k, size=120) for k in (4, 2))
    x = rng.normal(size=120)
    y = rng.normal(size=(4, 2))[g, h] + rng.normal(size=4)[g] * x + rng.normal(size=120)
    named = pd.DataFrame({"g": np.array(list("abcd"))[g], "h": np.array(list("uv"))[h], "x": x, "y": y})
    renamed = named.assign(g=np.array(list("dcba"))[g], h=np.array(list("vu"))[h]).iloc[::-1]
    path = jaxglm.fit_path(f"y ~ {terms}", named, family="gaussian", penalties=[0.1, 0.02, 1e-4], folds=None)
    swapped = str.maketrans("abcduv", "dcbavu")
    for l1, coef in zip(path.penalties, path.coefs, strict=True):
        model = fit(f"y ~ {terms}", renamed, family="gaussian", l1=l1)
        order = [0, *(list(model.terms).index(term.translate(swapped)) for term in path.terms[1:])]
        assert_allclose(model.coef[order], coef, atol=1e-7)
        assert ((model.coef[order] == 0) == (coef == 0)).all()


def test_no_name_decides_between_two_middle_classes(rng):
    X = rng.normal(size=(200, 5))
    y = (X @ rng.normal(size=(5, 4)) + rng.gumbel(size=(200, 4))).argmax(axis=1)
    coef, mirrored = (fit(X, labels, family="multinomial", l1=0.003).coef for labels in (y, 3 - y))
    assert_allclose(coef, mirrored[:, ::-1], atol=1e-7)
    assert violation(coef, X, y, "multinomial", 0.003) < 1e-9


def test_a_faint_penalty_on_separated_data():
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    assert violation(fit(X, y, family="binomial", l1=1e-5).coef, X, y, "binomial", 1e-5) < 1e-7


def test_factors_by_name_spare_a_term():
    X, y = problem("gaussian", 100, 3)
    data = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y)
    model = fit("y ~ a + b + c", data, family="gaussian", l1=100.0, penalty_factors={"b": 0})
    slope, intercept = np.polyfit(X[:, 1], y, 1)
    assert_allclose(model.coef, [intercept, 0, slope, 0], atol=1e-10)


def test_spared_terms_may_be_aliased_but_not_separated():
    X, y = problem("binomial", 100, 3)
    with pytest.warns(FitWarning, match="Aliased: 'x1'"):
        model = fit(np.column_stack([X[:, 0], X]), y, family="binomial", l1=0.02, penalty_factors=[0, 0, 1, 1])
    assert violation(np.delete(model.coef, 2), X, y, "binomial", np.array([0, 0.02, 0.02])) < 1e-9
    with pytest.raises(SeparationError, match=r"'x0'.*penalty_factors"):
        fit(np.column_stack([y, X]), y, family="binomial", l1=0.02, penalty_factors=[0, 1, 1, 1])


@pytest.mark.parametrize(
    ("family", "l1", "p"), [("binomial", 0.0, 4000), ("multinomial", 0.0, 1500), ("poisson", 1e-4, 2500)]
)
def test_a_wide_dense_fit_goes_without_its_hessian(family, l1, p, monkeypatch):
    sizes, grams = [0], objective._grams
    monkeypatch.setattr(objective, "_grams", lambda x, h: sizes.append(x.shape[1]) or grams(x, h))
    X, y = problem(family, 60, p)
    coef = fit(X, y, family=family, l1=l1, l2=0.5).coef
    assert violation(coef, X, y, family, l1, 0.5) < 1e-8 and max(sizes) <= 1500


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_no_penalty_cures_counts_that_are_all_zero(penalty):
    with pytest.raises(SeparationError, match="response varies"):
        fit(problem("poisson")[0], np.zeros(200), family="poisson", **{penalty: 0.1})


def test_a_lasso_model_survives_saving(tmp_path):
    X, y = problem("poisson")
    model = fit(X, y, family="poisson", l1=0.1)
    model.save(tmp_path / "m.json")
    assert (jaxglm.load(tmp_path / "m.json").predict(X) == model.predict(X)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, "l1=-1"),
        ({"l1": 0.1, "firth": True}, "kink"),
        ({"l1": 0.1, "covariance": "HC0"}, "bootstrap"),
        ({"l1": 0.1, "penalty_factors": [1, 1]}, "4 terms"),
        ({"l1": 0.1, "penalty_factors": [1, -1, 1, 1]}, "'x1'"),
        ({"l1": 0.1, "penalty_factors": {"x11": 0}}, "Did you mean 'x1'"),
        ({"l1": 0.1, "penalty_factors": [0, 0, 0, 0]}, "nothing is penalised"),
        ({"l1": 0.1, "max_steps": 0}, "max_steps=0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        fit(*problem("binomial"), family="binomial", **options)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_missing_value_is_located(standardize):
    X, y = problem("binomial")
    X[7, 2] = np.nan
    with pytest.raises(InputError, match="row 7, column 2"):
        fit(X, y, family="binomial", l1=0.1, standardize=standardize)


@pytest.mark.parametrize("family", ["huber", "negative_binomial"])
def test_a_formula_with_a_parameter_to_estimate(family, rng):
    data = pd.DataFrame({"g": rng.choice(list("abc"), 200), "x": rng.normal(size=200)})
    data["y"] = rng.negative_binomial(2, 2 / (2 + np.exp(data.x + (data.g == "a"))))
    X = np.column_stack([pd.get_dummies(data.g), data.x]).astype(float)
    assert_allclose(
        fit("y ~ g + x", data, family=family, l1=0.01).coef, fit(X, data.y, family=family, l1=0.01).coef, atol=1e-6
    )
