"""Each module here lists its `WORKLOADS`. Contenders import their library only when they run."""

import compileall
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10)


@dataclass(frozen=True)
class Contender:
    # (data, tolerance) -> the call to time. Imports go before that call; all work on the data goes inside it.
    prepare: Callable[[Any, Any], Callable[[], Any]]
    tolerances: tuple[Any, ...] = (None,)  # loosest first; the first that is accurate gets timed
    # An optional package. NAME_PYTHON in the environment can point to a Python that has it.
    needs: str | None = None

    def python(self) -> str | None:
        if self.needs is None or importlib.util.find_spec(self.needs):
            return sys.executable
        return os.environ.get(f"{self.needs.upper()}_PYTHON")


@dataclass(frozen=True)
class Workload:
    name: str
    data: Callable[[int], Any]  # of a seed
    reference: Callable[[Any], Any]  # the right answer for the data, from code other than jaxglm's
    error: Callable[[Any, Any, Any], float]  # (data, result, reference); at most 1e-6 counts as accurate
    contenders: dict[str, Contender]  # "jaxglm" and its peers


def folder_with_package() -> tempfile.TemporaryDirectory[str]:
    """Where to start a new process. It finds a copy of jaxglm there, byte-compiled as an install and the peers are."""
    folder = tempfile.TemporaryDirectory()
    package = shutil.copytree(Path(importlib.util.find_spec("jaxglm").origin).parent, f"{folder.name}/jaxglm")
    compileall.compile_dir(package, quiet=1)
    return folder


def table(seed: int, n: int, p: int, family: str, correlated: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Correlated columns are AR(1) with ρ = 0.9 and scales from 0.1 to 10."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    if correlated:
        X = X @ np.linalg.cholesky(0.9 ** abs(np.arange(p)[:, None] - np.arange(p))).T
    eta = X @ rng.standard_normal(p)
    eta /= eta.std()
    if correlated:
        X *= np.logspace(-1, 1, p)
    if family == "binomial":
        return X, 1.0 * (eta + rng.logistic(size=n) > 0.3)
    if family == "poisson":
        return X, 1.0 * rng.poisson(np.exp(0.5 * eta))
    return X, rng.gamma(2, np.exp(0.5 * eta)) if family == "gamma" else 1 + eta + rng.standard_normal(n)


def coefficient_error(data: Any, coef: Any, reference: np.ndarray) -> float:
    """The relative error of intercept and slopes, with each slope scaled by its column's spread."""
    spread = np.append(1, data[0][:20_000].std(axis=0))
    return float(np.linalg.norm((coef - reference) * spread) / np.linalg.norm(reference * spread))
