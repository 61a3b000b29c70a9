import jax
import numpy as np
import pytest
import scipy.sparse

import jaxglm
from jaxglm import margins

Z = np.array([-30.0, -2.0, -0.5, 0.0, 0.5, 1.0, 3.0, 30.0])
FORMULAS = {
    "zero_one": 1.0 * (Z <= 0),
    "logistic": np.logaddexp(0, -Z) / np.log(2),
    "hinge": np.maximum(0, 1 - Z),
    "squared_hinge": np.maximum(0, 1 - Z) ** 2,
    "exponential": np.exp(-Z),
    "squared": (1 - Z) ** 2,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_each_loss_follows_its_formula_and_bounds_the_error(name, x64):
    losses = np.asarray(jax.jit(getattr(margins, name))(np.append(Z, np.nan)))
    np.testing.assert_allclose(losses, np.append(FORMULAS[name], np.nan), rtol=1e-14)
    assert (losses[:-1] >= (Z <= 0)).all()


def test_logistic_derivatives_at_zero_and_in_both_tails(x64):
    assert jax.grad(margins.logistic)(0.0) == pytest.approx(-0.5 / np.log(2))
    curvatures = jax.jit(jax.vmap(jax.hessian(margins.logistic)))(np.array([-45.0, 45.0]))
    np.testing.assert_allclose(curvatures, 2.862519e-20 / np.log(2), rtol=1e-6)


def test_empirical_risk(rng, x64):
    X, w, positive = rng.normal(size=(50, 3)), rng.normal(size=3), rng.random(50) < 0.5
    for y in (positive, 1 * positive, 2.0 * positive - 1):
        assert margins.empirical_risk(w, X, y) == pytest.approx(((X @ w > 0) != positive).mean())
    in_nats = jaxglm.objective(X, positive, family="binomial")(w)
    assert margins.empirical_risk(w, X, positive, margins.logistic) == pytest.approx(in_nats / np.log(2))
    assert margins.empirical_risk(0 * w, X, positive) == 1
    assert np.isnan(margins.empirical_risk(w, X, 1 + positive))
    with pytest.raises(AssertionError, match="one label for each row"):
        margins.empirical_risk(w, X, positive[:, None])
    with pytest.raises(jaxglm.InputError, match="toarray"):
        margins.empirical_risk(w, scipy.sparse.csr_array(X), positive)
