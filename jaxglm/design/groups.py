"""Sums of rows within groups, which a clustered covariance needs."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.design.dense import tall_product
from jaxglm.design.vectors import summarised
from jaxglm.design.views import WithIntercept


def gram_of_sums(design: Design, amounts: Array, groups: Array) -> np.ndarray:
    """SᵀS, where row g of S sums x ⊗ amounts over the rows of group g. Groups are numbered from 0.

    S is sparse wherever X is, so it takes no more memory than the rows do, and it never leaves their device.
    """
    count, amounts = int(groups.max()) + 1, amounts.reshape(len(groups), -1)
    if not design.on_host:
        return summarised(_gram_on_device, design.map(_outer_rows, amounts), design.place(groups), count=count)
    _, sums = design.reduce(_sums, amounts, groups, combine=partial(_merged, count))
    if isinstance(sums, np.ndarray):
        return sums.T @ sums
    from jaxglm.design.sparse import sparse_design

    return sparse_design(sums).gram(None)


def _outer_rows(block: Design, amounts: Array) -> Array:
    """x ⊗ amounts for each row, in the order of the flattened coefficients."""
    return (block.to_array()[:, :, None] * amounts[:, None, :]).reshape(len(amounts), -1)


def _gram_on_device(rows: Array, groups: Array, count: int) -> Array:
    sums = jax.ops.segment_sum(rows, groups, count)
    return tall_product(sums, sums)


def _sums(block: Design, amounts: np.ndarray, groups: np.ndarray) -> tuple[Any, Any]:
    """The groups that this block has, and their sums."""
    from scipy import sparse

    has_ones = isinstance(block, WithIntercept)
    inner: Any = block.inner if isinstance(block, WithIntercept) else block
    entries = inner.matrix if hasattr(inner, "matrix") else inner.to_array()
    present, local = np.unique(groups, return_inverse=True)
    members = [sparse.csc_array((column, local, np.arange(len(local) + 1))) for column in amounts.T]
    parts = [part for m in members for part in [m.sum(axis=1)[:, None]] * has_ones + [m @ entries]]
    by_term = np.arange(block.shape[1] * len(members)).reshape(len(members), -1).T.ravel()
    if isinstance(entries, np.ndarray):
        return present, np.hstack(parts)[:, by_term if len(members) > 1 else slice(None)]
    return present, sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")[:, by_term]


def _merged(count: int, a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    from scipy import sparse

    def of_every_group(present: Any, sums: Any) -> Any:
        if sums.shape[0] == count:
            return sums
        n = len(present)
        return sparse.csc_array((np.ones(n), present, np.arange(n + 1)), (count, n)) @ sums

    total = of_every_group(*a)
    if isinstance(total, np.ndarray) and isinstance(b[1], np.ndarray):
        total[b[0]] += b[1]
        return slice(None), total
    return slice(None), total + of_every_group(*b)
