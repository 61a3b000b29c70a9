"""How strongly each term is penalised."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.design.moments import column_moments
from jaxglm.errors import InputError
from jaxglm.estimation.setup import Setup
from jaxglm.families.lookup import resolve, unset_option
from jaxglm.inputs.problem import Encoder, Problem, require_finite, spelled
from jaxglm.inputs.responses import factorise
from jaxglm.inputs.term_lookup import innermost, term_positions, whole_terms
from jaxglm.inputs.vectors import as_numbers
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty

if TYPE_CHECKING:
    from jaxglm.estimation.estimate import Options

_TILT = 1e-4  # far above rounding, and so small that it seldom changes more than a tie


def checked_factors(given: Any, problem: Problem) -> np.ndarray | None:
    """One for each term but the intercept, from as many numbers or from a mapping of some terms to theirs."""
    design = problem.design
    is_term = design.columns > 0 if isinstance(design, Layout) else np.ones(design.shape[1], bool)
    if given is None:
        return None if is_term.all() else 1.0 * is_term
    terms = np.array(problem.encoder.terms, object)[is_term]
    if isinstance(given, Mapping) or hasattr(given, "reindex"):  # a pandas series is aligned by name
        named = dict(given.items())
        if all(isinstance(name, str) for name in named) or isinstance(given, Mapping):
            given = list(compress(by_column(named, problem.encoder, 1), is_term))
    factors = as_numbers(given, "penalty_factors").astype(np.float64)
    if factors.shape != (len(terms),):
        raise InputError(
            f"penalty_factors has shape {factors.shape}, but the model has {len(terms):,} terms beside any "
            "intercept. Give one number for each, or a dict from some terms' names to their factors."
        )
    valid = (factors >= 0) & (factors < np.inf)
    if not valid.all():
        first = int(np.argmin(valid))
        raise InputError(
            f"penalty_factors must be finite and zero or positive, but is {spelled(factors[first])} for "
            f"{terms[first]!r}. Use 0 to leave a term unpenalised."
        )
    if len(factors) and not factors.any():
        raise InputError("All penalty_factors are zero, so nothing is penalised. Leave the penalty out instead.")
    spread = np.zeros(len(is_term))  # a layout's intercepts are among its terms
    spread[is_term] = factors
    return spread


def by_column(named: Mapping[str, Any], encoder: Encoder, default: Any) -> list[Any]:
    """A name is a whole term's, such as a factor's, or a column's, which then wins."""
    found = [(term_positions(encoder, False, name), value) for name, value in named.items()]
    by_position = {position: value for part, value in sorted(found, key=lambda f: -len(f[0])) for position in part}
    return [by_position.get(position, default) for position in range(len(encoder.terms))]


def checked_groups(given: Any, setup: Setup) -> np.ndarray | None:
    """Each column's group as a number, from "terms" or from a label for each coefficient."""
    if given is None:
        return None
    groups, is_term = np.arange(len(setup.shift)), ~setup.intercepts
    if isinstance(given, str):
        if given != "terms":
            raise InputError(f"penalty_groups={given!r} must be 'terms', or a label for each coefficient.")
        for positions in whole_terms(setup.problem.encoder, setup.f.intercept).values():
            groups[positions] = positions.start
        return groups
    labels = np.asarray(given)
    if labels.shape not in (groups.shape, (is_term.sum(),)):
        raise InputError(
            f"penalty_groups has shape {labels.shape}, but the model has {is_term.sum():,} coefficients beside any "
            "intercept. Give a label for each, or 'terms' to group them by the terms of a formula."
        )
    groups[is_term] = factorise(labels[is_term] if labels.shape == groups.shape else labels, "penalty_groups").codes
    return groups


def column_penalty(setup: Setup, options: "Options", shares: Penalty | None = None) -> Penalty:
    """The penalty that goes with the summed loss, with one entry for each column."""
    shares = shares or shares_of(setup, options.penalty_factors, options.standardize)
    lasso, ridge = options.l1 * setup.null.weight * shares.l1, options.l2 * setup.null.weight * shares.l2
    if options.groups is not None:
        sizes = np.bincount(options.groups, shares.l1 > 0)[options.groups] * math.prod(setup.shape[1:])
        return Penalty(0 * lasso, ridge, group_l1=lasso * np.sqrt(sizes), groups=options.groups)
    lower, upper = (None, None) if options.bounds is None else options.bounds
    return Penalty(lasso, ridge, lower=lower, upper=upper)


def shares_of(setup: Setup, factors: np.ndarray | None, standardize: bool) -> Penalty:
    """What multiplies `l1` and `l2` for each column, the intercept included."""
    n_terms = setup.problem.design.shape[1]
    factors = np.ones(n_terms) if factors is None else factors
    scales = _standard_deviations(setup) if standardize else 1.0
    intercept = np.zeros(int(setup.f.intercept))
    return Penalty(np.append(intercept, factors * scales), np.append(intercept, factors * scales**2))


def tie_breaking_tilt(setup: Setup, penalty: Penalty, start: np.ndarray) -> np.ndarray | None:
    """Factors just above 1 for the flat strengths, which choose among a lasso's equally good solutions.

    There are several where levels add up to another term, or classes can share a constant. Interactions then give way
    first, and next the commoner levels. The rest go by a number that their rows' data give, and not by name.
    """
    encoder, n_classes = setup.problem.encoder, math.prod(setup.shape[1:])
    may_tie = n_classes % 2 == 0 or bool(getattr(innermost(encoder), "variables", ()))
    if not (may_tie and penalty.l1.any()) or penalty.l2.any():
        return None
    degrees, variables = np.zeros(len(setup.shift)), encoder.term_variables
    for name, positions in whole_terms(encoder, setup.f.intercept).items():
        degrees[positions] = len(variables[name])
    sizes = column_moments(setup.f.design, setup.f.weights)[1]
    f, w = without_unset_option(setup.f), start.reshape(setup.shape)
    signatures = f.hessian_times(w, f.derivatives(w, None).gradient[None])[0]
    # In float32, so that rounding does not part equals.
    keys = np.array([signatures, np.repeat(sizes, n_classes), np.repeat(degrees, n_classes)], np.float32)
    ranks = np.lexsort(keys).argsort()
    return 1 + _TILT * np.sqrt(ranks / len(ranks))  # sums of roots do not tie


def without_unset_option(f: Objective) -> Objective:
    """If θ or Huber's threshold is still to be estimated, the family's limit as that grows."""
    if not unset_option(f.family):
        return f
    return replace(f, family=resolve("gaussian" if f.family.name == "huber" else "poisson"))


def _standard_deviations(setup: Setup) -> np.ndarray:
    """Weighted, with the sum of the weights as divisor. A constant column counts by its size instead."""
    problem = setup.problem
    design, shift = problem.design.centred()
    means, squares = (total / setup.null.weight for total in column_moments(design, setup.f.weights))
    if not np.isfinite(squares).all():
        require_finite(problem.design, problem.encoder.terms)
    variances = squares - means**2
    sizes = np.where(variances > 1e-12 * squares, np.sqrt(abs(variances)), abs(means + shift))
    return np.where(sizes > 0, sizes, 1)
