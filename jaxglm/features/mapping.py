"""How a feature map gets between the data and a model, and stays there for new rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.entries import copied, dense, design_of, entries
from jaxglm.design.views import View
from jaxglm.errors import InputError
from jaxglm.inputs.problem import Encoder, Problem, Rows, require_finite

# Up to this many features in all (1 GB) are computed once. More are computed again at every pass.
_MOST_HELD = 2**27


class FeatureMap(ABC):
    """φ, from a row of the data to a row of the design."""

    @abstractmethod
    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        """The features' names, from the columns'."""

    @abstractmethod
    def function(self) -> Partial:
        """From (rows, columns) to (rows, features), for NumPy, sparse or JAX rows."""

    def design(self, inner: Design, encoder: "FeatureEncoder") -> Design:
        require_finite(inner, encoder.inner.terms)  # a map can hide an infinity
        return Mapped(inner, self.function(), len(encoder.terms))


class Features(ABC):
    """A kind of feature map, before it has seen any data."""

    @abstractmethod
    def apply(self, problem: Problem) -> Problem:
        """Learn the map from these data, and apply it. Rows of weight 0 do not count."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mapped(View):
    """φ(X)[:, columns] − shift, computed a block at a time."""

    function: Partial
    n_features: int = field(metadata={"static": True})
    columns: Array = None
    shift: Array = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.n_features if self.columns is None else len(self.columns)

    @property
    def row_width(self) -> int:
        return 4 * self.n_features  # with the steps on the way to them

    def take_columns(self, columns: np.ndarray) -> Design:
        taken = columns if self.columns is None else self.columns[columns]
        return replace(self, columns=taken, shift=None if self.shift is None else self.shift[columns])

    def derive(self, block: Design) -> Design:
        values = self.function(entries(block))
        values = values if self.columns is None else values[:, self.columns]
        return design_of(values if self.shift is None else dense(values) - self.shift)

    def centred(self) -> tuple[Design, np.ndarray]:
        sample = self.take_rows(slice(None, None, 1 + self.shape[0] // 128))
        shift = Dense(np.asarray(copied(sample))).centred()[1]
        return (replace(self, shift=shift) if shift.any() else self), shift


@dataclass(frozen=True, eq=False)
class FeatureEncoder(Encoder):
    """Another encoder, then a feature map."""

    inner: Encoder
    features: FeatureMap

    @cached_property
    def terms(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.features.names(self.inner.terms)

    @property
    def formula(self) -> str | None:  # type: ignore[override]
        return self.inner.formula

    def encode(self, new: Any, columns: Mapping[str, Any], unseen: str = "error") -> Rows:
        rows = self.inner.encode(new, columns, unseen)
        return rows._replace(design=self.features.design(rows.design, self))

    def recode(self, problem: Problem) -> Design:
        return _held(self.features.design(self.inner.recode(problem), self))


def with_features(problem: Problem, features: object) -> Problem:
    """The problem on φ(X), with an encoder that applies the same φ to new rows."""
    if not isinstance(features, Features):
        raise InputError(
            f"features={features!r} is not a feature map. Pass jaxglm.features.polynomial(degree), or "
            "jaxglm.features.kernel(...) with 'linear', 'polynomial', 'rbf' or a function of two rows."
        )
    if problem.design.shape[1] == 0:
        raise InputError("The data have no columns to make features of. Give at least one predictor.")
    require_finite(problem.design, problem.encoder.terms)
    return features.apply(problem)


def mapped(problem: Problem, features: FeatureMap) -> Problem:
    encoder = FeatureEncoder(problem.encoder, features)
    return replace(problem, design=_held(features.design(problem.design, encoder)), encoder=encoder)


def _held(design: Design) -> Design:
    n, p = design.shape
    if n * p > _MOST_HELD or design.is_sharded:
        return design
    return Dense(copied(design), stored_as=np.dtype(np.float32) if design.rounding > 1e-10 else None)
