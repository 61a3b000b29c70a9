"""From the response as given to the numbers that a family's loss takes."""

import math
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxglm.arrays import Array, namespace, per_row
from jaxglm.design.vectors import over_vectors, summarised, tally
from jaxglm.errors import InputError, listing
from jaxglm.families.base import REAL, Family
from jaxglm.inputs.problem import Problem, spelled
from jaxglm.inputs.vectors import as_floats, extent, require, require_range

# Those for which the log of an exposure is a meaningful offset. None is a user's family.
EXPOSURE_LINKS = ("log", "cloglog", None)
MOST_CLASSES = 10_000


class Labels(NamedTuple):
    classes: Array  # in declared order, else sorted
    codes: Array  # each row's index into them


class Response(NamedTuple):
    y: Array
    weights: Array | None  # times the trials
    offset: Array | None  # plus the log of the exposure
    classes: np.ndarray | None


def labels_of(problem: Problem, most_classes: float = math.inf) -> Labels:
    """The response as classes. One that only rows of weight zero have is left out, and those rows get code 0."""
    values, name = problem.response, problem.response_name
    found, codes = factorise(values, name)
    found, order = np.asarray(found), np.arange(len(found))
    if problem.declared_classes is not None:
        position = {level: index for index, level in enumerate(problem.declared_classes)}
        order = np.argsort([position[level] for level in found.tolist()])
    if "weights" in problem.columns:
        order = order[summarised(_weigh_codes, codes, problem.columns["weights"], length=len(found))[order] > 0]
    classes = found[order]
    if len(classes) == 1:
        raise _one_class(name, classes[0])
    if classes.dtype.kind == "f" and len(classes) > max(20, len(values) // 2):
        raise InputError(
            f"{name} has {len(classes):,} different values in {len(values):,} rows, so it is a measurement and "
            "not a class. Fit it with family='gaussian', or group it into classes first."
        )
    if len(classes) > most_classes:
        raise InputError(
            f"{name} has {len(classes):,} different values, and a model can have at most {most_classes:,} classes. "
            "Check that it is not an identifier, or merge the rare classes."
        )
    if not np.array_equal(order, np.arange(len(found))):
        renumbered = np.zeros(len(found), np.intp)
        renumbered[order] = np.arange(len(order))
        codes = over_vectors(operator.getitem, renumbered, codes)
    return Labels(classes, problem.design.place(codes))


def _weigh_codes(codes: Array, weights: Array, *, length: int) -> Array:
    weights = namespace(codes, weights).broadcast_to(per_row(weights, codes), codes.shape)
    return tally(codes.ravel(), weights.ravel(), length)


def _among(classes: np.ndarray, problem: Problem) -> Labels:
    found, codes = factorise(problem.response, problem.response_name)
    position = {label: index for index, label in enumerate(classes.tolist())}
    positions = np.array([position.get(label, -1) for label in found.tolist()])
    if positions.min() < 0:
        valid = (positions[np.asarray(codes)] >= 0) | (np.asarray(problem.columns.get("weights", 1)) == 0)
        rule = f"one of {listing(classes.tolist())}"
        require(valid, problem.response, problem.response_name, rule, "The model knows no other class.", problem.places)
    return Labels(classes, problem.design.place(over_vectors(operator.getitem, np.maximum(positions, 0), codes)))


def factorise(values: Array, name: str) -> Labels:
    """The sorted distinct values, and each row's index into them. Those of a device's array stay there."""
    if namespace(values) is not np:
        padded, codes = over_vectors(_sorted_out, values)
        return Labels(over_vectors(_leading, padded, count=int(extent(codes)[1]) + 1), codes)
    if values.dtype.kind in "biuf":
        low, high = float(values.min()), float(values.max())
        if high - low < len(values) and max(-low, high) < 2**31:  # counting is many times faster than sorting
            whole = values.astype(np.intp)
            if values.dtype.kind != "f" or (whole == values).all():
                whole -= int(low)
                present = np.bincount(whole.ravel()) > 0
                classes = (np.flatnonzero(present) + int(low)).astype(values.dtype)
                return Labels(classes, whole if present.all() else (np.cumsum(present) - 1)[whole])
    if values.dtype.kind != "O":
        return Labels(*np.unique(values, return_inverse=True))
    from pandas import factorize

    codes, found = factorize(values)
    try:
        order = np.argsort(found)
    except TypeError:
        raise InputError(f"{name} mixes types ({listing(found.tolist())}). Convert it to one type.") from None
    return Labels(found[order], np.argsort(order)[codes])


def _sorted_out(values: Array) -> tuple[Array, Array]:
    return jnp.unique(values, return_inverse=True, size=values.size)


def _leading(values: Array, *, count: int) -> Array:
    return values[:count]


def response_for(problem: Problem, family: Family, classes: np.ndarray | None = None) -> Response:
    """`classes` are a fitted model's; without them, they are found here. The response may be rows × responses."""
    columns, name = problem.columns, problem.response_name
    weights, offset = columns.get("weights"), total_offset(columns)
    if "trials" in columns and not family.is_binomial:
        raise InputError(f"trials= belongs to family='binomial', not {family.name!r}. Did you mean exposure=?")
    if "exposure" in columns and family.has_classes:
        raise InputError(f"exposure= does not apply to the {family.name} family. Leave it out.")
    if "exposure" in columns and family.link not in EXPOSURE_LINKS:
        raise InputError(f"exposure= needs the log link, not {family.link!r}. Use offset= or weights= instead.")
    if family.has_classes:
        if offset is not None and not family.has_layout:
            raise InputError("An offset adds the same to every class, so it cannot affect a multinomial fit.")
        if problem.is_soft:
            return _soft_labels(problem, weights, classes)
        classes, codes = labels_of(problem, MOST_CLASSES) if classes is None else _among(classes, problem)
        return Response(as_floats(codes, name), weights, offset, classes)
    if family.is_binomial:
        y, weights, classes = _binomial(problem, weights, classes)
    else:
        y, support = problem.design.place(as_floats(problem.response, name, problem.places)), family.support
        whose, remedy = f"For family={family.name!r}, {name}", "Correct those rows or choose another family."
        if support is not REAL:
            require_range(y, whose, support.description, remedy, support.contains, problem.places)
    if "exposure" in columns and not extent(columns["exposure"])[0]:
        possible, weights, offset = over_vectors(_where_exposed, y, weights, offset)
        remedy = "Nothing happens without exposure, so correct either."
        require(possible, problem.response, name, "0 where the exposure is", remedy, problem.places)
        if not extent(weights)[1]:
            raise InputError("No row that counts has any exposure, so there is nothing to fit. Check exposure=.")
    return Response(y, weights, offset, classes)


def _soft_labels(problem: Problem, weights: Array | None, known: np.ndarray | None) -> Response:
    """Shares or counts of each class. A row's total multiplies its weight."""
    amounts = problem.design.place(as_floats(problem.response, "Y"))
    classes = np.array(problem.declared_classes or range(amounts.shape[1]))
    valid, least, shares, weights, totals = over_vectors(_shares, amounts, weights)
    remedy = "Give each class its share or count."
    require(valid, least, "Each row of Y", "finite and zero or positive", remedy, problem.places)
    is_named = bool(problem.declared_classes)
    if known is not None and (known.tolist() != classes.tolist() if is_named else len(known) != len(classes)):
        raise InputError(f"Y needs a column for each of the model's classes, in order: {listing(known.tolist())}.")
    if known is None and (empty := classes[np.asarray(totals) == 0].tolist()):
        raise InputError(f"No row has any share of the class {listing(empty)}. Leave its column out of Y.")
    return Response(shares, weights, None, classes if known is None else known)


def _shares(amounts: Array, weights: Array | None) -> tuple[Array, ...]:
    totals, least = amounts.sum(axis=1), amounts.min(axis=1)
    shares, weights = amounts / (totals + (totals == 0))[:, None], totals if weights is None else totals * weights
    least = namespace(totals).where(totals < np.inf, least, totals)
    return (least >= 0) & (least < np.inf), least, shares, weights, (shares * weights[:, None]).sum(axis=0)


def _where_exposed(y: Array, weights: Array | None, offset: Array) -> tuple[Array, Array, Array]:
    """A row that was never exposed can only have a response of 0, so it counts for nothing."""
    exposed, weights = offset > -np.inf, 1.0 if weights is None else weights
    possible = (y == 0) | per_row(exposed | (weights == 0), y)
    return possible, weights * exposed, namespace(offset).where(exposed, offset, 0)


def total_offset(columns: dict[str, Array]) -> Array | None:
    if "exposure" not in columns:
        return columns.get("offset")
    return over_vectors(_with_exposure, columns.get("offset", 0.0), columns["exposure"])


def _with_exposure(offset: Array, exposure: Array) -> Array:
    return offset + namespace(exposure).log(exposure)


def _binomial(problem: Problem, weights: Array | None, known: np.ndarray | None) -> tuple[Array, Array, np.ndarray]:
    values, name = problem.response, problem.response_name
    numeric = values.dtype.kind in "biuf" and problem.declared_classes is None
    if "trials" in problem.columns:
        successes = as_floats(values, name, problem.places)
        valid, y, weights = over_vectors(_proportions, successes, problem.columns["trials"], weights)
        remedy = "For proportions, pass the numbers of trials as weights= instead."
        require(valid, successes, f"With trials=, {name}", "a count from 0 to the trials", remedy, problem.places)
        classes = np.array([0, 1])
    elif numeric and (known is None or known.tolist() == [0, 1]) and (ends := extent(values))[0] >= 0 and ends[1] <= 1:
        y, classes = as_floats(values, name), np.array([0, 1], values.dtype)
    else:
        classes, codes = labels_of(problem) if known is None else _among(known, problem)
        if len(classes) > 2:
            raise InputError(
                f"For family='binomial', {name} must hold two classes or proportions between 0 and 1, but it has "
                f"{len(classes):,} values: {listing(classes.tolist(), 6)}. Use family='multinomial' for more "
                "classes, or trials= for counts of successes."
            )
        return as_floats(codes, name), weights, classes
    low, high = ends if weights is None else extent(y, weights)
    if known is None and (high == 0 or low == 1):
        raise _one_class(name, classes[int(high)])
    return y, weights, classes


def _proportions(successes: Array, trials: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    most = per_row(trials, successes)
    valid = (successes >= 0) & (successes <= most) & (abs(successes - successes.round()) < 1e-6)
    return valid, successes / (most + (most == 0)), trials if weights is None else weights * trials


def _one_class(name: str, label: object) -> InputError:
    return InputError(
        f"{name} has only one class, {spelled(label)}, so there is nothing to tell apart. Include rows of another."
    )
