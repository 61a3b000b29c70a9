"""Which margin losses are convex and why, and the logistic loss as an upper bound of the error rate."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxglm
from experiments import Result, panels
from jaxglm import margins

LOSSES = {
    "logistic": margins.logistic,
    "hinge": margins.hinge,
    "squared hinge": margins.squared_hinge,
    "exponential": margins.exponential,
    "squared": margins.squared,
    "zero-one": margins.zero_one,
    "ramp": lambda z: jnp.minimum(margins.hinge(z), 1),
    "sigmoid": lambda z: 2 * jax.nn.sigmoid(-z),
}


def run() -> Result:
    figure, ((convex, proofs), (refuted, bound)) = panels(2, 2)
    checks = {name: jaxglm.check_convexity(loss, 0.0, radius=3) for name, loss in LOSSES.items()}
    z = np.linspace(-3, 3, 601)
    convex.plot(z, margins.zero_one(z), color="0.7", label="(zero-one)")
    for name, loss in LOSSES.items():
        ax = refuted if checks[name].refuted else convex
        [line] = ax.plot(z, loss(z), "--" if name == "squared" else "-", label=name)
        if checks[name].refuted:
            ends = np.array(checks[name].witness)[::2]
            refuted.plot(ends, loss(ends), "o:", color=line.get_color())
    convex.set(title="Proved convex", xlabel="margin z", ylabel="loss", ylim=(-0.1, 4))
    proved = {name: check for name, check in checks.items() if check.proved}
    reasons = {name: [line.split(" (")[0] for line in check.proof.splitlines()[:-1]] for name, check in proved.items()}
    for row, (name, lines) in enumerate(reasons.items()):
        smoothness = proved[name].smoothness
        bend = "a kink, so no bound on ℓ″" if smoothness is None else f"ℓ″ ≤ {smoothness:.3g} for |z| ≤ 3"
        proofs.text(0, 0.97 - row / 5, name, color=f"C{row}", weight="bold", va="top")
        proofs.text(0.32, 0.97 - row / 5, "\n".join([*lines, bend]), fontsize="small", va="top")
    proofs.set_title("Their proofs")
    proofs.axis("off")
    refuted.set(title="Refuted: each rises above its dotted chord", xlabel="margin z", ylabel="loss")

    rng = np.random.default_rng(0)
    y = rng.choice([-1, 1], 300)
    X = rng.normal(size=(300, 5)) + 0.5 * y[:, None]
    f = jaxglm.objective(X, y, family="binomial")
    path = jaxglm.gradient_descent(
        f, np.array([0.5, -0.5, -0.5, 0.5, -0.5]), 0.1, steps=100, history=True
    ).history.params
    risks = {
        name: jax.vmap(lambda w, name=name: margins.empirical_risk(w, X, y, LOSSES[name]))(path)
        for name in ("logistic", "zero-one")
    }
    bound.plot(risks["logistic"], label="logistic loss, in bits")
    bound.plot(risks["zero-one"], color="0.4", label="error rate")
    bound.set(title="Lowering the bound lowers the errors", xlabel="step of gradient descent", ylim=(0, None))
    for ax in (convex, refuted, bound):
        ax.legend(fontsize="small", loc=(0.44, 0.57) if ax is convex else "best")
    return figure, {
        "proofs": reasons,
        "refuted": {name: check.refuted for name, check in checks.items()},
        "witnesses": {name: check.witness for name, check in checks.items() if check.refuted},
        "final_risks": {name: risk[-1] for name, risk in risks.items()},
        "smallest_slack_of_the_bound": (risks["logistic"] - risks["zero-one"]).min(),
    }
