"""Wald, likelihood-ratio and F tests."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxglm.errors import InputError, listing, warn
from jaxglm.inference.covariance import ROUNDING
from jaxglm.inputs.vectors import as_numbers
from jaxglm.linalg import cholesky, cholesky_solve
from jaxglm.postfit.cautions import why_no_error
from jaxglm.postfit.delta import determined, restrictions
from jaxglm.postfit.nesting import require_nested
from jaxglm.postfit.reading import are_other_rows

if TYPE_CHECKING:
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
        used = matrix[~known].any(axis=0).reshape(len(model.terms), -1).any(axis=1)
        names = [name for name in model.terms[used] if name in {*model.aliased, *model.separated}]
        raise InputError(
            f"{listing(names)} cannot be tested, being aliased or separated. term_tests skips aliased cells. For a "
            "separated term, compare the models with and without it by likelihood_ratio_test."
        )
    target = as_numbers(value, "value")
    if target.ndim and target.shape != (len(matrix),):
        raise InputError(f"value has shape {target.shape}, but the hypothesis has {len(matrix)} rows.")
    moving = matrix[:, (model.estimated | ~np.isfinite(model.coef)).ravel()]
    moving = moving / (abs(moving).max(axis=0) + 1e-300)
    if np.linalg.matrix_rank(moving / (abs(moving).max(axis=1, keepdims=True) + 1e-300), rtol=1e-9) < len(matrix):
        raise InputError("A row of this hypothesis is empty or repeats others. Test fewer restrictions.")
    statistic, cause = wald_statistic(model, matrix, target)
    if cause:
        warn(f"The Wald test is NaN. {cause}")
    return tested(statistic, len(matrix), model.test_df)


def wald_statistic(model: "GLM", matrix: np.ndarray, target: Any = 0.0) -> tuple[float, str]:
    """χ² for independent rows, or NaN and the cause."""
    if model.n_clusters and len(matrix) > model.test_df:
        return math.nan, f"{model.test_df + 1} clusters support at most {model.test_df} restrictions. Test fewer."
    factor, deficit, blind = model.require_inference().map(matrix.__matmul__)
    if not np.isfinite(factor).all():
        return math.nan, "The model has no standard errors."
    triangle: Any = np.linalg.qr(factor.T, mode="r")
    if len(triangle) == len(matrix) and triangle.diagonal().all():
        gap = matrix @ model.finite_coef.ravel() - target
        gap, deficit, blind = (
            np.zeros((len(matrix), 0)) if part is None else solve_triangular(triangle, part, trans="T")
            for part in (gap, deficit, blind)
        )
        statistic = gap @ cholesky_solve(cholesky(np.eye(len(gap)) - deficit @ deficit.T), gap)
        if (blind**2).sum() <= ROUNDING and np.isfinite(statistic):
            return float(statistic), ""
    return math.nan, f"Some of its combinations have no standard error. {why_no_error(model)}"


def likelihood_ratio_test(
    first: "GLM", second: "GLM", data: Any = None, y: Any = None, **options: Any
) -> HypothesisTest:
    """Compare two nested models, in either order: by χ², or by F where the dispersion is estimated.

    If their terms do not show that one contains the other, pass the fitted table; for arrays, `(X1, X2)` and y.
    A Poisson model lies on the boundary of the negative binomial ones, and its p-value allows for that.

    >>> from jaxglm import fit
    >>> X, y = np.array([[0.0], [0], [0], [0], [1], [1], [1], [1]]), [1, 0, 0, 0, 1, 1, 1, 0]
    >>> likelihood_ratio_test(fit(X[:, :0], y, family="binomial"), fit(X, y, family="binomial"))
    χ²(1) = 2.09299, p = 0.148
    """
    tables = data if isinstance(data, tuple) and len(data) == 2 else (data, data)
    pairs = sorted(zip((first, second), tables, strict=True), key=lambda pair: require_likelihood(pair[0]))
    (small, _), (large, _) = pairs
    if small.n_rows != large.n_rows or are_other_rows(small.fingerprint, large.fingerprint):
        raise InputError(
            f"The models were fitted on different rows, responses or weights ({small.n_rows:,} and {large.n_rows:,} "
            "rows). Drop the rows that miss a value in either model's columns, then fit both again."
        )
    if _estimates_theta(large):
        is_comparable = small.family.link == "log" and small.family.name in ("poisson", "negative_binomial")
    else:
        is_comparable = small.family == large.family and not _estimates_theta(small)
    if not is_comparable:
        raise InputError("The models differ in family or link, so neither contains the other. Compare their AIC.")
    df = require_likelihood(large) - require_likelihood(small)
    if small.log_likelihood is not None and large.log_likelihood is not None and math.isinf(large.test_df):
        gain, size = 2 * (large.log_likelihood - small.log_likelihood), abs(small.log_likelihood)
    elif small.deviance is not None and large.deviance is not None and large.dispersion:
        gain, size = (small.deviance - large.deviance) / large.dispersion, small.deviance / large.dispersion
    else:
        raise InputError("These models have no likelihood to compare. Use wald_test.")
    require_nested(pairs[0], pairs[1], y, options)
    if df == 0 or gain < -1e-8 * size:
        raise InputError(
            "The models are not nested: one must have all of the other's terms and more. Compare their AIC."
        )
    test = tested(max(gain, 0), df, large.test_df)
    if _estimates_theta(large) and not _estimates_theta(small) and small.theta is None:
        # Under the Poisson model θ is estimated as infinite half of the time, and then adds nothing.
        other_half = tested(test.statistic, df - 1, math.inf).p_value if df > 1 else 0
        return test._replace(p_value=(test.p_value + other_half) / 2)
    return test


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


def _estimates_theta(model: "GLM") -> bool:
    return require_likelihood(model) > model.rank + model.family.estimates_dispersion
