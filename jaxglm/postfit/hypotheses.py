"""Tests within one model: of any linear hypothesis, and of each term."""

import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.linalg import null_space, solve_triangular

from jaxglm.errors import InputError, listing, warn
from jaxglm.estimation.estimate import Options, estimate
from jaxglm.inference.covariance import ROUNDING
from jaxglm.inputs.term_lookup import whole_terms
from jaxglm.inputs.vectors import as_numbers
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.delta import determined, for_each_predictor, restrictions
from jaxglm.postfit.reading import Observed, training_rows

if TYPE_CHECKING:
    import pandas as pd

    from jaxglm.models.glm import GLM


class HypothesisTest(NamedTuple):
    statistic: float  # χ² if `df_residual` is infinite, else F
    df: int
    df_residual: float
    p_value: float

    def __repr__(self) -> str:
        name = f"χ²({self.df})" if math.isinf(self.df_residual) else f"F({self.df}, {self.df_residual})"
        return f"{name} = {self.statistic:.6g}, p = {self.p_value:.4g}"


def wald_test(model: "GLM", hypothesis: Any, value: Any = 0.0) -> HypothesisTest:
    """Test R·coef = value, by the model's own covariance.

    `hypothesis` is the matrix R, over `coef.ravel()`; or a term's name, or a dict of terms' multipliers such as
    {"a": 1, "b": -1}; or a list of those, to test them together. A factor's name stands for all its levels.
    """
    model.require_inference()
    matrix = restrictions(model, hypothesis)
    if not (known := determined(model, matrix)).all():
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
    matrix = for_each_predictor(model, matrix * ~model.is_aliased)
    if not len(matrix):
        return 0.0, 0, ""
    if not determined(model, matrix).all():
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
