"""What all classifiers share: the intake, labels, predictions and the picture of the boundary."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm.bayes import GaussianClasses
from jaxglm.features import kernel
from jaxglm.plots import decision_boundary

TRUTH = GaussianClasses([[0, 0], [2, 1]])
X, Y = TRUTH.sample(80)
LEARNERS = {
    "logistic": partial(jaxglm.fit, family="binomial"),
    "kernel": partial(jaxglm.fit, family="binomial", features=kernel(), l2=0.01),
    "gaussian": jaxglm.naive_bayes,
    "pooled": partial(jaxglm.naive_bayes, event_model="pooled_gaussian"),
    "bernoulli": partial(jaxglm.naive_bayes, event_model="bernoulli"),
    "neighbours": jaxglm.nearest_neighbors,
}
each_learner = pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)


def drawn(model, *data, **options):
    return decision_boundary(model, *data, resolution=40, ax=Figure().subplots(), **options)


@each_learner
@pytest.mark.parametrize("spelling", [[False, True], [-1, 1], [1, 2], ["no", "yes"]])
def test_labels_come_back_as_given(learn, spelling):
    plain, labels = learn(X, Y), np.array(spelling)
    data = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": labels[Y]})
    for model, new in ((learn(X, labels[Y]), X), (learn("y ~ a + b", data), data[["b", "a"]])):
        assert model.classes.tolist() == spelling
        assert_allclose(model.predict_proba(new), plain.predict_proba(X), atol=1e-9)
        assert_array_equal(model.classify(new), labels[plain.predict_proba(X).argmax(axis=1)])


@each_learner
def test_missing_values_and_unseen_levels(learn):
    model = learn("y ~ a + g", {"a": X[:, 0], "g": np.array(["p", "q"])[1 * (X[:, 1] > 0)], "y": Y})
    assert np.isnan(model.predict({"a": [1, None, 2], "g": ["p", "q", "q"]})).tolist() == [False, True, False]
    with pytest.raises(jaxglm.InputError, match="'g' has the level 'z'"):
        model.classify({"a": [1], "g": ["z"]})


@each_learner
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_shading_is_the_predicted_class(learn, library):
    data = pytest.importorskip(library).DataFrame({"a": X[:, 0], "b": X[:, 1]})
    model = learn(data, Y)
    ax = drawn(model, data, Y)
    left, right, bottom, top = ax.images[0].get_extent()
    a, b = np.meshgrid(np.linspace(left, right, 40), np.linspace(bottom, top, 40))
    colours = np.array([dots.get_facecolor()[0, :3] for dots in ax.collections[:2]])
    expected = colours[model.classify({"a": a.ravel(), "b": b.ravel()})]
    assert_allclose(ax.images[0].get_array()[..., :3].reshape(-1, 3), expected)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")


def test_the_lines_lie_where_the_odds_are_even():
    model = jaxglm.fit(X, Y, family="binomial")
    fitted, true = (line.get_paths()[0].vertices for line in drawn(model, X, Y, truth=TRUTH).collections[2:])
    assert_allclose(model.coef[0] + fitted @ model.coef[1:], 0, atol=1e-9)
    assert_allclose(true @ [2, 1], 2.5)


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [("gaussian", [X], "no classes"), ("binomial", [X[:, :1]], "two columns"), ("binomial", [X, Y[1:]], "79 values")],
)
def test_pictures_that_cannot_be_drawn(family, data, message):
    with pytest.raises(jaxglm.InputError, match=message):
        drawn(jaxglm.fit(X, Y, family=family), *data)
