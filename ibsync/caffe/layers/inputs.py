"""Layers whose tops come from the caller or from a filler: Input, MemoryData and DummyData."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import fillers
from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register

# A GPU makes so many values itself. Fewer are likely labels, which the host wants to check.
_MANY_VALUES = 1 << 14


class Source(Layer):
    """A layer without bottoms whose shapes are written in the net."""

    bottom_count = (0, 0)
    top_count = (1, MANY)
    shapes: list[Shape]

    def one_for_each_top(self, shapes: Sequence[Sequence[int]]) -> list[Shape]:
        tops = len(self.param.top)
        if len(shapes) not in (1, tops):
            raise self.error(f"has {len(shapes)} shapes. Give one, or one for each of its tops.")
        for shape in shapes:
            if min(shape, default=1) < 1:
                raise self.error(f"has shape {format_shape(shape)}. Each size must be at least 1.")
        return [tuple(shapes[index % len(shapes)]) for index in range(tops)]

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return self.shapes


@register("Input")
class Input(Source):
    """Gives zeros, unless the caller of the net gives values."""

    def configure(self) -> None:
        self.shapes = self.one_for_each_top([shape.dim for shape in self.param.input_param.shape])

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [torch.zeros(shape, device=self.context.device) for shape in self.shapes]


@register("MemoryData")
class MemoryData(Source):
    """Serves arrays that a program hands over with `set_arrays`."""

    top_count = (2, 2)
    _arrays: tuple[Tensor, Tensor] | None = None

    def configure(self) -> None:
        settings = self.param.memory_data_param
        shape = (settings.batch_size, settings.channels, settings.height, settings.width)
        if 0 in shape:
            raise self.error("needs batch_size, channels, height and width, each at least 1.")
        self.shapes = [shape, shape[:1]]

    def set_arrays(self, data: object, labels: object) -> None:
        """Take all samples. As with pycaffe's `set_input_arrays`, they are not transformed."""
        samples, targets = (torch.as_tensor(each, dtype=torch.float32) for each in (data, labels))
        if samples.shape[1:] != self.shapes[0][1:] or not 0 < len(samples) == targets.numel():
            raise self.error(
                f"takes samples of {format_shape(self.shapes[0][1:])} with one label each, but "
                f"was given {format_shape(samples.shape)} and {format_shape(targets.shape)}."
            )
        self._arrays = samples, targets.reshape(-1)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self._arrays is None:
            raise self.error(
                "is of type MemoryData, which only a program can feed. Use Data or HDF5Data, or "
                "load the net with ibsync.load_caffe and pass the arrays to it."
            )
        size = self.shapes[0][0]
        rows = (torch.arange(size) + self.context.batch * size) % len(self._arrays[0])
        return [array[rows].to(self.context.device) for array in self._arrays]


@register("DummyData")
class DummyData(Source):
    def configure(self) -> None:
        settings, tops = self.param.dummy_data_param, len(self.param.top)
        shapes: list[Sequence[int]] = [shape.dim for shape in settings.shape]
        axes = (settings.num, settings.channels, settings.height, settings.width)
        if any(axes):
            if shapes or any(len(axis) not in (1, tops) for axis in axes):
                raise self.error(
                    "needs either shape, or num, channels, height and width: each once, or once "
                    "for each top."
                )
            shapes = [[axis[index % len(axis)] for axis in axes] for index in range(tops)]
        self.shapes = self.one_for_each_top(shapes)
        given = list(settings.data_filler) or [caffe_pb2.FillerParameter()]
        if len(given) not in (1, tops):
            raise self.error(f"has {len(given)} data_filler. Give one, or one for each top.")
        self._fillers = [given[index % len(given)] for index in range(tops)]
        for filler, shape in zip(self._fillers, self.shapes, strict=True):
            if problem := fillers.find_problem(filler, shape):
                raise self.error(problem)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        rng = self.rng()
        stream = self.generator() if self.context.runs_ahead else None
        tops = []
        for filler, shape in zip(self._fillers, self.shapes, strict=True):
            top = None
            if stream is not None and math.prod(shape) >= _MANY_VALUES:
                top = _fill_on_device(filler, shape, stream)
            tops.append(
                self.context.upload(fillers.fill(filler, shape, rng)) if top is None else top
            )
        return tops


def _fill_on_device(
    filler: caffe_pb2.FillerParameter, shape: Shape, generator: torch.Generator
) -> Tensor | None:
    """As `fillers.fill`, on the generator's device; None if only the host has this filler."""
    order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    values = torch.empty(shape, device=generator.device, memory_format=order)
    if filler.type == "constant":
        return values.fill_(filler.value)
    if filler.type == "uniform":
        return values.uniform_(filler.min, filler.max, generator=generator)
    if filler.type == "gaussian" and filler.sparse < 0:
        return values.normal_(filler.mean, filler.std, generator=generator)
    return None
