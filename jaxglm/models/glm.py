"""The fitted model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from jaxglm.arrays import Array, row_squares
from jaxglm.design.base import Design
from jaxglm.design.views import WithIntercept
from jaxglm.errors import InputError, listing, warn
from jaxglm.families.base import Family
from jaxglm.inference.covariance import Covariance
from jaxglm.inference.likelihood import Statistics
from jaxglm.inputs.problem import INTERCEPT, Encoder, Rows, require_finite
from jaxglm.inputs.responses import EXPOSURE_LINKS, total_offset
from jaxglm.options import require_level
from jaxglm.penalties import Penalty
from jaxglm.postfit import diagnostics, effects, hypotheses, intervals, predictions, profiles, scores, summary
from jaxglm.postfit.absorbed import Absorbed, absorbed_effects
from jaxglm.postfit.predictions import Limit, Predictor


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
    row_options: Mapping[str, Any] = field(default_factory=dict)
    aliased_columns: np.ndarray | None = None
    null_space: np.ndarray | None = None  # this and the tie are those of `Dependencies`
    null_tie: float = 0.0
    limit: Limit | None = None
    covariance_type: str | None = None
    covariance_factor: np.ndarray | None = None  # this and the next two are the parts of a `Covariance`
    covariance_deficit: np.ndarray | None = None
    covariance_blind: np.ndarray | None = None
    n_clusters: tuple[int, ...] = ()  # for each way of clustering
    parameter_error: float | None = None  # the standard error of the family's own parameter, if it was estimated
    statistics: Statistics = field(default_factory=Statistics)
    rank: int = 0
    penalties: Mapping[str, float] = field(default_factory=dict)
    penalty: Penalty | None = None  # its terms that curve, for each column and for the summed loss
    l2_criterion: str = ""  # "leave-one-out" or "folds", if l2="auto" chose it
    on_bound: np.ndarray | None = None  # which coefficients, if the fit had bounds
    firth: bool = False
    method: str = ""  # what gave the coefficients, if `fit` did not
    steps: int = 0
    fingerprint: int = 0
    column_marks: np.ndarray | None = None  # a checksum for each column of an array, which has no names to go by
    absorbed: Absorbed | None = None

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def terms(self) -> np.ndarray:
        return np.array([INTERCEPT] * self.intercept + list(self.encoder.terms), object)

    @property
    def coef(self) -> np.ndarray:
        """A separated term shows as ±inf, or as NaN where the data do not fix its sign."""
        return self.finite_coef if self.limit is None else self.finite_coef + self.limit.signs

    @property
    def is_aliased(self) -> np.ndarray:
        """For each term."""
        return np.zeros(len(self.finite_coef), bool) if self.aliased_columns is None else self.aliased_columns

    @property
    def aliased(self) -> list[str]:
        """The terms that are combinations of others. Tables show them as NaN; `coef` has 0, so that X·coef is η."""
        return self.terms_with(self.is_aliased)

    @property
    def separated(self) -> list[str]:
        """The terms that have no finite estimate."""
        return [] if self.limit is None else self.terms_with(self.limit.signs)

    def terms_with(self, marks: np.ndarray) -> list[str]:
        """The terms that have a marked coefficient."""
        return self.terms[marks.reshape(len(self.finite_coef), -1).any(axis=1)].tolist() if marks.any() else []

    @property
    def estimated(self) -> np.ndarray:
        """Which coefficients are not fixed at 0, on a bound or infinite."""
        estimated = np.isfinite(self.coef) & (True if self.on_bound is None else ~self.on_bound)
        estimated[self.is_aliased] = False
        if estimated.ndim > 1 and not self.penalised:
            estimated[:, 0] = False
        return estimated

    @property
    def is_held(self) -> np.ndarray:
        """Which of the others are finite: those of aliased terms, of the first class, and those on a bound."""
        return ~self.estimated & np.isfinite(self.coef)

    @property
    def l1(self) -> float:
        return self.penalties.get("l1", 0.0)

    @property
    def l2(self) -> float:
        return self.penalties.get("l2", 0.0)

    @property
    def penalised(self) -> bool:
        return any(self.penalties.values())

    @property
    def covariance_parts(self) -> Covariance | None:
        if self.covariance_factor is None:
            return None
        return Covariance(self.covariance_factor, self.covariance_deficit, self.covariance_blind)

    @property
    def covariance(self) -> np.ndarray | None:
        """Of `coef.ravel()`."""
        if (parts := self.covariance_parts) is None:
            return None
        matrix = parts.factor @ parts.factor.T - (0 if parts.deficit is None else parts.deficit @ parts.deficit.T)
        unknown = np.isnan(np.asarray(self.std_errors)).ravel()
        matrix[unknown] = matrix[:, unknown] = np.nan
        return matrix

    @property
    def std_errors(self) -> np.ndarray | None:
        if (parts := self.covariance_parts) is None:
            return None
        return np.where(self.estimated, parts.errors(row_squares).reshape(self.finite_coef.shape), np.nan)

    @property
    def test_statistics(self) -> np.ndarray | None:
        """z, or t with clusters or an estimated dispersion. A penalised fit has none."""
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

    def critical_value(self, level: float, *, for_means: bool = False) -> float:
        """How many standard errors a two-sided interval reaches."""
        from scipy.special import stdtrit

        require_level(level)
        self.require_inference(for_means=for_means)
        return float(stdtrit(self.test_df, (1 + level) / 2))

    def require_inference(self, *, for_means: bool = False) -> Covariance:
        """The covariance, if tests and intervals are valid. A ridge's is a posterior's, which will do for means."""
        if for_means and self.l2 and not self.l1 and self.covariance_factor is None:
            raise InputError(
                "A penalty leaves no covariance unless asked. For Laplace intervals pass covariance='classical'."
            )
        if self.l1 or (self.l2 and not for_means):
            raise InputError("A penalty biases the coefficients, so tests and intervals do not hold. Refit without it.")
        if self.method:
            raise InputError(f"A {self.method} model has no standard errors. Use fit for tests and intervals.")
        if (parts := self.covariance_parts) is None:
            raise InputError("The model has no covariance. Refit it without covariance=None.")
        return parts

    @property
    def df_residual(self) -> int:
        return self.n_rows - self.rank

    @property
    def test_df(self) -> float:
        """The degrees of freedom of the t distribution of tests and intervals: infinite for z."""
        if self.n_clusters:
            return min(self.n_clusters) - 1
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
        if self.family.name == "zero_inflated_negative_binomial" and self.terms[-1] == "theta: Intercept":
            return float(np.exp(self.coef[-1]))
        return self.family.parameter if self.family.name == "negative_binomial" else None

    @property
    def theta_std_error(self) -> float | None:
        if self.theta is not None and self.family.has_layout and self.std_errors is not None:
            return self.theta * float(self.std_errors[-1])  # the coefficient is log θ
        return self.parameter_error

    def _information_criterion(self, price: float) -> float | None:
        log_likelihood, count = self.log_likelihood, self.statistics.n_parameters
        return None if log_likelihood is None or count is None else price * count - 2 * log_likelihood

    def linear_predictor(
        self, new: Any, *, offset: Any = None, exposure: Any = None, unseen: str = "error"
    ) -> np.ndarray:
        """Xw + offset for each new row: the log-odds, for a logistic model."""
        encoded = self.encode(new, offset, exposure, unseen)
        return encoded.spread(self.over_rows(predictions.linear, encoded))

    def predict(self, new: Any, *, offset: Any = None, exposure: Any = None, unseen: str = "error") -> np.ndarray:
        """The fitted mean of each new row. For a binomial model it is the positive class's probability.

        `unseen` is for a level that the fit did not have: "error", "nan", or the "average" of the fitted levels.
        """
        encoded = self.encode(new, offset, exposure, unseen)
        return encoded.spread(self.over_rows(predictions.mean, encoded))

    def predict_proba(self, new: Any, *, offset: Any = None, exposure: Any = None, unseen: str = "error") -> np.ndarray:
        """Rows × classes, in the order of `classes`."""
        self._require_classes()
        encoded = self.encode(new, offset, exposure, unseen)
        return encoded.spread(self.over_rows(predictions.chances, encoded))

    def classify(self, new: Any, *, offset: Any = None, exposure: Any = None, unseen: str = "error") -> np.ndarray:
        """The most probable label of each new row. An exact tie goes to the first class."""
        classes, encoded = self._require_classes(), self.encode(new, offset, exposure, unseen)
        best = encoded.spread(self.over_rows(predictions.likeliest, encoded))
        known = best == best
        return encoded._replace(complete=known).spread(classes[best[known].astype(np.intp)])

    absorbed_effects = absorbed_effects
    to_frame = summary.to_frame
    cautions = summary.cautions
    wald_test = hypotheses.wald_test
    term_tests = hypotheses.term_tests
    contrast = hypotheses.contrast
    profile_intervals = profiles.profile_intervals
    mean_intervals = intervals.mean_intervals
    prediction_intervals = intervals.prediction_intervals
    marginal_effects = effects.marginal_effects
    average_predictions = effects.average_predictions
    plot_effects = effects.plot_effects
    score = scores.score
    residuals = diagnostics.residuals
    leverage = diagnostics.leverage
    leave_one_out = diagnostics.leave_one_out
    as_function = predictions.as_function
    cooks_distance = diagnostics.cooks_distance
    plot_residuals = diagnostics.plot_residuals
    plot_calibration = diagnostics.plot_calibration

    def encode(self, new: Any, offset: Any = None, exposure: Any = None, unseen: str = "error", **columns: Any) -> Rows:
        """New data as a design without the intercept, with the offsets that the fit had and any other row options."""
        if isinstance(new, Rows):
            return new
        columns |= {"offset": self.row_option("offset", offset), "exposure": self.row_option("exposure", exposure)}
        if exposure is not None and self.family.link not in EXPOSURE_LINKS:
            raise InputError(f"exposure= needs the log link, not {self.family.link!r}.")
        return self.encoder.encode(new, {name: value for name, value in columns.items() if value is not None}, unseen)

    def row_option(self, name: str, given: Any) -> Any:
        """What is given for these rows, or else the name of the column that the fit read, if it had this option."""
        if given is None and name in self.row_options and self.row_options[name] is None and name != "cluster":
            raise InputError(
                f"The model was fitted with {name}=, so this needs {name}= too. Pass it for these rows, or "
                f"{name}={0 if name == 'offset' else 1} to leave it out."
            )
        return self.row_options.get(name) if given is None else given

    def design_of(self, encoded: Rows) -> Design:
        return WithIntercept(encoded.design) if self.intercept else encoded.design

    @cached_property
    def predictor(self) -> Predictor:
        if self.absorbed is not None:
            return Predictor(self.family, self.absorbed.coef, self.absorbed.limit, self.absorbed.null, self.null_tie)
        null = None if self.null_space is None else self.null_space.sum(axis=1)
        return Predictor(self.family, self.finite_coef, self.limit, null, self.null_tie)

    def over_rows(self, function: Callable[..., Array], encoded: Rows, **shared: Any) -> np.ndarray:
        """`function(block, offset, predictor, **shared)` for every row, and the cause of any NaN."""
        design, offset = self.design_of(encoded), total_offset(encoded.columns)
        shared.setdefault("width", self.predictor.coef[0].size)
        values = np.require(design.map(function, offset, predictor=self.predictor, **shared), None, ("C", "W"))
        if math.isnan(values.min(initial=0)) and (count := self.count_undetermined(encoded)):
            warn(f"{count:,} of {len(values):,} rows cannot be estimated, and get NaN. {self.why_undetermined()}")
        return values

    def count_undetermined(self, encoded: Rows) -> int:
        """How many of these rows the fitted ones say nothing about. Rows that are not finite are refused."""
        count = int(self.design_of(encoded).reduce(predictions.count_undetermined, predictor=self.predictor))
        if count:
            require_finite(encoded.design, self.encoder.terms)
        return count

    def why_undetermined(self, subject: str = "They depend") -> str:
        if not (terms := self.aliased + self.separated + list(self.absorbed.n_levels if self.absorbed else ())):
            return "The linear predictor overflows."
        return f"{subject} on {listing(terms)} in a way that the fitted rows do not determine."

    def why_no_error(self) -> str:
        """The cause of a NaN from the model's sandwich, and the remedy."""
        if not self.n_clusters:
            return (
                "Each depends on a row of leverage 1, or only on rows that are fitted exactly, whose residuals show no "
                "scatter. Merge rare levels, or use covariance='classical'."
            )
        cause = "Each depends on what a single cluster determines, where the residuals cancel"
        if self.covariance_deficit is not None:
            cause += ", or clustering in several ways makes its variance negative"
        return f"{cause}. Use finer clusters for these, or leave out the terms that single one out."

    def _require_classes(self) -> np.ndarray:
        if self.classes is None:
            raise InputError(f"A {self.family.name} model has no classes. Call predict for its fitted means.")
        return self.classes

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `jaxglm.load`."""
        from jaxglm.storage.model_files import save

        save(self, path)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)
