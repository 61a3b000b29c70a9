import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import multivariate_normal, norm

import jaxglm
from jaxglm import bayes

COVARIANCE = np.array([[2, 0.9], [0.9, 1]])


@pytest.mark.parametrize("prior", [0.5, 0.15])
def test_two_gaussians_have_their_closed_form(prior):
    gap = np.array([1.0, -0.5])
    separation, log_odds = np.sqrt(gap @ np.linalg.solve(COVARIANCE, gap)), np.log(prior / (1 - prior))
    errors = norm.cdf(-separation / 2 + np.array([1, -1]) * log_odds / separation)
    truth = bayes.GaussianClasses([[3, 3], 3 + gap], covariance=COVARIANCE, priors=[1 - prior, prior])
    assert_allclose(truth.risk(), errors @ [1 - prior, prior], atol=5e-5)
    X, y = truth.sample(100_000)
    assert_allclose([np.mean(truth.classify(X) != y), y.mean()], [truth.risk(), prior], atol=0.005)


def test_separate_variances():
    truth = bayes.GaussianClasses([0, 0], covariance=[[[1]], [[4]]])
    edge = np.sqrt(8 * np.log(2) / 3)  # where the densities cross
    assert_allclose(truth.risk(), norm.sf(edge) + norm.cdf(edge / 2) - 0.5, atol=1e-5)


def test_posterior_and_samples_of_three_classes():
    means, covariances, priors = [[0, 0], [2, 0], [0, 2]], [COVARIANCE, np.eye(2), COVARIANCE / 3], [0.2, 0.3, 0.5]
    truth = bayes.GaussianClasses(means, covariance=covariances, priors=priors)
    X, y = truth.sample(60_000, seed=1)
    joint = (
        np.column_stack([multivariate_normal(m, c).pdf(X) for m, c in zip(means, covariances, strict=True)]) * priors
    )
    assert_allclose(truth.predict_proba(X), joint / joint.sum(axis=1, keepdims=True))
    assert_allclose([np.cov(X[y == c].T) for c in range(3)], covariances, atol=0.06)
    assert (truth.sample(60_000, seed=1)[0] == X).all()
    assert (truth.sample(60_000, seed=2)[0] != X).all()


def test_logistic_model():
    truth = bayes.LogisticModel([0.5, 1, -2], covariance=COVARIANCE)
    spread = np.sqrt(np.array([1, -2]) @ COVARIANCE @ [1, -2])
    assert_allclose(
        truth.risk(), quad(lambda z: expit(-abs(z)) * norm.pdf(z, 0.5, spread), -20, 20, points=[0])[0], 1e-3
    )
    model = jaxglm.fit(*truth.sample(20_000), family="binomial")
    assert (abs(model.coef - truth.coef) < 4 * model.std_errors).all()
    assert 0 <= truth.excess_risk(model) < 1e-3


def test_excess_risk_of_a_misplaced_threshold():
    truth, at_half = bayes.GaussianClasses([-1, 1]), jaxglm.nearest_neighbors([0, 1], [0, 1], k=1)
    assert_allclose(truth.excess_risk(at_half), (norm.cdf(-1.5) + norm.cdf(-0.5)) / 2 - norm.cdf(-1), atol=1e-4)
    assert truth.excess_risk(truth) == 0


def test_no_rule_beats_the_bayes_rule_under_any_costs(rng, x64):
    P, costs = rng.dirichlet(np.ones(3), 4), rng.random((3, 3))
    rules = np.indices([3] * 4).reshape(4, -1).T
    risks = jax.jit(jax.vmap(lambda rule: bayes.risk(P, rule, costs=costs)))(rules)
    assert_allclose(risks, [np.mean([p @ costs[:, c] for p, c in zip(P, rule, strict=True)]) for rule in rules])
    assert_allclose(bayes.risk(P, costs=costs), risks.min())
    assert jax.jit(bayes.decide)(P, costs=costs).tolist() == rules[risks.argmin()].tolist()


def test_risk_takes_lists_and_whole_numbers_and_only_class_indices():
    assert bayes.risk([[1, 0]], [True], costs=[[0, 0.5], [0.5, 0]]) == 0.5
    assert np.isnan(bayes.risk([[0.2, 0.8], [0.9, 0.1]], [1, -1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bayes.GaussianClasses([[0, 1]]), "at least two classes"),
        (lambda: bayes.GaussianClasses([0, np.nan]), "NaN"),
        (lambda: bayes.GaussianClasses([0, 1], covariance=0), "not positive definite"),
        (lambda: bayes.GaussianClasses(np.eye(2), covariance=[[1, 0], [0.5, 1]]), "not symmetric"),
        (lambda: bayes.GaussianClasses(np.eye(2), covariance=[1, 2]), "must be a number"),
        (lambda: bayes.GaussianClasses([0, 1], priors=[1, 1]), "sum to 1"),
        (lambda: bayes.LogisticModel([1]), "intercept and then the slopes"),
        (lambda: bayes.LogisticModel([0, 1]).sample(0), "whole number"),
        (lambda: bayes.LogisticModel([0, 1]).classify(np.eye(2)), "rows × 1"),
        (lambda: bayes.LogisticModel([0, 1]).risk(jaxglm.nearest_neighbors([0, 1], [-1, 1], k=1)), "labels"),
        (lambda: bayes.risk(np.array([0.2, 0.8])), "rows × classes"),
        (lambda: bayes.risk(np.eye(2), [1]), "each of 2 rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jaxglm.InputError, match=message):
        call()
