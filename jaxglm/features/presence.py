"""Counts as present or absent."""

from dataclasses import dataclass

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, design_of, stored_values, with_values
from jaxglm.design.sparse import Sparse
from jaxglm.features.mapping import FeatureMap, Mapped


@dataclass(frozen=True)
class Presence(FeatureMap):
    """1 where an entry is positive, else 0. NaN and infinity stay, so that no pass is needed to look for them."""

    n_columns: int

    @property
    def n_features(self) -> int:
        return self.n_columns

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        return terms

    def __call__(self, X: Matrix) -> Matrix:
        values = stored_values(X)
        finite, present = np.isfinite(values), (values > 0).astype(np.float64)
        return with_values(X, present if finite.all() else np.where(finite, present, values))

    def design(self, inner: Design, terms: tuple[str, ...]) -> Design:
        return design_of(self(inner.matrix)) if isinstance(inner, Sparse) else Mapped(inner, self)
