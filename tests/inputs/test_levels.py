"""Factors under a penalty, and levels that the fit did not have."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import jaxglm
from jaxglm.errors import InputError
from jaxglm.inputs.formulas import batches
from jaxglm.inputs.intake import intake

SMALL = {"g": list("aabbcc"), "y": [1, 3, 6, 8, 20, 22]}


@pytest.fixture
def data(rng):
    n = 120
    frame = pd.DataFrame({"g": rng.choice(list("abcd"), n), "h": rng.choice(list("uv"), n), "x": rng.normal(size=n)})
    y = (
        frame.g.map(dict(zip("abcd", [2, 0, -1, 4], strict=True))) * (1 + frame.x)
        + (frame.h == "u")
        + rng.normal(size=n)
    )
    return frame.assign(y=y, w=rng.integers(1, 4, n))


def test_a_ridge_draws_every_level_toward_the_mean():
    model = jaxglm.fit("y ~ g", SMALL, family="gaussian", l2=1 / 3)
    assert list(model.terms) == ["Intercept", "g[a]", "g[b]", "g[c]"]
    assert_allclose(model.predict({"g": list("abc")}), [6, 8.5, 15.5])


@pytest.mark.parametrize(
    "options",
    [
        {"l2": 0.3},
        {"l1": 0.05},
        {"l1": 0.05, "l2": 0.1, "standardize": True},
        {"l2": 0.3, "penalty_factors": {"g": 0, "h": 2}},
        {"l2": 0.3, "features": jaxglm.features.polynomial(2)},
    ],
)
@pytest.mark.parametrize("terms", ["g * h + x", "g * x + h + g:h"])
def test_a_penalised_fit_does_not_depend_on_the_levels_names(data, terms, options):
    renamed = data.assign(g=data.g.map(dict(zip("abcd", "zxay", strict=True))), h=data.h.map({"u": "q", "v": "p"}))
    a, b = (jaxglm.fit(f"y ~ {terms}", rows, family="gaussian", **options) for rows in (data, renamed))
    assert_allclose(a.predict(data), b.predict(renamed), atol=1e-6)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_lassos_coefficients_do_not_depend_on_the_levels_names(data, standardize):
    renamed = data.assign(g=data.g.map(dict(zip("abcd", "zyxw", strict=True))), h=data.h.map({"u": "q", "v": "p"}))
    options = {"family": "gaussian", "standardize": standardize}
    a, b = (jaxglm.fit("y ~ g + h", rows, l1=0.01, **options) for rows in (data, renamed))
    assert_allclose(a.coef, b.coef[[0, 4, 3, 2, 1, 6, 5]], atol=1e-8)
    assert a.coef[5 + (data.h == "v").mean().round().astype(int)] == 0  # the commoner level
    path = jaxglm.fit_path("y ~ g + h", renamed, penalties=[0.1, 0.01], folds=None, **options)
    assert_allclose(path.coefs[-1], b.coef, atol=1e-8)


@pytest.mark.parametrize(
    ("terms", "every_level", "expected"),
    [
        ("h * x", True, "h[u] h[v] x h[u]:x h[v]:x"),
        ("h * x", {"h": 0}, "h[T.v] x h[u]:x h[v]:x"),
        ("C(h) * x", {"h": 0, "x : C(h)": 0}, "C(h)[T.v] x C(h)[T.v]:x"),
        ("h * x", {"h[T.v]": 2}, "h[T.v] x h[T.v]:x"),
        ("h * x", pd.Series({"h[v]": 0}), "h[u] h[v] x h[u]:x h[v]:x"),
        ("C(h, Treatment) + C(h, Sum) + C(h)", True, "C(h, Treatment)[T.v] C(h, Sum)[S.u] C(h)[u] C(h)[v]"),
    ],
)
def test_contrasts_that_are_asked_for_and_spared_terms_keep_a_baseline(data, terms, every_level, expected):
    assert " ".join(intake(f"y ~ {terms}", data, every_level=every_level).encoder.terms) == expected


def test_a_fitted_encoder_reads_rows_and_response_as_the_fit_did(data):
    first = intake("scale(y) ~ g * ns(x, 2)", data, every_level=True)
    again = intake("scale(y) ~ g * ns(x, 2)", data[:3].rename(columns=str.upper), fitted=first.encoder, weights="w")
    assert_allclose(again.design.to_array(), first.design.to_array()[:3])
    assert_allclose([again.response, again.columns["weights"]], [first.response[:3], data.w[:3]])


def test_the_error_names_every_unseen_level_and_the_ways_on():
    encoder = intake("y ~ g", SMALL).encoder
    with pytest.raises(InputError, match=r"3 of 4 rows have one of 'z', 'q'\..* unseen='nan' or unseen='average'"):
        encoder.encode({"g": list("azqz")}, {})
    with pytest.raises(InputError, match="Did you mean 'average'"):
        encoder.encode({"g": ["a"]}, {}, "avrage")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("terms", ["g + h + x", "0 + g:h + ns(x, 2):g", "C(g, Sum) * h * x"])
def test_an_unseen_level_is_missing_or_the_weighted_average_of_the_levels(data, terms, streamed, monkeypatch, tmp_path):
    encoder = intake(f"y ~ {terms}", data, weights="w").encoder
    new = pd.DataFrame({"g": ["b", "new", None, "other", "c"], "h": ["u", "v", "u", "?", "v"], "x": 0.5})

    def row(g, h):
        return encoder.encode({"g": g, "h": h, "x": 0.5}, {}).design.to_array()[0]

    def average(name, of):
        return sum(size * of(level) for level, size in data.groupby(name).w.sum().items()) / data.w.sum()

    expected = [row("b", "u"), average("g", lambda g: row(g, "v"))]
    expected += [average("g", lambda g: average("h", lambda h: row(g, h))), row("c", "v")]
    if streamed:
        monkeypatch.setattr(batches, "MOST_VALUES_HELD", 0)
        monkeypatch.setattr(batches, "_MOST_BATCH_ROWS", 2)
        new.to_parquet(new := tmp_path / "new.parquet")
    for unseen, kept, rows in [("average", [0, 1, 3, 4], expected), ("nan", [0, 4], expected[::3])]:
        with pytest.warns(jaxglm.FitWarning, match=r"2 of 5 rows .*'new', 'other' in '.*g.*'; '\?' in 'h'"):
            encoded = encoder.encode(new, {}, unseen)
        assert np.flatnonzero(encoded.complete).tolist() == kept
        assert_allclose(encoded.design.map(lambda block: block.to_array()), rows, atol=1e-12)


@pytest.mark.parametrize("rare", ["a", "z"])
def test_a_separated_level_has_no_share_in_the_average(rare):
    data = {"g": ["b", "b", "b", "c", rare], "y": [1, 2, 3, 32, 0]}
    with pytest.warns(jaxglm.FitWarning):
        model = jaxglm.fit("y ~ g", data, family="poisson")
        assert_allclose(model.predict({"g": ["new", rare]}, unseen="average"), [2**0.75 * 32**0.25, 0])


@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize("zeros", ["a", "z"])
def test_neither_has_a_separated_majority_or_a_level_with_a_separated_cell(zeros):
    data = {"g": [zeros] * 5 + ["b", "b", "c", "c"], "y": [0] * 5 + [1, 3, 7, 9]}
    for formula in ("y ~ g", "y ~ 0 + g", "y ~ 1 | g"):
        assert_allclose(jaxglm.fit(formula, data, family="poisson").predict({"g": ["new"]}, unseen="average"), 4)
    data = {"g": [zeros, zeros, "b", "b", "c", "c"], "h": ["u", "v"] * 3, "y": [0, 5, 1, 2, 9, 8]}
    new = {"g": ["new", "new", zeros], "h": ["u", "v", "new"]}
    assert_allclose(jaxglm.fit("y ~ g * h", data, family="poisson").predict(new, unseen="average"), [3, 4, 5])


@pytest.mark.filterwarnings("ignore:1 of 3 rows")
@pytest.mark.parametrize("fit", [jaxglm.naive_bayes, jaxglm.nearest_neighbors])
def test_classifiers_take_unseen_levels(data, fit):
    model, new = fit("h ~ g + x", data), pd.DataFrame({"g": ["a", "new", "d"], "x": 0.3})
    known = model.predict(new[::2])
    assert_allclose(model.predict(new, unseen="nan"), np.insert(known, 1, np.nan))
    averaged = model.predict(new, unseen="average")
    assert_allclose(averaged[::2], known)
    if fit is jaxglm.naive_bayes:
        shares = data.g.value_counts(normalize=True)
        assert_allclose(logit(averaged[1]), shares @ logit(model.predict({"g": shares.index, "x": 0.3})))


DAYS = ["2020-01-31", "2020-02-01", "2020-02-02"]


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (pd.to_datetime(DAYS), DAYS),
        (DAYS, pd.to_datetime(DAYS)),
        (pd.to_datetime(DAYS).date, [f"{day}T00:00" for day in DAYS]),
        ([2**60 + 1, 2**60 + 2, 2**61 + 1], [str(2**60 + 1), str(2**60 + 2), str(2**61 + 1)]),
    ],
)
def test_a_level_is_found_however_its_reader_spelled_it(fitted, new):
    model = jaxglm.fit("y ~ C(g)", {"g": np.repeat(fitted, 2), "y": SMALL["y"]}, family="gaussian")
    assert_allclose(model.predict({"g": new}), [2, 7, 21])


@pytest.mark.parametrize(
    ("fitted", "new"), [([1, 2, 2**60 + 1], str(2**60 + 2)), (DAYS, "2020-01-31 00:01"), (DAYS, "2020-02-31")]
)
def test_a_level_is_not_taken_for_its_neighbour(fitted, new):
    model = jaxglm.fit("y ~ C(g)", {"g": np.repeat(fitted, 2), "y": SMALL["y"]}, family="gaussian")
    with pytest.raises(InputError, match="not among the model's levels"):
        model.predict({"g": [new]})
