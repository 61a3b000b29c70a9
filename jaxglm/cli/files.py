"""The files that a command is given."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxglm.errors import InputError


class Source(NamedTuple):
    """A data file, and the options that say how to read it."""

    path: Path
    decimal: str | None
    encoding: str | None

    @property
    def location(self) -> Path:
        return Path("/dev/stdin") if str(self.path) == "-" else self.path

    @property
    def is_parquet(self) -> bool:
        return self.path.suffix.lower() in (".parquet", ".pq") or self.path.is_dir()

    def open(self, text: Mapping[str, Collection[str]] | None = None) -> Any:
        from jaxglm.inputs.files.reading import open_table

        return open_table(self.location, text=text, decimal=self.decimal, encoding=self.encoding or "utf-8-sig")

    def for_fit(self) -> Any:
        """The path itself, which lets the library stream a large file, unless an option is set."""
        return self.open() if self.decimal or self.encoding else self.location


def require_output(path: Path | None, *inputs: Path) -> None:
    """Refuse, before any work is done, a place where the result cannot go or would destroy an input."""
    if path is None:
        return
    if str(path) == "-":
        raise InputError("'-' only stands for stdin. Name a file to write, or leave the option out.")
    target = path.expanduser().resolve()
    for given in inputs:
        read = given.expanduser().resolve()
        # `samefile` also sees through hard links, and through letter case where the disk ignores it.
        if read.exists() and any(place.exists() and place.samefile(read) for place in (target, *target.parents)):
            raise InputError(f"Writing {path} would change the input {given}. Choose another path.")
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a folder" if target.is_dir() else f"there is no folder {path.parent}"
        raise InputError(f"Cannot write {path}: {cause}. Choose another path.")
