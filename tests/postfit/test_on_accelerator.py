"""With X on a device, only the answer comes to the host."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from tests.accelerator import put, watched
from tests.problems import problem

N = 17_001


def beyond(record, answer):
    """What was fetched, other than the answer, that has a byte for each row."""
    sizes = [size for size in record.fetched if size >= N]
    return [] if sizes == [np.asarray(answer, float).nbytes] else sizes


@pytest.fixture(scope="module")
def counts():
    X, y = problem("poisson", N, 3)
    return X, y, {"weights": 1.0 + np.arange(N) % 3, "offset": np.cos(np.arange(N)) / 5}


@pytest.mark.parametrize("kind", ["HC1", "HC3", "clusters"])
def test_sandwiches(kind, counts):
    X, y, options = counts
    X = np.column_stack([X, np.arange(N) == 7])  # a row of leverage 1
    ways = np.column_stack([np.arange(N) // 2, np.arange(N) % 50])
    asked = {"cluster": ways} if kind == "clusters" else {"covariance": kind}
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        expected = jaxglm.fit(X, y + 1, family="poisson", **options, **asked)
        with watched() as record:
            model = jaxglm.fit(*put(X, y + 1), family="poisson", **options, **asked)
    assert np.isnan(model.std_errors).tolist() == [False] * 4 + [True]
    assert_allclose(model.std_errors, expected.std_errors, rtol=1e-7)
    assert beyond(record, 0) == []


def test_a_plain_sandwich_costs_one_pass(counts):
    records = []
    for kind in ("classical", "HC1"):
        with watched() as record:
            jaxglm.fit(*put(*counts[:2]), family="poisson", covariance=kind)
        records.append(record.passes_over(N))
    assert records[1] == [*records[0], "_meats"]


@pytest.mark.parametrize("method", ["predict", "linear_predictor", "mean_intervals"])
def test_predictions_are_one_pass(method, counts):
    X, y, options = counts
    predict, (rows, offset) = getattr(jaxglm.fit(X, y, family="poisson", **options), method), put(X, options["offset"])
    with watched() as record:
        found = predict(rows, offset=offset)
    assert_allclose(found, predict(X, offset=options["offset"]), rtol=1e-12)
    assert (len(record.passes), beyond(record, found), found.flags.writeable) == (1, [], True)
    with pytest.raises(jaxglm.InputError, match="inf at row 5"):
        predict(put(np.where(np.arange(N)[:, None] == 5, -np.inf, X)), offset=offset)


@pytest.mark.parametrize(
    "job",
    [
        lambda model, X, y, options: model.residuals(X, y, **options),
        lambda model, X, y, options: model.cooks_distance(X, y, **options),
        lambda model, X, y, options: model.marginal_effects(X, **options).drop(columns="kind"),
        lambda model, X, y, options: model.average_predictions(X, at={"x0": [0, 1]}, **options),
        lambda model, X, y, options: list(model.score(X, y, **options).values()),
        lambda model, X, y, options: model.profile_intervals(X, y, terms="x1", **options),
        lambda model, X, y, options: model.term_tests(X, y, **options),
    ],
    ids=["residuals", "influence", "effects", "averages", "score", "profile", "terms"],
)
def test_methods_that_take_the_data_again(job, counts):
    X, y, options = counts
    model, placed = jaxglm.fit(X, y, family="poisson", **options), {name: put(v) for name, v in options.items()}
    with watched() as record:
        found = job(model, *put(X, y), placed)
    assert_allclose(found, job(model, X, y, options), rtol=1e-7, atol=1e-9)
    assert beyond(record, found) == []


def test_many_classes_need_scratch_for_a_block_of_rows_only(rng):
    k, X = 6, rng.normal(size=(N, 1))
    model, rows = jaxglm.fit(X, np.arange(N) % k, family="multinomial", covariance="HC0"), put(X)
    for job in (model.classify, model.mean_intervals, lambda X: model.marginal_effects(X).std_error):
        with watched() as record:
            found = job(rows)
        assert_allclose(found, job(X), rtol=1e-9)
        assert record.scratch < 8 * N * k * k
