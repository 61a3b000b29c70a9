"""Covariances as factors, which lose half as many digits, and the sandwiches among them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import jax
import numpy as np
from scipy.linalg import lapack, solve_triangular

from jaxglm.arrays import Array, even_slices, namespace, row_squares
from jaxglm.design.base import Design, dot, gram, symmetric_index, transpose_dot
from jaxglm.design.dense import Dense
from jaxglm.design.groups import gram_of_sums
from jaxglm.design.vectors import over_vectors, summarised, tally
from jaxglm.design.views import Transformed
from jaxglm.errors import InputError
from jaxglm.families import rows
from jaxglm.families.base import Family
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

    @property
    def has_gaps(self) -> bool:
        """Whether some combinations may have no standard error."""
        return self.deficit is not None or self.blind is not None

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


class _Meats(NamedTuple):
    """In units of the classical covariance, so a sandwich that agrees with that has a multiple of I."""

    added: np.ndarray
    plain: list[np.ndarray]  # those whose zeros can be trusted: one for each clustering, or that of HC0
    sizes: np.ndarray  # the sums of the rows' squared slopes and of their information
    taken: np.ndarray | None = None  # where clusterings overlap
    information: Array | None = None  # of each clustered row, with one predictor


def squared_norms(block: Design, factor: Array) -> Array:
    """xᵀF Fᵀx for each row x."""
    count = factor.shape[1]
    at_once = block.padded(max(1, _ENTRIES_AT_ONCE // max(1, block.shape[0])), max(1, count))
    return sum(row_squares(block.dot(factor[:, some])) for some in even_slices(count, at_once))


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
    if f.family.is_vector and kind in ("HC2", "HC3"):
        raise InputError(f"{kind} is not defined for the {f.family.name} family. Use 'HC0' or 'HC1'.")
    ridge = f.ridge(w).reshape(-1, 1)
    design, basis, own_bread = f.design, None, bread  # the last is for the columns of `design`
    if isinstance(design, Layout):  # as if every predictor had every column, with no variance in those that it lacks
        offset = None if f.offset is None else f.map(Objective.predictor, w=0 * w)
        w, own_bread = design.as_matrix(w), design.as_matrix(bread).reshape(-1, bread.shape[1])
        f, design = replace(f, design=design.inner, offset=offset), design.inner
    if not inflation < _MOST_INFLATION:
        rotation, triangle = np.linalg.qr(own_bread.reshape(len(w), -1).T)
        basis, own_bread, inflation = triangle.T, rotation.T.reshape(-1, bread.shape[1]), 1.0
        design = Transformed(design, basis)
    thin = _thinned(own_bread)
    if clusterings:
        meats = _cluster_meats(f, w, design, thin, clusterings, weights, by_fewest)
    else:
        power, width = {"HC2": 1, "HC3": 2}.get(kind, 0), w[0].size ** 2 + (0 if basis is None else len(w))
        grams, sizes = f.reduce(_meats, w=w, basis=basis, bread=own_bread, power=power, width=width)
        parts = [thin.T @ part @ thin for part in grams]
        meats = _Meats(parts[-1], parts[:1], sizes)
    dispersion = meats.sizes[0] / meats.sizes[1] + 1e-200
    least = max(1e-11, 1e-14 * inflation) * max(dispersion, meats.added.diagonal().max(initial=0))
    root, null = _root(meats.added, least)

    # Of the directions in which a meat vanishes, the sandwich is blind to those in which it always would.
    if firth or ridge.any():  # residuals then cancel only in part, so look along every direction that the data inform
        informed = np.eye(len(root)) - bread.T @ (ridge * bread)
        shares, directions = np.linalg.eigh(informed)
        suspects = [directions[:, shares > 1e-7]] * len(meats.plain)
    else:
        suspects = [null if part is meats.added else _root(part, least)[1] for part in meats.plain]
    blind = [
        _confined(design, f.weights, None if ridge.any() else meats.information, thin, directions, codes)
        for directions, codes in itertools.zip_longest(suspects, clusterings)
        if directions.size
    ]
    if ridge.any():  # discount what the penalty determines, and withhold an error only if most of it is unseen
        blind = [ROUNDING**0.5 * informed @ part for part in blind]
    if sum(part.shape[1] for part in blind) < null.shape[1]:
        blind.append(1e-9 * null)  # the others only matter to a combination that lies wholly within them
    found = Covariance(
        root,
        None if meats.taken is None else _root(meats.taken, least)[0],
        np.hstack(blind) * dispersion**0.5 if any(part.size for part in blind) else None,
    )
    return found.map((thin if own_bread is bread else bread).__matmul__)


def theta_error(f: Objective, w: np.ndarray, kind: str, clusterings: Sequence[Array]) -> float:
    """The standard error of a negative binomial's estimated θ, with the means held, as θ is orthogonal to them."""
    scores, curvatures = f.map(_theta_terms, w=w)
    information = variance = float(curvatures.sum())
    if kind != "classical":
        ways = _ways(clusterings, f.weights, False) if clusterings else [(None, 1.0)]
        variance = sum(times * float(summarised(_squared_sums, scores, codes)) for codes, times in ways)
    return math.sqrt(variance) / information if min(variance, information) > 0 else math.nan


def _theta_terms(f: Objective, w: Array) -> tuple[Array, ...]:
    return f.row_terms(_in_theta, w)


def _in_theta(family: Family, eta: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """The first two derivatives in θ of a row's negative log-likelihood."""

    def cost(theta: Array) -> Array:
        assert family.normaliser is not None
        return replace(family, parameter=theta).row_loss(eta, y) - family.normaliser(y, 1.0, theta)

    return rows.weighted(weight, *jax.value_and_grad(jax.grad(cost))(family.parameter))


def _squared_sums(values: Array, codes: Array | None) -> Array:
    return row_squares(values if codes is None else tally(codes, values, len(codes)))


def _thinned(bread: np.ndarray) -> Array:
    """Beside a wide factor the bread is a diagonal with a border, whose products need not cost p³."""
    if 50 * np.count_nonzero(bread) >= bread.size:
        return bread
    from scipy import sparse

    return sparse.csr_array(bread)


def _slopes(f: Objective, w: Array) -> tuple[Array, Array]:
    """wℓ′ for each row, then its square and the row's information. Their ratio is about the dispersion."""
    order = rows.information(f.family) if w.ndim == 1 else rows.slope
    _, slope, *rest = f.row_terms(order, w)
    slope = slope.reshape(len(slope), -1)
    return slope, namespace(slope).stack([row_squares(slope), rest[0] if rest else abs(slope).sum(axis=1)], axis=1)


def _meats(f: Objective, w: Array, basis: Array | None, bread: Array, power: int) -> tuple[list[Array], Array]:
    """Of the rows' scores: the plain one, and then any that divides by a power of 1 − leverage."""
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
    f: Objective,
    w: np.ndarray,
    design: Design,
    bread: Array,
    clusterings: Sequence[Array],
    weights: Array | None,
    by_fewest: bool,
) -> _Meats:
    slopes, sizes = f.map(_slopes, w=w, width=w[0].size)
    parts: dict[bool, list[np.ndarray]] = {True: [], False: []}
    for codes, times in _ways(clusterings, weights, by_fewest):
        parts[times > 0].append((abs(times) * bread.T) @ gram_of_sums(design, slopes, codes) @ bread)
    added, taken = reduce(add, parts[True]), reduce(add, parts[False]) if parts[False] else None
    information = sizes[:, 1] if w.ndim == 1 else None
    return _Meats(added, parts[True][: len(clusterings)], np.asarray(sizes.sum(axis=0)), taken, information)


def _ways(clusterings: Sequence[Array], weights: Array | None, by_fewest: bool) -> Iterator[tuple[Array, float]]:
    """Inclusion and exclusion: each clustering, less each pair's intersection, and so on, each with its multiplier."""
    fewest = by_fewest and min(count_clusters(codes, weights) for codes in clusterings)
    for size in range(1, len(clusterings) + 1):
        for codes, *others in itertools.combinations(clusterings, size):
            for other in others:
                codes = over_vectors(_crossed, codes, other)
            count = fewest or count_clusters(codes, weights)
            if count < 2:
                raise InputError("cluster= has a single cluster, which gives no standard errors. Use a finer one.")
            yield codes, (-1) ** (size + 1) * count / (count - 1)


def _crossed(first: Array, second: Array) -> Array:
    """A number for each pair of codes, from 0 and without gaps."""
    xp, keys = namespace(first), first.astype(int) * len(first) + second
    ordered = xp.sort(keys)
    return (xp.diff(ordered, prepend=ordered[:1]) > 0).cumsum()[xp.searchsorted(ordered, keys)]


def _root(meat: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """A factor, and orthonormal columns for the null space. Cholesky's method with pivots stops at the rank."""
    triangle, pivots, rank, _ = lapack.dpstrf(meat, tol=least)
    rank = int((triangle.diagonal()[:rank] ** 2 > least).sum())  # LAPACK takes any positive first pivot
    triangle, order = np.triu(triangle[:rank]), np.argsort(pivots)
    repeats = solve_triangular(triangle[:, :rank], triangle[:, rank:])
    null = np.vstack([-repeats, np.eye(len(meat) - rank)])
    # Only along the few singular vectors of `repeats` are those columns not orthonormal already.
    _, sizes, axes = np.linalg.svd(repeats, full_matrices=False)
    null -= (null @ axes.T * (1 - 1 / np.hypot(1, sizes))) @ axes
    return triangle.T[order], null[order]


def _confined(
    design: Design, weights: Array | None, information: Array | None, bread: Array, null: Array, codes: Array | None
) -> np.ndarray:
    """The null directions that move the rows of only one cluster, whose residuals then cancel whatever y is.

    Mark each cluster with a random number. Along such a direction, the marks of the moved rows have no variance.
    The rows' `information`, if the bread is its inverse, spares most cases the two eigendecompositions.
    """
    rng = np.random.default_rng(0)
    marks = rng.uniform(-1, 1, design.shape[0])
    marks = marks if codes is None else namespace(codes).take(marks, codes)
    if information is not None:
        # All are confined if a random move among them, times the marks, is still such a move.
        marked = marks * design.map(dot, w=bread @ (null @ rng.normal(size=null.shape[1])))
        within = design.reduce(transpose_dot, information * marked) @ bread @ null
        if within @ within > (1 - 1e-9) * float(information @ marked**2):
            return null
        # None is if every move leaves the columns' span once it is marked.
        once, twice = (bread.T @ design.reduce(gram, information * marks**power) @ bread for power in (1, 2))
        if np.isfinite(cholesky(twice - once.T @ once - 1e-4 * np.eye(len(once)))).all():
            return null[:, :0]
    moves = (bread @ null).reshape(design.shape[1], -1)
    directions = moves.reshape(bread.shape[0], -1)
    grams = design.reduce(_marked_grams, marks, weights)
    total, first, second = (directions.T @ (part @ moves).reshape(directions.shape) for part in grams)
    sizes, axes = np.linalg.eigh(total)
    moving = sizes > 1e-15 * sizes[-1]
    basis = axes[:, moving] / np.sqrt(sizes[moving])
    means, vectors = np.linalg.eigh(basis.T @ first @ basis)
    vectors = basis @ vectors
    found = vectors[:, np.einsum("ij,ij->j", vectors, second @ vectors) - means**2 < 1e-9]
    return null @ (found / np.linalg.norm(found, axis=0))


def _marked_grams(block: Design, marks: Array, weights: Array | None) -> list[Array]:
    return [block.gram(marks**power * (1.0 if weights is None else weights > 0)) for power in range(3)]
