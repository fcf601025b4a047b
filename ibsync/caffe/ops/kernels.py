"""The CPU kernels of `ibsync.engine._compute`, as functions that autograd can differentiate.

They take images with any strides, and return them channels-last.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ibsync.caffe.ops import threads
from ibsync.caffe.ops.blob import Shape
from ibsync.engine import _compute

LANES = next((lanes for lanes in (16, 8) if _compute.can_convolve(lanes)), 0)
"""The images that `Convolve` takes at a time on this processor; 0 if it cannot run."""


class Window(NamedTuple):
    """The geometry of a kernel's windows. Each field is for rows and for columns."""

    kernel: Shape
    stride: Shape
    pad: Shape


def stored(images: Tensor) -> Tensor:
    """Return images in the order in which they are stored: channels last."""
    return images.detach().permute(0, 2, 3, 1).contiguous()


def shown(images: Tensor) -> Tensor:
    """Return stored images with their axes in Caffe's order."""
    # Detached, as autograd lets no later layer work in place on a view that a Function returned.
    return images.permute(0, 3, 1, 2).detach()


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window, sizes: Shape) -> tuple[Tensor, Tensor]:
        """Return the maxima, and the index of the pixel that each came from."""
        images = stored(images)
        pooled = images.new_empty(len(images), *sizes, images.shape[3])
        winners = torch.empty_like(pooled, dtype=torch.int32)
        threads.over_samples(functools.partial(_compute.max_pool, window), images, pooled, winners)
        ctx.save_for_backward(winners)
        ctx.window, ctx.shape = window, images.shape
        ctx.set_materialize_grads(False)
        return shown(pooled), shown(winners)

    @staticmethod
    def backward(ctx: Any, pooled: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if pooled is None:
            return None, None, None
        images = pooled.new_empty(ctx.shape)
        kernel = functools.partial(_compute.max_pool_backward, ctx.window)
        threads.over_samples(kernel, images, stored(pooled), *ctx.saved_tensors)
        return shown(images), None, None


class AveragePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window, sizes: Shape) -> Tensor:
        images = stored(images)
        pooled = images.new_empty(len(images), *sizes, images.shape[3])
        threads.over_samples(functools.partial(_compute.average_pool, window), images, pooled)
        ctx.window, ctx.shape = window, images.shape
        return shown(pooled)

    @staticmethod
    def backward(ctx: Any, pooled: Tensor) -> tuple[Tensor | None, ...]:
        images = pooled.new_empty(ctx.shape)
        kernel = functools.partial(_compute.average_pool_backward, ctx.window)
        threads.over_samples(kernel, images, stored(pooled))
        return shown(images), None, None


class RectifiedLrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, alpha: float, k: float) -> Tensor:
        x = stored(x)
        y = torch.empty_like(x)
        ctx.save_for_backward(x)
        ctx.settings = size, alpha / size, k
        threads.over_samples(functools.partial(_compute.rectified_lrn, *ctx.settings), x, y)
        return shown(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        kernel = functools.partial(_compute.rectified_lrn_backward, *ctx.settings)
        threads.over_samples(kernel, x, stored(dy), dx)
        return shown(dx), None, None, None


class Convolve(torch.autograd.Function):
    """A convolution, and a max pooling if one is given, whose top has the spatial `sizes`."""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        window: Window,
        pooling: Window | None,
        sizes: Shape,
    ) -> Tensor:
        images, weights = stored(images), stored(weights)
        offsets = (weights.new_zeros(len(weights)) if bias is None else bias.detach()).numpy()
        top = images.new_empty(len(images), *sizes, len(weights))
        groups = -(-len(images) // LANES)
        winners = np.empty((groups * LANES if pooling else 0, *top.shape[1:]), np.int32)
        x, w, y = images.numpy(), weights.numpy(), top.numpy()

        def work(start: int, stop: int) -> None:
            part = slice(start * LANES, stop * LANES)
            _compute.convolve(LANES, window, pooling, x[part], w, offsets, y[part], winners[part])

        ctx.cost = y.size * w[0].size // LANES
        threads.split(work, groups, ctx.cost)
        ctx.save_for_backward(images, weights)
        ctx.rest = window, pooling, winners, groups
        return shown(top)

    @staticmethod
    def backward(ctx: Any, top: Tensor) -> tuple[Tensor | None, ...]:
        (images, weights), (window, pooling, winners, groups) = ctx.saved_tensors, ctx.rest
        for_images = torch.empty_like(images) if ctx.needs_input_grad[0] else None
        x, w, dy = images.numpy(), weights.numpy(), stored(top).numpy()

        def work(start: int, stop: int) -> tuple[Tensor, Tensor]:
            part = slice(start * LANES, stop * LANES)
            dx = None if for_images is None else for_images.numpy()[part]
            dw, db = np.zeros_like(w), np.zeros(len(w), np.float32)
            _compute.convolve_backward(
                LANES, window, pooling, x[part], w, dy[part], winners[part], dx, dw, db
            )
            return torch.from_numpy(dw), torch.from_numpy(db)

        parts = zip(*threads.split(work, groups, ctx.cost), strict=True)
        for_weights, for_bias = (functools.reduce(torch.add, each) for each in parts)
        return (
            None if for_images is None else shown(for_images),
            shown(for_weights),
            for_bias if ctx.needs_input_grad[2] else None,
            *[None] * 3,
        )


max_pool: Callable[[Tensor, Window, Shape], tuple[Tensor, Tensor]] = MaxPool.apply
average_pool: Callable[[Tensor, Window, Shape], Tensor] = AveragePool.apply
rectified_lrn: Callable[[Tensor, int, float, float], Tensor] = RectifiedLrn.apply
convolve: Callable[[Tensor, Tensor, Tensor | None, Window, Window | None, Shape], Tensor]
convolve = Convolve.apply
