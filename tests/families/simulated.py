"""Seeded small problems for the families of several predictors, of the kind whose optimum is often at infinity."""

import numpy as np
import pandas as pd
from scipy.special import expit

FORMULAS = {
    "ordinal": "y ~ a + b + g",
    "location_scale": {"mean": "y ~ a + g", "scale": "~ b + g"},
    "zero_inflated_poisson": {"mean": "y ~ a + g", "zero": "~ b"},
    "zero_inflated_negative_binomial": {"mean": "y ~ a + g", "zero": "~ b"},
    "beta": {"mean": "y ~ a + g", "precision": "~ b"},
}


def simulated(family, seed, n=None):
    rng = np.random.default_rng(seed)
    n = n or int(rng.choice([20, 40, 80, 200]))
    a, b, codes = rng.normal(size=n).round(3), rng.normal(size=n).round(3), np.arange(n) % 3
    first = rng.normal() * a + rng.normal(size=3)[codes] * 0.7
    second = rng.normal() * 0.7 * b + rng.normal()
    if family == "ordinal":
        y = np.digitize(2 * first + second + rng.logistic(size=n), [-2, 0, 1.5])
    elif family == "location_scale":
        y = (first + np.exp(second) * rng.normal(size=n)).round(5)
    elif family == "beta":
        mean, precision = expit(first), np.exp(2.5 + second)
        y = rng.beta(mean * precision, (1 - mean) * precision).round(6).clip(1e-6, 1 - 1e-6)
    else:
        theta = np.exp(rng.normal(1, 1)) if "negative" in family else 1e9
        y = rng.poisson(np.exp(1 + 0.7 * first) * rng.gamma(theta, 1 / theta, n)) * (rng.random(n) > expit(second - 1))
    return pd.DataFrame({"y": y, "a": a, "b": b, "g": np.array(list("uvw"))[codes]})
