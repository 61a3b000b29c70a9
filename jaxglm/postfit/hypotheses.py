"""Questions about the coefficients of one model: contrasts by the delta method, Wald tests, and tests of terms."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import null_space, solve_triangular

from jaxglm.arrays import Array, row_squares
from jaxglm.errors import InputError, listing, warn
from jaxglm.estimation.estimate import Options, estimate
from jaxglm.inference.covariance import ROUNDING
from jaxglm.inputs.term_lookup import term_positions, whole_terms
from jaxglm.inputs.vectors import as_numbers
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.reading import Observed, training_rows

if TYPE_CHECKING:
    import pandas as pd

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


class HypothesisTest(NamedTuple):
    statistic: float  # χ² if `df_residual` is infinite, else F
    df: int
    df_residual: float
    p_value: float

    def __repr__(self) -> str:
        name = f"χ²({self.df})" if math.isinf(self.df_residual) else f"F({self.df}, {self.df_residual})"
        return f"{name} = {self.statistic:.6g}, p = {self.p_value:.4g}"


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
        jacobian = _restrictions(model, combination)
        value = jacobian @ model.finite_coef.ravel()
    unknown = np.where(_determined(model, jacobian), 0, np.nan)
    if np.isnan(unknown).any():
        warn(f"The contrast is NaN. {model.why_undetermined('It depends')}")
    found = delta_method(model, value + unknown, jacobian + unknown[:, None], level)
    found = found.exponentiated() if exponentiate else found
    return Estimate(*(part.item() for part in found)) if len(value) == 1 else found


def wald_test(model: "GLM", hypothesis: Any, value: Any = 0.0) -> HypothesisTest:
    """Test R·coef = value, by the model's own covariance.

    `hypothesis` is the matrix R, over `coef.ravel()`; or a term's name, or a dict of terms' multipliers such as
    {"a": 1, "b": -1}; or a list of those, to test them together. A factor's name stands for all its levels.
    """
    model.require_inference()
    matrix = _restrictions(model, hypothesis)
    if not (known := _determined(model, matrix)).all():
        used = model.terms_with(matrix[~known].any(axis=0))
        names = [name for name in used if name in {*model.aliased, *model.separated}]
        raise InputError(
            f"{listing(names)} cannot be tested, being aliased or separated. term_tests skips aliased cells. For a "
            "separated term, compare the models with and without it by likelihood_ratio_test."
        )
    target = as_numbers(value, "value")
    if target.ndim and target.shape != (len(matrix),):
        raise InputError(f"value has shape {target.shape}, but the hypothesis has {len(matrix)} rows.")
    moving = matrix[:, ~model.is_held.ravel()]
    moving = moving / (abs(moving).max(axis=0) + 1e-300)  # the rank must not depend on the units
    if np.linalg.matrix_rank(moving / (abs(moving).max(axis=1, keepdims=True) + 1e-300), rtol=1e-9) < len(matrix):
        raise InputError("A row of this hypothesis is empty or repeats others. Test fewer restrictions.")
    statistic, cause = _wald_statistic(model, matrix, target)
    if cause:
        warn(f"The Wald test is NaN. {cause}")
    return tested(statistic, len(matrix), model.test_df)


def _wald_statistic(model: "GLM", matrix: np.ndarray, target: Any = 0.0) -> tuple[float, str]:
    """χ² for independent rows, or NaN and the cause."""
    if model.n_clusters and len(matrix) > model.test_df:
        return math.nan, f"{model.test_df + 1} clusters support at most {model.test_df} restrictions. Test fewer."
    factor, deficit, blind = model.require_inference().map(matrix.__matmul__)
    if not np.isfinite(factor).all():
        return math.nan, "The model has no standard errors."
    triangle: Any = np.linalg.qr(factor.T, mode="r")
    if len(triangle) == len(matrix) and triangle.diagonal().all():
        # In units that make the factor's part of the covariance the identity.
        gap, deficit, blind = (
            np.zeros((len(matrix), 0)) if part is None else solve_triangular(triangle, part, trans="T")
            for part in (matrix @ model.finite_coef.ravel() - target, deficit, blind)
        )
        statistic = gap @ cholesky_solve(cholesky(np.eye(len(gap)) - deficit @ deficit.T), gap)
        if (blind**2).sum() <= ROUNDING and np.isfinite(statistic):
            return float(statistic), ""
    return math.nan, f"Some of its combinations have no standard error. {model.why_no_error()}"


def term_tests(model: "GLM", X: Any = None, y: Any = None, **options: Any) -> "pd.DataFrame":
    """A data frame of `statistic`, `df` and `p_value` for each whole term, as R's `car::Anova` gives.

    Each is tested after all the others, except those that contain it (type II). Without the data these are Wald
    tests, by the model's own covariance. With the fitted data, as for `residuals`, they are likelihood-ratio tests.
    The statistic is F if `test_df` is finite, and otherwise χ².
    """
    import pandas as pd

    if X is None:
        model.require_inference()
    else:
        require_likelihood(model)
        training = training_rows(model, X, y, options)

    @cache
    def cost(dropped: frozenset[int]) -> tuple[float, int, str]:
        """The χ² and degrees of freedom of holding these coefficients at 0, and the cause of a NaN."""
        if not dropped:
            return 0.0, 0, ""
        is_dropped = np.isin(np.arange(len(model.terms)), list(dropped))
        return _by_wald(model, is_dropped) if X is None else _by_likelihood(model, training, is_dropped)

    terms, variables = whole_terms(model.encoder, model.intercept), model.encoder.term_variables
    table, causes = [], dict[str, list[str]]()
    for name, own in terms.items():
        containing = [other for other in terms if variables[name] and variables[name] < variables[other]]
        above = frozenset(place for other in containing for place in terms[other])
        (total, df, cause), (rest, rest_df, _) = cost(above.union(own)), cost(above)
        if df == rest_df:
            cause = "Other terms span each, so it has no degrees of freedom."
        if cause:
            causes.setdefault(cause, []).append(name)
        test = tested(math.nan if cause else max(total - rest, 0), max(1, df - rest_df), model.test_df)
        table.append((test.statistic, df - rest_df, test.p_value))
    for cause, names in causes.items():
        warn(f"No test of {listing(names)}. {cause}")
    return pd.DataFrame(table, pd.Index(list(terms), name="term"), ["statistic", "df", "p_value"])


def _by_wald(model: "GLM", dropped: np.ndarray) -> tuple[float, int, str]:
    """Of the combinations of the dropped coefficients that can be estimated."""
    each = np.eye(len(dropped))
    tied = dropped & (model.is_aliased if model.null_space is None else model.null_space.any(axis=1))
    matrix = each[dropped & ~tied]
    if model.null_space is not None and tied.any():  # of tied columns, only what is orthogonal to their dependencies
        null = model.null_space[tied] / (abs(model.null_space[tied]).max(axis=0) + 1e-300)
        scale = abs(null).max(axis=1)
        matrix = np.vstack([matrix, (null_space(null.T / scale, 1e-8).T / scale) @ each[tied]])
    matrix = _for_each_predictor(model, matrix * ~model.is_aliased)
    if not len(matrix):
        return 0.0, 0, ""
    if not _determined(model, matrix).all():
        return math.nan, len(matrix), "Each is separated, or part of a term that is. Pass the data to test it."
    statistic, cause = _wald_statistic(model, matrix)
    return statistic, len(matrix), cause


def _by_likelihood(model: "GLM", training: Observed, dropped: np.ndarray) -> tuple[float, int, str]:
    refuse_absorbed(model, "A refit without a term", "Leave the data out, for Wald tests")
    if model.dispersion is None:
        raise InputError("This model has no likelihood to compare. Leave the data out, for Wald tests.")
    setup, kept = training.setup, np.flatnonzero(~dropped)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        if not len(kept):
            loss, rank = setup.null.loss(model.family), 0
        else:
            f = replace(setup.f, design=setup.f.design.take_columns(kept))
            optimum = estimate(replace(setup, f=f, shift=setup.shift[kept]), Options())
            loss, rank = optimum.loss, len(kept) - (0 if optimum.aliased is None else int(optimum.aliased.sum()))
        full_rank = len(dropped) - len(model.aliased)  # in columns, each with a coefficient for every class but one
        df = (full_rank - rank) * model.rank // full_rank
        return np.divide(2 * (loss - training.loss), model.dispersion), df, ""


def require_likelihood(model: "GLM") -> int:
    """The number of parameters, if a likelihood ratio holds for this model."""
    if model.statistics.n_parameters is None or model.firth or model.on_bound is not None:
        raise InputError(
            "A likelihood ratio needs maximum-likelihood fits, without a penalty, bounds= or firth=. Use a Wald test."
        )
    if model.covariance_type == "cluster":
        raise InputError("A likelihood ratio assumes independent rows, and these are clustered. Use a Wald test.")
    return model.statistics.n_parameters


def tested(chi_squared: float, df: int, df_residual: float) -> HypothesisTest:
    from scipy.special import chdtrc, fdtrc

    if math.isinf(df_residual):
        return HypothesisTest(float(chi_squared), df, df_residual, float(chdtrc(df, chi_squared)))
    return HypothesisTest(float(chi_squared / df), df, df_residual, float(fdtrc(df, df_residual, chi_squared / df)))


def _determined(model: "GLM", matrix: np.ndarray) -> np.ndarray:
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


def _restrictions(model: "GLM", hypothesis: Any) -> np.ndarray:
    """A matrix over the flat coefficients, from a name, a dict of multipliers, a list of those, or numbers."""
    parts = [hypothesis] if isinstance(hypothesis, str | Mapping) or not np.iterable(hypothesis) else list(hypothesis)
    if parts and all(isinstance(part, str | Mapping) for part in parts):
        rows = [_combined(model, {part: 1} if isinstance(part, str) else part) for part in parts]
        return _for_each_predictor(model, np.vstack(rows))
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


def _for_each_predictor(model: "GLM", matrix: np.ndarray) -> np.ndarray:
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
