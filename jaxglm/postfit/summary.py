"""What a model shows of itself: its coefficient table and the cautions, as a data frame, as text and as HTML."""

import html
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.arrays import per_row
from jaxglm.errors import InputError, listing, warn
from jaxglm.families.builtin import FIRTH_FAMILIES
from jaxglm.families.lookup import parameter_option
from jaxglm.inputs.term_lookup import baselines, whole_terms
from jaxglm.postfit.reading import have_same_rows
from jaxglm.text import printable

if TYPE_CHECKING:
    import pandas as pd

    from jaxglm.models.glm import GLM

_MOST_ROWS = 200
_LABELS = ("class", "term")


def to_frame(model: "GLM", level: float = 0.95, *, exponentiate: bool = False) -> "pd.DataFrame":
    """The coefficient table as a pandas data frame.

    `exponentiate` gives odds ratios, risk ratios or relativities, and a row of 1 for each factor's baseline.
    """
    import pandas as pd

    table = columns(model, level, exponentiate)
    return pd.DataFrame(table).set_index([name for name in _LABELS if name in table])


def compare(*models: "GLM", exponentiate: bool = False, **named: "GLM") -> "pd.DataFrame":
    """Models side by side, as a data frame: each term's coefficient, error and p-value, then how well they fit.

    Give them in order, or by name. `exponentiate` is as for `to_frame`.

    >>> from jaxglm import fit
    >>> data = {"x": [0, 0, 1, 1], "y": [2, 4, 5, 7]}
    >>> table = compare(flat=fit("y ~ 1", data, family="poisson"), sloped=fit("y ~ x", data, family="poisson"))
    >>> table.loc["AIC"].round(2).to_dict("records")
    [{'flat': 18.22, 'sloped': 18.18}]
    """
    import pandas as pd

    given = {f"model {number}": model for number, model in enumerate(models, 1)} | named
    if not given or not all(hasattr(model, "statistics") for model in given.values()):
        raise InputError("compare takes models that fit returned, each as an argument: compare(first, second).")
    if not all(have_same_rows(*pair) for pair in pairwise(given.values())):
        warn("The models were fitted on different rows, responses or weights, so their AIC cannot be compared.")
    spellings = dict[tuple[str, ...], str]()  # a:b and b:a share a row

    def of_terms(model: "GLM") -> dict[tuple[str, str], float]:
        table = columns(model, exponentiate=exponentiate)
        labels = [spellings.setdefault(tuple(sorted(term.split(":"))), term) for term in table["term"]]
        if "class" in table:
            labels = [f"{name}: {label}" for name, label in zip(table["class"], labels, strict=True)]
        shown = [figure for figure in ("coef", "std_error", "p_value") if figure in table]
        return {(label, figure): table[figure][row] for row, label in enumerate(labels) for figure in shown}

    def of_fit(model: "GLM") -> dict[tuple[str, str], float]:
        figures = {"rows": model.n_rows} | _deviances(model) | _likelihoods(model)
        return {(name, ""): float(value) for name, value in figures.items() if value is not None}

    parts = [pd.DataFrame({name: part(model) for name, model in given.items()}) for part in (of_terms, of_fit)]
    return pd.concat(part for part in parts if len(part)).rename_axis(["term", "figure"])


def columns(model: "GLM", level: float = 0.95, exponentiate: bool = False) -> dict[str, np.ndarray]:
    """One row for each coefficient; the baseline class of a multinomial model has none."""
    table: dict[str, Any] = {"coef": np.where(per_row(model.is_aliased, model.coef), np.nan, model.coef)}
    if model.std_errors is not None:
        table["std_error"] = model.std_errors
    if model.test_statistics is not None:
        table["z" if np.isinf(model.test_df) else "t"] = model.test_statistics
        table["p_value"] = model.p_values
        table["lower"], table["upper"] = np.moveaxis(model.confidence_intervals(level), -1, 0)
    terms, table = _as_ratios(model, table) if exponentiate else (model.terms, table)
    if model.coef.ndim == 1:
        return {"term": terms, **table}
    assert model.classes is not None
    first = int(not model.coef[:, 0].any())
    classes = model.classes[first:]
    labels = {"class": np.repeat(classes, len(terms)), "term": np.tile(terms, len(classes))}
    return labels | {name: values[:, first:].T.ravel() for name, values in table.items()}


def _as_ratios(model: "GLM", table: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The terms and the table, exponentiated and with the baseline levels. Errors are by the delta method."""
    if model.family.link not in (None, "log", "logit", "cloglog", "softmax") and "log" not in model.response_name:
        raise InputError(
            f"With the {model.family.link} link, exp(coef) is not a ratio of anything. Leave exponentiate out, "
            "or see marginal_effects."
        )
    with np.errstate(over="ignore"):
        table = table | {name: np.exp(table[name]) for name in ("coef", "lower", "upper") if name in table}
    if "std_error" in table:
        table["std_error"] = table["std_error"] * table["coef"]
    found = baselines(model.encoder, model.intercept)
    labels, places = list(found), list(found.values())
    table = {name: np.insert(values, places, 1 if name == "coef" else np.nan, 0) for name, values in table.items()}
    return np.insert(model.terms, places, labels), table


def as_text(model: "GLM", most_rows: int | None = _MOST_ROWS) -> str:
    cells, hidden = _cells(model, most_rows)
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, title: str, width: int) -> str:
        padding = " " * (width - _width(cell))
        return cell + padding if title in (*_LABELS, "") else padding + cell

    lines = ["  ".join(map(padded, row, cells[0], widths)).rstrip() for row in cells]
    return "\n".join(map(printable, [*_heading(model), "", *lines, "", *_footer(model, hidden)])).rstrip()


def as_html(model: "GLM") -> str:
    def escaped(text: str) -> str:
        return html.escape(printable(text)).replace("$", "<span>$</span>")  # notebooks typeset what is between two

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    (header, *body), hidden = _cells(model, _MOST_ROWS)
    heading, footer = ("<br>".join(map(escaped, lines)) for lines in (_heading(model), _footer(model, hidden)))
    rows = "".join(row("td", cells) for cells in body)
    table = f"<table><thead>{row('th', header)}</thead><tbody>{rows}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>{table}<p>{footer}</p></div>'


def _width(text: str) -> int:
    """In a terminal, where a Chinese character takes two places and a combining accent none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _cells(model: "GLM", most_rows: int | None) -> tuple[list[list[str]], int]:
    """The header and the rows, and how many more rows there are."""
    table = columns(model)
    remarks = dict.fromkeys(model.aliased, "aliased") | dict.fromkeys(model.separated, "separated")
    if model.on_bound is not None:
        remarks |= dict.fromkeys(model.terms_with(model.on_bound), "on a bound")
    titles = {"std_error": "std error", "p_value": "p", "lower": "2.5%", "upper": "97.5%"}
    formats = {"z": ".2f", "t": ".2f", "p_value": ".3g"}

    def cell(name: str, value: Any) -> str:
        if name in _LABELS:
            return printable(value)
        return "" if np.isnan(value) and name != "coef" else format(value + 0.0, formats.get(name, ".6g"))

    body = [
        [*(cell(name, values[index]) for name, values in table.items()), remarks.get(term, "")]
        for index, term in enumerate(table["term"][:most_rows])
    ]
    return [[*(titles.get(name, name) for name in table), ""], *body], len(table["term"]) - len(body)


def _heading(model: "GLM") -> list[str]:
    family = model.family
    details = [f"{family.link} link"] if family.is_builtin else []
    if option := parameter_option(family):
        error = "" if model.parameter_error is None else f" (std error {model.parameter_error:.6g})"
        details.append(f"{option} = {family.parameter:.6g}{error}")
    details += [f"{name} = {value:g}" for name, value in model.penalties.items() if value]
    if model.l2_criterion:
        details.append(f"chosen by {model.l2_criterion}")
    if model.firth:
        details.append("Firth's bias reduction")
    lines = [", ".join([f"{model.method or family.name} model of {model.response_name}", *details])]
    if model.classes is not None and family.is_binomial:
        lines.append(f"positive class: {model.classes[1]}")
    elif model.classes is not None and family.has_layout:
        lines.append(f"levels: {' < '.join(map(str, model.classes))}")
    elif model.classes is not None and not model.coef[:, 0].any():
        lines.append(f"baseline class: {model.classes[0]}")
    if absorbed := model.absorbed:
        factors = (f"{name} ({count:,} levels)" for name, count in absorbed.n_levels.items())
        lines.append(f"absorbed: {', '.join(factors)}")
    dropped = f" ({model.n_dropped:,} more dropped for missing values)" if model.n_dropped else ""
    errors = f", {model.covariance_type} standard errors" if model.covariance_type else ""
    if model.n_clusters:
        names = model.row_options["cluster"] or ["the given labels"] * len(model.n_clusters)
        ways = zip([names] if isinstance(names, str) else names, model.n_clusters, strict=True)
        errors = ", standard errors clustered by " + " and ".join(f"{way} ({count:,} clusters)" for way, count in ways)
    return [*lines, f"{model.n_rows:,} rows{dropped}{errors}"]


def _deviances(model: "GLM") -> dict[str, float | None]:
    dispersion = model.dispersion if model.family.estimates_dispersion else None
    deviances = {"deviance": model.deviance, "null deviance": model.null_deviance}
    return deviances | {"dispersion": dispersion, "R²": model.r_squared}


def _likelihoods(model: "GLM") -> dict[str, float | None]:
    return {"log-likelihood": model.log_likelihood, "AIC": model.aic, "BIC": model.bic}


def _footer(model: "GLM", hidden: int) -> list[str]:
    lines = [f"{hidden:,} more rows: see .to_frame()"] if hidden else []
    for figures in (_deviances(model), _likelihoods(model)):
        lines.append(", ".join(f"{name} {value:.6g}" for name, value in figures.items() if value is not None))
    return [*filter(None, lines), *cautions(model)]


def cautions(model: "GLM") -> list[str]:
    """Which terms are aliased, separated or without a standard error, and why."""
    notes = []
    if model.aliased:
        notes.append(
            f"Aliased: {listing(model.aliased)}. Each is {_why_aliased(model)}, so it is not estimated, and the other "
            "coefficients are those of the model without it. Remove it, or the terms that it repeats."
        )
    if model.separated and model.family.predictors:
        notes.append(
            f"On the boundary: the likelihood is greatest with no finite value for {listing(model.separated)}. "
            "The other terms are those of that limit. For finite values, merge rare levels or give that predictor "
            "fewer terms."
        )
    elif model.separated:
        firth = " or firth=True" if model.family.name in FIRTH_FAMILIES else ""
        remedy = "merge rare levels" if model.absorbed else f"merge rare levels, or pass l2={firth}"
        notes.append(
            f"Partial separation: {listing(model.separated)} can predict some rows perfectly and have no finite "
            f"estimate. The other terms are unaffected. For finite values {remedy}."
        )
    if model.absorbed:
        notes += model.absorbed.cautions(model.family.is_binomial)
    if (parts := model.covariance_parts) and parts.has_gaps:
        missing = model.terms_with(model.estimated & np.isnan(np.asarray(model.std_errors)))
        if missing:
            notes.append(f"No standard error for {listing(missing)}. {model.why_no_error()}")
    return notes


def _why_aliased(model: "GLM") -> str:
    if model.null_space is None:
        return "redundant"
    involved, terms = model.null_space.any(axis=1) & ~model.is_aliased, whole_terms(model.encoder, model.intercept)
    constants = np.setdiff1d(np.flatnonzero(involved), [place for places in terms.values() for place in places])
    partners = [*model.terms[constants], *(name for name, places in terms.items() if involved[places].any())]
    partners += list(model.absorbed.n_levels if model.absorbed else ())
    return f"a combination of {listing(partners, 50)}" if partners else "0 in every row"
