import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import jaxglm
from tests.postfit.public import dataset
from tests.problems import problem

PEERS = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def both(family, **options):
    X, y = problem(family)
    peer = sm.GLM(y, sm.add_constant(X), PEERS[family]).fit(tol=1e-14, use_t=family in ("gaussian", "gamma"))
    return X, y, jaxglm.fit(X, y, family=family, **options), peer


@pytest.fixture(scope="module")
def wages():
    return dataset("AER", "CPS1985")


@pytest.mark.parametrize("family", PEERS)
def test_intervals_residuals_and_influence_agree_with_statsmodels(family):
    X, y, model, peer = both(family)
    assert_allclose(model.confidence_intervals(0.9), peer.conf_int(0.1), rtol=1e-6)
    assert_allclose(model.mean_intervals(X), peer.get_prediction().conf_int(), rtol=1e-6)
    for kind in ("deviance", "pearson", "response", "working"):
        assert_allclose(model.residuals(X, y, kind=kind), getattr(peer, f"resid_{kind}"), atol=1e-6)
    influence = peer.get_influence(observed=False)
    assert_allclose(model.leverage(X, y), influence.hat_matrix_diag, rtol=1e-6)
    assert_allclose(model.cooks_distance(X, y), influence.cooks_distance[0], rtol=1e-4)


def test_table_as_text_html_and_frame(wages):
    model, peer = jaxglm.fit("wage ~ age", wages, family="gaussian"), smf.ols("wage ~ age", wages).fit()
    expected = np.column_stack([peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int()])
    assert_allclose(model.to_frame().loc[["Intercept", "age"]], expected)
    assert_allclose([model.r_squared, model.bic], [peer.rsquared, peer.bic + np.log(len(wages))])
    for shown in (str(model), model._repr_html_()):
        assert f"{peer.bse['age']:.6g}" in shown
        assert f"R² {peer.rsquared:.6g}" in shown
    penalised = jaxglm.fit("wage ~ age", wages, family="gaussian", l2=1, covariance="HC0")
    assert penalised.to_frame().columns.tolist() == ["coef", "std_error"]
    with pytest.raises(ValueError, match="penalty"):
        penalised.confidence_intervals()


def test_names_stay_text_in_the_table():
    data = pd.DataFrame({"<b>$a$\x1b[2J": [0, 1, 2, 3], "y": ["<i>", "z", "<i>", "z"]})
    model = jaxglm.fit(data, "y", family="multinomial")
    assert "\x1b" not in str(model)
    assert "&lt;b&gt;" in model._repr_html_()
    assert "<i>" not in model._repr_html_()


def test_wald_and_f_tests(wages):
    formula = "wage ~ education + experience + occupation"
    model, peer = jaxglm.fit(formula, wages, family="gaussian"), smf.ols(formula, wages).fit()
    test, expected = (
        model.wald_test({"education": 1, "experience": -2}, 0.3),
        peer.f_test("education = 2*experience + 0.3"),
    )
    assert_allclose([test.statistic, test.p_value], [expected.fvalue, expected.pvalue])
    small = "wage ~ education + experience"
    expected = peer.compare_f_test(smf.ols(small, wages).fit())
    for test in (
        model.wald_test("occupation"),
        jaxglm.likelihood_ratio_test(model, jaxglm.fit(small, wages, family="gaussian")),
    ):
        assert_allclose([test.statistic, test.p_value, test.df], expected)
    with pytest.raises(ValueError, match="repeats"):
        model.wald_test(["education", "education"])
    with pytest.raises(ValueError, match="Did you mean 'occupation'"):
        model.wald_test("ocupation")


def test_chi_squared_tests():
    X, y, model, peer = both("poisson")
    expected = peer.wald_test(np.eye(5)[3:], scalar=True)
    assert_allclose(model.wald_test(np.eye(5)[3:]).p_value, expected.pvalue, rtol=1e-6)
    gain = sm.GLM(y, sm.add_constant(X[:, :2]), PEERS["poisson"]).fit().deviance - peer.deviance
    test = jaxglm.likelihood_ratio_test(jaxglm.fit(X[:, :2], y, family="poisson"), model)
    assert_allclose([test.statistic, test.p_value], [gain, stats.chi2.sf(gain, 2)])


def test_comparisons_that_mean_nothing_are_refused():
    X, y, model, _ = both("binomial")
    for other, cause in [
        (jaxglm.fit(X[1:, :2], y[1:], family="binomial"), "different rows"),
        (jaxglm.fit(X[:, :2], np.roll(y, 1), family="binomial"), "different rows"),
        (jaxglm.fit(X[:, :2], y, family="binomial", link="probit"), "family or link"),
        (jaxglm.fit(X[:, :2], y, family="binomial", l2=1), "penalty"),
        (jaxglm.fit(X[::-1], y, family="binomial"), "not nested"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxglm.likelihood_ratio_test(other, model)


@pytest.mark.parametrize("family", ["gaussian", "huber"])
def test_diagnostics_refuse_other_data(family):
    X, y = problem("gaussian")
    model = jaxglm.fit(X, y, family=family)
    assert_allclose(model.residuals(X, y, kind="response"), y - model.predict(X))
    for data in [(X[1:], y[1:]), (X, y[::-1]), (X[::-1], y), (X[:, :2], y)]:
        with pytest.raises(ValueError, match="not the data"):
            model.residuals(*data)


def test_diagnostics_of_a_table_with_holes_and_exposure():
    data = dataset("MASS", "Insurance")
    data.loc[3, "Age"] = None
    with pytest.warns(jaxglm.FitWarning, match="Dropped"):
        model = jaxglm.fit("Claims ~ Age", data, family="poisson", exposure="Holders")
        residuals, leverage, ax = model.residuals(data), model.leverage(data), model.plot_calibration(data, bins=1)
    assert_allclose([residuals @ residuals, leverage.sum(), len(leverage)], [model.deviance, 4, 63])
    assert_allclose(ax.containers[0][0].get_xydata(), [[data.dropna().Claims.mean()] * 2])
    plt.close("all")


def test_residual_plot_shows_the_residuals():
    X, y, model, peer = both("poisson")
    points = model.plot_residuals(X, y).collections[0].get_offsets()
    assert_allclose(points, np.column_stack([np.log(peer.mu), peer.resid_pearson]), atol=1e-6)
    plt.close("all")


def test_profile_intervals():
    X, y = problem("binomial", 40, 2)
    X = X + np.array([2000, 0])
    model = jaxglm.fit(X, y, family="binomial")
    ones = sm.add_constant(X)
    for j, interval in enumerate(model.profile_intervals(X, y)):
        for end in interval:
            held = sm.GLM(y, np.delete(ones, j, 1), PEERS["binomial"], offset=end * ones[:, j])
            start = np.linalg.lstsq(held.exog, ones @ model.coef - held.offset)[0]
            assert_allclose(held.fit(start).deviance - model.deviance, stats.chi2.ppf(0.95, 1), rtol=1e-6)
    X, y, model, peer = both("gaussian")
    assert_allclose(model.profile_intervals(X, y, terms=["x1"]), peer.conf_int()[[2]], rtol=1e-7)


def test_a_separated_term_has_one_finite_end():
    x, y = np.array([0, 0, 0, 1, 1, 1]), np.array([2, 3, 4, 0, 0, 0])
    with pytest.warns(jaxglm.FitWarning):
        model = jaxglm.fit(x, y, family="poisson")
    # With the slope held at b, the deviance rises by 18·log(1 + eᵇ).
    assert_allclose(model.profile_intervals(x, y)[1], [-np.inf, np.log(np.expm1(stats.chi2.ppf(0.95, 1) / 18))])
    assert np.isnan(model.mean_intervals([0, 1])).tolist() == [[False, False], [True, True]]
    assert_allclose(model.leverage(x, y), [1 / 3] * 3 + [0] * 3)
    with pytest.raises(ValueError, match="likelihood_ratio_test"):
        model.wald_test("x0")


def test_prediction_intervals_are_exact_for_least_squares():
    X, y = problem("gaussian", 12)
    expected = sm.OLS(y, sm.add_constant(X)).fit().get_prediction().conf_int(obs=True)
    assert_allclose(jaxglm.fit(X, y, family="gaussian").prediction_intervals(X), expected)


@pytest.mark.parametrize("family", ["gamma", "poisson", "binomial", "negative_binomial"])
def test_intervals_cover_at_their_level(family, rng):
    x, new = np.linspace(-1, 1, 60), np.linspace(-1.5, 1.5, 5)
    options = {"trials": 400} if family == "binomial" else {}

    def draw(x):
        mean = expit(x) if family == "binomial" else np.exp(5 + x)
        return mean, {
            "gamma": lambda: rng.gamma(4, mean / 4),
            "poisson": lambda: rng.poisson(mean),
            "binomial": lambda: rng.binomial(400, mean),
            "negative_binomial": lambda: rng.negative_binomial(4, 4 / (4 + mean)),
        }[family]()

    covered = []
    for _ in range(120):
        model = jaxglm.fit(x, draw(x)[1], family=family, **options)
        intervals = model.mean_intervals(new, level=0.8), model.prediction_intervals(new, level=0.8, **options)
        covered.append([(ends[:, 0] <= v) & (v <= ends[:, 1]) for ends, v in zip(intervals, draw(new), strict=True)])
    assert_allclose(np.mean(covered, axis=(0, 2)), 0.8, atol=0.065)


@pytest.mark.parametrize(
    ("family", "peer"), [("binomial", sm.Logit), ("poisson", sm.Poisson), ("multinomial", sm.MNLogit)]
)
def test_marginal_effects_agree_with_statsmodels(family, peer):
    X, y = problem(family)
    fitted, model = peer(y, sm.add_constant(X)).fit(disp=False), jaxglm.fit(X, y, family=family)
    expected, effects = fitted.get_margeff(), model.marginal_effects(X)
    assert_allclose(
        effects[["effect", "std_error"]].T, [expected.margeff.ravel(), expected.margeff_se.ravel()], rtol=1e-5
    )


def test_marginal_effects_go_through_every_term(wages):
    formula = "wage ~ experience + I(experience**2) + gender * education"
    model = jaxglm.fit(formula, wages, family="gaussian")
    contrasts = [
        {"experience": 1, model.terms[2]: 2 * wages.experience.mean()},
        {"gender[T.male]": 1, "gender[T.male]:education": wages.education.mean()},
        {"education": 1, "gender[T.male]:education": (wages.gender == "male").mean()},
    ]
    rows = np.array([[contrast.get(term, 0) for term in model.terms] for contrast in contrasts])
    expected = np.column_stack([rows @ model.coef, np.diag(rows @ model.covariance @ rows.T) ** 0.5])
    effects = model.marginal_effects(wages).loc[["experience", "gender[T.male]", "education"]]
    assert_allclose(effects[["effect", "std_error"]], expected, rtol=1e-7)


def test_multinomial_errors_and_intervals():
    X, y = problem("multinomial")
    for kind, peer_kind in [("classical", "nonrobust"), ("HC0", "HC0")]:
        peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, cov_type=peer_kind)
        assert_allclose(jaxglm.fit(X, y, family="multinomial", covariance=kind).std_errors[:, 1:], peer.bse, rtol=1e-6)
    two, logistic = (jaxglm.fit(X, y > 0, family=family) for family in ("multinomial", "binomial"))
    assert_allclose(two.mean_intervals(X)[:, 1], logistic.mean_intervals(X))
    assert_allclose(two.profile_intervals(X, y > 0)[:, 1], logistic.profile_intervals(X, y > 0), rtol=1e-6)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_quasi_families_scale_the_errors_by_pearsons_dispersion(family):
    X, y = problem(family)
    peer = sm.GLM(y, sm.add_constant(X), PEERS[family]).fit(scale="X2", use_t=True, tol=1e-14)
    model = jaxglm.fit(X, y, family=f"quasi_{family}")
    assert_allclose([model.std_errors, model.p_values], [peer.bse, peer.pvalues], rtol=1e-6)
    assert model.aic is None


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_huber_estimates_its_scale(unit):
    X, y = problem("gaussian")
    y[:10] += 50
    peer = sm.RLM(y, sm.add_constant(X)).fit(conv="coefs", tol=1e-13)
    model = jaxglm.fit(X, unit * y, family="huber")
    assert_allclose(model.coef / unit, peer.params, rtol=1e-6)
    assert (model.covariance_type, model.aic) == ("HC0", None)


def test_counts_without_extra_variance_have_infinite_theta():
    with pytest.warns(jaxglm.FitWarning, match="Poisson"):
        model = jaxglm.fit([0, 0, 0, 1, 1, 1], [2, 2, 3, 5, 5, 6], family="negative_binomial")
    assert_allclose(model.predict([0, 1]), [7 / 3, 16 / 3])


def test_firth_adds_a_half_to_each_cell_of_a_saturated_table():
    x = [0, 0, 0, 1, 1, 1, 1]
    assert_allclose(jaxglm.fit(x, x, family="binomial", firth=True).predict([0, 1]), [0.5 / 4, 4.5 / 5], rtol=1e-7)
    assert_allclose(jaxglm.fit(x, x, family="poisson", firth=True).predict([0, 1]), [0.5 / 3, 4.5 / 4], rtol=1e-7)


def test_firth_with_probit_solves_the_adjusted_score():
    def score(eta):  # of 4 successes in 4, where the leverages sum to 1 and μ″/μ′ = −η
        return 4 * stats.norm.pdf(eta) / stats.norm.cdf(eta) - eta / 2

    x = [0] * 4 + [1] * 4
    model = jaxglm.fit(x, x, family="binomial", link="probit", firth=True)
    assert_allclose(model.linear_predictor([1]), optimize.brentq(score, 0, 5), rtol=1e-7)


def test_mean_intervals_of_a_real_response_may_be_negative():
    X, y = problem("gaussian")
    model = jaxglm.fit(X, y - 100, family="huber")
    assert_allclose(model.mean_intervals(X).mean(axis=1), model.predict(X))
    inverse = jaxglm.fit([0, 1, 2, 3], [1.0, 1.2, 2.2, 3.9], family="gaussian", link="inverse")
    assert inverse.mean_intervals([-inverse.coef[0] / inverse.coef[1]]).tolist() == [[-np.inf, np.inf]]


def test_prediction_intervals_count_the_trials_of_the_fit():
    data = {"x": [0, 1, 2, 3], "s": [10, 20, 25, 40], "n": [50, 50, 60, 60]}
    named, given = (jaxglm.fit("s ~ x", data, family="binomial", trials=trials) for trials in ("n", data["n"]))
    assert_allclose(named.prediction_intervals(data), given.prediction_intervals(data, trials=data["n"]))
    with pytest.raises(jaxglm.InputError, match="trials="):
        given.prediction_intervals(data)


def test_marginal_effects_of_skewed_stepped_and_boolean_columns():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.exp(3 * rng.normal(size=200)), "k": rng.integers(0, 5, 200), "y": rng.poisson(3, 200)})
    data = data.assign(b=data.y > rng.poisson(3, 200), z=np.floor(data.x[::-1].values), u=rng.normal(size=200))
    model = jaxglm.fit("y ~ np.log(x) + np.log(z + 1) + b + I(k > 2) + I(u > 0)", data, family="poisson")
    with pytest.warns(jaxglm.FitWarning, match="'k', 'u' cannot be estimated. The prediction jumps"):
        effects, first = (model.marginal_effects(rows).effect for rows in (data, data[:1]))
    mean = model.predict(data)
    contrast = model.predict(data.assign(b=True)) - model.predict(data.assign(b=False))
    expected = [model.coef[1] * mean / data.x, model.coef[2] * mean / (data.z + 1), contrast]
    assert_allclose(effects[["x", "z", "b"]], np.mean(expected, axis=1), rtol=1e-4)
    assert effects[["k", "u"]].isna().all()
    assert_allclose(first["x"], expected[0][0], rtol=1e-7)
    with pytest.raises(jaxglm.InputError, match="Did you mean 'weights'"):
        model.marginal_effects(data, wieghts="x")


def test_a_likelihood_outside_the_exponential_family_gets_its_observed_information():
    X, y = problem("gaussian")
    cauchy = jaxglm.Family(lambda eta, y: jnp.log1p((y - eta) ** 2), mean=lambda eta: eta)
    model, A = jaxglm.fit(X, y, family=cauchy), sm.add_constant(X)
    squares = (y - model.predict(X)) ** 2
    assert_allclose(np.linalg.inv(model.covariance), A.T * (2 * (1 - squares) / (1 + squares) ** 2) @ A, rtol=1e-3)
    X, y = problem("gamma")
    own = jaxglm.fit(X, y, family=jaxglm.Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp))
    assert_allclose(np.linalg.inv(own.covariance), sm.add_constant(X).T @ sm.add_constant(X))


def test_no_sandwich_without_spare_rows():
    assert np.isnan(jaxglm.fit([0, 1], [3, 7], family="poisson", covariance="HC0").std_errors).all()


def test_an_exposure_in_the_larger_model_alone_is_not_nested():
    X, y = problem("poisson")
    small, large = jaxglm.fit(X[:, :1], y, family="poisson"), jaxglm.fit(X, y, family="poisson", exposure=y + 1)
    with pytest.raises(jaxglm.InputError, match="exposure"):
        jaxglm.likelihood_ratio_test(small, large)


@pytest.mark.parametrize("link", ["identity", "inverse"])
def test_an_offset_does_not_push_the_start_out_of_the_domain(link):
    x, offset = np.array([0, 1, 0, 1, 2.0]), np.array([0, 0, 0, 0, 40.0])
    eta = 1 + 2 * x + offset
    y = eta if link == "identity" else 1 / eta
    model = jaxglm.fit(x, y, family="gamma", link=link, offset=offset)
    assert_allclose(model.coef, [1, 2])
    assert np.isfinite(model.null_deviance)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_profiles_beside_a_separated_baseline(family):
    rng = np.random.default_rng(1)
    g, x, offset = np.arange(40) % 4, rng.normal(size=40), rng.normal(size=40)
    y = (x + rng.logistic(size=40) > 0) * (g > 0)
    X = np.column_stack([g == 1, g == 2, g == 3, 2000 + x])
    with pytest.warns(jaxglm.FitWarning, match="firth=True"):
        model = jaxglm.fit(X, y, family=family, offset=offset)
    level, slope = model.profile_intervals(X, y, terms=["x0", "x3"], offset=offset)
    assert level[1] == np.inf
    A = np.column_stack([np.ones(40), X[:, :3], x])
    for column, end in [(1, level[0]), (4, slope[0]), (4, slope[1])]:
        held = sm.GLM(y * 1.0, np.delete(A, column, 1), PEERS[family], offset=offset + end * A[:, column]).fit()
        assert_allclose(held.deviance - model.deviance, stats.chi2.ppf(0.95, 1), rtol=1e-5)


@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_a_prediction_interval_ends_at_the_quantiles_of_the_mixture(family, rng):
    x = rng.normal(size=400)
    model = jaxglm.fit(x, 1 + rng.poisson(30 * np.exp(x / 3)), family=family)
    new, shape = np.array([0.0, 2, 12]), 1 / model.dispersion  # far out, the mean's error rivals the scatter
    errors = np.sqrt(np.diag(sm.add_constant(new) @ model.covariance @ sm.add_constant(new).T))
    tail = stats.norm.sf(model.critical_value(0.95))
    for eta, error, ends in zip(model.linear_predictor(new), errors, model.prediction_intervals(new), strict=True):
        z = np.linspace(-8, 8, 401)
        means, masses = np.exp(eta + error * z)[:, None], stats.norm.pdf(z) * (z[1] - z[0])
        if family == "gamma":
            assert_allclose(masses @ stats.gamma.cdf(ends, shape, scale=means / shape), [tail, 1 - tail], rtol=1e-7)
        else:
            before, at = (masses @ stats.poisson.cdf(ends - step, means) for step in (1, 0))
            assert (before < [tail, 1 - tail]).all() and (at >= [tail, 1 - tail]).all()


def test_a_profile_shortens_a_stride_that_leaves_the_domain():
    x, y = np.repeat([0.0, 1.0], 2), np.array([1, 0, 9, 11])
    lower = jaxglm.fit(x, y, family="poisson", link="identity").profile_intervals(x, y)[0, 0]  # Wald's is negative
    assert_allclose(2 * (np.log(0.5 / lower) + 2 * lower - 1), stats.chi2.ppf(0.95, 1), rtol=1e-6)


def test_effects_of_text_in_an_expression_and_of_a_column_that_is_also_the_exposure(rng):
    data = pd.DataFrame({"g": list("abc") * 20, "t": rng.uniform(1, 2, 60), "y": rng.poisson(3, 60)})
    model = jaxglm.fit("y ~ t + I(g == 'c')", data, family="poisson", exposure="t")
    step = model.predict(data.assign(g="c")) - model.predict(data.assign(g="a"))
    slope = model.predict(data) * (model.coef[1] + 1 / data.t)
    effects = model.marginal_effects(data).effect
    assert_allclose(effects[["t", "g[T.b]", "g[T.c]"]], [slope.mean(), 0, step.mean()], rtol=1e-7)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_prediction_intervals_far_beyond_the_data_are_found(family):
    model = jaxglm.fit(np.linspace(0, 1, 6), [9, 1, 14, 2, 25, 6], family=family)
    found, of_mean = model.prediction_intervals([20, 400]), model.mean_intervals([20, 400])
    assert_allclose(np.log(found[0, 1]), np.log(of_mean[0, 1]), rtol=0.01)  # the mean's doubt is all that matters
    assert found[1].tolist() == [0, np.inf]
