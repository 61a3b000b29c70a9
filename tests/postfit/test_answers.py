"""Tests of terms, contrasts, averages and scores, against R 4 with car, marginaleffects, sandwich, pscl and nnet."""

import warnings

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

import jaxglm
from jaxglm import FitWarning, InputError
from tests.postfit.public import dataset
from tests.problems import problem


@pytest.fixture(scope="module")
def births():
    return dataset("MASS", "birthwt")


@pytest.fixture(scope="module")
def low(births, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "low.json"
    jaxglm.fit("low ~ age + lwt + C(race) * smoke + ht", births, family="binomial").save(path)
    return jaxglm.load(path)


def test_term_tests_are_of_type_two(low, births):
    wald, ratio = low.term_tests(), low.term_tests(births)
    assert wald.df.to_dict() == {"age": 1, "lwt": 1, "C(race)": 2, "smoke": 1, "ht": 1, "C(race):smoke": 2}
    assert_allclose(wald.statistic, [0.29592, 5.81409, 6.69678, 6.77664, 5.72827, 1.59784], atol=1e-5)
    assert_allclose(ratio.statistic, [0.2980833, 6.6172038, 7.8068213, 7.8711469, 6.0441835, 1.6273315], rtol=1e-6)
    assert_allclose([wald.p_value.iloc[2], ratio.p_value.iloc[2]], [0.0351410, 0.020173], rtol=1e-4)


def test_term_tests_by_f_with_an_exposure_or_a_sandwich(births):
    claims = dataset("MASS", "Insurance")
    model = jaxglm.fit("Claims ~ C(District) + Group * Age", claims, family="quasi_poisson", exposure="Holders")
    assert_allclose(model.term_tests(claims).statistic, [5.38850, 34.26893, 32.80153, 1.35435], atol=1e-5)
    assert_allclose(model.term_tests(claims).p_value.iloc[0], 0.0029607, rtol=1e-4)
    plain, robust = (
        jaxglm.fit("bwt ~ lwt * C(race) + smoke", births, family="gaussian", covariance=kind)
        for kind in ("auto", "HC3")
    )
    for table in (plain.term_tests(), plain.term_tests(births)):
        assert_allclose(table.p_value, [0.02240310, 0.00026297, 0.00026447, 0.61385019], atol=1e-8)
    assert_allclose(robust.term_tests().p_value, [0.00629631, 0.00063679, 0.00069286, 0.55673822], atol=1e-8)


def test_term_tests_of_several_classes_and_with_theta():
    housing, school = dataset("MASS", "housing"), dataset("MASS", "quine")
    table = jaxglm.fit("Sat ~ Infl * Cont + Type", housing, family="multinomial", weights="Freq").term_tests(housing)
    assert_allclose(table[["statistic", "df"]].T, [[109.117455, 16.059732, 61.621559, 1.190072], [4, 2, 6, 4]], 1e-5)
    table = jaxglm.fit("Days ~ Eth + Age + Sex", school, family="negative_binomial").term_tests(school)
    assert_allclose(table.statistic, [12.6562114, 9.4843904, 0.1486048], rtol=1e-5)


@pytest.mark.parametrize("coding", ["Lrn", "C(Lrn, Treatment('SL'))", "C(Lrn, Sum)"])
def test_term_tests_skip_an_empty_cell(coding):
    school = dataset("MASS", "quine")
    with pytest.warns(FitWarning, match="Aliased"):
        counts, line = (
            jaxglm.fit(f"Days ~ Eth + Age * {coding} + Sex", school, family=f) for f in ("poisson", "gaussian")
        )
    expected = [[165.791378, 168.323862, 45.798008, 19.499611, 8.770379], [1, 3, 1, 1, 2]]
    assert_allclose(counts.term_tests(school)[["statistic", "df"]].T, expected, rtol=1e-6)
    assert_allclose(line.term_tests(), line.term_tests(school))  # for least squares the two kinds are one


def test_term_tests_of_absorbed_and_separated_terms(rng):
    g = np.arange(60) % 6
    data = {"g": g, "north": g > 3, "x": rng.normal(size=60), "y": rng.poisson(3, 60) * (g != 1)}
    with pytest.warns(FitWarning):
        model, smaller = (jaxglm.fit(f"y ~ {x}C(g) + north", data, family="poisson") for x in ("x + ", ""))
    with pytest.warns(FitWarning, match="No test of 'north'"):
        table = model.term_tests(data)
    without = jaxglm.fit("y ~ x + north", data, family="poisson")
    expected = [[smaller.deviance - model.deviance, 1], [without.deviance - model.deviance, 4], [np.nan, 0]]
    assert_allclose(table[["statistic", "df"]], expected, rtol=1e-6)
    with pytest.warns(FitWarning, match="No test of 'north'"), pytest.warns(FitWarning, match="Pass the data"):
        assert_allclose(model.term_tests().p_value, [model.p_values[1], np.nan, np.nan])
    alone = jaxglm.fit("y ~ 0 + x", data, family="poisson")
    assert_allclose(alone.term_tests(data).statistic, alone.null_deviance - alone.deviance)


def test_poisson_is_on_the_boundary_of_the_negative_binomial(births):
    poisson, spread = (jaxglm.fit("ftv ~ age + lwt", births, family=f) for f in ("poisson", "negative_binomial"))
    test = jaxglm.likelihood_ratio_test(spread, poisson)
    assert_allclose([test.statistic, test.p_value], [7.63048576, 0.0028694922], rtol=1e-6)
    test = jaxglm.likelihood_ratio_test(jaxglm.fit("ftv ~ age", births, family="poisson"), spread)
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, [1, 2]).mean())
    x, y = [0, 0, 0, 1, 1, 1], [2, 2, 3, 5, 5, 6]
    with pytest.warns(FitWarning, match="Poisson"):
        models = [jaxglm.fit(x, y, family=family) for family in ("poisson", "negative_binomial")]
    assert_allclose(jaxglm.likelihood_ratio_test(*models).p_value, 0.5, atol=1e-6)


def test_contrasts(low):
    found = low.contrast({"race[T.2]": 1, "C(race)[3]": -1})
    assert_allclose(found, [0.078388972, 0.6617291, -1.2185762, 1.3753542, 0.9057], rtol=1e-5)
    assert_allclose(low.contrast(lambda coef: coef["age"] / coef["lwt"])[:2], [1.16816797, 2.25619517], rtol=1e-6)
    ratio = low.contrast("race[2]", exponentiate=True)
    assert_allclose([ratio.estimate, ratio.lower, ratio.upper], [4.2233396, 0.87020164, 20.497086], rtol=1e-6)
    assert_allclose(low.contrast(lambda coef: jnp.exp(coef["race"])).std_error[0], ratio.std_error)
    with pytest.raises(InputError, match="equally many"):
        low.contrast({"race": 1, "age": -1})
    with pytest.raises(InputError, match=r"jax\.numpy"):
        low.contrast(lambda coef: np.exp(coef["age"]))


def test_a_contrast_between_levels_survives_a_separated_baseline():
    data = {"g": list("aabbcc"), "y": [0, 0, 2, 4, 5, 7]}
    with pytest.warns(FitWarning, match="separation"):
        model = jaxglm.fit("y ~ g", data, family="poisson")
    assert_allclose(model.contrast({"g[c]": 1, "g[b]": -1})[:2], [np.log(2), (1 / 6 + 1 / 12) ** 0.5])
    with pytest.warns(FitWarning, match="The contrast is NaN"):
        assert np.isnan(model.contrast("g[b]")).all()
    found = model.average_predictions(data, by="g")
    assert_allclose(found[["estimate", "std_error"]].T, [[0, 3, 6], [np.nan, 1.5**0.5, 3**0.5]])


def test_terms_are_found_as_they_are_typed(births):
    model = jaxglm.fit("bwt ~ C(race) * ns(age, df=2) + log(lwt) + I(lwt ** 2)", births, family="gaussian")
    for exact, typed in [
        ("C(race)", ["race", "C( race )"]),
        ("ns(age, df=2)", ["age", "ns(age)", "ns(age,df = 2)"]),
        ("C(race):ns(age, df=2)", ["age:race", "ns(age) : C(race)", "race:ns(age, df=2)"]),
        (model.terms[-1], ["age[2]:race[3]"]),
        ("I(lwt ** 2)", ["I(lwt**2)"]),
    ]:
        assert {model.wald_test(name) for name in typed} == {model.wald_test(exact)}
    with pytest.raises(InputError, match="could mean"):
        model.wald_test("lwt")
    with pytest.raises(InputError, match="Unknown term"):
        model.wald_test("log(age)")


def test_average_predictions(low, births):
    found = low.average_predictions(births, at={"smoke": [0, 1]}, by="race")
    assert found.index.tolist() == [(smoke, race) for smoke in (0, 1) for race in (1, 2, 3)]
    assert found.columns.tolist() == ["estimate", "std_error", "lower", "upper"]
    assert_allclose(found.estimate, [0.10763071, 0.30944096, 0.35882506, 0.33077459, 0.59786671, 0.44133808], 1e-6)
    assert_allclose(found.std_error, [0.05010043, 0.11248711, 0.06243152, 0.06269135, 0.14781345, 0.14122537], 1e-6)
    assert_allclose(found.lower[1, 2], 0.308157666, rtol=1e-6)
    assert_allclose(low.average_predictions(births).iloc[0, :2], [0.31216931, 0.031283623], rtol=1e-6)
    for at, cause in [({"smok": 1}, "Did you mean 'smoke'"), ({"race": 4}, "level 4"), ({"age": np.nan}, "no value")]:
        with pytest.raises(InputError, match=cause):
            low.average_predictions(births, at=at)


def test_average_predictions_with_an_exposure_and_from_arrays():
    claims = dataset("MASS", "Insurance")
    model = jaxglm.fit("Claims ~ C(District) + Group * Age", claims, family="poisson", exposure="Holders")
    found = model.average_predictions(claims, by="District")[["estimate", "std_error"]]
    assert_allclose(found.T, [[86.3125, 55.6875, 34.5625, 20.375], [2.322613, 1.8656014, 1.469747, 1.1284669]], 1e-6)
    assert_allclose(
        model.average_predictions(claims, at={"Holders": 1}).estimate, model.predict(claims, exposure=1).mean()
    )
    X, y = problem("multinomial")
    model, high = jaxglm.fit(X, y, family="multinomial"), X[:, 0] > 0
    found = model.average_predictions(X, at={"x1": 2}, by=high).estimate
    assert_allclose(found[2, True], model.predict(np.where([0, 1, 0, 0], 2, X))[high].mean(axis=0))


def test_effects_of_bins_are_differences(births):
    model = jaxglm.fit("bwt ~ cut(age, [0, 20, 30, 50]) + lwt", births, family="gaussian")
    effects = model.marginal_effects(births)
    assert (effects.index.tolist(), effects.kind.tolist()) == (list(model.terms[1:]), ["difference"] * 2 + ["slope"])
    assert_allclose(effects[["effect", "std_error"]].T, [model.coef[1:], model.std_errors[1:]], rtol=1e-6)


def test_clustering_in_several_ways(births, tmp_path):
    panel = dataset("sandwich", "PetersenCL")
    model = jaxglm.fit("y ~ x", panel, family="gaussian", cluster=["firm", "year"])
    assert_allclose(model.covariance.ravel(), [0.0042333135, -2.8453436e-05, -2.8453436e-05, 0.0028684618], 1e-7)
    assert "clustered by firm (500 clusters) and year (10 clusters)" in str(model)
    ways = [panel.firm, panel.year, (panel.firm + panel.year * panel.firm) % 17]
    model = jaxglm.fit(panel.x.to_numpy(), panel.y > 0, family="binomial", weights=1 + panel.firm % 3, cluster=ways)
    assert_allclose(model.covariance.ravel(), [0.0036772784, -0.00029138841, -0.00029138841, 0.0016212914], 1e-6)
    assert model.test_df == 9

    data = births.assign(k=np.arange(1, 190) % 4)
    with pytest.warns(FitWarning, match="No standard error for 'ht'.*negative"):
        model = jaxglm.fit("low ~ age + lwt + smoke + ht + ui", data, family="binomial", cluster=["k", "ftv"])
    model.save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    assert_allclose(
        model.std_errors**2, [3.6505565, 0.0058797395, 6.2574434e-05, 0.034632458, np.nan, 0.16993871], 1e-6
    )
    assert_allclose(model.wald_test("smoke").p_value, model.p_values[3])


def test_ratios_with_their_baseline_and_side_by_side(low, births):
    table = low.to_frame(exponentiate=True)
    assert table.index[3:6].tolist() == ["C(race)[1]", "C(race)[T.2]", "C(race)[T.3]"]
    assert_allclose(
        table.iloc[3:5][["coef", "lower", "upper"]], [[1, np.nan, np.nan], [4.22334, 0.870202, 20.4971]], 1e-5
    )
    assert_allclose(table.p_value.dropna(), low.p_values)
    with pytest.raises(InputError, match="probit"):
        jaxglm.fit("low ~ age", births, family="binomial", link="probit").to_frame(exponentiate=True)
    small = jaxglm.fit("low ~ ui + age", births, family="binomial")
    both = jaxglm.compare(small, full=low)
    assert both.columns.tolist() == ["model 1", "full"]
    assert_allclose(both.loc[("age", "std_error")], [small.std_errors[2], low.std_errors[1]])
    assert_allclose(both.loc[[("ui", "coef"), ("AIC", "")]], [[small.coef[1], np.nan], [small.aic, low.aic]])
    with pytest.warns(FitWarning, match="different rows"):
        jaxglm.compare(low, jaxglm.fit("low ~ age", births[1:], family="binomial"))


def test_scores_of_new_rows(births):
    labelled = births.assign(low=births.low.map({0: "no", 1: "yes"}))
    model = jaxglm.fit("low ~ age + lwt + C(race) + smoke", labelled[::2], family="binomial")
    found = model.score(labelled[1::2])
    names = ["n_rows", "mean_deviance", "deviance_explained", "accuracy", "auc"]
    assert_allclose([found[name] for name in names], [94, 1.2703904, -0.027983963, 0.67021277, 0.56976127], rtol=1e-6)
    one_class = labelled[labelled.low == "yes"]
    found = model.score(one_class)
    assert_allclose([found["log_loss"], found["auc"]], [-np.log(model.predict(one_class)).mean(), np.nan])


@pytest.mark.parametrize(("family", "power"), [("gaussian", 0), ("poisson", 1), ("gamma", 2), ("multinomial", None)])
def test_weighted_scores_agree_with_scikit_learn(family, power, rng):
    (X, y), weights = problem(family, 400), rng.uniform(0, 2, 200)
    model, X, y = jaxglm.fit(X[:200], y[:200], family=family), X[200:], y[200:]
    found, mean = model.score(X, y, weights=weights), model.predict(X)
    if power is None:
        peers = {"log_loss": metrics.log_loss, "deviance_explained": metrics.d2_log_loss_score}
        assert_allclose(found["accuracy"], np.average(mean.argmax(axis=1) == y, weights=weights))
    else:
        peers = {"mean_deviance": metrics.mean_tweedie_deviance, "deviance_explained": metrics.d2_tweedie_score}
        assert_allclose(found["rmse"], np.average((mean - y) ** 2, weights=weights) ** 0.5)
    for name, peer in peers.items():
        assert_allclose(
            found[name], peer(y, mean, sample_weight=weights, **{"power": power} if family != "multinomial" else {})
        )


def test_gini_orders_by_rate_and_a_separated_miss_is_infinite():
    data = pd.DataFrame({"g": list("aabbcc"), "years": [9, 1, 2, 2, 1, 1], "y": [0, 0, 1, 3, 2, 4]})
    with pytest.warns(FitWarning, match="separation"):
        model = jaxglm.fit("y ~ g", data, family="poisson", exposure="years")
    area = np.trapezoid([0, 0, 0.4, 1], np.array([0, 10, 14, 16]) / 16)  # under the Lorenz curve
    found = model.score(data)
    assert_allclose(
        [found["gini"], found["deviance_explained"]], [1 - 2 * area, 1 - model.deviance / model.null_deviance]
    )
    assert model.score(data.assign(y=1))["mean_deviance"] == np.inf


def test_every_method_takes_levels_that_the_fit_did_not_have(low, births):
    new = births.assign(race=np.where(births.index < 5, 9, births.race))
    with pytest.raises(InputError, match="unseen="):
        low.predict(new)
    for method in (low.predict, low.linear_predictor, low.predict_proba, low.mean_intervals, low.prediction_intervals):
        with pytest.warns(FitWarning, match="5 of 189 rows"):
            found = method(new, unseen="nan")
        assert np.isnan(found[:5]).all()
        assert_allclose(found[5:], method(births)[5:])
    with pytest.warns(FitWarning, match="5 of 189 rows"):
        assert low.score(new, unseen="nan") == low.score(births[5:])
        assert pd.isna(low.classify(new, unseen="nan")).sum() == 5
        assert_allclose(low.average_predictions(new, unseen="nan"), low.average_predictions(births[5:]))
        assert_allclose(
            low.average_predictions(new, unseen="average").estimate, low.predict(new, unseen="average").mean()
        )


def test_a_plot_of_effects_shows_the_average_predictions(low, births):
    panels = {ax.get_xlabel(): ax for ax in low.plot_effects(births, columns=["lwt", "race"]).axes}
    weight, chance = panels["lwt"].lines[0].get_xydata()[7]
    assert_allclose(chance, low.predict(births.assign(lwt=weight)).mean())
    bars = np.array(panels["race"].containers[0][2][0].get_segments())[:, :, 1]
    assert_allclose(bars, low.average_predictions(births, at={"race": [1, 2, 3]})[["lower", "upper"]])
    plt.close("all")


def test_a_baseline_level_counts_as_zero_in_a_contrast():
    model = jaxglm.fit("y ~ g", {"g": list("aabbcc"), "y": [1, 3, 6, 8, 20, 22]}, family="poisson")
    for given in [{"g[c]": 1, "g[a]": -1}, {"g[T.c]": 1, "g[T.a]": -1}, lambda coef: coef["g[c]"] - coef["g[a]"]]:
        assert_allclose(model.contrast(given)[:2], [np.log(42 / 4), (1 / 42 + 1 / 4) ** 0.5])


def test_an_interaction_has_one_row_in_a_comparison():
    data = {"a": [1, 2, 3, 4], "b": [1, 0, 2, 1], "y": [1, 3, 6, 8]}
    table = jaxglm.compare(*(jaxglm.fit(f"y ~ {term}", data, family="poisson") for term in ("a:b", "b:a")))
    assert_allclose(*table.loc["a:b"].T.to_numpy())
    assert "b:a" not in table.index


def test_a_penalised_model_has_averages_without_errors():
    data = {"g": list("aabbcc"), "y": [1, 3, 6, 8, 20, 22]}
    model = jaxglm.fit("y ~ g", data, family="gaussian", l2=1 / 3)
    assert_allclose(model.average_predictions(data, at={"g": list("abc")}), [[6], [8.5], [15.5]])
    figure = model.plot_effects(data)
    assert_allclose(np.array(figure.axes[0].lines[0].get_ydata(), float), [6, 8.5, 15.5])
    assert "intervals" not in figure.get_supylabel()
    plt.close(figure)


@pytest.mark.parametrize("options", [{"l2": 0.05}, {"l1": 0.04}, {"covariance": None}], ids=str)
def test_a_model_without_tests_has_marginal_effects_without_errors(births, options):
    data = births.assign(lwt=births.lwt / 30)
    model = jaxglm.fit("low ~ ftv + lwt + I(lwt**2) + C(race) + I(ptl > 1)", data, family="binomial", **options)
    coef, mean = model.to_frame().coef, model.predict(data)
    expected = [
        np.mean(mean * (1 - mean) * coef["ftv"]),
        np.mean(mean * (1 - mean) * (coef["lwt"] + 2 * data.lwt * coef[model.terms[3]])),
        np.mean(model.predict(data.assign(race=3)) - model.predict(data.assign(race=1))),
    ]
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        effects = model.marginal_effects(data)
    assert effects.columns.tolist() == ["effect", "kind"]
    assert_allclose(effects.effect[["ftv", "lwt", "race[T.3]"]], expected, atol=1e-9)
    assert np.isnan(effects.effect["ptl"]) == (model.coef[-1] != 0)  # a jump, unless the lasso has dropped it


def test_theta_has_the_error_that_mass_gives(tmp_path):
    school = dataset("MASS", "quine").assign(w=1 + np.arange(1, 147) % 3)
    jaxglm.fit("Days ~ Eth + Age + Sex", school, family="negative_binomial").save(tmp_path / "model.json")
    model = jaxglm.load(tmp_path / "model.json")
    assert_allclose(model.theta_std_error, 0.1571186682, rtol=2e-4)  # MASS's is from its last step but one
    assert "theta = 1.2507 (std error 0.1571" in str(model)
    for formula in ("Days ~ Eth + Age", "Days ~ Eth | Age"):
        model = jaxglm.fit(formula, school, family="negative_binomial", weights="w", exposure="w")
        assert_allclose(model.theta_std_error, 0.07945233281, rtol=2e-4)
    for options in ({"theta": 2}, {"l2": 0.1}, {"covariance": None}):
        assert jaxglm.fit("Days ~ Eth", school, family="negative_binomial", **options).theta_std_error is None


def test_the_error_of_theta_is_clustered_with_the_rest():
    school = dataset("MASS", "quine")
    once = jaxglm.fit("Days ~ Eth", school, family="negative_binomial", covariance="HC0")
    theta, mean, step = once.theta, once.predict(school), 1e-4
    low, at, high = (stats.nbinom.logpmf(school.Days, t, t / (t + mean)) for t in (theta - step, theta, theta + step))
    expected = np.linalg.norm((high - low) / (2 * step)) / np.sum((2 * at - high - low) / step**2)
    assert_allclose(once.theta_std_error, expected, rtol=1e-5)
    twice = jaxglm.fit("Days ~ Eth", pd.concat([school] * 2), family="negative_binomial", cluster=[*range(146)] * 2)
    assert_allclose(twice.theta_std_error, expected * (146 / 145) ** 0.5, rtol=1e-5)
