"""Which rows each fold of a cross-validation fits on and is judged on, and the losses that judge it."""

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from jaxglm.arrays import Array, namespace
from jaxglm.errors import InputError
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.families.builtin import predictor_domain
from jaxglm.inputs.responses import factorise
from jaxglm.objectives.objective import Objective, predictors_at
from jaxglm.options import require_seed


class Fold(NamedTuple):
    training: np.ndarray  # a weight for every row
    held_out: np.ndarray  # the indices of rows that count


def are_labels(folds: Any) -> bool:
    """Whether `folds` gives each row its fold, as values or as a column's name."""
    return not (folds is None or np.isscalar(folds) or _are_splits(folds)) or isinstance(folds, str)


def _are_splits(folds: Any) -> bool:
    pairs = isinstance(folds, list | tuple) and len(folds) > 0 and isinstance(folds[0], list | tuple)
    return pairs or isinstance(folds, Iterator)


def make_folds(setup: Setup, folds: Any, labels: np.ndarray | None, seed: int) -> list[Fold]:
    """`labels` are each row's fold if `are_labels(folds)`, and otherwise its group or None."""
    f = setup.f
    xp = f.design.namespace
    weights = f.design.place(np.ones(len(f.y)) if f.weights is None else f.weights)
    if _are_splits(folds):
        made = [_from_split(setup, weights, split) for split in folds]
    else:
        codes = None if labels is None else factorise(labels, "folds" if are_labels(folds) else "groups").codes
        if codes is None or not are_labels(folds):
            codes = _deal(setup, weights > 0, folds, codes, np.random.default_rng(require_seed(seed)))
        codes = f.design.place(codes)
        present = xp.flatnonzero(xp.bincount(codes, weights)).tolist()
        made = [Fold(weights * (codes != code), xp.flatnonzero((codes == code) & (weights > 0))) for code in present]
    if len(made) < 2:
        raise InputError("Cross-validation needs at least two folds. Give more, or folds=None for the path alone.")
    for number, fold in enumerate(made, 1):
        _require_usable(setup, fold, number)
    return made


def held_out_losses(training: Setup, judge: Objective, points: np.ndarray) -> np.ndarray:
    """The judge's summed loss at each of the points along the first axis.

    A link such as the binomial's log can give a new row an impossible mean. That row's infinite loss would veto the
    best fit, so it is moved just inside: as near to the edge as so many training rows could tell.
    """
    family, count = judge.family, len(points)
    domain = nearest = predictor_domain(family)
    if domain is not None and family.predictor is not None:
        typical, share = float(family.predictor(training.null.mean)), 1 / training.null.n_rows
        nearest = (1 - share) * domain[0] + share * typical, (1 - share) * domain[1] + share * typical
    points = np.resize(points, (judge.design.padded(count, -(-count // 16) * 16), *points.shape[1:]))
    losses = judge.reduce(_losses, points=points, domain=domain, nearest=nearest, width=16 * points[:, 0].size)
    return np.where(np.isnan(losses), np.inf, losses)[:count]


def _losses(f: Objective, *, points: Array, domain: Array, nearest: Array) -> Array:
    eta = predictors_at(f, points)
    if domain is not None:
        eta = namespace(eta).select([eta <= domain[0], eta >= domain[1]], list(nearest), eta)
    return rows.over_points(rows.loss_alone, f.family, eta, f.y, f.weights)[0].sum(axis=0)


def _deal(setup: Setup, counted: np.ndarray, folds: Any, groups: np.ndarray | None, rng: Generator) -> np.ndarray:
    """Each row's fold, at random. Classes are spread evenly, and a group stays together."""
    xp, n = setup.f.design.namespace, len(counted)
    available = int(xp.count_nonzero(counted if groups is None else xp.bincount(groups, 1.0 * counted)))
    if not (isinstance(folds, Integral) and 2 <= int(folds) <= available):
        raise InputError(
            f"folds={folds!r} must be a whole number from 2 to the {available:,} "
            f"{'rows' if groups is None else 'groups'}, each row's fold, or None for no cross-validation."
        )
    y = setup.f.y.argmax(axis=1) if setup.problem.is_soft else setup.f.y
    strata = (0 * counted if setup.classes is None else y.round()).astype(np.intp)
    if groups is None:
        order = xp.flatnonzero(counted)[rng.permutation(available)]
        order = order[xp.argsort(strata[order], stable=True)]
        return xp.bincount(order, np.arange(available) % int(folds), minlength=n).astype(np.intp)
    shape = int(groups.max()) + 1, int(strata.max()) + 1
    tally = np.array(xp.bincount(groups * shape[1] + strata, 1.0 * counted, minlength=math.prod(shape))).reshape(shape)
    tally /= np.maximum(tally.sum(axis=0), 1)
    # The largest group first, to the fold that has least of its classes, and among equals to the smallest.
    order = rng.permutation(len(tally))
    held, homes = np.zeros((int(folds), tally.shape[1])), np.zeros(len(tally), np.intp)
    for group in order[np.argsort(-tally[order].sum(axis=1), kind="stable")]:
        homes[group] = np.argmin(held @ (tally[group] + 1e-9))
        held[homes[group]] += tally[group]
    return xp.asarray(homes)[groups]


def _from_split(setup: Setup, weights: np.ndarray, split: Any) -> Fold:
    if setup.problem.n_dropped:
        raise InputError(
            "Rows with missing values were dropped, which moves the rows that folds= lists. Drop them first."
        )
    try:
        training, held_out = (np.arange(len(weights))[np.asarray(part)] for part in split)
    except (IndexError, TypeError, ValueError):
        raise InputError(
            f"Each of folds= must be a pair (training rows, held-out rows) of indices below {len(weights):,}."
        ) from None
    xp, repeats = setup.f.design.namespace, np.bincount(training, minlength=len(weights))
    return Fold(weights * repeats, xp.asarray(held_out)[xp.flatnonzero(weights[held_out])])


def _require_usable(setup: Setup, fold: Fold, number: int) -> None:
    if not (fold.training.any() and len(fold.held_out)):
        raise InputError(f"Fold {number} has no rows to fit on, or none to be judged on. Give other folds.")
    if (absent := setup.absent_class(fold.training)) is not None:
        raise InputError(
            f"Fold {number} has no rows of class {absent!r} to fit on. Merge rare classes, or give other folds."
        )
