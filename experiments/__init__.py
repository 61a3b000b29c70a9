"""Short, seeded studies on jaxglm's public API. `python -m experiments` runs them all.

Each other module here is one experiment. Its `run()` returns a figure and a dictionary of the numbers behind it.
"""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

Result = tuple[Figure, dict[str, Any]]


def panels(columns: int = 1, rows: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, with every panel the same size in all experiments."""
    return plt.subplots(rows, columns, figsize=(4.6 * columns, 3.7 * rows), layout="constrained", **options)
