"""A tour of the library on the Palmer penguins: two solvers, a step-size sweep, a proof and a refutation."""

from importlib.resources import files

import jax
import numpy as np
import pandas as pd

from jaxglm import margins
from jaxglm.analysis.convexity import check_convexity
from jaxglm.analysis.sweeps import sweep
from jaxglm.models.fitting import fit
from jaxglm.objectives.building import objective
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.gradient_descent import gradient_descent
from jaxglm.solvers.newton import newton

_COLUMNS = ["bill_length_mm", "bill_depth_mm", "body_mass_g"]
_STEP_SIZE, _STEPS = 4.0, 1000


def main() -> None:
    with files("jaxglm").joinpath("data/penguins.csv").open("rb") as file:
        penguins = pd.read_csv(file).dropna()
    penguins[_COLUMNS] = (penguins[_COLUMNS] - penguins[_COLUMNS].mean()) / penguins[_COLUMNS].std()
    X, male = penguins[_COLUMNS].to_numpy(), (penguins["sex"] == "male").to_numpy()
    f, w0 = objective(X, male, family="binomial", intercept=True), np.zeros(1 + len(_COLUMNS))

    def error_rate(w: jax.Array) -> jax.Array:
        return margins.empirical_risk(w, np.column_stack([np.ones(len(X)), X]), male)

    title = f"Logistic regression: the sex of {len(X)} Palmer penguins, from standardised measurements"
    _show(title, fit("sex ~ " + " + ".join(_COLUMNS), penguins, family="binomial"))
    _show("The same loss, minimised by gradient descent and by Newton's method", _two_solvers(f, w0))
    _show("Which step sizes work?", sweep(f, w0))
    _show("Is the logistic loss convex?", check_convexity(f, w0))
    _show("Is the error rate convex?", check_convexity(error_rate, w0))


def _two_solvers(f: Objective, w0: np.ndarray) -> str:
    with jax.enable_x64(True):
        descent, exact = jax.device_get((gradient_descent(f, w0, _STEP_SIZE, steps=_STEPS), newton(f, w0)))
    rows = [
        *zip(["Intercept", *_COLUMNS], descent.params, exact.params, strict=True),
        ("mean loss", descent.value, exact.value),
    ]
    return "\n".join(
        [
            f"{'':16}{'gradient descent':>18}{'Newton':>14}",
            *(f"{name:16}{first:18.8f}{second:14.8f}" for name, first, second in rows),
            f"{'steps':16}{descent.steps:18}{exact.steps:14}",
            f"The coefficients differ by at most {abs(descent.params - exact.params).max():.0e}.",
        ]
    )


def _show(title: str, result: object) -> None:
    print(f"{title}\n{'-' * len(title)}\n{result}\n", flush=True)
