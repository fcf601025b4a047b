"""Text files that list other files, one to a line."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ibsync.caffe import files
from ibsync.errors import InputError

MAX_BYTES = 2 << 30
_LABELLED = re.compile(r"(.*\S)\s+([+-]?\d{1,10})(?:\.0*)?")


class Lines:
    """The lines that are not blank, kept as one string and offsets, to take little memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = files.read_text(path, MAX_BYTES) + "\n"
        found = re.finditer(r"\S.*", self._text)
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

    def labelled(self, index: int) -> tuple[str, int]:
        """Return the path and the label on a line of a list of images."""
        match = _LABELLED.fullmatch(line := self[index])
        if not match or not -(2**31) <= int(match[2]) < 2**31:
            raise InputError(
                f'{self.where(index)}: "{line[:200]}" is not a path, a space and a whole number '
                "of 32 bits, as in: cats/1.jpg 0"
            )
        return match[1], int(match[2])

    def where(self, index: int) -> str:
        """Return `file:line`. Slow, so for errors only."""
        return f"{self.path}:{self._text.count(chr(10), 0, int(self._starts[index])) + 1}"

    def find(self, name: str, index: int, net_folder: Path, root: str = "") -> Path:
        """Return the file that a line names: from the working folder, the list's or the net's."""
        if len(name) > 2 and name[0] == name[-1] == '"':
            name = name[1:-1]
        # Caffe joins the root and the name as they are, so the root may be half a name.
        for joined in dict.fromkeys((root + name, f"{root}/{name}" if root else name)):
            if found := files.search(joined, self.path.parent, net_folder):
                return found
        return files.find(root + name, self.path.parent, f"{self.where(index)} lists")
