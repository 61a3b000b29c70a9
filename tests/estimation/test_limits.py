"""After a partial separation a new row has a limit if, by Farkas's lemma, it is a non-negative sum of fitted ones."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import nnls
from sklearn.datasets import load_iris

import jaxglm
from jaxglm.inference import separation_lp
from tests import accelerator

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")

FORMULA = "y ~ C(a) + C(b) + x"


def true_side(gains, form):
    """`gains` has a row for each way in which a direction must not make the fit worse."""
    rises, falls = (nnls(gains.T, sign * form, maxiter=10_000)[1] < 1e-8 for sign in (1, -1))
    return int(rises) - int(falls) if rises or falls else np.nan


def sides_of(eta):
    return np.sign(eta) * np.isinf(eta)


def columns(table):
    return np.column_stack([np.eye(5)[table.a], np.eye(4)[table.b], table.x])


def small_tables(family, n_classes, seeds):
    """Those that are partly separated, each with its model and every combination of its levels."""
    for seed in range(seeds):
        rng, n = np.random.default_rng(seed), 24
        data = pd.DataFrame({"a": np.arange(n) % 5, "b": rng.permutation(n) % 4})
        data["x"] = rng.integers(-1, 3, n) * (rng.random(n) < (0.2 if seed % 2 else 1))
        eta = 2 * (rng.normal(size=5)[data.a] + rng.normal(size=4)[data.b] + data.x) + rng.logistic(size=n)
        data["y"] = pd.qcut(eta, n_classes, labels=False)
        try:
            model = jaxglm.fit(FORMULA, data, family=family)
        except jaxglm.SeparationError:
            continue
        if model.separated:
            yield data, model, pd.DataFrame(itertools.product(range(5), range(4), [-1, 0, 1]), columns=list("abx"))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_one_predictor_with_terms_or_absorbed_effects(family):
    expected, absorbed = [], []
    for data, model, new in small_tables(family, 2, seeds=20):
        x, y = columns(data), data.y.to_numpy()
        gains = x * (2 * y - 1)[:, None] if family == "binomial" else np.vstack([-x, x[y > 0]])
        expected.append([true_side(gains, form) for form in columns(new)])
        assert_array_equal(sides_of(model.linear_predictor(new)), expected[-1])
        other = jaxglm.fit("y ~ x | a + b", data, family=family)
        assert_array_equal(sides_of(other.linear_predictor(data)), sides_of(model.linear_predictor(data)))
        absorbed.append(sides_of(other.linear_predictor(new)))
    expected, absorbed = np.array(expected), np.array(absorbed)
    assert np.isnan(expected).any()
    assert_array_equal(absorbed[absorbed == absorbed], expected[absorbed == absorbed])
    assert_array_equal(absorbed == 0, expected == 0)
    assert (absorbed == -1).sum() > 100  # of the rest, those that follow only from a chain of rows are NaN


def test_the_cuts_of_an_ordinal_model():
    found = []
    for data, model, new in small_tables("ordinal", 3, seeds=10):
        forms = [[np.append(-row, cut) for cut in np.eye(2)] for row in columns(pd.concat([data, new]))]
        below = [-own[y - 1] for own, y in zip(forms, data.y, strict=False) if y > 0]
        above = [own[y] for own, y in zip(forms, data.y, strict=False) if y < 2]
        found += [[true_side(np.array(below + above), form) for form in own] for own in forms[len(data) :]]
        assert_array_equal(sides_of(model.linear_predictor(new)), found[-len(new) :])
    assert np.isnan(found).sum() > 20


def test_excess_zeros_that_two_columns_separate():
    rng = np.random.default_rng(0)
    zeros = pd.DataFrame({"u": [1, 2, 3], "v": [3, 2, 1], "y": 0})
    data = pd.concat([zeros, pd.DataFrame({"u": 0, "v": 0, "y": rng.poisson(4, 80) * (rng.random(80) < 0.7)})])
    model = jaxglm.fit({"mean": "y ~ 1", "zero": "~ u + v"}, data, family="zero_inflated_poisson")
    new = {"u": [1, 1, 3.01, -1, 0], "v": [2.99, 3.01, 1, -1, 0]}
    assert_array_equal(sides_of(model.linear_predictor(new)), [[0, 1], [0, np.nan], [0, np.nan], [0, -1], [0, 0]])


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array, accelerator.put])
@pytest.mark.parametrize("most_rays", [1000, 20])
def test_one_class_of_three_with_all_the_edges_or_too_few(stored, most_rays, monkeypatch, tmp_path):
    monkeypatch.setattr(separation_lp, "_MOST_RAYS", most_rays)
    X, y = load_iris(return_X_y=True)
    new = X + np.random.default_rng(0).normal(0, 0.3, X.shape)
    gains = np.column_stack([np.ones(150), X]) * np.where(y == 0, 1, -1)[:, None]
    is_setosa = (np.array([true_side(gains, np.append(1, row)) for row in new]) + 1) / 2
    jaxglm.fit(X, y, family="multinomial").save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    assert_array_equal(model.predict(stored(X))[:, 0], y == 0)
    found = model.predict(stored(new))[:, 0]
    assert_array_equal(found[found == found], is_setosa[found == found])
    assert (np.isnan(found).sum() == np.isnan(is_setosa).sum() > 10) == (most_rays == 1000)
    assert np.isfinite(found).sum() > 20


@pytest.mark.parametrize("formula", ["won ~ paid | firm", "won ~ paid + firm"])
def test_an_infinite_level_against_a_separated_term(formula):
    rows = [("a", 0, 0), ("a", 0, 1), ("a", 1, 1), ("never", 0, 0), ("even so", 1, 0), ("always", 1, 1)]
    model = jaxglm.fit(formula, pd.DataFrame(rows, columns=["firm", "paid", "won"]), family="binomial")
    new = {"firm": ["never", "never", "even so", "even so", "always", "always", "a"], "paid": [1, -1, 0, 2, 0, 2, 3]}
    assert_array_equal(model.predict(new), [np.nan, 0, 0, np.nan, np.nan, 1, 1])


@pytest.mark.parametrize("formula", ["y ~ g * h + k", "y ~ k | g:h"])
def test_an_average_of_levels_that_each_have_a_separated_cell(formula, tmp_path):
    data = {"g": list("aaabbbab"), "h": list("uvwuvwww"), "k": list("ppppppqq"), "y": [0, 5, 2, 3, 0, 8, 0, 0]}
    data = {name: 2 * column for name, column in data.items()}
    jaxglm.fit(formula, data, family="poisson").save(tmp_path / "model.json")
    model, new = jaxglm.load(tmp_path / "model.json"), {"g": ["new"] * 4, "h": list("uvww"), "k": list("pppq")}
    with pytest.warns(jaxglm.FitWarning, match="For 2 of them it would take in a separated cell"):
        assert_allclose(model.predict(new, unseen="average"), [np.nan, np.nan, 4, 0])


@pytest.mark.parametrize("formula", ["y ~ g + h", "y ~ 1 | g + h"])
def test_an_average_over_factors_that_only_a_separated_row_connects(formula):
    model = jaxglm.fit(formula, {"g": list("aabba"), "h": list("uuvvv"), "y": [1, 3, 4, 6, 0]}, family="poisson")
    assert np.isnan(model.predict({"g": ["new", "new"], "h": ["u", "v"]}, unseen="average")).all()


def test_an_average_of_levels_that_each_lack_a_class():
    model = jaxglm.fit("y ~ g", {"g": list("aabbcc"), "y": list("pqqrrp")}, family="multinomial")
    assert_allclose(model.predict({"g": ["a", "new"]}, unseen="average"), [[0.5, 0.5, 0], [np.nan] * 3])


def test_a_slope_that_separates_a_group_far_from_its_origin():
    x, group = np.append([-1, -1, 1, 1], np.linspace(-1, 1, 1000)), np.arange(1004) >= 4
    y = np.where(group, x > 0, np.arange(1004) % 2)
    model = jaxglm.fit({"x": 1e6 + x, "group": group, "both": (1e6 + x) * group}, y, family="binomial")
    new = 1e6 + np.array([-2, -0.002, 0, 0.002, 2])
    assert_array_equal(model.predict({"x": new, "group": [True] * 5, "both": new}), [0, 0, np.nan, 1, 1])


def test_the_outermost_separated_rows_have_a_marginal_effect_of_zero(rng):
    data = pd.DataFrame({"x": rng.normal(size=90), "g": np.arange(90) % 3})
    data["y"] = rng.poisson(2, 90) * (data.g > 0)
    model, rest = (jaxglm.fit("y ~ x * C(g)", rows, family="poisson") for rows in (data, data[data.g > 0]))
    expected = rest.marginal_effects(data[data.g > 0]).loc["x", ["effect", "std_error"]].to_numpy(float) * 2 / 3
    assert_allclose(model.marginal_effects(data).loc["x", ["effect", "std_error"]].to_numpy(float), expected, 1e-6)
    assert np.isnan(model.marginal_effects(data.assign(x=2 * data.x)).effect["x"])


def test_the_edges_of_cones_whose_faces_meet_in_many_ways(rng):
    for _ in range(40):
        rows = rng.integers(-1, 2, (60, 7)) * (rng.random((60, 7)) < 0.5)
        rows = rows[rows.sum(axis=1) > 0]
        rays, is_exact = separation_lp.spanning_rays(sparse.csr_array(1.0 * rows), rounding=1e-9)
        assert is_exact
        forms = np.vstack([rows, rng.integers(-1, 3, (20, 7))])
        assert_array_equal((forms @ rays > -1e-9).all(axis=1), [true_side(rows, form) >= 0 for form in forms])
