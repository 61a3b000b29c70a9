"""The fitted model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError, listing
from jaxglm.families import rows
from jaxglm.families.base import Family
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.inference.likelihood import Statistics
from jaxglm.inputs.problem import INTERCEPT, Encoder, Rows, require_finite
from jaxglm.inputs.responses import EXPOSURE_LINKS, total_offset
from jaxglm.postfit import diagnostics, effects, hypotheses, intervals, profiles


class Limit(NamedTuple):
    """Partial separation: the coefficients go to infinity along `direction`."""

    direction: np.ndarray
    tie: float  # |x·direction| up to this is rounding
    signs: np.ndarray  # ±inf or NaN for each coefficient that does not stay finite, else 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLM:
    """A fitted linear model. It is immutable and holds no training rows.

    `terms`, `coef`, `std_errors` and `p_values` are aligned, with the intercept first. A multinomial model's
    are terms × classes. A figure that the model does not define is None.
    """

    family: Family
    encoder: Encoder
    intercept: bool
    finite_coef: np.ndarray  # `coef`, except that separated terms hold their finite part
    n_rows: int
    classes: np.ndarray | None = None
    n_dropped: int = 0
    response_name: str = "y"
    # The row options of the fit, each with its column's name if it was given by name.
    row_options: Mapping[str, str | None] = field(default_factory=dict)
    aliased_columns: np.ndarray | None = None
    limit: Limit | None = None
    covariance_type: str | None = None
    covariance_factor: np.ndarray | None = None  # covariance = F Fᵀ
    statistics: Statistics = field(default_factory=Statistics)
    rank: int = 0
    penalties: Mapping[str, float] = field(default_factory=dict)
    firth: bool = False
    method: str = ""  # what gave the coefficients, if `fit` did not
    steps: int = 0
    fingerprint: int = 0

    def __post_init__(self) -> None:
        for array in (self.finite_coef, self.classes, self.aliased_columns, self.covariance_factor):
            if array is not None:
                array.flags.writeable = False

    @property
    def terms(self) -> np.ndarray:
        return np.array([INTERCEPT] * self.intercept + list(self.encoder.terms), object)

    @property
    def coef(self) -> np.ndarray:
        """A separated term shows as ±inf, or as NaN where the data do not fix its sign."""
        return self.finite_coef if self.limit is None else self.finite_coef + self.limit.signs

    @property
    def aliased(self) -> list[str]:
        """The terms that are combinations of earlier ones. Their coefficient is 0."""
        found = self.aliased_columns
        return self.terms[found].tolist() if found is not None and found.any() else []

    @property
    def separated(self) -> list[str]:
        """The terms that have no finite estimate."""
        if self.limit is None:
            return []
        return self.terms[self.limit.signs.reshape(len(self.finite_coef), -1).any(axis=1)].tolist()

    @property
    def estimated(self) -> np.ndarray:
        """Which coefficients are neither fixed at 0 nor infinite."""
        estimated = np.isfinite(self.coef)
        if self.aliased_columns is not None:
            estimated[self.aliased_columns] = False
        if self.family.is_multinomial and not self.penalised:
            estimated[:, 0] = False
        return estimated

    @property
    def penalised(self) -> bool:
        return any(self.penalties.values())

    @property
    def covariance(self) -> np.ndarray | None:
        """Of `coef.ravel()`."""
        if self.covariance_factor is None:
            return None
        factor = np.where(self.estimated.reshape(-1, 1), self.covariance_factor, np.nan)
        return factor @ factor.T

    @property
    def std_errors(self) -> np.ndarray | None:
        if self.covariance_factor is None:
            return None
        errors = np.linalg.norm(self.covariance_factor, axis=1).reshape(self.finite_coef.shape)
        return np.where(self.estimated, errors, np.nan)

    @property
    def test_statistics(self) -> np.ndarray | None:
        """z, or t where the dispersion is estimated. A penalised fit has none."""
        if self.covariance_factor is None or self.penalised:
            return None
        with np.errstate(all="ignore"):
            return self.coef / self.std_errors

    @property
    def p_values(self) -> np.ndarray | None:
        from scipy.special import stdtr

        statistics = self.test_statistics
        return None if statistics is None else 2 * stdtr(self.test_df, -abs(statistics))

    def confidence_intervals(self, level: float = 0.95) -> np.ndarray:
        """Wald intervals: `coef`'s shape, then (lower, upper)."""
        margin = self.critical_value(level) * np.asarray(self.std_errors)
        return np.stack([self.coef - margin, self.coef + margin], axis=-1)

    def critical_value(self, level: float) -> float:
        """How many standard errors a two-sided interval reaches."""
        from scipy.special import stdtrit

        if not 0 < level < 1:
            raise InputError(f"level={level} must lie between 0 and 1, as in level=0.95.")
        self.require_inference()
        return float(stdtrit(self.test_df, (1 + level) / 2))

    def require_inference(self) -> np.ndarray:
        """The covariance's factor, if tests and intervals are valid for this model."""
        if self.penalised:
            raise InputError("A penalty biases the coefficients, so tests and intervals do not hold. Refit without it.")
        if self.method:
            raise InputError(f"A {self.method} model has no standard errors. Use fit for tests and intervals.")
        if self.covariance_factor is None:
            raise InputError("The model has no covariance. Refit it without covariance=None.")
        return self.covariance_factor

    def to_frame(self, level: float = 0.95) -> Any:
        """The coefficient table as a pandas data frame."""
        import pandas as pd

        from jaxglm.postfit.summary import columns

        table = columns(self, level)
        return pd.DataFrame(table).set_index([name for name in ("class", "term") if name in table])

    @property
    def df_residual(self) -> int:
        return self.n_rows - self.rank

    @property
    def test_df(self) -> float:
        """The degrees of freedom of the t distribution of tests and intervals: infinite for z."""
        return self.df_residual if self.family.estimates_dispersion else math.inf

    @property
    def log_likelihood(self) -> float | None:
        return self.statistics.log_likelihood

    @property
    def deviance(self) -> float | None:
        return self.statistics.deviance

    @property
    def null_deviance(self) -> float | None:
        return self.statistics.null_deviance

    @property
    def dispersion(self) -> float | None:
        return self.statistics.dispersion

    @property
    def aic(self) -> float | None:
        return self._information_criterion(2)

    @property
    def bic(self) -> float | None:
        return self._information_criterion(math.log(self.n_rows))

    @property
    def r_squared(self) -> float | None:
        """For least squares. Without an intercept it is relative to 0, not to the mean."""
        if not self.family.is_least_squares or self.deviance is None or not self.null_deviance:
            return None
        return 1 - self.deviance / self.null_deviance

    @property
    def theta(self) -> float | None:
        return self.family.parameter if self.family.name == "negative_binomial" else None

    def _information_criterion(self, price: float) -> float | None:
        log_likelihood, count = self.log_likelihood, self.statistics.n_parameters
        return None if log_likelihood is None or count is None else price * count - 2 * log_likelihood

    def linear_predictor(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Xw + offset for each new row: the log-odds, for a logistic model."""
        encoded = self.encode(new, offset, exposure)
        return encoded.spread(self.predictor_of(encoded))

    def predict(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The fitted mean of each new row. For a binomial model it is the positive class's probability."""
        encoded = self.encode(new, offset, exposure)
        return encoded.spread(self.mean_of(self.predictor_of(encoded)))

    def predict_proba(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Rows × classes, in the order of `classes`."""
        encoded = self.encode(new, offset, exposure)
        return encoded.spread(self._probabilities(encoded))

    def classify(self, new: Any, *, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The most probable label of each new row. An exact tie goes to the first class."""
        encoded = self.encode(new, offset, exposure)
        best = self._probabilities(encoded).argmax(axis=1)
        assert self.classes is not None
        return encoded.spread(self.classes[best])

    wald_test = hypotheses.wald_test
    profile_intervals = profiles.profile_intervals
    mean_intervals = intervals.mean_intervals
    prediction_intervals = intervals.prediction_intervals
    marginal_effects = effects.marginal_effects
    residuals = diagnostics.residuals
    leverage = diagnostics.leverage
    cooks_distance = diagnostics.cooks_distance
    plot_residuals = diagnostics.plot_residuals
    plot_calibration = diagnostics.plot_calibration

    def encode(self, new: Any, offset: Any = None, exposure: Any = None, **columns: Any) -> Rows:
        """New data as a design without the intercept, with the offsets that the fit had and any other row options."""
        for name, given in (("offset", offset), ("exposure", exposure)):
            columns[name] = self.row_options.get(name) if given is None else given
            if name in self.row_options and columns[name] is None:
                neutral = 1 if name == "exposure" else 0
                raise InputError(
                    f"The model was fitted with {name}=, so its predictions need it too. "
                    f"Pass {name}= for the new rows, or {name}={neutral} to leave it out."
                )
        if exposure is not None and self.family.link not in EXPOSURE_LINKS:
            raise InputError(f"exposure= needs the log link, not {self.family.link!r}.")
        return self.encoder.encode(new, {name: value for name, value in columns.items() if value is not None})

    def design_of(self, encoded: Rows) -> Design:
        return WithIntercept(encoded.design) if self.intercept else encoded.design

    def predictor_of(self, encoded: Rows) -> np.ndarray:
        design = self.design_of(encoded)
        eta = _times(design, self.finite_coef)
        if not np.isfinite(eta).all():
            require_finite(encoded.design, self.encoder.terms)
        if (offset := total_offset(encoded.columns)) is not None:
            eta = (eta.T + offset).T
        if self.limit is None:
            return eta
        pull = _times(design, self.limit.direction)
        if eta.ndim == 2:  # only the classes that are pulled furthest keep any probability
            pull = pull - pull.max(axis=1, keepdims=True)
        return np.where(abs(pull) > self.limit.tie, np.copysign(np.inf, pull), eta)

    def mean_of(self, eta: np.ndarray) -> np.ndarray:
        if self.family.mean is None or self.family.link == "identity":
            return eta
        return np.array(rows.over_rows(rows.mean, self.family, eta)[0], order="C")

    def _probabilities(self, encoded: Rows) -> np.ndarray:
        if self.classes is None:
            raise InputError(f"A {self.family.name} model has no classes. Call predict for its fitted means.")
        eta = self.predictor_of(encoded)
        if eta.ndim == 2:
            return self.mean_of(eta)
        return np.array(rows.over_rows(rows.both_chances, self.family, eta)[0], order="C")

    def cautions(self) -> list[str]:
        """What a reader of the coefficients must know."""
        notes = []
        if aliased := self.aliased:
            notes.append(
                f"Aliased: {listing(aliased)}. Each is a combination of earlier terms, so its coefficient is 0 "
                "and it has no standard error. Remove it, or the terms that it repeats."
            )
        if separated := self.separated:
            firth = " or firth=True" if self.family.name in FIRTH_FAMILIES else ""
            notes.append(
                f"Partial separation: {listing(separated)} can predict some rows perfectly and have no finite "
                f"estimate. The other terms are unaffected. For finite values merge rare levels, or pass l2={firth}."
            )
        return notes

    def save(self, path: Any) -> None:
        """Write the model as JSON, for `jaxglm.load`."""
        from jaxglm.storage.model_files import save

        save(self, path)

    def __repr__(self) -> str:
        from jaxglm.postfit.summary import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from jaxglm.postfit.summary import as_html

        return as_html(self)


def _times(design: Design, w: np.ndarray) -> np.ndarray:
    return design.map(lambda block: block.dot(w))
