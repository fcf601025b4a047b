"""Decodes and resizes images with OpenCV, as Caffe does, so that the pixels are the same.

An image here is channels x height x width, with colours in the order blue, green, red.
"""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ibsync import extras
from ibsync.caffe.formats import files
from ibsync.caffe.readers import jpeg
from ibsync.errors import InputError

Image = NDArray[Any]
Colors = Literal["color", "gray", "stored"]

MAX_FILE_BYTES = 1 << 30


@functools.cache
def _opencv() -> ModuleType:
    import cv2

    cv2.setNumThreads(0)  # Images are spread over threads already.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    return cv2


def decode(content: bytes, colors: Colors, name: str) -> Image:
    """Return the image in a file's bytes."""
    extras.require("images", f"Decoding {name}")
    cv2 = _opencv()
    flags = {"color": cv2.IMREAD_COLOR, "gray": cv2.IMREAD_GRAYSCALE, "stored": -1}[colors]
    whole = _with_end(content)
    try:
        image = None if whole is None else cv2.imdecode(np.frombuffer(whole, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{name} is cut short, corrupt or not an image. Replace or remove it.")
    if image.dtype != np.uint8:
        raise InputError(f"{name} has more than 8 bits a value. Set force_color or force_gray.")
    return np.atleast_3d(image).transpose(2, 0, 1)


def read(path: Path, colors: Colors) -> Image:
    """Return the image in a file."""
    return decode(files.read_bytes(path, MAX_FILE_BYTES), colors, str(path))


def resize(image: Image, height: int, width: int) -> Image:
    resized = _opencv().resize(image.transpose(1, 2, 0), (width, height))
    return np.atleast_3d(resized).transpose(2, 0, 1)


def encode(image: Image, suffix: str) -> bytes | None:
    """Return the image as a file of this format, or None if the format cannot hold it."""
    done, encoded = _opencv().imencode(f".{suffix}", image.transpose(1, 2, 0))
    return encoded.tobytes() if done else None


def _with_end(content: bytes) -> bytes | None:
    """Return the file with its end marker, or None if it is cut short by more than that.

    OpenCV cannot be asked: it paints what a JPEG lacks gray, and for a PNG it prints a remark.
    """
    if content.startswith(b"\x89PNG") and b"IEND" not in content:
        return None
    return jpeg.with_end(content) if content.startswith(jpeg.START) else content
