"""Pooling, with Caffe's window placement, which torch's options cannot express in all cases."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe.caffe_pb2 import PoolingParameter
from ibsync.caffe.layers.base import Layer, Shape, format_shape, register
from ibsync.caffe.ops import kernels

_LOWEST = torch.finfo(torch.float32).min


@register("Pooling")
class Pooling(Layer):
    def configure(self) -> None:
        self.settings = settings = self.param.pooling_param
        self.window = window = kernels.Window(
            self._pair("kernel", "kernel_size"), self._pair("stride"), self._pair("pad")
        )
        if settings.pool == PoolingParameter.MAX:
            self.top_count = (1, 2)
        # A second top holds indices, and stochastic pooling has running sums.
        self.takes_bfloat16 = len(self.param.top) < 2 and settings.pool != settings.STOCHASTIC
        if settings.global_pooling:
            if window != ((0, 0), (1, 1), (0, 0)):
                raise self.error("has global_pooling, so it takes no kernel, stride or pad.")
        elif 0 in window.kernel + window.stride:
            raise self.error("needs a kernel_size and a stride of at least 1, or global_pooling.")
        elif any(pad >= kernel for pad, kernel in zip(window.pad, window.kernel, strict=True)):
            raise self.error("needs a pad that is smaller than its kernel.")
        if settings.pool == PoolingParameter.STOCHASTIC and any(window.pad):
            raise self.error("can have a pad only with pool MAX or AVE.")

    def _pair(self, stem: str, field: str = "") -> Shape:
        present = {each.name for each, _ in self.settings.ListFields()}
        both, planar = field or stem, [f"{stem}_h", f"{stem}_w"]
        if present.isdisjoint(planar):
            return (getattr(self.settings, both),) * 2
        if both in present or not present.issuperset(planar):
            raise self.error(f"needs either {both}, or both {stem}_h and {stem}_w.")
        return tuple(getattr(self.settings, name) for name in planar)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape = bottoms[0]
        if len(shape) != 4:
            raise self.error(
                f"needs a bottom of batch x channels x height x width, not {format_shape(shape)}."
            )
        if self.settings.global_pooling:
            self.window = self.window._replace(kernel=shape[2:])
        sizes = []
        for size, kernel, stride, pad in zip(shape[2:], *self.window, strict=True):
            rounding = stride - 1 if self.settings.round_mode == PoolingParameter.CEIL else 0
            count = (size + 2 * pad - kernel + rounding) // stride + 1
            is_outside = any(self.window.pad) and (count - 1) * stride >= size + pad
            sizes.append(count - 1 if is_outside else count)
        if min(sizes) < 1:
            raise self.error(
                f"has a kernel of {format_shape(self.window.kernel)}, too large for a bottom of "
                f"{format_shape(shape)}. Use a larger input, a smaller kernel or global_pooling."
            )
        self.sizes = tuple(sizes)
        return [(*shape[:2], *sizes)] * 2

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        images, method = bottoms[0], self.settings.pool
        if method == PoolingParameter.STOCHASTIC:
            return [self._stochastic(images)]
        if self.context.tracing and self.settings.global_pooling and len(self.param.top) < 2:
            is_max = method == PoolingParameter.MAX
            return [(images.amax if is_max else images.mean)((2, 3), keepdim=True)]
        if not self.context.native:
            return self._maximum(images) if method == PoolingParameter.MAX else self._mean(images)
        if method == PoolingParameter.AVE:
            return [kernels.average_pool(images, self.window, self.sizes)]
        pooled, winners = kernels.max_pool(images, self.window, self.sizes)
        return [pooled, winners.float()] if len(self.param.top) > 1 else [pooled]

    def _torchs_rounding(self, images: Tensor) -> bool | None:
        """The `ceil_mode` with which torch places the windows as Caffe does, if there is one."""
        axes = list(zip(images.shape[2:], self.sizes, *self.window, strict=True))
        if any(2 * pad > kernel or size + 2 * pad < kernel for size, _, kernel, _, pad in axes):
            return None
        if any((count - 1) * stride >= size + pad for size, count, _, stride, pad in axes):
            return None
        return self.settings.round_mode == PoolingParameter.CEIL

    def _padded(self, images: Tensor, value: float) -> Tensor:
        """Pad, or cut, the images to exactly what the windows cover."""
        edges: list[int] = []
        axes = zip(images.shape[2:], self.sizes, *self.window, strict=True)
        for size, count, kernel, stride, pad in axes:
            edges = [pad, (count - 1) * stride + kernel - size - pad, *edges]
        return functional.pad(images, edges, value=value) if any(edges) else images

    def _maximum(self, images: Tensor) -> list[Tensor]:
        kernel, stride, pad = self.window
        if len(self.param.top) < 2 and (ceil := self._torchs_rounding(images)) is not None:
            return [functional.max_pool2d(images, kernel, stride, pad, ceil_mode=ceil)]
        padded = self._padded(images, max(_LOWEST, torch.finfo(images.dtype).min))
        if len(self.param.top) < 2:
            return [functional.max_pool2d(padded, kernel, stride)]
        pooled, places = functional.max_pool2d(padded, kernel, stride, return_indices=True)
        rows, columns = places // padded.shape[3] - pad[0], places % padded.shape[3] - pad[1]
        winners = torch.where(pooled == _LOWEST, -1, rows * images.shape[3] + columns)
        return [pooled, winners.to(pooled.dtype)]

    def _mean(self, images: Tensor) -> list[Tensor]:
        is_global = not self.context.tracing and self.window.kernel == images.shape[2:]
        if is_global and not any(self.window.pad):
            return [images.mean((2, 3), keepdim=True)]
        # On a GPU, torch's gradient for padded channels-last images is wrong (its issue 188344).
        is_sound = images.is_cpu or not any(self.window.pad)
        if is_sound and (ceil := self._torchs_rounding(images)) is not None:
            return [functional.avg_pool2d(images, *self.window, ceil_mode=ceil)]
        padded = self._padded(images, 0)
        means = functional.avg_pool2d(padded, self.window.kernel, self.window.stride)
        # A window's area counts the padding, but not what hangs over beyond it.
        factors = []
        axes = zip(images.shape[2:], self.sizes, *self.window, strict=True)
        for size, count, kernel, stride, pad in axes:
            starts = torch.arange(count, device=images.device) * stride
            factors.append(kernel / (size + 2 * pad - starts).clamp(1, kernel))
        return [means * torch.outer(*factors)]

    def _stochastic(self, images: Tensor) -> Tensor:
        """Pick a value with a chance in proportion to it; when testing, take the expectation."""
        (height, width), (down, across), _ = self.window
        padded = self._padded(images, 0)
        windows = padded.unfold(2, height, down).unfold(3, width, across).flatten(4)
        if not self.training:
            return windows.square().sum(4) / (windows.sum(4) + torch.finfo(torch.float32).tiny)
        sums = windows.detach().cumsum(4)
        totals = sums[..., -1:]
        draws = 1 - torch.rand(totals.shape, generator=self.generator(), device=images.device)
        return windows.gather(4, (sums >= draws * totals).byte().argmax(4, keepdim=True))[..., 0]
