"""Keeps text from files or other ranks from ending a line or commanding a terminal."""

import contextlib
from collections.abc import Iterator

from ibsync.errors import InputError


def printable(text: str, *, keep_tabs: bool = False) -> str:
    """Return the text with an escape, such as \\n, for each character that is not printable.

    `keep_tabs` is for whole lines, whose own layout may use tabs, as Caffe's log does.
    """
    if text.isprintable():
        return text
    kept = "\t" if keep_tabs else ""
    return "".join(c if c.isprintable() or c in kept else repr(c)[1:-1] for c in text)


def say(line: str) -> None:
    """Print one line of a command's results, whatever the names in it hold."""
    print(printable(line, keep_tabs=True), flush=True)


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Escape the message of an `InputError`, for library calls whose errors no command prints."""
    try:
        yield
    except InputError as error:
        error.args = (printable(str(error)),)
        raise
