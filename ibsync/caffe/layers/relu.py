"""The rectifier."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ibsync.caffe.layers.base import Layer, register


@register("ReLU")
class ReLU(Layer):
    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        slope = self.param.relu_param.negative_slope
        if slope:
            return [functional.leaky_relu(bottoms[0], slope, self.may_overwrite and slope > 0)]
        return [functional.relu(bottoms[0], self.may_overwrite)]
