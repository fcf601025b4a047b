"""The records of Caffe's databases."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.readers import images
from ibsync.errors import InputError


def name_record(key: bytes, database: object) -> str:
    text = key[:200].decode(errors="replace")
    return f"record {text if text.isprintable() else key[:100].hex()} of {database}"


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
