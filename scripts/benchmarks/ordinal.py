"""An ordinal regression with its standard errors. R's polr takes part if Rscript is on the path."""

import subprocess
import warnings
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload
from benchmarks.dense import Call

# R reads the data once, and then fits at each request, so that neither its start nor the transfer is timed.
POLR = """
input <- file("stdin", "r")
X <- matrix(scan(input, n = {size}, quiet = TRUE), nrow = {n})
y <- ordered(scan(input, n = {n}, quiet = TRUE))
cat("ready\\n")
while (length(readLines(input, 1))) {{
  m <- MASS::polr(y ~ X, Hess = TRUE, method = "{method}", control = list(reltol = {tol}))
  cat(format(c(coef(m), m$zeta), digits = 15), "\\n")
}}
"""


def grades(seed: int, link: str, n: int = 200_000, p: int = 4) -> tuple[np.ndarray, np.ndarray, str]:
    rng = np.random.default_rng(seed)
    X, noise = rng.standard_normal((n, p)), rng.logistic(size=n) if link == "logit" else rng.standard_normal(n)
    return X, np.digitize(X @ rng.standard_normal(p) / 2 + noise, [-2, -0.5, 0.5, 2]), link


def reference(data: Any) -> np.ndarray:
    """A root of the score equations, by SciPy."""
    from scipy import optimize, stats

    X, y, link = data
    noise, p = stats.logistic if link == "logit" else stats.norm, X.shape[1]

    def score(coef: np.ndarray) -> np.ndarray:
        ends = np.r_[-np.inf, coef[p:], np.inf][[y, y + 1]] - X @ coef[:p]
        lower, upper = noise.pdf(ends) / np.diff(noise.cdf(ends), axis=0)
        return np.r_[(lower - upper) @ X, np.bincount(y, upper)[:-1] - np.bincount(y, lower)[1:]] / len(y)

    return np.asarray(optimize.root(score, np.r_[np.zeros(p), -2, -0.5, 0.5, 2], tol=1e-12).x)


def ours(data: Any, _: None) -> Call:
    from jaxglm import fit

    return lambda: fit(*data[:2], family="ordinal", link=data[2]).coef


def polr(data: Any, tol: float) -> Call:
    X, y, link = data
    script = POLR.format(size=X.size, n=len(y), method=link.replace("logit", "logistic"), tol=tol)
    r: Any = subprocess.Popen(["Rscript", "-e", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print(*X.T.ravel(), *y, sep="\n", file=r.stdin, flush=True)
    r.stdout.readline()

    def call() -> np.ndarray:
        print(file=r.stdin, flush=True)
        return np.array(r.stdout.readline().split(), float)

    return call


def statsmodels(data: Any, _: None) -> Call:
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    warnings.simplefilter("ignore")
    X, y, link = data

    def call() -> np.ndarray:
        model = OrderedModel(y, X, distr=link)
        params = model.fit(method="bfgs", gtol=1e-8, disp=False).params
        return np.append(params[: X.shape[1]], model.transform_threshold_params(params)[1:-1])

    return call


WORKLOADS = [
    Workload(
        f"ordinal {link}: 200k × 4, 5 levels",
        partial(grades, link=link),
        reference,
        lambda data, coef, expected: float(np.linalg.norm(coef - expected) / np.linalg.norm(expected)),
        {"jaxglm": Contender(ours), "R polr": Contender(polr, (1e-12, 1e-14)), "statsmodels": Contender(statsmodels)},
    )
    for link in ("logit", "probit")
]
