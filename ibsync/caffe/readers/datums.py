"""Opens Caffe's databases, and parses their records."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.formats import files
from ibsync.caffe.readers import images
from ibsync.caffe.readers.leveldb import LevelDb
from ibsync.caffe.readers.lmdb_file import LmdbFile
from ibsync.errors import InputError

_MAX_TAIL_BYTES = 16  # A negative label takes 11, and `encoded: false` 2.


def name_record(key: bytes, database: object) -> str:
    """Return the words by which an error names a record."""
    text = key[:200].decode(errors="replace")
    return f"record {text if text.isprintable() else key[:100].hex()} of {database}"


class Names(Sequence[str]):
    """The names of a batch's records, each made only when an error needs it."""

    def __init__(self, keys: Sequence[bytes], database: object) -> None:
        self._keys, self._database = keys, database

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return name_record(self._keys[index], self._database)


def stack(values: Sequence[bytes]) -> tuple[NDArray[np.uint8], list[int]] | None:
    """Return the images and labels, if all records are sound, plain bytes of one shape.

    Parsing costs more than the rest of a small image's way into a batch. So only the first record
    is parsed. The others must have the same bytes before their pixels, and only a label after them.
    """
    try:
        first = Datum.FromString(values[0])
    except DecodeError:
        return None
    pixels, shape = first.data, (first.channels, first.height, first.width)
    if first.encoded or min(shape) < 1 or len(pixels) != math.prod(shape):
        return None
    unlabelled = Datum(channels=shape[0], height=shape[1], width=shape[2], data=pixels)
    head = unlabelled.SerializeToString()[: -len(pixels)]
    end = len(head) + len(pixels)
    labels = []
    for value in values:
        if not (end <= len(value) <= end + _MAX_TAIL_BYTES and value.startswith(head)):
            return None
        if (label := _label(value[end:])) is None:
            return None
        labels.append(label)
    joined = b"".join([value[len(head) : end] for value in values])
    return np.frombuffer(joined, np.uint8).reshape(-1, *shape), labels


@functools.lru_cache(4096)
def _label(tail: bytes) -> int | None:
    """None unless these fields leave the image before them as it is."""
    try:
        datum = Datum.FromString(tail)
    except DecodeError:
        return None
    fields = {field.name for field, _ in datum.ListFields()}
    return datum.label if fields <= {"label", "encoded"} and not datum.encoded else None


def parse_all(values: Sequence[bytes], names: Sequence[str]) -> list[Datum]:
    """Parse a batch's records, or name one that is corrupt."""
    try:
        return list(map(Datum.FromString, values))
    except DecodeError:  # Only now is it worth naming each.
        return list(map(parse, values, names))


def parse(value: bytes, name: str) -> Datum:
    """Parse a record, or name it as corrupt."""
    try:
        return Datum.FromString(value)
    except DecodeError:
        raise InputError(f"{name} is corrupt, or not a Datum. Make the data again.") from None


def to_image(datum: Datum, name: str, colors: images.Colors = "stored") -> images.Image:
    """Return a record's image. `colors` applies to encoded images only."""
    if datum.encoded:
        return images.decode(datum.data, colors, name)
    content, shape = datum.data, (datum.channels, datum.height, datum.width)
    values = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, "f")
    if min(shape) < 1 or values.size != math.prod(shape):
        raise InputError(
            f"{name} is corrupt: it has {values.size} values for an image of "
            f"{' x '.join(map(str, shape))}. Make the data again."
        )
    if not content and not np.isfinite(values).all():
        raise InputError(f"{name} holds values that are not finite. Make the data again.")
    return values.reshape(shape)


class Database(Protocol):
    """Reads records by position: an LMDB or a LevelDB."""

    def read(self, position: int) -> tuple[bytes, bytes]: ...
    def close(self) -> None: ...


def open_database(path: Path) -> Database:
    """Open an LMDB or a LevelDB, whichever is there."""
    return LevelDb(path) if files.search(str(path / "CURRENT")) else LmdbFile(path)
