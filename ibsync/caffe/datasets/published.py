"""Turns a published data set into the LMDBs and the mean file that Caffe's tools would make."""

from collections.abc import Iterator
from pathlib import Path

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets.catalog import Dataset
from ibsync.caffe.datasets.database import write_lmdb
from ibsync.caffe.datasets.fetch import fetch
from ibsync.caffe.datasets.formats import Split
from ibsync.caffe.datasets.mean import save_mean
from ibsync.caffe.datasets.progress import say
from ibsync.caffe.datasets.staging import publish, staging_folder
from ibsync.errors import InputError

# Each output, and the file that shows that it is there.
_OUTPUTS = {
    "train_lmdb": "train_lmdb/data.mdb",
    "test_lmdb": "test_lmdb/data.mdb",
    "mean.binaryproto": "mean.binaryproto",
}


def prepare(dataset: Dataset, folder: Path, source: str | None = None) -> bool:
    """Write whichever outputs `folder` lacks. Return False if it lacked none.

    Every run makes the same records, so it does not matter which of two runs at once gets to
    publish an output.
    """
    if not _missing(folder):
        return False
    with staging_folder(folder) as staging:
        say(dataset.credit)
        for split in dataset.read(fetch(dataset, source)):
            write_lmdb(staging / f"{split.name}_lmdb", _records(split), len(split.labels))
            if split.name == "train":
                save_mean(staging / "mean.binaryproto", split.images.mean(axis=0))
        for name in _missing(folder):
            if not publish(staging / name, folder / name) and name in _missing(folder):
                raise InputError(f"{folder / name} is in the way and is not an LMDB. Remove it.")
    return True


def _missing(folder: Path) -> list[str]:
    try:
        return [name for name, file in _OUTPUTS.items() if not (folder / file).is_file()]
    except OSError as error:
        raise InputError(f"Cannot look into {folder}: {error.strerror}.") from error


def _records(split: Split) -> Iterator[tuple[bytes, Datum]]:
    _, channels, height, width = split.images.shape
    for index, (image, label) in enumerate(zip(split.images, split.labels.tolist(), strict=True)):
        yield (
            b"%0*d" % (split.key_digits, index),
            Datum(channels=channels, height=height, width=width, data=image.tobytes(), label=label),
        )
