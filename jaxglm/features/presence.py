"""Counts as present or absent."""

from dataclasses import dataclass

import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import namespace
from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, design_of, stored_values, with_values
from jaxglm.design.sparse import Sparse
from jaxglm.features.mapping import FeatureEncoder, FeatureMap, Mapped


@dataclass(frozen=True)
class Presence(FeatureMap):
    """1 where an entry is positive, else 0. NaN and infinity stay, so that no pass is needed to look for them."""

    n_columns: int

    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        return terms

    def function(self) -> Partial:
        return Partial(_presence)

    def design(self, inner: Design, encoder: FeatureEncoder) -> Design:
        if isinstance(inner, Sparse):
            return design_of(_presence(inner.matrix))
        return Mapped(inner, self.function(), self.n_columns)


def _presence(X: Matrix) -> Matrix:
    values, xp = stored_values(X), namespace(X)
    finite, present = xp.isfinite(values), (values > 0).astype(values.dtype)
    return with_values(X, present if xp is np and finite.all() else xp.where(finite, present, values))
