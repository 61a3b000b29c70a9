"""The rows of a table that have every value that a model needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxglm.design.threads import in_parallel
from jaxglm.errors import InputError
from jaxglm.inputs.formulas.variables import Parts, Variable
from jaxglm.inputs.tables.columns import Column, column_of
from jaxglm.inputs.tables.frames import Frame
from jaxglm.inputs.tables.numerals import as_numeric
from jaxglm.inputs.vectors import row_columns

_MANY_ROWS = 2**16  # enough to repay reading the columns on several threads


class Selection:
    """Columns that lose the same rows whenever one of them turns out to have missing values."""

    def __init__(
        self, frame: Frame, names: Iterable[str], options: Mapping[str, Any], allowed: np.ndarray | None = None
    ) -> None:
        """Each option is a column's name, a number, values for the rows, or None. Only `allowed` rows are kept."""
        self.places, self.n_rows = frame.places, frame.n_rows
        self.complete: np.ndarray | None = None
        self.holes: dict[str, int] = {}  # how many values each column lacks
        names, each = list(dict.fromkeys(names)), in_parallel if frame.n_rows >= _MANY_ROWS else map
        self.data = dict(zip(names, each(frame.column, names), strict=True))
        self.options: dict[str, Column] = {}
        self.computed: list[Parts] = []
        for option, given in options.items():
            if isinstance(given, str):
                self.options[option] = frame.column(given)
            elif given is not None:
                values = np.full(frame.n_rows, given) if np.isscalar(given) else given
                self.options[option] = column_of(frame.beside(values, option), option, self.places)
        self.drop_missing(allowed)

    def drop_missing(self, allowed: np.ndarray | None = None) -> None:
        groups = [self.data, self.options, *self.computed]
        holes = {column.name: column.missing for g in groups for column in g.values() if column.missing is not None}
        masks = [*holes.values(), *([] if allowed is None or allowed.all() else [~allowed])]
        if not masks:
            return
        self.holes |= {name: int(np.count_nonzero(missing)) for name, missing in holes.items()}
        kept = ~np.logical_or.reduce(masks)
        for group in groups:
            group.update({key: column.among(kept) for key, column in group.items()})
        complete = kept
        if self.complete is not None:
            complete = self.complete.copy()
            complete[self.complete] = kept
        self.complete, self.places, self.n_rows = complete, self.places.among(kept), int(np.count_nonzero(kept))

    def compute(self, variables: Iterable[Variable]) -> None:
        """Set `computed`, and drop the rows for which a variable has no value."""
        if self.n_rows:
            self.computed = [variable.compute(self.data, self.places) for variable in variables]
            self.drop_missing()

    def require_some(self) -> None:
        if self.n_rows == 0 and self.holes:
            raise InputError(f"Every row has a missing value ({self.describe_holes()}). Use other columns.")
        if self.n_rows == 0:
            raise InputError("The data have no rows, so there is nothing to fit. Check any filter applied to them.")

    def row_columns(self) -> dict[str, np.ndarray]:
        values = {
            option: column.to_array() if option.startswith("cluster") else as_numeric(column, self.places).values
            for option, column in self.options.items()
            if option != "y"
        }
        return row_columns({option: np.asarray(own) for option, own in values.items()}, self.n_rows, self.places)

    def weights(self) -> np.ndarray | None:
        """How many observations each row stands for, unchecked."""
        given = [self.options[option] for option in ("weights", "trials") if option in self.options]
        return np.prod([as_numeric(column, self.places).values for column in given], 0, float) if given else None

    def describe_holes(self) -> str:
        worst = sorted(self.holes, key=lambda name: (-self.holes[name], name))
        return ", ".join(f"{self.holes[name]:,} in {name!r}" for name in worst[:8]) + ", ..." * (len(worst) > 8)
