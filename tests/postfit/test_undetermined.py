"""A number that the data do not determine is NaN, with the cause."""

import re
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris

import jaxglm
from jaxglm import FitWarning

CELLS = {"a": list("ppppqq"), "b": list("uuvvuu"), "y": [11, 12, 15, 16, 13, 14]}
NEW_CELLS = {"a": list("pqq"), "b": list("vuv")}


def sandwich_errors(X, residuals, groups):
    """Of least squares, clustered."""
    scores = pd.DataFrame(X * residuals[:, None]).groupby(np.asarray(groups)).sum().to_numpy()
    (n, p), count = X.shape, len(scores)
    influence = scores @ np.linalg.inv(X.T @ X)
    return np.sqrt((influence**2).sum(axis=0) * count / (count - 1) * (n - 1) / (n - p))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {"covariance": "HC0"}),
        ("poisson", {"covariance": "HC3"}),
        ("gaussian", {"cluster": np.arange(21) % 7}),
        ("multinomial", {"covariance": "HC1"}),
    ],
)
def test_a_sandwich_keeps_its_digits_on_nearly_collinear_columns(family, options):
    i = np.arange(21.0)
    y = i**2 % 7 if family != "multinomial" else i % 3
    far, near = (jaxglm.fit(t[:, None] ** [1, 2, 3, 4], y, family=family, **options) for t in (2000 + i, i - 10))
    assert_allclose(far.std_errors[4], near.std_errors[4], rtol=1e-5)
    assert_allclose(far.wald_test(["x2", "x3"]).statistic, near.wald_test(["x2", "x3"]).statistic, rtol=1e-3)
    if options == {"covariance": "HC0"}:
        assert_allclose(far.std_errors[4], 0.000257780, rtol=2e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_factor_clustered_by_itself_has_no_errors(family):
    data = {"g": list("aaabbbcccddd"), "y": [1, 5, 3, 2, 7, 1, 4, 0, 6, 3, 8, 2]}
    with pytest.warns(FitWarning, match="No standard error for 'Intercept', 'g.T.b.'.*single cluster"):
        model = jaxglm.fit("y ~ g", data, family=family, cluster="g")
    assert np.isnan([model.std_errors, model.p_values, *model.covariance]).all()
    assert_allclose(model.predict({"g": ["a"]}), 3)
    for result in [
        lambda: model.wald_test("g").p_value,
        lambda: model.term_tests().p_value,
        lambda: model.contrast({"g[T.b]": 1, "g[T.c]": -1}).std_error,
        lambda: model.mean_intervals(data),
        lambda: model.prediction_intervals(data),
        lambda: model.marginal_effects(data).std_error,
        lambda: model.average_predictions(data).lower,
    ]:
        with pytest.warns(FitWarning, match="single cluster"):
            assert np.isnan(result()).all()


@pytest.mark.parametrize("options", [{"l2": 1e-4}, {"l2": 0.01}, {"firth": True}], ids=str)
def test_shrinkage_does_not_give_errors_to_a_factor_clustered_by_itself(rng, options):
    data = {"g": np.arange(120) % 8, "x": rng.normal(size=120), "y": rng.poisson(3, 120), "h": np.arange(120) % 15}
    with pytest.warns(FitWarning, match="single cluster"):
        model = jaxglm.fit("y ~ x + C(g)", data, family="poisson", cluster="g", **options)
    assert np.isnan(model.std_errors[2:]).all()
    with pytest.warns(FitWarning, match="single cluster"):
        plain = jaxglm.fit("y ~ x + C(g)", data, family="poisson", cluster="g")
    assert_allclose(model.std_errors[1], plain.std_errors[1], rtol=0.02)
    assert np.isfinite(jaxglm.fit("y ~ x + C(g)", data, family="poisson", cluster="h", **options).std_errors).all()


@pytest.mark.parametrize("l2", [1e-7, 1e-5, 1e-3])
def test_a_softmax_under_a_ridge_has_the_errors_of_its_centred_coefficients(rng, l2):
    data = {"g": np.arange(120) % 4, "x": rng.normal(size=120), "y": rng.integers(0, 3, 120)}
    with pytest.warns(FitWarning, match="single cluster"):
        model = jaxglm.fit("y ~ x + C(g)", data, family="multinomial", cluster="g", l2=l2)
    assert np.isnan(model.std_errors[2:]).all() and np.isfinite(model.std_errors[1]).all()
    plain, ridge = (jaxglm.fit("y ~ x", data, family="multinomial", covariance="HC0", l2=size) for size in (0, l2))
    centring = np.kron(np.eye(2), np.eye(3) - 1 / 3)
    expected = centring @ np.nan_to_num(plain.covariance) @ centring
    assert_allclose(ridge.std_errors.ravel(), expected.diagonal() ** 0.5, rtol=0.01)


def test_a_slope_within_clusters_keeps_its_error_beside_their_effects(rng):
    g, x = np.arange(120) % 8, rng.normal(size=120)
    data = {"g": g, "x": x, "y": x + g + rng.normal(size=120)}
    with pytest.warns(FitWarning, match="No standard error"):
        model = jaxglm.fit("y ~ x + C(g)", data, family="gaussian", cluster="g")
    X = np.column_stack([x, np.eye(8)[g]])
    expected = sandwich_errors(X, data["y"] - model.predict(data), g)[0]
    assert_allclose(model.std_errors, [np.nan, expected] + [np.nan] * 7)
    assert_allclose(model.wald_test("x").p_value, model.p_values[1])


def test_a_wald_test_needs_more_clusters_than_restrictions(rng):
    X, y, groups = rng.normal(size=(60, 5)), rng.normal(size=60), np.arange(60) % 4
    model = jaxglm.fit(X, y, family="gaussian", cluster=groups)
    assert_allclose(model.std_errors, sandwich_errors(np.c_[np.ones(60), X], y - model.predict(X), groups))
    statistic = model.coef[1:4] @ np.linalg.solve(model.covariance[1:4, 1:4], model.coef[1:4]) / 3
    assert_allclose(model.wald_test(["x0", "x1", "x2"]), [statistic, 3, 3, stats.f.sf(statistic, 3, 3)])
    with pytest.warns(FitWarning, match="4 clusters support at most 3"):
        assert np.isnan(model.wald_test(np.eye(6)[1:5]).p_value)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
@pytest.mark.parametrize("kind", ["HC0", "HC2", "HC3"])
def test_a_row_of_leverage_one_leaves_its_term_without_an_error(family, kind):
    data = pd.DataFrame({"g": list("aaaabbbbc"), "y": [1, 2, 4, 3, 5, 9, 6, 7, 20]})
    with pytest.warns(FitWarning, match=r"No standard error for 'g\[T.c\]'. .*leverage 1"):
        model = jaxglm.fit("y ~ g", data, family=family, covariance=kind)
    without = jaxglm.fit("y ~ g", data[:-1], family=family, covariance=kind)
    assert_allclose(model.std_errors, [*without.std_errors, np.nan], rtol=1e-6)
    with pytest.warns(FitWarning, match="1 of 9 rows have no interval"):
        assert np.isnan(model.mean_intervals(data)[:, 0]).tolist() == [False] * 8 + [True]


def test_equal_responses_in_a_level_only_cost_that_level_its_own_error():
    data = {"g": list("aaaabb"), "y": [1, 2, 4, 5, 7, 7]}
    assert_allclose(jaxglm.fit("y ~ g", data, family="gaussian", covariance="HC0").std_errors, 10**0.5 / 4)
    with pytest.warns(FitWarning, match="fitted exactly"):
        means = jaxglm.fit("y ~ 0 + g", data, family="gaussian", covariance="HC0")
    assert_allclose(means.std_errors, [10**0.5 / 4, np.nan])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_few_clusters_give_t_in_every_family(family, tmp_path):
    data = {"x": np.repeat([0, 1], 8), "g": np.repeat(list("abcd"), 4)}
    data["y"] = [1, 2, 3, 2, 3, 4, 2, 3, 4, 5, 3, 4, 6, 4, 5, 5]
    jaxglm.fit("y ~ x", data, family=family, cluster="g").save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    t, error = model.test_statistics[1], model.std_errors[1]
    assert_allclose([model.p_values[1], model.wald_test("x").p_value], 2 * stats.t.sf(t, 3))
    assert_allclose(model.confidence_intervals()[1], stats.t.interval(0.95, 3, model.coef[1], error))
    assert "clustered by g (4 clusters)" in str(model)
    if family == "gaussian":
        assert_allclose([model.p_values[1], model.marginal_effects(data).p_value["x"]], 0.0441689, rtol=1e-5)


@pytest.mark.parametrize("formula", ["y ~ 0 + a:b", "y ~ a * b", "y ~ C(a, Sum) * C(b, Treatment('v'))"])
def test_a_row_that_cannot_be_estimated_is_nan(formula, tmp_path):
    with pytest.warns(FitWarning, match="Aliased"):
        jaxglm.fit(formula, CELLS, family="poisson").save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    assert_allclose(model.predict(CELLS), [11.5, 11.5, 15.5, 15.5, 13.5, 13.5])
    for method in (model.predict, model.linear_predictor, model.mean_intervals, model.prediction_intervals):
        with pytest.warns(FitWarning, match="1 of 3 rows cannot be estimated"):
            assert np.isnan(method(NEW_CELLS)).reshape(3, -1).all(axis=1).tolist() == [False, False, True]
    with pytest.warns(FitWarning, match="cannot be estimated"):
        assert model.marginal_effects(CELLS)[["effect", "std_error"]].isna().all(axis=None)
    with pytest.warns(FitWarning, match="cannot be estimated"):
        found = model.average_predictions(CELLS, at={"a": "q"}, by="b")
    assert_allclose(found[["estimate", "std_error"]], [[13.5, (13.5 / 2) ** 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize(("unit", "origin", "dtype"), [(1, 0, float), (1e-9, 0, float), (1, 1e9, float), (1, 0, "f4")])
def test_rows_that_break_a_relation_between_columns_are_nan(unit, origin, dtype, rng):
    free, y = rng.normal(size=(80, 3)), rng.integers(0, 3, 80)

    def columns(free, error=0):
        return (origin + unit * np.column_stack([free, free[:, 0] - 0.3 * free[:, 1] + error])).astype(dtype)

    with pytest.warns(FitWarning, match="Aliased: 'x3'. Each is a combination of .*'x0', 'x1', so"):
        model = jaxglm.fit(columns(free), y, family="multinomial")
    plain, new = jaxglm.fit(free, y, family="multinomial"), 20 * rng.normal(size=(50, 3))
    assert_allclose(model.predict(columns(new)), plain.predict(new), atol=1e-4)
    with pytest.warns(FitWarning, match="1 of 2 rows"):
        assert model.classify(columns(new[:2], np.array([0, 0.01]))).tolist()[1:] != plain.classify(new[1:2]).tolist()
    with pytest.warns(FitWarning, match="'x0', 'x1', 'x3' cannot be estimated"):
        effects = model.marginal_effects(columns(free)).effect
    assert_allclose(unit * effects["x2"], plain.marginal_effects(free).effect["x2"], rtol=1e-4)
    with pytest.raises(jaxglm.InputError, match="NaN at row 0"):
        model.predict([[np.nan, 0, 0, 0]])


def test_a_row_between_opposite_separations_is_nan():
    data = {"g": list("aaaabbaa"), "h": list("uuuuuuvv"), "y": [0, 1, 0, 1, 1, 1, 0, 0]}
    with pytest.warns(FitWarning, match="separation"):
        model = jaxglm.fit("y ~ g + h", data, family="binomial")
    with pytest.warns(FitWarning, match="1 of 4 rows cannot be estimated"):
        assert_array_equal(model.predict({"g": list("abab"), "h": list("uuvv")}), [0.5, 1, 0, np.nan])


@pytest.mark.parametrize("absorbed", ["distance", "region", "ns(distance, df=2)"])
def test_a_term_that_a_factor_absorbs_is_aliased_wherever_it_stands(absorbed, rng):
    pair = np.arange(90) % 6
    data = {"pair": [f"p{i}" for i in pair], "distance": 1000 + pair**2.0, "region": np.where(pair > 2, "s", "n")}
    data |= {"x": rng.normal(size=90), "y": rng.poisson(3, 90) * (pair != 4)}
    with pytest.warns(FitWarning, match="separation"):
        plain = jaxglm.fit("y ~ x + pair", data, family="poisson", covariance="HC1")
    for formula in (f"y ~ {absorbed} + x + pair", f"y ~ x + pair + {absorbed}"):
        with pytest.warns(FitWarning) as caught:
            model = jaxglm.fit(formula, data, family="poisson", covariance="HC1")
        assert "'pair'" in str(caught[0].message)
        assert set(model.aliased) == set(model.terms) - set(plain.terms)
        assert_allclose(model.to_frame().loc[plain.terms], plain.to_frame(), rtol=1e-6)
        assert model.to_frame().loc[model.aliased].std_error.isna().all()
        assert_allclose(model.predict(data), plain.predict(data))
    with pytest.warns(FitWarning, match="cannot be estimated"):
        assert np.isnan(model.marginal_effects(data).effect).tolist().count(False) == 1


def test_models_that_are_not_nested_are_refused(rng):
    data = pd.DataFrame({"g": rng.choice(list("ab"), 60), "h": rng.choice(list("uvwz"), 60), "x": 1 + rng.random(60)})
    data = data.assign(z=rng.normal(size=60), coarse=data.h > "u", y=rng.normal(size=60) + 3 * (data.h > "v"))

    def test(small, large, *data):
        models = (jaxglm.fit(f"y ~ {terms}", table, family="gaussian") for terms in (small, large))
        return jaxglm.likelihood_ratio_test(*models, *data)

    table = data
    apart = [("g", "h"), ("log(x)", "x + h"), ("x:z", "x + z + h"), ("bs(x, df=4)", "bs(x, df=5) + h")]
    apart += [("x", "x:z + h"), ("g", "g:x + z"), ("I(x**2)", "x + g"), ("x", "I(x + z) + h"), ("x", "0 + x + z + x:z")]
    for small, large in [*apart, ("poly(x, 2)", "ns(x, df=4)")]:
        for given in ([], [data]):
            with pytest.raises(jaxglm.InputError, match="not nested"):
                test(small, large, *given)
    nested = [("x", "ns(x, df=3)"), ("x + I(x**2)", "poly(x, 3)"), ("I(x + z)", "x + z"), ("g", "g:h")]
    nested += [
        ("log(x)", "poly(np.log(x), 2)"),
        ("ns(x, df=2)", "g / ns(x, df=2)"),
        ("poly(x, degree=3)", "bs(x, df=5)"),
    ]
    for small, large in [
        *nested,
        ("x", "0 + g + scale(x)"),
        ("C(coarse)", "coarse + x"),
        ("x * z", "x + z + I(x * z) + g"),
    ]:
        assert test(small, large) == test(small, large, data)
    with pytest.raises(jaxglm.InputError, match=r"lacks 'coarse'.*pass the data"):
        test("coarse", "h")
    assert test("coarse", "h", data).df == 2

    X, y = data[["x", "z"]].assign(u=data.h > "v").to_numpy(float), data.y.to_numpy()
    narrow, summed, wide = X[:, :1], X[:, 1:2] + X[:, 2:], X[:, 1:]
    first, second, large = (jaxglm.fit(columns, y, family="gaussian") for columns in (narrow, summed, wide))
    with pytest.raises(jaxglm.InputError, match="not nested"):
        jaxglm.likelihood_ratio_test(first, large)
    assert_allclose(
        jaxglm.likelihood_ratio_test(large, second, (wide, summed), y), large.wald_test({"x0": 1, "x1": -1})
    )


def test_many_clusters_and_levels_take_memory_in_proportion_to_the_rows(rng):
    n = 60_000
    level, x, cluster = rng.integers(0, 400, n), rng.normal(size=n), np.arange(n) // 2
    data = {"level": level, "x": x, "cluster": cluster, "y": x + rng.normal(size=n)}
    tracemalloc.start()
    model = jaxglm.fit("y ~ x + C(level)", data, family="gaussian", cluster="cluster")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * 8 * 400 * n / 2
    within = x - pd.Series(x).groupby(level).transform("mean").to_numpy()
    expected = sandwich_errors(within[:, None], data["y"] - model.predict(data), cluster) * ((n - 1) / (n - 401)) ** 0.5
    assert_allclose(model.std_errors[1], expected)


@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_tables_show_an_aliased_coefficient_as_nan(family, rng):
    x, y = rng.normal(size=90), np.arange(90) % 3
    X = np.column_stack([x, 2 * x])
    with pytest.warns(FitWarning, match="Aliased: 'x1'"):
        model, draws = jaxglm.fit(X, y, family=family), jaxglm.bootstrap(X, y, family=family, draws=3)
        many = jaxglm.fit_many(X, y[:, None], family=family)
    for coef in (model.to_frame().coef, draws.to_frame().coef, many.to_frame().iloc[0]):
        assert coef.isna().tolist() == ["x1" in np.atleast_1d(label) for label in coef.index]
    assert re.search(r"x1 +nan +aliased", str(model))
    assert_allclose(model.coef[0] + X @ model.coef[1:], model.linear_predictor(X))


@pytest.mark.parametrize("way", ["level", "nested", "crossed", "row"])
def test_sandwiches_beside_a_wide_factor(way, rng):
    n, level = 3000, np.append(np.arange(2999) % 300, 300)  # the last row is alone in its level
    groups = {"level": level, "nested": level % 20, "crossed": rng.integers(0, 20, n), "row": np.arange(n)}[way]
    data = {"level": level, "x": rng.normal(size=n), "y": rng.normal(size=n)}
    for rows in (slice(None), slice(-1)):
        part = {name: values[rows] for name, values in data.items()}
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            model = jaxglm.fit("y ~ x + C(level)", part, family="gaussian", cluster=groups[rows])
        X = np.column_stack([np.ones(n), data["x"], np.eye(301)[level, 1:]])[rows, : len(model.coef)]
        expected = sandwich_errors(X, part["y"] - model.predict(part), groups[rows])
        unseen = np.arange(len(expected)) != 1 if way in ("level", "nested") else np.arange(len(expected)) == 301
        assert_allclose(model.std_errors, np.where(unseen, np.nan, expected), rtol=1e-7)


def test_what_rests_on_a_bound_has_no_error(rng):
    X = rng.normal(size=(60, 2))
    model = jaxglm.fit(X, rng.poisson(np.exp(X @ [-1, 1])), family="poisson", bounds=(0, None))
    with pytest.warns(FitWarning, match="lies on a bound"):
        effects, contrast = model.marginal_effects(X), model.contrast("x0")
    assert_array_equal(np.isnan([*effects.std_error, contrast.std_error]), [True, False, True])


def test_a_separated_number_has_an_effect_unless_it_moves_rows_to_infinity():
    iris = load_iris(as_frame=True).frame.set_axis([*"abcd", "y"], axis=1)
    X, rest = iris[[*"abcd"]].to_numpy(), iris[50:]
    with pytest.warns(FitWarning, match="separation"):
        models = jaxglm.fit("y ~ .", iris, family="multinomial"), jaxglm.fit(X, iris.y, family="multinomial")
        dummy = jaxglm.fit([0, 0, 1, 1], [2, 4, 0, 0], family="poisson")
    expected = 2 / 3 * jaxglm.fit("y ~ .", rest, family="binomial").marginal_effects(rest)[["effect", "std_error"]]
    for model, data in zip(models, (iris, X), strict=True):
        assert_allclose(model.marginal_effects(data)[["effect", "std_error"]][2::3], expected, rtol=1e-5)
    with pytest.warns(FitWarning, match="cannot be estimated"):
        assert dummy.marginal_effects([0, 0, 1, 1]).effect.isna().all()
