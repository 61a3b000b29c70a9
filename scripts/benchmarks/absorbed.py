"""`fit` with absorbed effects and clustered errors, from the raw frame to the coefficients and their errors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload

_LEVELS = {"worker": 50_000, "firm": 2_000, "year": 30}
_NUMBERS = ["a", "b", "c", "d", "e"]
_FORMULA = f"y ~ {' + '.join(_NUMBERS)} | {' + '.join(_LEVELS)}"


def panel(family: str, moving: float, seed: int, n: int = 1_000_000) -> Any:
    """A share `moving` of the rows is at a random firm, and the rest at the worker's own."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    codes = {name: rng.integers(count, size=n) for name, count in _LEVELS.items()}
    codes["firm"] = np.where(rng.random(n) < moving, codes["firm"], codes["worker"] % _LEVELS["firm"])
    effects = sum(0.4 * rng.standard_normal(count)[codes[name]] for name, count in _LEVELS.items())
    x = rng.standard_normal((n, len(_NUMBERS))) + 0.5 * effects[:, None]
    eta = x @ [0.3, -0.2, 0.1, -0.1, 0.05] + effects
    y = rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.standard_normal(n)
    return pd.DataFrame({"y": y, **dict(zip(_NUMBERS, x.T, strict=True)), **codes})


def reference(family: str, frame: Any) -> np.ndarray:
    """Reweighted least squares on sparse dummies by SciPy's LSMR, and the sandwich from its formula."""
    from scipy import sparse
    from scipy.sparse.linalg import lsmr

    frame = frame[frame.groupby("worker").y.transform(lambda y: y.any() and len(y) > 1).astype(bool)]
    n, y, x = len(frame), frame.y.to_numpy(), frame[_NUMBERS].to_numpy()
    codes = [np.unique(frame[name], return_inverse=True)[1] for name in _LEVELS]
    dummies = sparse.hstack([sparse.csr_array((np.ones(n), (np.arange(n), own))) for own in codes], format="csr")

    def within(column: np.ndarray, h: np.ndarray) -> np.ndarray:
        scaled = sparse.diags_array(h**0.5) @ dummies @ sparse.diags_array((h @ dummies) ** -0.5)
        return column - scaled @ lsmr(scaled, h**0.5 * column, atol=1e-11, btol=1e-11)[0] / h**0.5

    eta, left = np.log(y + 0.5) if family == "poisson" else y, x
    for _ in range(7 if family == "poisson" else 1):
        h = np.exp(eta) if family == "poisson" else np.ones(n)
        working = eta + y / h - 1 if family == "poisson" else y
        left, target = np.column_stack([within(column, h) for column in left.T]), within(working, h)
        bread = np.linalg.inv(left.T * h @ left)
        coef = bread @ (left.T @ (h * target))
        eta = working - (target - left @ coef)
    scores = dummies[:, : codes[0].max() + 1].T @ (left * (h * (working - eta))[:, None]) @ bread
    charged = len(coef) + dummies.shape[1] - len(scores) - 1
    return np.append(coef, np.sqrt((scores**2).sum(axis=0) * len(scores) / (len(scores) - 1) * (n - 1) / (n - charged)))


def error(_: Any, found: np.ndarray, expected: np.ndarray) -> float:
    """Standard errors need two digits fewer than coefficients."""
    coef, errors = np.split(abs(found / expected - 1), 2)
    return float(max(coef.max(), errors.max() / 100))


def ours(family: str, frame: Any, _: None) -> Callable[[], np.ndarray]:
    from jaxglm import fit

    def call() -> np.ndarray:
        model = fit(_FORMULA, frame, family=family, cluster="worker")
        return np.append(model.coef, model.std_errors)

    return call


def pyfixest(family: str, frame: Any, _: None) -> Callable[[], np.ndarray]:
    from pyfixest import feols, fepois

    def call() -> np.ndarray:
        model = (fepois if family == "poisson" else feols)(_FORMULA, frame, vcov={"CRV1": "worker"})
        return np.append(model.coef(), model.se())

    return call


def workload(name: str, family: str, moving: float) -> Workload:
    peer = Contender(partial(pyfixest, family), needs="pyfixest")
    contenders = {"jaxglm": Contender(partial(ours, family)), "pyfixest": peer}
    return Workload(name, partial(panel, family, moving), partial(reference, family), error, contenders)


WORKLOADS = [
    workload("absorbed effects, Poisson, 1M rows", "poisson", 1.0),
    workload("absorbed effects, least squares, 1M rows", "gaussian", 1.0),
    workload("absorbed effects, least squares, few movers", "gaussian", 0.02),
]
