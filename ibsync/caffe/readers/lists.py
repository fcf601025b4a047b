"""Text files that list other files, one to a line."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ibsync.caffe.formats import files
from ibsync.errors import InputError

MAX_BYTES = 2 << 30


class Lines:
    """The lines that are not blank, kept as one string and offsets, to take little memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = files.read_text(path, MAX_BYTES) + "\n"
        found = re.finditer(r"[^\s\ufeff].*", self._text)  # A zero-width space is blank too.
        self._starts = np.fromiter((match.start() for match in found), np.uint32)
        if not len(self._starts):
            raise InputError(f"{path} lists nothing. Write one file on each line.")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        start = int(self._starts[index])
        return self._text[start : self._text.index("\n", start)].rstrip()

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def where(self, index: int) -> str:
        """Return `file:line`. Slow, so for errors only."""
        return f"{self.path}:{self._text.count(chr(10), 0, int(self._starts[index])) + 1}"

    def search(self, name: str, net_folder: Path, root: str = "") -> Path | None:
        """Return the file that a line names: from the working folder, the list's or the net's."""
        name = _unquoted(name)
        # Caffe joins the root and the name as they are, so the root may be half a name.
        for joined in dict.fromkeys((root + name, f"{root}/{name}" if root else name)):
            if found := files.search(joined, self.path.parent, net_folder):
                return found
        return None

    def find(self, name: str, index: int, net_folder: Path, root: str = "") -> Path:
        """As `search`, but a file that is absent is an error."""
        return self.search(name, net_folder, root) or files.find(
            root + _unquoted(name), self.path.parent, f"{self.where(index)} lists"
        )


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name
