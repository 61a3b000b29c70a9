"""`nearest_neighbors`: classify a row by a vote of the training rows nearest to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxglm.analysis.pairs import PairFunction, frozen
from jaxglm.analysis.votes import vote
from jaxglm.arrays import Array
from jaxglm.classifiers.base import Classifier, description
from jaxglm.classifiers.search.index import Matches, taken
from jaxglm.classifiers.search.searcher import METRICS, Searcher
from jaxglm.design.base import Design
from jaxglm.design.entries import Matrix, SparseRows, entries, kept, restored
from jaxglm.errors import InputError, unknown
from jaxglm.features.categories import with_baselines
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import require_finite
from jaxglm.inputs.responses import labels_of
from jaxglm.options import refuse_mistyped, require_count

_WEIGHTINGS = ("uniform", "distance")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NearestNeighbors(Classifier):
    """Holds a copy of the training rows, with each one's index into `classes`."""

    points: Array | SparseRows
    codes: Array
    k: int
    metric: str | PairFunction
    weighting: str

    def neighbors(self, new: Any, *, k: int | None = None, unseen: str = "error") -> tuple[np.ndarray, np.ndarray]:
        """(distances, indices), each rows × k, nearest first. Of equally distant rows the earlier comes first.

        Indices count the fitted rows. A new row with a missing value has distances NaN and indices −1.
        """
        width = _checked_k(self.k if k is None else k, "k", self.n_rows)

        def first(found: Matches, _: np.ndarray) -> np.ndarray:
            order = np.lexsort((found.indices, found.distances))[:, :width]
            return np.stack([taken(found.distances, order), taken(found.indices, order)], axis=1)

        both = self._for_rows(new, unseen, lambda design: self._searcher.each(self._queries(design), width, first))
        return both[:, 0].copy(), np.nan_to_num(both[:, 1], nan=-1).astype(np.intp)

    def leave_one_out_errors(self, max_k: int | None = None) -> np.ndarray:
        """For k = 1, ..., `max_k`, the share of training rows that the other rows misclassify. One search serves all.

        >>> model = nearest_neighbors([0, 1, 2, 10, 11, 13], list("aaabbb"))
        >>> model.leave_one_out_errors(5).tolist()
        [0.0, 0.0, 0.0, 0.5, 1.0]
        """
        most = _checked_k(min(self.k, self.n_rows - 1) if max_k is None else max_k, "max_k", self.n_rows - 1)
        codes = np.asarray(self.codes)

        def mistakes(found: Matches, rows: np.ndarray) -> np.ndarray:
            others = found._replace(distances=np.where(found.indices == rows[:, None], np.inf, found.distances))
            choices = [self._vote(others, k).argmax(axis=1) for k in range(1, most + 1)]
            return np.column_stack(choices) != codes[rows, None]

        return self._searcher.each(self._searcher.points, most + 1, mistakes, codes).mean(axis=0)

    def with_k(self, k: int) -> "NearestNeighbors":
        """The same model with another k. The two share their rows and their search."""
        model = replace(self, k=_checked_k(k, "k", self.n_rows))
        vars(model)["_searcher"] = self._searcher
        return model

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(restored(self.points), self.codes, self.metric)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_searcher"}
        return state | jax.device_get({"points": self.points, "codes": self.codes})

    def _queries(self, design: Design) -> Matrix:
        require_finite(design, self.encoder.terms)
        return entries(design)

    def _probabilities(self, design: Design) -> np.ndarray:
        return self._searcher.each(self._queries(design), self.k, lambda found, _: self._vote(found, self.k))

    def _vote(self, found: Matches, k: int) -> np.ndarray:
        by_distance = self.weighting == "distance"
        return vote(found.distances, found.labels, k=k, n_classes=len(self.classes), by_distance=by_distance)

    def _title(self) -> str:
        metric = "custom" if callable(self.metric) else self.metric
        return f"{self.k} nearest neighbours, {metric} distance, {self.weighting} weighting"


def nearest_neighbors(
    X: Any,
    y: Any,
    *,
    k: int = 5,
    metric: str | PairFunction = "euclidean",
    weighting: str = "uniform",
    **mistyped: Any,
) -> NearestNeighbors:
    """The exact k-nearest-neighbour classifier, for `(X, y)` or `(formula, data)`.

    P(c | x) is class c's share of the votes of the k rows nearest to x. Rows tied at the k-th distance share what
    is left of the vote, so their order never matters. `metric` is "euclidean", "manhattan", "cosine" or a JAX
    function of two rows, each of shape (p,). `weighting="distance"` divides each vote by its distance.

    >>> model = nearest_neighbors([-1, -2, 1, 2, -3, 3], [0, 0, 1, 1, 0, 1], k=5)
    >>> model.predict_proba([0, 2.5]).tolist()
    [[0.5, 0.5], [0.4, 0.6]]
    >>> [array.tolist() for array in model.neighbors([2.25], k=2)]
    [[[0.25, 0.75]], [[3, 5]]]
    """
    refuse_mistyped(mistyped, nearest_neighbors)
    if not callable(metric) and metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if weighting not in _WEIGHTINGS:
        raise unknown("weighting", weighting, _WEIGHTINGS)
    problem = with_baselines(intake(X, y, every_level=True))
    design = problem.design
    if design.shape[1] == 0:
        raise InputError("The data have no columns, so all rows are equally near. Give at least one predictor.")
    classes, codes = labels_of(problem)
    k = _checked_k(k, "k", len(codes))
    require_finite(design, problem.encoder.terms)
    if callable(metric):
        metric = frozen(metric, design.shape[1], "metric")
    fields = description(problem, classes)
    model = NearestNeighbors(**fields, points=kept(design), codes=codes, k=k, metric=metric, weighting=weighting)
    _ = model._searcher  # built now, so that the first prediction is as quick as the next
    return model


def _checked_k(k: int, name: str, n_rows: int) -> int:
    if require_count(name, k) > n_rows:
        raise InputError(f"{name}={k}, but only {n_rows:,} rows can be neighbours. Use {name}={n_rows} or less.")
    return int(k)
