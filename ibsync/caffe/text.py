"""Keeps names from the user's files from ending a line or commanding a terminal."""

import contextlib
from collections.abc import Iterator

from ibsync.errors import InputError


def printable(text: str) -> str:
    """Return the text with an escape, such as \\n, for each character that is not printable."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Surrounds the library's entry points, whose errors no command of ours prints."""
    try:
        yield
    except InputError as error:
        error.args = (printable(str(error)),)
        raise
