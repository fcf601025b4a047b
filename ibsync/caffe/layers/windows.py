"""The WindowData layer of R-CNN: boxes cut from images at random and warped to one size."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync import extras
from ibsync.caffe.formats.blobproto import Array
from ibsync.caffe.layers.base import Shape, format_shape, register
from ibsync.caffe.layers.batches import Batch, ImageSource
from ibsync.caffe.readers import images
from ibsync.caffe.readers.lists import Lines
from ibsync.errors import InputError


class Span(NamedTuple):
    """One axis of a window: the pixels to take, and where they go in the top."""

    taken: slice
    size: int
    before: int
    after: int


@register("WindowData")
class WindowData(ImageSource):
    top_count = (2, 2)

    def configure(self) -> None:
        super().configure()
        self.settings = settings = self.param.window_data_param
        self.require_source(settings.source, settings.batch_size)
        self._crop = self.param.transform_param.crop_size
        if self._crop <= 2 * settings.context_pad:
            raise self.error("needs transform_param { crop_size: ... } above twice context_pad.")
        if settings.crop_mode not in ("warp", "square"):
            raise self.error(f'has crop_mode "{settings.crop_mode}". Use "warp" or "square".')
        if not 0 <= settings.fg_fraction <= 1:
            raise self.error("needs an fg_fraction of 0 to 1.")
        foreground = int(np.float32(settings.batch_size) * np.float32(settings.fg_fraction))
        self._counts = settings.batch_size - foreground, foreground
        self.warn_of_unused(settings, "mean_file", "crop_size", "mirror")
        self.warn_of_unused(self.param.transform_param, "scale")

    def open(self) -> list[Shape]:
        self._lines = Lines(self.find_file(self.settings.source, "source"))
        if not self.context.shapes_only:  # No image is read before the first batch.
            extras.require("images", self.spec.label)
        self._windows = self._read_windows()
        for kind, windows, count in zip(("back", "fore"), self._windows, self._counts, strict=True):
            if count and not len(windows):
                raise self.error(
                    f"needs {kind}ground windows, but {self._lines.path} has none. Check "
                    "fg_threshold, bg_threshold and fg_fraction."
                )
        self.load_mean()
        shape = (3, self._crop, self._crop)
        self._mean = mean = self.transform.mean
        if mean is not None:
            if self.param.transform_param.mean_file and mean.ndim == 3:
                start = max(mean.shape[2] - self._crop, 0) // 2
                mean = mean[:, start : start + self._crop, start : start + self._crop]
            if mean.shape not in (shape, (1, 1, 1), (3, 1, 1)):
                raise self.error(
                    f"has a mean of {format_shape(mean.shape)}, which does not cover its windows "
                    f"of {format_shape(shape)}."
                )
            self._mean = np.broadcast_to(mean, shape)
        return [shape, ()]

    def _read_windows(self) -> list[NDArray[np.int32]]:
        """Return background and foreground rows of: the path's line, label, x1, y1, x2, y2."""
        lines, index = self._lines, 0
        background, foreground = [], []
        try:
            while index < len(lines):
                if not lines[index].startswith("#"):
                    raise ValueError
                path_line, index = index + 1, index + 2
                header: list[int] = []
                while len(header) < 4:
                    header += map(int, lines[index].split())
                    index += 1
                for _ in range(header[3]):
                    label, overlap, *corners = lines[index].split()
                    left, top, right, bottom = map(int, corners)
                    if np.float32(overlap) >= self.settings.fg_threshold:
                        foreground.append((path_line, int(label), left, top, right, bottom))
                    elif np.float32(overlap) < self.settings.bg_threshold:
                        background.append((path_line, 0, left, top, right, bottom))
                    index += 1
            return [np.array(each, np.int32) for each in (background, foreground)]
        except (ValueError, IndexError, OverflowError):
            raise InputError(
                f"{lines.where(min(index, len(lines) - 1))}: the window file is cut short or "
                'wrong. Each image needs "# index", its path, channels, height, width and number '
                'of windows, and for each window a line "label overlap x1 y1 x2 y2".'
            ) from None

    def load(self, batch: int) -> Batch:
        assert self.prefetcher is not None
        rng = self.rng(batch)
        rows = [
            row
            for windows, count in zip(self._windows, self._counts, strict=True)
            if count
            for row in rng.choice(windows, count).tolist()
        ]
        mirrored = (rng.random(len(rows)) < 0.5) & self.param.transform_param.mirror
        data = np.zeros((len(rows), self._crop, self._crop, 3), np.float32).transpose(0, 3, 1, 2)
        names = list(self.prefetcher.decoders.map(self._cut, rows, mirrored, data))
        return Batch([data, np.array([row[1] for row in rows], np.float32)], names)

    def _cut(self, row: list[int], mirrored: bool, out: Array) -> str:
        line, _, left, top, right, bottom = row
        lines, settings = self._lines, self.settings
        path = lines.find(lines[line], line, self.context.folder, settings.root_folder)
        image = images.read(path, "color")
        name = f"the window ({left}, {top}) to ({right}, {bottom}) of {path}"
        longest = max(bottom - top, right - left) + 1
        rows = self._span(top, bottom, image.shape[1], longest)
        columns = self._span(left, right, image.shape[2], longest)
        if rows is None or columns is None:
            raise self.error(f"cannot cut {name}, which is {format_shape(image.shape[1:])}.")
        y, x = rows.before, columns.after if mirrored else columns.before
        height, width = min(rows.size, self._crop - y), min(columns.size, self._crop - x)
        if min(height, width) < 1:
            raise self.error(f"cannot cut {name}, which lies almost wholly outside the image.")
        pixels = images.resize(image[:, rows.taken, columns.taken], height, width)
        place = np.s_[:, y : y + height, x : x + width]
        out[place] = pixels[:, :, ::-1] if mirrored else pixels
        if self._mean is not None:
            out[place] -= self._mean[place]
        out *= settings.scale
        return name

    def _span(self, first: int, last: int, limit: int, longest: int) -> Span | None:
        settings, crop = self.settings, self._crop
        if last < first:
            return None
        if settings.context_pad or settings.crop_mode == "square":
            length = last - first + 1
            half = (longest if settings.crop_mode == "square" else length) / 2
            reach = half * np.float32(crop / (crop - 2 * settings.context_pad))
            first, last = (_round(first + length / 2 + side) for side in (-reach, reach))
        elif first < 0 or last >= limit:
            return None
        scale = np.float32(crop / (last - first + 1))
        start, stop = max(first, 0), min(last + 1, limit)
        if stop <= start:
            return None
        size, before, after = (
            _round(count * scale) for count in (stop - start, start - first, last + 1 - stop)
        )
        return Span(slice(start, stop), size, before, after)


def _round(value: float | np.float32) -> int:
    """Round halves away from zero, as C does."""
    return int(math.copysign(math.floor(math.fabs(value) + 0.5), value))
