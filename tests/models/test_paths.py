"""Penalty paths and cross-validation."""

import io
import sys
import time

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold

from jaxglm import FitWarning, InputError, fit, fit_path, progress
from jaxglm.design.dense import Dense
from jaxglm.estimation.setup import prepare
from jaxglm.families.lookup import resolve
from jaxglm.inputs.intake import intake
from jaxglm.models import paths
from jaxglm.models.folds import make_folds
from tests.optimality import violation
from tests.problems import FAMILIES, problem, response


def with_noise(family, n=200, p=30):
    """Only three columns matter, so the best penalty is inside the grid."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, p))
    return X, response(family, X[:, :3], rng)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("n", "p", "ratio"), [(150, 10, 1.0), (50, 700, 1.0), (50, 700, 0.5)])
def test_every_point_is_optimal(family, n, p, ratio):
    X, y = problem(family, n, p)
    path = fit_path(X, y, family=family, l1_ratio=ratio, penalties=15, folds=None)
    for penalty, coef in zip(path.penalties, path.coefs, strict=True):
        assert violation(coef, X, y, family, penalty * ratio, penalty * (1 - ratio)) < 1e-7
    assert path.n_nonzero[0] == 0 < path.n_nonzero[1]


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_points_of_a_tall_path_share_passes_and_stay_optimal(family):
    X, y = problem(family, 20_000, 60)
    path = fit_path(X, y, family=family, penalties=25, folds=None)
    assert max(violation(c, X, y, family, s) for s, c in zip(path.penalties, path.coefs, strict=True)) < 1e-7


def test_tall_least_squares_reads_x_only_at_the_start(rng, monkeypatch):
    X, y = problem("gaussian", 3000, 8)
    X, weights, offset = np.column_stack([X, X[:, 0], 0 * y]), rng.integers(0, 3, 3000), rng.normal(size=3000)
    heights, run = [], Dense.run
    monkeypatch.setattr(Dense, "run", lambda x, *job: heights.append(x.shape[0]) or run(x, *job))
    path = fit_path(X, y + offset, family="gaussian", weights=weights, offset=offset, folds=None)
    assert 0 < heights.count(3000) < 8
    for penalty, coef in zip(path.penalties, path.coefs, strict=True):
        assert violation(coef, X, y, "gaussian", penalty, weights=weights) < 1e-10


def test_a_column_that_screening_overlooks_still_enters(rng):
    X = rng.normal(size=(80, 2000))
    X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
    y = X[:, 0] - X[:, 1] * (X[:, 0] @ X[:, 1]) / (X[:, 1] @ X[:, 1])  # uncorrelated with x1, which it needs
    path = fit_path(X, y, family="gaussian", penalties=8, min_ratio=1e-3, folds=None)
    assert max(violation(c, X, y, "gaussian", s) for s, c in zip(path.penalties, path.coefs, strict=True)) < 1e-9


def test_agrees_with_scikit_learn():
    from sklearn.linear_model import LassoCV

    X, y = with_noise("gaussian")
    grid = abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, 1e-2, 20)
    peer = LassoCV(alphas=grid, cv=KFold(4), tol=1e-13, max_iter=10_000).fit(X, y)
    path = fit_path(X, y, family="gaussian", penalties=20, min_ratio=1e-2, folds=KFold(4).split(X))
    assert_allclose(path.penalties, grid)
    assert_allclose(path.fold_losses, peer.mse_path_.T, rtol=1e-7)
    assert_allclose(path.best.coef, np.append(peer.intercept_, peer.coef_), atol=1e-8)


def test_folds_are_fits_that_never_see_their_held_out_rows(rng):
    X, y = with_noise("poisson")
    labels, weights, exposure = np.arange(200) % 3, rng.integers(0, 3, 200), rng.uniform(0.8, 1.2, 200)
    options = {"family": "poisson", "standardize": True}
    path = fit_path(X, y, penalties=12, folds=labels, weights=weights, exposure=exposure, **options)
    for fold in range(3):
        out = labels == fold
        model = fit(X[~out], y[~out], l1=path.penalties[3], weights=weights[~out], exposure=exposure[~out], **options)
        mean = model.predict(X[out], exposure=exposure[out])
        deviances = 2 * (y[out] * np.log(np.maximum(y[out], 1) / mean) - y[out] + mean)
        assert_allclose(path.fold_losses[fold, 3], np.average(deviances, weights=weights[out]), rtol=1e-7)


def test_a_held_out_row_with_an_impossible_mean_has_no_veto():
    rng = np.random.default_rng(3)
    X, labels = rng.normal(size=(300, 8)), np.arange(300) % 3
    y = rng.random(300) < np.minimum(np.exp(-1.1 + X[:, :3] @ [0.4, -0.3, 0.25]), 0.95)
    options = {"family": "binomial", "link": "log", "penalties": [0.2, 0.1, 0.04, 0.001]}
    path, out = fit_path(X, y, folds=labels, **options), labels == 0
    assert np.isfinite(path.losses).all() and path.best.coef[1:4].all()
    coef = fit_path(X[~out], y[~out], folds=None, **options).coefs[-1]
    risks = np.exp(coef[0] + X[out] @ coef[1:])
    assert risks.max() > 1
    risks[risks > 1] = y[~out].mean() ** (1 / 200)
    assert_allclose(path.fold_losses[0, -1], -2 * np.log(np.where(y[out], risks, 1 - risks)).mean(), rtol=1e-6)


@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_the_choices_are_fitted_models(family):
    X, y = with_noise(family, 300)
    X = X + 1000
    path = fit_path(X, y, family=family, l1_ratio=0.9, penalties=15, min_ratio=0.01)
    assert_allclose(path.loss_errors, path.fold_losses.std(axis=0, ddof=1) / 5**0.5)
    within = path.losses <= path.losses.min() + path.loss_errors[path.losses.argmin()]
    assert path.best_penalty == path.penalties[path.losses.argmin()]
    assert path.one_se_penalty == path.penalties[within].max()
    for model, penalty in ((path.best, path.best_penalty), (path.one_se, path.one_se_penalty)):
        alone = fit(X, y, family=family, l1=0.9 * penalty, l2=0.1 * penalty)
        assert_allclose(model.predict_proba(X), alone.predict_proba(X), atol=1e-6)
        assert_allclose(model.deviance, alone.deviance, rtol=1e-7)
    assert "one standard error" in repr(path)


def test_a_ridge_path():
    X, y = with_noise("gaussian")
    path = fit_path(X, y, family="gaussian", l1_ratio=0, penalties=12)
    centred = X - X.mean(axis=0)
    expected = np.linalg.solve(centred.T @ centred + 200 * path.best_penalty * np.eye(30), centred.T @ y)
    assert_allclose(path.best.coef[1:], expected, atol=1e-9)


def test_folds_spread_classes_and_keep_groups_together(rng):
    y, groups = np.arange(200) < 10, rng.integers(40, size=200)
    setup = prepare(intake(np.zeros(200), y), resolve("binomial"))
    assert [y[fold.held_out].sum() for fold in make_folds(setup, 5, None, 0)] == [2] * 5
    grouped = make_folds(setup, 5, groups, 0)
    assert sorted(np.concatenate([fold.held_out for fold in grouped])) == list(range(200))
    for fold in grouped:
        assert not set(groups[fold.held_out]) & set(groups[fold.training > 0])
        assert y[fold.held_out].any()


def test_a_formula_with_groups_and_missing_rows():
    X, y = with_noise("gaussian", p=12)
    data = pd.DataFrame(X).add_prefix("x").assign(y=y, site=[f"s{row % 20}" for row in range(200)])
    data.loc[3, "x1"] = np.nan
    with pytest.warns(FitWarning, match="Dropped 1"):
        path = fit_path("y ~ .", data, family="gaussian", groups="site", penalties=12)
    kept = data.dropna()
    same = fit_path(kept.iloc[:, :12].to_numpy(), kept.y, family="gaussian", groups=kept.site, penalties=12)
    assert_allclose(path.losses, same.losses)


@pytest.mark.parametrize(("penalties", "edge"), [([0.5, 0.3], "smallest"), ([1e-2, 1e-3], "largest")])
def test_the_edge_of_the_grid_is_reported(penalties, edge):
    with pytest.warns(FitWarning, match=f"edge of the grid: it is the {edge}"):
        fit_path(*with_noise("gaussian"), family="gaussian", penalties=penalties)


def test_a_growing_active_set_compiles_nothing(caplog):
    X, y = problem("binomial", 60, 900)
    fit_path(X, y, family="binomial", penalties=10, min_ratio=0.9, folds=None)
    with jax.log_compiles():
        path = fit_path(X, y, family="binomial", penalties=40, folds=None)
    assert path.n_nonzero[-1] > 25 and "Compiling" not in caplog.text


def test_progress_shows_on_a_terminal_and_work_can_be_interrupted(monkeypatch):
    terminal, follow = io.StringIO(), paths.follow
    terminal.isatty = lambda: True

    def interrupted(*arguments):
        yield next(follow(*arguments))
        time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(paths, "follow", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_path(*with_noise("gaussian"), family="gaussian")
    assert "Penalty path" in terminal.getvalue() and not progress._showing.locked()


def test_plots_show_the_path():
    path = fit_path(*with_noise("gaussian"), family="gaussian", penalties=12)
    lines = {line.get_label(): line for line in path.plot().lines}
    assert_allclose(lines["x0"].get_ydata(), path.coefs[:, 1])
    assert lines["penalty: best"].get_xdata()[0] == path.best_penalty
    assert_allclose(path.plot_validation().lines[0].get_ydata(), path.losses)
    plt.close("all")
    with pytest.raises(InputError, match="not cross-validated"):
        fit_path(*with_noise("gaussian"), family="gaussian", penalties=3, folds=None).plot_validation()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 2}, "l1_ratio=2"),
        ({"penalties": [0.1, 0]}, "positive"),
        ({"penalties": 0}, "at least 1"),
        ({"folds": 1}, "from 2 to the 200 rows"),
        ({"folds": np.zeros(200)}, "at least two folds"),
        ({"folds": [0, 1]}, "folds has 2 values"),
        ({"groups": np.arange(200) % 3}, "the 3 groups"),
        ({"folds": [([0, 500], [1])] * 2}, "below 200"),
        ({"folds": problem("binomial")[1]}, "no rows of class"),
        ({"folds": KFold(3)}, r"splitter\.split"),
        ({"seed": -1}, "seed=-1"),
        ({"fold": 3}, "Did you mean 'folds'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        fit_path(*problem("binomial"), family="binomial", **options)
