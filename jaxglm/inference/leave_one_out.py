"""Leave-one-out without refitting: one Newton step from the fit to all rows, η₋ = η + (1 − hℓ″)⁻¹hℓ′ with h = xᵀH⁻¹x.

In this file a row's predictor and slope are always vectors, and its curvature and h matrices, even of size 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxglm.arrays import Array, matmul, namespace
from jaxglm.design.base import Design
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.objectives.hessians import restrict
from jaxglm.objectives.layout import moves_along
from jaxglm.objectives.objective import Objective, chain_curvature


def left_out(block: Design, eta: Array, slope: Array, curvature: Array, factor: Array) -> Array:
    """η₋ for a block, where factor·factorᵀ = H⁻¹. It is NaN for a row that alone determines a coefficient."""
    xp, (n, k) = namespace(eta), eta.reshape(len(eta), -1).shape
    moves = moves_along(block, factor)
    h, curvature = xp.einsum("nar,nbr->nab", moves, moves), curvature.reshape(n, k, k)
    is_alone = abs(xp.linalg.det(xp.eye(k) - h @ curvature)) < 1e-10
    step = _step(xp.where(is_alone[:, None, None], 0, h), slope.reshape(n, k), curvature)
    return eta + xp.where(is_alone[:, None], np.nan, step).reshape(eta.shape)


def _step(h: Array, slope: Array, curvature: Array) -> Array:
    if slope.shape[-1] == 1:
        return h[..., 0] * slope / (1 - h[..., 0] * curvature[..., 0])
    xp = namespace(h)
    return xp.linalg.solve(xp.eye(slope.shape[-1]) - h @ curvature, h @ slope[..., None])[..., 0]


class RidgeFit(NamedTuple):
    """A ridge fit in a basis in which its Hessian is 1, and the ridge's part of that is diagonal."""

    w: np.ndarray
    basis: np.ndarray  # flat parameters × directions
    shares: np.ndarray  # of the ridge in each direction's curvature
    pull: np.ndarray  # the ridge's gradient in that basis

    @classmethod
    def of(cls, f: Objective, w: np.ndarray, ridge: np.ndarray, free: np.ndarray) -> "RidgeFit":
        """f is summed, and has no ridge of its own."""
        hessian = restrict(f.derivatives(w).hessian + np.diag(ridge), free)
        shares, vectors = scipy.linalg.eigh(np.diag(ridge[free]), hessian, driver="gvd")
        basis = np.zeros((w.size, len(shares)))
        basis[free] = vectors
        return cls(w, basis, shares, (ridge * w.ravel()) @ basis)

    def outlook(self, f: Objective, factors: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The summed leave-one-out loss, its derivative by the ridge's logarithm, and a forecast for other ridges.

        The forecast is for `factors` times this ridge. It holds each row's ℓ″ fixed, so it is exact for least squares.
        """
        inverses = 1 / (1 + np.outer(self.shares, factors - 1))
        width = len(self.shares) * self.w[0].size + 4 * len(factors) * self.w[0].size ** 2
        loss, slope, forecast, by_h, bending = f.reduce(
            _outlook, fit=self, inverses=inverses, factors=factors, width=width
        )
        # h also changes through H⁻¹, by the ridge itself and by each row's ℓ″.
        change = self.basis.T @ bending @ self.basis + np.diag(self.shares)
        return float(loss), float(slope - np.vdot(self.basis.T @ by_h @ self.basis, change)), forecast


def _outlook(f: Objective, *, fit: RidgeFit, inverses: Array, factors: Array) -> tuple[Array, ...]:
    eta, moves = f.predictor(fit.w), moves_along(f.design, fit.basis)
    xp, (n, k, r) = namespace(eta), moves.shape
    # The first column is for this ridge, and the others for the forecast.
    scales = xp.concatenate([xp.ones((r, 1)), inverses], axis=1)
    pulls = fit.pull[:, None] * xp.concatenate([xp.ones((r, 1)), inverses * (factors - 1)[None]], axis=1)
    drift = -matmul(moves.reshape(-1, r), pulls).reshape(n, k, -1).swapaxes(1, 2)
    h = xp.stack([matmul((moves * moves[:, a : a + 1]).reshape(-1, r), scales).reshape(n, k, -1) for a in range(k)], 1)
    h = xp.moveaxis(h, -1, 1)

    packed = xp.concatenate([eta.reshape(n, 1, k), drift[:, :1], h[:, 0]], axis=1)
    loss, change, slope, curvature, by_h, bending = rows.over_rows(_row, f.family, packed, f.y, f.weights)
    slopes = slope[:, None] + xp.einsum("nab,ngb->nga", curvature, drift[:, 1:])
    others = eta.reshape(n, 1, k) + drift[:, 1:] + _step(h[:, 1:], slopes, curvature[:, None])
    forecast = rows.over_points(rows.loss_alone, f.family, others.reshape(n, -1, *eta.shape[1:]), f.y, f.weights)[0]
    shape = (n, *eta.shape[1:], *eta.shape[1:])
    by_h = chain_curvature(f.design, by_h.reshape(shape))
    bending = 0 * by_h if f.family.is_least_squares else chain_curvature(f.design, bending.reshape(shape))
    return loss.sum(), change.sum(), forecast.sum(axis=0), by_h, bending


def _row(family: Family, packed: Array, y: Array, weight: Array) -> tuple[Array, ...]:
    """From η, its drift and h: the left-out loss and its drift, wℓ′, wℓ″, that loss's slope in h, and wℓ″'s drift."""
    eta, drift, h = packed[0], packed[1], packed[2:]

    def loss(eta: Array) -> Array:
        return weight * family.row_loss(eta if family.is_vector else eta[0], y)

    def left_out_loss(eta: Array, h: Array) -> Array:
        return loss(eta + _step(h, jax.grad(loss)(eta), jax.hessian(loss)(eta)))

    value, (by_eta, by_h) = jax.value_and_grad(left_out_loss, (0, 1))(eta, h)
    curvature, bending = jax.jvp(jax.hessian(loss), (eta,), (drift,))
    results = value, (by_eta * drift).sum(), jax.grad(loss)(eta), curvature, (by_h + by_h.T) / 2, bending
    return tuple(jnp.where(weight == 0, 0, result) for result in results)
