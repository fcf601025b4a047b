"""Lists of images and their labels, as ImageData and `convert_imageset` read them."""

import logging
import os
import re
from pathlib import Path

from ibsync.caffe.readers.lists import Lines
from ibsync.errors import InputError
from ibsync.text import printable

log = logging.getLogger("ibsync")

_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_LEADING_DIGITS = re.compile(r"[+-]?[0-9]{1,9}(?![0-9])")
_NUMBERS_AFTER = re.compile(rf"(.*?[^\s,;])([\s,;]+)({_NUMBER.pattern})((?:[\s,;]+[-+.\deE]+)*)")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".JPG", ".JPEG", ".PNG")
_MOST_LOOKED_UP = 1000
_LONGEST_LINE = 4200  # A path, and a label.
_EXAMPLE = "cats/1.jpg 0"


class ImageList:
    """A list of images. Each line is a path and, after the last space, a label.

    Where that label is absent or no number, Caffe takes the digits that the last word starts with,
    or else 0. It drops a fraction.
    """

    def __init__(self, path: Path, net_folder: Path, root: str = "") -> None:
        self._lines, self._folder, self._root = Lines(path), net_folder, root
        self._check_lines()

    def __len__(self) -> int:
        return len(self._lines)

    def sample(self, index: int) -> tuple[str, Path, int]:
        """Return a line's path as it is written, the file that this means, and the label."""
        line = self._lines[index]
        name, word = _split(line)
        if (found := self._search(name)) is None:
            name = line  # It may have spaces, and no label.
            found = self._search(name)
        if found is None:
            if problem := self._find_problem(index):
                raise InputError(f'{self._lines.where(index)}: "{line[:200]}" {problem}')
            name = _split(line)[0] if _NUMBER.fullmatch(word) else line
            found = self._lines.find(name, index, self._folder, self._root)
        return name, found, _label(word)

    def _check_lines(self) -> None:
        """Check the lines now, so that a bad one does not show hours into training."""
        odd, first = 0, 0
        for index, line in enumerate(self._lines):
            name, word = _split(line)
            is_number = name != line and _NUMBER.fullmatch(word)
            if is_number and not -(2**31) <= float(word) < 2**31:
                raise InputError(
                    f"{self._lines.where(index)}: the label {word[:200]} does not fit 32 bits. "
                    "Number the classes from 0."
                )
            if not (is_number and float(word).is_integer()):
                odd, first = odd + 1, first if odd else index
                if odd <= _MOST_LOOKED_UP:
                    self.sample(index)
        if odd:
            log.warning(
                "%s has no whole number as its label (%d of %d lines have none). As in Caffe, "
                "it is read as %d",
                *(printable(self._lines.where(first)), odd, len(self), self.sample(first)[2]),
            )

    def _search(self, name: str) -> Path | None:
        found = self._lines.search(name, self._folder, self._root)
        return None if found is None or os.path.isdir(found) else found  # noqa: PTH112 (no error)

    def _find_problem(self, index: int) -> str | None:
        """Return what is wrong with a line that names no file, unless the file is simply absent."""
        line = self._lines[index][:_LONGEST_LINE]
        name, word = _split(line)
        if line.startswith(("#", "//")):
            return "is a comment, which a list cannot have. Remove the line."
        label, *rest = re.split(r"[\s,;]+", line, maxsplit=1)
        if rest and _NUMBER.fullmatch(label) and self._search(rest[0]):
            return f"has the label before the path. Swap them, as in: {_EXAMPLE}"
        if match := _NUMBERS_AFTER.fullmatch(line):
            path, separator, _, more = match.groups()
            if more and self._search(path):
                return (
                    "has several labels, but an image takes one. Put the others in an HDF5Data "
                    "layer, in the same order."
                )
            if separator.strip():
                return f'has "{separator.strip()}" before its label. Use a space, as in: {_EXAMPLE}'
        for mark in (" ", "\t", ",", ";"):
            if mark in line and self._search(line.partition(mark)[0]):
                return f"has more than a path, a space and a label. Write only those: {_EXAMPLE}"
        if self._lines.search(name, self._folder, self._root):
            return "names a folder. List its images, one on each line."
        for suffix in _IMAGE_SUFFIXES:
            if self._search(name + suffix):
                return f"lacks the file's suffix. Add {suffix} to the path."
        if index == 0 and len(self) > 1 and "." not in line and not _NUMBER.fullmatch(word):
            following = self._lines[1]
            if "." in following or self._search(_split(following)[0]):
                return "seems to be a header, which a list cannot have. Remove the line."
        return None


def _split(line: str) -> tuple[str, str]:
    """Return all but the last word, and that word. A single word is both."""
    words = line.rsplit(None, 1)
    return words[0], words[-1]


def _label(word: str) -> int:
    if _NUMBER.fullmatch(word) and -(2**31) <= float(word) < 2**31:
        return int(float(word))
    digits = _LEADING_DIGITS.match(word)
    return int(digits[0]) if digits else 0
