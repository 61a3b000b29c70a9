import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxglm
from jaxglm import Status
from tests.problems import irls, problem


def test_it_takes_the_textbook_steps(x64):
    X, y = problem("binomial")
    f = jaxglm.objective(X, y, family="binomial", reduction="sum")
    solution = jaxglm.gradient_descent(f, np.zeros(4), 0.002, steps=7, history=True)
    path = [np.zeros(4)]
    for _ in range(7):
        path.append(path[-1] + 0.002 * X.T @ (y - expit(X @ path[-1])))
    eta = np.array(path) @ X.T
    np.testing.assert_allclose(solution.history.params, path, rtol=1e-12)
    np.testing.assert_allclose(solution.history.values, (np.logaddexp(0, eta) - y * eta).sum(axis=1))
    assert (solution.steps, solution.status) == (7, Status.MAX_STEPS)


@pytest.mark.parametrize(("optimizer", "step_size"), [(partial(optax.sgd, momentum=0.5), 1.0), (optax.lbfgs, 1.0)])
def test_other_optimizers_reach_the_optimum(optimizer, step_size, x64):
    X, y = problem("binomial")
    f = jaxglm.objective(X, y, family="binomial", intercept=True)
    solution = jaxglm.gradient_descent(f, np.zeros(5), step_size, steps=200, optimizer=optimizer)
    np.testing.assert_allclose(solution.params, irls(X, y, "binomial")[0], atol=1e-7)
    assert solution.converged


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_each_run_under_vmap_has_its_own_status_in_any_units(unit, x64):
    def f(w):
        return unit * (((w["a"] - 1) ** 2).sum() + (w["b"] + 2) ** 2)

    solve = partial(jaxglm.gradient_descent, f, {"a": jnp.zeros(2), "b": 0})
    solutions = jax.vmap(solve)(np.array([1e-3, 0.3, 50]) / unit)
    assert solutions.status.tolist() == [Status.MAX_STEPS, Status.CONVERGED, Status.NON_FINITE]
    assert solutions.params["b"][1] == pytest.approx(-2)


def test_derivatives_are_those_of_the_steps():
    slope = jax.grad(lambda size: jaxglm.gradient_descent(lambda w: w**2 / 2, 1.0, size, steps=3).params)(0.25)
    assert slope == pytest.approx(-3 * 0.75**2)


def test_a_schedule():
    solution = jaxglm.gradient_descent(lambda w: w, 0.0, lambda step: 1.0 + step, steps=4)
    assert solution.params == -10


def test_a_closure_is_read_afresh_and_not_kept():
    target = [np.ones(2)]

    def f(w):
        return ((w - target[0]) ** 2).sum()

    for value in (1.0, 5.0):
        target[0] = np.full(2, value)
        np.testing.assert_allclose(jaxglm.gradient_descent(f, np.zeros(2), 0.5, steps=1).params, value)
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "whole number"),
        ({"optimizer": optax.adam(0.1)}, "not optax.adam"),
        ({"step_size": [1]}, "sweep"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.gradient_descent(jnp.square, 1.0, **{"step_size": 0.1} | options)
