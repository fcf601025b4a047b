"""Makes an LMDB of image files, with the records that Caffe's `convert_imageset` writes."""

import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ibsync import extras
from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets import samples
from ibsync.caffe.datasets.database import write_lmdb
from ibsync.caffe.datasets.progress import say
from ibsync.caffe.datasets.samples import Sample
from ibsync.caffe.datasets.staging import publish, staging_folder
from ibsync.caffe.formats import files
from ibsync.caffe.readers import images
from ibsync.errors import InputError

CLASSES_FILE = "classes.txt"
_MAX_KEY_BYTES = 511  # LMDB's limit.


@dataclass(frozen=True)
class Conversion:
    """The options of `ibsync data images`."""

    size: tuple[int, int] | None = None
    """The width and height to stretch each image to."""
    gray: bool = False
    encoding: str | None = None
    """None for raw pixels; otherwise "jpg", "png", or "same" for the format of each file."""
    shuffle_seed: int | None = None
    """None keeps the order."""
    root: str = ""
    """What the paths in a list are relative to."""
    classes: Path | None = None
    """A file that names a folder's classes, one to a line, from label 0 on."""


def convert(source: Path, output: Path, conversion: Conversion) -> int:
    """Write the images of a folder or a list to a new LMDB. Return how many there are."""
    extras.require("images", "Converting images")
    taken = InputError(f"{output} exists already. Remove it, or choose another name.")
    if os.path.lexists(output):
        raise taken
    found, classes = _find(source, conversion)
    if conversion.shuffle_seed is not None:
        random.Random(conversion.shuffle_seed).shuffle(found)
    elif len(classes) > 1:
        say("The records are in the order of their classes. To train on them, use --shuffle.")

    with staging_folder(output.parent) as staging:
        staged = staging / output.name
        write_lmdb(staged, _records(found, conversion), len(found))
        if classes:
            (staged / CLASSES_FILE).write_bytes(os.fsencode("\n".join([*classes, ""])))
        if not publish(staged, output):
            raise taken
    return len(found)


def _find(source: Path, conversion: Conversion) -> tuple[list[Sample], list[str]]:
    if os.path.isdir(source):  # noqa: PTH112 (never raises)
        if conversion.root:
            raise InputError(f"--root is for a list file, but {source} is a folder. Leave it out.")
        return samples.from_folder(source, conversion.classes)
    if conversion.classes:
        raise InputError(f"--classes is for a folder, but {source} is not one. Leave it out.")
    return samples.from_list(source, conversion.root), []


def _records(found: Sequence[Sample], conversion: Conversion) -> Iterator[tuple[bytes, Datum]]:
    threads, shapes = len(os.sched_getaffinity(0)), set()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(found), 8 * threads):  # Only so many are in memory at once.
            part = found[start : start + 8 * threads]
            for index, (datum, shape) in enumerate(
                pool.map(lambda sample: _datum(sample, conversion), part), start
            ):
                shapes.add(shape)
                yield (b"%08d_" % index + os.fsencode(found[index].name))[:_MAX_KEY_BYTES], datum
    if len(shapes) > 1:
        say("The images differ in size, so a net needs crop_size to batch them. Or use --resize.")


def _datum(sample: Sample, conversion: Conversion) -> tuple[Datum, tuple[int, ...]]:
    content = files.read_bytes(Path(sample.path), images.MAX_FILE_BYTES)
    image = images.decode(content, "gray" if conversion.gray else "color", sample.path)
    if conversion.size:
        image = images.resize(image, conversion.size[1], conversion.size[0])
    if conversion.encoding:
        encoded = _encode(image, content, conversion.encoding, sample.path)
        return Datum(data=encoded, label=sample.label, encoded=True), image.shape
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, encoded=False)
    datum.data, datum.label = image.tobytes(), sample.label
    return datum, image.shape


def _encode(image: images.Image, original: bytes, encoding: str, path: str) -> bytes:
    own = "jpg" if original.startswith(b"\xff\xd8") else "png"
    fits = encoding == "same" or original.startswith(
        {"jpg": b"\xff\xd8", "png": b"\x89PNG"}[encoding]
    )
    # The file's own bytes lose nothing, but only serve if a reader gets these pixels from them:
    # not if the file is gray among colour ones, has an alpha channel or is marked as rotated.
    if fits and _decodes_to(original, image):
        return original
    wanted = own if encoding == "same" else encoding
    encoded = images.encode(image, wanted)
    if encoded is None:
        raise InputError(f"{path} cannot be stored as {wanted}. Make it smaller with --resize.")
    return encoded


def _decodes_to(content: bytes, image: images.Image) -> bool:
    try:
        return np.array_equal(images.decode(content, "stored", ""), image)
    except InputError:  # It has 16 bits a value.
        return False
