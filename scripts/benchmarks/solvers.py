"""The pure solvers and their derivatives, and penalties: bounds, groups and a ridge that tunes itself."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import TOLERANCES, Contender, Workload, coefficient_error, dense, table

Call = Callable[[], Any]
RIDGE = 1e-3


def in_float64() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def pure(family: str, data: Any, _: None) -> Call:
    in_float64()
    import jaxglm

    if family == "gaussian":
        return lambda: np.asarray(jaxglm.least_squares(*data, intercept=True).params)
    start = np.zeros(data[0].shape[1] + 1)
    return lambda: np.asarray(jaxglm.newton(jaxglm.objective(*data, family=family, intercept=True), start).params)


def pure_workload(name: str, family: str, solver: str, tolerances: Any) -> Workload:
    contenders = {
        "jaxglm": Contender(partial(pure, family)),
        "scikit-learn": Contender(partial(dense.scikit_learn, family, solver), tolerances),
    }
    data = partial(table, n=200_000, p=40, family=family)
    return Workload(name, data, partial(dense.reference, family), coefficient_error, contenders)


def images(seed: int, n: int = 6000) -> tuple[np.ndarray, np.ndarray]:
    """Shaped like MNIST: 784 correlated columns between 0 and 1, after one of ones, and 10 classes."""
    rng = np.random.default_rng(seed)
    y = rng.integers(10, size=n)
    hidden = (rng.standard_normal((n, 784)) + 0.3 * rng.standard_normal((10, 784))[y]) * np.arange(3, 787) ** -0.8
    return np.column_stack([np.ones(n), (hidden @ rng.standard_normal((784, 784)) - 0.3).clip(0, 1)]), y


def softmax_loss(w: Any, data: Any) -> Any:
    import optax

    X, y, ridge = data
    return optax.softmax_cross_entropy_with_integer_labels(X @ w, y).mean() + ridge / 2 * (w**2).sum()


def smoothing_loss(w: Any, data: Any) -> Any:
    """Poisson counts whose log-rate changes slowly."""
    import jax.numpy as jnp

    return (jnp.exp(w) - data[0] * w).sum() + data[1] / 2 * (jnp.diff(w) ** 2).sum()


def counts(seed: int) -> tuple[np.ndarray]:
    return (1.0 * np.random.default_rng(seed).poisson(np.exp(1 + 2 * np.sin(np.arange(10**6) / 500))),)


def by_newton(loss: Any, start: Any, data: Any, _: None) -> Any:
    import jaxglm

    return jaxglm.newton(loss, start, data=data).params


def by_objective(_: Any, start: Any, data: Any, __: None) -> Any:
    import jaxglm

    return jaxglm.newton(jaxglm.objective(*data[:2], family="multinomial", l2=data[2]), start).params


def by_optimistix(loss: Any, start: Any, data: Any, tol: float) -> Any:
    import lineax
    import optimistix

    adjoint = optimistix.ImplicitAdjoint(lineax.CG(rtol=max(tol, 1e-8), atol=max(tol, 1e-8)))
    options = {"max_steps": 5000, "adjoint": adjoint, "tags": frozenset({lineax.positive_semidefinite_tag})}
    return optimistix.minimise(loss, optimistix.LBFGS(tol, tol), start, data, throw=False, **options).value


def by_jaxopt(loss: Any, start: Any, data: Any, tol: float) -> Any:
    warnings.simplefilter("ignore")
    import jaxopt

    solve = partial(jaxopt.linear_solve.solve_cg, tol=1e-7)
    return jaxopt.LBFGS(loss, maxiter=5000, tol=tol, implicit_diff_solve=solve).run(start, data).params


def solving(solve: Any, differentiates: bool, data: Any, tol: Any) -> Call:
    """The solution, or the derivative of a held-out loss by the penalty's strength."""
    jax = in_float64()
    if len(data) == 1:
        loss, start, strength, training, held_out = smoothing_loss, np.zeros(10**6), 10.0, data, (data[0][::-1],)
    else:
        loss, start, strength = softmax_loss, np.zeros((785, 10)), RIDGE
        training, held_out = [a[:5000] for a in data], [a[5000:] for a in data]

    def solved(strength: Any, start: Any, training: Any, held_out: Any) -> Any:
        params = solve(loss, start, (*training, strength), tol)
        return loss(params, (*held_out, 0.0)) if differentiates else params

    program = jax.jit(jax.grad(solved) if differentiates else solved)
    arguments = jax.device_put((strength, start, training, held_out))
    return lambda: np.asarray(program(*arguments))


def by_scipy(differentiates: bool, data: Any) -> np.ndarray:
    from scipy.optimize import minimize
    from scipy.sparse.linalg import LinearOperator, cg

    jax = in_float64()
    if len(data) == 1:
        loss, shape, strength, training, held_out = smoothing_loss, (10**6,), 10.0, data, (data[0][::-1],)
    else:
        loss, shape, strength = softmax_loss, (785, 10), RIDGE
        training, held_out = [a[:5000] for a in data], [a[5000:] for a in data]

    def flat(w: Any, strength: Any, rows: Any) -> Any:
        return loss(w.reshape(shape), (*rows, strength))

    both, rows = jax.jit(jax.value_and_grad(flat)), jax.device_put(training)
    w = minimize(both, np.zeros(np.prod(shape)), (strength, rows), "L-BFGS-B", True, options={"maxiter": 40}).x
    times = jax.jit(lambda w, v, rows: jax.jvp(lambda w: jax.grad(flat)(w, strength, rows), (w,), (v,))[1])

    def inverse(right: Any, tol: float) -> np.ndarray:
        return cg(
            LinearOperator((w.size,) * 2, lambda v: np.array(times(w, v, rows)), dtype=float), np.array(right), rtol=tol
        )[0]

    for _ in range(5):
        w = w - inverse(both(w, strength, rows)[1], 1e-3)
    if not differentiates:
        return w.reshape(shape)
    return -inverse(jax.grad(flat)(w, 0.0, held_out), 1e-9) @ np.array(jax.jacfwd(jax.grad(flat), 1)(w, strength, rows))


def relative_error(_: Any, result: Any, reference: Any) -> float:
    return float(np.linalg.norm(result - reference) / np.linalg.norm(reference))


def large(name: str, data: Any, ours: dict[str, Any], differentiates: bool) -> Workload:
    contenders = {label: Contender(partial(solving, solve, differentiates)) for label, solve in ours.items()}
    for peer, solve in (("optimistix", by_optimistix), ("jaxopt", by_jaxopt)):
        contenders[peer] = Contender(
            partial(solving, solve, differentiates), (1e-4, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10), peer
        )
    name += ", hypergradient" * differentiates
    return Workload(name, data, partial(by_scipy, differentiates), relative_error, contenders)


def tuning(peer: bool, data: Any, _: None) -> Call:
    X, y = data[0][:20_000], data[1][:20_000]
    if not peer:
        from jaxglm import fit

        return lambda: fit(X, y, family="binomial", l2="auto").coef
    from sklearn.linear_model import LogisticRegressionCV

    warnings.simplefilter("ignore")
    model = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)
    return lambda: np.append(model.fit(X, y).intercept_, model.coef_)


def held_out_loss(data: Any, coef: np.ndarray) -> float:
    eta = coef[0] + data[0][20_000:] @ coef[1:]
    return float(np.mean(np.logaddexp(0, eta) - data[1][20_000:] * eta))


def standardised(seed: int, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = table(seed, n, p, "binomial")
    return X / X.std(axis=0), y


def bounded(peer: bool, data: Any, tol: float) -> Call:
    if not peer:
        from jaxglm import fit

        return lambda: fit(*data, family="binomial", bounds=(0, None), covariance=None).coef
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="binomial", alpha=0, lower_bounds=0.0, gradient_tol=tol, solver="irls-cd")
    return lambda: np.append(model.fit(*data).intercept_, model.coef_)


def grouped(peer: bool, data: Any, tol: float) -> Call:
    (X, y), penalties = data, np.geomspace(0.1, 1e-3, 50)
    if not peer:
        from jaxglm import fit_path

        options = {"penalty_groups": np.arange(X.shape[1]) // 5, "penalties": penalties, "folds": None}
        return lambda: fit_path(X, y, family="binomial", **options).coefs[:, 1:]
    import adelie

    options = {"lmda_path": penalties, "tol": tol, "irls_tol": tol, "early_exit": False, "progress_bar": False}
    starts = np.arange(0, X.shape[1], 5)
    return lambda: adelie.grpnet(np.asfortranarray(X), adelie.glm.binomial(y), groups=starts, **options).betas.toarray()


def group_gap(data: Any, coefs: np.ndarray, _: None) -> float:
    """The worst violation of the optimality conditions, as a hundredth of its share of the penalty."""
    from scipy.optimize import brentq
    from scipy.special import expit

    (X, y), worst = data, 0.0
    for l1, w in zip(np.geomspace(0.1, 1e-3, 50) * 5**0.5, coefs, strict=True):
        eta = X @ w
        eta += brentq(lambda b, eta=eta: (expit(eta + b) - y).sum(), -30, 30, xtol=1e-14)
        pull, w = ((y - expit(eta)) @ X / len(y) / l1).reshape(-1, 5), w.reshape(-1, 5)
        norms = np.linalg.norm(w, axis=1, keepdims=True)
        gaps = np.linalg.norm(pull - w / np.where(norms > 0, norms, 1), axis=1) - (norms[:, 0] == 0)
        worst = max(worst, gaps.max())
    return worst / 100


SOFTMAX = {"jaxglm": by_objective, "jaxglm, as a plain function": by_newton}
WORKLOADS = [
    pure_workload("pure newton 200k × 40", "binomial", "newton-cholesky", TOLERANCES),
    pure_workload("pure least_squares 200k × 40", "gaussian", "cholesky", (None,)),
    *(large("newton on a softmax, 785 × 10", images, SOFTMAX, differentiates) for differentiates in (False, True)),
    *(
        large("newton on 1M parameters", counts, {"jaxglm": by_newton}, differentiates)
        for differentiates in (False, True)
    ),
    Workload(
        "l2=auto 20k × 200",
        partial(standardised, n=40_000, p=200),
        lambda data: held_out_loss(data, tuning(True, data, None)()),
        # A held-out loss within 0.1% of the reference counts as accurate.
        lambda data, coef, reference: max(0, held_out_loss(data, coef) / reference - 1) / 1000,
        {"jaxglm": Contender(partial(tuning, False)), "LogisticRegressionCV": Contender(partial(tuning, True))},
    ),
    Workload(
        "bounds 200k × 50",
        partial(standardised, n=200_000, p=50),
        lambda data: bounded(True, data, 1e-10)(),
        coefficient_error,
        {"jaxglm": Contender(partial(bounded, False)), "glum": Contender(partial(bounded, True), TOLERANCES)},
    ),
    Workload(
        "group lasso path 10k × 300",
        partial(standardised, n=10_000, p=300),
        lambda data: None,
        group_gap,
        {
            "jaxglm": Contender(partial(grouped, False)),
            "adelie": Contender(partial(grouped, True), (1e-10, 1e-12, 1e-14, 1e-16), "adelie"),
        },
    ),
]
