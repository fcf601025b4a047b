"""Spatial pyramid pooling."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe import caffe_pb2
from ibsync.caffe.layers import create_layer
from ibsync.caffe.layers.base import Layer, Shape, format_shape, register


@register("SPP")
class SPP(Layer):
    """Pools each image into 1 x 1 bins, 2 x 2, 4 x 4 and so on, and joins the results."""

    def configure(self) -> None:
        self.settings = self.param.spp_param
        if not self.settings.pyramid_height:
            raise self.error("needs spp_param { pyramid_height: ... } of at least 1.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape = bottoms[0]
        if len(shape) != 4:
            raise self.error(
                f"needs a bottom of batch x channels x height x width, not {format_shape(shape)}."
            )
        self._levels = [
            self._pooling(level, shape) for level in range(self.settings.pyramid_height)
        ]
        pooled = [level.reshape(bottoms)[0] for level in self._levels]
        if len(pooled) == 1:  # Caffe does not flatten a single level.
            return pooled
        return [(shape[0], sum(math.prod(each[1:]) for each in pooled))]

    def _pooling(self, level: int, shape: Shape) -> Layer:
        bins = 2**level
        height, width = (max(-(-size // bins), 1) for size in shape[2:])
        pad_h, pad_w = (height * bins - shape[2] + 1) // 2, (width * bins - shape[3] + 1) // 2
        if pad_h >= height or pad_w >= width:
            raise self.error(
                f"cannot cut images of {format_shape(shape[2:])} into {bins} x {bins} bins. "
                f"Lower pyramid_height to {level}, or use larger images."
            )
        param = caffe_pb2.LayerParameter(
            name=self.name, type="Pooling", bottom=["image"], top=["bins"], phase=self.param.phase
        )
        pooling = param.pooling_param
        method = caffe_pb2.SPPParameter.PoolMethod.Name(self.settings.pool)
        pooling.pool = caffe_pb2.PoolingParameter.PoolMethod.Value(method)
        pooling.kernel_h, pooling.stride_h, pooling.pad_h = height, height, pad_h
        pooling.kernel_w, pooling.stride_w, pooling.pad_w = width, width, pad_w
        layer = create_layer(dataclasses.replace(self.spec, param=param), self.context)
        layer.setup([shape])
        layer.bottom_shapes = [shape]
        return layer

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        pooled = [level.forward(bottoms)[0] for level in self._levels]
        return pooled if len(pooled) == 1 else [torch.cat([each.flatten(1) for each in pooled], 1)]
