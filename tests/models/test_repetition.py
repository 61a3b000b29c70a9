"""Many fits in one process."""

import gc
import logging
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxglm
from tests.problems import problem


def test_thirty_row_counts_compile_at_most_two_shapes(caplog):
    X, y = problem("binomial", 1000, 10)
    family = jaxglm.Family(lambda eta, y: 1.0625 * (jnp.log1p(jnp.exp(eta)) - y * eta), mean=jax.nn.sigmoid)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for n in np.linspace(500, 1000, 30).astype(int):
            jaxglm.fit(X[:n], y[:n], family=family, l2=1 / n)
    assert 1 <= sum(record.message.startswith("Compiling") for record in caplog.records) <= 2


def test_fits_in_a_loop_keep_no_memory():
    X, y = problem("poisson", 500)

    def held_after(count):
        for _ in range(count):
            jaxglm.fit(X.copy(), y, family="poisson").predict(X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        assert -held_after(20) + held_after(200) < 2 * X.nbytes
    finally:
        tracemalloc.stop()


def test_newton_keeps_nothing_that_a_function_closes_over():
    class Data:
        centre = 3.0

    def solve(data):
        assert jaxglm.newton(lambda w: (w - data.centre) ** 2, 0.0).params == 3
        return weakref.ref(data)

    reference = solve(Data())
    gc.collect()
    assert reference() is None


def test_threads_agree_to_the_last_bit():
    jobs = [(*problem(family, n), family) for family in ("binomial", "gamma") for n in (300, 150_000)]

    def fit(job):
        model = jaxglm.fit(*job[:2], family=job[2])
        return model.coef.tolist(), model.std_errors.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit, 3 * jobs)) == 3 * list(map(fit, jobs))
    assert not jax.config.jax_enable_x64
