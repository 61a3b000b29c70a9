"""From an optimum to the model that the user gets."""

import numpy as np

from jaxglm.errors import warn
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.optimum import Optimum
from jaxglm.estimation.refinement import refined_fit
from jaxglm.estimation.setup import Setup
from jaxglm.inference.covariance import sandwich_factor
from jaxglm.inference.likelihood import Statistics
from jaxglm.inference.separation import limiting_signs
from jaxglm.inputs.responses import factorise
from jaxglm.models.glm import GLM, Limit
from jaxglm.postfit.training import fingerprint


def assemble(setup: Setup, optimum: Optimum, options: Options) -> GLM:
    problem, family = setup.problem, optimum.f.family
    coef = setup.to_user(optimum.params)
    if family.is_least_squares:
        refined, loss = refined_fit(setup, optimum)
        coef = refined if options.solver == "newton" else coef
        optimum = optimum._replace(loss=loss, pearson=2 * loss)
    coef = coef.reshape(setup.shape)
    if family.is_multinomial and options.penalised:
        centre_spared(coef, setup, options)
    aliased = np.zeros(len(coef), bool) if optimum.aliased is None else optimum.aliased
    rank = (len(coef) - int(aliased.sum())) * (setup.shape[1] - 1 if family.is_multinomial else 1)
    if options.l1:  # the lasso's degrees of freedom
        rank = min(rank, int(np.count_nonzero(coef)))
    statistics = _statistics(setup, optimum, options, rank)
    factor = _covariance_factor(setup, optimum, options.covariance, statistics, rank)
    model = GLM(
        family=family,
        encoder=problem.encoder,
        intercept=problem.intercept,
        finite_coef=coef,
        classes=setup.classes,
        n_rows=setup.null.n_rows,
        n_dropped=problem.n_dropped,
        response_name=problem.response_name,
        row_options={name: problem.sources.get(name) for name in problem.columns},
        aliased_columns=aliased,
        limit=limit_of(setup, optimum),
        covariance_type=None if factor is None else options.covariance,
        covariance_factor=factor,
        statistics=statistics,
        rank=rank,
        penalties={"l1": options.l1, "l2": options.l2},
        firth=options.firth,
        steps=int(optimum.steps),
        fingerprint=fingerprint(setup),
    )
    for note in model.cautions():
        warn(note)
    return model


def centre_spared(coef: np.ndarray, setup: Setup, options: Options) -> None:
    """Make the unpenalised rows of multinomial coefficients sum to zero. Nothing else fixes their level."""
    spared = [0] * setup.f.intercept
    if options.penalty_factors is not None:
        spared += (np.flatnonzero(options.penalty_factors == 0) + setup.f.intercept).tolist()
    coef[..., spared, :] -= coef[..., spared, :].mean(axis=-1, keepdims=True)


def _statistics(setup: Setup, optimum: Optimum, options: Options, rank: int) -> Statistics:
    family = optimum.f.family
    statistics = setup.null.statistics(family, optimum.loss, optimum.pearson, rank)
    if options.penalised:  # a penalised coefficient is not a whole parameter
        return statistics._replace(n_parameters=None)
    if family.name == "negative_binomial" and setup.f.family.parameter is None:
        return statistics._replace(n_parameters=rank + 1)
    return statistics


def _covariance_factor(
    setup: Setup, optimum: Optimum, kind: str | None, statistics: Statistics, rank: int
) -> np.ndarray | None:
    if kind is None:
        return None
    if optimum.factor is None:
        warn("The loss is flat along some direction at this minimum, so it is not unique and has no standard errors.")
        return None
    if kind == "classical":
        assert statistics.dispersion is not None
        return setup.to_user(optimum.factor * statistics.dispersion**0.5)
    clusters = factorise(setup.problem.columns["cluster"], "cluster").codes if kind == "cluster" else None
    w = optimum.params.reshape(setup.shape)
    return setup.to_user(sandwich_factor(optimum.f, w, optimum.factor, kind, setup.null.n_rows, rank, clusters))


def limit_of(setup: Setup, optimum: Optimum) -> Limit | None:
    separation = optimum.separation
    if separation is None:
        return None
    null = setup.to_user(separation.null)
    # Undoing the shift can leave rounding in the intercept of a direction that does not move it.
    null = np.where(abs(null) > 1e-9 * abs(separation.null), null, 0)
    direction, signs = setup.to_user(separation.direction), limiting_signs(separation, null)
    return Limit(direction.reshape(setup.shape), separation.tie, signs.reshape(setup.shape))
