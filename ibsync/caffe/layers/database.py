"""The Data layer: records of an LMDB or a LevelDB, in the order of their keys."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ibsync.caffe.caffe_pb2 import DataParameter, Datum
from ibsync.caffe.layers.base import Shape, register
from ibsync.caffe.layers.batches import Batch, ImageSource
from ibsync.caffe.readers import datums, images
from ibsync.caffe.readers.datums import Database
from ibsync.caffe.readers.leveldb import LevelDb
from ibsync.caffe.readers.lmdb_file import LmdbFile
from ibsync.errors import InputError


def holds_encoded_images(path: Path) -> bool:
    """Tell whether a database's first record is an image file. False if it cannot be read."""
    with (
        contextlib.suppress(InputError),
        contextlib.closing(datums.open_database(path)) as database,
    ):
        return datums.parse(database.read(0)[1], "").encoded
    return False


@register("Data")
class Data(ImageSource):
    _database: Database | None = None

    def configure(self) -> None:
        super().configure()
        self.settings = self.param.data_param
        self.require_source(self.settings.source, self.settings.batch_size)
        unused = "scale", "mean_file", "crop_size", "mirror", "rand_skip", "force_encoded_color"
        self.warn_of_unused(self.settings, *unused)
        forced = self.param.transform_param
        self._colors: images.Colors = (
            "color" if forced.force_color else "gray" if forced.force_gray else "stored"
        )

    def open(self) -> list[Shape]:
        self._source = self.settings.source
        self._database = self._open_database(self.find_file(self._source, "source"))
        self.load_mean()
        key, value = self._database.read(0)
        name = datums.name_record(key, self._source)
        first = self._decode([datums.parse(value, name)], [name])[0]
        return [self.transform.shape(first, name), ()]

    def _open_database(self, path: Path) -> Database:
        is_lmdb = path.is_file() or (path / "data.mdb").exists()
        if not is_lmdb and not (path / "CURRENT").exists():
            raise self.error(
                f"has source {path}, which is neither an LMDB (it has no data.mdb) nor a LevelDB."
            )
        if is_lmdb != (self.settings.backend == DataParameter.LMDB):
            found = "LMDB" if is_lmdb else "LEVELDB"
            raise self.error(
                f"has backend {DataParameter.DB.Name(self.settings.backend)}, but {path} is not "
                f"one. Set backend: {found}."
            )
        return LmdbFile(path) if is_lmdb else LevelDb(path)

    def load(self, batch: int) -> Batch:
        assert self._database is not None
        keys, values = zip(*map(self._database.read, self.positions(batch)), strict=True)
        names = datums.Names(keys, self._source)
        pictures: Sequence[images.Image] | images.Image
        if stacked := datums.stack(values):
            pictures, labels = stacked
        else:
            records = datums.parse_all(values, names)
            pictures, labels = self._decode(records, names), [each.label for each in records]
        data = self.transform.apply(pictures, names, lambda: self.rng(batch))
        return Batch([data, np.array(labels, np.float32)], names)

    def _decode(self, records: Sequence[Datum], names: Sequence[str]) -> list[images.Image]:
        each = self.prefetcher.decoders.map if self.prefetcher and records[0].encoded else map
        return list(each(datums.to_image, records, names, itertools.repeat(self._colors)))

    def close(self) -> None:
        super().close()
        if self._database:
            self._database.close()
