"""Step-size sweeps."""

from jaxglm.analysis.sweeps.driver import sweep
from jaxglm.analysis.sweeps.results import Sweep, Sweeps

__all__ = ["Sweep", "Sweeps", "sweep"]
