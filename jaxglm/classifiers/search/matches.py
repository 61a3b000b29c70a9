"""What every kind of search returns."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxglm.analysis.votes import TIE
from jaxglm.design.entries import Matrix

# The most numbers in any one working array of a thread.
BUDGET = 2**22
# Rows up to this many times the k-th distance may be tied with it.
REACH = 1 + 4 * TIE


class Matches(NamedTuple):
    """For each query, nearest first, every row up to the k-th distance and perhaps more. The padding is at ∞."""

    distances: np.ndarray
    indices: np.ndarray


class Crowded(Exception):
    """So many rows are tied that fewer queries must be searched at a time."""


class Index(Protocol):
    @property
    def batch(self) -> int:
        """How many queries to search at a time."""

    def nearest(self, queries: Matrix, k: int) -> Matches: ...


def require_room(n_queries: int, width: int) -> None:
    if n_queries > 1 and n_queries * width > BUDGET:
        raise Crowded


def padded(n_queries: int, query: np.ndarray, values: np.ndarray, fill: float) -> np.ndarray:
    """A row of values for each query, from a list that is in the order of `query`."""
    counts = np.bincount(query, minlength=n_queries)
    require_room(n_queries, int(counts.max()))
    table = np.full((n_queries, counts.max()), fill, values.dtype)
    table[np.arange(table.shape[1]) < counts[:, None]] = values
    return table


def matches_of(n_queries: int, query: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> Matches:
    """From a list of pairs that is in the order of `query`."""
    table = padded(n_queries, query, distances, np.inf)
    order = np.arange(n_queries)[:, None], table.argsort(axis=1)
    return Matches(table[order], padded(n_queries, query, indices, 0)[order])


def kth_smallest(table: np.ndarray, k: int) -> np.ndarray:
    return np.partition(table, k - 1, axis=1)[:, k - 1]


def places(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.nonzero` of a matrix, several times faster."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])
