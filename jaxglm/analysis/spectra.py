"""Eigenvalues of a Hessian: all of them where it is small, and the extremes from its products where it is not."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxglm.analysis.definiteness import is_psd
from jaxglm.analysis.landscape import MOST_DENSE, Landscape, gaussian_noise
from jaxglm.linalg import diagonal_scale


class Curvature(NamedTuple):
    eigenvalues: np.ndarray  # ascending; for a large Hessian, Lanczos estimates that lie within the true range
    softest: np.ndarray  # the direction that is most likely to curve down
    semidefinite: bool


def curvature_at(landscape: Landscape, point: np.ndarray, products: int = 200) -> Curvature | None:
    """None where the Hessian is not finite."""
    if landscape.size > MOST_DENSE:
        return _lanczos(landscape, point, products)
    hessian = landscape.derivatives(point)[2]
    scale = diagonal_scale(hessian)
    scaled = hessian / scale / scale[:, None]
    if not np.isfinite(scaled).all():
        return None
    # Without their units, the small eigenvalues are not lost in the rounding of the large ones.
    softest = scipy.linalg.eigh(scaled, subset_by_index=(0, 0))[1][:, 0] / scale
    return _curvature(np.linalg.eigvalsh(hessian), softest, bool(is_psd(hessian, tolerance=_rounding(landscape))))


def largest_eigenvalue(landscape: Landscape, point: np.ndarray) -> float | None:
    """The largest curvature, if there is any."""
    curvature = curvature_at(landscape, point, products=60)
    return None if curvature is None or curvature.eigenvalues[-1] <= 0 else float(curvature.eigenvalues[-1])


def _curvature(eigenvalues: np.ndarray, softest: np.ndarray, semidefinite: bool) -> Curvature:
    """An eigenvalue that only rounding has made negative is reported as 0."""
    return Curvature(np.maximum(eigenvalues, 0) if semidefinite else eigenvalues, softest, semidefinite)


def _rounding(landscape: Landscape) -> float:
    return 16 * landscape.size**0.5 * landscape.eps


def _lanczos(landscape: Landscape, point: np.ndarray, products: int) -> Curvature | None:
    """ARPACK gives nothing when the eigenvalues at an end are too close to tell apart, as they usually are here."""
    times = partial(landscape.hessian_times, point)
    basis = np.empty((min(products, max(20, 2**25 // landscape.size)), landscape.size))
    vector = gaussian_noise(landscape.size)
    diagonal, lengths = [], [np.linalg.norm(vector)]
    for count in range(1, len(basis) + 1):
        basis[count - 1] = vector / lengths[-1]
        vector = times(basis[count - 1])
        diagonal.append(vector @ basis[count - 1])
        before = np.linalg.norm(vector)
        if not np.isfinite(before):
            return None
        for _ in range(2):  # once is not enough to stay orthogonal
            vector = vector - (basis[:count] @ vector) @ basis[:count]
        lengths.append(np.linalg.norm(vector))
        if lengths[-1] <= 16 * landscape.eps * before:
            break
    values, vectors = scipy.linalg.eigh_tridiagonal(np.array(diagonal), np.array(lengths[1:-1]))
    semidefinite = values[0] >= -_rounding(landscape) * abs(values[-1])
    return _curvature(values, vectors[:, 0] @ basis[: len(values)], bool(semidefinite))
