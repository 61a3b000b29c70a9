"""What each picture of a sweep shows."""

from typing import TYPE_CHECKING

import numpy as np

from jaxglm import plots
from jaxglm.analysis.sweeps.outcomes import DIVERGED, OUTCOMES
from jaxglm.errors import unknown
from jaxglm.plots.axes import Axes

if TYPE_CHECKING:
    from jaxglm.analysis.sweeps.results import Sweep

_KINDS = ["curves", "final", "map"]
_MOST_CURVES = 10


def draw(sweeps: list["Sweep"], best: "Sweep", kind: str, metric: str | None, against: str | None, ax: Axes) -> Axes:
    if kind not in _KINDS:
        if kind not in best.metrics:
            raise unknown("kind of plot", kind, [*_KINDS, *best.metrics])
        kind, metric = "curves", kind
    if metric not in (None, "loss", *best.metrics):
        raise unknown("metric", metric, ["loss", *best.metrics])
    if metric is None and kind != "curves":
        metric = best.select
    metric = None if metric == "loss" else metric
    # Above a true minimum, a logarithmic axis shows the rate. Above the lowest run, it would show a false plunge.
    excess = metric is None and all(each.has_minimum for each in sweeps)
    name = metric or ("loss − minimum" if excess else "loss")

    def shown(s: "Sweep") -> np.ndarray:
        values = s.losses if metric is None else s.metrics[metric]
        return s.by_seed(np.maximum(values - s.minimum, s.rounding) if excess else values)

    values = [shown(each) for each in sweeps]
    if kind == "curves":
        return _curves(sweeps, values, best, name, excess, ax)
    ends = [
        np.where(s.by_seed(s.outcomes) == DIVERGED, np.inf, v[..., -1]) for s, v in zip(sweeps, values, strict=True)
    ]
    if kind == "map":
        return _map(sweeps, ends, best, against, f"final {name}", ax)
    start, every = np.max([v[..., 0].max() for v in values]), np.concatenate([end.ravel() for end in ends])
    for each, end in zip(sweeps, ends, strict=True):
        alone = len(sweeps) == 1
        ax = plots.final_losses(
            each.tried,
            end,
            each.by_seed(each.outcomes),
            start=start,
            others=every,
            thresholds=each.thresholds if alone else None,
            label=None if alone else each.label,
            best=best.best_step_size if each is best else None,
            name=name,
            ax=ax,
        )
    return ax


def _curves(sweeps: list["Sweep"], values: list[np.ndarray], best: "Sweep", name: str, excess: bool, ax: Axes) -> Axes:
    if len(sweeps) > 1:
        lines = [(each, v, each.best_index) for each, v in zip(sweeps, values, strict=True)]
        labels: list[str] | np.ndarray = [f"{each.label}: {each.tried[index]:.3g}" for each, _, index in lines]
    else:
        chosen = _worth_drawing(best)
        lines, labels = [(best, values[0], index) for index in chosen], best.tried[chosen]
    newton = best.newton_losses if excess and len(sweeps) == 1 else None
    is_best = [each is best and each.tried[index] == best.best_step_size for each, _, index in lines]
    return plots.loss_curves(
        best.recorded_steps,
        [v[index] for _, v, index in lines],
        labels,
        [max(each.by_seed(each.outcomes)[index], key=OUTCOMES.index) for each, _, index in lines],
        newton=None if newton is None else np.maximum(newton - best.minimum, best.rounding),
        best=is_best.index(True) if any(is_best) else None,
        name=name,
        ax=ax,
    )


def _worth_drawing(s: "Sweep") -> np.ndarray:
    """Step sizes from the whole range, with the best and the first unstable one."""
    order = np.argsort(s.tried)
    spread = order[np.linspace(0, len(order) - 1, _MOST_CURVES - 2).round().astype(int)]
    edge = np.flatnonzero(s.tried == (s.threshold_bracket or [0])[-1])
    return order if len(order) <= _MOST_CURVES else order[np.isin(order, [*spread, *edge, s.best_index])]


def _map(
    sweeps: list["Sweep"], ends: list[np.ndarray], best: "Sweep", against: str | None, name: str, ax: Axes
) -> Axes:
    keys = [*sorted(best.settings, key=lambda key: key == "optimizer"), "seed"]
    against = against or ("seed" if len(sweeps) == 1 else keys[0])
    if against not in keys:
        raise unknown("key of the grid", against, keys)
    rows: dict[object, dict[float, float]] = {}
    for each, end in zip(sweeps, ends, strict=True):
        if against == "seed":
            parts = dict(zip(each.by_seed(each.seeds)[0].tolist(), end.T, strict=True))
        else:
            parts = {each.settings[against]: end.mean(axis=1)}
        for key, part in parts.items():
            row = rows.setdefault(key, {})
            for size, value in zip(each.tried, part, strict=True):
                row[size] = np.fmin(value, row.get(size, np.inf))
    star = None
    if best.best_run is not None:
        star = best.seeds[best.best_run] if against == "seed" else best.settings[against], best.best_step_size
    return plots.step_size_map(rows, against=against, name=name, best=star, ax=ax)
