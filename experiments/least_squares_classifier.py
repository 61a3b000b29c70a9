"""Far points on the right side of the boundary pull a least-squares classifier away. Logistic regression stays."""

import numpy as np

import jaxglm
from experiments import Result, panels


def run() -> Result:
    rng = np.random.default_rng(0)
    y = np.repeat([-1.0, 1.0, 1.0], [100, 100, 40])
    X = rng.normal(size=(240, 2)) * 0.7 + np.repeat([[-1, -1], [1, 1], [10, 2]], [100, 100, 40], axis=0)

    figure, axes = panels(2, sharex=True, sharey=True)
    numbers = {}
    for ax, title, rows in zip(axes, ["Two clouds", "With 40 far points"], [slice(200), slice(240)], strict=True):
        points, labels = X[rows], y[rows]
        ax.plot(*points[labels < 0].T, "o", color="C0", markersize=3, alpha=0.6)
        ax.plot(*points[labels > 0].T, "^", color="C1", markersize=3, alpha=0.6)
        numbers[title] = {}
        for name, family, style in [("least squares", "gaussian", "r--"), ("logistic regression", "binomial", "k-")]:
            w = jaxglm.fit(points, labels, family=family).coef
            errors = round(
                len(labels) * float(jaxglm.margins.empirical_risk(w, np.insert(points, 0, 1, axis=1), labels))
            )
            heights = np.array([-5.0, 5.0])
            ax.plot(-(w[0] + w[2] * heights) / w[1], heights, style, label=f"{name}: {errors} wrong")
            numbers[title][name] = {"coef": w, "errors": errors}
        ax.set(title=title, xlabel="$x_1$", ylabel="$x_2$", xlim=(-4, 13), ylim=(-5, 5))
        ax.legend(loc="lower right", fontsize="small")
    return figure, numbers
