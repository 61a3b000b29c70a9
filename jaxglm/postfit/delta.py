"""Standard errors, intervals and p-values for any function of the coefficients, by the delta method."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, row_squares
from jaxglm.errors import InputError, warn
from jaxglm.inference.covariance import ROUNDING
from jaxglm.inputs.term_lookup import term_positions
from jaxglm.inputs.vectors import as_numbers

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM


class Estimate(NamedTuple):
    """Each is a number, or an array if several things were estimated."""

    estimate: Any
    std_error: Any
    lower: Any
    upper: Any
    p_value: Any  # for a true value of 0

    def exponentiated(self) -> "Estimate":
        """As a ratio. The interval is the image of this one, and the test is still of no effect."""
        with np.errstate(over="ignore", invalid="ignore"):
            ratio = np.exp(self.estimate)
            return Estimate(ratio, ratio * self.std_error, np.exp(self.lower), np.exp(self.upper), self.p_value)

    def __repr__(self) -> str:
        shown = (np.array2string(np.asarray(part), formatter={"all": "{:.6g}".format}) for part in self)
        return "{} (std error {}), from {} to {}, p = {}".format(*shown)


def delta_method(
    model: "GLM", value: np.ndarray, jacobian: np.ndarray, level: float, tolerated: float = ROUNDING
) -> Estimate:
    """For values with this Jacobian in the flat coefficients. `tolerated` is as for `Covariance.errors`."""
    from scipy.special import stdtr

    critical, covariance = model.critical_value(level), model.require_inference()
    error = covariance.errors(lambda part: row_squares(jacobian @ part), tolerated)
    if covariance.has_gaps and (lost := np.count_nonzero(np.isnan(error) & np.isfinite(jacobian).all(axis=1))):
        warn(f"{lost:,} of {len(error):,} estimates have no standard error. {model.why_no_error()}")
    if model.on_bound is not None and (pinned := (error == 0) & jacobian[:, model.on_bound.ravel()].any(axis=1)).any():
        warn(f"{pinned.sum():,} of {len(error):,} estimates have no standard error. Each lies on a bound.")
        error[pinned] = np.nan
    with np.errstate(all="ignore"):
        p_value = 2 * stdtr(model.test_df, -abs(value / error))
    return Estimate(value, error, value - critical * error, value + critical * error, p_value)


def contrast(model: "GLM", combination: Any, *, level: float = 0.95, exponentiate: bool = False) -> Estimate:
    """A combination of coefficients, with `estimate`, `std_error`, `lower`, `upper` and `p_value`.

    Give multipliers by term, such as {"a": 1, "b": -1}, or anything else that `wald_test` takes. Or give a function
    that JAX can differentiate, such as `lambda coef: coef["a"] / coef["b"]`. `exponentiate` gives a ratio.

    >>> from jaxglm import fit
    >>> model = fit([0, 0, 1, 1], [2, 4, 5, 7], family="poisson")
    >>> model.contrast(lambda coef: jnp.exp(coef["Intercept"] + coef["x0"]))
    6 (std error 1.73205), from 2.60524 to 9.39476, p = 0.000532006
    """
    if callable(combination):
        value, jacobian = _linearised(model, combination)
    else:
        jacobian = restrictions(model, combination)
        value = jacobian @ model.finite_coef.ravel()
    unknown = np.where(determined(model, jacobian), 0, np.nan)
    if np.isnan(unknown).any():
        warn(f"The contrast is NaN. {model.why_undetermined('It depends')}")
    found = delta_method(model, value + unknown, jacobian + unknown[:, None], level)
    found = found.exponentiated() if exponentiate else found
    return Estimate(*(part.item() for part in found)) if len(value) == 1 else found


def determined(model: "GLM", matrix: np.ndarray) -> np.ndarray:
    """For each row, whether that combination of the flat coefficients has a finite estimate.

    It may use aliased or separated coefficients, if what the data leave open about them cancels.
    """
    by_term, null = matrix.reshape(len(matrix), len(model.finite_coef), -1), model.predictor.null
    known: Array = ~by_term[:, model.is_aliased].any(axis=(1, 2))
    if null is not None:
        known |= _is_orthogonal(by_term.mT, null[: len(model.finite_coef)]).all(axis=1)
    if (limit := model.limit) is not None:
        cancels = limit.drift is not None and _is_orthogonal(matrix, limit.drift.ravel())
        known &= cancels | ~matrix[:, limit.signs.ravel() != 0].any(axis=1)
    return known


def restrictions(model: "GLM", hypothesis: Any) -> np.ndarray:
    """A matrix over the flat coefficients, from a name, a dict of multipliers, a list of those, or numbers."""
    parts = [hypothesis] if isinstance(hypothesis, str | Mapping) or not np.iterable(hypothesis) else list(hypothesis)
    if parts and all(isinstance(part, str | Mapping) for part in parts):
        rows = [_combined(model, {part: 1} if isinstance(part, str) else part) for part in parts]
        return for_each_predictor(model, np.vstack(rows))
    matrix = np.atleast_2d(as_numbers(hypothesis, "hypothesis")).astype(np.float64)
    if matrix.shape[1:] != (model.coef.size,) or not np.isfinite(matrix).all():
        raise InputError(f"The hypothesis needs {model.coef.size} finite columns, one for each coefficient.")
    return matrix


def _combined(model: "GLM", multipliers: Mapping[str, float]) -> np.ndarray:
    """A matrix over the terms. Whole factors are combined level by level, and a baseline level adds nothing."""
    places = [_positions(model, name) for name in multipliers]
    amounts = as_numbers(list(multipliers.values()), "A multiplier")
    counts = {len(own) or 1 for own in places}
    if len(counts) != 1 or amounts.ndim != 1 or not np.isfinite(amounts).all():
        raise InputError(f"{multipliers} needs terms with equally many coefficients, and a finite number for each.")
    matrix = np.zeros((counts.pop(), len(model.finite_coef)))
    for own, amount in zip(places, amounts, strict=True):
        matrix[range(len(own)), own] += amount
    return matrix


def for_each_predictor(model: "GLM", matrix: np.ndarray) -> np.ndarray:
    """A matrix over the terms as one over the flat coefficients. It holds for every class but the baseline."""
    return np.kron(matrix, np.eye(model.coef.shape[1])[1:]) if model.coef.ndim == 2 else matrix


def _positions(model: "GLM", name: str) -> range:
    return term_positions(model.encoder, model.intercept, name, or_baseline=True)


class _Coefficients:
    """What a user's function looks them up in, by name."""

    def __init__(self, model: "GLM", values: Array) -> None:
        self.model, self.values = model, values

    def __getitem__(self, name: str) -> Array:
        places = _positions(self.model, name)
        if not places:
            return 0 * self.values[0]
        return self.values[places[0]] if len(places) == 1 else self.values[places.start : places.stop]


def _linearised(model: "GLM", function: Callable[[Any], Array]) -> tuple[np.ndarray, np.ndarray]:
    def twice(coef: Array) -> tuple[Array, Array]:
        value = jnp.ravel(jnp.asarray(function(_Coefficients(model, coef)), float))
        return value, value

    try:
        with jax.enable_x64(True):
            jacobian, value = jax.device_get(jax.jacrev(twice, has_aux=True)(model.finite_coef))
    except jax.errors.JAXTypeError as error:
        raise InputError("JAX cannot differentiate the function. Use jax.numpy in it, not NumPy or math.") from error
    return value, jacobian.reshape(len(value), -1)


def _is_orthogonal(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return abs(matrix @ vector) <= 1e-7 * (abs(matrix) @ abs(vector))
