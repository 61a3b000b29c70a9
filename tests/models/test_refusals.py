import jax.numpy as jnp
import numpy as np
import pytest

import jaxglm
from tests.problems import problem

X = np.array([[0.0, 1], [1, 0], [2, 2], [3, 4], [4, 5]])
Y = [0, 1, 0, 1, 0]


def changed(array, index, value):
    array = np.array(array, object if isinstance(value, str) else float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [1, 1, -1, 1, 1]}, "weights must be zero or positive, but is -1.0 at row 2"),
        ({"weights": [0] * 5}, "All weights are zero"),
        ({"weights": [1, 0, 1, 0, 1]}, "only one class"),
        ({"weights": "w"}, "not a table"),
        ({"X": changed(X, (3, 1), np.nan)}, "NaN at row 3, column 1"),
        ({"X": changed(X, (3, 1), np.nan), "l2": 1}, "NaN at row 3, column 1"),
        ({"X": changed(X, (2, 0), np.inf), "family": "huber"}, "inf at row 2, column 0"),
        ({"X": changed(X, (2, 0), np.inf), "firth": True}, "inf at row 2, column 0"),
        ({"X": changed(X, (2, 0), np.nan), "family": "poisson", "intercept": False}, "NaN at row 2, column 0"),
        ({"X": np.ma.masked_equal(X, 5)}, "row 4, column 1"),
        ({"X": changed(X, (1, 1), "n/a")}, "'n/a' at row 1, column 1"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": X * 1j}, "complex"),
        ({"X": X[:, :, None]}, "rows × columns"),
        ({"X": X[:0], "y": []}, "no rows"),
        ({"y": changed(Y, 4, np.nan)}, "NaN at row 4"),
        ({"y": ["a", "b", None, "a", "b"]}, "None at row 2"),
        ({"y": ["a", "b", np.nan, "a", "b"]}, "NaN at row 2"),
        ({"y": Y[:4]}, "y has 4 values, but X has 5 rows"),
        ({"y": [1] * 5}, "only one class"),
        ({"y": ["a"] * 5, "family": "multinomial"}, "only one class"),
        ({"y": [0, 1, 2, 1, 0]}, "multinomial"),
        ({"y": [0, 1, 2, 1, 0], "trials": [1] * 5}, "at row 2"),
        ({"y": [0, 1, -2, 1, 0], "family": "poisson"}, "-2.0 at row 2"),
        ({"family": "gamma"}, "positive, but is 0.0 at row 0"),
        ({"family": "poisson", "exposure": [1, 1, -1, 1, 1]}, "exposure must be zero or positive"),
        ({"family": "poisson", "exposure": [1, 0, 1, 1, 1]}, "y must be 0 where the exposure is, but is 1 at row 1"),
        ({"family": "poisson", "y": [0] * 5, "exposure": 0}, "any exposure"),
        ({"X": np.zeros(50_000), "y": np.arange(50_000), "family": "multinomial", "l2": 1}, "at most 10,000 classes"),
        ({"family": "poisson", "trials": [1] * 5}, "exposure="),
        ({"y": [0, "a", 0, "a", 0]}, "mixes types"),
        ({"X": np.zeros(50), "y": np.linspace(2, 3, 50), "family": "multinomial"}, "a measurement"),
        ({"family": "multinomial", "exposure": 2}, "does not apply to the multinomial"),
        ({"family": "multinomial", "offset": 2}, "cannot affect a multinomial"),
        ({"exposure": 2}, "needs the log link"),
        ({"family": 3}, "must be a name"),
        ({"family": lambda eta, y: (eta - y) ** 2, "link": "log"}, "only applies to a built-in"),
        ({"family": "binomal"}, "Did you mean 'binomial'"),
        ({"link": "probbit"}, "Did you mean 'probit'"),
        ({"wieghts": Y}, "Did you mean 'weights'"),
        ({"solver": "newtn"}, "Did you mean 'newton'"),
        ({"covariance": "hc3"}, "Did you mean 'HC3'"),
        ({"theta": 2}, "negative_binomial"),
        ({"family": "tweedie"}, "power="),
        ({"family": "negative_binomial", "theta": -1}, "positive"),
        ({"l2": -1}, "zero or positive"),
        ({"start": [0, 0]}, r"shape \(3,\)"),
        ({"family": lambda eta, y: np.exp(eta) - y}, "jax.numpy"),
        ({"family": lambda eta, y: jnp.stack([eta, y])}, "one number"),
        ({"X": np.zeros((5, 2_000_000), np.int8), "family": "gaussian"}, "GiB of memory"),
    ],
)
def test_bad_input_gets_its_cause(change, message):
    arguments = {"X": X, "y": Y, "family": "binomial"} | change
    with pytest.raises(jaxglm.Error, match=message) as caught:
        jaxglm.fit(arguments.pop("X"), arguments.pop("y"), **arguments)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("row", [0, 40_001])
def test_nan_is_found_inside_and_outside_the_sample(row):
    X, y = problem("binomial", 60_000)
    X[row, 2] = np.nan
    with pytest.raises(ValueError, match=f"row {row}, column 2"):
        jaxglm.fit(X, y, family="binomial")


def test_bad_new_rows():
    model = jaxglm.fit(X, Y, family="binomial")
    with pytest.raises(ValueError, match="3 columns, but the model was fitted on 2"):
        model.predict(np.ones((4, 3)))
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        model.predict(changed(X, (1, 0), np.nan))
    with pytest.raises(ValueError, match="no classes"):
        jaxglm.fit(X, Y, family="gaussian").classify(X)
    assert model.predict(X[:0]).shape == (0,)
