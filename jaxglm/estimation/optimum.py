"""An optimum, and what the user is told if the solver stops short of one."""

from typing import NamedTuple

import numpy as np

from jaxglm.errors import ConvergenceError
from jaxglm.inference.separation import Separation
from jaxglm.objectives.objective import Derivatives, Objective
from jaxglm.solvers.iteration import State
from jaxglm.solvers.solution import Status


class Optimum(NamedTuple):
    f: Objective  # what `params` minimise: after separation, the objective in the limit
    params: np.ndarray  # flat
    loss: float  # summed, without the penalty
    pearson: float
    steps: int
    free: np.ndarray  # the parameters that were solved for
    factor: np.ndarray | None = None  # F Fᵀ is the inverse information
    inflation: float = np.inf  # the largest variance inflation factor, where known
    aliased: np.ndarray | None = None  # which columns
    separation: Separation | None = None
    caution: str = ""  # what the user of a single fit should be told

    def without_errors(self, cause: str) -> "Optimum":
        return self._replace(factor=None if self.factor is None else self.factor * np.nan, caution=cause)


class NonFiniteStart(ConvergenceError):
    """The loss cannot be evaluated where the solver starts."""


class Unconverged(ConvergenceError):
    """The solver stopped short of an optimum."""

    reached: Optimum | None = None


def require_finite_start(derivatives: Derivatives) -> None:
    # Without a Hessian, the squared gradient overflows about where it would.
    curvature = derivatives.gradient**2 if derivatives.hessian is None else derivatives.hessian.diagonal
    if not np.isfinite(derivatives.value + derivatives.gradient.sum() + curvature.sum()):
        raise NonFiniteStart(
            "The loss or its derivatives are not finite at the starting coefficients. Pass a start= at which "
            "every row's predictor is valid for the loss, and rescale any column with values beyond 1e150."
        )


def require_converged(state: State, max_steps: int, reached: Optimum | None = None) -> None:
    if state.status == Status.CONVERGED:
        return
    if state.receding >= 3:
        cause = "the loss keeps falling as the coefficients grow, so its minimum is at infinity"
        remedy = "Pass a penalty such as l2=0.01."
    elif state.status == Status.MAX_STEPS and not state.rejections:
        cause = f"it was still moving after {max_steps:,} steps"
        remedy = "Raise max_steps=, or pass a penalty such as l2=0.01."
    else:
        cause = "no step lowers the loss, although its slope is not zero"
        remedy = (
            "The optimum may lie on a kink of the loss or on the edge of the link's domain: "
            "try a smooth loss, or the default link."
        )
    error = Unconverged(f"The fit did not converge: {cause}. {remedy}")
    error.reached = reached
    raise error
