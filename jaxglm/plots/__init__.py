"""Pictures of plain arrays. Each function takes a matplotlib axis, or makes one, and returns it."""

from jaxglm.plots.boundaries import decision_boundary
from jaxglm.plots.curvature import spectral_density, spectrum, witness
from jaxglm.plots.descent import final_losses, loss_curves, solver_paths, step_size_map

__all__ = [
    "decision_boundary",
    "final_losses",
    "loss_curves",
    "solver_paths",
    "spectral_density",
    "spectrum",
    "step_size_map",
    "witness",
]
