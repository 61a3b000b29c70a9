"""Generalized linear models on JAX: write the loss, and everything else is derived.

Names load on first use, so importing this package is instant and changes no JAX setting.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": ["ConvergenceError", "Error", "FitWarning", "InputError", "SeparationError"],
    "families.base": ["Family"],
    "objectives": ["Objective", "log_likelihood", "objective"],
    "solvers.solution": ["Solution", "Status"],
    "solvers.descent": ["gradient_descent"],
    "solvers.exact": ["newton"],
    "solvers.linear": ["least_squares"],
    "models.fitting": ["fit"],
    "models.glm": ["GLM"],
    "analysis.sweeps": ["sweep"],
    "analysis.convexity": ["check_convexity"],
    "analysis.definiteness": ["is_psd"],
    "models.generative": ["naive_bayes"],
    "models.neighbors": ["nearest_neighbors"],
    "models.storage": ["load"],
    "models.paths": ["fit_path"],
    "models.resampling": ["bootstrap"],
    "models.batches": ["fit_many"],
    "models.hypotheses": ["likelihood_ratio_test"],
    "inputs.files": ["read_table"],
    "sharding": ["shard"],
}
_SUBMODULES = ["bayes", "estimators", "features", "margins", "plots"]
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_HOME, *_SUBMODULES])
