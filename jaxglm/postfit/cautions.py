"""What a reader of a model's coefficients must know."""

from typing import TYPE_CHECKING

import numpy as np

from jaxglm.errors import listing
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.inputs.term_lookup import whole_terms

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM


def cautions(model: "GLM") -> list[str]:
    """Which terms are aliased, separated or without a standard error, and why."""
    notes = []
    if aliased := model.aliased:
        partners = []
        if model.null_space is not None and model.aliased_columns is not None:
            partners = _whole_names(model, model.null_space.any(axis=1) & ~model.aliased_columns)
        partners += list(model.absorbed.n_levels if model.absorbed else ())
        cause = f"a combination of {listing(partners, 50)}" if partners else "0 in every row"
        notes.append(
            f"Aliased: {listing(aliased)}. Each is {cause if model.null_space is not None else 'redundant'}, so it is "
            "not estimated, and the other coefficients are those of the model without it. "
            "Remove it, or the terms that it repeats."
        )
    if (separated := model.separated) and model.family.predictors:
        notes.append(
            f"On the boundary: the likelihood is greatest with no finite value for {listing(separated)}. The other "
            "terms are those of that limit. For finite values, merge rare levels or give that predictor fewer terms."
        )
    elif separated:
        firth = " or firth=True" if model.family.name in FIRTH_FAMILIES else ""
        notes.append(
            f"Partial separation: {listing(separated)} can predict some rows perfectly and have no finite estimate. "
            "The other terms are unaffected. For finite values merge rare levels"
            + ("." if model.absorbed else f", or pass l2={firth}.")
        )
    notes += model.absorbed.cautions(model.family.is_binomial) if model.absorbed else []
    if model.covariance_blind is not None or model.covariance_deficit is not None:
        missing = (model.estimated & np.isnan(np.asarray(model.std_errors))).reshape(len(model.terms), -1).any(axis=1)
        if missing.any():
            notes.append(f"No standard error for {listing(model.terms[missing].tolist())}. {why_no_error(model)}")
    return notes


def why_no_error(model: "GLM") -> str:
    """The cause of a NaN from the model's sandwich, and the remedy."""
    if not model.n_clusters:
        return (
            "Each depends on a row of leverage 1, or only on rows that are fitted exactly, whose residuals show no "
            "scatter. Merge rare levels, or use covariance='classical'."
        )
    negative = ", or clustering in several ways makes its variance negative" * (model.covariance_deficit is not None)
    return (
        f"Each depends on what a single cluster determines, where the residuals cancel{negative}. "
        "Use finer clusters for these, or leave out the terms that single one out."
    )


def _whole_names(model: "GLM", chosen: np.ndarray) -> list[str]:
    """The terms that have any of the chosen coefficients."""
    terms = whole_terms(model.encoder, model.intercept)
    constants = np.setdiff1d(np.flatnonzero(chosen), [place for places in terms.values() for place in places])
    return [*model.terms[constants], *(name for name in terms if chosen[terms[name]].any())]
