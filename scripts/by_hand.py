"""The device benchmark's data, its baselines in plain JAX, and its checks. Nothing here uses jaxglm."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from benchmarks.device import L2, NEIGHBOURS
from jax import Array


@partial(jax.jit, static_argnums=(1, 2))
def draw(key: Array, job: Any, fits: int) -> tuple[Array, Array]:
    for_x, for_w, for_y = jax.random.split(key, 3)
    X = jax.random.normal(for_x, (job.rows, job.columns), jnp.float32).astype(job.dtype)
    X = 0.9 * X + 0.4 * jnp.roll(X, 1, axis=1)
    outputs = {"many": (fits,), "classes": (job.classes,)}.get(job.response, ())
    eta = X @ jax.random.normal(for_w, (job.columns, *outputs), X.dtype) / job.columns**0.5
    if job.response == "classes":
        return X, jax.random.categorical(for_y, 2 * eta)
    noisy = eta + jax.random.logistic(for_y, eta.shape)
    return X, noisy if job.response == "gaussian" else (noisy > 0.3).astype(X.dtype)


def predictor(X: Array, w: Array) -> Array:
    return X @ w[1:] + w[0]


def transposed(X: Array, r: Array) -> Array:
    return jnp.concatenate([r.sum(axis=0, keepdims=True), X.T @ r])


def gram(X: Array, h: Array) -> Array:
    edge = transposed(X, h)
    return jnp.block([[edge[None]], [edge[1:, None], (X.T * h) @ X]])


@jax.jit
def chances(X: Array, w: Array) -> Array:
    return jax.nn.sigmoid(predictor(X, w))


@jax.jit
def newton_step(X: Array, y: Array, w: Array, counts: Any = 1) -> Array:
    p = chances(X, w)
    return jnp.linalg.solve(gram(X, counts * p * (1 - p)), transposed(X, counts * (p - y)))


@jax.jit
def newton(X: Array, y: Array, tolerance: float, counts: Any = 1) -> Array:
    def step(state: Any) -> Any:
        move = newton_step(X, y, state[0], counts)
        return state[0] - move, jnp.linalg.norm(move)

    return jax.lax.while_loop(lambda state: state[1] > tolerance, step, (jnp.zeros(X.shape[1] + 1), jnp.inf))[0]


@jax.jit
def sandwich(X: Array, y: Array, tolerance: float) -> Array:
    p = chances(X, newton(X, y, tolerance))
    bread = jnp.linalg.inv(gram(X, p * (1 - p)))
    return jnp.sqrt(jnp.diag(bread @ gram(X, (y - p) ** 2) @ bread) * len(y) / (len(y) - len(bread)))


@jax.jit
def normal_equations(X: Array, y: Array) -> Array:
    edge = transposed(X, jnp.ones_like(y))
    return jnp.linalg.solve(jnp.block([[edge[None]], [edge[1:, None], X.T @ X]]), transposed(X, y))


def softmax_loss(w: Array, X: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(predictor(X, w), y).mean() + L2 / 2 * (w[1:] ** 2).sum()


@partial(jax.jit, static_argnames="classes")
def softmax(X: Array, y: Array, tolerance: float, classes: int) -> Array:
    loss, solver, start = partial(softmax_loss, X=X, y=y), optax.lbfgs(), jnp.zeros((X.shape[1] + 1, classes))

    def step(carry: Any) -> Any:
        w, state, _, steps = carry
        value, gradient = optax.value_and_grad_from_state(loss)(w, state=state)
        move, state = solver.update(gradient, state, w, value=value, grad=gradient, value_fn=loss)
        return w + move, state, jnp.linalg.norm(gradient), steps + 1

    first = start, solver.init(start), jnp.inf, 0
    return jax.lax.while_loop(lambda carry: (carry[2] > tolerance) & (carry[3] < 2000), step, first)[0]


many = jax.jit(jax.vmap(newton, (None, 1, None)))
_resampled = jax.jit(jax.vmap(newton, (None, None, None, 0)))


def counts_of(number: int, n: int) -> np.ndarray:
    return np.bincount(np.random.default_rng([0, number]).integers(n, size=n), minlength=n).astype(np.uint8)


def bootstrap(X: Array, y: Array, tolerance: float, draws: int) -> Array:
    return _resampled(X, y, tolerance, np.array([counts_of(number, len(y)) for number in range(draws)]))


def penalties(X: Array, y: Array, count: int) -> Array:
    return abs((y - y.mean()) @ X).max() / len(y) * jnp.geomspace(1, 0.01, count)


def proximal_step(X: Array, y: Array, w: Array, penalty: Array) -> Array:
    """A step of size 2, which the curvature of these data allows."""
    moved = w - 2 * transposed(X, chances(X, w) - y) / len(y)
    return moved - jnp.clip(moved, -2 * penalty, 2 * penalty).at[0].set(0)


@partial(jax.jit, static_argnames="count")
def lasso_path(X: Array, y: Array, tolerance: float, count: int) -> Array:
    def solve(start: Array, penalty: Array) -> tuple[Array, Array]:
        def step(state: Any) -> Any:
            w, ahead, age, _ = state
            new = proximal_step(X, y, ahead, penalty)
            age = jnp.where((ahead - new) @ (new - w) > 0, 0, age + 1)
            return new, new + age / (age + 3) * (new - w), age, jnp.linalg.norm(new - ahead)

        w = jax.lax.while_loop(lambda state: state[3] > tolerance, step, (start, start, 0, jnp.inf))[0]
        return w, w

    return jax.lax.scan(solve, jnp.zeros(X.shape[1] + 1), penalties(X, y, count))[1]


@partial(jax.jit, static_argnames="queries")
def neighbours(X: Array, _: Array, queries: int) -> Array:
    scores = jnp.matmul(X[:queries] / 2, X.T, precision="highest") - (X**2).sum(axis=1) / 2
    return jax.lax.top_k(scores, NEIGHBOURS)[1]


@partial(jax.jit, static_argnames="classes")
def naive_bayes(X: Array, y: Array, classes: int) -> Array:
    member = jax.nn.one_hot(y, classes, dtype=X.dtype)
    sizes = member.sum(axis=0)[:, None]
    means = member.T @ X / sizes
    variances = member.T @ X**2 / sizes - means**2
    densities = jax.scipy.stats.norm.logpdf(X[:100, None], means, variances**0.5).sum(axis=2)
    return jax.nn.softmax(densities + jnp.log(sizes.T))


def _relative(change: Any, size: Any) -> float:
    return float(np.linalg.norm(change) / np.linalg.norm(size))


def logistic_error(X: Array, y: Array, w: np.ndarray, counts: Any = 1) -> float:
    return _relative(newton_step(X, y, w, counts), w)


def sandwich_error(X: Array, y: Array, errors: np.ndarray) -> float:
    return _relative(errors - sandwich(X, y, 1e-10), errors)


def squares_error(X: Array, y: Array, w: np.ndarray) -> float:
    return _relative(w - normal_equations(X, y), w)


def prediction_error(X: Array, y: Array, found: np.ndarray) -> float:
    return _relative(found - chances(X, newton(X[:5000], y[:5000], 1e-10)), found)


def softmax_error(X: Array, y: Array, w: np.ndarray) -> float:
    """The gradient, relative to the one at 0."""
    gradient = jax.jit(jax.grad(softmax_loss))
    return _relative(gradient(w, X, y), gradient(0 * w, X, y))


def many_error(X: Array, Y: Array, coefs: np.ndarray) -> float:
    return np.max([logistic_error(X, Y[:, number], coefs[number]) for number in range(0, len(coefs), 20)])


def bootstrap_error(X: Array, y: Array, coefs: np.ndarray) -> float:
    return np.max([logistic_error(X, y, coefs[i], counts_of(i, len(y))) for i in range(0, len(coefs), 20)])


def path_error(X: Array, y: Array, coefs: np.ndarray) -> float:
    step = jax.jit(jax.vmap(proximal_step, (None, None, 0, 0)))
    return _relative(step(X, y, coefs, penalties(X, y, len(coefs))) - coefs, coefs)


def neighbour_error(X: Array, _: Array, found: np.ndarray) -> float:
    """In the squared distances of some queries' neighbours."""

    @jax.jit
    def excess(X: Array, query: Array, rows: Array) -> Array:
        distances = ((X.astype(float) - X[query] / 2) ** 2).sum(axis=1)
        return distances[rows].sum() / -jax.lax.top_k(-distances, NEIGHBOURS)[0].sum() - 1

    return np.max([abs(excess(X, query, found[query])) for query in range(0, len(found), 32)])


def bayes_error(X: Array, y: Array, found: np.ndarray) -> float:
    return _relative(found - naive_bayes(X, y, found.shape[1]), found)
