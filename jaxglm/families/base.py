"""The definition of a family."""

import math
from collections.abc import Callable, Sequence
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
COUNTS = Support("a whole number, zero or more", lambda y: (y >= 0) & (y % 1 == 0))
PROPORTIONS = Support("above 0 and below 1", lambda y: (y > 0) & (y < 1))
CLASSES = Support("the index of a class", _is_finite)  # each has a predictor, and only their differences matter
ORDERED_CLASSES = Support("the index of a level", _is_finite)  # each cut between two has a predictor


@dataclass(frozen=True)
class Family:
    """What one row costs, as a function of its linear predictor η and its response y.

    Only `loss` is required; its derivatives come from JAX. With a `mean`, the loss counts as a negative
    log-likelihood, so the model gets classical standard errors. Without one it gets sandwich errors.
    With `predictors`, η is a vector with an entry for each name, and each can have its own formula.

    >>> import jax.numpy as jnp
    >>> counts = Family(lambda eta, y: jnp.exp(eta) - y * eta, mean=jnp.exp)
    >>> float(counts.row_loss(0.0, 3.0))
    1.0
    """

    loss: Callable[..., Array]
    mean: Callable[[Array], Array] | None = None
    _: KW_ONLY
    predictors: tuple[str, ...] = ()
    name: str = "custom"
    link: str | None = None
    support: Support = REAL
    # η as a function of the mean, in NumPy: where a fit starts.
    predictor: Callable[[Array], Array] | None = None
    # (the mean of y, its variance) -> where the predictors after the first start.
    start: Callable[[float, float], Sequence[float]] | None = None
    # (η, the true η) -> the mean loss, for the expected information of several predictors.
    expected_loss: Callable[[Array, Array], Array] | None = None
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
    def has_classes(self) -> bool:
        """y is the index of a class, and the mean is the probability of each."""
        return self.support in (CLASSES, ORDERED_CLASSES)

    @property
    def is_vector(self) -> bool:
        """Whether a row has several predictors."""
        return bool(self.predictors) or self.has_classes

    @property
    def has_layout(self) -> bool:
        """Whether those differ in their columns, so that the coefficients are flat and not a matrix."""
        return self.is_vector and self.support is not CLASSES

    def row_loss(self, eta: Array, y: Array) -> Array:
        return self.loss(eta, y, *self.arguments)


def _flatten(family: Family) -> tuple[list[Any], tuple[Any, ...]]:
    """The parameter, and what a traced function closes over, are data. The rest keys the compiled code."""
    static = vars(family).copy()
    names = ("parameter", *(name for name in ("loss", "mean") if isinstance(static[name], Traced)))
    return [static.pop(name) for name in names], (names, tuple(static.items()))


jax.tree_util.register_pytree_node(
    Family, _flatten, lambda static, data: Family(**dict(zip(static[0], data, strict=True)), **dict(static[1]))
)


def traced_family(family: Family, dtype: DTypeLike = np.float64) -> Family:
    """A user's family with its functions as they compute now, for rows of this type."""
    if family.is_builtin:
        return family
    number = np.ones((), dtype)
    eta = np.ones(len(family.predictors), dtype) if family.predictors else number
    mean = None if family.mean is None else _traced_for_a_row(family.mean, "mean(eta)", eta)
    loss = _traced_for_a_row(family.loss, "loss(eta, y)", eta, number, *family.arguments)
    return replace(family, loss=loss, mean=mean)


def _traced_for_a_row(function: Callable[..., Array], signature: str, *examples: Array) -> Traced:
    try:
        result = traced(function, *examples)
    except (TypeError, IndexError, ValueError) as error:
        raise InputError(
            f"JAX cannot trace the family's {signature}. Write it for one row with jax.numpy, using jnp.where "
            f"in place of `if`, and name its predictors= if it has several. The cause: {str(error).splitlines()[0]}"
        ) from error
    if not result.is_scalar:
        raise InputError(f"The family's {signature} must return one number for one row.")
    return result
