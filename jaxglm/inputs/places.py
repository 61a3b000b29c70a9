"""Where a row was in the user's data, for messages."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Places(NamedTuple):
    """Rows of an array, a frame or a Parquet file count from 0. Those of a text file count as in a spreadsheet."""

    of: Callable[[int], str] = "row {}".format
    is_typed: bool = True  # whether the user, and not a reader of text, chose the columns' types

    def among(self, kept: np.ndarray) -> "Places":
        return self._replace(of=lambda row: self.of(int(np.flatnonzero(kept)[row])))

    def after(self, start: int) -> "Places":
        return self._replace(of=lambda row: self.of(start + row))


IN_ORDER = Places()
