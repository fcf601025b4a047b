"""The base of the layers that read batches from files."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray
from torch import Tensor

from ibsync.caffe.formats.blobproto import Array
from ibsync.caffe.layers.base import Layer, MissingFileError, Shape
from ibsync.caffe.ops import memory
from ibsync.caffe.readers.prefetch import Prefetcher
from ibsync.caffe.readers.transform import Transform

log = logging.getLogger("ibsync")


class Batch(NamedTuple):
    """The tops' values for one batch, and the names of its samples."""

    tops: list[Array]
    names: Sequence[str]
    """Of the samples, as in `record 00001734 of train_lmdb`."""


class BatchSource(Layer):
    """A layer that loads batches from files, ahead of their use.

    `load(n)` runs on another thread, and depends only on n, the files and the seed.
    """

    bottom_count = (0, 0)
    top_count = (1, 2)
    batch_size: int
    prefetcher: Prefetcher[Batch] | None = None

    def open(self) -> list[Shape]:
        """Open the files, and return the shape of one sample in each top."""
        raise NotImplementedError

    def load(self, batch: int) -> Batch:
        raise NotImplementedError

    def guess_shapes(self) -> list[Shape] | None:
        """Return what `open` would, if the settings alone tell."""
        return None

    def require_source(self, source: str, batch_size: int) -> None:
        if not source or not batch_size:
            raise self.error("needs a source, and a batch_size of at least 1.")
        self.batch_size = batch_size

    def warn_of_unused(self, block: Message, *fields: str) -> None:
        for field, _ in block.ListFields():
            if field.name in fields:
                log.warning(
                    "%s has %s in its %s, where it has no effect, as in Caffe",
                    *(self.spec.label, field.name, block.DESCRIPTOR.name),
                )

    def setup(self, bottoms: Sequence[Shape]) -> None:
        try:
            shapes = self.open()
        except MissingFileError as error:
            guess = self.guess_shapes() if self.context.shapes_only else None
            if guess is None:
                raise
            shapes, self.guessed_shapes = guess, True
            self.context.missing.append(error)
        self._shapes = [(self.batch_size, *shape) for shape in shapes]
        self._names: Sequence[str] = []
        self._seed = self.context.seed
        self._order = (-1, np.empty(0, np.int64))
        self.prefetcher = Prefetcher(self.load, 4 * sum(map(math.prod, self._shapes)))

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return self._shapes

    def positions(self, batch: int) -> range:
        return range(batch * self.batch_size, (batch + 1) * self.batch_size)

    def permutation(self, count: int, *purpose: int) -> NDArray[np.int64]:
        """Return the same order for the same purpose, such as an epoch, on every solver."""
        seed = self.derive_seed("shuffle", count, *purpose)
        if self._order[0] != seed:
            self._order = seed, np.random.default_rng(seed).permutation(count)
        return self._order[1]

    def prefetch(self, batches: Sequence[int]) -> None:
        self._current_prefetcher().announce(batches)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        with memory.explaining_exhaustion(self.spec.where):
            tops, self._names = self._current_prefetcher().get(self.context.batch)
        return [self.context.upload(top) for top in tops]

    def describe_sample(self, index: int) -> str:
        return self._names[index] if self._names else super().describe_sample(index)

    def close(self) -> None:
        if self.prefetcher:
            self.prefetcher.close()

    def _current_prefetcher(self) -> Prefetcher[Batch]:
        assert self.prefetcher is not None
        if self._seed != self.context.seed:  # A snapshot was restored.
            self._seed = self.context.seed
            self.prefetcher.forget()
        return self.prefetcher


class ImageSource(BatchSource):
    """A source of images and labels that has a `transform_param`."""

    def configure(self) -> None:
        self.transform = Transform(self.param.transform_param, self.training, self.error)

    def load_mean(self) -> None:
        if name := self.param.transform_param.mean_file:
            self.transform.load_mean(self.find_file(name, "mean_file"))

    def guess_shapes(self) -> list[Shape] | None:
        settings = self.param.transform_param
        if not settings.crop_size:
            return [self.context.stand_in, ()] if self.context.stand_in else None
        channels = 1 if settings.force_gray else 3
        if len(settings.mean_value) > 1:
            channels = len(settings.mean_value)
        return [(channels, settings.crop_size, settings.crop_size), ()]
