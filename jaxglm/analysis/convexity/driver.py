"""Try to prove that a function is convex, and look for evidence that it is not, by each of the three definitions."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxglm.analysis.convexity.chords import Chords, Search, join
from jaxglm.analysis.convexity.hessians import Curvature, curvature_at
from jaxglm.analysis.convexity.results import Convexity, Finding, Witness
from jaxglm.analysis.convexity.witnesses import SAFETY, confirm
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
_SCALES = 4.0 ** -np.arange(10)  # fractions of the radius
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
    violated = int((chords.gaps > SAFETY * chords.floors).sum())
    checked = search.chords

    suspects = (descended.starts + descended.ends) / 2
    places = np.concatenate([[landscape.start, lowest], suspects[: few // 2], points[:few]])
    # Outside f's domain, automatic derivatives can be finite and meaningless.
    curvatures = [
        curvature_at(landscape, place, with_density=index == 0) if np.isfinite(value) else None
        for index, (place, value) in enumerate(zip(places, search.values(places), strict=True))
    ]
    proposals = {
        "chord": (checked, violated, chords),
        "hessian": _hessian_test(search, places, curvatures),
        "tangent": _tangent_test(search, np.concatenate([places, points]), few),
    }
    confirmed = {name: found and confirm(search, found, rng) for name, (*_, found) in proposals.items()}
    findings = {name: Finding(total, failed, bool(confirmed[name])) for name, (total, failed, _) in proposals.items()}
    best = max((each for each in confirmed.values() if each), key=lambda each: each.gap, default=None)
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
    scales = np.where(local, rng.choice(_SCALES, count), 1)[:, None] * search.radius
    anchors = centres[local * rng.integers(len(centres), size=count)]
    offsets = rng.uniform(-1, 1, (count, size)) * (rng.random((count, 1)) < 0.8)  # some pass through the centre
    vectors = rng.uniform(-1, 1, (count, size))
    vectors /= abs(vectors).max(axis=1, keepdims=True)
    # A flaw in one parameter is drowned by the curvature of all the others, unless it alone moves.
    for line, axis in zip(range(0, count, 3), np.resize(rng.permutation(size), count), strict=False):
        vectors[line] = np.arange(size) == axis
    return np.clip(anchors + scales * offsets, search.low, search.high), scales * vectors


def _hessian_test(
    search: Search, places: np.ndarray, curvatures: list[Curvature | None]
) -> tuple[int, int, Chords | None]:
    """How many Hessians were tested, how many failed, and chords along their directions of negative curvature."""
    failed = [(place, c) for place, c in zip(places, curvatures, strict=True) if c and not c.semidefinite]
    checked = sum(each is not None for each in curvatures)
    if not failed:
        return checked, 0, None
    worst = sorted(failed, key=lambda pair: pair[1].eigenvalues[0])[:3]
    points = np.array([place for place, _ in worst for _ in _SCALES[::2]])
    directions = [each.softest * (search.radius > 0) for _, each in worst]
    vectors = np.array([scale * v / search.lengths(v) for v in directions for scale in _SCALES[::2]])
    return checked, len(failed), search.scan(*search.through(points, np.nan_to_num(vectors)))


def _tangent_test(search: Search, points: np.ndarray, count: int) -> tuple[int, int, Chords | None]:
    """Hold the tangent plane at each point against every other point, and scan the lines of the worst pairs."""
    landscape = search.landscape
    points = points[:1024].astype(landscape.dtype).astype(float)
    values, gradients = search.values(points), landscape.gradients(points)
    rises = gradients @ (points - landscape.start).T  # of the plane at row a, up to column b
    excess = values[:, None] + rises - rises.diagonal()[:, None] - values
    sizes = abs(gradients) @ (abs(points) + abs(landscape.start)).T
    floors = landscape.eps * (abs(values[:, None]) + abs(values) + sizes + sizes.diagonal()[:, None])
    violated = excess > SAFETY * floors
    checked = int(np.isfinite(excess).sum() - np.isfinite(excess.diagonal()).sum())
    if not violated.any():
        return checked, 0, None
    # One pair for each plane, or a single kink with a misleading gradient would supply them all.
    excess = np.where(violated, excess, -np.inf)
    touching = np.argsort(-excess.max(axis=1))[: min(count, violated.any(axis=1).sum())]
    return checked, int(violated.sum()), search.scan(points[touching], points[excess[touching].argmax(axis=1)])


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
