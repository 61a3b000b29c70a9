"""The Hessian's test of convexity, at one point."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxglm.analysis.definiteness import is_psd
from jaxglm.analysis.landscape import MOST_DENSE, Landscape
from jaxglm.analysis.spectra import extremes_at
from jaxglm.linalg import diagonal_scale


class Curvature(NamedTuple):
    eigenvalues: np.ndarray  # ascending; for a large Hessian, estimates of the two extremes
    softest: np.ndarray  # the direction that is most likely to curve down
    semidefinite: bool


def curvature_at(landscape: Landscape, point: np.ndarray) -> Curvature | None:
    """None where the Hessian is not finite. An eigenvalue that only rounding has made negative is reported as 0."""
    if landscape.size > MOST_DENSE:
        if not (pairs := extremes_at(landscape, point, 1, 40)):
            return None
        values, softest = pairs.values, np.asarray(pairs.vectors, np.float64)[0]
        semidefinite = bool(values[0] >= -landscape.rounding * abs(values[-1]))
    else:
        hessian = landscape.derivatives(point)[2]
        scale = diagonal_scale(hessian)
        if not np.isfinite(scaled := hessian / scale / scale[:, None]).all():
            return None
        # Without their units, the small eigenvalues are not lost in the rounding of the large ones.
        values, softest = (
            np.linalg.eigvalsh(hessian),
            scipy.linalg.eigh(scaled, subset_by_index=(0, 0))[1][:, 0] / scale,
        )
        semidefinite = bool(is_psd(hessian, tolerance=landscape.rounding))
    return Curvature(np.maximum(values, 0) if semidefinite else values, softest, semidefinite)
