"""One run of Newton's method: from a start, on columns of full rank, to the optimum and its information."""

from dataclasses import dataclass, replace

import numpy as np

from jaxglm.arrays import row_squares
from jaxglm.errors import ConvergenceError
from jaxglm.estimation.optimum import Optimum, require_finite_start
from jaxglm.families import rows
from jaxglm.inference.rank import Basis, column_basis, whitened
from jaxglm.objectives.objective import Derivatives, Objective, total_weight
from jaxglm.solvers.expansions import Expansion
from jaxglm.solvers.iteration import Probe, State, run
from jaxglm.solvers.plateaus import survey
from jaxglm.solvers.quasi_newton import QuasiNewton, regression_start, warm_start
from jaxglm.solvers.repeated import compiled_start
from jaxglm.solvers.solution import Status


@dataclass(frozen=True)
class Descent:
    """With a whitener, the provider works in a basis of orthonormal columns, and not on f's own."""

    f: Objective
    free: np.ndarray
    provider: QuasiNewton
    first: Probe
    whitener: np.ndarray | None = None
    steps: int = 0  # that led to `first`

    def to_given(self, params: np.ndarray) -> np.ndarray:
        """The provider's flat parameters, or columns of them, as f's."""
        if self.whitener is None or not params.size:
            return params if self.whitener is None else np.zeros((len(self.free), *params.shape[1:]))
        return (self.whitener @ params.reshape(self.whitener.shape[1], -1)).reshape(-1, *params.shape[1:])

    def past_plateaus(self, state: State, max_steps: int) -> State:
        """A user's loss may level off without a minimum. Looking costs passes, so only a suspicious end gets a look."""
        provider, at, memory = self.provider, state.at, state.at.memory
        has_faded = memory.sizes.curvature < 1e-3 * self.first.memory.sizes.curvature
        is_suspicious = has_faded or state.steps > 15 or memory.inverse is None
        if state.status != Status.CONVERGED or state.steps > max_steps or not is_suspicious:
            return state
        here = Expansion.formed(at.value, at.gradient, memory.hessian.matrix, memory.sizes.loss)
        path = at.params, at.value, at.direction, provider.free, self.first.params
        around = survey(lambda w: provider.derivatives(w, None)[:2], here, *path)
        if around.is_level and not here.diagonal.any():
            raise ConvergenceError("The loss is level all around the coefficients. Pass a start= nearer to the data.")
        if not around.decrease:
            return state
        onward = run(provider, provider(at.params + around.move, None), max_steps - state.steps - 1)
        return self.past_plateaus(onward._replace(steps=state.steps + onward.steps + 1), max_steps)

    def optimum(self, state: State) -> Optimum:
        """From a state that has converged."""
        f, provider, memory = self.f, self.provider, state.at.memory
        params, loss = self.to_given(state.params), state.at.value - state.at.decrement / 2
        if f.has_ridge:
            loss -= f.ridge(params.reshape(provider.shape)).ravel() @ params**2 / 2
        inverse, pearson, order = memory.inverse, memory.sizes.pearson, rows.information(f.family)
        if memory.order is not order and (provider.needs_information or f.family.estimates_dispersion):
            _, _, hessian, sizes = provider.derivatives(state.params, order)
            assert hessian is not None
            inverse, pearson = hessian.inverse(provider.free), sizes.pearson
        factor, inflation = None, np.inf
        if provider.needs_information and inverse is not None:
            factor = self.to_given(inverse.factor())
            if self.whitener is None:
                inflation = (row_squares(factor) * memory.hessian.diagonal).max()
        return Optimum(f, params, float(loss), float(pearson), self.steps + state.steps, self.free, factor, inflation)


def descent_from(
    start: np.ndarray, provider: QuasiNewton, shift: np.ndarray, may_sample: bool, max_steps: int = 0
) -> Descent:
    """A well-conditioned Hessian proves full rank, so most data need no other test.

    Up to `max_steps` may be taken on the way to the first probe.
    """
    f, free = provider.f, provider.free
    if may_sample and (opening := warm_start(provider, start)):
        return Descent(f, free, *opening)
    if may_sample and (solved := compiled_start(provider, start, max_steps)):
        return Descent(f, free, provider, solved[0], steps=solved[1])
    start = regression_start(provider, start)
    derivatives = provider.derivatives(start)
    require_finite_start(derivatives)
    if first := provider.opening(start, derivatives):
        return Descent(f, free, provider, first)
    return _on_independent_columns(start, derivatives, provider, shift, may_sample)


def _on_independent_columns(
    start: np.ndarray, derivatives: Derivatives, provider: QuasiNewton, shift: np.ndarray, may_sample: bool
) -> Descent:
    """Aliased columns are held at 0, and nearly dependent ones are made orthonormal."""
    f, by_column = provider.f, provider.free.reshape(len(shift), -1)
    columns = np.asarray(by_column.any(axis=1))
    has_same_classes = (by_column[columns] == by_column[columns][:1]).all()
    if f.has_ridge or not has_same_classes:
        return Descent(f, provider.free, provider, provider.probe(start, derivatives, rows.observed, None))

    kept, whitener = column_basis(f.design, f.weights, shift, columns, _as_gram(f, start, derivatives))
    free, start_by_column = (by_column & kept[:, None]).ravel(), start.reshape(by_column.shape)
    if whitener is not None:
        orthonormal = replace(f, design=whitened(f.design, Basis(kept, whitener)), intercept=False, l2=0.0)
        shape = (whitener.shape[1], *provider.shape[1:])
        provider = replace(provider, f=orthonormal, shape=shape, free=by_column[kept].ravel())
        start = np.linalg.solve(whitener[kept], start_by_column[kept]).ravel()
        return Descent(f, free, provider, provider(start, None), whitener)
    provider = replace(provider, free=free)
    if start_by_column[~kept].any():
        return descent_from(start * free, provider, shift, may_sample)
    if may_sample and (opening := warm_start(provider, start)):
        return Descent(f, free, *opening)
    return Descent(f, free, provider, provider.probe(start, derivatives, rows.observed, None))


def _as_gram(f: Objective, start: np.ndarray, derivatives: Derivatives) -> np.ndarray | None:
    """Where every row has the same ℓ″, as at the null model, the Hessian is a multiple of the Gram matrix."""
    level = f.offset is None and not start[int(f.intercept) :].any() and not f.family.is_vector
    if f.family.is_least_squares or (f.family.canonical and level and derivatives.sizes.curvature > 1e-100):
        assert derivatives.hessian is not None
        return derivatives.hessian.matrix * (total_weight(f) / derivatives.sizes.curvature)
    return None
