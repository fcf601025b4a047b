"""The Data layer: records of an LMDB or a LevelDB, in the order of their keys."""

from pathlib import Path
from typing import Protocol

import numpy as np
from google.protobuf.message import DecodeError

from ibsync.caffe.caffe_pb2 import DataParameter, Datum
from ibsync.caffe.layers.base import Shape, format_shape, register
from ibsync.caffe.layers.batches import Batch, ImageSource
from ibsync.caffe.readers import images
from ibsync.caffe.readers.lmdb_file import LmdbFile
from ibsync.errors import InputError


class Database(Protocol):
    def read(self, position: int) -> tuple[bytes, bytes]: ...
    def close(self) -> None: ...


@register("Data")
class Data(ImageSource):
    _database: Database | None = None

    def configure(self) -> None:
        super().configure()
        self.settings = self.param.data_param
        self.require_source(self.settings.source, self.settings.batch_size)
        unused = "scale", "mean_file", "crop_size", "mirror", "rand_skip", "force_encoded_color"
        self.warn_of_unused(self.settings, *unused)

    def open(self) -> list[Shape]:
        self._source = self.settings.source
        self._database = self._open_database(self.find_file(self._source, "source"))
        self.load_mean()
        datum, name = self._record(0)
        return [self.transform.shape(self._image(datum, name), name), ()]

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
        if is_lmdb:
            return LmdbFile(path)
        from ibsync.caffe.readers.leveldb import LevelDb

        return LevelDb(path)

    def load(self, batch: int) -> Batch:
        assert self.prefetcher is not None
        datums, names = zip(*map(self._record, self.positions(batch)), strict=True)
        each = self.prefetcher.decoders.map if datums[0].encoded else map
        pixels = self.transform.apply(
            list(each(self._image, datums, names)), names, self.rng(batch)
        )
        return Batch([pixels, np.array([datum.label for datum in datums], np.float32)], list(names))

    def _record(self, position: int) -> tuple[Datum, str]:
        assert self._database is not None
        key, value = self._database.read(position)
        text = key[:200].decode(errors="replace")
        name = f"record {text if text.isprintable() else key[:100].hex()} of {self._source}"
        try:
            return Datum.FromString(value), name
        except DecodeError:
            raise InputError(f"{name} is corrupt, or not a Datum. Make the data again.") from None

    def _image(self, datum: Datum, name: str) -> images.Image:
        if datum.encoded:
            settings = self.param.transform_param
            if settings.force_color or settings.force_gray:
                return images.decode(datum.data, "color" if settings.force_color else "gray", name)
            return images.decode(datum.data, "stored", name)
        content, shape = datum.data, (datum.channels, datum.height, datum.width)
        values = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, "f")
        if not values.size or min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
            raise InputError(
                f"{name} is corrupt: it has {values.size} values for an image of "
                f"{format_shape(shape)}. Make the data again."
            )
        if not content and not np.isfinite(values).all():
            raise InputError(f"{name} holds values that are not finite. Make the data again.")
        return values.reshape(shape)

    def close(self) -> None:
        super().close()
        if self._database:
            self._database.close()
