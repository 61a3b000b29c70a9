"""The commands."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import jaxglm
from jaxglm.cli import options as shared
from jaxglm.cli.files import Source, require_output
from jaxglm.cli.messages import working
from jaxglm.cli.options import column, flag, option, replacement
from jaxglm.cli.startup import start
from jaxglm.inputs.kinds import is_parquet


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(jaxglm.__version__, message="jaxglm %(version)s")
def app() -> None:
    """Generalized linear models of the data in a file."""


class _Command(click.Command):
    """Click keeps the last of a repeated option, and drops the others without a word."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for given, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not given.multiple:
                ctx.fail(f"{given.opts[0]} is given {count} times, but counts only once. Keep one of them")
        return super().parse_args(ctx, args)


def command(*parameters: click.Parameter) -> Callable[[Callable[..., None]], click.Command]:
    # Help lists the options about files last.
    return app.command(cls=_Command, params=sorted(parameters, key=shared.FILES.__contains__))


def flags() -> set[str]:
    """Every option of every command."""
    parameters = (parameter for each in app.commands.values() for parameter in each.params)
    return {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}


def _source(options: dict[str, Any], output: Path | None, *models: Path) -> Source:
    """Take out the options that are about the data's file, and check where the result is to go."""
    require_output(output, *models, options["data"])
    return Source(options.pop("data"), options.pop("decimal"), options.pop("encoding"), options.pop("text"), output)


def _finish(model: Any, save: Path | None, *, json: bool, **more: Any) -> None:
    """A closed pipe must not cost the saved model, nor a full disk the table."""
    from jaxglm.cli.output import model_as_json, model_as_text, write

    try:
        if save is not None:
            model.save(save)
    finally:
        write((model_as_json(model, **more) if json else model_as_text(model, flags(), **more)) + "\n")


@command(
    *shared.FITTING,
    shared.PREDICTOR,
    flag("--firth", "Reduce a binomial model's bias; finite under separation."),
    option("--covariance", "auto, classical, HC0 to HC3, or none.", default="auto"),
    option("--max-steps", "The most steps that the solver may take.", type=int),
    column("--cluster", "Groups of rows that are not independent.", multiple=True),
    option("--l1", "The lasso penalty on the mean loss.", default=0.0),
    shared.L2,
    *shared.ESTIMATING,
    *shared.TABLES,
)
def fit(formula: str, predictor: dict[str, str], save: Path | None, **options: Any) -> None:
    """Fit a model and print its coefficients.

    jaxglm fit penguins.csv 'sex ~ body_mass_g + species' --family binomial
    """
    opened = start(source := _source(options, save))
    shown = {name: options.pop(name) for name in ("json", "exponentiate", "term_tests")}
    options["cluster"] = list(options["cluster"]) or None
    if options["covariance"].lower() == "none":
        options["covariance"] = None
    with nullcontext() if is_parquet(source.path) else working("Fitting"):  # a stream shows how far each pass is
        model = jaxglm.fit({"mean": formula} | predictor if predictor else formula, opened(), **options)
    _finish(model, save, **shown)


@command(
    *shared.FITTING,
    option("--l1-ratio", "From 0, a ridge, to 1, a lasso.", default=1.0),
    option("--penalties", "How many penalties to try.", default=100),
    option("--min-ratio", "The smallest penalty, as a share of the largest.", type=float),
    *shared.ESTIMATING,
    option("--folds", "How many parts of the rows are held out in turn.", default=5),
    column("--groups", "Rows that must stay in one fold."),
    option("--seed", "For the random folds.", default=0),
    flag("--one-se", "Take the largest penalty within a standard error."),
)
def path(formula: str, one_se: bool, save: Path | None, json: bool, **options: Any) -> None:
    """Choose a penalty by cross-validation, and print its model.

    jaxglm path penguins.csv 'body_mass_g ~ .' --family gaussian --standardize
    """
    opened = start(_source(options, save))
    result = jaxglm.fit_path(formula, opened(), **options)
    _finish(result.one_se if one_se else result.best, save, json=json, path=result)


@command(
    *shared.APPLYING,
    column("--keep", "Copy a column, such as an ID, into the result.", multiple=True),
    flag("--linear", "Add the linear predictor, such as the log-odds."),
    option("--interval", "Add the mean's confidence interval: 0.95.", type=float, metavar="LEVEL"),
    option("--output -o", "Write the result here, not to stdout.", type=Path),
)
def predict(model: Path, output: Path | None, json: bool, **options: Any) -> None:
    """Predict every row of a file, as CSV.

    jaxglm predict model.json penguins.csv --keep island
    """
    source = _source(options, output, model)
    start()
    from jaxglm.cli.output import write_table
    from jaxglm.cli.predictions import predictions

    with working("Predicting"):
        table = predictions(jaxglm.load(model), source, **options)
    write_table(table, output, json=json)


@command(*shared.APPLYING, *map(replacement, ("--weights", "--trials")))
def score(model: Path, json: bool, **options: Any) -> None:
    """Say how well a saved model predicts the response in a file.

    jaxglm score model.json penguins.csv
    """
    source = _source(options, None, model)
    start()
    from jaxglm.cli.output import as_json, write
    from jaxglm.cli.predictions import scores

    with working("Scoring"):
        found = scores(jaxglm.load(model), source, **options)
    lines = (f"{name:20}{value:{'d' if name == 'n_rows' else '.6g'}}" for name, value in found.items())
    write((as_json(found, indent=2) if json else "\n".join(lines)) + "\n")


@command(
    *shared.FITTING,
    option("--l2", "The ridge penalty on the mean loss.", default=0.0),
    option("--step-size", "By default, a range that the curvature suggests.", type=float, multiple=True),
    option("--steps", "How many steps each run takes.", default=500),
    option("--optimizer", "sgd, momentum, adam, adagrad or rmsprop.", default="sgd"),
    option("--batch-size", "The rows in each step. By default, all.", type=int),
    flag("--standardize", "Give every column mean 0 and variance 1."),
    option("--plot", "Draw the losses in this .png, .svg or .pdf file.", type=Path),
)
def sweep(formula: str, plot: Path | None, json: bool, **options: Any) -> None:
    """Run gradient descent at many step sizes, and compare them.

    jaxglm sweep penguins.csv 'sex ~ body_mass_g' --family binomial --standardize
    """
    source = _source(options, plot)
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    opened = start(source)
    from jaxglm.cli import sweeping
    from jaxglm.cli.output import write

    result = sweeping.run(formula, opened(), **options)
    try:
        if plot is not None:
            sweeping.draw(result, plot)
    finally:
        write(sweeping.report(result, json=json) + "\n")


@command(shared.MODEL, *shared.TABLES, shared.JSON)
def show(model: Path, **shown: bool) -> None:
    """Print a saved model's coefficients."""
    require_output(None, model)
    start()
    _finish(jaxglm.load(model), None, **shown)


@command()
def demo() -> None:
    """Take a short tour of the library."""
    start()
    from jaxglm.demo import main

    main()
