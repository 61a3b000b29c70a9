"""The sweeps that one call asks for: one for each optimizer and each combination of the grid's values."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optax

from jaxglm.errors import InputError, unknown
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_size
from jaxglm.solvers.gradient_descent import draws_a_start
from jaxglm.solvers.losses import parameters_of
from jaxglm.solvers.optimizers import Optimizer, check_optimizer, made_by

Options: TypeAlias = tuple[tuple[str, Any], ...]  # names with their values, as the key of a cache

_OWN = ("batch_size", "l1", "l2")


class Variant(NamedTuple):
    labels: dict[str, Any]  # the optimizer's name, if there are several, and the grid's values
    optimizer: Optimizer
    batch_size: int | None
    of_optimizer: Options
    of_loss: Options
    of_start: Options
    penalties: Options

    @property
    def rule(self) -> optax.GradientTransformation:
        """At step size 1, to see what kind of optimizer it is."""
        return made_by(self.optimizer, 1.0, dict(self.of_optimizer))

    @property
    def key(self) -> Hashable:
        values = tuple(self.labels.values())
        return values[0] if len(values) == 1 else values


def variants_of(f: Callable[..., Any], w0: Any, optimizer: Any, grid: Any, batch_size: int | None) -> list[Variant]:
    if not isinstance(grid, Mapping | None):
        raise InputError("grid= takes names with lists of their values, such as {'momentum': [0.5, 0.9]}.")
    columns = {name: _column(name, values) for name, values in (grid or {}).items()}
    if batch_size is not None and "batch_size" in columns:
        raise InputError("batch_size is given twice. Remove it from the grid or from the options.")
    of_loss = [] if isinstance(f, Objective) else _options(f)
    of_start = _options(w0) if draws_a_start(w0) else []
    penalties = [name for name in ("l1", "l2") if name in columns and name not in of_loss]
    for name in penalties:
        columns[name] = [require_size(name, value, zero=True) for value in columns[name]]
    others = [name for name in columns if name not in (*_OWN, *of_loss, *of_start)]
    variants, named = [], _named(optimizer)
    for name, factory in named.items():
        known, takes_any = _options(factory), any(p.kind is p.VAR_KEYWORD for p in parameters_of(factory))
        for option in columns:
            if option in others and option not in known and not takes_any:
                if any(option in _options(other) for other in named.values()):
                    raise InputError(f"{name} has no option {option!r}. Give it a sweep of its own.")
                raise unknown("grid option", option, [*_OWN, *known, *of_loss, *of_start])
            if option in known and option in of_loss + of_start:
                raise InputError(f"Both the optimizer and your function take {option!r}. Rename your parameter.")
        for values in itertools.product(*columns.values()):
            chosen = dict(zip(columns, values, strict=True))
            parts = [
                tuple(pair for pair in chosen.items() if pair[0] in names)
                for names in (others, of_loss, of_start, penalties)
            ]
            labels = chosen if name is None else {"optimizer": name} | chosen
            variants.append(Variant(labels, factory, chosen.get("batch_size", batch_size), *parts))
    return variants


def floats_apart(options: Options) -> tuple[dict[str, float], Options]:
    """The options that can vary under `vmap`, and the others."""
    floats = {name: value for name, value in options if isinstance(value, float)}
    return floats, tuple(pair for pair in options if pair[0] not in floats)


def _options(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in parameters_of(function)[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _column(name: str, values: Any) -> list[Any]:
    values = np.asarray(values).tolist() if hasattr(values, "__array__") else values
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise InputError(f"The grid's {name!r} needs a list of its values, as in {{'momentum': [0.5, 0.9]}}.")
    values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
    if not all(isinstance(value, Hashable) for value in values):
        raise InputError(f"The grid's {name!r} has values that cannot be keys of the result. Use tuples for lists.")
    # The 0 in [0, 0.9] is a float like its neighbour.
    is_real = name != "batch_size" and any(isinstance(value, float) for value in values)
    return list(dict.fromkeys(float(value) if is_real and isinstance(value, Real) else value for value in values))


def _named(optimizer: Any) -> dict[Any, Optimizer]:
    if isinstance(optimizer, Mapping):
        named = dict(optimizer)
    elif isinstance(optimizer, list | tuple) and not isinstance(optimizer, optax.GradientTransformation):
        named = {_name(each): each for each in optimizer}
        if len(named) < len(optimizer):
            raise InputError("Two of the optimizers have the same name. Pass a dictionary from names to optimizers.")
    else:
        named = {None: optimizer}
    if not named:
        raise InputError("optimizer= is empty. Pass at least one, such as optax.sgd.")
    for factory in named.values():
        check_optimizer(factory)
    return named


def _name(factory: Any) -> str:
    if isinstance(factory, partial):
        return f"{_name(factory.func)}({', '.join(f'{key}={value}' for key, value in factory.keywords.items())})"
    return getattr(factory, "__name__", str(factory))
