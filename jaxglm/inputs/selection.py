"""The rows of a table that have every value that a model needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxglm.inputs.columns import Column, column_of
from jaxglm.inputs.frames import Frame
from jaxglm.inputs.numerals import as_numeric
from jaxglm.inputs.variables import Parts
from jaxglm.inputs.vectors import row_columns


class Selection:
    """Columns that lose the same rows whenever one of them turns out to have missing values."""

    def __init__(self, frame: Frame, names: Iterable[str], options: Mapping[str, Any]) -> None:
        """Each option is a column's name, a number, values for the rows, or None."""
        self.places, self.n_rows = frame.places, frame.n_rows
        self.complete: np.ndarray | None = None
        self.holes: dict[str, int] = {}  # how many values each column lacks
        self.data = {name: column_of(frame.series(name), name, self.places) for name in dict.fromkeys(names)}
        self.options: dict[str, Column] = {}
        self.computed: list[Parts] = []
        for option, given in options.items():
            if isinstance(given, str):
                self.options[option] = column_of(frame.series(given), given, self.places)
            elif given is not None:
                values = np.full(frame.n_rows, given) if np.isscalar(given) else given
                self.options[option] = column_of(frame.beside(values, option), option, self.places)
        self.drop_missing()

    def drop_missing(self) -> None:
        groups = [self.data, self.options, *self.computed]
        holes = {column.name: column.missing for g in groups for column in g.values() if column.missing is not None}
        if not holes:
            return
        self.holes |= {name: np.count_nonzero(missing) for name, missing in holes.items()}
        kept = ~np.logical_or.reduce(list(holes.values()))
        for group in groups:
            group.update({key: column.among(kept) for key, column in group.items()})
        if self.complete is None:
            self.complete = kept
        else:
            self.complete[np.flatnonzero(self.complete)[~kept]] = False
        self.places, self.n_rows = self.places.among(kept), int(np.count_nonzero(kept))

    @property
    def n_dropped(self) -> int:
        return 0 if self.complete is None else len(self.complete) - self.n_rows

    def row_columns(self) -> dict[str, np.ndarray]:
        values = {
            option: np.asarray(column.to_array() if option == "cluster" else as_numeric(column, self.places).values)
            for option, column in self.options.items()
            if option != "y"
        }
        return row_columns(values, self.n_rows, self.places)
