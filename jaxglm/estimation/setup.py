"""From a checked problem to the objective that is solved, and from its solution back to the user's units."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxglm.arrays import Array, times_weights
from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError
from jaxglm.families.base import CLASSES, Family
from jaxglm.families.builtin import reaches_edge
from jaxglm.inference.likelihood import NullModel
from jaxglm.inputs.problem import Problem
from jaxglm.inputs.responses import response_for
from jaxglm.inputs.vectors import extent
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.solvers.proximal import can_form

# So small a dense design is copied once, with its column of ones, to spare every pass the bookkeeping.
_SMALL_DESIGN = 2**16


@dataclass(frozen=True)
class Setup:
    """`f` is the summed loss on shifted columns. Only the intercept tells its parameters from the user's."""

    problem: Problem
    f: Objective
    shift: np.ndarray  # one for each term
    classes: np.ndarray | None
    labels: Array | None = None  # each row's group, fold or cluster, for resampling

    @property
    def shape(self) -> tuple[int, ...]:
        if self.f.family.support is CLASSES:
            assert self.classes is not None
            return len(self.shift), len(self.classes)
        return (len(self.shift),)

    @property
    def intercepts(self) -> np.ndarray:
        """Which columns are ones."""
        design = self.f.design
        return design.columns == 0 if isinstance(design, Layout) else np.arange(len(self.shift)) < self.f.intercept

    @property
    def is_small(self) -> bool:
        """Whether the Hessian of all parameters is worth forming."""
        return can_form(*self.f.design.shape, math.prod(self.shape[1:]))

    @cached_property
    def null(self) -> NullModel:
        return NullModel.of(self.f, self.shape, self.problem.columns.get("trials"))

    def with_response(self, problem: Problem, classes: Array = None) -> "Setup":
        """For a problem with the same X."""
        y, weights, offset, classes = response_for(problem, self.f.family, classes)
        f = replace(self.f, y=y, weights=weights, offset=offset)
        if not f.intercept and reaches_edge(f.family):
            f = replace(f, weights=f.map(_unless_pinned, probe=np.random.default_rng(0).uniform(1, 2, len(self.shift))))
        return Setup(problem, f, self.shift, classes)

    def reweighted(self, weights: Array) -> "Setup":
        """A fold or a resample, without a copy of X."""
        return replace(self, f=replace(self.f, weights=self.f.design.place(weights)))

    def absent_class(self, weights: np.ndarray) -> Any:
        """A class that has no weight, or None."""
        if self.classes is None:
            return None
        if self.f.family.has_classes:
            totals = self.reweighted(weights).null.class_weights
        else:
            totals = extent(self.f.y, weights) != [1, 0]
        return None if totals.all() else self.classes.tolist()[totals.argmin()]

    def free(self, penalised: bool) -> np.ndarray:
        """The flat parameters to solve for. Multinomial ones are only determined up to the first class's."""
        free = np.ones(self.shape, bool)
        if free.ndim > 1:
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


def prepare(problem: Problem, family: Family, *, with_response: bool = True, classes: Array = None) -> Setup:
    """`classes` are a fitted model's, for rows that it may not have seen."""
    design, shift = with_intercept(problem.design) if problem.intercept else (problem.design, None)
    if design.shape[1] == 0:
        raise InputError("The model has no columns and no intercept, so there is nothing to fit.")
    weights = problem.columns.get("weights")
    f = Objective(design, problem.response, family, weights, intercept=problem.intercept, reduction="sum")
    setup = Setup(problem, f, np.zeros(design.shape[1]) if shift is None else shift, None)
    return setup.with_response(problem, classes) if with_response else setup


def _unless_pinned(f: Objective, *, probe: Array) -> Array:
    """A row of zeros whose response is the mean at η = 0 fits whatever the coefficients, so it counts for nothing."""
    counts = (f.predictor(probe) != 0) | (f.y != float(f.family.link == "log"))
    return times_weights(counts, f.weights)


def with_intercept(design: Design) -> tuple[Design, np.ndarray]:
    """A column of ones beside the shifted columns, and the shift of each."""
    n, p = design.shape
    centred, shift = design.centred()
    shift = np.concatenate([[0.0], shift])
    if not (isinstance(design, Dense) and design.on_host and n * p <= _SMALL_DESIGN):
        return WithIntercept(centred), shift
    values = np.empty((n, p + 1), order="F")
    values[:, 0], values[:, 1:] = 1, centred.block(slice(None)).to_array()
    return Dense(values, stored_as=design.values.dtype), shift
