"""Run by test_devices.py in processes of their own, because JAX fixes its devices when it starts.

python -m tests.on_devices local
python -m tests.on_devices PORT PROCESS agree|die
"""

import os
import sys
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxglm
from tests.problems import irls, problem


def agree(spread):
    """`spread(X, y, ...)` shards all the rows. The fits must be those of plain arrays."""
    X, y = problem("poisson", 203)
    X[:, 0] += 2000
    weights = np.random.default_rng(1).integers(0, 3, len(y))
    design, all_y, all_weights = spread(X, y, weights)
    model = jaxglm.fit(design, all_y, family="poisson", weights=all_weights)
    assert_allclose([model.coef, model.std_errors], irls(X, y, "poisson", weights), rtol=1e-7)
    assert_allclose(model.predict(design), model.predict(X))

    rare = np.column_stack([X, 2 * X[:, 1], (y == 0) & (np.arange(len(y)) % 9 == 0)])
    with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
        model, plain = (jaxglm.fit(*data, family="poisson", covariance="HC3") for data in (spread(rare, y), (rare, y)))
    assert (model.aliased, model.separated) == (["x4"], ["x5"])
    assert_allclose([model.coef, model.std_errors], [plain.coef, plain.std_errors], rtol=1e-6)

    X, y = problem("binomial", 203)
    with jax.enable_x64(True):
        f, w = jaxglm.objective(*spread(X, y), family="binomial", intercept=True), np.full(5, 0.1)
        ones = np.column_stack([np.ones(len(y)), X])
        assert_allclose(jax.grad(f)(w), ones.T @ (1 / (1 + np.exp(-ones @ w)) - y) / len(y))
        assert_allclose(jaxglm.newton(f, w).params, irls(X, y, "binomial")[0], rtol=1e-8)


def local():
    jax.config.update("jax_num_cpu_devices", 3)
    agree(jaxglm.shard)
    X, y = problem("gaussian", 204)
    for spec in [("a", None), (None, None)]:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("a",))
        with jax.enable_x64(True):
            placed = jax.device_put(X, jax.NamedSharding(mesh, jax.P(*spec)))
        assert_allclose(jaxglm.fit(placed, y, family="gaussian").coef, irls(X, y, "gaussian")[0])
    assert_allclose(jaxglm.fit(*jaxglm.shard([[0], [1]], [1, 3]), family="gaussian").coef, [1, 2])


def joined(port, process, job):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )
    own = slice(77, None) if process else slice(77)

    def spread(*arrays):
        return jaxglm.shard(*(array[own] for array in arrays))

    if job == "agree":
        with pytest.raises(ValueError, match="NaN"):
            jaxglm.shard(np.ones((2, 1)), [1, np.nan if process else 1])
        agree(spread)
        return
    data = spread(*problem("binomial"))
    print("sharded", flush=True)
    if process == int(job[-1]):
        os._exit(3)
    jaxglm.fit(*data, family="binomial")


if __name__ == "__main__":
    local() if sys.argv[1] == "local" else joined(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    print("finished")
