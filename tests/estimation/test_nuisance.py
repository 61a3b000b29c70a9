"""The negative binomial's θ and Huber's threshold, where they are estimated."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxglm import FitWarning, bootstrap, fit, fit_many

GROUP, COUNTS = np.repeat([0, 1], [6, 3]), np.array([0, 12, 0, 1, 19, 0, 410, 395, 402])
THETAS = np.geomspace(0.02, 2e4, 25)


def test_theta_is_the_global_maximum_where_infinity_is_a_local_one():
    model = fit(GROUP, COUNTS, family="negative_binomial")
    assert_allclose([model.theta, model.log_likelihood, model.std_errors[1]], [0.540844, -37.04936, 0.9780386], 1e-6)


def skewed(seed):
    """Few rows, of which those with large counts may happen to agree with Poisson's variance."""
    rng = np.random.default_rng(seed)
    x = rng.exponential(size=rng.integers(8, 30))
    theta, mean = np.where(x > 1.5, 1e4, rng.choice([0.5, 3, 1e4])), np.exp(0.5 + 1.5 * np.minimum(x, 4))
    return np.minimum(x, 4), rng.poisson(mean * rng.gamma(theta, 1 / theta)), rng.integers(1, 3, len(x))


@pytest.mark.filterwarnings("ignore:The counts vary no more")
@pytest.mark.parametrize(("l1", "l2", "seeds"), [(0, 0, range(40)), (0, 0.3, range(40, 55)), (0.2, 0, range(55, 65))])
def test_no_fixed_theta_beats_the_estimate(l1, l2, seeds):
    def cost(theta):
        model = fit(x, y, family="negative_binomial", weights=weights, theta=theta, l1=l1, l2=l2)
        mean, size, slope = model.predict(x), model.theta, model.coef[1]
        density = stats.nbinom(size, size / (size + mean)) if size else stats.poisson(mean)
        return l1 * abs(slope) + l2 * slope**2 / 2 - np.average(density.logpmf(y), weights=weights)

    for seed in seeds:
        x, y, weights = skewed(seed)
        assert cost(None) <= min(map(cost, THETAS)) + 1e-8, seed


def test_refits_search_as_fit_does_and_keep_quiet_about_poisson():
    x = np.array([0, 0, 0, 1, 1, 1, 3, 3, 3])
    Y = np.column_stack([COUNTS, [2, 2, 3, 5, 5, 6, 20, 21, 19]])
    fits, result = fit_many(x, Y, family="negative_binomial"), bootstrap(x, COUNTS, family="negative_binomial", draws=1)
    rows = np.random.default_rng([0, 0]).integers(9, size=9)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        expected = [fit(*data, family="negative_binomial").coef for data in [(x, Y[:, 0]), (x[rows], COUNTS[rows])]]
    assert_allclose([fits.coefs[0], result.coefs[0]], expected, rtol=1e-6)
    assert_allclose(fits.coefs[1], fit(x, Y[:, 1], family="poisson").coef)


@pytest.mark.parametrize(("line", "unit"), [([0, 0], 1), ([3, -2], 1e-7)])
def test_huber_goes_through_the_rows_that_fit_exactly(line, unit):
    x, outliers = np.arange(12), np.array([0, 0, 0, 5, 0, 0, 0, 0, 9, 0, 0, 30])
    with pytest.warns(FitWarning, match="Most rows fit exactly"):
        model = fit(x, unit * (line[0] + line[1] * x + outliers), family="huber")
    assert_allclose(model.coef / unit, line, atol=1e-9)
    assert np.isnan(model.std_errors).all()


@pytest.mark.filterwarnings("ignore:Most rows fit exactly")
def test_hubers_threshold_is_that_of_its_own_residuals_and_no_other_fit_does_better_by_it():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(rng.integers(8, 40), 2))
        y = X @ [1, 2] + rng.standard_cauchy(len(X)) * (rng.random(len(X)) < rng.choice([0.3, 0.5, 1]))
        model = fit(X, y, family="huber")
        threshold, sizes = model.family.parameter, abs(y - model.predict(X))
        assert_allclose(threshold, 1.345 * np.median(sizes) / stats.norm.ppf(0.75), rtol=1e-6, atol=1e-7)
        for other in (0.01, 0.3, 3):
            rival = abs(y - fit(X, y, family="huber", threshold=other).predict(X))
            assert special.huber(threshold, sizes).sum() <= special.huber(threshold, rival).sum() * (1 + 1e-9), seed


@pytest.mark.parametrize("family", [{"family": "huber"}, {"family": "huber", "threshold": 1}, {"family": "gaussian"}])
@pytest.mark.parametrize("penalty", [{}, {"l1": 0.1}, {"l2": 0.1}, {"bounds": (0, None)}], ids=str)
@pytest.mark.filterwarnings("ignore:No standard error")
def test_a_response_that_zero_fits_exactly_from_any_start(family, penalty, rng):
    X, start = rng.normal(size=(12, 2)), 100 * rng.normal(size=3)
    for y, offset in [(np.zeros(12), None), (X[:, 0], X[:, 0])]:
        assert_allclose(fit(X, y, offset=offset, start=start, **family, **penalty).coef, 0)
