"""What a sweep returns."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.analysis.sweeps import pictures
from jaxglm.analysis.sweeps.outcomes import CONVERGED, DIVERGED, OSCILLATING, OUTCOMES, SLOW, STUCK
from jaxglm.arrays import PyTree
from jaxglm.errors import InputError
from jaxglm.plots.axes import Axes

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("step_size", "seed", "outcome", "loss", "steps_to_converge")


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A run for each step size, in the order given, and within it for each seed. The arrays have the runs first."""

    step_sizes: np.ndarray
    seeds: np.ndarray
    settings: dict[str, Any]  # the optimizer's name and the grid's values, in a part of `Sweeps`
    params: PyTree  # after the last step
    losses: np.ndarray  # (runs, records), from the start to the last step
    metrics: dict[str, np.ndarray]  # each like the losses
    recorded_steps: np.ndarray  # (records,): every step of a small problem, and fewer of a large one
    outcomes: np.ndarray  # "converged", "slow", "stuck", "oscillating" or "diverged"
    steps_to_converge: np.ndarray  # infinite unless converged
    swings: np.ndarray  # the range of the loss over the second half of the steps
    select: str | None  # the metric that chooses the best run, or None for the loss
    noisy: bool  # whether the steps saw minibatches or the loss's own noise
    minimum: float  # the best value known, from the runs or from Newton's method
    has_minimum: bool | None  # False if the loss falls for ever, and None if that is not known
    rounding: float  # differences in the loss below this mean nothing
    newton_losses: np.ndarray | None = None  # from the same start
    global_threshold: float | None = None  # 2/L, where the family bounds the curvature by L
    local_threshold: float | None = None  # 2/λmax at the minimum

    @property
    def stable(self) -> np.ndarray:
        return np.isin(self.outcomes, [CONVERGED, SLOW])

    def by_seed(self, values: np.ndarray) -> np.ndarray:
        """An array over the runs, as step sizes × seeds × the rest."""
        return values.reshape(-1, len(np.unique(self.seeds)), *values.shape[1:])

    @property
    def tried(self) -> np.ndarray:
        """The step sizes, once each."""
        return self.by_seed(self.step_sizes)[:, 0]

    def finals(self, metric: str | None = None) -> np.ndarray:
        """Each run's last loss or metric, and infinity for one that diverged."""
        values = (self.losses if metric is None else self.metrics[metric])[:, -1]
        return np.where((self.outcomes == DIVERGED) | np.isnan(values), np.inf, values)

    @cached_property
    def _ranks(self) -> list[tuple[float, ...]]:
        """For each step size. Unless a metric decides, the first to converge is the best, and else the lowest."""
        arrival = self.by_seed(self.steps_to_converge).mean(axis=1)
        score, loss = (self.by_seed(self.finals(name)).mean(axis=1) for name in (self.select, None))
        keys = (score, arrival, loss) if self.select else (arrival, loss)
        return list(zip(*keys, strict=True))

    @property
    def best_index(self) -> int:
        """Among those `tried`."""
        return self._ranks.index(min(self._ranks))

    @cached_property
    def best_run(self) -> int | None:
        """Of the best step size, the seed that ends lowest. None if every step size diverged for some seed."""
        scores = self.by_seed(self.finals(self.select))[self.best_index]
        return None if np.isposinf(scores).any() else self.best_index * len(scores) + int(scores.argmin())

    @property
    def best_step_size(self) -> float | None:
        return None if self.best_run is None else float(self.step_sizes[self.best_run])

    @property
    def best_params(self) -> PyTree:
        return None if self.best_run is None else jax.tree.map(lambda leaf: leaf[self.best_run], self.params)

    @property
    def threshold_bracket(self) -> tuple[float, float] | None:
        """The last step size that is stable for every seed, and the unstable one after it.

        Noise makes every run oscillate in the end, so there only divergence counts.
        """
        lost = np.isin(self.outcomes, [DIVERGED] if self.noisy else [DIVERGED, OSCILLATING])
        sizes, unstable = self.tried, self.by_seed(lost).any(axis=1)
        stable = ~unstable & self.by_seed(self.outcomes != STUCK).any(axis=1)
        first = sizes[self.best_index] if self.has_minimum else sizes[stable].min(initial=np.inf)
        high = sizes[unstable & (sizes >= first)].min(initial=np.inf)
        low = sizes[stable & (sizes < high)].max(initial=0)
        if not 0 < low < high < np.inf:
            return None
        # Kinks make a run tremble at any step size. Away from a smooth minimum, that shows no edge.
        edge = lost & (self.step_sizes == high)
        only_trembles = (self.swings[edge] < 1e-3 * (self.losses[edge, 0] - self.minimum)).all()
        return None if only_trembles and not self.has_minimum else (float(low), float(high))

    @property
    def observed_threshold(self) -> float | None:
        """The geometric middle of `threshold_bracket`; None if the step sizes do not cross the edge of stability."""
        bracket = self.threshold_bracket
        return None if bracket is None else (bracket[0] * bracket[1]) ** 0.5

    @property
    def thresholds(self) -> dict[str, float]:
        known = {"observed": self.observed_threshold, "2/L": self.global_threshold, "2/λmax": self.local_threshold}
        return {name: value for name, value in known.items() if value is not None}

    @property
    def label(self) -> str:
        shown = {name: f"{value:g}" if isinstance(value, float) else value for name, value in self.settings.items()}
        return ", ".join(f"{value}" if name == "optimizer" else f"{name}={value}" for name, value in shown.items())

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run, with its last loss and the last value of each metric."""
        return _frame([self])

    def plot(self, kind: str = "curves", *, metric: str | None = None, ax: Axes | None = None) -> Axes:
        """The "curves" over the steps, the "final" values against the step size, or their "map" against the seed.

        They show the loss, or a `metric`. A metric's name alone gives its curves.
        """
        return pictures.draw([self], self, kind, metric, None, ax)

    def summary(self) -> str:
        if self.best_run is None:
            return "every run diverged" if (self.outcomes == DIVERGED).all() else "no step size ends well for all seeds"
        own = self.by_seed(np.arange(len(self.seeds)))[self.best_index]
        steps = self.steps_to_converge[own].mean()
        parts = [f"converged in {np.ceil(steps):.0f} steps" if steps < np.inf else _verdict(self.outcomes[own])]
        for name in dict.fromkeys([None, self.select]):
            values = self.finals(name)[own]
            spread = f"{values.mean():.4g} ± {values.std(ddof=1):.2g}" if len(own) > 1 else f"{values[0]:.6g}"
            parts.append(f"{name or 'loss'} {spread}")
        return f"best step size {self.best_step_size:.3g} ({', '.join(parts)})"

    def __repr__(self) -> str:
        sizes, outcomes = self.tried, self.by_seed(self.outcomes)
        seeds = f" × {outcomes.shape[1]} seeds" * (outcomes.shape[1] > 1)
        lines = [f"Sweep of {len(sizes)} step sizes{seeds} × {self.recorded_steps[-1]} steps: {self.summary()}"]
        for verdict, group in groupby(np.argsort(sizes), key=lambda index: _verdict(outcomes[index])):
            first, *others = sizes[list(group)]
            lines.append(f"  {verdict:12} {first:.3g}" + (f" to {others[-1]:.3g}" if others else ""))
        if self.has_minimum is False:
            lines.append("  no minimum exists: the loss keeps falling as the parameters grow, as on separable classes")
        limits = self.thresholds
        if "observed" in limits:
            state = "no divergence" if self.noisy else "stable"
            lines.append(f"  {state} up to {limits.pop('observed'):.3g} (observed)")
        if limits:
            theory = ", ".join(f"{name} = {value:.3g}" for name, value in limits.items())
            lines.append(f"  in theory, for plain gradient descent on all the rows: {theory}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class Sweeps(Mapping[Hashable, Sweep]):
    """A `Sweep` for each optimizer's name and values of the grid. Its arrays hold their runs one after another."""

    by_key: dict[Hashable, Sweep]

    def __getitem__(self, key: Hashable) -> Sweep:
        return self.by_key[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.by_key)

    def __len__(self) -> int:
        return len(self.by_key)

    def _joined(self, name: str) -> PyTree:
        try:
            return joined([getattr(each, name) for each in self.values()])
        except ValueError as error:
            raise InputError("The grid changes the parameters' shapes. Read them from each of its sweeps.") from error

    step_sizes = property(lambda self: self._joined("step_sizes"))
    seeds = property(lambda self: self._joined("seeds"))
    params = property(lambda self: self._joined("params"))
    losses = property(lambda self: self._joined("losses"))
    metrics = property(lambda self: self._joined("metrics"))
    outcomes = property(lambda self: self._joined("outcomes"))
    steps_to_converge = property(lambda self: self._joined("steps_to_converge"))
    recorded_steps = property(lambda self: self.best.recorded_steps)
    best_step_size = property(lambda self: self.best.best_step_size)
    best_params = property(lambda self: self.best.best_params)

    @cached_property
    def best(self) -> Sweep:
        """The sweep that holds the best step size. Its `settings` say which that is."""
        # A quick arrival counts only among sweeps that arrive at the same minimum.
        alike = len({each.minimum for each in self.values()}) == 1
        return min(self.values(), key=lambda each: min(each._ranks)[0 if alike or each.select else 1 :])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run, with its settings, its last loss and the last value of each metric."""
        return _frame(list(self.values()))

    def plot(
        self, kind: str = "final", *, metric: str | None = None, against: str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Each sweep's "final" values against the step size, its best step size's "curves", or a "map".

        They show the loss, or a `metric`. The map is of step size `against` a key of the grid, by default the first,
        with the best of the other keys' values in each cell.
        """
        return pictures.draw(list(self.values()), self.best, kind, metric, against, ax)

    def __repr__(self) -> str:
        chosen = self.best if len(self) > 1 and self.best.best_run is not None else None
        return "\n".join(f"{each.label}: {each.summary()}" + "  ← best" * (each is chosen) for each in self.values())


def joined(parts: list[PyTree]) -> PyTree:
    """Their runs, one after another."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _verdict(outcomes: np.ndarray) -> str:
    """Over the seeds."""
    return "/".join(outcome for outcome in OUTCOMES if outcome in outcomes)


def _frame(sweeps: list[Sweep]) -> "pd.DataFrame":
    import pandas as pd

    def columns(s: Sweep) -> dict[str, Any]:
        settings = {name: [value] * len(s.seeds) for name, value in s.settings.items()}
        ends = {"outcome": s.outcomes, "loss": s.losses[:, -1]} | {name: m[:, -1] for name, m in s.metrics.items()}
        return (
            {"step_size": s.step_sizes, "seed": s.seeds} | settings | ends | {"steps_to_converge": s.steps_to_converge}
        )

    return pd.concat([pd.DataFrame(columns(each)) for each in sweeps], ignore_index=True)
