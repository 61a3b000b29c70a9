"""Sweeps on an accelerator, and over several devices."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxglm
from jaxglm.analysis.sweeps import runs
from tests.accelerator import put, watched
from tests.analysis.test_sweep import SIZES, by_hand
from tests.problems import problem


def test_on_an_accelerator_nothing_grows_with_rows_times_runs_or_comes_to_the_host():
    X, y = problem("binomial", n=250_003, p=3)
    sizes = np.geomspace(0.01, 1, 51)
    f = jaxglm.objective(*put(X, y.astype(float)), family="binomial", l2=0.1)
    with watched(block_entries=2**20) as record:
        s = jaxglm.sweep(f, np.zeros(3), sizes, steps=3)
    np.testing.assert_allclose(s.params[::50], by_hand(X, y, sizes[::50], 3, 0.1), rtol=1e-10)
    assert s.global_threshold == pytest.approx(2 / (np.linalg.eigvalsh(X.T @ X / len(y))[-1] / 4 + 0.1))
    assert 0 < record.scratch < 4 * 8 * 2**20  # a few blocks, where a predictor for every row and run takes 102 MB
    assert max(record.fetched) < len(y)


def test_a_function_on_an_accelerator_keeps_its_data_there():
    X, y = problem("binomial", n=30_003, p=3)
    data = put(X.astype(np.float32), y.astype(np.float32))

    def loss(w, data):
        return optax.sigmoid_binary_cross_entropy(data[0] @ w["a"] * w["b"], data[1]).mean()

    w0 = {"a": np.zeros(3, np.float32), "b": np.ones(1, np.float32)}
    with watched() as record:
        s = jaxglm.sweep(loss, w0, SIZES, data=data, steps=3, batch_size=64, seeds=2)
    assert max(record.fetched) < len(y)
    alone = jaxglm.gradient_descent(loss, w0, SIZES[1], data=(X, y), steps=3, batch_size=64, seed=1)
    np.testing.assert_allclose(s.params["a"][3], alone.params["a"], rtol=1e-4)


def test_compiled_minibatches_of_sparse_rows_are_those_of_dense_ones():
    X, y = problem("binomial")
    dense, sparse = (jaxglm.objective(each, y, family="binomial") for each in (X, scipy.sparse.csr_array(X)))
    run = partial(jaxglm.sweep, w0=np.zeros(4), step_sizes=[0.5], steps=3, batch_size=16)
    np.testing.assert_allclose(run(sparse).params, run(dense).params, rtol=1e-10)


def test_float32_runs_multiply_at_the_default_precision_and_keep_a_float64_minimum(monkeypatch):
    X, y = problem("binomial")
    lowered, jitted = [], runs.jitted

    def recording(*functions, **static):
        call = jitted(*functions, **static)
        return lambda *more: (
            lowered.append(call.func.lower(*call.args, *more, **call.keywords).as_text()) or call(*more)
        )

    monkeypatch.setattr(runs, "jitted", recording)
    f = jaxglm.objective(X, y, family="binomial", l2=0.1)
    s = jaxglm.sweep(f, np.zeros(4), [1.0], steps=60, dtype="float32")
    assert (s.params.dtype, s.outcomes[0]) == (np.float32, "converged")
    np.testing.assert_allclose(s.params, by_hand(X, y, [1.0], 60, 0.1), rtol=1e-5)
    products = [line for line in lowered[0].splitlines() if "dot_general" in line]
    assert products
    assert not any("f64" in line or "HIGHEST" in line for line in products)
    with jax.enable_x64(True):
        assert s.minimum == pytest.approx(float(f(by_hand(X, y, [1.0], 300, 0.1)[0])), rel=1e-13)


@pytest.mark.parametrize("kind", ["dense", "sparse", "function", "sharded rows"])
def test_step_sizes_are_sharded_over_devices(kind, monkeypatch):
    X, y = problem("binomial")
    f = {
        "dense": lambda: jaxglm.objective(X, y, family="binomial"),
        "sparse": lambda: jaxglm.objective(scipy.sparse.csr_array(X), y, family="binomial"),
        "function": lambda: lambda w: (jnp.log1p(jnp.exp(X @ w)) - y * (X @ w)).mean(),
        "sharded rows": lambda: jaxglm.objective(*jaxglm.shard(X, y), family="binomial"),
    }[kind]()
    shares, jitted = set(), runs.jitted

    def recording(*functions, **static):
        def call(*more):
            result = jitted(*functions, **static)(*more)
            shares.update(shard.data.shape[1] for shard in result[0].params.addressable_shards)
            return result

        return call

    monkeypatch.setattr(runs, "jitted", recording)
    s = jaxglm.sweep(f, np.zeros(4), SIZES, steps=12)
    np.testing.assert_allclose(s.params, by_hand(X, y, SIZES, 12), rtol=1e-10)
    # Rows that are sharded already stay so, and every device takes part in every run.
    assert shares == {5 if kind == "sharded rows" else -(-5 // jax.local_device_count())}


@pytest.mark.parametrize("is_set", [False, True])
def test_rows_may_be_sharded_over_an_explicit_mesh(is_set):
    X, y = np.repeat([[1.0, 2.0]], 8, axis=0), np.ones(8)  # equal rows, so every batch gives the same step
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    data, w0 = jax.device_put((X, y), jax.NamedSharding(mesh, jax.P("rows"))), np.zeros(2, np.float32)

    def loss(w, data):
        return ((data[0] @ w - data[1]) ** 2).mean() / 2

    with jax.set_mesh(mesh) if is_set else nullcontext():
        s = jaxglm.sweep(loss, w0, [0.1], data=data, batch_size=3, steps=2)
        assert jaxglm.sharpness(loss, w0, data=data) == pytest.approx(5)
    np.testing.assert_allclose(s.params, [[0.15, 0.3]], rtol=1e-6)
