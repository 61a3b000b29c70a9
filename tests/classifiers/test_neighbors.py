import pickle
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier

import jaxglm
from jaxglm.analysis.pairs import pairwise
from jaxglm.analysis.votes import vote
from jaxglm.classifiers.search.direct import tree_prunes
from tests.accelerator import put


def chebyshev(a, b):
    return jnp.abs(a - b).max()


def shared_vote(distances, y, k):
    """The definition, one query at a time."""
    shares = []
    for row in distances:
        last = np.sort(row)[k - 1]
        votes = (row < last) + (row == last) * (k - (row < last).sum()) / (row == last).sum()
        shares.append(np.bincount(y, votes) / k)
    return np.array(shares)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", chebyshev])
@pytest.mark.parametrize("weighting", ["uniform", "distance"])
@pytest.mark.parametrize(("n", "p", "form"), [(300, 3, np.asarray), (5000, 12, np.asarray), (300, 40, csr_array)])
def test_agrees_with_scikit_learn(rng, metric, weighting, n, p, form):
    rows = rng.normal(size=(n + 150, p)) * (rng.random((n + 150, p)) < (0.6 if p == 40 else 1))
    X, new, y = rows[:n], rows[n:], rng.choice(["a", "b", "c"], n)
    if callable(metric):  # the largest difference ties wherever two rows both have a zero
        X = X + 1e-6 * rng.random(X.shape)
    model = jaxglm.nearest_neighbors(form(X), y, k=7, metric=metric, weighting=weighting)
    peer = KNeighborsClassifier(7, metric=getattr(metric, "__name__", metric), weights=weighting)
    peer.fit(X, np.searchsorted(model.classes, y))  # scikit-learn 1.6 can fail on text labels
    (distances, indices), expected = model.neighbors(form(new)), peer.kneighbors(new)
    assert_allclose(distances, expected[0], atol=1e-12)
    assert_array_equal(indices, expected[1])
    assert_allclose(model.predict_proba(csr_array(new)), peer.predict_proba(new), atol=1e-8)
    assert_array_equal(model.classify(new[:1]), model.classes[peer.predict(new[:1])])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("commonest", [1, 0.05])
def test_text_with_common_words_rare_words_and_empty_rows(rng, metric, commonest):
    rows = rng.integers(1, 4, (640, 200)) * (rng.random((640, 200)) < commonest / np.arange(1, 201))
    X, new, y = rows[:600], rows[600:], rng.integers(2, size=600)
    expected = shared_vote(cdist(new, X, metric.replace("manhattan", "cityblock")), y, 5)
    assert_allclose(jaxglm.nearest_neighbors(csr_array(X), y, metric=metric).predict_proba(csr_array(new)), expected)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_distances_that_cancel(form, metric):
    X, query = np.zeros((12, 16)), np.zeros((1, 16))
    X[:, 3], query[0, 3] = 1.7e9 + np.arange(12), 1.7e9 + 7.25
    distances, indices = jaxglm.nearest_neighbors(form(X), np.arange(12) % 2, k=1, metric=metric).neighbors(form(query))
    assert (distances.tolist(), indices.tolist()) == ([[0.25]], [[7]])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(
    ("gap", "scale"), [(1e3, 1), (1e6, 1), (1e9, 1), (0, 1e-40), (0, 1e-30), (0, 1e30), (0, 1e-21)]
)
def test_exact_where_float32_is_not(rng, gap, scale, metric):
    rows = scale * (rng.normal(size=(6201, 16)) + gap * rng.integers(3, size=(6201, 1)))
    X, new = rows[:6001], rows[6001:]
    new[0] = X[-1]  # whose group is mostly padding
    indices = jaxglm.nearest_neighbors(X, rng.integers(2, size=6001), k=4, metric=metric).neighbors(new)[1]
    assert_array_equal(indices, cdist(new, X, metric.replace("manhattan", "cityblock")).argsort(axis=1)[:, :4])


def test_the_manhattan_screen_keeps_ties(rng):
    X, new, y = rng.integers(3, size=(5000, 20)), rng.integers(3, size=(100, 20)), rng.integers(3, size=5000)
    model = jaxglm.nearest_neighbors(X, y, k=3, metric="manhattan")
    assert_allclose(model.predict_proba(new), shared_vote(cdist(new, X, "cityblock"), y, 3))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_tree_serves_many_columns_of_few_dimensions(rng, metric):
    full = rng.normal(size=(5050, 14))
    rows = full[:, :2] @ rng.normal(size=(2, 14)) + 1e-3 * full
    model = jaxglm.nearest_neighbors(rows[50:], np.arange(5000) % 2, metric=metric)
    expected = cdist(rows[:50], rows[50:], metric.replace("manhattan", "cityblock")).argsort(axis=1)[:, :5]
    assert_array_equal(model.neighbors(rows[:50])[1], expected)
    assert [tree_prunes(points, 2) for points in (rows, full)] == [True, False]


@pytest.mark.parametrize(("p", "form"), [(2, np.asarray), (30, np.asarray), (30, csr_array)])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_one_absurd_row_does_not_disturb_the_rest(rng, p, form, metric):
    X, new = rng.normal(size=(5000, p)), rng.normal(size=(20, p))
    X[0] = 1e200
    indices = jaxglm.nearest_neighbors(form(X), np.arange(5000) % 2, metric=metric).neighbors(new)[1]
    assert_array_equal(indices, 1 + cdist(new, X[1:], metric.replace("manhattan", "cityblock")).argsort(axis=1)[:, :5])


@pytest.mark.parametrize("names", ["abc", "cab"])
def test_the_names_of_levels_do_not_matter(rng, names):
    codes, x, y = rng.integers(3, size=60), rng.normal(size=60) * 9, rng.integers(2, size=60)
    data, one_hot = {"g": np.array(list(names))[codes], "x": x, "y": y}, np.column_stack([np.eye(3)[codes], x])
    model, cells = jaxglm.nearest_neighbors("y ~ g + x", data), np.c_[one_hot, one_hot[:, :3] * x[:, None]]
    assert_allclose(jaxglm.nearest_neighbors("y ~ g * x", data).neighbors(data)[0], np.sort(cdist(cells, cells))[:, :5])
    assert_allclose(model.neighbors(data)[0], np.sort(cdist(one_hot, one_hot))[:, :5])


def test_ties_share_the_vote_in_any_order(rng):
    x, y = np.array([-1, -2, 1, 2, -3, 3]), np.array([0, 0, 1, 1, 0, 1])
    for order in (rng.permutation(6) for _ in range(10)):
        model = jaxglm.nearest_neighbors(x[order], y[order], k=5)
        assert model.predict_proba([0]).tolist() == [[0.5, 0.5]]
        assert model.classify([0]).tolist() == [0]


def test_decimals_tie_as_they_are_written():
    assert jaxglm.nearest_neighbors([0.1, 0.3], [0, 1], k=1).predict([0.2]).tolist() == [0.5]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", chebyshev])
@pytest.mark.parametrize(("p", "form"), [(2, np.asarray), (9, np.asarray), (9, csr_array)])
def test_many_ties(rng, metric, p, form):
    X, new, y = rng.integers(2, size=(3000, p)), rng.integers(3, size=(300, p)), rng.integers(3, size=3000)
    model = jaxglm.nearest_neighbors(form(X), y, k=9, metric=metric)
    distances = cdist(new, X, "cityblock" if metric == "manhattan" else getattr(metric, "__name__", metric))
    assert_allclose(model.predict_proba(new), shared_vote(distances, y, 9))
    assert_array_equal(model.neighbors(new)[1], distances.argsort(axis=1, kind="stable")[:, :9])


@pytest.mark.parametrize("p", [2, 10])
def test_memory_is_bounded_when_every_row_is_tied(rng, monkeypatch, p):
    monkeypatch.setattr("jaxglm.classifiers.search.searcher.BUDGET", 2**15)
    monkeypatch.setattr("jaxglm.design.threads.WORKERS", 1)
    model = jaxglm.nearest_neighbors(np.ones((8000, p)), np.arange(8000) % 4 == 0)
    model.predict(np.zeros((1, p)))
    tracemalloc.start()
    probabilities = model.predict(rng.normal(size=(120, p)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(probabilities, 0.25)
    assert peak < 120 * 8000 * 8


def test_the_vote_of_signed_labels_is_the_sign_of_their_sum(rng):
    X, y, new = rng.normal(size=(200, 2)), rng.choice([-1, 1], 200), rng.normal(size=(50, 2))
    nearest = cdist(new, X).argsort(axis=1)[:, :5]
    assert_array_equal(jaxglm.nearest_neighbors(X, y).classify(new), np.sign(y[nearest].sum(axis=1)))


def test_an_exact_match_takes_all_of_a_distance_weighted_vote():
    model = jaxglm.nearest_neighbors([0, 0, 1, 1, 1], [0, 1, 1, 1, 1], k=4, weighting="distance")
    assert model.predict([0]).tolist() == [0.5]


def test_cosine_of_parallel_and_empty_rows():
    model = jaxglm.nearest_neighbors([[1, 3], [0.7, 2.1], [0, 0], [-1, -3]], [0, 1, 1, 1], k=1, metric="cosine")
    assert model.predict([[0.1, 0.3]]).tolist() == [0.5]
    assert_allclose(model.neighbors([[0.1, 0.3]], k=4)[0], [[0, 0, 1, 2]])


@pytest.mark.parametrize(("form", "p"), [(np.asarray, 3), (np.asarray, 40), (csr_array, 40), (put, 3)])
@pytest.mark.parametrize("turn", [0, 1e-6, 0.5])
def test_rows_that_point_the_same_way_tie(rng, form, p, turn):
    direction = rng.random(p)
    X = np.vstack([np.outer([1e200, *rng.uniform(0.1, 9, 8)], direction), rng.random((3, p)) - 2])
    model = jaxglm.nearest_neighbors(form(X), np.arange(12) % 3 > 0, k=1, metric="cosine")
    assert_allclose(model.predict([direction + turn * rng.random(p)]), [2 / 3])


@pytest.mark.parametrize("p", [2, 8])
def test_leave_one_out_equals_refitting(rng, p):
    X, y = rng.integers(3, size=(200, p)), rng.integers(3, size=200)
    distances = cdist(X, X) + np.diag(np.full(200, np.inf))
    expected = [np.mean(shared_vote(distances, y, k).round(12).argmax(axis=1) != y) for k in range(1, 9)]
    assert_allclose(jaxglm.nearest_neighbors(X, y).leave_one_out_errors(8), expected)


def test_with_k_and_no_new_rows():
    model = jaxglm.nearest_neighbors([0, 1, 2, 3], [0, 1, 1, 1], k=1)
    assert (model.with_k(4).predict([0]).tolist(), model.predict([0]).tolist()) == ([0.75], [0])
    assert model.predict_proba(np.zeros((0, 1))).shape == (0, 2)
    assert model.neighbors(np.zeros((0, 1)))[1].shape == (0, 1)


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_the_model_keeps_its_own_rows(form):
    X = form(np.array([[1.0], [5.0]]))
    model = jaxglm.nearest_neighbors(X, ["low", "high"], k=1)
    X *= -1
    assert model.classify([4]).tolist() == ["high"]


def test_a_custom_metric_survives_pickling():
    model = jaxglm.nearest_neighbors([[0, 4], [3, 3]], [0, 1], k=1, metric=chebyshev)
    assert pickle.loads(pickle.dumps(model)).classify([[0, 0]]).tolist() == [1]


def test_the_pure_vote_is_traceable(rng, x64):
    X, y, new = rng.normal(size=(40, 3)), rng.integers(3, size=40), rng.normal(size=(6, 3))

    @jax.jit
    def shares(new):
        return vote(pairwise(chebyshev, new, X), y, k=4, n_classes=3, by_distance=True)

    peer = KNeighborsClassifier(4, metric="chebyshev", weights="distance").fit(X, y)
    assert_allclose(shares(new), peer.predict_proba(new))
    step = 1e-6 * rng.normal(size=new.shape)
    assert_allclose(jax.jvp(shares, (new,), (step,))[1], shares(new + step / 2) - shares(new - step / 2), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 4}, "k=4, but only 3 rows"),
        ({"k": 0}, "whole number"),
        ({"k": 1.5}, "whole number"),
        ({"metric": "euclidian"}, "Did you mean 'euclidean'"),
        ({"weights": "distance"}, "Did you mean 'weighting'"),
        ({"weighting": "distances"}, "Did you mean 'distance'"),
        ({"metric": lambda a, b: a - b}, "one number"),
        ({"metric": lambda a, b: np.abs(np.asarray(a - b)).sum()}, "cannot trace"),
        ({"metric": lambda a, b: (a - b).sum()}, "cannot be negative"),
        ({"metric": lambda a, b: jnp.log((a - b).sum())}, "NaN or infinity"),
        ({"X": [0, np.nan, 2]}, "NaN at row 1, column 0"),
        ({"y": [1, 1, 1]}, "only one class"),
        ({"new": [np.inf]}, "inf at row 0"),
        ({"new": [1e200]}, "overflow"),
        ({"new": [[1, 2]]}, "2 columns"),
    ],
)
def test_refusals(options, message):
    options = {"X": [0, 1, 2], "y": [0, 1, 1], "k": 1, "new": [0.5], **options}
    new, fit = options.pop("new"), partial(jaxglm.nearest_neighbors, options.pop("X"), options.pop("y"))
    with pytest.raises(jaxglm.InputError, match=message):
        fit(**options).predict(new)


def test_sparse_queries_with_many_shared_columns_are_split(rng, monkeypatch):
    monkeypatch.setattr("jaxglm.classifiers.search.screens.BUDGET", 2**13)
    X, new = rng.normal(size=(100, 40)), rng.normal(size=(30, 40))
    model = jaxglm.nearest_neighbors(csr_array(X), np.arange(100) % 2, metric="manhattan")
    assert_allclose(model.neighbors(csr_array(new))[0], np.sort(cdist(new, X, "cityblock"))[:, :5])
