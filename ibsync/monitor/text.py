"""Keeps text from files or other ranks from ending a line or commanding a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Return the text with an escape, such as \\n, for each unprintable character but the tab."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)


class Lines:
    """A log message of several lines. In any other message, a line end is shown as an escape."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._text = "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self._text
