"""A map of step size against batch size, over seeds, for a small network on handwritten digits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxglm
from experiments import Result, panels

BATCH_SIZES, SEEDS, STEPS = [2, 8, 32, 128], 3, 500


def init(key: jax.Array) -> list[jax.Array]:
    first, second = jax.random.split(key)
    return [jax.random.normal(first, (64, 32), "f") / 8, jax.random.normal(second, (32, 10), "f") / 32**0.5]


def loss(w: list[jax.Array], data: tuple[jax.Array, jax.Array]) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(jnp.maximum(data[0] @ w[0], 0) @ w[1], data[1]).mean()


def run() -> Result:
    X, y = load_digits(return_X_y=True)
    X = np.float32(X / 16)
    s = jaxglm.sweep(
        loss,
        init,
        np.geomspace(0.01, 10, 13),
        data=(X[::2], y[::2]),
        steps=STEPS,
        seeds=SEEDS,
        grid={"batch_size": BATCH_SIZES},
        metrics={"held-out loss": lambda w: loss(w, (X[1::2], y[1::2]))},
        select="held-out loss",
    )
    figure, axes = panels(2)
    figure.set_figwidth(11.5)
    s.plot("map", ax=axes[0]).set_title(f"Mean of {SEEDS} seeds", loc="left")
    s.plot("final", ax=axes[1]).set_title("Every run")
    means = s.to_frame().groupby(["batch_size", "step_size"])["held-out loss"].mean()
    return figure, {
        "best_step_size": {size: each.best_step_size for size, each in s.items()},
        "held_out_loss": {size: means[size].min() for size in s},
    }
