"""With X on a device: the same answers as from NumPy, in few passes, and no rows on the host."""

import pickle
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

import jaxglm
from jaxglm.features import kernel, polynomial
from tests.accelerator import put, watched
from tests.classifiers.test_neighbors import chebyshev, shared_vote

N, NEW = 40_009, 20


@pytest.fixture
def data(rng):
    y = rng.integers(3, size=N)
    return rng.poisson(1 + y[:, None] * np.linspace(0, 1, 5)).astype(np.float32), y, rng.integers(3, size=N) / 2


@pytest.mark.parametrize("event_model", ["gaussian", "pooled_gaussian", "bernoulli", "multinomial"])
def test_naive_bayes_reads_x_once(data, event_model):
    (X, y, weights), placed = data, put(*data)
    expected = jaxglm.naive_bayes(X, y, event_model=event_model, weights=weights)
    with watched() as record:
        model = jaxglm.naive_bayes(*placed[:2], event_model=event_model, weights=placed[2])
    assert len(record.passes_over(N)) == 1 and max(record.fetched) < N / 10
    with watched() as record:
        probabilities = model.predict_proba(placed[0])
    assert sum(record.fetched) < probabilities.nbytes + N / 10
    assert_allclose(probabilities, expected.predict_proba(X), rtol=1e-9)
    assert_array_equal(model.classify(placed[0]), expected.classify(X))


@pytest.mark.parametrize(("value", "message"), [(-1, "-1 at row 5, column 2"), (np.nan, "NaN at row 5, column 2")])
def test_naive_bayes_names_a_bad_entry(data, value, message):
    data[0][5, 2] = value
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.naive_bayes(*put(*data[:2]), event_model="multinomial")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", chebyshev])
def test_neighbours_take_one_pass_and_bounded_memory(rng, metric):
    X, y, new = 1e6 * (metric != "cosine") + rng.normal(size=(N, 8)), rng.integers(3, size=N), rng.normal(size=(NEW, 8))
    new += X.mean(axis=0)
    with watched() as record:
        model = jaxglm.nearest_neighbors(*put(X, y), metric=metric)
        before, probabilities = len(record.passes_over(N)), model.predict_proba(put(new))
        assert len(record.passes_over(N)) == before + 1
        distances, indices = model.neighbors(new)
    assert max(record.fetched) < N / 2 and record.scratch < N * NEW * 8
    table = cdist(new, X, {"manhattan": "cityblock", chebyshev: "chebyshev"}.get(metric, metric))
    assert_array_equal(indices, table.argsort(axis=1)[:, :5])
    assert_allclose(distances, np.sort(table)[:, :5], atol=1e-12)
    assert_allclose(probabilities, shared_vote(table, y, 5))


def test_neighbours_keep_the_tie_rule_and_can_be_saved(data, tmp_path):
    X, y = data[0][:40, :2], data[1][:40]
    model = jaxglm.nearest_neighbors(*put(X, y), k=9)
    probabilities, errors = model.predict_proba(csr_array(X[:NEW])), model.leave_one_out_errors(8)
    assert_allclose(probabilities, shared_vote(cdist(X[:NEW], X), y, 9))
    assert_allclose(errors, jaxglm.nearest_neighbors(X, y).leave_one_out_errors(8))
    model.save(tmp_path / "model.json")
    for copy in (jaxglm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.predict_proba(put(X[:NEW])), probabilities)


def test_a_metric_is_seen_as_it_is_now():
    def metric(a, b):
        return abs(a - b)[column]

    X = put([[0.0, 5], [5, 0]])
    for column in (0, 1):
        assert jaxglm.nearest_neighbors(X, [0, 1], k=1, metric=metric).classify([[0, 0]]).tolist() == [column]


@pytest.mark.parametrize(
    ("features", "held"),
    [
        (polynomial(2), False),
        (kernel("rbf", landmarks=20), False),
        (kernel(lambda a, b: jnp.exp(-abs(a - b).sum()), landmarks=20), True),
    ],
    ids=["polynomial", "rbf", "function"],
)
def test_features_are_made_on_the_device(data, features, held, monkeypatch):
    (X, y, weights), placed = data, put(*data)
    expected = jaxglm.fit(X, y, family="gaussian", weights=weights, features=features, l2=0.01)
    if not held:
        monkeypatch.setattr("jaxglm.features.mapping._MOST_HELD", 0)
    with watched() as record:
        model = jaxglm.fit(*placed[:2], family="gaussian", weights=placed[2], features=features, l2=0.01)
    assert max(record.fetched) < 4 * N  # only samples of a bounded size
    assert_allclose(model.predict(placed[0]), expected.predict(X), rtol=1e-8)


def test_sparse_landmarks_serve_rows_on_a_device(data):
    X, y = data[0][:50], data[1][:50]
    model = jaxglm.fit(csr_array(X), y, family="gaussian", features=kernel("polynomial"), l2=0.01)
    assert_allclose(model.predict(put(X)), model.predict(X))


def test_rows_on_several_devices(data):
    X, y = data[0][:101], data[1][:101]
    for fit in (jaxglm.naive_bayes, partial(jaxglm.fit, family="gaussian", l2=0.1, features=kernel(landmarks=9))):
        assert_allclose(fit(*jaxglm.shard(X, y)).predict(X), fit(X, y).predict(X), rtol=1e-8)


@pytest.mark.parametrize("event_model", ["gaussian", "multinomial"])
def test_many_classes_need_no_table_of_memberships(data, event_model):
    X, y, weights = data[0], np.arange(N) % 200, data[2]
    with watched() as record:
        model = jaxglm.naive_bayes(*put(X, y), event_model=event_model, weights=put(weights))
    assert record.scratch < N * 200
    expected = jaxglm.naive_bayes(X, y, event_model=event_model, weights=weights)
    assert_allclose(model.predict_proba(X[:NEW]), expected.predict_proba(X[:NEW]), rtol=1e-9)
