"""From a problem with absorbed effects to the model that the user gets."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxglm.design.base import gram
from jaxglm.design.dense import Dense
from jaxglm.design.table import Table
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError, warn
from jaxglm.estimation.absorbed.columns import Within, within
from jaxglm.estimation.absorbed.rows import LiveRows
from jaxglm.estimation.absorbed.search import absorbed_optimum
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.limits import Limit
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.inference.covariance import Covariance, count_clusters, sandwich
from jaxglm.inference.separation import can_separate, open_sides
from jaxglm.memory import require_memory
from jaxglm.models.assembly import FLAT_MINIMUM, clusterings_of, described, statistics_of
from jaxglm.models.glm import GLM
from jaxglm.objectives.objective import Objective
from jaxglm.postfit.absorbed import Absorbed
from jaxglm.solvers.crossed import Crossed, CrossedHessian


@single_threaded_blas()
def absorbed_model(setup: Setup, options: Options) -> GLM:
    if options.covariance in ("HC2", "HC3"):
        raise InputError(f"{options.covariance} needs each row's leverage, which absorbed effects hide. Use 'HC1'.")
    f, encoder, table = setup.f, cast(Any, setup.problem.encoder), cast(Table, setup.problem.design)
    factors, n, p = _factors_of(table, encoder), len(f.y), len(encoder.terms)
    weights = np.ones(n) if f.weights is None else f.weights
    target = _working_response(setup, factors.codes[factors.widest], weights)
    live = LiveRows(table, factors, weights, f.map(open_sides)[:, 0] if can_separate(f) else np.zeros(n))
    optimum, columns = absorbed_optimum(f, factors, live, target, options.max_steps)
    coef = columns.to_design(optimum.params)

    # A term that the live rows do not determine is aliased if the separated ones do not either, and else infinite.
    limit, whole, n_separated = None, columns, int(live.separated.sum())
    if n_separated:
        whole = columns if columns.kept.all() else within(table, factors, weights, target)
        limit = live.limit(columns, lost=columns.null[:, whole.kept[~columns.kept]])
        drift = np.append(0, np.asarray(limit.drift))
        encoder = encoder.without_separated(drift, limit.tie, live.weights @ factors.matrix > 0)

    counted, counts = setup.reweighted(optimum.f.weights), np.asarray(optimum.f.weights) > 0
    sizes = 1.0 * counts @ factors.matrix
    n_levels = np.array([np.count_nonzero(sizes[part]) for part in factors.parts])
    n_effects = int((n_levels - 1).sum()) + 1
    rank = int(columns.kept.sum()) + n_effects
    with_singletons, order = replace(optimum.f, weights=live.weights), rows.information(optimum.f.family)
    loss, slope, information = with_singletons.map(Objective.row_terms, w=optimum.params, order=order)
    pearson = np.nansum(slope**2 / information) if f.family.estimates_dispersion else np.nan
    statistics = statistics_of(counted, optimum._replace(loss=loss @ counts, pearson=pearson), options, rank)

    clusterings, covariance = clusterings_of(setup), Covariance(None)
    has_zero_threshold = optimum.caution and f.family.name == "huber"
    if options.covariance and not has_zero_threshold:
        informed = columns if f.family.is_least_squares else _informed(columns, factors, information, live.weights)
        is_nested = [any(_is_nested(codes, way, counts) for way in clusterings) for codes in factors.codes]
        charged, dispersion = rank - (n_levels - 1) @ is_nested, statistics.dispersion or 0.0
        covariance = _covariance(optimum, informed, information, options.covariance, dispersion, charged, clusterings)

    has_shares = f.family.is_binomial and (f.y % 1).any()
    outcomes: Any = setup.problem.columns.get("trials", weights if has_shares else 1)
    absorbed = Absorbed(
        coef=coef,
        # The limit knows the rows that the live levels do not connect.
        null=None if limit and whole.kept.all() else whole.loose + whole.null.sum(axis=1),
        limit=limit,
        effects=_effects(factors, sizes, counts, coef, columns, limit),
        n_levels=dict(zip(encoder.absorbed, n_levels.tolist(), strict=True)),
        n_singletons=setup.null.n_rows - counted.null.n_rows - n_separated,
        n_separated=n_separated,
        rows_per_effect=float(np.sum(outcomes * counts) / n_effects),
    )
    return described(
        setup,
        optimum,
        options,
        covariance,
        encoder=encoder,
        intercept=False,
        finite_coef=coef[:p],
        n_rows=counted.null.n_rows,
        aliased_columns=~whole.kept,
        null_space=None if whole.kept.all() else whole.null[:p],
        null_tie=whole.tie,
        limit=Limit(limit.direction[:p], limit.tie, limit.signs) if limit and limit.signs.any() else None,
        n_clusters=tuple(count_clusters(codes, counted.f.weights) for codes in clusterings),
        statistics=statistics._replace(loss=float(loss.sum())),  # by which the methods know the fitted rows again
        rank=rank,
        absorbed=absorbed,
    )


def _factors_of(table: Table, encoder: Any) -> Crossed:
    (n, width), p = table.shape, len(encoder.terms)
    needed = 8 * p * (4 * n + 4 * width + 6 * p)
    require_memory(needed, f"Absorbing effects from {p:,} columns", "Move the widest factors after the bar.")
    levels = [table.to_rows(factor.columns) for factor in table.coded[-len(encoder.absorbed) :]]
    return Crossed(levels, list(encoder.absorbed_columns.values()))


def _working_response(setup: Setup, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A predictor near each row's response. Regressing it on the design gives the start, and solves least squares."""
    f, eta = setup.f, setup.f.y
    if f.family.predictor is None:
        return np.zeros(len(weights))
    if f.family.link != "identity":
        means = np.bincount(groups, weights * f.y) / np.bincount(groups, weights)
        eta = f.family.predictor((f.y + means[groups]) / 2)
    return np.where(np.isfinite(eta), eta if f.offset is None else eta - f.offset, setup.null.intercept)


def _informed(columns: Within, factors: Crossed, information: np.ndarray, weights: np.ndarray) -> Within:
    """With the effects partialled out of `x` again, by each row's information."""
    if not columns.kept.any():
        return columns
    # A level whose rows are all on the straight part of a robust loss still needs a mean.
    hessian = CrossedHessian(factors, information + 1e-12 * abs(information).sum() / weights.sum() * weights)
    return columns._replace(x=hessian.partial_out(list(columns.x.T), 1e-8)[0].T)


def _is_nested(codes: np.ndarray, clusters: np.ndarray, counts: np.ndarray) -> bool:
    """Whether each level lies in one cluster."""
    owners = np.empty(codes.max() + 1, clusters.dtype)
    owners[codes[counts]] = clusters[counts]
    return not ((owners[codes] != clusters) & counts).any()


def _covariance(
    optimum: Optimum,
    columns: Within,
    information: np.ndarray,
    kind: str,
    dispersion: float,
    charged: int,
    clusterings: list[np.ndarray],
) -> Covariance:
    """That of the terms, with the small-sample factors of R's fixest for `charged` parameters."""
    f, rank = optimum.f, columns.kept.sum()
    design, basis = Dense(columns.x[:, :rank]), columns.basis[: len(columns.kept), :rank]
    values, vectors = np.linalg.eigh(design.reduce(gram, information))
    if (values < 1e-12 * abs(information).sum()).any():
        warn(FLAT_MINIMUM)
        return Covariance(None)
    bread, n = vectors / np.sqrt(values), np.count_nonzero(np.asarray(f.weights))
    correction = (n if kind == "HC1" else n - 1) / (n - charged) if n > charged else np.nan
    if kind == "classical" or rank == 0:
        return Covariance(basis @ bread * (dispersion * (1 if f.family.is_least_squares else correction)) ** 0.5)
    at = replace(f, design=design, offset=f.map(Objective.predictor, w=optimum.params))
    parts = sandwich(at, np.zeros(rank), bread, values[-1] / values[0], kind, clusterings, f.weights, by_fewest=True)
    return parts.map(lambda part: basis @ part * (1 if kind == "HC0" else correction) ** 0.5)


def _effects(
    factors: Crossed, sizes: np.ndarray, counts: np.ndarray, coef: np.ndarray, columns: Within, limit: Limit | None
) -> np.ndarray:
    """Each level's, against the levels of the commonest row. NaN where the rows fix neither it nor its limit."""
    commonness = factors.matrix @ (sizes + np.linspace(0.1, 0, len(sizes)))  # a tie goes to the first levels
    references = factors.matrix[[np.argmax(commonness * counts)]].indices
    rivals = np.column_stack([columns.loose, -columns.loose]) if limit is None else limit.rivals
    vectors = np.column_stack([coef, np.asarray(rivals)])
    for part, reference in zip(factors.parts[1:], references[1:], strict=True):
        shift = vectors[reference].copy()
        vectors[factors.parts[0]] += shift
        vectors[part] -= shift
    rises, falls = (vectors[:, 1:] > columns.tie).any(axis=1), (vectors[:, 1:] < -columns.tie).any(axis=1)
    return np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], vectors[:, 0])
