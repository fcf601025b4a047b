"""Layers that combine values: Eltwise across bottoms, Reduction and ArgMax along axes."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe.caffe_pb2 import EltwiseParameter, ReductionParameter
from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register


@register("Eltwise")
class Eltwise(Layer):
    bottom_count = (2, MANY)
    top_is_scratch = takes_bfloat16 = True

    def configure(self) -> None:
        self.settings = settings = self.param.eltwise_param
        count = len(self.param.bottom)
        if settings.coeff and settings.operation == EltwiseParameter.PROD:
            raise self.error("has coeff, which only the operation SUM takes. Remove it.")
        if len(settings.coeff) not in (0, count):
            raise self.error(
                f"has {len(settings.coeff)} coeff for {count} bottoms. Give one for each, or none."
            )
        self._coefficients = list(settings.coeff) or [1.0] * count

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        for name, shape in zip(self.param.bottom, bottoms, strict=True):
            # Nets from the time when all blobs had four axes mix n x c with n x c x 1 x 1.
            if shape + (1,) * (4 - len(shape)) != bottoms[0] + (1,) * (4 - len(bottoms[0])):
                raise self.error(
                    f'needs bottoms of one shape, but "{self.param.bottom[0]}" is '
                    f'{format_shape(bottoms[0])} and "{name}" is {format_shape(shape)}.'
                )
        return [bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        shape = bottoms[0].shape
        bottoms = [each if each.shape == shape else each.reshape(shape) for each in bottoms]
        if self.settings.operation == EltwiseParameter.PROD:
            return [functools.reduce(torch.mul, bottoms)]
        if self.settings.operation == EltwiseParameter.MAX:
            # Ties decide where the gradient goes. In Caffe the second bottom wins against the
            # first, and later ones lose.
            top = torch.where(bottoms[0] > bottoms[1], bottoms[0], bottoms[1])
            for bottom in bottoms[2:]:
                top = torch.where(bottom > top, bottom, top)
            return [top]
        first, second, *others = self._coefficients
        top = torch.add(bottoms[0] if first == 1 else bottoms[0] * first, bottoms[1], alpha=second)
        for bottom, coefficient in zip(bottoms[2:], others, strict=True):
            top.add_(bottom, alpha=coefficient)
        return [top]


@register("Reduction")
class Reduction(Layer):
    """Reduces all axes from `axis` on."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        axis = self.axis(self.param.reduction_param.axis, bottoms[0])
        self._axes = list(range(axis, len(bottoms[0])))
        return [bottoms[0][:axis]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, settings = bottoms[0], self.param.reduction_param
        if settings.operation == ReductionParameter.ASUM:
            x = x.abs()
        elif settings.operation == ReductionParameter.SUMSQ:
            x = x * x
        reduce = x.mean if settings.operation == ReductionParameter.MEAN else x.sum
        return [reduce(self._axes) * settings.coeff]


@register("ArgMax")
class ArgMax(Layer):
    """The places of the `top_k` largest values along `axis`, or else in each whole sample."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape, settings = bottoms[0], self.param.argmax_param
        if settings.HasField("axis"):
            self._axis: int | None = self.axis(settings.axis, shape)
            choices = shape[self._axis]
            self._top_shape = (*shape[: self._axis], settings.top_k, *shape[self._axis + 1 :])
        else:
            self._axis, choices = None, math.prod(shape[1:])
            rows = 2 if settings.out_max_val else 1
            self._top_shape = (math.prod(shape[:1]), rows, settings.top_k, *[1] * (len(shape) - 3))
        self._choices = choices
        if not 1 <= settings.top_k <= choices:
            raise self.error(f"has top_k {settings.top_k}. It must be 1 to {choices}.")
        return [self._top_shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, with_values = bottoms[0].detach(), self.param.argmax_param.out_max_val
        if self._axis is not None:
            values, places = self._largest(x, self._axis)
            return [values if with_values else places]
        values, places = self._largest(x.reshape(-1, self._choices), 1)
        top = torch.stack([places, values], 1) if with_values else places
        return [top.reshape(self._top_shape)]

    def _largest(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        # Of equal values Caffe takes the last and torch the first, so the axis is turned round.
        count, backwards = self.param.argmax_param.top_k, x.flip(axis)
        if count == 1:
            values, places = backwards.max(axis, keepdim=True)
        else:
            if self.context.tracing and torch.onnx.is_in_onnx_export():
                # ONNX's sort is always stable, and has no such option.
                ordered = backwards.sort(axis, descending=True)
            else:
                ordered = backwards.sort(dim=axis, descending=True, stable=True)
            values, places = (each.narrow(axis, 0, count) for each in ordered)
        return values, (self._choices - 1 - places).to(x.dtype)
