"""A layer's array of weights or running statistics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.caffe import caffe_pb2

Shape = tuple[int, ...]


def format_shape(shape: Sequence[int]) -> str:
    """Return a shape as messages show it."""
    return " x ".join(map(str, shape)) or "scalar"


@dataclass(eq=False)
class Blob:
    """An array of weights or statistics, and its gradient.

    Declared by a layer; given its place in the flat weights once all layers have declared.
    """

    name: str
    shape: Shape
    filler: caffe_pb2.FillerParameter
    statistic: bool = False
    channels_last: bool = False
    """Stored with axis 1 innermost. `data` has Caffe's shape either way."""
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    offset: int = 0
    """Of the first value in the flat weights."""
    data: Tensor = field(init=False, repr=False)
    gradient: Tensor | None = field(default=None, repr=False)
    """The blob's part of the flat gradients, if the net is trained."""
    gradient_is_stale: bool = True
    """The next contribution replaces `gradient`, which saves a pass that clears it."""
    is_shared: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, flat: Tensor) -> Tensor:
        """Return this blob's part of a tensor that is laid out like the flat weights."""
        part = flat[self.offset : self.offset + self.size]
        if self.channels_last and len(self.shape) > 2:
            part = part.view(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)
        else:
            part = part.view(self.shape)
        # `.data` has a version counter of its own. With the flat tensor's, autograd would take
        # an update of one blob's statistics for a change to all blobs.
        return part.data

    def assign(self, values: NDArray[np.float32]) -> None:
        """Set the values from an array of the same size, in Caffe's order."""
        writable = np.require(values, np.float32, ["W", "A"])
        self.data.detach().copy_(torch.from_numpy(writable).reshape(self.shape))

    def add_gradient(self, gradient: Tensor) -> None:
        if self.gradient is not None:
            (self.gradient.copy_ if self.gradient_is_stale else self.gradient.add_)(gradient)
            self.gradient_is_stale = False


def add_gradients(pairs: Iterable[tuple[Blob, Tensor | None]]) -> None:
    """As `add_gradient` for each, in a few kernels rather than one for each blob."""
    first: dict[Tensor, Tensor] = {}
    for blob, gradient in pairs:
        if gradient is None or blob.gradient is None:
            continue
        if blob.gradient_is_stale and gradient.stride() == blob.gradient.stride():
            first[blob.gradient], blob.gradient_is_stale = gradient, False
        else:
            blob.add_gradient(gradient)
    if first:
        torch._foreach_copy_(list(first), list(first.values()))


def to_numpy(tensor: Tensor) -> NDArray[np.float32]:
    """Return the values in Caffe's order, without a copy where they already lie so."""
    return tensor.detach().contiguous().cpu().numpy()
