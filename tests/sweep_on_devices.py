"""Run by test_sweep.py in a process with three CPU devices, which do not divide the five step sizes."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxglm
from jaxglm.analysis.sweeps import runs
from tests.analysis.test_sweep import SIZES, by_hand
from tests.problems import problem

compiled, layouts = runs.compiled, set()


def watched(*arguments):
    for stretch in compiled(*arguments):
        layouts.add(tuple(len(shard.data) for shard in stretch.groups[0].params.addressable_shards))
        yield stretch


if __name__ == "__main__":
    runs.compiled = watched
    X, y = problem("binomial")
    expected = by_hand(X, y, SIZES, 12)
    for f in (
        jaxglm.objective(X, y, family="binomial"),
        jaxglm.objective(scipy.sparse.csr_array(X), y, family="binomial"),
        lambda w: (jnp.log1p(jnp.exp(X @ w)) - y * (X @ w)).mean(),
    ):
        np.testing.assert_allclose(jaxglm.sweep(f, np.zeros(4), SIZES, steps=12).params, expected, rtol=1e-10)
    assert layouts == {(2, 2, 2)}, layouts

    # Rows that are sharded already stay so, and every device takes part in every run.
    f = jaxglm.objective(*jaxglm.shard(X, y), family="binomial")
    np.testing.assert_allclose(jaxglm.sweep(f, np.zeros(4), SIZES, steps=12).params, expected, rtol=1e-10)
