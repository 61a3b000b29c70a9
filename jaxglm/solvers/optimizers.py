"""Any optax optimizer, as a pair of pure functions whose step size and options can vary under `vmap`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import PyTreeDef

from jaxglm.arrays import Array, PyTree
from jaxglm.errors import InputError
from jaxglm.penalties import Penalty
from jaxglm.solvers.functions import Function
from jaxglm.tracing import Traced, is_cacheable, traced

Optimizer: TypeAlias = Callable[..., optax.GradientTransformation]
Setting: TypeAlias = tuple[Any, Mapping[str, Any]]  # a step size or a schedule, and the optimizer's other options


class Run(NamedTuple):
    params: PyTree  # as the optimizer wants them
    state: PyTree

    @property
    def training(self) -> PyTree:
        """Where the gradient is taken."""
        return self.params.fast if isinstance(self.params, optax.LookaheadParams) else self.params

    @property
    def result(self) -> PyTree:
        """The parameters to evaluate and to keep."""
        params = self.params.slow if isinstance(self.params, optax.LookaheadParams) else self.params
        for state in _parts(self.state, optax.contrib.ScheduleFreeState):
            return optax.tree.cast_like(optax.contrib.schedule_free_eval_params(state, params), params)
        return params

    @property
    def averages(self) -> bool:
        """Whether the result is an average of the points that the run has visited."""
        return bool(_parts(self.state, optax.contrib.ScheduleFreeState | optax.LookaheadState))


class Rule(NamedTuple):
    """An optimizer at one setting. Rules of the same pytree structure can be stacked."""

    setting: Setting | None  # None where it is inside the two functions
    init: Traced  # (setting, params) -> run
    update: Traced  # (setting, run, step, value, gradient, the loss of this step, penalty) -> (run, its move)


def check_optimizer(optimizer: object) -> None:
    if not callable(optimizer):
        raise InputError(
            "optimizer= takes a function of the step size: pass optax.adam, not optax.adam(0.1) or a name."
        )


def made_by(optimizer: Optimizer, step_size: Any, options: Mapping[str, Any]) -> optax.GradientTransformation:
    rule = optimizer(step_size, **options)
    if not hasattr(rule, "update"):
        raise InputError(f"optimizer(step_size) must return an optax optimizer, not a {type(rule).__name__}.")
    return rule


def rule_maker(
    optimizer: Optimizer, example: Setting, w0: PyTree, f: Function, penalty: Penalty | None
) -> Callable[[Setting], Rule]:
    """What gives the rule for a setting like `example`. `w0`, `f` and `penalty` are examples for its functions.

    The optimizer is traced now, and once for all settings, unless it looks at their values in Python.
    """
    narrowest = min((leaf.dtype for leaf in jax.tree.leaves(w0)), key=lambda dtype: dtype.itemsize)
    dtype = np.float64 if narrowest == np.float64 else np.float32

    def as_arrays(setting: Setting, xp: Any) -> Setting:
        return jax.tree.map(lambda x: x.astype(dtype) if isinstance(x, jax.Array) else xp.asarray(x, dtype), setting)

    def with_inside(setting: Setting) -> Rule:
        with _loose_promotion():
            built = _built(optimizer, setting)
        return _traced_rule(lambda _: built, None, w0, f, penalty)

    if callable(example[0]):
        return with_inside
    with suppress(TypeError, ValueError):
        rule = _general_rule(optimizer, as_arrays(example, np), w0, f, penalty)
        return lambda setting: rule._replace(setting=as_arrays(setting, np))

    def one_rule(setting: Setting) -> Rule:
        with suppress(TypeError, ValueError):  # as arrays, the values become arguments of one program
            return with_inside(as_arrays(setting, jnp))
        try:
            return with_inside(setting)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "This optimizer needs its step size as a plain number, and got a traced one. Multiply a schedule "
                "instead: lambda size: optax.sgd(lambda step: size * schedule(step))."
            ) from error

    return one_rule


def needs_values(rule: optax.GradientTransformation, w0: PyTree) -> bool:
    """Whether the optimizer cannot do with the gradient alone, as a line search cannot."""

    def update(w: PyTree) -> PyTree:
        params, state = started(rule, w)
        return rule.update(w, state, params)

    try:
        jax.eval_shape(update, w0)
    except (TypeError, ValueError):
        return True
    return False


def _built(optimizer: Optimizer, setting: Setting) -> tuple[Any, optax.GradientTransformation]:
    return setting[0], made_by(optimizer, *setting)


def _general_rule(optimizer: Optimizer, *examples: PyTree) -> Rule:
    """With the setting as an argument. optax's own optimizers read nothing that may change, so they are remembered."""
    factory, options = optimizer, {}
    if isinstance(optimizer, partial) and not optimizer.args:
        factory, options = optimizer.func, optimizer.keywords
    is_optax = factory is getattr(optax, getattr(factory, "__name__", ""), None)
    if is_optax and all(isinstance(value, float | int | None) for value in options.values()) and is_cacheable(examples):
        leaves, structure = jax.tree.flatten(examples)
        config = jax.enable_x64.value, jax.default_matmul_precision.value
        if rule := _remembered(factory, tuple(options.items()), config, structure, *map(jax.typeof, leaves)):
            return rule
    return _traced_rule(partial(_built, optimizer), *examples)


@lru_cache(maxsize=64)
def _remembered(factory: Optimizer, options: Any, config: Hashable, structure: PyTreeDef, *types: Any) -> Rule | None:
    """None for a rule that holds arrays: under the caller's `jit`, those could be tracers."""
    examples = structure.unflatten(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)
    rule = _traced_rule(partial(_built, partial(factory, **dict(options))), *examples)
    return None if rule.init.constants or rule.update.constants else rule


def _traced_rule(
    build: Callable[[Any], tuple[Any, optax.GradientTransformation]],
    setting: Setting | None,
    w0: PyTree,
    f: Function,
    penalty: Penalty | None,
) -> Rule:
    """`build` gives the step size and the optimizer of a setting."""

    def update(
        setting: Setting, run: Run, step: Array, value: Array, gradient: PyTree, f: Function, penalty: Penalty | None
    ) -> tuple[Run, PyTree]:
        size, rule = build(setting)
        if penalty is not None and not penalty.is_smooth:
            return _proximal_update(rule, run, gradient, penalty, size(step) if callable(size) else size)
        extra = _extra_arguments(run.state, f, value, gradient)
        moves, state = optax.with_extra_args_support(rule).update(gradient, run.state, run.params, **extra)
        moved = Run(optax.apply_updates(run.params, moves), optax.tree.cast_like(state, run.state))
        return moved, Run(moves, None).training

    with _loose_promotion():
        init = traced(lambda setting, w: started(build(setting)[1], w), setting, w0)
        value = jax.ShapeDtypeStruct((), value_dtype(w0))
        return Rule(setting, init, traced(update, setting, init.results, np.int32(0), value, w0, f, penalty))


@contextmanager
def _loose_promotion() -> Iterator[None]:
    """Parts of optax need it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _extra_arguments(state: PyTree, f: Function, value: Array, gradient: PyTree) -> dict[str, Any]:
    """Line searches and SAM refuse those that they do not use."""
    if _parts(state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: jax.grad(f)(params)}
    usual = {"value": value, "grad": gradient, "value_fn": f}
    return usual | {"obj_fn": f} if _parts(state, optax.contrib.HutchinsonState) else usual


def value_dtype(params: PyTree) -> np.dtype:
    """Wide enough for every parameter."""
    return np.dtype(np.float64 if any(leaf.dtype.itemsize == 8 for leaf in jax.tree.leaves(params)) else np.float32)


def started(rule: optax.GradientTransformation, w: PyTree) -> Run:
    with suppress(Exception):  # an optimizer may refuse the pairs of parameters that only lookahead wants
        pair = optax.LookaheadParams.init_synced(w)
        if _parts(state := rule.init(pair), optax.LookaheadState):
            return Run(pair, jax.tree.map(jnp.asarray, state))
    return Run(w, jax.tree.map(jnp.asarray, rule.init(w)))


def _proximal_update(
    rule: optax.GradientTransformation, run: Run, gradient: PyTree, penalty: Penalty, size: Array
) -> tuple[Run, PyTree]:
    """The optimizer follows (w − target)/size, where a plain proximal step would reach the target.

    That is zero just at the penalised minimum. A prox after the optimizer's own step would find another point,
    because momentum and Adam rescale the gradient and not the penalty.
    """
    if run.averages or needs_values(rule, run.params):
        raise InputError("This optimizer averages or searches, so it cannot take proximal steps. Use sgd or adam.")
    (w, unravel), slope = ravel_pytree(run.params), ravel_pytree(gradient)[0]
    target = penalty.prox(w - size * slope, size)
    slope = jnp.where(size > 0, (w - target) / jnp.where(size > 0, size, 1), 0)
    moves, state = rule.update(unravel(slope.astype(w.dtype)), run.state, run.params)
    move = ravel_pytree(moves)[0]
    # An entry that belongs on zero or on a bound goes exactly there, once that is no leap.
    arrives = ~penalty.is_free(target) & (abs(target - w) <= jnp.maximum(2 * abs(move), size))
    moved = penalty.clip(jnp.where(arrives, target, w + move)).astype(w.dtype)
    return Run(unravel(moved), optax.tree.cast_like(state, run.state)), unravel(moved - w)


def _parts(state: PyTree, kind: Any) -> list[Any]:
    return [part for part in jax.tree.leaves(state, lambda node: isinstance(node, kind)) if isinstance(part, kind)]
