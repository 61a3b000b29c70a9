"""`ns` and `cut`, against R 4's own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.errors import InputError
from jaxglm.inputs.intake import intake

DATA = pd.DataFrame({"x": [0, 0, 0, 0, 0, 1.5, 2, 3.25, 5, 8, 13, 21, 34], "y": np.arange(13.0) % 5})
NEW = {"x": [-3, 4, 40]}
# predict(ns(x, ...), c(-3, 4, 40))
SPLINES = {
    "": [[-0.070745623], [0.094327497], [0.94327497]],
    "2": [[-0.20382782, 0.10500221], [0.24624798, -0.11448871], [0.090961732, 1.2258682]],
    "df=4": [
        [0, 1.4525198, -3.2402366, 1.7877167],
        [0.73655914, 0.015982538, 0.16663159, -0.091216281],
        [0, -0.48420221, 0.3878357, 1.0963665],
    ],
    "df=6": [
        [0, 0, 0, 5.4976366, -13.089611, 7.5919744],
        [0.014773777, 0.62618691, 0.35146355, 0.0066923866, 0.0021032643, -0.0012198933],
        [0, 0, 0, -0.53701745, 0.42147012, 1.1155473],
    ],
    "knots=[9, 3], include_intercept=True": [
        [-1.0750421, -0.47301692, 1.0595579, -0.58654098],
        [0.68344411, -0.022265814, 0.20181161, -0.11162113],
        [0, -0.49576451, 0.39051249, 1.105252],
    ],
    "df=3, lower_bound=1, upper_bound=20": [
        [0.62101373, -1.3824948, 0.76148112],
        [-0.15881933, 0.66111737, -0.3632076],
        [-2.1478892, 0.49589619, 2.651993],
    ],
}


@pytest.mark.parametrize("options", SPLINES)
def test_a_natural_spline_is_rs_after_saving(options, tmp_path):
    jaxglm.fit(f"y ~ 0 + ns(x, {options})", DATA, family="gaussian").save(tmp_path / "model.json")
    encoder = jaxglm.load(tmp_path / "model.json").encoder
    assert_allclose(encoder.encode(NEW, {}).design.to_array(), SPLINES[options], rtol=1e-7, atol=1e-12)
    assert encoder.terms[0] == "ns(x)[1]"


def test_splines_keep_their_options_where_their_short_names_would_clash():
    terms = intake("y ~ ns(x, 1) + ns(x, 2) + bs(log(x + 1), df=3)", DATA).terms
    assert terms[1:5] == ("ns(x, 1)[1]", "ns(x, 2)[1]", "ns(x, 2)[2]", "bs(log(x + 1))[1]")


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("[0, 2, 13, Inf]", {"(0,2]": 2, "(2,13]": 4, "(13,Inf]": 2}),
        ("[0, 2, 13], include_lowest=True", {"[0,2]": 7, "(2,13]": 4}),
        ("[0, 2, 13], right=False, include_lowest=True", {"[0,2)": 6, "[2,13]": 5}),
        ("3", {"(-0.034,11.3]": 10, "(11.3,22.7]": 2, "(22.7,34]": 1}),
        ("breaks=[-np.inf, 1, np.inf], labels=['none', 'any']", {"none": 5, "any": 8}),
    ],
)
def test_cut_makes_rs_levels(options, counts):
    problem = intake(f"y ~ 0 + cut(x, {options})", DATA)
    assert [term.split(")[", 1)[1][:-1] for term in problem.terms] == list(counts)
    assert problem.design.to_array().sum(axis=0).tolist() == list(counts.values())


def test_a_saved_cut_keeps_its_breaks_and_has_no_prediction_beyond_them(tmp_path):
    jaxglm.fit("y ~ cut(x, 3) + cut(x, [-Inf, 1, np.inf])", DATA, family="gaussian").save(tmp_path / "model.json")
    assert_allclose(jaxglm.load(tmp_path / "model.json").predict({"x": [15, 30, 40]}), [0.5, 2, np.nan])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ns(x, df=0)", "positive whole number"),
        ("ns(x, knots=[50])", "strictly between 0 and 34"),
        ("ns(x, df=5000)", "limit is 1,000"),
        ("cut(x, [1, 1])", "different breaks"),
        ("cut(x, 1)", "two or more intervals"),
        ("cut(x, c(0, 5))", "Write a list"),
    ],
)
def test_refusals(term, message):
    with pytest.raises(InputError, match=message):
        intake(f"y ~ {term}", DATA)
