"""Recognise a user's loss by what it computes.

Compiled code is looked up by a function's identity. That is wrong in both directions: a new lambda of the same
formula would compile again, and an old one would keep a global variable's old value.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.extend.core
import numpy as np

from jaxglm.errors import InputError
from jaxglm.families.base import Family


@dataclass(frozen=True)
class _Frozen:
    """A function as it computed when it was traced. It equals any other that computed the same."""

    key: tuple[Any, ...]
    traced: Any = field(compare=False)
    source: tuple[Any, str, int] = field(compare=False)  # what `_freeze` was given

    def __reduce__(self) -> tuple[Any, ...]:
        return _freeze, self.source

    def __call__(self, *arguments: Any) -> Any:
        return jax.extend.core.jaxpr_as_fun(self.traced)(*arguments)[0]


def interned(family: Family) -> Family:
    """The family with its functions frozen, for scalar float64 rows."""
    if family.is_builtin:
        return family
    mean = None if family.mean is None else _freeze(family.mean, "mean(eta)", 1)
    return replace(family, loss=_freeze(family.loss, "loss(eta, y)", 2 + len(family.arguments)), mean=mean)


def _freeze(function: Any, signature: str, n_arguments: int) -> _Frozen:
    if isinstance(function, _Frozen):
        return function
    try:
        with jax.enable_x64(True):
            traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*[np.float64(1)] * n_arguments)
    except TypeError as error:
        raise InputError(
            f"JAX cannot trace the family's {signature}. Write it for one row with jax.numpy, using jnp.where "
            f"in place of `if`. The cause: {str(error).splitlines()[0]}"
        ) from error
    if [value.shape for value in traced.out_avals] != [()]:
        raise InputError(f"The family's {signature} must return one number for one row.")
    key = (str(traced), *(np.asarray(constant).tobytes() for constant in traced.consts))
    return _Frozen(key, traced, (function, signature, n_arguments))
