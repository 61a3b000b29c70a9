"""Step sizes that are too small, right and too large, on a least-squares problem with two coefficients."""

import numpy as np

import jaxglm
from experiments import Result, panels


def run() -> Result:
    rng = np.random.default_rng(0)
    X = rng.multivariate_normal([0, 0], [[1.0, 0.6], [0.6, 1.5]], 200)
    f = jaxglm.objective(X, X @ [2.0, -1.0] + rng.normal(size=200), family="gaussian")
    w0, steps = np.array([-2.0, -2.0]), 40

    everything = jaxglm.sweep(f, w0, steps=steps)
    edge = everything.local_threshold
    chosen = {"too small": edge / 50, "right": everything.best_step_size, "too large": 1.02 * edge}
    three = jaxglm.sweep(f, w0, list(chosen.values()), steps=steps)
    paths = {
        name: jaxglm.gradient_descent(f, w0, size, steps=steps, history=True).history.params
        for name, size in chosen.items()
    }

    figure, axes = panels(3)
    jaxglm.plots.solver_paths(f, paths, ax=axes[0]).set_title(f"{steps} steps of gradient descent")
    three.plot(ax=axes[1]).set_title("The same three runs")
    everything.plot("final", ax=axes[2]).set_title("Every step size")
    return figure, {
        "step_sizes": chosen,
        "outcomes": dict(zip(chosen, three.outcomes, strict=True)),
        "excess_loss": dict(zip(chosen, three.losses[:, -1] - three.minimum, strict=True)),
        "observed_threshold": everything.observed_threshold,
        "theoretical_threshold": edge,
    }
