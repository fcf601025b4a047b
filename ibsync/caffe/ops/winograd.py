"""Large convolutions of 3 x 3 and 5 x 5 on the CPU, with fewer products: see winograd.h."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ibsync.caffe.ops import kernels, threads
from ibsync.caffe.ops.blob import Shape
from ibsync.caffe.ops.kernels import shown, stored
from ibsync.engine import _compute

# Smaller layers take under a millisecond anyway, and keep the direct sum's finer rounding.
_MIN_PRODUCTS = 20_000_000
# Each thread transforms all filters, which takes as long as some ten tiles save.
_MIN_TILES_PER_THREAD = 48


def pays(filters: Shape, groups: int, top: Shape) -> bool:
    """Tell whether a convolution with stride 1 and no dilation is faster this way."""
    outputs, channels, *kernel = filters
    count, _, height, width = top
    if not kernels.LANES or kernel not in ([3, 3], [5, 5]):
        return False
    tiles, parts = -(-height // 4) * -(-width // 4), torch.get_num_threads()
    direct = count * height * width * kernel[0] ** 2
    # Whole images are dealt out, so some threads may be idle.
    reduced = -(-count // parts) * parts * tiles * (kernel[0] + 3) ** 2
    return (
        min(channels, outputs // groups) >= (2 * kernels.LANES if kernel[0] == 3 else 16)
        and direct >= 2 * reduced
        and direct * channels * outputs >= _MIN_PRODUCTS
        and count * tiles >= _MIN_TILES_PER_THREAD * parts
    )


class Winograd(torch.autograd.Function):
    """A convolution by Winograd's algorithm, and its gradients."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weights: Tensor, bias: Tensor | None, groups: int, pad: Shape
    ) -> Tensor:
        images, filters = stored(images), stored(weights).unflatten(0, (groups, -1))
        _, outputs, kernel, _, channels = filters.shape
        lanes = kernels.LANES if min(outputs, channels) >= 2 * kernels.LANES else 8
        sizes = (
            size + 2 * edge - kernel + 1 for size, edge in zip(images.shape[1:3], pad, strict=True)
        )
        top = images.new_empty(len(images), *sizes, len(weights))
        offsets = (weights.new_zeros(len(weights)) if bias is None else bias.detach()).numpy()
        x, w, y = images.numpy(), filters.transpose(1, 4).contiguous().numpy(), top.numpy()

        def work(start: int, stop: int) -> None:
            _compute.winograd(lanes, pad, x[start:stop], w, offsets, y[start:stop])

        cost = math.prod(top.shape) * channels
        threads.split(work, len(x), cost)
        ctx.save_for_backward(images, filters)
        ctx.rest = lanes, pad, cost
        return shown(top)

    @staticmethod
    def backward(ctx: Any, top: Tensor) -> tuple[Tensor | None, ...]:
        (images, filters), (lanes, pad, cost) = ctx.saved_tensors, ctx.rest
        for_images = torch.empty_like(images) if ctx.needs_input_grad[0] else None
        x, w, dy = images.numpy(), filters.numpy(), stored(top).numpy()

        def work(start: int, stop: int) -> tuple[Tensor, Tensor]:
            dx = None if for_images is None else for_images.numpy()[start:stop]
            dw, db = np.empty_like(w), np.empty(dy.shape[3], np.float32)
            _compute.winograd_backward(lanes, pad, x[start:stop], w, dy[start:stop], dx, dw, db)
            return torch.from_numpy(dw), torch.from_numpy(db)

        parts = zip(*threads.split(work, len(x), cost), strict=True)
        for_filters, for_bias = (functools.reduce(Tensor.add_, each) for each in parts)
        return (
            None if for_images is None else shown(for_images),
            shown(for_filters.flatten(0, 1)),
            for_bias if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


convolve: Callable[[Tensor, Tensor, Tensor | None, int, Shape], Tensor] = Winograd.apply
