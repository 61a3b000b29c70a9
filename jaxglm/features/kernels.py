"""Kernels as features.

With landmarks L and K(L, L) = UΛUᵀ, the map φ(x) = K(x, L) U Λ^(−1/2) has φ(x)·φ(l) = K(x, l). So ‖w‖ is the
kernel's norm of the fitted function, and with every training row as a landmark the penalised fit is exactly the
kernel machine. With fewer it is Nyström's approximation.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.linalg
from jax.tree_util import Partial

from jaxglm.analysis.pairs import PairFunction, frozen, tabulate
from jaxglm.arrays import Array, matmul, namespace
from jaxglm.design.base import Design
from jaxglm.design.entries import (
    Matrix,
    SparseRows,
    dense,
    design_of,
    entries,
    in_form_of,
    is_sparse,
    kept,
    picked,
    restored,
    row_hashes,
    squared_norms,
)
from jaxglm.design.vectors import summarised
from jaxglm.errors import InputError, unknown
from jaxglm.features.categories import with_baselines
from jaxglm.features.mapping import FeatureEncoder, FeatureMap, Features, mapped
from jaxglm.inputs.problem import Problem
from jaxglm.options import refuse_mistyped, require_count, require_seed, require_size

_OPTIONS = {"linear": (), "polynomial": ("gamma", "degree", "constant"), "rbf": ("gamma",)}
_MOST_EXACT = 2000  # distinct rows
_DEFAULT_LANDMARKS = 1000
_MOST_LANDMARKS = 20_000  # their matrix takes 3 GB, and its decomposition three times that
_UNCOUNTED = np.uint64(2**64 - 1)  # the hash of a row without weight
_ROUNDING = 1e-8  # asymmetry or a negative eigenvalue beyond this share of the largest is the kernel's fault


@dataclass(frozen=True)
class Kernel(Features):
    function: str | PairFunction
    gamma: float | None
    degree: int
    constant: float
    landmarks: int | None
    seed: int

    def apply(self, problem: Problem) -> Problem:
        problem = with_baselines(problem)
        if self.function == "linear" and self.landmarks is None:
            return problem  # the columns themselves are exact features, for any number of rows
        design = problem.design
        function = frozen(self.function, design.shape[1], "kernel") if callable(self.function) else self.function
        landmarks = picked(design, self._chosen(design, problem.columns.get("weights")))
        settled = replace(self, function=function, gamma=self.gamma or self._natural_gamma(landmarks))
        whitening = _whitening(settled.tabulator()(landmarks, landmarks))
        return mapped(problem, KernelMap(settled, kept(design_of(landmarks)), whitening))

    def _chosen(self, design: Design, weights: Array) -> np.ndarray:
        """The distinct rows with the smallest hashes: a random sample that ignores the order of the rows."""
        hashes = design.map(_hashes, weights, seed=self.seed)
        most = min(self.landmarks or _MOST_EXACT + 1, design.shape[0])
        values, rows = summarised(_first_distinct, hashes, count=most)
        distinct = rows[values != _UNCOUNTED]
        chosen = distinct if self.landmarks or len(distinct) <= _MOST_EXACT else distinct[:_DEFAULT_LANDMARKS]
        if len(chosen) > _MOST_LANDMARKS:
            raise InputError(
                f"The kernel matrix of {len(chosen):,} landmarks would take {8e-9 * len(chosen) ** 2:.0f} GB. "
                f"Use landmarks={_MOST_LANDMARKS} at most."
            )
        return chosen

    def _natural_gamma(self, landmarks: Matrix) -> float:
        """1/p on standardised columns, and the same kernel in any other common unit."""
        if self.function != "rbf":
            size = squared_norms(landmarks).mean()
        else:
            size = _squared_distances(landmarks, landmarks[:_MOST_EXACT]).mean() / 2
        return float(1 / size) if size > 0 else 1.0

    def tabulator(self) -> Partial:
        """The kernel's value for each pair of rows of two matrices."""
        if callable(self.function):
            return Partial(tabulate, self.function)
        if self.function == "rbf":
            return Partial(_rbf, gamma=self.gamma)
        if self.function == "linear":
            return Partial(_polynomial, gamma=1.0, constant=0.0, degree=1)
        return Partial(_polynomial, gamma=self.gamma, constant=self.constant, degree=self.degree)


@dataclass(frozen=True, eq=False)
class KernelMap(FeatureMap):
    kernel: Kernel
    landmarks: np.ndarray | SparseRows
    whitening: np.ndarray  # landmarks × features

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"kernel[{index}]" for index in range(self.whitening.shape[1]))

    def function(self) -> Partial:
        return Partial(_features, self.kernel.tabulator(), restored(self.landmarks), self.whitening)

    def design(self, inner: Design, encoder: FeatureEncoder) -> Design:
        if inner.namespace is np or not isinstance(self.landmarks, SparseRows):  # JAX has no SciPy matrices
            return super().design(inner, encoder)
        return replace(self, landmarks=dense(restored(self.landmarks))).design(inner, encoder)


def _features(similarities: Partial, landmarks: Matrix, whitening: Array, X: Matrix) -> Array:
    return matmul(similarities(in_form_of(landmarks, X), landmarks), whitening)


def _hashes(block: Design, weights: Array, *, seed: int) -> Array:
    hashes = row_hashes(entries(block), seed)
    return hashes if weights is None else block.namespace.where(weights > 0, hashes, _UNCOUNTED)


def _first_distinct(hashes: Array, count: int) -> list[Array]:
    padding = {} if namespace(hashes) is np else {"size": count, "fill_value": _UNCOUNTED}
    return [array[:count] for array in namespace(hashes).unique(hashes, return_index=True, **padding)]


def _rbf(A: Matrix, B: Matrix, gamma: float) -> Array:
    table = _squared_distances(A, B)
    table *= -gamma
    return namespace(table).exp(table)


def _polynomial(A: Matrix, B: Matrix, gamma: float, constant: float, degree: int) -> Array:
    return (gamma * dense(A @ B.T) + constant) ** degree


def _squared_distances(A: Matrix, B: Matrix) -> Array:
    xp = namespace(A, B)
    if not is_sparse(B):  # the expansion cancels far from the origin
        centre = xp.median(B[:64], axis=0)
        A, B = A - centre, B - centre
    table = dense(-2 * A @ B.T)
    table += squared_norms(A)[:, None]
    table += squared_norms(B)
    return xp.maximum(table, 0)


def _whitening(gram: np.ndarray) -> np.ndarray:
    """UΛ^(−1/2), leading directions first, without those that are only rounding."""
    largest = abs(gram).max()
    if not 0 < largest < np.inf:
        raise InputError(f"The kernel's largest value on these data is {largest}. Standardise the columns first.")
    if abs(gram - gram.T).max() > _ROUNDING * largest:
        raise InputError("The kernel is not symmetric. Make kernel(a, b) equal kernel(b, a).")
    values, vectors = scipy.linalg.eigh(gram, driver="evd", check_finite=False)
    if values[0] < -_ROUNDING * values[-1]:
        raise InputError(
            f"The kernel is not positive semidefinite: its matrix has the eigenvalue {values[0]:.3g}. "
            "A kernel is a similarity; for a Euclidean distance d, try exp(−d)."
        )
    real = np.flatnonzero(values > values[-1] * len(gram) ** 0.5 * np.finfo(np.float64).eps)[::-1]
    return vectors[:, real] / np.sqrt(values[real])


def kernel(
    function: str | PairFunction = "rbf",
    *,
    gamma: float | None = None,
    degree: int | None = None,
    constant: float | None = None,
    landmarks: int | None = None,
    seed: int = 0,
    **mistyped: Any,
) -> Features:
    """Features whose inner products are a kernel's values. Use them with `l2`, which penalises the kernel's norm.

    `function` is "linear", a·b; "polynomial", (γ a·b + constant)^degree, by default with constant 1 and degree 3;
    "rbf", exp(−γ‖a − b‖²); or a JAX function of two rows, each of shape (p,). The default γ is 1/p on
    standardised columns and follows their scale. Up to 2,000 distinct rows the fit is exact; above that it uses
    1,000 of them as landmarks, drawn with `seed`. `landmarks` sets that number.

    >>> import jaxglm
    >>> corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> model = jaxglm.fit(corners, [0, 1, 1, 0], family="binomial", features=kernel("rbf"), l2=1e-3)
    >>> model.classify(corners).tolist()
    [0, 1, 1, 0]
    """
    refuse_mistyped(mistyped, kernel)
    if not callable(function) and function not in tuple(_OPTIONS):
        raise unknown("kernel", function, _OPTIONS)
    for name, value in {"gamma": gamma, "degree": degree, "constant": constant}.items():
        if value is not None and (callable(function) or name not in _OPTIONS[function]):
            raise InputError(f"{name}= does not apply to this kernel. Remove it, or choose the 'polynomial' kernel.")
    return Kernel(
        function,
        None if gamma is None else require_size("gamma", gamma),
        3 if degree is None else require_count("degree", degree),
        1.0 if constant is None else require_size("constant", constant, zero=True),
        None if landmarks is None else require_count("landmarks", landmarks),
        require_seed(seed),
    )
