"""With random features and minimum-norm least squares, the test error peaks where the fit first interpolates."""

import numpy as np
from sklearn.datasets import load_digits

import jaxglm
from experiments import Result, panels

ROWS, WIDTHS, DRAWS = 100, [10, 25, 50, 80, 100, 125, 200, 400, 800], 7
PENALTIES = {"minimum norm": 0.0, "ridge": 1e-3}


def run() -> Result:
    X, digit = load_digits(return_X_y=True)
    X, y = X / 16 - X.mean(axis=0) / 16, 2.0 * (digit % 2) - 1  # odd or even
    rng = np.random.default_rng(0)
    errors = {name: np.empty((2, len(WIDTHS), DRAWS)) for name in PENALTIES}
    for i, draw in np.ndindex(len(WIDTHS), DRAWS):
        features = np.maximum(X @ rng.normal(size=(64, WIDTHS[i])), 0) / WIDTHS[i] ** 0.5
        training, test = np.split(rng.permutation(len(y)), [ROWS])
        for name, l2 in PENALTIES.items():
            w = np.asarray(jaxglm.least_squares(features[training], y[training], l2=l2).params)
            errors[name][:, i, draw] = [((features[rows] @ w - y[rows]) ** 2).mean() for rows in (training, test)]

    figure, axes = panels(2)
    for part, (ax, title) in enumerate(zip(axes, ["Training rows", "Other rows"], strict=True)):
        for name, each in errors.items():
            low, middle, high = np.quantile(each[part], [0.1, 0.5, 0.9], axis=1)
            ax.plot(WIDTHS, middle, ".-", label=name)
            ax.fill_between(WIDTHS, low, high, alpha=0.15)
        ax.axvline(ROWS, color="k", linestyle=":", linewidth=1, label="as many features as rows")
        ax.set(xscale="log", xlabel="random ReLU features", ylabel="mean squared error", title=title)
    axes[0].legend(fontsize="small")
    axes[1].set_yscale("log")
    return figure, {"features": WIDTHS} | {name: np.median(each[1], axis=1) for name, each in errors.items()}
