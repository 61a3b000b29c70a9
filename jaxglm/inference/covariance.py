"""Covariances as factors, which lose half as many digits, and the sandwiches among them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxglm.arrays import Array, even_slices, namespace, row_squares
from jaxglm.design.base import Design, dot, symmetric_index, transpose_dot
from jaxglm.design.dense import Dense
from jaxglm.design.groups import gram_of_sums
from jaxglm.design.vectors import over_vectors, summarised, tally
from jaxglm.design.views import Transformed
from jaxglm.errors import InputError
from jaxglm.families import rows
from jaxglm.linalg import cholesky
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective

KINDS = ("auto", "classical", "HC0", "HC1", "HC2", "HC3", "cluster")
# The share of a variance that may lie where a sandwich is blind: no more than rounding, that is.
ROUNDING = 1e-6
_ENTRIES_AT_ONCE = 2**20
# A Gram matrix loses as many digits as this has. Beyond it, the scores are formed from orthonormal columns.
_MOST_INFLATION = 1e6


class Covariance(NamedTuple):
    """F Fᵀ − D Dᵀ, for a factor F and a deficit D, which only clustering in several ways leaves.

    Residuals cannot show the scatter along some directions, such as the mean of a cluster that has its own
    coefficient. `blind` is a factor of what the variance would roughly be there.
    """

    factor: Array
    deficit: Array | None = None
    blind: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> "Covariance":
        return Covariance(*(None if part is None else function(part) for part in self))

    def errors(self, squares: Callable[[Array], Array], tolerated: float = ROUNDING) -> Array:
        """The standard errors of some combinations L of the coefficients. `squares(F)` gives ‖L F‖² for each.

        One is NaN if its variance is negative, or if the blind part is more than `tolerated` times the rest.
        """
        variance, deficit, blind = self.map(squares)
        xp = namespace(variance)
        variance = variance if deficit is None else variance - deficit
        return xp.sqrt(xp.where(tolerated * variance >= (0 if blind is None else blind), variance, np.nan))


def squared_norms(block: Design, factor: Array) -> Array:
    """xᵀF Fᵀx for each row x."""
    most = max(1, _ENTRIES_AT_ONCE // max(1, block.shape[0])) if block.on_host else max(1, factor.shape[1])
    return sum(row_squares(block.dot(factor[:, some])) for some in even_slices(factor.shape[1], most))


def count_clusters(codes: Array, weights: Array | None) -> int:
    return int(summarised(_count_used, codes, weights))


def _count_used(codes: Array, weights: Array | None) -> Array:
    return (tally(codes, weights, len(codes)) > 0).sum()


def sandwich(
    f: Objective,
    w: np.ndarray,
    bread: np.ndarray,
    inflation: float,
    kind: str,
    clusterings: Sequence[Array],
    weights: Array | None,
    by_fewest: bool = False,
    firth: bool = False,
) -> Covariance:
    """B·M·B, where B = bread·breadᵀ is the inverse information and M the scores' own covariance.

    Each clustering numbers the rows' clusters from 0. `weights` say which clusters count, separated or not.
    Each part is corrected by G/(G − 1) for its own number of clusters or, `by_fewest`, for the least of them.
    """
    ridge = f.ridge(w).reshape(-1, 1)
    if f.family.is_vector and kind in ("HC2", "HC3"):
        raise InputError(f"{kind} is not defined for the {f.family.name} family. Use 'HC0' or 'HC1'.")
    design, basis, inner = f.design, None, bread
    if isinstance(design, Layout):  # as if every predictor had every column, with no variance in those that it lacks
        offset = None if f.offset is None else f.map(Objective.predictor, w=0 * w)
        w, inner = design.as_matrix(w), design.as_matrix(bread).reshape(-1, bread.shape[1])
        f, design = replace(f, design=design.inner, offset=offset), design.inner
    if not inflation < _MOST_INFLATION:
        rotation, triangle = np.linalg.qr(inner.reshape(len(w), -1).T)
        basis, inner, inflation = triangle.T, rotation.T.reshape(-1, bread.shape[1]), 1.0
        design = Transformed(design, basis)

    # From here on the unit is the classical covariance, so a sandwich that agrees with it is a multiple of I.
    if clusterings:
        slopes, sizes = f.map(_slopes, w=w, width=w[0].size)
        scatter, information = np.asarray(sizes.sum(axis=0))
        meats = _cluster_meats(design, slopes, inner, clusterings, weights, by_fewest)
        meat = sum(meats[1:], meats[0])
    else:
        power, width = {"HC2": 1, "HC3": 2}.get(kind, 0), w[0].size ** 2 + (0 if basis is None else len(w))
        grams, (scatter, information) = f.reduce(_meats, w=w, basis=basis, bread=inner, power=power, width=width)
        meats = [inner.T @ gram @ inner for gram in grams]
        meat = meats[-1]
    typical = scatter / information + 1e-200
    least = max(1e-11, 1e-14 * inflation) * max(typical, meat.diagonal().max(initial=0))
    root, deficit, null = _split(meat, least)
    nulls = [null] if len(meats) == 1 else [_split(part, least)[2] for part in meats[: len(clusterings) or 1]]
    # Under shrinkage residuals cancel only in part, so look along every direction that the data inform.
    if firth or ridge.any():
        share = np.eye(len(meat)) - bread.T @ (ridge * bread)
        shares, directions = np.linalg.eigh(share)
        nulls = [directions[:, shares > 1e-7]] * len(nulls)
    row_information = sizes[:, 1] if clusterings and w.ndim == 1 else None
    confined = [
        _confined(design, f.weights, row_information, inner, part, codes)
        for part, codes in itertools.zip_longest(nulls, clusterings)
        if part.size
    ]
    if ridge.any():  # discount what the penalty determines, and withhold an error only if most of it is unseen
        confined = [ROUNDING**0.5 * share @ part for part in confined]
    if sum(part.shape[1] for part in confined) < null.shape[1]:
        confined.append(1e-9 * null)  # the others only matter to a combination that lies wholly within them
    blind = np.hstack([null[:, :0], *confined]) * np.sqrt(typical)
    return Covariance(bread @ root, *(bread @ part if part.size else None for part in (deficit, blind)))


def _slopes(f: Objective, w: Array) -> tuple[Array, Array]:
    """wℓ′ for each row, then its square and the row's information. Their ratio is about the dispersion."""
    order = rows.information(f.family) if w.ndim == 1 else rows.slope
    _, slope, *rest = f.row_terms(order, w)
    slope = slope.reshape(len(slope), -1)
    return slope, namespace(slope).stack([row_squares(slope), rest[0] if rest else abs(slope).sum(axis=1)], axis=1)


def _meats(f: Objective, w: Array, basis: Array | None, bread: Array, power: int) -> tuple[list[Array], Array]:
    """The plain one, whose zeros can be trusted, and then any that divides by a power of 1 − leverage."""
    slope, sizes = _slopes(f, w)
    block = f.design if basis is None else Dense(f.design.dot(basis))
    if w.ndim > 1:
        first, second = np.tril_indices(w.shape[1])
        pairs = block.grams(slope[:, first] * slope[:, second])[symmetric_index(w.shape[1])]
        return [pairs.transpose(2, 0, 3, 1).reshape(len(bread), len(bread))], sizes.sum(axis=0)
    squares = [sizes[:, 0]]
    if power:
        room = 1 - sizes[:, 1] * squared_norms(block, bread)
        squares.append(namespace(room).where(room > 1e-9, squares[0] / room**power, 0))
    return [block.gram(part) for part in squares], sizes.sum(axis=0)


def _cluster_meats(
    design: Design,
    slopes: Array,
    bread: np.ndarray,
    clusterings: Sequence[Array],
    weights: Array | None,
    by_fewest: bool,
) -> list[np.ndarray]:
    """The terms of inclusion and exclusion: each clustering, less each pair's intersection, and so on."""
    meats, fewest = [], by_fewest and min(count_clusters(codes, weights) for codes in clusterings)
    for size in range(1, len(clusterings) + 1):
        for codes, *others in itertools.combinations(clusterings, size):
            for other in others:
                codes = over_vectors(_crossed, codes, other)
            if (count := fewest or count_clusters(codes, weights)) < 2:
                raise InputError("cluster= has a single cluster, which gives no standard errors. Use a finer one.")
            meat = bread.T @ gram_of_sums(design, slopes, codes) @ bread
            meats.append(meat * (-1) ** (size + 1) * count / (count - 1))
    return meats


def _crossed(first: Array, second: Array) -> Array:
    """A number for each pair of codes, from 0 and without gaps."""
    xp, keys = namespace(first), first.astype(int) * len(first) + second
    ordered = xp.sort(keys)
    return (xp.diff(ordered, prepend=ordered[:1]) > 0).cumsum()[xp.searchsorted(ordered, keys)]


def _split(meat: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Factors of the positive part and of the negative part, and the directions that are left."""
    if np.isfinite(cholesky(meat - least * np.eye(len(meat)))).all():
        return cholesky(meat).T, meat[:, :0], meat[:, :0]
    values, vectors = np.linalg.eigh(meat)
    scaled = vectors * np.sqrt(abs(values))
    return scaled[:, values > least], scaled[:, values < -least], vectors[:, abs(values) <= least]


def _confined(
    design: Design, weights: Array | None, information: Array | None, bread: Array, null: Array, codes: Array | None
) -> np.ndarray:
    """The null directions that move the rows of only one cluster, whose residuals then cancel whatever y is.

    Mark each cluster with a random number. Along such a direction, the marks of the moved rows have no variance.
    """
    rng = np.random.default_rng(0)
    marks = rng.uniform(-1, 1, design.shape[0])
    marks = marks if codes is None else namespace(codes).take(marks, codes)
    if information is not None:  # they all do if a random one, times the marks, is still one of them
        marked = marks * design.map(dot, w=bread @ (null @ rng.normal(size=null.shape[1])))
        within = design.reduce(transpose_dot, information * marked) @ bread @ null
        if within @ within > (1 - 1e-9) * float(information @ marked**2):
            return null
    moves = (bread @ null).reshape(design.shape[1], -1)
    directions = moves.reshape(len(bread), -1)
    grams = design.reduce(_marked_grams, marks, weights)
    total, first, second = (directions.T @ (gram @ moves).reshape(directions.shape) for gram in grams)
    sizes, axes = np.linalg.eigh(total)
    basis = axes[:, (moving := sizes > 1e-15 * sizes[-1])] / np.sqrt(sizes[moving])
    means, vectors = np.linalg.eigh(basis.T @ first @ basis)
    vectors = basis @ vectors
    found = vectors[:, np.einsum("ij,ij->j", vectors, second @ vectors) - means**2 < 1e-9]
    return null @ (found / np.linalg.norm(found, axis=0))


def _marked_grams(block: Design, marks: Array, weights: Array | None) -> list[Array]:
    return [block.gram(marks**power * (1.0 if weights is None else weights > 0)) for power in range(3)]
