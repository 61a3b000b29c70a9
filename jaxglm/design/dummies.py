"""The dummy columns of several factors, for many rows. SciPy takes all the factors in one sweep, on any thread."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_MOST_KEPT = 2**19  # ones that stay in memory between fits


class Dummies(NamedTuple):
    columns: np.ndarray  # rows × factors, in int32: where each row has a 1
    width: int

    def dot(self, w: np.ndarray) -> np.ndarray:
        return self._matrix(transposed=False) @ w

    def transpose_dot(self, r: np.ndarray) -> np.ndarray:
        return self._matrix(transposed=True) @ r

    def between_factors(self, h: np.ndarray) -> np.ndarray:
        """The Gram matrix without its diagonal, from the dummies of the pairs of levels."""
        n_factors = self.columns.shape[1]
        first, second = (np.eye(n_factors)[:, factors] for factors in np.triu_indices(n_factors, 1))
        places = first * self.width + second  # a product finds every pair's place sooner than indexing does
        half = np.zeros(self.width**2)
        step = max(2**17, self.width**2) // places.shape[1]
        for start in range(0, len(h), step):
            pairs = (self.columns[start : start + step].astype(float) @ places).astype(np.int32)
            half += Dummies(pairs, self.width**2).transpose_dot(h[start : start + step])
        upper = half.reshape(self.width, self.width)
        return upper + upper.T

    def _matrix(self, transposed: bool) -> Any:
        from scipy import sparse

        n, count = self.columns.shape
        ones, starts = _kept_pattern(1 << n.bit_length(), count) if n * count < _MOST_KEPT else _pattern(n, count)
        matrix = sparse.csc_array((self.width, n)) if transposed else sparse.csr_array((n, self.width))
        # SciPy's constructors would copy these slices.
        matrix.data, matrix.indices, matrix.indptr = ones[: n * count], self.columns.ravel(), starts[: n + 1]
        return matrix


def _pattern(n_rows: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(n_rows * count), np.arange(0, n_rows * count + 1, count, dtype=np.int32)


_kept_pattern = lru_cache(maxsize=4)(_pattern)
