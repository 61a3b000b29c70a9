"""Gradient descent on a small network: the sharpness rises to 2/η, and stays there while the loss goes on falling."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import jaxglm
from experiments import Result, panels

STEP_SIZES = np.array([0.2, 0.3, 0.5])
STEPS, WIDTH = 3000, 16


def loss(w: list[jax.Array], data: tuple[jax.Array, jax.Array]) -> jax.Array:
    X, y = data
    return ((jnp.tanh(X @ w[0] + w[1]) @ w[2] - y) ** 2).mean() / 2


def run() -> Result:
    X, y = (array[:100] for array in load_diabetes(return_X_y=True))
    data = (X - X.mean(axis=0)) / X.std(axis=0), (y - y.mean()) / y.std()
    rng = np.random.default_rng(0)
    w0 = [rng.normal(size=(10, WIDTH)) / 10, np.zeros(WIDTH), rng.normal(size=WIDTH) / 10]
    metrics = {"sharpness": lambda w: jaxglm.sharpness(loss, w, data=data)}
    runs = jaxglm.sweep(loss, w0, STEP_SIZES, steps=STEPS, data=data, metrics=metrics, record_every=15)
    sharpness = runs.metrics["sharpness"]

    figure, (rising, falling) = panels(2)
    for size, losses, curve in zip(STEP_SIZES, runs.losses, sharpness, strict=True):
        [line] = rising.plot(runs.recorded_steps, curve, label=f"η = {size:g}")
        rising.axhline(2 / size, color=line.get_color(), linestyle="--", linewidth=1)
        falling.semilogy(runs.recorded_steps, losses, label=f"η = {size:g}")
    rising.set(title="The sharpness rises to 2/η (dashed)", xlabel="step", ylabel="largest eigenvalue of the Hessian")
    falling.set(title="The loss still falls, though not at every step", xlabel="step", ylabel="loss")
    falling.legend(fontsize="small")
    return figure, {
        "step_sizes": STEP_SIZES,
        "first_sharpness": sharpness[:, 0],
        "late_sharpness": np.median(sharpness[:, sharpness.shape[1] // 2 :], axis=1),
        "first_loss": runs.losses[:, 0],
        "final_loss": runs.losses[:, -1],
    }
