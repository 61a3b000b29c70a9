"""What a model keeps of its absorbed effects, and what it cannot answer with them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import InputError, warn
from jaxglm.estimation.limits import Limit

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_FEW_PER_EFFECT = 30


class Absorbed(NamedTuple):
    """Vectors run over the terms and then the levels. The first three are a `Predictor`'s."""

    coef: np.ndarray
    null: np.ndarray | None
    limit: Limit | None
    effects: np.ndarray  # as they are shown
    n_levels: dict[str, int]  # of each factor, among the rows that count
    n_singletons: int  # rows
    n_separated: int
    rows_per_effect: float  # or trials

    def cautions(self, is_binomial: bool) -> list[str]:
        kinds = {"Singletons, alone in a level": self.n_singletons, "Separated, as in a level of 0s": self.n_separated}
        fate = "They are fitted exactly, and do not count towards n_rows or the standard errors."
        notes = [f"{kind}: {count:,} of the rows. {fate}" for kind, count in kinds.items() if count]
        if is_binomial and self.rows_per_effect < _FEW_PER_EFFECT:
            notes.append(
                f"With only {self.rows_per_effect:.3g} outcomes for each absorbed effect, binomial coefficients are "
                f"biased away from 0, by roughly {1 / max(self.rows_per_effect - 1, 1):.0%}, however many groups there "
                "are. Absorb coarser factors, or fit a linear probability model with family='gaussian'."
            )
        return notes


def absorbed_effects(model: "GLM") -> dict[str, Any]:
    """For each factor after the formula's `|`, a pandas series of its effects by level. A separated level's is ±inf.

    The first factor holds the intercept, and each other has a common level at 0.
    """
    import pandas as pd

    encoder: Any = model.encoder
    if model.absorbed is None:
        raise InputError("The model has no absorbed effects. Name the factors after a bar, as in 'y ~ x | firm'.")
    found = {}
    for name, part in encoder.absorbed_columns.items():
        variables = [encoder.variables[index] for index, _ in encoder.absorbed[name]]
        names = [v.columns[0] for v in variables]
        levels = pd.MultiIndex.from_product([v.levels.values for v in variables], names=names)
        values = model.absorbed.effects[part].reshape(levels.levshape[::-1]).T.flatten()
        found[name] = pd.Series(values, levels if len(variables) > 1 else levels.get_level_values(0), name="effect")
    if count := sum(effects.isna().sum() for effects in found.values()):
        warn(f"{count:,} effects are NaN: no rows tie their levels to the commonest ones, or fix the sign of a limit.")
    return found


def refuse_absorbed(model: "GLM", what: str, remedy: str) -> None:
    if model.absorbed is not None:
        raise InputError(
            f"{what} needs the Hessian of every effect, which is never formed for absorbed ones. {remedy}, or fit the "
            "factors as terms: C(firm), without the bar."
        )
