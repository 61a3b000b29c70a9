"""What must hold for every family, on every kind of design."""

import tempfile
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.design import streamed
from tests.problems import response

# The family's options, and the built-in family that draws a response for it.
CASES = {
    "gaussian": ({"family": "gaussian"}, "gaussian"),
    "binomial": ({"family": "binomial"}, "binomial"),
    "probit": ({"family": "binomial", "link": "probit"}, "binomial"),
    "cloglog": ({"family": "quasi_binomial", "link": "cloglog"}, "binomial"),
    "multinomial": ({"family": "multinomial"}, "multinomial"),
    "poisson": ({"family": "poisson"}, "poisson"),
    "negative_binomial": ({"family": "negative_binomial", "theta": 3}, "poisson"),
    "tweedie": ({"family": "tweedie", "power": 1.4}, "poisson"),
    "gamma": ({"family": "gamma"}, "gamma"),
    "inverse_gaussian": ({"family": "inverse_gaussian"}, "gamma"),
    "huber": ({"family": "huber"}, "gaussian"),
    "callable": ({"family": lambda eta, y: jnp.sqrt(1 + (y - eta) ** 2)}, "gaussian"),
}
KINDS = ["dense", "column-major", "sparse", "categorical", "streamed"]

every_family = pytest.mark.parametrize("case", CASES)
quick = settings(max_examples=8, derandomize=True, deadline=None, database=None)
seeds, kinds = st.integers(0, 2**32), st.sampled_from(KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:Partial separation")


def draw(case, seed):
    """Two numbers, then the indicators of two of a factor's three levels."""
    rng = np.random.default_rng(seed)
    n = rng.integers(80, 200)
    X = np.column_stack([rng.normal(size=n), rng.exponential(size=n), np.eye(3)[np.arange(n) % 3, 1:]])
    return rng, X, response(CASES[case][1], X, rng)


def fit(case, kind, X, y, **options):
    """The model, and its predictions for X."""
    levels = np.where(X[:, 2], "q", np.where(X[:, 3], "r", "p"))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(streamed, "BATCH_ENTRIES", 150):
        np.save(Path(folder, "X.npy"), X)
        data = {
            "dense": lambda: X,
            "column-major": lambda: np.asfortranarray(X),
            "sparse": lambda: scipy.sparse.csr_array(X),
            "categorical": lambda: pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": levels}),
            "streamed": lambda: np.load(Path(folder, "X.npy"), mmap_mode="r"),
        }[kind]()
        if kind == "categorical" and options.keys() & {"l1", "l2"}:  # naming a contrast keeps the baseline, as X has it
            options["penalty_factors"] = {"c[T.q]": 1}
        model = jaxglm.fit(data, y, **CASES[case][0], **options)
        return model, model.predict(data)


def assert_same(found, expected):
    assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@every_family
@quick
@given(seed=seeds, kind=kinds, digits=st.integers(-9, 9), spreads=st.sampled_from([0, 3, -1e3, 1e6]))
def test_rescaling_and_shifting_a_column_changes_no_prediction(case, seed, kind, digits, spreads):
    _, X, y = draw(case, seed)
    moved = X.copy()
    moved[:, 0] = (X[:, 0] + spreads) * 10.0**digits
    assert_same(fit(case, kind, moved, y)[1], fit(case, "dense", X, y)[1])


@every_family
@quick
@given(seed=seeds, kind=kinds, by_label=st.booleans(), penalty=st.sampled_from([{}, {"l2": 0.1}, {"l1": 0.01}]))
def test_row_order_never_matters(case, seed, kind, by_label, penalty):
    rng, X, y = draw(case, seed)
    order = np.argsort(y) if by_label else rng.permutation(len(y))
    assert_same(fit(case, kind, X[order], y[order], **penalty)[0].coef, fit(case, "dense", X, y, **penalty)[0].coef)


@every_family
@quick
@given(seed=seeds, kind=kinds, penalty=st.sampled_from([{}, {"l2": 0.1}, {"l1": 0.01, "standardize": True}]))
def test_integer_weights_repeat_rows(case, seed, kind, penalty):
    rng, X, y = draw(case, seed)
    weights = rng.integers(0, 4, len(y))
    repeated, _ = fit(case, "dense", X.repeat(weights, axis=0), y.repeat(weights), **penalty)
    assert_same(fit(case, kind, X, y, weights=weights, **penalty)[0].coef, repeated.coef)


@every_family
@settings(quick, max_examples=3)
@given(seed=seeds, covariance=st.sampled_from(["auto", "HC1"]))
def test_every_kind_of_design_agrees(case, seed, covariance):
    _, X, y = draw(case, seed)
    dense, *others = (fit(case, kind, X, y, covariance=covariance)[0] for kind in KINDS)
    for model in others:
        assert_same([model.coef, model.std_errors], [dense.coef, dense.std_errors])
