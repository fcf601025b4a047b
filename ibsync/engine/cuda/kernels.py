"""The kernels' arguments. Each gives one block of threads to each tile of its work."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.engine.cuda.launcher import Launch

_TILE_FLOATS = 8192
_MERGE_TILE_FLOATS = 4096  # As in merge.cu.
_FORMATS = (torch.float32, torch.bfloat16, torch.float16)
_RULES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")

_EXCHANGE_TILE = np.dtype([("start", "i8"), ("count", "i8"), ("weights", "u8"), ("format", "i8")])
_UPDATE_TILE = np.dtype([("start", "i8"), ("count", "i8"), ("lr_mult", "f4"), ("decay_mult", "f4")])


class FusedExchange:
    """exchange.cu, for flat tensors and their places in the flat copy. It keeps none alive."""

    def __init__(self, launch: Launch, parts: Sequence[tuple[int, Tensor]]) -> None:
        self._launch = launch
        rows = [
            (start, len(each), each.data_ptr(), _FORMATS.index(each.dtype)) for start, each in parts
        ]
        tiles, offsets = _cut(np.array(rows, _EXCHANGE_TILE))
        tiles["weights"] += (offsets * np.where(tiles["format"], 2, 4)).astype(np.uint64)
        self._blocks, self._tiles = len(tiles), _upload(tiles, parts[0][1].device)

    def run(self, sent: Tensor, arrived: Tensor, keep_change: bool) -> None:
        arguments = [*_addresses(self._tiles, sent, arrived), np.int32(keep_change)]
        self._launch("ibsync_exchange", self._blocks, arguments)


def merge_fused(
    launch: Launch,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    own: float,
    averaged_share: float,
    look_ahead: int,
    overlap: float,
) -> None:
    """merge.cu. The tensors are its first five arguments."""
    count = len(tensors[0])
    addresses = [np.uint64(0 if each is None else each.data_ptr()) for each in tensors]
    shares = np.float32(own), np.float32(averaged_share)
    numbers = [np.int32(count), *shares, np.int32(look_ahead), np.float32(overlap)]
    launch("ibsync_merge", -(-count // _MERGE_TILE_FLOATS), [*addresses, *numbers])


class FusedUpdate:
    """update.cu. A segment is a start, a stop, an lr_mult and a decay_mult."""

    def __init__(
        self,
        launch: Launch,
        segments: Sequence[tuple[int, int, float, float]],
        device: torch.device,
    ) -> None:
        self._launch = launch
        rows = [(start, stop - start, lr, decay) for start, stop, lr, decay in segments if lr]
        tiles, _ = _cut(np.array(rows, _UPDATE_TILE))
        self._blocks, self._tiles = len(tiles), _upload(tiles, device)
        self._overflowed = torch.zeros(1, dtype=torch.int32, device=device)

    def run(
        self, rule: str, step: Sequence[float], weights: Tensor, gradients: Tensor, history: Tensor
    ) -> bool | Tensor:
        """`step` is the kernel's last seven arguments. Return whether the weights are finite."""
        if not self._blocks:
            return True
        tensors = weights, gradients, history[0], history[-1], self._overflowed.zero_()
        with np.errstate(over="ignore"):
            numbers = [np.int32(_RULES.index(rule)), *map(np.float32, step)]
        self._launch("ibsync_update", self._blocks, [*_addresses(self._tiles, *tensors), *numbers])
        return self._overflowed[0] == 0


def _cut(rows: NDArray[np.void]) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    """Return the tiles, and the offset of each within its row."""
    counts = -(-rows["count"] // _TILE_FLOATS)
    tiles = np.repeat(rows, counts)
    offsets = (np.arange(len(tiles)) - np.repeat(counts.cumsum() - counts, counts)) * _TILE_FLOATS
    tiles["start"] += offsets
    tiles["count"] = np.minimum(tiles["count"] - offsets, _TILE_FLOATS)
    return tiles, offsets


def _upload(tiles: NDArray[np.void], device: torch.device) -> Tensor:
    table = torch.from_numpy(tiles.view(np.uint8))
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _addresses(*tensors: Tensor) -> list[np.generic]:
    return [np.uint64(each.data_ptr()) for each in tensors]
