"""Runs common chains of layers as one step, which saves passes over memory.

A fused step takes the first layer's bottom and gives the last layer's top. It returns None where
it would not pay, or does not apply to the shapes at hand; the layers then run one by one.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from ibsync.caffe.caffe_pb2 import LRNParameter, PoolingParameter
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.layers.batch_norm import BatchNorm
from ibsync.caffe.layers.convolution import Convolution
from ibsync.caffe.layers.pooling import Pooling
from ibsync.caffe.ops import kernels

Fused = Callable[[Tensor], Tensor | None]


def fuse(first: Layer, second: Layer) -> Fused | None:
    """Return one step for two layers, each with one bottom and one top, if there is one."""
    if isinstance(first, Convolution) and isinstance(second, Pooling):
        if second.settings.pool == PoolingParameter.MAX:
            return functools.partial(_convolve_and_pool, first, second)
    elif isinstance(first, BatchNorm) and second.param.type == "Scale":
        settings = second.param.scale_param
        if (settings.axis, settings.num_axes) == (1, 1):
            return functools.partial(_normalize_and_scale, first, second)
    elif (first.param.type, second.param.type) == ("ReLU", "LRN"):
        lrn = second.param.lrn_param
        is_usual = lrn.norm_region == LRNParameter.ACROSS_CHANNELS and lrn.beta == 0.75
        if is_usual and not first.param.relu_param.negative_slope:
            return functools.partial(_rectify_and_normalize, second)
    return None


def _convolve_and_pool(convolution: Convolution, pooling: Pooling, images: Tensor) -> Tensor | None:
    if not convolution.suits_lanes(images):
        return None
    return convolution.convolve_in_lanes(images, pooling.window, pooling.sizes)


def _normalize_and_scale(batch_norm: BatchNorm, scale: Layer, bottom: Tensor) -> Tensor:
    return batch_norm.normalize(bottom, *(blob.data for blob in scale.blobs))


def _rectify_and_normalize(lrn: Layer, images: Tensor) -> Tensor | None:
    if not lrn.context.native:
        return None
    settings = lrn.param.lrn_param
    return kernels.rectified_lrn(images, settings.local_size, settings.alpha, settings.k)
