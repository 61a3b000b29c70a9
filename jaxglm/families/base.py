"""The definition of a family."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NamedTuple

import jax

from jaxglm.arrays import Array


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


jax.tree_util.register_dataclass(
    Family, data_fields=["parameter"], meta_fields=[f.name for f in fields(Family) if f.name != "parameter"]
)
