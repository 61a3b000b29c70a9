"""The definition of a family."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxglm.arrays import Array
from jaxglm.errors import InputError
from jaxglm.tracing import Traced, traced


class Support(NamedTuple):
    """The responses that a family accepts."""

    description: str
    contains: Callable[[Array], Array]
    # The sign of the infinite predictor that would fit a response best, or 0 where a finite one does.
    open_side: Callable[[Array], Array] | None = None


def _is_finite(y: Array) -> Array:  # not a lambda, so that a user's family can be pickled
    return abs(y) < math.inf


REAL = Support("finite", _is_finite)
POSITIVE = Support("positive", lambda y: y > 0)
NON_NEGATIVE = Support("zero or positive", lambda y: y >= 0, lambda y: -1.0 * (y == 0))
UNIT_INTERVAL = Support("between 0 and 1", lambda y: (y >= 0) & (y <= 1), lambda y: 1.0 * (y == 1) - (y == 0))


@dataclass(frozen=True)
class Family:
    """What one row costs, as a function of its linear predictor η and its response y.

    Only `loss` is required; its derivatives come from JAX. With a `mean`, the loss counts as a negative
    log-likelihood, so the model gets classical standard errors. Without one it gets sandwich errors.

    >>> import jax.numpy as jnp
    >>> counts = Family(lambda eta, y: jnp.exp(eta) - y * eta, mean=jnp.exp)
    >>> float(counts.row_loss(0.0, 3.0))
    1.0
    """

    loss: Callable[..., Array]
    mean: Callable[[Array], Array] | None = None
    _: KW_ONLY
    name: str = "custom"
    link: str | None = None
    support: Support = REAL
    # η as a function of the mean, in NumPy: where a fit starts.
    predictor: Callable[[Array], Array] | None = None
    # The least loss that any η gives each y, in NumPy: the zero of the deviance.
    saturated: Callable[..., Array] | None = None
    # (y, φ) -> the log-density less −loss/φ.
    normaliser: Callable[..., Array] | None = None
    estimates_dispersion: bool = False
    # ℓ″ does not depend on y, so observed and expected information are the same.
    canonical: bool = False
    # The largest ℓ″ over all η and y, where there is one.
    curvature_bound: float | None = None
    # A last argument to `loss`, `saturated` and `normaliser`. It is traced, so a new value compiles nothing.
    parameter: Any = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        return () if self.parameter is None else (self.parameter,)

    @property
    def is_builtin(self) -> bool:
        return self.link is not None

    @property
    def is_least_squares(self) -> bool:
        return self.name == "gaussian" and self.link == "identity"

    @property
    def is_binomial(self) -> bool:
        return self.name in ("binomial", "quasi_binomial")

    @property
    def is_multinomial(self) -> bool:
        """η has one entry per class, and y is the index of a class."""
        return self.name == "multinomial"

    def row_loss(self, eta: Array, y: Array) -> Array:
        return self.loss(eta, y, *self.arguments)


def _flatten(family: Family) -> tuple[list[Any], tuple[Any, ...]]:
    """The parameter, and what a traced function closes over, are data. The rest keys the compiled code."""
    data = {name: value for name, value in vars(family).items() if name == "parameter" or isinstance(value, Traced)}
    return list(data.values()), (tuple(data), tuple(item for item in vars(family).items() if item[0] not in data))


jax.tree_util.register_pytree_node(
    Family, _flatten, lambda static, data: Family(**dict(zip(static[0], data, strict=True)), **dict(static[1]))
)


def traced_family(family: Family, dtype: DTypeLike = np.float64) -> Family:
    """A user's family with its functions as they compute now, for rows of this type."""
    if family.is_builtin:
        return family
    number = np.ones((), dtype)
    mean = None if family.mean is None else _traced_for_a_row(family.mean, "mean(eta)", number)
    loss = _traced_for_a_row(family.loss, "loss(eta, y)", number, number, *family.arguments)
    return replace(family, loss=loss, mean=mean)


def _traced_for_a_row(function: Callable[..., Array], signature: str, *examples: Array) -> Traced:
    try:
        result = traced(function, *examples)
    except TypeError as error:
        raise InputError(
            f"JAX cannot trace the family's {signature}. Write it for one row with jax.numpy, using jnp.where "
            f"in place of `if`. The cause: {str(error).splitlines()[0]}"
        ) from error
    if not result.is_scalar:
        raise InputError(f"The family's {signature} must return one number for one row.")
    return result
