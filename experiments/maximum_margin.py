"""Gradient descent on separable classes never arrives, but its direction turns towards the maximum-margin one."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import nnls
from sklearn.datasets import load_iris

import jaxglm
from experiments import Result, panels

STEPS = 100_000


def run() -> Result:
    X, species = load_iris(return_X_y=True)
    X, y = X[species < 2, :2] - X[species < 2, :2].mean(axis=0), species[species < 2]  # two species' sepals
    signed = X * (2 * y - 1)[:, None]
    # The widest margin points at the nearest point of the signed rows' convex hull.
    widest = nnls(np.vstack([signed.T, np.ones(len(y))]), [0, 0, 1])[0] @ signed
    widest /= np.linalg.norm(widest)

    metrics = {
        "degrees from the maximum margin": lambda w: jnp.degrees(
            abs(jnp.angle((w @ jnp.array([1, 1j])) / complex(*widest)))
        ),
        "margin": lambda w: (signed @ w).min() / jnp.linalg.norm(w),
    }
    f = jaxglm.objective(X, y, family="binomial")
    s = jaxglm.sweep(f, np.array([0.1, 0.0]), [1, 10, 100], steps=STEPS, metrics=metrics)

    figure, (data, angle, margin) = panels(3)
    figure.set_figwidth(14.5)
    for label, name in enumerate(["setosa", "versicolor"]):
        data.scatter(*X[y == label].T, s=12, marker="os"[label], label=name)
    early = jaxglm.gradient_descent(f, np.array([0.1, 0.0]), 1.0, steps=10).params
    for w, style, name in [
        (early, ":", "10 steps"),
        (s.params[0], "--", f"{STEPS:,} steps"),
        (widest, "-", "maximum margin"),
    ]:
        data.axline(
            (0, 0), np.array([-w[1], w[0]]) / np.linalg.norm(w), color="k", linestyle=style, linewidth=1, label=name
        )
    data.set(xlabel="sepal length, centred (cm)", ylabel="sepal width, centred (cm)", title="Boundaries at step size 1")
    data.legend(fontsize="x-small", loc="upper left")
    data.set_xlim(left=-2)
    for name, ax in zip(metrics, (angle, margin), strict=True):
        s.plot(name, ax=ax).set(xscale="log", xlim=(1, STEPS))
    angle.get_legend().remove()
    margin.axhline(best := (signed @ widest).min(), color="k", linewidth=1)
    margin.set_ylim(0, 1.1 * best)
    angle.set_title("The direction turns slowly")
    margin.set_title("The margin nears its maximum")
    return figure, {
        "has_minimum": s.has_minimum,
        "step_sizes": s.step_sizes,
        "degrees": s.metrics["degrees from the maximum margin"][:, -1],
        "margins": s.metrics["margin"][:, -1],
        "maximum_margin": best,
    }
