"""The pictures of the instruments. Each is drawn, so that a warning from matplotlib fails the test."""

import jax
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


def test_several_sweeps_show_each_ones_best_curve(sweeps, ax):
    drawn = lines(sweeps.plot("curves", ax=ax))
    assert [label.removesuffix(", best") for label in drawn] == ["l2=0: 0.2, converged", "l2=1: 0.2, converged"]
    np.testing.assert_allclose(ax.lines[0].get_ydata()[:3], 2 * 0.2 ** (2 * np.arange(3)))
    with pytest.raises(jaxglm.InputError, match="kind of plot"):
        sweeps.plot("curve", ax=ax)


def test_curves_keep_their_spikes_and_good_runs_lie_on_top(ax):
    spiking, falling, lost = [1, 1e5, 0.1, 0.01], [1, 0.5, 0.2, 0.1], [1, 1e9, 1e30, np.nan]
    plots.loss_curves(
        range(4), [falling, spiking, lost], [1, 2, 3], ["slow", "oscillating", "diverged"], newton=[1, 1e-16], ax=ax
    )
    low, high = ax.get_ylim()
    assert 1e-3 < low < 0.01
    assert 1e5 < high < 1e7
    assert ax.lines[0].get_zorder() > ax.lines[1].get_zorder()


@pytest.fixture(scope="module")
def seeded():
    """Seed s starts at s + 1, and one step of size η at curvature c multiplies that by 1 − ηc."""

    def start(key):
        return 1.0 + int(jax.random.key_data(key)[-1])

    options = {"seeds": 2, "steps": 1, "grid": {"c": [1.0, 4.0]}, "metrics": {"size": abs}, "select": "size"}
    return jaxglm.sweep(lambda w, c: c * w**2 / 2, start, [0.125, 0.75], **options)


def test_a_map_holds_the_mean_over_seeds(seeded, ax):
    rows = [
        cells.get_array()[0].tolist()
        for cells in seeded.plot("map", ax=ax).collections
        if cells.get_array() is not None
    ]
    assert rows == [[1.5 * 0.875, 1.5 * 0.25], [1.5 * 0.5, None]]
    assert (ax.get_ylabel(), [tick.get_text() for tick in ax.get_yticklabels()]) == ("c", ["1", "4"])
    assert ax.collections[-1].get_offsets().tolist() == [[0.75, 0]]  # the best
    with pytest.raises(jaxglm.InputError, match="Choose from 'c', 'seed'"):
        seeded.plot("map", against="b2", ax=ax)


def test_one_sweeps_map_has_a_row_for_each_seed(seeded, ax):
    cells = [each.get_array() for each in seeded[1].plot("map", ax=ax).collections]
    assert [row[0].tolist() for row in cells if row is not None] == [[0.875, 0.25], [2 * 0.875, 2 * 0.25]]


def test_a_metrics_curves_have_a_band_over_seeds(seeded, ax):
    seeded[1].plot("size", ax=ax)
    assert (ax.get_ylabel(), ax.lines[1].get_ydata().tolist()) == ("size", [1.5, 0.375])
    assert set(ax.collections[1].get_paths()[0].vertices[:, 1]) == {1, 2, 0.25, 0.5}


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
