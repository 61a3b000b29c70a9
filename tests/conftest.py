import jax
import matplotlib
import numpy as np
import pytest

from jaxglm.solvers import repeated

matplotlib.use("Agg")
jax.config.update("jax_num_cpu_devices", 2)  # the second stands in for an accelerator


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def no_earlier_fits():
    """Or whether a small fit is compiled would depend on which tests came before."""
    repeated._program.cache_clear()


@pytest.fixture(autouse=True, scope="module")
def few_programs():
    """Each compiled program maps a few regions of memory, and Linux allows a process 65,530."""
    yield
    if len(jax.devices()[0].client.live_executables()) > 1500:
        jax.clear_caches()
