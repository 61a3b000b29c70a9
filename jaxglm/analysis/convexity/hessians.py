"""The Hessian's test of convexity, at one point."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxglm.analysis.definiteness import is_psd
from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.analysis.spectra import Spectrum, extremes_at, spectrum_at
from jaxglm.linalg import diagonal_scale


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
