"""What a command says on stderr."""

import re
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from jaxglm.progress import progress
from jaxglm.text import printable

# A keyword as the library's messages spell it. A quoted name is matched whole, so that it stays as it is.
_KEYWORD = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|(\w+)=(?:(True|False|None)\b|'([\w.,]+)'|(?=([-\w[])?)))""")
_FLAG_NAMES = {"level": "interval", "step_sizes": "step_size"}
_READ_TABLE = re.compile(r"jaxglm\.read_table\(path, (.*?)\)")


def tell(kind: str, message: str) -> None:
    """One line. A name in it cannot move the cursor, and is never read as markup."""
    line = " ".join(part.strip() for part in message.split("\n"))
    sys.stderr.write(f"{kind}: {printable(line)}\n")


def in_flags(message: str, flags: Collection[str]) -> str:
    """The library's advice in the command line's spelling.

    >>> in_flags("Drop 'l1=3', or pass l2=0.01 or firth=True.", ["--l1", "--l2", "--firth"])
    "Drop 'l1=3', or pass --l2 0.01 or --firth."
    """

    def respelled(found: re.Match[str]) -> str:
        keyword, constant, word, other = found.groups("")
        flag = f"--{'no-' * (constant == 'False')}{_FLAG_NAMES.get(keyword, keyword).replace('_', '-')}"
        value = "none" if constant == "None" else word
        return flag + " " * bool(value or other) + value if flag in flags else found[0]

    return _KEYWORD.sub(respelled, _READ_TABLE.sub(r"\1", message))


@contextmanager
def working(description: str) -> Iterator[None]:
    """A moving bar on a terminal, during work that cannot say how far it is."""
    finished = threading.Event()
    with progress(description) as advance:

        def tick() -> None:
            while not finished.wait(0.5):
                advance(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            finished.set()
            clock.join()
