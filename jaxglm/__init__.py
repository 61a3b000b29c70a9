"""Generalized linear models on JAX: write the loss, and everything else is derived.

Names load on first use, so importing this package is instant and changes no JAX setting.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow `__getattr__`
    from jaxglm import bayes as bayes
    from jaxglm import estimators as estimators
    from jaxglm import features as features
    from jaxglm import margins as margins
    from jaxglm import plots as plots
    from jaxglm.analysis.convexity import check_convexity as check_convexity
    from jaxglm.analysis.definiteness import is_psd as is_psd
    from jaxglm.analysis.sweeps import sweep as sweep
    from jaxglm.errors import ConvergenceError as ConvergenceError
    from jaxglm.errors import Error as Error
    from jaxglm.errors import FitWarning as FitWarning
    from jaxglm.errors import InputError as InputError
    from jaxglm.errors import SeparationError as SeparationError
    from jaxglm.families.base import Family as Family
    from jaxglm.inputs.files import read_table as read_table
    from jaxglm.models.batches import fit_many as fit_many
    from jaxglm.models.fitting import fit as fit
    from jaxglm.models.generative import naive_bayes as naive_bayes
    from jaxglm.models.glm import GLM as GLM
    from jaxglm.models.hypotheses import likelihood_ratio_test as likelihood_ratio_test
    from jaxglm.models.neighbors import nearest_neighbors as nearest_neighbors
    from jaxglm.models.paths import fit_path as fit_path
    from jaxglm.models.resampling import bootstrap as bootstrap
    from jaxglm.models.storage import load as load
    from jaxglm.objectives import Objective as Objective
    from jaxglm.objectives import log_likelihood as log_likelihood
    from jaxglm.objectives import objective as objective
    from jaxglm.sharding import shard as shard
    from jaxglm.solvers.descent import gradient_descent as gradient_descent
    from jaxglm.solvers.exact import newton as newton
    from jaxglm.solvers.linear import least_squares as least_squares
    from jaxglm.solvers.solution import Solution as Solution
    from jaxglm.solvers.solution import Status as Status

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
