"""The `jaxglm` command. JAX, NumPy and pandas are imported inside the commands, so that help is instant."""

import atexit
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from jaxglm.cli.commands import app, flags
from jaxglm.cli.messages import in_flags, tell
from jaxglm.errors import Error, FitWarning


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: with 0, with 1 after an error, 2 after wrong usage, and 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding of the files that it reads, whatever the locale's
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", FitWarning)
        warnings.showwarning = lambda message, *where, **more: tell("warning", in_flags(str(message), flags()))
        try:
            status = app(arguments or ["--help"], prog_name="jaxglm", standalone_mode=False)
        except click.ClickException as error:
            tell("error", f"{error.format_message().rstrip('.')} (see --help)")
            status = 2
        except click.Abort:
            status = 130
        except (Error, OSError) as error:
            tell("error", in_flags(str(error), flags()))
            status = 1
        except MemoryError:
            tell("error", "Out of memory. Use fewer rows or terms, or save the data as Parquet, which is streamed.")
            status = 1
    sys.exit(status or 0)


def program() -> NoReturn:
    """`main` as a whole process. It ends without unloading its libraries, which takes a twentieth of a second."""
    status = 1
    atexit.register(lambda: os._exit(status))  # first, so that it runs after every other handler
    try:
        main()
    except SystemExit as stop:
        status = int(stop.code or 0)
        raise
