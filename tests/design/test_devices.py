"""Rows on devices: the path that a GPU takes, several devices in one process, and two processes on loopback."""

import os
import re
import socket
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.design import compiled
from jaxglm.design.dense import Dense
from tests import accelerator
from tests.problems import problem


def start(*arguments):
    command = [sys.executable, "-m", "tests.on_devices", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | {"JAX_PLATFORMS": "cpu"}, **pipes)


def outcomes(*processes):
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_processes(job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return outcomes(start(port, 0, job), start(port, 1, job))


def test_several_devices_agree_with_one():
    ((output, code),) = outcomes(start("local"))
    assert code == 0 and "finished" in output, output


def test_two_processes_with_their_own_rows_agree_with_one():
    for output, code in two_processes("agree"):
        assert code == 0 and "finished" in output, output


@pytest.mark.parametrize("dying", [0, 1])
def test_if_one_process_dies_the_other_fails(dying):
    output, code = two_processes(f"die{dying}")[1 - dying]
    assert code != 0 and "sharded" in output and "finished" not in output, output


def test_the_watch_sees_every_way_of_fetching():
    x, square = accelerator.put(np.arange(10.0, dtype=np.float32)), jax.jit(lambda x: x @ x)
    with accelerator.watched() as record:
        np.asarray(x), np.exp(x), jax.device_get(x), x.tolist(), float(square(x))
    assert (record.fetched, record.compilations) == ([40, 40, 40, 40, 4], 1)


N = 20_011  # a mask of these rows is larger than anything else that a job fetches


def on_both(job, X, *columns):
    """The job's result for NumPy data, and for the same data on a device, from which it may fetch no rows."""
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        plain, placed = job(X, *columns), accelerator.put(X, *columns)
        with accelerator.watched() as record:
            result = job(*placed)
    assert max(record.fetched) < N
    return result, plain, record


@pytest.mark.parametrize(
    "options",
    [
        {"family": "multinomial", "covariance": "HC1"},
        {"family": "binomial", "firth": True},
        {"family": "binomial", "l1": 0.02, "standardize": True},
        {"family": "gaussian", "solver": "gradient_descent"},
        {"family": "gamma", "intercept": False},
    ],
    ids=str,
)
def test_every_solver_runs_on_a_device(options):
    model, plain, _ = on_both(partial(jaxglm.fit, **options), *problem(options["family"], N, 3))
    assert_allclose(model.coef, plain.coef, atol=1e-7)
    assert plain.std_errors is None or np.allclose(model.std_errors, plain.std_errors, equal_nan=True)


def test_separated_and_nearly_collinear_columns_on_a_device():
    X, y = problem("binomial", N, 2)
    X = np.column_stack([X, X[:, 0] + 1e-6 * X[:, 1] ** 2, 2 * X[:, 1], y * (np.arange(N) % 3) * abs(X[:, 0])])
    model, plain, _ = on_both(partial(jaxglm.fit, family="binomial"), X, y)
    assert (model.aliased, model.separated) == (["x3"], ["x4"])
    assert_allclose([model.coef, model.std_errors], [plain.coef, plain.std_errors], rtol=1e-5)


def test_a_cross_validated_path_on_a_device():
    job = partial(jaxglm.fit_path, family="binomial", penalties=12, folds=2, min_ratio=0.01)
    path, plain, record = on_both(job, *problem("binomial", N, 5))
    assert_allclose(path.coefs, plain.coefs, atol=1e-6)
    assert_allclose(path.fold_losses, plain.fold_losses, rtol=1e-7)
    assert len(record.passes_over(N)) < 3 * 3 * 12  # the penalties share their passes


def test_many_classes_on_a_device_hold_one_block(rng):
    X, y = rng.normal(size=(N, 4)), rng.integers(60, size=N)
    model, plain, record = on_both(partial(jaxglm.fit, family="multinomial", l2=1e-3), X + 0.02 * y[:, None], y)
    assert_allclose(model.coef, plain.coef, atol=1e-6)
    assert record.scratch < N * 60 * 8 / 4 and record.compilations <= 12 and len(record.passes) < 40


def test_a_tall_product_goes_in_batches(rng, monkeypatch, x64):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X, h = rng.normal(size=(40_003, 3)), rng.normal(size=40_003)
    gram = jax.jit(lambda X, h: Dense(X).gram(h))
    assert "4x10000x3" in gram.lower(X, h).as_text()
    assert_allclose(gram(X, h), X.T * h @ X)


@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_numpy_data_stay_on_the_cpu_beside_an_accelerator(family, monkeypatch):
    monkeypatch.setattr(compiled, "_FUSED_ENTRIES", 0)
    monkeypatch.setattr(compiled, "_WINDOW_BLOCK_ENTRIES", 256)
    monkeypatch.setattr(compiled, "_BLOCKS_PER_WINDOW", 32)
    X, y = problem(family, 30_000, 3)
    with jax.default_device(accelerator.device()), accelerator.watched() as record:
        jaxglm.fit(X, y, family=family, covariance="HC1").predict(X)
    assert (record.fetched, record.passes, record.compilations) == ([], [], 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y, w: jaxglm.newton(jaxglm.objective(X, y, family="binomial"), w),
        lambda X, y, w: jaxglm.gradient_descent(jaxglm.objective(X, y, family="binomial"), w, step_size=0.1, steps=3),
        lambda X, y, w: jax.hessian(jaxglm.log_likelihood)(w, X, y, family="binomial"),
        lambda X, y, w: jax.grad(lambda y: jaxglm.least_squares(X, y).params.sum())(y),
    ],
    ids=["newton", "gradient_descent", "hessian", "least_squares"],
)
def test_no_product_may_use_tf32(function):
    text = jax.jit(function).lower(jnp.ones((9, 3)), jnp.ones(9), jnp.ones(3)).as_text()
    products = re.findall(r".*stablehlo\.dot_general.*", text)
    assert products and [line for line in products if "HIGHEST" not in line] == []
