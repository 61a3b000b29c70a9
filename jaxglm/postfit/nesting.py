"""Whether one model contains another: by the data if they are given, and otherwise by the terms."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.design import base
from jaxglm.design.base import Design
from jaxglm.errors import InputError, listing
from jaxglm.estimation.aliasing import orthonormaliser
from jaxglm.inputs.term_lookup import term_variables, whole_terms
from jaxglm.postfit.absorbed import refuse_absorbed
from jaxglm.postfit.reading import training_rows

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_OFFSETS = {"offset", "exposure"}
# Terms of these functions can span a column itself, or a polynomial in it.
_POLYNOMIAL, _SPLINES = {"I", "C", "poly", "scale", "center", "standardize"}, {"bs", "ns", "cr"}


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
    offered, widths = term_variables(large.encoder), whole_terms(large.encoder, large.intercept)
    if not hasattr(small.encoder, "products") or not hasattr(large.encoder, "products"):
        return [name for name in small.encoder.terms if name not in large.encoder.terms]

    def is_held(variables: set[Any], width: int) -> bool:
        columns = _columns(variables)
        related = {name: own for name, own in offered.items() if _columns(own) & columns}
        if any(_names(variables) == _names(own) or columns <= _factors(own) for own in related.values()):
            return True
        flexible = {name: own for name, own in related.items() if _functions(own) <= _POLYNOMIAL | _SPLINES}
        covered = [_columns(own) for own in flexible.values()]
        covers = any(columns <= some for some in (covered if len(variables) > 1 else [set().union(*covered)]))
        return _functions(variables) <= _POLYNOMIAL and covers and sum(len(widths[name]) for name in flexible) >= width

    own_widths = whole_terms(small.encoder, small.intercept)
    lacking = [n for n, own in term_variables(small.encoder).items() if not is_held(own, len(own_widths[n]))]
    sources = [{model.row_options[name] for name in _OFFSETS & model.row_options.keys()} for model in (small, large)]
    if None not in sources[1]:  # otherwise the larger's offset has no name to compare
        lacking += sorted(sources[0] - sources[1] - {None} - _columns(set().union(*offered.values())))
    return lacking


def _names(variables: set[Any]) -> set[str]:
    return {"".join(variable.name.split()) for variable in variables}


def _columns(variables: set[Any]) -> set[str]:
    return {column for variable in variables for column in variable.columns}


def _factors(variables: set[Any]) -> set[str]:
    """The columns that these give a coefficient for every value of, if they are all factors."""
    return _columns(variables) if all(v.levels is not None and not v.is_computed for v in variables) else set()


def _functions(variables: set[Any]) -> set[str]:
    return {name for v in variables if v.is_computed for name in re.findall(r"\w+(?=\()|[<>%]|[=!]=", v.name)}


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
    return block.dot(coef) + (0 if offset is None else offset) - (0 if other_offset is None else other_offset)


def _misfit(block: Design, target: Array, weights: Array | None, coef: Array) -> tuple[Array, Array]:
    residuals = target - block.dot(coef)
    weighted = residuals if weights is None else namespace(residuals).where(weights > 0, weights * residuals, 0)
    return weighted @ residuals, block.transpose_dot(weighted)
