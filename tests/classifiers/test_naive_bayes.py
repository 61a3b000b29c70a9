import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, random_array
from scipy.special import expit, softmax
from scipy.stats import norm
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, GaussianNB, MultinomialNB

import jaxglm
from jaxglm.analysis import event_models

PEERS = {"bernoulli": BernoulliNB, "multinomial": MultinomialNB, "gaussian": lambda: GaussianNB(var_smoothing=0)}
EVENT_MODELS = [*PEERS, "pooled_gaussian"]
FORMS = [np.asarray, csr_array]


def counts(rng, n=600, n_classes=2):
    y = rng.integers(n_classes, size=n)
    return rng.poisson(rng.uniform(0.5, 2, (n_classes, 6))[y]).astype(float), y


@pytest.mark.parametrize("event_model", PEERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("n", "n_classes"), [(600, 2), (600, 5), (70_000, 11)])
@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_scikit_learn(rng, event_model, form, n, n_classes, weighted):
    X, y = counts(rng, n, n_classes)
    weights = rng.uniform(0, 3, n) * (rng.random(n) < 0.9) if weighted else None
    model = jaxglm.naive_bayes(form(X), y, event_model=event_model, weights=weights)
    peer, new = PEERS[event_model]().fit(X, y, sample_weight=weights), X[:300]
    assert_allclose(model.predict_proba(form(new)), peer.predict_proba(new), rtol=1e-9)
    assert_array_equal(model.classify(new), peer.predict(new))


@pytest.mark.parametrize("event_model", ["bernoulli", "multinomial"])
@pytest.mark.parametrize("priors", [[0.9, 0.1], {"yes": 0.1, "no": 0.9}])
def test_smoothing_and_priors(rng, event_model, priors):
    X, y = counts(rng)
    model = jaxglm.naive_bayes(X, np.array(["no", "yes"])[y], event_model=event_model, smoothing=7, priors=priors)
    assert_allclose(
        model.predict_proba(X), PEERS[event_model](alpha=7, class_prior=[0.9, 0.1]).fit(X, y).predict_proba(X)
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_pooled_variances(rng, n_classes):
    X, y = counts(rng, n_classes=n_classes)
    means = np.array([X[y == c].mean(axis=0) for c in range(n_classes)])
    scores = norm.logpdf(X[:, None], means, (X - means[y]).std(axis=0)).sum(axis=2) + np.log(np.bincount(y))
    assert_allclose(jaxglm.naive_bayes(X, y, event_model="pooled_gaussian").predict_proba(X), softmax(scores, axis=1))


@pytest.mark.parametrize("event_model", ["bernoulli", "multinomial"])
def test_coef_gives_the_log_odds(rng, event_model):
    X, y = counts(rng)
    model = jaxglm.naive_bayes(X, y, event_model=event_model)
    features = X > 0 if event_model == "bernoulli" else X
    joint = PEERS[event_model]().fit(X, y).predict_joint_log_proba(X)
    assert isinstance(model, jaxglm.GLM)
    assert_allclose(model.coef[0] + features @ model.coef[1:], joint[:, 1] - joint[:, 0])
    assert "x5" in str(model)
    with pytest.raises(jaxglm.InputError, match="Naive Bayes model has no standard errors"):
        model.confidence_intervals()


@pytest.mark.parametrize("event_model", ["bernoulli", "pooled_gaussian"])
def test_a_weight_ignores_the_other_features(rng, event_model):
    X, y = counts(rng)
    x = X[:, 0] > 0
    both = np.column_stack([x, x ^ (rng.random(len(y)) < 0.1)])
    naive = [jaxglm.naive_bayes(columns, y, event_model=event_model).coef[1] for columns in (x, both)]
    logistic = [jaxglm.fit(columns, y, family="binomial").coef[1] for columns in (x, both)]
    assert_allclose(naive[0], naive[1], rtol=1e-12)
    assert abs(logistic[0] - logistic[1]) > 0.01


@pytest.mark.parametrize("event_model", ["gaussian", "pooled_gaussian"])
@pytest.mark.parametrize("form", FORMS)
class TestGaussianHardCases:
    def test_one_wide_column(self, event_model, form):
        X = np.column_stack([np.array([-1, 1, 3, 5]) * 1e-3, np.array([-1, 1, -1, 1]) * 1e5])
        model = jaxglm.naive_bayes(form(X), [0, 0, 1, 1], event_model=event_model)
        assert_allclose(model.predict(form([[0.004, 0]])), expit(8))

    @pytest.mark.parametrize("value", [2, 0.1, 0])
    def test_a_constant_column(self, event_model, form, value):
        model = jaxglm.naive_bayes(form(np.full((4, 1), value)), [0, 0, 0, 1], event_model=event_model)
        assert_allclose(model.predict(form([[value], [1e9]])), 0.25)

    def test_a_large_mean(self, rng, event_model, form):
        X, y = counts(rng)
        weights, shift = rng.random(len(y)), [1.7e9, 0, 0, 0, 0, 0]
        near, far = (jaxglm.naive_bayes(form(X + s), y, event_model=event_model, weights=weights) for s in (0, shift))
        assert_allclose(far.predict(form(X + shift)), near.predict(X), atol=1e-6)

    def test_constant_within_each_class(self, event_model, form):
        model = jaxglm.naive_bayes(form([[0], [0], [1e-6]]), [0, 0, 1], event_model=event_model)
        assert model.predict(form([[0], [1e-6]])).tolist() == [0, 1]


@pytest.mark.parametrize("event_model", EVENT_MODELS)
def test_sparse_input_stays_sparse(rng, event_model):
    X = random_array((60_000, 300_000), density=1e-5, rng=rng, format="csr")  # 144 GB if dense
    y = rng.integers(2, size=X.shape[0])
    assert (jaxglm.naive_bayes(X, y, event_model=event_model).classify(X) == y).mean() > 0.8


@pytest.mark.parametrize("event_model", EVENT_MODELS)
@pytest.mark.parametrize("categories", ["g + h", "0 + g + h", "C(g, Treatment('c')) + h"])
def test_a_category_is_one_variable(rng, tmp_path, event_model, categories):
    X, y = counts(rng, n_classes=3)
    codes = np.minimum(X[:, :2], [3, 1]).astype(int)
    data = {"g": np.array(list("abcd"))[codes[:, 0]], "h": np.array(["no", "yes"])[codes[:, 1]], "y": y}
    expected = CategoricalNB().fit(codes, y).predict_proba(codes)
    assert_allclose(jaxglm.naive_bayes(f"y ~ {categories}", data, event_model=event_model).predict(data), expected)
    data |= {"u": X[:, 2], "v": X[:, 3]}
    jaxglm.naive_bayes(f"y ~ u + {categories} + v", data, event_model=event_model).save(tmp_path / "m")
    joint = expected * jaxglm.naive_bayes(X[:, 2:4], y, event_model=event_model).predict(X[:, 2:4]) / np.bincount(y)
    assert_allclose(jaxglm.load(tmp_path / "m").predict(data), joint / joint.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("event_model", EVENT_MODELS)
def test_weights_count_as_copies(rng, event_model):
    X, y = counts(rng, n_classes=3)
    copies = rng.integers(3, size=len(y)) * (y != 1)
    weighted = jaxglm.naive_bayes(X, y, event_model=event_model, weights=copies)
    copied = jaxglm.naive_bayes(X.repeat(copies, axis=0), y.repeat(copies), event_model=event_model)
    assert weighted.classes.tolist() == [0, 2]
    assert_allclose(weighted.predict_proba(X), copied.predict_proba(X))


@pytest.mark.parametrize("event_model", EVENT_MODELS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_located(rng, event_model, form, value):
    X, y = counts(rng)
    model = jaxglm.naive_bayes(X, y, event_model=event_model)
    X[4, 2] = value
    with pytest.raises(jaxglm.InputError, match="row 4, column 2"):
        jaxglm.naive_bayes(form(X), y, event_model=event_model)
    with pytest.raises(jaxglm.InputError, match="row 4, column 2"):
        model.predict(form(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event_model": "bernouli"}, "Did you mean 'bernoulli'"),
        ({"prior": [0.5, 0.5]}, "Did you mean 'priors'"),
        ({"priors": [0.5, 0.6]}, "sum to 1"),
        ({"priors": [1.0]}, "2 positive numbers"),
        ({"priors": {0: 0.5, 2: 0.5}}, "needs exactly 0, 1"),
        ({"smoothing": -1}, "zero or positive"),
        ({"smoothing": 0}, "'x0' is constant in class 1"),
        ({"smoothing": 0, "event_model": "bernoulli"}, "'x1' is never seen, or never missing, in class 0"),
        ({"event_model": "multinomial"}, "-2 at row 1, column 1"),
        ({"weights": [1, -1, 1]}, "zero or positive"),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_refusals(options, message, form):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.naive_bayes(form([[0, 0], [1, -2], [1, 3]]), [0, 0, 1], **options)


def test_the_pure_core_is_differentiable_in_the_smoothing(rng, x64):
    X, y = counts(rng)
    totals = jnp.eye(2)[y].T @ X

    def slopes(alpha):
        return MultinomialNB(alpha=alpha).fit(X, y).feature_log_prob_

    derivative = jax.jit(jax.jacobian(lambda alpha: event_models.multinomial(totals, alpha).slopes))(2.0)
    assert_allclose(derivative, (slopes(2.001) - slopes(1.999)) / 0.002, rtol=1e-5)


def test_classes_that_are_narrow_and_far_apart_keep_their_digits(rng):
    y = rng.integers(3, size=300)
    X = rng.normal(size=(300, 2)) + np.column_stack([1e7 * (y > 0), y]) + 1e9
    X[y == 0, 0] = 1e9 + 0.1 * rng.normal(size=(y == 0).sum())
    model = jaxglm.naive_bayes(X, y, smoothing=0)
    scores = norm.logpdf(X[:, None], model.means, model.variances**0.5).sum(axis=2) + np.log(model.priors)
    assert_allclose(model.predict_proba(X), softmax(scores, axis=1), rtol=1e-10)


def test_overflow_is_named():
    X, y = np.array([[0.0], [1], [3], [5]]), [0, 0, 1, 1]
    with pytest.raises(jaxglm.InputError, match="sums overflow"):
        jaxglm.naive_bayes(X * 1e200, y)
    with pytest.raises(jaxglm.InputError, match="Row 1 is so far from every class"):
        jaxglm.naive_bayes(X, y).predict([[0], [1e200]])


@pytest.mark.parametrize("fit", [jaxglm.naive_bayes, jaxglm.nearest_neighbors])
def test_data_without_columns_are_refused(fit):
    with pytest.raises(jaxglm.InputError, match="no columns"):
        fit(np.zeros((6, 0)), np.arange(6) % 2)
