"""Layers that apply one function to each value, and Dropout."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe import caffe_pb2
from ibsync.caffe.layers.base import Layer, Shape, format_shape, register


class Activation(Layer):
    """A layer with one bottom, and one top of the same shape."""

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(bottoms[0])]

    def apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@register("Sigmoid")
class Sigmoid(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@register("TanH")
class TanH(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.tanh()


@register("AbsVal")
class AbsVal(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return x.abs()


@register("BNLL")
class BNLL(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return functional.softplus(x)


@register("ELU")
class ELU(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return functional.elu(x, self.param.elu_param.alpha)


@register("Swish")
class Swish(Activation):
    def apply(self, x: Tensor) -> Tensor:
        beta = self.param.swish_param.beta
        return functional.silu(x) if beta == 1 else x * (beta * x).sigmoid()


@register("Clip")
class Clip(Activation):
    def configure(self) -> None:
        if not self.param.HasField("clip_param"):
            raise self.error("needs clip_param { min: ... max: ... }.")
        self._low, self._high = self.param.clip_param.min, self.param.clip_param.max
        if self._low > self._high:
            raise self.error(f"has min {self._low:g} above its max {self._high:g}. Swap them.")

    def apply(self, x: Tensor) -> Tensor:
        return x.clamp(self._low, self._high)


@register("Threshold")
class Threshold(Activation):
    def apply(self, x: Tensor) -> Tensor:
        return (x > self.param.threshold_param.threshold).to(x.dtype)


@register("PReLU")
class PReLU(Activation):
    def setup(self, bottoms: Sequence[Shape]) -> None:
        settings = self.param.prelu_param
        if len(bottoms[0]) < 2:
            raise self.error(f"needs a bottom with channels, not of {format_shape(bottoms[0])}.")
        self._slopes = self.add_blob(
            () if settings.channel_shared else bottoms[0][1:2],
            settings.filler if settings.HasField("filler") else 0.25,
        )

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if self._slopes.shape not in ((), bottoms[0][1:2]):
            raise self.error(
                f"has slopes for {self._slopes.size} channels, but got a bottom of "
                f"{format_shape(bottoms[0])}."
            )
        return [bottoms[0]]

    def apply(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self._slopes.data.reshape(-1))


@register("Power")
class Power(Activation):
    """Computes (scale * x + shift) ^ power."""

    def apply(self, x: Tensor) -> Tensor:
        settings = self.param.power_param
        if settings.scale == 0:
            # 0 ^ 0.5 has no finite slope, but a constant's gradient is 0 whatever its value.
            return x * 0 + x.new_tensor(settings.shift) ** settings.power
        x = _affine(x, settings.scale, settings.shift)
        return x if settings.power == 1 else x**settings.power


@register("Exp")
class Exp(Activation):
    """Computes base ^ (scale * x + shift)."""

    def configure(self) -> None:
        self._log_base = _log_of_base(self, self.param.exp_param)

    def apply(self, x: Tensor) -> Tensor:
        settings = self.param.exp_param
        return _affine(x, settings.scale * self._log_base, settings.shift * self._log_base).exp()


@register("Log")
class Log(Activation):
    """The logarithm of scale * x + shift."""

    def configure(self) -> None:
        self._log_base = _log_of_base(self, self.param.log_param)
        if self._log_base == 0:
            raise self.error("has base 1, which no logarithm has. Use another, or -1 for e.")

    def apply(self, x: Tensor) -> Tensor:
        settings = self.param.log_param
        return _affine(_affine(x, settings.scale, settings.shift).log(), 1 / self._log_base, 0)


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    if scale != 1:
        x = x * scale
    return x + shift if shift else x


def _log_of_base(layer: Layer, settings: caffe_pb2.ExpParameter | caffe_pb2.LogParameter) -> float:
    if settings.base == -1:
        return 1.0
    if not 0 < settings.base < math.inf:
        raise layer.error(f"has base {settings.base:g}. It must be above 0, or -1 for e.")
    return math.log(settings.base)


@register("ReLU")
class ReLU(Layer):
    takes_bfloat16 = True

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        slope = self.param.relu_param.negative_slope
        if slope:
            return [functional.leaky_relu(bottoms[0], slope, self.may_overwrite and slope > 0)]
        return [functional.relu(bottoms[0], self.may_overwrite)]


@register("Dropout")
class Dropout(Layer):
    """Zeroes values at random when training, and scales the others up so that the mean stays."""

    def configure(self) -> None:
        self._ratio = self.param.dropout_param.dropout_ratio
        if not 0 <= self._ratio < 1:
            raise self.error(
                f"has dropout_ratio {self._ratio:g}. It is the share of values to drop: at least "
                "0 and below 1."
            )

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x = bottoms[0]
        if not self.training or self._ratio == 0:
            return [x]
        if self.context.tracing:
            return [torch.dropout(x, self._ratio, train=True)]
        # The mask is drawn in x's own memory order, so that the product is one straight pass.
        mask = torch.empty_like(x, requires_grad=False)
        flat = mask.as_strided((mask.numel(),), (1,))
        if x.device.type == "cpu" and x.dtype == torch.float32:
            self.rng().random(dtype=np.float32, out=flat.numpy())  # Faster than torch's generator.
        else:
            flat.uniform_(generator=self.generator())
        return [x * mask.ge_(self._ratio).mul_(1 / (1 - self._ratio))]
