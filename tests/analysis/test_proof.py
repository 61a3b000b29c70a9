import inspect
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax import lax, nn
from jax.scipy import special

import jaxglm
from jaxglm import margins
from jaxglm.analysis.landscape import landscape_of
from jaxglm.analysis.proof.intervals import Interval
from jaxglm.analysis.proof.objectives import prove_objective
from jaxglm.analysis.proof.prover import prove
from jaxglm.families.builtin import FAMILIES
from jaxglm.families.lookup import resolve

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 4)), RNG.normal(size=6)
X2, LABELS, BITS = X[:, :2], np.arange(6) % 2, np.arange(6) % 2 * 1.0
ONE_HOT, SIGNS = np.eye(2)[LABELS], 2 * BITS - 1
GRAM = X.T @ X
LARGEST = np.linalg.eigvalsh(GRAM)[-1]
LAPLACIAN = 4 * np.eye(4) - 1
TURN = np.linalg.qr(X[:4])[0]
losses, norm = optax.losses, jnp.linalg.norm
generalized_kl = getattr(losses, "generalized_kl_divergence", None) or losses.convex_kl_divergence  # its older name


def proof(f, low=-10.0, high=10.0, size=4):
    return prove(lambda w: jnp.sum(f(w)), jnp.zeros(size), np.full(size, low), np.full(size, high))


def square(w):
    return w.reshape(2, 2)


def logits(w):
    return X2 @ square(w)


def stable_logsumexp(z):
    top = z.max(axis=-1, keepdims=True)
    return top + jnp.log(jnp.exp(z - top).mean(axis=-1, keepdims=True))


def huber(r, jump=0.0, slope=1.35):
    return jnp.where(abs(r) <= 1.35, r * r / 2, slope * (abs(r) - 1.35) + 1.35**2 / 2 + jump)


def with_rule(body, rule, kind=jax.custom_jvp):
    f = kind(lambda z: body(z))
    if kind is jax.custom_jvp:
        f.defjvp(lambda z, dz: jax.jvp(rule, z, dz))
    else:
        f.defvjp(lambda z: (rule(z), z), lambda z, g: jax.vjp(rule, z)[1](g))
    return f


def named(name, f):
    """A jitted function that also claims a library function's name."""
    f.__name__ = f.__qualname__ = name
    return jax.jit(f)


def written(f):
    f = f[0] if isinstance(f, tuple) else f
    return (
        inspect.getsource(f).strip().removeprefix("(").removeprefix("lambda w: ")[:70]
        if f.__name__ == "<lambda>"
        else f.__name__
    )


# A function, or one with the box on which it is convex.
CONVEX = [
    margins.logistic,
    margins.hinge,
    margins.squared_hinge,
    margins.exponential,
    margins.squared,
    lambda w: margins.empirical_risk(w, X, BITS, margins.logistic),
    lambda w: jaxglm.objective(X, BITS, family="binomial", weights=np.arange(6), l2=0.1)(w),
    # What people write
    lambda w: 0.5 * w * w,
    lambda w: 3 * w @ w,
    lambda w: jnp.log((Y[:, None] <= Y) @ jnp.exp(X @ w)),  # Cox's risk sets
    lambda w: w * w * w * w,
    lambda w: (X @ w - Y) @ (X @ w - Y),
    lambda w: (X @ w - Y) * (Y - X @ w) * -1,
    lambda w: w @ GRAM @ w / 2 - Y[:4] @ w,
    lambda w: jnp.einsum("i,ij,j", w, LAPLACIAN, w),
    lambda w: jnp.trace(square(w).T @ GRAM[:2, :2] @ square(w)),
    lambda w: w[0] ** 2 + w[0] * w[1] + w[1] ** 2 + jnp.exp(w[2]),
    lambda w: jnp.sqrt(w @ GRAM @ w),
    lambda w: w @ w - 1.9 * jnp.cos(w).sum(),
    lambda w: jax.vmap(lambda x, y: nn.softplus(-y * (x @ w)))(X, SIGNS),
    lambda w: jax.jit(jax.checkpoint(nn.relu))(w) ** 2,
    lambda w: jnp.log(1 + jnp.exp(-1e3 * w)),
    lambda w: jnp.log1p(jnp.exp(w)) ** 2,
    lambda w: -BITS * jnp.log(nn.sigmoid(X @ w)) - (1 - BITS) * jnp.log(1 - nn.sigmoid(X @ w)),
    lambda w: jnp.maximum(z := 100 * X @ w, 0) - z * BITS + jnp.log1p(jnp.exp(-abs(z))),
    lambda w: jnp.logaddexp(w[0], w[1] ** 2) + jnp.logaddexp2(w[2], 1.0),
    lambda w: nn.logsumexp(1e3 * w),
    lambda w: nn.logsumexp(w, b=np.arange(4.0)),
    lambda w: nn.logsumexp(jnp.broadcast_to(X @ w, (6, 6)), axis=1, where=Y[:, None] <= Y) - X @ w,
    lambda w: jax.vmap(nn.logsumexp, 1)(logits(w)),
    lambda w: stable_logsumexp(logits(w)),
    lambda w: -nn.log_softmax(logits(w) + w[0])[np.arange(6), LABELS],
    lambda w: -jnp.take_along_axis(nn.log_softmax(logits(w).T, axis=0), LABELS[None], 0),
    lambda w: -ONE_HOT * jnp.log(nn.softmax(logits(w))),
    lambda w: -jnp.log(nn.softmax(w)[1]),
    lambda w: jnp.log(jnp.exp(z := logits(w) - logits(w).max(1, keepdims=True)).sum(1)) - z[np.arange(6), LABELS],
    lambda w: -jnp.log1p(-1 / (1 + jnp.exp(-w))),
    lambda w: lax.cumlogsumexp(w),
    lambda w: -jax.scipy.stats.norm.logcdf(w) - jax.scipy.stats.norm.logpdf(w),
    lambda w: jnp.log(jnp.cosh(w)),
    lambda w: huber(Y - X @ w),
    lambda w: huber(norm(w)),
    lambda w: jnp.where(X @ w > Y, 0.1, 0.9) * (Y - X @ w) ** 2,
    lambda w: jnp.where(w > 0, 0.3 * w, -0.7 * w),
    lambda w: jnp.where(BITS > 0, jnp.exp(X @ w), 0),
    lambda w: nn.elu(w) + nn.celu(w) + nn.leaky_relu(w),
    lambda w: w * jnp.sign(w),
    lambda w: jnp.where(w > 1, -jnp.log(jnp.where(w > 1, w, 7)), 1 - w),
    lambda w: w**2 + 1.9 * jnp.sin(w),
    lambda w: 2**w,
    (lambda w: jnp.log(1 + w**2), -0.99, 0.99),
    (jnp.tanh, -5, -0.01),
    (jnp.cos, 1.6, 4.7),
    lambda w: lax.cond(w[0] > 0, jnp.square, jnp.negative, w[0]),
    lambda w: lax.switch(1, [jnp.sin, jnp.exp, jnp.cos], w),
    lambda w: lax.map(lambda x: abs(x @ w), X),
    lambda w: lax.scan(lambda total, x: (total + nn.relu(x @ w), None), 0.0, X)[0],
    lambda w: with_rule(jnp.square, jnp.sin)(w) + with_rule(jnp.abs, jnp.sin, jax.custom_vjp)(w),
    # optax
    lambda w: losses.l2_loss(X @ w, Y) + losses.squared_error(X @ w, Y),
    lambda w: losses.huber_loss(X @ w, Y, delta=0.3),
    lambda w: losses.log_cosh(X @ w, Y),
    lambda w: losses.hinge_loss(X @ w, SIGNS) + losses.perceptron_loss(X @ w, SIGNS),
    lambda w: losses.sigmoid_binary_cross_entropy(X @ w, BITS),
    lambda w: losses.sparsemax_loss(X @ w, BITS),
    lambda w: losses.softmax_cross_entropy(logits(w), ONE_HOT),
    lambda w: losses.safe_softmax_cross_entropy(logits(w), ONE_HOT),
    lambda w: losses.softmax_cross_entropy_with_integer_labels(logits(w), LABELS),
    lambda w: losses.multiclass_hinge_loss(logits(w), LABELS) + losses.multiclass_perceptron_loss(logits(w), LABELS),
    lambda w: losses.kl_divergence(nn.log_softmax(logits(w)), ONE_HOT),
    lambda w: generalized_kl(logits(w), ONE_HOT),
    # cvxpy's atoms
    lambda w: norm(w) + norm(w, 1) + norm(w, jnp.inf) + norm(w, 1.5) + norm(w, 25),
    lambda w: norm(logits(w), axis=1).max() + norm(square(w)),
    lambda w: norm(square(w), 2) + norm(square(w), "nuc"),
    lambda w: jnp.hypot(w[0], w[1]) + jnp.sqrt(1 + w**2),
    lambda w: w.max() - w.min() + jnp.var(w) + jnp.std(w),
    lambda w: jnp.linalg.eigvalsh(square(w))[-1] - jnp.linalg.eigvalsh(square(w)).min(),
    lambda w: lax.top_k(w**2, 2)[0].mean() - jnp.sort(w)[:2].sum(),
    lambda w: jnp.sort(w) @ np.arange(-2.0, 2),
    lambda w: abs(jnp.diff(w)).sum() + (jnp.cumsum(w) ** 2).sum(),
    lambda w: jnp.convolve(w, Y[:2]) ** 2,
    lambda w: jnp.exp(jax.ops.segment_sum(X @ w, LABELS, 2)),
    lambda w: jnp.concatenate([w.at[0].set(1.0), jnp.pad(w, 1)[::-1], jnp.kron(w, Y[:2])]) ** 2,
    (lambda w: 1 / w + w**-0.5 + w**3 - jnp.sqrt(w) - jnp.log(w) - jnp.log1p(w), 0.1, 10),
    (lambda w: w * jnp.log(w) + w * jnp.exp(w) + special.gammaln(w), 0.1, 10),
    (lambda w: -special.entr(w), 0, 10),
    (lambda w: special.kl_div(w[0], w[1]) + special.rel_entr(w[2], w[3]) + w[0] * jnp.log(w[0] / w[3]), 0.1, 10),
    (lambda w: ((w[:2] - 1) ** 2).sum() / w[2], 0.1, 10),
    (lambda w: 1 / w.prod() - w.prod() ** 0.25 - 4 / (1 / w).sum() - jnp.exp(w.sum() * 0), 0.1, 10),
    (lambda w: -(jnp.sqrt(w).sum() ** 2), 0, 10),
]
# None is convex on its box, though each is close to something that is.
NOT_CONVEX = [
    margins.zero_one,
    lambda w: jnp.minimum(margins.hinge(w), 1),
    lambda w: w**3,
    lambda w: (w**2 - 1) ** 2,
    lambda w: w[0] * w[1],
    lambda w: abs(w) ** 0.999,
    lambda w: -jnp.sqrt(w * w),
    lambda w: (w**4).sum() ** 0.24,
    lambda w: w**2 + 2.01 * jnp.sin(w),
    lambda w: w @ w - 2.01 * jnp.cos(w).sum(),
    lambda w: w**2 - 1e-6 * jnp.exp(-(((w - 3.3) / 1e-4) ** 2)),
    lambda w: SIGNS * jnp.exp(X @ w),
    lambda w: w @ (TURN * np.array([1, 1, 1, -1e-5]) @ TURN.T) @ w,
    lambda w: w @ np.diag([1e12, 1, 1, -1e-12]) @ w,
    lambda w: (1e20 * w @ w - (w * 1.0 + 0.5) @ w) - (1e20 * w) @ (w + 1),
    lambda w: jnp.sqrt(w @ GRAM @ w + 30 * w[0] + 1e3) * -1,
    lambda w: jnp.sort(w)[1],
    lambda w: lax.top_k(-(w**2), 2)[0],
    lambda w: jnp.linalg.svd(square(w), compute_uv=False)[1],
    lambda w: jnp.linalg.eigvalsh(square(w) ** 2 * (np.eye(2) - 1) + 50 * (1 - np.eye(2)))[-1],
    (lambda w: w[0] ** 1.9 / w[1], 0.1, 10),
    (lambda w: -(w.prod() ** 0.26), 0.1, 10),
    # Domains
    lambda w: 1 / w,
    lambda w: w**-2,
    lambda w: -jnp.log(w),
    lambda w: -jnp.log(abs(w)),
    lambda w: w**2 + 0 * jnp.sqrt(w**2 - 1),
    lambda w: jnp.exp(jnp.log(w)),
    lambda w: jnp.sqrt(w) ** 2,
    lambda w: jnp.log(w) - jnp.log(w),
    lambda w: w**2 + np.array([0, 0, 0, np.nan]),
    lambda w: jnp.take(w, np.array([0, 7])) ** 2,
    (lambda w: w * jnp.log(w), 0, 10),
    # Jumps and kinks
    lambda w: huber(w, jump=1e-5),
    lambda w: huber(w, slope=1.3499),
    lambda w: 0.1 * w**2 + 1e-9 * (w > 1),
    lambda w: jnp.where(w > 1, w**2 + 1e-9, w**2),
    lambda w: -jnp.sqrt(nn.relu(w - 1)),
    lambda w: jnp.where(w == 0.5, 7, w**2),
    lambda w: jnp.where(abs(w - 3) < 1e-6, 10, w**2),
    lambda w: jnp.where(w > 0, w + 1e-30, -w),
    lambda w: jnp.where(w[0] > 0, w[1], w[2]) ** 2,
    lambda w: lax.cond(w[0] > 1, jnp.square, jnp.zeros_like, w[0]),
    lambda w: jnp.nan_to_num(jnp.exp(100 * w), posinf=0),
    lambda w: jnp.where(jnp.isfinite(e := jnp.exp(100 * w)), e, 0),
    (lambda w: w**2 + (w > 0), 0, 10),
    (lambda w: w**2 - (w >= 0), -10, 0),
    # Rounding and whole numbers
    lambda w: jnp.round(w) ** 2,
    lambda w: w.astype(int).astype(float) ** 2,
    lambda w: w.astype(jnp.bfloat16).astype(float) ** 2,
    lambda w: w.astype(bool) * 1.0,
    lambda w: (w**2)[jnp.argmin(w)],
    lambda w: (w**2).at[(w[0] > 0).astype(int)].set(0),
    lambda w: (w**2).at[0].apply(jnp.sin),
    lambda w: w.at[0].multiply(w[1]),
    lambda w: (w * 1j * w * 1j).real,
    # Derivatives and names that mislead
    lambda w: w**2 - 2 * lax.stop_gradient(w) ** 2,
    lambda w: jnp.log(jnp.exp(w - lax.stop_gradient(w.max())).sum()),
    lambda w: (
        jnp.log(jnp.exp(square(w) - square(w).max(axis=0)).sum(axis=1)) + square(w).max(axis=0) * np.array([2, 0])
    ),
    lambda w: nn.log_softmax(w)[0],
    lambda w: nn.logsumexp(w, b=np.array([1, 1, 1, -1e-9])),
    lambda w: with_rule(jnp.sin, jnp.square)(w),
    lambda w: with_rule(jnp.sin, jnp.square, jax.custom_vjp)(w),
    lambda w: named("softplus", lambda z: z * nn.sigmoid(z))(w),
    lambda w: named("logaddexp", lambda a, b: jnp.maximum(a, b) + jnp.exp(-abs(a - b)) / 4 - a**2)(w, 0.0),
    lambda w: lax.while_loop(lambda z: z > 1, lambda z: z / 2, w[0]) ** 2,
    lambda w: lax.scan(lambda z, x: (z**2 - x, None), w[0], jnp.ones(2))[0],
    lambda w: lax.scan(lambda z, x: (jnp.sin(z), None), w[0], length=1000)[0],
    lambda w: jnp.convolve(w[:2], w[2:]),
    lambda w: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(w.shape, w.dtype), w),
]


@pytest.mark.parametrize("case", CONVEX, ids=written)
def test_what_is_proved(case):
    found = proof(*case) if isinstance(case, tuple) else proof(case)
    assert found.proved, found.lines


@pytest.mark.parametrize("case", NOT_CONVEX, ids=written)
def test_what_must_not_be_proved(case):
    found = proof(*case) if isinstance(case, tuple) else proof(case)
    assert not found.proved, found.lines


@pytest.mark.parametrize(
    ("f", "strong", "smooth"),
    [
        (lambda w: w @ GRAM @ w / 2 + w[0], *np.linalg.eigvalsh(GRAM)[[0, -1]]),
        (lambda w: nn.softplus(X @ w).sum() + w @ w, 2, LARGEST / 4 + 2),
        (lambda w: losses.huber_loss(X @ w, Y), None, LARGEST),
        (lambda w: abs(w).sum() + nn.logsumexp(w) + w @ w, 2, None),
        (lambda w: w @ LAPLACIAN @ w, None, 8),
        (margins.squared_hinge, None, 2),
        (jnp.exp, np.exp(-10), np.exp(10)),
    ],
)
def test_the_constants(f, strong, smooth):
    np.testing.assert_allclose(np.array(proof(f)[2:], float), np.array([strong, smooth], float), rtol=1e-5)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda w: nn.softplus(X @ w) ** 2, "softplus of affine terms is convex"),
        (lambda w: -jnp.log(nn.sigmoid(X @ w)), "softplus of affine terms is convex"),
        (lambda w: w @ w, "square of affine terms is convex"),
        (lambda w: w**2 + jnp.sin(w), "interval bounds on its derivatives, for an argument from -10 to 10"),
        (lambda w: w @ GRAM @ w, "positive semidefinite matrix"),
        (lambda w: w**2 + jnp.arctan(w), "no rule for atan"),
        (lambda w: w[0] - jnp.log(w + 1), "log may leave its domain, with an argument from -9 to 11"),
        (lambda w: jnp.exp(w) * w[0], "no rule makes mul of log-convex and affine terms convex"),
    ],
)
def test_the_words_name_the_operation_and_the_line(f, words):
    [line] = [line for line in proof(f).lines if words in line]
    assert f"(test_proof.py:{f.__code__.co_firstlineno})" in line


def test_a_matrix_is_judged_to_the_last_digits(x64):
    for least, expected in [(1e-13, True), (0, True), (-1e-13, False)]:
        assert proof(lambda w, least=least: w @ (TURN * [1, 1, 1, least] @ TURN.T) @ w).proved == expected


def test_a_large_sparse_form_is_bounded_without_dense_rows():
    first, second = np.arange(20_000) % 300, np.arange(20_000) * 7 % 299

    def graph_energy(w, coupling):
        return w[first] ** 2 + w[second] ** 2 - coupling * w[first] * w[second]

    assert proof(lambda w: graph_energy(w, 1.9), size=300).proved
    assert not proof(lambda w: graph_energy(w, 2.1), size=300).proved


def test_many_rows_share_their_bounds(rng):
    rows, weights = rng.random((70_000, 4)), rng.random(70_000)
    assert proof(lambda w: -weights * jnp.log(rows @ w + 1), 0, 1).proved
    weights[-1] = -1e6
    assert not proof(lambda w: -weights * jnp.log(rows @ w + 1), 0, 1).proved


def test_overflow_that_the_search_meets_overrules_a_proof():
    check = jaxglm.check_convexity(lambda w: jnp.where(jnp.exp(w) > 0, w**2, -1.0), 0.0, radius=200, samples=4)
    assert (check.proved, check.refuted) == (False, True)


def test_intervals_hold_the_exact_result(rng):
    a, b = rng.normal(size=(2, 300)) * 10.0 ** rng.choice([-200, -17, 0, 0, 200], (2, 300))
    for operation in (operator.add, operator.mul, lambda x, _: x**3, lambda x, _: x**-2):
        with np.errstate(all="ignore"):
            found = operation(Interval(a, a), Interval(b, b))
        exact = map(operation, map(Fraction, a), map(Fraction, b))
        assert all(
            low <= x <= high for low, x, high in zip(found.low.tolist(), exact, found.high.tolist(), strict=True)
        )


def proof_of(family, y, w0=(0.0, 0.0), radius=10.0, X=X2, **options):
    with jax.enable_x64(True):
        landscape = landscape_of(jaxglm.objective(X, y, family=family, **options), w0)
        return prove_objective(landscape.f, landscape.w0, np.full(landscape.size, radius))


NOT_CONVEX_LINKS = {
    ("gaussian", "log"),
    ("gaussian", "inverse"),
    ("gamma", "identity"),
    ("inverse_gaussian", "log"),
    ("inverse_gaussian", "identity"),
}


@pytest.mark.parametrize(("family", "link"), [(name, link) for name in FAMILIES for link in FAMILIES[name].links])
def test_every_family_and_link(family, link):
    given = {FAMILIES[family].parameter: 1.5} if FAMILIES[family].parameter else {}
    options, y = dict(given), np.array([0, 1, 1, 0.5, 0.25, 0])
    y = y + 0.1 + 2 * (family == "gaussian") if family in ("gaussian", "gamma", "inverse_gaussian") else y
    if family == "multinomial":
        y, options = LABELS, {"w0": np.zeros((2, 2))}
    elif family == "ordinal":
        y, options = np.arange(6) % 3, {"w0": [0, 0, -1, 1], "radius": 0.99}
    elif k := len(resolve(family, link, **given).predictors):
        y, options = np.full(6, 0.5) if family == "beta" else BITS, {"w0": np.zeros(1 + k)}
    elif "inverse" in link or (link == "identity" and family not in ("gaussian", "huber")):
        options = {"X": np.ones((6, 1)), "w0": [0.5], "radius": 0.499}
    elif link == "log" and family in ("binomial", "quasi_binomial"):
        options = {"X": np.ones((6, 1)), "w0": [-50.0], "radius": 49.999}
    else:
        options["radius"] = 1e3
    found = proof_of(family, y, link=link, **options)
    is_convex = (family, link) not in NOT_CONVEX_LINKS and not resolve(family, link, **given).predictors
    assert found.proved == is_convex, found.lines


TWO_PREDICTORS = jaxglm.Family(lambda eta, y: y * jnp.exp(eta[0] - eta[1]) + abs(eta[1]), predictors=("a", "b"))


def test_the_range_of_the_predictor_decides():
    def student(eta, y):
        return jnp.log1p((y - eta) ** 2)

    reach = abs(X2).sum(axis=1).max()
    found = proof_of(student, np.zeros(6), radius=0.99 / reach)
    assert found.proved
    assert "from -0.99 to 0.99" in found.lines[0]
    assert not proof_of(student, np.zeros(6), radius=1.01 / reach).proved
    assert not proof_of(student, np.zeros(6), radius=0.99 / reach, offset=np.full(6, 0.02)).proved
    assert "leave its domain" in proof_of("poisson", BITS, link="identity", X=abs(X2), w0=[1.0, 1.0]).lines[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": [1, 1, 1, 1, 1, -0.1]}, False),
        ({"l2": -1e-9}, False),
        ({"family": "ordinal", "y": np.arange(6) % 3, "w0": [0, 0, -1, 1], "radius": 1.01}, False),
        ({"family": TWO_PREDICTORS, "w0": np.zeros(3)}, True),
        ({"family": TWO_PREDICTORS, "w0": np.zeros(3), "y": SIGNS}, False),
        ({"y": [0, 1, 0, 1, 0, 2]}, False),
        ({"y": [0, 1, 0, 1, 0, 2], "weights": [1, 1, 1, 1, 1, 0]}, True),
        ({"X": np.where(X2 > 1, np.inf, X2), "intercept": True, "w0": np.zeros(3)}, False),
        ({"X": scipy.sparse.csr_array(X2)}, True),
        ({"family": lambda eta, y: y * jnp.exp(eta), "y": [1, 2, 3, 4, 5, -1e-9]}, False),
        ({"family": lambda eta, y: huber(y - eta), "y": Y}, True),
        ({"family": jaxglm.Family(lambda eta, y: jnp.sin(eta), name="binomial", link="logit")}, False),
    ],
)
def test_an_objective_needs_more_than_a_family(options, expected):
    assert proof_of(**{"family": "binomial", "y": BITS} | options).proved == expected


def test_the_constants_of_an_objective():
    weights, rows = np.arange(6.0), np.column_stack([np.ones(6), X2])
    gram, ridge = rows.T * weights @ rows / weights.sum(), np.diag([0, 0.3, 0.3])
    options = {"w0": np.zeros(3), "weights": weights, "l2": 0.3, "intercept": True}
    assert proof_of("gaussian", Y, **options)[2:] == pytest.approx(np.linalg.eigvalsh(gram + ridge)[[0, -1]])
    assert proof_of("binomial", BITS, **options).smoothness == pytest.approx(np.linalg.eigvalsh(gram / 4 + ridge)[-1])
