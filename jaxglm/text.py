"""Users' names and labels, made safe to show."""


def printable(text: object) -> str:
    r"""Text with its control characters spelled out, so that a name cannot move a terminal's cursor.

    >>> print(printable("âge\x1b[2J\n"))
    âge\x1b[2J\n
    """
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
