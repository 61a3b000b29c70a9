"""What the classifiers that are not linear share with each other, and with a `GLM`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.design.vectors import summarised
from jaxglm.errors import listing
from jaxglm.inputs.problem import Encoder, Problem
from jaxglm.text import printable


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classifier(ABC):
    encoder: Encoder
    classes: np.ndarray
    n_rows: int
    n_dropped: int = 0
    response_name: str = "y"

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @abstractmethod
    def _probabilities(self, design: Design) -> Array: ...

    @abstractmethod
    def _title(self) -> str: ...

    @property
    def terms(self) -> np.ndarray:
        return np.array(self.encoder.terms, object)

    def predict_proba(self, new: Any, *, unseen: str = "error") -> np.ndarray:
        """Rows × classes, in the order of `classes`."""
        return self._for_rows(new, unseen, self._probabilities)

    def predict(self, new: Any, *, unseen: str = "error") -> np.ndarray:
        """As for a `GLM`: the later class's probability if there are two, else `predict_proba`."""
        probabilities = self.predict_proba(new, unseen=unseen)
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities

    def classify(self, new: Any, *, unseen: str = "error") -> np.ndarray:
        """The most probable label of each new row. An exact tie goes to the first class."""
        return self._for_rows(new, unseen, lambda rows: self.classes[np.asarray(self._probabilities(rows).argmax(1))])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `jaxglm.load`."""
        from jaxglm.storage.model_files import save

        save(self, path)

    def _for_rows(self, new: Any, unseen: str, function: Callable[[Design], Array]) -> np.ndarray:
        encoded = self.encoder.encode(new, {}, unseen)
        with jax.enable_x64(True):
            return encoded.spread(np.require(function(encoded.design), requirements="W"))

    def __repr__(self) -> str:
        dropped = f" ({self.n_dropped:,} more dropped for missing values)" if self.n_dropped else ""
        lines = [
            self._title(),
            f"classes of {self.response_name}: {listing(self.classes.tolist())}",
            f"{self.n_rows:,} rows{dropped}, {len(self.terms):,} columns",
        ]
        return "\n".join(map(printable, lines))


def description(problem: Problem, classes: np.ndarray) -> dict[str, Any]:
    """The fields that every fitted classifier has."""
    weights = problem.columns.get("weights")
    return {
        "encoder": problem.encoder,
        "classes": classes,
        "n_rows": problem.design.shape[0] if weights is None else int(summarised(_count, weights)),
        "n_dropped": problem.n_dropped,
        "response_name": problem.response_name,
    }


def _count(weights: Array) -> Array:
    return (weights != 0).sum()
