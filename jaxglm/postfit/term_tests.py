"""Type II tests: each term after all the others, except those that contain it."""

import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.linalg import null_space

from jaxglm.errors import InputError, listing, warn
from jaxglm.estimation.estimate import Options, estimate
from jaxglm.inputs.term_lookup import whole_terms
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.delta import determined, for_each_predictor
from jaxglm.postfit.hypotheses import require_likelihood, tested, wald_statistic
from jaxglm.postfit.reading import Observed, training_rows

if TYPE_CHECKING:
    import pandas as pd

    from jaxglm.models.glm import GLM


def term_tests(model: "GLM", X: Any = None, y: Any = None, **options: Any) -> "pd.DataFrame":
    """A data frame of `statistic`, `df` and `p_value` for each whole term, as R's `car::Anova` gives.

    Without the data these are Wald tests, by the model's own covariance. With the fitted data, as for `residuals`,
    they are likelihood-ratio tests. The statistic is F if `test_df` is finite, and otherwise χ².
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
        above = frozenset(i for other in terms if set() < variables[name] < variables[other] for i in terms[other])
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
    tied = model.aliased_columns if model.null_space is None else model.null_space.any(axis=1)
    tied = dropped & (False if tied is None else tied)
    matrix = np.eye(len(dropped))[dropped & ~tied]
    if model.null_space is not None and tied.any():
        null = model.null_space[tied] / (abs(model.null_space[tied]).max(axis=0) + 1e-300)
        scale = abs(null).max(axis=1)
        matrix = np.vstack([matrix, (null_space(null.T / scale, 1e-8).T / scale) @ np.eye(len(dropped))[tied]])
    if model.aliased_columns is not None:
        matrix[:, model.aliased_columns] = 0
    if not len(matrix := for_each_predictor(model, matrix)):
        return 0.0, 0, ""
    if not determined(model, matrix).all():
        return math.nan, len(matrix), "Each is separated, or part of a term that is. Pass the data to test it."
    statistic, cause = wald_statistic(model, matrix)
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
        lost = len(dropped) - len(model.aliased) - rank
        return np.divide(2 * (loss - training.loss), model.dispersion), lost * model.rank // (lost + rank), ""
