"""The bootstrap, and many responses against one X."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from jaxglm import FitWarning, InputError, bootstrap, fit, fit_many, fit_path
from jaxglm.features import polynomial
from jaxglm.models import refits
from tests.problems import irls, problem, response


def drawn(number, n, seed=0):
    return np.random.default_rng([seed, number]).integers(n, size=n)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(refits, "_FEWEST_BATCHED", 32)


@pytest.fixture
def batched_only(monkeypatch):
    monkeypatch.setattr(refits, "alone", lambda *_: pytest.fail("a fit left the batched solver"))


@pytest.mark.parametrize("family", ["binomial", "gamma"])
def test_draws_are_textbook_fits_of_resampled_rows(family, batched_only):
    X, y = problem(family)
    X = X * [1, 1e-4, 1e4, 1] + [0, 0, 0, 1e4]
    result = bootstrap(X, y, family=family, draws=70, seed=3)
    expected = np.array([irls(X[rows], y[rows], family)[0] for rows in (drawn(i, 200, 3) for i in range(70))])
    assert_allclose((result.coefs - expected) / result.std_errors, 0, atol=1e-5)
    assert_allclose(result.confidence_intervals(0.9), np.quantile(result.coefs, [0.05, 0.95], axis=0).T)
    assert_allclose(result.std_errors, expected.std(axis=0, ddof=1), rtol=1e-6)
    assert result.n_failed == 0 and "none failed" in repr(result)


def test_clusters_are_drawn_whole_and_rows_keep_their_weights(rng, batched_only):
    X, y = problem("binomial")
    clusters, weights = np.arange(200) % 41, rng.uniform(1, 2, 200) * (np.arange(200) % 41 < 40)
    result = bootstrap(X, y, family="binomial", draws=40, cluster=clusters, weights=weights)
    rows = np.concatenate([np.flatnonzero(clusters == cluster) for cluster in drawn(5, 40)])
    assert_allclose(result.coefs[5], irls(X[rows], y[rows], "binomial", weights[rows])[0], atol=1e-6)


@pytest.mark.parametrize(
    ("drawn_as", "options", "draws"),
    [
        ("multinomial", {"l2": 0.05, "penalty_factors": [0, 1, 2, 1]}, 40),
        ("multinomial", {}, 3),
        ("poisson", {"l1": 0.05, "standardize": True}, 40),
        ("gaussian", {"family": "huber"}, 3),
        ("binomial", {"firth": True}, 3),
    ],
)
def test_a_draw_equals_fit_whatever_the_options(drawn_as, options, draws):
    (X, y), rows, options = problem(drawn_as), drawn(2, 200), {"family": drawn_as, **options}
    result = bootstrap(scipy.sparse.csr_array(X), y, draws=draws, **options)
    assert_allclose(result.coefs[2], fit(X[rows], y[rows], **options).coef, atol=1e-6)
    assert len(result.to_frame()) == result.model.coef.size


def test_failed_draws_are_counted_and_widen_only_their_terms():
    X, y = problem("binomial")
    X[:, 3], y[:2] = np.arange(200) < 2, [0, 1]  # a level with one row of each class
    with pytest.warns(FitWarning, match="of 60 draws failed"):
        result = bootstrap(X, y, family="binomial", draws=60)
    has = np.array([[row in drawn(number, 200) for row in (0, 1)] for number in range(60)])
    assert result.statuses.tolist() == np.array(["aliased", "separated", "converged"])[has.sum(axis=1)].tolist()
    failed = ~has.all(axis=1)
    assert_allclose(result.coefs[failed, 4], np.array([np.nan, -np.inf, np.inf])[has[failed] @ [1, 2]])
    intervals = result.confidence_intervals()
    assert np.isfinite(intervals[:4]).all() and intervals[4].tolist() == [-np.inf, np.inf]
    assert np.isfinite(result.confidence_intervals(drop_failed=True)).all()
    assert result.to_frame().failed.tolist() == [0, 0, 0, 0, result.n_failed]


def test_a_draw_without_the_baseline_level_leaves_the_contrasts_open(rng):
    data = pd.DataFrame({"g": ["a"] + ["b", "c"] * 20, "x": rng.normal(size=41), "y": rng.normal(size=41)})
    with pytest.warns(FitWarning, match="aliased"):
        result = bootstrap("y ~ g + x", data, family="gaussian", draws=10)
    for number, coef in enumerate(result.coefs):
        assert np.isnan(coef).tolist() == [0 not in drawn(number, 41) and term != "x" for term in result.terms]


def test_a_term_that_is_always_aliased_has_no_interval():
    X, y = problem("poisson")
    with pytest.warns(FitWarning, match="Aliased: 'x4'"):
        result = bootstrap(np.column_stack([X, X[:, 0]]), y, family="poisson", draws=5)
    assert result.n_failed == 0
    assert np.isnan(result.confidence_intervals()[:, 0]).tolist() == [False] * 5 + [True]
    assert np.isnan(result.std_errors).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("count", [3, 40])
def test_a_term_that_a_factor_absorbs_gives_way_in_every_fit(count, rng):
    data = pd.DataFrame({"pair": list("abcd") * 50, "distance": [1, 4, 2, 8] * 50, "y": rng.normal(size=200)})
    with pytest.warns(FitWarning, match="distance"):
        result = bootstrap("y ~ distance + pair", data, family="gaussian", draws=count)
    with pytest.warns(FitWarning, match="distance"):
        fits = fit_many(data[["distance", "pair"]], np.outer(data.y, np.ones(count)), family="gaussian")
    for found, rows in ((result.coefs[2], drawn(2, 200)), (fits.coefs[2], np.arange(200))):
        means = data.iloc[rows].groupby("pair").y.mean().to_numpy()
        assert_allclose(found, [means[0], 0, *(means[1:] - means[0])], atol=1e-7)
    with pytest.warns(FitWarning, match="cannot be estimated"):
        assert np.isnan(fits.predict({"distance": [1, 2], "pair": ["a", "a"]})).all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(("intercept", "draws"), [(True, 10), (False, 40)])
def test_a_draw_with_one_class_fails(intercept, draws):
    with pytest.warns(FitWarning, match="separated"):
        result = bootstrap(
            np.arange(9.0), np.arange(9) == 4, family="binomial", l2=0.1, intercept=intercept, draws=draws
        )
    assert result.converged.tolist() == [4 in drawn(number, 9) for number in range(draws)]


def test_each_response_has_its_own_fit_and_status(rng):
    X = problem("binomial")[0]
    Y = np.column_stack([response("binomial", X, rng) for _ in range(40)])
    Y[:, 0], Y[:, 7] = 0, X[:, 0] > 0
    with pytest.warns(FitWarning, match="2 of 40 fits failed .2 separated.: 'y0', 'y7'"):
        fits = fit_many(X, Y, family="binomial")
    for number in np.flatnonzero(fits.converged):
        assert_allclose(fits.coefs[number], irls(X, Y[:, number], "binomial")[0], atol=1e-6)
    predicted = fits.predict(X[:3])
    assert np.isnan(predicted[:, [0, 7]]).all() and np.isnan(fits.coefs[[0, 7]]).all()
    assert_allclose(predicted[:, 9], fit(X, Y[:, 9], family="binomial").predict(X[:3]), atol=1e-6)


def test_counts_of_very_different_sizes_with_an_aliased_column(rng, batched_only):
    X, exposure = problem("poisson")[0], rng.uniform(1, 2, 200)
    Y = rng.poisson(exposure[:, None] * np.exp(0.3 * X[:, :1]) * np.logspace(-0.5, 5, 40))
    with pytest.warns(FitWarning, match="Aliased: 'x4'"):
        fits = fit_many(np.column_stack([X, X[:, 0] - X[:, 1]]), Y, family="poisson", exposure=exposure)
    expected = [np.append(irls(X, y / exposure, "poisson", exposure)[0], 0) for y in Y.T]
    assert_allclose(fits.coefs, expected, atol=1e-6)


def test_a_formula_drops_missing_responses_from_their_own_fit_only(rng):
    data = pd.DataFrame(rng.normal(size=(60, 3)), columns=["u", "v + w", "x"]).assign(g=list("abc") * 20)
    data.loc[:4, "u"], data.loc[9, "x"] = np.nan, np.nan
    with pytest.warns(FitWarning, match="Dropped 1"), pytest.warns(FitWarning, match="missing from 'u'"):
        fits = fit_many("u + `v + w` ~ .", data, family="gaussian")
    for name in ("u", "v + w"):
        alone = fit(f"`{name}` ~ x + g", data.dropna(subset=[name, "x"]), family="gaussian")
        assert_allclose(fits.to_frame().loc[name, alone.terms], alone.coef)
    assert np.isnan(fits.predict(data)).any(axis=1).tolist() == (data.index == 9).tolist()


def test_an_own_loss_with_a_domain(rng):
    X = rng.uniform(0, 2, (200, 1))
    Y = rng.poisson(np.exp(0.5 * X), (200, 40))
    fits = fit_many(X, Y, family=lambda eta, y: (1 + eta) - y * jnp.log(1 + eta))
    expected = fit(X, Y[:, 3], family="poisson", link="identity").coef - [1, 0]
    assert_allclose(fits.coefs[3], expected, atol=1e-6)
    assert fits.converged.all()


def test_labels_in_a_table(rng):
    X = problem("multinomial")[0]
    Y = pd.DataFrame({name: np.array(list("pqr"))[response("multinomial", X, rng)] for name in "ab"})
    fits = fit_many(X, Y, family="multinomial", l1=0.01)
    assert_allclose(fits.predict(X)[:, 1], fit(X, Y.b, family="multinomial", l1=0.01).predict(X), atol=1e-8)
    with pytest.raises(InputError, match="same classes"):
        fit_many(X, Y.assign(b=Y.b.str.upper()), family="multinomial")


def test_features_are_those_of_fit():
    (X, y), options = problem("poisson"), {"family": "poisson", "features": polynomial(2)}
    model, rows = fit(X, y, **options), drawn(1, 200)
    assert_allclose(bootstrap(X, y, draws=2, **options).coefs[1], fit(X[rows], y[rows], **options).coef, atol=1e-6)
    assert_allclose(fit_many(X, y[:, None], **options).predict(X[:9])[:, 0], model.predict(X[:9]), rtol=1e-6)
    path = fit_path(X, y, penalties=[0.05], folds=2, **options)
    assert_allclose(path.best.predict(X[:9]), fit(X, y, l1=0.05, **options).predict(X[:9]), rtol=1e-6)


def test_a_penalised_factor_keeps_every_level():
    data, options = {"g": list("aabbcc"), "y": [1, 3, 6, 8, 20, 22]}, {"family": "gaussian"}
    path = fit_path("y ~ g", data, l1_ratio=0, penalties=[1 / 3], folds=None, **options)
    assert_allclose([fit_many("y ~ g", data, l2=1 / 3, **options).coefs[0], path.coefs[0]], [[10, -4, -1.5, 5.5]] * 2)
    assert_allclose(bootstrap("y ~ g", data, l2=1 / 3, draws=1, **options).model.predict(data)[::2], [6, 8.5, 15.5])


@pytest.mark.parametrize("names", ["aaabb", "bbbaa"])
def test_a_lasso_leaves_the_commoner_of_two_levels_at_zero(names):
    fits = fit_many("y ~ g", {"g": list(names), "y": [1, 2, 3, 11, 13]}, family="gaussian", l1=0.24)
    assert_allclose(fits.to_frame()[["Intercept", f"g[{names[0]}]", f"g[{names[-1]}]"]], [[2.4, 0, 9]], atol=1e-8)


def test_refusals():
    X, y = problem("poisson")
    frame = pd.DataFrame(X).add_prefix("x")
    for call, message in [
        (lambda: bootstrap(X, y, family="poisson", draws=0), "draws=0"),
        (lambda: bootstrap(X, y, family="poisson", seed=None), "seed=None"),
        (lambda: bootstrap(X, y, family="poisson", cluster=np.ones(200)), "only one cluster"),
        (lambda: bootstrap(X, y, family="poisson", draw=5), "Did you mean 'draws'"),
        (lambda: fit_many(X, y, family="poisson"), "rows × responses"),
        (lambda: fit_many(X, np.ones((3, 200)), family="poisson"), "3 values, but X has 200 rows"),
        (lambda: fit_many(X, np.column_stack([y, -y]), family="poisson"), "y1 must be zero or positive"),
        (lambda: fit_many(X, np.column_stack([y, y * np.nan]), family="poisson"), "y1 must be finite"),
        (lambda: fit_many(np.where(X > 3, np.inf, X), y[:, None], family="poisson"), "X has inf at row"),
        (lambda: fit_many(frame, pd.DataFrame({"y": y})[::-1], family="poisson"), "index"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "penalty_factors": [0, 1, 2, 1]}, {"intercept": False}], ids=str)
def test_least_squares_share_their_hessian(rng, options, batched_only, monkeypatch):
    monkeypatch.setattr(refits, "solve_batch", lambda *_, **__: pytest.fail("least squares were compiled"))
    X = problem("gaussian")[0] * [1, 1e-4, 1e4, 1] + [0, 0, 0, 1e4]
    X[:, 1] += 1e-1 * X[:, 0] * ("l2" not in options)  # nearly collinear, which takes a second step
    Y, weights, offset = 1e6 + rng.normal(size=(200, 70)), rng.integers(0, 3, 200), rng.normal(size=200)
    options = {"family": "gaussian", "weights": weights, "offset": offset, **options}
    expected = [fit(X, Y[:, number], **options).coef for number in (0, 69)]
    assert_allclose(fit_many(X, Y, **options).coefs[[0, 69]], expected, rtol=1e-6)
    Y[3, 68] = np.inf
    with pytest.raises(InputError, match="y68 must be finite"):
        fit_many(X, Y, **options)
