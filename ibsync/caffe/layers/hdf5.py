"""HDF5Data, which reads rows as they are needed, and HDF5Output."""

import contextlib
import fcntl
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ibsync.caffe.formats import files
from ibsync.caffe.formats.blobproto import Array
from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register
from ibsync.caffe.layers.batches import Batch, BatchSource
from ibsync.caffe.ops.blob import to_numpy
from ibsync.caffe.readers.lists import Lines
from ibsync.errors import InputError


@register("HDF5Data")
class HDF5Data(BatchSource):
    """Reads each top from the data set of its name. Shuffling mixes files, and the rows of each."""

    top_count = (1, MANY)
    _file: Any = None

    def configure(self) -> None:
        self.settings = self.param.hdf5_data_param
        self.require_source(self.settings.source, self.settings.batch_size)
        if self.param.HasField("transform_param"):
            raise self.error(
                "has a transform_param, which HDF5Data does not apply. Transform the values in "
                "the files, and then remove it."
            )

    def open(self) -> list[Shape]:
        source = self.find_file(self.settings.source, "source")
        if source.suffix in (".h5", ".hdf5"):
            raise self.error(f"has source {source}, but needs a text file that lists such files.")
        lines, folder = Lines(source), self.context.folder
        self._paths: list[Path] = []
        for index, line in enumerate(lines):
            # Caffe takes several paths on a line, and so none with a space in it. Both work here.
            several = all(files.search(word, source.parent, folder) for word in line.split())
            names = line.split() if several else [line]
            self._paths += [lines.find(name, index, folder) for name in names]
        layouts = [self._layout(path) for path in self._paths]
        for path, (_, shapes) in zip(self._paths, layouts, strict=True):
            if shapes != layouts[0][1]:
                ours, first = (" and ".join(map(format_shape, x)) for x in (shapes, layouts[0][1]))
                raise self.error(
                    f"reads rows of {first} in {self._paths[0]}, but {ours} in {path}."
                )
        self._rows = np.array([rows for rows, _ in layouts])
        if not self._rows.any():
            raise self.error(f"has no rows in any of the files that {source} lists.")
        return layouts[0][1]

    def _layout(self, path: Path) -> tuple[int, list[Shape]]:
        shapes = []
        with self._reading(path) as file:
            for name in self.param.top:
                dataset = file.get(name)
                if not getattr(dataset, "shape", None) or dataset.dtype.kind not in "fiub":
                    raise self.error(
                        f'has top "{name}", but {path} has no array of numbers of that name. It '
                        f"has: {', '.join(file) or 'nothing'}."
                    )
                shapes.append(dataset.shape)
        if len({shape[0] for shape in shapes}) > 1:
            raise self.error(
                f"needs as many rows for each top, but those of {path} are "
                f"{' and '.join(map(format_shape, shapes))}."
            )
        return shapes[0][0], [shape[1:] for shape in shapes]

    def load(self, batch: int) -> Batch:
        parts: list[list[Array]] = []
        names: list[str] = []
        for path, rows in self._runs(self.positions(batch)):
            with self._reading(path) as file:
                parts.append([self._read(file[top], rows) for top in self.param.top])
            names += [f"row {row} of {path}" for row in rows.tolist()]
        tops = [np.concatenate(each) for each in zip(*parts, strict=True)]
        for name, values in zip(self.param.top, tops, strict=True):
            if np.isnan(values).any():
                sample = names[np.argwhere(np.isnan(values))[0, 0]]
                raise self.error(f'finds a value of "{name}" that is not a number in {sample}.')
        return Batch(tops, names)

    def _runs(self, positions: range) -> Iterator[tuple[Path, NDArray[np.int64]]]:
        """Yield the rows that make up a batch, a file at a time."""
        position, count = positions.start, len(self._paths)
        while position < positions.stop:
            epoch, index = divmod(position, int(self._rows.sum()))
            shuffle = self.settings.shuffle
            order = self.rng("files", epoch).permutation(count) if shuffle else np.arange(count)
            ends = self._rows[order].cumsum()
            place = ends.searchsorted(index, "right")
            file, size = int(order[place]), int(self._rows[order[place]])
            start = index - int(ends[place]) + size
            rows = np.arange(start, min(size, start + positions.stop - position))
            yield self._paths[file], self.permutation(size, epoch, file)[rows] if shuffle else rows
            position += len(rows)

    def _read(self, dataset: Any, rows: NDArray[np.int64]) -> Array:
        if self.settings.shuffle:
            return np.array([dataset[row] for row in rows.tolist()], np.float32)
        return np.asarray(dataset[rows[0] : rows[-1] + 1], np.float32)

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[Any]:
        import h5py

        try:
            if self._file is None or self._open_path != path:
                self._close_file()
                self._file = h5py.File(path, "r", locking=False)
                self._open_path: Path = path
            yield self._file
        except InputError:
            raise
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{path} is cut short, corrupt or not HDF5: {error}") from None

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        super().close()
        self._close_file()


@register("HDF5Output")
class HDF5Output(Layer):
    """Appends each batch to the data sets `data` and `label`, with four axes as in Caffe.

    While one solver writes the file, the next writes one with `.1` after its name, and so on.
    """

    bottom_count = (2, 2)
    top_count = (0, 0)
    _claim: BinaryIO | None = None

    def configure(self) -> None:
        if not self.param.hdf5_output_param.file_name:
            raise self.error("needs hdf5_output_param { file_name: ... }.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return []

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        import h5py

        name, mode = self.param.hdf5_output_param.file_name, "a" if self._claim else "w"
        try:
            self._claim = self._claim or _claim_file(name)
            with h5py.File(self._claim.name, mode, locking=False) as file:
                for key, bottom in zip(("data", "label"), bottoms, strict=True):
                    shape = (*bottom.shape, *[1] * (4 - bottom.dim()))
                    if key not in file:
                        file.create_dataset(key, (0, *shape[1:]), "f", maxshape=(None, *shape[1:]))
                    dataset = file[key]
                    if dataset.shape[1:] != shape[1:]:
                        raise self.error("needs samples of the same shape in every batch.")
                    dataset.resize(len(dataset) + shape[0], 0)
                    dataset[len(dataset) - shape[0] :] = to_numpy(bottom).reshape(shape)
        except OSError as error:
            raise self.error(f"cannot write {name}: {error}") from None
        return []

    def close(self) -> None:
        if self._claim:
            self._claim.close()


def _claim_file(name: str) -> BinaryIO:
    """Lock the first of `name`, `name.1`, ... that no other solver has locked.

    On a file system without locks, take the first that does not exist yet.
    """
    number = 0
    while True:
        path = Path(f"{name}.{number}" if number else name)
        try:
            file, is_new = path.open("xb"), True
        except FileExistsError:
            file, is_new = path.open("ab"), False
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if is_new and not isinstance(error, BlockingIOError):
                return file
        file.close()
        number += 1
