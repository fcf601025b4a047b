"""Decodes and resizes images with OpenCV, as Caffe does, so that the pixels are the same.

An image here is channels x height x width, with colours in the order blue, green, red.
"""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ibsync.caffe import files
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
    cv2 = _opencv()
    flags = {"color": cv2.IMREAD_COLOR, "gray": cv2.IMREAD_GRAYSCALE, "stored": -1}[colors]
    try:
        image = None if _is_cut(content) else cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{name} is cut short, corrupt or not an image. Replace or remove it.")
    if image.dtype != np.uint8:
        raise InputError(f"{name} has more than 8 bits a value. Set force_color or force_gray.")
    return np.atleast_3d(image).transpose(2, 0, 1)


def read(path: Path, colors: Colors) -> Image:
    return decode(files.read_bytes(path, MAX_FILE_BYTES), colors, str(path))


def resize(image: Image, height: int, width: int) -> Image:
    resized = _opencv().resize(image.transpose(1, 2, 0), (width, height))
    return np.atleast_3d(resized).transpose(2, 0, 1)


def _is_cut(content: bytes) -> bool:
    """Some versions of the JPEG decoder paint what is missing gray, and PNG's prints a remark."""
    if content.startswith(b"\xff\xd8"):
        return b"\xff\xd9" not in content[content.find(b"\xff\xda") :]
    return content.startswith(b"\x89PNG") and b"IEND" not in content
