"""Wald, likelihood-ratio and F tests."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import InputError, listing, unknown
from jaxglm.inputs.vectors import as_numbers

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_OFFSETS = {"offset", "exposure"}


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
    factor = model.require_inference()
    matrix = _restrictions(model, hypothesis)
    used = matrix.any(axis=0).reshape(model.coef.shape) & ~model.estimated
    if model.family.is_multinomial:
        used[:, 0] = False
    if used.any():
        names = model.terms[used.reshape(len(used), -1).any(axis=1)].tolist()
        raise InputError(
            f"{listing(names)} cannot be tested, being aliased or separated. For a separated term, "
            "compare the models with and without it by likelihood_ratio_test."
        )
    target = as_numbers(value, "value")
    if target.ndim and target.shape != (len(matrix),):
        raise InputError(f"value has shape {target.shape}, but the hypothesis has {len(matrix)} rows.")
    gap, spread = matrix @ model.finite_coef.ravel() - target, matrix @ factor
    scale = np.linalg.norm(spread, axis=1)
    if (scale > 0).all():
        whitened, _, rank, _ = np.linalg.lstsq(spread / scale[:, None], gap / scale, rcond=1e-7)
        if rank == len(matrix):
            return _test(whitened @ whitened, len(matrix), model.test_df)
    raise InputError(
        "The covariance cannot tell the rows of this hypothesis apart: one repeats others, or there are fewer "
        "clusters than rows. Test fewer restrictions."
    )


def likelihood_ratio_test(first: "GLM", second: "GLM") -> HypothesisTest:
    """Compare two nested models, in either order: by χ², or by F where the dispersion is estimated.

    >>> from jaxglm import fit
    >>> X, y = np.array([[0.0], [0], [0], [0], [1], [1], [1], [1]]), [1, 0, 0, 0, 1, 1, 1, 0]
    >>> likelihood_ratio_test(fit(X[:, :0], y, family="binomial"), fit(X, y, family="binomial"))
    χ²(1) = 2.09299, p = 0.148
    """
    small, large = sorted([first, second], key=_n_parameters)
    if (small.fingerprint, small.n_rows) != (large.fingerprint, large.n_rows):
        raise InputError(
            f"The models were fitted on different rows, responses or weights ({small.n_rows:,} and {large.n_rows:,} "
            "rows). Drop the rows that miss a value in either model's columns, then fit both again."
        )
    if not _same_family(small, large):
        raise InputError("The models differ in family or link, so neither contains the other. Compare their AIC.")
    # The reverse is nested if the larger model has the offset as a column.
    if large.row_options.keys() & _OFFSETS and not small.row_options.keys() & _OFFSETS:
        raise InputError("Only the larger model has an offset or exposure, so they are not nested. Give it to both.")
    if any(model.covariance_type == "cluster" for model in (small, large)):
        raise InputError("A likelihood ratio assumes independent rows, and these are clustered. Use wald_test.")
    df = _n_parameters(large) - _n_parameters(small)
    if small.log_likelihood is not None and large.log_likelihood is not None and math.isinf(large.test_df):
        gain, size = 2 * (large.log_likelihood - small.log_likelihood), abs(small.log_likelihood)
    elif small.deviance is not None and large.deviance is not None and large.dispersion:
        gain, size = (small.deviance - large.deviance) / large.dispersion, small.deviance / large.dispersion
    else:
        raise InputError("These models have no likelihood to compare. Use wald_test.")
    if df == 0 or gain < -1e-8 * size:
        raise InputError(
            "The models are not nested: one must have all of the other's terms and more. Compare their AIC."
        )
    return _test(max(gain, 0), df, large.test_df)


def _n_parameters(model: "GLM") -> int:
    if model.statistics.n_parameters is None or model.firth:
        raise InputError(
            "A likelihood ratio needs maximum-likelihood fits, without a penalty or firth=. Use wald_test."
        )
    return model.statistics.n_parameters


def _same_family(a: "GLM", b: "GLM") -> bool:
    if a.theta is not None and b.theta is not None:
        return a.theta == b.theta or _n_parameters(b) > b.rank  # each may have its own estimate of θ
    return a.family == b.family


def _test(chi_squared: float, df: int, df_residual: float) -> HypothesisTest:
    from scipy.special import chdtrc, fdtrc

    if math.isinf(df_residual):
        return HypothesisTest(float(chi_squared), df, df_residual, float(chdtrc(df, chi_squared)))
    return HypothesisTest(float(chi_squared / df), df, df_residual, float(fdtrc(df, df_residual, chi_squared / df)))


def term_positions(model: "GLM", name: str) -> list[int]:
    """The term of this name, or all the levels of the factor or interaction of this name."""
    terms = model.terms.tolist()
    if name in terms:
        return [terms.index(name)]
    stems = [re.sub(r"\[.*?\](?=:|$)", "", term) for term in terms]
    if name not in stems:
        raise unknown("term", name, dict.fromkeys([*stems, *terms]))
    return [position for position, stem in enumerate(stems) if stem == name]


def _restrictions(model: "GLM", hypothesis: Any) -> np.ndarray:
    parts = [hypothesis] if isinstance(hypothesis, str | Mapping) or not np.iterable(hypothesis) else list(hypothesis)
    if not parts or not all(isinstance(part, str | Mapping) for part in parts):
        matrix = np.atleast_2d(as_numbers(hypothesis, "hypothesis")).astype(np.float64)
        if matrix.shape[1:] != (model.coef.size,) or not np.isfinite(matrix).all():
            raise InputError(f"The hypothesis needs {model.coef.size} finite columns, one for each coefficient.")
        return matrix

    def unit_rows(name: str) -> np.ndarray:
        return np.equal.outer(term_positions(model, name), np.arange(len(model.terms))).astype(np.float64)

    matrix = np.vstack(
        [unit_rows(part) if isinstance(part, str) else sum(c * unit_rows(n) for n, c in part.items()) for part in parts]
    )
    # A multinomial hypothesis holds for every class but the baseline.
    return np.kron(matrix, np.eye(model.coef.shape[1])[1:]) if model.family.is_multinomial else matrix
