"""What a sweep returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jaxglm import plots
from jaxglm.analysis.sweeps.outcomes import CONVERGED, SLOW
from jaxglm.arrays import PyTree
from jaxglm.errors import unknown
from jaxglm.plots.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """One run for each step size, in the order given. All arrays are NumPy's, with the runs on the first axis."""

    step_sizes: np.ndarray
    params: PyTree  # after the last step
    losses: np.ndarray  # (runs, records), from the start to the last step
    recorded_steps: np.ndarray  # (records,): every step of a small problem, and fewer of a large one
    outcomes: np.ndarray  # "converged", "slow", "oscillating" or "diverged"
    steps_to_converge: np.ndarray  # infinite unless converged
    best_step_size: float | None  # None if every run diverged
    minimum: float  # the lowest value that Newton's method finds
    rounding: float  # differences in the loss below this mean nothing
    newton_losses: np.ndarray | None  # from the same start; None above 1,024 parameters
    global_threshold: float | None  # 2/L, where the family bounds the curvature by L
    local_threshold: float | None  # 2/λmax at the minimum, if there is one

    @property
    def stable(self) -> np.ndarray:
        return np.isin(self.outcomes, [CONVERGED, SLOW])

    @property
    def threshold_bracket(self) -> tuple[float, float] | None:
        """The last stable step size from the best one upwards, and the unstable one after it."""
        if self.best_step_size is None:
            return None
        above = self.step_sizes[~self.stable & (self.step_sizes >= self.best_step_size)]
        below = self.step_sizes[self.stable & (self.step_sizes < above.min(initial=np.inf))]
        return (float(below.max()), float(above.min())) if above.size and below.size else None

    @property
    def observed_threshold(self) -> float | None:
        """The geometric middle of `threshold_bracket`; None if the step sizes do not cross the edge of stability."""
        bracket = self.threshold_bracket
        return None if bracket is None else (bracket[0] * bracket[1]) ** 0.5

    def plot(self, kind: str = "curves", *, ax: Axes | None = None) -> Axes:
        """The loss "curves" of all runs, or the "final" loss against the step size with the thresholds marked."""
        if kind == "curves":
            return plots.loss_curves(
                self.recorded_steps,
                self._excess(self.losses),
                self.step_sizes,
                self.outcomes,
                newton=None if self.newton_losses is None else self._excess(self.newton_losses),
                ax=ax,
            )
        if kind != "final":
            raise unknown("kind of plot", kind, ["curves", "final"])
        return self._plot_final(ax, thresholds=self._thresholds())

    def _plot_final(self, ax: Axes | None, **options: Any) -> Axes:
        start, final = float(self._excess(self.losses[0, 0])), self._excess(self.losses[:, -1])
        return plots.final_losses(self.step_sizes, final, self.outcomes, start=start, ax=ax, **options)

    def _excess(self, losses: np.ndarray) -> np.ndarray:
        return np.maximum(losses - self.minimum, self.rounding)

    def _thresholds(self) -> dict[str, float]:
        known = {"observed": self.observed_threshold, "2/L": self.global_threshold, "2/λmax": self.local_threshold}
        return {name: value for name, value in known.items() if value is not None}

    def _best(self) -> str:
        if self.best_step_size is None:
            return "every run diverged"
        run = int(np.argmax(self.step_sizes == self.best_step_size))
        steps = self.steps_to_converge[run]
        ending = f"converged in {np.ceil(steps):.0f} steps" if steps < np.inf else self.outcomes[run]
        return f"best step size {self.best_step_size:.3g} ({ending}, loss {self.losses[run, -1]:.6g})"

    def __repr__(self) -> str:
        lines = [f"Sweep of {len(self.step_sizes)} step sizes × {self.recorded_steps[-1]} steps: {self._best()}"]
        for outcome, group in groupby(np.argsort(self.step_sizes), key=self.outcomes.__getitem__):
            sizes = self.step_sizes[list(group)]
            lines.append(f"  {outcome:12} {sizes[0]:.3g}" + (f" to {sizes[-1]:.3g}" if len(sizes) > 1 else ""))
        limits = self._thresholds()
        if "observed" in limits:
            lines.append(f"  stable up to {limits.pop('observed'):.3g} (observed)")
        if limits:
            theory = ", ".join(f"{name} = {value:.3g}" for name, value in limits.items())
            lines.append(f"  in theory, for plain gradient descent: {theory}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class Sweeps(Mapping[Any, Sweep]):
    """A `Sweep` for each optimizer's name, each value of the grid, or each pair of the two."""

    by_key: dict[Any, Sweep]
    option: str | None  # what the grid varies

    def __getitem__(self, key: Any) -> Sweep:
        return self.by_key[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.by_key)

    def __len__(self) -> int:
        return len(self.by_key)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """The final loss against the step size, with a line for each sweep."""
        for key, each in self.items():
            ax = each._plot_final(ax, label=self._label(key))
        return ax

    def _label(self, key: Any) -> str:
        if self.option is None:
            return str(key)
        return f"{key[0]}, {self.option}={key[1]}" if isinstance(key, tuple) else f"{self.option}={key}"

    def __repr__(self) -> str:
        return "\n".join(f"{self._label(key)}: {each._best()}" for key, each in self.items())
