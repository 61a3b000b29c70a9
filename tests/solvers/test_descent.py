import gc
import inspect
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import jaxglm
from jaxglm import Status
from jaxglm.penalties import box, group_l1, l1, l2
from jaxglm.solvers.gradient_descent import Descent, rules_on
from jaxglm.solvers.losses import loss_of
from jaxglm.solvers.minibatches import batch_rows
from tests.problems import irls, problem


def test_it_takes_the_textbook_steps(x64):
    X, y = problem("binomial")
    f = jaxglm.objective(X, y, family="binomial", reduction="sum")
    solution = jaxglm.gradient_descent(f, np.zeros(4), 0.002, steps=7, history=True)
    path = [np.zeros(4)]
    for _ in range(7):
        path.append(path[-1] + 0.002 * X.T @ (y - expit(X @ path[-1])))
    eta = np.array(path) @ X.T
    np.testing.assert_allclose(solution.history.params, path, rtol=1e-12)
    np.testing.assert_allclose(solution.history.values, (np.logaddexp(0, eta) - y * eta).sum(axis=1))
    assert (solution.steps, solution.status) == (7, Status.MAX_STEPS)


@pytest.mark.parametrize(("optimizer", "step_size"), [(partial(optax.sgd, momentum=0.5), 1.0), (optax.lbfgs, 1.0)])
def test_other_optimizers_reach_the_optimum(optimizer, step_size, x64):
    X, y = problem("binomial")
    f = jaxglm.objective(X, y, family="binomial", intercept=True)
    solution = jaxglm.gradient_descent(f, np.zeros(5), step_size, steps=200, optimizer=optimizer)
    np.testing.assert_allclose(solution.params, irls(X, y, "binomial")[0], atol=1e-7)
    assert solution.converged


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_each_run_under_vmap_has_its_own_status_in_any_units(unit, x64):
    def f(w):
        return unit * (((w["a"] - 1) ** 2).sum() + (w["b"] + 2) ** 2)

    solve = partial(jaxglm.gradient_descent, f, {"a": jnp.zeros(2), "b": 0})
    solutions = jax.vmap(solve)(np.array([1e-3, 0.3, 50]) / unit)
    assert solutions.status.tolist() == [Status.MAX_STEPS, Status.CONVERGED, Status.NON_FINITE]
    assert solutions.params["b"][1] == pytest.approx(-2)


def test_derivatives_are_those_of_the_steps():
    slope = jax.grad(lambda size: jaxglm.gradient_descent(lambda w: w**2 / 2, 1.0, size, steps=3).params)(0.25)
    assert slope == pytest.approx(-3 * 0.75**2)


def test_a_schedule():
    solution = jaxglm.gradient_descent(lambda w: w, 0.0, lambda step: 1.0 + step, steps=4)
    assert solution.params == -10


def test_a_closure_is_read_afresh_and_not_kept():
    target = [np.ones(2)]

    def f(w):
        return ((w - target[0]) ** 2).sum()

    for value in (1.0, 5.0):
        target[0] = np.full(2, value)
        np.testing.assert_allclose(jaxglm.gradient_descent(f, np.zeros(2), 0.5, steps=1).params, value)
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None


def test_the_optimizer_and_the_schedule_are_read_afresh():
    pace = [1.0]
    ways = [
        {"step_size": 1.0, "optimizer": lambda size: optax.sgd(size * pace[0])},
        {"step_size": lambda step: pace[0]},
    ]
    for pace[0] in (1.0, 3.0):
        assert [jaxglm.gradient_descent(lambda w: w, 0.0, steps=1, **way).params for way in ways] == [-pace[0]] * 2


def test_each_epoch_takes_every_row_once_in_a_random_order():
    n, size, epochs = 23, 5, 3000
    steps = np.arange(4 * epochs)
    rows, others = (np.asarray(jax.vmap(partial(batch_rows, jax.random.key(s), n=n, size=size))(steps)) for s in (0, 1))
    assert (np.diff(np.sort(rows.reshape(epochs, 20)), axis=1) > 0).all()
    assert (rows == others).mean() == pytest.approx(1 / n, rel=0.1)
    # Every two rows meet in a batch about equally often.
    member = (rows[..., None] == np.arange(n)).any(axis=1).astype(int)
    meetings, expected = (member.T @ member)[np.triu_indices(n, 1)], len(rows) * size * (size - 1) / n / (n - 1)
    assert abs(meetings - expected).max() < 4.5 * expected**0.5


def test_minibatches_noise_and_aux_are_pure():
    def f(w, data, key):
        return -(w * data).sum() + 0 * jax.random.normal(key), {"rows": len(data)}

    def run(data, seed):  # each step adds its rows to w
        return jaxglm.gradient_descent(f, jnp.zeros(6), 1.0, data=data, batch_size=2, steps=4, seed=seed, has_aux=True)

    solutions = jax.jit(jax.vmap(run, (None, 0)))(jnp.eye(6), jnp.arange(5))
    assert (np.sort(solutions.params) == [1, 1, 1, 1, 2, 2]).all()
    assert len(np.unique(solutions.params, axis=0)) > 1
    assert (solutions.aux["rows"] == 6).all()
    slopes = jax.grad(lambda data: run(data, jax.random.key(3)).params.sum())(jnp.eye(6))
    np.testing.assert_array_equal(slopes[:, 0], solutions.params[3])


def exported_optimizers():
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            first, *others = [*inspect.signature(factory).parameters.values(), None]
            is_complete = all(p is None or p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in others)
            if first and first.name.endswith("learning_rate") and is_complete and not name.startswith("scale_"):
                yield pytest.param(partial(factory, key=0) if name == "noisy_sgd" else factory, id=name)


def warming_up(size):
    return optax.warmup_cosine_decay_schedule(0, size, 2, 8)


IDIOMS = {
    "warm-up": lambda size: optax.chain(optax.clip_by_global_norm(1), optax.adamw(warming_up(size))),
    "one cycle": lambda size: optax.sgd(optax.cosine_onecycle_schedule(8, size)),
    "lookahead": lambda size: optax.chain(optax.clip(1), optax.lookahead(optax.sgd(size), 2, 0.5)),
    "accumulating": lambda size: optax.MultiSteps(optax.adam(size), 2),
    "sam": lambda size: optax.contrib.sam(optax.sgd(size), optax.sgd(0.01), opaque_mode=True),
    "injected": optax.inject_hyperparams(optax.adam),
    "plateau": lambda size: optax.chain(optax.sgd(size), optax.contrib.reduce_on_plateau()),
}


def bowl(w):
    return ((w - 1) ** 2 * jnp.array([1, 2])).sum()


@pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")
@pytest.mark.parametrize("optimizer", [*exported_optimizers(), *(pytest.param(v, id=k) for k, v in IDIOMS.items())])
def test_every_optimizer_takes_the_steps_that_optax_documents(optimizer):
    """Interpreted, since compiling them all would take a minute."""
    w0, rule = jnp.array([2.0, -1.0]), optax.with_extra_args_support(optimizer(0.125))
    paired = optimizer is IDIOMS["lookahead"]
    w = optax.LookaheadParams.init_synced(w0) if paired else w0
    state, extra = rule.init(w), {"obj_fn": bowl} if optimizer is optax.contrib.sophia else {}
    for _ in range(3):
        value, gradient = jax.value_and_grad(bowl)(w.fast if paired else w)
        given = {"value": value, "grad": gradient, "value_fn": bowl} | extra
        given = {"grad_fn": lambda w, _: jax.grad(bowl)(w)} if optimizer is IDIOMS["sam"] else given
        moves, state = rule.update(gradient, state, w, **given)
        w = optax.apply_updates(w, moves)
    if isinstance(state, optax.contrib.ScheduleFreeState):
        w = optax.contrib.schedule_free_eval_params(state, w)

    loss = loss_of(bowl, w0, None, None, False)
    descent = Descent(rules_on(loss, optimizer, (0.125, {}), w0, {}, None)((0.125, {})), {}, None)
    run = descent.start(w0)
    for step in range(3):
        run = descent.step(loss, jax.random.key(0), np.int32(step), run)[0]
    np.testing.assert_allclose(run.result, w.slow if paired else w, rtol=1e-5)


@pytest.mark.parametrize("optimizer", [IDIOMS["lookahead"], optax.contrib.schedule_free_sgd])
def test_values_are_those_of_the_parameters_to_evaluate(optimizer):
    solution = jaxglm.gradient_descent(bowl, jnp.zeros(2), 0.125, steps=5, optimizer=optimizer, history=True)
    np.testing.assert_allclose(solution.history.values, jax.vmap(bowl)(solution.history.params), rtol=1e-6)
    s = jaxglm.sweep(bowl, jnp.zeros(2), [0.125], steps=5, optimizer=optimizer)
    np.testing.assert_allclose(s.losses[0], solution.history.values, rtol=1e-5)
    np.testing.assert_allclose(s.best_params, solution.params, rtol=1e-5)


def test_plain_proximal_steps_are_the_textbook_ones(x64):
    X, y = problem("gaussian")
    solution = jaxglm.gradient_descent(
        jaxglm.objective(X, y, family="gaussian"), np.ones(4), 0.2, steps=9, penalty=l1(0.4)
    )
    w = np.ones(4)
    for _ in range(9):
        w -= 0.2 * X.T @ (X @ w - y) / len(y)
        w = np.sign(w) * np.maximum(abs(w) - 0.2 * 0.4, 0)
    np.testing.assert_allclose(solution.params, w, rtol=1e-12)
    assert 0 in w
    assert solution.value == pytest.approx(((X @ w - y) ** 2).mean() / 2 + 0.4 * abs(w).sum())
    assert solution.status == Status.MAX_STEPS


@pytest.mark.parametrize(
    ("optimizer", "penalty", "expected"),
    [
        (partial(optax.sgd, momentum=0.8), l1(1) + l2(1), [1, -1.5, 0, 0]),
        (optax.adam, l1(1) + box(-2.5, None), [2, -2.5, 0, 0]),
        (optax.adagrad, group_l1(1, [0, 0, 1, 1]), [2.4, -3.2, 0, 0]),
    ],
)
def test_any_optimizer_reaches_the_penalised_minimum(optimizer, penalty, expected, x64):
    def f(w):
        return ((w - np.array([3, -4, 0.5, -0.2])) ** 2).sum() / 2

    solution = jaxglm.gradient_descent(f, np.ones(4), 0.5, optimizer=optimizer, penalty=penalty, steps=1000)
    np.testing.assert_allclose(solution.params, expected, rtol=1e-7)
    assert solution.converged


@pytest.mark.parametrize("kind", ["objective", "function"])
def test_strict_promotion(kind, x64):
    X, y = (array.astype(np.float32) for array in problem("gaussian"))
    options = {"f": jaxglm.objective(X, y, family="gaussian", intercept=True, l2=0.1, weights=np.ones_like(y))}
    if kind == "function":
        options = {"f": lambda w, data: ((data[0] @ w[1:] + w[0] - data[1]) ** 2).mean(), "data": (X, y)}
    options |= {"optimizer": optax.adam, "batch_size": 50, "penalty": l1(0.1), "history": True, "steps": 5}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        solution = jaxglm.gradient_descent(w0=np.zeros(5, np.float32), step_size=0.1, **options)
    assert solution.params.dtype == solution.history.values.dtype == np.float32
    assert solution.value < solution.history.values[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "whole number"),
        ({"optimizer": optax.adam(0.1)}, "not optax.adam"),
        ({"step_size": [1]}, "sweep"),
        ({"seed": 0.5}, "whole number or one JAX key"),
        ({"batch_size": 2}, "data="),
        ({"penalty": l1(1), "optimizer": optax.lbfgs}, "cannot take proximal steps"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.gradient_descent(jnp.square, 1.0, **{"step_size": 0.1} | options)


@pytest.mark.parametrize("solve", [partial(jaxglm.gradient_descent, step_size=0.5, steps=1), jaxglm.newton])
def test_integers_never_lose_their_high_bits(solve):
    def loss(w, milliseconds):
        return ((w - milliseconds / 1e12) ** 2).mean()

    times = np.array([1_600_000_000_000, 1_800_000_000_000])
    with jax.enable_x64(False), pytest.raises(jaxglm.InputError, match=r"1600000000000.*floats"):
        solve(loss, 0.0, data=times)
    with jax.enable_x64(True):
        assert solve(loss, 0.0, data=times).params == pytest.approx(1.7)
