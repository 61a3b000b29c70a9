"""The pure level promotes no ranks and no types. Tracing shows that, so nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxglm
from jaxglm.penalties import box, group_l1, l1, l2, quadratic

OPTIONS = {"negative_binomial": {"theta": 2.0}, "tweedie": {"power": 1.5}, "huber": {"threshold": 1.0}}


def by_objective(family, *classes, penalty=None):
    def solve(X, y):
        options = {"weights": y + 1, "l2": 0.1, "intercept": True, **OPTIONS.get(family, {})}
        f = jaxglm.objective(X, y, family=family, **options)
        return jaxglm.newton(f, jnp.zeros((X.shape[1] + 1, *classes), X.dtype), penalty=penalty, history=True)

    return solve


def by_function(penalty):
    def loss(w, data):
        return jnp.cosh(data[0] @ w - data[1]).sum()

    return lambda X, y: jaxglm.newton(loss, jnp.zeros(X.shape[1], X.dtype), data=(X, y), penalty=penalty)


JOBS = {
    **{family: (by_objective(family), 3) for family in ["binomial", "gamma", *OPTIONS]},
    "own loss": (by_objective(lambda eta, y: jnp.cosh(eta - y)), 3),
    "classes": (by_objective("multinomial", 3, penalty=group_l1(1, [0, 0, 1]) + l2(1)), 3),
    "many classes": (by_objective("multinomial", 300), 3),
    "wide": (by_objective("poisson", penalty=l1(1)), 1100),
    "a function": (by_function(l1(1) + box(0, 1) + quadratic(np.eye(3))), 3),
    "a wide function": (by_function(None), 1100),
    "least squares": (lambda X, y: jaxglm.least_squares(X, y, weights=y, offset=y, l2=0.1, intercept=True), 3),
    "several responses": (lambda X, y: jaxglm.least_squares(X, X, offset=y), 3),
}


@pytest.mark.parametrize(("solve", "columns"), JOBS.values(), ids=JOBS)
def test_float32_stays_float32_where_float64_is_allowed(solve, columns, x64):
    X, y = jax.ShapeDtypeStruct((8, columns), np.float32), jax.ShapeDtypeStruct((8,), np.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        value, slope = jax.eval_shape(jax.value_and_grad(lambda X, y: solve(X, y).value), X, y)
    assert value.dtype == slope.dtype == np.float32
