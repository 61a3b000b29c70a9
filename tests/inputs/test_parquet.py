"""Parquet files and folders. A fit that streams them must equal the fit of the same frame in memory."""

import os

import formulaic.transforms
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm.design.streamed import Streamed
from jaxglm.errors import InputError
from jaxglm.inputs.formulas import batches, transforms
from jaxglm.inputs.intake import intake

N = 2400


@pytest.fixture
def streaming(monkeypatch):
    monkeypatch.setattr(batches, "MOST_VALUES_HELD", 0)
    monkeypatch.setattr(batches, "_MOST_BATCH_ROWS", 500)
    monkeypatch.setattr(transforms, "_PIECE", 700)


@pytest.fixture(params=["in memory", "streamed"])
def either_way(request):
    if request.param == "streamed":
        request.getfixturevalue("streaming")


@pytest.fixture
def data(rng):
    """Sorted, so that no batch is like the whole: the baseline level and the largest x come last."""
    x = np.sort(rng.uniform(1, 5, N))
    frame = pd.DataFrame({"x": x, "z": rng.normal(size=N), "k": np.arange(N) // 800, "time": 1.7e9 + rng.random(N)})
    frame["g"] = np.where(x > 4.5, "a", rng.choice(["b", "c"], N))
    frame["size"] = pd.Categorical(rng.choice(["small", "large"], N), ["tiny", "small", "large"])
    frame["years"], frame["firm"] = rng.uniform(1, 2, N), rng.choice(list("pqrstuvw"), N)
    frame["y"] = rng.poisson(np.exp(0.2 * x + 0.3 * frame.z))
    return frame.assign(label=np.where(frame.y > 1, "yes", "no"))


@pytest.fixture
def path(data, tmp_path):
    data.to_parquet(tmp_path / "data.parquet", row_group_size=900)
    return tmp_path / "data.parquet"


def assert_same_fit(model, expected):
    assert list(model.terms) == list(expected.terms)
    assert (model.n_rows, model.n_dropped) == (expected.n_rows, expected.n_dropped)
    assert_allclose(model.coef, expected.coef, rtol=1e-6, atol=1e-9)
    if expected.std_errors is not None:
        assert_allclose(model.std_errors, expected.std_errors, rtol=1e-6)
    assert_allclose(model.deviance, expected.deviance, rtol=1e-9)


def test_only_large_data_are_streamed(path, monkeypatch):
    assert not isinstance(intake("y ~ x + g", path).design, Streamed)
    monkeypatch.setattr(batches, "MOST_VALUES_HELD", N)
    assert isinstance(intake("y ~ x + g", path).design, Streamed)


def test_a_streamed_fit_is_statsmodels_fit(streaming, data, path):
    expected = smf.glm("y ~ g + x + z", data, family=sm.families.Poisson(), exposure=data.years).fit(tol=1e-12)
    model = jaxglm.fit("y ~ g + x + z", str(path), family="poisson", exposure="years")
    assert list(model.terms) == list(expected.params.index)
    assert_allclose(model.coef, expected.params, rtol=1e-8)
    assert_allclose(model.std_errors, expected.bse, rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ g * z + size + C(k) + time", {"family": "poisson", "cluster": "firm"}),
        ("y ~ center(x) + I(scale(z) * standardize(years)) + C(k // 2, Sum)", {"family": "gaussian"}),
        (
            "y ~ bs(x, df=6) + poly(log(years), 3):size + cr(scale(z), df=4, constraints='center')",
            {"family": "poisson"},
        ),
        ("y ~ ns(x, 3):size + cut(z, 3) + cut(years, [1, 1.5, Inf])", {"family": "gaussian"}),
        ("I(y - y.mean()) ~ 0 + g + x", {"family": "gaussian", "weights": np.arange(N) // 600, "covariance": "HC3"}),
        ("label ~ x + g", {"family": "binomial", "link": "probit", "offset": 0.5}),
        ("size ~ x + g", {"family": "multinomial"}),
        ("y ~ x + z + firm", {"family": "poisson", "l1": 0.01}),
    ],
)
def test_a_streamed_fit_equals_the_fit_in_memory(streaming, data, path, formula, options):
    model, expected = jaxglm.fit(formula, path, **options), jaxglm.fit(formula, data, **options)
    assert_same_fit(model, expected)
    offset = {"offset": 0.5} if "offset" in options else {}
    assert_allclose(model.predict(path, **offset), expected.predict(data, **offset), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("bs", (5,), {"lower_bound": -1, "extrapolation": "clip"}),
        ("cr", (4,), {"constraints": "center", "upper_bound": 1, "extrapolation": "zero"}),
        ("cr", (), {"knots": [0, 1], "constraints": "center"}),
        ("cc", (), {"df": 4, "constraints": "center"}),
        ("poly", (4,), {}),
    ],
)
def test_states_learnt_in_pieces_are_formulaics(streaming, rng, name, arguments, options):
    transform, x, expected, state = formulaic.transforms.TRANSFORMS[name], rng.normal(size=N), {}, {}
    transform(x, *arguments, **options, _state=expected)
    transforms.learn_state(transform, state, x, *arguments, **options)
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert_allclose(state[key], [value[k] for k in sorted(value)] if isinstance(value, dict) else value, atol=1e-12)


def test_missing_rows_are_dropped_and_counted(streaming, data, path):
    data.loc[:599, "z"] = np.nan  # a whole batch
    data.loc[700:704, "g"], data.loc[704:706, "y"], data.loc[1000, "years"] = None, np.nan, np.nan
    data.loc[3, "g"] = data.loc[data.z.idxmin(), "g"] = "only in dropped rows"
    data.to_parquet(path)
    formula, models, messages = "y ~ scale(x) + log(z + 2) + g", [], []
    for source in (path, data):
        with pytest.warns(jaxglm.FitWarning, match="600 in 'z'") as caught:
            models.append(jaxglm.fit(formula, source, family="poisson", exposure="years"))
        messages.append([str(warning.message) for warning in caught])
    assert_same_fit(*models)
    assert messages[0] == messages[1]
    assert models[0].n_rows == (data.dropna().z > -2).sum()
    assert_allclose(models[0].predict(path), models[1].predict(data))


def test_separation_and_aliasing_are_found_in_a_stream(streaming, data, path):
    data.loc[[5, 2000], ["g", "y"]] = "rare", 0
    data.assign(twice=2 * data.z).to_parquet(path)
    with pytest.warns(jaxglm.FitWarning):
        model = jaxglm.fit("y ~ g + z + twice", path, family="poisson")
    assert (model.separated, model.aliased) == (["g[T.rare]"], ["twice"])
    expected = jaxglm.fit("y ~ g + z", data[data.g != "rare"], family="poisson")
    assert_allclose(model.std_errors[model.estimated], expected.std_errors, rtol=1e-6)


def test_a_stream_that_is_long_enough_to_be_sampled(streaming, monkeypatch, rng, tmp_path):
    monkeypatch.setattr(batches, "_MOST_BATCH_ROWS", 7000)
    n = 40_000
    frame = pd.DataFrame({"x": 2000 + rng.normal(size=n), "g": rng.choice(["a", "b"], n, p=[0.05, 0.95])})
    frame["y"] = frame.x - 2000 + rng.logistic(size=n) > 0
    frame.to_parquet(tmp_path / "long.parquet")
    model, expected = (jaxglm.fit("y ~ x + g", d, family="binomial") for d in (tmp_path / "long.parquet", frame))
    assert_same_fit(model, expected)


def test_a_folder_with_partitions_and_markers(either_way, data, tmp_path):
    data.to_parquet(tmp_path / "parts", partition_cols=["k", "g"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    for formula in ("y ~ x + g + k + size", "y ~ g + C(k)"):
        assert_same_fit(*(jaxglm.fit(formula, source, family="poisson") for source in (tmp_path / "parts", data)))


def test_files_may_differ_in_their_types_and_order_of_columns(either_way, tmp_path):
    parts = [
        {"y": [1, 3, 2], "x": pa.array([1, 2, 4], pa.int8()), "g": ["b", "b", "c"]},
        {"g": pa.array(["a", "c", "a"], pa.large_string()), "x": [0.5, 2.5, 3.0], "y": [4.5, 1.0, 7.0]},
        {"y": [1.0], "x": [1.0], "g": pa.nulls(1)},
        {"y": pa.array([], pa.float64()), "x": pa.array([], pa.float64()), "g": pa.array([], pa.string())},
    ]
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), tmp_path / f"{number}.parquet")
    clean = {"y": [1, 3, 2, 4.5, 1, 7], "x": [1, 2, 4, 0.5, 2.5, 3], "g": list("bbcaca")}
    with pytest.warns(jaxglm.FitWarning, match="Dropped 1 of 7"):
        model = jaxglm.fit("y ~ g + x", tmp_path, family="gaussian")
    assert_allclose(model.coef, smf.ols("y ~ x + g", pd.DataFrame(clean)).fit().params)


def test_declared_categories_keep_their_order(either_way, tmp_path):
    pl = pytest.importorskip("polars")
    y, words = [1.0, 2, 4, 3, 5, 9], ["m", "z", "a"] * 2
    polars = pl.DataFrame({"y": y, "enum": pl.Series(words, dtype=pl.Enum(["z", "m", "a"]))})
    polars.with_columns(plain=pl.Series(words, dtype=pl.Categorical)).write_parquet(tmp_path / "polars.parquet")
    pd.DataFrame({"y": y, "code": pd.Categorical([3, 1, 2] * 2)}).to_parquet(tmp_path / "pandas.parquet")
    for file, name, levels in [("polars", "enum", "ma"), ("polars", "plain", "mz"), ("pandas", "code", "23")]:
        model = jaxglm.fit(f"y ~ {name}", tmp_path / f"{file}.parquet", family="gaussian")
        assert list(model.terms[1:]) == [f"{name}[T.{level}]" for level in levels]


def test_read_table_gives_the_frame_back(data, path):
    pd.testing.assert_frame_equal(jaxglm.read_table(path), data)


def test_diagnostics_take_the_file_again(streaming, data, path):
    model = jaxglm.fit("y ~ x + g", path, family="poisson")
    assert_allclose(model.cooks_distance(path), model.cooks_distance(data), rtol=1e-8)
    assert_array_equal(model.predict(data[:3]), model.predict(path)[:3])


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def damage_a_page(file):
    content = bytearray(file.read_bytes())
    content[pq.read_metadata(file).row_group(1).column(0).dictionary_page_offset + 500] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, r"Cannot read .*1\.parquet"),
        (damage_a_page, r"Cannot read .*1\.parquet"),
        (lambda file: pd.read_parquet(file).drop(columns="x").to_parquet(file), r"1\.parquet has no column 'x'"),
        (lambda file: pd.read_parquet(file).astype({"x": str}).to_parquet(file), r"'x' has type .* in .*1\.parquet"),
        (lambda file: pd.read_parquet(file).assign(x=np.inf).to_parquet(file), r"inf at row 0 of .*1\.parquet"),
        (lambda file: (file.parent / "_delta_log").mkdir(), "Delta table"),
    ],
)
def test_a_bad_file_fails_the_fit_and_is_named(either_way, data, tmp_path, spoil, message):
    for number in range(3):
        data[number::3].to_parquet(tmp_path / f"{number}.parquet", row_group_size=400, write_page_checksum=True)
    spoil(tmp_path / "1.parquet")
    with pytest.raises(InputError, match=message):
        jaxglm.fit("y ~ x", tmp_path, family="poisson")


def test_a_file_that_changes_between_passes_is_refused(streaming, data, path):
    design = intake("y ~ x", path).design
    data[::-1].to_parquet(path)
    os.utime(path, ns=(0, 0))
    with pytest.raises(InputError, match=r"data\.parquet changed"):
        design.map(lambda block: block.to_array())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ text", r"'text' has 'unknown' at row 2000 of .*data\.parquet"),
        ("y ~ log(text)", "'text' holds .* numbers as text"),
        ("y ~ I(x - x.mean())", "depends on the other rows"),
        ("y ~ yeers", "Did you mean 'years'"),
        ("y ~ log(-x)", "Every row has a missing value"),
    ],
)
def test_a_stream_is_checked_as_a_frame_is(streaming, data, path, formula, message):
    data.assign(text=data.x.astype(str).where(data.index != 2000, "unknown")).to_parquet(path)
    with pytest.raises(InputError, match=message):
        jaxglm.fit(formula, path, family="poisson")


def test_an_empty_folder_or_a_missing_file(tmp_path):
    for source, message in [(tmp_path, "has no Parquet files"), (tmp_path / "no.parquet", "There is no file")]:
        with pytest.raises(InputError, match=message):
            jaxglm.fit("y ~ x", source, family="poisson")


@pytest.mark.parametrize(
    "values",
    [
        ["02139", "10001", "00501"],
        ["7", "10", "8"],
        ["a/b=c", "é %", "NA"],
        [0.5, 2.0, -1.0],
        [True, False, True],
        [3, 10, 2],
        pd.Categorical([10, 2, 3]),
        pd.Categorical(["07", "10", "08"]),
        pd.to_datetime(["2020-03-01", "2020-01-01", "2021-01-01"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_a_partition_keeps_its_type(either_way, tmp_path, writer, values):
    data = pd.DataFrame({"key": values}).iloc[[0, 1, 2] * 4].reset_index(drop=True).assign(y=np.arange(12.0) ** 2)
    if writer == "polars":
        data = pytest.importorskip("polars").from_pandas(data)
        data.write_parquet(tmp_path / "parts", partition_by="key")
    else:
        data.to_parquet(tmp_path / "parts", partition_cols=["key"])
    formula = "y ~ C(KEY)" if isinstance(values, pd.DatetimeIndex) else "y ~ KEY"
    assert_same_fit(*(jaxglm.fit(formula, source, family="gaussian") for source in (tmp_path / "parts", data)))


def test_a_partitions_declared_order_is_kept_where_the_writer_stores_it(either_way, tmp_path):
    pl, order = pytest.importorskip("polars"), ["low", "mid", "high"]
    data = pd.DataFrame({"y": [1.0, 2, 4, 3, 5, 9], "o": pd.Categorical(order * 2, order, ordered=True)})
    pl.from_pandas(data).cast({"o": pl.Enum(order)}).write_parquet(tmp_path / "polars", partition_by="o")
    for formula in ("y ~ o", "y ~ I(o >= 'mid')"):
        assert_same_fit(*(jaxglm.fit(formula, source, family="gaussian") for source in (tmp_path / "polars", data)))
    data.to_parquet(tmp_path / "pandas", partition_cols=["o"])
    with pytest.warns(jaxglm.FitWarning, match="does not store the order of the partition column 'o'"):
        assert jaxglm.fit("y ~ o", tmp_path / "pandas", family="gaussian").terms[1] == "o[T.low]"


def test_many_responses_are_streamed_beside_a_stored_index(streaming, rng, tmp_path):
    data = pd.DataFrame(rng.normal(size=(40, 5)), columns=["u", "A", "v", "b", "id"]).set_index("id")
    data.to_parquet(path := tmp_path / "data.parquet")
    expected = np.linalg.lstsq(np.c_[np.ones(40), data[["A", "b"]]], data[["u", "v"]])[0].T
    for terms in (".", "a + b"):
        assert_allclose(jaxglm.fit_many(f"u + v ~ {terms}", path, family="gaussian").coefs, expected)
    with pytest.raises(InputError, match="Unknown column 'v'"):
        jaxglm.fit_many("u + v ~ a + v", path, family="gaussian")
