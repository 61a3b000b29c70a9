"""Losses of several predictors. R's figures are from MASS::polr, pscl::zeroinfl, betareg and nlme::gls."""

import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit

import jaxglm
from jaxglm import InputError, SeparationError, fit
from jaxglm.cli import main
from jaxglm.families import rows
from jaxglm.families.lookup import resolve
from tests.accelerator import put, watched
from tests.families.simulated import FORMULAS, simulated

ZIP, ZINB = "zero_inflated_poisson", "zero_inflated_negative_binomial"
NAN = np.nan

# fmt: off
FROM_R = [  # the family, link and seed; the log-likelihood, coefficients and standard errors
    ("ordinal", "logit", 0, -131.984631, [1.36718, 0.807246, 5.89629, -0.381981, 1.09981, 3.38039, 5.46616],
     [0.221699, 0.183891, 0.625495, 0.445471, 0.307086, 0.443125, 0.599223]),
    ("ordinal", "probit", 1, -24.429636, [0.581732, 0.644757, 0.18012, 2.75327, 1.12125, 2.54846, 2.79089],
     [0.307401, 0.338496, 0.606981, 0.701551, 0.472332, 0.637062, 0.667864]),
    ("ordinal", "cloglog", 2, -149.188521, [2.46407, 0.011591, -1.15683, -0.204339, -1.96927, -0.393416, 0.723889],
     [0.230935, 0.0912548, 0.255085, 0.245953, 0.261006, 0.199092, 0.199821]),
    ("location_scale", None, 0, -41.410231, [-1.01335, 0.570058, 2.51511, 0.0861169], []),
    (ZIP, None, 0, -358.134935, [0.240642, 0.39717, 1.79395, -0.0646195, -2.66237, 1.11428],
     [0.125119, 0.0427011, 0.132479, 0.168758, 0.490182, 0.377936]),
    (ZIP, None, 1, -60.694919, [-0.0938009, -0.00416316, 0.333963, 1.37213, -1.95768, -1.14874],
     [0.359356, 0.118368, 0.446657, 0.391067, 1.30061, 1.62844]),
    (ZINB, None, 0, -375.453255, [0.410967, 0.314187, 1.56539, -0.194848, -1.98818, 0.710959, 1.99941],
     [0.125548, 0.0603409, 0.142279, 0.179389, 0.350514, 0.26973, 0.370632]),
    (ZINB, None, 2, -374.770135, [1.71258, 1.05118, -0.850553, -0.631092, -1.03733, -0.178382, -0.879464],
     [0.344747, 0.162584, 0.361788, 0.356666, 0.779075, 0.288147, 0.413317]),
    ("beta", None, 0, 209.66927, [-1.16663, 0.694832, 2.85226, 0.0448236, 1.53045, 0.632478],
     [0.102984, 0.0685053, 0.161722, 0.149829, 0.0995728, 0.0828369]),
]
WEIGHTED_FROM_R = {  # with an offset too
    "ordinal": ("y ~ a + g", -437.175, [-0.1466893, -1.194684, -2.461707, -4.205942, -2.714198, -1.438339],
                [0.0958417, 0.344103, 0.332591, 0.350296, 0.317829, 0.299902]),
    ZIP: (FORMULAS[ZIP], -514.0548, [1.857235, -0.1624755, -0.3448567, -1.248101, 0.2206598, 1.330751],
          [0.0877268, 0.0475995, 0.110679, 0.123097, 0.128784, 0.179336]),
    "beta": (FORMULAS["beta"], 351.7117, [0.9683205, -0.206944, -0.7610816, -1.667927, 3.142291, 0.4257817],
             [0.0547106, 0.0204789, 0.0646533, 0.062054, 0.0692108, 0.0696373]),
}
# fmt: on


def table(family):
    data, row = simulated(family, 3), np.arange(200)
    return data.assign(w=1.0 + row % 3, cluster=row // 4, o=data.b / 3)


def columns(data):
    return np.column_stack([np.ones(len(data)), data.a, data.g == "v", data.g == "w"])


def spread_loss(eta, y):
    return ((y - eta[0]) * jnp.exp(-eta[1])) ** 2 / 2 + eta[1]


def log_densities(family, coef, data):
    """By SciPy, for the formulas of `table`."""
    y, X, second = data.y.to_numpy(), columns(data), coef[4] + coef[5] * data.b.to_numpy()
    if family == "ordinal":
        below = expit(np.r_[-np.inf, coef[4:], np.inf] - np.c_[data.a, data.b, X[:, 2:]] @ coef[:4, None])
        return np.log(np.diff(below)[np.arange(len(y)), y])
    return np.log(expit(second) * (y == 0) + expit(-second) * stats.poisson.pmf(y, np.exp(X @ coef[:4])))


def differences(function, at):
    return np.stack([(function(at + step) - function(at - step)) / 2e-6 for step in 1e-6 * np.eye(len(at))], -1)


@pytest.mark.parametrize(("family", "link", "seed", "likelihood", "coef", "errors"), FROM_R)
def test_fits_equal_r(family, link, seed, likelihood, coef, errors):
    model = fit(FORMULAS[family], simulated(family, seed), family=family, link=link)
    assert model.log_likelihood == pytest.approx(likelihood, abs=2e-6)
    assert_allclose(model.coef[: len(coef)], coef, atol=3e-5)
    assert_allclose(model.std_errors[: len(errors)], errors, rtol=3e-4)
    assert model.aic == pytest.approx(2 * model.coef.size - 2 * likelihood)


@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize(
    ("family", "seed", "likelihood"), [("location_scale", 81, -15.58952), (ZIP, 11, -31.41405), (ZIP, 251, -34.97645)]
)
def test_twenty_rows_with_several_optima_do_as_well_as_r(family, seed, likelihood):
    data = simulated(family, seed)
    for moved in (data, data.assign(b=2000 - 50 * data.b)):
        assert fit(FORMULAS[family], moved, family=family).log_likelihood > likelihood - 1e-5


@pytest.mark.parametrize("family", WEIGHTED_FROM_R)
def test_weights_offsets_missing_rows_and_saving(family, tmp_path):
    (formulas, likelihood, coef, errors), data = WEIGHTED_FROM_R[family], table(family)
    untidy = pd.concat([data, data[:1].assign(b=NAN, o=NAN), data[:2].assign(w=0.0, a=50.0)], ignore_index=True)
    with pytest.warns(UserWarning, match="Dropped 1 of 203"):
        model = fit(formulas, untidy, family=family, weights="w", offset="o")
    assert model.log_likelihood == pytest.approx(likelihood, abs=1e-3)
    assert_allclose(model.coef, coef, atol=3e-6)
    assert_allclose(model.std_errors, errors, rtol=1e-4)
    model.save(tmp_path / "model.json")
    loaded = jaxglm.load(tmp_path / "model.json")
    assert_array_equal(loaded.predict(data), model.predict(data))
    assert repr(loaded) == repr(model)


@pytest.mark.parametrize("family", ["ordinal", ZIP])
def test_what_follows_from_the_loss(family):
    data = table(family)
    model = fit(FORMULAS[family], data, family=family)
    scores = differences(lambda coef: log_densities(family, coef, data), model.coef)
    for options, sums in [({"covariance": "HC0"}, scores), ({"cluster": "cluster"}, scores.reshape(50, 4, -1).sum(1))]:
        factor = 1 if len(sums) == 200 else 50 / 49 * 199 / model.df_residual
        expected = model.covariance @ sums.T @ sums @ model.covariance * factor
        assert_allclose(fit(FORMULAS[family], data, family=family, **options).covariance, expected, atol=1e-8)

    def means(coef, data):
        if family == "ordinal":
            return np.exp([log_densities(family, coef, data.assign(y=level)) for level in range(4)]).T
        return (np.exp(columns(data) @ coef[:4]) * expit(-coef[4] - coef[5] * data.b.to_numpy()))[:, None]

    def slope(coef):
        return (means(coef, data.assign(b=data.b + 1e-3)) - means(coef, data.assign(b=data.b - 1e-3))).mean(0) / 2e-3

    assert_allclose(model.predict(data).reshape(200, -1), means(model.coef, data), rtol=1e-9)
    effect, jacobian = model.marginal_effects(data).loc[["b"]], differences(slope, model.coef)
    assert_allclose(effect.effect, slope(model.coef), rtol=1e-5)
    assert_allclose(effect.std_error, np.sqrt(np.diag(jacobian @ model.covariance @ jacobian.T)), rtol=1e-4)

    def unbounded(coef):
        mean = means(coef, data[:1])[0]
        return np.log(mean / (1 - mean) if family == "ordinal" else mean)

    jacobian = differences(unbounded, model.coef)
    ends = unbounded(model.coef) + 1.959964 * np.sqrt(np.diag(jacobian @ model.covariance @ jacobian.T)) * [[-1], [1]]
    assert_allclose(
        model.mean_intervals(data[:1]).reshape(-1, 2).T, (expit if family == "ordinal" else np.exp)(ends), 1e-5
    )

    smaller = fit("y ~ a + g", data, family=family)
    gain, name = 2 * (model.log_likelihood - smaller.log_likelihood), "b" if family == "ordinal" else "zero: b"
    assert model.term_tests(data).statistic[name] == pytest.approx(gain)
    assert jaxglm.likelihood_ratio_test(smaller, model, data).statistic == pytest.approx(gain)
    if family == "ordinal":
        ((end, _),) = model.profile_intervals(data, terms=[name])
        held = fit("y ~ a + g", data, family=family, offset=end * data.b)
        assert 2 * (model.log_likelihood - held.log_likelihood) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-5)


@pytest.mark.parametrize("family", ["ordinal", ZIP])
def test_penalties_spare_every_intercept(family):
    data = table(family)
    X, shares = columns(data)[:, 1:], np.array([1, 1, 1, 0, 0, 0] if family == "ordinal" else [0, 1, 1, 1, 0])
    f = jaxglm.objective(X, data.y.to_numpy(), family=family, intercept=family != "ordinal", l2=0.05)
    coef = fit(X, data.y, family=family, l1=0.03, l2=0.05).coef
    gradient = f.derivatives(coef, None).gradient
    assert (coef == 0).any() or family == ZIP
    assert_allclose((gradient + 0.03 * shares * np.sign(coef))[coef != 0], 0, atol=1e-7)
    assert (abs(gradient[coef == 0]) < 0.03).all()
    assert_allclose(f.derivatives(fit(X, data.y, family=family, l2=0.05).coef, None).gradient, 0, atol=1e-7)
    path = jaxglm.fit_path(X, data.y, family=family, penalties=[10, 0.03], folds=None)
    assert path.n_nonzero[0] == 0
    assert_allclose(path.coefs[1], fit(X, data.y, family=family, l1=0.03).coef, atol=1e-5)


def test_a_loss_of_ones_own_in_any_units():
    data, family = table("location_scale"), jaxglm.Family(spread_loss, predictors=["centre", "log_spread"])
    builtin = fit(FORMULAS["location_scale"], data, family="location_scale", covariance="HC0")
    for unit in (1e-7, 1.0, 1e7):
        model = fit({"log_spread": "~ b + g", "centre": "y ~ a + g"}, data.assign(y=data.y * unit), family=family)
        assert_allclose(model.coef, builtin.coef * np.repeat([unit, 1], 4) + np.log(unit) * np.eye(8)[4], rtol=1e-6)
        assert_allclose(model.std_errors, builtin.std_errors * np.repeat([unit, 1], 4), rtol=1e-6)
        assert_allclose(model.predict(data), builtin.predict(data) * unit, rtol=1e-5)
    assert model.terms[[0, 5]].tolist() == ["centre: Intercept", "log_spread: b"]


def test_an_objective_takes_a_matrix_for_each_predictor():
    data = table(ZIP)
    model = fit(FORMULAS[ZIP], data, family=ZIP)
    X = {"mean": columns(data)[:, 1:], "zero": data[["b"]].to_numpy()}
    f = jaxglm.objective(X, data.y.to_numpy(), family=ZIP, intercept=True, reduction="sum")
    with jax.enable_x64(True):
        assert float(jax.jit(f)(model.coef)) == pytest.approx(-log_densities(ZIP, model.coef, data).sum())
    assert_allclose(f.hessian_times(model.coef, model.covariance), np.eye(6), atol=1e-7)


def test_every_kind_of_design_gives_the_same_fit():
    data = simulated("ordinal", 5, 20_000)
    X, y = np.c_[data.a, data.b, columns(data)[:, 2:]], data.y.to_numpy()
    expected = fit(X, y, family="ordinal")
    with watched() as record:
        on_device = fit(*put(X, y), family="ordinal")
    assert max(record.fetched) < 8 * len(y)
    others = fit(FORMULAS["ordinal"], data, family="ordinal"), fit(scipy.sparse.csr_array(X), y, family="ordinal")
    for model in (on_device, *others):
        assert_allclose(model.coef, expected.coef, atol=1e-7)
        assert_allclose(model.std_errors, expected.std_errors, rtol=1e-5)


@pytest.mark.parametrize("family", ["ordinal", ZIP])
def test_aliased_and_nearly_collinear_columns(family):
    data = table(family).assign(year=lambda d: 2000 + 3 * d.a, same=5.0)
    expected = fit("y ~ a + I(a**2) + I(a**3)", data, family=family, covariance="HC0")
    with pytest.warns(UserWarning, match=r"Aliased: '(mean: )?same'. Each is a combination of '(0\|1|mean: Inter)"):
        model = fit("y ~ same + year + I(year**2) + I(year**3)", data, family=family, covariance="HC0")
    assert model.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    assert_allclose(model.mean_intervals(data[:5]), expected.mean_intervals(data[:5]), rtol=1e-4)


def test_each_predictor_codes_a_factor_in_its_own_way():
    data = table("location_scale")
    model = fit({"mean": "y ~ 0 + g", "scale": "~ g"}, data, family="location_scale")
    spreads = np.log(data.groupby("g").y.std(ddof=0).to_numpy())
    assert_allclose(model.coef, [*data.groupby("g").y.mean(), spreads[0], *(spreads[1:] - spreads[0])], rtol=1e-8)
    assert model.term_tests().df.to_dict() == {"mean: g": 3, "scale: g": 2}
    with pytest.raises(InputError, match="not nested"):
        jaxglm.likelihood_ratio_test(model, fit({"mean": "y ~ 0 + g + a + b + cluster"}, data, family="location_scale"))


def test_no_excess_zeros_gives_the_poisson_fit():
    data = {"x": [0] * 6 + [1] * 6, "y": [0, 1, 1, 2, 1, 1, 2, 3, 2, 4, 3, 3]}
    with pytest.raises(jaxglm.ConvergenceError, match="there is no path"):
        jaxglm.fit_path("y ~ x", data, family=ZIP, folds=None)
    for family, options in [(ZIP, {}), (ZINB, {}), (ZIP, {"l2": 0.1}), (ZIP, {"l1": 0.1})]:
        poisson = fit("y ~ x", data, family="poisson", **options)
        with pytest.warns(UserWarning, match="no excess zeros|On the boundary") as caught:
            model = fit("y ~ x", data, family=family, **options)
        assert len(caught) == 2 and ("θ is infinite" in str(caught[0].message)) == (family == ZINB)
        assert_allclose(model.coef, [*poisson.coef, -np.inf, np.inf][: len(model.coef)], atol=1e-7)
        assert_allclose(model.predict(data), poisson.predict(data), rtol=1e-7)
        assert model.score(data)["mean_loss"] == pytest.approx(-poisson.log_likelihood / 12)
        if not options:
            assert_allclose(model.std_errors, [*poisson.std_errors, NAN, NAN][: len(model.coef)], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:On the boundary", "ignore:Zeros aside")
@pytest.mark.parametrize(
    ("seed", "likelihood", "coef"),  # where R stops at −18 or 14
    [
        (92, -17.804586, [0.677738, -0.90754, -np.inf, 0.904304, 1.77021, -0.635872, np.inf]),
        (95, -50.023893, [1.13744, 0.676539, -0.263139, 1.35185, 1.26415, -1.80437, np.inf]),  # has a local optimum
    ],
)
def test_limits_equal_r(seed, likelihood, coef):
    model = fit(FORMULAS[ZINB], simulated(ZINB, seed), family=ZINB)
    assert model.log_likelihood == pytest.approx(likelihood, abs=1e-5)
    assert_allclose(model.coef, coef, atol=3e-5)
    assert model.theta == np.inf


@pytest.mark.parametrize(("family", "value"), [("location_scale", 0.0), ("location_scale", 1e6 + 0.1), ("beta", 0.3)])
def test_a_level_without_spread_has_no_estimate(family, value):
    data, second = table(family), resolve(family).predictors[1]
    with pytest.raises(
        SeparationError, match=rf"fits 66 of the rows exactly, the first at row 2, and '{second}: g\[T.w\]'"
    ):
        fit({"mean": "y ~ g", second: "~ g"}, data.assign(y=data.y.where(data.g != "w", value)), family=family)


def test_ordinal_separation():
    data = table("ordinal")
    data["y"] = data.y.where(data.g != "w", 3)
    with pytest.warns(UserWarning, match=r"Partial separation: 'g\[T.w\]'"):
        model = fit("y ~ a + g", data, family="ordinal")
    rest = fit("y ~ a + g", data[data.g != "w"], family="ordinal")
    assert_allclose(model.coef, np.insert(rest.coef, 2, np.inf), rtol=1e-7)
    assert_allclose(model.std_errors, np.insert(rest.std_errors, 2, NAN), rtol=1e-6)
    assert_allclose(model.predict_proba(data[:3]), [*rest.predict_proba(data[:2]), [0, 0, 0, 1]], rtol=1e-6)
    effects = [m.marginal_effects(d).loc["a"] for m, d in ((model, data), (rest, data[data.g != "w"]))]
    assert_allclose(effects[0][["effect", "std_error"]] * 200, effects[1][["effect", "std_error"]] * 134, rtol=1e-5)
    with pytest.raises(SeparationError, match="Complete"):
        fit(np.arange(6.0), [0, 0, 1, 1, 2, 2], family="ordinal")


def test_ordinal_levels_need_an_order(tmp_path, capsys):
    data, names = table("ordinal"), ["poor", "fair", "good", "best"]
    numbered, data["grade"] = fit("y ~ a", data, family="ordinal"), np.array(names)[data.y]
    for grades in (data.grade, data.grade.astype("category")):
        with pytest.raises(InputError, match=r"order of grade's levels.*ordered=True"):
            fit("grade ~ a", data.assign(grade=grades), family="ordinal")
    with pytest.warns(UserWarning, match="No row of y has 'middling'"):
        grades = pd.Categorical(data.grade, [*names[:2], "middling", *names[2:]], ordered=True)
        model = fit(data.a.to_numpy(), grades, family="ordinal")
    assert model.terms.tolist() == ["x0", "poor|fair", "fair|good", "good|best"]
    assert_allclose(model.coef, numbered.coef)
    assert_array_equal(model.classify(data.a.to_numpy()), np.array(names)[numbered.predict(data).argmax(axis=1)])

    data.to_csv(rows_file := str(tmp_path / "rows.csv"), index=False)
    saved, formula = str(tmp_path / "model.json"), f"C(grade, levels={names}) ~ a"
    for arguments in (
        ["fit", rows_file, formula, "--family=ordinal", "--save", saved],
        ["predict", saved, rows_file, "--linear"],
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    first = pd.read_csv(io.StringIO(capsys.readouterr().out)).iloc[0]
    assert_allclose([first[f"prediction[{name}]"] for name in names], numbered.predict(data)[0])
    assert first["linear[poor|fair]"] == pytest.approx(numbered.coef[1] - numbered.coef[0] * data.a[0])


def test_the_command_line_takes_a_formula_for_each_predictor(tmp_path):
    (path := tmp_path / "rows.csv").write_text("y,g\n1,a\n3,a\n0,b\n8,b\n")
    arguments = ["fit", str(path), "y ~ g", "--family=location_scale", "--save", str(tmp_path / "model.json")]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--predictor", "scale ~ g"])
    assert_allclose(jaxglm.load(tmp_path / "model.json").coef, [2, 2, 0, np.log(4)], atol=1e-7)
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--predictor", "mean ~ g"])


def test_losses_keep_their_digits_in_the_tails():
    cuts = np.array([[30.0, 31.0], [-31.0, -30.0]])
    (losses,) = rows.over_rows(rows.loss_alone, resolve("ordinal", "probit"), cuts, np.ones(2), None)
    assert_allclose(losses, -np.log(stats.norm.sf(30) - stats.norm.sf(31)), rtol=1e-12)
    counts, eta = np.array([0.0, 1, 7, 7, 7]), np.c_[np.ones(5), np.full(5, -50), [0, -8, 2.3, 2.31, 40]]
    theta = np.exp(eta[:4, 2])
    expected = [*stats.nbinom.logpmf(counts[:4], theta, theta / (theta + np.e)), stats.poisson.logpmf(7, np.e)]
    assert_allclose(-rows.over_rows(rows.loss_alone, resolve(ZINB), eta, counts, None)[0], expected, rtol=1e-13)


def test_bootstrap_draws_are_fits():
    data = table(ZIP)
    drawn = data.iloc[np.random.default_rng([0, 1]).integers(200, size=200)]
    result = jaxglm.bootstrap(FORMULAS[ZIP], data, family=ZIP, draws=2)
    assert_allclose(result.coefs[1], fit(FORMULAS[ZIP], drawn, family=ZIP).coef, rtol=1e-6)


@pytest.mark.parametrize(
    ("formulas", "options", "message"),
    [
        ({"mean": "y ~ a", "zeros": "~ b"}, {}, "Did you mean 'zero'"),
        ({"mean": "y ~ a", "zero": "w ~ b"}, {}, "one response between them"),
        ({"mean": "y ~ a", "zero": "b"}, {}, "a tilde each"),
        ({"mean": "y ~ a"}, {"family": "poisson"}, "takes one formula"),
        ("y ~ a | g", {}, "takes a dict of formulas"),
        ("a ~ b", {}, "a whole number"),
        ("I(y / 50) ~ b", {"family": "beta"}, "above 0 and below 1"),
        ("y ~ 0 + a", {"family": "ordinal"}, "cuts are its intercepts"),
        ("y ~ a", {"family": spread_loss}, "name its predictors="),
        ("y ~ a", {"family": jaxglm.Family(spread_loss, predictors="ab")}, "must list different names"),
    ],
)
def test_refusals(formulas, options, message):
    with pytest.raises(InputError, match=message):
        fit(formulas, table(ZIP), **{"family": ZIP, **options})


def test_soft_labels_are_weighted_rows():
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(60, 2)), rng.poisson(1.0, (60, 3))
    X[:5, 1], X[5:, 1], counts[:5] = 1, 0, [2, 1, 0]  # these rows never have the last class
    long = {"X": X.repeat(3, axis=0), "y": np.tile(list("abc"), 60), "weights": counts.ravel()}
    for options in ({}, {"l2": 0.1}):
        with warnings.catch_warnings(action="ignore"):
            model = fit(X, pd.DataFrame(counts, columns=list("abc")), family="multinomial", **options)
            expected = fit(**long, family="multinomial", **options)
        assert_allclose(model.coef, expected.coef, atol=1e-7)
        assert options or np.allclose(model.std_errors, expected.std_errors, equal_nan=True)
        assert model.log_likelihood == pytest.approx(expected.log_likelihood)
        assert model.separated == ([] if options else ["x1"])
        assert_array_equal(model.classify(X), expected.classify(X))
        assert model.score(X, counts)["accuracy"] == pytest.approx(expected.score(**long)["accuracy"])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    assert model.deviance == pytest.approx(
        -2 * model.log_likelihood + 2 * (counts * np.log(shares + (counts == 0))).sum()
    )
    with pytest.raises(InputError, match="zero or positive"):
        fit(X, counts - 1, family="multinomial")
    with pytest.raises(InputError, match="any share of the class 3"):
        fit(X, np.c_[counts, np.zeros(60)], family="multinomial")
