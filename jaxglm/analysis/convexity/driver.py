"""Try to prove that a function is convex, and look for evidence that it is not, by each of the three definitions."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxglm.analysis.convexity.chords import SCALES, Search, join
from jaxglm.analysis.convexity.derivatives import Evidence, curvature_at, hessian_test, tangent_test
from jaxglm.analysis.convexity.results import Convexity, Finding, Witness
from jaxglm.analysis.convexity.witnesses import confirm
from jaxglm.analysis.landscape import Landscape, landscape_of, precision
from jaxglm.analysis.minima import quasi_newton
from jaxglm.analysis.proof.objectives import prove_objective
from jaxglm.analysis.proof.prover import Proof, prove
from jaxglm.arrays import Array, PyTree
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_count, require_seed
from jaxglm.progress import progress

_DEFAULT_RADIUS = 10
_PROFILE_POINTS = 201


def check_convexity(
    f: Callable[..., Array],
    w0: PyTree,
    *,
    data: PyTree = None,
    radius: Any = None,
    samples: int | None = None,
    seed: int = 0,
) -> Convexity:
    """Prove that f is convex on the box w0 ± radius, or refute it, or say where the proof stopped.

    The proof reads f's traced program. Beside it, a search tries the three definitions:

    Hessian: ∇²f(w) is positive semidefinite.
    Chord:   f((a + b)/2) ≤ (f(a) + f(b))/2.
    Tangent: f(b) ≥ f(a) + ∇f(a)·(b − a).

    Only a chord refutes, and only by far more than f's measured rounding noise. The other two propose chords.

    f is any scalar function of a pytree like `w0`, called as f(w, data) if there are `data`, or an `objective`, which
    is evaluated in float64. `radius` is a number or a pytree like `w0`. By default it is 10·max(|w0|, 1), and for an
    objective 1 is replaced by the change that moves the linear predictor by about 1. `samples` is the number of lines
    to search: by default 256, and down to 16 for a costly f. After a proof, the default is a glance along 16.

    >>> import jax.numpy as jnp
    >>> check_convexity(jnp.abs, 0.0).proved
    True
    >>> a, middle, b = check_convexity(jnp.tanh, 0.0).witness
    >>> bool(jnp.tanh(middle) > (jnp.tanh(a) + jnp.tanh(b)) / 2)
    True
    """
    rng = np.random.default_rng(require_seed(seed))
    if samples is not None:
        require_count("samples", samples)
    with precision(f, w0), progress("Checking convexity") as advance:
        landscape = landscape_of(f, w0, data)
        reach = _radius(landscape, radius)
        low, high = landscape.start - reach, landscape.start + reach
        if isinstance(landscape.f, Objective):
            proof = prove_objective(landscape.f, landscape.w0, reach)
        else:
            proof = prove(landscape.f, landscape.w0, low, high)
        search = Search(landscape, low, high, advance, is_brief=proof.proved and samples is None)
        lines = samples or (16 if proof.proved else min(max(2**19 // landscape.width, 16), 256))
        return _check(search, proof, lines, rng)


def _check(search: Search, proof: Proof, samples: int, rng: np.random.Generator) -> Convexity:
    landscape, few = search.landscape, max(2, samples // 16)
    # A flaw matters most where an optimizer starts, and where it ends.
    lowest = quasi_newton(landscape, landscape.start, 40, (search.low, search.high)).point
    points, vectors = _sample(search, np.stack([landscape.start, lowest]), samples, rng)
    scanned = search.scan(*search.through(points, vectors))
    if not search.chords:
        raise InputError(
            "f is not finite along any line of the region. Start inside its domain with a smaller radius=, "
            "and check the data for NaN."
        )
    descended = search.descend(scanned, few)
    chords = join(scanned, descended)
    evidence = {"chord": Evidence(search.chords, int(chords.are_violated.sum()), chords)}

    suspects = (descended.starts + descended.ends) / 2
    places = np.concatenate([[landscape.start, lowest], suspects[: few // 2], points[:few]])
    # Outside f's domain, automatic derivatives can be finite and meaningless.
    curvatures = [
        curvature_at(landscape, place, with_density=index == 0) if np.isfinite(value) else None
        for index, (place, value) in enumerate(zip(places, search.values(places), strict=True))
    ]
    evidence["hessian"] = hessian_test(search, places, curvatures)
    evidence["tangent"] = tangent_test(search, np.concatenate([places, points]), few)

    findings, best = {}, None
    for name, (checked, violations, proposed) in evidence.items():
        refutation = None if proposed is None else confirm(search, proposed, rng)
        findings[name] = Finding(checked, violations, confirmed=refutation is not None)
        if refutation and (best is None or refutation.gap > best.gap):
            best = refutation
    profile = None if best is None else search.values(np.linspace(best.points[0], best.points[2], _PROFILE_POINTS))
    extremes = np.array([each.eigenvalues[[0, -1]] for each in curvatures if each] or [np.full(2, np.nan)])
    if proof.proved and best:
        proof = Proof(False, ["f is convex in exact arithmetic, but not as it is computed: it overflows or underflows"])
    return Convexity(
        proved=proof.proved,
        proof="\n".join(proof.lines),
        strong_convexity=proof.strong_convexity,
        smoothness=proof.smoothness,
        witness=None if best is None else Witness(*map(landscape.unflatten, best.points)),
        gap=None if best is None else best.gap,
        noise=None if best is None else best.noise,
        profile=profile,
        min_eigenvalue=max(float(extremes.min()), proof.strong_convexity or -np.inf),  # which rounding can hide
        max_eigenvalue=float(extremes.max()),
        eigenvalues=curvatures[0].eigenvalues if curvatures[0] else np.empty(0),
        _estimate=curvatures[0].estimate if curvatures[0] else None,
        evaluated=search.evaluated,
        skipped=search.skipped,
        **findings,
    )


def _sample(search: Search, centres: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Lines as point ± vector. Half span the box, and the others gather around the centres at every scale."""
    size = search.landscape.size
    local = rng.random(count) < 0.5
    scales = np.where(local, rng.choice(SCALES, count), 1)[:, None] * search.radius
    anchors = centres[local * rng.integers(len(centres), size=count)]
    offsets = rng.uniform(-1, 1, (count, size)) * (rng.random((count, 1)) < 0.8)  # some pass through the centre
    vectors = rng.uniform(-1, 1, (count, size))
    vectors /= abs(vectors).max(axis=1, keepdims=True)
    # A flaw in one parameter is drowned by the curvature of all the others, unless it alone moves.
    for line, axis in zip(range(0, count, 3), np.resize(rng.permutation(size), count), strict=False):
        vectors[line] = np.arange(size) == axis
    return np.clip(anchors + scales * offsets, search.low, search.high), scales * vectors


def _radius(landscape: Landscape, radius: Any) -> np.ndarray:
    if radius is None:
        return _DEFAULT_RADIUS * np.maximum(landscape.units, abs(landscape.start))
    try:
        leaves = jax.tree.map(
            lambda part, subtree: jax.tree.map(lambda w: np.broadcast_to(part, w.shape), subtree),
            np.asarray(radius) if isinstance(landscape.w0, jax.Array | np.ndarray) else radius,
            landscape.w0,
        )
        reach = landscape.flatten(leaves)
    except (ValueError, TypeError) as error:
        raise InputError(f"radius={radius!r} must be one number, or have the structure and shapes of w0.") from error
    if not (np.isfinite(reach).all() and reach.min() >= 0 and reach.max() > 0):
        raise InputError(f"radius={radius!r} must be positive and finite. A 0 for some parameters holds those fixed.")
    return reach
