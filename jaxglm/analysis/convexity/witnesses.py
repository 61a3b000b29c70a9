"""From candidate chords to a witness: three points whose values refute convexity beyond any doubt from rounding."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.convexity.chords import SAFETY, Chords, Search

_CANDIDATES = 4  # by each of two rankings
_PROBES = 4  # directions in which the noise is measured
_SIGNS = (8, 61)  # evaluations with other rounding errors, and the signs of those errors in each


class Refutation(NamedTuple):
    points: np.ndarray  # (3, parameters): the start, the exact middle and the end
    gap: float
    noise: float


def confirm(search: Search, chords: Chords, rng: np.random.Generator) -> Refutation | None:
    """The first of the most promising chords whose gap is far beyond f's noise."""
    chords = chords.take(chords.are_violated)
    rankings = np.argsort([-chords.gaps, -chords.gaps / (chords.floors + np.finfo(float).tiny)], axis=1)
    for index in dict.fromkeys(rankings[:, :_CANDIDATES].T.ravel()):
        points = _representable(chords.starts[index], chords.ends[index], search)
        values = search.values(points)
        gap = values[1] - values[0] / 2 - values[2] / 2
        if gap > 0 and gap > SAFETY * (noise := max(_noise(search, point, rng) for point in points)):
            shaken = [search.landscape.shaken_values(points, signs) for signs in rng.choice([-1.0, 1.0], _SIGNS)]
            noise = float(np.max(abs(shaken - values), initial=noise))  # NaN if rounding decides that f is finite
            if gap > SAFETY * noise:
                return Refutation(points, float(gap), noise)
    return None


def _representable(start: np.ndarray, end: np.ndarray, search: Search) -> np.ndarray:
    """Move the ends inwards, by a rounding error, so that they and their middle are exact in f's precision."""
    number = jnp.finfo(search.landscape.dtype)
    largest = np.maximum(abs(start), abs(end))
    spacing = np.maximum(np.ldexp(float(number.eps), np.frexp(largest)[1]), 2 * float(number.tiny))
    ends = np.stack([start, end]) / spacing
    inwards = np.where(ends < ends[::-1], np.ceil(ends), np.floor(ends)) * spacing
    start, end = np.where(start == end, start.astype(search.landscape.dtype).astype(float), inwards)
    return np.stack([start, (start + end) / 2, end])


def _noise(search: Search, point: np.ndarray, rng: np.random.Generator) -> float:
    """How far f's computed value may be from the truth here.

    Step away by ever more, from one rounding error up, until the values change as the gradient says they should.
    What they miss by before that is noise. This also sees a loss that cancellation has turned into a staircase,
    and tells it from a true staircase such as the zero-one loss, whose gradient promises no change.
    """
    landscape = search.landscape
    scales = landscape.eps * 4.0 ** np.arange(np.ceil(-np.log(landscape.eps) / np.log(4)))
    directions = rng.uniform(-1, 1, (_PROBES, landscape.size)) * np.maximum(search.radius, abs(point))
    probes = np.clip(point + scales[:, None, None] * directions, search.low, search.high)
    points = np.concatenate([point[None], probes.reshape(-1, landscape.size)]).astype(landscape.dtype).astype(float)
    values, gradients = search.values(points), landscape.gradients(points)
    # From each probe to the next on its ray, so that a true jump at the point itself is not taken for noise.
    near, far = slice(1, -_PROBES), slice(1 + _PROBES, None)
    seen = (values[far] - values[near]).reshape(-1, _PROBES)
    promised = ((gradients[far] + gradients[near]) / 2 * (points[far] - points[near])).sum(axis=1).reshape(seen.shape)
    valid = np.isfinite(seen + promised)
    missed, promised = (np.linalg.norm(np.where(valid, a, 0), axis=1) for a in (seen - promised, promised))
    agrees = (missed <= 0.1 * promised) & (promised > 0)
    # A gradient that never agrees is wrong, or absent. Then only values that do not move at all are evidence.
    counted = np.arange(len(seen)) <= agrees.argmax() if agrees.any() else (seen == 0).all(axis=1)
    sensitivity = np.nansum(abs(gradients[0] * point))
    least = landscape.eps * (abs(values[0]) + sensitivity) + float(jnp.finfo(landscape.dtype).tiny) / landscape.eps
    return float(max(least, np.minimum(missed, promised)[counted].max(initial=0)))
