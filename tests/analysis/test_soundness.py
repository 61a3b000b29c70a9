"""Nothing that is proved may be refuted. Random expressions are traced for the proof, and searched in NumPy."""

import random
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.analysis.convexity.chords import Search
from jaxglm.analysis.proof.prover import prove

SIZE = 3
BOXES = [(-2, 2), (-2, 2), (0.2, 3), (0.2, 3), (0, 2), (-2, 0), (-3, -0.2), (-0.5, 0.8)]
NUMBERS = [-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 1.0, 2.0]
EXPONENTS = [2, 2, 3, 4, -1, -2, 0.5, 0.5, 1.5, -0.5, 1 / 3, 0.49, 1.9]
VECTORS = np.array([[1, 2, 3], [1, -1, 2], [0, 1, 0], [-1, -2, 0], [0.5, 0.5, 0.5]], float)
MATRICES = np.array(
    [[[2, 1, 0], [1, 2, 1], [0, 1, 2]], [[1, 2, 0], [2, 1, 0], [0, 0, 1]], 3 * np.eye(3) - 1, np.tri(3)]
)
ALONG = {"axis": -1, "keepdims": True}


def stable_logsumexp(xp, x, shift):
    shift = shift if xp is np else lax.stop_gradient(shift)
    return xp.log(xp.exp(x - shift).sum(**ALONG)) + shift


# Each takes the array module, random constants, and as many expressions as it has further arguments.
OPERATIONS = [
    lambda xp, c, x: -x,
    lambda xp, c, x: c.a * x + c.b,
    lambda xp, c, x: c.vector * x,
    lambda xp, c, x: c.a - x,
    lambda xp, c, x: x**c.exponent,
    lambda xp, c, x: abs(x) ** c.exponent,
    lambda xp, c, x: x * x,
    lambda xp, c, x: abs(x),
    lambda xp, c, x: xp.exp(x),
    lambda xp, c, x: xp.log(x),
    lambda xp, c, x: xp.log1p(xp.exp(x)),
    lambda xp, c, x: x * xp.log(x),
    lambda xp, c, x: 1 - 1 / (1 + xp.exp(x)),
    lambda xp, c, x: [xp.tanh, xp.cosh, xp.sin, xp.cos, xp.sign, xp.floor, xp.expm1, xp.sinh][c.choice](x),
    lambda xp, c, x: xp.maximum(x, c.a),
    lambda xp, c, x: xp.minimum(x, c.a),
    lambda xp, c, x: xp.where(abs(x) <= 1, x**2 / 2, abs(x) * abs(c.a) - abs(c.b)),
    lambda xp, c, x: xp.where(x > 0, c.a, c.b) * x ** (1 + c.choice % 2),
    lambda xp, c, x: x.sum(**ALONG),
    lambda xp, c, x: x.max(**ALONG),
    lambda xp, c, x: x.min(**ALONG),
    lambda xp, c, x: x.prod(**ALONG) ** c.exponent,
    lambda xp, c, x: (abs(x) ** c.exponent).sum(**ALONG) ** (1 / c.other_exponent),
    lambda xp, c, x: x[..., c.choice % SIZE :][..., :1],
    lambda xp, c, x: x @ c.matrix,
    lambda xp, c, x: (x @ c.matrix * x).sum(**ALONG),
    lambda xp, c, x: (xp.sort(x, axis=-1) * c.vector).sum(**ALONG),
    lambda xp, c, x: x - stable_logsumexp(xp, x, x.max(**ALONG)),
    lambda xp, c, x, y: x + y,
    lambda xp, c, x, y: x + y,
    lambda xp, c, x, y: x - y,
    lambda xp, c, x, y: x * y,
    lambda xp, c, x, y: x / y,
    lambda xp, c, x, y: x * xp.log(x / y),
    lambda xp, c, x, y: xp.maximum(x, y),
    lambda xp, c, x, y: xp.logaddexp(x, y),
    lambda xp, c, x, y: stable_logsumexp(xp, x, y.sum(**ALONG)),
    lambda xp, c, x, y: xp.where(c.vector > 0, x, y),
    lambda xp, c, x, y: xp.where(x >= y, x, c.a * y),
    lambda xp, c, x, y, z: xp.where(x > c.a, y, z),
]

# Rules most often go wrong on a curved function that changes its sign.
LEAVES = [lambda xp, w, seen: w] * 4 + [lambda xp, w, seen: w * w - 1, lambda xp, w, seen: 2 - xp.exp(w)]


def expression(rng, depth):
    """A function of an array module, the parameters, and a list that collects every intermediate value."""
    if not depth:
        return rng.choice(LEAVES)
    operation, exponent = rng.choice(OPERATIONS), rng.choice(EXPONENTS)
    constants = SimpleNamespace(
        a=rng.choice(NUMBERS),
        b=rng.choice(NUMBERS),
        exponent=exponent,
        other_exponent=rng.choice([exponent, rng.choice(EXPONENTS)]),
        vector=rng.choice(VECTORS),
        matrix=rng.choice(MATRICES),
        choice=rng.randrange(8),
    )
    parts = [
        expression(rng, rng.randrange(depth) if i else depth - 1) for i in range(operation.__code__.co_argcount - 2)
    ]

    def evaluate(xp, w, seen):
        seen.append(xp.broadcast_to(operation(xp, constants, *(part(xp, w, seen) for part in parts)), w.shape))
        return seen[-1]

    return evaluate


def examine(seed):
    """The proof, and the claims that the search refutes by more than rounding could explain."""
    rng = random.Random(seed)
    body, sign = expression(rng, rng.choice([1, 1, 2, 2, 3, 4])), rng.choice([-1, 1, 1])
    low, high = np.array(rng.choices(BOXES, k=SIZE) if rng.random() < 0.2 else [rng.choice(BOXES)] * SIZE, float).T
    proof = prove(lambda w: sign * body(jnp, w, []).sum(), np.zeros(SIZE), low, high)
    largest = [1.0]

    def values(points):
        result = sign * body(np, points, seen := []).sum(axis=-1)
        largest.append(np.nan_to_num(abs(np.array(seen)), nan=0, posinf=np.inf).max())
        return result

    search = Search(SimpleNamespace(values=values, size=SIZE, eps=2.0**-52), low, high, lambda count: None)
    starts, ends = np.random.default_rng(seed).uniform(low, high, (2, 12, SIZE))
    ends[:6] = np.where(np.tile(np.eye(SIZE), (2, 1)), high, starts[:6])  # along the axes, from wall to wall
    starts[:6] = np.where(np.tile(np.eye(SIZE), (2, 1)), low, starts[:6])
    with np.errstate(all="ignore"):
        chords = search.scan(starts, ends)
        noise, lengths = 1e-11 * max(largest), ((chords.ends - chords.starts) ** 2).sum(axis=1)
        gaps = np.where(np.isfinite(chords.gaps), chords.gaps, np.nan)
        violations = {
            "convexity": (gaps > noise).any(),
            "domain": search.skipped > 0 and max(largest) < 700,  # beyond, exp may have overflowed
            "strong convexity": (gaps + (proof.strong_convexity or 0) * lengths / 8 > noise).any(),
            "smoothness": proof.smoothness is not None and (gaps + proof.smoothness * lengths / 8 < -noise).any(),
        }
    return proof, [name for name, found in violations.items() if found]


def test_nothing_that_is_proved_is_refuted(x64):
    results = {seed: examine(seed) for seed in range(2000)}
    assert not {seed: (found, proof) for seed, (proof, found) in results.items() if proof.proved and found}
    # Neither side passes by doing nothing.
    assert sum(proof.proved for proof, _ in results.values()) > 450
    assert sum("convexity" in found for _, found in results.values()) > 800
