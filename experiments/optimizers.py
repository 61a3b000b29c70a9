"""Gradient descent, momentum and Adam, each at its best step size, against Newton's method."""

import timeit
from functools import partial

import jax
import numpy as np
import optax
from scipy.special import expit

import jaxglm
from experiments import Result, panels

OPTIMIZERS = {"gradient descent": optax.sgd, "momentum": partial(optax.sgd, momentum=0.9), "Adam": optax.adam}
STEPS, FLOOR = 500, 1e-16


def run() -> Result:
    rng = np.random.default_rng(0)
    n, p = 1000, 20
    X = rng.multivariate_normal(np.zeros(p), 0.9 ** abs(np.arange(p)[:, None] - np.arange(p)), n)
    f, w0 = jaxglm.objective(X, rng.random(n) < expit(X @ rng.normal(size=p) / 2), family="binomial"), np.zeros(p)

    sweeps = jaxglm.sweep(f, w0, steps=STEPS, optimizer=OPTIMIZERS)
    solvers = {
        name: partial(jaxglm.gradient_descent, f, w0, sweeps[name].best_step_size, steps=STEPS, optimizer=optimizer)
        for name, optimizer in OPTIMIZERS.items()
    }
    solvers["Newton"] = partial(jaxglm.newton, f, w0)
    solutions = {name: jax.device_get(solve(history=True)) for name, solve in solvers.items()}
    best = solutions["Newton"]

    figure, (by_steps, by_time, quadratic) = panels(3)
    numbers = {}
    for name, solution in solutions.items():
        excess = np.maximum(solution.history.values[: solution.steps + 1] - best.value, FLOOR)
        repeats = timeit.repeat(lambda solve=solvers[name]: jax.block_until_ready(solve(history=True)), number=1)
        milliseconds = 1e3 * min(repeats) / solution.steps
        by_steps.loglog(np.arange(1, len(excess)), excess[1:], label=name)
        by_time.loglog(milliseconds * np.arange(1, len(excess)), excess[1:], label=name)
        numbers[name] = {
            "step_size": sweeps[name].best_step_size if name in sweeps else None,
            "steps_to_1e-8": int(np.argmax(excess < 1e-8)) or None,
            "milliseconds_a_step": milliseconds,
        }
    by_steps.set(xlabel="step", ylabel="loss − minimum", title="By steps")
    by_time.set(xlabel="milliseconds", ylabel="loss − minimum", title="By time")
    by_steps.legend()

    errors = np.linalg.norm(best.history.params[: best.steps] - best.params, axis=1)
    errors = errors[errors > 1e-13]
    quadratic.loglog(errors[:-1], errors[1:], "o-", color="C3", label="Newton")
    quadratic.loglog(errors[:-1], errors[:-1] ** 2, "k--", linewidth=1, label="error²")
    quadratic.set(xlabel="error ‖w − w*‖", ylabel="error after the next step", title="Each step squares the error")
    quadratic.legend()
    return figure, numbers | {"newton_errors": errors}
