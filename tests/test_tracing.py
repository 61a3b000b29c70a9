"""A call sees the user's function as it is now, and equal programs share their compilation."""

import gc
import logging
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.tracing import jitted, traced

ONES, Y = np.ones((2, 1)), np.array([0.0, 10.0])
LEVEL = 0.1


def expectile(t):
    return lambda eta, y: jnp.where(y < eta, 1 - t, t) * (y - eta) ** 2


def global_expectile(eta, y):
    return expectile(LEVEL)(eta, y)


def in_a_loop(t):
    inner = jax.jit(lambda x: x * t.sum())
    return lambda w: jax.lax.fori_loop(0, 1, lambda _, x: inner(x), w)


def forward_rule(t):
    @jax.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda primals, tangents: (same(*primals), t.sum() * tangents[0]))
    return same


def reverse_rule(t):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, cotangent: (t.sum() * cotangent,))
    return same


def rule_on_its_own_value(t):
    return lambda w: forward_rule(2 * t)(w) / 2


# Each makes a function whose slope is the sum of t.
SLOPED = {
    "closure": lambda t: lambda w: (w * t).sum(),
    "jitted": lambda t: jax.jit(lambda w: jax.jit(lambda v: v * t)(w).sum()),
    "jitted in a loop": in_a_loop,
    "custom_jvp": forward_rule,
    "custom_vjp": reverse_rule,
    "a rule on the function's own value": rule_on_its_own_value,
}


def slope(f, w):
    return jax.grad(f)(w)


def compilations(caplog, job):
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        job()
    return sum(record.message.startswith("Compiling") for record in caplog.records)


@pytest.mark.parametrize("size", [1, 1000])  # a small array may stay inside a cached program
@pytest.mark.parametrize("make", SLOPED.values(), ids=SLOPED)
def test_what_a_function_holds_is_seen_and_not_kept(make, size):
    for value in (1, 3):
        t = jnp.full(size, value / size)
        assert_allclose(jitted(slope, traced(make(t), 0.0))(0.0), value, rtol=1e-4)
        held = weakref.ref(t)
        del t
    gc.collect()
    assert held() is None or size == 1


@pytest.mark.parametrize(("name", "size"), [("closure", 7), ("jitted", 8)])
def test_other_arrays_compile_nothing(name, size, caplog):
    def solve(t):
        return jitted(slope, traced(SLOPED[name](t), 0.0))(0.0)

    first, second = jnp.ones(size), jnp.zeros(size)
    assert compilations(caplog, lambda: solve(first)) >= 1
    assert compilations(caplog, lambda: solve(second)) == 0


def test_a_rule_on_the_functions_own_value_steers_a_descent():
    sloped = rule_on_its_own_value(jnp.full(2, 1.5))
    options = {"data": np.ones(4), "batch_size": 2, "steps": 1}
    one = jaxglm.gradient_descent(lambda w, data: sloped(w) * data.mean(), 0.0, 1.0, **options)
    many = jaxglm.sweep(lambda w, data: sloped(w) * data.mean(), 0.0, [1.0], **options)
    assert_allclose([one.params, many.params[0]], -3)


def test_fit_sees_a_jitted_loss_anew():
    fits = [jaxglm.fit(ONES, Y, family=jax.jit(expectile(t)), intercept=False) for t in jnp.array([0.1, 0.9])]
    assert_allclose([model.coef[0] for model in fits], [1, 9], rtol=1e-6)


def test_a_model_keeps_the_functions_that_it_was_fitted_with():
    factor = [2.0]
    family = jaxglm.Family(expectile(0.5), mean=lambda eta: factor[0] * eta)
    model = jaxglm.fit(ONES, Y, family=family, intercept=False)
    factor[0] = 3.0
    assert_allclose(model.predict(np.ones((3000, 1))), 10)


def test_a_global_is_seen_anew(monkeypatch):
    old = jaxglm.objective(ONES, Y, family=global_expectile)
    for level in (0.1, 0.9):
        monkeypatch.setitem(globals(), "LEVEL", level)
        for f in (old, jaxglm.objective(ONES, Y, family=global_expectile)):
            assert_allclose(jaxglm.newton(f, np.zeros(1)).params, 10 * level, rtol=1e-5)
        model = jaxglm.fit(ONES, Y, family=global_expectile, intercept=False)
        assert_allclose(model.coef, 10 * level)
    assert pickle.loads(pickle.dumps(model)).family == model.family


def test_a_loss_may_close_over_tracers():
    def solved(t):
        return jaxglm.newton(jaxglm.objective(ONES, Y, family=jax.jit(expectile(t))), np.zeros(1)).params[0]

    with jax.checking_leaks():
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(solved)))(jnp.array([0.1, 0.9]))
    assert_allclose(values, [1, 9], rtol=1e-5)
    assert_allclose(slopes, 10, rtol=1e-5)


def test_new_data_and_a_new_lambda_compile_nothing(caplog):
    def solve(y):
        solution = jaxglm.newton(lambda w, data: jax.nn.softplus(w) - w * data["y"].mean(), 0.0, data={"y": y})
        assert_allclose(solution.params, np.log(y.mean() / (1 - y.mean())), rtol=1e-5)

    solve(np.array([0.0, 0, 1]))
    assert compilations(caplog, lambda: solve(np.array([0.0, 1, 1]))) == 0
