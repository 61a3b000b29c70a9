"""An objective is convex if the loss of one row is. Only a few bounds come from the data, in one pass."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.analysis.landscape import MOST_DENSE
from jaxglm.analysis.proof import scalar, wording
from jaxglm.analysis.proof.graph import ancestors, constant, make
from jaxglm.analysis.proof.intervals import WHOLE, Interval
from jaxglm.analysis.proof.prover import Proof, Prover, extremes, parameters
from jaxglm.analysis.proof.reading import read
from jaxglm.arrays import Array
from jaxglm.design.passes import larger
from jaxglm.families.lookup import arguments_of
from jaxglm.objectives.objective import Objective


@np.errstate(all="ignore")
def prove_objective(f: Objective, w0: np.ndarray, reach: np.ndarray) -> Proof:
    """Over w0 ± reach. Call it with 64-bit types enabled."""
    ridge, is_small = np.asarray(f.ridge(w0)).ravel(), w0.size <= MOST_DENSE
    moves = np.diag(reach) if is_small and w0.ndim == 1 else None
    bounds, is_faulty = f.reduce(_extents, w=w0, moves=moves, combine=larger, width=len(w0) if is_small else 1)
    if is_faulty or not (f.divisor > 0 and (ridge >= 0).all() and np.isfinite(f.at_points(w0[None]).value).all()):
        return Proof(False, ["a weight or l2 is negative, or a row's data or its loss at w0 are not finite"])
    top, negated = bounds[:, :, bounds[0, 0] > -np.inf]
    is_builtin = arguments_of(f.family) is not None
    known_bound = (is_builtin and f.family.curvature_bound) or np.inf
    if w0.ndim > 1:
        if not (is_builtin and f.family.is_multinomial and negated[0].max() <= 0):
            return Proof(False, ["there is no rule for a loss of several linear predictors"])
        lines, bend = ["one row's loss is logsumexp(η) − η[y], which is convex"], WHOLE
        known_bound *= top[0].max() if f.y.ndim > 1 else 1  # soft labels need not sum to 1
    else:
        eta = parameters(Interval(-negated[1], top[1]))
        y = make("constant", detail=Interval(-negated[0], top[0]), shape=top[0].shape, key=object())
        [loss] = map(constant, read(jax.make_jaxpr(jax.vmap(f.family.row_loss))(*top), [eta, y]))
        prover = Prover(loss, np.zeros(0, bool), float(jnp.finfo(float).eps))
        if not prover.succeeded:
            return Proof(False, [f"in one row's loss, {prover.lines()[0]}"])
        lines = [
            f"one row's loss is convex for linear predictors {wording.span(prover.known.get(eta, prover.known[loss]))}:"
        ]
        lines += [f"  {line}" for line in prover.lines()]
        is_elementwise = loss.varies and all(
            node.is_elementwise for node in ancestors(loss) if node.varies and node is not eta
        )
        bend = scalar.curve(loss, eta, prover.known, prover.eps).bend if is_elementwise and loss is not eta else WHOLE
    lines.append("the linear predictors are affine in w, and no weight or penalty is negative")
    least = max(np.min(bend.low), 0)
    most = min(np.max(bend.high), known_bound)
    if not is_small:
        return Proof(True, lines, float(ridge[reach > 0].min()) or None)
    gram, free = np.kron(f.reduce(_gram) / f.divisor, np.eye(w0.size // len(w0))), np.ix_(reach > 0, reach > 0)
    lower, upper = ((scale * gram + np.diag(ridge))[free] for scale in (least, most))
    values = (np.linalg.eigvalsh(side) if np.isfinite(side).all() else None for side in (lower, upper))
    return Proof(True, lines, *extremes(*values, np.trace(lower)))


def _extents(f: Objective, *, w: Array, moves: Array | None) -> tuple[Array, Array]:
    """The largest of ±y and ±η among the rows of each kind of response, and whether any row that counts is faulty."""
    xp, y = f.design.namespace, (f.y.sum(axis=1) if f.y.ndim > 1 else f.y).astype(float)
    weights = xp.ones(len(y)) if f.weights is None else f.weights
    is_valid = xp.isfinite(f.design.dot(xp.ones(len(w))) + y + weights) & (weights > 0)
    centre = f.predictor(w) if w.ndim == 1 else xp.zeros(len(y))
    spread = np.inf if moves is None else abs(f.design.dot(moves)).sum(axis=1)
    spread = spread + 1e-12 * (spread + abs(centre))  # for the rounding of these sums
    # A loss often treats 0 and 1 apart.
    kinds = xp.stack([y < 0, y == 0, (y > 0) & (y < 1), y == 1, y > 1]) & is_valid
    ends = xp.stack([y, centre + spread, -y, spread - centre])[:, None]
    bounds = xp.where(kinds, ends, -np.inf).max(axis=2, initial=-np.inf)
    return bounds.reshape(2, 2, -1), (~is_valid & (weights != 0)).any()


def _gram(f: Objective) -> Array:
    return f.design.gram(f.weights)
