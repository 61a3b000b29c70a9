"""The two definitions of convexity that use derivatives. Those can mislead, so each only proposes chords."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxglm.analysis.convexity.chords import SAFETY, SCALES, Chords, Search
from jaxglm.analysis.definiteness import is_psd
from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.analysis.spectra import Spectrum, extremes_at, spectrum_at
from jaxglm.linalg import diagonal_scale


class Evidence(NamedTuple):
    checked: int
    violations: int  # apparent ones
    chords: Chords | None  # that might confirm them


class Curvature(NamedTuple):
    eigenvalues: np.ndarray  # ascending; for a large Hessian, estimates that lie within the true range
    softest: np.ndarray  # the direction that is most likely to curve down
    semidefinite: bool
    estimate: Spectrum | None  # of a large Hessian's density


def curvature_at(landscape: Landscape, point: np.ndarray, *, with_density: bool) -> Curvature | None:
    """None where the Hessian is not finite. An eigenvalue that only rounding has made negative is reported as 0."""
    estimate = None
    if landscape.size > MOST_DENSE:
        if with_density and (estimate := spectrum_at(landscape, point, 1, 200)):
            values, softest = estimate.eigenvalues, landscape.flatten(estimate.smallest_vectors)
        elif pairs := extremes_at(landscape, point, 1, 40):
            values, softest = pairs.values, np.asarray(pairs.vectors, np.float64)[0]
        else:
            return None
        semidefinite = bool(values[0] >= -landscape.rounding * abs(values[-1]))
    else:
        hessian = landscape.derivatives(point)[2]
        scale = diagonal_scale(hessian)
        if not np.isfinite(scaled := hessian / scale / scale[:, None]).all():
            return None
        # Without their units, the small eigenvalues are not lost in the rounding of the large ones.
        softest = scipy.linalg.eigh(scaled, subset_by_index=(0, 0))[1][:, 0] / scale
        values = np.linalg.eigvalsh(hessian)
        semidefinite = bool(is_psd(hessian, tolerance=landscape.rounding))
    return Curvature(np.maximum(values, 0) if semidefinite else values, softest, semidefinite, estimate)


def hessian_test(search: Search, places: np.ndarray, curvatures: list[Curvature | None]) -> Evidence:
    """Scan along the directions of negative curvature, where that is worst."""
    tested = [(place, each) for place, each in zip(places, curvatures, strict=True) if each]
    failed = [(place, each) for place, each in tested if not each.semidefinite]
    if not failed:
        return Evidence(len(tested), 0, None)
    points, vectors = [], []
    for place, curvature in sorted(failed, key=lambda pair: pair[1].eigenvalues[0])[:3]:
        direction = curvature.softest * (search.radius > 0)
        points += [place] * len(SCALES[::2])
        vectors += [scale * direction / search.lengths(direction) for scale in SCALES[::2]]
    return Evidence(len(tested), len(failed), search.scan(*search.through(np.array(points), np.nan_to_num(vectors))))


def tangent_test(search: Search, points: np.ndarray, count: int) -> Evidence:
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
        return Evidence(checked, 0, None)
    # One pair for each plane, or a single kink with a misleading gradient would supply them all.
    excess = np.where(violated, excess, -np.inf)
    touching = np.argsort(-excess.max(axis=1))[: min(count, violated.any(axis=1).sum())]
    furthest = excess[touching].argmax(axis=1)
    return Evidence(checked, int(violated.sum()), search.scan(points[touching], points[furthest]))
