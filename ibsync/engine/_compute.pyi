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
def can_convolve(lanes: int) -> bool:
    """Tell whether `convolve` runs here with vectors of so many floats: 16 or 8."""

def convolve(
    lanes: int,
    window: _Window,
    pooling: _Window | None,
    images: _Floats,
    weights: _Floats,
    bias: _Floats,
    top: _Floats,
    winners: _Indices,
) -> None:
    """Fill `top`, max-pooled if asked. `winners` is then like it, with N rounded up to lanes."""

def convolve_backward(
    lanes: int,
    window: _Window,
    pooling: _Window | None,
    images: _Floats,
    weights: _Floats,
    top_gradient: _Floats,
    winners: _Indices,
    image_gradient: _Floats | None,
    weight_gradient: _Floats,
    bias_gradient: _Floats,
) -> None:
    """Fill the images' gradient, and add to the other two."""

def winograd(
    lanes: int, pad: Sequence[int], images: _Floats, weights: _Floats, bias: _Floats, top: _Floats
) -> None:
    """Fill `top`. `weights` are groups x channels x rows x columns x outputs."""

def winograd_backward(
    lanes: int,
    pad: Sequence[int],
    images: _Floats,
    weights: _Floats,
    top_gradient: _Floats,
    image_gradient: _Floats | None,
    weight_gradient: _Floats,
    bias_gradient: _Floats,
) -> None:
    """Fill the gradients. `weights` are groups x outputs x rows x columns x channels."""

def rectified_lrn(size: int, weight: float, k: float, x: _Floats, y: _Floats) -> None:
    """Fill `y` with ReLU and then LRN across channels, for a beta of 0.75."""

def rectified_lrn_backward(
    size: int, weight: float, k: float, x: _Floats, dy: _Floats, dx: _Floats
) -> None: ...
def prefer_huge_pages(size_bytes: int) -> None:
    """Ask that the next so many bytes of heap use huge pages. Follows `keep_freed_memory`."""

def keep_freed_memory() -> None:
    """Make this process's allocator reuse large blocks, and not return them to the kernel."""
