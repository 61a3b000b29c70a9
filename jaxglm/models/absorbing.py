"""A fit with absorbed effects, from its setup to the model that the user gets."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from jaxglm.design.base import gram
from jaxglm.design.dense import Dense
from jaxglm.design.threads import single_threaded_blas
from jaxglm.errors import InputError, warn
from jaxglm.estimation.absorbed import Solved, absorbed_optimum
from jaxglm.estimation.absorbed_search import row_terms
from jaxglm.estimation.estimate import Options
from jaxglm.estimation.setup import Setup
from jaxglm.families import rows
from jaxglm.inference.covariance import Covariance, count_clusters, sandwich
from jaxglm.inference.likelihood import Statistics
from jaxglm.inference.separation import open_side
from jaxglm.inference.separation_lp import possible_signs
from jaxglm.linalg import cholesky, triangular_inverse
from jaxglm.models.assembly import clusterings_of, statistics_of
from jaxglm.models.glm import GLM
from jaxglm.objectives.objective import Objective
from jaxglm.postfit.absorbed import Absorbed
from jaxglm.postfit.predictions import Limit
from jaxglm.postfit.reading import fingerprint
from jaxglm.solvers.crossed import Crossed, NotConvex


@single_threaded_blas()
def absorbed_model(setup: Setup, options: Options) -> GLM:
    problem = setup.problem
    encoder: Any = problem.encoder
    table: Any = problem.design
    if options.covariance in ("HC2", "HC3"):
        raise InputError(f"{options.covariance} needs each row's leverage, which absorbed effects hide. Use 'HC1'.")
    p, width = len(encoder.terms), table.shape[1]
    factors = Crossed([table.to_rows(part.columns) for part in table.coded[-len(encoder.absorbed) :]], width)
    solved = absorbed_optimum(setup, factors, table.take_columns(np.arange(p)), options.max_steps)
    optimum, within, on_all_rows, direction, separated, whole = solved
    weights, family = optimum.f.weights, optimum.f.family

    def placed(params: np.ndarray, unused: float = 0.0) -> np.ndarray:
        """In the order of the encoder's columns. A combination of levels that no row has is `unused`."""
        full = np.full(width, unused)
        full[:p], full[factors.columns] = params[factors.size :], params[: factors.size]
        return full

    sizes = factors.sums(weights > 0)
    counts = np.add.reduceat(sizes > 0, factors.edges[:-1], dtype=int)
    rank = int(within.kept.sum() + (counts - 1).sum() + 1)
    counted = setup.reweighted(weights)
    statistics = statistics_of(counted, optimum, options, rank)
    clusterings = clusterings_of(setup) if options.covariance == "cluster" else []
    nested = [any(_is_nested(codes, way, weights) for way in clusterings) for codes in factors.codes]
    charged = rank - (counts - 1) @ nested
    covariance = _covariance(solved, factors, options.covariance, statistics, charged, clusterings)

    params = within.to_given(optimum.params)
    limit, coef = None, placed(params)
    if separated.any():
        drift = within.null.sum(axis=1)
        drift /= 2 * max(abs(whole.dot(drift)[separated]).max(), 1)
        limit = Limit(placed(direction), 1e-6, _signs(solved, factors, setup), placed(drift))
        encoder = encoder.without_separated(limit.direction, limit.tie)
    n_rows, n_separated = counted.null.n_rows, int(separated.sum())
    trials = problem.columns.get("trials", weights if (setup.f.y % 1).any() else 1) if family.is_binomial else 1
    absorbed = Absorbed(
        coef=coef,
        null=placed(on_all_rows.null.sum(axis=1), unused=math.pi),
        limit=limit,
        effects=placed(np.append(_effects(solved, factors, params, sizes), np.zeros(p)), unused=np.nan)[p:],
        n_levels={
            name: int(np.count_nonzero(placed(np.append(sizes, np.zeros(p)))[part]))
            for name, part in encoder.absorbed_columns.items()
        },
        n_singletons=setup.null.n_rows - n_rows - n_separated,
        n_separated=n_separated,
        rows_per_effect=float(np.sum(trials * (weights > 0)) / (rank - within.kept.sum())),
    )
    loss = optimum.loss
    if absorbed.n_singletons:  # the methods that take the data again know them by the loss of all their rows
        fitted = replace(optimum.f, weights=~separated * (1.0 if setup.f.weights is None else setup.f.weights))
        loss = float(fitted.map(row_terms, w=optimum.params, order=rows.information(family))[0].sum())
    model = GLM(
        family=family,
        encoder=encoder,
        intercept=False,
        finite_coef=coef[:p],
        classes=setup.classes,
        n_rows=n_rows,
        n_dropped=problem.n_dropped,
        response_name=problem.response_name,
        row_options={name: problem.sources.get(name) for name in problem.columns},
        aliased_columns=~on_all_rows.kept,
        null_space=None if on_all_rows.kept.all() else on_all_rows.null[factors.size :, 1:],
        null_tie=on_all_rows.tie,
        limit=limit._replace(direction=limit.direction[:p], drift=None) if limit and limit.signs.any() else None,
        covariance_type=None if covariance.factor is None else options.covariance,
        covariance_factor=covariance.factor,
        covariance_deficit=covariance.deficit,
        covariance_blind=covariance.blind,
        n_clusters=tuple(count_clusters(codes, weights) for codes in clusterings),
        statistics=statistics._replace(loss=loss),
        rank=rank,
        penalties={"l1": 0.0, "l2": 0.0},
        steps=optimum.steps,
        fingerprint=fingerprint(setup),
        absorbed=absorbed,
    )
    for note in filter(None, [optimum.caution, *model.cautions()]):
        warn(note)
    return model


def _is_nested(codes: np.ndarray, clusters: np.ndarray, weights: np.ndarray) -> bool:
    """Whether each level lies in one cluster."""
    codes, clusters = codes[weights > 0], clusters[weights > 0]
    owners = np.empty(codes.max() + 1, clusters.dtype)
    owners[codes] = clusters
    return bool((owners[codes] == clusters).all())


def _covariance(
    solved: Solved, factors: Crossed, kind: str | None, statistics: Statistics, charged: int, clusterings: list[Any]
) -> Covariance:
    """That of the other columns with the effects partialled out, with the small-sample factors of R's fixest."""
    (f, params, *_), x = solved.optimum, solved.within.numbers
    n, basis = np.count_nonzero(f.weights), solved.within.basis[factors.size :]
    if kind is None or not x.size:
        return Covariance(None if kind is None else basis)
    h, bread = f.weights, np.array(np.nan)
    with suppress(NotConvex):
        if not f.family.is_least_squares:
            h = f.map(row_terms, w=params, order=rows.information(f.family))[2]
            # A level whose rows are all on the straight part of a robust loss still needs a mean.
            x = factors.partial_out(np.where(h == 0, 1e-9 * abs(h).sum() / f.weights.sum() * f.weights, h), list(x.T))[
                0
            ]
        bread = cholesky(Dense(x).reduce(gram, h))
    if not np.isfinite(bread).all():
        warn("The loss is flat along some direction at this minimum, so it is not unique and has no standard errors.")
        return Covariance(None)
    bread = triangular_inverse(bread)
    correction = (n if kind == "HC1" else n - 1) / (n - charged) if n > charged else np.nan
    if kind == "classical":
        assert statistics.dispersion is not None
        return Covariance(
            basis @ bread * (statistics.dispersion * (1 if f.family.is_least_squares else correction)) ** 0.5
        )
    at = replace(f, design=Dense(x), offset=f.map(Objective.predictor, w=params))
    inflation = ((bread**2).sum(axis=1) * (np.linalg.inv(bread) ** 2).sum(axis=0)).max()
    found = sandwich(at, np.zeros(len(bread)), bread, inflation, kind, clusterings, f.weights, by_fewest=True)
    return found.map(lambda part: basis @ part * (1 if kind == "HC0" else correction) ** 0.5)


def _signs(solved: Solved, factors: Crossed, setup: Setup) -> np.ndarray:
    """What the terms tend to that only separated rows determine. Those rows whose effects stay finite show the sign."""
    within, chosen = solved.within, np.flatnonzero(solved.separated)
    null = within.null[:, np.append(True, solved.on_all_rows.kept[~within.kept])]
    forms = null[factors.size :, 1:]
    if not forms.size:
        return np.zeros(len(forms))
    margins = solved.whole.take_rows(chosen).dot(null) * setup.f.take_rows(chosen).map(open_side)[:, None]
    margins = (margins * (abs(margins) > within.tie))[abs(margins[:, 0]) <= within.tie, 1:]
    rises, falls = possible_signs(sparse.csr_array(margins), forms)
    is_open = forms[:, ~margins.any(axis=0)].any(axis=1) | (rises & falls)
    return np.select([is_open, rises, falls], [np.nan, np.inf, -np.inf], 0.0)


def _effects(solved: Solved, factors: Crossed, params: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each level's, against the commonest row's other levels. NaN where no chain of rows connects the two."""
    ranks = (solved.optimum.f.weights > 0) * factors.spread(sizes + 1 - np.arange(factors.size) / factors.size / 10)
    references = [codes[ranks.argmax()] for codes in factors.codes]
    first = int(np.argmin(factors.columns[references]))  # in the formula's order

    def against_references(values: np.ndarray) -> np.ndarray:
        shifts = -values[references]
        shifts[first] += values[references].sum()
        return values[: factors.size] + np.repeat(shifts, np.diff(factors.edges))

    values, pulls, null = map(against_references, (params, solved.direction, solved.within.null[:, 0]))
    return np.select([abs(pulls) > 1e-6, abs(null) > solved.within.tie], [pulls * np.inf, np.nan], values)
