"""Groups flat tensors, so that one kernel can read many of them."""

from collections.abc import Iterable

from torch import Tensor

_RUN_VALUES = 1 << 23  # Bounds the temporaries.

Run = list[tuple[int, Tensor]]  # Pieces of one dtype and device, each with its tensor's number.


def cut_into_runs(tensors: Iterable[Tensor]) -> list[Run]:
    runs: list[Run] = []
    room, kind = 0, None
    for number, tensor in enumerate(tensors):
        for piece in tensor.split(_RUN_VALUES):
            if len(piece) > room or (piece.dtype, piece.device) != kind:
                room, kind = _RUN_VALUES, (piece.dtype, piece.device)
                runs.append([])
            runs[-1].append((number, piece))
            room -= len(piece)
    return runs
