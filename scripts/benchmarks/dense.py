"""`fit` on dense arrays."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, coefficient_error, folder_with_package, table

Call = Callable[[], Any]


def ours(family: Any, **options: Any) -> Contender:
    def prepare(data: Any, _: None) -> Call:
        from jaxglm import fit

        def call() -> Any:
            model = fit(*data, family=family, **options)
            return (model.coef, model.std_errors)[0]

        return call

    return Contender(prepare)


def own_logistic_loss(eta: Any, y: Any) -> Any:
    import jax.numpy as jnp

    return jnp.log1p(jnp.exp(eta)) - y * eta


def scikit_learn(family: str, solver: str, data: Any, tol: float) -> Call:
    from sklearn import linear_model

    warnings.simplefilter("ignore")
    options = {"solver": solver, "tol": tol, "max_iter": 300}
    model = {
        "binomial": lambda: linear_model.LogisticRegression(C=np.inf, **options),
        "poisson": lambda: linear_model.PoissonRegressor(alpha=0, **options),
        "gamma": lambda: linear_model.GammaRegressor(alpha=0, **options),
        "gaussian": lambda: linear_model.Ridge(alpha=0, solver=solver),
    }[family]()
    return lambda: np.append(model.fit(*data).intercept_, model.coef_)


def intelex(data: Any, _: None) -> Call:
    from sklearnex.linear_model import LinearRegression

    model = LinearRegression()
    return lambda: np.append(model.fit(*data).intercept_, model.coef_)


def glum(family: str, data: Any, tol: float) -> Call:
    from glum import GeneralizedLinearRegressor

    warnings.simplefilter("ignore")
    model = GeneralizedLinearRegressor(family=family, alpha=0, solver="irls-ls", gradient_tol=tol)
    return lambda: np.append(model.fit(*data).intercept_, model.coef_)


def statsmodels(family: str, data: Any, tol: float) -> Call:
    import statsmodels.api as sm

    X, y = data
    model = {"binomial": sm.Logit, "poisson": sm.Poisson}[family]
    return lambda: model(y, np.column_stack([np.ones(len(y)), X])).fit(disp=False, tol=tol).params


def reference(family: str, data: Any) -> np.ndarray:
    return scikit_learn(family, "cholesky" if family == "gaussian" else "newton-cholesky", data, 1e-12)()


def peers(family: str, lbfgs: bool = False) -> dict[str, Contender]:
    if family == "gaussian":
        return {
            "scikit-learn cholesky": Contender(partial(scikit_learn, family, "cholesky")),
            "glum": Contender(partial(glum, family), TOLERANCES),
            "intelex": Contender(intelex, needs="sklearnex"),
        }
    solvers = ["newton-cholesky", "lbfgs"] if lbfgs else ["newton-cholesky"]
    found = {f"scikit-learn {s}": Contender(partial(scikit_learn, family, s), TOLERANCES) for s in solvers}
    found["glum"] = Contender(partial(glum, family), TOLERANCES)
    if family != "gamma":
        found["statsmodels"] = Contender(partial(statsmodels, family), (1e-2, *TOLERANCES))
    return found


def fitting(name: str, family: str, n: int, p: int, correlated: bool = True, **contenders: Any) -> Workload:
    data = partial(table, n=n, p=p, family=family, correlated=correlated)
    everyone = {"jaxglm": ours(family), **peers(family, lbfgs=not correlated or n * p < 1e6), **contenders}
    return Workload(name, data, partial(reference, family), coefficient_error, everyone)


def new_process(imports: str, coef: str) -> Contender:
    def prepare(data: Any, _: None) -> Call:
        folder = folder_with_package()
        np.save(f"{folder.name}/X.npy", data[0])
        np.save(f"{folder.name}/y.npy", data[1])
        read = "X, y = np.load('X.npy'), np.load('y.npy')"
        program = f"import sys, numpy as np; {imports}; {read}; sys.stdout.buffer.write({coef}.tobytes())"
        return lambda: np.frombuffer(subprocess.check_output([sys.executable, "-c", program], cwd=folder.name))

    return Contender(prepare)


def logistic(name: str, n: int, p: int, contenders: dict[str, Contender]) -> Workload:
    data = partial(table, n=n, p=p, family="binomial")
    return Workload(name, data, partial(reference, "binomial"), coefficient_error, contenders)


NEW_PROCESSES = {
    "jaxglm": new_process("import jaxglm", "jaxglm.fit(X, y, family='binomial').coef"),
    "scikit-learn": new_process(
        "from sklearn.linear_model import LogisticRegression as L; m = L(C=np.inf, solver='newton-cholesky', tol=1e-7)",
        "np.append(m.fit(X, y).intercept_, m.coef_)",
    ),
}
WORKLOADS = [
    fitting("logistic 1M × 50", "binomial", 1_000_000, 50),
    fitting("poisson 1M × 50", "poisson", 1_000_000, 50),
    fitting("gamma 1M × 50", "gamma", 1_000_000, 50),
    logistic(
        "own loss 1M × 50",
        1_000_000,
        50,
        {"jaxglm": ours(own_logistic_loss), "built-in family": ours("binomial", covariance="HC0")},
    ),
    fitting("independent logistic 1M × 50", "binomial", 1_000_000, 50, False, jaxglm=ours("binomial", covariance=None)),
    fitting("logistic 100k × 500", "binomial", 100_000, 500),
    fitting("least squares 1M × 50", "gaussian", 1_000_000, 50),
    fitting("small logistic 1,000 × 10", "binomial", 1000, 10),
    logistic("new process, 1,000 × 10", 1000, 10, NEW_PROCESSES),
    logistic("new process, 1M × 50", 1_000_000, 50, NEW_PROCESSES),
]
