"""Each experiment shows what the manual says that it shows."""

import json

import numpy as np
import pytest
from PIL import Image

from experiments import __main__ as runner
from experiments import batch_sizes, double_descent, normal_equations


@pytest.fixture
def run(tmp_path):
    def run(name):
        runner.run(name, tmp_path, tmp_path)
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 0
        return json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8"))

    return run


def test_every_experiment_has_its_figure_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in (runner.HERE.parent / "docs").glob("*.md"))
    assert [name for name in runner.names() if f"figures/{name}.png" not in manual] == []


def test_step_sizes(run):
    numbers = run("step_sizes")
    assert numbers["outcomes"] == {"too small": "slow", "right": "converged", "too large": "diverged"}
    assert numbers["observed_threshold"] == pytest.approx(numbers["theoretical_threshold"], rel=0.01)


def test_optimizers(run):
    numbers = run("optimizers")
    newton, momentum, plain = (numbers[name]["steps_to_1e-8"] for name in ("Newton", "momentum", "gradient descent"))
    assert 10 * newton < momentum < (plain or np.inf)
    errors = np.array(numbers["newton_errors"])
    assert (errors[1:] < errors[:-1] ** 2).all()


def test_normal_equations(run, monkeypatch):
    monkeypatch.setattr(normal_equations, "FEATURES", [10])
    numbers = run("normal_equations")
    assert max(numbers["independent"]["error"] + numbers["correlated"]["error"]) < 1e-3
    assert numbers["correlated"]["steps"][0] > 10 * numbers["independent"]["steps"][0]


def test_least_squares_classifier(run):
    before, after = run("least_squares_classifier").values()
    assert after["logistic regression"]["coef"] == pytest.approx(before["logistic regression"]["coef"], rel=1e-4)
    assert after["least squares"]["errors"] > 2 * before["least squares"]["errors"]


def test_convex_losses(run):
    numbers = run("convex_losses")
    assert [name for name, refuted in numbers["refuted"].items() if refuted] == ["zero-one", "ramp", "sigmoid"]
    assert list(numbers["proofs"]) == [name for name, refuted in numbers["refuted"].items() if not refuted]
    assert numbers["smallest_slack_of_the_bound"] > 0


def test_maximum_likelihood(run):
    for case in run("maximum_likelihood").values():
        assert case["maximum_likelihood"] == pytest.approx(case["least_loss"])


def test_ridge_tuning(run):
    numbers = run("ridge_tuning")
    assert numbers["l2_by_descent"] == pytest.approx(numbers["l2_by_grid"], rel=0.04)
    assert numbers["largest_difference_from_finite_differences"] < 1e-3


def test_edge_of_stability(run):
    numbers = run("edge_of_stability")
    assert numbers["late_sharpness"] == pytest.approx(2 / np.array(numbers["step_sizes"]), rel=0.03)
    assert max(numbers["first_sharpness"]) < 2
    assert max(numbers["final_loss"]) < min(numbers["first_loss"]) / 20


def test_maximum_margin(run):
    numbers = run("maximum_margin")
    assert numbers["has_minimum"] is False
    assert numbers["degrees"] == sorted(numbers["degrees"], reverse=True)
    assert 0.95 < numbers["margins"][-1] / numbers["maximum_margin"] <= 1


def test_batch_sizes(run, monkeypatch):
    monkeypatch.setattr(batch_sizes, "BATCH_SIZES", [2, 32])
    small, large = run("batch_sizes")["best_step_size"].values()
    assert large > 3 * small


def test_double_descent(run, monkeypatch):
    monkeypatch.setattr(double_descent, "WIDTHS", [25, 100, 400])
    numbers = run("double_descent")
    few, peak, many = numbers["minimum norm"]
    assert many < few < peak / 10
    assert numbers["ridge"] == sorted(numbers["ridge"], reverse=True)


def test_mislabelled_digits(run):
    numbers = run("mislabelled_digits")
    assert numbers["wrong_among_the_first_100"] > 75
    assert numbers["test_loss_after"] < 0.7 * numbers["test_loss_before"]
