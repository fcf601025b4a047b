"""Computes and writes mean images."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import BlobProto
from ibsync.caffe.datasets.progress import progress
from ibsync.caffe.datasets.staging import staging_folder
from ibsync.caffe.readers import datums
from ibsync.caffe.readers.datums import open_database
from ibsync.errors import InputError


def save_mean(path: Path, mean: NDArray[np.float64]) -> None:
    """Write channels x height x width values with the four old axes, which every Caffe reads."""
    channels, height, width = mean.shape
    blob = BlobProto(num=1, channels=channels, height=height, width=width)
    blob.data.extend(mean.ravel().tolist())
    path.write_bytes(blob.SerializeToString())


def write_mean(database: Path, output: Path) -> list[float]:
    """Write the mean image of an LMDB or a LevelDB. Return the mean of each of its channels."""
    with staging_folder(output.parent) as staging:
        if output.is_dir():
            raise InputError(f"{output} is a folder. Name a file, such as mean.binaryproto.")
        inputs = (database, database / "data.mdb")
        if output.exists() and any(each.exists() and each.samefile(output) for each in inputs):
            raise InputError(f"{output} is the database itself. Name another file for the mean.")
        mean = _mean(database)
        save_mean(staging / output.name, mean)
        (staging / output.name).replace(output)
    return [float(channel.mean()) for channel in mean]


def _mean(database: Path) -> NDArray[np.float64]:
    total, count = np.zeros(()), 0
    with progress(f"Averaging {database}", None) as advance:
        for key, value in _records(database):
            name = datums.name_record(key, database)
            image = datums.to_image(datums.parse(value, name), name)
            if not count:
                total = np.zeros(image.shape)
            elif image.shape != total.shape:
                found, expected = (" x ".join(map(str, each.shape)) for each in (image, total))
                raise InputError(
                    f"{name} is {found}, but those before it are {expected}. A mean image needs "
                    "one size: make the database with --resize, or use mean_value in the net."
                )
            total += image
            count += 1
            advance(1)
    return total / count


def _records(path: Path) -> Iterator[tuple[bytes, bytes]]:
    with contextlib.closing(open_database(path)) as reader:
        yield (first := reader.read(0))
        # The readers wrap around, and no key comes twice.
        following = map(reader.read, itertools.count(1))
        yield from itertools.takewhile(lambda record: record[0] != first[0], following)
