"""The sweeps that one call asks for: one for each optimizer and each value of the grid."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from jaxglm.errors import InputError, unknown
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import Function
from jaxglm.solvers.gradient_descent import Optimizer, check_optimizer


def variants_of(optimizer: Any, grid: Any) -> dict[Any, tuple[Optimizer, float | None]]:
    """The optimizer and the penalty of each sweep, by its key in the result. A single sweep has the key ()."""
    named = _named(optimizer)
    if grid is None:
        return {name: (Partial(factory), None) for name, factory in named.items()}
    if not isinstance(grid, Mapping) or len(grid) != 1 or np.ndim(*grid.values()) != 1 or not len(*grid.values()):
        raise InputError("grid= takes one name with a list of its values, such as {'momentum': [0.5, 0.9]}.")
    [(option, values)] = grid.items()
    values = [value.item() if hasattr(value, "item") else value for value in values]
    return {
        value if name == () else (name, value): _with_option(factory, option, value)
        for name, factory in named.items()
        for value in values
    }


def _named(optimizer: Any) -> dict[Any, Optimizer]:
    if isinstance(optimizer, Mapping):
        named = dict(optimizer)
    elif isinstance(optimizer, list | tuple) and not isinstance(optimizer, optax.GradientTransformation):
        named = {_name(each): each for each in optimizer}
        if len(named) < len(optimizer):
            raise InputError("Two of the optimizers have the same name. Pass a dictionary from names to optimizers.")
    else:
        named = {(): optimizer}
    if not named:
        raise InputError("optimizer= is empty. Pass at least one, such as optax.sgd.")
    for factory in named.values():
        check_optimizer(factory)
    return named


def _name(factory: Any) -> str:
    if isinstance(factory, partial):
        return f"{_name(factory.func)}({', '.join(f'{key}={value}' for key, value in factory.keywords.items())})"
    return getattr(factory, "__name__", str(factory))


def _with_option(factory: Optimizer, option: str, value: Any) -> tuple[Optimizer, float | None]:
    if option == "l2":
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"The grid has l2={value!r}. A penalty must be a finite number, zero or more.")
        return Partial(factory), float(value)
    parameters = list(inspect.signature(factory).parameters.values())[1:]
    if not any(parameter.name == option or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        raise unknown("grid option", option, ["l2", *(parameter.name for parameter in parameters)])
    return Partial(partial(factory, **{option: value})), None


def penalised(f: Function, l2: float | None) -> Function:
    """An objective with its penalty replaced, or any other function with one added."""
    if l2 is None:
        return f
    if isinstance(f, Objective):
        return replace(f, l2=l2)
    return lambda w: f(w) + l2 / 2 * sum((leaf**2).sum() for leaf in jax.tree.leaves(w))
