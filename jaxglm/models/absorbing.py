"""From a fit with absorbed effects to the model that the user gets."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError, warn
from jaxglm.estimation.absorbed import Absorption
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.limits import Limit
from jaxglm.estimation.setup import Setup
from jaxglm.inference.covariance import Covariance, count_clusters, sandwich
from jaxglm.models.assembly import FLAT_MINIMUM, clusterings_of, described, statistics_of
from jaxglm.models.glm import GLM
from jaxglm.objectives.objective import Objective
from jaxglm.postfit.absorbed import Absorbed


@single_threaded_blas()
def absorbed_model(setup: Setup, options: Options) -> GLM:
    if options.covariance in ("HC2", "HC3"):
        raise InputError(f"{options.covariance} needs each row's leverage, which absorbed effects hide. Use 'HC1'.")
    problem, found = setup.problem, Absorption(setup, options.max_steps)
    encoder: Any = problem.encoder
    optimum, factors, p, weights = found.optimum, found.factors, found.p, found.counted
    counted, sizes = setup.reweighted(weights), 1.0 * (weights > 0) @ factors.matrix
    n_levels = {name: int(np.count_nonzero(sizes[part])) for name, part in encoder.absorbed_columns.items()}
    spare = np.array([*n_levels.values()]) - 1
    rank = int(found.kept.sum() - found.lost.shape[1] + spare.sum() + 1)
    statistics = statistics_of(counted, optimum, options, rank)
    clusterings = clusterings_of(setup)
    nested = [any(_is_nested(codes, way, weights > 0) for way in clusterings) for codes in factors.codes]
    kind = None if optimum.caution and optimum.f.family.name == "huber" else options.covariance  # its threshold is 0
    covariance = _covariance(found, kind, statistics.dispersion, rank - spare @ nested, clusterings)

    limit, n_separated = None, int(found.separated.sum())
    if n_separated:
        limit, live = found.limit(), found.weights @ factors.matrix > 0
        encoder = encoder.without_separated(np.append(0, limit.drift), found.tie, live)
    outcomes = problem.columns.get("trials", weights if setup.f.family.is_binomial and (setup.f.y % 1).any() else 1)
    absorbed = Absorbed(
        coef=found.coef,
        null=found.null,
        limit=limit,
        effects=found.effects(sizes),
        n_levels=n_levels,
        n_singletons=setup.null.n_rows - counted.null.n_rows - n_separated,
        n_separated=n_separated,
        rows_per_effect=float(np.sum(outcomes * (weights > 0)) / (spare.sum() + 1)),
    )
    return described(
        setup,
        optimum,
        options,
        covariance,
        encoder=encoder,
        intercept=False,
        finite_coef=absorbed.coef[:p],
        n_rows=counted.null.n_rows,
        aliased_columns=~found.kept,
        null_space=None if found.kept.all() else found.dependencies,
        null_tie=found.tie,
        limit=Limit(limit.direction[:p], limit.tie, limit.signs) if limit and limit.signs.any() else None,
        n_clusters=tuple(count_clusters(codes, weights) for codes in clusterings),
        statistics=statistics._replace(loss=found.whole_loss),  # by which the methods know the fitted rows again
        rank=rank,
        absorbed=absorbed,
    )


def _is_nested(codes: np.ndarray, clusters: np.ndarray, counts: np.ndarray) -> bool:
    """Whether each level lies in one cluster."""
    owners = np.empty(codes.max() + 1, clusters.dtype)
    owners[codes[counts]] = clusters[counts]
    return not ((owners[codes] != clusters) & counts).any()


def _covariance(
    found: Absorption, kind: str | None, dispersion: float | None, charged: int, clusterings: list[np.ndarray]
) -> Covariance:
    """That of the terms with the effects partialled out, with the small-sample factors of R's fixest."""
    f, bread, basis = found.optimum.f, found.bread, found.basis[: found.p]
    if kind is None:
        return Covariance(None)
    if not np.isfinite(bread).all():
        warn(FLAT_MINIMUM)
        return Covariance(None)
    n = np.count_nonzero(found.counted)
    correction = (n if kind == "HC1" else n - 1) / (n - charged) if n > charged else np.nan
    if kind == "classical" or not bread.size:
        return Covariance(basis @ bread * ((dispersion or 0) * (1 if f.family.is_least_squares else correction)) ** 0.5)
    at = replace(f, design=Dense(found.x), offset=f.map(Objective.predictor, w=found.optimum.params))
    parts = sandwich(at, np.zeros(found.p), bread, np.linalg.cond(bread) ** 2, kind, clusterings, f.weights, True)
    return parts.map(lambda part: basis @ part * (1 if kind == "HC0" else correction) ** 0.5)
