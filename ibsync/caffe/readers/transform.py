"""Turns images into a batch as `transform_param` says: crop, mirror, mean and scale."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ibsync.caffe.caffe_pb2 import TransformationParameter
from ibsync.caffe.formats import blobproto
from ibsync.caffe.formats.blobproto import Array
from ibsync.caffe.readers.images import Image
from ibsync.errors import InputError


def _size(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


class Transform:
    """A layer's `transform_param`. `error` makes an exception of words that follow its name."""

    def __init__(
        self, settings: TransformationParameter, training: bool, error: Callable[[str], InputError]
    ) -> None:
        self.settings, self._training, self._error = settings, training, error
        if settings.mean_file and settings.mean_value:
            raise error("has both mean_file and mean_value. Keep one.")
        if settings.force_color and settings.force_gray:
            raise error("has both force_color and force_gray. Keep one.")
        self.mean: Array | None = None
        if settings.mean_value:
            self.mean = np.array(settings.mean_value, np.float32).reshape(-1, 1, 1)

    def load_mean(self, path: Path) -> None:
        mean = blobproto.read(path)
        self.mean = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean

    def shape(self, image: Image, name: str) -> tuple[int, ...]:
        """Return the shape that an image will have, or refuse it."""
        settings, crop = self.settings, self.settings.crop_size
        if self.mean is not None and settings.mean_file and self.mean.shape != image.shape:
            raise self._error(
                f"has the mean file {settings.mean_file} of {_size(self.mean.shape)}, but "
                f"{name} is {_size(image.shape)}. Make the mean from these images, or use "
                "mean_value."
            )
        if len(settings.mean_value) not in (0, 1, len(image)):
            raise self._error(
                f"has {len(settings.mean_value)} mean_value, but {name} is {_size(image.shape)}. "
                "Give one, or one for each channel."
            )
        if crop > min(image.shape[1:]):
            raise self._error(
                f"has crop_size {crop}, but {name} is only {_size(image.shape)}. Lower crop_size "
                "or resize the images."
            )
        return (len(image), crop, crop) if crop else image.shape

    def apply(
        self,
        images: Sequence[Image] | Image,
        names: Sequence[str],
        make_rng: Callable[[], np.random.Generator],
    ) -> Array:
        """Return the batch, stored channels-last. The images may come as one array."""
        shape = channels, height, width = self.shape(images[0], names[0])
        batch = np.empty((len(images), height, width, channels), np.float32).transpose(0, 3, 1, 2)
        if not isinstance(images, np.ndarray):
            self._require_alike(images, names, shape)
        if self.settings.crop_size or self.settings.mirror:
            draws = make_rng().random((len(images), 3))
            for each in zip(images, batch, draws, strict=True):
                self._place(*each)
        else:
            self._subtract(np.asarray(images), self.mean, batch)
        if self.settings.scale != 1:
            batch *= np.float32(self.settings.scale)
        return batch

    def _require_alike(
        self, images: Sequence[Image], names: Sequence[str], shape: tuple[int, ...]
    ) -> None:
        for image, name in zip(images, names, strict=True):
            if image.shape != images[0].shape and self.shape(image, name) != shape:
                raise self._error(
                    f"got {names[0]} of {_size(images[0].shape)} and {name} of "
                    f"{_size(image.shape)} in one batch. Resize the images, or set crop_size, "
                    "force_color or a batch_size of 1."
                )

    def _place(self, image: Image, out: Array, draws: Sequence[float]) -> None:
        window = [slice(None)]
        for size, kept, draw in zip(image.shape[1:], out.shape[1:], draws, strict=False):
            start = int(draw * (size - kept + 1)) if self._training else (size - kept) // 2
            window.append(slice(start, start + kept))
        mean = self.mean
        if mean is not None and self.settings.mean_file:
            mean = mean[tuple(window)]
        is_mirrored = self.settings.mirror and draws[2] < 0.5  # Caffe mirrors in tests too.
        self._subtract(image[tuple(window)], mean, out[:, :, ::-1] if is_mirrored else out)

    @staticmethod
    def _subtract(pixels: Image, mean: Array | None, out: Array) -> None:
        if mean is None:
            out[...] = pixels
        else:
            np.subtract(pixels, mean, out=out)
