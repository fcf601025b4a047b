"""Kernels that a solver runs on the CPU. All release the GIL, and take contiguous arrays."""

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Indices: TypeAlias = NDArray[np.int32]
# The kernel, stride and padding, each for rows and for columns.
_Window: TypeAlias = Sequence[Sequence[int]]

class Rule:
    SGD: ClassVar[Rule]
    Nesterov: ClassVar[Rule]
    AdaGrad: ClassVar[Rule]
    RMSProp: ClassVar[Rule]
    AdaDelta: ClassVar[Rule]
    Adam: ClassVar[Rule]

class Update:
    def __init__(
        self,
        rule: Rule,
        rate: float,
        gradient_scale: float,
        l1_decay: float,
        l2_decay: float,
        momentum: float,
        square_decay: float,
        delta: float,
    ) -> None: ...

def update(
    update: Update,
    segments: Sequence[tuple[int, int, float, float]],
    weights: _Floats,
    gradients: _Floats,
    history: _Floats,
) -> bool:
    """Update each (start, stop, lr_mult, decay_mult). Return whether its weights are finite."""

def max_pool(window: _Window, images: _Floats, pooled: _Floats, winners: _Indices) -> None:
    """Fill `pooled`, and `winners` with each maximum's pixel. Images are N x H x W x C."""

def max_pool_backward(window: _Window, images: _Floats, pooled: _Floats, winners: _Indices) -> None:
    """Fill `images` with the gradient, given that of `pooled`."""

def average_pool(window: _Window, images: _Floats, pooled: _Floats) -> None: ...
def average_pool_backward(window: _Window, images: _Floats, pooled: _Floats) -> None: ...
def keep_freed_memory() -> None:
    """Make this process's allocator reuse large blocks, and not return them to the kernel."""
