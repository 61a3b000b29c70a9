"""The likelihood-ratio test of two models, and whether one contains the other: by the data, or else by the terms."""

import ast
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.arrays import Array, namespace, per_row
from jaxglm.design import base
from jaxglm.design.base import Design
from jaxglm.errors import InputError, listing
from jaxglm.estimation.aliasing import orthonormaliser
from jaxglm.inputs.problem import INTERCEPT
from jaxglm.objectives.layout import with_offset
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.hypotheses import HypothesisTest, require_likelihood, tested
from jaxglm.postfit.reading import have_same_rows, training_rows

if TYPE_CHECKING:
    from jaxglm.inputs.formulas.expressions import Expression
    from jaxglm.inputs.formulas.variables import Variable
    from jaxglm.models.glm import GLM

_OFFSETS = {"offset", "exposure"}
Monomials = set[tuple[str, ...]]  # each is the sorted texts of what it multiplies, with repeats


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
    df = require_likelihood(second) - require_likelihood(first)
    if df < 0:
        return likelihood_ratio_test(second, first, tables[::-1], y, **options)
    small, large = first, second
    _require_comparable(small, large)
    if small.log_likelihood is not None and large.log_likelihood is not None and math.isinf(large.test_df):
        gain, size = 2 * (large.log_likelihood - small.log_likelihood), abs(small.log_likelihood)
    elif small.deviance is not None and large.deviance is not None and large.dispersion:
        gain, size = (small.deviance - large.deviance) / large.dispersion, small.deviance / large.dispersion
    else:
        raise InputError("These models have no likelihood to compare. Use wald_test.")
    if tables[0] is None:
        _require_nested_terms(small, large)
    else:
        _require_span(small, large, tables, y, options)
    if df == 0 or gain < -1e-8 * size:
        raise InputError("The models are not nested: one must have all the other's terms and more. Compare their AIC.")
    test = tested(max(gain, 0), df, large.test_df)
    if _estimates_theta(large) and not _estimates_theta(small) and small.theta is None:
        # Under the Poisson model θ is estimated as infinite half of the time, and then adds nothing.
        other_half = tested(test.statistic, df - 1, math.inf).p_value if df > 1 else 0
        return test._replace(p_value=(test.p_value + other_half) / 2)
    return test


def _estimates_theta(model: "GLM") -> bool:
    return require_likelihood(model) > model.rank + model.family.estimates_dispersion


def _require_comparable(small: "GLM", large: "GLM") -> None:
    if not have_same_rows(small, large):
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
    if (small.absorbed and small.absorbed.n_levels) != (large.absorbed and large.absorbed.n_levels):
        raise InputError("The models absorb different effects. Put the same factors after each formula's bar.")


def _require_nested_terms(small: "GLM", large: "GLM") -> None:
    # The reverse is nested if the larger model has the offset as a column.
    if large.row_options.keys() & _OFFSETS and not small.row_options.keys() & _OFFSETS:
        raise InputError("Only the larger model has an offset or exposure, so they are not nested. Give it to both.")
    if lacking := _lacking(small, large):
        raise InputError(
            f"The models are not nested, as far as their terms show: the larger lacks {listing(lacking)}. Compare "
            "their AIC; or, if its terms do span that, pass the data: likelihood_ratio_test(first, second, data)."
        )


def _lacking(small: "GLM", large: "GLM") -> list[str]:
    """What the smaller model has, and the larger does not seem to."""
    if small.column_marks is not None and large.column_marks is not None:
        found = np.isclose(small.column_marks[:, None], large.column_marks, rtol=1e-5, atol=0).any(axis=1)
        return [f"the smaller's {name}" for name, held in zip(small.encoder.terms, found, strict=True) if not held]
    if not hasattr(small.encoder, "products") or not hasattr(large.encoder, "products"):
        return [name for name in small.encoder.terms if name not in large.encoder.terms]

    offered = _terms(large).values()
    factors = set().union(*map(_factors, offered))

    def is_held(variables: set["Variable"]) -> bool:
        if any(_names(variables) == _names(own) for own in offered):
            return True
        # A factor spans any function of its column. The rest must be spanned by the terms that have those factors.
        by_level = {variable for variable in variables if set(variable.columns) <= factors}
        spanned = (_spanned(own, is_offered=True) for own in offered if _columns(by_level) <= _factors(own))
        return _spanned(variables - by_level) <= set().union(*spanned)

    lacking = [name for name, own in _terms(small).items() if not is_held(own)]
    sources = [{model.row_options[name] for name in _OFFSETS & model.row_options.keys()} for model in (small, large)]
    if None not in sources[1]:  # otherwise the larger's offset has no name to compare
        lacking += sorted(sources[0] - sources[1] - {None} - _columns(set().union(*offered)))
    return lacking


def _terms(model: "GLM") -> dict[str, set["Variable"]]:
    return model.encoder.term_variables | ({INTERCEPT: set()} if model.intercept else {})


def _names(variables: set["Variable"]) -> set[str]:
    return {"".join(variable.name.split()) for variable in variables}


def _columns(variables: set["Variable"]) -> set[str]:
    return {column for variable in variables for column in variable.columns}


def _factors(variables: set["Variable"]) -> set[str]:
    """The columns that these give a coefficient for every value of."""
    return _columns({v for v in variables if v.levels is not None and not v.is_computed})


def _spanned(variables: set["Variable"], is_offered: bool = False) -> Monomials:
    """What a term is made of. One column that sums several things offers none of them."""
    parts = []
    for v in variables:
        own: Monomials = _monomials(v.expression.body, v.expression) if v.expression and v.is_computed else {v.columns}
        if v.levels is not None:  # only two levels are the same as a number
            own = {(), *(own if len(v.levels.values) == 2 else [(v.name,)])}
        elif is_offered and len(own) > 1 and len(v.labels) == 1:
            own = {(v.name,)}
        parts.append(own)
    return _product(parts)


def _monomials(node: ast.expr, expression: "Expression") -> Monomials:
    """Shifts and scales are ignored, and anything but a polynomial stands for itself."""
    text = expression.shown(node).replace("np.", "")
    match node:
        case ast.Constant():
            return {()}
        case ast.Call(ast.Name("I" | "scale" | "center" | "standardize"), [inner, *_]):
            return _monomials(inner, expression)
        case ast.BinOp(inner, ast.Div(), ast.Constant()):
            return _monomials(inner, expression)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as operator, right):
            sides = [_monomials(side, expression) for side in (left, right)]
            return _product(sides) if isinstance(operator, ast.Mult) else (sides[0] | sides[1]) - {()}
        case ast.BinOp(inner, ast.Pow(), ast.Constant(int(power))) if power < 20:
            return _product([_monomials(inner, expression)] * power)
        case ast.Call(ast.Name("poly" | "bs" | "ns" | "cr" as function), [inner, *others], keywords):
            given = [word.value for word in keywords if word.arg == "degree"] + (others if function == "poly" else [])
            degree = getattr(given[0], "value", 1) if given else 3 if function == "bs" else 1
            powers = set().union(*(_product([_monomials(inner, expression)] * k) for k in range(1, degree + 1)))
            return powers if function == "poly" else powers | {(text,)}  # a spline is more than its polynomials
    return {(text,)}


def _product(parts: list[Monomials]) -> Monomials:
    return {tuple(sorted(itertools.chain(*chosen))) for chosen in itertools.product(*parts)}


def _require_span(small: "GLM", large: "GLM", tables: tuple[Any, Any], y: Any, options: dict[str, Any]) -> None:
    """The smaller model's predictor, as it was fitted, must be the larger's for some coefficients."""
    refuse_absorbed(large, "A check of nesting by the data", "Leave the data out")
    inner, outer = (
        training_rows(model, data, y, {name: value for name, value in options.items() if name in model.row_options})
        for model, data in zip((small, large), tables, strict=True)
    )
    coef, f = small.finite_coef + (0 if small.limit is None else small.limit.direction), outer.setup.f
    target = inner.f.design.map(_predictor, inner.f.offset, f.offset, coef=coef.reshape(len(coef), -1).sum(axis=1))
    gram = f.design.reduce(base.gram, f.weights)
    basis = orthonormaliser(f.design, f.weights, outer.setup.shift, np.ones(len(gram), bool), gram)
    coef, squares = np.zeros(len(gram)), []
    for _ in range(3):  # least squares, refined once
        square, products = f.design.reduce(_misfit, target, f.weights, coef=coef)
        squares.append(square)
        coef += basis @ (products @ basis)
    if not squares[-1] <= max(1e-16, 100 * f.design.rounding**2) * squares[0]:
        raise InputError("The models are not nested: the larger cannot give the smaller's fit. Compare their AIC.")


def _predictor(block: Design, offset: Array | None, other_offset: Array | None, coef: Array) -> Array:
    eta = with_offset(block, block.dot(coef), offset)
    return eta if other_offset is None else with_offset(block, eta, -other_offset)


def _misfit(block: Design, target: Array, weights: Array | None, coef: Array) -> tuple[Array, Array]:
    residuals = target - block.dot(coef)
    weights = 1.0 if weights is None else per_row(weights, residuals)
    weighted = namespace(residuals).where(weights > 0, weights * residuals, 0)
    return (weighted * residuals).sum(), block.transpose_dot(weighted)
