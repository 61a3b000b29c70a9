"""A formula must give the columns that formulaic gives, and remember them for new rows."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from jaxglm.inputs.intake import intake


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"y": rng.normal(size=n), "x": rng.uniform(1, 5, n), "z": rng.normal(size=n), "k": rng.integers(1, 5, n)}
    columns |= {"a": rng.choice(["p", "q", "r"], n), "b": rng.choice(["v", "u"], n), "flag": rng.random(n) < 0.5}
    return pd.DataFrame(columns | {"größe (cm)": rng.uniform(1, 2, n), "w": rng.normal(size=n)})


def dense(design):
    return design.map(lambda block: block.to_array())


FORMULAS = [
    "y ~ x + a + flag + z",
    "y ~ a * b * C(k)",
    "y ~ a:b + x",
    "y ~ 0 + x + a + b",
    "y ~ 0 + a:b",
    "y ~ a / x + b:z + x:z",
    "y ~ (x + a + b) ** 2",
    "y ~ poly(x, 3):a + bs(z, df=5) + b",
    "y ~ cr(x, df=4, constraints='center') + cc(z, df=3):b",
    "y ~ C(a, Treatment('q')) * x + C(k, contr.SAS)",
    "y ~ C(a, Sum) * b + C(k, contr.poly) + C(b, Helmert):x",
    "y ~ C(a, levels=['r', 'p', 'q']) + C(k // 2) + C(flag)",
    "np.log(x) ~ scale(z) + center(k) + I(z ** 2) + {z * k} + I(a == 'p')",
    "y ~ `größe (cm)` * a + log(`größe (cm)`) + Q('w')",
    "y ~ . - k",
]


@pytest.mark.parametrize("n", [200, 9000])
@pytest.mark.parametrize("formula", FORMULAS)
def test_terms_and_columns_are_formulaics(formula, n):
    data = table(n)
    y, X = formulaic.model_matrix(formula, data, context={})
    problem = intake(formula, data)
    assert list(problem.terms) == list(X.columns)
    expected = X.to_numpy(float)[:, int(problem.intercept) :]
    assert_allclose(dense(problem.design), expected, atol=1e-12)
    assert_allclose(problem.response, y.to_numpy()[:, 0])
    assert_allclose(dense(problem.encoder.encode(data[7:8], {}).design), expected[7:8], atol=1e-12)


@pytest.mark.parametrize("formula", FORMULAS)
def test_new_rows_from_polars_are_encoded_with_what_the_fit_learnt(formula):
    data = table(200)
    new = table(200, seed=1).query("1.5 < x < 4.5 and -1 < z < 1")[:5]  # within the splines' range
    expected = formulaic.model_matrix(formula, data, context={}).rhs.model_spec.get_model_matrix(new)
    problem = intake(formula, pl.from_pandas(data))
    design = problem.encoder.encode(pl.from_pandas(new[new.columns[::-1]]), {}).design
    assert_allclose(dense(design), expected.to_numpy(float)[:, int(problem.intercept) :], atol=1e-12)
