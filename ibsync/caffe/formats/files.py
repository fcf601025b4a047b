"""Finds and decodes the files that people write by hand."""

import logging
import os
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ibsync.errors import InputError
from ibsync.text import printable

# Of a file with no byte-order mark. Unless told, UnicodeDammit asks chardet, if that is installed.
_ENCODINGS = ["utf-8", "cp1252"]

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # It complains of binary files.


class MissingFileError(InputError):
    """A file that is named does not exist. `ibsync check` goes on without it."""


def search(name: str, *folders: Path) -> Path | None:
    """Return the first path of this name that exists, in the working folder or in one of these."""
    for form in _spellings(name):
        for folder in (Path(), *folders):
            if os.path.exists(folder / form):  # noqa: PTH110 (Path.exists raises on some names)
                return folder / form
    return None


def _spellings(name: str) -> Iterator[str]:
    yield name
    if not name.isascii():
        # macOS writes an accent as a character of its own, and other systems do not.
        yield from (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        # Caffe opens the bytes that a file holds, whatever the locale.
        yield from (os.fsdecode(name.encode(each, "replace")) for each in _ENCODINGS)


def find(name: str, folder: Path, named_by: str) -> Path:
    """Return the path that `name` means: from the working folder, as in Caffe, else from `folder`.

    `named_by` starts the error, as in `solver.prototxt:2: the solver has net`.
    """
    if not name:
        raise InputError(f"{named_by} unset or empty. Give it a path.")
    if path := search(name, folder):
        return path
    # The text format turns the \t of "data\train" into a tab.
    if "\\" in name or not name.isprintable():
        hint = "It seems to be written with backslashes; separate folders with / instead."
    elif "\ufffd" in name:
        hint = "The file that names it is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8."
    elif name.startswith("~") or "$" in name:
        hint = "Neither ~ nor a variable is expanded here; write the path out."
    elif Path(name).is_absolute():
        hint = "Correct the path."
    else:
        tried = dict.fromkeys(str(each.resolve()) for each in (Path(), folder))
        hint = f"It was looked for in {' and in '.join(tried)}."
    raise MissingFileError(f'{named_by} "{printable(name)}", which does not exist. {hint}')


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """Return a whole file, unless it is larger than the limit."""
    too_large = InputError(
        f"{path} is larger than {limit_bytes >> 20} MiB, the limit for its kind."
    )
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > limit_bytes:
                raise too_large
            content = file.read() if stat.S_ISREG(status.st_mode) else file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > limit_bytes:
        raise too_large
    return content


def read_text(path: Path, limit_bytes: int) -> str:
    """Return a text file with plain line ends, whichever editor saved it."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(read_bytes(path, limit_bytes), user_encodings=_ENCODINGS).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is a binary file, but a text file is needed here.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
