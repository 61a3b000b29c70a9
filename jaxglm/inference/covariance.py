"""Sandwich covariances. Each is kept as a factor F with covariance = F Fᵀ, which loses half as many digits."""

from typing import Any

import numpy as np

from jaxglm.arrays import Array, even_slices
from jaxglm.design.base import Design
from jaxglm.errors import InputError
from jaxglm.families import rows
from jaxglm.linalg import square_root
from jaxglm.objectives.objective import Objective, chain_curvature, predictor

KINDS = ("auto", "classical", "HC0", "HC1", "HC2", "HC3", "cluster")
_ENTRIES_AT_ONCE = 2**20


def sandwich_factor(
    f: Objective,
    w: np.ndarray,
    bread: np.ndarray,
    kind: str,
    n_rows: int,
    rank: int,
    clusters: np.ndarray | None,
) -> np.ndarray:
    """The factor of B·M·B, where B = bread·breadᵀ is the inverse information and M the scores' own covariance.

    `clusters` numbers each row's cluster from 0.
    """
    if f.family.is_multinomial and kind in ("HC2", "HC3"):
        raise InputError(f"{kind} is not defined for the multinomial family. Use 'HC0' or 'HC1'.")
    spare = n_rows - rank if n_rows > rank else np.nan  # without spare rows, residuals show no scatter
    if clusters is not None:
        scores = _cluster_scores(f, w, clusters) @ bread
        count = np.count_nonzero(np.bincount(clusters, f.weights))
        if count < 2:
            raise InputError("cluster= has a single cluster, which gives no standard errors. Use a finer one.")
        root = scores.T if len(scores) < scores.shape[1] else square_root(scores.T @ scores)
        return bread @ root * np.sqrt(count / (count - 1) * (n_rows - 1) / spare)

    def meat(block: Design, y: Array, weights: Array, offset: Array) -> np.ndarray:
        slope, curvature = scores_and_information(f, w, block, y, weights, offset)
        if slope.ndim == 2:
            return np.asarray(chain_curvature(block, slope[:, :, None] * slope[:, None, :]))
        if kind in ("HC2", "HC3"):
            room = 1 - curvature * squared_norms(block, bread)
            # A row with a term of its own is fitted exactly, and its residual says nothing.
            slope = np.where(room > 1e-10, slope / room ** (0.5 if kind == "HC2" else 1), 0)
        return np.asarray(block.gram(slope**2))

    factor = bread @ square_root(bread.T @ f.design.reduce(meat, f.y, f.weights, f.offset) @ bread)
    return factor * np.sqrt((n_rows if kind == "HC1" else spare) / spare)


def scores_and_information(
    f: Objective, w: np.ndarray, block: Design, y: Array, weights: Array, offset: Array
) -> tuple[np.ndarray, np.ndarray]:
    """wℓ′ and w·E[ℓ″] of each row of a block."""
    outputs = rows.over_rows(rows.information(f.family), f.family, predictor(block, w, offset), y, weights)
    return np.asarray(outputs[1]), np.asarray(outputs[2])


def squared_norms(block: Design, factor: np.ndarray) -> np.ndarray:
    """xᵀF Fᵀx for each row x."""
    products = (np.asarray(block.dot(factor[:, some])) for some in _column_groups(block, factor.shape[1]))
    return sum((np.einsum("ij,ij->i", part, part) for part in products), np.zeros(block.shape[0]))


def _column_groups(block: Design, n_columns: int) -> list[slice]:
    return even_slices(n_columns, max(1, _ENTRIES_AT_ONCE // max(1, block.shape[0])))


def _cluster_scores(f: Objective, w: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Clusters × parameters: the sums of the rows' scores."""
    import scipy.sparse

    count = int(clusters.max()) + 1

    def sums(block: Design, y: Array, weights: Array, offset: Array, ids: np.ndarray) -> tuple[Any, np.ndarray]:
        slope = scores_and_information(f, w, block, y, weights, offset)[0].reshape(len(ids), -1)
        present, local = np.unique(ids, return_inverse=True)
        members = (scipy.sparse.csc_array((column, local, np.arange(len(ids) + 1))) for column in slope.T)
        return present, np.stack([block.combine_rows(m) for m in members], axis=-1).reshape(len(present), -1)

    def merge(a: tuple[Any, np.ndarray], b: tuple[Any, np.ndarray]) -> tuple[Any, np.ndarray]:
        total = a[1]
        if len(total) < count:
            total = np.zeros((count, w.size))
            total[a[0]] = a[1]
        total[b[0]] += b[1]
        return slice(None), total

    return f.design.reduce(sums, f.y, f.weights, f.offset, clusters, combine=merge)[1]
