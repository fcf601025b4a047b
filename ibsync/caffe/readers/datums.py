"""The records of Caffe's databases."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.readers import images
from ibsync.errors import InputError

_KIND = operator.attrgetter("encoded", "channels", "height", "width")


def name_record(key: bytes, database: object) -> str:
    text = key[:200].decode(errors="replace")
    return f"record {text if text.isprintable() else key[:100].hex()} of {database}"


class Names(Sequence[str]):
    """Of a batch's records. Only an error needs one, so none is made before."""

    def __init__(self, keys: Sequence[bytes], database: object) -> None:
        self._keys, self._database = keys, database

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return name_record(self._keys[index], self._database)


def stack(records: Sequence[Datum]) -> NDArray[np.uint8] | None:
    """The images in one go, if all records are sound, plain bytes of one shape."""
    kinds = set(map(_KIND, records))
    encoded, *shape = kinds.pop()
    if kinds or encoded or min(shape) < 1:
        return None
    contents = [each.data for each in records]
    if set(map(len, contents)) != {math.prod(shape)}:
        return None
    return np.frombuffer(b"".join(contents), np.uint8).reshape(-1, *shape)


def parse_all(values: Sequence[bytes], names: Sequence[str]) -> list[Datum]:
    try:
        return list(map(Datum.FromString, values))
    except DecodeError:  # Only now is it worth naming each.
        return list(map(parse, values, names))


def parse(value: bytes, name: str) -> Datum:
    try:
        return Datum.FromString(value)
    except DecodeError:
        raise InputError(f"{name} is corrupt, or not a Datum. Make the data again.") from None


def to_image(datum: Datum, name: str, colors: images.Colors = "stored") -> images.Image:
    """`colors` applies to encoded images only."""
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
