"""The commands and their options."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option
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
    "quasi_binomial, quasi_poisson, ordinal, beta, location_scale, zero_inflated_poisson or "
    "zero_inflated_negative_binomial."
)


def _column(meaning: str) -> Any:
    return Option(help=meaning, metavar="COLUMN")


def _formula(text: str) -> str:
    if "~" not in text:
        raise typer.BadParameter(f"{text!r} has no ~. Give the file, then a formula between quotes, as in 'y ~ x'")
    return text


def _l2(text: str) -> float | str:
    return text if text == "auto" else float(text)


def _bounds(given: list[str] | None) -> Any:
    """From LOW:HIGH for every term, or TERM=LOW:HIGH for some. A side that is left empty has no bound."""
    found: dict[str, Any] = {}
    for text in given or ():
        term, _, pair = text.rpartition("=")
        try:
            low, high = (float(side) if side else None for side in pair.split(":"))
        except ValueError:
            raise typer.BadParameter(f"{text!r} is not like 0: or age=-1:1", param_hint="--bounds") from None
        if term in found or (found and "" in (term, *found)):
            raise typer.BadParameter(f"{text!r} bounds a term a second time", param_hint="--bounds")
        found[term] = low, high
    return found.get("", found or None)


def _formulas(first: str, others: list[str] | None) -> str | dict[str, str]:
    found = {"mean": first}
    for text in others or ():
        name, tilde, terms = text.partition("~")
        if not tilde or name.strip() in found:
            raise typer.BadParameter(f"{text!r} must name a further one, as in 'zero ~ age'", param_hint="--predictor")
        found[name.strip()] = tilde + terms
    return found if others else first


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
Intercept = Annotated[bool, Option(help="Whether the model has an intercept.")]
Standardize = Annotated[bool, Option("--standardize", help="Penalise as if every column had variance 1.")]
Bounds = Annotated[list[str] | None, Option(metavar="[TERM=]LOW:HIGH", help="On coefficients, as in 0:. Repeatable.")]
PenaltyGroups = Annotated[str | None, Option(help="'terms' makes the lasso keep or drop whole terms.")]
Save = Annotated[Path | None, Option(help="Write the model here, for predict.")]
Exponentiate = Annotated[bool, Option("--exponentiate", help="Add exp(coef): odds ratios or relativities.")]
TermTests = Annotated[bool, Option("--term-tests", help="Add a type II Wald test of each whole term.")]
Unseen = Annotated[str, Option(help="For a level that the fit did not have: error, nan or average.")]
Replacement = Annotated[str | None, _column("Or a number, in place of the column that the fit used.")]
StepSizes = Annotated[list[float] | None, Option(help="Repeatable. By default, a range that the curvature suggests.")]
Json = Annotated[bool, Option("--json", help="Give the result as JSON.")]


def flags() -> set[str]:
    """Every option of every command."""
    commands = typer.main.get_group(app).commands.values()
    return {flag for command in commands for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def _for_library(context: Context, *own: str) -> dict[str, Any]:
    """The options that are handed on under their own names: all but the command's `own`, and those about files."""
    left_out = {"data", "formula", "model", "decimal", "encoding", "text", "save", "json", *own}
    return {name: value for name, value in context.params.items() if name not in left_out}


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxglm {jaxglm.__version__}")
        raise typer.Exit


Version = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]


@app.callback()
def _start(version: Version = False) -> None:
    """Generalized linear models of the data in a file."""


@command
def fit(
    context: Context,
    data: Data,
    formula: Formula,
    *,
    family: Family,
    predictor: Annotated[list[str] | None, Option(help="Another's terms, as in 'zero ~ age'. Repeatable.")] = None,
    link: Link = None,
    power: Power = None,
    theta: Theta = None,
    threshold: Threshold = None,
    firth: Annotated[bool, Option("--firth", help="Reduce a binomial model's bias; finite under separation.")] = False,
    intercept: Intercept = True,
    covariance: Annotated[str, Option(help="auto, classical, HC0 to HC3, or none.")] = "auto",
    max_steps: Annotated[int | None, Option(help="The most steps that the solver may take.")] = None,
    weights: Weights = None,
    offset: Offset = None,
    exposure: Exposure = None,
    trials: Trials = None,
    cluster: Annotated[list[str] | None, _column("Groups of rows that are not independent. Repeatable.")] = None,
    l1: Annotated[float, Option(help="The lasso penalty on the mean loss.")] = 0.0,
    l2: Annotated[Any, Option(parser=_l2, metavar="NUMBER", help="The ridge penalty on the mean loss, or auto.")] = 0.0,
    standardize: Standardize = False,
    penalty_groups: PenaltyGroups = None,
    bounds: Bounds = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    save: Save = None,
    exponentiate: Exponentiate = False,
    term_tests: TermTests = False,
    json: Json = False,
) -> None:
    """Fit a model and print its coefficients.

    jaxglm fit penguins.csv 'sex ~ body_mass_g + species' --family binomial
    """
    require_output(save, data)
    opened = start(source := Source(data, decimal, encoding, text, save))
    options = _for_library(context, "predictor", "exponentiate", "term_tests") | {"bounds": _bounds(bounds)}
    options |= {"covariance": None if covariance.lower() == "none" else covariance, "cluster": cluster or None}
    with nullcontext() if source.is_parquet else working("Fitting"):  # a stream shows how far each pass is
        model = jaxglm.fit(_formulas(formula, predictor), opened(), **options)
    _finish(model, save, json=json, exponentiate=exponentiate, term_tests=term_tests)


def _finish(model: Any, save: Path | None, **shown: Any) -> None:
    """A closed pipe must not cost the saved model, nor a full disk the table."""
    from jaxglm.cli.output import write_model

    try:
        if save is not None:
            model.save(save)
    finally:
        write_model(model, flags(), **shown)


@command
def path(
    context: Context,
    data: Data,
    formula: Formula,
    *,
    family: Family,
    link: Link = None,
    power: Power = None,
    theta: Theta = None,
    threshold: Threshold = None,
    intercept: Intercept = True,
    weights: Weights = None,
    offset: Offset = None,
    exposure: Exposure = None,
    trials: Trials = None,
    l1_ratio: Annotated[float, Option(help="From 0, a ridge, to 1, a lasso.")] = 1.0,
    penalties: Annotated[int, Option(help="How many penalties to try.")] = 100,
    min_ratio: Annotated[float | None, Option(help="The smallest penalty, as a share of the largest.")] = None,
    standardize: Standardize = False,
    penalty_groups: PenaltyGroups = None,
    bounds: Bounds = None,
    folds: Annotated[int, Option(help="How many parts of the rows are held out in turn.")] = 5,
    groups: Annotated[str | None, _column("Rows that must stay in one fold.")] = None,
    seed: Annotated[int, Option(help="For the random folds.")] = 0,
    one_se: Annotated[bool, Option("--one-se", help="Take the largest penalty within a standard error.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    save: Save = None,
    json: Json = False,
) -> None:
    """Choose a penalty by cross-validation, and print its model.

    jaxglm path penguins.csv 'body_mass_g ~ .' --family gaussian --standardize
    """
    require_output(save, data)
    table = start(Source(data, decimal, encoding, text, save))()
    result = jaxglm.fit_path(formula, table, **_for_library(context, "one_se") | {"bounds": _bounds(bounds)})
    _finish(result.one_se if one_se else result.best, save, json=json, path=result)


@command
def predict(
    context: Context,
    model: Model,
    data: Data,
    *,
    keep: Annotated[list[str] | None, _column("Copy a column, such as an ID, into the result. Repeatable.")] = None,
    offset: Replacement = None,
    exposure: Replacement = None,
    unseen: Unseen = "error",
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
        table = predictions(jaxglm.load(model), source, **_for_library(context, "output"))
    write_table(table, output, json=json)


@command
def score(
    context: Context,
    model: Model,
    data: Data,
    *,
    weights: Replacement = None,
    offset: Replacement = None,
    exposure: Replacement = None,
    trials: Replacement = None,
    unseen: Unseen = "error",
    decimal: Decimal = None,
    encoding: Encoding = None,
    text: Text = None,
    json: Json = False,
) -> None:
    """Say how well a saved model predicts the response in a file.

    jaxglm score model.json penguins.csv
    """
    require_output(None, model, data)
    start()
    from jaxglm.cli.output import as_json, write
    from jaxglm.cli.predictions import scores

    with working("Scoring"):
        found = scores(jaxglm.load(model), Source(data, decimal, encoding, text), **_for_library(context))
    lines = (f"{name:20}{value:{'d' if name == 'n_rows' else '.6g'}}" for name, value in found.items())
    write((as_json(found, indent=2) if json else "\n".join(lines)) + "\n")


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
    step_size: StepSizes = None,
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
def show(
    model: Model, *, exponentiate: Exponentiate = False, term_tests: TermTests = False, json: Json = False
) -> None:
    """Print a saved model's coefficients."""
    require_output(None, model)
    start()
    _finish(jaxglm.load(model), None, json=json, exponentiate=exponentiate, term_tests=term_tests)


@command
def demo() -> None:
    """Take a short tour of the library."""
    start()
    from jaxglm.demo import main

    main()
