import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import ConvergenceError, FitWarning, InputError, SeparationError, fit
from jaxglm.cli import main
from jaxglm.inputs.formulas import batches
from jaxglm.solvers import crossed

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")


@pytest.fixture(scope="module")
def panel():
    """Unbalanced, with singletons and firms whose counts are all 0. Firms lie within regions."""
    rng, n = np.random.default_rng(7), 400
    firm, year = (rng.random(n) ** 2 * 70).astype(int), rng.integers(8, size=n)
    x, z = rng.normal(size=(2, n)) + 0.02 * firm
    eta = 0.5 * x - 0.3 * z + rng.normal(size=70)[firm] + 0.1 * year - 0.5
    return pd.DataFrame({"firm": firm, "year": 2000 + year, "region": firm // 4, "x": x, "z": z}).assign(
        shop=rng.integers(25, size=n),
        y=eta + rng.normal(size=n),
        count=rng.poisson(np.exp(eta)),
        won=1 * (eta + rng.logistic(size=n) > 0),
        cost=rng.gamma(3, np.exp(eta)),
        w=rng.uniform(0.5, 2, n),
        t=rng.uniform(1, 3, n),
        wide=rng.poisson(rng.gamma(2, np.exp(eta + 1))),
    )


ERRORS = [{}, {"covariance": "HC1"}, {"cluster": "firm"}, {"cluster": "shop"}, {"cluster": ["region", "year"]}]
# fixest 0.14.2, `response ~ x + z | firm + year`: the rows, the coefficients, and their errors of each kind above.
FIXEST = [
    (
        ("y", {"family": "gaussian"}, 398, [0.5021952428, -0.2585546733]),
        [0.05740264874, 0.0563937933, 0.05261146067, 0.06111654649, 0.06859329045],
    ),
    (
        ("y", {"family": "gaussian", "weights": "w"}, 398, [0.5293364952, -0.287405766]),
        [0.05794480953, 0.06112722459, 0.05764699571, 0.06651523427, 0.07499839183],
    ),
    (
        ("count", {"family": "poisson", "weights": "w", "exposure": "t"}, 378, [0.4024353485, -0.3031836635]),
        [0.0399140825, 0.05369454909, 0.04893997065, 0.04982640097],
    ),
    (
        ("won", {"family": "binomial"}, 311, [0.5745269496, -0.2163711474]),
        [0.1811803445, 0.1801317356, 0.1982736927, 0.1702237656, 0.2297274602],
    ),
    (
        ("won", {"family": "binomial", "link": "probit"}, 311, [0.3462060374, -0.1283689879]),
        [0.1054729132, 0.1059745733, 0.1175380259, 0.1009842237, 0.1367718915],
    ),
    (
        ("cost", {"family": "gamma"}, 398, [0.454857399, -0.2745619007]),
        [0.0385911778, 0.03306435442, 0.03568536215, 0.02927688208, 0.02773607368],
    ),
]


@pytest.mark.parametrize(("case", "errors"), FIXEST, ids=lambda value: str(value[0]))
def test_coefficients_and_errors_equal_fixest(panel, case, errors):
    response, options, n_rows, coef = case
    for kind, error in zip(ERRORS, errors, strict=False):
        model = fit(f"{response} ~ x + z | firm + year", panel, **options, **kind)
        assert (model.terms.tolist(), model.n_rows) == (["x", "z"], n_rows)
        assert_allclose(model.coef, coef, rtol=1e-7)
        assert_allclose(model.std_errors[0], error, rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "n_rows", "errors"),
    [
        ("y ~ x + I(firm / 10) | firm + year + shop", 398, [0.06059862, 0.05458943, 0.05580708, 0.06403848]),
        ("y ~ x | firm + region:year", 355, [0.07406733, 0.0619172, 0.06739329, 0.05506786]),
    ],
)
def test_degrees_of_freedom_equal_fixest(panel, formula, n_rows, errors):
    clusters = [None, "region", ["firm", "shop"], ["firm", "shop", "year"]]
    models = [fit(formula, panel, family="gaussian", cluster=cluster) for cluster in clusters]
    assert models[0].n_rows == n_rows
    assert_allclose([model.std_errors[0] for model in models], errors, rtol=1e-6)


def test_theta_equals_fixest_without_the_singletons(panel):
    model = fit("wide ~ x + z | firm + year", panel, family="negative_binomial")
    assert_allclose([*model.coef, model.log_likelihood], [0.5055633418, -0.3728148142, -1036.077873], rtol=1e-8)
    assert model.aic == pytest.approx(2 * 1036.077873 + 2 * (2 + 67 + 7 + 1))
    assert_allclose(model.std_errors, [0.0507516205, 0.0482043467], rtol=1e-5)  # feglm's at this θ


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"family": "gaussian", "offset": "t", "weights": np.arange(400) % 4}),
        ("I(count % 6)", {"family": "binomial", "trials": 5, "weights": "w"}),
        ("cost", {"family": "gamma", "link": "inverse"}),
        ("y", {"family": "huber", "threshold": 1.5}),
        ("I(y + 1000)", {"family": lambda eta, y: jnp.sqrt(1 + (y - eta) ** 2)}),
        ("y", {"family": lambda eta, y: jnp.log1p((y - eta) ** 2 / 9)}),
        ("count", {"family": lambda eta, y: jnp.exp(eta) - y * eta}),
        ("I(1e12 * cost)", {"family": lambda eta, y: y * jnp.exp(-eta) + eta}),
    ],
)
def test_it_is_the_fit_with_dummies(panel, response, options):
    data = panel.assign(z=panel.z.where(panel.index % 37 > 0), shop=panel.shop.where(panel.index != 5))
    model = fit(f"{response} ~ x * z | region + shop + year", data, covariance="HC0", **options)
    dummies = fit(f"{response} ~ x * z + C(region) + C(shop) + C(year)", data, covariance="HC0", **options)
    own = [dummies.terms.tolist().index(term) for term in model.terms]
    assert model.n_dropped == 12
    assert_allclose(model.coef, dummies.coef[own], rtol=1e-6)
    assert_allclose(model.std_errors, dummies.std_errors[own], rtol=1e-6)
    assert_allclose(model.predict(data), dummies.predict(data), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("binomial", "logit"), ("binomial", "cloglog")])
def test_small_sparse_problems_have_the_estimates_that_dummies_have(family, link):
    """Most have separated levels, and many a term that is separated or absorbed together with the effects."""
    unestimated = 0
    for seed in range(30):
        rng, n = np.random.default_rng(seed), 60
        data = pd.DataFrame({"a": rng.integers(12, size=n), "b": rng.integers(7, size=n), "x": rng.normal(size=n)})
        data["rare"] = 1.0 * (rng.random(n) < 0.06) + data.a * (seed % 2)
        counts = rng.poisson(np.exp(data.x + rng.normal(size=12)[data.a] - 1))
        data["y"] = counts if family == "poisson" else counts > 0
        try:
            dummies = fit("y ~ C(a) + C(b) + x + rare", data, family=family, link=link)
        except SeparationError:
            with pytest.raises(SeparationError):
                fit("y ~ x + rare | a + b", data, family=family, link=link)
            continue
        model = fit("y ~ x + rare | a + b", data, family=family, link=link)
        assert_array_equal(model.estimated, dummies.estimated[-2:])
        assert_allclose(model.coef[model.estimated], dummies.coef[-2:][model.estimated], rtol=1e-6)
        assert_array_equal(model.coef[np.isinf(model.coef)], dummies.coef[-2:][np.isinf(model.coef)])
        assert_allclose(model.predict(data), dummies.predict(data), atol=1e-6)
        unestimated += not model.estimated.all()
    assert unestimated >= 5


def test_rows_and_columns_that_do_not_count_are_named(panel):
    hidden = 1.0 * ((panel["count"] == 0) & (panel.x < -1))
    data = panel.assign(size=np.sqrt(panel.firm) + panel.year, s=hidden + 0.3 * panel.firm)
    with pytest.warns(FitWarning) as caught:
        model = fit("count ~ size + x + s | firm + year", data, family="poisson", cluster="firm")
    rest = fit("count ~ x | firm + year", data[hidden == 0], family="poisson", cluster="firm")
    assert (model.aliased, model.separated, model.coef[2]) == (["size"], ["s"], -np.inf)
    assert_allclose(model.coef[1], rest.coef[0], rtol=1e-8)
    assert_allclose(model.std_errors, [np.nan, rest.std_errors[0], np.nan], rtol=1e-7)
    for text in ("'size'. Each is a combination of 'firm'", "in a level: 1 of the rows", "0s: 33 of the rows"):
        assert text in str(model)
        assert any(text in str(warning.message) for warning in caught)
    assert "absorbed: firm (63 levels), year (8 levels)" in str(model)
    assert np.isnan(model.predict(data.assign(size=data["size"] + 1))).all()
    assert np.isnan(model.contrast("size").estimate)


def test_a_term_at_infinity_that_no_response_of_zero_explains_is_no_estimate(panel):
    data = panel.assign(s=1.0 * (panel.shop == 3), y=np.where(panel.shop == 3, -1, panel.cost))
    with pytest.raises(ConvergenceError, match="at infinity"):
        fit("y ~ x + s | region", data, family="gaussian", link="log")


def test_a_difference_of_columns_can_be_absorbed(panel):
    model = fit("y ~ x + I(x + 1e6 * firm) + z | firm + year", panel, family="gaussian")
    assert_allclose(model.coef, [0.5021952428, 0, -0.2585546733], rtol=1e-7)


def test_units_and_order_do_not_matter(panel):
    data = panel.sample(frac=1, random_state=0).assign(firm=lambda d: "f" + (99 - d.firm).astype(str))
    model = fit("I(1e8 + y) ~ I(1e8 + x) + I(1e-30 * z) | year + firm", data, family="gaussian")
    assert_allclose(model.coef, [0.5021952428, -0.2585546733e30], rtol=1e-6)


def test_only_a_binomial_fit_with_small_groups_says_that_it_is_biased(panel):
    assert "biased" in str(fit("won ~ x | firm", panel, family="binomial"))
    assert "biased" not in str(fit("won ~ x | year", panel, family="binomial"))
    assert "biased" not in str(fit("I(40 * won + 5) ~ x | firm", panel, family="binomial", trials=50))
    assert "biased" not in str(fit("count ~ x | firm", panel, family="poisson"))


def test_effects_add_up_to_the_predictor(panel):
    model = fit("count ~ x | firm + shop:year", panel.assign(shop=panel.shop % 3), family="poisson")
    firms, cells = model.absorbed_effects().values()
    own = cells[list(zip(panel.shop % 3, panel.year, strict=True))].to_numpy()
    eta = model.coef[0] * panel.x + firms[panel.firm].to_numpy() + own
    assert_allclose(model.linear_predictor(panel.assign(shop=panel.shop % 3)), eta, atol=1e-9)
    assert_array_equal(firms == -np.inf, panel.groupby("firm")["count"].max() == 0)
    assert (cells == 0).sum() == 1


def test_effects_alone_are_the_groups_means(panel):
    model, means = fit("count ~ 1 | firm", panel, family="poisson", cluster="shop"), panel.groupby("firm")["count"]
    assert_allclose(np.exp(model.absorbed_effects()["firm"]), means.mean(), rtol=1e-7)
    assert_allclose(model.residuals(panel, kind="response"), panel["count"] - means.transform("mean"), atol=1e-7)
    assert model.to_frame().empty


def test_new_rows_that_the_fit_does_not_determine():
    data = {"a": list("pppqqqrrss"), "b": list("uuvuvvwwww"), "y": [1, 3, 4, 5, 6, 8, 1, 2, 3, 4]}
    model = fit("y ~ 1 | a + b", data, family="gaussian")
    with pytest.warns(FitWarning, match="1 of 2 rows cannot be estimated"):
        assert_allclose(model.predict({"a": ["r", "r"], "b": ["w", "u"]}), [1.5, np.nan])
    with pytest.warns(FitWarning, match="3 effects are NaN"):
        model.absorbed_effects()

    model, new = fit("y ~ 1 | a", data, family="gaussian"), {"a": ["r", "new", None]}
    with pytest.raises(InputError, match="'a' has the level 'new'"):
        model.predict(new)
    assert_allclose(model.predict(new, unseen="nan"), [1.5, np.nan, np.nan])
    assert_allclose(model.predict(new, unseen="average"), [1.5, 3.7, np.nan])


def test_weakly_connected_factors_converge_or_say_so(rng, monkeypatch):
    """Along a chain, every pair of levels that occurs has an effect of its own."""
    a = np.repeat(np.arange(1000), 6)
    data = pd.DataFrame({"a": a, "b": a + np.arange(6000) % 2, "x": rng.normal(size=6000) + a / 100})
    data["y"] = rng.poisson(np.exp(0.3 * data.x - a / 300))
    for family in ("gaussian", "poisson"):
        model = fit("y ~ x + I(a + sqrt(b)) | a + b", data, family=family)
        pairs = fit("y ~ x | I(a + b)", data, family=family)
        assert_allclose(model.coef, [pairs.coef[0], 0], rtol=1e-7)
    monkeypatch.setattr(crossed, "_MOST_STEPS", 100)
    with pytest.raises(ConvergenceError, match="weakly connected"):
        fit("y ~ x | a + b", data, family="gaussian")


def test_memory_is_in_proportion_to_the_rows(rng):
    n = 100_000
    data = pd.DataFrame({"a": rng.integers(20_000, size=n), "b": rng.integers(10_000, size=n), "x": rng.normal(size=n)})
    data["y"] = 2 * data.x + np.sin(data.a) + np.cos(data.b)
    tracemalloc.start()
    model = fit("y ~ x | a + b", data, family="gaussian", cluster="a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.coef == pytest.approx(2, rel=1e-9)
    assert peak < 600 * n


def test_a_factor_that_is_too_wide_is_refused_with_the_bar_as_the_remedy():
    data = {"g": np.arange(400_000) // 2, "y": np.arange(400_000) % 3}
    with pytest.raises(InputError, match=r"y ~ x \| firm"):
        fit("y ~ C(g)", data, family="poisson")
    with pytest.raises(InputError, match="widest factors after the bar"):
        fit("y ~ C(g) | I(g % 2)", data, family="poisson")


def test_every_kind_of_table_and_a_saved_model(panel, tmp_path, monkeypatch):
    data = panel[["count", "x", "z", "firm", "year"]].assign(firm=lambda d: "f" + d.firm.astype(str))
    model = fit("count ~ x + z | firm + year", data, family="poisson")
    data.to_parquet(tmp_path / "panel.parquet")
    monkeypatch.setattr(batches, "MOST_VALUES_HELD", 0)
    tables = [data.to_dict("list"), pa.table(data), data.astype({"firm": "category"}), tmp_path / "panel.parquet"]
    for table in tables:
        other = fit("count ~ . | firm + year", table, family="poisson")
        assert_allclose(other.coef, model.coef, rtol=1e-9)
        assert_allclose(model.predict(table), other.predict(data), rtol=1e-8)
    model.save(tmp_path / "model.json")
    loaded = jaxglm.load(tmp_path / "model.json")
    assert str(loaded) == str(model)
    assert_array_equal(loaded.predict(data), model.predict(data))
    pd.testing.assert_series_equal(loaded.absorbed_effects()["firm"], model.absorbed_effects()["firm"])


def test_the_command_line_fits_and_predicts(panel, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    panel.to_csv("panel.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "panel.csv", "y ~ x + z | firm + year", "--family", "gaussian", "--json", "--save", "model.json"])
    shown = json.loads(capsys.readouterr().out)
    with pytest.raises(SystemExit, match="0"):
        main(["predict", "model.json", "panel.csv", "-o", "out.csv"])
    assert shown["absorbed"] == {"n_levels": {"firm": 67, "year": 8}, "n_singletons": 2, "n_separated": 0}
    dummies = fit("y ~ x + z + C(firm) + C(year)", panel, family="gaussian")
    assert_allclose(pd.read_csv("out.csv").prediction, dummies.predict(panel), atol=1e-8)


def test_methods_that_work_agree_with_dummies(panel):
    formulas = ("y ~ x + z | region + year", "y ~ x | region + year", "y ~ x + z + C(region) + C(year)")
    model, smaller, dummies = (fit(formula, panel, family="gaussian") for formula in formulas)
    assert_allclose(model.residuals(panel), dummies.residuals(panel), atol=1e-8)
    assert model.score(panel[:100]) == pytest.approx(dummies.score(panel[:100]))
    assert_allclose(model.term_tests(), dummies.term_tests().loc[["x", "z"]], rtol=1e-6)
    assert_allclose(model.contrast({"x": 1, "z": -1}), dummies.contrast({"x": 1, "z": -1}), rtol=1e-6)
    assert_allclose(jaxglm.likelihood_ratio_test(smaller, model), dummies.wald_test("z"), rtol=1e-6)
    assert_allclose([model.aic, model.r_squared], [dummies.aic, dummies.r_squared])
    with pytest.raises(InputError, match="absorb different effects"):
        jaxglm.likelihood_ratio_test(smaller, dummies)
    with pytest.raises(InputError, match="not the data"):
        model.residuals(panel.assign(region=panel.region[::-1].to_numpy()))


@pytest.mark.parametrize(
    "method",
    [
        *("mean_intervals", "prediction_intervals", "marginal_effects", "average_predictions", "plot_effects"),
        *("leverage", "cooks_distance", "profile_intervals", "term_tests", "leave_one_out"),
    ],
)
def test_methods_that_need_every_effects_hessian_refuse(panel, method):
    with pytest.raises(InputError, match=r"absorbed.*C\(firm\)"):
        getattr(fit("y ~ x | firm", panel, family="gaussian"), method)(panel)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        *((function, {}) for function in (jaxglm.bootstrap, jaxglm.fit_path, jaxglm.fit_many)),
        *((fit, {name: value}) for name, value in [("l1", 0.1), ("l2", 0.1), ("firth", True), ("start", [0])]),
        *((fit, {"family": family}) for family in ("multinomial", "zero_inflated_poisson")),
        (fit, {"l2": "auto"}),
        (fit, {"bounds": (0, None)}),
        (fit, {"solver": "gradient_descent"}),
        (fit, {"covariance": "HC3"}),
    ],
)
def test_options_that_do_not_go_with_a_bar_are_refused(panel, function, options):
    with pytest.raises(InputError, match=r"[Aa]bsorbed effects"):
        function("count ~ x | firm", panel, **{"family": "poisson"} | options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | 1", "no factor after its bar"),
        ("y ~ x | firm | year", "at most one bar"),
        ("y ~ x | firm^year", "a:b combines two factors"),
        ("y ~ x | firm[year]", "a slope in each level"),
        ("y ~ x | z", "Every row has an effect of its own"),
        ("y ~ x | y", "is also a term"),
    ],
)
def test_formulas_that_cannot_be_absorbed(panel, formula, message):
    with pytest.raises(InputError, match=message):
        fit(formula, panel, family="gaussian")


@pytest.mark.parametrize("formula", ["won ~ 1 | firm + year", "won ~ firm + year"])
def test_opposite_infinite_levels_decide_only_the_rows_that_showed_which_wins(formula, tmp_path):
    core = [(firm, year, won) for firm in "ab" for year in "uv" for won in (0, 1)]
    wins = [("always", "u", 1), ("always", "bad", 1), ("also", "u", 1), ("also", "only", 1), ("a", "bad", 0)]
    data = pd.DataFrame(core + wins, columns=["firm", "year", "won"])
    fit(formula, data, family="binomial").save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    new = {"firm": ["also", "a", "always", "also", "b"], "year": ["bad", "only", "bad", "v", "bad"]}
    assert_array_equal(model.predict(new), [np.nan, np.nan, 1, 1, 0])
    assert_allclose(model.predict(data), [0.5] * 8 + [1, 1, 1, 1, 0])


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("I(y * (1 + 9 * (shop < 3)))", {"family": lambda eta, y: jnp.log1p((y - eta) ** 2)}),  # concave at the start
        ("I(cost + 1)", {"family": "gamma", "link": "identity"}),  # the start has a negative mean
    ],
)
def test_a_poor_start_still_ends_where_the_slopes_cancel(panel, response, options):
    model = fit(f"{response} ~ x | region + year", panel, **options)
    dummies = fit(f"{response} ~ x + C(region) + C(year)", panel, **options)
    assert_allclose(model.predict(panel), dummies.predict(panel), atol=1e-6)


def test_an_effect_that_its_level_and_a_term_pull_opposite_ways_has_no_sign():
    rows = [("a", 0, 0), ("a", 0, 1), ("a", 1, 1), ("never", 0, 0), ("paid", 1, 1), ("even so", 1, 0)]
    model = fit("won ~ paid | firm", pd.DataFrame(rows, columns=["firm", "paid", "won"]), family="binomial")
    effects = model.absorbed_effects()["firm"][["a", "never", "paid", "even so"]]
    assert_allclose(effects, [0, -np.inf, np.nan, -np.inf], atol=1e-9)
