"""The ImageData layer: image files, listed with their labels."""

import numpy as np

from ibsync.caffe.layers.base import Shape, register
from ibsync.caffe.layers.batches import Batch, ImageSource
from ibsync.caffe.readers import images
from ibsync.caffe.readers.labels import ImageList


@register("ImageData")
class ImageData(ImageSource):
    top_count = (2, 2)

    def configure(self) -> None:
        super().configure()
        self.settings = settings = self.param.image_data_param
        self.require_source(settings.source, settings.batch_size)
        if bool(settings.new_height) != bool(settings.new_width):
            raise self.error("needs both new_height and new_width, or neither.")
        self.warn_of_unused(settings, "scale", "mean_file", "crop_size", "mirror")

    def guess_shapes(self) -> list[Shape] | None:
        crop = self.param.transform_param.crop_size
        size = (crop, crop) if crop else (self.settings.new_height, self.settings.new_width)
        if not all(size) and (stand_in := self.context.stand_in):
            size = stand_in[1], stand_in[2]
        return [(3 if self.settings.is_color else 1, *size), ()] if all(size) else None

    def open(self) -> list[Shape]:
        source = self.find_file(self.settings.source, "source")
        self._list = ImageList(source, self.context.folder, self.settings.root_folder)
        self.load_mean()
        image, name, _ = self._sample(0)
        return [self.transform.shape(image, name), ()]

    def load(self, batch: int) -> Batch:
        assert self.prefetcher is not None
        skipped = int(self.rng("skip").integers(max(self.settings.rand_skip, 1)))
        indices = []
        for position in self.positions(batch):
            epoch, index = divmod(position + skipped, len(self._list))
            if self.settings.shuffle:
                index = int(self.permutation(len(self._list), epoch)[index])
            indices.append(index)
        pixels, names, labels = zip(
            *self.prefetcher.decoders.map(self._sample, indices), strict=True
        )
        data = self.transform.apply(pixels, names, lambda: self.rng(batch))
        return Batch([data, np.array(labels, np.float32)], list(names))

    def _sample(self, index: int) -> tuple[images.Image, str, int]:
        settings, (_, path, label) = self.settings, self._list.sample(index)
        image = images.read(path, "color" if settings.is_color else "gray")
        if settings.new_height:
            image = images.resize(image, settings.new_height, settings.new_width)
        return image, f"image {path} of {settings.source}", label
