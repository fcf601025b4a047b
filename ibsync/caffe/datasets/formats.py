"""The publishers' file formats. The files' hashes have been checked, so they are well formed."""

import io
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    """The training or the test part of a data set."""

    name: str
    images: NDArray[np.uint8]
    """Count x channels x height x width."""
    labels: NDArray[np.uint8]
    key_digits: int
    """How many digits Caffe's converter for this format gives a record's key."""


def read_idx(files: Mapping[str, bytes]) -> Iterator[Split]:
    """Read the four IDX files of MNIST and its look-alikes."""
    for name, prefix in (("train", "train"), ("test", "t10k")):
        images = _idx_array(files[f"{prefix}-images-idx3-ubyte"])
        labels = _idx_array(files[f"{prefix}-labels-idx1-ubyte"])
        yield Split(name, images[:, np.newaxis], labels, key_digits=8)


def _idx_array(content: bytes) -> NDArray[np.uint8]:
    axes = content[3]
    shape = np.frombuffer(content, ">u4", count=axes, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)


def read_cifar10(files: Mapping[str, bytes]) -> Iterator[Split]:
    """Read the binary CIFAR-10 archive, whose rows are a label and three planes of pixels.

    The planes stay in the archive's red, green, blue order, as Caffe's converter leaves them.
    """
    (content,) = files.values()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        batches = {
            PurePosixPath(member.name).name: stream.read()
            for member in archive
            if (stream := archive.extractfile(member))
        }
    for name, prefix in (("train", "data_batch"), ("test", "test_batch")):
        joined = b"".join(batches.pop(batch) for batch in sorted(batches) if prefix in batch)
        rows = np.frombuffer(joined, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        yield Split(name, rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0], key_digits=5)
