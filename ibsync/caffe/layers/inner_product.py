"""The fully connected layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ibsync.caffe.layers.base import Blob, Layer, Shape, format_shape, register


@register("InnerProduct")
class InnerProduct(Layer):
    top_is_scratch = takes_bfloat16 = True

    def configure(self) -> None:
        self.settings = self.param.inner_product_param
        if not self.settings.num_output:
            raise self.error("needs inner_product_param { num_output: ... } of at least 1.")

    def setup(self, bottoms: Sequence[Shape]) -> None:
        settings = self.settings
        self._inputs = math.prod(bottoms[0][self.axis(settings.axis, bottoms[0]) :])
        shape = (settings.num_output, self._inputs)
        self.add_blob(shape[::-1] if settings.transpose else shape, settings.weight_filler)
        if settings.bias_term:
            self.add_blob(shape[:1], settings.bias_filler)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        axis = self.axis(self.settings.axis, bottoms[0])
        if math.prod(bottoms[0][axis:]) != self._inputs:
            raise self.error(
                f"has weights for {self._inputs} inputs, but got a bottom of "
                f"{format_shape(bottoms[0])}. Crop or resize all samples to one size."
            )
        self._top_shape = (*bottoms[0][:axis], self.settings.num_output)
        return [self._top_shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        narrowed = self.context.narrowed
        rows = narrowed(bottoms[0]).reshape(-1, self._inputs)
        weight = self.blobs[0]
        bias = narrowed(self.blobs[1].data) if self.settings.bias_term else None
        transpose = self.settings.transpose
        if weight.gradient is None or weight.is_shared or self.context.mixed_precision:
            matrix = narrowed(weight.data)
            top = torch.nn.functional.linear(rows, matrix.T if transpose else matrix, bias)
        else:
            arguments = rows, weight.data, bias, weight, transpose
            top = _LinearIntoFlat.apply(*arguments)  # type: ignore[no-untyped-call]
        return [top if len(self._top_shape) == 2 else top.reshape(self._top_shape)]


class _LinearIntoFlat(torch.autograd.Function):
    """Writes the weights' gradient straight into the flat gradients.

    These are most of a net's weights, so a temporary and its copy would cost as much as the sums.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, blob: Blob, transpose: bool
    ) -> Tensor:
        matrix = weight if transpose else weight.T
        ctx.save_for_backward(rows, matrix)
        ctx.blob, ctx.transpose = blob, transpose
        return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)

    @staticmethod
    def backward(ctx: Any, top: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), blob = ctx.saved_tensors, ctx.blob
        for_rows, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_weight:
            left, right = (rows, top) if ctx.transpose else (top, rows)
            blob.gradient.addmm_(left.T, right, beta=0 if blob.gradient_is_stale else 1)
            blob.gradient_is_stale = False
        bias_gradient = top.sum(0) if for_bias else None
        return top @ matrix.T if for_rows else None, None, bias_gradient, None, None
