import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxglm.design.dense import Dense
from jaxglm.design.draws import Draws
from tests.accelerator import device, put


@pytest.mark.parametrize("n", [2, 64, 700_001])  # about a hundred of the last one's numbers are rejected
def test_a_device_draws_what_numpy_does(n):
    seed, numbers = 2**31 + 5, range(7, 9)
    counts = Draws(Dense(put(np.ones((3, 1)))), seed, n).several(numbers)
    expected = [np.bincount(np.random.default_rng([seed, i]).integers(n, size=n), minlength=n) for i in numbers]
    assert_array_equal(counts, expected)
    assert counts.devices() == {device()}
