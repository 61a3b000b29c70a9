import copy
import pickle
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import jaxglm
from jaxglm.estimators import GLMClassifier, GLMRegressor
from tests.problems import irls, problem

TIGHT = {"solver": "newton-cholesky", "tol": 1e-12}


# scikit-learn's data are often separated or collinear.
@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize(
    "estimator", [GLMClassifier(), GLMRegressor(), GLMRegressor(family="poisson", l2=0.01)], ids=str
)
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator, on_skip=None)
    # That one only runs if an environment variable was set before SciPy was imported.
    assert {r["check_name"] for r in results if r["status"] != "passed"} <= {"check_array_api_input"}
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_the_regressor_is_unpenalised_by_default(family, rng):
    (X, y), weights = problem(family), rng.random(200)
    found = GLMRegressor(family=family).fit(X, y, sample_weight=weights)
    coef, std_errors = irls(X, y, family, weights)
    assert_allclose([found.intercept_, *found.coef_], coef, rtol=1e-7)
    assert_allclose(found.model_.std_errors, std_errors, rtol=1e-6)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, scipy.sparse.coo_matrix])
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"class_weight": "balanced"}], ids=str)
def test_the_classifier_matches_logistic_regression(family, form, options, rng):
    (X, y), weights = problem(family), rng.random(200)
    labels = np.array(["no", "maybe", "yes"])[y.astype(int)]
    ours = GLMClassifier(l2=1 / weights.sum(), **options).fit(form(X), labels, sample_weight=weights)
    if "class_weight" in options:  # scikit-learn 1.6 balances the rows, and not their weights
        options = {"class_weight": {c: weights.sum() / len(set(labels)) / weights[labels == c].sum() for c in labels}}
    theirs = linear_model.LogisticRegression(C=1, **TIGHT, **options).fit(X, labels, sample_weight=weights)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-7, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-7, strict=True)
    assert_allclose(ours.predict_proba(form(X)), theirs.predict_proba(X), atol=1e-7)
    assert_array_equal(ours.predict(form(X)), theirs.predict(X))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"l2": 30 / 200}, linear_model.Ridge(alpha=30)),
        ({"l1": 0.15, "l2": 0.05}, linear_model.ElasticNet(alpha=0.2, l1_ratio=0.75, tol=1e-14)),
        ({"family": "poisson", "l2": 0.2}, linear_model.PoissonRegressor(alpha=0.2, **TIGHT)),
        ({"family": "gamma", "l2": 0.2}, linear_model.GammaRegressor(alpha=0.2, **TIGHT)),
        ({"family": "tweedie", "power": 1.5, "l2": 0.2}, linear_model.TweedieRegressor(power=1.5, alpha=0.2, **TIGHT)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_penalties_convert_as_the_manual_says(options, theirs):
    X, y = problem("gamma")
    assert_allclose(GLMRegressor(**options).fit(X, y).coef_, theirs.fit(X, y).coef_, atol=1e-8)


def test_separable_data_get_a_ridge_on_standardised_columns():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(jaxglm.FitWarning, match="completely separated.*l2=0.001"):
        ours = GLMClassifier().fit(X, y)
    theirs = make_pipeline(StandardScaler(), linear_model.LogisticRegression(C=1000 / len(y), **TIGHT)).fit(X, y)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    with pytest.raises(jaxglm.SeparationError):
        GLMClassifier(separation_l2=None).fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "y"), [(GLMClassifier(), [0, 1, 0, 1, 1, 1]), (GLMRegressor(family="poisson"), [2, 3, 4, 0, 0, 0])]
)
def test_partial_separation_leaves_nothing_infinite(estimator, y):
    X = pd.DataFrame({"treated": [0, 0, 0, 1, 1, 1]})
    with pytest.warns(jaxglm.FitWarning) as caught:
        estimator.fit(X, y)
    assert "'treated' had no finite estimate" in str(caught[-1].message)
    assert np.isfinite(estimator.coef_).all()


def test_a_class_without_weight_is_left_out():
    X, y = problem("multinomial")
    found = GLMClassifier().fit(X, y, sample_weight=y > 0)
    assert found.classes_.tolist() == [1, 2]
    assert_allclose(found.coef_[0], irls(X[y > 0], y[y > 0] - 1, "binomial")[0][1:], rtol=1e-7)


def test_the_sign_of_the_decision_function_is_the_prediction_for_an_asymmetric_link():
    X, y = problem("binomial")
    found = GLMClassifier(link="cloglog").fit(X, y)
    assert_array_equal(found.decision_function(X) > 0, found.predict(X))


def test_the_inner_model_has_the_names_and_labels_and_can_be_saved(tmp_path):
    X, y = problem("binomial", p=2)
    X, labels = pd.DataFrame(X, columns=["âge", "body mass"]), np.where(y, "yes", "no")
    found = GLMClassifier().fit(X, labels)
    found.model_.save(tmp_path / "model.json")
    loaded = jaxglm.load(tmp_path / "model.json")
    assert loaded.terms.tolist() == ["Intercept", "âge", "body mass"]
    assert_array_equal(loaded.classify(X), found.predict(X))


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, scipy.sparse.csr_array])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gap_is_refused_in_every_form_even_where_its_coefficient_is_zero(form, bad):
    def given(X):
        return form(X).add_prefix("c") if form is pd.DataFrame else form(X)

    X, y = problem("binomial")
    found = GLMClassifier(l1=10).fit(given(X), y)
    X[7, 1] = bad
    for call in (found.predict, found.predict_proba, lambda X: GLMClassifier().fit(X, y)):
        with pytest.raises(jaxglm.InputError, match=r"NaN|inf"):
            call(given(X))


def test_weights_go_by_position_and_have_no_gaps_even_beside_a_frame():
    X, y = pd.DataFrame({"x": [0, 0, 1, 1]}, index=[7, 3, 9, 5]), [0, 4, 5, 5]
    assert_allclose(GLMRegressor().fit(X, y, pd.Series([3, 1, 1, 1], X.index)).coef_, [4])
    with pytest.raises(jaxglm.InputError, match="weights must be finite"):
        GLMRegressor().fit(X, y, [1, np.nan, 1, 1])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, lambda X: pd.DataFrame(X).add_prefix("c ")])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_family_of_several_predictors_gives_the_first_ones_coefficients(form, intercept, rng):
    (X, y), weights = problem("gaussian"), rng.random(200)
    found = GLMRegressor(family="location_scale", fit_intercept=intercept).fit(form(X), y, weights)
    expected = linear_model.LinearRegression(fit_intercept=intercept).fit(X, y, weights)  # the spread is constant
    assert_allclose([found.intercept_, *found.coef_], [expected.intercept_, *expected.coef_], rtol=1e-6)
    assert_allclose(found.predict(form(X)), expected.predict(X), atol=1e-6)


def test_counts_without_excess_zeros_are_not_penalised():
    with pytest.warns(jaxglm.FitWarning):
        found = GLMRegressor(family="zero_inflated_poisson").fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    assert_allclose(found.predict([[0], [1]]), [2, 6], rtol=1e-7)


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_the_regressor_refuses_a_family_of_classes(family):
    with pytest.raises(jaxglm.InputError, match=f"'{family}' predicts"):
        GLMRegressor(family=family).fit([[0], [0], [1], [1]], [1, 2, 3, 1])


def log_cosh(eta, y):
    return jnp.logaddexp(y - eta, eta - y)


@pytest.mark.parametrize("options", [{"family": "huber"}, {"family": "tweedie", "power": 2}, {"family": log_cosh}])
def test_pickles_and_copies_predict_the_same(options):
    X, y = problem("gamma")
    found = GLMRegressor(**options).fit(X, y)
    for twin in (pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
        assert_array_equal(twin.predict(X), found.predict(X))
        assert str(twin.model_) == str(found.model_)


@contextmanager
def compilations():
    seen = []

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize(
    ("estimator", "family"),
    [(GLMClassifier(), "binomial"), (GLMClassifier(), "multinomial"), (GLMRegressor(family="poisson"), "poisson")],
)
def test_a_search_compiles_nothing_for_new_folds_or_penalties(estimator, family):
    def search(n_rows, folds, grid):
        grid = {f"{type(estimator).__name__.lower()}__{name}": values for name, values in grid.items()}
        pipeline = make_pipeline(StandardScaler(), estimator)
        return GridSearchCV(pipeline, grid, cv=folds, error_score="raise").fit(*problem(family, n_rows))

    search(150, 2, {"l1": [0, 0.02], "l2": [0.5]})
    with compilations() as seen:
        best = search(403, 3, {"l1": [0, 0.001], "l2": [0.001, 100]}).best_estimator_[-1]
        jax.jit(lambda x: x + 1)(1)  # shows that the listener hears
    assert (len(seen), best.l2) == (1, 0.001)


@pytest.mark.parametrize(
    ("estimator", "X", "message"),
    [
        (GLMRegressor(family="poison"), [[0], [1], [2]], "Did you mean 'poisson'"),
        (GLMRegressor(family="multinomial"), [[0], [1], [2]], "GLMClassifier"),
        (GLMClassifier(l2=-1), [[0], [1], [2]], "l2=-1"),
        (GLMClassifier(separation_l2=0), [[0], [1], [2]], "separation_l2=0"),
        (GLMClassifier(), [[0], [np.nan], [2]], "NaN"),
    ],
)
def test_refusals(estimator, X, message):
    with pytest.raises(jaxglm.InputError, match=message):
        estimator.fit(X, [0, 1, 0])


def test_a_row_that_cannot_be_estimated_stays_finite_with_a_warning():
    with pytest.warns(jaxglm.FitWarning, match="Aliased"):
        regressor = GLMRegressor().fit([[0, 0], [1, 0], [2, 0], [3, 0]], [1, 2, 4, 5])
    with pytest.warns(jaxglm.FitWarning, match="1 of 2 rows cannot be estimated"):
        assert_allclose(regressor.predict([[1, 0], [1, 1]]), 2.3)


def test_balanced_classes_count_their_rows_by_weight():
    X, y = problem("binomial")
    weights = 1 + 3 * y * (X[:, 0] > 0)
    balanced = weights * weights.sum() / (2 * np.bincount(y.astype(int), weights)[y.astype(int)])
    classifier = GLMClassifier(class_weight="balanced").fit(X, y, sample_weight=weights)
    assert_allclose([classifier.model_.coef, classifier.model_.std_errors], irls(X, y, "binomial", balanced), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"link": "probit"}])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_few_rows_get_the_probabilities_that_many_do(rng, options, dtype):
    X = rng.normal(size=(400, 3)).astype(dtype)
    classifier = GLMClassifier(**options).fit(X, X[:, 0] + rng.normal(size=400) > 1)
    X[0] *= 20  # far enough out that 1 − p would lose the smaller one
    assert_allclose(classifier.predict_proba(X[:3]), classifier.predict_proba(X)[:3], rtol=1e-12)


@pytest.mark.parametrize("unnamed", [np.asarray, pd.DataFrame])
def test_a_refit_forgets_the_names_of_an_earlier_frame(rng, unnamed):
    X, y = rng.normal(size=(50, 2)), rng.integers(2, size=50)
    classifier = GLMClassifier().fit(pd.DataFrame(X, columns=["a", "y"]), y)
    assert classifier.feature_names_in_.tolist() == ["a", "y"]
    with pytest.raises(jaxglm.InputError, match="same order"):
        classifier.predict(pd.DataFrame(X, columns=["y", "a"]))
    assert not hasattr(classifier.fit(unnamed(X), y), "feature_names_in_")
