"""What a model cannot answer is refused with the cause."""

import numpy as np
import pandas as pd
import pytest

import jaxglm

DATA = pd.DataFrame({"x": np.arange(12.0) % 5, "g": list("abc") * 4, "y": [1, 0, 3, 2, 5, 1, 0, 4, 2, 6, 1, 3]})


def fitted(formula="y ~ x", **options):
    return jaxglm.fit(formula, DATA, **{"family": "poisson", **options})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fitted().wald_test([[1, 0, 0]]), "needs 2 finite columns"),
        (lambda: fitted().wald_test("x", value=[0, 1]), "has 1 rows"),
        (lambda: fitted(cluster="g").term_tests(DATA), "these are clustered"),
        (lambda: fitted(cluster="g").profile_intervals(DATA), "classical errors"),
        (lambda: fitted(l2=1).mean_intervals(DATA), "covariance='classical'"),
        (lambda: fitted(family="quasi_poisson").prediction_intervals(DATA), "how a response scatters"),
        (lambda: fitted("y ~ 1").marginal_effects(DATA), "no marginal effects"),
        (lambda: fitted(l2=1).marginal_effects(DATA, level=95), "level"),
        (lambda: fitted().average_predictions(DATA, at=[0, 1]), "values by column"),
        (lambda: fitted().average_predictions(DATA, at={"x": []}), "no value for 'x'"),
        (lambda: fitted().average_predictions(DATA[:0]), "no complete rows"),
        (lambda: fitted(weights=DATA.x + 1).score(DATA), "needs weights= too"),
        (lambda: fitted().residuals(DATA, kind="student"), "kind of residual"),
        (lambda: fitted(family="huber").residuals(DATA, kind="pearson"), "does not define pearson"),
        (lambda: fitted("g ~ x", family="multinomial").leverage(DATA), "several predictors"),
        (lambda: fitted(l1=0.1).cooks_distance(DATA), "without a lasso"),
        (lambda: fitted(firth=True).leave_one_out(DATA), "minimum of a loss"),
        (lambda: jaxglm.fit(DATA.x.to_numpy(), DATA.y, family="poisson").score(DATA.x.to_numpy()), "both X and y"),
        (lambda: jaxglm.compare([fitted(), fitted()]), "each as an argument"),
    ],
)
def test_refusal(call, cause):
    with pytest.raises(jaxglm.InputError, match=cause):
        call()
