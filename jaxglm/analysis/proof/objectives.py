"""An objective is convex if the loss of one row is. Only a few bounds come from the data, in one pass."""

import jax
import numpy as np

from jaxglm.analysis.landscape import MOST_DENSE
from jaxglm.analysis.proof import wording
from jaxglm.analysis.proof.graph import constant, make, parameters
from jaxglm.analysis.proof.intervals import EPS, Interval
from jaxglm.analysis.proof.prover import Proof, Prover, constants
from jaxglm.analysis.proof.reading import read
from jaxglm.arrays import Array
from jaxglm.design.passes import larger
from jaxglm.families.base import Family
from jaxglm.families.lookup import arguments_of
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective


@np.errstate(all="ignore")
def prove_objective(f: Objective, w0: np.ndarray, reach: np.ndarray) -> Proof:
    """Over w0 ± reach. Call it with 64-bit types enabled."""
    ridge = np.asarray(f.ridge(w0)).ravel()
    is_small = w0.size <= MOST_DENSE and not f.family.has_layout
    moves = np.diag(reach) if is_small and not f.family.is_vector else None
    highs, negated_lows, is_faulty = f.reduce(
        _extents, w=w0, moves=moves, combine=larger, width=len(w0) if is_small else 1
    )
    if is_faulty or not (f.divisor > 0 and (ridge >= 0).all() and np.isfinite(f.at_points(w0[None]).value).all()):
        return Proof(False, ["a weight or l2 is negative, or a row's data or its loss at w0 are not finite"])
    bounds, occurs = Interval(-negated_lows, highs), highs[0] > -np.inf
    y, eta = bounds[0, occurs], bounds[1, occurs]
    row = _prove_classes(f, y, w0, reach) if f.family.has_classes else _prove_row(f.family, eta, y)
    if not row.proved:
        return row
    lines = [*row.lines, "the linear predictors are affine in w, and no weight or penalty is negative"]
    free = reach > 0
    if not is_small:
        return Proof(True, lines, float(ridge[free].min()) or None)
    # The Hessian is Xᵀdiag(ℓ″)X plus the ridge, so bounds on ℓ″ are bounds on it.
    gram = np.kron(f.reduce(_gram) / f.divisor, np.eye(w0.size // len(w0)))[np.ix_(free, free)]
    lower = (row.strong_convexity or 0) * gram + np.diag(ridge[free])
    upper = None if row.smoothness is None else row.smoothness * gram + np.diag(ridge[free])
    return Proof(True, lines, *constants(lower, upper, np.trace(lower)))


def _prove_row(family: Family, eta: Interval, y: Interval) -> Proof:
    """With the constants of ℓ″. Each entry of the intervals stands for a kind of row."""
    if family.predictors:
        eta = Interval(*(np.full((len(y.low), len(family.predictors)), end) for end in (-np.inf, np.inf)))
    argument, response = parameters(eta), make("constant", detail=y, shape=y.low.shape, key=object())
    [loss] = map(constant, read(jax.make_jaxpr(jax.vmap(family.row_loss))(eta.low, y.low), [argument, response]))
    prover = Prover(loss, np.zeros(0, bool), EPS)
    if not prover.succeeded:
        return Proof(False, [f"in one row's loss, {prover.lines()[0]}"])
    bend = prover.bend(loss, argument)
    stated = family.curvature_bound if arguments_of(family) else None  # only a built-in family's is trusted
    most = min(np.max(bend.high), stated or np.inf)
    heading = f"one row's loss is convex for linear predictors {wording.span(eta)}:"
    return Proof(True, [heading, *(f"  {line}" for line in prover.lines())], max(np.min(bend.low), 0), most)


def _prove_classes(f: Objective, y: Interval, w0: np.ndarray, reach: np.ndarray) -> Proof:
    """These two losses are written for accuracy in the tails, and known to be convex. Of soft labels, y is the sum."""
    if not (arguments_of(f.family) and y.low.min() >= 0):
        return Proof(False, ["there is no rule for this loss of several linear predictors"])
    if isinstance(f.design, Layout):
        cuts, moves = w0[-f.design.n_predictors :], reach[-f.design.n_predictors :]
        if (np.diff(cuts) <= moves[1:] + moves[:-1]).any() or (f.offset is not None and f.offset.ndim > 1):
            return Proof(False, ["the cuts may cross, where the loss is not defined. Try a smaller radius"])
        return Proof(True, ["one row's loss is −log of a log-concave density's mass between two cuts, which is convex"])
    most = (f.family.curvature_bound or np.inf) * (y.high.max() if f.y.ndim > 1 else 1)
    return Proof(True, ["one row's loss is logsumexp(η) − η[y], which is convex"], None, most)


def _extents(f: Objective, *, w: Array, moves: Array | None) -> tuple[Array, Array, Array]:
    """The largest (y, η) and (−y, −η) for each kind of response, and whether any row that counts is faulty."""
    xp, y = f.design.namespace, (f.y.sum(axis=1) if f.y.ndim > 1 else f.y).astype(float)
    weights = xp.ones(len(y)) if f.weights is None else f.weights
    sums = f.design.dot(xp.ones(len(w)))
    is_valid = xp.isfinite((sums.sum(axis=1) if sums.ndim > 1 else sums) + y + weights) & (weights > 0)
    centre = xp.zeros(len(y)) if f.family.is_vector else f.predictor(w)
    spread = np.inf if moves is None else abs(f.design.dot(moves)).sum(axis=1)
    spread = spread + 1e-12 * (spread + abs(centre))  # for the rounding of these sums
    # A loss often treats 0 and 1 apart.
    kinds = xp.stack([y < 0, y == 0, (y > 0) & (y < 1), y == 1, y > 1]) & is_valid
    ends = xp.stack([y, centre + spread, -y, spread - centre])[:, None]
    bounds = xp.where(kinds, ends, -np.inf).max(axis=2, initial=-np.inf)
    return bounds[:2], bounds[2:], (~is_valid & (weights != 0)).any()


def _gram(f: Objective) -> Array:
    return f.design.gram(f.weights)
