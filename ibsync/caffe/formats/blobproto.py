"""Converts between numpy arrays and Caffe's BlobProto."""

import math
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import BlobProto
from ibsync.caffe.formats import files
from ibsync.errors import InputError

Array = NDArray[np.float32]

# No implementation of protobuf reads a larger message.
MAX_MESSAGE_BYTES = 2**31 - 1

# NVCaffe's fields of a BlobProto, and its types: DOUBLE, FLOAT, FLOAT16, INT and UINT.
_RAW_DATA_TYPE, _RAW_DATA = 10, 12
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2", 3: "<i4", 4: "<u4"}


def decode(blob: BlobProto, name: str) -> Array:
    """Return a blob's values in its shape. `name` starts the error if the two do not agree."""
    shape = tuple(blob.shape.dim)
    if any(blob.HasField(axis) for axis in ("num", "channels", "height", "width")):
        shape = (blob.num, blob.channels, blob.height, blob.width)
    values = np.array(blob.double_data or blob.data or _raw_values(blob, name), np.float32)
    if len(shape) > 32 or min(shape, default=1) <= 0 or math.prod(shape) != values.size:
        raise InputError(
            f"{name} is corrupt: it has {values.size} values for a shape of {list(shape[:32])}."
        )
    return values.reshape(shape)


def _raw_values(blob: BlobProto, name: str) -> NDArray[np.generic]:
    """Return the values that NVCaffe keeps as bytes, in fields that stock Caffe does not know."""
    unknown = UnknownFieldSet(blob)
    fields = {unknown[at].field_number: unknown[at].data for at in range(len(unknown))}
    content, kind = fields.get(_RAW_DATA), fields.get(_RAW_DATA_TYPE)
    if not isinstance(content, bytes):
        return np.empty(0)
    if not isinstance(kind, int) or kind not in _RAW_TYPES:
        raise InputError(
            f"{name} has NVCaffe's raw_data, but its raw_data_type is absent or unknown. Save it "
            "again in NVCaffe, with store_blobs_in_old_format: true."
        )
    dtype = np.dtype(_RAW_TYPES[kind])
    if len(content) % dtype.itemsize:
        raise InputError(f"{name} is corrupt: its {len(content)} bytes are not all {dtype.name}.")
    return np.frombuffer(content, dtype)


def encode(values: Array, blob: BlobProto, diff: Array | None = None) -> None:
    """Fill an empty `blob`."""
    blob.shape.SetInParent()
    blob.shape.dim.extend(values.shape)
    for number, array in (
        (BlobProto.DATA_FIELD_NUMBER, values),
        (BlobProto.DIFF_FIELD_NUMBER, diff),
    ):
        if array is not None:
            # Parsing packed floats is a copy, where `extend` would make an object of each.
            blob.MergeFromString(_field_header(number, array.nbytes) + array.tobytes())


def read(path: Path) -> Array:
    """Return the array in a `.binaryproto` file, such as a mean image."""
    try:
        blob = BlobProto.FromString(files.read_bytes(path, MAX_MESSAGE_BYTES))
    except DecodeError:
        raise InputError(
            f"{path} is cut short, corrupt or not a .binaryproto file. Make it again."
        ) from None
    values = decode(blob, str(path))
    if not np.isfinite(values).all():
        raise InputError(f"{path} holds values that are not finite. Make it again.")
    return values


def fits(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Tell whether a stored shape is the wanted one. Old files pad all shapes to four axes."""
    return stored in (wanted, (1,) * (4 - len(wanted)) + wanted)


def _field_header(number: int, length: int) -> bytes:
    header = [number << 3 | 2]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length])
