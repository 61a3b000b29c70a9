"""A user's loss with its data, in the one form that a descent calls."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxglm.arrays import Array, PyTree, as_float
from jaxglm.design.placement import automatically_sharded
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.functions import prepared
from jaxglm.solvers.minibatches import batch_rows, checked_batch_size, on_rows, row_count
from jaxglm.tracing import Traced, require_integers_to_fit, traced

# (data, key, keyword options, params) -> (value, aux)
Evaluation: TypeAlias = Callable[[PyTree, Array, Mapping[str, Array], PyTree], tuple[Array, PyTree]]

_NOISE = 2**31 - 1  # the user's own splits of the seed's key will not come this far


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Loss:
    on_all: Evaluation
    on_batch: Evaluation
    data: PyTree = None
    batch_size: int | None = field(default=None, metadata={"static": True})
    takes_key: bool = field(default=False, metadata={"static": True})

    @property
    def is_noisy(self) -> bool:
        return self.takes_key or self.batch_size is not None

    def whole(self, options: Mapping[str, Array], params: PyTree) -> tuple[Array, PyTree]:
        """On all the rows, and always with the same noise, so that any two values can be compared."""
        return self.on_all(self.data, jax.random.key(_NOISE) if self.takes_key else None, options, params)

    def at_step(self, options: Mapping[str, Array], key: Array, step: Array, params: PyTree) -> Array:
        data, noise = self.data, None
        if self.batch_size is not None:
            data = on_rows(data, batch_rows(key, step, row_count(data), self.batch_size))
        if self.takes_key:
            noise = jax.random.fold_in(jax.random.fold_in(key, _NOISE), step)
        return self.on_batch(data, noise, options, params)[0]


def loss_of(
    f: Callable[..., Any],
    w0: PyTree,
    data: PyTree,
    batch_size: int | None,
    has_aux: bool,
    options: Mapping[str, Array] | None = None,
    orders: int = 2,
) -> Loss:
    """f as it computes now, with so many `orders` of derivatives. `options` are examples of its keyword arguments."""
    if isinstance(f, Objective):
        if has_aux:
            raise InputError("An objective returns only its value. Remove has_aux=True.")
        f = prepared(f, w0, data)
        return Loss(Partial(_of_objective), Partial(_of_objective), f, checked_batch_size(batch_size, f))
    _require_function(f)
    data, options = on_device(data), dict(options or {})
    batch_size, key_name = checked_batch_size(batch_size, data), _key_parameter(f, data is not None, options)

    def evaluate(data: PyTree, key: Array, options: dict[str, Array], params: PyTree) -> tuple[Array, PyTree]:
        keywords = options | {key_name: key} if key_name else options
        result = f(params, **keywords) if data is None else f(params, data, **keywords)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError("With has_aux=True, f must return a pair: the loss, and anything else.")
        value, aux = result if has_aux else (result, None)
        return _one_number(value, "f", "Sum or average the losses, and pass has_aux=True if it returns more."), aux

    key = jax.eval_shape(jax.random.key, 0) if key_name else None
    if batch_size is None:
        on_all = on_batch = _traced(evaluate, "f", (data, key, options, w0), orders)
    else:
        batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), data)
        on_batch = _traced(evaluate, "f", (batch, key, options, w0), orders)
        # The two go into a cache together, and one look at f's derivative rules serves both.
        on_all = _traced(evaluate, "f", (data, key, options, w0), 0 if on_batch.program.cacheable else orders)
    return Loss(on_all, on_batch, data, batch_size, key_name is not None)


def traced_number(f: Callable[..., Array], w0: PyTree, data: PyTree = None, name: str = "f", orders: int = 2) -> Traced:
    """f(w), or f(w, data), as it computes now. It must give one number."""
    _require_function(f)
    examples = (w0,) if data is None else (w0, on_device(data))
    return _traced(lambda *given: _one_number(f(*given), name, "Take a sum or a mean."), name, examples, orders)


def on_device(data: PyTree) -> PyTree:
    require_integers_to_fit(data)
    try:
        return jax.tree.map(lambda leaf: automatically_sharded(jnp.asarray(leaf)), data)
    except (TypeError, ValueError) as error:
        raise InputError("data= must be dense arrays of numbers, or a tuple or dictionary of them.") from error


def _require_function(f: object) -> None:
    if not callable(f):
        raise InputError(f"f is a {type(f).__name__}. Pass a function of the parameters, or a jaxglm.objective.")


def _traced(function: Callable[..., PyTree], name: str, examples: tuple[PyTree, ...], orders: int) -> Traced:
    try:
        return traced(function, *examples, orders=orders)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"JAX cannot trace {name}. Write it with jax.numpy, and jnp.where in place of `if`."
        ) from error


def _one_number(value: Any, name: str, remedy: str) -> Array:
    if isinstance(value, tuple | list | dict | None) or jnp.ndim(value):
        raise InputError(f"{name} must return one number, not {jax.tree.map(jax.typeof, value)}. {remedy}")
    return as_float(value)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # as for some built-in functions
        return []


def _key_parameter(f: Callable[..., Any], has_data: bool, options: Mapping[str, Any]) -> str | None:
    """The name by which f asks for a random key, if it does."""
    for parameter in parameters_of(f)[1 + has_data :]:
        name = parameter.name
        if name in options or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        is_required = parameter.default is parameter.empty
        is_named_so = name.endswith(("key", "rng")) or (name == "k" and is_required)
        if is_named_so and (is_required or parameter.default is None):
            return name
        if is_required:
            raise InputError(
                f"f needs a value for {name!r}. It is called as f(params), or with data= as f(params, data), "
                "and gets a random key only for a parameter named `key`."
            )
    return None


def _of_objective(f: Objective, key: None, options: Mapping[str, Array], params: Array) -> tuple[Array, None]:
    return f(params), None
