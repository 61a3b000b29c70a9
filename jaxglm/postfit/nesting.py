"""Whether one model contains another: by the data if they are given, and otherwise by the terms."""

import ast
import itertools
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
from jaxglm.postfit.reading import training_rows

if TYPE_CHECKING:
    from jaxglm.inputs.formulas.expressions import Expression
    from jaxglm.inputs.formulas.variables import Variable
    from jaxglm.models.glm import GLM

_OFFSETS = {"offset", "exposure"}
Monomials = set[tuple[str, ...]]  # each is the sorted texts of what it multiplies, with repeats


def require_nested(smaller: tuple["GLM", Any], larger: tuple["GLM", Any], y: Any, options: dict[str, Any]) -> None:
    """Each model comes with its data, or with None."""
    (small, small_data), (large, large_data) = smaller, larger
    if (small.absorbed and small.absorbed.n_levels) != (large.absorbed and large.absorbed.n_levels):
        raise InputError("The models absorb different effects. Put the same factors after each formula's bar.")
    if small_data is not None:
        refuse_absorbed(large, "A check of nesting by the data", "Leave the data out")
        if not _spans(large, large_data, small, small_data, y, options):
            raise InputError("The models are not nested: the larger cannot give the smaller's fit. Compare their AIC.")
        return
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
    offered = [*large.encoder.term_variables.values(), *[set()] * large.intercept]
    if not hasattr(small.encoder, "products") or not hasattr(large.encoder, "products"):
        return [name for name in small.encoder.terms if name not in large.encoder.terms]

    factors = set().union(*map(_factors, offered))

    def is_held(variables: set["Variable"]) -> bool:
        by_level = {variable for variable in variables if set(variable.columns) <= factors}
        spanned = (_spanned(own, is_offered=True) for own in offered if _columns(by_level) <= _factors(own))
        is_shared = any(_names(variables) == _names(own) for own in offered)
        return is_shared or _spanned(variables - by_level) <= set().union(*spanned)

    wanted = small.encoder.term_variables | ({INTERCEPT: set["Variable"]()} if small.intercept else {})
    lacking = [name for name, own in wanted.items() if not is_held(own)]
    sources = [{model.row_options[name] for name in _OFFSETS & model.row_options.keys()} for model in (small, large)]
    if None not in sources[1]:  # otherwise the larger's offset has no name to compare
        lacking += sorted(sources[0] - sources[1] - {None} - _columns(set().union(*offered)))
    return lacking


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
        case ast.Call(ast.Name("I" | "scale" | "center" | "standardize"), [inner, *_]) | ast.BinOp(
            inner, ast.Div(), ast.Constant()
        ):
            return _monomials(inner, expression)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as operator, right):
            sides = [_monomials(side, expression) for side in (left, right)]
            return _product(sides) if isinstance(operator, ast.Mult) else (sides[0] | sides[1]) - {()}
        case ast.BinOp(inner, ast.Pow(), ast.Constant(int(power))) if power < 20:
            return _product([_monomials(inner, expression)] * power)
        case ast.Call(ast.Name("poly" | "bs" | "ns" | "cr" as function), [inner, *others], keywords):
            given = [word.value for word in keywords if word.arg == "degree"] + others * (function == "poly")
            degree = getattr(given[0], "value", 1) if given else 3 if function == "bs" else 1
            powers = (_product([_monomials(inner, expression)] * power) for power in range(1, degree + 1))
            return set().union(*powers, [(text,)] * (function != "poly"))
    return {(text,)}


def _product(parts: list[Monomials]) -> Monomials:
    return {tuple(sorted(itertools.chain(*chosen))) for chosen in itertools.product(*parts)}


def _spans(large: "GLM", large_data: Any, small: "GLM", small_data: Any, y: Any, options: dict[str, Any]) -> bool:
    """Whether the smaller model's predictor, as it was fitted, is the larger's for some coefficients."""
    inner, outer = (
        training_rows(model, data, y, {name: value for name, value in options.items() if name in model.row_options})
        for model, data in ((small, small_data), (large, large_data))
    )
    coef, f = small.finite_coef + (0 if small.limit is None else small.limit.direction), outer.setup.f
    target = inner.f.design.map(_predictor, inner.f.offset, f.offset, coef=coef.reshape(len(coef), -1).sum(axis=1))
    gram = f.design.reduce(base.gram, f.weights)
    basis = orthonormaliser(f.design, f.weights, outer.setup.shift, np.ones(len(gram), bool), gram)
    coef, squares = np.zeros(len(gram)), list[float]()
    for _ in range(3):
        square, products = f.design.reduce(_misfit, target, f.weights, coef=coef)
        coef, squares = coef + basis @ (products @ basis), [*squares, square]
    return bool(squares[-1] <= max(1e-16, 100 * f.design.rounding**2) * squares[0])


def _predictor(block: Design, offset: Array | None, other_offset: Array | None, coef: Array) -> Array:
    eta = with_offset(block, block.dot(coef), offset)
    return eta if other_offset is None else with_offset(block, eta, -other_offset)


def _misfit(block: Design, target: Array, weights: Array | None, coef: Array) -> tuple[Array, Array]:
    residuals = target - block.dot(coef)
    weights = 1.0 if weights is None else per_row(weights, residuals)
    weighted = namespace(residuals).where(weights > 0, weights * residuals, 0)
    return (weighted * residuals).sum(), block.transpose_dot(weighted)
