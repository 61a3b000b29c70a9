"""From a checked problem to the objective that is solved, and from its solution back to the user's units."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError
from jaxglm.estimation.optimum import NonFiniteStart
from jaxglm.families.base import Family, traced_family
from jaxglm.families.builtin import reaches_edge
from jaxglm.forks import claim_runtime
from jaxglm.inference.likelihood import NullModel
from jaxglm.inputs.intake import intake
from jaxglm.inputs.problem import Problem, require_finite
from jaxglm.inputs.responses import response_for
from jaxglm.objectives.objective import Objective, predictor

# So small a dense design is copied once, with its column of ones, to spare every pass the bookkeeping.
_SMALL_DESIGN = 2**16


@dataclass(frozen=True)
class Setup:
    """`f` is the summed loss on shifted columns. Only the intercept tells its parameters from the user's."""

    problem: Problem
    f: Objective
    shift: np.ndarray  # one for each term
    classes: np.ndarray | None
    labels: np.ndarray | None = None  # each row's group, fold or cluster, for resampling

    @property
    def shape(self) -> tuple[int, ...]:
        if self.f.family.is_multinomial:
            assert self.classes is not None
            return len(self.shift), len(self.classes)
        return (len(self.shift),)

    @cached_property
    def null(self) -> NullModel:
        return NullModel(self.f, self.shape, self.problem.columns.get("trials"))

    def reweighted(self, weights: np.ndarray) -> "Setup":
        """A fold or a resample, without a copy of X."""
        return replace(self, f=replace(self.f, weights=weights))

    def absent_class(self, weights: np.ndarray) -> Any:
        """A class that has no weight, or None."""
        if self.classes is None:
            return None
        y = self.f.y
        if self.f.family.is_multinomial:
            totals = np.bincount(y.astype(np.intp), weights, len(self.classes))
        else:
            totals = np.array([weights @ (1 - y), weights @ y])
        return None if totals.all() else self.classes.tolist()[totals.argmin()]

    def free(self, penalised: bool) -> np.ndarray:
        """The flat parameters to solve for. Multinomial ones are only determined up to the first class's."""
        free = np.ones(self.shape, bool)
        if self.f.family.is_multinomial:
            free[: int(self.f.intercept) if penalised else None, 0] = False
        return free.ravel()

    def to_user(self, params: np.ndarray) -> np.ndarray:
        """Flat parameters, or columns of them, for the columns as they were given."""
        return self._move_intercept(params, -self.shift)

    def from_user(self, params: np.ndarray) -> np.ndarray:
        return self._move_intercept(params, self.shift)

    def _move_intercept(self, params: np.ndarray, by: np.ndarray) -> np.ndarray:
        if not by.any():
            return params
        moved = params.reshape(len(by), -1).copy()
        moved[0] += by @ moved
        return moved.reshape(params.shape)


@contextmanager
def set_up(
    X: Any,
    y: Any,
    family: Family,
    intercept: bool,
    columns: Mapping[str, Any],
    *,
    features: Any = None,
    labels: tuple[str, Any] = ("", None),
    with_response: bool = True,
    every_level: Any = False,
) -> Iterator[Setup]:
    """Read the data and compute in float64. `labels` is an option's name and its value for each row.

    Without the response, y is only a stand-in, and the caller puts each real one into the objective.
    """
    claim_runtime()
    name, values = labels
    try:  # the intake reads a cluster column as labels, and drops rows from it in step with the rest
        problem = intake(
            X,
            y,
            intercept=intercept,
            every_level=every_level,
            **(columns if values is None else {**columns, "cluster": values}),
        )
    except InputError as error:
        if values is None or not str(error).startswith("cluster"):
            raise
        raise InputError(str(error).replace("cluster", name, 1)) from None
    if values is not None:
        kept = {option: column for option, column in problem.columns.items() if option != "cluster"}
        values, problem = problem.columns["cluster"], replace(problem, columns=kept)
        if values.ndim > 1:
            raise InputError(f"{name}= takes one label for each row here, not {values.shape[1]}. Give one column.")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        if features is not None:
            from jaxglm.features import with_features

            problem = with_features(problem, features)
        setup = prepare(problem, traced_family(family), with_response)
        try:
            yield setup if values is None else replace(setup, labels=values)
        except NonFiniteStart:
            require_finite(problem.design, problem.encoder.terms)
            raise


def prepare(problem: Problem, family: Family, with_response: bool = True) -> Setup:
    stand_in = problem.response, problem.columns.get("weights"), None, None
    y, weights, offset, classes = response_for(problem, family) if with_response else stand_in
    design, shift = with_intercept(problem.design) if problem.intercept else (problem.design, None)
    if design.shape[1] == 0:
        raise InputError("The model has no columns and no intercept, so there is nothing to fit.")
    if with_response and not problem.intercept and reaches_edge(family):
        weights = _without_pinned_rows(design, y, weights, offset, family)
    f = Objective(design, y, family, weights, offset, intercept=problem.intercept, reduction="sum")
    return Setup(problem, f, np.zeros(design.shape[1]) if shift is None else shift, classes)


def _without_pinned_rows(design: Design, y: Array, weights: Array, offset: Array, family: Family) -> Array:
    """A row of zeros whose response is the mean at η = 0 fits whatever the coefficients, so it counts for nothing."""
    probe = np.random.default_rng(0).uniform(1, 2, design.shape[1])
    return design.map(partial(_unless_pinned, probe=probe, edge=float(family.link == "log")), y, weights, offset)


def _unless_pinned(block: Design, y: Array, weights: Array, offset: Array, probe: Array, edge: float) -> Array:
    return ((predictor(block, probe, offset) != 0) | (y != edge)) * (1.0 if weights is None else weights)


def with_intercept(design: Design) -> tuple[Design, np.ndarray]:
    """A column of ones beside the shifted columns, and the shift of each."""
    n, p = design.shape
    centred, shift = design.centred()
    shift = np.concatenate([[0.0], shift])
    if not (isinstance(design, Dense) and design.on_host and n * p <= _SMALL_DESIGN):
        return WithIntercept(centred), shift
    values = np.ones((n, p + 1), order="F")
    values[:, 1:] = centred.block(slice(None)).to_array()
    return Dense(values, stored_as=design.values.dtype), shift
