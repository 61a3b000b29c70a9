"""Gradient descent, and any optax optimizer, for a fixed number of steps."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.errors import InputError
from jaxglm.penalties import Penalty
from jaxglm.solvers.conjugate_gradients import conjugate_gradients
from jaxglm.solvers.functions import Function, penalty_for, starting_point
from jaxglm.solvers.losses import Loss, loss_of
from jaxglm.solvers.optimizers import Optimizer, Rule, Run, Setting, check_optimizer, rule_maker, value_dtype
from jaxglm.solvers.solution import History, Solution, Status
from jaxglm.tracing import jitted


class Descent(NamedTuple):
    """All but the loss and the seed that decides where a run goes. `gradient_descent` takes one, `sweep` a stack."""

    rule: Rule
    options: Mapping[str, Array]  # of the loss
    penalty: Penalty | None

    def start(self, w0: PyTree) -> Run:
        return self.rule.init(self.rule.setting, w0 if self.penalty is None else self.penalty.prox(w0, 0))

    def step(self, loss: Loss, key: Array, index: Array, run: Run) -> tuple[Run, Array, Array]:
        """The next state, this step's loss before it, and the change in that loss to first order."""
        f = Partial(_smooth_part, loss, self.options, self.penalty, key, index)
        value, gradient = jax.value_and_grad(f)(run.training)
        run, move = self.rule.update(self.rule.setting, run, index, value, gradient, f, self.penalty)
        products = jax.tree.map(lambda g, m: (g.astype(value.dtype) * m.astype(value.dtype)).sum(), gradient, move)
        return run, value, sum(jax.tree.leaves(products))

    def evaluate(self, loss: Loss, params: PyTree) -> tuple[Array, PyTree]:
        """The loss on all the rows with its penalty, and the loss's `aux`."""
        value, aux = loss.whole(self.options, params)
        return value if self.penalty is None else value + self.penalty.value(params).astype(value.dtype), aux

    def steps_show_the_loss(self, loss: Loss) -> bool:
        """Whether the value that a step gets for nothing is the one that `evaluate` would give."""
        is_smooth = self.penalty is None or self.penalty.is_smooth
        return is_smooth and not loss.is_noisy and not self.rule.init.results.averages


def rules_on(
    loss: Loss,
    optimizer: Optimizer,
    example: Setting,
    w0: PyTree,
    options: Mapping[str, Array],
    penalty: Penalty | None,
) -> Callable[[Setting], Rule]:
    """`rule_maker` for descents on this loss. A line search traces it as part of the rule."""
    f = Partial(_smooth_part, loss, options, penalty, jax.eval_shape(jax.random.key, 0), np.int32(0))
    return rule_maker(optimizer, example, w0, f, penalty)


def gradient_descent(
    f: Callable[..., Any],
    w0: PyTree,
    step_size: Any,
    *,
    steps: int = 500,
    optimizer: Optimizer = optax.sgd,
    data: PyTree = None,
    batch_size: int | None = None,
    seed: Any = 0,
    has_aux: bool = False,
    penalty: Penalty | None = None,
    history: bool = False,
) -> Solution:
    """Take exactly `steps` steps of w ← w − step_size·∇f(w), or of `optimizer(step_size)`.

    f is any scalar function of a pytree like `w0`, called as f(w, data) if there are `data`, or on `batch_size` of
    their rows. `seed`, a whole number or a JAX key, orders the rows, draws the start if `w0` is a function of a key,
    and gives f a new key at each step if f has a parameter named `key`. `step_size` may be an optax schedule.

    The status is `CONVERGED` if what is left to gain at the end is rounding. Derivatives of the result are those of
    these steps, not those of the minimiser.

    >>> float(gradient_descent(lambda w: (w - 3) ** 2, 0.0, step_size=0.25, steps=1).params)
    1.5
    """
    check_optimizer(optimizer)
    if not isinstance(steps, Integral) or steps < 0:
        raise InputError(f"steps={steps!r} must be a whole number, zero or more. Under `jit` it must be static.")
    if np.ndim(step_size):
        raise InputError("step_size must be one number. To try several, use jaxglm.sweep or jax.vmap.")
    key = _key_of(seed)
    w0 = starting_point(f, w0(key) if draws_a_start(w0) else w0)
    loss = loss_of(f, w0, data, batch_size, has_aux)
    penalty = None if penalty is None else penalty_for(f, w0, penalty)
    rule = rules_on(loss, optimizer, (step_size, {}), w0, {}, penalty)((step_size, {}))
    return jitted(_descend, loss, Descent(rule, {}, penalty), steps=int(steps), history=history)(w0, key)


def draws_a_start(w0: PyTree) -> bool:
    """A model that is both a pytree and a function is a start itself."""
    return callable(w0) and (isinstance(w0, Partial) or jax.tree_util.all_leaves([w0]))


def _key_of(seed: Any) -> Array:
    dtype, shape = getattr(seed, "dtype", type(seed)), np.shape(seed)
    if not shape and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return seed
    if shape == (2,) and dtype == np.uint32:
        return jax.random.wrap_key_data(seed)
    if shape or not jnp.issubdtype(dtype, jnp.integer):
        raise InputError(f"seed={seed!r} must be one whole number or one JAX key. For several, use jax.vmap or sweep.")
    return jax.random.key(seed)


def _smooth_part(
    loss: Loss, options: Mapping[str, Array], penalty: Penalty | None, key: Array, index: Array, params: PyTree
) -> Array:
    value = loss.at_step(options, key, index, params).astype(value_dtype(params))
    return value if penalty is None else value + penalty.smooth(params).astype(value.dtype)


def _descend(loss: Loss, descent: Descent, w0: PyTree, key: Array, steps: int, history: bool) -> Solution:
    def advance(run: Run, index: Array) -> tuple[Run, History | None]:
        moved, value, _ = descent.step(loss, key, index, run)
        if history and not descent.steps_show_the_loss(loss):
            value = descent.evaluate(loss, run.result)[0]
        return moved, History(value, run.result) if history else None

    run, trail = jax.lax.scan(advance, descent.start(w0), jnp.arange(steps, dtype=jnp.int32))
    params = run.result
    value, aux = descent.evaluate(loss, params)
    if history:
        ends = History(value, params)
        trail = jax.tree.map(lambda old, last: jnp.concatenate([old.astype(last.dtype), last[None]]), trail, ends)
    loss, penalty, end, start = jax.lax.stop_gradient((loss, descent.penalty, params, w0))
    status = _status(lambda w: loss.whole({}, w)[0], penalty or Penalty(), end, start)
    return Solution(params, value, status, jnp.asarray(steps), trail, aux)


def _status(f: Function, penalty: Penalty, params: PyTree, w0: PyTree) -> Array:
    """A small gradient means little without units, so the test is on the fall that Newton's step promises."""
    with jax.numpy_dtype_promotion("standard"):
        (w, unravel), start = ravel_pytree(params), ravel_pytree(w0)[0]
        (value, gradient), linear = jax.linearize(jax.value_and_grad(lambda w: f(unravel(w)).astype(w.dtype)), w)
        eps, gap = float(jnp.finfo(w.dtype).eps), penalty.optimality_gap(w, gradient)
        moving = penalty.is_free(w) | (gap != 0)

        def bent(v: Array) -> Array:
            return jnp.where(moving, linear(v)[1] + penalty.curvature_times(v), 0)

        # Once the residual is rounding, it may point along a flat direction and promise anything.
        found = conjugate_gradients(bent, gap, relative=eps, max_steps=min(w.size, 10))
        left = matmul(gap, found.solution) / 2
        left += jnp.where(found.curves, 0, found.size**2 / abs(matmul(found.search, bent(found.search))) / 2)
        # For a minimum of 0, compare with the parameters' own size in the units of the value.
        extent = sum(abs(matmul(v, linear(v)[1] + penalty.curvature_times(v))) for v in (w, start))
        converged = left <= 8 * eps * (abs(value) + penalty.value(w)) + eps**1.5 * extent / 2
    finite = jnp.isfinite(value) & jnp.isfinite(w + gradient).all()
    return jnp.where(finite, jnp.where(converged, Status.CONVERGED, Status.MAX_STEPS), Status.NON_FINITE)
