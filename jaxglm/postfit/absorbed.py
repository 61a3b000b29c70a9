"""What a model keeps of its absorbed effects, and what it cannot answer with them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxglm.errors import InputError
from jaxglm.postfit.predictions import Limit

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM


class Absorbed(NamedTuple):
    """The first three are a `Predictor`'s, for the terms and then the levels."""

    coef: np.ndarray
    null: np.ndarray
    limit: Limit | None
    effects: np.ndarray  # as they are shown
    n_levels: dict[str, int]  # of each factor, among the rows that count
    n_singletons: int  # rows
    n_separated: int
    rows_per_effect: float  # or trials


def absorbed_effects(model: "GLM") -> dict[str, Any]:
    """For each factor after the formula's `|`, a pandas series of its effects by level.

    The first factor holds the intercept, and each other has a common level at 0. An effect is ±inf for a separated
    level, and NaN where the rows do not connect it to those common levels.
    """
    import pandas as pd

    encoder: Any = model.encoder
    if model.absorbed is None:
        raise InputError("The model has no absorbed effects. Name the factors after a bar, as in 'y ~ x | firm'.")
    found = {}
    for name, part in encoder.absorbed_columns.items():
        levels = [encoder.variables[index].levels.values for index, _ in encoder.absorbed[name]]
        values = model.absorbed.effects[part]
        if len(levels) == 1:
            found[name] = pd.Series(values, pd.Index(levels[0], name=name), name="effect", copy=True)
        else:  # the columns of a product run through its first variable fastest
            found[name] = pd.Series(values, pd.MultiIndex.from_product(levels[::-1]), name="effect").dropna()
            found[name] = found[name].reorder_levels(list(range(len(levels)))[::-1]).sort_index()
    return found


def refuse_absorbed(model: "GLM", what: str, remedy: str) -> None:
    if model.absorbed is not None:
        raise InputError(
            f"{what} needs the Hessian of all the effects, and absorbed ones have none that is formed. {remedy}, or "
            "fit the factors as terms: C(firm), without the bar."
        )
