"""With X on a device, the other rows stay there too, and the answers are those of NumPy data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxglm import FitWarning, InputError, bootstrap, fit, fit_many
from jaxglm.models import refits
from tests.accelerator import put, watched
from tests.problems import irls, problem, response

N = 40_003  # a vector of bytes for these rows is larger than anything else that a fit fetches
RNG = np.random.default_rng(0)
WEIGHTS, EXPOSURE = RNG.integers(0, 3, N), RNG.uniform(1, 2, N)
FIGURES = ("coef", "log_likelihood", "deviance", "null_deviance", "n_rows", "theta", "fingerprint")


def fetches_no_rows(record):
    return max(record.fetched) < N


@pytest.mark.parametrize(
    ("drawn_as", "change", "options"),
    [
        ("binomial", lambda y: y > 0, {}),
        ("binomial", lambda y: y * WEIGHTS // 2, {"trials": WEIGHTS}),
        ("multinomial", lambda y: (7 * y - 1).astype(np.int32), {"weights": WEIGHTS, "l2": 0.01}),
        ("poisson", lambda y: y * WEIGHTS, {"family": "negative_binomial", "exposure": WEIGHTS * EXPOSURE}),
        ("gaussian", np.float32, {"family": "huber", "weights": WEIGHTS, "covariance": None}),
    ],
    ids=["logistic", "trials", "labels", "theta", "huber"],
)
def test_a_fit_fetches_no_rows(drawn_as, change, options):
    X, y = problem(drawn_as, N, 3)
    y, options = change(y), {"family": drawn_as, **options}
    expected = fit(X, y, **options)
    placed = {name: put(value) if np.ndim(value) else value for name, value in options.items()}
    with watched() as record:
        model = fit(*put(X, y), **placed)
    assert fetches_no_rows(record)
    assert np.array_equal(model.classes, expected.classes)
    for figure in FIGURES:
        assert_allclose(
            *(getattr(m, figure) if getattr(m, figure) is not None else 0 for m in (model, expected)),
            1e-6,
            err_msg=figure,
        )


def test_rows_from_the_host_are_sent_once_and_few_programs_are_compiled():
    X, y = problem("binomial", N + 1, 3)
    X = put(X)
    with watched() as first:
        fit(X, y, family="binomial")
    with watched() as again:
        model = fit(X, 1 - y, family="binomial")
    assert first.compilations <= 14 and again.compilations == 0
    assert len(again.passes_over(N + 1)) <= 5
    assert_allclose([model.coef, model.std_errors], irls(X, 1 - y, "binomial"), rtol=1e-6)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, np.nan, 1], {}, "y must be finite, but is NaN at row 2"),
        ([0, 1, -2, 1], {"family": "poisson"}, "zero or positive, but is -2.0 at row 2"),
        ([0, 1, 2, 1], {}, "it has 3 values: 0, 1, 2"),
        ([0, 1, 0, 1], {"weights": [1, 0, 1, 0]}, "only one class, 0"),
        ([0, 1, 0, 1], {"weights": [1, 1, 1, -1]}, "but is -1.0 at row 3"),
        ([0, 1, 2, 1], {"trials": [1, 1, 1, 1]}, "but is 2.0 at row 2"),
    ],
)
def test_bad_rows_on_a_device_are_named(y, options, message):
    placed = {name: value if name == "family" else put(value) for name, value in options.items()}
    with pytest.raises(InputError, match=message):
        fit(*put(np.arange(4.0), y), **{"family": "binomial", **placed})


def test_many_responses_are_one_program_and_a_failure_gets_its_status(rng, monkeypatch):
    X = problem("binomial", N, 3)[0]
    Y = np.column_stack([response("binomial", X, rng) for _ in range(100)]).astype(np.int8)
    Y[:, 5] = 0
    lone, alone = [], refits.alone
    monkeypatch.setattr(refits, "alone", lambda *arguments: lone.append(1) or alone(*arguments))
    with watched(2**21) as record, pytest.warns(FitWarning, match="1 of 100 fits failed .1 separated.: 'y5'"):
        fits = fit_many(*put(X, Y), family="binomial")
    assert fetches_no_rows(record) and len(lone) == 1
    assert len(record.passes) <= 3 and record.compilations <= 16 and record.scratch <= 10 * 8 * 2**21
    assert_allclose(fits.coefs[[0, 99]], [irls(X, 1.0 * Y[:, number], "binomial")[0] for number in (0, 99)], atol=1e-7)


@pytest.mark.parametrize(("family", "clustered"), [("binomial", False), ("gaussian", True)])
def test_the_bootstrap_keeps_its_documented_draws(family, clustered, monkeypatch):
    X, y = problem(family, N, 3)
    labels = np.arange(N) % 500 if clustered else np.arange(N)
    monkeypatch.setattr(refits, "alone", lambda *_: pytest.fail("a fit left the batched solver"))
    with watched(2**21) as record:
        result = bootstrap(*put(X, y), family=family, draws=90, seed=4, cluster=put(3 * labels) if clustered else None)
    assert fetches_no_rows(record) and record.scratch <= 10 * 8 * 2**21
    for number in (0, 89):
        n = labels.max() + 1
        counts = np.bincount(np.random.default_rng([4, number]).integers(n, size=n), minlength=n)
        assert_allclose(result.coefs[number], irls(X, y, family, counts[labels])[0], atol=1e-7)
