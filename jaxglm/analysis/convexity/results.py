"""What a convexity check returns."""

import math
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxglm import plots
from jaxglm.analysis.spectra import Spectrum
from jaxglm.arrays import PyTree
from jaxglm.errors import InputError, unknown
from jaxglm.plots.axes import Axes


class Witness(NamedTuple):
    """Three points like w0, with middle = (start + end)/2 exactly and f(middle) > (f(start) + f(end))/2."""

    start: PyTree
    middle: PyTree
    end: PyTree


class Finding(NamedTuple):
    """The evidence from one definition of convexity."""

    checked: int
    violations: int  # apparent ones, which rounding or a kink may have caused
    confirmed: bool  # whether one of them led to a chord that refutes

    def __str__(self) -> str:
        if not self.violations:
            return f"no violation in {self.checked:,}"
        verdict = "confirmed by values of f" if self.confirmed else "not confirmed by values of f"
        return f"{self.violations:,} apparent violation{'s' * (self.violations > 1)} in {self.checked:,}, {verdict}"


@dataclass(frozen=True, eq=False, repr=False)
class Convexity:
    proved: bool  # convex over the whole region
    proof: str  # why, or else the operation and the line at which the proof stopped
    strong_convexity: float | None  # a positive lower bound on the Hessian over the region, where one follows
    smoothness: float | None  # an upper bound, which is the Lipschitz constant of the gradient
    witness: Witness | None
    gap: float | None  # f(middle) − (f(start) + f(end))/2
    noise: float | None  # f's rounding error at the witness
    profile: np.ndarray | None  # f at evenly spaced points from the witness's start to its end
    hessian: Finding
    chord: Finding
    tangent: Finding
    min_eigenvalue: float  # of all the Hessians that were tested, w0's among them
    max_eigenvalue: float
    eigenvalues: np.ndarray  # at w0, ascending; above 1,024 parameters, about 200 Lanczos estimates
    evaluated: int  # points
    skipped: int  # those of them at which f was not finite
    _estimate: Spectrum | None  # at w0, above 1,024 parameters

    @property
    def verdict(self) -> str:
        return "proved" if self.proved else "refuted" if self.refuted else "undecided"

    @property
    def refuted(self) -> bool:
        """True proves that f is not convex. False only means that no violation was found."""
        return self.witness is not None

    @property
    def condition_number(self) -> float:
        """`max_eigenvalue` / `min_eigenvalue`, or infinity if the latter is not positive."""
        return math.inf if self.min_eigenvalue <= 0 else self.max_eigenvalue / self.min_eigenvalue

    def plot(self, kind: str | None = None, *, ax: Axes | None = None) -> Axes:
        """The "witness" or the "spectrum" of the Hessian at w0. By default, the witness if there is one."""
        kind = kind or ("witness" if self.refuted else "spectrum")
        if kind == "spectrum":
            if not len(self.eigenvalues):
                raise InputError("The Hessian at w0 is not finite, so it has no spectrum. Check from another w0.")
            return self._estimate.plot(ax=ax) if self._estimate else plots.spectrum(self.eigenvalues, ax=ax)
        if kind != "witness":
            raise unknown("kind of plot", kind, ["witness", "spectrum"])
        if not self.refuted:
            raise InputError("No violation was found, so there is no witness to plot. Plot the 'spectrum' instead.")
        return plots.witness(self.profile, ax=ax)

    def __repr__(self) -> str:
        if self.proved:
            lines = ["Convex over the whole region: proved.", textwrap.indent(self.proof, "  ")]
        elif self.refuted:
            lines = [f"Not convex: f is {self.gap:.3g} above a chord, where its rounding noise is {self.noise:.1g}."]
        else:
            lines = ["Undecided. No violation of convexity found. That is evidence, not a proof."]
            lines.append(f"  The proof stopped: {self.proof}.")
        constants = {"strong convexity": self.strong_convexity, "smoothness": self.smoothness}
        if known := [f"{name} {value:.3g}" for name, value in constants.items() if value is not None]:
            lines.append(f"  constants    {', '.join(known)}")
        lines += [
            f"  Hessians     {self.hessian}",
            f"  chords       {self.chord}",
            f"  tangents     {self.tangent}",
            f"  eigenvalues  {self.min_eigenvalue:.3g} to {self.max_eigenvalue:.3g}, "
            f"condition number {self.condition_number:.3g}" + " (estimates)" * bool(self._estimate),
        ]
        if len(self.eigenvalues):
            lines.append(f"  at w0 alone  {self.eigenvalues[0]:.3g} to {self.eigenvalues[-1]:.3g}")
        if self.skipped:
            lines.append(f"  skipped      {self.skipped:,} of {self.evaluated:,} points, where f is not finite")
        return "\n".join(lines)
