"""Maximum likelihood is least squares under Gaussian noise, and the least logistic loss for labels."""

import jax
import numpy as np
from scipy.special import expit

import jaxglm
from experiments import Result, panels
from jaxglm import margins


def run() -> Result:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 1))
    y, labels = 1.5 * X[:, 0] + rng.normal(size=100), np.where(rng.random(100) < expit(1.5 * X[:, 0]), 1, -1)
    cases = {
        "Gaussian noise": (
            lambda w: jaxglm.log_likelihood(w, X, y, family="gaussian"),
            "mean squared error",
            lambda w: ((y - X @ w) ** 2).mean(),
        ),
        "Labels": (
            lambda w: jaxglm.log_likelihood(w, X, labels, family="binomial"),
            "mean logistic loss, in bits",
            lambda w: margins.empirical_risk(w, X, labels, margins.logistic),
        ),
    }

    figure, axes = panels(2)
    numbers, slopes = {}, np.linspace(0, 3.5, 200)[:, None]
    for ax, (title, (log_likelihood, loss_name, loss)) in zip(axes, cases.items(), strict=True):
        likeliest = jaxglm.newton(lambda w, f=log_likelihood: -f(w), np.zeros(1)).params[0]
        cheapest = jaxglm.newton(loss, np.zeros(1)).params[0]
        ax.plot(slopes, jax.vmap(log_likelihood)(slopes), "C0")
        ax.axvline(likeliest, color="0.6", linewidth=1)
        ax.set(xlabel="slope w", title=f"{title}: best at {likeliest:.4f} and {cheapest:.4f}")
        ax.set_ylabel("log-likelihood (solid)", color="C0")
        twin = ax.twinx()
        twin.plot(slopes, jax.vmap(loss)(slopes), "C1--")
        twin.set_ylabel(f"{loss_name} (dashed)", color="C1")
        numbers[title] = {"maximum_likelihood": likeliest, "least_loss": cheapest}
    return figure, numbers
