"""Layers that normalise values without learning anything: LRN, MVN and Softmax."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe import caffe_pb2
from ibsync.caffe.layers.base import Layer, Shape, format_shape, register

# LRN makes a dozen passes over its values. On a CPU it takes them in pieces that stay in cache.
_PIECE_VALUES_PER_THREAD = 96 << 10


@register("LRN")
class LRN(Layer):
    """Divides each value by a power of the squares around it."""

    def configure(self) -> None:
        self.settings = self.param.lrn_param
        if self.settings.local_size % 2 == 0:
            raise self.error(f"has local_size {self.settings.local_size}. It must be odd.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if len(bottoms[0]) != 4:
            raise self.error(
                f"needs a bottom of batch x channels x height x width, not of "
                f"{format_shape(bottoms[0])}."
            )
        return [bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, settings, size = bottoms[0], self.settings, self.settings.local_size
        if settings.norm_region == caffe_pb2.LRNParameter.ACROSS_CHANNELS:
            if self.context.tracing or type(x) is not Tensor:
                squares = functional.pad((x * x).flatten(2).unsqueeze(1), [0, 0, *[size // 2] * 2])
                mean = functional.avg_pool2d(squares, (size, 1), stride=1).reshape_as(x)
                return [x * (settings.k + settings.alpha * mean) ** -settings.beta]
            constants = size, settings.alpha / size, settings.beta, settings.k
            return [_AcrossChannels.apply(x, *constants)]  # type: ignore[no-untyped-call]
        # Padded beforehand, since torch's pooling refuses a window larger than the image.
        squares = functional.pad(x * x, [size // 2] * 4)
        mean = functional.avg_pool2d(squares, size, stride=1)
        return [x * (1 + settings.alpha * mean) ** -settings.beta]  # Caffe ignores k here.


class _AcrossChannels(torch.autograd.Function):
    """y = x * s ^ -beta, where s = k + weight * (the sum of x * x over a window of channels)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, weight: float, beta: float, k: float) -> Tensor:
        whole = [x, *(torch.empty_like(x) for _ in range(3))]
        for piece, factor, y_over_s, y in _pieces(*whole):
            s = _window_sum(piece * piece, size, weight, k)
            torch.log(s, out=factor).mul_(-beta).exp_()  # On a CPU, four times as fast as `pow`.
            torch.mul(piece, factor, out=y)
            torch.div(y, s, out=y_over_s)
        ctx.save_for_backward(*whole[:3])
        ctx.size, ctx.slope = size, -2 * weight * beta
        return whole[3]

    @staticmethod
    def backward(ctx: Any, top: Tensor) -> tuple[Tensor | None, ...]:
        bottom = torch.empty_like(ctx.saved_tensors[0])
        for x, factor, y_over_s, dy, dx in _pieces(*ctx.saved_tensors, top, bottom):
            through_s = _window_sum(dy * y_over_s, ctx.size, ctx.slope, 0).mul_(x)
            torch.addcmul(through_s, dy, factor, out=dx)
        return bottom, None, None, None, None


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut image batches of one shape alike, never across channels."""
    if tensors[0].device.type != "cpu" or not tensors[0].numel():
        yield tensors
        return
    _, channels, height, width = tensors[0].shape
    rows = max(_PIECE_VALUES_PER_THREAD * torch.get_num_threads() // (channels * width), 1)
    for images in zip(*(each.split(max(rows // height, 1)) for each in tensors), strict=True):
        yield from zip(*(each.chunk(-(-height // rows), 2) for each in images), strict=True)


def _window_sum(values: Tensor, size: int, weight: float, start: float) -> Tensor:
    """Return start + weight * the sum over the `size` channels around each value."""
    total = torch.add(values.new_full((), start), values, alpha=weight)
    for shift in range(1, min(size // 2 + 1, values.shape[1])):
        total[:, shift:].add_(values[:, :-shift], alpha=weight)
        total[:, :-shift].add_(values[:, shift:], alpha=weight)
    return total


@register("MVN")
class MVN(Layer):
    """Gives each channel of each sample, or each whole sample, mean 0 and variance 1."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        # Caffe gives the top four axes, however few the bottom has.
        self._top_shape = (*bottoms[0], *[1] * (4 - len(bottoms[0])))
        first = 1 if self.param.mvn_param.across_channels else 2
        self._axes = list(range(first, len(self._top_shape)))
        return [self._top_shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, settings = bottoms[0].reshape(self._top_shape), self.param.mvn_param
        if settings.normalize_variance and self.context.tracing:
            y = x - x.mean(self._axes, keepdim=True)
            return [y / ((y * y).mean(self._axes, keepdim=True).sqrt() + settings.eps)]
        if settings.normalize_variance:
            return [_Standardise.apply(x, self._axes, settings.eps)]  # type: ignore[no-untyped-call]
        return [x - x.mean(self._axes, keepdim=True)]


class _Standardise(torch.autograd.Function):
    """Caffe's gradient, which treats `std + eps` as the deviation, and is finite where std is 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: list[int], eps: float) -> Tensor:
        y = x - x.mean(axes, keepdim=True)
        deviation = (y * y).mean(axes, keepdim=True).sqrt_().add_(eps)
        ctx.save_for_backward(y.div_(deviation), deviation)
        ctx.axes = axes
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y, deviation), axes = ctx.saved_tensors, ctx.axes
        dx = dy - dy.mean(axes, keepdim=True) - y * (y * dy).mean(axes, keepdim=True)
        return dx / deviation, None, None


@register("Softmax")
class Softmax(Layer):
    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        self._axis = self.axis(self.param.softmax_param.axis, bottoms[0])
        return [bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x = bottoms[0]
        if self._axis == 1 and not self.context.tracing and x.stride(1) == 1:
            # torch would copy it to channels-first.
            return [x.movedim(1, -1).softmax(-1).movedim(-1, 1)]
        return [x.softmax(self._axis)]
