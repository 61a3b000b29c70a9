"""The verdict on convexity, and the search for a violation."""

from jaxglm.analysis.convexity.driver import check_convexity
from jaxglm.analysis.convexity.results import Convexity

__all__ = ["Convexity", "check_convexity"]
