"""Linear against kernel boundaries, on two shapes that no line separates."""

import numpy as np

import jaxglm
from experiments import Result, panels
from jaxglm.features import kernel

KERNELS = {
    "linear": kernel("linear"),
    "quadratic kernel": kernel("polynomial", degree=2),
    "RBF kernel": kernel("rbf", gamma=1),
}


def xor(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    corners = rng.choice([-1, 1], (n, 2))
    return corners + 0.4 * rng.normal(size=(n, 2)), 1 * (corners[:, 0] != corners[:, 1])


def rings(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Three, of which the middle one is a class of its own. That takes more than one conic."""
    ring, angle = rng.integers(3, size=n), rng.uniform(0, 2 * np.pi, n)
    radius = 0.5 + ring + 0.17 * rng.normal(size=n)
    return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), ring % 2


def run() -> Result:
    figure, axes = panels(3, 2)
    rng, numbers = np.random.default_rng(0), {}
    for row, (shape, sample) in zip(axes, {"XOR": xor, "rings": rings}.items(), strict=True):
        (X, y), (new, truth) = sample(rng, 300), sample(rng, 5000)
        errors = numbers[f"test error on {shape}"] = {}
        for ax, (name, features) in zip(row, KERNELS.items(), strict=True):
            model = jaxglm.fit(X, y, family="binomial", features=features, l2=1e-3)
            errors[name] = np.mean(model.classify(new) != truth)
            jaxglm.plots.decision_boundary(model, X, y, ax=ax)
            ax.set_title(f"{shape}, {name}: test error {errors[name]:.1%}")
            ax.get_legend().set_visible(ax is axes[1, 0])
    return figure, numbers
