"""Average predictions and marginal effects, with standard errors by the delta method."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, namespace, per_row
from jaxglm.design.base import Design, rows_of
from jaxglm.errors import InputError, listing, warn
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.inputs.problem import Rows, require_finite
from jaxglm.inputs.responses import total_offset
from jaxglm.objectives.layout import pulled_back
from jaxglm.options import require_level
from jaxglm.postfit.hypotheses import delta_method
from jaxglm.postfit.predictions import Predictor, linear

if TYPE_CHECKING:
    import pandas as pd

    from jaxglm.models.glm import GLM
    from jaxglm.postfit.samples import Sample

# Of a value's own scale: a central difference is then good to about ten digits.
_NUDGE = 1e-5
# An average touches every row, so it keeps its error unless a sandwich is blind to most of its variance.
_TOLERATED = 1.0
_CURVE_POINTS, _MOST_PANELS = 40, 12


class Effect(NamedTuple):
    value: np.ndarray  # (outputs,)
    jacobian: np.ndarray  # (outputs, parameters)
    at_infinity: Any = 0  # how many rows have a predictor of each infinite sign

    def minus(self, other: "Effect") -> "Effect":
        # The delta method says nothing about a move to or from a separated prediction.
        unknown = 0 if np.array_equal(self.at_infinity, other.at_infinity) else np.nan
        return Effect(self.value - other.value, self.jacobian - other.jacobian + unknown)

    def unless(self, undefined: Any) -> "Effect":
        unknown = np.where(undefined, np.nan, np.zeros(len(self.value)))
        return Effect(self.value + unknown, self.jacobian + unknown[:, None])


def marginal_effects(
    model: "GLM", X: Any, y: Any = None, *, level: float = 0.95, unseen: str = "error", **options: Any
) -> "pd.DataFrame":
    """The average change in `predict` for each column of the data, as a data frame with errors and intervals.

    A number's effect is a "slope", through every term that uses it. A level's is the "difference" from its factor's
    baseline. The average is over the given rows, by their weights and trials; with y, they must be the fitted ones.
    A model without p-values, such as a penalised one, gives only `effect` and `kind`.
    """
    import pandas as pd

    from jaxglm.postfit.samples import sample_of

    sample = sample_of(model, X, y, options, unseen)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found = list(_effects(sample))
    if not found:
        raise InputError("The model has no column of numbers or levels, so it has no marginal effects.")
    names, kinds, effects = zip(*found, strict=True)
    cause = "The prediction jumps with each, as through I(x > 2), or ignores it. Make a step a column of its own."
    table = _table(model, pd.Index(names, name="term"), effects, level, cause).rename(columns={"estimate": "effect"})
    kind = np.repeat(kinds, len(effects[0].value))
    return table.filter(["effect", "std_error", "p_value", "lower", "upper"]).assign(kind=kind)


def average_predictions(
    model: "GLM",
    X: Any,
    y: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    by: Any = None,
    level: float = 0.95,
    unseen: str = "error",
    **options: Any,
) -> "pd.DataFrame":
    """The mean of `predict` over the rows, as a data frame of `estimate`, `std_error`, `lower` and `upper`.

    `at` sets columns to chosen values in every row, such as {"smoke": [0, 1]}, in every combination. `by` names
    columns whose groups are averaged apart. Both become the index. Rows count by their weights and trials.
    A model without p-values, such as a penalised one, gives only `estimate`.
    """
    from jaxglm.postfit.samples import sample_of

    if not isinstance(at := at or {}, Mapping):
        raise InputError(f"at={at!r} must give values by column, as in at={{'dose': [0, 1]}}.")
    return _averages(sample_of(model, X, y, options, unseen, by), at, level)


def plot_effects(
    model: "GLM", X: Any, y: Any = None, *, columns: Sequence[str] | None = None, level: float = 0.95, **options: Any
) -> Any:
    """A panel for each column: the average prediction as that column is set to each value, with its interval.

    It returns the matplotlib figure. By default it shows the first twelve columns, less factors of over 40 levels.
    """
    from jaxglm.plots.diagnostics import effect_plots
    from jaxglm.postfit.samples import sample_of

    sample, panels = sample_of(model, X, y, options), dict[str, Any]()
    for name in sample.columns if columns is None else [columns] if isinstance(columns, str) else columns:
        sample.require(name)
        if factor := sample.levels(name):
            shown, values = np.array(list(factor[1]), object), list(factor[1].values())
        elif (numbers := sample.numbers(name)) is not None:
            shown = np.unique(numbers := np.asarray(numbers))
            if len(shown) > _CURVE_POINTS:
                shown = np.linspace(np.quantile(numbers, 0.005), np.quantile(numbers, 0.995), _CURVE_POINTS)
            values = shown.tolist()
        else:
            continue
        if columns is not None or (len(panels) < _MOST_PANELS and len(values) <= _CURVE_POINTS):
            table = _averages(sample, {name: values}, level).reindex(columns=["estimate", "lower", "upper"])
            table = table if model.classes is None else table.clip(0, 1)
            panels[name] = shown, table.to_numpy().reshape(len(values), -1, 3)
    if not panels:
        raise InputError("The model has no column of numbers or of a few levels to show. Name some in columns=.")
    label = f"average predicted {model.response_name}"
    if model.classes is not None:
        label = f"probability of {model.response_name}" + f" = {model.classes[1]}" * model.family.is_binomial
    coverage = None if model.test_statistics is None else level
    return effect_plots(panels, label, coverage, None if model.family.is_binomial else model.classes)


def _averages(sample: "Sample", at: Mapping[str, Any], level: float) -> "pd.DataFrame":
    import pandas as pd

    grid = {name: [values] if np.ndim(values) == 0 else list(values) for name, values in at.items()}
    for name, values in grid.items():
        sample.require(name)
        if not values:
            raise InputError(f"at= gives no value for {name!r}. Give at least one.")
    groups, keys, effects = sample.groups(), [], []
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for setting in itertools.product(*grid.values()):
            encoded = sample.encoded(dict(zip(grid, setting, strict=True)))
            keys += [(*setting, *key) for key, _ in groups]
            effects += [_average(sample, _mean, encoded, among=members) for _, members in groups]
    names = [*grid, *(f"{name} (observed)" if name in grid else name for name in sample.labels)]
    index = pd.MultiIndex.from_tuples(keys, names=names) if names else pd.Index(["average"])
    index = index.get_level_values(0) if len(names) == 1 else index
    table = _table(sample.model, index, effects, level, "Their rows have no weight.")
    return table.drop(columns="p_value", errors="ignore")


def _table(
    model: "GLM", index: "pd.Index", effects: Sequence[Effect], level: float, other_cause: str
) -> "pd.DataFrame":
    """A row for each effect, and for each class if it has several values."""
    import pandas as pd

    require_level(level)
    value, jacobian = np.concatenate([e.value for e in effects]), np.vstack([e.jacobian for e in effects])
    jacobian[~(abs(jacobian) > 1e-200).any(axis=1)] = np.nan  # every row is separated
    undefined = [key for key, effect in zip(index, effects, strict=True) if np.isnan(effect.value).any()]
    if undefined:
        cause = model.why_undetermined() if model.aliased or model.separated else other_cause
        warn(f"The averages for {listing(undefined)} cannot be estimated. {cause}")
    if len(value) > len(index):
        labels = index.repeat(len(value) // len(index)).to_frame(index=False)
        index = pd.MultiIndex.from_frame(labels.assign(**{"class": np.tile(np.asarray(model.classes), len(index))}))
    if model.test_statistics is None:
        return pd.DataFrame({"estimate": value}, index)
    return pd.DataFrame(delta_method(model, value, jacobian, level, _TOLERATED)._asdict(), index)


def _mean(family: Family, eta: Array, weight: Array) -> tuple[Array, ...]:
    """wμ and its Jacobian in η."""
    return rows.weighted(weight, *rows.mean(family, eta), _derivative(lambda eta: rows.mean(family, eta)[0])(eta))


def _rate(family: Family, eta: Array, weight: Array) -> tuple[Array, ...]:
    """w·dμ/dη and its Jacobian in η."""
    rate = _derivative(lambda eta: rows.mean(family, eta)[0])
    return rows.weighted(weight, rate(eta), _derivative(rate)(eta))


def _derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """It is 0 along an infinite predictor. Along the others it is taken where the mean is all but at its limit."""

    def derivative(eta: Array) -> Array:
        far_out = jnp.nan_to_num(eta, nan=np.nan, posinf=100, neginf=-700)
        return jnp.where(jnp.isinf(eta), 0, jax.jacfwd(function)(far_out))

    return derivative


def _sums(
    block: Design, offset: Array, weights: Array, scale: Array, predictor: Predictor, of_row: rows.RowFunction
) -> tuple[Array, ...]:
    eta = linear(block, offset, predictor)
    xp = namespace(eta)
    weights = xp.ones(len(eta)) if weights is None else weights
    value, slopes = rows.over_rows(of_row, predictor.family, eta, weights if scale is None else weights * scale)
    counted = xp.where(per_row(weights > 0, eta), eta, 0)
    at_infinity = xp.stack([(counted == end).sum(axis=0) for end in (-np.inf, np.inf)])
    value = value.sum(axis=0).ravel() + xp.where(xp.isnan(counted).any(), np.nan, 0)
    jacobian = pulled_back(block, slopes.reshape(len(eta), len(value), -1).swapaxes(1, 2)).T
    return value, jacobian, weights.sum(), at_infinity


def _average(
    sample: "Sample", function: rows.RowFunction, encoded: Rows, scale: Array = None, among: np.ndarray | None = None
) -> Effect:
    """The weighted mean of `scale` times a function of η, with its Jacobian by the chain rule."""
    model, columns = sample.model, [total_offset(encoded.columns), sample.weights, scale]
    design, k = model.design_of(encoded), model.finite_coef[0].size
    if among is not None:
        design, columns = design.take_rows(among), rows_of(columns, among)
    width = k ** (3 if function is _rate else 2)
    sums = design.reduce(_sums, *columns, predictor=model.predictor, of_row=function, width=width)
    value, jacobian, weight, at_infinity = sums
    if np.isnan(value).any():
        require_finite(encoded.design, model.encoder.terms)
    return Effect(value / weight, jacobian / weight + 0 * value[:, None], at_infinity)


def _effects(sample: "Sample") -> Iterator[tuple[str, str, Effect]]:
    """The name, the kind and the effect of each number and level."""
    # Only a nudge shows whether a separated term would move rows to or from infinity.
    separated = set(sample.model.separated)
    alone = {name: term for name, term in sample.lone_terms().items() if name not in separated}
    mean_rate = _average(sample, _rate, sample.encoded({})) if alone else None
    for name in sample.columns:
        if mean_rate is not None and name in alone:
            yield name, "slope", _slope_of_term(sample.model, mean_rate, alone[name])
        elif factor := sample.levels(name):
            title, levels = factor
            first, *others = (_average(sample, _mean, sample.encoded({name: value})) for value in levels.values())
            for level, other in zip(list(levels)[1:], others, strict=True):
                yield f"{title}[T.{level}]" if title else name, "difference", other.minus(first)
        elif (numbers := sample.numbers(name)) is not None:
            yield name, "slope", _slope_by_nudges(sample, name, numbers)


def _slope_of_term(model: "GLM", mean_rate: Effect, term: int) -> Effect:
    """The effect of a column that is one term, and in no other, is the mean dμ/dη times its coefficient."""
    coef, null = np.atleast_1d(model.finite_coef[term]), model.predictor.null
    rate = mean_rate.value.reshape(-1, len(coef))  # outputs × predictors
    jacobian = coef @ mean_rate.jacobian.reshape(*rate.shape, -1)
    jacobian[:, term * len(coef) : (term + 1) * len(coef)] += rate
    is_tied = model.is_aliased[term] or (null is not None and null[term] != 0)
    return Effect(rate @ coef, jacobian).unless(is_tied)


def _slope_by_nudges(sample: "Sample", name: str, x: Array) -> Effect:
    """Any other's is a difference quotient: move the column both ways, and encode the rows again."""
    model, low, high = sample.model, float(x.min()), float(x.max())
    # Staying within the data's range keeps a logarithm or a spline defined.
    limits, spread = ((low, high), float(x.std())) if high > low else ((-np.inf, np.inf), abs(low) or 1.0)
    # A logarithm bends on the scale of the value itself, which in a skewed column is far below the spread.
    smallest = float(namespace(x).where(x == 0, spread, abs(x)).min())
    size = abs(x).clip(np.clip(smallest, 1e-6 * spread, spread), spread)
    has_open_rows = model.limit is not None and model.count_undetermined(sample.encoded({})) > 0
    if model.limit is not None:  # a row keeps its limit, though a nudge may take it past the outermost fitted one
        sample = copy(sample)
        sample.model = replace(model, limit=model.limit._replace(drift=None))

    def quotient(nudge: float) -> tuple[Effect, Effect]:
        """With one of the two averages that it is the difference of, which sets its rounding."""
        down, up = (x - nudge * size).clip(*limits), (x + nudge * size).clip(*limits)
        before, after = (_average(sample, _mean, sample.encoded({name: end}), 1 / (up - down)) for end in (down, up))
        return after.minus(before), after

    def magnitude(effect: Effect) -> np.ndarray:
        return abs(effect.value) + np.nan_to_num(abs(effect.jacobian) @ abs(model.finite_coef.ravel()))

    (near, whole), (far, _) = quotient(_NUDGE), quotient(2 * _NUDGE)
    # Across a jump, as in I(x > 2), the quotient halves when the nudge doubles: there is no derivative.
    undefined = abs(near.value - far.value) > 1e-3 * magnitude(near) + 1e-12 * magnitude(whole)
    undefined |= has_open_rows or not near.jacobian.any()  # the latter if it acts only in steps, far from any row
    if model.null_space is not None:  # so small a move off the fitted rows' span could pass for rounding
        undefined |= np.isnan(quotient(0.1)[0].value)
    # At the ends of the range the quotient is one-sided, and its error is in proportion to the nudge.
    return Effect(2 * near.value - far.value, 2 * near.jacobian - far.jacobian).unless(undefined)
