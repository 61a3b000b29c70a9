"""The files that a command is given."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxglm.errors import InputError

if TYPE_CHECKING:
    from jaxglm.inputs.tables.frames import Frame


class Source(NamedTuple):
    """A data file, and the options that say how to read it."""

    path: Path
    decimal: str | None
    encoding: str | None
    text: Collection[str]  # the columns in which only an empty cell is missing
    output: Path | None

    def open(self, text: Mapping[str, Collection[str]] | None = None) -> "Frame":
        from jaxglm.inputs.files.reading import open_table
        from jaxglm.inputs.tables.numerals import MISSING

        path, kept = _location(self.path), dict.fromkeys(self.text, MISSING - {""})
        piped = path.read_bytes() if path.is_fifo() else None
        # A pipe does not say where its data come from.
        if piped and self.output and (target := self.output.expanduser()).is_file() and target.read_bytes() == piped:
            raise _would_change(self.output, self.path)
        encoding = self.encoding or "utf-8-sig"
        frame = open_table(path, text={**(text or {}), **kept}, decimal=self.decimal, encoding=encoding, content=piped)
        for name in kept:
            frame.position(name)
        return frame


def require_output(path: Path | None, *inputs: Path) -> None:
    """Refuse, before any work is done, a place where the result cannot go or would destroy an input."""
    with suppress(OSError, AttributeError):  # stdout need not be a file
        _require_apart("to stdout", [os.fstat(sys.stdout.fileno())], inputs)
    if path is None:
        return
    if str(path) == "-":
        raise InputError("'-' only stands for stdin. Name a file to write, or leave the option out.")
    target = path.expanduser().resolve()
    _require_apart(path, [place.stat() for place in (target, *target.parents) if place.exists()], inputs)
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a folder" if target.is_dir() else f"there is no folder {path.parent}"
        raise InputError(f"Cannot write {path}: {cause}. Choose another path.")


def _require_apart(output: object, places: list[os.stat_result], inputs: Iterable[Path]) -> None:
    """Comparing the files themselves sees through links, redirections, and letter case where the disk ignores it."""
    for given in inputs:
        path = _location(given)
        for read in [path, *path.rglob("*")] if path.is_dir() else [path]:
            if (read.is_file() or read.is_dir()) and any(os.path.samestat(read.stat(), place) for place in places):
                raise _would_change(output, given)


def _location(path: Path) -> Path:
    return Path("/dev/stdin") if str(path) == "-" else path.expanduser()


def _would_change(output: object, given: Path) -> InputError:
    shown = "on stdin" if str(given) == "-" else given
    return InputError(f"Writing {output} would change the input {shown}. Choose another path.")
