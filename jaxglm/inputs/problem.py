"""What every kind of input becomes, and how a model remembers to read new rows the same way."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.arrays import Array
from jaxglm.design.base import Design, as_array
from jaxglm.errors import InputError
from jaxglm.inputs.places import IN_ORDER, Places

if TYPE_CHECKING:
    from jaxglm.inputs.formulas.variables import Variable
    from jaxglm.inputs.tables.levels import Levels

INTERCEPT = "Intercept"


class Rows(NamedTuple):
    """New data, encoded. `complete` marks the given rows that these are; None means all of them."""

    design: Design
    columns: dict[str, np.ndarray]  # offset and exposure, where given
    complete: np.ndarray | None = None

    def spread(self, values: np.ndarray, missing: Any = np.nan) -> np.ndarray:
        """One value for each given row, from one for each complete row."""
        if self.complete is None or self.complete.all():
            return values
        dtype = values.dtype if values.dtype.kind == "f" else object
        spread = np.full((len(self.complete), *values.shape[1:]), missing, dtype)
        spread[self.complete] = values
        return spread


class CodedFactor(NamedTuple):
    """Columns of a design that stand for one categorical variable alone."""

    variable: "Variable"
    levels: "Levels"
    reduced: bool  # whether they leave a level out
    columns: slice


class Encoder(ABC):
    """Turns new data into a design with the columns of the fitted one."""

    terms: tuple[str, ...]  # the columns' names, without the intercept
    formula: str | None = None

    @abstractmethod
    def encode(self, new: Any, columns: Mapping[str, Any], unseen: str = "error") -> Rows:
        """`columns` holds row options, each as values or, for a table, as the name of one of its columns."""

    @property
    def term_columns(self) -> dict[str, slice]:
        """Which of `terms` each whole term of the model has. A factor has one for each level."""
        return {term: slice(column, column + 1) for column, term in enumerate(self.terms)}

    @property
    def term_variables(self) -> dict[str, set["Variable"]]:
        """The variables of a formula that each whole term multiplies. Without a formula there are none."""
        return {name: set() for name in self.term_columns}

    @property
    def factors(self) -> list[CodedFactor]:
        return []

    @property
    def width(self) -> int:
        """The columns of a design: the terms, then any absorbed levels."""
        return len(self.terms)

    def recode(self, problem: "Problem") -> Design:
        """The fitted design, from the training data after a second `intake`."""
        return problem.design


@dataclass(frozen=True)
class Problem:
    design: Design  # without a column of ones
    encoder: Encoder
    response: Array  # numbers or labels, as given; with X on a device, numbers are there too
    columns: dict[str, Array]  # those of weights, offset, exposure, trials and cluster that were given
    intercept: bool = True  # False if the caller or the formula said so
    response_name: str = "y"
    declared_classes: tuple[Any, ...] | None = None  # the order of a categorical response
    sources: dict[str, Any] = field(default_factory=dict)  # the row options that were given by column name
    complete: np.ndarray | None = None  # which of a table's rows these are; None if no row had a missing value
    places: Places = IN_ORDER  # where each row was before any were dropped
    is_ordered: bool = False  # whether the declared classes run from low to high
    is_soft: bool = False  # whether the response is rows × classes

    @property
    def n_dropped(self) -> int:
        return 0 if self.complete is None else len(self.complete) - len(self.response)

    @property
    def terms(self) -> tuple[str, ...]:
        return (INTERCEPT, *self.encoder.terms) if self.intercept else self.encoder.terms


def require_finite(design: Design, terms: tuple[str, ...]) -> None:
    """Name the first NaN or infinity in X. This scans all of X, so call it once a result shows there is one."""
    if design.reduce(_count_non_finite):
        bad_rows = np.flatnonzero(np.asarray(design.map(_is_non_finite)))
        row = np.asarray(design.take_rows(bad_rows[:1]).map(as_array)).reshape(-1, design.shape[1])[0]
        column = int(np.argmin(np.isfinite(row)))
        raise InputError(
            f"X has {spelled(row[column])} at row {bad_rows[0]}, column {column} ({terms[column]}); "
            f"{len(bad_rows):,} of its rows are not finite. Drop those rows or fill the values in."
        )


def _is_non_finite(block: Design) -> Array:
    is_finite = block.namespace.isfinite(block.dot(np.full(block.shape[1], 1e-200)))
    return ~(is_finite if is_finite.ndim == 1 else is_finite.all(axis=1))


def _count_non_finite(block: Design) -> Array:
    return _is_non_finite(block).sum()


def spelled(value: Any) -> str:
    return "NaN" if value != value else repr(value.item() if isinstance(value, np.generic) else value)
