"""From a block of rows to its predictions, in one pass. A row that the fit does not determine gets NaN."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, matmul, namespace, per_row
from jaxglm.design.base import Design
from jaxglm.errors import InputError, listing
from jaxglm.estimation.limits import Limit
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.inputs.arrays import MatrixEncoder
from jaxglm.objectives.layout import with_offset

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM


class Predictor(NamedTuple):
    """What a model needs to give a row its linear predictor."""

    family: Family
    coef: Array
    limit: Limit | None
    null: Array | None  # a row whose product with this exceeds `tie` is unlike any combination of the fitted ones
    tie: float


def as_function(model: "GLM") -> tuple[jax.Array, Callable[..., jax.Array]]:
    """The coefficients, in JAX's present precision, and `predict(params, X, offset=None)`, a pure form of `predict`.

    An exposure enters as its logarithm, in the offset.
    """
    encoder, family, intercept = model.encoder, model.family, model.intercept
    columns = tuple(variable.name for variable in getattr(encoder, "variables", ()) if variable.is_column)
    is_plain = isinstance(encoder, MatrixEncoder) or encoder.terms == columns
    if family.has_layout:
        raise InputError(f"as_function does not take the {family.name} family's several predictors. See `objective`.")
    if not is_plain or model.absorbed is not None:
        raise InputError("as_function is for a model of an array's own columns. Build the columns, and fit those.")
    if separated := model.separated:
        raise InputError(f"The coefficients of {listing(separated)} are infinite. Fit with a penalty such as l2=0.01.")
    needs_offset = bool({"offset", "exposure"} & model.row_options.keys())

    def predict(params: jax.Array, X: Array, offset: Array | None = None) -> jax.Array:
        """X is one row or a matrix of them."""
        if needs_offset and offset is None:
            raise InputError("The model was fitted with an offset or exposure, so pass offset=, or offset=0 for none.")
        eta = matmul(jnp.asarray(X), params[int(intercept) :]) + (params[0] if intercept else 0)
        eta = eta if offset is None else eta + per_row(jnp.asarray(offset), eta)
        return mean_of(family, eta.reshape(-1, *params.shape[1:])).reshape(eta.shape)

    return jnp.asarray(model.coef), predict


def linear(block: Design, offset: Array | None, predictor: Predictor) -> Array:
    """η. It is also NaN where X is not finite, so the answer is its own check."""
    eta, limit = block.dot(predictor.coef), predictor.limit
    xp = namespace(eta)
    known = xp.isfinite(eta)
    eta = with_offset(block, eta, offset)
    if predictor.null is not None:
        is_spanned = per_row(abs(block.dot(predictor.null)) <= predictor.tie, eta)
        known &= is_spanned | (eta == -np.inf)  # without exposure the mean is 0, whatever the coefficients
    if limit is not None:
        side = limit.sides(block)
        known &= ~xp.isnan(side) | (eta == -np.inf)
        eta = xp.where((side != 0) & (eta > -np.inf), xp.copysign(np.inf, side), eta)
    return xp.where(known, eta, np.nan)


def mean(block: Design, offset: Array | None, predictor: Predictor) -> Array:
    return mean_of(predictor.family, linear(block, offset, predictor))


def mean_of(family: Family, eta: Array) -> Array:
    is_linear = not family.is_vector and (family.mean is None or family.link == "identity")
    return eta if is_linear else rows.over_rows(rows.mean, family, eta)[0]


def chances(block: Design, offset: Array | None, predictor: Predictor) -> Array:
    """Rows × classes."""
    eta = linear(block, offset, predictor)
    return rows.over_rows(rows.both_chances if predictor.family.is_binomial else rows.mean, predictor.family, eta)[0]


def likeliest(block: Design, offset: Array | None, predictor: Predictor) -> Array:
    """The index of each row's most probable class, as a float so that it can be NaN."""
    found = chances(block, offset, predictor)
    return found.argmax(axis=1) + 0 * found[:, 0]


def count_undetermined(block: Design, predictor: Predictor) -> Array:
    eta = linear(block, None, predictor)
    return (eta != eta).reshape(len(eta), -1).any(axis=1).sum()
