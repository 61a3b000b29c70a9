"""How far three classifiers are from the Bayes classifier as the sample grows.

A model whose assumptions hold gets there fastest. One whose assumptions fail stalls. Neighbours assume nothing, and
improve slowly everywhere, provided that k grows with the sample.
"""

import numpy as np

import jaxglm
from experiments import Result, panels
from jaxglm.bayes import GaussianClasses

SIZES = (30, 100, 300, 1000, 3000, 10_000)
REPEATS = 12
MEANS = np.array([[0, 0, 0, 0], [1.5, 0.5, 0.5, 0]])
CORRELATED = 0.3 * np.eye(4) + 0.7
TRUTHS = {
    "independent columns": GaussianClasses(MEANS),
    "correlated columns": GaussianClasses(MEANS, covariance=CORRELATED),
    "unequal covariances": GaussianClasses(MEANS, covariance=[CORRELATED, 1.5 * np.eye(4)]),
}
LEARNERS = {
    # A small sample can be separated, so there is a penalty that fades as the sample grows.
    "logistic regression": lambda X, y: jaxglm.fit(X, y, family="binomial", l2=0.1 / len(y)),
    "Gaussian Naive Bayes": jaxglm.naive_bayes,
    "neighbours, k = √n / 2": lambda X, y: jaxglm.nearest_neighbors(X, y, k=round(len(y) ** 0.5 / 2)),
}


def run() -> Result:
    figure, axes = panels(3, sharey=True)
    numbers = {"sizes": SIZES}
    for ax, (name, truth) in zip(axes, TRUTHS.items(), strict=True):
        numbers[name] = {"Bayes risk": truth.risk()}
        for (label, learn), style in zip(LEARNERS.items(), ("o-", "x--", "s-"), strict=True):
            excess = [
                np.mean(
                    [truth.excess_risk(learn(*truth.sample(n, seed=s)), points=512, seed=s) for s in range(REPEATS)]
                )
                for n in SIZES
            ]
            ax.loglog(SIZES, excess, style, label=label)
            numbers[name][label] = excess
        ax.set(title=f"{name} (Bayes risk {numbers[name]['Bayes risk']:.3f})", xlabel="training rows")
    axes[0].set_ylabel(f"excess risk, mean of {REPEATS} samples")
    axes[0].legend()
    return figure, numbers
