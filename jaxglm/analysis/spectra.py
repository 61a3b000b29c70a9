"""Eigenvalues of a Hessian: all of them where it is small, and estimates from its products where it is not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxglm import plots
from jaxglm.analysis import lanczos
from jaxglm.analysis.landscape import MOST_DENSE, Landscape, hessian_at, landscape_of, over_rows, precision
from jaxglm.arrays import Array, PyTree, matmul
from jaxglm.errors import InputError
from jaxglm.objectives.objective import Objective
from jaxglm.options import require_count, require_seed
from jaxglm.plots.axes import Axes
from jaxglm.solvers.functions import Function, prepared, starting_point
from jaxglm.solvers.losses import on_device, traced_number
from jaxglm.tracing import jitted

_QUADRATURE_STEPS = 48
_MOST_TRACED_DENSE = 64


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    exact: bool  # whether the Hessian was formed; if so, every error is 0
    largest: np.ndarray  # descending
    smallest: np.ndarray  # ascending
    largest_vectors: PyTree  # like w, with one more axis in front
    smallest_vectors: PyTree
    largest_errors: np.ndarray  # a true eigenvalue is at most this far from each
    smallest_errors: np.ndarray
    trace: float
    trace_error: float  # its standard error
    negative: float  # how many eigenvalues are below 0 by more than rounding
    negative_error: float
    eigenvalues: np.ndarray  # ascending; with `counts`, the spectral density
    counts: np.ndarray  # how many true eigenvalues each stands for

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Every eigenvalue, or their estimated density."""
        if self.exact:
            return plots.spectrum(self.eigenvalues, ax=ax)
        ax = plots.spectral_density(self.eigenvalues, self.counts, np.append(self.smallest, self.largest), ax=ax)
        ax.set_title(f"{self._negatives()} negative (estimated)")
        return ax

    def _negatives(self) -> str:
        about = "" if self.exact else "about "
        error = f" ± {self.negative_error:,.0f}" if self.negative_error >= 0.5 else ""
        return f"{about}{self.negative:,.0f}{error} of {self.counts.sum():,.0f}"

    def __repr__(self) -> str:
        def listed(values: np.ndarray, errors: np.ndarray) -> str:
            return "  ".join(f"{value:.4g}" for value in values) + f"  (± {errors.max():.1g})" * (not self.exact)

        return "\n".join(
            [
                "Eigenvalues of the Hessian, " + ("exact" if self.exact else "estimated from its products"),
                f"  largest   {listed(self.largest, self.largest_errors)}",
                f"  smallest  {listed(self.smallest, self.smallest_errors)}",
                f"  trace     {self.trace:.4g}" + f" ± {self.trace_error:.1g}" * (not self.exact),
                f"  negative  {self._negatives()}",
            ]
        )


def spectrum(
    f: Callable[..., Array], w: PyTree, *, k: int = 5, data: PyTree = None, products: int | None = None, seed: int = 0
) -> Spectrum:
    """The k largest and k smallest eigenvalues of f's Hessian at w, their vectors, its trace and spectral density.

    f is a scalar function of a pytree, called as f(w, data) if there are `data`, or an `objective`. Up to 1,024
    parameters everything is exact. Beyond, it is estimated from about `products` Hessian-vector products, by default
    4,000, and down to 500 for a costly f. `seed` chooses the random vectors.

    >>> e = spectrum(lambda w: w[0] ** 2 - w[1] ** 2 + 3 * w[2] ** 2, jnp.zeros(3), k=2)
    >>> e.largest.tolist(), e.smallest.tolist(), e.trace
    ([6.0, 2.0], [-2.0, 2.0], 6.0)
    """
    k, seed = require_count("k", k), require_seed(seed)
    with precision(f, w):
        landscape = landscape_of(f, w, data)
        landscape.check_start()
        products = min(max(2**28 // landscape.width, 500), 4000) if products is None else products
        found = spectrum_at(landscape, landscape.start, k, require_count("products", products), seed)
    if found is None:
        raise InputError("The Hessian at w is not finite, as at the kink of a norm. Move w a little.")
    return found


def spectrum_at(landscape: Landscape, point: np.ndarray, k: int, products: int, seed: int = 0) -> Spectrum | None:
    """None where the Hessian is not finite."""
    size, k = landscape.size, min(k, landscape.size)
    exact = size <= max(MOST_DENSE, 16 * k)
    pairs = _all_pairs(landscape, point) if exact else extremes_at(landscape, point, k, products * 3 // 5, seed)
    if pairs is None:
        return None
    # Each row is one probe's view of the whole spectrum.
    if exact:
        values, counts, doubts = pairs.values[None], np.ones((1, size)), np.zeros((1, size))
        pairs = lanczos.Eigenpairs(*(part[np.r_[:k, size - k : size]] for part in pairs))
    else:
        pairs = pairs._replace(errors=pairs.errors + 16 * landscape.eps * abs(pairs.values).max())
        values, counts, doubts = _density(landscape, point, pairs, products * 2 // 5, seed + 1)
    below = values < -landscape.rounding * abs(pairs.values).max()
    # Where a node is within its error of 0, the eigenvalues that it stands for lie on both sides.
    unsure = (counts * (abs(values) < doubts)).sum(axis=1).mean() / 2 if below.any() else 0
    trace, trace_error = _mean_and_error((counts * values).sum(axis=1))
    negative, negative_error = _mean_and_error((counts * below).sum(axis=1))
    order, vectors = np.argsort(values, axis=None), np.asarray(pairs.vectors)
    return Spectrum(
        exact=exact,
        largest=pairs.values[k:][::-1],
        smallest=pairs.values[:k],
        largest_vectors=landscape.unflatten(vectors[k:][::-1]),
        smallest_vectors=landscape.unflatten(vectors[:k]),
        largest_errors=pairs.errors[k:][::-1],
        smallest_errors=pairs.errors[:k],
        trace=trace,
        trace_error=trace_error,
        negative=negative,
        negative_error=float(np.hypot(negative_error, unsure)),
        eigenvalues=values.ravel()[order],
        counts=counts.ravel()[order] / len(counts),
    )


def _all_pairs(landscape: Landscape, point: np.ndarray) -> lanczos.Eigenpairs | None:
    if not np.isfinite(hessian := landscape.derivatives(point)[2]).all():
        return None
    values, vectors = np.linalg.eigh(hessian)
    return lanczos.Eigenpairs(values, vectors.T, np.zeros(len(values)))


def _density(
    landscape: Landscape, point: np.ndarray, ends: lanczos.Eigenpairs, products: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each random probe: eigenvalues, how many true ones each stands for, and how far off each may be."""
    known, count = len(ends.values), min(max(products // _QUADRATURE_STEPS, 4), 32)
    probes = jnp.sign(landscape.noise(count, seed))  # signs give the trace of a diagonal matrix exactly
    times = partial(landscape.hessian_times, point)
    inner, shares, doubts = lanczos.quadrature(times, probes, ends.vectors, _QUADRATURE_STEPS)
    inner = inner.clip(ends.values[known // 2 - 1], ends.values[known // 2])
    values = np.hstack([np.tile(ends.values, (count, 1)), inner])
    counts = np.hstack([np.ones((count, known)), shares * (landscape.size - known)])
    return values, counts, np.pad(doubts, [(0, 0), (known, 0)])


def _mean_and_error(estimates: np.ndarray) -> tuple[float, float]:
    return float(estimates.mean()), float(estimates.std() / max(len(estimates) - 1, 1) ** 0.5)


def extremes_at(
    landscape: Landscape, point: np.ndarray, k: int, products: int, seed: int = 0
) -> lanczos.Eigenpairs | None:
    return lanczos.extremes(partial(landscape.hessian_times, point), landscape.noise(k, seed), products)


def extreme_eigenvalues(landscape: Landscape, point: np.ndarray) -> np.ndarray:
    """The smallest and the largest; NaN at a kink."""
    if landscape.size > MOST_DENSE:
        return pairs.values if (pairs := extremes_at(landscape, point, 1, 60)) else np.full(2, np.nan)
    hessian = landscape.derivatives(point)[2]
    return np.linalg.eigvalsh(hessian)[[0, -1]] if np.isfinite(hessian).all() else np.full(2, np.nan)


def sharpness(f: Callable[..., Array], w: PyTree, *, data: PyTree = None) -> Array:
    """The largest eigenvalue of f's Hessian at w. Gradient descent is stable there with steps below 2/sharpness.

    It is pure: it works under `jit`, `vmap` and `grad`, and as a metric of `sweep`. Up to 64 parameters it is exact,
    and beyond it takes from 32 to 320 Hessian-vector products. With `data`, f is called as f(w, data).

    >>> float(sharpness(lambda w: w[0] ** 2 - 5 * w[1] ** 2, jnp.zeros(2)))
    2.0
    """
    w, data = starting_point(f, w), on_device(data)
    return jitted(_sharpness, prepared(f if isinstance(f, Objective) else traced_number(f, w, data), w, data))(w)


def _sharpness(f: Function, w: PyTree) -> Array:
    point, unravel = ravel_pytree(w)
    dtype = point.dtype
    point = point.astype(jnp.float32) if dtype.itemsize < 4 else point  # LAPACK has no half precision
    times = hessian_at(lambda point: f(unravel(point.astype(dtype))), point)[1]
    if point.size <= _MOST_TRACED_DENSE:
        return jnp.linalg.eigvalsh(over_rows(times, jnp.eye(point.size, dtype=point.dtype), batch=8))[-1]
    # At an eigenvector, the eigenvalue's derivative does not depend on the vector's.
    start = jax.random.normal(jax.random.key(0x9E3779B9), point.shape, point.dtype)
    vector = jax.lax.stop_gradient(lanczos.top_vector(times, start))
    return matmul(vector, times(vector))
