"""Where a row was in the user's data, for messages."""

from typing import NamedTuple

import numpy as np


class Places(NamedTuple):
    """Rows of an array or a frame count from 0. Those of a text file count from 1, as in a spreadsheet."""

    numbers: np.ndarray | None = None  # of each row, unless they are 0, 1, 2, ...
    file: str | None = None

    def of(self, row: int) -> str:
        number = row if self.numbers is None else self.numbers[row]
        return f"row {number}" if self.file is None else f"row {number} of {self.file}"

    def among(self, kept: np.ndarray) -> "Places":
        return Places(np.flatnonzero(kept) if self.numbers is None else self.numbers[kept], self.file)


IN_ORDER = Places()
