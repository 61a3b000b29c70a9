"""The `jaxglm` command. JAX, NumPy and pandas are imported inside the commands, so that help is instant."""

import io
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from jaxglm.cli.commands import app
from jaxglm.errors import Error, FitWarning

# A keyword as the library's messages spell it, unless it is the start of a quoted name.
_KEYWORD = re.compile(r"(?<![\w'\"`-])(\w+)=(?:(True|False|None)\b|'([\w.,]+)'|(?=(-?\d)?))")
_READ_TABLE = re.compile(r"jaxglm\.read_table\(path, (.*?)\)")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: with 0, with 1 after an error, 2 after wrong usage, and 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding of the files that it reads, whatever the locale's
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", FitWarning)
        warnings.showwarning = lambda message, *where, **more: _tell("warning", _in_flags(str(message)))
        try:
            status = app(arguments or ["--help"], prog_name="jaxglm", standalone_mode=False)
        except typer.TyperException as error:
            _tell("error", f"{error.format_message().rstrip('.')}. See --help.")
            status = 2
        except (Error, OSError) as error:
            _tell("error", _in_flags(str(error)))
            status = 1
        except MemoryError:
            _tell("error", "Out of memory. Use fewer rows or terms.")
            status = 1
    sys.exit(status or 0)


def _tell(kind: str, message: str) -> None:
    """One line on stderr. A name in it cannot move the cursor, and is never read as markup."""
    line = " ".join(part.strip() for part in message.splitlines())
    typer.echo(f"{kind}: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in line), err=True)


def _in_flags(message: str) -> str:
    """Advice such as `l2=0.01 or firth=True`, as `--l2 0.01 or --firth`."""
    commands = typer.main.get_group(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts}

    def respelled(found: re.Match[str]) -> str:
        keyword, constant, word, number = found.groups()
        flag = f"--{'no-' * (constant == 'False')}{keyword.replace('_', '-')}"
        value = "none" if constant == "None" else word or ""
        return flag + " " * bool(value or number) + value if flag in flags else found[0]

    return _KEYWORD.sub(respelled, _READ_TABLE.sub(r"\1", message))
