"""From the response as given to the numbers that a family's loss takes."""

import math
from typing import NamedTuple

import numpy as np

from jaxglm.errors import InputError, listing
from jaxglm.families.base import Family
from jaxglm.inputs.problem import Problem, spelled
from jaxglm.inputs.vectors import numeric_vector, require

# Those for which the log of an exposure is a meaningful offset. None is a user's family.
EXPOSURE_LINKS = ("log", "cloglog", None)
MOST_CLASSES = 10_000


class Labels(NamedTuple):
    classes: np.ndarray  # in declared order, else sorted
    codes: np.ndarray  # each row's index into them


class Response(NamedTuple):
    y: np.ndarray
    weights: np.ndarray | None  # times the trials
    offset: np.ndarray | None  # plus the log of the exposure
    classes: np.ndarray | None


def labels_of(problem: Problem, most_classes: float = math.inf) -> Labels:
    """The response as classes. One that only rows of weight zero have is left out, and those rows get code 0."""
    values, name = problem.response, problem.response_name
    classes, codes = factorise(values, name)
    order = np.arange(len(classes))
    if problem.declared_classes is not None:
        position = {level: index for index, level in enumerate(problem.declared_classes)}
        order = np.argsort([position[level] for level in classes.tolist()])
    if "weights" in problem.columns:
        order = order[np.bincount(codes, problem.columns["weights"])[order] > 0]
    if not np.array_equal(order, np.arange(len(classes))):
        renumbered = np.zeros(len(classes), np.intp)
        renumbered[order] = np.arange(len(order))
        classes, codes = classes[order], renumbered[codes]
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
    return Labels(classes, codes)


def _among(classes: np.ndarray, problem: Problem) -> Labels:
    found, codes = factorise(problem.response, problem.response_name)
    position = {label: index for index, label in enumerate(classes.tolist())}
    codes = np.array([position.get(label, -1) for label in found.tolist()])[codes]
    valid, rule = (codes >= 0) | (problem.columns.get("weights", 1) == 0), f"one of {listing(classes.tolist())}"
    require(valid, problem.response, problem.response_name, rule, "The model knows no other class.", problem.places)
    return Labels(classes, np.maximum(codes, 0))


def factorise(values: np.ndarray, name: str) -> Labels:
    """The sorted distinct values, and each row's index into them."""
    if values.dtype.kind in "biuf":
        low, high = float(values.min()), float(values.max())
        if high - low < len(values) and max(-low, high) < 2**31:  # counting is many times faster than sorting
            whole = values.astype(np.intp)
            if values.dtype.kind != "f" or (whole == values).all():
                whole -= int(low)
                present = np.bincount(whole) > 0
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


def response_for(problem: Problem, family: Family, classes: np.ndarray | None = None) -> Response:
    """`classes` are a fitted model's. Without them, they are found here."""
    columns, name = problem.columns, problem.response_name
    weights, offset = columns.get("weights"), total_offset(columns)
    if "trials" in columns and not family.is_binomial:
        raise InputError(f"trials= belongs to family='binomial', not {family.name!r}. Did you mean exposure=?")
    if "exposure" in columns and family.link not in EXPOSURE_LINKS:
        raise InputError(f"exposure= needs the log link, not {family.link!r}. Use offset= or weights= instead.")
    if family.is_multinomial:
        if offset is not None:
            raise InputError("An offset adds the same to every class, so it cannot affect a multinomial fit.")
        classes, codes = labels_of(problem, MOST_CLASSES) if classes is None else _among(classes, problem)
        return Response(codes.astype(np.float64), weights, None, classes)
    if family.is_binomial:
        y, weights, classes = _binomial(problem, weights, classes)
        return _where_exposed(Response(y, weights, offset, classes), problem)
    y = numeric_vector(problem.response, name, len(problem.response), problem.places)
    remedy = "Correct those rows or choose another family."
    require(
        family.support.contains(y),
        y,
        f"For family={family.name!r}, {name}",
        family.support.description,
        remedy,
        problem.places,
    )
    return _where_exposed(Response(y, weights, offset, None), problem)


def _where_exposed(response: Response, problem: Problem) -> Response:
    """A row that was never exposed can only have a response of 0, so it counts for nothing."""
    if "exposure" not in problem.columns or (exposed := problem.columns["exposure"] > 0).all():
        return response
    weights = 1.0 if response.weights is None else response.weights
    possible, remedy = (
        exposed | (response.y * weights == 0),
        "Nothing happens without exposure, so correct either.",
    )
    require(possible, problem.response, problem.response_name, "0 where the exposure is", remedy, problem.places)
    if not (weights := weights * exposed).any():
        raise InputError("No row that counts has any exposure, so there is nothing to fit. Check exposure=.")
    return response._replace(weights=weights, offset=np.where(exposed, response.offset, 0))


def total_offset(columns: dict[str, np.ndarray]) -> np.ndarray | None:
    if "exposure" not in columns:
        return columns.get("offset")
    with np.errstate(divide="ignore"):  # no exposure gives a mean of 0
        return np.log(columns["exposure"]) + columns.get("offset", 0)


def _binomial(
    problem: Problem, weights: np.ndarray | None, known: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    values, name = problem.response, problem.response_name
    numeric = values.dtype.kind in "biuf" and problem.declared_classes is None
    if "trials" in problem.columns:
        trials, successes = problem.columns["trials"], numeric_vector(values, name, len(values), problem.places)
        valid = (successes >= 0) & (successes <= trials) & (abs(successes - successes.round()) < 1e-6)
        remedy = "For proportions, pass the numbers of trials as weights= instead."
        require(valid, successes, f"With trials=, {name}", "a count from 0 to the trials", remedy, problem.places)
        y, classes = successes / (trials + (trials == 0)), np.array([0, 1])
        weights = trials if weights is None else weights * trials
    elif numeric and (known is None or known.tolist() == [0, 1]) and values.min() >= 0 and values.max() <= 1:
        y, classes = values.astype(np.float64, copy=False), np.array([0, 1], values.dtype)
    else:
        classes, codes = labels_of(problem) if known is None else _among(known, problem)
        if len(classes) > 2:
            raise InputError(
                f"For family='binomial', {name} must hold two classes or proportions between 0 and 1, but it has "
                f"{len(classes):,} values: {listing(classes.tolist(), 6)}. Use family='multinomial' for more "
                "classes, or trials= for counts of successes."
            )
        return codes.astype(np.float64), weights, classes
    counted = y if weights is None else y[weights > 0]
    if known is None and (not counted.any() or counted.min() == 1):
        raise _one_class(name, classes[int(counted.any())])
    return y, weights, classes


def _one_class(name: str, label: object) -> InputError:
    return InputError(
        f"{name} has only one class, {spelled(label)}, so there is nothing to tell apart. Include rows of another."
    )
