"""What the classifiers that are not linear share with each other, and with a `GLM`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.entries import on_host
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
    def _probabilities(self, design: Design) -> np.ndarray: ...

    @abstractmethod
    def _title(self) -> str: ...

    @property
    def terms(self) -> np.ndarray:
        return np.array(self.encoder.terms, object)

    def predict_proba(self, new: Any) -> np.ndarray:
        """Rows × classes, in the order of `classes`."""
        return self._for_rows(new, self._probabilities)

    def predict(self, new: Any) -> np.ndarray:
        """As for a `GLM`: the later class's probability if there are two, else `predict_proba`."""
        probabilities = self.predict_proba(new)
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities

    def classify(self, new: Any) -> np.ndarray:
        """The most probable label of each new row. An exact tie goes to the first class."""
        return self._for_rows(new, lambda design: self.classes[self._probabilities(design).argmax(axis=1)])

    def save(self, path: Any) -> None:
        """Write the model as JSON, for `jaxglm.load`."""
        from jaxglm.storage.model_files import save

        save(self, path)

    def _for_rows(self, new: Any, function: Callable[[Design], np.ndarray]) -> np.ndarray:
        encoded = self.encoder.encode(new, {})
        return encoded.spread(function(on_host(encoded.design)))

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
        "n_rows": problem.design.shape[0] if weights is None else int(np.count_nonzero(weights)),
        "n_dropped": problem.n_dropped,
        "response_name": problem.response_name,
    }
