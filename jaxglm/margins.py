"""Classification losses of the margin z = y·wᵀx, for labels y = ±1. A positive margin is a correct answer.

Each acts on every entry of z, equals 1 at z = 0 and is at least `zero_one` everywhere.
"""

import math
from collections.abc import Callable
from typing import Any

import chex
import jax.numpy as jnp

from jaxglm.arrays import Array, as_float, matmul
from jaxglm.errors import InputError
from jaxglm.families.links import softplus

__all__ = ["empirical_risk", "exponential", "hinge", "logistic", "squared", "squared_hinge", "zero_one"]


def zero_one(z: Any) -> Array:
    """1 where z ≤ 0, else 0. A point on the boundary counts as an error.

    >>> zero_one([-1.0, 0.0, 2.0]).tolist()
    [1.0, 1.0, 0.0]
    """
    z = as_float(z)
    return jnp.where(jnp.isnan(z), jnp.nan, (z <= 0).astype(z.dtype))


def logistic(z: Any) -> Array:
    """log₂(1 + e⁻ᶻ): the binomial family's loss in bits.

    >>> float(logistic(0.0))
    1.0
    """
    return softplus(-as_float(z)) / math.log(2)


def hinge(z: Any) -> Array:
    """max(0, 1 − z): the loss of a support vector machine.

    >>> hinge([-1.0, 0.5, 2.0]).tolist()
    [2.0, 0.5, 0.0]
    """
    return jnp.maximum(1 - as_float(z), 0)


def squared_hinge(z: Any) -> Array:
    """max(0, 1 − z)².

    >>> squared_hinge([-1.0, 0.5, 2.0]).tolist()
    [4.0, 0.25, 0.0]
    """
    return hinge(z) ** 2


def exponential(z: Any) -> Array:
    """e⁻ᶻ: the loss of AdaBoost.

    >>> float(exponential(0.0))
    1.0
    """
    return jnp.exp(-as_float(z))


def squared(z: Any) -> Array:
    """(1 − z)², which is (y − wᵀx)². It also punishes answers that are right by a wide margin.

    >>> squared([-1.0, 1.0, 3.0]).tolist()
    [4.0, 0.0, 4.0]
    """
    return (1 - as_float(z)) ** 2


def empirical_risk(w: Any, X: Any, y: Any, loss: Callable[[Array], Array] = zero_one) -> Array:
    """The mean of loss(y·Xw): by default, the error rate of the classifier sgn(wᵀx).

    w is (p,), X is (n, p) and y is (n,). Labels are ±1; 0 reads as −1, and any other value gives NaN.

    >>> X, y = [[1.0], [2.0], [-1.0], [-0.5]], [1, 1, -1, 1]
    >>> float(empirical_risk([1.0], X, y)), float(empirical_risk([1.0], X, y, hinge))
    (0.25, 0.375)
    """
    if hasattr(X, "toarray"):
        raise InputError("X is sparse. Pass X.toarray(), or give jaxglm.objective your loss as family=.")
    w, X, y = as_float(w), as_float(X), jnp.asarray(y)
    chex.assert_rank(X, 2, custom_message="X must be a matrix of rows × columns")
    chex.assert_shape(w, X.shape[1:], custom_message="w needs one value for each column of X")
    chex.assert_shape(y, X.shape[:1], custom_message="y needs one label for each row of X")
    scores, y = matmul(X, w), y.astype(X.dtype)
    return loss(jnp.where(y == 1, scores, jnp.where((y == 0) | (y == -1), -scores, jnp.nan))).mean()
