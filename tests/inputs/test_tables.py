"""Data frames: names, missing values, levels, and codes that must give what dense dummies give."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm.design.table import Table
from jaxglm.errors import InputError
from jaxglm.inputs.formulas import products
from jaxglm.inputs.intake import intake

pl = pytest.importorskip("polars")

G, B = [0, 0, 0, 0, 1, 1, 1, 1], np.array([1, 0, 0, 0, 1, 1, 1, 0])
LIBRARIES = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, dict]


@pytest.fixture
def codes(monkeypatch):
    """Keep levels as codes even in a table that is small enough for dummies."""
    monkeypatch.setattr(products, "_SMALL_DESIGN", 0)


def table(n, levels=5, seed=0):
    rng = np.random.default_rng(seed)
    group, x = rng.integers(levels, size=n), rng.normal(size=n)
    frame = pd.DataFrame({"g": np.char.mod("g%04d", group), "h": rng.choice(list("uvw"), n), "x": x})
    eta = 0.5 * x + 0.3 * np.sin(group)
    frame = frame.assign(y=1 * (eta + rng.logistic(size=n) > 0), count=rng.poisson(np.exp(eta)))
    return frame.assign(w=rng.uniform(1, 2, n), firm=rng.integers(30, size=n))


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_known_by_name(library):
    train = {"a": [0, 1, 2, 3], "b": [1, 0, 4, 2]}
    y = [10, 1, 42, 23]
    for arguments in [(library(train), y), (library(train | {"y": y}), "y"), ("y ~ a + b", library(train | {"y": y}))]:
        model = jaxglm.fit(*arguments, family="gaussian")
        assert list(model.terms) == ["Intercept", "a", "b"]
        assert_allclose(model.predict(library({"b": [5], "unused": ["?"], "a": [1]})), [51])


@pytest.mark.parametrize("labels", [[False, True], [-1, 1], [1, 2], ["no", "yes"]])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_label_spellings(library, labels):
    model = jaxglm.fit("b ~ g", library({"g": G, "b": np.array(labels)[B].tolist()}), family="binomial")
    assert_allclose(model.coef, [-1.098612, 2.197225], rtol=1e-6)
    assert model.classify({"g": [0, 1]}).tolist() == labels


def test_declared_order_sets_the_baseline_and_the_positive_class():
    size, answer = np.array(["small", "large"])[G], np.array(["yes", "no"])[B]
    orders = {"size": ["unused", "small", "large"], "answer": ["yes", "no"]}
    columns = {"size": size, "answer": answer}
    for data in (
        pd.DataFrame({name: pd.Categorical(columns[name], order) for name, order in orders.items()}),
        pl.DataFrame(columns).cast({name: pl.Enum(order) for name, order in orders.items()}),
    ):
        model = jaxglm.fit("answer ~ size", data, family="binomial")
        assert list(model.terms) == ["Intercept", "size[T.large]"]
        assert_allclose(model.coef, [-1.098612, 2.197225], rtol=1e-6)


def test_exposure_by_name_is_remembered():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 19, 6, 54], "years at risk": [10, 190, 20, 180]})
    model = jaxglm.fit("y ~ .", data, family="poisson", exposure="years at risk")
    assert_allclose(model.coef, [-2.302585, 1.098612], rtol=1e-6)
    assert_allclose(model.predict(data), [1, 19, 6, 54])
    with pytest.raises(InputError, match="years at risk"):
        model.predict(data[["x"]])


@pytest.mark.parametrize("option", ["weights", "offset", "trials", "cluster"])
def test_row_options_by_name_lose_the_same_rows(option):
    data = table(300).assign(firm=lambda d: d.firm % 4 + 1.0)
    data.loc[3, "x"] = data.loc[7, "firm"] = np.nan
    clean = data.dropna()
    expected = jaxglm.fit(clean.x.to_numpy(), clean.y.to_numpy(), family="binomial", **{option: clean.firm.to_numpy()})
    for given in ("firm", data.firm, data.firm.to_numpy()):
        with pytest.warns(jaxglm.FitWarning, match="Dropped 2 of 300"):
            model = jaxglm.fit("y ~ x", data, family="binomial", **{option: given})
        assert_allclose([model.coef, model.std_errors], [expected.coef, expected.std_errors])


@pytest.mark.parametrize("library", [*LIBRARIES, lambda columns: pd.DataFrame(columns).convert_dtypes()])
def test_missing_values_drop_the_row_and_predict_as_nan(library):
    data = table(100).assign(flag=lambda d: d.w > 1.5)[["y", "x", "g", "firm", "flag", "w"]]
    columns = data.to_dict("list")
    for row, name in enumerate(columns):
        columns[name][row] = None
    formula = "y ~ g + x + firm + flag"
    with pytest.warns(jaxglm.FitWarning, match="Dropped 5 of 100 rows"):
        model = jaxglm.fit(formula, library(columns), family="binomial")
    expected = smf.logit(formula, data[5:]).fit(disp=False).predict(data).to_numpy(copy=True)
    expected[1:5] = np.nan
    assert_allclose(model.predict(library(columns)), expected, rtol=1e-7)
    assert_array_equal(pd.isna(model.classify(library(columns))), np.isnan(expected))
    assert "5 more dropped" in str(model)
    assert_array_equal(np.isnan(model.predict({"g": [None], "x": [1], "firm": [1], "flag": [True]})), [True])


def test_a_transform_without_a_value_drops_the_row():
    data = table(100)
    with pytest.warns(jaxglm.FitWarning, match=rf"{(data.x < 0).sum()} in 'log\(x\)'"):
        model = jaxglm.fit("w ~ log(x)", data, family="gaussian")
    assert_allclose(model.coef, smf.ols("w ~ np.log(x)", data[data.x > 0]).fit().params)


def test_an_unseen_level_is_named():
    model = jaxglm.fit("y ~ g", {"y": [1, 2, 3, 5], "g": list("aabb")}, family="gaussian")
    with pytest.raises(InputError, match="'g' has the level 'z' at row 2"):
        model.predict({"g": ["a", None, "z"]})


def test_a_factor_with_one_level_does_not_vanish_unannounced():
    with pytest.warns(jaxglm.FitWarning, match="'h' has one level, 'u'"):
        assert list(jaxglm.fit("y ~ x + h", table(50).assign(h="u"), family="binomial").terms) == ["Intercept", "x"]


def test_booleans_add_as_numbers():
    data = table(50).assign(heavy=lambda d: d.w > 1.5)
    design = intake("y ~ I((x > 0) + heavy) + I(heavy - (x > 0)) + I(-heavy)", data).design
    positive, heavy = 1 * (data.x > 0), 1 * data.heavy
    assert_array_equal(design.to_array(), np.c_[positive + heavy, heavy - positive, -heavy])


def test_the_callers_functions_and_constants():
    data, knot = table(50), 0.3

    def hinge(x, at):
        return np.maximum(x - at, 0)

    model = jaxglm.fit("w ~ hinge(x, knot)", data, family="gaussian")
    assert_allclose(model.coef, np.polyfit(hinge(data.x, knot), data.w, 1)[::-1])


def test_the_callers_frame_is_neither_changed_nor_kept():
    data = table(50)
    model = jaxglm.fit("y ~ scale(x) + w + g", data, family="binomial")
    pd.testing.assert_frame_equal(data, table(50))
    before = model.predict(data)
    data.loc[:, "x"] = 0.0
    assert_array_equal(model.predict(table(50)), before)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ frm", {}, "Did you mean 'firm'"),
        ("y ~ x +", {}, "Cannot read the formula"),
        ("x + w", {}, "needs one tilde"),
        ("y ~ x + x**2", {}, r"write I\(x \*\* 2\)"),
        ("y + w ~ x", {}, "must have one response"),
        ("y ~ 2:x", {}, "the constant 2 as a term"),
        ("y ~ 'x'", {}, "String literals"),
        ("y ~ log(2)", {}, "uses no column"),
        ("y ~ log(`frm`)", {}, "Did you mean 'firm'"),
        ("y ~ lg(x)", {}, "Unknown function 'lg'"),
        ("poly(x, 2) ~ w", {}, "has several columns"),
        ("y ~ C(h, Treatment('z'))", {}, "Unknown reference level of 'h'"),
        ("y ~ x + Intercept", {"Intercept": 1}, "which the model adds itself"),
        ("y ~ x", {"x": 1j}, "complex numbers"),
        ("y ~ x", {"x": [[1]] * 100}, "lists or records"),
        ("y ~ y + x", {}, "also a term"),
        ("y ~ x + offset(w)", {}, "offset= or exposure="),
        ("y ~ I(x - x.mean())", {}, "depends on the other rows"),
        ("y ~ I(x > x.quantile(0.95))", {}, "depends on the other rows"),
        ("y ~ np.maximum(x, x.quantile(0.02))", {}, "depends on the other rows"),
        ("y ~ . - frm", {}, "Did you mean 'firm'"),
        ("y ~ log(count)", {}, r"'log\(count\)' is -inf at row"),
        ("y ~ x", {"x": np.nan}, "Every row has a missing value"),
        ("y ~ x", {"x": lambda d: d.x.astype(str)}, "'x' holds 100 different numbers as text"),
        ("y ~ x", {"x": lambda d: d.x.astype(object).where(d.index != 7, "?")}, r"'x' has '\?' at row 7"),
        ("y ~ x", {"x": lambda d: "id" + d.index.astype(str)}, "an identifier"),
        ("y ~ x", {"x": pd.Timestamp("2020-01-01")}, "holds dates"),
        ("y ~ x", {"x": lambda d: (d.firm + 1).map("2020-01-{:02}".format)}, "different dates as text"),
        ("y ~ x", {"x": lambda d: (d.firm + 1).map("1/{}/20".format)}, "different dates as text"),
        ("y ~ x", {"x": lambda d: [f"{7 + i // 60}:{i % 60:02}" for i in d.index]}, "different times as text"),
        *(
            ("y ~ x", {"x": lambda d, form=form: d.firm.map(form.format)}, "a number written with")
            for form in ("{} months", "${}.5K", "R$ {}", "<{}", "{}.5*", "{} 000 kr")
        ),
    ],
)
def test_refusals(formula, change, message):
    with pytest.raises(InputError, match=message):
        jaxglm.fit(formula, table(100).assign(**change), family="binomial")


def test_a_response_that_is_also_a_column_of_the_table_is_refused():
    data = table(50)[["x", "w"]]
    with pytest.raises(InputError, match="'w' is also a column of X"):
        jaxglm.fit(data, data.w, family="gaussian")
    assert list(jaxglm.fit(data, data.w**2, family="gaussian").terms) == ["Intercept", "x", "w"]


@pytest.mark.parametrize(
    ("term", "fitted", "new"),
    [("I(k == '2')", ["1", "2"], 2), ("I(k > '2020-06-01')", pd.to_datetime(["2020-01-01", "2021-01-01"]), "1/1/2021")],
)
def test_a_comparison_refuses_new_rows_of_another_type(term, fitted, new):
    data = pd.DataFrame({"k": [*fitted, *fitted], "y": [0, 4, 2, 6]})
    model = jaxglm.fit(f"y ~ {term}", data, family="gaussian")
    assert_allclose(model.predict(data), [1, 5, 1, 5])
    with pytest.raises(InputError, match=r"'k' was (not )?text in the fitted data"):
        model.predict({"k": new})


@pytest.mark.parametrize("terms", [".", "`0` + `1` + `2`", ". - `1` + I(`1`)"])
def test_a_column_named_1_is_not_taken_for_the_intercept(terms, rng, tmp_path):
    X = rng.normal(size=(20, 3))
    data = pd.DataFrame(X).assign(y=4 + X @ [1, 2, 3])
    jaxglm.fit(f"y ~ {terms}", data, family="gaussian").save(tmp_path / "model.json")
    assert_allclose(np.sort(jaxglm.load(tmp_path / "model.json").coef), [1, 2, 3, 4])


def test_quoted_names_that_start_alike():
    data = {"net pay 2020": [3, 5, 9], "net pay": [2, 3, 6], "y": [3, 5, 7]}
    model = jaxglm.fit("y ~ I(`net pay 2020` - `net pay`)", data, family="gaussian")
    assert model.terms[1] == "I(`net pay 2020` - `net pay`)"
    assert_allclose(model.coef, [1, 2])


def test_a_series_in_another_order_is_refused():
    data = table(20)
    with pytest.raises(InputError, match="index of y differs"):
        jaxglm.fit(data[["x"]], data.w.sort_values(), family="gaussian")


@pytest.mark.parametrize("n", [300, 9000])  # rows share cells in the larger
def test_codes_multiply_as_dummies_do(codes, rng, n):
    design = intake("y ~ g * h + x + g:w + h:x", table(n)).design
    assert isinstance(design, Table)
    rows, columns = np.flatnonzero(rng.random(n) < 0.7), rng.permutation(design.shape[1])[:15]
    whole = design.to_array()
    for part, X in [(design, whole), (design.take_rows(rows).take_columns(columns), whole[rows][:, columns])]:
        block, h, w = part.block(slice(None)), rng.normal(size=(len(X), 2)), rng.normal(size=(X.shape[1], 2))
        assert_allclose(block.dot(w), X @ w, atol=1e-10)
        assert_allclose(block.transpose_dot(h), X.T @ h, atol=1e-10)
        assert_allclose(block.squares(np.arange(len(X)) * 1.0), np.arange(len(X)) @ X**2)
        assert_array_equal(block.matrix.toarray(), X)
        assert_allclose(block.gram(h[:, 0]), X.T * h[:, 0] @ X, atol=1e-10)


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"family": "binomial", "link": "probit"}),
        ("count", {"family": "poisson", "covariance": "HC3"}),
        ("count", {"family": "gaussian", "cluster": np.arange(5000) % 40, "weights": np.arange(5000) % 3}),
        ("count", {"family": "poisson", "l2": 0.01}),
        ("y", {"family": "binomial", "l1": 0.002}),
        ("I(firm % 3)", {"family": "multinomial"}),
    ],
)
def test_codes_fit_as_dummies_do(codes, response, options):
    data = table(5000).assign(w=lambda d: d.w + 2020)
    terms = " ~ g * h + x + w + g:x"
    model = jaxglm.fit(response + terms, data, **options)
    y, X = formulaic.model_matrix(response + terms, data, ensure_full_rank=not model.penalised)
    expected = jaxglm.fit(X.to_numpy(float)[:, 1:], y.to_numpy()[:, 0], **options)
    assert_allclose(model.predict(data), expected.predict(X.to_numpy(float)[:, 1:]), rtol=1e-6)
    if "l1" not in options:  # a lasso may share a level's effect between terms in many ways
        assert_allclose(model.coef, expected.coef, rtol=1e-6, atol=1e-8)
    if expected.std_errors is not None:
        assert_allclose(model.std_errors, expected.std_errors, rtol=1e-6)


def test_a_wide_factor_matches_statsmodels():
    data = table(8000, levels=270)
    model = jaxglm.fit("count ~ g + h + x", data, family="poisson")
    expected = smf.glm("count ~ g + h + x", data, family=sm.families.Poisson()).fit(method="newton")
    assert_allclose(model.coef, expected.params, atol=1e-7)
    assert_allclose(model.std_errors, expected.bse, rtol=1e-6)


def test_a_wide_factor_is_never_made_dense():
    data = table(100_000, levels=1000)
    tracemalloc.start()
    jaxglm.fit("y ~ g + x", data, family="binomial").predict(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * 100_000 * 1000 * 8


def test_nested_factors_and_empty_cells_are_aliased(codes):
    data = table(600).query("not (g == 'g0003' and h == 'v')")
    data = data.assign(region=np.where(data.g > "g0002", "south", "north"))
    with pytest.warns(jaxglm.FitWarning, match="Aliased"):
        model = jaxglm.fit("count ~ g * h + region", data, family="poisson")
    assert model.aliased == ["region[T.south]", "g[T.g0003]:h[T.v]"]
    assert_allclose(model.predict(data), data.groupby(["g", "h"])["count"].transform("mean"))


FAMILIES = {
    "logit": ("y", "binomial", sm.families.Binomial()),
    "probit": ("y", "binomial", sm.families.Binomial(sm.families.links.Probit())),
    "cloglog": ("y", "binomial", sm.families.Binomial(sm.families.links.CLogLog())),
    "log": ("count", "poisson", sm.families.Poisson()),
}


@pytest.mark.parametrize("link", FAMILIES)
@pytest.mark.parametrize("rare", ["z", "a"])  # the second sorts first, and so is the baseline
def test_a_rare_level_separates_and_the_other_terms_keep_their_values(codes, link, rare):
    response, family, peer = FAMILIES[link]
    data = table(600)
    data.loc[:2, ["g", response]] = rare, 0
    data.loc[[2, 3], "h"], data.loc[3, response] = "x", 0  # a second one, which shares a row with the first
    with pytest.warns(jaxglm.FitWarning, match=r"Partial separation: .*'h\[T\.x\]'"):
        model = jaxglm.fit(f"{response} ~ g + h + x", data, family=family, link=link)
    expected = smf.glm(f"{response} ~ g + h + x", data[4:], family=peer).fit(tol=1e-13)
    finite = model.terms[model.estimated]
    assert list(finite) == (list(expected.params.index) if rare == "z" else ["h[T.v]", "h[T.w]", "x"])
    assert_allclose(model.coef[model.estimated], expected.params[finite], atol=1e-6)
    assert_allclose(model.std_errors[model.estimated], expected.bse[finite], rtol=1e-5)
    assert_allclose(model.predict(data), np.r_[0, 0, 0, 0, expected.fittedvalues], atol=1e-6)


def test_many_rare_levels_separate_in_both_directions():
    data = table(1500, levels=400)
    data.loc[:1, ["g", "y"]] = [["a", 0], ["a", 1]]
    share = data.groupby("g").y.mean()
    with pytest.warns(jaxglm.FitWarning, match="Partial separation"):
        model = jaxglm.fit("y ~ g + x", data, family="binomial")
    assert_array_equal(model.coef[:-1] == np.inf, share == 1)
    assert_array_equal(model.coef[:-1] == -np.inf, share == 0)
    expected = smf.logit("y ~ g + x", data[data.g.map(share) % 1 != 0]).fit(disp=False)
    assert_allclose(model.coef[model.estimated], expected.params, atol=1e-7)
    assert_allclose(model.std_errors[model.estimated], expected.bse, rtol=1e-6)


def test_whole_numbers_beyond_64_bits_are_refused():
    with pytest.raises(jaxglm.InputError, match="'x' has whole numbers beyond 64 bits"):
        jaxglm.fit("y ~ x", pd.DataFrame({"x": [2**70, 2**71, 2**72], "y": [1, 2, 5]}), family="gaussian")


UNIT = 2.0  # a constant of the caller's, which a column named "unit" must not replace


@pytest.mark.parametrize(
    ("formula", "plain"),
    [
        ("count ~ g + log(w) + I(`x` * UNIT)", "count ~ g + log(w) + I(x * 2)"),
        ("Count ~ . - Firm - h", "count ~ g + x + w + id"),
        ("log(w) ~ C(id)", "log(w) ~ C(id)"),
    ],
)
def test_a_header_in_another_letter_case(formula, plain):
    data = table(60).assign(id=lambda d: d.firm % 3)
    shouted = data.rename(columns=str.upper).assign(**{"unit": 7.0} if "UNIT" in formula else {})
    model = jaxglm.fit(formula, shouted, family="gaussian", offset="y")
    expected = jaxglm.fit(plain, data, family="gaussian", offset="y")
    assert_allclose(model.coef, expected.coef)
    assert_allclose(model.predict(data.rename(columns=str.title)), expected.predict(data))


def test_letter_case_never_makes_one_column_stand_for_two():
    data = {"y": [1, 2, 4, 9], "t": [0, 1, 2, 3], "T": [5, 1, 1, 2]}
    with pytest.raises(InputError, match="Unknown column 'T'"):
        jaxglm.fit("y ~ t + T", data, family="gaussian").predict({"t": [1]})
    with pytest.raises(InputError, match="Unknown column 'Ab'"):
        jaxglm.fit("y ~ Ab", {"y": data["y"], "ab": data["t"], "AB": data["T"]}, family="gaussian")


def test_an_ordered_column_is_compared_in_its_declared_order():
    order, words = ["low", "mid", "high"], ["high", "low", "mid", "low", "high", "mid"]
    y = [7, 1, 5, 3, 9, 7]
    for data in (
        pd.DataFrame({"y": y, "o": pd.Categorical(words, order, ordered=True)}),
        pl.DataFrame({"y": y, "o": pl.Series(words, dtype=pl.Enum(order))}),
    ):
        model = jaxglm.fit("y ~ I(o > 'low')", data, family="gaussian")
        assert_allclose(model.coef, [2, 5])
        assert_allclose(model.predict({"o": ["high", "low"]}), [7, 2])  # as text, "high" would come first
        assert_allclose(model.predict(pd.DataFrame({"o": pd.Categorical(["high"], ordered=True)})), [7])
        with pytest.raises(InputError, match="'top'"):
            model.predict({"o": ["top"]})


@pytest.mark.parametrize("index", [lambda d: d.sample(frac=1, random_state=0), lambda d: d.set_index(["firm", "h"])])
def test_a_stored_index_is_no_term(index, tmp_path):
    data = index(table(40)[["w", "x", "firm", "h"]])
    expected = jaxglm.fit("w ~ .", data, family="gaussian")
    data.to_parquet(path := tmp_path / "data.parquet")
    for source in (path, pa.table(data), pa.RecordBatch.from_pandas(data), jaxglm.read_table(path)):
        assert_allclose(jaxglm.fit("w ~ .", source, family="gaussian").coef, expected.coef)
        assert_allclose(jaxglm.fit(source, "w", family="gaussian").coef, expected.coef)
    assert intake("w ~ firm", path).terms == ("Intercept", "firm")


def test_several_clusterings_become_codes():
    data = table(50)
    data.loc[3, "h"] = None
    kept = data.dropna()
    expected = np.c_[pd.factorize(kept.firm, sort=True)[0], pd.factorize(kept.h, sort=True)[0]]
    for given in (["firm", "h"], data[["firm", "h"]], ("firm", data.h), data[["firm", "h"]].to_numpy()):
        with pytest.warns(jaxglm.FitWarning, match="Dropped 1 of 50"):
            assert_array_equal(intake("y ~ x", data, cluster=given).columns["cluster"], expected)
    for given in ([kept.firm, kept.h], pl.from_pandas(kept[["firm", "h"]]), list(zip(kept.firm, kept.h, strict=True))):
        assert_array_equal(intake(kept.x.to_numpy(), kept.y, cluster=given).columns["cluster"], expected)
    problem = intake("y ~ .", kept, cluster=["firm", "h"])
    assert problem.sources == {"cluster": ("firm", "h")} and {"firm", "h"}.isdisjoint(problem.encoder.columns)
    assert intake("y ~ x", kept, cluster=["h"]).sources == {"cluster": "h"}
    assert_array_equal(intake("y ~ x", kept[:4], cluster=list("abab")).columns["cluster"], list("abab"))
    with pytest.raises(InputError, match="Did you mean 'firm'"):
        intake("y ~ x", kept, cluster=["frm", "h"])


def test_new_rows_may_come_as_an_array_a_record_or_one_row_of_a_frame():
    data = pd.DataFrame({"a": [0, 1, 2, 3], "b": [1, 0, 4, 2]})
    model = jaxglm.fit(data, [10, 1, 42, 23], family="gaussian")
    row = pd.DataFrame({"a": [1], "b": [5]})
    for new in ([1, 5], row.to_numpy(), row.iloc[0], row.to_dict("records"), row.to_records(index=False)):
        assert_allclose(model.predict(new), [51])
    with pytest.raises(InputError, match=r"shape \(1, 3\), but the model was fitted on 2 columns"):
        model.predict([[1, 5, 0]])


def test_levels_that_one_reader_took_for_numbers_and_another_for_text():
    by_number = jaxglm.fit("y ~ C(k)", {"y": [1, 3, 6, 8], "k": [7, 7, 12, 12]}, family="gaussian")
    assert_allclose(by_number.predict({"k": ["12", "007"]}), [7, 2])
    by_text = jaxglm.fit("y ~ C(k)", {"y": [1, 3, 6, 8, 9], "k": ["07", "07", "1.0", "1.0", "01"]}, family="gaussian")
    assert_allclose(by_text.predict({"k": [7]}), [2])
    with pytest.raises(InputError, match="has the level 1 at row 0"):  # two levels spell it
        by_text.predict({"k": [1]})


def test_a_raw_string_in_a_formula_keeps_its_brackets():
    data = {"y": [1, 3, 6, 8], "g": ["a1", "a2", "b", "c"]}
    assert_allclose(jaxglm.fit(r"y ~ g.str.fullmatch(r'a[0-9]')", data, family="gaussian").coef, [7, -5])
