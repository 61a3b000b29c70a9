"""From an optimum to the model that the user gets."""

from typing import Any

import numpy as np

from jaxglm.arrays import Array, per_row, row_squares
from jaxglm.errors import warn
from jaxglm.estimation.aliasing import settle
from jaxglm.estimation.bounds import is_on_bound
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.level_shifts import settle_levels
from jaxglm.estimation.limits import encoder_in, limit_of
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.penalty_factors import column_penalty
from jaxglm.estimation.refinement import refined_fit
from jaxglm.estimation.setup import Setup
from jaxglm.inference.covariance import Covariance, count_clusters, sandwich, theta_error
from jaxglm.inference.likelihood import Statistics
from jaxglm.inputs.arrays import MatrixEncoder
from jaxglm.inputs.responses import factorise
from jaxglm.inputs.term_lookup import innermost
from jaxglm.models.glm import GLM
from jaxglm.penalties import Penalty
from jaxglm.postfit.reading import column_marks, fingerprint

FLAT_MINIMUM = "The loss is flat along some direction at this minimum, so it is not unique and has no standard errors."


def assemble(setup: Setup, optimum: Optimum, options: Options) -> GLM:
    problem, family = setup.problem, optimum.f.family
    optimum, found = settle(setup, optimum, options.spared_columns(setup))
    coef = setup.to_user(optimum.params)
    if family.is_least_squares:
        refined, loss = refined_fit(setup, optimum)
        coef = refined if options.solver == "newton" else coef
        optimum = optimum._replace(loss=loss)
    if family.name == "gaussian":  # this counts the rows whose mean has gone to 0, too
        optimum = optimum._replace(pearson=2 * optimum.loss)
    coef = coef.reshape(setup.shape)
    settle_levels(coef, setup, options)
    aliased = np.zeros(len(coef), bool) if optimum.aliased is None else optimum.aliased
    on_bound = None if options.bounds is None else is_on_bound(options.bounds, coef) & ~per_row(aliased, coef)
    if on_bound is not None and not options.penalised:
        on_bound &= setup.free(penalised=False).reshape(coef.shape)
    penalty = column_penalty(setup, options) if options.penalised else None
    spent = _degrees_of_freedom(coef, optimum, options, penalty, on_bound)
    statistics, rank = statistics_of(setup, optimum, options, spent), round(spent)
    clusterings = clusterings_of(setup)
    covariance = _covariance(setup, optimum, options, statistics, rank, clusterings)
    source = innermost(problem.encoder) if family.has_layout else problem.encoder
    is_comparable = isinstance(source, MatrixEncoder) and not options.penalised
    limit = limit_of(setup, optimum)
    return described(
        setup,
        optimum,
        options,
        covariance.map(setup.to_user),
        encoder=encoder_in(limit, setup),
        intercept=problem.intercept,
        finite_coef=coef,
        n_rows=setup.null.n_rows,
        aliased_columns=aliased,
        null_space=None if found is None else found.null,
        null_tie=0.0 if found is None else found.tie,
        limit=limit,
        n_clusters=tuple(count_clusters(codes, setup.f.weights) for codes in clusterings),
        statistics=statistics,
        rank=rank,
        penalty=penalty and _curving_part(penalty, setup),
        on_bound=on_bound,
        column_marks=column_marks(problem.design) if is_comparable else None,
    )


def described(setup: Setup, optimum: Optimum, options: Options, covariance: Covariance, **fields: Any) -> GLM:
    """The model with these further fields, after a warning for each of its cautions."""
    has_theta = optimum.f.family.name == "negative_binomial" and setup.f.family.parameter is None
    if has_theta and options.covariance and not options.penalised:
        fields["parameter_error"] = theta_error(optimum.f, optimum.params, options.covariance, clusterings_of(setup))
    model = GLM(
        family=optimum.f.family,
        classes=setup.classes,
        n_dropped=setup.problem.n_dropped,
        response_name=setup.problem.response_name,
        row_options={name: setup.problem.sources.get(name) for name in setup.problem.columns},
        covariance_type=None if covariance.factor is None else options.covariance,
        covariance_factor=covariance.factor,
        covariance_deficit=covariance.deficit,
        covariance_blind=covariance.blind,
        penalties={"l1": options.l1, "l2": options.l2},
        l2_criterion=options.l2_criterion,
        firth=options.firth,
        steps=int(optimum.steps),
        fingerprint=fingerprint(setup),
        **fields,
    )
    for note in filter(None, [optimum.caution, *model.cautions()]):
        warn(note)
    return model


def _degrees_of_freedom(
    coef: np.ndarray, optimum: Optimum, options: Options, penalty: Penalty | None, on_bound: np.ndarray | None
) -> float:
    n_columns = len(coef) - (0 if optimum.aliased is None else int(optimum.aliased.sum()))
    count = n_columns * (coef.shape[1] - 1 if coef.ndim > 1 else 1)
    if options.l1:
        return min(count, int(np.count_nonzero(coef if on_bound is None else coef[~on_bound])))
    count = max(0, count - (0 if on_bound is None else int(on_bound.sum())))
    if penalty and options.covariance and optimum.factor is not None and optimum.f.family.estimates_dispersion:
        return float(count - np.nan_to_num(penalty.l2 @ row_squares(optimum.factor)))  # the hat matrix's trace
    return count


def _curving_part(penalty: Penalty, setup: Setup) -> Penalty:
    """What a model keeps. A ridge that is the same for every term is one number."""
    ridge = penalty.l2[setup.f.intercept :]
    is_uniform = len(ridge) and (ridge == ridge[0]).all()
    return Penalty(l2=float(ridge[0]) if is_uniform else penalty.l2, group_l1=penalty.group_l1, groups=penalty.groups)


def statistics_of(setup: Setup, optimum: Optimum, options: Options, rank: float) -> Statistics:
    family = optimum.f.family
    statistics = setup.null.statistics(family, optimum.loss, optimum.pearson, rank)
    if options.penalised:  # a penalised coefficient is not a whole parameter
        return statistics._replace(n_parameters=None)
    if setup.f.family.name == "negative_binomial" and setup.f.family.parameter is None:  # even if θ is infinite
        return statistics._replace(n_parameters=round(rank) + 1)
    return statistics


def clusterings_of(setup: Setup) -> list[Array]:
    if (labels := setup.problem.columns.get("cluster")) is None:
        return []
    return list(labels.T) if labels.ndim == 2 else [factorise(labels, "cluster").codes]


def _covariance(
    setup: Setup, optimum: Optimum, options: Options, statistics: Statistics, rank: int, clusterings: list[Array]
) -> Covariance:
    if (kind := options.covariance) is None:
        return Covariance(None)
    if (bread := optimum.factor) is None:
        warn(FLAT_MINIMUM)
        return Covariance(None)
    if len(setup.shape) > 1 and options.penalised:  # each row of the coefficients sums to zero
        by_class = bread.reshape(*setup.shape, -1)
        bread = (by_class - by_class.mean(axis=1, keepdims=True)).reshape(bread.shape)
    if kind == "classical":
        assert statistics.dispersion is not None
        return Covariance(bread * statistics.dispersion**0.5)
    n = setup.null.n_rows
    if n <= rank or not np.isfinite(bread).all():  # without spare rows, residuals show no scatter
        return Covariance(bread * np.nan)
    w = optimum.params.reshape(setup.shape)
    found = sandwich(optimum.f, w, bread, optimum.inflation, kind, clusterings, setup.f.weights, firth=options.firth)
    correction = {"HC1": n, "cluster": n - 1}.get(kind, n - rank) / (n - rank)
    return found.map(lambda part: part * correction**0.5)
