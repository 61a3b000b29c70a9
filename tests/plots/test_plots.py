"""The pictures of the instruments. Each is drawn, so that a warning from matplotlib fails the test."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxglm
from jaxglm import plots


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def sweeps():
    return jaxglm.sweep(lambda w: 2 * w**2, np.ones(()), [0.001, 0.2, 0.5, 1e9], steps=50, grid={"l2": [0, 1]})


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def test_loss_curves_survive_an_overflow(sweeps, ax):
    assert sweeps[0].plot(ax=ax) is ax
    assert list(lines(ax)) == ["0.001, slow", "0.2, converged, best", "0.5, oscillating", "1e+09, diverged", "Newton"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 2 * 0.996 ** (2 * np.arange(51)))
    assert ax.get_ylim()[1] < 1e3


def test_final_losses_mark_the_thresholds(sweeps, ax):
    assert sweeps[0].plot("final", ax=ax) is ax
    assert lines(ax)["2/λmax = 0.5"].get_xdata()[0] == 0.5
    assert np.isfinite(ax.lines[0].get_ydata()).all()


def test_several_sweeps_share_an_axis(sweeps, ax):
    assert list(lines(sweeps.plot(ax=ax))) == ["l2=0", "l2=1"]


def test_solver_paths_frame_the_runs_that_descend(ax):
    paths = {"good": [[1, 1], [0.5, 0.2], [0, 0]], "wild": [[1, 1], [-2, -2], [1e30, np.inf]]}
    assert plots.solver_paths(lambda w: w @ w, paths, ax=ax) is ax
    np.testing.assert_array_equal(lines(ax)["good"].get_xydata(), paths["good"])
    assert np.ptp(ax.get_xlim()) < 10
    with pytest.raises(jaxglm.InputError, match=r"\(steps, 2\)"):
        plots.solver_paths(jnp.sum, {"three": np.zeros((4, 3))})


@pytest.mark.parametrize(
    ("eigenvalues", "title"), [([1, 100], "condition number 100"), ([-1, 0, 5], "1 of 3 negative"), ([0], "0 of 1")]
)
def test_spectrum(eigenvalues, title, ax):
    assert title in plots.spectrum(eigenvalues, ax=ax).get_title()


def test_a_kink_at_the_start_has_no_spectrum():
    with pytest.raises(jaxglm.InputError, match="another w0"):
        jaxglm.check_convexity(jnp.linalg.norm, jnp.zeros(2), samples=2).plot()


def test_a_boundary_leaves_out_rows_without_a_label(ax):
    X, y = np.eye(3, 2), pd.Series(["a", "b", None], dtype="string")
    plots.decision_boundary(jaxglm.nearest_neighbors(X[:2], y[:2], k=1), X, y, resolution=5, ax=ax)
    assert [drawn.get_offsets().tolist() for drawn in ax.collections[:2]] == [[[1, 0]], [[0, 1]]]


def test_a_witness_lies_above_its_chord(ax):
    check = jaxglm.check_convexity(jnp.cos, 0.0)
    drawn = lines(check.plot(ax=ax))
    assert (drawn["f"].get_ydata() - drawn["chord"].get_ydata())[100] == pytest.approx(check.gap, rel=1e-5)
    assert check.plot("spectrum") is not ax
