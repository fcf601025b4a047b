"""Finds labelled images in a list file, or in a folder with one subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from ibsync.caffe.datasets.progress import say
from ibsync.caffe.readers.labels import ImageList
from ibsync.caffe.readers.lists import Lines
from ibsync.errors import InputError

_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class Sample(NamedTuple):
    """An image file and its label."""

    name: str
    """As the list has it, or relative to the folder. Part of the record's key."""
    path: str
    label: int


def from_list(path: Path, root: str = "") -> list[Sample]:
    """Read a list as the ImageData layer does. All its files are found before any is converted."""
    if os.path.isdir(root):  # noqa: PTH112 (never raises)
        root = f"{root.rstrip('/')}/"
    listed = ImageList(path, path.parent, root)
    found = map(listed.sample, range(len(listed)))
    return [Sample(name, str(file), label) for name, file, label in found]


def from_folder(folder: Path, classes_file: Path | None = None) -> tuple[list[Sample], list[str]]:
    """Return the samples, and the name of each label: those of the file, or the sorted folders."""
    found = [path.relative_to(folder) for path in _visible_files(folder)]
    images = sorted(path for path in found if path.suffix.lower() in _SUFFIXES)
    advice = "Put each class's images in a subfolder of its own, or give a list file."
    if not images:
        raise InputError(f"{folder} has no images ({' '.join(sorted(_SUFFIXES))}). {advice}")
    if others := [path for path in found if path.suffix.lower() not in _SUFFIXES]:
        say(f"Files that are left out as not images: {len(others):,}, such as {folder / others[0]}")

    if classes_file is None:
        classes = sorted({_normal(path.parts[0]) for path in images})
    else:
        classes = [_normal(line) for line in Lines(classes_file)]
    labels = {name.strip(): label for label, name in enumerate(classes)}
    if len(labels) < len(classes):
        raise InputError(f"{classes_file or folder} has two classes of one name. Rename one.")

    samples = []
    for path in images:
        if len(path.parts) == 1:
            raise InputError(f"{folder / path} is in no subfolder, so it has no class. {advice}")
        label = labels.get(_normal(path.parts[0]).strip())
        if label is None:
            raise InputError(f'{classes_file} does not list the class "{path.parts[0]}". Add it.')
        samples.append(Sample(str(path), str(folder / path), label))
    return samples, classes


def _normal(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if here.is_symlink() and here.parent.resolve().is_relative_to(here.resolve()):
            raise InputError(f"{here} links to a folder that contains it. Remove the link.")
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (here / name for name in sorted(names) if not name.startswith("."))
