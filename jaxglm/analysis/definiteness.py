"""The positive-semidefinite test of one matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, namespace
from jaxglm.errors import InputError
from jaxglm.linalg import diagonal_scale


def is_psd(H: Any, *, tolerance: Any = None) -> Array:
    """Whether vᵀHv ≥ 0 for every v, up to rounding. H is (p, p); only its symmetric part counts.

    Rows and columns are first scaled to a unit diagonal, so the answer does not depend on their units. The
    smallest eigenvalue may then fall below 0 by `tolerance` times the largest, by default 16·√p·eps of H's dtype.
    A matrix with a non-finite entry is not positive semidefinite. Works under `jit` and `vmap`.

    >>> bool(is_psd([[1.0, 1.0], [1.0, 1.0]])), bool(is_psd([[1e12, 0.0], [0.0, -1e-12]]))
    (True, False)
    """
    xp = namespace(H, tolerance)
    H = xp.asarray(H)
    if H.ndim != 2 or H.shape[0] != H.shape[1]:
        raise InputError(f"H has shape {H.shape}, and must be a square matrix. For a stack, use jax.vmap(is_psd).")
    if jnp.issubdtype(H.dtype, jnp.complexfloating):
        raise InputError("H is complex. Test the real matrix [[H.real, -H.imag], [H.imag, H.real]] instead.")
    H = H if jnp.issubdtype(H.dtype, jnp.floating) else H.astype(float)
    if tolerance is None:
        tolerance = 16 * len(H) ** 0.5 * float(jnp.finfo(H.dtype).eps)
    H = H.astype(xp.float32) if H.dtype.itemsize < 4 else H  # LAPACK has no half precision
    with np.errstate(all="ignore"):
        scale = diagonal_scale(H)
        scaled = H / scale / scale[:, None]
        scaled = scaled / 2 + scaled.T / 2
    finite = xp.isfinite(scaled)
    # A zero on the diagonal has no scale, and allows nothing else in its row.
    rows_allowed = ((H.diagonal() != 0) | (scaled == 0)).all()
    eigenvalues = xp.linalg.eigvalsh(xp.where(finite, scaled, 0))
    return finite.all() & rows_allowed & (eigenvalues.min(initial=0) >= -tolerance * eigenvalues.max(initial=0))
