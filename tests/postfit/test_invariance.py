"""The same data, given in another way, have the same results after the fit."""

import numpy as np
import pandas as pd
import pyarrow
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxglm

FORMULA = "y ~ g * x + h + flag"
SEEDS = range(3)


def table(seed, family="poisson", n=90):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": rng.choice(list("abc"), n), "h": rng.choice(list("uv"), n), "x": rng.integers(0, 9, n)})
    data = data.assign(flag=rng.random(n) < 0.5, w=rng.integers(1, 5, n), e=rng.uniform(1, 3, n))
    eta = 0.2 * data.x * (data.g != "a") - 0.6 + 0.4 * data.flag
    y = {"poisson": rng.poisson(data.e * np.exp(eta)), "binomial": rng.binomial(data.w, expit(eta))}
    return data.assign(y=y.get(family, rng.integers(0, 3, n)), site=rng.integers(0, 15, n))


def results(model, data, level="b", at=2, **options):
    """Every figure that does not count the rows, by name."""
    found = {
        "effects": model.marginal_effects(data, **options).drop(columns="kind"),
        "averages": model.average_predictions(data, at={"x": [at, at + 3]}, by="h", **options),
        "at a level": model.average_predictions(data, at={"g": level}, **options),
        "wald": model.term_tests(),
        "contrast": model.contrast({"flag": 2, "h": -1}),
    }
    if not model.n_clusters:
        found["likelihood ratio"] = model.term_tests(data, **options)
    return found | {name: value for name, value in model.score(data, **options).items() if name != "n_rows"}


def assert_same(found, expected, but=()):
    assert found.keys() == expected.keys()
    for name in found.keys() - set(but):
        assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-9, equal_nan=False, err_msg=name)


def test_effects_weigh_trials_and_weights_by_name_or_by_value():
    data = {"arm": list("AABB"), "site": ["big", "small"] * 2, "k": [200, 2, 240, 1], "n": [1000, 4, 1000, 4]}
    named, given = (jaxglm.fit("k ~ arm * site", data, family="binomial", trials=n) for n in ("n", data["n"]))
    for effects in (named.marginal_effects(data), given.marginal_effects(data, trials=data["n"])):
        assert_allclose(effects.effect["arm[T.B]"], (1000 * 0.04 - 4 * 0.25) / 1004)
    with pytest.raises(jaxglm.InputError, match="needs trials="):
        given.marginal_effects(data)
    data = {"x": list(range(6)), "g": list("aabbab"), "y": [1, 3, 2, 6, 9, 8], "w": [1, 2, 1, 3, 1, 5]}
    effects = jaxglm.fit("y ~ x + g", data, family="poisson").marginal_effects(data)
    assert_allclose(effects.effect["x"], 1.955780, rtol=1e-6)
    assert effects.kind.to_dict() == {"x": "slope", "g[T.b]": "difference"}
    weighted = jaxglm.fit("y ~ x", data, family="poisson", weights="w")
    assert_allclose(weighted.marginal_effects(data).effect["x"], 1.655556, rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_grouped_counts_are_their_rows_of_zeros_and_ones(seed):
    data = table(seed, "binomial")
    single = data.loc[data.index.repeat(data.w)]
    single = single.assign(y=1 * (single.groupby(level=0).cumcount() < single.y)).reset_index(drop=True)
    expected = results(jaxglm.fit(FORMULA, single, family="binomial"), single)
    shares = data.assign(y=data.y / data.w)
    for rows, options in [(data, {"trials": "w"}), (data, {"trials": data.w.tolist()}), (shares, {"weights": "w"})]:
        found = results(jaxglm.fit(FORMULA, rows, family="binomial", **options), rows, **options)
        assert_same(found, expected, but=["mean_deviance", "deviance_explained"])  # their zero is the groups' own fit


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("family", "options"), [("poisson", {"exposure": "e"}), ("multinomial", {})])
def test_whole_weights_are_repeated_rows(family, options, seed):
    data = table(seed, family)
    data.loc[::7, "w"] = 0
    repeated = data.loc[data.index.repeat(data.w)]
    expected = results(jaxglm.fit(FORMULA, repeated, family=family, **options), repeated)
    assert_same(results(jaxglm.fit(FORMULA, data, family=family, weights="w", **options), data), expected)
    given = {name: data[source].to_numpy() for name, source in (options | {"weights": "w"}).items()}
    assert_same(results(jaxglm.fit(FORMULA, data, family=family, **given), data, **given), expected)


@pytest.mark.parametrize("kind", ["lists", "objects", "categories", "records", "arrow", "polars", "csv", "parquet"])
def test_every_kind_of_table_is_read_alike(kind, tmp_path):
    data, options = table(0), {"family": "poisson", "weights": "w", "exposure": "e", "cluster": "site"}
    data.to_csv(tmp_path / "csv", index=False)
    data.to_parquet(tmp_path / "rows.parquet")
    other = {
        "lists": lambda: data.to_dict("list"),
        "objects": lambda: data.astype(object),
        "categories": lambda: data.astype({"g": "category", "h": "category"}).convert_dtypes()[::-1],
        "records": lambda: data.to_dict("records"),
        "arrow": lambda: pyarrow.table(data),
        "polars": lambda: pytest.importorskip("polars").from_pandas(data),
        "csv": lambda: (tmp_path / "csv").rename(tmp_path / "rows.csv"),
        "parquet": lambda: str(tmp_path / "rows.parquet"),
    }[kind]()
    jaxglm.fit(FORMULA, other, **options).save(tmp_path / "model.json")
    assert_same(
        results(jaxglm.load(tmp_path / "model.json"), other), results(jaxglm.fit(FORMULA, data, **options), data)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_names_of_levels_and_the_origin_of_a_column_do_not_matter(seed):
    data, options = table(seed), {"family": "poisson", "exposure": "e", "cluster": "site" if seed else None}
    model = jaxglm.fit(FORMULA, data, **options)
    expected = results(model, data)
    shifted = data.assign(x=data.x + 20_000)
    assert_same(results(jaxglm.fit(FORMULA, shifted, **options), shifted, at=20_002), expected)
    renamed = data.assign(g=data.g.map({"a": "z", "b": "b", "c": "y"}))
    other = jaxglm.fit(FORMULA, renamed, **options)
    found = results(other, renamed)
    assert_same(found, expected, but=["effects"])
    assert_allclose(found["effects"].loc[["x", "flag"]], expected["effects"].loc[["x", "flag"]], rtol=1e-6)
    assert_allclose(found["effects"].iloc[1, :2] * [-1, 1], expected["effects"].iloc[0, :2])
    assert_allclose(other.mean_intervals(renamed), model.mean_intervals(data))


@pytest.mark.parametrize("column", ["x", "y", "e", "site"])
def test_rows_that_the_fit_dropped_stay_dropped(column):
    data, options = table(1), {"family": "poisson", "exposure": "e", "cluster": "site"}
    holed = data.assign(**{column: data[column].mask(data.index % 9 == 0)})
    with pytest.warns(jaxglm.FitWarning, match="Dropped"):
        model = jaxglm.fit(FORMULA, holed, **options)
    expected = jaxglm.fit(FORMULA, holed.dropna(), **options).marginal_effects(holed.dropna())
    pd.testing.assert_frame_equal(model.marginal_effects(holed), expected)
