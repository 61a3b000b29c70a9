"""Tune a ridge penalty by gradient descent on the validation loss, through the solution of the inner problem."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxglm
from experiments import Result, panels


def run() -> Result:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(460, 40))
    y = X @ rng.normal(size=40) / 4 + 1.5 * rng.normal(size=460)
    held_out = jaxglm.objective(X[60:], y[60:], family="gaussian")

    def validation_loss(log_l2: jax.Array) -> jax.Array:
        return held_out(jaxglm.least_squares(X[:60], y[:60], l2=jnp.exp(log_l2)).params)

    tuned = jaxglm.gradient_descent(validation_loss, np.log(0.003), 2.0, steps=20, history=True)
    grid = np.linspace(np.log(1e-3), np.log(100), 301)
    losses, slopes = jax.lax.map(jax.value_and_grad(validation_loss), grid)
    differences = np.gradient(losses, grid, edge_order=2)

    figure, (curve, check) = panels(2)
    curve.semilogx(np.exp(grid), losses, color="0.6", label=f"a grid of {len(grid)} fits")
    curve.semilogx(np.exp(tuned.history.params), tuned.history.values, "o", markersize=4, label="20 steps of descent")
    curve.set(xlabel="l2", ylabel="validation loss", title=f"Descent ends at l2 = {np.exp(tuned.params):.3f}")
    check.axhline(0, color="0.8", linewidth=1)
    check.semilogx(np.exp(grid), slopes, label="jax.grad through the solution")
    check.semilogx(np.exp(grid[::12]), differences[::12], "k.", label="finite differences")
    check.set(xlabel="l2", ylabel="d loss / d log l2", title="The derivative")
    curve.legend(fontsize="small")
    check.legend(fontsize="small")
    return figure, {
        "l2_by_descent": np.exp(tuned.params),
        "l2_by_grid": np.exp(grid[losses.argmin()]),
        "loss_by_descent": tuned.value,
        "loss_by_grid": losses.min(),
        "largest_difference_from_finite_differences": abs(slopes - differences).max(),
    }
