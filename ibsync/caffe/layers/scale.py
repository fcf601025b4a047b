"""Scale and Bias: multiplying by, or adding, an array that spans some of the bottom's axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe import caffe_pb2
from ibsync.caffe.layers.base import Layer, Shape, format_shape, register


class Broadcast(Layer):
    """The base of Scale and Bias. Their array is the second bottom, or else the first blob."""

    bottom_count = (1, 2)
    top_is_scratch = True
    settings: caffe_pb2.ScaleParameter | caffe_pb2.BiasParameter

    def array_shape(self, bottoms: Sequence[Shape]) -> Shape:
        if len(bottoms) == 2:
            return bottoms[1]
        axis, count = self.axis(self.settings.axis, bottoms[0]), self.settings.num_axes
        if not -1 <= count <= len(bottoms[0]) - axis:
            raise self.error(
                f"has num_axes {count}, but its bottom of {format_shape(bottoms[0])} allows 0 to "
                f"{len(bottoms[0]) - axis} from axis {axis}, or -1 for all of those."
            )
        return bottoms[0][axis:] if count == -1 else bottoms[0][axis : axis + count]

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape = bottoms[0]
        for array in [*bottoms[1:], *(blob.shape for blob in self.blobs)]:
            axis = self.axis(self.settings.axis, shape) if array else 0
            if shape[axis : axis + len(array)] != array:
                raise self.error(
                    f"cannot apply an array of {format_shape(array)} to a bottom of "
                    f"{format_shape(shape)} from axis {axis}. The sizes must be equal from that "
                    "axis on; set axis, or drop axes of size 1 with a Reshape layer."
                )
            self.spread = (*array, *[1] * (len(shape) - axis - len(array)))
            self.per_channel = axis == len(array) == 1
        return [shape]

    def array(self, bottoms: Sequence[Tensor]) -> Tensor:
        return bottoms[1] if len(bottoms) == 2 else self.blobs[0].data


@register("Bias")
class Bias(Broadcast):
    def setup(self, bottoms: Sequence[Shape]) -> None:
        self.settings = self.param.bias_param
        if len(bottoms) == 1:
            self.add_blob(self.array_shape(bottoms), self.settings.filler)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [bottoms[0] + self.array(bottoms).reshape(self.spread)]


@register("Scale")
class Scale(Broadcast):
    def setup(self, bottoms: Sequence[Shape]) -> None:
        self.settings = settings = self.param.scale_param
        self.takes_bfloat16 = len(bottoms) == 1
        shape = self.array_shape(bottoms)
        if len(bottoms) == 1:
            self.add_blob(shape, settings.filler if settings.HasField("filler") else 1.0)
        self._bias = self.add_blob(shape, settings.bias_filler) if settings.bias_term else None

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, scale = bottoms[0], self.array(bottoms)
        bias = self._bias.data if self._bias else None
        if self.per_channel and x.dim() > 2 and not self.context.tracing and x.numel():
            # Batch normalisation with mean 0 and variance 1 is this layer in one fused kernel.
            mean, variance = torch.zeros_like(scale), torch.ones_like(scale)
            return [torch.native_batch_norm(x, scale, bias, mean, variance, False, 0, 0)[0]]
        y = x * scale.reshape(self.spread)
        return [y if bias is None else y.add_(bias.reshape(self.spread))]
