"""The commands and their options."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import jaxglm
from jaxglm.cli.files import Source, require_output
from jaxglm.cli.messages import working
from jaxglm.cli.startup import start

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing Rich would double the time that help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Command(TyperCommand):
    """Typer keeps the last of a repeated option, and drops the others without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not option.multiple:
                ctx.fail(f"{option.opts[0]} is given {count} times, but counts only once. Keep one of them")
        return super().parse_args(ctx, args)


command = app.command(cls=_Command)

# Spelled out because looking them up imports JAX. A test keeps the list complete.
_FAMILIES = (
    "gaussian, binomial, multinomial, poisson, negative_binomial, gamma, inverse_gaussian, tweedie, huber, "
    "quasi_binomial or quasi_poisson."
)


def _column(meaning: str) -> Any:
    return Option(help=meaning, metavar="COLUMN")


def _formula(text: str) -> str:
    if "~" not in text:
        raise typer.BadParameter(f"{text!r} has no ~. Give the file, then a formula between quotes, as in 'y ~ x'")
    return text


Data = Annotated[Path, Argument(metavar="DATA", help="A CSV, TSV or Parquet file, a Parquet folder, or - for stdin.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file that fit --save wrote.")]
Formula = Annotated[str, Argument(metavar="FORMULA", callback=_formula, help="As in 'y ~ x + log(z)', in quotes.")]
Family = Annotated[str, Option(help=_FAMILIES)]
Link = Annotated[str | None, Option(help="Such as probit, in place of the family's usual link.")]
Power = Annotated[float | None, Option(help="Tweedie's variance power.")]
Theta = Annotated[float | None, Option(help="The negative binomial's theta.")]
Threshold = Annotated[float | None, Option(help="Where Huber's loss turns linear.")]
L2 = Annotated[float, Option(help="The ridge penalty on the mean loss.")]
Weights = Annotated[str | None, _column("Each row's weight.")]
Offset = Annotated[str | None, _column("Added to the linear predictor.")]
Exposure = Annotated[str | None, _column("The time or amount over which a count was taken.")]
Trials = Annotated[str | None, _column("The trials of which a binomial response counts the successes.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, '.' or ',', where the file does not show which.")]
Encoding = Annotated[str | None, Option(help="Such as cp1252, for a file that is not UTF-8.")]
Text = Annotated[list[str] | None, _column("Read it as text, so that NA is a level. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Give the result as JSON.")]


def flags() -> set[str]:
    """Every option of every command."""
    commands = typer.main.get_group(app).commands.values()
    return {flag for command in commands for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxglm {jaxglm.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Generalized linear models of the data in a file."""


@command
def fit(
    data: Data,
    formula: Formula,
    *,
    family: Family,
    link: Link = None,
    power: Power = None,
    theta: Theta = None,
    threshold: Threshold = None,
    firth: Annotated[bool, Option("--firth", help="Reduce a binomial model's bias; finite under separation.")] = False,
    intercept: Annotated[bool, Option(help="Whether the model has an intercept.")] = True,
    covariance: Annotated[str, Option(help="auto, classical, HC0 to HC3, or none.")] = "auto",
    max_steps: Annotated[int | None, Option(help="The most steps that the solver may take.")] = None,
    weights: Weights = None,
    offset: Offset = None,
    exposure: Exposure = None,
    trials: Trials = None,
    cluster: Annotated[str | None, _column("Groups of rows that are not independent, for the standard errors.")] = None,
    l1: Annotated[float, Option(help="The lasso penalty on the mean loss.")] = 0.0,
    l2: L2 = 0.0,
    standardize: Annotated[bool, Option("--standardize", help="Penalise as if every column had variance 1.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    save: Annotated[Path | None, Option(help="Write the model here, for predict.")] = None,
    json: Json = False,
) -> None:
    """Fit a model and print its coefficients.

    jaxglm fit penguins.csv 'sex ~ body_mass_g + species' --family binomial
    """
    require_output(save, data)
    start()
    from jaxglm.cli.output import write_model

    source = Source(data, decimal, encoding, text, save)
    with nullcontext() if source.is_parquet else working("Fitting"):  # a stream shows how far each pass is
        model = jaxglm.fit(
            formula,
            source.open(),
            family=family,
            link=link,
            power=power,
            theta=theta,
            threshold=threshold,
            firth=firth,
            intercept=intercept,
            covariance=None if covariance.lower() == "none" else covariance,
            max_steps=max_steps,
            weights=weights,
            offset=offset,
            exposure=exposure,
            trials=trials,
            cluster=cluster,
            l1=l1,
            l2=l2,
            standardize=standardize,
        )
    # A closed pipe must not cost the saved model, nor a full disk the table.
    try:
        if save is not None:
            model.save(save)
    finally:
        write_model(model, flags(), json=json)


@command
def predict(
    model: Model,
    data: Data,
    *,
    keep: Annotated[list[str] | None, _column("Copy a column, such as an ID, into the result. Repeatable.")] = None,
    offset: Annotated[str | None, _column("Or a number, in place of the column that the fit used.")] = None,
    exposure: Annotated[str | None, _column("Or a number, in place of the column that the fit used.")] = None,
    linear: Annotated[bool, Option("--linear", help="Add the linear predictor, such as the log-odds.")] = False,
    interval: Annotated[float | None, Option(metavar="LEVEL", help="Add the mean's confidence interval: 0.95.")] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the result here, not to stdout.")] = None,
    json: Json = False,
) -> None:
    """Predict every row of a file, as CSV.

    jaxglm predict model.json penguins.csv --keep island
    """
    require_output(output, model, data)
    start()
    from jaxglm.cli.output import write_table
    from jaxglm.cli.predictions import predictions

    source = Source(data, decimal, encoding, text, output)
    with working("Predicting"):
        table = predictions(
            jaxglm.load(model), source, keep=keep or [], linear=linear, level=interval, offset=offset, exposure=exposure
        )
    write_table(table, output, json=json)


@command
def sweep(
    data: Data,
    formula: Formula,
    *,
    family: Family,
    link: Link = None,
    power: Power = None,
    theta: Theta = None,
    threshold: Threshold = None,
    weights: Weights = None,
    offset: Offset = None,
    exposure: Exposure = None,
    trials: Trials = None,
    l2: L2 = 0.0,
    step_size: Annotated[
        list[float] | None, Option(help="Repeatable. By default, a range that the curvature suggests.")
    ] = None,
    steps: Annotated[int, Option(help="How many steps each run takes.")] = 500,
    optimizer: Annotated[str, Option(help="sgd, momentum, adam, adagrad or rmsprop.")] = "sgd",
    batch_size: Annotated[int | None, Option(help="The rows in each step. By default, all.")] = None,
    standardize: Annotated[bool, Option("--standardize", help="Give every column mean 0 and variance 1.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    plot: Annotated[Path | None, Option(help="Draw the losses in this .png, .svg or .pdf file.")] = None,
    json: Json = False,
) -> None:
    """Run gradient descent at many step sizes, and compare them.

    jaxglm sweep penguins.csv 'sex ~ body_mass_g' --family binomial --standardize
    """
    require_output(plot, data)
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    start()
    from jaxglm.cli import sweeping
    from jaxglm.cli.output import write
    from jaxglm.inputs.intake import intake

    factory = sweeping.optimizer_named(optimizer)
    table = Source(data, decimal, encoding, text, plot).open()
    problem = intake(formula, table, weights=weights, offset=offset, exposure=exposure, trials=trials)
    f, zeros = sweeping.objective_and_start(
        problem, family, link=link, power=power, theta=theta, threshold=threshold, l2=l2, standardize=standardize
    )
    result = jaxglm.sweep(f, zeros, step_size, steps=steps, optimizer=factory, batch_size=batch_size)
    try:
        if plot is not None:
            sweeping.draw(result, plot)
    finally:
        write(sweeping.report(result, json=json) + "\n")


@command
def show(model: Model, *, json: Json = False) -> None:
    """Print a saved model's coefficients."""
    require_output(None, model)
    start()
    from jaxglm.cli.output import write_model

    write_model(jaxglm.load(model), flags(), json=json)


@command
def demo() -> None:
    """Take a short tour of the library."""
    start()
    from jaxglm.demo import main

    main()
