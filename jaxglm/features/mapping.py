"""How a feature map gets between the data and a model, and stays there for new rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.entries import Matrix, dense, design_of, entries, on_host
from jaxglm.errors import InputError
from jaxglm.inputs.problem import Encoder, Problem, Rows, require_finite

_BLOCK_ENTRIES = 2**19
# Up to this many features in all (1 GB) are computed once. More are computed again at every pass.
_MOST_HELD = 2**27


class FeatureMap(ABC):
    """φ, from a row of the data to a row of the design."""

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @abstractmethod
    def names(self, terms: tuple[str, ...]) -> tuple[str, ...]:
        """The features' names, from the columns'."""

    @abstractmethod
    def __call__(self, X: Matrix) -> Matrix:
        """(rows, columns) to (rows, features)."""

    def design(self, inner: Design, terms: tuple[str, ...]) -> Design:
        require_finite(inner, terms)  # a map can hide an infinity
        return Mapped(inner, self)


class Features(ABC):
    """A kind of feature map, before it has seen any data."""

    @abstractmethod
    def apply(self, problem: Problem, counted: np.ndarray) -> Problem:
        """Learn the map from these data, and apply it. `counted` numbers the rows with any weight."""


@dataclass(frozen=True, eq=False)
class Mapped(Design):
    """φ(X)[:, columns] − shift, computed a block at a time."""

    inner: Design
    features: FeatureMap
    columns: np.ndarray | None = None
    shift: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.features.n_features if self.columns is None else len(self.columns)

    @property
    def block_rows(self) -> int:
        return max(64, _BLOCK_ENTRIES // max(self.features.n_features, self.inner.shape[1]))

    @property
    def rounding(self) -> float:
        return self.inner.rounding

    def take_rows(self, rows: slice | np.ndarray) -> Design:
        return replace(self, inner=self.inner.take_rows(rows))

    def take_columns(self, columns: np.ndarray) -> Design:
        taken = columns if self.columns is None else self.columns[columns]
        return replace(self, columns=taken, shift=None if self.shift is None else self.shift[columns])

    def block(self, rows: slice) -> Design:
        values = self.features(entries(self.inner.take_rows(rows)))
        values = values if self.columns is None else values[:, self.columns]
        return design_of(values if self.shift is None else dense(values) - self.shift)

    def centred(self) -> tuple[Design, np.ndarray]:
        shift = self.block(slice(None, None, 1 + self.shape[0] // 128)).centred()[1]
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
        return rows._replace(design=self.features.design(on_host(rows.design), self.inner.terms))

    def recode(self, problem: Problem) -> Design:
        return _held(self.features.design(on_host(self.inner.recode(problem)), self.inner.terms))


def with_features(problem: Problem, features: Any) -> Problem:
    """The problem on φ(X), with an encoder that applies the same φ to new rows."""
    if not isinstance(features, Features):
        raise InputError(
            f"features={features!r} is not a feature map. Pass jaxglm.features.polynomial(degree), or "
            "jaxglm.features.kernel(...) with 'linear', 'polynomial', 'rbf' or a function of two rows."
        )
    design, weights = on_host(problem.design), problem.columns.get("weights")
    if design.shape[1] == 0:
        raise InputError("The data have no columns to make features of. Give at least one predictor.")
    require_finite(design, problem.encoder.terms)
    counted = np.arange(design.shape[0]) if weights is None else np.flatnonzero(weights)
    return features.apply(replace(problem, design=design), counted)


def mapped(problem: Problem, features: FeatureMap) -> Problem:
    design = _held(features.design(problem.design, problem.encoder.terms))
    return replace(problem, design=design, encoder=FeatureEncoder(problem.encoder, features))


def _held(design: Design) -> Design:
    n, p = design.shape
    if n * p > _MOST_HELD:
        return design
    values = np.empty((n, p))
    design.reduce(lambda block, rows: np.copyto(rows, block.to_array()), values)
    return Dense(values, stored_as=np.dtype(np.float32) if design.rounding > 1e-10 else None)
