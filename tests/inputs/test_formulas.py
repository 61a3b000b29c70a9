"""A formula must give the columns that formulaic gives, and remember them for new rows."""

import pickle
import re

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.errors import InputError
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
    assert list(problem.terms) == [re.sub(r", df=[^)]*", "", name) for name in X.columns]
    expected = X.to_numpy(float)[:, int(problem.intercept) :]
    assert_allclose(dense(problem.design), expected, atol=1e-12)
    assert_allclose(problem.response, y.to_numpy()[:, 0])
    assert_allclose(dense(problem.encoder.encode(data[7:8], {}).design), expected[7:8], atol=1e-12)


@pytest.mark.parametrize("formula", FORMULAS)
def test_new_rows_from_polars_are_encoded_with_what_the_fit_learnt(formula):
    pl, data = pytest.importorskip("polars"), table(200)
    new = table(200, seed=1).query("1.5 < x < 4.5 and -1 < z < 1")[:5]  # within the splines' range
    expected = formulaic.model_matrix(formula, data, context={}).rhs.model_spec.get_model_matrix(new)
    problem = intake(formula, pl.from_pandas(data))
    design = problem.encoder.encode(pl.from_pandas(new[new.columns[::-1]]), {}).design
    assert_allclose(dense(design), expected.to_numpy(float)[:, int(problem.intercept) :], atol=1e-12)


@pytest.mark.parametrize("seed", range(30))
def test_any_interactions_leave_out_the_levels_that_formulaic_does(seed):
    rng, data = np.random.default_rng(seed), table(40)
    terms = [":".join(rng.permutation(["a", "b", "C(k)", "C(flag)", "x"])[: rng.integers(1, 5)]) for _ in range(4)]
    formula = f"y ~ {seed % 2} + {' + '.join(terms)}"
    spec = formulaic.model_matrix(formula, data, context={}).rhs.model_spec
    problem = intake(formula, data)
    assert problem.terms == spec.column_names
    found = {name: problem.encoder.terms[columns] for name, columns in problem.encoder.term_columns.items()}
    assert found == {str(term): spec.column_names[at] for term, at in spec.term_slices.items() if term.degree}


@pytest.mark.parametrize(
    "terms", ["(x + z + k + w) ** 3", "(x:z + k + w * z) ^ 2", "(w + x) ** 5", "(x + z) * (k + w)"]
)
def test_crossed_terms_come_in_formulaics_order(terms):
    assert intake(f"y ~ {terms}", table(9)).terms[1:] == tuple(map(str, formulaic.Formula(terms)))[1:]


def test_a_high_power_of_terms_is_not_multiplied_out(rng):
    data = dict(zip("yabcdefgh", rng.normal(size=(9, 3)), strict=True))
    power, crossed = (intake(f"y ~ {terms}", data).terms for terms in (". ** 7", "a*b*c*d*e*f*g*h - a:b:c:d:e:f:g:h"))
    assert len(power) == 255 and set(power) == set(crossed)


@pytest.mark.parametrize(
    ("terms", "limit"),
    [
        (f"({' + '.join(f'c{i}' for i in range(26))}) ** 12", "50,000"),
        (" * ".join(f"c{i}" for i in range(26)), "50,000"),
        ("bs(x, df=30000)", "1,000"),
        ("poly(x, 5000)", "1,000"),
        ("C(id, Sum)", "2,000"),
        ("C(id):C(-id)", "10,000,000"),
    ],
)
def test_too_many_columns_are_refused_with_the_limit(terms, limit):
    with pytest.raises(InputError, match=f"(limit is|at most) {limit}"):
        intake(f"y ~ {terms}", table(20_000).assign(id=np.arange(20_000)))


@pytest.mark.parametrize("name", ["g", "class", "None", "CO₂", "m²", "Nº", "µg", "a.in", "x₁.b"])
def test_any_name_may_be_quoted_in_an_expression(name, tmp_path):
    data = table(30)[["y", "k", "z"]].rename(columns={"k": name, "z": "No"})
    for terms, columns in [("log(`{}`)", np.log(data[[name]])), ("C(`{}`)", data[[name]].values == [2, 3, 4])]:
        jaxglm.fit(f"y ~ {terms.format(name)}", data, family="gaussian").save(tmp_path / "model.json")
        model, X = jaxglm.load(tmp_path / "model.json"), np.c_[np.ones(30), columns]
        assert model.terms[1].startswith(terms.format(name))
        assert_allclose(model.predict(data), X @ np.linalg.lstsq(X, data.y)[0])
    assert intake(f"log(`{name}`) ~ .", data).terms == ("Intercept", "y", "No")


def test_a_level_with_unpaired_brackets_can_be_named(tmp_path):
    data = {"x": [1, 1, 5, 5, 9, 9], "band": ["(0,2]"] * 2 + ["2) mid"] * 2 + ["[7"] * 2, "y": [1, 3, 6, 8, 20, 22]}
    for terms in [
        "C(cut(x, [0, 2, 7, 9]), Treatment('(2,7]'))",
        "C(band, Treatment('2) mid'))",
        "I(band == '(0,2]') + I(band == '[7')",
    ]:
        jaxglm.fit(f"y ~ {terms}", data, family="gaussian").save(tmp_path / "model.json")
        model = jaxglm.load(tmp_path / "model.json")
        np.testing.assert_allclose(model.coef, [7, -5, 14])
        assert model.terms[1].startswith(terms[:18])


@pytest.mark.parametrize("formula", [FORMULAS[0], *FORMULAS[9:], "y ~ ns(x, df=3) + cut(z, 3) | a"])
def test_a_model_of_a_formula_can_be_pickled(formula):
    data = table(200)
    model = jaxglm.fit(formula, data, family="gaussian")
    expected = model.predict(data)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(data), expected, rtol=0)


@pytest.mark.parametrize("term", ["scale({})", "center({})", "poly({}, 2)", "bs({}, df=4)", "ns({}, df=2)"])
def test_a_transform_does_not_learn_from_infinite_values(term):
    data = table(50)
    with pytest.raises(InputError, match=f"infinite values, .* and {sum(data.k == 1)} of its 50 rows"):
        jaxglm.fit("y ~ " + term.format("log(k - 1)"), data, family="gaussian")


@pytest.mark.parametrize(("term", "remedy"), [("(1 | a)", "no random effects"), ("I(C(k))", "around a whole factor")])
def test_a_misplaced_bar_or_mark_gets_its_remedy(term, remedy):
    with pytest.raises(InputError, match=remedy):
        jaxglm.fit(f"y ~ x + {term}", table(20), family="gaussian")
