"""Average marginal effects, with standard errors by the delta method."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.errors import InputError
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.inputs.arrays import MatrixEncoder
from jaxglm.inputs.problem import Rows
from jaxglm.postfit.training import require_row_options, training_rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

# Of a value's own scale: a central difference is then good to about ten digits.
_NUDGE = 1e-5


class Effect(NamedTuple):
    value: np.ndarray  # (outputs,)
    jacobian: np.ndarray  # (outputs, parameters)


def marginal_effects(model: "GLM", X: Any, y: Any = None, *, level: float = 0.95, **options: Any) -> Any:
    """The average change in `predict` for each column of the data, as a data frame with errors and intervals.

    A number's effect is a derivative, through every term that uses it. A level's is the difference from its
    factor's baseline. The average is over the given rows, with any weights; with y, they must be the fitted ones.
    """
    import pandas as pd
    from scipy.special import stdtr

    factor, critical = model.require_inference(), model.critical_value(level)
    require_row_options(options)
    if y is not None:
        training_rows(model, X, y, options)
    data = y if isinstance(X, str) and y is not None else X
    options = {"weights": model.row_options.get("weights")} | options
    options = {name: options.get(name) for name in ("offset", "exposure", "weights")}
    is_linear = isinstance(model.encoder, MatrixEncoder)
    effects = dict(_of_terms(model, model.encode(data, **options)) if is_linear else _of_columns(model, data, options))
    if not effects:
        raise InputError("The model has no column of numbers or levels, so it has no marginal effects.")
    value = np.concatenate([effect.value for effect in effects.values()])
    error = np.linalg.norm(np.vstack([effect.jacobian for effect in effects.values()]) @ factor, axis=1)
    unseen = (value == 0) & (error == 0)  # the column is aliased, or acts only in steps
    value[unseen] = error[unseen] = np.nan
    index = pd.Index(list(effects), name="term")
    if model.family.is_multinomial:
        index = pd.MultiIndex.from_product([index, model.classes], names=["term", "class"])
    with np.errstate(all="ignore"):
        p_value = 2 * stdtr(model.test_df, -abs(value / error))
    bounds = {"lower": value - critical * error, "upper": value + critical * error}
    return pd.DataFrame({"effect": value, "std_error": error, "p_value": p_value, **bounds}, index)


def _mean(family: Family, eta: Array, weight: Array) -> tuple[Array, ...]:
    """wμ and its Jacobian in η."""
    mean = family.mean or (lambda eta: eta)
    return rows.weighted(weight, mean(eta), jax.jacobian(mean)(eta))


def _rate(family: Family, eta: Array, weight: Array) -> tuple[Array, ...]:
    """w·dμ/dη and its Jacobian in η."""
    rate = jax.jacobian(family.mean or (lambda eta: eta))
    return rows.weighted(weight, rate(eta), jax.jacobian(rate)(eta))


def _average(model: "GLM", function: rows.RowFunction, encoded: Rows, scale: Any = 1.0) -> tuple[Effect, np.ndarray]:
    """The weighted mean of `scale` times a function of η, with its Jacobian; and which predictors are infinite."""
    eta = model.predictor_of(encoded)
    if not len(eta):
        raise InputError("There are no complete rows to average over.")
    weights = encoded.columns.get("weights", np.ones(len(eta)))
    # Far enough out that the mean has reached its limit, but no derivative is NaN.
    value, slopes = rows.over_rows(function, model.family, np.nan_to_num(eta, posinf=100, neginf=-700), weights * scale)
    slopes = slopes.reshape(len(eta), -1)
    jacobian = model.design_of(encoded).reduce(lambda block, r: np.asarray(block.transpose_dot(r)), slopes)
    jacobian = np.moveaxis(jacobian.reshape(len(jacobian), value[0].size, -1), 0, 1).reshape(value[0].size, -1)
    return Effect(value.sum(axis=0).ravel() / weights.sum(), jacobian / weights.sum()), np.isinf(eta)


def _of_terms(model: "GLM", encoded: Rows) -> Iterator[tuple[str, Effect]]:
    """Where each column is one term, its effect is the mean dμ/dη times its coefficient."""
    coef = model.finite_coef.reshape(len(model.terms), -1)
    k = coef.shape[1]
    (rate, jacobian), _ = _average(model, _rate, encoded)
    for j in range(model.intercept, len(coef)):
        slopes = np.einsum("abq,b->aq", jacobian.reshape(k, k, -1), coef[j])
        slopes[:, j * k : (j + 1) * k] += rate.reshape(k, k)
        undefined = np.nan if model.terms[j] in (*model.aliased, *model.separated) else 0
        yield model.terms[j], Effect(rate.reshape(k, k) @ coef[j] + undefined, slopes + undefined)


def _of_columns(model: "GLM", data: Any, options: dict[str, Any]) -> Iterator[tuple[str, Effect]]:
    """Otherwise, change the column and encode the rows again."""
    complete = model.encode(data, **options).complete
    kept = slice(None) if complete is None else complete
    table, factors, as_input = _editable(model, data)

    def difference(name: Any, before: Any, after: Any, scale: Any = 1.0) -> Effect:
        (a, a_infinite), (b, b_infinite) = (
            _average(model, _mean, model.encode(as_input(table | {name: values}), **options), scale)
            for values in (before, after)
        )
        # The delta method says nothing about a move to or from a separated prediction.
        return Effect(b.value - a.value, b.jacobian - a.jacobian + (0 if (a_infinite == b_infinite).all() else np.nan))

    for name, column in table.items():
        if name in factors:
            first, *others = (column.astype(object).where(column.isna(), level) for level in factors[name])
            for level, changed in zip(factors[name][1:], others, strict=True):
                yield f"{name}[T.{level}]", difference(name, first, changed)
        elif column.dtype.kind == "b":
            yield name, difference(name, *(column.where(column.isna(), truth) for truth in (False, True)))
        elif column.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                near, far = (
                    difference(name, low, high, 1 / (high - low)[kept])
                    for low, high in _nudged(np.asarray(column, np.float64), kept)
                )
            # Across a jump, as in I(x > 2), the quotient halves when the nudge doubles: there is no derivative.
            reach = np.linalg.norm(near.jacobian @ model.require_inference(), axis=1)
            jumps = abs(near.value - far.value) > 1e-3 * (abs(near.value) + np.nan_to_num(reach))
            undefined = np.where(jumps, np.nan, 0)
            yield name, Effect(near.value + undefined, near.jacobian + undefined[:, None])


def _nudged(x: np.ndarray, kept: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The column moved down and up a little, and then twice as far."""
    seen = x[kept]
    varies = (seen != seen[:1]).any()
    spread = seen.std() if varies else abs(seen).max(initial=0) or 1.0
    low, high = (seen.min(), seen.max()) if varies else (-np.inf, np.inf)
    # A logarithm bends on the scale of the value itself, which in a skewed column is far below the spread.
    least = max(1e-6 * spread, abs(seen[seen != 0]).min(initial=spread))
    for nudge in np.outer([_NUDGE, 2 * _NUDGE], np.clip(abs(x), least, spread)):
        # Staying within the data's range keeps a logarithm or a spline defined.
        yield np.maximum(x - nudge, low), np.minimum(x + nudge, high)


def _editable(model: "GLM", data: Any) -> tuple[dict[str, Any], dict[str, list[Any]], Callable[[dict[str, Any]], Any]]:
    """The columns that the model reads; each factor's levels, baseline first; and the way back to an input."""
    encoder: Any = getattr(model.encoder, "inner", model.encoder)
    if isinstance(encoder, MatrixEncoder):
        values = encoder.encode(data, {}).design.map(lambda block: block.to_array())
        return dict(zip(encoder.terms, values.T, strict=True)), {}, lambda table: np.column_stack([*table.values()])
    from jaxglm.inputs.opening import as_frame

    frame = as_frame(data, encoder.text)
    table = {name: frame.series(name) for name in encoder.columns}
    factors = {name: sorted(table[name].dropna().unique()) for name in encoder.text if name in table}
    for variable in encoder.variables:
        if variable.levels is not None and (variable.is_column or variable.expression.is_column):
            levels = list(variable.levels.values)
            factors[variable.columns[0]] = [levels.pop(variable.levels.base), *levels]
    return table, factors, dict
