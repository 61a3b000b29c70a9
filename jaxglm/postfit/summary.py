"""The coefficient table, as columns, as text and as HTML."""

import html
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.families.lookup import parameter_option
from jaxglm.text import printable

if TYPE_CHECKING:
    from jaxglm.models.glm import GLM

_MOST_ROWS = 200
_LABELS = ("class", "term")


def columns(model: "GLM", level: float = 0.95) -> dict[str, np.ndarray]:
    """One row for each coefficient; the baseline class of a multinomial model has none."""
    table: dict[str, Any] = {"coef": model.coef}
    if model.std_errors is not None:
        table["std_error"] = model.std_errors
    if model.test_statistics is not None:
        table["z" if np.isinf(model.test_df) else "t"] = model.test_statistics
        table["p_value"] = model.p_values
        table["lower"], table["upper"] = np.moveaxis(model.confidence_intervals(level), -1, 0)
    if model.coef.ndim == 1:
        return {"term": model.terms, **table}
    assert model.classes is not None
    first = int(not model.coef[:, 0].any())
    classes = model.classes[first:]
    labels = {"class": np.repeat(classes, len(model.terms)), "term": np.tile(model.terms, len(classes))}
    return labels | {name: values[:, first:].T.ravel() for name, values in table.items()}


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
    table = (
        f"<table><thead>{row('th', header)}</thead><tbody>{''.join(row('td', cells) for cells in body)}</tbody></table>"
    )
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
        details.append(f"{option} = {family.parameter:.6g}")
    details += [f"{name} = {value:g}" for name, value in model.penalties.items() if value]
    details += ["Firth's bias reduction"] * model.firth
    lines = [", ".join([f"{model.method or family.name} model of {model.response_name}", *details])]
    if model.classes is not None and family.is_binomial:
        lines.append(f"positive class: {model.classes[1]}")
    elif model.classes is not None and not model.coef[:, 0].any():
        lines.append(f"baseline class: {model.classes[0]}")
    dropped = f" ({model.n_dropped:,} more dropped for missing values)" if model.n_dropped else ""
    errors = f", {model.covariance_type} standard errors" if model.covariance_type else ""
    return [*lines, f"{model.n_rows:,} rows{dropped}{errors}"]


def _footer(model: "GLM", hidden: int) -> list[str]:
    groups = [
        {
            "deviance": model.deviance,
            "null deviance": model.null_deviance,
            "dispersion": model.dispersion if model.family.estimates_dispersion else None,
            "R²": model.r_squared,
        },
        {"log-likelihood": model.log_likelihood, "AIC": model.aic, "BIC": model.bic},
    ]
    lines = [", ".join(f"{name} {value:.6g}" for name, value in g.items() if value is not None) for g in groups]
    more = [f"{hidden:,} more rows: see .to_frame()"] if hidden else []
    return [*more, *filter(None, lines), *model.cautions()]
