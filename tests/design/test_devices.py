"""Rows on devices: the path that a GPU takes, several devices in one process, and two processes on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from tests import accelerator
from tests.problems import irls, problem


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


def test_a_large_fit_reads_the_rows_a_few_times():
    X, y = problem("binomial", 70_001, 3)
    X = X.astype(np.float32)
    with accelerator.watched() as record:
        model = jaxglm.fit(accelerator.put(X), y, family="binomial")
    assert_allclose([model.coef, model.std_errors], irls(X, y, "binomial"), rtol=1e-6)
    print(record)
    assert max(record.fetched) < 5000 and len(record.passes_over(len(y))) <= 6


@pytest.mark.parametrize(
    "options",
    [
        {"family": "multinomial", "covariance": "HC1"},
        {"family": "gaussian", "cluster": np.arange(200) % 7},
        {"family": "binomial", "firth": True},
        {"family": "binomial", "l1": 0.02, "standardize": True},
        {"family": "negative_binomial", "theta": 2},
    ],
    ids=str,
)
def test_every_kind_of_fit_runs_on_a_device(options):
    X, y = problem(options["family"].replace("negative_binomial", "poisson"))
    model, plain = (jaxglm.fit(*data, **options) for data in (jaxglm.shard(X, y), (X, y)))
    assert_allclose(model.coef, plain.coef, atol=1e-7)
    assert plain.std_errors is None or np.allclose(model.std_errors, plain.std_errors, equal_nan=True)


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
