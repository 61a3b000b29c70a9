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
    from jaxglm import penalties as penalties
    from jaxglm import plots as plots
    from jaxglm.analysis.convexity import check_convexity as check_convexity
    from jaxglm.analysis.definiteness import is_psd as is_psd
    from jaxglm.analysis.spectra import sharpness as sharpness
    from jaxglm.analysis.spectra import spectrum as spectrum
    from jaxglm.analysis.sweeps import sweep as sweep
    from jaxglm.classifiers.naive_bayes import naive_bayes as naive_bayes
    from jaxglm.classifiers.neighbors import nearest_neighbors as nearest_neighbors
    from jaxglm.errors import ConvergenceError as ConvergenceError
    from jaxglm.errors import Error as Error
    from jaxglm.errors import FitWarning as FitWarning
    from jaxglm.errors import InputError as InputError
    from jaxglm.errors import SeparationError as SeparationError
    from jaxglm.families.base import Family as Family
    from jaxglm.inputs.files.reading import read_table as read_table
    from jaxglm.inputs.sharding import shard as shard
    from jaxglm.models.bootstrap import bootstrap as bootstrap
    from jaxglm.models.fitting import fit as fit
    from jaxglm.models.glm import GLM as GLM
    from jaxglm.models.many import fit_many as fit_many
    from jaxglm.models.paths import fit_path as fit_path
    from jaxglm.objectives.building import log_likelihood as log_likelihood
    from jaxglm.objectives.building import objective as objective
    from jaxglm.objectives.objective import Objective as Objective
    from jaxglm.postfit.nesting import likelihood_ratio_test as likelihood_ratio_test
    from jaxglm.postfit.summary import compare as compare
    from jaxglm.solvers.gradient_descent import gradient_descent as gradient_descent
    from jaxglm.solvers.least_squares import least_squares as least_squares
    from jaxglm.solvers.newton import newton as newton
    from jaxglm.solvers.solution import Solution as Solution
    from jaxglm.solvers.solution import Status as Status
    from jaxglm.storage.model_files import load as load

__version__ = "0.2.0"

_EXPORTS = {
    "errors": ["ConvergenceError", "Error", "FitWarning", "InputError", "SeparationError"],
    "families.base": ["Family"],
    "objectives.objective": ["Objective"],
    "objectives.building": ["log_likelihood", "objective"],
    "solvers.solution": ["Solution", "Status"],
    "solvers.gradient_descent": ["gradient_descent"],
    "solvers.newton": ["newton"],
    "solvers.least_squares": ["least_squares"],
    "models.fitting": ["fit"],
    "models.glm": ["GLM"],
    "analysis.sweeps": ["sweep"],
    "analysis.convexity": ["check_convexity"],
    "analysis.spectra": ["sharpness", "spectrum"],
    "analysis.definiteness": ["is_psd"],
    "classifiers.naive_bayes": ["naive_bayes"],
    "classifiers.neighbors": ["nearest_neighbors"],
    "storage.model_files": ["load"],
    "models.paths": ["fit_path"],
    "models.bootstrap": ["bootstrap"],
    "models.many": ["fit_many"],
    "postfit.nesting": ["likelihood_ratio_test"],
    "postfit.summary": ["compare"],
    "inputs.files.reading": ["read_table"],
    "inputs.sharding": ["shard"],
}
_SUBMODULES = ["bayes", "estimators", "features", "margins", "penalties", "plots"]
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
